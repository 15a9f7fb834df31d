/* Prints --help from the table of commands. */
#include "cli/help.h"

#include <string.h>

enum {
    HELP_COLUMN = 26,
    HELP_WIDTH = 100
};

void cli_print_commands(FILE *out, const char *group)
{
    fputs("Usage: gdactl COMMAND [OPTIONS]\n\nCommands:\n", out);
    for (const struct cli_command *const *each = cli_commands; *each; each++)
        if (!group || cli_in_group(*each, group))
            fprintf(out, "  %-16s%s\n", (*each)->name, (*each)->summary);
    fputs("\n'gdactl COMMAND --help' describes a command; 'gdactl --version' gives the version.\n",
          out);
}

/* Pads a line that has reached `column`, or starts another, so that the descriptions line up. */
static void describe(int column, const char *text)
{
    if (column >= HELP_COLUMN - 1) {
        putchar('\n');
        column = 0;
    }
    printf("%*s%s\n", HELP_COLUMN - column, "", text);
}

static void print_choices(int indent, const char *const *choices)
{
    int column = printf("%*sOne of:", indent, "");

    for (; *choices; choices++) {
        if (column + (int)strlen(*choices) + 2 > HELP_WIDTH)
            column = printf("\n%*s", indent + (int)strlen("One of:"), "");
        column += printf(" %s%s", *choices, choices[1] ? "," : "\n");
    }
}

void cli_print_help(const struct cli_command *command)
{
    const char *operands = command->operands.usage;

    printf("Usage: gdactl %s%s%s%s\n\n%s.\n\n", command->name, command->options ? " [OPTIONS]" : "",
           operands ? " " : "", operands ? operands : "", command->summary);
    if (command->operands.choices) {
        printf("%s:\n", operands);
        print_choices(2, command->operands.choices);
        putchar('\n');
    }
    puts("Options:");
    for (const struct cli_option *option = command->options; option && option->name; option++) {
        int column = option->letter ? printf("  -%c, ", option->letter) : printf("      ");
        column += printf("--%s", option->name);
        if (option->value)
            column += printf(" %s", option->value);
        describe(column, option->help);
        if (option->choices)
            print_choices(HELP_COLUMN, option->choices);
    }
    describe(printf("      --help"), "Print this help");
    if (command->details)
        printf("\n%s\n", command->details);
}
