/* Completion of a command line. */
#pragma once

#include <stdbool.h>
#include <stdio.h>

#include "cli/common/command.h"

/* Writes a line for each word that could stand in place of the last of `words`, which follow the
 * program's name. "--name=value" arrives as bash splits it, in three words. Returns whether a file
 * name could stand there. */
bool cli_complete(FILE *out, int count, char *const *words);

/* values.c: what lists the values of an option that has no fixed choices, or NULL. */
cli_lister *cli_lister_for(const struct cli_option *option);
