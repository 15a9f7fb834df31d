/* The life of a window. */
#include <stdio.h>
#include <stdlib.h>

#include "dataplane/engine/engine.h"
#include "dataplane/memory/ipc.h"

/* What a rank tells the others of its part. Only as many bases are sent as the largest team has. */
struct window_info {
    uint64_t flags, bytes, start;
    uint64_t native_atomics; /* its processor's atomics are good in all its team's parts */
    uint64_t bases[];        /* where it has mapped each member's part */
};

static size_t info_bytes(const gda_comm *comm)
{
    return sizeof(struct window_info) + (size_t)comm->largest_team * sizeof(uint64_t);
}

static const struct window_info *info_of(const gda_comm *comm, const void *infos, int rank)
{
    return (const struct window_info *)((const char *)infos + (size_t)rank * info_bytes(comm));
}

static gda_status check_options(gda_window *window, const gda_window_options *options)
{
    unsigned number = 0;

    if (options->flags & ~(unsigned)(GDA_WINDOW_ACCUMULATE | GDA_WINDOW_HOST))
        return gda_fail(GDA_ERR_INVALID, "%#x is not a set of window flags", options->flags);
    if (options->bytes > UINTPTR_MAX - (uintptr_t)options->base)
        return gda_fail(GDA_ERR_INVALID, "%zu bytes at %p pass the end of memory", options->bytes,
                        options->base);
    if (options->bytes >> GDA_OFFSET_BITS)
        return gda_fail(options->base ? GDA_ERR_INVALID : GDA_ERR_NO_MEMORY,
                        "cannot allocate or register %zu bytes: a window holds less than 256 TiB",
                        options->bytes);
    while (gda_window_numbered(window->comm, number))
        number++;
    if (number == GDA_MAX_WINDOWS)
        return gda_fail(GDA_ERR_NO_MEMORY, "a communicator holds at most %u windows", number);
    window->handle.number = (uint16_t)number;
    return GDA_OK;
}

/* Without `mapped`, each rank is left with its own part alone. */
static gda_status share(gda_window *window, const gda_window_options *options, bool *mapped)
{
    gda_comm *comm = window->comm;
    char why[GDA_ERROR_TEXT];

    window->on_gpu = comm->device >= 0 && !(options->flags & GDA_WINDOW_HOST);
    window->memory.backend = window->on_gpu ? comm->backend : &gda_host_backend;
    window->memory.pinner = window->on_gpu || comm->device < 0 ? NULL : comm->backend;
    gda_status status = gda_ipc_share(comm, GDA_STEP_WINDOW, check_options(window, options),
                                      options->base, options->bytes, &window->memory);
    *mapped = status == GDA_OK;
    if ((status != GDA_ERR_UNSUPPORTED && status != GDA_ERR_SYSTEM) || comm->exchange_broken ||
        !(comm->options.paths & (GDA_PATH_DIRECT | GDA_PATH_VERBS | GDA_PATH_TCP)))
        return status;

    snprintf(why, sizeof why, "%s", gda_last_error());
    gda_shared_release(comm, &window->memory);
    GDA_TRY(gda_agree_on(comm, GDA_STEP_WINDOW,
                         gda_ipc_keep_local(comm, options->base, options->bytes, &window->memory)));
    status = gda_engine_open(comm->engine);
    if (status == GDA_OK) {
        for (int local = 0; local < comm->local_count; local++) {
            const struct gda_transport *transport =
                gda_peer_of(comm, comm->local_ranks[local])->transport;
            if (local != comm->local_self && (!transport || transport == &gda_copy_transport))
                status = gda_fail(GDA_ERR_UNSUPPORTED, "no network leads to rank %d",
                                  comm->local_ranks[local]);
        }
        status = gda_agree_on(comm, GDA_STEP_WINDOW, status);
    }
    return status == GDA_OK ? status : gda_fail(status, "%s; and %s", why, gda_last_error());
}

static gda_status check_atomics(const gda_window *window)
{
    const gda_comm *comm = window->comm;

    if (window->memory.pinner)
        return gda_fail(GDA_ERR_UNSUPPORTED, "a GPU's atomics are not atomic in host memory");
    for (int member = 0; member < comm->handle.members; member++)
        GDA_TRY(comm->backend->check_atomics(comm->peer_info[comm->team[member]].bus_id));
    return GDA_OK;
}

