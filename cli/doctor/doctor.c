/* gdactl doctor: runs the health checks on this host, and prints their results. */
#include "ctrl/topology/doctor.h"
#include "cli/common/json.h"
#include "cli/common/print.h"
#include "cli/common/source.h"
#include "cli/doctor/hosts.h"
#include "ctrl/topology/discover.h"

static void print_table(const struct doctor_report *report)
{
    static const char *const names[] = {"fine", "could not tell", "FINDING"};

    for (int i = 0; i < DOCTOR_CHECKS; i++) {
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

    for (int i = 0; i < DOCTOR_CHECKS; i++) {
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
    for (int i = 0; i < DOCTOR_CHECKS; i++)
        if (report.results[i].status == DOCTOR_FINDING)
            status = CLI_FAILED;
    if (cli_value_is(args, "format", "json"))
        return cli_print_json(report_json(&report, map->host->name), status);
    print_table(&report);
    return status;
}

static int run(const struct cli_args *args)
{
    struct topo live = {0}, file = {0};
    struct topo_filter filter;
    struct topo_map map;

    if (cli_value(args, "job"))
        return doctor_on_hosts(args);
    int status = source_filter(args, &filter);
    status = status ? status : source_live(args, &filter, &live);
    status = status ? status : source_overlay(NULL, NULL, &file, &live);
    status = status ? status : source_map(&map, live.hosts[0], &filter);
    status = status ? status : check_host(&map, args);
    topo_free(&live);
    topo_free(&file);
    return status;
}

static const struct cli_option options[] = {
    JOB_OPTION, SYSROOT_OPTION, NICS_OPTION, CLI_FORMAT_OPTION, {0}};

const struct cli_command cli_doctor = {
    .name = "doctor",
    .summary = "Check this machine's set-up for RDMA between GPUs",
    .details = "It only reads, and exits 1 only on a finding. Root is needed to see ACS.",
    .options = options,
    .run = run,
};
