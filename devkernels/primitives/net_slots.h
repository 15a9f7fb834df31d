/*
 * Staging slots between teams. A slot holds a header that says which call it is for, and a chunk.
 *
 * In every step two ranks that talk at all send a slot each way and wait for the other's. So a rank
 * that has finished a step knows that its slots were read, and none needs a credit or a flush
 * before it is used again.
 */
#pragma once

#include "devkernels/primitives/header.h"

/* Makes one copy for each rank. `list` is a statement that lists the copy for `rank` as `entry`. */
#define GDA_COPY_FOR_EACH_RANK(call, list)                                                         \
    GDA_NO_UNROLL                                                                                  \
    for (int batch = 0; batch < (call)->common.comm.size; batch += GDA_MAX_TEAM) {                 \
        int entries = (int)gda_min((uint64_t)((call)->common.comm.size - batch), GDA_MAX_TEAM);    \
        GDA_EACH_ENTRY (entry, entries) {                                                          \
            int rank = batch + entry;                                                              \
            list;                                                                                  \
        }                                                                                          \
        gda_block_copy(entries, gda_whole_work());                                                 \
    }

/* Outlined code reads kernel arguments slowly, so this copies them to shared memory. */
GDA_DEVICE const struct gda_large_call *gda_call_in_smem(const struct gda_large_call *call)
{
    if (!GDA_SLOW_ARGUMENTS)
        return call;
    struct gda_large_call *copy = &gda_smem()->large.call;
    GDA_EACH_ENTRY (word, (int)(sizeof *call / sizeof(gda_any_word)))
        ((gda_any_word *)copy)[word] = ((const gda_any_word *)call)[word];
    gda_sync(gda_block());
    return copy;
}

/* Leaves in shared memory what the code between teams needs at every depth. */
GDA_DEVICE void gda_inter_team_begin(const struct gda_large_call *call, unsigned block)
{
    struct gda_peer_pointers send = gda_pointers_now(call->send);

    if (gda_block().rank == 0) {
        gda_smem()->large.block = block;
        gda_smem()->large.send = send;
    }
    gda_sync(gda_block());
}

GDA_DEVICE unsigned gda_own_block(void)
{
    return gda_smem()->large.block;
}

GDA_DEVICE char *gda_staged_result(const struct gda_large_call *call, int member)
{
    return gda_block_staging(call, gda_own_block(),
                             gda_member_of(&call->common.comm, member).control);
}

GDA_DEVICE char *gda_staged_input(const struct gda_large_call *call, int member, int rank)
{
    return gda_staged_result(call, member) + (uint64_t)(rank + 1) * call->staging.chunk;
}

struct gda_slot_header {
    uint64_t signature, count, sequence;
    uint64_t bytes, max_bytes; /* of an all-to-all-v, as in struct gda_part_range */
};

/* Slots are named by their offset in the net window, which is the same on all ranks. */
GDA_DEVICE uint64_t gda_hierarchical_slot(const struct gda_staging *staging, int index)
{
    return gda_own_block() * staging->inter_bytes +
           (uint64_t)index * (GDA_SLOT_HEAD + staging->chunk);
}

GDA_DEVICE uint64_t gda_pairwise_slot(const struct gda_staging *staging, int index)
{
    return gda_hierarchical_slot(staging, 1 + staging->teams + 2 * staging->slots) +
           (uint64_t)index * (GDA_SLOT_HEAD + staging->all_to_all_chunk);
}

GDA_DEVICE struct gda_slot_header *gda_slot_header_of(const struct gda_large_call *call,
                                                      uint64_t slot)
{
    return (struct gda_slot_header *)(call->staging.net_window.base + slot);
}

GDA_DEVICE char *gda_slot_data(const struct gda_large_call *call, uint64_t slot)
{
    return call->staging.net_window.base + slot + GDA_SLOT_HEAD;
}

/* One lane's work. */
GDA_DEVICE void gda_slot_write_header(const struct gda_large_call *call,
                                      const struct gda_call_state *state, uint64_t slot)
{
    struct gda_slot_header *header = gda_slot_header_of(call, slot);

    header->signature = call->common.signature;
    header->count = call->count;
    header->sequence = state->sequence + 1;
}

/* A large chunk is split into stripes. Blocks start on different channels, and go on from there. */
GDA_DEVICE uint32_t gda_stripes(const gda_dev_comm *comm, uint64_t bytes)
{
    uint32_t stripes = (uint32_t)gda_min(bytes / GDA_STRIPE_BYTES, comm->channels);
    return stripes ? stripes : 1;
}

GDA_DEVICE unsigned gda_stripe_channel(const gda_dev_comm *comm, uint32_t stripe)
{
    return (gda_own_block() + stripe * gda_block_count()) % comm->channels;
}

GDA_DEVICE gda_status gda_slot_outcome(const struct gda_common *call, int peer, gda_status status)
{
    if (GDA_LIKELY(status == GDA_OK))
        return status;
    return gda_group_status(gda_block(),
                            gda_raise(&call->comm, GDA_FAULT(status, call->func, GDA_MISMATCH_NONE,
                                                             call->comm.rank, peer)));
}