static gda_status write_table(gda_window *window, const void *infos)
{
    gda_comm *comm = window->comm;
    int size = comm->handle.size, members = comm->handle.members;

    for (int rank = 1; rank < size; rank++)
        if (info_of(comm, infos, rank)->flags != info_of(comm, infos, 0)->flags)
            return gda_fail(GDA_ERR_MISMATCH, "ranks 0 and %d disagree on a window's flags", rank);

    size_t views_at = (size_t)size * sizeof(struct gda_extent);
    size_t bytes = views_at + (size_t)members * sizeof(uint64_t);
    struct gda_extent *extents = window->extents = calloc(1, bytes);
    if (!extents)
        return gda_out_of_memory();
    for (int i = 0; i < comm->handle.connected; i++) {
        const struct gda_net_peer *peer = &comm->peers[i];
        char *device_ptr =
            peer->local_index < 0 ? NULL : window->memory.parts[peer->local_index].device_ptr;
        extents[peer->rank] = (struct gda_extent){
            device_ptr ? device_ptr
                       : (char *)(4096 + info_of(comm, infos, peer->rank)->start % 4096),
            info_of(comm, infos, peer->rank)->bytes};
    }
    uint64_t *views = (uint64_t *)(extents + size);
    for (int member = 0; member < members; member++)
        views[member] = info_of(comm, infos, comm->team[member])->bases[comm->handle.member];
    GDA_TRY(gda_upload(comm, extents, bytes, &window->table));

    const struct gda_part *own = &window->memory.parts[comm->local_self];
    window->base = own->base;
    window->views = (const uint64_t *)(window->table.base + views_at);
    window->handle.layout = GDA_LAYOUT;
    window->handle.base = own->device_ptr;
    window->handle.bytes = own->bytes;
    window->handle.owner = comm->handle.control;
    window->handle.extents = (const struct gda_extent *)window->table.base;
    return GDA_OK;
}

/* With any other agent than their own processors, the team's accumulates take a detour. */
static gda_status check_fallbacks(const gda_window *window)
{
    const gda_comm *comm = window->comm;

    for (int member = 0;
         window->handle.agent > GDA_AGENT_PROCESSORS && member < comm->handle.members; member++)
        if (!gda_peer_of(comm, comm->team[member])->transport)
            return gda_fail(GDA_ERR_UNSUPPORTED,
                            "the processors cannot accumulate into this window themselves, and no "
                            "allowed path leads from the engine to rank %d; allow tcp or copy",
                            comm->team[member]);
    return GDA_OK;
}

static gda_status add_to_engine(gda_window *window, bool accumulates, bool by_processors)
{
    gda_comm *comm = window->comm;
    gda_dev_window *handle = &window->handle;

    if (accumulates)
        handle->agent = by_processors ? GDA_AGENT_PROCESSORS : GDA_AGENT_ENGINE;
    if (handle->agent == GDA_AGENT_ENGINE)
        GDA_TRY(gda_engine_open(comm->engine));
    GDA_TRY(gda_engine_add_window(comm->engine, window));
    /* On a CPU, the engine's atomics are the processor's. */
    if (handle->agent == GDA_AGENT_ENGINE && comm->device < 0 && handle->mapped)
        handle->agent = GDA_AGENT_PROCESSORS;
    /* Pairs with the acquire in gda_window_numbered. */
    __atomic_store_n(&comm->numbered[handle->number], window, __ATOMIC_RELEASE);
    return gda_agree_on(comm, GDA_STEP_WINDOW, check_fallbacks(window));
}

static gda_status set_up(gda_window *window, const gda_window_options *options)
{
    gda_comm *comm = window->comm;
    union {
        struct window_info info;
        char room[sizeof(struct window_info) + GDA_MAX_TEAM * sizeof(uint64_t)];
    } own = {.room = {0}};
    struct window_info *info = &own.info;
    void *infos = NULL;
    bool accumulates = options->flags & GDA_WINDOW_ACCUMULATE, mapped, by_processors = true;

    GDA_TRY(share(window, options, &mapped));
    window->handle.mapped = mapped;
    const struct gda_part *parts = window->memory.parts + (comm->team - comm->local_ranks);
    info->flags = options->flags;
    info->bytes = options->bytes;
    info->start = (uintptr_t)parts[comm->handle.member].base;
    info->native_atomics = accumulates && mapped &&
                           comm->handle.members == comm->handle.connected &&
                           check_atomics(window) == GDA_OK;
    for (int member = 0; member < comm->handle.members; member++)
        info->bases[member] = (uintptr_t)parts[member].device_ptr;
    GDA_TRY(gda_bootstrap_gather(comm, GDA_STEP_WINDOW, GDA_OK, info, info_bytes(comm), &infos));
    gda_status status = write_table(window, infos);
    for (int rank = 0; rank < comm->handle.size; rank++)
        by_processors &= info_of(comm, infos, rank)->native_atomics != 0;
    free(infos);
    GDA_TRY(gda_agree_on(comm, GDA_STEP_WINDOW, status));
    return add_to_engine(window, accumulates, by_processors);
}

