/* Tries which GPUs of a host reach each other's memory, and forms the teams to match. A driver may
 * map a peer's memory although an IOMMU or a PCIe switch drops the accesses, so kernels make some.
 */
#include <stdio.h>
#include <stdlib.h>

#include "dataplane/memory/ipc.h"
#include "devkernels/launch/kernels.h"

/* Each rank's part of the trial, by local rank. */
struct tokens {
    uint64_t written[GDA_MAX_TEAM]; /* by that rank */
    uint64_t added[GDA_MAX_TEAM];   /* by that rank */
    uint64_t read[GDA_MAX_TEAM];    /* from that rank */
};

struct finding {
    uint64_t failed[GDA_MAX_TEAM / 64]; /* a bit for each local rank */
    uint64_t has_nic;
};

struct access_trial {
    struct gda_ipc *ipc;
    struct gda_shared shared;
    struct finding own, *all;
    char why[GDA_ERROR_TEXT]; /* this rank's first failure */
};

static const struct gda_peer_info *info_of(const struct gda_bootstrap *boot, int local)
{
    return &boot->peer_info[boot->local_ranks[local]];
}

static uint64_t token_of(const struct gda_bootstrap *boot, int local)
{
    return info_of(boot, local)->secret | 1;
}

static struct tokens *tokens_of(const struct access_trial *trial, int local)
{
    const struct gda_part *part = &trial->shared.parts[local];
    return part->pieces == part->handle.pieces ? (struct tokens *)part->device_ptr : NULL;
}

static bool needs_trial(const struct gda_bootstrap *boot)
{
    const struct gda_peer_info *own = info_of(boot, boot->local_self);
    bool needed = boot->local_count > 1 && boot->options.peer_access == GDA_PEER_ACCESS_OFF;

    for (int local = 0; local < boot->local_count; local++)
        needed |= !gda_same_process(info_of(boot, local), own) ||
                  info_of(boot, local)->device != own->device;
    return needed;
}

/* Has kernels write this rank's token to each peer that is mapped, or read theirs. */
static gda_status touch_peers(const struct access_trial *trial, bool writes)
{
    const struct gda_device *device = trial->ipc->device;
    const struct gda_bootstrap *boot = trial->ipc->boot;
    int self = boot->local_self;
    struct tokens *own = tokens_of(trial, self);
    gda_status status = GDA_OK;
    void *stream;

    GDA_TRY(device->backend->stream_open(&stream));
    for (int local = 0; status == GDA_OK && local < boot->local_count; local++) {
        struct tokens *peer = tokens_of(trial, local);
        if (!peer || local == self)
            continue;
        struct gda_peer_trial write = {&own->written[self], &peer->written[self],
                                       &peer->added[self]};
        struct gda_peer_trial read = {&peer->written[local], &own->read[local], NULL};
        status =
            device->backend->stream_launch(GDA_KERNEL_PEER_TRIAL, writes ? &write : &read, stream);
    }
    gda_status ended = device->backend->queue_sync(device->queue, stream);
    device->backend->stream_close(stream);
    return status == GDA_OK ? ended : status;
}

/* Why this rank is not to use a peer's memory, or NULL. */
static const char *objection(const struct access_trial *trial, const struct tokens *seen, int local)
{
    const struct gda_bootstrap *boot = trial->ipc->boot;
    const struct gda_backend *backend = trial->ipc->device->backend;

    if (boot->options.peer_access == GDA_PEER_ACCESS_OFF)
        return "peer-access is off";
    if (!tokens_of(trial, local))
        return "its memory cannot be mapped";
    if (seen->written[local] != token_of(boot, local) || seen->read[local] != token_of(boot, local))
        return "loads or stores between the GPUs are lost; check ACS and the IOMMU";
    /* Each signal has one writing GPU, so its atomics need only arrive. */
    if (seen->added[local] != token_of(boot, local))
        return "atomics between the GPUs are lost, and signals need them";
    return backend->objects_to_link(info_of(boot, local)->bus_id,
                                    boot->options.peer_access == GDA_PEER_ACCESS_ANY);
}

static gda_status judge_peers(struct access_trial *trial)
{
    const struct gda_bootstrap *boot = trial->ipc->boot;
    struct tokens seen = {0};

    if (trial->shared.parts[boot->local_self].base) {
        GDA_TRY(touch_peers(trial, false));
        GDA_TRY(
            trial->shared.backend->copy(&seen, tokens_of(trial, boot->local_self), sizeof seen));
    }
    for (int local = 0; local < boot->local_count; local++) {
        const char *why = local == boot->local_self ? NULL : objection(trial, &seen, local);
        trial->own.failed[local / 64] |= (uint64_t)(why != NULL) << local % 64;
        if (why && !*trial->why)
            snprintf(trial->why, sizeof trial->why, "rank %d: %s", boot->local_ranks[local], why);
    }
    return GDA_OK;
}

