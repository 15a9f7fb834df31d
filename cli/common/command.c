/* Looks up commands, their options and the values given for them. */
#include "cli/common/command.h"

#include <stdlib.h>
#include <string.h>

static int option_index(const struct cli_command *command, const char *name)
{
    for (int i = 0; command->options[i].name; i++)
        if (strcmp(command->options[i].name, name) == 0)
            return i;
    return -1;
}

const char *cli_value(const struct cli_args *args, const char *name)
{
    int index = option_index(args->command, name);

    if (index < 0)
        abort();
    return args->values[index];
}

const char *cli_value_if_any(const struct cli_args *args, const char *name)
{
    return option_index(args->command, name) < 0 ? NULL : cli_value(args, name);
}

bool cli_value_is(const struct cli_args *args, const char *name, const char *value)
{
    const char *given = cli_value(args, name);

    return given && strcmp(given, value) == 0;
}

bool cli_in_group(const struct cli_command *command, const char *word)
{
    size_t length = strlen(word);

    return strncmp(command->name, word, length) == 0 && command->name[length] == ' ';
}

const struct cli_command *cli_find_command(int count, char *const *words, int *used)
{
    for (const struct cli_command *const *each = cli_commands; *each && count > 0; each++) {
        *used = cli_in_group(*each, words[0]) ? 2 : 1;
        const char *last = *used == 2 ? strchr((*each)->name, ' ') + 1 : (*each)->name;
        if (count >= *used && strcmp(last, words[*used - 1]) == 0)
            return *each;
    }
    return NULL;
}

const struct cli_option *cli_find_option(const struct cli_command *command, const char *word,
                                         const char **attached)
{
    size_t length = strcspn(word, "=");

    *attached = NULL;
    if (word[0] != '-' || !word[1])
        return NULL;
    for (const struct cli_option *option = command->options; option && option->name; option++) {
        if (word[1] == option->letter) {
            *attached = word[2] ? word + 2 : NULL;
            return option;
        }
        if (word[1] == '-' && strlen(option->name) == length - 2 &&
            strncmp(option->name, word + 2, length - 2) == 0) {
            *attached = word[length] ? word + length + 1 : NULL;
            return option;
        }
    }
    return NULL;
}
