/*
 * Messages between the blocks of different teams, and the FIFO of slots that they fill.
 *
 * A lane serves each neighbour. A block takes its slots in turn, from one call to the next. When it
 * has finished with one, it waits for its neighbours' credits for the one before, and sends its
 * own. So a credit says that a chunk has arrived, and that all which the block sent of the chunk
 * before has arrived too. Only then may that one's slot be written: a writer on one level cannot
 * tell otherwise that the NIC has read what is going to another.
 *
 * A call of one small chunk needs no credits. No rank ends a call before all have begun it, so none
 * gets two calls ahead, and such calls alternate between two slots of their own.
 */
#pragma once

#include "devkernels/primitives/header.h"

/* Makes `count` copies. `list` is a statement that lists the copy `item` as `entry`. */
#define GDA_COPY_EACH(item, count, list)                                                           \
    GDA_NO_UNROLL                                                                                  \
    for (int copied = 0; copied < (int)(count); copied += GDA_MAX_TEAM) {                          \
        int entries = (int)gda_min((uint64_t)((int)(count) - copied), GDA_MAX_TEAM);               \
        GDA_EACH_ENTRY (entry, entries) {                                                          \
            int item = copied + entry;                                                             \
            list;                                                                                  \
        }                                                                                          \
        gda_block_copy(entries, gda_whole_work());                                                 \
    }

/* Begins a call, and leaves in shared memory what the code between teams needs at every depth.
 * That includes the arguments, where outlined code reads those slowly. */
GDA_DEVICE const struct gda_inter_call *gda_inter_team_begin(const struct gda_inter_call *call,
                                                             struct gda_call_state *state)
{
    struct gda_large_smem *large = &gda_smem()->large;
    const gda_dev_comm *comm = &call->large.common.comm;
    struct gda_peer_pointers send = gda_pointers_now(call->large.send);

    GDA_EACH_ENTRY (member, comm->members)
        large->net_bases[member] = (char *)gda_peer_pointer(
            gda_channel_to(comm, gda_member_of(comm, member).rank, 0), gda_at(call->window, 0), 0);
    if (GDA_SLOW_ARGUMENTS) {
        GDA_EACH_ENTRY (word, (int)(sizeof *call / sizeof(gda_any_word)))
            ((gda_any_word *)&large->call)[word] = ((const gda_any_word *)call)[word];
        call = &large->call;
    }
    if (state->group.rank == 0) {
        large->block = state->block;
        large->send = send;
    }
    gda_sync(state->group);
    *state = gda_call_begin(&call->large.common, state->block);
    return call;
}

/* A team of one has nobody to wait for. The count still picks the staging's half. */
GDA_DEVICE gda_status gda_inter_team_barrier(struct gda_call_state *state,
                                             enum gda_barrier_order order)
{
    if (state->call->comm.members > 1)
        return gda_team_barrier(state, order);
    state->barriers++;
    return GDA_OK;
}

GDA_DEVICE unsigned gda_own_block(void)
{
    return gda_smem()->large.block;
}

/* A block has one signal on each channel, which holds these counts side by side. Less what has been
 * consumed, each is too small to reach the next. */
enum gda_arrival {
    GDA_SENT_UP = GDA_UP,
    GDA_SENT_DOWN = GDA_DOWN,
    GDA_CREDIT,
    GDA_PUTS_DONE,
};

#define GDA_ARRIVAL_BITS 16
#define GDA_ONE_ARRIVAL(kind) (UINT64_C(1) << GDA_ARRIVAL_BITS * (kind))

/* The rest, up to gda_hop_exchange, are one lane's work. Successive turns take successive channels.
 */
GDA_DEVICE gda_channel gda_fifo_channel(const gda_dev_comm *comm, int peer, uint32_t turn)
{
    return gda_channel_to(comm, peer, (gda_own_block() + turn) % comm->channels);
}

GDA_DEVICE gda_status gda_fifo_outcome(const struct gda_common *call, int peer, gda_status status)
{
    if (GDA_LIKELY(status == GDA_OK))
        return status;
    return gda_raise(&call->comm,
                     GDA_FAULT(status, call->func, GDA_MISMATCH_NONE, call->comm.rank, peer));
}

