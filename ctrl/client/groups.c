/* Makes groups: by joining a job, shrinking it, or taking some members of another group. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "ctrl/client/tree.h"
#include "dataplane/base/sparse.h"

/* With the lock held. */
static void add_to_client(struct bootstrap_group *group)
{
    group->next = group->client->groups;
    group->client->groups = group;
}

/* With room for `ranks` numbers in group->ranks. NULL if memory has run out. */
static struct bootstrap_group *allocate(struct client *client, struct gather header, int ranks)
{
    struct bootstrap_group *group = calloc(1, sizeof *group + (size_t)ranks * sizeof *group->ranks);

    if (!group)
        return NULL;
    *group = (struct bootstrap_group){
        .client = client, .header = header, .ranks = ranks ? (int32_t *)(group + 1) : NULL};
    if (client->failover)
        group->gone = gda_sparse_alloc((size_t)header.members + 1, sizeof *group->gone);
    if (client->failover && !group->gone) {
        free(group);
        return NULL;
    }
    client_retain(client);
    return group;
}

static uint64_t mix(uint64_t number)
{
    number = (number ^ number >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    number = (number ^ number >> 27) * UINT64_C(0x94d049bb133111eb);
    return number ^ number >> 31;
}

/* `members` may be NULL, where nobody will ask which ranks they are. */
static gda_status make_part(const struct bootstrap_group *parent, const int *members, int member,
                            int size, uint64_t tag, struct bootstrap_group **made)
{
    struct client *client = parent->client;
    struct gather header = {.group = mix(mix(parent->header.group) + tag) | PART_OF_JOB,
                            .generation = parent->header.generation,
                            .member = member,
                            .members = size};
    struct bootstrap_group *group = allocate(client, header, members ? size : 0);

    if (!group)
        return gda_out_of_memory();
    group->wants_tree = parent->wants_tree;
    for (int i = 0; members && i < size; i++) {
        group->ranks[i] = parent->ranks ? parent->ranks[members[i]] : members[i];
        if (members[i] == parent->header.member)
            group->header.member = i;
    }
    pthread_mutex_lock(&client->lock);
    add_to_client(group);
    if (client->failure)
        bootstrap_fail(group, client->failure, client->cause);
    else if (header.generation != client->welcome.generation)
        bootstrap_fail(group, parent->failure, parent->cause);
    else if (client->failover)
        failover_tell_group(group);
    pthread_mutex_unlock(&client->lock);
    *made = group;
    return GDA_OK;
}

gda_status bootstrap_split(void *parent, int rank, int size, uint64_t tag, gda_exchange *part)
{
    struct bootstrap_group *group = NULL;

    GDA_TRY(make_part(parent, NULL, rank, size, tag, &group));
    *part = bootstrap_exchange(group);
    return GDA_OK;
}

gda_status bootstrap_include(void *parent, const int *members, int size, uint64_t tag,
                             gda_exchange *part)
{
    struct bootstrap_group *group = NULL;

    GDA_TRY(make_part(parent, members, 0, size, tag, &group));
    *part = bootstrap_exchange(group);
    return GDA_OK;
}

/* The ranks that were left out of an earlier call know nothing of it, so each set counts apart. */
static struct exclusion *exclusion_of(struct bootstrap_group *parent, uint64_t set)
{
    struct exclusion *found = parent->exclusions;

    while (found && found->set != set)
        found = found->next;
    if (found)
        return found;
    found = malloc(sizeof *found);
    if (found) {
        *found = (struct exclusion){parent->exclusions, set, 0};
        parent->exclusions = found;
    }
    return found;
}

gda_status bootstrap_exclude(struct bootstrap_group *parent, const bool *excluded,
                             struct bootstrap_group **made)
{
    int *members = calloc((size_t)parent->header.members, sizeof *members), size = 0;
    uint64_t set = 0;

    for (int member = 0; members && member < parent->header.members; member++) {
        if (excluded[member])
            continue;
        members[size++] = member;
        set = mix(set + (uint64_t)member + 1);
    }
    struct exclusion *exclusion = members ? exclusion_of(parent, set) : NULL;
    gda_status status = exclusion
                            ? make_part(parent, members, 0, size, set + exclusion->count++, made)
                            : gda_out_of_memory();
    free(members);
    return status;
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
    bootstrap_send_failure(group, status, cause);
    pthread_mutex_unlock(&client->lock);
    bootstrap_release(group);
    return status;
}

/* Gives the caller's reference to the client to a new group of all the job's ranks. */
static gda_status open_whole(struct client *client, uint64_t number, struct bootstrap_group **made)
{
    struct gather header = {
        .group = number, .member = client->identity.rank, .members = client->identity.size};
    struct bootstrap_group *group = allocate(client, header, 0);

    client_release(client);
    if (!group)
        return gda_out_of_memory();
    pthread_mutex_lock(&client->lock);
    group->header.generation = client->welcome.generation;
    if (client->has_shrunk)
        bootstrap_fail(group, GDA_ERR_INVALID, "a job that has shrunk cannot be joined again");
    else if (client->failure)
        bootstrap_fail(group, client->failure, client->cause);
    else
        add_to_client(group);
    if (client->failover)
        failover_tell_group(group);
    pthread_mutex_unlock(&client->lock);
    *made = group;
    return GDA_OK;
}

static gda_status move_on(struct bootstrap_group *first, uint64_t timeout,
                          struct bootstrap_group **joined)
{
    struct client *client = NULL;
    uint64_t number = 0;

    GDA_TRY(independent_join(first, timeout, &client, &number));
    GDA_TRY(open_whole(client, number, joined));
    (*joined)->cancel = first->cancel;
    (*joined)->wants_tree = first->wants_tree;
    return GDA_OK;
}

gda_status bootstrap_join(const struct identity *identity, uint64_t liveness, uint64_t timeout,
                          struct bootstrap_group **joined)
{
    struct patience patience = patience_start(timeout, identity->cancel);
    struct bootstrap_group *group = NULL;
    struct client *client = NULL;
    unsigned joins = 0;
    bool retry;

    /* A large job's ranks wait long for their handshakes. */
    if (!identity->cancel && liveness)
        patience.period =
            MAX(patience.period, MIN(heartbeat_period(liveness, identity->size) / 2, timeout / 4));
    GDA_TRY(client_open(identity, liveness, &patience, &client, &joins));
    GDA_TRY(open_whole(client, FIRST_GROUP + joins, &group));
    group->cancel = identity->cancel;
    /* A newcomer's group is of the generation that is ending, and only holds the client. */
    if (client->welcome.grows_to && !joins) {
        *joined = group;
        return GDA_PENDING;
    }
    group->wants_tree = identity->wants_tree && identity->size > 1;
    gda_status status = identity->independent ? move_on(group, patience.left, joined)
                        : group->wants_tree   ? tree_open(group, patience.left)
                                              : tree_vote(group, NULL, patience.left);
    pthread_mutex_lock(&client->lock);
    bool others_know = group->failure;
    pthread_mutex_unlock(&client->lock);
    if (status != GDA_OK && !others_know)
        return bootstrap_abandon(group, status, &retry);
    if (status == GDA_OK && !identity->independent)
        *joined = group;
    else
        bootstrap_release(group);
    return status;
}

static int most_ranks(const struct client *client)
{
    return client->grown_to > client->identity.size ? client->grown_to : client->identity.size;
}

void bootstrap_take_survivors(struct bootstrap_group *group, const struct message *message)
{
    struct client *client = group->client;
    const int32_t *ranks = (const int32_t *)(message->body + sizeof(struct gathered));
    size_t count = (message->size - sizeof(struct gathered)) / sizeof *ranks;

    group->header = (struct gather){.group = FIRST_GROUP, .generation = client->welcome.generation};
    for (size_t i = 0; i < count && i < (size_t)most_ranks(client); i++) {
        group->ranks[group->header.members++] = ranks[i];
        if (ranks[i] == client->identity.rank)
            group->header.member = (int32_t)i;
    }
    /* At once, because the next message may report another death. */
    add_to_client(group);
    client->shrinker = NULL;
    group->waits = false;
    pthread_cond_broadcast(&client->changed);
}

gda_status bootstrap_shrink(struct bootstrap_group *old, int size, uint64_t timeout,
                            struct bootstrap_group **made)
{
    struct client *client = old->client;

    client->grown_to = size > client->grown_to ? size : client->grown_to;
    struct bootstrap_group *group =
        allocate(client, (struct gather){.members = size}, most_ranks(client));
    if (!group)
        return gda_out_of_memory();
    group->wants_tree = old->wants_tree;
    pthread_mutex_lock(&client->lock);
    if (client->disconnected)
        bootstrap_fail(group, GDA_ERR_ABORTED, client->cause);
    else if (!client->welcome.may_shrink)
        bootstrap_fail(group, GDA_ERR_UNSUPPORTED, "the job file does not say 'shrink: true'");
    client->shrinker = group;
    /* A transport may have found the death before the service, and the others should hear of it. */
    bootstrap_report_failure(old);
    group->bytes = strlen(client->local_failure);
    gda_status status = bootstrap_ask(group, MSG_SHRINK, client->local_failure, timeout);
    *client->local_failure = '\0';
    client->shrinker = NULL;
    pthread_mutex_unlock(&client->lock);
    if (status == GDA_OK) {
        *made = group;
        return GDA_OK;
    }
    bootstrap_release(group);
    return gda_fail(status, "cannot %s the job: %s", size ? "grow" : "shrink", gda_last_error());
}
