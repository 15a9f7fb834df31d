/* Creates and frees windows: shares the memory, gathers the window info, and registers it. */
#include <stdio.h>
#include <stdlib.h>

#include "dataplane/engine/exports.h"
#include "dataplane/rma/rma.h"

/* What a rank tells all others of its part. It is usually the same on all, and then cheap to send.
 */
struct window_info {
    uint64_t bytes;
    uint32_t flags;
    uint16_t start;          /* within its page */
    uint16_t native_atomics; /* its processor's atomics work in all its team's parts */
};

/* The same on every rank, as windows are made and freed together. */
static unsigned free_number(const struct gda_rma *rma)
{
    unsigned number = 0;

    while (gda_window_numbered(rma->windows, number))
        number++;
    return number;
}

/* A program that needs every number gets those of the exports too, unless a rank has a buffer. */
static gda_status reclaim_numbers(struct gda_rma *rma)
{
    if (!rma->engine->exports || free_number(rma) < GDA_MAX_WINDOWS)
        return GDA_OK;
    bool unused = gda_exports_end(rma->engine);
    GDA_TRY(gda_agree_if(rma->boot, GDA_STEP_WINDOW, GDA_OK, &unused));
    if (unused)
        gda_exports_free_numbers(rma->engine);
    return GDA_OK;
}

static gda_status check_options(struct gda_rma *rma, gda_window *window,
                                const gda_window_options *options)
{
    unsigned number = free_number(rma);

    if (options->flags & ~(unsigned)(GDA_WINDOW_ACCUMULATE | GDA_WINDOW_HOST))
        return gda_fail(GDA_ERR_INVALID, "%#x is not a set of window flags", options->flags);
    if (options->bytes > UINTPTR_MAX - (uintptr_t)options->base)
        return gda_fail(GDA_ERR_INVALID, "%zu bytes at %p pass the end of memory", options->bytes,
                        options->base);
    if (options->bytes >> GDA_OFFSET_BITS)
        return gda_fail(options->base ? GDA_ERR_INVALID : GDA_ERR_NO_MEMORY,
                        "cannot allocate or register %zu bytes: a window holds less than 256 TiB",
                        options->bytes);
    if (number == GDA_MAX_WINDOWS)
        return gda_fail(GDA_ERR_NO_MEMORY, "a communicator holds at most %u windows", number);
    window->handle.number = (uint16_t)number;
    return GDA_OK;
}

/* A window that cannot be mapped leaves each rank with its own part alone. */
static gda_status share(struct gda_rma *rma, gda_window *window, const gda_window_options *options)
{
    struct gda_bootstrap *boot = rma->boot;
    char why[GDA_ERROR_TEXT];

    window->on_gpu = rma->device->gpu >= 0 && !(options->flags & GDA_WINDOW_HOST);
    window->memory.backend = window->on_gpu ? rma->device->backend : &gda_host_backend;
    window->memory.pinner = window->on_gpu || rma->device->gpu < 0 ? NULL : rma->device->backend;
    window->staging = window->memory.sparse = rma->windows->for_staging;
    GDA_TRY(reclaim_numbers(rma));
    gda_status status =
        gda_ipc_share(rma->ipc, GDA_STEP_WINDOW, check_options(rma, window, options), options->base,
                      options->bytes, &window->memory);
    window->handle.mapped = status == GDA_OK;
    if ((status != GDA_ERR_UNSUPPORTED && status != GDA_ERR_SYSTEM) || boot->exchange_broken ||
        !(boot->options.paths & GDA_NETWORK_PATHS))
        return status;

    snprintf(why, sizeof why, "%s", gda_last_error());
    gda_shared_release(rma->ipc, &window->memory);
    status = gda_ipc_keep_local(rma->ipc, options->base, options->bytes, &window->memory);
    GDA_TRY(gda_agree_on(boot, GDA_STEP_WINDOW, status));
    status = gda_engine_open(rma->engine, GDA_LOCAL_PEERS);
    if (status == GDA_OK) {
        for (int local = 0; local < boot->local_count; local++) {
            int rank = boot->local_ranks[local];
            const struct gda_transport *transport = gda_peer_of(rma->net, rank)->transport;
            if (local != boot->local_self && (!transport || transport == &gda_copy_transport))
                status = gda_fail(GDA_ERR_UNSUPPORTED, "no network leads to rank %d", rank);
        }
        status = gda_agree_on(boot, GDA_STEP_WINDOW, status);
    }
    if (status != GDA_OK)
        return gda_fail(status, "%s; and %s", why, gda_last_error());
    gda_log(boot, "window %u takes the proxy fallback: %s", window->handle.number, why);
    gda_note_path(boot, GDA_PATH_MAPPED, "a window takes the proxy fallback: %s", why);
    return GDA_OK;
}

