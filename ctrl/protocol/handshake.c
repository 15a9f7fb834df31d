/* Sends the hello and reads the welcome, then times the heartbeats. */
#include "ctrl/protocol/messages.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

/* How often a wait looks for a pause, and how often for a cancellation. */
#define CHECK_PERIOD (SHORTEST_PAUSE / 3)
#define CANCEL_PERIOD (100 * GDA_MILLISECOND)

struct service_hello hello_from(enum role role, int index)
{
    struct service_hello hello = {PROTOCOL_VERSION, role, index, .pid = getpid()};

    gethostname(hello.host, sizeof hello.host - 1);
    return hello;
}

static void patience_spend(struct patience *patience, uint64_t time)
{
    patience->left -= time < patience->left ? time : patience->left;
    patience->last = gda_now();
}

static gda_status read_answer(struct connection *connection, const char *where,
                              struct patience *patience, struct welcome *welcome)
{
    struct message answer;

    while (!connection_await(connection, patience_next(patience), &answer)) {
        if (connection->state == CONNECTION_OPEN && patience_check(patience) == GDA_OK)
            continue;
        if (connection->state == CONNECTION_REFUSED)
            return GDA_FAIL(GDA_ERR_UNREACHABLE,
                            "whatever listens at %s does not have this key: it is another job, or "
                            "the ranks' keys differ",
                            where);
        if (connection->state == CONNECTION_NO_MEMORY)
            return gda_out_of_memory();
        return GDA_FAIL(GDA_PENDING, "no answer from %s", where);
    }
    if (answer.type == MSG_WELCOME && answer.size == sizeof *welcome) {
        memcpy(welcome, answer.body, sizeof *welcome);
        welcome->owner[sizeof welcome->owner - 1] = '\0';
        return GDA_OK;
    }
    const struct failure *failure = (const struct failure *)answer.body;
    if (answer.type == MSG_REFUSED && answer.size >= sizeof *failure && failure->status != GDA_OK)
        return GDA_FAIL((gda_status)failure->status, "%s", answer.body + sizeof *failure);
    return GDA_FAIL(GDA_ERR_MISMATCH, "the service at %s speaks another protocol", where);
}

gda_status service_connect(const struct credentials *credentials, const struct service_hello *hello,
                           uint64_t deadline, struct connection **opened, struct welcome *welcome)
{
    uint64_t now = gda_now();
    struct patience patience = patience_start(deadline > now ? deadline - now : 0, NULL);

    return service_connect_with(credentials, hello, &patience, opened, welcome);
}

gda_status service_connect_with(const struct credentials *credentials,
                                const struct service_hello *hello, struct patience *patience,
                                struct connection **opened, struct welcome *welcome)
{
    char where[ADDRESS_TEXT];

    GDA_TRY(tls_init());
    address_text(&credentials->address, where);
    int fd = net_connect(&credentials->address, gda_deadline(patience->left));
    patience_spend(patience, gda_now() - patience->last); /* a long attempt is no pause */
    if (fd < 0) {
        /* The first service of independent ranks either runs already, or never will again. */
        bool spent = errno == ECONNREFUSED && hello->independent == INDEPENDENT_BY_ID;
        bool permanent = errno == EMFILE || errno == EACCES || errno == EPERM;
        gda_fail_errno("cannot connect to %s", where);
        if (spent)
            return GDA_FAIL(GDA_ERR_UNREACHABLE,
                            "nothing listens at the id's address, %s: the id has been used, the "
                            "process that made it has ended, or that is another host's address",
                            where);
        return permanent ? GDA_ERR_SYSTEM : GDA_PENDING;
    }
    struct connection *connection = connection_open(fd, &credentials->key, SIDE_CLIENT);
    if (!connection)
        return gda_out_of_memory();
    connection_send(connection, MSG_HELLO, hello, sizeof *hello, NULL, 0);
    gda_status status = read_answer(connection, where, patience, welcome);
    if (status == GDA_OK)
        *opened = connection;
    else
        connection_close(connection);
    return status;
}

struct address standby_address(const struct standby *standby, const struct address *first)
{
    struct address address = *first;

    if (*standby->host)
        snprintf(address.host, sizeof address.host, "%.45s", standby->host);
    address.port = standby->port;
    return address;
}

static int greatest_common_divisor(int one, int other)
{
    for (int rest; other; other = rest) {
        rest = one % other;
        one = other;
    }
    return one;
}

/* Steps of the golden ratio spread any run of places evenly, so that no rack holds them all. */
struct succession succession_of(int size, bool is_tree)
{
    if (!is_tree || size <= TREE_SUCCESSORS)
        return (struct succession){size, size, 1};
    int stride = (int)(0.618034 * size);
    while (greatest_common_divisor(size, stride) != 1)
        stride++;
    return (struct succession){size, TREE_SUCCESSORS, stride};
}

void pause_text(char text[static CAUSE_SIZE], int rank, int pid, const char *host, uint64_t silence)
{
    if (silence)
        snprintf(
            text, CAUSE_SIZE,
            "rank %d (process %d on %.255s) has been silent for %.2g s, as if it were stopped; "
            "the job waits for it",
            rank, pid, host, (double)silence / (double)GDA_SECOND);
    else
        snprintf(text, CAUSE_SIZE, "rank %d (process %d on %.255s) has resumed", rank, pid, host);
}

struct patience patience_start(uint64_t timeout, const int *cancel)
{
    return (struct patience){timeout, gda_now(), cancel, cancel ? CANCEL_PERIOD : CHECK_PERIOD};
}

gda_status patience_check(struct patience *patience)
{
    uint64_t passed = gda_now() - patience->last;

    patience_spend(patience, passed > MAX(SHORTEST_PAUSE, 2 * patience->period) ? 0 : passed);
    if (patience->cancel && __atomic_load_n(patience->cancel, __ATOMIC_RELAXED))
        return gda_fail(GDA_ERR_ABORTED, "the call was cancelled");
    return patience->left ? GDA_OK : GDA_ERR_TIMEOUT;
}

uint64_t patience_next(const struct patience *patience)
{
    return gda_deadline(MIN(patience->left, patience->period));
}

bool backoff_sleep(uint64_t *delay, uint64_t deadline)
{
    *delay = *delay < 100 * GDA_MILLISECOND ? *delay + *delay / 2 + GDA_MILLISECOND / 2 : *delay;
    if (gda_deadline(2 * *delay) >= deadline)
        return false;
    gda_sleep(*delay);
    return true;
}

struct heartbeat heartbeat_start(uint64_t liveness, int ranks)
{
    return (struct heartbeat){liveness, heartbeat_period(liveness, ranks), .last_check = gda_now()};
}

bool heartbeat_is_due(struct heartbeat *heartbeat)
{
    if (gda_now() < heartbeat->next_due)
        return false;
    heartbeat->next_due = gda_deadline(heartbeat->period);
    return true;
}

bool heartbeat_timed_out(struct heartbeat *heartbeat, struct connection *connection)
{
    uint64_t passed = time_awake(&heartbeat->last_check, heartbeat->liveness);

    heartbeat->silence =
        connection && connection_had_input(connection) ? 0 : heartbeat->silence + passed;
    return heartbeat->silence > longest_silence(heartbeat->liveness);
}

int heartbeat_poll_ms(const struct heartbeat *heartbeat)
{
    uint64_t half = heartbeat->period / 2 / GDA_MILLISECOND;

    return half < 100 ? (int)half + 1 : 100;
}
