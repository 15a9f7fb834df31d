#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "cli/command.h"
#include "cli/launch/output.h"
#include "cli/launch/process_tree.h"
#include "cli/launch/state.h"
#include "cli/print.h"
#include "ctrl/protocol/handshake.h"

/* For the survivors of a failure to say what they saw, and to leave. */
#define LAST_WORDS (2 * GDA_SECOND)
/* For the agents to end their ranks, and then for ssh, srun or mpirun to return. */
#define ENDING_TIME (6 * TERM_GRACE)
#define CARRIER_TIME (5 * GDA_SECOND)
/* Agents are given no credit while this much output waits to be written. */
#define MOST_BACKLOG (4 << 20)

static void tell(struct launch *launch, int host, uint32_t type, const void *body, size_t size)
{
    struct frame *frame = frame_create(type, size);

    if (frame && size)
        memcpy(frame->body, body, size);
    service_tell(launch->service, host, frame);
    frame_drop(frame);
}

static void end_within(struct launch *launch, uint64_t time)
{
    if (gda_deadline(time) < launch->end_at)
        launch->end_at = gda_deadline(time);
}

__attribute__((format(printf, 2, 3))) static void end_for(struct launch *launch, const char *format,
                                                          ...)
{
    char cause[CAUSE_SIZE];
    va_list values;

    va_start(values, format);
    vsnprintf(cause, sizeof cause, format, values);
    va_end(values);
    verdict_fail(&launch->verdict, cause);
    end_within(launch, 0);
}

static void after_failure(struct launch *launch, const char *cause)
{
    uint64_t mend_by = gda_deadline(launch->plan->timeout);

    if (!launch->plan->job->shrink) {
        /* The status of the rank that died first may still be on its way. */
        bool settled = service_is_empty(launch->service) && launch->verdict.blame != BLAME_HINT;
        end_within(launch, settled ? 0 : LAST_WORDS);
        return;
    }
    output_say("%s", cause);
    launch->mend_by = mend_by < launch->mend_by ? mend_by : launch->mend_by;
}

/* The service's hooks */

static void kill_rank(struct launch *launch, int rank)
{
    tell(launch, plan_host_of(launch->plan, rank), MSG_KILL, &(int32_t){rank}, sizeof(int32_t));
}

/* A death counts by itself, as a script around the rank may hide its status, or go on. */
static void rank_lost(void *context, int rank, enum loss loss, const char *cause)
{
    struct launch *launch = context;

    if (launch->ending)
        return;
    if (loss == LOSS_EXIT) {
        verdict_hint(&launch->verdict, rank, cause);
        return;
    }
    if (loss == LOSS_DEATH) {
        verdict_death(&launch->verdict, rank, cause);
    } else {
        verdict_exit(&launch->verdict, rank, true, cause);
        launch->fates[rank] = FATE_GIVEN_UP;
        kill_rank(launch, rank);
    }
    after_failure(launch, cause);
}

static void communicator_failed(void *context, const char *cause)
{
    struct launch *launch = context;

    if (!launch->ending)
        verdict_hint(&launch->verdict, -1, cause);
}

static void job_shrunk(void *context, int survivors)
{
    struct launch *launch = context;

    if (launch->end_at != UINT64_MAX)
        return;
    launch->verdict = (struct verdict){0};
    launch->mend_by = UINT64_MAX;
    for (int rank = 0; rank < launch->plan->job->ranks; rank++) {
        enum rank_state state = service_rank(launch->service, rank)->state;
        if (launch->fates[rank] != FATE_OPEN || state == RANK_JOINED)
            continue;
        launch->fates[rank] = FATE_GIVEN_UP;
        if (state != RANK_LEFT)
            kill_rank(launch, rank);
    }
    output_say("%d of %d ranks go on", survivors, launch->plan->job->ranks);
}

static void stop_asked(void *context)
{
    end_for(context, "stopped by 'gdactl stop'");
}

