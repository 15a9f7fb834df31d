/* The table of all commands. */
#include <stddef.h>

#include "cli/common/command.h"

extern const struct cli_command cli_bench, cli_topology_show, cli_topology_diff, cli_doctor;
extern const struct cli_command cli_nccl, cli_plan, cli_selftest, cli_validate, cli_shell,
    cli_completion;
extern const struct cli_command cli_run, cli_job_status, cli_stop, cli_agent, cli_bench_pairs;
extern const struct cli_command cli_bench_transfer;

/* In the order of --help. */
/* clang-format off */
const struct cli_command *const cli_commands[] = {
    &cli_run,
    &cli_job_status,
    &cli_stop,
    &cli_bench_pairs, /* these two before the command whose name they begin with */
    &cli_bench_transfer,
    &cli_bench,
    &cli_plan,
    &cli_topology_show,
    &cli_topology_diff,
    &cli_doctor,
    &cli_selftest,
    &cli_validate,
    &cli_nccl,
    &cli_shell,
    &cli_completion,
    &cli_agent,
    NULL,
};
/* clang-format on */
