/* Prints what `gdactl bench transfer` has measured. */
#include <inttypes.h>

#include "cli/bench/transfer/transfer.h"
#include "cli/common/print.h"

void transfer_report_open(struct transfer_report *report)
{
    if (report->config->bench.json) {
        report->rows = json_array();
        return;
    }
    printf("# %s memory, path %s, %u channel(s), %" PRIu64 " request(s) in flight\n"
           "# From connecting to the first byte: %.2f ms\n"
           "# Rates are in GB/s. \"copy\" is a copy of as many bytes within rank 0.\n"
           "#%11s %8s %10s %10s %10s %7s\n",
           report->on_gpu ? "GPU" : "Host", gda_path_name(report->peer.path), report->peer.channels,
           report->config->depth, report->first_byte * 1e3, "page", "pages", "write", "read",
           "copy", "#wrong");
}

void transfer_report_row(const struct transfer_report *report, const struct transfer_row *row)
{
    double gigabytes = (double)(row->size * row->pages) / 1e9;
    double write = gigabytes / row->seconds[GDA_AGENT_WRITE],
           read = gigabytes / row->seconds[GDA_AGENT_READ], copy = gigabytes / row->copy_seconds;

    if (report->config->bench.json)
        json_array_append_new(report->rows,
                              json_pack("{sI sI sf sf sf sI}", "page_bytes", (json_int_t)row->size,
                                        "pages", (json_int_t)row->pages, "write_gb_s", write,
                                        "read_gb_s", read, "copy_gb_s", copy, "wrong",
                                        (json_int_t)row->wrong));
    else
        printf("%12" PRIu64 " %8" PRIu64 " %10.2f %10.2f %10.2f %7" PRIu64 "\n", row->size,
               row->pages, write, read, copy, row->wrong);
    fflush(stdout);
}

gda_status transfer_report_close(const struct transfer_report *report, bool complete)
{
    if (complete && *report->peer.passed_over)
        cli_warn("passed over %s", report->peer.passed_over);
    if (!complete || !report->config->bench.json) {
        json_decref(report->rows);
        return GDA_OK;
    }
    json_t *document = json_pack(
        "{ss ss ss si sI sf so}", "operation", "transfer", "memory",
        report->on_gpu ? "gpu" : "host", "path", gda_path_name(report->peer.path), "channels",
        (int)report->peer.channels, "depth", (json_int_t)report->config->depth, "first_byte_s",
        report->first_byte, "rows", report->rows);
    return cli_print_json(document, CLI_OK) == CLI_OK
               ? GDA_OK
               : gda_fail(GDA_ERR_SYSTEM, "cannot print the result");
}