/* Puts the slot `from`, with `bytes` of its chunk, in the peer's slot `to`. */
GDA_OUTLINED gda_status gda_slot_send(const struct gda_large_call *call, int peer, uint64_t to,
                                      uint64_t from, uint64_t bytes)
{
    const gda_dev_comm *comm = &call->common.comm;
    uint32_t stripes = gda_stripes(comm, bytes), each = (uint32_t)bytes / stripes / 256 * 256;

    gda_sync(gda_block());
    gda_status status = gda_group_status(gda_block(), gda_block_fault(comm));
    GDA_NO_UNROLL
    for (uint32_t stripe = 0; status == GDA_OK && stripe < stripes; stripe++) {
        uint64_t at = (uint64_t)stripe * each;
        status = gda_put_signal(
            gda_block(),
            gda_channel_private(gda_channel_to(comm, peer, gda_stripe_channel(comm, stripe))),
            gda_at(call->staging.net_window, to + at), gda_at(call->staging.net_window, from + at),
            stripe + 1 < stripes ? each : GDA_SLOT_HEAD + bytes - at,
            gda_by(GDA_SIGNALS + gda_own_block(), 1), NULL);
    }
    return gda_slot_outcome(&call->common, peer, status);
}

/* A bare signal, which counts as one stripe. It may follow only once the headers have shown that
 * all teams are in the same call: a rank in another would read a slot that has yet to arrive. */
GDA_OUTLINED gda_status gda_stripe_signal(const struct gda_common *call, int peer, unsigned channel)
{
    gda_call how = {call->func == GDA_FUNC_BARRIER ? GDA_AFTER_SIGNALS : 0, NULL};

    gda_sync(gda_block());
    return gda_slot_outcome(call, peer,
                            gda_send_signal(gda_block(), gda_channel_to(&call->comm, peer, channel),
                                            gda_by(GDA_SIGNALS + gda_own_block(), 1), &how));
}

GDA_OUTLINED gda_status gda_stripe_wait(const struct gda_common *call, int peer, unsigned channel)
{
    return gda_slot_outcome(
        call, peer,
        gda_wait(gda_block(), gda_channel_private(gda_channel_to(&call->comm, peer, channel)),
                 gda_next(GDA_SIGNALS + gda_own_block(), 1), GDA_DEFAULT_TIMEOUT));
}

/* Follows the user's puts to other teams with a signal on every channel, and waits for theirs. */
GDA_DEVICE gda_status gda_await_puts(const struct gda_large_call *call)
{
    const gda_dev_comm *comm = &call->common.comm;
    uint32_t endpoints = (uint32_t)comm->size * comm->channels;
    gda_status status = GDA_OK;

    GDA_NO_UNROLL
    for (uint32_t i = 0; status == GDA_OK && i < 2 * endpoints; i++) {
        int peer = (int)(i % endpoints / comm->channels);
        if (call->staging.routes[peer].member < 0)
            status = i < endpoints ? gda_stripe_signal(&call->common, peer, i % comm->channels)
                                   : gda_stripe_wait(&call->common, peer, i % comm->channels);
    }
    return status;
}

/* Waits for the peer's next header, which is to arrive in `slot`. */
GDA_DEVICE gda_status gda_slot_open(const struct gda_large_call *call,
                                    const struct gda_call_state *state, int peer, uint64_t slot)
{
    gda_status status =
        gda_stripe_wait(&call->common, peer, gda_stripe_channel(&call->common.comm, 0));

    if (status == GDA_OK && state->group.rank == 0) {
        struct gda_slot_header header = *gda_slot_header_of(call, slot);
        /* Another kind of collective has written another slot, and this one is stale. */
        if (header.sequence != state->sequence + 1)
            status = gda_raise_mismatch(&call->common, peer, GDA_MISMATCH_COLLECTIVE);
        else if (header.signature != call->common.signature || header.count != call->count)
            status = gda_raise_mismatch(
                &call->common, peer,
                gda_signature_mismatch(call->common.signature, header.signature));
    }
    return gda_group_status(state->group, status);
}

/* Waits for the rest of a slot whose header has arrived. */
GDA_DEVICE gda_status gda_slot_finish(const struct gda_large_call *call, int peer, uint64_t bytes)
{
    const gda_dev_comm *comm = &call->common.comm;
    gda_status status = GDA_OK;

    GDA_NO_UNROLL
    for (uint32_t stripe = 1; status == GDA_OK && stripe < gda_stripes(comm, bytes); stripe++)
        status = gda_stripe_wait(&call->common, peer, gda_stripe_channel(comm, stripe));
    return status;
}

GDA_DEVICE gda_status gda_slot_wait(const struct gda_large_call *call,
                                    const struct gda_call_state *state, int peer, uint64_t slot,
                                    uint64_t bytes)
{
    gda_status status = gda_slot_open(call, state, peer, slot);
    return status == GDA_OK ? gda_slot_finish(call, peer, bytes) : status;
}
