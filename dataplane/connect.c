#include "dataplane/connect.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "dataplane/bootstrap/teams.h"
#include "dataplane/engine/engine.h"
#include "dataplane/memory/ipc.h"

#define NETWORKS (GDA_PATH_DIRECT | GDA_PATH_VERBS | GDA_PATH_TCP)

static gda_status check_options(const gda_comm_options *options)
{
    if (options->channels > GDA_MAX_CHANNELS)
        return gda_fail(GDA_ERR_INVALID, "%u channels were asked for, and the most is %d",
                        options->channels, GDA_MAX_CHANNELS);
    if (options->blocks > GDA_BARRIERS)
        return gda_fail(GDA_ERR_INVALID, "%u blocks were asked for, and the most is %d",
                        options->blocks, GDA_BARRIERS);
    if ((unsigned)options->memory > GDA_MEMORY_GPU)
        return gda_fail(GDA_ERR_INVALID, "%u is not a gda_memory", (unsigned)options->memory);
    if (options->paths >= 2 * GDA_PATH_COPY)
        return gda_fail(GDA_ERR_INVALID, "%#x is not a set of gda_path", options->paths);
    if (options->team_size > GDA_MAX_TEAM)
        return gda_fail(GDA_ERR_INVALID, "teams of %u were asked for, and the most is %d",
                        options->team_size, GDA_MAX_TEAM);
    if (options->first_port > options->last_port || options->last_port > UINT16_MAX ||
        (options->last_port && !options->first_port))
        return gda_fail(GDA_ERR_INVALID, "%u to %u is not a range of ports", options->first_port,
                        options->last_port);
    if ((unsigned)options->doorbell > GDA_DOORBELL_ENGINE)
        return gda_fail(GDA_ERR_INVALID, "%u is not a gda_doorbell", (unsigned)options->doorbell);
    if (options->traffic_class > 255 || options->service_level > 15)
        return gda_fail(GDA_ERR_INVALID,
                        "the traffic class goes up to 255, and the service level to 15");
    return GDA_OK;
}

static bool keep_text(const char **kept, const char *text)
{
    *kept = text && *text ? strdup(text) : NULL;
    return *kept || !text || !*text;
}

static gda_status keep_options(gda_comm *comm, const gda_comm_options *given)
{
    gda_comm_options *options = &comm->options;

    *options = *given;
    options->struct_size = sizeof *options;
    options->exchange = NULL;
    options->peers = NULL;
    options->paths = given->paths ? given->paths : GDA_PATH_MAPPED | NETWORKS;
    options->channels += !options->channels;
    bool kept = keep_text(&options->nics, given->nics);
    kept &= keep_text(&options->interface, given->interface);
    kept &= keep_text(&options->gid, given->gid);
    return kept ? GDA_OK : gda_out_of_memory();
}

static gda_status open_device(gda_comm *comm, const gda_comm_options *options,
                              struct gda_peer_info *info, int *outer)
{
    if (options->memory == GDA_MEMORY_GPU ||
        (options->memory == GDA_MEMORY_AUTO && gda_gpu_count() > 0)) {
        gda_gpu_info gpu = {.struct_size = sizeof gpu};
        GDA_TRY(gda_gpu_query(options->gpu, &gpu));
        comm->backend = gda_gpu_backend();
        comm->device = options->gpu;
        info->gpu = true;
        memcpy(info->uuid, gpu.uuid, sizeof info->uuid);
        memcpy(info->bus_id, gpu.bus_id, sizeof info->bus_id);
    }
    info->device = comm->device;
    comm->options.memory = info->gpu ? GDA_MEMORY_GPU : GDA_MEMORY_HOST;
    GDA_TRY(comm->backend->enter(comm->device, outer));
    return comm->backend->prepare(&info->capacity);
}

static gda_status write_peer_info(gda_comm *comm, const gda_comm_options *options,
                                  struct gda_peer_info *info, int *outer)
{
    GDA_TRY(check_options(options));
    GDA_TRY(keep_options(comm, options));
    info->layout = GDA_LAYOUT;
    info->rank = options->rank;
    info->channels = comm->handle.channels = comm->options.channels;
    info->paths = comm->options.paths;
    info->team_size = options->team_size;
    info->fixed_blocks = options->blocks;
    info->timeout = comm->handle.watch.timeout;
    gethostname(info->host, sizeof info->host - 1);
    comm->numbered = calloc(GDA_MAX_WINDOWS, sizeof(gda_window *));
    if (!comm->numbered)
        return gda_out_of_memory();
    GDA_TRY(gda_list_peers(comm, options, &info->peer_set));
    GDA_TRY(open_device(comm, options, info, outer));
    return gda_ipc_open(comm, info);
}

static gda_status same(const char *what, uint32_t first, int rank, uint32_t theirs)
{
    if (first == theirs)
        return GDA_OK;
    return gda_fail(GDA_ERR_MISMATCH, "ranks disagree on %s: rank 0 has %u, and rank %d has %u",
                    what, first, rank, theirs);
}

