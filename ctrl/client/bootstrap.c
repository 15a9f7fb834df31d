/* Implements gda_exchange over the job's service, and creates groups by joining and shrinking. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ctrl/client/client.h"

/* A rank waits this much past its deadline for the service to say who is missing. */
#define GRACE (3 * GDA_SECOND)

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

static void send_failure(struct bootstrap_group *group, gda_status status, const char *cause)
{
    struct failure failure = {group->header.group, group->header.generation, status};

    if (group->reported)
        return;
    client_send(group->client, MSG_FAILED, &failure, sizeof failure, cause, strlen(cause));
    snprintf(group->client->local_failure, sizeof group->client->local_failure, "%s", cause);
    group->reported = true;
}

/* The dataplane reports a failure only to connected peers, and not to ranks that wait in the
 * exchange. So the service is told too. */
void bootstrap_report_failure(struct bootstrap_group *group)
{
    gda_status status = group->comm && !group->reported ? gda_comm_status(group->comm) : GDA_OK;

    if (status == GDA_OK)
        return;
    char cause[CAUSE_SIZE];
    snprintf(cause, sizeof cause, "%s", gda_last_error());
    client_send_heartbeat(group->client); /* from which the service works out who is behind */
    send_failure(group, status, cause);
}

static void wake(struct bootstrap_group *group)
{
    group->waits = false;
    pthread_cond_broadcast(&group->client->changed);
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
    for (size_t member = 0; bytes && member < members; member++)
        memcpy(group->all + member * bytes,
               message->body + sizeof *head + (head->alike ? 0 : member * bytes), bytes);
    wake(group);
}

static void add_to_client(struct bootstrap_group *group)
{
    group->next = group->client->groups;
    group->client->groups = group;
}

void bootstrap_take_survivors(struct bootstrap_group *group, const struct message *message)
{
    struct client *client = group->client;
    const int32_t *ranks = (const int32_t *)(message->body + sizeof(struct gathered));
    size_t count = (message->size - sizeof(struct gathered)) / sizeof *ranks;

    group->header = (struct gather){.group = FIRST_GROUP, .generation = client->welcome.generation};
    for (size_t i = 0; i < count && i < (size_t)client->identity.size; i++) {
        group->ranks[group->header.members++] = ranks[i];
        if (ranks[i] == client->identity.rank)
            group->header.member = (int32_t)i;
    }
    /* At once, because the next message may report another death. */
    add_to_client(group);
    client->shrinker = NULL;
    wake(group);
}

/* Sends a request and waits for its reply, with the lock held. A reply counts even if a failure
 * follows it, so that all members agree on how far they got. */
static gda_status send_and_wait(struct bootstrap_group *group, uint32_t type, const void *records,
                                enum gather_kind kind, uint64_t timeout)
{
    struct client *client = group->client;
    uint64_t deadline = gda_deadline(timeout > UINT64_MAX - GRACE ? timeout : timeout + GRACE);
    struct gather request = group->header;

    request.timeout = timeout;
    request.kind = kind;
    group->waits = true;
    if (!group->failure)
        client_send(client, type, &request, sizeof request, records,
                    group->bytes * (kind == GATHER_PAIRWISE ? (size_t)request.members : 1));
    while (group->waits && !group->failure)
        if (!gda_cond_wait(&client->changed, &client->lock, deadline) && group->waits)
            bootstrap_fail(group, GDA_ERR_TIMEOUT, "the job's service did not answer in time");
    gda_status status = group->waits ? gda_fail(group->failure, "%s", group->cause) : GDA_OK;
    group->waits = false;
    return status;
}

static gda_status gather(struct bootstrap_group *group, const void *mine, void *all, size_t bytes,
                         enum gather_kind kind, uint64_t timeout)
{
    if (bytes > MESSAGE_MAX_BYTES / 2 / (size_t)group->header.members)
        return gda_fail(GDA_ERR_INVALID,
                        "%d records of %zu bytes are too much for the job's service",
                        group->header.members, bytes);
    pthread_mutex_lock(&group->client->lock);
    group->all = all;
    group->bytes = bytes;
    gda_status status = send_and_wait(group, MSG_GATHER, mine, kind, timeout);
    pthread_mutex_unlock(&group->client->lock);
    return status;
}

static gda_status all_gather(void *group, const void *mine, void *all, size_t bytes,
                             uint64_t timeout)
{
    return gather(group, mine, all, bytes, GATHER_ALL, timeout);
}

static gda_status all_to_all(void *group, const void *mine, void *theirs, size_t bytes,
                             uint64_t timeout)
{
    return gather(group, mine, theirs, bytes, GATHER_PAIRWISE, timeout);
}

/* Keeps the caller's last error, which a destroy is about to return. */
static void watch(void *context, gda_comm *comm)
{
    struct bootstrap_group *group = context;
    char error[2 * CAUSE_SIZE];

    snprintf(error, sizeof error, "%s", gda_last_error());
    pthread_mutex_lock(&group->client->lock);
    bootstrap_report_failure(group);
    if (group->comm) {
        client_send_heartbeat(group->client);
        bootstrap_add_traffic(group, &group->client->past);
    }
    group->comm = comm;
    group->started_at = gda_now();
    if (comm && group->failure)
        gda_comm_fail(comm, group->failure, group->cause);
    for (int peer = 0; peer < gda_comm_size(comm); peer++)
        group->paths |= peer == group->header.member ? 0 : gda_comm_path(comm, peer);
    if (comm)
        client_send_heartbeat(group->client);
    pthread_mutex_unlock(&group->client->lock);
    gda_fail(GDA_OK, "%s", error);
}

