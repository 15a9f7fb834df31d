/* Shares memory among local ranks. They all-gather their IPC handles, and memory that has no handle
 * follows as file descriptors, in rounds. Ranks of one process just use the same addresses. */
#include "dataplane/memory/ipc.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "dataplane/base/system.h"
#include "dataplane/memory/allocations.h"

/* Linux counts a user's descriptors in flight against the limit on open files, often 1,024. */
#define IN_FLIGHT 512

struct export_info {
    uint64_t bytes, region, local_count;
    struct gda_ipc_handle handle;
    char address[GDA_UNIX_ADDRESS]; /* where it takes descriptors, this once */
};

static const struct gda_peer_info *info_of(const struct gda_ipc *ipc, int local)
{
    return &ipc->boot->peer_info[ipc->boot->local_ranks[local]];
}

static bool in_other_process(const struct gda_ipc *ipc, int local)
{
    return !gda_same_process(info_of(ipc, local), info_of(ipc, ipc->boot->local_self));
}

static bool has_other_processes(const struct gda_ipc *ipc)
{
    for (int local = 0; local < ipc->boot->local_count; local++)
        if (in_other_process(ipc, local))
            return true;
    return false;
}

static gda_status name_peer(const struct gda_ipc *ipc, int local, gda_status status)
{
    if (status == GDA_OK)
        return status;
    return gda_fail(status, "cannot share memory with rank %d (on %s): %s",
                    ipc->boot->local_ranks[local], info_of(ipc, local)->host, gda_last_error());
}

static gda_status tolerate(const struct gda_shared *shared, gda_status status)
{
    if (status == GDA_OK || !shared->first_failure)
        return status;
    if (!*shared->first_failure)
        snprintf(shared->first_failure, GDA_ERROR_TEXT, "%s", gda_last_error());
    return GDA_OK;
}

gda_status gda_ipc_keep_local(struct gda_ipc *ipc, void *base, size_t bytes,
                              struct gda_shared *shared)
{
    shared->parts = calloc((size_t)ipc->boot->local_count, sizeof *shared->parts);
    if (!shared->parts)
        return gda_out_of_memory();
    if (!bytes)
        return GDA_OK;

    struct gda_part *own = &shared->parts[ipc->boot->local_self];
    GDA_TRY(gda_region_make(shared, ipc->device->gpu, base, bytes, &own->region));
    own->base = own->region->block.base;
    own->device_ptr = own->region->device_ptr;
    own->bytes = bytes;
    return GDA_OK;
}

static gda_status export_part(const struct gda_ipc *ipc, const struct gda_shared *shared,
                              struct export_info *exported)
{
    const struct gda_part *own = &shared->parts[ipc->boot->local_self];

    if (ipc->boot->stages_on_host && shared->backend != &gda_host_backend)
        return gda_fail(GDA_ERR_UNSUPPORTED, "the team's GPUs do not map each other's memory");
    if (!own->region)
        return GDA_OK;
    if (has_other_processes(ipc))
        GDA_TRY(shared->backend->export_block(&own->region->block, &exported->handle));
    exported->bytes = own->bytes;
    exported->region = own->region->id;
    return GDA_OK;
}

/* Memory that is restored keeps its addresses and references. */
static gda_status import_part(struct gda_ipc *ipc, int local, const struct export_info *exported,
                              struct gda_shared *shared)
{
    struct gda_part *part = &shared->parts[local];

    if (local == ipc->boot->local_self || !exported->bytes)
        return GDA_OK;
    part->bytes = exported->bytes;
    if (part->mapping)
        return GDA_OK;
    if (in_other_process(ipc, local)) {
        char *mapping = NULL;
        GDA_TRY(shared->backend->map(&exported->handle, &mapping));
        char *base = mapping + exported->handle.skip;
        *part = (struct gda_part){base, shared->pinner ? NULL : base, exported->bytes,
                                  .mapping = mapping, .handle = exported->handle};
        return GDA_OK;
    }
    if (!part->region)
        part->region = gda_region_ref(exported->region);
    if (!part->region)
        return gda_fail(GDA_ERR_ABORTED, "it has given up");
    if (shared->backend != &gda_host_backend)
        GDA_TRY(shared->backend->enable_peer_access(part->region->device, &part->region->block));
    part->base = part->region->block.base;
    part->device_ptr = part->region->device_ptr;
    return GDA_OK;
}

/* In one round a rank sends one piece to the local ranks from `from` to `to` places after it. */
struct fd_round {
    const struct export_info *exports; /* by rank */
    int listener;
    uint32_t piece;
    int from, to;
};

