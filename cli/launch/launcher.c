/* The launcher's event loop: follows agents and ranks, and decides when the job ends. */
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/common/print.h"
#include "cli/launch/output.h"
#include "cli/launch/spawn.h"
#include "cli/launch/state.h"

/* For the survivors of a failure to print their errors and leave. */
#define SURVIVOR_GRACE (2 * GDA_SECOND)
/* For the agents to end their ranks, and then for ssh, srun or mpirun to return. */
#define ENDING_TIME (6 * TERM_GRACE)
#define COMMAND_EXIT_TIME (5 * GDA_SECOND)
/* Agents are given no credit while this much output waits to be written. */
#define MOST_BACKLOG (4 << 20)

static void end_within(struct launcher *launcher, uint64_t time)
{
    launcher->end_at = MIN(launcher->end_at, gda_deadline(time));
}

__attribute__((format(printf, 2, 3))) static void end_for(struct launcher *launcher,
                                                          const char *format, ...)
{
    char cause[CAUSE_SIZE];
    va_list values;

    va_start(values, format);
    vsnprintf(cause, sizeof cause, format, values);
    va_end(values);
    root_cause_fail(&launcher->root_cause, cause);
    end_within(launcher, 0);
}

static void after_failure(struct launcher *launcher, const char *cause)
{
    if (!launcher->plan->job->shrink) {
        /* The status of the rank that died first may still be on its way. */
        bool settled =
            service_is_empty(launcher->service) && launcher->root_cause.evidence != EVIDENCE_HINT;
        end_within(launcher, settled ? 0 : SURVIVOR_GRACE);
        return;
    }
    output_say("%s", cause);
    launcher->shrink_by = MIN(launcher->shrink_by, gda_deadline(launcher->plan->timeout));
}

/* The service's hooks */

static void kill_rank(struct launcher *launcher, int rank)
{
    service_send_to_agent(launcher->service, launcher->host_of[rank], MSG_KILL, &(int32_t){rank},
                          sizeof(int32_t));
}

/* A death counts by itself, as a script around the rank may hide its status, or go on. */
static void rank_lost(void *context, int rank, enum loss loss, const char *cause)
{
    struct launcher *launcher = context;

    if (launcher->ending)
        return;
    if (loss == LOSS_EXIT) {
        root_cause_hint(&launcher->root_cause, rank, cause);
        return;
    }
    if (loss == LOSS_DEATH) {
        root_cause_death(&launcher->root_cause, rank, cause);
    } else {
        root_cause_exit(&launcher->root_cause, rank, RANK_KILLED, cause);
        launcher->outcomes[rank] = OUTCOME_GIVEN_UP;
        kill_rank(launcher, rank);
    }
    after_failure(launcher, cause);
}

static void communicator_failed(void *context, const char *cause)
{
    struct launcher *launcher = context;

    if (!launcher->ending)
        root_cause_hint(&launcher->root_cause, -1, cause);
}

static void job_shrunk(void *context, int survivors)
{
    struct launcher *launcher = context;

    if (launcher->end_at != UINT64_MAX)
        return;
    launcher->root_cause = (struct root_cause){0};
    launcher->shrink_by = UINT64_MAX;
    for (int rank = 0; rank < launcher->plan->job->ranks; rank++) {
        enum rank_state state = service_rank(launcher->service, rank)->state;
        if (launcher->outcomes[rank] != OUTCOME_OPEN || state == RANK_JOINED)
            continue;
        launcher->outcomes[rank] = OUTCOME_GIVEN_UP;
        if (state != RANK_LEFT)
            kill_rank(launcher, rank);
    }
    output_say("%d of %d ranks go on", survivors, launcher->plan->job->ranks);
}

static void stop_asked(void *context)
{
    end_for(context, "stopped by 'gdactl stop'");
}

