/* Takes independent ranks from the service at which they met to one that runs among them. Ranks
 * that already have such a job, in the same order, get a new group in it and nothing else. */
#include <stdlib.h>
#include <string.h>

#include "ctrl/client/tree.h"

/* What each rank tells rank 0. */
struct offer {
    struct standby standby;
    uint64_t jobs[OFFERED_JOBS]; /* in which it has this rank already, and then zeros */
};

/* What rank 0 tells the others. */
struct verdict {
    uint64_t job, group;
    struct standby first;
    unsigned char key[16]; /* replaces half of the id's, so that a spent id is no secret */
};

static bool is_offered(const struct offer *offer, uint64_t job)
{
    return job && memmem(offer->jobs, sizeof offer->jobs, &job, sizeof job);
}

/* For rank 0, which alone gets every rank's offer. */
static gda_status decide(struct bootstrap_group *first, unsigned key, struct failover *failover,
                         struct verdict *verdict, uint64_t timeout)
{
    int size = first->header.members;
    struct offer *offers = calloc((size_t)size, sizeof *offers + sizeof(int));

    if (!offers)
        return gda_out_of_memory();
    int *ranks = (int *)(offers + size);
    for (int rank = 0; rank < size; rank++)
        ranks[rank] = rank;
    gda_status status = directory_get(first, key, ranks, size, offers, sizeof *offers, timeout);
    if (status == GDA_OK)
        status = gda_random(verdict, sizeof *verdict);
    verdict->job |= 1;
    verdict->group |= PART_OF_JOB;
    verdict->first = offers->standby;
    for (int rank = 0; rank < size; rank++)
        failover->standbys[rank] = offers[rank].standby;
    for (const uint64_t *job = offers->jobs; job < offers->jobs + OFFERED_JOBS; job++) {
        int rank = 0;
        while (rank < size && is_offered(&offers[rank], *job))
            rank++;
        verdict->job = rank == size ? *job : verdict->job;
    }
    free(offers);
    return status;
}

static gda_status confer(struct bootstrap_group *first, struct offer *offer,
                         struct failover *failover, struct verdict *verdict, uint64_t timeout)
{
    unsigned key = 0;

    GDA_TRY(client_listen(first->client, &offer->standby, &failover->listener));
    GDA_TRY(directory_put(first, offer, sizeof *offer, &key));
    GDA_TRY(tree_vote(first, NULL, timeout));
    if (first->header.member == 0) {
        GDA_TRY(decide(first, key, failover, verdict, timeout));
        GDA_TRY(directory_put(first, verdict, sizeof *verdict, &(unsigned){0}));
    }
    GDA_TRY(tree_vote(first, NULL, timeout));
    GDA_TRY(directory_get(first, key + 1, &(int){0}, 1, verdict, sizeof *verdict, timeout));
    /* A rank that left now might look like one that has died, to another that is still asking. */
    return tree_vote(first, NULL, timeout);
}

gda_status independent_join(struct bootstrap_group *first, uint64_t timeout, struct client **next,
                            uint64_t *group)
{
    struct failover *failover = failover_create(first->header.members, first->wants_tree);
    struct client *earlier[OFFERED_JOBS];
    struct verdict verdict = {0};
    struct offer offer = {0};
    int count = client_find_alike(first->client, earlier);

    for (int i = 0; i < count; i++)
        offer.jobs[i] = earlier[i]->failover->job;
    gda_status status =
        failover ? confer(first, &offer, failover, &verdict, timeout) : gda_out_of_memory();
    *next = NULL;
    for (int i = 0; i < count; i++) {
        if (status == GDA_OK && offer.jobs[i] == verdict.job)
            *next = earlier[i];
        else
            client_release(earlier[i]);
    }
    *group = *next ? verdict.group : FIRST_GROUP;
    if (!failover || status != GDA_OK || *next) {
        failover_free(failover);
        return status;
    }
    struct identity identity = first->client->identity;
    memcpy(&identity.credentials.key, verdict.key, sizeof verdict.key);
    failover->job = verdict.job;
    failover->standbys[0] = verdict.first;
    return client_open_next(&identity, first->client->welcome.liveness, failover, next);
}
