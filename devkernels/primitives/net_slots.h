/*
 * What teams send each other: a head that says which call it is for, and a chunk.
 *
 * In every step two ranks that talk at all send a letter each way and wait for the other's. So a
 * rank that has finished a step knows that its letters were read, and no slot needs a credit or a
 * flush before it is used again.
 */
#ifndef DEVKERNELS_PRIMITIVES_NET_SLOTS_H
#define DEVKERNELS_PRIMITIVES_NET_SLOTS_H

#include "devkernels/primitives/header.h"

struct gda_letter {
    uint64_t signature, count, round;
    uint64_t bytes, most; /* of an all-to-all-v, as in struct gda_arrival */
};

/* Letters are named by their offset in the far window, which is the same on all ranks. */
GDA_DEVICE uint64_t gda_flow_letter(const struct gda_staging *staging, int index)
{
    return gda_block_index() * staging->far_bytes +
           (uint64_t)index * (GDA_LETTER_HEAD + staging->chunk);
}

GDA_DEVICE uint64_t gda_exchange_letter(const struct gda_staging *staging, int index)
{
    return gda_flow_letter(staging, 1 + staging->teams + 2 * staging->slots) +
           (uint64_t)index * (GDA_LETTER_HEAD + staging->exchange_chunk);
}

GDA_DEVICE struct gda_letter *gda_letter_head(const struct gda_large_call *call, uint64_t letter)
{
    return (struct gda_letter *)(call->staging.far.base + letter);
}

GDA_DEVICE char *gda_letter_body(const struct gda_large_call *call, uint64_t letter)
{
    return call->staging.far.base + letter + GDA_LETTER_HEAD;
}

/* One lane's work. */
GDA_DEVICE void gda_letter_sign(const struct gda_large_call *call, const struct gda_round *round,
                                uint64_t letter)
{
    struct gda_letter *head = gda_letter_head(call, letter);

    head->signature = call->common.signature;
    head->count = call->count;
    head->round = round->before + 1;
}

/* A large letter is cut into stripes. Blocks start on different channels, and go on from there. */
GDA_DEVICE uint32_t gda_stripes(const gda_dev_comm *comm, uint64_t bytes)
{
    uint32_t stripes = (uint32_t)gda_least(bytes / GDA_STRIPE_BYTES, comm->channels);
    return stripes ? stripes : 1;
}

GDA_DEVICE unsigned gda_stripe_channel(const gda_dev_comm *comm, uint32_t stripe)
{
    return (gda_block_index() + stripe * gda_block_count()) % comm->channels;
}

GDA_DEVICE gda_status gda_letter_outcome(const struct gda_common *call, int peer, gda_status status)
{
    if (GDA_LIKELY(status == GDA_OK))
        return status;
    return gda_agree(gda_block(),
                     gda_raise(&call->comm, GDA_FAULT(status, call->site, GDA_ON_NOTHING,
                                                      call->comm.rank, peer)));
}

/* Puts the letter `from`, with `bytes` of body, in the peer's slot `to`. */
GDA_OUTLINED gda_status gda_letter_send(const struct gda_large_call *call, int peer, uint64_t to,
                                        uint64_t from, uint64_t bytes)
{
    const gda_dev_comm *comm = &call->common.comm;
    uint32_t stripes = gda_stripes(comm, bytes), each = (uint32_t)bytes / stripes / 256 * 256;

    gda_sync(gda_block());
    gda_status status = gda_agree(gda_block(), gda_block_fault(comm));
    GDA_NO_UNROLL
    for (uint32_t stripe = 0; status == GDA_OK && stripe < stripes; stripe++) {
        uint64_t at = (uint64_t)stripe * each;
        status = gda_put_signal(
            gda_block(),
            gda_channel_private(gda_channel_to(comm, peer, gda_stripe_channel(comm, stripe))),
            gda_at(call->staging.far, to + at), gda_at(call->staging.far, from + at),
            stripe + 1 < stripes ? each : GDA_LETTER_HEAD + bytes - at,
            gda_by(GDA_SIGNALS + gda_block_index(), 1), NULL);
    }
    return gda_letter_outcome(&call->common, peer, status);
}