/* Whether this rank's processor can accumulate into all of its team's parts. */
static bool has_atomics(const struct gda_rma *rma, const gda_window *window)
{
    for (int member = 0; window->on_gpu && member < rma->boot->members; member++)
        if (!rma->device->backend->has_atomics(
                rma->boot->peer_info[rma->boot->team[member]].bus_id))
            return false;
    return !window->memory.pinner; /* a GPU's atomics are not atomic in host memory */
}

/* There are `count` infos, as from gda_bootstrap_gather_alike. `bases` has, for each near rank,
 * where it has mapped each member's part. */
static gda_status write_table(struct gda_rma *rma, gda_window *window,
                              const struct window_info *infos, int count, const uint64_t *bases)
{
    struct gda_bootstrap *boot = rma->boot;
    int size = boot->size, members = boot->members;
    const char *table = NULL;

    for (int rank = 1; rank < count; rank++)
        if (infos[rank].flags != infos[0].flags)
            return gda_fail(GDA_ERR_MISMATCH, "ranks 0 and %d disagree on a window's flags", rank);

    size_t views_at = (size_t)size * sizeof(struct gda_extent);
    size_t bytes = views_at + (size_t)members * sizeof(uint64_t);
    struct gda_extent *extents = window->extents = calloc(1, bytes);
    if (!extents)
        return gda_out_of_memory();
    for (int i = 0; i < boot->connected; i++) {
        const struct window_info *info = &infos[count > 1 ? boot->peers[i] : 0];
        extents[boot->peers[i]] =
            (struct gda_extent){(char *)(4096 + (uintptr_t)info->start), info->bytes};
    }
    for (int local = 0; local < boot->local_count; local++)
        if (window->memory.parts[local].device_ptr)
            extents[boot->local_ranks[local]].base = window->memory.parts[local].device_ptr;
    uint64_t *views = (uint64_t *)(extents + size);
    for (int member = 0; member < members; member++)
        views[member] = bases[(size_t)boot->team[member] * boot->largest_team + boot->member];
    GDA_TRY(gda_mirror(rma->device, extents, bytes, &window->table, &table));

    const struct gda_part *own = &window->memory.parts[boot->local_self];
    window->base = own->base;
    window->views = (const uint64_t *)(table + views_at);
    window->handle.layout = GDA_LAYOUT;
    window->handle.base = own->device_ptr;
    window->handle.bytes = own->bytes;
    window->handle.owner = rma->handle.control;
    window->handle.extents = (const struct gda_extent *)table;
    return GDA_OK;
}

/* Unless its own processors perform them, a team's accumulates need the proxy fallback. */
static gda_status check_fallbacks(const struct gda_rma *rma, const gda_window *window)
{
    for (int member = 0;
         window->handle.atomics > GDA_ATOMICS_PROCESSORS && member < rma->boot->members; member++)
        if (!gda_peer_of(rma->net, rma->boot->team[member])->transport)
            return gda_fail(GDA_ERR_UNSUPPORTED,
                            "the processors cannot accumulate into this window themselves, and no "
                            "allowed path leads from the engine to rank %d; allow tcp or copy",
                            rma->boot->team[member]);
    return GDA_OK;
}

static gda_status add_to_engine(struct gda_rma *rma, gda_window *window, bool accumulates,
                                bool by_processors)
{
    gda_dev_window *handle = &window->handle;

    if (accumulates)
        handle->atomics = by_processors ? GDA_ATOMICS_PROCESSORS : GDA_ATOMICS_ENGINE;
    if (handle->atomics == GDA_ATOMICS_ENGINE)
        GDA_TRY(gda_engine_open(rma->engine, GDA_ALL_PEERS));
    GDA_TRY(gda_net_add_window(rma->net, window));
    /* On a CPU, the engine's atomics are the processor's. */
    if (handle->atomics == GDA_ATOMICS_ENGINE && rma->device->gpu < 0 && handle->mapped)
        handle->atomics = GDA_ATOMICS_PROCESSORS;
    /* Pairs with the acquire in gda_window_numbered. */
    __atomic_store_n(&rma->windows->numbered[handle->number], window, __ATOMIC_RELEASE);
    return gda_agree_on(rma->boot, GDA_STEP_WINDOW, check_fallbacks(rma, window));
}

