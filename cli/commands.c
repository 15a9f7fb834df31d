#include "cli/command.h"

extern const struct cli_command cli_bench, cli_shell, cli_completion;

/* In the order of --help. */
/* clang-format off */
const struct cli_command *const cli_commands[] = {
    &cli_bench,
    &cli_shell,
    &cli_completion,
    NULL,
};
/* clang-format on */
