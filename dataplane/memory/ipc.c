#include "dataplane/memory/ipc.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* Linux counts a user's descriptors in flight against the limit on open files, often 1,024. */
#define IN_FLIGHT 512

struct export_info {
    uint64_t bytes, region, local_count;
    struct gda_ipc_handle ipc;
};

static uint64_t process_nonce;

static void draw_nonce(void)
{
    if (gda_random(&process_nonce, sizeof process_nonce) != GDA_OK)
        process_nonce = gda_now();
}

gda_status gda_ipc_open(gda_comm *comm, struct gda_peer_info *info)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    /* Containers repeat process ids, and a fork repeats the nonce. */
    pthread_once(&once, draw_nonce);
    info->process[0] = process_nonce;
    info->process[1] = (uint64_t)getpid();
    GDA_TRY(gda_random(&info->secret, sizeof info->secret));
    GDA_TRY(gda_unix_fresh_address(info->ipc_address));
    comm->ipc_socket = gda_unix_listen(info->ipc_address, SOCK_SEQPACKET);
    return comm->ipc_socket < 0 ? gda_fail_errno("cannot open a Unix socket") : GDA_OK;
}

bool gda_same_process(const struct gda_peer_info *a, const struct gda_peer_info *b)
{
    return memcmp(a->process, b->process, sizeof a->process) == 0;
}

static const struct gda_peer_info *info_of(const gda_comm *comm, int local)
{
    return &comm->peer_info[comm->local_ranks[local]];
}

static bool in_other_process(const gda_comm *comm, int local)
{
    return !gda_same_process(info_of(comm, local), info_of(comm, comm->local_self));
}

static gda_status name_peer(const gda_comm *comm, int local, gda_status status)
{
    if (status == GDA_OK)
        return status;
    return gda_fail(status, "cannot share memory with rank %d (on %s): %s",
                    comm->local_ranks[local], info_of(comm, local)->host, gda_last_error());
}

gda_status gda_ipc_keep_local(gda_comm *comm, void *base, size_t bytes, struct gda_shared *shared)
{
    shared->parts = calloc((size_t)comm->local_count, sizeof *shared->parts);
    if (!shared->parts)
        return gda_out_of_memory();
    if (!bytes)
        return GDA_OK;

    struct gda_part *own = &shared->parts[comm->local_self];
    GDA_TRY(gda_region_make(shared, comm->device, base, bytes, &own->region));
    own->base = own->region->block.base;
    own->device_ptr = own->region->device_ptr;
    own->bytes = bytes;
    return GDA_OK;
}

static gda_status export_part(gda_comm *comm, void *base, size_t bytes, struct gda_shared *shared,
                              struct export_info *exported)
{
    GDA_TRY(gda_ipc_keep_local(comm, base, bytes, shared));
    const struct gda_part *own = &shared->parts[comm->local_self];
    if (!own->region)
        return GDA_OK;
    exported->bytes = bytes;
    exported->region = own->region->id;
    for (int local = 0; local < comm->local_count; local++)
        if (in_other_process(comm, local))
            return shared->backend->export_block(&own->region->block, &exported->ipc);
    return GDA_OK;
}

static gda_status import_part(gda_comm *comm, int local, const struct export_info *exported,
                              struct gda_shared *shared)
{
    struct gda_part *part = &shared->parts[local];

    if (local == comm->local_self || !exported->bytes)
        return GDA_OK;
    part->bytes = exported->bytes;
    if (in_other_process(comm, local)) {
        char *mapping = NULL;
        GDA_TRY(shared->backend->map(&exported->ipc, &mapping));
        char *base = mapping + exported->ipc.skip;
        *part = (struct gda_part){
            base, shared->pinner ? NULL : base, exported->bytes, NULL, mapping, exported->ipc};
        return GDA_OK;
    }
    part->region = gda_region_ref(exported->region);
    if (!part->region)
        return gda_fail(GDA_ERR_ABORTED, "it has given up");
    part->base = part->region->block.base;
    part->device_ptr = part->region->device_ptr;
    return shared->backend->enable_peer_access(part->region->device, &part->region->block);
}

/* In one delivery a rank sends one piece to the members that lie `from` to `to` places on. */
struct fd_round {
    uint32_t piece;
    int from, to;
};

static gda_status send_piece(gda_comm *comm, struct fd_round round, struct gda_piece piece, int fd)
{
    int self = comm->local_self, local_count = comm->local_count;

    for (int step = round.from; step < round.to && step < local_count; step++) {
        int local = (self + step) % local_count;
        const struct gda_peer_info *info = info_of(comm, local);
        struct gda_fd_header header = {info->secret, comm->fd_rounds, self, piece};
        if (in_other_process(comm, local))
            GDA_TRY(name_peer(comm, local, gda_fd_send(info->ipc_address, &header, fd)));
    }
    return GDA_OK;
}

