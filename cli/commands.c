#include "cli/command.h"

extern const struct cli_command cli_bench, cli_topology_show, cli_topology_diff, cli_doctor;
extern const struct cli_command cli_validate, cli_shell, cli_completion;

/* In the order of --help. */
/* clang-format off */
const struct cli_command *const cli_commands[] = {
    &cli_bench,
    &cli_topology_show,
    &cli_topology_diff,
    &cli_doctor,
    &cli_validate,
    &cli_shell,
    &cli_completion,
    NULL,
};
/* clang-format on */
