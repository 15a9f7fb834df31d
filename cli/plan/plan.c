/* gdactl plan: shows how a collective would run on a job of any size, and runs nothing. */
#include <inttypes.h>
#include <string.h>

#include "cli/common/print.h"
#include "cli/common/setting_flags.h"
#include "dataplane/private.h"

#define MOST_RANKS (UINT64_C(1) << 20)
#define MOST_BYTES (UINT64_C(1) << 40)

static const char *const op_names[] = {"all_reduce", "broadcast", "reduce",  "reduce_scatter",
                                       "all_gather", "alltoall",  "barrier", NULL};
static const struct {
    enum gda_func func;
    bool sliced;
} ops[] = {
    {GDA_FUNC_ALL_REDUCE, false},    {GDA_FUNC_BROADCAST, false}, {GDA_FUNC_REDUCE, false},
    {GDA_FUNC_REDUCE_SCATTER, true}, {GDA_FUNC_ALL_GATHER, true}, {GDA_FUNC_ALL_TO_ALL, true},
    {GDA_FUNC_BARRIER, false},
};

/* The settings' flags follow these. */
static struct cli_option options[CLI_MAX_OPTIONS] = {
    {"hosts", 0, "N", .help = "the job's hosts (default 2)"},
    {"ranks-per-host", 0, "N", .help = "the ranks on each (default 8)"},
    {"size", 0, "SIZE", .help = "of the larger buffer, as in gdactl bench (default 1M)"},
    CLI_FORMAT_OPTION,
};

__attribute__((constructor)) static void add_setting_flags(void)
{
    for (const struct setting *setting = job_settings; setting->name; setting++)
        cli_add_setting_flag(options, setting);
}

static const char *value_or(const struct cli_args *args, const char *name, const char *fallback)
{
    return cli_value(args, name) ? cli_value(args, name) : fallback;
}

/* `*size` is what is left of it in whole slices. */
static gda_status take_call(const struct cli_args *args, struct gda_described_call *call,
                            uint64_t *size)
{
    uint64_t hosts = 0, per_host = 0;
    size_t op = 0;

    while (strcmp(op_names[op], args->operands[0]) != 0)
        op++;
    GDA_TRY(parse_count("--hosts", value_or(args, "hosts", "2"), 1, MOST_RANKS, &hosts));
    GDA_TRY(parse_count("--ranks-per-host", value_or(args, "ranks-per-host", "8"), 1, MOST_RANKS,
                        &per_host));
    GDA_TRY(parse_size("--size", value_or(args, "size", "1M"), size));
    if (hosts * per_host > MOST_RANKS)
        return gda_fail(GDA_ERR_INVALID, "that is %" PRIu64 " ranks, and the most is %" PRIu64,
                        hosts * per_host, MOST_RANKS);
    if (*size > MOST_BYTES)
        return gda_fail(GDA_ERR_INVALID, "--size: '%s' is too large; the most is 1T",
                        cli_value(args, "size"));

    uint64_t slices = ops[op].sliced ? hosts * per_host : 1;
    call->func = ops[op].func;
    call->bytes = call->func == GDA_FUNC_BARRIER ? 0 : *size / slices;
    call->hosts = (unsigned)hosts;
    call->per_host = (unsigned)per_host;
    *size = call->bytes * slices;
    return GDA_OK;
}

static gda_status take_settings(const struct cli_args *args, gda_comm_options *comm)
{
    gda_job_options job = {.struct_size = sizeof job};

    for (const struct setting *setting = job_settings; setting->name; setting++) {
        char flag[64];
        snprintf(flag, sizeof flag, "--%s", setting->name);
        if (cli_value(args, setting->name))
            GDA_TRY(setting_parse(setting, flag, cli_value(args, setting->name), &job));
    }
    GDA_TRY(settings_from_environment(&job));
    settings_to_comm_options(&job, comm);
    return GDA_OK;
}

