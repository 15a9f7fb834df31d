/* Builds the communicator's device handle and its tables, for kernels and for the host's calls. */
#include <stdlib.h>

#include "dataplane/rma/rma.h"

/* What kernels read: queues | team[2][member] | peers[rank] */
#define TEAM_AT ((sizeof(struct gda_net_queues) + 15) / 16 * 16)

enum table_reader {
    FOR_KERNELS,
    FOR_HOST,
};

static size_t table_bytes(const struct gda_rma *rma)
{
    return 2 * (size_t)rma->boot->members * sizeof(struct gda_member) +
           (size_t)rma->boot->size * sizeof(struct gda_peer);
}

/* `host_control` is this rank's, as the table's reader sees it. */
static struct gda_peer entry_for(const struct gda_rma *rma, const struct gda_net_peer *peer,
                                 struct gda_host_control *host_control, enum table_reader reader)
{
    struct gda_peer entry = {reader == FOR_HOST ? peer->host_signals : peer->signals,
                             (uint32_t)gda_peer_index(rma->boot, peer->rank), (uint16_t)peer->path,
                             0};

    if (peer->path == GDA_PATH_MAPPED) {
        entry.member = (uint16_t)(rma->boot->local_ranks + peer->local_index - rma->boot->team);
        entry.words = (uint64_t *)rma->control->words.parts[peer->local_index].device_ptr;
    } else if (!entry.words) {
        entry.words =
            host_control->signals + (size_t)entry.index * rma->boot->channels * GDA_NET_SIGNALS;
    }
    return entry;
}

/* On the CPU, a peer that is not known yet gets its entry when it is connected. That would cost a
 * GPU a copy. */
static void fill_tables(const struct gda_rma *rma, struct gda_host_control *host_control,
                        enum table_reader reader, struct gda_member *team)
{
    const struct gda_bootstrap *boot = rma->boot;
    struct gda_peer *peers = (struct gda_peer *)(team + 2 * boot->members);
    struct gda_net_peer spare;

    for (int i = 0; i < rma->boot->connected; i++) {
        if (rma->device->gpu < 0 && !boot->forwards && !gda_peer_is_known(rma->net, i))
            continue;
        const struct gda_net_peer *peer = gda_net_peek_peer(rma->net, i, &spare);
        struct gda_peer entry = entry_for(rma, peer, host_control, reader);
        if (rma->boot->listed[peer->rank])
            peers[peer->rank] = entry;
        else if (boot->forwards)
            peers[peer->rank] =
                (struct gda_peer){.index = (uint32_t)boot->rail_peers[boot->team_of[peer->rank]],
                                  .member = (uint16_t)(1 + boot->member_of[peer->rank])};
        if (peer->path == GDA_PATH_MAPPED) {
            team[entry.member] = (struct gda_member){entry.words, peer->rank};
            team[rma->boot->members + entry.member].control =
                (uint64_t *)rma->control->host.parts[peer->local_index].device_ptr;
        }
    }
}

/* Kernels take the table for constant, but none that is running reads this peer's entry. */
static gda_status update_tables(void *owner, const struct gda_net_peer *peer)
{
    const struct gda_rma *rma = owner;
    struct gda_peer *for_host = (struct gda_peer *)rma->host_handle.peers + peer->rank;
    struct gda_peer entry = entry_for(rma, peer, rma->control->own, FOR_HOST);

    if (entry.path == for_host->path && entry.words == for_host->words)
        return GDA_OK;
    *for_host = entry;
    entry = entry_for(rma, peer, (struct gda_host_control *)rma->handle.wait.host_abort_flag,
                      FOR_KERNELS);
    return rma->device->backend->copy((struct gda_peer *)rma->handle.peers + peer->rank, &entry,
                                      sizeof entry);
}

