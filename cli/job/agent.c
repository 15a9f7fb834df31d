/* `gdactl agent`: what `gdactl run` starts on each host. It starts that host's ranks, relays their
 * output, and ends them and their descendants when it is told to, or when the launcher is lost. */
#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/common/print.h"
#include "cli/job/relay.h"
#include "ctrl/client/settings.h"

#define CONNECT_TIMEOUT (30 * GDA_SECOND)
/* Whoever ends the agent may not wait long itself. */
#define SHORT_GRACE (GDA_SECOND / 2)
/* For what ranks leave behind to end by itself, or, if just forked, to become a filter. */
#define LEFTOVER_GRACE GDA_SECOND
/* Filters have this many times the liveness to finish. */
#define FILTER_LIVENESSES 3

struct agent {
    struct relay relay;
    struct heartbeat heartbeat;
    struct pollfd *events; /* the signals, the connection, and each rank's streams */
    int signals;
    struct credentials credentials;
    int discovery;    /* lets `gdactl status` find the job here; -1 where another process does */
    uint64_t kill_at; /* 0 until the ranks have been asked to end */
    bool orphaned;

    /* Since the last rank ended, without the time for which the launcher held up the output */
    uint64_t lingered, last_check;
    bool leftovers_asked;
};

static gda_status find_index(const struct cli_args *args, int *index)
{
    const char *given = cli_value(args, "index"), *nodes = cli_value(args, "nodes");
    const char *node = getenv("SLURMD_NODENAME"), *task = getenv("SLURM_PROCID");
    uint64_t number = 0;

    if (!given && nodes && node) {
        for (size_t length; *nodes; nodes += length + (nodes[length] == ','), ++*index) {
            length = strcspn(nodes, ",");
            if (length == strlen(node) && strncmp(nodes, node, length) == 0)
                return GDA_OK;
        }
        return gda_fail(GDA_ERR_INVALID, "%s is not among the job's hosts", node);
    }
    if (!given && !task)
        return gda_fail(GDA_ERR_INVALID, "an agent is started by 'gdactl run'");
    GDA_TRY(parse_count("--index", given ? given : task, 0, INT_MAX, &number));
    *index = (int)number;
    return GDA_OK;
}

/* The ranks get the key as a file in this process's memory, which cannot be left behind. */
static gda_status take_key(bool on_stdin, struct key *key)
{
    char secret[SECRET_SIZE + 1] = "", path[64];

    if (!on_stdin && getenv("GDA_KEY"))
        snprintf(secret, sizeof secret, "%s", getenv("GDA_KEY"));
    else if (!fgets(secret, sizeof secret, stdin))
        return gda_fail(GDA_ERR_INVALID, "the job's key did not arrive");
    unsetenv("GDA_KEY");
    GDA_TRY(key_from_secret("the job's key", secret, strlen(secret), key));

    int file = memfd_create("gdactl-key", MFD_CLOEXEC);
    if (file < 0 || fchmod(file, S_IRUSR) != 0 || write(file, secret, strlen(secret)) < 0)
        return gda_fail_errno("cannot hold the job's key");
    snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), file);
    setenv("GDA_KEY_FILE", path, 1);
    return GDA_OK;
}

static int free_port(void)
{
    struct address address = {.host = "127.0.0.1"};
    int listener = -1;

    net_listen(&address, &listener);
    net_close(listener);
    return address.port;
}

static gda_status connect_to_launcher(struct agent *agent, const struct cli_args *args)
{
    struct service_hello hello = hello_from(ROLE_AGENT, 0);
    uint64_t deadline = gda_deadline(CONNECT_TIMEOUT), delay = 0;
    struct welcome welcome = {0};
    struct credentials *credentials = &agent->credentials;
    gda_status status;

    GDA_TRY(address_parse("agent", args->operands[0], PORT_REQUIRED, &credentials->address));
    GDA_TRY(find_index(args, &hello.index));
    GDA_TRY(take_key(cli_value(args, "stdin") != NULL, &credentials->key));
    hello.size = free_port();
    /* The launcher listened before it started this, so only a lost connection is worth a retry. */
    for (int tries = 0;; tries++) {
        status = service_connect(credentials, &hello, deadline, &agent->relay.connection, &welcome);
        if (status != GDA_PENDING || tries == 3 || !backoff_sleep(&delay, deadline))
            break;
    }
    if (status != GDA_OK)
        return gda_fail(status,
                        "%s cannot reach the launcher: %s; 'address' in the job file says "
                        "where to reach it",
                        hello.host, gda_last_error());
    agent->heartbeat = heartbeat_start(welcome.liveness, 0);
    agent->discovery = discovery_listen(welcome.number);
    return GDA_OK;
}

