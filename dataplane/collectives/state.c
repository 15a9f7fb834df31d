#include "dataplane/collectives/state.h"

#include <stdlib.h>
#include <string.h>

static bool same_gpu(const struct gda_card *a, const struct gda_card *b)
{
    return a->gpu && memcmp(a->uuid, b->uuid, sizeof a->uuid) == 0;
}

static gda_status set_limits(gda_comm *comm)
{
    const struct gda_card *cards = comm->cards, *own = &cards[comm->handle.rank];
    unsigned share = GDA_BARRIERS;

    for (int member = 0; member < comm->handle.members; member++) {
        const struct gda_card *card = &cards[comm->team[member]];
        unsigned sharers = 1;
        for (const struct gda_card *other = cards; other < cards + comm->handle.size; other++)
            sharers += other != card && same_gpu(card, other);
        unsigned theirs = gda_policy_share(card->capacity, sharers);
        if (!theirs)
            return gda_fail(GDA_ERR_UNSUPPORTED, "%u ranks share GPU %s, which holds %u blocks",
                            sharers, card->bus_id, card->capacity);
        share = theirs < share ? theirs : share;
    }
    comm->limits = gda_policy_limits(own->gpu, (unsigned)comm->handle.members, share, own->pin);
    return GDA_OK;
}

gda_status gda_collectives_plan(gda_comm *comm, size_t first, size_t *words)
{
    unsigned members = (unsigned)comm->handle.members;

    GDA_TRY(set_limits(comm));
    comm->collectives = calloc(1, sizeof *comm->collectives);
    if (!comm->collectives)
        return gda_out_of_memory();
    comm->collectives->scratch = (uint32_t)first;
    *words = GDA_PACKETS_AT(members) + GDA_MAILBOX(members, comm->limits.packet_blocks, 0, 0) * 2 *
                                           (size_t)comm->limits.packet_units;
    return GDA_OK;
}

gda_status gda_collectives_open(gda_comm *comm)
{
    (void)comm;
    return GDA_OK;
}

void gda_collectives_close(gda_comm *comm)
{
    if (comm->collectives)
        free(comm->collectives->premuls);
    free(comm->collectives);
}

gda_status gda_private_launch(gda_comm *comm, unsigned kernel, unsigned blocks, unsigned lanes,
                              const void *args, void *stream)
{
    int outer;

    GDA_TRY(gda_comm_status(comm));
    GDA_TRY(comm->backend->enter(comm->device, &outer));
    gda_status status = comm->backend->queue_launch(
        comm->queue, kernel, gda_policy_grid(&comm->limits, blocks), lanes, args, stream);
    comm->backend->leave(outer);
    /* On a GPU the kernel is only queued, and a fault may well come from a later call. */
    return status != GDA_OK || comm->limits.gpu ? status : gda_comm_status(comm);
}

const char *gda_site_name(unsigned site)
{
    static const char *const names[GDA_SITES] = {
        [GDA_IN_NO_CALL] = "a call",
        [GDA_IN_RING] = "a full queue",
        [GDA_IN_TRANSPORT] = "a transport",
        [GDA_IN_BARRIER] = "barrier",
        [GDA_IN_REDUCE_SCATTER] = "reduce_scatter",
        [GDA_IN_ALL_REDUCE] = "all_reduce",
        [GDA_IN_ALL_GATHER] = "all_gather",
        [GDA_IN_BROADCAST] = "broadcast",
        [GDA_IN_REDUCE] = "reduce",
        [GDA_IN_ALL_TO_ALL] = "all_to_all",
        [GDA_IN_ALL_TO_ALL_V] = "all_to_all_v",
        [GDA_IN_SEND] = "send",
        [GDA_IN_RECV] = "recv",
    };
    return site < GDA_SITES ? names[site] : NULL;
}

const char *gda_dispute_name(unsigned dispute)
{
    static const char *const names[GDA_DISPUTES] = {
        [GDA_ON_NOTHING] = "call",    [GDA_ON_COLLECTIVE] = "collective",
        [GDA_ON_COUNT] = "count",     [GDA_ON_TYPE] = "type",
        [GDA_ON_OP] = "operation",    [GDA_ON_ROOT] = "root",
        [GDA_ON_OPTIONS] = "options", [GDA_ON_ROOM] = "room in the receive buffer",
    };
    return dispute < GDA_DISPUTES ? names[dispute] : NULL;
}