/*
 * A bare signal, which counts as one stripe of a letter. It may follow only once letters have shown
 * that all teams are in the same call: another would open a letter that has yet to land.
 */
GDA_OUTLINED gda_status gda_stripe_signal(const struct gda_common *call, int peer, unsigned channel)
{
    gda_call how = {call->site == GDA_IN_BARRIER ? GDA_AFTER_SIGNALS : 0, NULL};

    gda_sync(gda_block());
    return gda_letter_outcome(call, peer,
                              gda_send_signal(gda_block(),
                                              gda_channel_to(&call->comm, peer, channel),
                                              gda_by(GDA_SIGNALS + gda_block_index(), 1), &how));
}

GDA_OUTLINED gda_status gda_stripe_wait(const struct gda_common *call, int peer, unsigned channel)
{
    return gda_letter_outcome(
        call, peer,
        gda_wait(gda_block(), gda_channel_private(gda_channel_to(&call->comm, peer, channel)),
                 gda_next(GDA_SIGNALS + gda_block_index(), 1), GDA_DEFAULT_TIMEOUT));
}

/* Follows the user's puts to other teams with a signal on every channel, and waits for theirs. */
GDA_DEVICE gda_status gda_await_puts(const struct gda_large_call *call)
{
    const gda_dev_comm *comm = &call->common.comm;
    uint32_t tracks = (uint32_t)comm->size * comm->channels;
    gda_status status = GDA_OK;

    GDA_NO_UNROLL
    for (uint32_t i = 0; status == GDA_OK && i < 2 * tracks; i++) {
        int peer = (int)(i % tracks / comm->channels);
        if (call->staging.routes[peer].member < 0)
            status = i < tracks ? gda_stripe_signal(&call->common, peer, i % comm->channels)
                                : gda_stripe_wait(&call->common, peer, i % comm->channels);
    }
    return status;
}

/* Waits for the head of the peer's next letter, which is to be in slot `letter`. */
GDA_DEVICE gda_status gda_letter_open(const struct gda_large_call *call,
                                      const struct gda_round *round, int peer, uint64_t letter)
{
    gda_status status =
        gda_stripe_wait(&call->common, peer, gda_stripe_channel(&call->common.comm, 0));

    if (status == GDA_OK && round->group.rank == 0) {
        struct gda_letter head = *gda_letter_head(call, letter);
        /* Another kind of collective has put its letter elsewhere, and this one is stale. */
        if (head.round != round->before + 1)
            status = gda_dispute(&call->common, peer, GDA_ON_COLLECTIVE);
        else if (head.signature != call->common.signature || head.count != call->count)
            status = gda_dispute(&call->common, peer,
                                 gda_difference(call->common.signature, head.signature));
    }
    return gda_agree(round->group, status);
}

/* Waits for the rest of a letter that has been opened. */
GDA_DEVICE gda_status gda_letter_finish(const struct gda_large_call *call, int peer, uint64_t bytes)
{
    const gda_dev_comm *comm = &call->common.comm;
    gda_status status = GDA_OK;

    GDA_NO_UNROLL
    for (uint32_t stripe = 1; status == GDA_OK && stripe < gda_stripes(comm, bytes); stripe++)
        status = gda_stripe_wait(&call->common, peer, gda_stripe_channel(comm, stripe));
    return status;
}

GDA_DEVICE gda_status gda_letter_wait(const struct gda_large_call *call,
                                      const struct gda_round *round, int peer, uint64_t letter,
                                      uint64_t bytes)
{
    gda_status status = gda_letter_open(call, round, peer, letter);
    return status == GDA_OK ? gda_letter_finish(call, peer, bytes) : status;
}

#endif