GDA_OUTLINED gda_status gda_fifo_post(const struct gda_common *call, int peer, uint32_t turn,
                                      const struct gda_trigger *trigger)
{
    gda_channel channel = gda_fifo_channel(&call->comm, peer, turn);

    return gda_fifo_outcome(call, peer,
                            channel.status == GDA_OK
                                ? gda_net_post(channel, *trigger, GDA_OWN_PATH, NULL)
                                : channel.status);
}

GDA_DEVICE struct gda_trigger gda_fifo_trigger(enum gda_opcode opcode, enum gda_arrival kind)
{
    struct gda_trigger trigger = gda_trigger_of(opcode, NULL);

    trigger.signal = GDA_SIGNALS + gda_own_block();
    trigger.operand = GDA_ONE_ARRIVAL(kind);
    return trigger;
}

GDA_DEVICE gda_status gda_fifo_signal(const struct gda_common *call, int peer, uint32_t turn,
                                      enum gda_arrival kind)
{
    struct gda_trigger trigger = gda_fifo_trigger(GDA_DO_SIGNAL, kind);

    trigger.flags = kind == GDA_PUTS_DONE ? GDA_AFTER_SIGNALS : 0;
    return gda_fifo_post(call, peer, turn, &trigger);
}

GDA_DEVICE bool gda_has_arrived(gda_channel channel, enum gda_arrival kind)
{
    unsigned signal = GDA_SIGNALS + gda_own_block();
    uint64_t one = GDA_ONE_ARRIVAL(kind);

    return (gda_arch_load(channel.signals_in + signal) - gda_arch_load(channel.consumed + signal)) &
           ((one << GDA_ARRIVAL_BITS) - one);
}

GDA_OUTLINED gda_status gda_fifo_wait(const struct gda_common *call, int peer, uint32_t turn,
                                      enum gda_arrival kind)
{
    gda_channel channel = gda_fifo_channel(&call->comm, peer, turn);
    unsigned signal = GDA_SIGNALS + gda_own_block();
    struct gda_spin spin = {0, 0};
    gda_status status = channel.status;

    if (status != GDA_OK)
        return gda_fifo_outcome(call, peer, status);
    uint64_t consumed = gda_arch_load(channel.consumed + signal);
    while (status == GDA_OK && !gda_has_arrived(channel, kind))
        status = gda_spin_again(&spin, channel.wait, GDA_DEFAULT_TIMEOUT);
    /* Pairs with the release in gda_deliver_signal. */
    gda_observe(channel.signals_in + signal);
    gda_arch_store(channel.consumed + signal, consumed + GDA_ONE_ARRIVAL(kind));
    if (status == GDA_OK && channel.path == GDA_PATH_DIRECT && kind != GDA_CREDIT)
        status = gda_net_flush_gpu(channel);
    return gda_fifo_outcome(call, peer, status);
}

/*
 * A lane with several entries waits for their ranks in turn, and a later one may have gone while an
 * earlier has yet to begin the call. So this comes first, and ends when the entry `first` is no
 * longer late, or a late one has gone. The last two are expressions of `entry`.
 */
#define GDA_WATCH_ENTRIES(status, call, first, count, entry, peer, is_late)                        \
    for (struct gda_spin spin = {0, 0}; (call)->comm.independent && (status) == GDA_OK &&          \
                                        (first) + (int)gda_block().size < (count);) {              \
        int awaited = -1, end = gda_looks_for_gone(spin.spins + 1) ? (count) : (first) + 1;        \
        GDA_NO_UNROLL                                                                              \
        for (int entry = first; (entry) < end && ((entry) == (first) || awaited >= 0);             \
             (entry) += (int)gda_block().size)                                                     \
            if ((peer) >= 0 &&                                                                     \
                ((entry) == (first) ||                                                             \
                 gda_rank_has_gone((call)->comm.wait.host_abort_flag, (uint32_t)(peer))) &&        \
                (is_late))                                                                         \
                awaited = peer;                                                                    \
        if (awaited < 0)                                                                           \
            break;                                                                                 \
        (status) = gda_fifo_outcome(                                                               \
            call, awaited,                                                                         \
            gda_spin_again(&spin, gda_wait_for((call)->comm.wait, awaited), GDA_DEFAULT_TIMEOUT)); \
    }