/* `how` is what happened to the rank's process. */
static void rank_ended(struct launch *launch, int rank, bool failed, bool from_outside,
                       const char *how)
{
    enum fate fate = launch->fates[rank];
    char cause[CAUSE_SIZE];

    if (fate == FATE_ENDED)
        return;
    launch->fates[rank] = FATE_ENDED;
    snprintf(cause, sizeof cause, "rank %d (on %s) %s", rank,
             launch_host_name(launch, plan_host_of(launch->plan, rank)), how);
    bool counts = fate == FATE_OPEN && !launch->ending;
    bool joined = service_rank(launch->service, rank)->state != RANK_ABSENT;
    if (failed && counts) {
        if (joined && *launch->absentee)
            verdict_hint(&launch->verdict, -1, launch->absentee);
        verdict_exit(&launch->verdict, rank, from_outside, cause);
        after_failure(launch, cause);
    } else if (counts && !joined && !*launch->absentee) {
        snprintf(launch->absentee, sizeof launch->absentee, "%.400s without joining", cause);
    }
    service_bury(launch->service, rank, cause);
    /* Ranks that a shrink left behind do not hold the job. */
    if (launch->plan->job->shrink &&
        !memchr(launch->fates, FATE_OPEN, (size_t)launch->plan->job->ranks))
        end_within(launch, LAST_WORDS);
}

/* The service watches only the ranks that are in the job. */
static void rank_stopped(struct launch *launch, int rank)
{
    if (launch->fates[rank] != FATE_OPEN ||
        service_rank(launch->service, rank)->state == RANK_JOINED)
        return;
    kill_rank(launch, rank);
    rank_ended(launch, rank, true, true, "is stopped");
}

static void hear_ending(struct launch *launch, const struct message *message)
{
    const struct ending *ending = (const struct ending *)message->body;
    int status = ending->status;
    char how[160];

    if (message->size > sizeof *ending)
        snprintf(how, sizeof how, "could not start: %s", message->body + sizeof *ending);
    else
        family_describe(status, how);
    rank_ended(launch, ending->rank, status && !(launch->captures && status == W_EXITCODE(1, 0)),
               WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL, how);
}

static void hear_output(struct launch *launch, int host, const struct message *message)
{
    const struct output *output = (const struct output *)message->body;
    const char *text = message->body + sizeof *output;
    size_t size = message->size - sizeof *output;
    bool result = output->fd == STDOUT_FILENO;
    char prefix[300] = "";

    launch->hosts[host].owed += message->size;
    if (launch->captures && result) {
        fwrite(text, 1, size, launch->captures[output->rank]);
        return;
    }
    /* A benchmark's table or JSON comes from one rank, and is for other programs to read. */
    if (launch->captures)
        snprintf(prefix, sizeof prefix, "[%s] ", launch_host_name(launch, host));
    else if (!result || launch->plan->job->command.count)
        snprintf(prefix, sizeof prefix, "[%d] ", output->rank);
    output_lines(result ? STDOUT_FILENO : STDERR_FILENO, prefix, text, size);
}

static void host_gone(struct launch *launch, int index, const char *how)
{
    const struct plan_host *planned = &launch->plan->hosts[index];
    struct host *host = &launch->hosts[index];

    launch->awaited -= host->state == HOST_AWAITED;
    launch->present -= host->state == HOST_PRESENT;
    host->state = HOST_GONE;
    if (!launch->ordered)
        end_for(launch, "%s was lost before the job began", launch_host_name(launch, index));
    for (int rank = planned->first; launch->ordered && rank < planned->first + planned->count;
         rank++)
        rank_ended(launch, rank, true, true, how);
}

static void greet_agent(struct launch *launch, int index, const struct hello *hello)
{
    struct host *host = &launch->hosts[index];

    if (host->state != HOST_AWAITED || launch->ending) {
        tell(launch, index, MSG_END, NULL, 0);
        return;
    }
    host->state = HOST_PRESENT;
    host->free_port = hello->size;
    memcpy(host->name, hello->host, sizeof host->name - 1);
    launch->awaited--;
    launch->present++;
}

