/* Turns a command line into a call of one command, or into its --help. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/common/print.h"
#include "ctrl/client/settings.h"
#include "ctrl/files/text.h"

#define HELP_COLUMN 26
#define HELP_WIDTH 100

/* Lists the commands, or only those of a group. */
static void print_commands(FILE *out, const char *group)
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

static void print_help(const struct cli_command *command)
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

static bool asks_for_help(const char *word)
{
    return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0;
}

static int check_choice(const char *dashes, const char *what, const char *const *choices,
                        const char *value)
{
    char list[512] = "";

    if (!choices)
        return CLI_OK;
    for (const char *const *choice = choices; *choice; choice++) {
        const char *separator = choice[1] ? ", " : " or ";
        if (strcmp(*choice, value) == 0)
            return CLI_OK;
        text_append(list, sizeof(list), "%s%s", *list ? separator : "", *choice);
    }
    return cli_error(CLI_USAGE, "%s%s takes %s, not '%s'", dashes, what, list, value);
}

static int unknown_option(const struct cli_command *command, const char *word)
{
    char name[64];
    struct text_guess guess = {.word = name};

    snprintf(name, sizeof(name), "%s", word + strspn(word, "-"));
    name[strcspn(name, "=")] = '\0';
    for (const struct cli_option *option = command->options; option && option->name; option++)
        text_guess_offer(&guess, option->name);
    if (guess.best)
        return cli_error(CLI_USAGE, "unknown option '%s'; did you mean --%s?", word, guess.best);
    return cli_error(CLI_USAGE, "unknown option '%s'; see 'gdactl %s --help'", word, command->name);
}

/* Takes the option at argv[*at], and moves *at on to its value where that is a word of its own. */
static int take_option(struct cli_args *args, int *at)
{
    const char *value;
    const struct cli_option *option = cli_find_option(args->command, args->argv[*at], &value);

    if (!option)
        return unknown_option(args->command, args->argv[*at]);
    if (!option->value && value)
        return cli_error(CLI_USAGE, "--%s takes no value", option->name);
    if (option->value && !value) {
        if (++*at == args->argc)
            return cli_error(CLI_USAGE, "--%s needs a value: %s", option->name, option->value);
        value = args->argv[*at];
    }
    value = value ? value : "";
    args->values[option - args->command->options] = value;
    return check_choice("--", option->name, option->choices, value);
}

static int parse_and_run(struct cli_args *args, int at)
{
    const struct cli_command *command = args->command;
    const struct cli_operands *wanted = &command->operands;
    bool options = true;

    for (; at < args->argc; at++) {
        char *word = args->argv[at];
        const char *attached;

        if (!options || word[0] != '-' || !word[1]) {
            args->operands[args->operand_count++] = word;
            if (args->operand_count > wanted->max && wanted->command)
                return cli_error(CLI_USAGE, "unexpected '%s'; a command to run goes after --",
                                 word);
            if (args->operand_count > wanted->max)
                return cli_error(CLI_USAGE, "unexpected '%s'; see 'gdactl %s --help'", word,
                                 command->name);
            GDA_TRY(check_choice("", command->name, wanted->choices, word));
        } else if (strcmp(word, "--") == 0 && wanted->command) {
            args->command_words = args->argv + at + 1;
            break;
        } else if (strcmp(word, "--") == 0) {
            options = false;
        } else if (asks_for_help(word) && !cli_find_option(command, word, &attached)) {
            print_help(command);
            return CLI_OK;
        } else {
            GDA_TRY(take_option(args, &at));
        }
    }
    if (args->operand_count < wanted->min)
        return cli_error(CLI_USAGE, "%s needs %s; see 'gdactl %s --help'", command->name,
                         wanted->usage, command->name);
    return command->run(args);
}

/* Answers words that name no command: with a list if that was asked for, else with an error. */
static int no_command(int count, char **words, bool help)
{
    char typed[128];
    struct text_guess guess = {.word = typed};
    bool grouped = false;

    for (const struct cli_command *const *each = cli_commands; *each && count > 0; each++)
        grouped = grouped || cli_in_group(*each, words[0]);
    const char *group = grouped ? words[0] : NULL;
    int next = grouped ? 1 : 0;
    if (count == next || asks_for_help(words[next])) {
        help = help || count > next;
        print_commands(help ? stdout : stderr, group);
        return help ? CLI_OK : CLI_USAGE;
    }
    snprintf(typed, sizeof(typed), "%s%s%s", grouped ? group : "", grouped ? " " : "", words[next]);
    for (const struct cli_command *const *each = cli_commands; *each; each++)
        text_guess_offer(&guess, (*each)->name);
    if (guess.best)
        return cli_error(CLI_USAGE, "unknown command '%s'; did you mean '%s'?", typed, guess.best);
    return cli_error(CLI_USAGE, "unknown command '%s'; see 'gdactl --help'", typed);
}

static int dispatch(int argc, char **argv)
{
    struct cli_args args = {.argc = argc, .argv = argv};
    bool help = argc > 1 && strcmp(argv[1], "help") == 0;
    int first = help ? 2 : 1, used = 0;

    if (argc > 1 && strcmp(argv[1], "--version") == 0) {
        puts("gdactl " GDA_VERSION);
        return CLI_OK;
    }
    args.command = cli_find_command(argc - first, argv + first, &used);
    if (!args.command)
        return no_command(argc > first ? argc - first : 0, argv + first, help);
    if (help) {
        print_help(args.command);
        return CLI_OK;
    }
    args.operands = calloc((size_t)argc, sizeof(*args.operands));
    if (!args.operands)
        return cli_error(CLI_FAILED, "out of memory");
    int status = parse_and_run(&args, first + used);
    free(args.operands);
    return status;
}

/* A socket must not take the number of a closed stream. Using one still fails, with EBADF. */
static void reserve_closed_streams(void)
{
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0)
            open("/dev/null", fd == STDIN_FILENO ? O_WRONLY : O_RDONLY);
}

int main(int argc, char **argv)
{
    reserve_closed_streams();
    for (char **entry = environ; *entry; entry++)
        if (strncmp(*entry, "GDA_", 4) == 0 && !settings_know(*entry))
            cli_warn("%.*s is not a setting of gdactl, and is ignored", (int)strcspn(*entry, "="),
                     *entry);
    int status = dispatch(argc, argv);
    if (fflush(stdout) != 0)
        return cli_error(CLI_FAILED, "cannot write the output: %s", strerror(errno));
    return ferror(stdout) ? cli_error(CLI_FAILED, "cannot write the output") : status;
}