GDA_DEVICE uint64_t gda_in_net_window(const struct gda_inter_call *call, uint64_t offset)
{
    return GDA_ADDRESS(call->window.number, offset);
}

/* A message's stripes lie evenly apart, so that the next turn's fall between them. */
GDA_DEVICE uint32_t gda_stripe_turn(const struct gda_common *call, uint32_t turn, uint32_t stripe,
                                    uint32_t stripes)
{
    return stripe ? turn + stripe * call->comm.channels / stripes : turn;
}

/* Puts a range, from one GDA_ADDRESS to another. An empty one is a bare signal. */
GDA_DEVICE gda_status gda_fifo_send(const struct gda_inter_call *call, int peer, uint32_t turn,
                                    enum gda_arrival kind, uint64_t to, struct gda_byte_range from)
{
    uint32_t stripes = gda_stripes(from.bytes, call->large.common.comm.channels);
    uint64_t each = gda_stripe_bytes(from.bytes, stripes);
    struct gda_trigger trigger =
        gda_fifo_trigger(from.bytes ? GDA_DO_PUT_SIGNAL : GDA_DO_SIGNAL, kind);
    gda_status status = GDA_OK;

    GDA_NO_UNROLL
    for (uint32_t stripe = 0; status == GDA_OK && stripe < stripes; stripe++) {
        uint64_t at = stripe * each;
        trigger.to = to + at;
        trigger.from = from.at + at;
        trigger.bytes = stripe + 1 < stripes ? each : from.bytes - at;
        status =
            gda_fifo_post(&call->large.common, peer,
                          gda_stripe_turn(&call->large.common, turn, stripe, stripes), &trigger);
    }
    return status;
}

/* Waits for a message's stripes, from the `first` on. */
GDA_DEVICE gda_status gda_fifo_receive(const struct gda_common *call, int peer, uint32_t turn,
                                       enum gda_arrival kind, uint64_t bytes, uint32_t first)
{
    uint32_t stripes = gda_stripes(bytes, call->comm.channels);
    gda_status status = GDA_OK;

    GDA_NO_UNROLL
    for (uint32_t stripe = first; status == GDA_OK && stripe < stripes; stripe++)
        status = gda_fifo_wait(call, peer, gda_stripe_turn(call, turn, stripe, stripes), kind);
    return status;
}

/* Where a chunk's messages and signatures lie in the net window, which is the same on all ranks. */
struct gda_places {
    uint64_t slot, signatures;
};

/* A barrier compares signatures in two rounds. Another call's second has the outputs' addresses. */
GDA_DEVICE uint64_t gda_signatures_at(const struct gda_inter_call *call,
                                      const struct gda_call_state *state, unsigned round)
{
    return (GDA_SIGNATURE_SETS * state->block + 2 * (state->sequence % 2) + round) *
           call->signature_set_bytes;
}

GDA_DEVICE uint64_t gda_signature_at(const struct gda_level *group, struct gda_places places,
                                     int position)
{
    return places.signatures + (uint64_t)(group->first + (uint32_t)position) * GDA_SIGNATURE_BYTES;
}

/* A count that the signature has no room for follows it. */
GDA_DEVICE unsigned gda_signature_packets(const struct gda_inter_call *call)
{
    return call->large.count < GDA_SIGNATURE_MAX_COUNT ? 1 : 2;
}

/* Packets order nothing, so a signal must follow on the block's first channel: the data's, or a
 * bare one. Its release lets the peer reuse what this rank read in earlier calls. */
GDA_DEVICE gda_status gda_word_send(const struct gda_inter_call *call, int peer, uint64_t to,
                                    uint64_t word)
{
    struct gda_trigger trigger = gda_trigger_of(GDA_DO_PACKET, NULL);

    trigger.flags = GDA_DEFER;
    trigger.bytes = 1; /* the packet's flag */
    trigger.to = gda_in_net_window(call, to);
    trigger.operand = word;
    return gda_fifo_post(&call->large.common, peer, 0, &trigger);
}