static void hear_agent(void *context, int index, const struct message *message)
{
    struct launch *launch = context;
    const struct plan_host *planned = &launch->plan->hosts[index];
    struct host *host = &launch->hosts[index];

    if (message && message->type == MSG_HELLO) {
        greet_agent(launch, index, (const struct hello *)message->body);
    } else if (!message || message->type == MSG_DONE) {
        if (message)
            tell(launch, index, MSG_DONE, NULL, 0);
        if (host->state != HOST_PRESENT)
            return;
        host->lost = !message;
        host_gone(launch, index,
                  message ? "does not end"
                          : "is lost: its host is cut off, or its agent was killed");
    } else if (message->size >= sizeof(struct output)) {
        int rank = *(const int32_t *)message->body;
        if (rank < planned->first || rank >= planned->first + planned->count)
            return;
        if (message->type == MSG_OUTPUT)
            hear_output(launch, index, message);
        else if (message->type == MSG_ENDED)
            hear_ending(launch, message);
        else if (message->type == MSG_STOPPED)
            rank_stopped(launch, rank);
        else if (message->type == MSG_STARTED)
            service_expect(launch->service, rank, host->name,
                           ((const struct started *)message->body)->pid);
    }
}

/* The loop */

static void reap_carriers(struct launch *launch)
{
    int count = plan_carrier_count(launch->plan), status;
    char how[80];

    for (int carrier = 0; carrier < count; carrier++) {
        if (!launch->carriers[carrier] || waitpid(launch->carriers[carrier], &status, WNOHANG) <= 0)
            continue;
        launch->carriers[carrier] = 0;
        launch->carriers_running--;
        for (int host = carrier; host < launch->plan->host_count; host += count)
            if (launch->hosts[host].state == HOST_AWAITED)
                end_for(launch, "cannot start on %s: the %s launcher %s",
                        launch_host_name(launch, host), launcher_names[launch->plan->launcher],
                        family_describe(status, how));
    }
}

static void take_signals(struct launch *launch)
{
    for (int signal; (signal = family_next_signal(launch->signals));) {
        if (signal == SIGCHLD) {
            reap_carriers(launch);
            continue;
        }
        end_for(launch, "interrupted by signal %d (%s)", signal, strsignal(signal));
        /* The agents need no launcher to finish the job off. */
        if (launch->interruptions++)
            launch->give_up_at = 0;
    }
}

static void keep_time(struct launch *launch)
{
    for (int host = 0; launch->awaited && gda_now() >= launch->arrive_by; host++) {
        if (launch->hosts[host].state == HOST_AWAITED) {
            end_for(launch, "%s did not report in time", launch_host_name(launch, host));
            break;
        }
    }
    if (launch->mend_by != UINT64_MAX &&
        (gda_now() >= launch->mend_by || service_is_empty(launch->service)))
        end_within(launch, LAST_WORDS);
    if (output_error())
        end_for(launch, "cannot write the output: %s", strerror(output_error()));
    if (!launch->ending && gda_now() >= launch->end_at) {
        launch->ending = true;
        if (launch->give_up_at)
            launch->give_up_at = gda_deadline(ENDING_TIME);
        service_stop(launch->service, launch->verdict.cause);
        for (int host = 0; host < launch->plan->host_count; host++)
            tell(launch, host, MSG_END, NULL, 0);
    }
    if (!launch->ending && !launch->ordered && !launch->awaited) {
        launch->ordered = true;
        launch_send_orders(launch);
    }
}

static void give_credit(struct launch *launch)
{
    if (output_backlog() > MOST_BACKLOG)
        return;
    for (int index = 0; index < launch->plan->host_count; index++) {
        struct host *host = &launch->hosts[index];
        if (host->owed >= OUTPUT_WINDOW / 2) {
            tell(launch, index, MSG_CREDIT, &host->owed, sizeof host->owed);
            host->owed = 0;
        }
    }
}

static void step(struct launch *launch)
{
    struct pollfd events[] = {{launch->signals, POLLIN, 0},
                              {service_fd(launch->service), POLLIN, 0}};

    poll(events, 2, -1);
    service_step(launch->service);
    if (events[0].revents)
        take_signals(launch);
    keep_time(launch);
    give_credit(launch);
}

static void signal_carriers(struct launch *launch, int signal, bool all)
{
    int count = plan_carrier_count(launch->plan);

    for (int host = 0; host < launch->plan->host_count; host++) {
        pid_t carrier = launch->carriers[host % count];
        if (carrier &&
            (all || launch->hosts[host].lost || launch->hosts[host].state != HOST_GONE)) {
            kill(carrier, signal);
            if (count == 1)
                return;
        }
    }
}

