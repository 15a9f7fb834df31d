/* gdactl selftest: runs the other commands and the conformance suite, and reports on them all. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/common/print.h"
#include "cli/common/setting_flags.h"
#include "cli/launch/plan.h"
#include "cli/launch/spawn.h"
#include "ctrl/files/text.h"
#include "dataplane/base/clock.h"
#include "dataplane/base/options.h"

#define STEP_SECONDS 600
#define MOST_WORDS 32
#define MOST_OUTPUT (256 << 10)
#define WORDS(...) ((const char *[]){__VA_ARGS__, NULL})

enum place {
    HERE,
    ON_HOSTS, /* if there are any */
};

struct selftest {
    const struct cli_args *args;
    char program[PATH_MAX], suite[PATH_MAX + 16];
    const char *memory;
    json_t *steps;
    bool failed;
};

static const struct cli_option hosts_options[] = {HOSTS_OPTIONS, {0}};

/* Overwrites what may be secret, should a program have repeated it. It searches the original,
 * since one secret may be part of another. */
static void hide(char *text, const char *original, const char *secret)
{
    for (const char *at = original; secret && strlen(secret) > 3 && (at = strstr(at, secret)); at++)
        memset(text + (at - original), '*', strlen(secret));
}

static void hide_secrets(const struct selftest *test, char *text)
{
    static const char *const marks[] = {"KEY", "TOKEN", "SECRET", "PASSW"};
    static char original[MOST_OUTPUT];

    memcpy(original, text, strlen(text) + 1);
    hide(text, original, cli_value(test->args, "launcher-args"));
    for (char **entry = environ; *entry; entry++) {
        const char *equals = strchr(*entry, '=');
        for (size_t i = 0; equals && i < sizeof marks / sizeof *marks; i++) {
            const char *mark = strcasestr(*entry, marks[i]);
            if (mark && mark < equals)
                hide(text, original, equals + 1);
        }
    }
}

/* Returns how it ended, as waitpid does. Its output, or else why it did not start, goes to `log`.
 */
static int run_program(const char *const *argv, int log)
{
    int ending = W_EXITCODE(CLI_FAILED, 0);
    pid_t child = process_fork(SESSION_SHARED, SIGTERM);

    if (child == 0) {
        int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
        if (nothing >= 0)
            dup2(nothing, STDIN_FILENO);
        dup2(log, STDOUT_FILENO);
        dup2(log, STDERR_FILENO);
        alarm(STEP_SECONDS);
        execv(*argv, (char *const *)argv);
    }
    if (child <= 0)
        dprintf(log, "cannot run %s: %s\n", *argv, strerror(errno));
    if (child == 0)
        _exit(CLI_FAILED);
    if (child > 0)
        waitpid(child, &ending, 0);
    return ending;
}

/* The flags that say where follow the command's name, so that the step's own override them. */
static void make_argv(const struct selftest *test, enum place place, const char *const *words,
                      const char **argv, char flags[][32])
{
    for (; *words && **words != '-'; words++)
        *argv++ = *words;
    for (const struct cli_option *option = hosts_options; place == ON_HOSTS && option->name;
         option++, flags++) {
        if (!cli_value(test->args, option->name))
            continue;
        snprintf(*flags, sizeof *flags, "--%s", option->name);
        *argv++ = *flags;
        *argv++ = cli_value(test->args, option->name);
    }
    while ((*argv++ = *words++))
        continue;
}

/* True if it passed. With `optional`, a path that this machine lacks is no failure. */
static bool run_step(struct selftest *test, const char *name, enum place place,
                     const char *const *words, bool optional)
{
    static char output[MOST_OUTPUT];
    const char *argv[MOST_WORDS];
    char flags[sizeof hosts_options / sizeof *hosts_options][32], how[80];
    int log = memfd_create("output", MFD_CLOEXEC);
    uint64_t start = gda_now();

    fprintf(stderr, "%s: ", name);
    make_argv(test, place, words, argv, flags);
    int ending = run_program(argv, log);
    off_t size = lseek(log, 0, SEEK_END);
    ssize_t got =
        pread(log, output, sizeof output - 1, size < MOST_OUTPUT ? 0 : size - MOST_OUTPUT + 1);
    close(log);
    output[got > 0 ? got : 0] = '\0';

    bool lacking = optional &&
                   (strstr(output, "no allowed path leads") || strstr(output, "try --memory host"));
    hide_secrets(test, output);
    const char *result = !ending ? "passed" : lacking ? "unavailable" : "failed";
    bool late = WIFSIGNALED(ending) && WTERMSIG(ending) == SIGALRM;
    fprintf(stderr, "%s\n", result);
    test->failed |= ending && !lacking;
    json_array_append_new(test->steps,
                          json_pack("{ss ss ss sf so}", "name", name, "result", result, "ending",
                                    late ? "took too long" : process_describe_exit(ending, how),
                                    "seconds", (double)(gda_now() - start) / GDA_SECOND, "output",
                                    cli_json_text(output)));
    return !ending;
}

static void test_path(struct selftest *test, gda_path path, bool optional)
{
    enum place place = path & GDA_NETWORK_PATHS && plan_has_hosts(test->args) ? ON_HOSTS : HERE;
    const char *program = test->program;
    char name[40];

    setenv("GDA_PATH", gda_path_name(path), 1);
    snprintf(name, sizeof name, "put on %s", gda_path_name(path));
    if (!run_step(test, name, place,
                  WORDS(program, "bench", "put_signal", "-b8", "-e2M", "-f64", "-n20",
                        place == HERE ? "--ranks=2" : "--ranks-per-host=1"),
                  optional))
        return;
    snprintf(name, sizeof name, "conformance on %s", gda_path_name(path));
    if (place == HERE)
        run_step(test, name, place, WORDS(test->suite, test->memory, "threads"), false);
    else
        run_step(test, name, place,
                 WORDS(program, "run", "--ranks-per-host=1", "--", test->suite, test->memory,
                       "launched"),
                 false);
}

