/* The launcher's event loop: follows the hosts, passes on their output, and ends the job. */
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/common/print.h"
#include "cli/launch/last_calls.h"
#include "cli/launch/output.h"
#include "cli/launch/spawn.h"
#include "cli/launch/state.h"

/* For the agents to end their ranks, and then for ssh, srun or mpirun to return. */
#define ENDING_TIME (6 * TERM_GRACE)
#define COMMAND_EXIT_TIME (5 * GDA_SECOND)
/* A fan-out's command has this many times the patience in which to answer. */
#define ANSWER_PATIENCES 6
/* Agents are given no credit while this much output waits to be written. */
#define MOST_BACKLOG (4 << 20)

void launcher_end_within(struct launcher *launcher, uint64_t time)
{
    launcher->end_at = MIN(launcher->end_at, gda_deadline(time));
}

void launcher_end_for(struct launcher *launcher, const char *format, ...)
{
    char cause[CAUSE_SIZE];
    va_list values;

    va_start(values, format);
    vsnprintf(cause, sizeof cause, format, values);
    va_end(values);
    root_cause_fail(&launcher->root_cause, cause);
    launcher_end_within(launcher, 0);
}

static void handle_output(struct launcher *launcher, int host, const struct message *message)
{
    const struct output *output = (const struct output *)message->body;
    const char *text = message->body + sizeof *output;
    size_t size = message->size - sizeof *output;
    bool result = output->fd == STDOUT_FILENO;
    char prefix[300] = "";

    launcher->hosts[host].uncredited += message->size;
    if (launcher->captures && result) {
        fwrite(text, 1, size, launcher->captures[output->rank].out);
        return;
    }
    /* A benchmark's table or JSON comes from one rank, and is for other programs to read. */
    if (launcher->captures)
        snprintf(prefix, sizeof prefix, "[%s] ", launcher_host_name(launcher, host));
    else if (!result || !launcher->plan->own_command)
        snprintf(prefix, sizeof prefix, "[%d] ", output->rank);
    output_lines(result ? STDOUT_FILENO : STDERR_FILENO, prefix, text, size);
    if (launcher->plan->job->log_dir)
        output_log(output->rank, text, size);
}

static void spawn_ranks(struct launcher *launcher, int host)
{
    if (!launcher_spawn_ranks(launcher, host))
        launcher_end_for(launcher, "out of memory");
}

static void host_gone(struct launcher *launcher, int index, const char *how)
{
    const struct plan_host *planned = &launcher->plan->hosts[index];
    struct host *host = &launcher->hosts[index];

    launcher->awaited -= host->state == HOST_AWAITED;
    launcher->present -= host->state == HOST_PRESENT;
    host->state = HOST_GONE;
    if (!launcher->spawned) {
        launcher_end_for(launcher, "%s was lost before the job began",
                         launcher_host_name(launcher, index));
        return;
    }
    for (int rank = planned->first; rank < planned->first + planned->count; rank++)
        launcher_rank_ended(launcher, rank, RANK_KILLED, how);
    /* Its ranks had all succeeded, but filters of theirs may still have been writing. */
    if (host->lost && !launcher->ending && !launcher->captures && !launcher->plan->job->shrink &&
        !launcher->root_cause.failed)
        launcher_end_for(launcher, "%s was lost before it had sent all its output",
                         launcher_host_name(launcher, index));
}

/* A fan-out goes on without the host. */
static void give_up_host(struct launcher *launcher, int index, const char *why)
{
    service_send_to_agent(launcher->service, index, MSG_END, NULL, 0);
    launcher->hosts[index].lost = true;
    host_gone(launcher, index, why);
}

static void handle_hello(struct launcher *launcher, int index, const struct service_hello *hello)
{
    struct host *host = &launcher->hosts[index];

    if (host->state != HOST_AWAITED || launcher->ending) {
        service_send_to_agent(launcher->service, index, MSG_END, NULL, 0);
        return;
    }
    host->state = HOST_PRESENT;
    host->free_port = hello->size;
    memcpy(host->name, hello->host, sizeof host->name - 1);
    launcher->awaited--;
    launcher->present++;
    if (launcher->captures) {
        launcher->captures[index].arrived = true;
        /* Hosts that are still arriving are slow to start, and not dead. */
        launcher->arrive_by = gda_deadline(launcher->plan->patience);
        launcher->answer_by = gda_deadline(ANSWER_PATIENCES * launcher->plan->patience);
        spawn_ranks(launcher, index);
    }
}

