/* A program of the build: prints gdactl(1), from the tables that --help reads. */
#include <stdio.h>

#include "cli/common/command.h"
#include "ctrl/client/settings.h"

/* The leading \& keeps a line that starts with a dot or a quote from being read as a request. */
static void print_text(const char *text)
{
    fputs("\\&", stdout);
    for (; *text; text++) {
        switch (*text) {
        case '\\': fputs("\\e", stdout); break;
        case '-': fputs("\\-", stdout); break;
        case '\n': fputs("\n\\&", stdout); break;
        default: putchar(*text);
        }
    }
}

static void print_choices(const char *const *choices)
{
    fputs("One of: ", stdout);
    for (; *choices; choices++)
        printf("%s%s", *choices, choices[1] ? ", " : ".\n");
}

static void print_option(const struct cli_option *option)
{
    puts(".TP");
    if (option->letter)
        printf("\\fB\\-%c\\fR, ", option->letter);
    fputs("\\fB\\-\\-", stdout);
    print_text(option->name);
    printf("\\fR \\fI%s\\fR\n", option->value ? option->value : "");
    print_text(option->help);
    puts("\n.br");
    if (option->choices)
        print_choices(option->choices);
}

static void print_command(const struct cli_command *command)
{
    const char *operands = command->operands.usage;

    printf(".SS gdactl %s%s %s\n", command->name, command->options ? " [OPTIONS]" : "",
           operands ? operands : "");
    print_text(command->summary);
    puts(".");
    if (command->operands.choices) {
        printf(".TP\n.I %s\n", operands);
        print_choices(command->operands.choices);
    }
    for (const struct cli_option *option = command->options; option && option->name; option++)
        print_option(option);
    if (command->details) {
        puts(".PP");
        print_text(command->details);
        putchar('\n');
    }
}

int main(void)
{
    puts(".TH GDACTL 1 \"\" \"gdactl " GDA_VERSION "\"\n.nh\n.ad l\n"
         ".SH NAME\ngdactl \\- map, check, launch and measure GPU communication\n"
         ".SH SYNOPSIS\n.B gdactl\n.I COMMAND\n[OPTIONS]\n"
         ".SH COMMANDS");
    for (const struct cli_command *const *each = cli_commands; *each; each++)
        print_command(*each);
    puts(".SH ENVIRONMENT\nEach of these stands in for an option that is not given.");
    for (const struct setting *setting = job_settings; setting->name; setting++)
        printf(".TP\n.B %s\n\\-\\-%s\n", setting->variable, setting->name);
    puts(".SH EXIT STATUS\n"
         ".TP\n0\nSuccess.\n"
         ".TP\n1\nThe work ran and failed, or this machine cannot do it.\n"
         ".TP\n2\nBad usage or a bad file.\n"
         ".SH SEE ALSO\n"
         ".BR gdactl-ctrl (3),\n.BR gdactl-dataplane (3),\n.BR gdactl-device (3),\n"
         "and the manual in share/doc/gdactl.");
    return fflush(stdout) != 0 || ferror(stdout);
}
