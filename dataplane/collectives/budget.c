/* Shares a GPU's SMs out among ranks, and among a process's communicators. */
#include <string.h>
#include <sys/param.h>

#include "dataplane/collectives/collectives.h"

/* The process's open communicators on GPUs. */
static LIST_HEAD(, gda_collectives) residents;
static pthread_mutex_t residents_lock = PTHREAD_MUTEX_INITIALIZER;

static bool share_a_gpu(const struct gda_collectives *one, const struct gda_collectives *other)
{
    return memcmp(one->device->info.uuid, other->device->info.uuid,
                  sizeof one->device->info.uuid) == 0;
}

/* Tells each communicator how many blocks all on its GPU could ask for at once. */
static void count_demand(void)
{
    struct gda_collectives *state, *other;

    LIST_FOREACH (state, &residents, entry) {
        unsigned demand = 0;
        LIST_FOREACH (other, &residents, entry)
            demand += share_a_gpu(state, other) ? other->widest : 0;
        __atomic_store_n(&state->demand, demand, __ATOMIC_RELAXED);
    }
}

/* A communicator that is made beside another, as by a split, leaves room for that one's ranks. */
static struct gda_sharers count_sharers(const struct gda_collectives *state)
{
    const struct gda_peer_info *all = state->boot->peer_info, *own = &all[state->boot->rank];
    struct gda_sharers sharers = {0};
    const struct gda_collectives *other;

    for (int i = 0; i < state->boot->near_count; i++) {
        const struct gda_peer_info *peer = &all[state->boot->near[i]];
        bool shares = memcmp(own->uuid, peer->uuid, sizeof own->uuid) == 0;
        sharers.all += shares;
        sharers.in_process += shares && !memcmp(own->process, peer->process, sizeof own->process);
    }
    pthread_mutex_lock(&residents_lock);
    LIST_FOREACH (other, &residents, entry) {
        if (!share_a_gpu(state, other))
            continue;
        sharers.all = MAX(other->sharers.all, sharers.all);
        sharers.in_process = MAX(other->sharers.in_process, sharers.in_process);
    }
    pthread_mutex_unlock(&residents_lock);
    return sharers;
}

gda_status gda_budget_share(struct gda_collectives *state, struct gda_share *share)
{
    const struct gda_peer_info *own = &state->boot->peer_info[state->boot->rank];

    *share = (struct gda_share){GDA_BARRIERS, GDA_BARRIERS, GDA_BARRIERS};
    if (!own->gpu)
        return GDA_OK;
    state->sharers = count_sharers(state);
    *share = gda_policy_share(state->limits.shape, own->capacity, state->sharers.all);
    return share->resident
               ? GDA_OK
               : gda_fail(GDA_ERR_UNSUPPORTED, "%u ranks share GPU %s, which holds %u blocks",
                          state->sharers.all, own->bus_id, own->capacity);
}

void gda_budget_join(struct gda_collectives *state, struct gda_share share)
{
    unsigned ranks = state->sharers.in_process, blocks = share.budget * ranks;

    if (!ranks)
        return;
    state->budget.blocks = (uint16_t)blocks;
    state->budget.unshared = (uint16_t)(state->limits.shape.fixed_blocks ? blocks : 0);
    pthread_mutex_lock(&residents_lock);
    LIST_INSERT_HEAD(&residents, state, entry);
    pthread_mutex_unlock(&residents_lock);
    gda_budget_widen(state, state->limits.blocks);
}

void gda_budget_widen(struct gda_collectives *state, unsigned blocks)
{
    unsigned one_launch = blocks * state->sharers.in_process;

    if (!one_launch || blocks <= state->widest)
        return;
    if (!state->limits.shape.fixed_blocks)
        state->budget.unshared = (uint16_t)one_launch;
    state->fits = MAX(state->budget.blocks, one_launch);
    pthread_mutex_lock(&residents_lock);
    state->widest = blocks;
    count_demand();
    pthread_mutex_unlock(&residents_lock);
}

void gda_budget_part(struct gda_collectives *state)
{
    if (!state->fits)
        return;
    pthread_mutex_lock(&residents_lock);
    LIST_REMOVE(state, entry);
    count_demand();
    pthread_mutex_unlock(&residents_lock);
}

struct gda_budget gda_budget_of(const struct gda_collectives *state, unsigned blocks)
{
    bool applies = blocks > 1 && __atomic_load_n(&state->demand, __ATOMIC_RELAXED) > state->fits;
    return applies ? state->budget : (struct gda_budget){0};
}