static gda_status compare_peer_info(const gda_comm *comm)
{
    const struct gda_peer_info *peer_info = comm->peer_info, *own = &peer_info[comm->handle.rank];

    for (int rank = 0; rank < comm->handle.size; rank++) {
        if (peer_info[rank].rank != rank)
            return gda_fail(GDA_ERR_MISMATCH, "the exchange's rank %d calls itself rank %d", rank,
                            peer_info[rank].rank);
        GDA_TRY(same("the device layout", peer_info[0].layout, rank, peer_info[rank].layout));
        GDA_TRY(same("channels", peer_info[0].channels, rank, peer_info[rank].channels));
        GDA_TRY(same("blocks", peer_info[0].fixed_blocks, rank, peer_info[rank].fixed_blocks));
        if (peer_info[rank].paths != peer_info[0].paths)
            return gda_fail(GDA_ERR_MISMATCH, "ranks 0 and %d allow different paths", rank);
        GDA_TRY(same("the team size", peer_info[0].team_size, rank, peer_info[rank].team_size));
        if (peer_info[rank].gpu != peer_info[0].gpu)
            return gda_fail(GDA_ERR_MISMATCH, "rank %d is on a GPU, but rank %d on host memory",
                            peer_info[0].gpu ? 0 : rank, peer_info[0].gpu ? rank : 0);
    }
    for (int i = 0; i < comm->handle.connected; i++)
        if (peer_info[comm->peers[i].rank].peer_set != own->peer_set)
            return gda_fail(GDA_ERR_MISMATCH, "its peer, rank %d, gives another set of peers",
                            comm->peers[i].rank);
    return GDA_OK;
}

static gda_status open_queue(gda_comm *comm)
{
    const struct gda_peer_info *peer_info = comm->peer_info, *own = &peer_info[comm->handle.rank];

    for (const struct gda_peer_info *other = peer_info; other < peer_info + comm->handle.size;
         other++)
        comm->shares_runtime |= other != own && own->gpu && gda_same_process(own, other) &&
                                memcmp(own->uuid, other->uuid, sizeof own->uuid) == 0;
    return comm->backend->queue_open(comm->shares_runtime, &comm->queue);
}

static size_t endpoint_count(const gda_comm *comm)
{
    return (size_t)comm->handle.connected * comm->handle.channels;
}

static size_t host_control_bytes(const gda_comm *comm)
{
    size_t remote = comm->handle.members < comm->handle.connected ? endpoint_count(comm) : 0;
    return (sizeof(struct gda_host_control) + 8 * remote * GDA_FAR_SIGNALS + 4095) / 4096 * 4096;
}

static gda_status share_control(gda_comm *comm, bool alone)
{
    gda_status status = gda_form_teams(comm, alone);
    size_t words =
        GDA_CONSUMED_AT((size_t)comm->handle.members, comm->handle.channels, endpoint_count(comm));
    size_t more = 0;

    if (status == GDA_OK)
        status = gda_collectives_plan(comm, words, &more);
    comm->host_controls.backend = &gda_host_backend;
    comm->host_controls.pinner = comm->device < 0 ? NULL : comm->backend;
    GDA_TRY(gda_ipc_share(comm, GDA_STEP_CREATE, status, NULL, host_control_bytes(comm),
                          &comm->host_controls));
    comm->control.backend = comm->backend;
    return gda_ipc_share(comm, GDA_STEP_CREATE, GDA_OK, NULL, 8 * (words + more), &comm->control);
}

/* GPUs of one host may have no way to each other's memory, and only trying tells. */
static gda_status form_teams(gda_comm *comm)
{
    gda_status status = share_control(comm, false);

    if ((status != GDA_ERR_SYSTEM && status != GDA_ERR_UNSUPPORTED) || comm->device < 0 ||
        !comm->control.backend || comm->exchange_broken || !(comm->options.paths & NETWORKS))
        return status;
    memset(comm->passed_over, 0, sizeof comm->passed_over);
    gda_skip_path(comm, GDA_PATH_MAPPED, "%s", gda_last_error());
    gda_skip_path(comm, GDA_PATH_COPY, "%s", gda_last_error());
    gda_collectives_close(comm);
    comm->collectives = NULL;
    gda_shared_release(comm, &comm->control);
    gda_shared_release(comm, &comm->host_controls);
    return share_control(comm, true);
}

/* What kernels read, after the head of their ring: links | team[2][member] | peers[rank] */
#define LINKS_AT (sizeof(uint64_t) * 2 * GDA_LINE)
#define TEAM_AT (LINKS_AT + (sizeof(struct gda_links) + 15) / 16 * 16)

static size_t table_bytes(const gda_comm *comm)
{
    return 2 * (size_t)comm->handle.members * sizeof(struct gda_member) +
           (size_t)comm->handle.size * sizeof(struct gda_peer);
}