static json_t *as_json(const char *op, const struct gda_described_call *call, uint64_t size,
                       const struct gda_plan_summary *plan)
{
    const struct {
        const char *name;
        uint64_t value;
    } numbers[] = {
        {"hosts", call->hosts},
        {"ranks", (uint64_t)call->hosts * call->per_host},
        {"teams", plan->teams},
        {"size", size},
        {"blocks", plan->blocks},
        {"chunks", plan->chunks},
        {"peers", plan->peers},
        {"messages", plan->traffic.messages},
        {"shortest_message", plan->traffic.shortest},
        {"longest_message", plan->traffic.longest},
        {"bytes_sent", plan->traffic.bytes},
        {"signals", plan->traffic.signals},
        {"staging_bytes", plan->staging_bytes},
    };
    json_t *groups = json_array();

    for (unsigned level = 0; level < plan->levels; level++)
        json_array_append_new(groups, json_integer(plan->groups[level]));
    json_t *document = json_pack("{si ss ss so}", "version", 1, "op", op, "algorithm",
                                 plan->algorithm, "levels", groups);
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++)
        json_object_set_new(document, numbers[i].name, json_integer((json_int_t)numbers[i].value));
    json_object_set_new(document, "estimated_us", json_real((double)plan->nanoseconds / 1e3));
    return document;
}

static void print_plan(const char *op, const struct gda_described_call *call, uint64_t size,
                       const struct gda_plan_summary *plan)
{
    const struct gda_traffic *traffic = &plan->traffic;

    printf("Call       %s of %" PRIu64 " bytes in %s memory\n", op, size,
           call->options->memory == GDA_MEMORY_HOST ? "host" : "GPU");
    printf("Job        hosts: %u, teams: %u, ranks: %u\n", call->hosts, plan->teams,
           call->hosts * call->per_host);
    printf("Algorithm  %s\nBlocks     %u\n", plan->algorithm, plan->blocks);
    for (unsigned level = 0; level < plan->levels; level++)
        printf("%s%u%s", level ? " x " : "Levels     groups of up to ", plan->groups[level],
               level + 1 == plan->levels ? "\n" : "");
    if (plan->levels) {
        printf("Chunks     %" PRIu64 " for each block\n", plan->chunks);
        printf("Peers      %u outside the busiest rank's team\n", plan->peers);
        printf("Messages   %" PRIu64 " from it, of %" PRIu64 " to %" PRIu64 " bytes; %" PRIu64
               " bytes in all\n",
               traffic->messages, traffic->shortest, traffic->longest, traffic->bytes);
        printf("Signals    %" PRIu64 " more, for signatures and credits\n", traffic->signals);
    }
    printf("Staging    %.1f MiB for each rank\n", (double)plan->staging_bytes / (1 << 20));
    printf("Time       %.1f us, estimated from a model\n", (double)plan->nanoseconds / 1e3);
}

static int run(const struct cli_args *args)
{
    gda_comm_options settings = {.struct_size = sizeof settings};
    struct gda_described_call call = {.options = &settings};
    struct gda_plan_summary plan;
    uint64_t size = 0;

    if (take_call(args, &call, &size) != GDA_OK || take_settings(args, &settings) != GDA_OK)
        return cli_error(CLI_USAGE, "%s", gda_last_error());
    if (gda_private_describe(&call, &plan) != GDA_OK)
        return cli_error(CLI_FAILED, "%s", gda_last_error());
    if (cli_value_is(args, "format", "json"))
        return cli_print_json(as_json(args->operands[0], &call, size, &plan), CLI_OK);
    print_plan(args->operands[0], &call, size, &plan);
    return CLI_OK;
}

const struct cli_command cli_plan = {
    .name = "plan",
    .summary = "Show how a collective would run on a job of any size",
    .details = "Runs nothing. Unless the settings say otherwise, each rank has a GPU and a NIC.",
    .options = options,
    .operands = {.usage = "OP", .min = 1, .max = 1, .choices = op_names},
    .run = run,
};
