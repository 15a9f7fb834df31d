/* The exchange that a communicator of a job is made with. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ctrl/client/client.h"

/* A rank waits this much past its deadline for the service to say who is missing. */
#define GRACE (3 * GDA_SECOND)

void party_fail(struct party *party, gda_status status, const char *cause)
{
    if (party->failure)
        return;
    party->failure = status;
    party->shared = true;
    snprintf(party->cause, sizeof party->cause, "%s", cause);
    if (party->comm)
        gda_comm_fail(party->comm, status, cause);
    pthread_cond_broadcast(&party->client->changed);
}

static void tell_failure(struct party *party, gda_status status, const char *cause)
{
    struct failure failure = {party->place.group, party->place.generation, status};

    if (party->shared)
        return;
    client_send(party->client, MSG_FAILED, &failure, sizeof failure, cause, strlen(cause));
    snprintf(party->client->finding, sizeof party->client->finding, "%s", cause);
    party->shared = true;
}

/* The dataplane tells only the ranks that it has reached, and none that waits in the exchange. */
void party_share_failure(struct party *party)
{
    gda_status status = party->comm && !party->shared ? gda_comm_status(party->comm) : GDA_OK;

    if (status == GDA_OK)
        return;
    char cause[CAUSE_SIZE];
    snprintf(cause, sizeof cause, "%s", gda_last_error());
    client_beat(party->client); /* by which the service tells who is behind */
    tell_failure(party, status, cause);
}

static void wake(struct party *party)
{
    party->waits = false;
    pthread_cond_broadcast(&party->client->changed);
}

void party_take_records(struct party *party, const struct message *message)
{
    const struct gathered *head = (const struct gathered *)message->body;
    size_t members = (size_t)party->place.members, bytes = party->bytes;

    if (!party->waits || party->failure)
        return;
    if (message->size != sizeof *head + (head->alike ? 1 : members) * bytes) {
        party_fail(party, GDA_ERR_MISMATCH, "the job's service gave an answer of the wrong size");
        return;
    }
    for (size_t member = 0; bytes && member < members; member++)
        memcpy(party->all + member * bytes,
               message->body + sizeof *head + (head->alike ? 0 : member * bytes), bytes);
    wake(party);
}

static void enlist(struct party *party)
{
    party->next = party->client->parties;
    party->client->parties = party;
}

void party_take_survivors(struct party *party, const struct message *message)
{
    struct client *client = party->client;
    const int32_t *ranks = (const int32_t *)(message->body + sizeof(struct gathered));
    size_t count = (message->size - sizeof(struct gathered)) / sizeof *ranks;

    party->place = (struct gather){.group = FIRST_GROUP, .generation = client->welcome.generation};
    for (size_t i = 0; i < count && i < (size_t)client->identity.size; i++) {
        party->ranks[party->place.members++] = ranks[i];
        if (ranks[i] == client->identity.rank)
            party->place.member = (int32_t)i;
    }
    /* At once, as the very next message may be of another death. */
    enlist(party);
    client->shrinker = NULL;
    wake(party);
}

/* Sends a request and waits for its answer, with the lock held. One that has come counts, even if
 * a failure came behind it, so that all members agree on how far they got. */
static gda_status ask(struct party *party, uint32_t type, const void *records, bool pairwise,
                      uint64_t timeout)
{
    struct client *client = party->client;
    uint64_t deadline = gda_deadline(timeout > UINT64_MAX - GRACE ? timeout : timeout + GRACE);
    struct gather request = party->place;

    request.timeout = timeout;
    request.pairwise = pairwise;
    party->waits = true;
    if (!party->failure)
        client_send(client, type, &request, sizeof request, records,
                    party->bytes * (pairwise ? (size_t)request.members : 1));
    while (party->waits && !party->failure)
        if (!wait_until(&client->changed, &client->lock, deadline) && party->waits)
            party_fail(party, GDA_ERR_TIMEOUT, "the job's service did not answer in time");
    gda_status status = party->waits ? gda_fail(party->failure, "%s", party->cause) : GDA_OK;
    party->waits = false;
    return status;
}

static gda_status gather(struct party *party, const void *mine, void *all, size_t bytes,
                         bool pairwise, uint64_t timeout)
{
    if (bytes > LINK_MAX_BYTES / 2 / (size_t)party->place.members)
        return gda_fail(GDA_ERR_INVALID,
                        "%d records of %zu bytes are too much for the job's service",
                        party->place.members, bytes);
    pthread_mutex_lock(&party->client->lock);
    party->all = all;
    party->bytes = bytes;
    gda_status status = ask(party, MSG_GATHER, mine, pairwise, timeout);
    pthread_mutex_unlock(&party->client->lock);
    return status;
}

static gda_status all_gather(void *party, const void *mine, void *all, size_t bytes,
                             uint64_t timeout)
{
    return gather(party, mine, all, bytes, false, timeout);
}

static gda_status all_to_all(void *party, const void *mine, void *theirs, size_t bytes,
                             uint64_t timeout)
{
    return gather(party, mine, theirs, bytes, true, timeout);
}

