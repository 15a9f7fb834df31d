/* gdactl shell: each line runs in a process of its own, so a command may start GPU runtimes and
 * threads, or be interrupted, and leave nothing behind in the shell. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include <wordexp.h>

#include <readline/history.h>
#include <readline/readline.h>

#include "cli/common/print.h"
#include "cli/shell/completion.h"
#include "ctrl/files/text.h"

#define HISTORY_LINES 1000
#define MAX_WORDS 256
#define LEAVE (-1)

static volatile sig_atomic_t child, interrupted;
static bool terminal; /* whether commands come from one, and not from a script */

static void on_interrupt(int number, siginfo_t *info, void *context)
{
    int saved = errno;

    (void)context;
    interrupted = 1;
    /* A terminal signals the command too; kill(1) reaches only the shell. */
    if (child > 0 && info->si_code != SI_KERNEL)
        kill(child, number);
    errno = saved;
}

/* Readline's own reader sleeps through a Ctrl-C that comes just before it starts to wait. */
static int read_key(FILE *in)
{
    struct pollfd input = {.fd = fileno(in), .events = POLLIN};
    sigset_t all, usual;

    sigfillset(&all);
    for (;;) {
        sigprocmask(SIG_BLOCK, &all, &usual);
        bool ready = !interrupted && !rl_pending_signal() &&
                     (ppoll(&input, 1, NULL, &usual) > 0 || errno != EINTR);
        sigprocmask(SIG_SETMASK, &usual, NULL);
        rl_check_signals();
        if (interrupted) {
            interrupted = 0;
            rl_replace_line("", 1);
            rl_crlf();
            rl_on_new_line();
            rl_redisplay();
        } else if (ready) {
            return rl_getc(in);
        }
    }
}

static char *offers; /* what cli_complete wrote */

static char *next_offer(const char *typed, int state)
{
    static char *rest;

    (void)typed;
    const char *line = strtok_r(state == 0 ? offers : NULL, "\n", &rest);
    return line ? strdup(line) : NULL;
}

static char **complete(const char *typed, int start, int end)
{
    char *before = strndup(rl_line_buffer, (size_t)start), *words[MAX_WORDS], *rest = NULL;
    char **matches = NULL;
    size_t size = 0;
    int count = 0;

    (void)end;
    FILE *out = before ? open_memstream(&offers, &size) : NULL;
    if (out) {
        for (char *word = strtok_r(before, " \t=", &rest); word && count < MAX_WORDS - 1;
             word = strtok_r(NULL, " \t=", &rest))
            words[count++] = word;
        words[count++] = (char *)typed;
        int skipped = count > 1 && strcmp(words[0], "gdactl") == 0;
        bool folder = count == 2 && strcmp(words[0], "cd") == 0;
        rl_attempted_completion_over =
            !folder && !cli_complete(out, count - skipped, words + skipped);
        for (const char *const *own = (const char *const[]){"cd", "exit", "help", NULL}; *own;
             own++)
            if (count == 1 && text_starts(*own, typed))
                fprintf(out, "%s\n", *own);
        if (fclose(out) == 0)
            matches = rl_completion_matches(typed, next_offer);
        free(offers);
    }
    free(before);
    return matches;
}

static int spawn(char **argv)
{
    posix_spawn_file_actions_t actions;
    int status = 0;
    pid_t pid = 0;

    posix_spawn_file_actions_init(&actions);
    if (!terminal) /* The rest of the input is the shell's. */
        posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    interrupted = 0;
    int error = posix_spawn(&pid, "/proc/self/exe", &actions, NULL, argv, environ);
    posix_spawn_file_actions_destroy(&actions);
    if (error)
        return cli_error(CLI_FAILED, "cannot start the command: %s", strerror(error));
    child = pid;
    if (interrupted)
        kill(pid, SIGINT);
    while (waitpid(pid, &status, 0) < 0 && errno == EINTR)
        continue;
    child = 0;
    interrupted = 0;
    if (WIFEXITED(status))
        return WEXITSTATUS(status);
    if (terminal)
        fputc('\n', stderr);
    return cli_error(CLI_FAILED, "the command ended: %s", strsignal(WTERMSIG(status)));
}

