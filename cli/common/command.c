/* Looks up the options that a command was given. */
#include "cli/common/command.h"

#include <stdlib.h>
#include <string.h>

const char *cli_value(const struct cli_args *args, const char *name)
{
    for (int i = 0; args->command->options[i].name; i++)
        if (strcmp(args->command->options[i].name, name) == 0)
            return args->values[i];
    abort();
}

bool cli_value_is(const struct cli_args *args, const char *name, const char *value)
{
    const char *given = cli_value(args, name);

    return given && strcmp(given, value) == 0;
}