static void handle_agent(void *context, int index, const struct message *message)
{
    struct launcher *launcher = context;
    const struct plan_host *planned = &launcher->plan->hosts[index];
    struct host *host = &launcher->hosts[index];

    if (message && message->type == MSG_HELLO) {
        handle_hello(launcher, index, (const struct service_hello *)message->body);
    } else if (!message || message->type == MSG_DONE) {
        if (message)
            service_send_to_agent(launcher->service, index, MSG_DONE, NULL, 0);
        if (host->state != HOST_PRESENT)
            return;
        host->lost = !message;
        host_gone(launcher, index,
                  message ? "does not end"
                          : "is lost: its host is cut off, or its agent was killed");
    } else if (message->size >= sizeof(struct output)) {
        int rank = *(const int32_t *)message->body;
        if (rank < planned->first || rank >= planned->first + planned->count)
            return;
        if (message->type == MSG_OUTPUT)
            handle_output(launcher, index, message);
        else if (message->type == MSG_ENDED)
            launcher_rank_exited(launcher, message);
        else if (message->type == MSG_STOPPED)
            launcher_rank_stopped(launcher, rank);
        else if (message->type == MSG_STARTED)
            service_rank_started(launcher->service, rank, host->name,
                                 ((const struct started *)message->body)->pid);
    }
}

/* The loop */

/* Only a command whose host never arrived has failed: the agents report all else. */
static void command_ended(struct launcher *launcher, int index, int status)
{
    const struct plan *plan = launcher->plan;
    char how[80], why[CAUSE_SIZE];

    snprintf(why, sizeof why, "the %s launcher %s", launcher_names[plan->launcher],
             process_describe_exit(status, how));
    launcher_take_messages(launcher, index, why);
    for (int host = index; host < plan->host_count; host += plan_launch_command_count(plan)) {
        if (launcher->hosts[host].state != HOST_AWAITED)
            continue;
        if (launcher->captures)
            give_up_host(launcher, host, why);
        else
            launcher_end_for(launcher, "cannot start on %s: the %s launcher %s",
                             launcher_host_name(launcher, host), launcher_names[plan->launcher],
                             how);
    }
}

static void reap_commands(struct launcher *launcher)
{
    for (int index = 0, status; index < plan_launch_command_count(launcher->plan); index++) {
        struct launch_command *command = &launcher->commands[index];
        if (!command->pid || waitpid(command->pid, &status, WNOHANG) <= 0)
            continue;
        command->pid = 0;
        launcher->commands_running--;
        command_ended(launcher, index, status);
    }
}

static void take_signals(struct launcher *launcher)
{
    for (int signal; (signal = process_next_signal(launcher->signals));) {
        if (signal == SIGCHLD) {
            reap_commands(launcher);
            continue;
        }
        launcher_end_for(launcher, "interrupted by signal %d (%s)", signal, strsignal(signal));
        /* After a second interrupt, stop waiting: the agents end their ranks without the
         * launcher. */
        if (launcher->interruptions++)
            launcher->give_up_at = 0;
    }
}

static void give_up_hosts(struct launcher *launcher, enum host_state state, const char *verb,
                          uint64_t waited)
{
    char why[80];

    snprintf(why, sizeof why, "did not %s within %d s", verb, (int)(waited / GDA_SECOND));
    for (int host = 0; host < launcher->plan->host_count; host++) {
        if (launcher->hosts[host].state != state)
            continue;
        if (launcher->captures)
            give_up_host(launcher, host, why);
        else
            launcher_end_for(launcher, "%s did not report in time",
                             launcher_host_name(launcher, host));
    }
}

static void start_ranks(struct launcher *launcher)
{
    const struct job_file *job = launcher->plan->job;

    launcher->spawned = true;
    if (job->log_dir)
        output_empty_logs(job->ranks);
    for (int host = 0; host < launcher->plan->host_count; host++)
        spawn_ranks(launcher, host);
}

