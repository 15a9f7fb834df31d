/* Starting the agents, and telling each what to run. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/launch/process_tree.h"
#include "cli/launch/state.h"
#include "cli/print.h"

#define TORCH_PORT 29500

static _Noreturn void become_carrier(const struct launch *launch, const struct words *command,
                                     int key_pipe, const char *secret)
{
    /* Whatever ssh or a login script prints is no output of the job. */
    if (dup2(key_pipe, STDIN_FILENO) < 0 || dup2(STDERR_FILENO, STDOUT_FILENO) < 0)
        _exit(127);
    if (plan_sends_key_in_environment(launch->plan))
        setenv("GDA_KEY", secret, 1);
    execvp(command->items[0], (char *const *)command->items);
    _exit(cli_error(127, "cannot run %s: %s", command->items[0], strerror(errno)));
}

static gda_status start_carrier(struct launch *launch, int carrier, const char *secret)
{
    struct words command = plan_carrier(launch->plan, carrier, launch->address);
    int ends[2];

    if (launch->plan->job->load.failed)
        return gda_out_of_memory();
    if (pipe2(ends, O_CLOEXEC) != 0)
        return gda_fail_errno("cannot start %s", command.items[0]);
    if (!plan_sends_key_in_environment(launch->plan))
        dprintf(ends[1], "%s\n", secret);
    close(ends[1]);
    /* SIGTERM has srun kill the agents before they can end the ranks' descendants. One SIGINT only
     * takes it out of the queue, and otherwise it ends when they do. */
    pid_t pid = launch->plan->launcher == LAUNCHER_SLURM ? family_fork_kept(5 * TERM_GRACE)
                                                         : family_fork(SIGTERM);
    if (pid == 0)
        become_carrier(launch, &command, ends[0], secret);
    gda_status status = pid < 0 ? gda_fail_errno("cannot start %s", command.items[0]) : GDA_OK;
    close(ends[0]);
    launch->carriers[carrier] = pid > 0 ? pid : 0;
    launch->carriers_running += pid > 0;
    return status;
}

gda_status launch_carriers(struct launch *launch, const char *secret)
{
    fflush(NULL);
    for (int carrier = 0; carrier < plan_carrier_count(launch->plan); carrier++) {
        GDA_TRY(start_carrier(launch, carrier, secret));
        /* The first agents must not wait for the last of thousands to be started. */
        if (carrier + 1 < plan_carrier_count(launch->plan))
            service_step(launch->service);
    }
    return GDA_OK;
}

const char *launch_host_name(const struct launch *launch, int host)
{
    const char *name = launch->plan->hosts[host].name;

    return name ? name : *launch->hosts[host].name ? launch->hosts[host].name : "a node";
}

static const char *master_address(const struct launch *launch)
{
    const struct plan *plan = launch->plan;

    return plan->hosts[0].is_here ? plan->address.host
                                  : plan_bare_name(launch_host_name(launch, 0));
}

/* Ours, and torchrun's. Those that differ by rank are the agent's to set. */
static void write_variables(const struct launch *launch, int host, FILE *out)
{
    const struct plan *plan = launch->plan;
    int ranks = plan->job->ranks, port = launch->hosts[0].free_port;

#define VARIABLE(format, value) fprintf(out, format "%c", value, 0)
    VARIABLE("GDA_SIZE=%d", ranks);
    VARIABLE("GDA_ADDRESS=%s", launch->address);
    VARIABLE("GDA_JOB=%s", launch->number);
    VARIABLE("WORLD_SIZE=%d", ranks);
    VARIABLE("LOCAL_WORLD_SIZE=%d", plan->hosts[host].count);
    VARIABLE("GROUP_RANK=%d", host);
    VARIABLE("GROUP_WORLD_SIZE=%d", plan->host_count);
    VARIABLE("ROLE_NAME=%s", "default");
    VARIABLE("ROLE_WORLD_SIZE=%d", ranks);
    VARIABLE("MASTER_ADDR=%s", master_address(launch));
    VARIABLE("MASTER_PORT=%d", port ? port : TORCH_PORT);
    VARIABLE("TORCHELASTIC_RUN_ID=%s", launch->number);
    VARIABLE("TORCHELASTIC_RESTART_COUNT=%d", 0);
    VARIABLE("TORCHELASTIC_MAX_RESTARTS=%d", 0);
    for (size_t i = 0; i < plan->env.count; i++)
        VARIABLE("%s", plan->env.items[i]);
}

static struct frame *write_orders(const struct launch *launch, int host, const char *directory)
{
    const struct plan *plan = launch->plan;
    struct orders orders = {plan->hosts[host].first, plan->hosts[host].count,
                            (uint32_t)plan->command.count,
                            !launch->captures && isatty(STDOUT_FILENO)};
    char *words = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&words, &size);

    if (!out)
        return NULL;
    VARIABLE("%s", directory);
    for (size_t i = 0; i < plan->command.count; i++)
        VARIABLE("%s", plan->command.items[i]);
    write_variables(launch, host, out);
    struct frame *frame = fclose(out) == 0 ? frame_create(MSG_ORDERS, sizeof orders + size) : NULL;
    if (frame)
        memcpy(mempcpy(frame->body, &orders, sizeof orders), words, size);
    free(words);
    return frame;
}

void launch_send_orders(struct launch *launch)
{
    char *directory = getcwd(NULL, 0);

    for (int host = 0; host < launch->plan->host_count; host++) {
        struct frame *frame = write_orders(launch, host, directory ? directory : ".");
        service_tell(launch->service, host, frame);
        frame_drop(frame);
    }
    free(directory);
}
