/*
 * One rank's schedule for a collective between teams, and the messages that follow from it. The
 * kernels send these messages, and `gdactl plan` counts them.
 *
 * The first `rails` members of each team carry equal shares of a chunk, each in a buffer of its
 * own. Teams form groups, and groups form larger ones, up to a single group at the top level. On
 * the way up, a group cuts what its ranks hold into parts, and each part goes to its owner, who
 * takes it to the next level. On the way down, the owners return the results.
 *
 * What would all go to a large group's first rank, or come from it, passes through relays instead:
 * the signatures, and the data of a call that is too short to cut. Relays only copy.
 *
 * Data may travel with the signatures, and so to a rank that disagrees and lays out its slots
 * otherwise. Such data goes only to a level's inboxes, whose bounds no argument changes, and a rank
 * touches those only once it knows that the level's whole group agrees.
 */
#pragma once

#include <gdactl/device/arch/arch.h>

#define GDA_LEVELS 4
#define GDA_STRIPE_BYTES 32768U

/* The rank's group at one level. Its ranks differ only in their position at that level. */
struct gda_level {
    int32_t size; /* 0 where the rank owned no part at the level below */
    int32_t position;
    int32_t owners; /* the size of the level's smallest group. A rank beyond that owns no part */
    int32_t root;   /* the position that leads to the root's team, or -1 */
    int32_t fan;    /* every such position is the relay of those up to the next */
    uint32_t first; /* of its entries among the neighbours, and among the signatures */
    uint32_t part, inbox_at; /* in a slot. The room for one part before it is the rank's own */
    uint32_t pass_bit;       /* is set in the passes that serve the rank beyond the owners */
    bool signs;              /* the rank sends or checks signatures at this level */
    bool relays_data;
};

struct gda_schedule {
    struct gda_level levels[GDA_LEVELS];
    int32_t top;
    int32_t rails, rail; /* the second is the rank's place in its team */
    int32_t except;      /* a position that owns no part at the first level, or -1 */
    int32_t root_member; /* or -1, outside the root's team */
    int32_t divisor;     /* of an average, or 0 */
    /* Wide partial sums have twice the bytes, and lie behind the rail's buffer. Otherwise both of
     * these are 0, and the results replace them. */
    uint32_t wide, partials_at;
    uint8_t func;
    bool all_sign; /* at the top, every rank sends its signature to every other */
    bool one_trip; /* and its whole input too, so that nothing has to come back */
    bool has_credits;
    bool agrees_first; /* it copies with no inboxes, and so only after all the signatures */
    /* The call only copies. From the first chunk that has had a credit of this call, an output
     * that the network and the team reach takes the place of its rank's rail buffer. */
    bool uses_outputs;
    /* Shortcuts: in a team of one, a rank's partial result is its input as it is; and what a rank
     * reduces at the top is all of its output. */
    bool copies_input, reduces_to_output;
    bool is_short; /* and all of the call is one message from every rank to every other */

    uint64_t bytes;          /* of the call's count */
    uint32_t blocks, chunks; /* the second for each block */
    /* A rail's buffer has `span` bytes, in pieces. Where the call has a slice for each rank, each
     * piece is of another team's slice, and a pass of `rounds` chunks covers those slices. */
    uint32_t span, piece, pieces, rounds;
    uint32_t batch; /* the pieces that a team stages together */
    uint32_t own_pass, own_piece_at;
    uint32_t pass_bits; /* of all levels. The bits above them count members beyond the rails */
    uint32_t slots, slot_bytes;
    uint64_t slots_at;
};

enum gda_direction {
    GDA_UP,
    GDA_DOWN,
};

struct gda_hop {
    int level;
    enum gda_direction direction;
    bool to_leaves; /* or from them: it is the half of the hop between relays and their leaves */
};

/* One of a block's chunks. */
struct gda_rail_chunk {
    uint64_t at; /* in the whole buffer, or in each slice */
    uint32_t index, pass;
    uint32_t bytes; /* in this rank's rail buffer */
    bool signs;
};

struct gda_byte_range {
    uint64_t at, bytes;
};

