/* gdactl doctor: runs the health checks on this host or on a job's, and prints their results. */
#include <string.h>

#include "cli/common/print.h"
#include "cli/common/source.h"
#include "cli/launch/fanout.h"
#include "ctrl/files/text.h"
#include "ctrl/topology/discover.h"
#include "ctrl/topology/doctor.h"

static void print_table(const struct doctor_report *report)
{
    static const char *const names[] = {"fine", "could not tell", "FINDING"};

    for (int i = 0; i < report->count; i++) {
        const struct doctor_result *result = &report->results[i];
        cli_print_line(stdout, "%-13s %-15s %s", result->id, names[result->status], result->detail);
        if (*result->remedy)
            cli_print_line(stdout, "%-29s %s%s", "",
                           result->status == DOCTOR_FINDING ? "Remedy: " : "", result->remedy);
    }
    printf("\n--path auto would take mapped within the host and %s between hosts: %s.\n",
           report->path, report->reason);
}

static json_t *report_json(const struct doctor_report *report, const char *host)
{
    static const char *const names[] = {"fine", "unknown", "finding"};
    json_t *checks = json_array();

    for (int i = 0; i < report->count; i++) {
        const struct doctor_result *result = &report->results[i];
        json_array_append_new(checks, json_pack("{ss ss so ss?}", "id", result->id, "status",
                                                names[result->status], "detail",
                                                cli_json_text(result->detail), "remedy",
                                                *result->remedy ? result->remedy : NULL));
    }
    return json_pack("{si ss so s{ss ss ss}}", "version", 1, "host", host, "checks", checks, "path",
                     "within_host", "mapped", "between_hosts", report->path, "reason",
                     report->reason);
}

static int check_host(const struct topo_map *map, const struct cli_args *args)
{
    struct doctor_report report;
    int status = CLI_OK;

    doctor_run(map, topo_root(cli_value(args, "sysroot")), &report);
    for (int i = 0; i < report.count; i++)
        if (report.results[i].status == DOCTOR_FINDING)
            status = CLI_FAILED;
    if (cli_value_is(args, "format", "json"))
        return cli_print_json(report_json(&report, map->host->name), status);
    print_table(&report);
    return status;
}

static const char *text_at(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));

    return text ? text : "";
}

/* Sorts the hosts by a check's status, and findings by their detail too. */
static void add_result(json_t *checks, const json_t *result, const char *host)
{
    bool finding = strcmp(text_at(result, "status"), "finding") == 0;
    const char *kind = text_at(result, finding ? "detail" : "status");

    if (!json_object_get(checks, text_at(result, "id")))
        json_object_set_new(checks, text_at(result, "id"), json_object());
    json_t *kinds = json_object_get(checks, text_at(result, "id"));
    if (!json_object_get(kinds, kind))
        json_object_set_new(kinds, kind, json_pack("{sO s[]}", "result", result, "hosts"));
    json_array_append_new(json_object_get(json_object_get(kinds, kind), "hosts"),
                          json_string(host));
}

static json_t *sort_results(const json_t *reports)
{
    json_t *checks = json_object();

    for (size_t i = 0; i < json_array_size(reports); i++) {
        const json_t *report = json_array_get(reports, i);
        const json_t *results = json_object_get(report, "checks");
        const json_t *path = json_object_get(report, "path");
        json_t *choice =
            json_pack("{ss ss ss}", "id", "path", "status", text_at(path, "between_hosts"),
                      "detail", text_at(path, "reason"));

        for (size_t j = 0; j < json_array_size(results); j++)
            add_result(checks, json_array_get(results, j), text_at(report, "host"));
        add_result(checks, choice, text_at(report, "host"));
        json_decref(choice);
    }
    return checks;
}

/* Of kinds that are as common, one that is no finding. */
static const json_t *most_common(json_t *kinds)
{
    const json_t *best = NULL;
    size_t most = 0;

    for (void *at = json_object_iter(kinds); at; at = json_object_iter_next(kinds, at)) {
        const json_t *kind = json_object_iter_value(at);
        size_t score = 2 * json_array_size(json_object_get(kind, "hosts")) +
                       (strcmp(text_at(json_object_get(kind, "result"), "status"), "finding") != 0);
        if (score > most)
            best = kind;
        most = score > most ? score : most;
    }
    return best;
}

