#include "dataplane/memory/ipc.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* Linux counts a user's descriptors in flight against the limit on open files, often 1,024. */
#define IN_FLIGHT 512

struct offer {
    uint64_t bytes, region, members;
    struct gda_ticket ticket;
};

static uint64_t process_nonce;

static void draw_nonce(void)
{
    if (gda_random(&process_nonce, sizeof process_nonce) != GDA_OK)
        process_nonce = gda_now();
}

gda_status gda_mapped_open(gda_comm *comm, struct gda_card *card)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    /* Containers repeat process ids, and a fork repeats the nonce. */
    pthread_once(&once, draw_nonce);
    card->process[0] = process_nonce;
    card->process[1] = (uint64_t)getpid();
    GDA_TRY(gda_random(&card->secret, sizeof card->secret));
    GDA_TRY(gda_unix_fresh_address(card->mailbox));
    comm->mailbox = gda_unix_listen(card->mailbox, SOCK_SEQPACKET);
    return comm->mailbox < 0 ? gda_fail_errno("cannot open a Unix socket") : GDA_OK;
}

bool gda_same_process(const struct gda_card *a, const struct gda_card *b)
{
    return memcmp(a->process, b->process, sizeof a->process) == 0;
}

static const struct gda_card *card_of(const gda_comm *comm, int member)
{
    return &comm->cards[comm->near[member]];
}

static bool is_foreign(const gda_comm *comm, int member)
{
    return !gda_same_process(card_of(comm, member), card_of(comm, comm->near_self));
}

static gda_status blame(const gda_comm *comm, int member, gda_status status)
{
    if (status == GDA_OK)
        return status;
    return gda_fail(status, "cannot share memory with rank %d (on %s): %s", comm->near[member],
                    card_of(comm, member)->host, gda_last_error());
}

gda_status gda_keep(gda_comm *comm, void *base, size_t bytes, struct gda_shared *shared)
{
    shared->parts = calloc((size_t)comm->near_count, sizeof *shared->parts);
    if (!shared->parts)
        return gda_out_of_memory();
    if (!bytes)
        return GDA_OK;

    struct gda_part *own = &shared->parts[comm->near_self];
    GDA_TRY(gda_region_make(shared, comm->device, base, bytes, &own->region));
    own->base = own->region->block.base;
    own->seen = own->region->seen;
    own->bytes = bytes;
    return GDA_OK;
}

static gda_status make_offer(gda_comm *comm, void *base, size_t bytes, struct gda_shared *shared,
                             struct offer *offer)
{
    GDA_TRY(gda_keep(comm, base, bytes, shared));
    const struct gda_part *own = &shared->parts[comm->near_self];
    if (!own->region)
        return GDA_OK;
    offer->bytes = bytes;
    offer->region = own->region->id;
    for (int member = 0; member < comm->near_count; member++)
        if (is_foreign(comm, member))
            return shared->backend->export_block(&own->region->block, &offer->ticket);
    return GDA_OK;
}

static gda_status take_offer(gda_comm *comm, int member, const struct offer *offer,
                             struct gda_shared *shared)
{
    struct gda_part *part = &shared->parts[member];

    if (member == comm->near_self || !offer->bytes)
        return GDA_OK;
    part->bytes = offer->bytes;
    if (is_foreign(comm, member)) {
        char *mapping = NULL;
        GDA_TRY(shared->backend->map(&offer->ticket, &mapping));
        char *base = mapping + offer->ticket.skip;
        *part = (struct gda_part){
            base, shared->pinner ? NULL : base, offer->bytes, NULL, mapping, offer->ticket};
        return GDA_OK;
    }
    part->region = gda_region_hold(offer->region);
    if (!part->region)
        return gda_fail(GDA_ERR_ABORTED, "it has given up");
    part->base = part->region->block.base;
    part->seen = part->region->seen;
    return shared->backend->reach(part->region->device, &part->region->block);
}

/* In one delivery a rank sends one piece to the members that lie `from` to `to` places on. */
struct delivery {
    uint32_t piece;
    int from, to;
};

static gda_status send_piece(gda_comm *comm, struct delivery delivery, struct gda_piece piece,
                             int fd)
{
    int self = comm->near_self, members = comm->near_count;

    for (int step = delivery.from; step < delivery.to && step < members; step++) {
        int member = (self + step) % members;
        const struct gda_card *card = card_of(comm, member);
        struct gda_parcel parcel = {card->secret, comm->deliveries, self, piece};
        if (is_foreign(comm, member))
            GDA_TRY(blame(comm, member, gda_parcel_send(card->mailbox, &parcel, fd)));
    }
    return GDA_OK;
}