static void end_ranks(struct agent *agent, uint64_t grace)
{
    if (!agent->kill_at) {
        process_tree_signal(SIGTERM, CHILDREN_BUT_FILTERS);
        process_tree_signal(SIGCONT, CHILDREN_ALL);
    }
    if (!agent->kill_at || gda_deadline(grace) < agent->kill_at)
        agent->kill_at = gda_deadline(grace);
}

/* Ends what the ranks have left behind, and the filters last, whose input then ends. */
static void end_leftovers(struct agent *agent)
{
    uint64_t liveness = agent->heartbeat.liveness;
    uint64_t passed = time_awake(&agent->last_check, liveness);
    const struct spawner *spawner = &agent->relay.spawner;

    if (!spawner->count || spawner->running || agent->relay.undecided || agent->kill_at)
        return;
    if (agent->relay.uncredited < OUTPUT_WINDOW)
        agent->lingered += passed;
    if (agent->lingered < LEFTOVER_GRACE)
        return;
    bool forced = agent->lingered >= LEFTOVER_GRACE + SHORT_GRACE;
    int signal = !agent->leftovers_asked ? SIGTERM : forced ? SIGKILL : SIGCONT;
    int filters = process_tree_signal(signal, CHILDREN_BUT_FILTERS);

    agent->leftovers_asked = true;
    if (agent->lingered < LEFTOVER_GRACE + FILTER_LIVENESSES * liveness && (filters || !forced))
        return;
    if (filters)
        cli_warn("ranks %d to %d left a filter running, whose output may be cut short; have their "
                 "script wait for it",
                 spawner->first, spawner->first + spawner->count - 1);
    end_ranks(agent, SHORT_GRACE);
}

static void handle_message(struct agent *agent, const struct message *message)
{
    struct relay *relay = &agent->relay;

    if (message->type == MSG_SPAWN && !agent->kill_at && !relay_start(relay, message)) {
        cli_error(CLI_FAILED, "the agent cannot start the ranks that the launcher asks for");
        end_ranks(agent, 0);
    } else if (message->type == MSG_CREDIT && message->size == sizeof(uint64_t)) {
        relay->uncredited -= *(const uint64_t *)message->body;
    } else if (message->type == MSG_KILL && message->size == sizeof(int32_t)) {
        int local_rank = *(const int32_t *)message->body - relay->spawner.first;
        if (local_rank >= 0 && local_rank < relay->spawner.count && relay->spawner.pids[local_rank])
            kill(-relay->spawner.pids[local_rank], SIGKILL);
    } else if (message->type == MSG_RESTART && message->size == sizeof(struct restart) &&
               !agent->kill_at) {
        relay_restart(relay, (const struct restart *)message->body);
    } else if (message->type == MSG_END) {
        end_ranks(agent, TERM_GRACE);
    }
}

static void poll_launcher(struct agent *agent)
{
    struct connection *connection = agent->relay.connection;
    struct message message;

    connection_flush(connection);
    while (connection_receive(connection, &message))
        handle_message(agent, &message);
    if (heartbeat_is_due(&agent->heartbeat))
        connection_send(connection, MSG_HEARTBEAT, NULL, 0, NULL, 0);
    agent->orphaned =
        connection->state != CONNECTION_OPEN || heartbeat_timed_out(&agent->heartbeat, connection);
    if (agent->orphaned)
        end_ranks(agent, SHORT_GRACE);
    else if (agent->discovery >= 0)
        discovery_serve(agent->discovery, &agent->credentials);
}

static bool wait_and_relay(struct agent *agent)
{
    struct relay *relay = &agent->relay;
    size_t streams = relay->uncredited < OUTPUT_WINDOW ? 2 * (size_t)relay->spawner.count : 0;
    struct pollfd *events =
        realloc(agent->events, (2 + 2 * (size_t)relay->spawner.count) * sizeof *events);

    if (!events)
        return false;
    agent->events = events;
    events[0] = (struct pollfd){agent->signals, POLLIN, 0};
    events[1] = connection_watch(agent->orphaned ? NULL : relay->connection);
    for (size_t i = 0; i < streams; i++)
        events[2 + i] = (struct pollfd){relay->each[i / 2].streams[i % 2].fd, POLLIN, 0};
    poll(events, 2 + streams, heartbeat_poll_ms(&agent->heartbeat));
    for (size_t i = 0; i < streams; i++)
        if (events[2 + i].revents)
            relay_read(relay, &relay->each[i / 2].streams[i % 2]);
    return true;
}