static gda_status set_up(struct gda_rma *rma, gda_window *window, const gda_window_options *options)
{
    struct gda_bootstrap *boot = rma->boot;
    struct window_info info = {options->bytes, .flags = options->flags}, *infos = NULL;
    uint64_t own_bases[GDA_MAX_TEAM] = {0}, *bases = NULL;
    bool accumulates = options->flags & GDA_WINDOW_ACCUMULATE, by_processors = true;
    int count = 0;

    GDA_TRY(share(rma, window, options));
    const struct gda_part *parts = window->memory.parts + (boot->team - boot->local_ranks);
    info.start = (uintptr_t)parts[boot->member].base % 4096;
    info.native_atomics = accumulates && window->handle.mapped &&
                          boot->members == boot->connected && has_atomics(rma, window);
    for (int member = 0; member < boot->members; member++)
        own_bases[member] = (uintptr_t)parts[member].device_ptr;
    GDA_TRY(gda_bootstrap_gather_alike(boot, GDA_STEP_WINDOW, GDA_OK, &info, sizeof info, &infos,
                                       &count));
    gda_status status =
        gda_bootstrap_gather_near(boot, GDA_STEP_WINDOW, GDA_OK, own_bases,
                                  (size_t)boot->largest_team * sizeof *bases, &bases, NULL);
    if (status != GDA_OK) {
        free(infos);
        return status;
    }
    status = write_table(rma, window, infos, count, bases);
    for (int rank = 0; rank < count; rank++)
        by_processors &= infos[rank].native_atomics != 0;
    free(infos);
    gda_sparse_free(bases);
    if (status == GDA_OK && options->bytes)
        status =
            gda_ranges_add(&rma->windows->by_address, window->handle.base, options->bytes, window);
    GDA_TRY(gda_agree_on(boot, GDA_STEP_WINDOW, status));
    return add_to_engine(rma, window, accumulates, by_processors);
}

/* `status` is what is known against the arguments so far. The peers hear of it, and do not wait. */
static gda_status create(gda_comm *comm, gda_status status, const gda_window_options *options,
                         gda_window **window)
{
    struct gda_rma *rma = gda_rma_of(comm);
    gda_window *made = NULL;
    int outer = -1;

    GDA_TRY(gda_comm_status(comm));
    rma->windows->made++;
    if (status == GDA_OK && !window)
        status = GDA_FAIL(GDA_ERR_INVALID, "there is nowhere to put the window: it is NULL");
    if (status == GDA_OK)
        status = rma->device->backend->enter(rma->device->gpu, &outer);
    if (status == GDA_OK)
        made = malloc(sizeof *made);
    if (!made) {
        rma->device->backend->leave(outer);
        return gda_agree_on(rma->boot, GDA_STEP_WINDOW,
                            status == GDA_OK ? gda_out_of_memory() : status);
    }

    *made = (gda_window){.comm = comm, .next = rma->windows->newest, .serial = rma->windows->made};
    rma->windows->newest = made;
    status = set_up(rma, made, options);
    if (status == GDA_OK)
        *window = made;
    else
        gda_rma_window_release(rma, made);
    rma->device->backend->leave(outer);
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

void gda_rma_window_release(struct gda_rma *rma, gda_window *window)
{
    gda_window **entry = &rma->windows->newest;

    while (*entry != window)
        entry = &(*entry)->next;
    *entry = window->next;
    gda_ranges_remove(&rma->windows->by_address, window);
    gda_engine_remove_window(rma->engine, window);
    free(window->extents);
    free(window->user);
    gda_device_free(rma->device, &window->table);
    gda_shared_release(rma->ipc, &window->memory);
    free(window);
}

gda_status gda_window_free(gda_window *window)
{
    int outer = -1;

    if (!window)
        return GDA_OK;
    struct gda_rma *rma = gda_rma_of(window->comm);
    rma->device->backend->enter(rma->device->gpu, &outer);
    gda_status status = gda_rma_quiesce(rma, GDA_STEP_FREE, window->serial);
    /* The peers' next collective could name a part that this rank no longer maps. */
    if (status != GDA_OK) {
        gda_fault_raise_own(rma->control, GDA_ERR_ABORTED, GDA_FUNC_NONE, gda_last_error());
        gda_engine_stop(rma->engine);
    }
    gda_host_ops_pause(rma);
    rma->device->backend->wait_idle(); /* the program's own kernels may be using the window */
    gda_host_ops_resume(rma);
    gda_shared_unmap(rma->ipc, &window->memory);
    /* So that each part's last reference is its owner's, who frees it under its own pause. */
    for (int local = 0; status == GDA_OK && local < rma->boot->local_count; local++) {
        struct gda_part *part = &window->memory.parts[local];
        if (part->region && local != rma->boot->local_self) {
            gda_region_unref(part->region);
            part->region = NULL;
        }
    }
    if (status == GDA_OK)
        status = gda_agree_on(rma->boot, GDA_STEP_FREE, GDA_OK);
    gda_host_ops_pause(rma);
    gda_rma_window_release(rma, window);
    gda_host_ops_resume(rma);
    if (status == GDA_OK)
        status = gda_agree_on(rma->boot, GDA_STEP_FREE, GDA_OK);
    rma->device->backend->leave(outer);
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
