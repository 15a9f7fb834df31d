/* Starts the agents, and tells each which ranks to spawn. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cli/common/print.h"
#include "cli/launch/output.h"
#include "cli/launch/spawn.h"
#include "cli/launch/state.h"

#define TORCH_PORT 29500

static _Noreturn void exec_command(const struct launcher *launcher, const struct words *command,
                                   int key_pipe, int messages, const char *secret)
{
    /* Whatever ssh or a login script prints is no output of the job. */
    if (dup2(key_pipe, STDIN_FILENO) < 0 || dup2(messages, STDOUT_FILENO) < 0 ||
        dup2(messages, STDERR_FILENO) < 0)
        _exit(127);
    if (plan_sends_key_in_environment(launcher->plan))
        setenv("GDA_KEY", secret, 1);
    execvp(command->items[0], (char *const *)command->items);
    _exit(cli_error(127, "cannot run %s: %s", command->items[0], strerror(errno)));
}

static gda_status start_command(struct launcher *launcher, int index, const char *secret)
{
    struct words command = plan_launch_command(launcher->plan, index, launcher->address);
    struct launch_command *started = &launcher->commands[index];
    int ends[2];

    if (launcher->plan->job->load.failed)
        return gda_out_of_memory();
    /* What srun says of its queue cannot wait. */
    bool held = launcher->captures &&
                (launcher->plan->launcher == LAUNCHER_SSH || launcher->plan->start_apart);
    started->messages = held ? memfd_create("messages", MFD_CLOEXEC) : -1;
    if ((held && started->messages < 0) || pipe2(ends, O_CLOEXEC) != 0)
        return gda_fail_errno("cannot start %s", command.items[0]);
    if (!plan_sends_key_in_environment(launcher->plan))
        dprintf(ends[1], "%s\n", secret);
    close(ends[1]);
    /* SIGTERM has srun kill the agents before they can end the ranks' descendants. One SIGINT only
     * takes it out of the queue, and otherwise it ends when they do. */
    pid_t pid = launcher->plan->launcher == LAUNCHER_SLURM ? process_fork_supervised(5 * TERM_GRACE)
                                                           : process_fork(SESSION_NEW, SIGTERM);
    if (pid == 0)
        exec_command(launcher, &command, ends[0], held ? started->messages : STDERR_FILENO, secret);
    gda_status status = pid < 0 ? gda_fail_errno("cannot start %s", command.items[0]) : GDA_OK;
    close(ends[0]);
    started->pid = pid > 0 ? pid : 0;
    launcher->commands_running += pid > 0;
    return status;
}

gda_status launcher_start_agents(struct launcher *launcher, const char *secret)
{
    fflush(NULL);
    if (launcher->captures)
        GDA_TRY(net_reserve(2 * (size_t)launcher->plan->host_count));
    for (int index = 0; index < plan_launch_command_count(launcher->plan); index++) {
        GDA_TRY(start_command(launcher, index, secret));
        /* The first agents must not wait for the last of thousands to be started. */
        if (index + 1 < plan_launch_command_count(launcher->plan))
            service_step(launcher->service);
    }
    return GDA_OK;
}

/* ssh says last why it failed. srun and mpirun mark it, among warnings and pages of advice. */
static const char *find_reason(enum launcher_kind kind, const char *text)
{
    const char *mark = kind == LAUNCHER_SSH
                           ? strchr(text, '\0')
                           : strstr(text, kind == LAUNCHER_MPI ? "ssh: " : "error: ");
    const char *newline = mark ? memrchr(text, '\n', (size_t)(mark - text)) : NULL;

    return newline ? newline + 1 : mark ? text : NULL;
}

void launcher_take_messages(struct launcher *launcher, int index, char why[static CAUSE_SIZE])
{
    int *file = &launcher->commands[index].messages;
    char text[8192], prefix[300];
    ssize_t got = *file < 0 ? 0 : pread(*file, text, sizeof text - 1, 0);
    size_t size = got > 0 ? (size_t)got : 0;

    gda_close(file);
    while (size && strchr(" \r\n", text[size - 1]))
        size--;
    text[size] = '\0';
    const char *line = find_reason(launcher->plan->launcher, text);
    if (size && line && launcher->hosts[index].state == HOST_AWAITED) {
        snprintf(why, CAUSE_SIZE, "%.*s", (int)strcspn(line, "\r\n"), line);
        size = (size_t)(line - text);
    }
    snprintf(prefix, sizeof prefix, "[%s] ", launcher_host_name(launcher, index));
    if (size)
        output_lines(STDERR_FILENO, prefix, text, size);
}

const char *launcher_host_name(const struct launcher *launcher, int host)
{
    const char *name = launcher->plan->hosts[host].name;

    return name ? name : *launcher->hosts[host].name ? launcher->hosts[host].name : "a node";
}

/* Ours, and torchrun's. Those that differ by rank are the agent's to set. */
static void write_variables(const struct launcher *launcher, int host, FILE *out)
{
    const struct plan *plan = launcher->plan;
    int ranks = plan->job->ranks, port = launcher->hosts[0].free_port;
    const char *first_host = plan_bare_name(launcher_host_name(launcher, 0));

#define VARIABLE(format, value) fprintf(out, format "%c", value, 0)
    VARIABLE("GDA_SIZE=%d", ranks);
    VARIABLE("GDA_ADDRESS=%s", launcher->address);
    VARIABLE("GDA_JOB=%s", launcher->number);
    VARIABLE("WORLD_SIZE=%d", ranks);
    VARIABLE("LOCAL_WORLD_SIZE=%d", plan->hosts[host].count);
    VARIABLE("GROUP_RANK=%d", host);
    VARIABLE("GROUP_WORLD_SIZE=%d", plan->host_count);
    VARIABLE("ROLE_NAME=%s", "default");
    VARIABLE("ROLE_WORLD_SIZE=%d", ranks);
    VARIABLE("MASTER_ADDR=%s", plan->hosts[0].is_here ? plan->address.host : first_host);
    VARIABLE("MASTER_PORT=%d", port ? port : TORCH_PORT);
    VARIABLE("TORCHELASTIC_RUN_ID=%s", launcher->number);
    VARIABLE("TORCHELASTIC_RESTART_COUNT=%d", 0);
    VARIABLE("TORCHELASTIC_MAX_RESTARTS=%d", plan->job->restarts);
    for (size_t i = 0; i < plan->env.count; i++)
        VARIABLE("%s", plan->env.items[i]);
}

bool launcher_spawn_ranks(const struct launcher *launcher, int host)
{
    const struct plan *plan = launcher->plan;
    struct spawn_request request = {
        plan->hosts[host].first, plan->hosts[host].count, (uint32_t)plan->command.count,
        !launcher->captures && isatty(STDOUT_FILENO), plan->job->restarts > 0};
    const char *libraries = getenv("LD_LIBRARY_PATH");
    char *body = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&body, &size);

    if (!out)
        return false;
    char *directory = getcwd(NULL, 0);
    fwrite(&request, sizeof request, 1, out);
    VARIABLE("%s", directory ? directory : ".");
    VARIABLE("%s", libraries ? libraries : "");
    for (size_t i = 0; i < plan->command.count; i++)
        VARIABLE("%s", plan->command.items[i]);
    write_variables(launcher, host, out);
    bool written = fclose(out) == 0;
    if (written)
        service_send_to_agent(launcher->service, host, MSG_SPAWN, body, size);
    free(directory);
    free(body);
    return written;
}