static void supervise(struct agent *agent)
{
    do {
        if (!agent->orphaned)
            poll_launcher(agent);
        for (int signal; (signal = process_next_signal(agent->signals));)
            if (signal != SIGCHLD)
                end_ranks(agent, SHORT_GRACE);
        bool children = relay_reap(&agent->relay);
        relay_time_stops(&agent->relay, agent->heartbeat.liveness);
        if (children)
            end_leftovers(agent);
        if (!children &&
            ((agent->relay.spawner.count && !agent->relay.undecided) || agent->kill_at))
            return;
        if (agent->kill_at && gda_now() >= agent->kill_at)
            process_tree_signal(SIGKILL, CHILDREN_ALL);
        if (agent->kill_at && gda_now() >= agent->kill_at + 4 * TERM_GRACE)
            return;
    } while (wait_and_relay(agent));
}

/* Closing before the launcher has read all could lose the end of the output. */
static void send_done(struct agent *agent)
{
    struct connection *connection = agent->relay.connection;
    struct message message;

    relay_close(&agent->relay);
    connection_send(connection, MSG_DONE, NULL, 0, NULL, 0);
    while (!agent->orphaned &&
           connection_await(connection, gda_deadline(agent->heartbeat.liveness), &message))
        if (message.type == MSG_DONE)
            return;
}

static int serve(const struct cli_args *args, _Atomic uint64_t *liveness)
{
    static struct agent agent; /* its memory and its pipes last until the process exits */

    if (connect_to_launcher(&agent, args) != GDA_OK)
        return cli_error(CLI_FAILED, "%s", gda_last_error());
    *liveness = agent.heartbeat.liveness;
    agent.signals = process_watch_signals();
    if (agent.signals >= 0 && prctl(PR_SET_CHILD_SUBREAPER, 1) == 0) {
        supervise(&agent);
        send_done(&agent);
    }
    net_close(agent.discovery);
    connection_close(agent.relay.connection);
    return CLI_OK;
}

/* Returns the inner process's status. If that stays stopped until the launcher has given it up, it
 * is continued, so that it finds that out and ends the ranks. */
static int watch_inner(pid_t inner, int signals, const _Atomic uint64_t *liveness)
{
    uint64_t stopped_for = 0, last_check = 0;
    bool stopped = false;

    for (int status = 0;;) {
        pid_t changed = waitpid(inner, &status, WNOHANG | WUNTRACED | WCONTINUED);
        if (changed < 0 || (changed && (WIFEXITED(status) || WIFSIGNALED(status))))
            return status;
        uint64_t passed = time_awake(&last_check, *liveness);
        stopped_for = stopped ? stopped_for + passed : 0;
        stopped = changed ? WIFSTOPPED(status) : stopped;
        if (stopped_for > *liveness)
            kill(inner, SIGCONT);
        gda_fd_wait(signals, POLLIN, stopped ? gda_deadline(*liveness / 8) : UINT64_MAX);
        int signal = process_next_signal(signals);
        if (signal && signal != SIGCHLD) {
            kill(inner, SIGTERM);
            kill(inner, SIGCONT);
        }
    }
}

/* If this process is stopped too, the end of its ssh session continues it. */
static void continue_when_orphaned(void)
{
    int signal = 0;

    if (prctl(PR_GET_PDEATHSIG, &signal) == 0 && !signal)
        prctl(PR_SET_PDEATHSIG, SIGCONT);
}

/* As two processes, so that whichever is killed, the other ends the ranks' descendants. */
static int run(const struct cli_args *args)
{
    _Atomic uint64_t *liveness =
        mmap(NULL, sizeof *liveness, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    int signals = process_watch_signals();
    pid_t inner = -1;

    if (liveness != MAP_FAILED && signals >= 0 && prctl(PR_SET_CHILD_SUBREAPER, 1) == 0) {
        *liveness = DEFAULT_LIVENESS;
        inner = process_fork(SESSION_NEW, SIGTERM);
    }
    if (inner == 0)
        exit(serve(args, liveness));
    if (inner < 0)
        return cli_error(CLI_FAILED, "cannot start the agent: %s", strerror(errno));
    continue_when_orphaned();
    int status = watch_inner(inner, signals, liveness);
    process_tree_kill();
    return status ? CLI_FAILED : CLI_OK;
}

static const struct cli_option options[] = {
    {.name = "index", .value = "N", .help = "This host's place in the job (default: Slurm's task)"},
    {.name = "nodes", .value = "LIST", .help = "Or the place of Slurm's node in this list"},
    {.name = "stdin", .help = "Read the job's key from standard input, and not from GDA_KEY"},
    {0},
};

const struct cli_command cli_agent = {
    .name = "agent",
    .summary = "Run one host's ranks for 'gdactl run', which starts it",
    .details = "Its options are not stable.",
    .options = options,
    .operands = {.usage = "ADDRESS", .min = 1, .max = 1},
    .run = run,
};
