/* Implements gda_exchange over the job's service, and passes failures and departures both ways. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "ctrl/client/tree.h"
#include "dataplane/base/sparse.h"
#include "dataplane/private.h"

void bootstrap_fail(struct bootstrap_group *group, gda_status status, const char *cause)
{
    if (group->failure)
        return;
    group->failure = status;
    group->reported = true;
    snprintf(group->cause, sizeof group->cause, "%s", cause);
    if (group->comm)
        gda_comm_fail(group->comm, status, cause);
    pthread_cond_broadcast(&group->client->changed);
}

void bootstrap_lose(struct bootstrap_group *group, int member, const char *why)
{
    if (group->gone[member] || member == group->header.member)
        return;
    if (asprintf(&group->gone[member], "rank %d %s", member, why) < 0) {
        group->gone[member] = NULL;
        bootstrap_fail(group, GDA_ERR_ABORTED, "a rank has gone, and memory has run out");
        return;
    }
    group->first_gone = group->first_gone ? group->first_gone : group->gone[member];
    gda_comm_lose(group->comm, member, group->gone[member]);
    pthread_cond_broadcast(&group->client->changed);
}

static void send_close(struct bootstrap_group *group, const char *why)
{
    if (group->closed)
        return;
    group->closed = true;
    if (group->client->failover)
        failover_send_close(group, why);
    else
        client_send(group->client, MSG_CLOSE, &group->header, sizeof group->header, NULL, 0);
}

/* An independent rank that has failed has gone. Along a chain of them only the root cause stays. */
static void close_failed(struct bootstrap_group *group, const char *cause)
{
    char why[CAUSE_SIZE];
    int own = snprintf(why, sizeof why, "rank %d ", group->header.member);
    const char *root = strstr(cause, HAS_FAILED);

    if (strncmp(cause, why, (size_t)own) == 0)
        snprintf(why, sizeof why, "%s", cause + own);
    else
        snprintf(why, sizeof why, "%s%s", root ? "" : HAS_FAILED, root ? root : cause);
    send_close(group, why);
}

void bootstrap_send_failure(struct bootstrap_group *group, gda_status status, const char *cause)
{
    struct failure failure = {group->header.group, group->header.generation, status};
    struct client *client = group->client;

    if (!group->reported && !(client->failover && status == GDA_ERR_ABORTED)) {
        client_send(client, MSG_FAILED, &failure, sizeof failure, cause, strlen(cause));
        snprintf(client->local_failure, sizeof client->local_failure, "%s", cause);
    }
    group->reported = true;
    if (client->failover) {
        bootstrap_fail(group, status, cause);
        close_failed(group, cause);
    }
}

/* A program that only waits for its stream would never learn why that does not go on. */
static void warn_of_hold(const struct bootstrap_group *group, const char *cause)
{
    char text[CAUSE_SIZE + 128];

    if (!group->client->identity.warn || gda_private_failure_mode(group->comm) != GDA_HOLD_STREAM)
        return;
    snprintf(text, sizeof text, "rank %d holds its stream until its communicator is aborted: %s",
             group->header.member, cause);
    group->client->identity.warn(text);
}

/* The dataplane reports a failure only to connected peers, and not to ranks that wait in the
 * exchange. So the service is told too. */
void bootstrap_report_failure(struct bootstrap_group *group)
{
    bool known = group->client->failover ? group->closed : group->reported;
    gda_status status = group->comm && !known ? gda_comm_status(group->comm) : GDA_OK;

    if (status == GDA_OK)
        return;
    char cause[CAUSE_SIZE];
    snprintf(cause, sizeof cause, "%s", gda_last_error());
    warn_of_hold(group, cause);
    client_send_heartbeat(group->client); /* from which the service works out who is behind */
    bootstrap_send_failure(group, status, cause);
}

void bootstrap_take_records(struct bootstrap_group *group, const struct message *message)
{
    const struct gathered *head = (const struct gathered *)message->body;
    size_t members = (size_t)group->header.members, bytes = group->bytes;

    if (!group->waits || group->failure)
        return;
    if (message->size != sizeof *head + (head->alike ? 1 : members) * bytes) {
        bootstrap_fail(group, GDA_ERR_MISMATCH,
                       "the job's service gave an answer of the wrong size");
        return;
    }
    size_t done = message->size - sizeof *head;
    if (done)
        memcpy(group->all, head + 1, done);
    for (; done < members * bytes; done *= 2)
        memcpy(group->all + done, group->all, MIN(done, members * bytes - done));
    group->waits = false;
    pthread_cond_broadcast(&group->client->changed);
    if (group->asked) {
        frame_release(group->answered);
        group->answered = group->asked;
        group->asked = NULL;
        ((struct gather *)group->answered->body)->flags |= GATHER_ANSWERED;
        group->header.sequence++;
    }
}

void bootstrap_fail_all(struct bootstrap_group *group, gda_status status)
{
    char cause[CAUSE_SIZE];

    snprintf(cause, sizeof cause, "%s", gda_last_error());
    bootstrap_send_failure(group, status, cause);
    bootstrap_fail(group, status, cause);
}

void bootstrap_send_request(struct bootstrap_group *group, uint32_t type, struct gather request,
                            const void *records)
{
    if (group->comm && gda_private_is_leaving(group->comm)) {
        request.flags |= GATHER_LEAVING;
        client_send_heartbeat(group->client); /* with its last count of collectives */
    }
    struct frame *frame =
        frame_create(type, &request, sizeof request, records, records ? group->bytes : 0);
    if (!frame) {
        bootstrap_fail_all(group, gda_fail(GDA_ERR_NO_MEMORY, "out of memory for a set-up record"));
        return;
    }
    client_send_frame(group->client, frame);
    if (group->client->failover)
        group->asked = frame;
    else
        frame_release(frame);
}