static gda_status take_pieces(gda_comm *comm, struct delivery delivery, struct gda_shared *shared)
{
    int self = comm->near_self, members = comm->near_count, due = 0, fd = -1;
    struct gda_parcel parcel;
    gda_status status = GDA_OK;

    for (int step = delivery.from; step < delivery.to && step < members; step++)
        due += shared->parts[(self + members - step) % members].ticket.pieces > delivery.piece;
    while (due && (status = gda_parcel_take(comm->mailbox, &parcel, &fd)) == GDA_OK) {
        /* Anything else is a stranger's, or left from a delivery that failed. */
        if (parcel.secret == card_of(comm, self)->secret && parcel.delivery == comm->deliveries &&
            parcel.member >= 0 && parcel.member < members && shared->parts[parcel.member].mapping) {
            char *mapping = shared->parts[parcel.member].mapping;
            status = blame(comm, (int)parcel.member,
                           shared->backend->map_piece(mapping, parcel.piece, fd));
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
static gda_status deliver(gda_comm *comm, enum gda_step step, gda_status status,
                          const struct offer *offers, struct gda_shared *shared)
{
    const struct gda_ticket *ticket = &offers[comm->handle.rank].ticket;
    const struct gda_region *own = shared->parts[comm->near_self].region;
    struct gda_piece piece = {0, 0};
    uint32_t pieces = 0;
    int members = 1;

    for (int rank = 0; rank < comm->handle.size; rank++) {
        pieces = offers[rank].ticket.pieces > pieces ? offers[rank].ticket.pieces : pieces;
        members = (int)offers[rank].members > members ? (int)offers[rank].members : members;
    }
    int batch = IN_FLIGHT / (comm->handle.size < IN_FLIGHT ? comm->handle.size : IN_FLIGHT);
    for (uint32_t index = 0; index < pieces; index++) {
        gda_status agreed = GDA_OK;
        int fd = -1;

        piece.offset += piece.bytes;
        if (status == GDA_OK && index < ticket->pieces)
            status = shared->backend->export_piece(&own->block, ticket, &piece, &fd);
        for (int from = 1; agreed == GDA_OK && from < members; from += batch) {
            struct delivery delivery = {index, from, from + batch};
            comm->deliveries++;
            if (status == GDA_OK && fd >= 0)
                status = send_piece(comm, delivery, piece, fd);
            agreed = gda_agree_on(comm, step, status);
            if (agreed == GDA_OK)
                status = take_pieces(comm, delivery, shared);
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
    for (struct gda_part *part = shared->parts; part < shared->parts + comm->near_count; part++)
        if (part->mapping)
            GDA_TRY(shared->pinner->pin(part->base, part->bytes, (void **)&part->seen));
    return GDA_OK;
}

gda_status gda_share(gda_comm *comm, enum gda_step step, gda_status mine, void *base, size_t bytes,
                     struct gda_shared *shared)
{
    struct offer offer, *offers = NULL;

    memset(&offer, 0, sizeof offer);
    offer.members = (uint64_t)comm->near_count;
    if (mine == GDA_OK)
        mine = make_offer(comm, base, bytes, shared, &offer);
    GDA_TRY(gda_gather(comm, step, mine, &offer, sizeof offer, &offers));
    for (int member = 0; mine == GDA_OK && member < comm->near_count; member++)
        mine = blame(comm, member, take_offer(comm, member, &offers[comm->near[member]], shared));
    mine = deliver(comm, step, mine, offers, shared);
    free(offers);
    if (mine == GDA_OK && shared->pinner)
        mine = gda_agree_on(comm, step, pin_mappings(comm, shared));

    /* Nobody else will map it, and a program may have more windows than descriptors. */
    struct gda_region *own = shared->parts[comm->near_self].region;
    if (own && own->block.fd >= 0) {
        close(own->block.fd);
        own->block.fd = -1;
    }
    return mine;
}

void gda_shared_unmap(const gda_comm *comm, struct gda_shared *shared)
{
    for (int member = 0; shared->parts && member < comm->near_count; member++) {
        struct gda_part *part = &shared->parts[member];
        if (part->mapping && part->seen && shared->pinner)
            shared->pinner->unpin(part->base);
        if (part->mapping)
            shared->backend->unmap(&part->ticket, part->mapping);
        part->mapping = NULL;
    }
}

void gda_shared_release(const gda_comm *comm, struct gda_shared *shared)
{
    gda_shared_unmap(comm, shared);
    for (int member = 0; shared->parts && member < comm->near_count; member++)
        if (shared->parts[member].region)
            gda_region_drop(shared->parts[member].region);
    free(shared->parts);
    shared->parts = NULL;
}