static gda_status make_engine(gda_comm *comm)
{
    gda_dev_comm *handle = &comm->handle;

    handle->control = handle->watch.fault = (uint64_t *)comm->control.parts[comm->local_self].base;
    handle->watch.alarm = (uint64_t *)comm->host_controls.parts[comm->local_self].device_ptr;
    GDA_TRY(gda_upload(comm, NULL, TEAM_AT + table_bytes(comm), &comm->tables));
    GDA_TRY(gda_engine_make(comm, (uint64_t *)comm->tables.base));
    if (comm->device < 0 && comm->options.paths != GDA_PATH_MAPPED)
        handle->watch.hook = &comm->engine->hook;
    return GDA_OK;
}

/* `lobby` is this rank's, as the tables' reader sees it. */
static void fill_tables(const gda_comm *comm, struct gda_host_control *host_control, bool for_host,
                        struct gda_member *team)
{
    struct gda_peer *peers = (struct gda_peer *)(team + 2 * comm->handle.members);

    for (int i = 0; i < comm->handle.connected; i++) {
        const struct gda_net_peer *peer = &comm->peers[i];
        struct gda_peer *entry = &peers[peer->rank];
        *entry = (struct gda_peer){for_host ? peer->host_signals : peer->signals, (uint32_t)i,
                                   (uint16_t)peer->path, 0};
        if (peer->path == GDA_PATH_MAPPED) {
            entry->member = (uint16_t)(comm->local_ranks + peer->local_index - comm->team);
            entry->words = (uint64_t *)comm->control.parts[peer->local_index].base;
            team[entry->member] = (struct gda_member){entry->words, peer->rank};
            team[comm->handle.members + entry->member].control =
                (uint64_t *)comm->host_controls.parts[peer->local_index].device_ptr;
        } else if (!entry->words) {
            entry->words = host_control->signals +
                           (size_t)gda_endpoint_number(comm, peer, 0) * GDA_FAR_SIGNALS;
        }
    }
}

static gda_status write_tables(gda_comm *comm)
{
    gda_dev_comm *handle = &comm->handle, *host = &comm->host_handle;
    struct gda_host_control *host_control = gda_host_control_of(comm, comm->local_self);
    struct gda_member *team = calloc(1, table_bytes(comm));
    struct gda_links links = comm->host_links;

    handle->links = (const struct gda_links *)(comm->tables.base + LINKS_AT);
    handle->team = (const struct gda_member *)(comm->tables.base + TEAM_AT);
    handle->peers = (const struct gda_peer *)(handle->team + 2 * handle->members);
    *host = *handle;
    host->team = team;
    if (comm->device >= 0)
        comm->consumed = calloc(endpoint_count(comm) * GDA_SIGNALS, sizeof *comm->consumed);
    if (!team || (comm->device >= 0 && !comm->consumed))
        return gda_out_of_memory();

    links.ring = comm->engine->kernels_ring;
    links.rank = handle->rank;
    fill_tables(comm, (struct gda_host_control *)handle->watch.alarm, false, team);
    GDA_TRY(comm->backend->copy((void *)handle->links, &links, sizeof links));
    GDA_TRY(comm->backend->copy((void *)handle->team, team, table_bytes(comm)));
    if (comm->device < 0)
        return GDA_OK;

    fill_tables(comm, host_control, true, team);
    comm->host_links = links;
    comm->host_links.ring = comm->engine->rings[GDA_HOST_RING];
    comm->host_links.direct = (struct gda_direct){0};
    host->links = &comm->host_links;
    host->peers = (const struct gda_peer *)(team + 2 * handle->members);
    host->watch.fault = host->watch.alarm = &host_control->abort_flag;
    return GDA_OK;
}

static gda_status open_peers(gda_comm *comm)
{
    bool one_team = comm->handle.members == comm->handle.connected, reach_gpu = true;

    GDA_TRY(gda_agree_if(comm, GDA_STEP_CREATE, make_engine(comm), &one_team));
    if (!one_team)
        GDA_TRY(gda_engine_open(comm->engine));
    for (int i = 0; i < comm->handle.connected; i++)
        reach_gpu &= comm->peers[i].path == GDA_PATH_MAPPED || comm->peers[i].reaches_gpu;
    GDA_TRY(gda_agree_if(comm, GDA_STEP_CREATE, write_tables(comm), &reach_gpu));
    comm->stage_on_host = comm->device >= 0 && !reach_gpu;
    return GDA_OK;
}

gda_status gda_connect(gda_comm *comm, const gda_comm_options *options, int *outer)
{
    struct gda_peer_info info;

    memset(&info, 0, sizeof info);
    gda_status status = write_peer_info(comm, options, &info, outer);
    GDA_TRY(
        gda_bootstrap_gather(comm, GDA_STEP_CREATE, status, &info, sizeof info, &comm->peer_info));
    status = compare_peer_info(comm);
    if (status == GDA_OK)
        status = open_queue(comm);
    GDA_TRY(gda_find_hosts(comm, status));
    GDA_TRY(form_teams(comm));
    GDA_TRY(open_peers(comm));
    return gda_collectives_open(comm);
}