static void release(void *context)
{
    struct bootstrap_group *group = context;
    struct client *client = group->client;
    struct bootstrap_group **slot = &client->groups;

    pthread_mutex_lock(&client->lock);
    while (*slot && *slot != group)
        slot = &(*slot)->next;
    if (*slot) {
        *slot = group->next;
        client_send(client, MSG_CLOSE, &group->header, sizeof group->header, NULL, 0);
    }
    pthread_mutex_unlock(&client->lock);
    free(group->options);
    free(group);
    client_release(client);
}

static uint64_t mix(uint64_t number)
{
    number = (number ^ number >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    number = (number ^ number >> 27) * UINT64_C(0x94d049bb133111eb);
    return number ^ number >> 31;
}

static gda_status split(void *context, int rank, int size, uint64_t tag, gda_exchange *part)
{
    struct bootstrap_group *parent = context, *group = malloc(sizeof *group);

    if (!group)
        return gda_out_of_memory();
    *group = (struct bootstrap_group){.client = parent->client, .header = parent->header};
    /* The top bit keeps it apart from the numbers of whole jobs. */
    group->header.group = mix(mix(parent->header.group) + tag) | UINT64_C(1) << 63;
    group->header.member = rank;
    group->header.members = size;
    client_retain(group->client);
    pthread_mutex_lock(&group->client->lock);
    add_to_client(group);
    if (parent->failure)
        bootstrap_fail(group, parent->failure, parent->cause);
    pthread_mutex_unlock(&group->client->lock);
    *part = bootstrap_exchange(group);
    return GDA_OK;
}

gda_exchange bootstrap_exchange(struct bootstrap_group *group)
{
    return (gda_exchange){
        .struct_size = sizeof(gda_exchange),
        .context = group,
        .all_gather = all_gather,
        .release = release,
        .watch = watch,
        .split = split,
        .all_to_all = all_to_all,
    };
}

gda_status bootstrap_abandon(struct bootstrap_group *group, gda_status status, bool *retry)
{
    struct client *client = group->client;
    char cause[CAUSE_SIZE];

    pthread_mutex_lock(&client->lock);
    *retry = client->failure && !client->disconnected &&
             client->welcome.generation == group->header.generation;
    if (*retry)
        status = gda_fail(client->failure, "%s", client->cause);
    /* The dataplane's own errors begin with a rank already. */
    if (strncmp(gda_last_error(), "rank", 4) == 0)
        snprintf(cause, sizeof cause, "%s", gda_last_error());
    else
        snprintf(cause, sizeof cause, "rank %d: %.400s", group->header.member, gda_last_error());
    send_failure(group, status, cause);
    pthread_mutex_unlock(&client->lock);
    release(group);
    return status;
}

gda_status bootstrap_join(const struct identity *identity, uint64_t liveness, uint64_t timeout,
                          struct bootstrap_group **joined)
{
    uint64_t deadline = gda_deadline(timeout);
    struct bootstrap_group *group = calloc(1, sizeof *group);
    unsigned joins = 0;

    if (!group)
        return gda_out_of_memory();
    gda_status status = client_open(identity, liveness, deadline, &group->client, &joins);
    if (status != GDA_OK) {
        free(group);
        return status;
    }

    struct client *client = group->client;
    uint64_t now = gda_now();
    pthread_mutex_lock(&client->lock);
    group->header = (struct gather){.group = FIRST_GROUP + joins,
                                    .generation = client->welcome.generation,
                                    .member = identity->rank,
                                    .members = identity->size};
    if (client->has_shrunk)
        bootstrap_fail(group, GDA_ERR_INVALID, "a job that has shrunk cannot be joined again");
    else if (client->failure)
        bootstrap_fail(group, client->failure, client->cause);
    else
        add_to_client(group);
    status =
        send_and_wait(group, MSG_GATHER, NULL, GATHER_ALL, deadline > now ? deadline - now : 0);
    pthread_mutex_unlock(&client->lock);
    if (status == GDA_OK)
        *joined = group;
    else
        release(group);
    return status;
}

gda_status bootstrap_shrink(struct bootstrap_group *old, uint64_t timeout,
                            struct bootstrap_group **made)
{
    struct client *client = old->client;
    struct bootstrap_group *group =
        calloc(1, sizeof *group + (size_t)client->identity.size * sizeof *group->ranks);

    if (!group)
        return gda_out_of_memory();
    *group = (struct bootstrap_group){.client = client, .ranks = (int32_t *)(group + 1)};
    client_retain(client);
    pthread_mutex_lock(&client->lock);
    if (client->disconnected)
        bootstrap_fail(group, GDA_ERR_ABORTED, client->cause);
    else if (!client->welcome.may_shrink)
        bootstrap_fail(group, GDA_ERR_UNSUPPORTED, "the job file does not say 'shrink: true'");
    client->shrinker = group;
    /* A transport may have found the death before the service, and the others should hear of it. */
    bootstrap_report_failure(old);
    group->bytes = strlen(client->local_failure);
    gda_status status =
        send_and_wait(group, MSG_SHRINK, client->local_failure, GATHER_ALL, timeout);
    *client->local_failure = '\0';
    client->shrinker = NULL;
    pthread_mutex_unlock(&client->lock);
    if (status == GDA_OK) {
        *made = group;
        return GDA_OK;
    }
    release(group);
    return gda_fail(status, "cannot shrink the job: %s", gda_last_error());
}