struct patience bootstrap_patience(const struct bootstrap_group *group, uint64_t timeout)
{
    struct patience patience =
        patience_start(timeout > UINT64_MAX - GRACE ? timeout : timeout + GRACE, group->cancel);

    /* A large job's ranks wake as seldom as they send heartbeats. */
    if (!group->cancel)
        patience.period =
            MAX(patience.period, MIN(group->client->heartbeat.period / 2, timeout / 4));
    return patience;
}

void bootstrap_check_patience(struct bootstrap_group *group, struct patience *patience)
{
    gda_status status = patience_check(patience);

    if (group->client->failover && group->client->failover->is_orphaned)
        bootstrap_fail(group, GDA_ERR_ABORTED,
                       "the job has no service: the ranks that could run it have all gone at once");
    if (status != GDA_OK)
        bootstrap_fail(group, status,
                       status == GDA_ERR_TIMEOUT ? "the job's service did not answer in time"
                                                 : "the call was cancelled");
}

/* A reply counts even if a failure follows it, so that all members agree on how far they got. */
gda_status bootstrap_ask(struct bootstrap_group *group, uint32_t type, const void *records,
                         uint64_t timeout)
{
    struct client *client = group->client;
    struct patience patience = bootstrap_patience(group, timeout);
    struct gather request = group->header;

    request.timeout = timeout;
    group->waits = true;
    if (!group->failure && !group->first_gone)
        bootstrap_send_request(group, type, request, records);
    while (group->waits && !group->failure) {
        if (group->first_gone)
            bootstrap_fail(group, GDA_ERR_ABORTED, group->first_gone);
        bootstrap_check_patience(group, &patience);
        if (!group->failure)
            gda_cond_wait(&client->changed, &client->lock, patience_next(&patience));
    }
    gda_status status = group->waits ? gda_fail(group->failure, "%s", group->cause) : GDA_OK;
    group->waits = false;
    frame_release(group->asked);
    group->asked = NULL;
    return status;
}

static gda_status all_gather(void *context, const void *mine, void *all, size_t bytes,
                             uint64_t timeout)
{
    struct bootstrap_group *group = context;

    if (bytes > MESSAGE_MAX_BYTES / 2 / (size_t)group->header.members)
        return gda_fail(GDA_ERR_INVALID,
                        "%d records of %zu bytes are too much for the job's service",
                        group->header.members, bytes);
    if (group->tree)
        return tree_all_gather(group, mine, all, bytes, timeout);
    pthread_mutex_lock(&group->client->lock);
    group->all = all;
    group->bytes = bytes;
    gda_status status = bootstrap_ask(group, MSG_GATHER, mine, timeout);
    pthread_mutex_unlock(&group->client->lock);
    return status;
}

/* Keeps the caller's last error, which a destroy is about to return. */
static void watch(void *context, gda_comm *comm)
{
    struct bootstrap_group *group = context;
    char error[2 * CAUSE_SIZE];

    snprintf(error, sizeof error, "%s", gda_last_error());
    observe_comm(group, comm);
    pthread_mutex_lock(&group->client->lock);
    bootstrap_report_failure(group);
    if (group->comm) {
        client_send_heartbeat(group->client);
        bootstrap_add_traffic(group, &group->client->past);
    }
    group->comm = comm;
    group->cancel = NULL;
    group->started_at = gda_now();
    if (comm && group->failure)
        gda_comm_fail(comm, group->failure, group->cause);
    for (int peer = 0; group->first_gone && peer < gda_comm_size(comm); peer++)
        if (group->gone[peer])
            gda_comm_lose(comm, peer, group->gone[peer]);
    if (comm) {
        gda_private_awake(comm, group->client->awake);
        client_wake(group->client); /* from a sleep that may be long */
        client_send_heartbeat(group->client);
    }
    pthread_mutex_unlock(&group->client->lock);
    gda_fail(GDA_OK, "%s", error);
}

void bootstrap_release(void *context)
{
    struct bootstrap_group *group = context;
    struct client *client = group->client;
    struct bootstrap_group **slot = &client->groups;

    pthread_mutex_lock(&client->lock);
    while (*slot && *slot != group)
        slot = &(*slot)->next;
    if (*slot) {
        *slot = group->next;
        send_close(group, "has destroyed the communicator");
    }
    frame_release(group->answered);
    directory_free(group);
    pthread_mutex_unlock(&client->lock);
    tree_disconnect(group->tree);
    free(group->tree);
    for (struct exclusion *each; (each = group->exclusions); free(each))
        group->exclusions = each->next;
    for (int member = 0; group->first_gone && member < group->header.members; member++)
        free(group->gone[member]);
    gda_sparse_free(group->gone);
    free(group->peers);
    free(group->options);
    free(group);
    client_release(client);
}

gda_exchange bootstrap_exchange(struct bootstrap_group *group)
{
    return (gda_exchange){
        .struct_size = sizeof(gda_exchange),
        .context = group,
        .all_gather = all_gather,
        .release = bootstrap_release,
        .watch = watch,
        .split = bootstrap_split,
        .include = bootstrap_include,
        .open_tree = tree_offer,
    };
}
