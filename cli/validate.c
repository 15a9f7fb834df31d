/* gdactl validate */
#include <limits.h>

#include "cli/json.h"
#include "cli/print.h"
#include "cli/topology/source.h"
#include "ctrl/topology/read.h"

/* Adds the result to `results`, or prints it where that is NULL. */
static bool validate(const char *path, json_t *results)
{
    struct topo topo = {0};
    bool valid = topo_read_file(&topo, path);

    if (!valid)
        source_failed(&topo.load);
    if (results)
        json_array_append_new(results,
                              json_pack("{so sb ss? so}", "file", cli_json_text(path), "valid",
                                        valid, "format", valid ? topo.format : NULL, "error",
                                        cli_json_text(valid ? NULL : topo.load.error)));
    else if (valid)
        cli_print_line(stdout, "%s: valid topology (%s), %zu host%s", topo.load.path, topo.format,
                       topo.names.count, topo.names.count == 1 ? "" : "s");
    topo_free(&topo);
    return valid;
}

static int run(const struct cli_args *args)
{
    json_t *results = cli_value_is(args, "format", "json") ? json_array() : NULL;
    int status = CLI_OK;

    for (int i = 0; i < args->operand_count; i++)
        if (!validate(args->operands[i], results))
            status = CLI_USAGE;
    return results ? cli_print_json(json_pack("{si so}", "version", 1, "files", results), status)
                   : status;
}

static const struct cli_option options[] = {CLI_FORMAT_OPTION, {0}};

const struct cli_command cli_validate = {
    .name = "validate",
    .summary = "Check files without using them",
    .details = "Exits 2 if any file is bad, and gives the first error of each.",
    .options = options,
    .operands = {.usage = "FILE...", .min = 1, .max = INT_MAX, .file = true},
    .run = run,
};