/* Hands the flags' values to every step, and returns all settings that have one. NULL on an error.
 */
static json_t *export_settings(const struct cli_args *args, gda_job_options *job)
{
    json_t *settings = json_object();

    for (const struct setting *setting = job_settings; setting->name; setting++) {
        const char *flag = cli_value(args, setting->name);
        const char *value = flag ? flag : getenv(setting->variable);
        char source[40];
        snprintf(source, sizeof source, "%s%s", flag ? "--" : "",
                 flag ? setting->name : setting->variable);
        if (!flag && !(value && *value))
            continue;
        if (setting_parse(setting, source, value, job) != GDA_OK) {
            json_decref(settings);
            return NULL;
        }
        json_object_set_new(settings, setting->name, cli_json_text(value));
        if (flag)
            setenv(setting->variable, flag, 1);
    }
    return settings;
}

static const char *text_at(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));

    return text ? text : "";
}

/* Markdown, which also reads well as it is. Indented lines are shown as they are. */
static void print_report(const json_t *report)
{
    json_t *steps = json_object_get(report, "steps"),
           *settings = json_object_get(report, "settings");

    cli_print_line(stdout, "# gdactl %s on Linux %s, with %s memory", text_at(report, "gdactl"),
                   text_at(report, "system"), text_at(report, "memory"));
    puts("");
    for (void *at = json_object_iter(settings); at; at = json_object_iter_next(settings, at))
        cli_print_line(stdout, "    --%-22s %s", json_object_iter_key(at),
                       json_string_value(json_object_iter_value(at)));
    for (size_t i = 0; i < json_array_size(steps); i++)
        printf("    %-24s %s\n", text_at(json_array_get(steps, i), "name"),
               text_at(json_array_get(steps, i), "result"));
    for (size_t i = 0; i < json_array_size(steps); i++) {
        const json_t *step = json_array_get(steps, i);
        printf("\n## %s\n\nIt %s, after %.0f s.\n\n", text_at(step, "name"),
               text_at(step, "ending"), json_real_value(json_object_get(step, "seconds")));
        for (const char *line = text_at(step, "output"); *line; line += *line == '\n') {
            int length = (int)strcspn(line, "\n");
            cli_print_line(stdout, "    %.*s", length, line);
            line += length;
        }
    }
}

static void run_steps(struct selftest *test, unsigned chosen)
{
    const char *program = test->program;
    bool all = !chosen || chosen == GDA_DEFAULT_PATHS;

    run_step(test, "topology", ON_HOSTS, WORDS(program, "topology", "show"), false);
    run_step(test, "doctor", ON_HOSTS, WORDS(program, "doctor"), false);
    run_step(test, "all_reduce", ON_HOSTS,
             WORDS(program, "bench", "all_reduce", "-b8", "-e2M", "-f64", "-n20"), false);
    for (unsigned path = 1; gda_path_name(path); path *= 2)
        if (all || chosen & path)
            test_path(test, (gda_path)path, all);
}

static int run(const struct cli_args *args)
{
    struct selftest test = {.args = args};
    gda_job_options job = {.struct_size = sizeof job};
    struct utsname system = {0};

    if (!realpath("/proc/self/exe", test.program))
        return cli_error(CLI_FAILED, "cannot find this program: %s", strerror(errno));
    snprintf(test.suite, sizeof test.suite, "%.*s/gdactl-conformance",
             (int)(strrchr(test.program, '/') - test.program), test.program);
    if (access(test.suite, X_OK) != 0)
        return cli_error(CLI_FAILED, "cannot run %s: %s; a build with tests installs it",
                         test.suite, strerror(errno));
    json_t *settings = export_settings(args, &job);
    if (!settings)
        return cli_error(CLI_USAGE, "%s", gda_last_error());
    test.memory =
        (job.memory ? job.memory == GDA_MEMORY_GPU : gda_gpu_count() > 0) ? "gpu" : "host";
    setenv("GDA_MEMORY", test.memory, 1);
    setenv("GDA_TIMEOUT", "60s", !job.timeout);
    signal(SIGCHLD, SIG_DFL); /* if it was ignored, there would be no exit status to wait for */
    test.steps = json_array();
    run_steps(&test, job.paths);

    uname(&system);
    json_t *report = json_pack("{si ss ss++ ss so so}", "version", 1, "gdactl", gda_version(),
                               "system", system.release, " ", system.machine, "memory", test.memory,
                               "settings", settings, "steps", test.steps);
    int status = test.failed ? CLI_FAILED : CLI_OK;
    if (!report || cli_value_is(args, "format", "json"))
        return cli_print_json(report, status);
    print_report(report);
    json_decref(report);
    return status;
}

/* The settings' flags follow these. */
static struct cli_option options[CLI_MAX_OPTIONS] = {HOSTS_OPTIONS, CLI_FORMAT_OPTION};

__attribute__((constructor)) static void add_setting_flags(void)
{
    for (const struct setting *setting = job_settings; setting->name; setting++)
        cli_add_setting_flag(options, setting);
}

const struct cli_command cli_selftest = {
    .name = "selftest",
    .summary = "Test every path on this hardware, and write a report",
    .details =
        "It runs the doctor, short benchmarks and the conformance suite, and prints a report\n"
        "that can be attached to a bug. The exit status is 1 if a step fails.",
    .options = options,
    .run = run,
};