static gda_status send_piece(struct gda_ipc *ipc, struct fd_round round, struct gda_piece piece,
                             int fd)
{
    int self = ipc->boot->local_self, local_count = ipc->boot->local_count;

    for (int step = round.from; step < round.to && step < local_count; step++) {
        int local = (self + step) % local_count;
        const char *address = round.exports[ipc->boot->local_ranks[local]].address;
        struct gda_fd_header header = {info_of(ipc, local)->secret, self, piece};
        if (in_other_process(ipc, local))
            GDA_TRY(name_peer(ipc, local, gda_fd_send(address, &header, fd)));
    }
    return GDA_OK;
}

static gda_status receive_pieces(struct gda_ipc *ipc, struct fd_round round,
                                 struct gda_shared *shared)
{
    int self = ipc->boot->local_self, local_count = ipc->boot->local_count, due = 0, fd = -1;
    struct gda_fd_header header;
    gda_status status = GDA_OK;

    for (int step = round.from; step < round.to && step < local_count; step++)
        due += shared->parts[(self + local_count - step) % local_count].handle.pieces > round.piece;
    while (due && (status = gda_fd_receive(round.listener, &header, &fd)) == GDA_OK) {
        /* Anything else is from another sender. */
        if (header.secret == info_of(ipc, self)->secret && header.local >= 0 &&
            header.local < local_count && shared->parts[header.local].mapping) {
            struct gda_part *part = &shared->parts[header.local];
            status = shared->backend->map_piece(part->mapping, header.piece, fd);
            part->pieces += status == GDA_OK;
            status = tolerate(shared, name_peer(ipc, (int)header.local, status));
            due--;
        }
        close(fd);
        GDA_TRY(status);
    }
    if (status == GDA_PENDING)
        return gda_fail(GDA_ERR_SYSTEM, "a peer's descriptor did not arrive; raise the limit on "
                                        "open files (ulimit -n)");
    return status;
}

/* Every rank takes part in as many rounds as the rank with the most pieces needs. `totals` has the
 * complements of the most pieces, local ranks and near ranks, as far as they are known. */
static gda_status pass_descriptors(struct gda_ipc *ipc, enum gda_step step, gda_status status,
                                   struct fd_round round, const uint64_t *totals,
                                   struct gda_shared *shared)
{
    const struct gda_ipc_handle *handle = &round.exports[ipc->boot->rank].handle;
    const struct gda_region *own = shared->parts[ipc->boot->local_self].region;
    struct gda_piece piece = {0, 0};
    uint32_t pieces = (uint32_t)~totals[1];
    int local_count = (int)~totals[2], near_count = (int)~totals[3];

    for (int i = 0; i < ipc->boot->near_count; i++) {
        const struct export_info *one = &round.exports[ipc->boot->near[i]];
        pieces = one->handle.pieces > pieces ? one->handle.pieces : pieces;
        local_count = (int)one->local_count > local_count ? (int)one->local_count : local_count;
    }
    int batch = IN_FLIGHT / (near_count < IN_FLIGHT ? near_count : IN_FLIGHT);
    for (round.piece = 0; round.piece < pieces; round.piece++) {
        gda_status agreed = GDA_OK;
        int fd = -1;

        piece.offset += piece.bytes;
        if (status == GDA_OK && round.piece < handle->pieces)
            status =
                tolerate(shared, shared->backend->export_piece(&own->block, handle, &piece, &fd));
        for (round.from = 1; agreed == GDA_OK && round.from < local_count; round.from = round.to) {
            round.to = round.from + batch;
            if (status == GDA_OK && fd >= 0)
                status = send_piece(ipc, round, piece, fd);
            agreed = gda_agree_on(ipc->boot, step, status);
            if (agreed == GDA_OK)
                status = tolerate(shared, receive_pieces(ipc, round, shared));
            /* A fast rank's next descriptor must not be taken for this round's. */
            if (agreed == GDA_OK)
                agreed = gda_agree_on(ipc->boot, step, status);
        }
        gda_close(&fd);
        GDA_TRY(agreed);
    }
    return pieces ? GDA_OK : gda_agree_on(ipc->boot, step, status);
}

static gda_status pin_mappings(const struct gda_ipc *ipc, struct gda_shared *shared)
{
    for (struct gda_part *part = shared->parts; part < shared->parts + ipc->boot->local_count;
         part++)
        if (part->mapping)
            GDA_TRY(shared->pinner->pin(part->base, part->bytes, (void **)&part->device_ptr));
    return GDA_OK;
}