/* `what` says in words what happened to the rank's process. */
static void rank_ended(struct launcher *launcher, int rank, enum rank_exit how, const char *what)
{
    enum rank_outcome outcome = launcher->outcomes[rank];
    char cause[CAUSE_SIZE];

    if (outcome == OUTCOME_ENDED)
        return;
    launcher->outcomes[rank] = OUTCOME_ENDED;
    snprintf(cause, sizeof cause, "rank %d (on %s) %s", rank,
             launcher_host_name(launcher, launcher->host_of[rank]), what);
    bool counts = outcome == OUTCOME_OPEN && !launcher->ending;
    bool joined = service_rank(launcher->service, rank)->state != RANK_ABSENT;
    if (how != RANK_SUCCEEDED && counts) {
        if (joined && *launcher->unjoined_cause)
            root_cause_hint(&launcher->root_cause, -1, launcher->unjoined_cause);
        root_cause_exit(&launcher->root_cause, rank, how, cause);
        after_failure(launcher, cause);
    } else if (counts && !joined && !*launcher->unjoined_cause) {
        snprintf(launcher->unjoined_cause, sizeof launcher->unjoined_cause,
                 "%.400s without joining", cause);
    }
    service_rank_reaped(launcher->service, rank, cause);
    /* Ranks that a shrink left behind do not hold the job. */
    if (launcher->plan->job->shrink &&
        !memchr(launcher->outcomes, OUTCOME_OPEN, (size_t)launcher->plan->job->ranks))
        end_within(launcher, SURVIVOR_GRACE);
}

/* The service watches only the ranks that are in the job. */
static void rank_stopped(struct launcher *launcher, int rank)
{
    if (launcher->outcomes[rank] != OUTCOME_OPEN ||
        service_rank(launcher->service, rank)->state == RANK_JOINED)
        return;
    kill_rank(launcher, rank);
    rank_ended(launcher, rank, RANK_KILLED, "is stopped");
}

static void handle_exit(struct launcher *launcher, const struct message *message)
{
    const struct ending *ending = (const struct ending *)message->body;
    int status = ending->status;
    bool failed = status && !(launcher->captures && status == W_EXITCODE(1, 0));
    bool killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
    char how[160];

    if (message->size > sizeof *ending)
        snprintf(how, sizeof how, "could not start: %s", message->body + sizeof *ending);
    else
        process_describe_exit(status, how);
    rank_ended(launcher, ending->rank,
               killed   ? RANK_KILLED
               : failed ? RANK_FAILED
                        : RANK_SUCCEEDED,
               how);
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
        fwrite(text, 1, size, launcher->captures[output->rank]);
        return;
    }
    /* A benchmark's table or JSON comes from one rank, and is for other programs to read. */
    if (launcher->captures)
        snprintf(prefix, sizeof prefix, "[%s] ", launcher_host_name(launcher, host));
    else if (!result || launcher->plan->job->command.count)
        snprintf(prefix, sizeof prefix, "[%d] ", output->rank);
    output_lines(result ? STDOUT_FILENO : STDERR_FILENO, prefix, text, size);
}

static void host_gone(struct launcher *launcher, int index, const char *how)
{
    const struct plan_host *planned = &launcher->plan->hosts[index];
    struct host *host = &launcher->hosts[index];

    launcher->awaited -= host->state == HOST_AWAITED;
    launcher->present -= host->state == HOST_PRESENT;
    host->state = HOST_GONE;
    if (!launcher->spawned)
        end_for(launcher, "%s was lost before the job began", launcher_host_name(launcher, index));
    for (int rank = planned->first; launcher->spawned && rank < planned->first + planned->count;
         rank++)
        rank_ended(launcher, rank, RANK_KILLED, how);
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
            handle_exit(launcher, message);
        else if (message->type == MSG_STOPPED)
            rank_stopped(launcher, rank);
        else if (message->type == MSG_STARTED)
            service_rank_started(launcher->service, rank, host->name,
                                 ((const struct started *)message->body)->pid);
    }
}

/* The loop */

static void reap_commands(struct launcher *launcher)
{
    int count = plan_launch_command_count(launcher->plan), status;
    char how[80];

    for (int index = 0; index < count; index++) {
        if (!launcher->command_pids[index] ||
            waitpid(launcher->command_pids[index], &status, WNOHANG) <= 0)
            continue;
        launcher->command_pids[index] = 0;
        launcher->commands_running--;
        for (int host = index; host < launcher->plan->host_count; host += count)
            if (launcher->hosts[host].state == HOST_AWAITED)
                end_for(launcher, "cannot start on %s: the %s launcher %s",
                        launcher_host_name(launcher, host),
                        launcher_names[launcher->plan->launcher],
                        process_describe_exit(status, how));
    }
}