GDA_DEVICE bool gda_has_word(const struct gda_inter_call *call, uint64_t at)
{
    return gda_packet_has(gda_arch_load_pair((uint64_t *)(call->window.base + at)), 1);
}

GDA_DEVICE gda_status gda_word_wait(const struct gda_inter_call *call, int peer, uint64_t at,
                                    uint64_t *word)
{
    const struct gda_common *common = &call->large.common;
    uint64_t *words = (uint64_t *)(call->window.base + at);
    struct gda_spin spin = {0, 0};
    struct gda_pair packet;

    while (!gda_packet_has(packet = gda_arch_load_pair(words), 1)) {
        gda_status status =
            gda_spin_again(&spin, gda_wait_for(common->comm.wait, peer), GDA_DEFAULT_TIMEOUT);
        if (status != GDA_OK)
            return gda_fifo_outcome(common, peer, status);
    }
    /* Pairs with the release in gda_deliver_packet, which the clearing must follow. */
    gda_observe(words + 1);
    *word = gda_packet_data(packet);
    return GDA_OK;
}

/* For the call after the next. */
GDA_DEVICE void gda_word_clear(const struct gda_inter_call *call, uint64_t at)
{
    struct gda_pair cleared = {0, 0};
    gda_arch_store_pair((uint64_t *)(call->window.base + at), cleared);
}

GDA_DEVICE gda_status gda_signature_send(const struct gda_inter_call *call, int peer, uint64_t to)
{
    gda_status status = GDA_OK;

    GDA_NO_UNROLL
    for (unsigned i = 0; status == GDA_OK && i < gda_signature_packets(call); i++)
        status = gda_word_send(call, peer, to + 16 * i,
                               i ? call->large.count : call->large.common.signature);
    return status;
}

GDA_DEVICE gda_status gda_signature_check(const struct gda_inter_call *call, int peer, uint64_t at)
{
    const struct gda_common *common = &call->large.common;

    GDA_NO_UNROLL
    for (unsigned i = 0; i < gda_signature_packets(call); i++) {
        uint64_t theirs = 0;
        gda_status status = gda_word_wait(call, peer, at + 16 * i, &theirs);
        if (status != GDA_OK)
            return status;
        gda_word_clear(call, at + 16 * i);
        if (theirs != (i ? call->large.count : common->signature))
            return gda_raise_mismatch(common, peer,
                                      i ? GDA_MISMATCH_COUNT
                                        : gda_signature_mismatch(common->signature, theirs));
    }
    return GDA_OK;
}

GDA_DEVICE bool gda_is_in_outputs(const struct gda_schedule *schedule, struct gda_rail_chunk chunk)
{
    return schedule->uses_outputs && chunk.index >= schedule->slots;
}

/* Where in a slot the rank puts the partial result that it brings to a level, given its place in
 * the rail's buffer. In a single trip that is before the inboxes, since the result would overwrite
 * what is still being sent, and so it is with relays. */
GDA_DEVICE uint64_t gda_partial_at(const struct gda_schedule *schedule, int level, uint64_t at)
{
    if (level > schedule->top)
        return at;
    if (gda_is_one_trip(schedule, level) || schedule->levels[level].relays_data)
        return schedule->levels[level].inbox_at - (schedule->levels[level].part << schedule->wide);
    return schedule->partials_at + (at << schedule->wide);
}

enum gda_side {
    GDA_INCOMING,
    GDA_OUTGOING,
};

/* A rank keeps its parent's signature in its own place. */
GDA_DEVICE uint64_t gda_hop_signature_at(const struct gda_schedule *schedule, struct gda_hop hop,
                                         struct gda_places places, int from, int to)
{
    bool by_sender = hop.direction == GDA_UP || (schedule->all_sign && hop.level == schedule->top);
    return gda_signature_at(&schedule->levels[hop.level], places, by_sender ? from : to);
}