static void await_carriers(struct launch *launch, uint64_t time)
{
    for (uint64_t deadline = gda_deadline(time);
         launch->carriers_running && launch->interruptions < 2 && gda_now() < deadline;)
        step(launch);
}

static void supervise(struct launch *launch)
{
    while ((launch->present || (launch->awaited && !launch->ending)) &&
           gda_now() < launch->give_up_at)
        step(launch);
    /* Those that still try to reach a host would take long to notice. */
    signal_carriers(launch, SIGTERM, false);
    await_carriers(launch, CARRIER_TIME);
    signal_carriers(launch, SIGTERM, true);
    await_carriers(launch, TERM_GRACE);
    signal_carriers(launch, SIGKILL, true);
}

static gda_status open_service(struct launch *launch, const char *secret)
{
    const struct plan *plan = launch->plan;
    struct hello self = hello_from(ROLE_OBSERVER, 0);
    char keeper[sizeof self.host + 32];
    struct service_hooks hooks = {launch,     hear_agent, rank_lost, communicator_failed,
                                  job_shrunk, stop_asked};
    struct service_options options = {
        .ticket.address = plan->address,
        .number = launch->number,
        .name = plan->job->name,
        .keeper = keeper,
        .size = plan->job->ranks,
        .liveness = plan->liveness,
        .hosts = plan->host_count,
        .may_shrink = plan->job->shrink,
        .hooks = &hooks,
    };

    snprintf(keeper, sizeof keeper, "the launcher on %s", self.host);
    GDA_TRY(job_number(NULL, launch->number));
    GDA_TRY(key_from_secret("the job's key", secret, strlen(secret), &options.ticket.key));
    GDA_TRY(service_open(&options, &launch->service));
    address_text(&service_ticket(launch->service)->address, launch->address);
    return GDA_OK;
}

static gda_status start(struct launch *launch)
{
    struct load *load = &launch->plan->job->load;
    size_t hosts = (size_t)launch->plan->host_count;
    char secret[SECRET_SIZE];

    launch->hosts = load_alloc(load, hosts * sizeof *launch->hosts);
    launch->carriers = load_alloc(load, hosts * sizeof *launch->carriers);
    launch->fates = load_alloc(load, (size_t)launch->plan->job->ranks);
    if (load->failed)
        return gda_out_of_memory();
    /* The ranks would not be suspended with it, and would take it for dead. */
    signal(SIGTSTP, SIG_IGN);
    launch->signals = family_watch_signals();
    if (launch->signals < 0)
        return gda_fail_errno("cannot watch for signals");
    GDA_TRY(secret_create(secret));
    GDA_TRY(open_service(launch, secret));
    GDA_TRY(launch_carriers(launch, secret));
    return output_start() ? GDA_OK : GDA_ERR_SYSTEM;
}

int launcher_run(struct plan *plan, FILE **captures)
{
    bool queued = plan->launcher == LAUNCHER_SLURM && !plan->allocated;
    struct launch launch = {
        .plan = plan,
        .captures = captures,
        .awaited = plan->host_count,
        /* A short deadline for collectives is no reason to hurry a login. */
        .arrive_by = queued ? UINT64_MAX
                            : gda_deadline(plan->timeout > 60 * GDA_SECOND ? plan->timeout
                                                                           : 60 * GDA_SECOND),
        .mend_by = UINT64_MAX,
        .end_at = UINT64_MAX,
        .give_up_at = UINT64_MAX,
    };

    if (start(&launch) != GDA_OK) {
        int status = cli_error(CLI_FAILED, "%s", gda_last_error());
        service_close(launch.service);
        return status;
    }
    supervise(&launch);
    service_close(launch.service);
    launch.service = NULL;
    if (launch.verdict.failed)
        output_say("job %s failed: %s", plan->job->name, launch.verdict.cause);
    /* A reader may take its time, unless the user has asked for an end. */
    while (!output_wait(launch.interruptions ? GDA_SECOND : GDA_SECOND / 10) &&
           !launch.interruptions)
        for (int signal; (signal = family_next_signal(launch.signals));)
            launch.interruptions += signal != SIGCHLD;
    if (!launch.verdict.failed && output_error())
        return cli_error(CLI_FAILED, "cannot write the output: %s", strerror(output_error()));
    return launch.verdict.failed || launch.interruptions ? CLI_FAILED : CLI_OK;
}
