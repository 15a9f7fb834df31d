/* The table of all commands, and the parsing and help that read it. No command includes this. */
#ifndef CLI_COMMANDS_H
#define CLI_COMMANDS_H

#include <stdio.h>

#include "cli/common/command.h"

/* Ends with NULL. */
extern const struct cli_command *const cli_commands[];

int cli_main(int argc, char **argv);

/* The command that the words begin with, or NULL. *used gets the number of words in its name. */
const struct cli_command *cli_find_command(int count, char *const *words, int *used);

/* Whether the word is the first of a two-word command, as "topology" is. */
bool cli_in_group(const struct cli_command *command, const char *word);

/* The option that "--name", "--name=value", "-l" or "-lvalue" names, or NULL. *attached gets the
 * value where the word holds one, and NULL otherwise. */
const struct cli_option *cli_find_option(const struct cli_command *command, const char *word,
                                         const char **attached);

/* Lists the commands, or only those of a group. */
void cli_print_commands(FILE *out, const char *group);
void cli_print_help(const struct cli_command *command);

#endif
