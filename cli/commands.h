/* The entry point and the help, which only the top-level files use. */
#ifndef CLI_COMMANDS_H
#define CLI_COMMANDS_H

#include <stdio.h>

#include "cli/common/command.h"

int cli_main(int argc, char **argv);

/* Lists the commands, or only those of a group. */
void cli_print_commands(FILE *out, const char *group);
void cli_print_help(const struct cli_command *command);

#endif