GDA_DEVICE uint64_t gda_min(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

/* How much of `length` bytes lies in the `span` from `at` on. */
GDA_DEVICE uint64_t gda_clip(uint64_t length, uint64_t at, uint64_t span)
{
    return at < length ? gda_min(length - at, span) : 0;
}

GDA_DEVICE bool gda_has_slices(const struct gda_schedule *schedule)
{
    return schedule->func == GDA_FUNC_REDUCE_SCATTER || schedule->func == GDA_FUNC_ALL_GATHER;
}

GDA_DEVICE bool gda_reduces(const struct gda_schedule *schedule)
{
    return schedule->func == GDA_FUNC_REDUCE_SCATTER || schedule->func == GDA_FUNC_ALL_REDUCE ||
           schedule->func == GDA_FUNC_REDUCE;
}

GDA_DEVICE int gda_hops(const struct gda_schedule *schedule)
{
    return 2 * (schedule->top + 1);
}

GDA_DEVICE struct gda_hop gda_hop_at(const struct gda_schedule *schedule, int number)
{
    bool up = number <= schedule->top;
    struct gda_hop hop = {up ? number : gda_hops(schedule) - 1 - number, up ? GDA_UP : GDA_DOWN,
                          false};
    return hop;
}

GDA_DEVICE struct gda_rail_chunk gda_rail_chunk_at(const struct gda_schedule *schedule,
                                                   unsigned block, uint32_t index)
{
    uint64_t number = (uint64_t)(index % schedule->rounds) * schedule->blocks + block;
    struct gda_rail_chunk chunk = {0, index, index / schedule->rounds, 0,
                                   !index && !schedule->agrees_first};

    if (gda_has_slices(schedule)) {
        chunk.at = number * schedule->piece;
        chunk.bytes = chunk.at < schedule->bytes ? schedule->span : 0;
    } else {
        chunk.at = number * (uint32_t)schedule->rails * schedule->span;
        chunk.bytes = (uint32_t)gda_clip(
            schedule->bytes, chunk.at + (uint64_t)schedule->rail * schedule->span, schedule->span);
    }
    return chunk;
}

/* Whether a position of a group is to get results on the way down. */
GDA_DEVICE bool gda_wants_results(const struct gda_schedule *schedule, int level, int position)
{
    bool is_root = position == schedule->levels[level].root;
    return schedule->func == GDA_FUNC_REDUCE ? is_root
                                             : schedule->func != GDA_FUNC_BROADCAST || !is_root;
}

GDA_DEVICE bool gda_is_one_trip(const struct gda_schedule *schedule, int level)
{
    return schedule->one_trip && level == schedule->top;
}

/* What a position owns of the range that its group holds. */
GDA_DEVICE struct gda_byte_range gda_part_of(const struct gda_schedule *schedule, int level,
                                             uint32_t pass, struct gda_byte_range held,
                                             int position)
{
    const struct gda_level *group = &schedule->levels[level];
    int except = level ? -1 : schedule->except;
    bool owns = position < (pass & group->pass_bit ? 1 : group->owners) && position != except;
    uint64_t at = (uint64_t)(position - (except >= 0 && position > except)) * group->part;

    if (gda_is_one_trip(schedule, level)) {
        at = 0;
        owns = gda_wants_results(schedule, level, position);
    }
    struct gda_byte_range part = {held.at + at, owns ? gda_clip(held.bytes, at, group->part) : 0};
    return part;
}

/* The range of its rail buffer that the rank brings to a level. */
GDA_DEVICE struct gda_byte_range gda_held_at(const struct gda_schedule *schedule, int level,
                                             struct gda_rail_chunk chunk)
{
    struct gda_byte_range held = {0, chunk.bytes};

    GDA_NO_UNROLL
    for (int below = 0; below < level; below++)
        held = gda_part_of(schedule, below, chunk.pass, held, schedule->levels[below].position);
    return held;
}

/* Whether no message of the call takes a hop. A GPU would spend microseconds on finding that out.
 */
GDA_DEVICE bool gda_is_unused(const struct gda_schedule *schedule, int hop)
{
    return schedule->func == GDA_FUNC_ALL_GATHER ? !hop && !schedule->agrees_first
                                                 : schedule->one_trip && hop == schedule->top + 1;
}

/* Whether a hop has a half between relays and leaves. It comes first going up, and last down. */
GDA_DEVICE bool gda_has_leaves(const struct gda_schedule *schedule, struct gda_hop hop,
                               struct gda_rail_chunk chunk)
{
    return !chunk.index && schedule->levels[hop.level].fan > 1;
}

/* Whether `parent` is the next position on the way from `child` to the first, in this half. */
GDA_DEVICE bool gda_is_parent(const struct gda_level *group, struct gda_hop hop, int parent,
                              int child)
{
    int relay = group->fan > 1 ? child - child % group->fan : child;
    return hop.to_leaves ? parent == relay : child == relay && parent == 0;
}

/* The range that goes from one position of the group to another. None is sent if it is empty. */
GDA_DEVICE struct gda_byte_range gda_message_of(const struct gda_schedule *schedule,
                                                struct gda_hop hop, struct gda_rail_chunk chunk,
                                                int from, int to)
{
    const struct gda_level *group = &schedule->levels[hop.level];
    bool up = hop.direction == GDA_UP;
    int owner = up ? to : from, other = up ? from : to;
    struct gda_byte_range part = gda_part_of(schedule, hop.level, chunk.pass,
                                             gda_held_at(schedule, hop.level, chunk), owner);
    bool sent =
        up ? schedule->func != GDA_FUNC_BROADCAST || other == group->root
           : gda_wants_results(schedule, hop.level, other) && !gda_is_one_trip(schedule, hop.level);

    if (group->relays_data && (up ? gda_reduces(schedule) : schedule->func != GDA_FUNC_REDUCE)) {
        /* A relay sends up the inboxes of its leaves behind its own. */
        uint64_t leaves = gda_min(group->fan, group->size - from) - 1;
        part = gda_held_at(schedule, hop.level, chunk);
        part.bytes += up && !hop.to_leaves && part.bytes ? leaves * group->part : 0;
        sent = sent && gda_is_parent(group, hop, owner, other);
    } else if (hop.to_leaves) {
        sent = false;
    } else if (schedule->func == (up ? GDA_FUNC_ALL_GATHER : GDA_FUNC_REDUCE_SCATTER)) {
        /* An owner has its own slice already. It only stands in for the rank beyond the owners. */
        uint32_t bits_above = schedule->pass_bits & -(2 * group->pass_bit);
        sent = part.bytes && chunk.pass & group->pass_bit && other == group->owners &&
               !((chunk.pass ^ schedule->own_pass) & bits_above);
        part.at = schedule->own_piece_at;
        part.bytes = schedule->piece;
    }
    part.bytes = sent ? part.bytes : 0;
    return part;
}

/* The first rail's signatures take a route that no argument of the call can change: up to each
 * group's first rank, and down again. Where all sign, they go with the first data. So do those of
 * other rails that have any, and an owner gets one with each part. */
GDA_DEVICE bool gda_sends_signature(const struct gda_schedule *schedule, struct gda_hop hop,
                                    struct gda_rail_chunk chunk, int from, int to, bool has_data)
{
    const struct gda_level *group = &schedule->levels[hop.level];
    bool on_route = group->signs && (!schedule->rail || chunk.bytes);
    struct gda_hop leaves = {hop.level, hop.direction, true};

    if (!chunk.signs)
        return false;
    if (on_route && schedule->all_sign && hop.level == schedule->top)
        return hop.direction == (schedule->func == GDA_FUNC_ALL_GATHER && !schedule->agrees_first
                                     ? GDA_DOWN
                                     : GDA_UP);
    if (hop.direction == GDA_DOWN)
        return on_route && gda_is_parent(group, hop, from, to);
    if (on_route && gda_is_parent(group, leaves, to, from))
        return hop.to_leaves;
    return (on_route && gda_is_parent(group, hop, to, from)) || (has_data && gda_reduces(schedule));
}

/* Where in a slot a position gets another's part. A relay's own comes just before its leaves'. */
GDA_DEVICE uint64_t gda_inbox_at(const struct gda_schedule *schedule, int level, int from, int to)
{
    const struct gda_level *group = &schedule->levels[level];
    uint32_t index = (uint32_t)(group->relays_data ? from - to - 1 : from);

    return group->inbox_at + (index * group->part << schedule->wide);
}

/* A long message is striped over the channels. */
GDA_DEVICE uint32_t gda_stripes(uint64_t bytes, uint32_t channels)
{
    uint32_t stripes = (uint32_t)gda_min(bytes / GDA_STRIPE_BYTES, channels);
    return stripes ? stripes : 1;
}

/* The last stripe also has what is left. */
GDA_DEVICE uint64_t gda_stripe_bytes(uint64_t bytes, uint32_t stripes)
{
    return stripes > 1 ? (uint32_t)bytes / stripes / 256 * 256 : bytes;
}

/* Each rank starts with the next, so that they do not all send to the same one at once. */
GDA_DEVICE int gda_position_in_turn(const struct gda_level *group, int entry)
{
    int position = group->position + 1 + entry;
    return position < group->size ? position : position - group->size;
}