/* `status` is what is known against the arguments so far. The peers hear of it, and do not wait. */
static gda_status create(gda_comm *comm, gda_status status, const gda_window_options *options,
                         gda_window **window)
{
    gda_window *made = NULL;
    int outer = -1;

    GDA_TRY(gda_comm_status(comm));
    comm->windows_made++;
    if (status == GDA_OK && !window)
        status = GDA_FAIL(GDA_ERR_INVALID, "there is nowhere to put the window: it is NULL");
    if (status == GDA_OK)
        status = comm->backend->enter(comm->device, &outer);
    if (status == GDA_OK)
        made = malloc(sizeof *made);
    if (!made) {
        comm->backend->leave(outer);
        return gda_agree_on(comm, GDA_STEP_WINDOW, status == GDA_OK ? gda_out_of_memory() : status);
    }

    *made = (gda_window){.comm = comm, .next = comm->windows, .serial = comm->windows_made};
    comm->windows = made;
    status = set_up(made, options);
    if (status == GDA_OK)
        *window = made;
    else
        gda_window_release(made);
    comm->backend->leave(outer);
    return status;
}

gda_status gda_window_create(gda_comm *comm, const gda_window_options *given, gda_window **window)
{
    gda_window_options options;
    gda_status status = gda_options_copy(&options, sizeof options, given, "gda_window_options");
    return create(comm, status, &options, window);
}

gda_status gda_window_alloc(gda_comm *comm, size_t bytes, gda_window **window)
{
    return create(comm, GDA_OK, &(gda_window_options){.bytes = bytes}, window);
}

gda_status gda_window_register(gda_comm *comm, void *base, size_t bytes, gda_window **window)
{
    gda_status status = GDA_OK;

    if (!base && bytes)
        status = gda_fail(GDA_ERR_INVALID, "cannot register %zu bytes at NULL", bytes);
    return create(comm, status, &(gda_window_options){.base = base, .bytes = bytes}, window);
}

void gda_window_release(gda_window *window)
{
    gda_comm *comm = window->comm;
    gda_window **entry = &comm->windows;

    while (*entry != window)
        entry = &(*entry)->next;
    *entry = window->next;
    gda_engine_remove_window(comm->engine, window);
    free(window->extents);
    if (window->table.base)
        comm->backend->free(&window->table);
    gda_shared_release(comm, &window->memory);
    free(window);
}

/* Takes their lock. Whoever waits for an errand that failed is told of that. */
static void host_ops_lock_and_drain(gda_comm *comm)
{
    pthread_mutex_lock(&comm->host_ops_lock);
    if (comm->host_ops.stream)
        comm->backend->queue_sync(comm->queue, comm->host_ops.stream);
}

gda_status gda_window_free(gda_window *window)
{
    int outer = -1;

    if (!window)
        return GDA_OK;
    gda_comm *comm = window->comm;
    comm->backend->enter(comm->device, &outer);
    gda_status status = gda_quiesce(comm, GDA_STEP_FREE, window->serial);
    /* The peers' next collective could name a part that this rank no longer maps. */
    if (status != GDA_OK) {
        gda_comm_abort(comm, gda_last_error());
        gda_engine_stop(comm->engine);
    }
    gda_shared_unmap(comm, &window->memory);
    /* Freeing GPU memory waits for the process's kernels, and holds up copies that they may wait
     * for. So none starts meanwhile, from this rank or from one that shares its runtime. */
    if (comm->shares_runtime)
        host_ops_lock_and_drain(comm);
    if (status == GDA_OK)
        status = gda_agree_on(comm, GDA_STEP_FREE, GDA_OK);
    if (!comm->shares_runtime)
        host_ops_lock_and_drain(comm);
    gda_window_release(window);
    if (!comm->shares_runtime)
        pthread_mutex_unlock(&comm->host_ops_lock);
    if (status == GDA_OK)
        status = gda_agree_on(comm, GDA_STEP_FREE, GDA_OK);
    if (comm->shares_runtime)
        pthread_mutex_unlock(&comm->host_ops_lock);
    comm->backend->leave(outer);
    return status;
}

void *gda_window_base(const gda_window *window)
{
    return window ? window->base : NULL;
}

size_t gda_window_bytes(const gda_window *window)
{
    return window ? window->handle.bytes : 0;
}

gda_window *gda_window_holding(const gda_comm *comm, const void *start, size_t bytes)
{
    for (gda_window *window = comm->windows; window; window = window->next) {
        uintptr_t offset = (uintptr_t)start - (uintptr_t)window->handle.base;
        if (offset <= window->handle.bytes && bytes <= window->handle.bytes - offset)
            return window;
    }
    return NULL;
}
