/* The text of --help. */
#ifndef CLI_HELP_H
#define CLI_HELP_H

#include <stdio.h>

#include "cli/common/command.h"

/* Lists the commands, or only those of a group. */
void cli_print_commands(FILE *out, const char *group);
void cli_print_help(const struct cli_command *command);

#endif