static void check_deadlines(struct launcher *launcher)
{
    uint64_t patience = launcher->plan->patience;

    if (launcher->awaited && gda_now() >= launcher->arrive_by)
        give_up_hosts(launcher, HOST_AWAITED, "report", patience);
    if (launcher->present && gda_now() >= launcher->answer_by)
        give_up_hosts(launcher, HOST_PRESENT, "answer", ANSWER_PATIENCES * patience);
    if (launcher->shrink_by != UINT64_MAX &&
        (gda_now() >= launcher->shrink_by || service_is_empty(launcher->service)))
        launcher_end_within(launcher, SURVIVOR_GRACE);
    if (output_error())
        launcher_end_for(launcher, "%s", output_error());
    if (!launcher->ending && gda_now() >= launcher->end_at) {
        launcher->ending = true;
        if (launcher->give_up_at)
            launcher->give_up_at = gda_deadline(ENDING_TIME);
        service_stop(launcher->service, launcher->root_cause.cause);
        for (int host = 0; host < launcher->plan->host_count; host++)
            service_send_to_agent(launcher->service, host, MSG_END, NULL, 0);
    }
    if (!launcher->ending && !launcher->spawned && !launcher->awaited)
        start_ranks(launcher);
}

static void give_credit(struct launcher *launcher)
{
    if (output_backlog() > MOST_BACKLOG)
        return;
    for (int index = 0; index < launcher->plan->host_count; index++) {
        struct host *host = &launcher->hosts[index];
        if (host->uncredited >= OUTPUT_WINDOW / 2) {
            service_send_to_agent(launcher->service, index, MSG_CREDIT, &host->uncredited,
                                  sizeof host->uncredited);
            host->uncredited = 0;
        }
    }
}

/* Time for which the whole job was suspended, as by scontrol, counts towards no deadline. */
static void discount_pause(struct launcher *launcher)
{
    uint64_t *deadlines[] = {&launcher->arrive_by, &launcher->answer_by, &launcher->shrink_by,
                             &launcher->end_at, &launcher->give_up_at};
    uint64_t before = launcher->last_step;
    uint64_t awake = time_awake(&launcher->last_step, SURVIVOR_GRACE);

    for (size_t i = 0; i < sizeof deadlines / sizeof *deadlines; i++)
        if (*deadlines[i] > before && *deadlines[i] != UINT64_MAX)
            *deadlines[i] += launcher->last_step - before - awake;
}

static void step(struct launcher *launcher)
{
    struct pollfd events[] = {{launcher->signals, POLLIN, 0},
                              {service_fd(launcher->service), POLLIN, 0}};

    poll(events, 2, -1);
    discount_pause(launcher);
    service_step(launcher->service);
    if (events[0].revents)
        take_signals(launcher);
    check_deadlines(launcher);
    give_credit(launcher);
}

enum which_hosts {
    UNFINISHED_HOSTS,
    ALL_HOSTS,
};

static void signal_commands(struct launcher *launcher, int signal, enum which_hosts which)
{
    int count = plan_launch_command_count(launcher->plan);

    for (int host = 0; host < launcher->plan->host_count; host++) {
        pid_t pid = launcher->commands[host % count].pid;
        if (pid && (which == ALL_HOSTS || launcher->hosts[host].lost ||
                    launcher->hosts[host].state != HOST_GONE)) {
            kill(pid, signal);
            kill(pid, SIGCONT);
            if (count == 1)
                return;
        }
    }
}

static void await_commands(struct launcher *launcher, uint64_t time)
{
    for (uint64_t deadline = gda_deadline(time);
         launcher->commands_running && launcher->interruptions < 2 && gda_now() < deadline;)
        step(launcher);
}

static void supervise(struct launcher *launcher)
{
    while ((launcher->present || (launcher->awaited && !launcher->ending)) &&
           gda_now() < launcher->give_up_at)
        step(launcher);
    /* A launch command that is still connecting to its host would take long to give up. */
    signal_commands(launcher, SIGTERM, UNFINISHED_HOSTS);
    await_commands(launcher, COMMAND_EXIT_TIME);
    signal_commands(launcher, SIGTERM, ALL_HOSTS);
    await_commands(launcher, TERM_GRACE);
    signal_commands(launcher, SIGKILL, ALL_HOSTS);
}

static gda_status open_service(struct launcher *launcher, const char *secret)
{
    const struct plan *plan = launcher->plan;
    struct service_hello self = hello_from(ROLE_OBSERVER, 0);
    struct service_options options = {
        .credentials.address = plan->address,
        .number = launcher->number,
        .name = plan->job->name,
        .size = plan->job->ranks,
        .liveness = plan->liveness,
        .hosts = plan->host_count,
        .may_shrink = plan->job->shrink,
        .hooks = {.context = launcher, .agent = handle_agent},
    };

    launcher_set_rank_hooks(&options.hooks);
    snprintf(options.owner, sizeof options.owner, "the launcher on %s", self.host);
    GDA_TRY(job_number(NULL, launcher->number));
    GDA_TRY(key_from_secret("the job's key", secret, strlen(secret), &options.credentials.key));
    GDA_TRY(service_open(&options, &launcher->service));
    address_text(&service_credentials(launcher->service)->address, launcher->address);
    return GDA_OK;
}

