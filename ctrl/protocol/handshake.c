/* Sends the hello and reads the welcome, then times the heartbeats. */
#include "ctrl/protocol/messages.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

struct service_hello hello_from(enum role role, int index)
{
    struct service_hello hello = {PROTOCOL_VERSION, role, index, .pid = getpid()};

    gethostname(hello.host, sizeof hello.host - 1);
    return hello;
}

static gda_status read_answer(struct connection *connection, const char *where, uint64_t deadline,
                              struct welcome *welcome)
{
    struct message answer;

    if (!connection_await(connection, deadline, &answer)) {
        if (connection->state == CONNECTION_REFUSED)
            return GDA_FAIL(GDA_ERR_UNREACHABLE,
                            "whatever listens at %s does not have this key: it is another job, or "
                            "the ranks' keys differ",
                            where);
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
    char where[ADDRESS_TEXT];

    GDA_TRY(tls_init());
    address_text(&credentials->address, where);
    int fd = net_connect(&credentials->address, deadline);
    if (fd < 0) {
        bool permanent = errno == EMFILE || errno == EACCES || errno == EPERM;
        gda_fail_errno("cannot connect to %s", where);
        return permanent ? GDA_ERR_SYSTEM : GDA_PENDING;
    }
    struct connection *connection = connection_open(fd, &credentials->key, SIDE_CLIENT);
    if (!connection)
        return gda_out_of_memory();
    connection_send(connection, MSG_HELLO, hello, sizeof *hello, NULL, 0);
    gda_status status = read_answer(connection, where, deadline, welcome);
    if (status == GDA_OK)
        *opened = connection;
    else
        connection_close(connection);
    return status;
}

bool backoff_sleep(uint64_t *delay, uint64_t deadline)
{
    *delay = *delay < 100 * GDA_MILLISECOND ? *delay + *delay / 2 + GDA_MILLISECOND / 2 : *delay;
    if (gda_deadline(2 * *delay) >= deadline)
        return false;
    gda_sleep(*delay);
    return true;
}

struct heartbeat heartbeat_start(uint64_t liveness)
{
    return (struct heartbeat){.liveness = liveness, .last_check = gda_now()};
}

bool heartbeat_is_due(struct heartbeat *heartbeat)
{
    if (gda_now() < heartbeat->next_due)
        return false;
    heartbeat->next_due = gda_deadline(heartbeat_period(heartbeat->liveness));
    return true;
}

bool heartbeat_timed_out(struct heartbeat *heartbeat, struct connection *connection)
{
    uint64_t passed = time_awake(&heartbeat->last_check, heartbeat->liveness);

    heartbeat->silence = connection_had_input(connection) ? 0 : heartbeat->silence + passed;
    return heartbeat->silence > longest_silence(heartbeat->liveness);
}

int heartbeat_poll_ms(const struct heartbeat *heartbeat)
{
    uint64_t half = heartbeat_period(heartbeat->liveness) / 2 / GDA_MILLISECOND;

    return half < 100 ? (int)half + 1 : 100;
}