/* Keeps the caller's last error, which a destroy is about to return. */
static void watch(void *context, gda_comm *comm)
{
    struct party *party = context;
    char error[2 * CAUSE_SIZE];

    snprintf(error, sizeof error, "%s", gda_last_error());
    pthread_mutex_lock(&party->client->lock);
    party_share_failure(party);
    if (party->comm) {
        client_beat(party->client);
        party_add_traffic(party, &party->client->past);
    }
    party->comm = comm;
    party->started_at = gda_now();
    if (comm && party->failure)
        gda_comm_fail(comm, party->failure, party->cause);
    for (int peer = 0; peer < gda_comm_size(comm); peer++)
        party->paths |= peer == party->place.member ? 0 : gda_comm_path(comm, peer);
    if (comm)
        client_beat(party->client);
    pthread_mutex_unlock(&party->client->lock);
    gda_fail(GDA_OK, "%s", error);
}

static void release(void *context)
{
    struct party *party = context;
    struct client *client = party->client;
    struct party **slot = &client->parties;

    pthread_mutex_lock(&client->lock);
    while (*slot && *slot != party)
        slot = &(*slot)->next;
    if (*slot) {
        *slot = party->next;
        client_send(client, MSG_CLOSE, &party->place, sizeof party->place, NULL, 0);
    }
    pthread_mutex_unlock(&client->lock);
    free(party->ranks);
    free(party->recipe);
    free(party);
    client_drop(client);
}

static uint64_t mix(uint64_t number)
{
    number = (number ^ number >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    number = (number ^ number >> 27) * UINT64_C(0x94d049bb133111eb);
    return number ^ number >> 31;
}

static gda_status split(void *context, int rank, int size, uint64_t tag, gda_exchange *part)
{
    struct party *parent = context, *party = malloc(sizeof *party);
    /* The top bit keeps it apart from the numbers of whole jobs. */
    uint64_t group = mix(mix(parent->place.group) + tag) | UINT64_C(1) << 63;

    if (!party)
        return gda_out_of_memory();
    *party = (struct party){
        .client = parent->client,
        .place = {group, 0, parent->place.generation, rank, size, false},
    };
    client_hold(party->client);
    pthread_mutex_lock(&party->client->lock);
    enlist(party);
    if (parent->failure)
        party_fail(party, parent->failure, parent->cause);
    pthread_mutex_unlock(&party->client->lock);
    *part = party_exchange(party);
    return GDA_OK;
}

gda_exchange party_exchange(struct party *party)
{
    return (gda_exchange){
        .struct_size = sizeof(gda_exchange),
        .context = party,
        .all_gather = all_gather,
        .release = release,
        .watch = watch,
        .split = split,
        .all_to_all = all_to_all,
    };
}

gda_status party_abandon(struct party *party, gda_status status, bool *retry)
{
    struct client *client = party->client;
    char cause[CAUSE_SIZE];

    pthread_mutex_lock(&client->lock);
    *retry =
        client->failure && !client->gone && client->welcome.generation == party->place.generation;
    if (*retry)
        status = gda_fail(client->failure, "%s", client->cause);
    /* The dataplane's own errors begin with a rank already. */
    if (strncmp(gda_last_error(), "rank", 4) == 0)
        snprintf(cause, sizeof cause, "%s", gda_last_error());
    else
        snprintf(cause, sizeof cause, "rank %d: %.400s", party->place.member, gda_last_error());
    tell_failure(party, status, cause);
    pthread_mutex_unlock(&client->lock);
    release(party);
    return status;
}

gda_status party_join(const struct identity *identity, uint64_t liveness, uint64_t timeout,
                      struct party **joined)
{
    uint64_t deadline = gda_deadline(timeout);
    struct party *party = calloc(1, sizeof *party);
    unsigned joins = 0;

    if (!party)
        return gda_out_of_memory();
    gda_status status = client_open(identity, liveness, deadline, &party->client, &joins);
    if (status != GDA_OK) {
        free(party);
        return status;
    }

    struct client *client = party->client;
    uint64_t now = gda_now();
    pthread_mutex_lock(&client->lock);
    party->place = (struct gather){
        FIRST_GROUP + joins, 0, client->welcome.generation, identity->rank, identity->size, false};
    if (client->has_shrunk)
        party_fail(party, GDA_ERR_INVALID, "a job that has shrunk cannot be joined again");
    else if (client->failure)
        party_fail(party, client->failure, client->cause);
    else
        enlist(party);
    status = ask(party, MSG_GATHER, NULL, false, deadline > now ? deadline - now : 0);
    pthread_mutex_unlock(&client->lock);
    if (status == GDA_OK)
        *joined = party;
    else
        release(party);
    return status;
}

gda_status party_of_survivors(struct party *old, uint64_t timeout, struct party **made)
{
    struct client *client = old->client;
    struct party *party = calloc(1, sizeof *party);
    int32_t *ranks = calloc((size_t)client->identity.size, sizeof *ranks);

    if (!party || !ranks) {
        free(party);
        free(ranks);
        return gda_out_of_memory();
    }
    *party = (struct party){.client = client, .ranks = ranks};
    client_hold(client);
    pthread_mutex_lock(&client->lock);
    if (client->gone)
        party_fail(party, GDA_ERR_ABORTED, client->cause);
    else if (!client->welcome.may_shrink)
        party_fail(party, GDA_ERR_UNSUPPORTED, "the job file does not say 'shrink: true'");
    client->shrinker = party;
    /* A transport may have found the death before the service, and the others should hear of it. */
    party_share_failure(old);
    party->bytes = strlen(client->finding);
    gda_status status = ask(party, MSG_SHRINK, client->finding, false, timeout);
    *client->finding = '\0';
    client->shrinker = NULL;
    pthread_mutex_unlock(&client->lock);
    if (status == GDA_OK) {
        *made = party;
        return GDA_OK;
    }
    release(party);
    return gda_fail(status, "cannot shrink the job: %s", gda_last_error());
}