static gda_status start(struct launcher *launcher)
{
    const struct plan *plan = launcher->plan;
    struct load *load = &plan->job->load;
    size_t hosts = (size_t)plan->host_count, ranks = (size_t)plan->job->ranks;
    char secret[SECRET_SIZE];

    launcher->hosts = load_alloc(load, hosts * sizeof *launcher->hosts);
    launcher->commands = load_alloc(load, hosts * sizeof *launcher->commands);
    launcher->outcomes = load_alloc(load, ranks);
    launcher->host_of = load_alloc(load, ranks * sizeof *launcher->host_of);
    if (load->failed)
        return gda_out_of_memory();
    for (int host = 0; host < plan->host_count; host++)
        for (int local_rank = 0; local_rank < plan->hosts[host].count; local_rank++)
            launcher->host_of[plan->hosts[host].first + local_rank] = host;
    /* The ranks would not be suspended with it, and would take it for dead. */
    signal(SIGTSTP, SIG_IGN);
    launcher->signals = process_watch_signals();
    if (launcher->signals < 0)
        return gda_fail_errno("cannot watch for signals");
    if (plan->job->log_dir)
        GDA_TRY(output_open_logs(plan->job->log_dir));
    GDA_TRY(secret_create(secret));
    GDA_TRY(open_service(launcher, secret));
    GDA_TRY(launcher_start_agents(launcher, secret));
    return output_start();
}

static uint64_t time_to_arrive(const struct plan *plan)
{
    if (plan->launcher == LAUNCHER_SLURM && !plan->allocated)
        return UINT64_MAX;
    /* A short deadline for collectives is no reason to hurry a login. */
    return plan->patience ? plan->patience : MAX(plan->timeout, 60 * GDA_SECOND);
}

static const struct rank_summary *summary_of(const void *service, int rank)
{
    return service_rank(service, rank);
}

/* Takes from the service what must outlast it. */
static void conclude(struct launcher *launcher)
{
    struct root_cause *root_cause = &launcher->root_cause;
    const char *trace_error = service_finish_trace(launcher->service);

    if (root_cause->failed)
        last_calls_print(&(struct last_calls){launcher->plan->job->ranks, summary_of,
                                              launcher->service, output_say});
    if (trace_error)
        root_cause_fail(root_cause, trace_error);
    service_record_end(launcher->service, root_cause->failed ? root_cause->cause : NULL);
}

static int finish(struct launcher *launcher)
{
    if (launcher->root_cause.failed)
        output_say("job %s failed: %s", launcher->plan->job->name, launcher->root_cause.cause);
    /* A reader may take its time, unless the user has asked for an end. */
    while (!output_stop(launcher->interruptions ? GDA_SECOND : GDA_SECOND / 10) &&
           !launcher->interruptions)
        for (int signal; (signal = process_next_signal(launcher->signals));)
            launcher->interruptions += signal != SIGCHLD;
    if (!launcher->root_cause.failed && output_error())
        return cli_error(CLI_FAILED, "%s", output_error());
    return launcher->root_cause.failed || launcher->interruptions ? CLI_FAILED : CLI_OK;
}

int launcher_run(struct plan *plan, struct capture *captures)
{
    struct launcher launcher = {
        .plan = plan,
        .captures = captures,
        .signals = -1,
        .awaited = plan->host_count,
        .spawned = captures != NULL,
        .arrive_by = UINT64_MAX,
        .answer_by = UINT64_MAX,
        .shrink_by = UINT64_MAX,
        .end_at = UINT64_MAX,
        .give_up_at = UINT64_MAX,
    };
    int status =
        start(&launcher) == GDA_OK ? CLI_OK : cli_error(CLI_FAILED, "%s", gda_last_error());

    if (status == CLI_OK) {
        launcher.last_step = gda_now();
        launcher.arrive_by = gda_deadline(time_to_arrive(plan));
        supervise(&launcher);
        if (!captures)
            conclude(&launcher);
    }
    service_close(launcher.service);
    if (status == CLI_OK)
        status = finish(&launcher);
    gda_close(&launcher.signals);
    return status;
}
