/* Moves one round's messages along a tree's links, and ends its waits when the group fails. */
#include "ctrl/client/tree.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

void tree_fail(struct tree_round *round, gda_status status)
{
    struct bootstrap_group *group = round->group;

    if (round->status != GDA_OK)
        return;
    pthread_mutex_lock(&group->client->lock);
    bootstrap_fail_all(group, status);
    round->status = group->failure;
    pthread_mutex_unlock(&group->client->lock);
}

/* The service then names the members that are missing, in `gdactl status` and at the deadline. */
static void announce(struct tree_round *round)
{
    struct gather request = round->group->header;

    request.timeout = round->patience.left > GRACE ? round->patience.left - GRACE : 0;
    request.flags = GATHER_IN_TREE;
    request.sequence = round->group->tree->rounds;
    bootstrap_send_request(round->group, MSG_GATHER, request, NULL);
    round->announced = true;
}

/* With the lock held. A member that has its answer may leave at once, so one that hears of that
 * waits a little for its own. One whose link has closed waits a little to hear why. */
static void check_group(struct tree_round *round, const struct tree_link *closed)
{
    struct bootstrap_group *group = round->group;
    bool doomed = group->failure || group->first_gone;

    if ((doomed || closed) && !round->give_up_at)
        round->give_up_at = gda_deadline(GRACE);
    bool late = round->give_up_at && gda_now() > round->give_up_at;
    if (doomed && !late && !closed && round->may_be_answered)
        return;
    if (group->first_gone)
        bootstrap_fail(group, GDA_ERR_ABORTED, group->first_gone);
    if (!doomed && !round->announced && (closed || gda_now() > round->announce_at))
        announce(round);
    if (!doomed && closed && late)
        bootstrap_fail_all(group,
                           gda_fail(GDA_ERR_ABORTED,
                                    "rank %d (on %s) has lost its connection to rank %d (on %s)",
                                    group->header.member, hello_from(ROLE_RANK, 0).host,
                                    closed->member, closed->host));
    bootstrap_check_patience(group, &round->patience);
    round->status = group->failure;
}

static void wait_for(struct tree_round *round, const struct tree_link *link, short events)
{
    struct client *client = round->group->client;
    bool open = link->connection->state == CONNECTION_OPEN;
    uint64_t until = patience_next(&round->patience);

    until = round->announced || round->give_up_at ? until : MIN(until, round->announce_at);
    if (open && gda_fd_wait(link->connection->fd, events, until))
        return;
    pthread_mutex_lock(&client->lock);
    check_group(round, open ? NULL : link);
    if (!open && round->status == GDA_OK)
        gda_cond_wait(&client->changed, &client->lock, patience_next(&round->patience));
    pthread_mutex_unlock(&client->lock);
}

static void append(struct tree_round *round, const void *more, size_t size)
{
    char *data = realloc(round->data, round->size + size + 1);

    if (!data) {
        tree_fail(round, gda_out_of_memory());
        return;
    }
    if (size)
        memcpy(data + round->size, more, size);
    round->data = data;
    round->size += size;
}

static void receive(struct tree_round *round, const struct tree_link *link)
{
    const size_t head = sizeof round->bytes;
    struct message message = {0};

    while (round->status == GDA_OK && !connection_receive(link->connection, &message))
        wait_for(round, link, POLLIN);
    if (round->status != GDA_OK)
        return;
    if (message.type == round->type && message.size >= head &&
        memcmp(message.body, &round->bytes, head) == 0)
        append(round, message.body + head, message.size - head);
    else
        tree_fail(round, gda_fail(GDA_ERR_MISMATCH, "ranks %d and %d are in different calls",
                                  round->group->header.member, link->member));
}

void tree_send(struct tree_round *round, const struct tree_link *link, const void *body,
               size_t size)
{
    struct connection *connection = link->connection;

    if (round->status != GDA_OK)
        return;
    connection_send(connection, round->type, &round->bytes, sizeof round->bytes, body, size);
    while (round->status == GDA_OK && connection->state == CONNECTION_OPEN && connection->blocked) {
        wait_for(round, link, POLLOUT);
        connection_flush(connection);
    }
    if (connection->state == CONNECTION_NO_MEMORY)
        tree_fail(round, gda_out_of_memory());
}

void tree_begin(struct tree_round *round, const void *mine, size_t size)
{
    struct bootstrap_group *group = round->group;

    pthread_mutex_lock(&group->client->lock);
    round->patience = bootstrap_patience(group, round->timeout);
    round->announce_at = gda_deadline(MIN(group->client->heartbeat.period / 2, round->timeout / 4));
    check_group(round, NULL);
    pthread_mutex_unlock(&group->client->lock);
    append(round, mine, size);
    for (int i = 0; i < group->tree->child_count; i++)
        receive(round, &group->tree->children[i]);
    round->may_be_answered = true;
}

void tree_ask(struct tree_round *round, const void *question, size_t size, size_t kept)
{
    tree_send(round, &round->group->tree->parent, question, size);
    round->size = kept;
    if (round->status == GDA_OK) /* the answer has seldom come yet */
        wait_for(round, &round->group->tree->parent, POLLIN);
    receive(round, &round->group->tree->parent);
}

gda_status tree_end(struct tree_round *round)
{
    struct bootstrap_group *group = round->group;

    free(round->data);
    group->tree->rounds++;
    /* The neighbours then stop waiting too. */
    if (round->status != GDA_OK)
        tree_disconnect(group->tree);
    pthread_mutex_lock(&group->client->lock);
    if (round->announced && !group->closed)
        client_send(group->client, MSG_WITHDRAW, &group->header, sizeof group->header, NULL, 0);
    frame_release(group->asked);
    group->asked = NULL;
    gda_status status = round->status ? gda_fail(round->status, "%s", group->cause) : GDA_OK;
    pthread_mutex_unlock(&group->client->lock);
    return status;
}
