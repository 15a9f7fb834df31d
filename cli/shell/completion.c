/* Completion from the command table, for bash and for gdactl's own shell. */
#include "cli/shell/completion.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "cli/common/print.h"
#include "ctrl/files/text.h"

static void offer(FILE *out, const char *typed, const char *dashes, const char *word, size_t length)
{
    char whole[128];

    snprintf(whole, sizeof(whole), "%s%.*s", dashes, (int)length, word);
    if (strncmp(whole, typed, strlen(typed)) == 0)
        fprintf(out, "%s\n", whole);
}

static void offer_choices(FILE *out, const char *typed, const char *const *choices)
{
    for (; choices && *choices; choices++)
        offer(out, typed, "", *choices, strlen(*choices));
}

/* Completes what follows the first `kept` bytes that were typed. */
static void offer_listed(FILE *out, const char *typed, size_t kept, cli_lister *list)
{
    char *lines = NULL, *rest = NULL;
    size_t size = 0;
    FILE *listed = list ? open_memstream(&lines, &size) : NULL;

    if (!listed)
        return;
    list(listed);
    if (fclose(listed) == 0)
        for (char *word = strtok_r(lines, "\n", &rest); word; word = strtok_r(NULL, "\n", &rest))
            if (text_starts(word, typed + kept))
                fprintf(out, "%.*s%s\n", (int)kept, typed, word);
    free(lines);
}

static void offer_values(FILE *out, const char *typed, const struct cli_option *option)
{
    const char *comma = strrchr(typed, ',');

    offer_choices(out, typed, option->choices);
    offer_listed(out, typed, comma ? (size_t)(comma + 1 - typed) : strspn(typed, "^"),
                 cli_lister_for(option));
}

/* Bash makes words of these, also in the middle of a value such as user@host:8. */
static bool is_break(const char *word)
{
    return *word && !word[strspn(word, "=:@")];
}

static void offer_commands(FILE *out, int count, char *const *words)
{
    const char *previous = "";

    for (const struct cli_command *const *each = cli_commands; *each; each++) {
        const char *name = (*each)->name;
        size_t first = strcspn(name, " ");

        if (count == 1 && (strcspn(previous, " ") != first || strncmp(previous, name, first) != 0))
            offer(out, words[0], "", name, first);
        if (count == 2 && cli_in_group(*each, words[0]))
            offer(out, words[1], "", name + first + 1, strlen(name + first + 1));
        previous = name;
    }
    if (count == 1 && words[0][0] == '-')
        offer_choices(out, words[0], (const char *const[]){"--help", "--version", NULL});
}

bool cli_complete(FILE *out, int count, char *const *words)
{
    const char *typed = words[count - 1];
    const struct cli_option *waiting = NULL;
    int at = 0, operands = 0;

    if (count > 1 && strcmp(words[0], "help") == 0) {
        offer_commands(out, count - 1, words + 1);
        return false;
    }
    const struct cli_command *command = cli_find_command(count - 1, words, &at);
    /* A command's name may also begin a longer one, as "bench" does. */
    offer_commands(out, count, words);
    if (!command)
        return false;
    for (; at < count - 1; at++) {
        const char *attached;
        const struct cli_option *option = cli_find_option(command, words[at], &attached);
        if (waiting || is_break(words[at]) || is_break(words[at - 1]))
            waiting = strcmp(words[at], "=") == 0 ? waiting : NULL;
        else if (command->operands.command && strcmp(words[at], "--") == 0)
            return true;
        else if (option && option->value && !attached)
            waiting = option;
        else if (words[at][0] != '-')
            operands++;
    }
    if (waiting) {
        offer_values(out, strcmp(typed, "=") == 0 ? "" : typed, waiting);
        return waiting->file;
    }
    if (is_break(typed) || is_break(words[count - 2]))
        return false;
    if (typed[0] != '-' && operands < command->operands.max) {
        offer_choices(out, typed, command->operands.choices);
        offer_listed(out, typed, 0, command->operands.list);
        return command->operands.file;
    }
    for (const struct cli_option *option = command->options; option && option->name; option++)
        offer(out, typed, "--", option->name, strlen(option->name));
    offer(out, typed, "--", "help", strlen("help"));
    return false;
}

/* The script asks the program each time, so it never falls behind the table. */
static const char bash_script[] =
    "_gdactl() {\n"
    "    local line\n"
    "    COMPREPLY=()\n"
    "    while IFS= read -r line; do\n"
    "        if [ \"$line\" = / ]; then compopt -o default; continue; fi\n"
    "        [[ $line == *[!-[:alnum:]_.,^]* ]] && printf -v line %q \"$line\"\n"
    "        COMPREPLY+=(\"$line\")\n"
    "    done < <(\"$1\" completion --words -- \"${COMP_WORDS[@]:1:COMP_CWORD}\" 2>/dev/null)\n"
    "}\n"
    "complete -F _gdactl gdactl\n";

static void list_shells(FILE *out)
{
    fputs("bash\n", out);
}

static int run(const struct cli_args *args)
{
    if (cli_value(args, "words")) {
        if (cli_complete(stdout, args->operand_count, args->operands))
            puts("/");
        return CLI_OK;
    }
    if (args->operand_count != 1 || strcmp(args->operands[0], "bash") != 0)
        return cli_error(CLI_USAGE, "completion is for bash only: 'gdactl completion bash'");
    fputs(bash_script, stdout);
    return CLI_OK;
}

static const struct cli_option options[] = {
    {.name = "words", .help = "Complete the last operand, as the script does; / means any file"},
    {0},
};

const struct cli_command cli_completion = {
    .name = "completion",
    .summary = "Print the script that completes gdactl's commands in bash",
    .details = "Load it with: source <(gdactl completion bash)",
    .options = options,
    .operands = {.usage = "bash", .min = 1, .max = INT_MAX, .list = list_shells},
    .run = run,
};