/* Whether a position's signature is due, and has not come. */
GDA_DEVICE bool gda_hop_is_late(const struct gda_inter_call *call, struct gda_hop hop,
                                struct gda_rail_chunk chunk, struct gda_places places, int from)
{
    const struct gda_schedule *schedule = &call->schedule;
    const struct gda_level *group = &schedule->levels[hop.level];
    bool has_data = gda_message_of(schedule, hop, chunk, from, group->position).bytes;

    return gda_sends_signature(schedule, hop, chunk, from, group->position, has_data) &&
           !gda_has_word(call, gda_hop_signature_at(schedule, hop, places, from, group->position));
}

/* One lane's message to or from a position. A neighbour's signature is checked first, since one
 * that disagrees may send nothing more. */
GDA_DEVICE gda_status gda_hop_with(const struct gda_inter_call *call, struct gda_hop hop,
                                   struct gda_rail_chunk chunk, struct gda_places places,
                                   enum gda_side side, int other)
{
    const struct gda_schedule *schedule = &call->schedule;
    const struct gda_level *group = &schedule->levels[hop.level];
    bool sends = side == GDA_OUTGOING, up = hop.direction == GDA_UP;
    int peer = call->neighbours[group->first + (uint32_t)other];
    int from = sends ? group->position : other, to = sends ? other : group->position;
    struct gda_byte_range range = gda_message_of(schedule, hop, chunk, from, to);
    uint64_t signature_at = gda_hop_signature_at(schedule, hop, places, from, to);
    bool to_inbox = !schedule->agrees_first && (up || schedule->func == GDA_FUNC_ALL_GATHER);
    uint64_t target = to_inbox ? gda_inbox_at(schedule, hop.level, from, to) : range.at;
    enum gda_arrival kind = (enum gda_arrival)hop.direction;
    gda_status status = GDA_OK;

    if (gda_sends_signature(schedule, hop, chunk, from, to, range.bytes))
        status = sends ? gda_signature_send(call, peer, signature_at)
                       : gda_signature_check(call, peer, signature_at);
    else if (!range.bytes)
        return GDA_OK;
    if (status != GDA_OK)
        return status;
    if (up && gda_reduces(schedule)) {
        range.at = gda_partial_at(schedule, hop.level, range.at);
        range.bytes <<= schedule->wide;
    }
    uint64_t output = 0,
             in_output = chunk.at + (uint64_t)schedule->rail * schedule->span + range.at;
    if (gda_is_in_outputs(schedule, chunk) && gda_has_slices(schedule)) {
        in_output =
            (uint64_t)(sends ? call->large.common.comm.rank : peer) * schedule->bytes + chunk.at;
        range.bytes = gda_clip(schedule->bytes, chunk.at, range.bytes);
    }
    if (!sends)
        return gda_fifo_receive(&call->large.common, peer, chunk.index, kind, range.bytes, 0);
    range.at = gda_in_net_window(call, places.slot + range.at);
    if (gda_is_in_outputs(schedule, chunk)) {
        range.at = call->output ? call->output + in_output : range.at;
        status = gda_word_wait(call, peer,
                               gda_signature_at(group, places, other) + call->signature_set_bytes,
                               &output);
    }
    target = output ? output + in_output : gda_in_net_window(call, places.slot + target);
    return status == GDA_OK ? gda_fifo_send(call, peer, chunk.index, kind, target, range) : status;
}

/* Sends a chunk's messages of one hop, or waits for them. It follows a sync, and the release in the
 * posting of each covers the whole block's writes. */
GDA_OUTLINED gda_status gda_hop_exchange(const struct gda_inter_call *call, int number,
                                         struct gda_rail_chunk chunk, struct gda_places places,
                                         enum gda_side side)
{
    struct gda_hop hop = gda_hop_at(&call->schedule, number);
    const struct gda_level *group = &call->schedule.levels[hop.level];
    bool up = hop.direction == GDA_UP;
    /* Both sides of the leaves' half come before the sending going up, and after the wait down. */
    int parts = gda_has_leaves(&call->schedule, hop, chunk) && up == (side == GDA_OUTGOING) ? 3 : 1;
    gda_status status = GDA_OK;

