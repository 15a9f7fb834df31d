/* An independent rank's side of the service, which runs in the first rank of the succession that
 * has not gone. Each rank listens on a standby socket from the start, so a refused connection says
 * that it has gone, and the others can connect to it before it has noticed that its turn has come.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ctrl/client/client.h"
#include "dataplane/base/sparse.h"

/* A call that takes longer is made again. A service takes that long to accept so many ranks. */
#define ATTEMPT_TIME(ranks) (500 * GDA_MILLISECOND + 250 * GDA_MICROSECOND * (uint64_t)(ranks))
/* A service that has run this long after a message has passed it on. */
#define RESEND_TIME (60 * GDA_SECOND)

/* A MSG_CLOSE that a service which has ended may not have passed on. */
struct sent_close {
    struct sent_close *next;
    struct frame *frame;
    uint64_t at;
};

static char no_cause[] = "has gone"; /* if there is no memory for another */

static void lose_rank(struct client *client, int rank, const char *why)
{
    struct failover *failover = client->failover;

    if (failover->causes[rank])
        return;
    char *copy = strdup(why);
    failover->causes[rank] = copy ? copy : no_cause;
    failover->has_losses = true;
    for (struct bootstrap_group *group = client->groups; group; group = group->next)
        for (int member = group->ranks ? 0 : rank; member < group->header.members; member++)
            if (!group->ranks || group->ranks[member] == rank) {
                bootstrap_lose(group, member, why);
                break;
            }
}

void failover_tell_group(struct bootstrap_group *group)
{
    const struct failover *failover = group->client->failover;

    for (int member = 0; failover->has_losses && member < group->header.members; member++) {
        const char *why = failover->causes[group->ranks ? group->ranks[member] : member];
        if (why)
            bootstrap_lose(group, member, why);
    }
}

void failover_take_standbys(struct failover *failover, const struct message *message)
{
    const struct standby *all = (const struct standby *)message->body;

    for (size_t i = 0; i < message->size / sizeof *all; i++)
        if (all[i].rank >= 0 && all[i].rank < failover->succession.size)
            failover->standbys[all[i].rank] = all[i];
}

void failover_take_departures(struct client *client, struct bootstrap_group *group,
                              const struct message *message)
{
    int32_t index, count = group ? group->header.members : client->identity.size;

    for (size_t at = sizeof(struct gathered); at + sizeof index < message->size;) {
        const char *why = message->body + at + sizeof index;
        memcpy(&index, message->body + at, sizeof index);
        at += sizeof index + strlen(why) + 1;
        if (index < 0 || index >= count)
            continue;
        if (group)
            bootstrap_lose(group, index, why);
        else if (index != client->identity.rank)
            lose_rank(client, index, why);
    }
}

static void forget_closes(struct sent_close **slot)
{
    for (struct sent_close *close; (close = *slot);) {
        *slot = close->next;
        frame_release(close->frame);
        free(close);
    }
}

void failover_send_close(struct bootstrap_group *group, const char *why)
{
    struct client *client = group->client;
    struct sent_close **slot = &client->failover->closes, *close = malloc(sizeof *close);
    struct frame *frame =
        frame_create(MSG_CLOSE, &group->header, sizeof group->header, why, strlen(why));

    while (*slot && (*slot)->at + RESEND_TIME > client->failover->served)
        slot = &(*slot)->next;
    forget_closes(slot);
    client_send_frame(client, frame);
    if (close && frame) {
        *close = (struct sent_close){client->failover->closes, frame, client->failover->served};
        client->failover->closes = close;
    } else {
        frame_release(frame);
        free(close);
    }
}

/* A service that ended may have answered a gather on some ranks only, so the others give their
 * records again. */
static void greet(struct client *client)
{
    struct service_hello hello = client_hello(client);

    client_send(client, MSG_HELLO, &hello, sizeof hello, NULL, 0);
    for (struct sent_close *close = client->failover->closes; close; close = close->next) {
        close->at = client->failover->served;
        client_send_frame(client, close->frame);
    }
    for (struct bootstrap_group *group = client->groups; group; group = group->next) {
        if (group->closed)
            continue;
        directory_repeat(group);
        if (group->answered)
            client_send_frame(client, group->answered);
        if (group->asked)
            client_send_frame(client, group->asked);
    }
}

static gda_status start_service(struct client *client)
{
    struct service_options options = client_service_options(client);

    options.standbys = client->failover->standbys;
    options.gone = client->failover->causes;
    options.succession = client->failover->succession;
    options.rank = client->identity.rank;
    options.listener = &client->failover->listener;
    options.may_shrink = false;
    return server_thread_start(&options, &client->server);
}

static void lose_host(struct client *client, const char *how)
{
    const struct standby *host = &client->failover->standbys[client->failover->host];
    struct address address = standby_address(host, &client->identity.credentials.address);
    char why[CAUSE_SIZE], where[ADDRESS_TEXT];

    snprintf(why, sizeof why, "(process %d at %s) %s", host->pid, address_text(&address, where),
             how);
    lose_rank(client, client->failover->host, why);
    client->heartbeat.silence = 0;
}