static gda_status offer_token(const struct access_trial *trial)
{
    const struct gda_bootstrap *boot = trial->ipc->boot;
    struct tokens *own = tokens_of(trial, boot->local_self);
    uint64_t token = token_of(boot, boot->local_self);

    if (!own)
        return GDA_OK;
    GDA_TRY(trial->shared.backend->copy(&own->written[boot->local_self], &token, sizeof token));
    return touch_peers(trial, true);
}

static gda_status run(struct access_trial *trial)
{
    struct gda_bootstrap *boot = trial->ipc->boot;
    size_t bytes = boot->options.peer_access == GDA_PEER_ACCESS_OFF ? 0 : sizeof(struct tokens);

    GDA_TRY(gda_ipc_share(trial->ipc, GDA_STEP_CREATE, GDA_OK, NULL, bytes, &trial->shared));
    GDA_TRY(gda_agree_on(boot, GDA_STEP_CREATE, offer_token(trial)));
    gda_status status = judge_peers(trial);
    gda_shared_unmap(trial->ipc, &trial->shared);
    trial->own.has_nic =
        boot->options.nics && boot->options.paths & (GDA_PATH_DIRECT | GDA_PATH_VERBS);
    return gda_bootstrap_gather(boot, GDA_STEP_CREATE, status, &trial->own, sizeof trial->own,
                                &trial->all);
}

static bool pair_works(const struct access_trial *trial, int one, int other)
{
    const int *ranks = trial->ipc->boot->local_ranks;

    return !(trial->all[ranks[one]].failed[other / 64] >> other % 64 & 1) &&
           !(trial->all[ranks[other]].failed[one / 64] >> one % 64 & 1);
}

/* Puts each local rank in the first island with whose ranks it all works, and counts the islands.
 * An island is known by its first local rank. */
static int find_islands(const struct access_trial *trial, int island_of[GDA_MAX_TEAM])
{
    int islands = 0;

    for (int local = 0; local < trial->ipc->boot->local_count; local++) {
        bool barred[GDA_MAX_TEAM] = {false};
        int first = 0;
        for (int other = 0; other < local; other++)
            barred[island_of[other]] |= !pair_works(trial, local, other);
        while (first < local && (island_of[first] != first || barred[first]))
            first++;
        island_of[local] = first;
        islands += first == local;
    }
    return islands;
}

static gda_status regroup(struct access_trial *trial)
{
    struct gda_bootstrap *boot = trial->ipc->boot;
    int island_of[GDA_MAX_TEAM] = {0}, islands = find_islands(trial, island_of), *group_of = NULL;
    const char *why = *trial->why ? trial->why : "other ranks of this host lack peer access";
    bool failed = false, nics = true;

    for (const struct finding *one = trial->all; one < trial->all + boot->size; one++) {
        for (size_t word = 0; word < GDA_MAX_TEAM / 64; word++)
            failed |= one->failed[word] != 0;
        nics &= one->has_nic != 0;
    }
    if (!failed)
        return GDA_OK;
    boot->lacks_peer_access = islands > 1;
    if (islands > 1)
        gda_forget_reasons(boot);
    /* Host memory beats a socket, but not NICs between islands that have links of their own. */
    boot->stages_on_host = boot->teams == 1 && (!nics || islands == boot->size);
    if (boot->stages_on_host) {
        gda_skip_path(boot, GDA_PATH_MAPPED, "collectives go through host memory (%s)", why);
        return GDA_OK;
    }
    if (islands > 1) {
        gda_skip_path(boot, GDA_PATH_MAPPED,
                      "this host's GPUs form %d teams, so reductions may round differently (%s)",
                      islands, why);
        gda_skip_path(boot, GDA_PATH_COPY, "%s", why);
    }
    int group = boot->local_ranks[island_of[boot->local_self]];
    GDA_TRY(gda_bootstrap_gather(boot, GDA_STEP_CREATE, GDA_OK, &group, sizeof group, &group_of));
    gda_status status = gda_form_teams(boot, group_of);
    free(group_of);
    return gda_agree_on(boot, GDA_STEP_CREATE, status);
}

gda_status gda_try_peer_access(struct gda_ipc *ipc, gda_status mine)
{
    struct access_trial trial = {ipc, .shared = {ipc->device->backend, .first_failure = trial.why}};
    bool needless = mine != GDA_OK || !needs_trial(ipc->boot);

    GDA_TRY(gda_agree_if(ipc->boot, GDA_STEP_CREATE, mine, &needless));
    if (needless)
        return GDA_OK;
    gda_status status = run(&trial);
    gda_shared_release(ipc, &trial.shared);
    if (status == GDA_OK)
        status = regroup(&trial);
    free(trial.all);
    return status;
}