/* argv[0] is free for the program's name. */
static int run_words(size_t count, char **argv)
{
    if (count > 0 && strcmp(argv[1], "gdactl") == 0) /* a line pasted from the manual */
        return run_words(count - 1, argv + 1);
    if (count == 0)
        return CLI_OK;
    if (strcmp(argv[1], "exit") == 0 || strcmp(argv[1], "quit") == 0)
        return LEAVE;
    if (strcmp(argv[1], "cd") != 0) {
        char *slot = argv[0];
        argv[0] = "gdactl";
        int status = spawn(argv);
        argv[0] = slot;
        return status;
    }
    if (count != 2)
        return cli_error(CLI_USAGE, "cd takes one folder");
    if (chdir(argv[2]) != 0)
        return cli_error(CLI_FAILED, "cannot enter %s: %s", argv[2], strerror(errno));
    return CLI_OK;
}

/* Cuts off the line's end and its comment, neither of which wordexp knows. */
static void trim(char *line)
{
    char quote = 0;

    line[strcspn(line, "\r\n")] = '\0';
    for (char *at = line; *at; at++) {
        if (*at == '\\' && quote != '\'' && at[1]) {
            at++;
        } else if (quote ? *at == quote : *at == '"' || *at == '\'') {
            quote = (char)(quote ? 0 : *at);
        } else if (!quote && *at == '#' && (at == line || at[-1] == ' ' || at[-1] == '\t')) {
            *at = '\0';
            return;
        }
    }
}

static int run_line(char *line)
{
    wordexp_t words = {.we_offs = 1};

    trim(line);
    int error = wordexp(line, &words, WRDE_DOOFFS | WRDE_NOCMD);
    if (error == WRDE_SYNTAX)
        return cli_error(CLI_USAGE, "a quote is not closed in: %s", line);
    if (error)
        return cli_error(CLI_USAGE, "this shell has no pipes, redirections or $(...); put "
                                    "| & ; < > ( ) { } and ` in single quotes");
    int status = run_words(words.we_wordc, words.we_wordv);
    wordfree(&words);
    return status;
}

static int run_script(void)
{
    static const char bom[] = "\xef\xbb\xbf";
    char *line = NULL;
    size_t size = 0;
    int worst = CLI_OK, status = CLI_OK;

    while (status != LEAVE && getline(&line, &size, stdin) >= 0) {
        status = run_line(text_starts(line, bom) ? line + strlen(bom) : line);
        worst = status > worst ? status : worst;
    }
    free(line);
    return worst;
}

/* Makes the history file if need be. Returns its path, or NULL where history cannot be kept. */
static char *open_history(void)
{
    const char *home = getenv("HOME");
    char *path = NULL;

    if (!home || asprintf(&path, "%s/.gdactl_history", home) < 0)
        return NULL;
    int file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    if (file >= 0)
        close(file);
    history_truncate_file(path, HISTORY_LINES);
    read_history(path);
    return path;
}

static int run_terminal(void)
{
    rl_readline_name = "gdactl";
    rl_attempted_completion_function = complete;
    rl_completer_word_break_characters = " \t=\"'";
    rl_completer_quote_characters = "\"'";
    rl_filename_quote_characters = " \t\"'\\|&;<>(){}$`*?[#";
    rl_getc_function = read_key;
    rl_outstream = stderr;
    using_history();
    char *history = open_history();

    for (int status = CLI_OK; status != LEAVE;) {
        char *line = readline("gdactl> ");
        if (!line) {
            fputc('\n', stderr);
            break;
        }
        if (line[strspn(line, " \t")]) {
            add_history(line);
            if (history)
                append_history(1, history);
        }
        status = run_line(line);
        free(line);
    }
    free(history);
    return CLI_OK;
}

static int run(const struct cli_args *args)
{
    terminal = isatty(STDIN_FILENO);
    struct sigaction action = {.sa_sigaction = on_interrupt,
                               .sa_flags = SA_SIGINFO | (terminal ? 0 : SA_RESTART)};

    (void)args;
    sigaction(SIGINT, &action, NULL);
    return terminal ? run_terminal() : run_script();
}

const struct cli_command cli_shell = {
    .name = "shell",
    .summary = "Run commands at a prompt, or from standard input",
    .details = "Tab completes, Ctrl-C ends the running command, and 'exit' or Ctrl-D leaves.\n"
               "With piped input, the exit status is the highest of the commands'.",
    .run = run,
};