static gda_status receive_pieces(gda_comm *comm, struct fd_round round, struct gda_shared *shared)
{
    int self = comm->local_self, local_count = comm->local_count, due = 0, fd = -1;
    struct gda_fd_header header;
    gda_status status = GDA_OK;

    for (int step = round.from; step < round.to && step < local_count; step++)
        due += shared->parts[(self + local_count - step) % local_count].ipc.pieces > round.piece;
    while (due && (status = gda_fd_receive(comm->ipc_socket, &header, &fd)) == GDA_OK) {
        /* Anything else is a stranger's, or left from a delivery that failed. */
        if (header.secret == info_of(comm, self)->secret && header.round == comm->fd_rounds &&
            header.local >= 0 && header.local < local_count &&
            shared->parts[header.local].mapping) {
            char *mapping = shared->parts[header.local].mapping;
            status = name_peer(comm, (int)header.local,
                               shared->backend->map_piece(mapping, header.piece, fd));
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

/* Every rank takes part in as many deliveries as the neediest one has to make. */
static gda_status pass_descriptors(gda_comm *comm, enum gda_step step, gda_status status,
                                   const struct export_info *exports, struct gda_shared *shared)
{
    const struct gda_ipc_handle *ipc = &exports[comm->handle.rank].ipc;
    const struct gda_region *own = shared->parts[comm->local_self].region;
    struct gda_piece piece = {0, 0};
    uint32_t pieces = 0;
    int local_count = 1;

    for (int rank = 0; rank < comm->handle.size; rank++) {
        pieces = exports[rank].ipc.pieces > pieces ? exports[rank].ipc.pieces : pieces;
        local_count = (int)exports[rank].local_count > local_count ? (int)exports[rank].local_count
                                                                   : local_count;
    }
    int batch = IN_FLIGHT / (comm->handle.size < IN_FLIGHT ? comm->handle.size : IN_FLIGHT);
    for (uint32_t index = 0; index < pieces; index++) {
        gda_status agreed = GDA_OK;
        int fd = -1;

        piece.offset += piece.bytes;
        if (status == GDA_OK && index < ipc->pieces)
            status = shared->backend->export_piece(&own->block, ipc, &piece, &fd);
        for (int from = 1; agreed == GDA_OK && from < local_count; from += batch) {
            struct fd_round round = {index, from, from + batch};
            comm->fd_rounds++;
            if (status == GDA_OK && fd >= 0)
                status = send_piece(comm, round, piece, fd);
            agreed = gda_agree_on(comm, step, status);
            if (agreed == GDA_OK)
                status = receive_pieces(comm, round, shared);
            /* A quick rank's next parcel must not be taken for this delivery's. */
            if (agreed == GDA_OK)
                agreed = gda_agree_on(comm, step, status);
        }
        if (fd >= 0)
            close(fd);
        GDA_TRY(agreed);
    }
    return pieces ? GDA_OK : gda_agree_on(comm, step, status);
}

static gda_status pin_mappings(const gda_comm *comm, struct gda_shared *shared)
{
    for (struct gda_part *part = shared->parts; part < shared->parts + comm->local_count; part++)
        if (part->mapping)
            GDA_TRY(shared->pinner->pin(part->base, part->bytes, (void **)&part->device_ptr));
    return GDA_OK;
}

gda_status gda_ipc_share(gda_comm *comm, enum gda_step step, gda_status mine, void *base,
                         size_t bytes, struct gda_shared *shared)
{
    struct export_info exported, *exports = NULL;

    memset(&exported, 0, sizeof exported);
    exported.local_count = (uint64_t)comm->local_count;
    if (mine == GDA_OK)
        mine = export_part(comm, base, bytes, shared, &exported);
    GDA_TRY(gda_bootstrap_gather(comm, step, mine, &exported, sizeof exported, &exports));
    for (int local = 0; mine == GDA_OK && local < comm->local_count; local++)
        mine = name_peer(comm, local,
                         import_part(comm, local, &exports[comm->local_ranks[local]], shared));
    mine = pass_descriptors(comm, step, mine, exports, shared);
    free(exports);
    if (mine == GDA_OK && shared->pinner)
        mine = gda_agree_on(comm, step, pin_mappings(comm, shared));

    /* Nobody else will map it, and a program may have more windows than descriptors. */
    struct gda_region *own = shared->parts[comm->local_self].region;
    if (own && own->block.fd >= 0) {
        close(own->block.fd);
        own->block.fd = -1;
    }
    return mine;
}

void gda_shared_unmap(const gda_comm *comm, struct gda_shared *shared)
{
    for (int local = 0; shared->parts && local < comm->local_count; local++) {
        struct gda_part *part = &shared->parts[local];
        if (part->mapping && part->device_ptr && shared->pinner)
            shared->pinner->unpin(part->base);
        if (part->mapping)
            shared->backend->unmap(&part->ipc, part->mapping);
        part->mapping = NULL;
    }
}

void gda_shared_release(const gda_comm *comm, struct gda_shared *shared)
{
    gda_shared_unmap(comm, shared);
    for (int local = 0; shared->parts && local < comm->local_count; local++)
        if (shared->parts[local].region)
            gda_region_unref(shared->parts[local].region);
    free(shared->parts);
    shared->parts = NULL;
}