    GDA_NO_UNROLL
    for (int part = 0; status == GDA_OK && part < parts; part++) {
        hop.to_leaves = part != (up ? parts - 1 : 0);
        enum gda_side own = (enum gda_side)(side ^ part % 2);
        GDA_EACH_ENTRY (entry, status == GDA_OK ? group->size : 0) {
            int other = own == GDA_OUTGOING ? gda_position_in_turn(group, entry) : entry;
            if (other == group->position)
                continue;
            GDA_WATCH_ENTRIES(
                status, &call->common, entry, own == GDA_INCOMING && chunk.signs ? group->size : 0,
                from, call->neighbours[group->first + (uint32_t)from],
                from != group->position && gda_hop_is_late(call, hop, chunk, places, from))
            if (status == GDA_OK)
                status = gda_hop_with(call, hop, chunk, places, own, other);
        }
        status = gda_group_status(gda_block(), status);
    }
    return status;
}

/* Compares all teams' signatures, with no data. The other members learn the outcome from the next
 * team barrier. */
GDA_DEVICE gda_status gda_teams_agree(const struct gda_inter_call *call,
                                      const struct gda_call_state *state, unsigned round)
{
    struct gda_rail_chunk nothing = {0, 0, 0, 0, true};
    struct gda_places places = {0, gda_signatures_at(call, state, round)};
    gda_status status = GDA_OK;

    GDA_NO_UNROLL
    for (int hop = 0; status == GDA_OK && hop < gda_hops(&call->schedule); hop++) {
        status = gda_hop_exchange(call, hop, nothing, places, GDA_OUTGOING);
        if (status == GDA_OK)
            status = gda_hop_exchange(call, hop, nothing, places, GDA_INCOMING);
    }
    return status;
}

enum gda_neighbour_step {
    GDA_SEND_CREDITS,
    GDA_AWAIT_CREDITS,
    GDA_SEND_OUTPUT,
    GDA_RELEASE_OUTPUT,
};

/* The program may write its output once all that was sent from it has arrived, which the credits
 * for the last chunk say. The next call takes those credits again. */
GDA_DEVICE gda_status gda_output_release(const struct gda_inter_call *call, int peer, uint64_t at)
{
    const struct gda_common *common = &call->large.common;
    uint64_t *consumed =
        gda_fifo_channel(&common->comm, peer, 0).consumed + GDA_SIGNALS + gda_own_block();
    uint64_t before = gda_arch_load(consumed), address;
    gda_status status = gda_word_wait(call, peer, at, &address);

    gda_word_clear(call, at);
    if (status == GDA_OK && call->output)
        status = gda_fifo_wait(common, peer, 0, GDA_CREDIT);
    gda_arch_store(consumed, before);
    return status;
}

/* With the neighbours of every level. */
GDA_OUTLINED gda_status gda_neighbours_step(const struct gda_inter_call *call,
                                            const struct gda_call_state *state,
                                            enum gda_neighbour_step step)
{
    const struct gda_common *common = &call->large.common;
    struct gda_places outputs = {0, gda_signatures_at(call, state, 1)};
    gda_status status = GDA_OK;

    GDA_NO_UNROLL
    for (int level = 0; level <= call->schedule.top; level++) {
        const struct gda_level *group = &call->schedule.levels[level];
        GDA_EACH_ENTRY (entry, status == GDA_OK ? group->size - 1 : 0) {
            int other = gda_position_in_turn(group, entry);
            int peer = call->neighbours[group->first + (uint32_t)other];
            if (step == GDA_SEND_CREDITS)
                status = gda_fifo_signal(common, peer, 0, GDA_CREDIT);
            else if (step == GDA_AWAIT_CREDITS)
                status = gda_fifo_wait(common, peer, 0, GDA_CREDIT);
            else if (step == GDA_SEND_OUTPUT)
                status = gda_word_send(
                    call, peer, gda_signature_at(group, outputs, group->position), call->output);
            else
                status = gda_output_release(call, peer, gda_signature_at(group, outputs, other));
        }
    }
    return gda_group_status(gda_block(), status);
}