static void make_handle(struct gda_rma *rma)
{
    const struct gda_bootstrap *boot = rma->boot;
    uint64_t *words = (uint64_t *)rma->control->words.parts[boot->local_self].device_ptr;
    uint64_t *abort_flag = (uint64_t *)rma->control->host.parts[boot->local_self].device_ptr;
    bool callers_drive = rma->device->gpu < 0 && boot->options.paths != GDA_PATH_MAPPED;
    const struct gda_member *team = (const struct gda_member *)(rma->tables.base + TEAM_AT);

    rma->handle = (gda_dev_comm){
        .layout = GDA_LAYOUT,
        .rank = boot->rank,
        .size = boot->size,
        .channels = boot->channels,
        .member = boot->member,
        .members = boot->members,
        .connected = boot->connected,
        .independent = boot->options.independent,
        .control = words,
        .team = team,
        .peers = (const struct gda_peer *)(team + 2 * boot->members),
        .net = (const struct gda_net_queues *)rma->tables.base,
        .wait = {words, abort_flag, boot->timeout, callers_drive ? &rma->engine->hook : NULL, 0},
    };
}

static gda_status write_tables(struct gda_rma *rma)
{
    gda_dev_comm *handle = &rma->handle, *host = &rma->host_handle;
    struct gda_host_control *host_control = rma->control->own;
    struct gda_net_queues queues = {rma->engine->kernels_ring, rma->net->direct, rma->boot->rank};

    GDA_TRY(gda_upload(rma->device, NULL, TEAM_AT + table_bytes(rma), &rma->tables));
    make_handle(rma);
    *host = *handle;
    GDA_TRY(rma->device->backend->copy((void *)handle->net, &queues, sizeof queues));
    if (rma->device->gpu < 0) {
        fill_tables(rma, host_control, FOR_KERNELS, (struct gda_member *)handle->team);
        return GDA_OK;
    }

    struct gda_member *team = calloc(1, table_bytes(rma));
    host->team = team;
    rma->consumed =
        gda_sparse_alloc(gda_endpoint_count(rma->boot) * GDA_SIGNALS, sizeof *rma->consumed);
    if (!team || !rma->consumed)
        return gda_out_of_memory();
    fill_tables(rma, (struct gda_host_control *)handle->wait.host_abort_flag, FOR_KERNELS, team);
    GDA_TRY(rma->device->backend->copy((void *)handle->team, team, table_bytes(rma)));

    fill_tables(rma, host_control, FOR_HOST, team);
    rma->host_queues =
        (struct gda_net_queues){.ring = rma->engine->rings[GDA_HOST_RING], .rank = queues.rank};
    host->net = &rma->host_queues;
    host->peers = (const struct gda_peer *)(team + 2 * handle->members);
    host->wait.abort_flag = host->wait.host_abort_flag = &host_control->abort_flag;
    return GDA_OK;
}

gda_status gda_rma_open(struct gda_rma *rma)
{
    struct gda_bootstrap *boot = rma->boot;
    bool one_team = boot->members == boot->connected, reach_gpu = true, no_sockets = true;

    gda_host_ops_open(rma);
    if (!boot->complete) /* or it is the same on all ranks */
        GDA_TRY(gda_agree_if(boot, GDA_STEP_CREATE, GDA_OK, &one_team));
    if (!one_team)
        GDA_TRY(gda_engine_open(rma->engine, GDA_FIRST_PEERS));
    for (int i = 0; rma->device->gpu >= 0 && no_sockets && i < boot->connected; i++) {
        struct gda_net_peer spare;
        const struct gda_net_peer *peer = gda_net_peek_peer(rma->net, i, &spare);
        if (peer->path == GDA_PATH_MAPPED || !boot->listed[peer->rank])
            continue;
        reach_gpu &= peer->reaches_gpu;
        no_sockets = peer->path != GDA_PATH_TCP;
    }
    GDA_TRY(gda_agree_if(boot, GDA_STEP_CREATE, write_tables(rma), &reach_gpu));
    rma->net->update_tables = update_tables;
    rma->net->tables_owner = rma;
    rma->stage_on_host = rma->device->gpu >= 0 && !reach_gpu;
    if (rma->stage_on_host)
        GDA_TRY(gda_agree_if(boot, GDA_STEP_CREATE, GDA_OK, &no_sockets));
    rma->on_sockets = !no_sockets;
    return GDA_OK;
}

void gda_rma_close(struct gda_rma *rma)
{
    gda_host_ops_close(rma);
    while (rma->windows->newest)
        gda_rma_window_release(rma, rma->windows->newest);
    gda_device_free(rma->device, &rma->tables);
    pthread_mutex_destroy(&rma->host_ops_lock);
    if (rma->host_handle.team != rma->handle.team)
        free((void *)rma->host_handle.team);
    gda_sparse_free(rma->consumed);
}