static void take_signals(struct launcher *launcher)
{
    for (int signal; (signal = process_next_signal(launcher->signals));) {
        if (signal == SIGCHLD) {
            reap_commands(launcher);
            continue;
        }
        end_for(launcher, "interrupted by signal %d (%s)", signal, strsignal(signal));
        /* After a second interrupt, stop waiting: the agents end their ranks without the
         * launcher. */
        if (launcher->interruptions++)
            launcher->give_up_at = 0;
    }
}

static void check_deadlines(struct launcher *launcher)
{
    for (int host = 0; launcher->awaited && gda_now() >= launcher->arrive_by; host++) {
        if (launcher->hosts[host].state == HOST_AWAITED) {
            end_for(launcher, "%s did not report in time", launcher_host_name(launcher, host));
            break;
        }
    }
    if (launcher->shrink_by != UINT64_MAX &&
        (gda_now() >= launcher->shrink_by || service_is_empty(launcher->service)))
        end_within(launcher, SURVIVOR_GRACE);
    if (output_error())
        end_for(launcher, "cannot write the output: %s", strerror(output_error()));
    if (!launcher->ending && gda_now() >= launcher->end_at) {
        launcher->ending = true;
        if (launcher->give_up_at)
            launcher->give_up_at = gda_deadline(ENDING_TIME);
        service_stop(launcher->service, launcher->root_cause.cause);
        for (int host = 0; host < launcher->plan->host_count; host++)
            service_send_to_agent(launcher->service, host, MSG_END, NULL, 0);
    }
    if (!launcher->ending && !launcher->spawned && !launcher->awaited) {
        launcher->spawned = true;
        for (int host = 0; host < launcher->plan->host_count; host++)
            if (!launcher_spawn_ranks(launcher, host))
                end_for(launcher, "out of memory");
    }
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

static void step(struct launcher *launcher)
{
    struct pollfd events[] = {{launcher->signals, POLLIN, 0},
                              {service_fd(launcher->service), POLLIN, 0}};

    poll(events, 2, -1);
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
        pid_t pid = launcher->command_pids[host % count];
        if (pid && (which == ALL_HOSTS || launcher->hosts[host].lost ||
                    launcher->hosts[host].state != HOST_GONE)) {
            kill(pid, signal);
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
        .hooks = {launcher, handle_agent, rank_lost, communicator_failed, job_shrunk, stop_asked},
    };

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
    launcher->command_pids = load_alloc(load, hosts * sizeof *launcher->command_pids);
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
    GDA_TRY(secret_create(secret));
    GDA_TRY(open_service(launcher, secret));
    GDA_TRY(launcher_start_agents(launcher, secret));
    return output_start() ? GDA_OK : GDA_ERR_SYSTEM;
}

int launcher_run(struct plan *plan, FILE **captures)
{
    bool queued = plan->launcher == LAUNCHER_SLURM && !plan->allocated;
    struct launcher launcher = {
        .plan = plan,
        .captures = captures,
        .awaited = plan->host_count,
        /* A short deadline for collectives is no reason to hurry a login. */
        .arrive_by = queued ? UINT64_MAX : gda_deadline(MAX(plan->timeout, 60 * GDA_SECOND)),
        .shrink_by = UINT64_MAX,
        .end_at = UINT64_MAX,
        .give_up_at = UINT64_MAX,
    };

    if (start(&launcher) != GDA_OK) {
        service_close(launcher.service);
        return cli_error(CLI_FAILED, "%s", gda_last_error());
    }
    supervise(&launcher);
    service_close(launcher.service);
    if (launcher.root_cause.failed)
        output_say("job %s failed: %s", plan->job->name, launcher.root_cause.cause);
    /* A reader may take its time, unless the user has asked for an end. */
    while (!output_wait(launcher.interruptions ? GDA_SECOND : GDA_SECOND / 10) &&
           !launcher.interruptions)
        for (int signal; (signal = process_next_signal(launcher.signals));)
            launcher.interruptions += signal != SIGCHLD;
    if (!launcher.root_cause.failed && output_error())
        return cli_error(CLI_FAILED, "cannot write the output: %s", strerror(output_error()));
    return launcher.root_cause.failed || launcher.interruptions ? CLI_FAILED : CLI_OK;
}
