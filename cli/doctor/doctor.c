/* gdactl doctor */
#include <stdlib.h>

#include "cli/common/json.h"
#include "cli/common/print.h"
#include "cli/common/source.h"
#include "cli/doctor/hosts.h"
#include "ctrl/topology/discover.h"
#include "ctrl/topology/doctor.h"

struct visit {
    struct topo topo, file;
    struct topo_filter filter;
    struct topo_map map;
    struct doctor_report report;
};

static void print_table(const struct doctor_report *report)
{
    static const char *const verdicts[] = {"fine", "could not tell", "FINDING"};

    for (int i = 0; i < DOCTOR_CHECKS; i++) {
        const struct doctor_result *result = &report->results[i];
        cli_print_line(stdout, "%-13s %-15s %s", result->id, verdicts[result->verdict],
                       result->detail);
        if (*result->remedy)
            cli_print_line(stdout, "%-29s %s%s", "",
                           result->verdict == DOCTOR_FINDING ? "Remedy: " : "", result->remedy);
    }
    printf("\n--path auto would take mapped within the host and %s between hosts: %s.\n",
           report->path, report->reason);
}

static json_t *report_json(const struct visit *visit)
{
    static const char *const verdicts[] = {"fine", "unknown", "finding"};
    json_t *checks = json_array();

    for (int i = 0; i < DOCTOR_CHECKS; i++) {
        const struct doctor_result *result = &visit->report.results[i];
        json_array_append_new(checks, json_pack("{ss ss so ss?}", "id", result->id, "status",
                                                verdicts[result->verdict], "detail",
                                                cli_json_text(result->detail), "remedy",
                                                *result->remedy ? result->remedy : NULL));
    }
    return json_pack("{si ss so s{ss ss ss}}", "version", 1, "host", visit->map.host->name,
                     "checks", checks, "path", "within_host", "mapped", "between_hosts",
                     visit->report.path, "reason", visit->report.reason);
}

static int examine(struct visit *visit, const struct cli_args *args)
{
    int status = source_filter(args, &visit->filter);

    status = status ? status : source_live(args, &visit->filter, &visit->topo);
    if (status == CLI_OK && source_ambient_file())
        status = source_overlay(source_ambient_file(), NULL, &visit->file, &visit->topo);
    status = status ? status : source_map(&visit->map, visit->topo.hosts[0], &visit->filter);
    if (status != CLI_OK)
        return status;
    doctor_run(&visit->map, topo_root(cli_value(args, "sysroot")), &visit->report);
    for (int i = 0; i < DOCTOR_CHECKS; i++)
        if (visit->report.results[i].verdict == DOCTOR_FINDING)
            status = CLI_FAILED;
    if (cli_value_is(args, "format", "json"))
        return cli_print_json(report_json(visit), status);
    print_table(&visit->report);
    return status;
}

static int run(const struct cli_args *args)
{
    if (cli_value(args, "job"))
        return survey_doctor(args);
    struct visit *visit = calloc(1, sizeof(*visit));

    if (!visit)
        return cli_error(CLI_FAILED, "out of memory");
    int status = examine(visit, args);
    topo_free(&visit->topo);
    topo_free(&visit->file);
    free(visit);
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
