/* gdactl doctor: runs the health checks on this host, and prints their results. */
#include <stdlib.h>

#include "cli/common/json.h"
#include "cli/common/print.h"
#include "cli/common/source.h"
#include "cli/doctor/hosts.h"
#include "ctrl/topology/discover.h"
#include "ctrl/topology/doctor.h"

struct doctor {
    struct topo topo, file;
    struct topo_filter filter;
    struct topo_map map;
    struct doctor_report report;
};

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

static json_t *report_json(const struct doctor *doctor)
{
    static const char *const names[] = {"fine", "unknown", "finding"};
    json_t *checks = json_array();

    for (int i = 0; i < DOCTOR_CHECKS; i++) {
        const struct doctor_result *result = &doctor->report.results[i];
        json_array_append_new(checks, json_pack("{ss ss so ss?}", "id", result->id, "status",
                                                names[result->status], "detail",
                                                cli_json_text(result->detail), "remedy",
                                                *result->remedy ? result->remedy : NULL));
    }
    return json_pack("{si ss so s{ss ss ss}}", "version", 1, "host", doctor->map.host->name,
                     "checks", checks, "path", "within_host", "mapped", "between_hosts",
                     doctor->report.path, "reason", doctor->report.reason);
}

static int check_host(struct doctor *doctor, const struct cli_args *args)
{
    int status = source_filter(args, &doctor->filter);

    status = status ? status : source_live(args, &doctor->filter, &doctor->topo);
    status = status ? status : source_overlay(NULL, NULL, &doctor->file, &doctor->topo);
    status = status ? status : source_map(&doctor->map, doctor->topo.hosts[0], &doctor->filter);
    if (status != CLI_OK)
        return status;
    doctor_run(&doctor->map, topo_root(cli_value(args, "sysroot")), &doctor->report);
    for (int i = 0; i < DOCTOR_CHECKS; i++)
        if (doctor->report.results[i].status == DOCTOR_FINDING)
            status = CLI_FAILED;
    if (cli_value_is(args, "format", "json"))
        return cli_print_json(report_json(doctor), status);
    print_table(&doctor->report);
    return status;
}

static int run(const struct cli_args *args)
{
    if (cli_value(args, "job"))
        return doctor_on_hosts(args);
    struct doctor *doctor = calloc(1, sizeof(*doctor));

    if (!doctor)
        return cli_error(CLI_FAILED, "out of memory");
    int status = check_host(doctor, args);
    topo_free(&doctor->topo);
    topo_free(&doctor->file);
    free(doctor);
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