static gda_status listen_for_descriptors(struct export_info *exported, int *listener)
{
    GDA_TRY(gda_unix_fresh_address(exported->address));
    *listener = gda_unix_listen(exported->address, SOCK_SEQPACKET);
    return *listener < 0 ? gda_fail_errno("cannot open a Unix socket") : GDA_OK;
}

static gda_status exchange_parts(struct gda_ipc *ipc, enum gda_step step, gda_status mine,
                                 struct gda_shared *shared)
{
    struct export_info exported, *exports = NULL;
    int listener = -1;

    memset(&exported, 0, sizeof exported);
    exported.local_count = (uint64_t)ipc->boot->local_count;
    if (mine == GDA_OK && has_other_processes(ipc))
        mine = listen_for_descriptors(&exported, &listener);
    if (mine == GDA_OK)
        mine = tolerate(shared, export_part(ipc, shared, &exported));
    uint64_t totals[GDA_TOTALS] = {0, ~(uint64_t)exported.handle.pieces, ~exported.local_count,
                                   ~(uint64_t)ipc->boot->near_count};
    mine = gda_bootstrap_gather_near(ipc->boot, step, mine, &exported, sizeof exported, &exports,
                                     totals);
    for (int local = 0; mine == GDA_OK && local < ipc->boot->local_count; local++) {
        mine = import_part(ipc, local, &exports[ipc->boot->local_ranks[local]], shared);
        mine = tolerate(shared, name_peer(ipc, local, mine));
    }
    if (exports)
        mine = pass_descriptors(ipc, step, mine, (struct fd_round){exports, .listener = listener},
                                totals, shared);
    gda_close(&listener);
    gda_sparse_free(exports);
    return mine;
}

/* Peers can map the caller's host memory if it is the start of a block from gda_mem_alloc. */
static void find_descriptor(struct gda_region *own)
{
    struct gda_block whole;

    if (!own || own->owned || own->backend != &gda_host_backend ||
        gda_host_block_of(own->block.base, &whole) != GDA_OK)
        return;
    if (whole.base == own->block.base && whole.bytes >= own->block.bytes)
        own->block.fd = whole.fd;
    else
        close(whole.fd);
}

gda_status gda_ipc_share(struct gda_ipc *ipc, enum gda_step step, gda_status mine, void *base,
                         size_t bytes, struct gda_shared *shared)
{
    if (mine == GDA_OK)
        mine = gda_ipc_keep_local(ipc, base, bytes, shared);
    if (mine == GDA_OK)
        find_descriptor(shared->parts[ipc->boot->local_self].region);
    mine = exchange_parts(ipc, step, mine, shared);
    if (mine == GDA_OK && shared->pinner)
        mine = gda_agree_on(ipc->boot, step, pin_mappings(ipc, shared));

    /* Nobody else will map it, and a program may have more windows than descriptors. */
    struct gda_region *own = shared->parts ? shared->parts[ipc->boot->local_self].region : NULL;
    if (own && own->block.fd >= 0)
        gda_close(&own->block.fd);
    return mine;
}

void gda_shared_discard(const struct gda_ipc *ipc, const struct gda_shared *shared)
{
    for (int local = 0; local < ipc->boot->local_count; local++) {
        const struct gda_part *part = &shared->parts[local];
        if (part->mapping)
            shared->backend->discard(part->mapping, part->handle.span);
        else if (local == ipc->boot->local_self)
            shared->backend->discard(part->base, part->bytes);
    }
}

gda_status gda_shared_restore(struct gda_ipc *ipc, enum gda_step step, struct gda_shared *shared)
{
    const struct gda_region *own = shared->parts[ipc->boot->local_self].region;
    return exchange_parts(ipc, step, shared->backend->restore(&own->block), shared);
}

void gda_shared_unmap(const struct gda_ipc *ipc, struct gda_shared *shared)
{
    for (int local = 0; shared->parts && local < ipc->boot->local_count; local++) {
        struct gda_part *part = &shared->parts[local];
        if (part->mapping && part->device_ptr && shared->pinner)
            shared->pinner->unpin(part->base);
        if (part->mapping)
            shared->backend->unmap(&part->handle, part->mapping);
        part->mapping = NULL;
    }
}

void gda_shared_release(const struct gda_ipc *ipc, struct gda_shared *shared)
{
    gda_shared_unmap(ipc, shared);
    for (int local = 0; shared->parts && local < ipc->boot->local_count; local++)
        if (shared->parts[local].region)
            gda_region_unref(shared->parts[local].region);
    free(shared->parts);
    shared->parts = NULL;
}
