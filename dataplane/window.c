/* The life of a window. */
#include <stdlib.h>

#include "dataplane/transports/mapped.h"

/* Where a rank has mapped each member's part. */
struct atlas {
    uint64_t flags;
    uint64_t bases[GDA_MAX_TEAM];
};

static gda_status check_options(gda_comm *comm, const gda_window_options *options)
{
    if (options->flags & ~(unsigned)GDA_WINDOW_ACCUMULATE)
        return gda_fail(GDA_ERR_INVALID, "%#x is not a set of window flags", options->flags);
    if (options->bytes > UINTPTR_MAX - (uintptr_t)options->base)
        return gda_fail(GDA_ERR_INVALID, "%zu bytes at %p pass the end of memory", options->bytes,
                        options->base);
    for (int member = 0; options->flags && member < comm->handle.members; member++)
        GDA_TRY(comm->backend->check_atomics(comm->cards[comm->team[member]].bus_id));
    return GDA_OK;
}

static gda_status write_table(gda_window *window, const struct atlas *atlases)
{
    gda_comm *comm = window->comm;
    const struct gda_part *parts = window->memory.parts;
    int size = comm->handle.size, members = comm->handle.members, self = comm->handle.member;

    for (int rank = 1; rank < size; rank++)
        if (atlases[rank].flags != atlases[0].flags)
            return gda_fail(GDA_ERR_MISMATCH, "ranks 0 and %d disagree on a window's flags", rank);

    size_t views_at = (size_t)size * sizeof(struct gda_extent);
    size_t bytes = views_at + (size_t)members * sizeof(uint64_t);
    struct gda_extent *extents = calloc(1, bytes);
    if (!extents)
        return gda_out_of_memory();
    uint64_t *views = (uint64_t *)(extents + size);
    for (int member = 0; member < members; member++) {
        extents[comm->team[member]] = (struct gda_extent){parts[member].base, parts[member].bytes};
        views[member] = atlases[comm->team[member]].bases[self];
    }
    gda_status status = gda_upload(comm, extents, bytes, &window->table);
    free(extents);
    GDA_TRY(status);

    window->views = (const uint64_t *)(window->table.base + views_at);
    window->handle = (gda_dev_window){
        .layout = GDA_LAYOUT,
        .accumulates = atlases[0].flags & GDA_WINDOW_ACCUMULATE,
        .base = parts[self].base,
        .bytes = parts[self].bytes,
        .owner = comm->handle.control,
        .extents = (const struct gda_extent *)window->table.base,
    };
    return GDA_OK;
}

static gda_status set_up(gda_window *window, const gda_window_options *options)
{
    gda_comm *comm = window->comm;
    struct atlas atlas = {.flags = options->flags}, *atlases = NULL;

    GDA_TRY(gda_share(comm, GDA_STEP_WINDOW, check_options(comm, options), options->base,
                      options->bytes, &window->memory));
    for (int member = 0; member < comm->handle.members; member++)
        atlas.bases[member] = (uintptr_t)window->memory.parts[member].base;
    GDA_TRY(gda_gather(comm, GDA_STEP_WINDOW, GDA_OK, &atlas, sizeof atlas, &atlases));
    gda_status status = write_table(window, atlases);
    free(atlases);
    return gda_agree_on(comm, GDA_STEP_WINDOW, status);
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

    *made = (gda_window){comm, comm->windows, comm->windows_made, .memory.backend = comm->backend};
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
    gda_window **link = &comm->windows;

    while (*link != window)
        link = &(*link)->next;
    *link = window->next;
    if (window->table.base)
        comm->backend->free(&window->table);
    gda_shared_release(comm, &window->memory);
    free(window);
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
    if (status != GDA_OK)
        gda_comm_abort(comm, gda_last_error());
    gda_shared_unmap(comm, &window->memory);
    if (status == GDA_OK)
        status = gda_agree_on(comm, GDA_STEP_FREE, GDA_OK);
    gda_window_release(window);
    /* Freeing GPU memory waits for the process's kernels, so no peer may start one before. */
    if (status == GDA_OK)
        status = gda_agree_on(comm, GDA_STEP_FREE, GDA_OK);
    comm->backend->leave(outer);
    return status;
}

void *gda_window_base(const gda_window *window)
{
    return window ? window->handle.base : NULL;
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