/* The service names its successors in order, so one that it has passed over had gone. */
static bool find_host(struct failover *failover)
{
    for (; failover->place < failover->succession.size; failover->place++) {
        int rank = succession_rank(&failover->succession, failover->place);
        if (failover->standbys[rank].port && !failover->causes[rank]) {
            failover->host_is_paused &= failover->host == rank;
            failover->host = rank;
            return true;
        }
    }
    return false;
}

static gda_status take_call(struct client *client, int error)
{
    struct failover *failover = client->failover;
    uint64_t longest = longest_silence(client->welcome.liveness);
    bool own = failover->host == client->identity.rank;
    int fd = failover->call;

    failover->call = -1;
    if (!error) {
        net_keep_alive(fd, longest);
        client->connection = connection_open(fd, &client->identity.credentials.key, SIDE_CLIENT);
        if (!client->connection)
            return gda_out_of_memory();
        greet(client);
        return GDA_OK;
    }
    net_close(fd);
    errno = error;
    if (!own && (error == ECONNREFUSED || error == ECONNRESET))
        lose_host(client, "has ended");
    else if (client->heartbeat.silence > longest && !own && net_is_unreachable(error))
        lose_host(client, "cannot be reached");
    else if (client->heartbeat.silence > longest)
        return gda_fail_errno("cannot connect to the job's service in rank %d", failover->host);
    return GDA_OK;
}

/* Takes the call to the next service as far as it goes without waiting. */
static gda_status attempt(struct client *client)
{
    struct failover *failover = client->failover;

    if (failover->call < 0) {
        if (failover->host == client->identity.rank && !client->server)
            GDA_TRY(start_service(client));
        struct address address = standby_address(&failover->standbys[failover->host],
                                                 &client->identity.credentials.address);
        failover->call_until = gda_deadline(ATTEMPT_TIME(client->identity.size));
        failover->calls++;
        failover->call = net_start_connecting(&address);
        if (failover->call < 0)
            return take_call(client, errno);
    }
    if (gda_fd_wait(failover->call, POLLOUT, 0))
        return take_call(client, net_error(failover->call));
    return gda_now() > failover->call_until ? take_call(client, ETIMEDOUT) : GDA_OK;
}

static void note_pause(struct client *client, bool paused)
{
    struct failover *failover = client->failover;
    const struct standby *host = &failover->standbys[failover->host];
    char text[CAUSE_SIZE];

    if (paused == failover->host_is_paused || !client->identity.warn)
        return;
    failover->host_is_paused = paused;
    pause_text(text, failover->host, host->pid,
               standby_address(host, &client->identity.credentials.address).host,
               paused ? client->heartbeat.silence : 0);
    client->identity.warn(text);
}

gda_status failover_progress(struct client *client)
{
    struct failover *failover = client->failover;
    struct connection *connection = client->connection;
    uint64_t before = client->heartbeat.silence;
    bool silent = heartbeat_timed_out(&client->heartbeat, connection);

    if (client->heartbeat.silence < before)
        failover->served += before;
    if (connection && connection->state == CONNECTION_REFUSED)
        lose_host(client, "has ended"); /* and another program has its port */
    else if (connection && silent && net_is_cut_off(connection->fd, client->heartbeat.silence / 2))
        lose_host(client, "cannot be reached");
    else if (connection && connection->state == CONNECTION_OPEN) {
        note_pause(client, silent);
        return GDA_OK;
    }
    connection_close(connection);
    client->connection = NULL;
    while (find_host(failover)) {
        GDA_TRY(attempt(client));
        if (!failover->causes[failover->host])
            return GDA_OK;
    }
    /* Its communicators go on with the connections that they have. */
    failover_resign(client);
    failover->is_orphaned = true;
    return GDA_OK;
}

void failover_resign(struct client *client)
{
    connection_close(client->connection);
    client->connection = NULL;
    net_close(client->failover->listener);
    net_close(client->failover->call);
    client->failover->listener = client->failover->call = -1;
}

struct failover *failover_create(int size, bool is_tree)
{
    struct failover *failover = gda_sparse_alloc(
        1, sizeof *failover + (size_t)size * (sizeof(struct standby) + sizeof(char *)));

    if (failover)
        *failover = (struct failover){.succession = succession_of(size, is_tree),
                                      .listener = -1,
                                      .call = -1,
                                      .causes = (char **)(failover->standbys + size)};
    return failover;
}

void failover_free(struct failover *failover)
{
    if (!failover)
        return;
    net_close(failover->listener);
    net_close(failover->call);
    forget_closes(&failover->closes);
    for (int rank = 0; failover->has_losses && rank < failover->succession.size; rank++)
        if (failover->causes[rank] != no_cause)
            free(failover->causes[rank]);
    gda_sparse_free(failover);
}