static void print_kind(const json_t *kind, const json_t *majority, size_t all)
{
    const json_t *result = json_object_get(kind, "result"), *hosts = json_object_get(kind, "hosts");
    const char *status = text_at(result, "status");
    bool finding = strcmp(status, "finding") == 0;
    char names[400] = "";

    if (kind == majority)
        snprintf(names, sizeof names, "%zu of %zu hosts", json_array_size(hosts), all);
    for (size_t i = 0; kind != majority && i < json_array_size(hosts); i++)
        text_append(names, sizeof names, "%s%s", i ? ", " : "DIFFERS on ",
                    json_string_value(json_array_get(hosts, i)));
    cli_print_line(stdout, "%-13s %-15s %s: %s", text_at(result, "id"),
                   finding                          ? "FINDING"
                   : strcmp(status, "unknown") == 0 ? "could not tell"
                                                    : status,
                   names, text_at(result, "detail"));
    if (finding && *text_at(result, "remedy"))
        cli_print_line(stdout, "%-29s Remedy: %s", "", text_at(result, "remedy"));
}

/* Gives each check once for all the hosts that it finds alike. */
static int report_hosts(json_t *reports, json_t *dead, bool json)
{
    json_t *checks = sort_results(reports), *differences = json_array();
    int status = json_array_size(dead) ? CLI_FAILED : CLI_OK;

    for (void *check = json_object_iter(checks); check;
         check = json_object_iter_next(checks, check)) {
        json_t *kinds = json_object_iter_value(check);
        const json_t *majority = most_common(kinds);

        if (!json)
            print_kind(majority, majority, json_array_size(reports));
        for (void *at = json_object_iter(kinds); at; at = json_object_iter_next(kinds, at)) {
            const json_t *kind = json_object_iter_value(at);
            const char *word = text_at(json_object_get(kind, "result"), "status");
            status = strcmp(word, "finding") == 0 ? CLI_FAILED : status;
            if (kind == majority)
                continue;
            json_array_append_new(
                differences, json_pack("{ss ss sO}", "id", json_object_iter_key(check), "status",
                                       word, "hosts", json_object_get(kind, "hosts")));
            if (!json)
                print_kind(kind, majority, json_array_size(reports));
        }
    }
    for (size_t i = 0; !json && i < json_array_size(dead); i++)
        cli_print_line(stdout, "%-13s %-15s %s: %s", "no answer", "FINDING",
                       text_at(json_array_get(dead, i), "host"),
                       text_at(json_array_get(dead, i), "reason"));
    if (json)
        status = cli_print_json(json_pack("{si sO sO sO}", "version", 1, "hosts", reports,
                                          "differences", differences, "dead_hosts", dead),
                                status);
    json_decref(differences);
    json_decref(checks);
    return status;
}

static void take_answer(const struct host_output *output, const char *name, json_t *reports,
                        json_t *dead)
{
    json_t *report = output->failure ? NULL : json_loadb(output->text, output->size, 0, NULL);

    if (json_is_array(json_object_get(report, "checks"))) {
        if (name)
            json_object_set_new(report, "host", cli_json_text(name));
        json_array_append(reports, report);
    } else {
        json_array_append_new(
            dead, json_pack("{so so}", "host", cli_json_text(name ? name : "a node"), "reason",
                            cli_json_text(output->failure ? output->failure : "gave no report")));
    }
    json_decref(report);
}

static int check_job(const struct cli_args *args)
{
    struct fanout fanout = {0};
    json_t *reports = json_array(), *dead = json_array();
    int status = fanout_run(&fanout, args, (const char *[]){"doctor", "--format=json", NULL});

    for (int host = 0; status == CLI_OK && host < fanout.plan.host_count; host++)
        take_answer(&fanout.outputs[host], fanout.plan.hosts[host].name, reports, dead);
    if (status == CLI_OK)
        status = report_hosts(reports, dead, cli_value_is(args, "format", "json"));
    json_decref(reports);
    json_decref(dead);
    fanout_free(&fanout);
    return status;
}

static int run(const struct cli_args *args)
{
    struct topo live = {0}, file = {0};
    struct topo_filter filter;
    struct topo_map map;

    if (fanout_wanted(args))
        return check_job(args);
    int status = source_filter(args, &filter);
    status = status ? status : source_live(args, &filter, &live);
    status = status ? status : source_overlay(NULL, NULL, &file, &live);
    status = status ? status : source_map(&map, live.hosts[0], &filter);
    status = status ? status : check_host(&map, args);
    topo_free(&live);
    topo_free(&file);
    return status;
}

static const struct cli_option options[] = {JOB_OPTION,        SYSROOT_OPTION, NICS_OPTION,
                                            CLI_FORMAT_OPTION, HOSTS_OPTIONS,  {0}};

const struct cli_command cli_doctor = {
    .name = "doctor",
    .summary = "Check this machine's set-up for RDMA between GPUs",
    .details = "It only reads, and exits 1 only on a finding. Root is needed to see ACS.",
    .options = options,
    .run = run,
};
