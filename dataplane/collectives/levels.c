/* Arranges teams in levels, sizes the slots between them, and schedules a call. */
#include "dataplane/collectives/levels.h"

#include <sys/param.h>

#include "dataplane/base/options.h"
#include "dataplane/collectives/policy.h"

#define KIB UINT64_C(1024)
#define MIB (KIB * KIB)

/* A message takes as long to start as this many bytes take to send, so a short call is not cut any
 * finer. A long call is, or a few owners would carry more than their share. */
#define LEAST_MESSAGE (8 * KIB)
#define LEAST_UPPER_PART 512U
/* A single trip sends the whole input to each of the group, so both must be small. */
#define ONE_TRIP_TEAMS 8U
#define ONE_TRIP_BYTES (64 * KIB)
#define BATCHED_PIECE (16 * KIB) /* shorter pieces are staged and reduced together */
#define SMALL_SLOTS 2U
#define SMALL_SLOT_SHARE 2U
#define ALIGNMENT 16U
#define NET_PACKET (4 * KIB)

struct gda_levels gda_levels_of(unsigned teams, unsigned radix)
{
    struct gda_levels levels = {.items = {teams}, .pieces = 1};

    for (int level = 0;; level++) {
        unsigned items = levels.items[level];
        unsigned groups = radix && level + 1 < GDA_LEVELS ? howmany(items, radix) : 1;
        levels.items[level + 1] = groups;
        levels.fewest[level] = items / groups;
        levels.most[level] = howmany(items, groups);
        levels.first[level + 1] = levels.first[level] + levels.most[level];
        levels.pass_bits += items % groups != 0;
        levels.pieces *= levels.fewest[level];
        levels.top = level;
        if (groups == 1)
            return levels;
    }
}

static unsigned group_start(const struct gda_levels *levels, int level, unsigned group)
{
    return (unsigned)((uint64_t)group * levels->items[level] / levels->items[level + 1]);
}

static unsigned group_size(const struct gda_levels *levels, int level, unsigned group)
{
    return group_start(levels, level, group + 1) - group_start(levels, level, group);
}

struct gda_team_path gda_team_path_of(const struct gda_levels *levels, unsigned team)
{
    struct gda_team_path path = {0};
    unsigned item = team;

    for (int level = 0; level <= levels->top; level++) {
        uint64_t groups = levels->items[level + 1];
        path.groups[level] = (unsigned)(((item + 1) * groups - 1) / levels->items[level]);
        path.positions[level] = item - group_start(levels, level, path.groups[level]);
        item = path.groups[level];
    }
    return path;
}

static int team_at(const struct gda_levels *levels, const unsigned *positions)
{
    unsigned item = 0;

    for (int level = levels->top; level >= 0; level--) {
        if (positions[level] >= group_size(levels, level, item))
            return -1;
        item = group_start(levels, level, item) + positions[level];
    }
    return (int)item;
}

unsigned gda_neighbour_team(const struct gda_levels *levels, struct gda_team_path path, int level,
                            unsigned position)
{
    path.positions[level] = position;
    return (unsigned)team_at(levels, path.positions);
}

static unsigned pass_bit(const struct gda_levels *levels, int level)
{
    unsigned bit = levels->most[level] > levels->fewest[level];

    for (int below = 0; below < level; below++)
        bit <<= levels->most[below] > levels->fewest[below];
    return bit;
}

/* The first level's position varies slowest, so that each owner's pieces lie together. */
int gda_team_of_piece(const struct gda_levels *levels, unsigned pass, unsigned piece)
{
    unsigned positions[GDA_LEVELS] = {0};

    for (int level = levels->top; level >= 0; level--) {
        positions[level] = piece % levels->fewest[level] +
                           (pass & pass_bit(levels, level) ? levels->fewest[level] : 0);
        piece /= levels->fewest[level];
    }
    return team_at(levels, positions);
}

unsigned gda_passes(const struct gda_limits *limits)
{
    return howmany(limits->shape.largest, limits->shape.fewest) << limits->levels.pass_bits;
}

/* A chunk keeps its slot for a step at each end of every hop, and its credit has one more. With
 * several levels it takes the next chunk's credit to free it. */
static unsigned fifo_slots(const struct gda_levels *levels)
{
    return 2 * ((unsigned)levels->top + 1) + 2 + (levels->top > 0);
}

/* How a slot is shared out, whatever the call: to the rail's buffer, and to each level's inboxes.
 */
struct shares {
    uint64_t buffer, levels[GDA_LEVELS], total;
};

/* A short call's parts are about as long at every level, and a long call's shrink. */
static struct shares shares_of(const struct gda_levels *levels, bool has_credits)
{
    struct shares shares = {0};
    uint64_t whole = 1 << 24, owners = 1;

    for (int level = 0; !level || level <= levels->top; level++) {
        uint64_t parts = levels->most[level] + 1;
        owners *= level == levels->top && parts == 3 ? 1 : levels->fewest[level]; /* one trip */
        shares.levels[level] =
            has_credits ? MAX(whole * parts / owners, whole >> 5 * level) : parts;
        shares.total += shares.levels[level];
    }
    /* With so many teams a slot's size is set by a reduce-scatter of wide partial sums. */
    shares.buffer = !has_credits ? shares.total : levels->pieces > 16384 ? whole * 3 / 2 : whole;
    shares.total += shares.buffer;
    return shares;
}

static uint64_t aligned_down(uint64_t bytes)
{
    return bytes / ALIGNMENT * ALIGNMENT;
}

/* Sets the parts and their inboxes for a rail buffer of `length`, or with slices for pieces of that
 * length. Returns the bytes that a slot then needs. */
static uint64_t cut(const struct gda_levels *levels, uint64_t length, struct gda_schedule *schedule)
{
    struct shares shares = shares_of(levels, schedule->has_credits);
    bool sliced = gda_has_slices(schedule);
    uint64_t held = sliced ? length * levels->pieces : length;
    uint64_t at = aligned_down(schedule->slot_bytes * shares.buffer / shares.total);

    schedule->span = (uint32_t)held;
    schedule->partials_at = schedule->wide * schedule->span;
    uint64_t buffer = schedule->partials_at + (held << schedule->wide);
    uint64_t needed = howmany(buffer * shares.total, shares.buffer);
    schedule->one_trip = false;
    for (int level = 0; level <= levels->top; level++) {
        struct gda_level *group = &schedule->levels[level];
        uint64_t others = levels->most[level] - 1, parts = levels->most[level] + 1;
        uint64_t owners = levels->fewest[level] - (!level && schedule->except >= 0);
        uint64_t room =
            aligned_down(schedule->slot_bytes * shares.levels[level] / shares.total / parts);
        uint64_t least = sliced || (schedule->has_credits && !level) ? 0
                         : schedule->has_credits
                             ? MIN(LEAST_UPPER_PART, aligned_down(room >> schedule->wide))
                             : LEAST_MESSAGE;
        if (level == levels->top && schedule->all_sign && !sliced)
            schedule->one_trip =
                others == 1 || (!schedule->has_credits && others * held <= ONE_TRIP_BYTES);
        uint64_t part = MAX(roundup(howmany(held, owners), ALIGNMENT), least);
        group->relays_data = group->fan > 1 && !sliced && !schedule->has_credits && part >= held;
        if (!gda_is_one_trip(schedule, level))
            held = MIN(held, part);
        group->part = (uint32_t)held;
        group->inbox_at = (uint32_t)(at + room);
        at += parts * room;
        needed = MAX(
            needed, howmany((parts * held << schedule->wide) * shares.total, shares.levels[level]));
    }
    return schedule->agrees_first ? buffer : needed;
}

/* A slot holds a part for and from each of the first level's group. Parts stay long, so the slots
 * grow with the group, up to one of 64. But the links are idle while all blocks make their first
 * chunk, so more blocks have shorter parts. */
void gda_size_slots(struct gda_limits *limits)
{
    const struct gda_levels *levels = &limits->levels;
    bool gpu = limits->shape.gpu;

    limits->levels = gda_levels_of(limits->shape.teams, limits->shape.radix);
    uint64_t parts = 2 * MIN(levels->most[0], GDA_TREE_RADIX);
    uint64_t usual = (gpu ? 18 * MIB : 4 * MIB) / limits->net_blocks / (fifo_slots(levels) + 1);
    uint64_t least = MIN(16 * KIB, 84 * KIB / limits->net_blocks);
    uint64_t part = MIN(MAX(usual / parts, least), gpu ? 256 * KIB : 128 * KIB);
    uint64_t slot = parts * part + (levels->top ? parts * part / 16 : 0);

    /* The shortest piece of each team's slice must fit too, as a wide partial sum. */
    struct gda_schedule shortest = {
        .except = -1, .wide = 1, .func = GDA_FUNC_REDUCE_SCATTER, .has_credits = true};
    limits->net_slot = (unsigned)roundup(MAX(slot, cut(levels, ALIGNMENT, &shortest)), 4 * KIB);
}

uint64_t gda_signature_set_bytes(const struct gda_limits *limits)
{
    return roundup(limits->levels.first[limits->levels.top + 1] * GDA_SIGNATURE_BYTES, 128);
}

uint64_t gda_signatures_bytes(const struct gda_limits *limits)
{
    return gda_signature_set_bytes(limits) * GDA_SIGNATURE_SETS * limits->staged_blocks;
}

uint64_t gda_inter_block_bytes(const struct gda_limits *limits)
{
    return (uint64_t)limits->net_slot / SMALL_SLOT_SHARE *
           (SMALL_SLOTS + SMALL_SLOT_SHARE * fifo_slots(&limits->levels));
}

/* The first rank then has as many relays as leaves. */
static int32_t fan_of(const struct gda_schedule *schedule, const struct gda_levels *levels,
                      int level)
{
    unsigned fan = 1;

    if (levels->most[level] <= ONE_TRIP_TEAMS || (schedule->all_sign && level == levels->top))
        return 1;
    while (fan * fan < levels->most[level])
        fan++;
    return (int32_t)fan;
}

static void place_rank(const struct gda_limits *limits, const struct gda_inter_request *request,
                       struct gda_schedule *schedule)
{
    const struct gda_levels *levels = &limits->levels;
    struct gda_team_path own = gda_team_path_of(levels, request->self.team);
    struct gda_team_path root = gda_team_path_of(levels, request->root.team);

    schedule->pass_bits = (1U << levels->pass_bits) - 1;
    schedule->own_pass = request->self.member / limits->shape.fewest << levels->pass_bits;

    bool takes_part = schedule->rail < schedule->rails, signs = schedule->rail == 0;
    for (int level = 0; level <= levels->top; level++) {
        bool owns = own.positions[level] < levels->fewest[level];
        schedule->levels[level] = (struct gda_level){
            .size = takes_part ? (int32_t)group_size(levels, level, own.groups[level]) : 0,
            .position = (int32_t)own.positions[level],
            .owners = (int32_t)levels->fewest[level],
            .root = own.groups[level] == root.groups[level] ? (int32_t)root.positions[level] : -1,
            .fan = fan_of(schedule, levels, level),
            .first = levels->first[level],
            .pass_bit = pass_bit(levels, level),
            .signs = signs,
        };
        schedule->own_pass |= owns ? 0 : pass_bit(levels, level);
        takes_part &= owns;
        signs &= own.positions[level] == 0;
    }
    /* The root's team has the most to send or receive already, so a long call spares it. */
    if ((request->func == GDA_FUNC_BROADCAST || request->func == GDA_FUNC_REDUCE) &&
        levels->fewest[0] > 1 && root.positions[0] < levels->fewest[0])
        schedule->except = (int32_t)root.positions[0];
}

static bool only_copies(const struct gda_schedule *schedule)
{
    return schedule->func == GDA_FUNC_BROADCAST || schedule->func == GDA_FUNC_ALL_GATHER;
}

/* Whether the call fits a small slot as one chunk for each block. */
static bool cut_small(const struct gda_limits *limits, uint64_t shares,
                      struct gda_schedule *schedule)
{
    uint64_t length = MAX(howmany(schedule->bytes, shares), MIN(schedule->bytes, LEAST_MESSAGE));

    length = roundup(MAX(length, 1), ALIGNMENT);
    schedule->slots = SMALL_SLOTS;
    schedule->slot_bytes = limits->net_slot / SMALL_SLOT_SHARE;
    schedule->slots_at = gda_signatures_bytes(limits);
    if (gda_has_slices(schedule) && (length > limits->chunk || gda_passes(limits) > 1))
        return false;
    if (length > schedule->slot_bytes / 2)
        return false;
    /* A copy's owners hear from their whole group only where all sign, or only the first owns. */
    bool hears_all = (schedule->all_sign && !schedule->top) ||
                     (schedule->func == GDA_FUNC_BROADCAST && length <= LEAST_MESSAGE);
    if ((hears_all || !only_copies(schedule)) &&
        cut(&limits->levels, length, schedule) <= schedule->slot_bytes)
        return true;
    schedule->agrees_first = only_copies(schedule);
    return schedule->agrees_first &&
           cut(&limits->levels, length, schedule) <= schedule->slot_bytes / 2;
}

/* Takes the fewest chunks that fit a slot, and makes them equal. */
static void cut_large(const struct gda_limits *limits, uint64_t shares,
                      struct gda_schedule *schedule)
{
    uint64_t share = MAX(howmany(schedule->bytes, shares), 1), length = limits->net_slot;

    schedule->has_credits = true;
    schedule->agrees_first = only_copies(schedule);
    schedule->slots_at += (uint64_t)SMALL_SLOTS * schedule->slot_bytes;
    schedule->slots = fifo_slots(&limits->levels);
    schedule->slot_bytes = limits->net_slot;
    /* With no inboxes a chunk could fill the slot, but the last would take long to pass on. */
    if (schedule->func == GDA_FUNC_BROADCAST)
        length /= 2;
    if (gda_has_slices(schedule))
        length = aligned_down(MIN(length / limits->levels.pieces, limits->chunk));
    for (uint64_t used; (used = cut(&limits->levels, length, schedule)) > schedule->slot_bytes;)
        length = aligned_down(length * schedule->slot_bytes / used);
    /* A part that ended just beyond a packet would add a header for nothing. */
    uint64_t part = schedule->levels[0].part;
    if (part > NET_PACKET && part % NET_PACKET < NET_PACKET / 4 && !gda_has_slices(schedule))
        length = aligned_down(length * (part / NET_PACKET * NET_PACKET) / part);
    schedule->rounds = (uint32_t)howmany(share, length);
    cut(&limits->levels, roundup(howmany(share, schedule->rounds), ALIGNMENT), schedule);
}

static void set_pieces(const struct gda_limits *limits, struct gda_schedule *schedule)
{
    const struct gda_levels *levels = &limits->levels;

    schedule->chunks = schedule->rounds;
    if (!gda_has_slices(schedule)) {
        schedule->piece = MIN(schedule->span, limits->chunk);
        schedule->pieces = howmany(schedule->span, schedule->piece);
        return;
    }
    schedule->chunks *= gda_passes(limits);
    schedule->pieces = levels->pieces;
    schedule->piece = schedule->span / levels->pieces;
    if (schedule->piece < BATCHED_PIECE)
        schedule->batch = MIN(limits->chunk / schedule->piece, schedule->pieces);
    for (int level = 0; level <= levels->top; level++)
        schedule->own_piece_at += (unsigned)schedule->levels[level].position %
                                  levels->fewest[level] * schedule->levels[level].part;
}

/* For teams of one. Larger ones copy from each other's rails anyway. */
static void take_shortcuts(const struct gda_inter_request *request, struct gda_schedule *schedule)
{
    /* Even a reduction of one input saturates an infinite fp8. */
    schedule->copies_input =
        !request->scales && !schedule->wide && request->type != GDA_FLOAT8_E5M2;
    schedule->reduces_to_output = gda_reduces(schedule) && !schedule->top && schedule->all_sign &&
                                  (schedule->one_trip || gda_has_slices(schedule));
    schedule->is_short = schedule->copies_input && schedule->blocks == 1 &&
                         !schedule->has_credits &&
                         (request->func == GDA_FUNC_ALL_GATHER
                              ? !schedule->agrees_first
                              : schedule->reduces_to_output && request->func != GDA_FUNC_REDUCE);
}

unsigned gda_schedule_blocks(const struct gda_limits *limits, enum gda_func func, uint64_t bytes)
{
    const struct gda_levels *levels = &limits->levels;
    uint64_t part = func == GDA_FUNC_REDUCE_SCATTER || func == GDA_FUNC_ALL_GATHER
                        ? bytes * (levels->pieces / levels->fewest[0])
                        : bytes / limits->shape.fewest / MIN(levels->fewest[0], ONE_TRIP_TEAMS);

    if (limits->shape.fixed_blocks)
        return limits->blocks;
    return (unsigned)MIN(MAX(part / GDA_BLOCK_MESSAGE, 1), MIN(limits->blocks, limits->net_blocks));
}

struct gda_schedule gda_schedule_of(const struct gda_limits *limits,
                                    const struct gda_inter_request *request)
{
    const struct gda_levels *levels = &limits->levels;
    struct gda_schedule schedule = {
        .top = levels->top,
        .rails = (int32_t)limits->shape.fewest,
        .rail = (int32_t)request->self.member,
        .except = -1,
        .root_member =
            request->root.team == request->self.team ? (int32_t)request->root.member : -1,
        .func = (uint8_t)request->func,
        .all_sign = levels->top > 0 || levels->most[0] <= ONE_TRIP_TEAMS,
        .bytes = request->bytes,
        .blocks = gda_schedule_blocks(limits, request->func, request->bytes),
        .rounds = 1,
        .batch = 1,
    };
    uint64_t rails = gda_has_slices(&schedule) ? 1 : limits->shape.fewest;

    place_rank(limits, request, &schedule);
    if (request->averages) {
        schedule.divisor = (int32_t)limits->shape.ranks;
        /* A team of one has no sum to overflow. */
        schedule.wide =
            GDA_HAS_SHORT_RANGE(request->type) && (limits->shape.largest > 1 || levels->top > 0);
    }

    int32_t except = schedule.except;
    schedule.except = -1;
    if (!cut_small(limits, rails * schedule.blocks, &schedule)) {
        schedule.except = except;
        cut_large(limits, rails * schedule.blocks, &schedule);
    }
    set_pieces(limits, &schedule);
    /* With more than one level or pass, slices are out of order. */
    schedule.uses_outputs =
        request->reaches_windows && only_copies(&schedule) && schedule.chunks > schedule.slots &&
        (request->func == GDA_FUNC_BROADCAST || (!schedule.top && gda_passes(limits) == 1));
    if (limits->shape.largest == 1)
        take_shortcuts(request, &schedule);
    else /* between equal teams, a rail reduces its own rank's slice */
        schedule.reduces_to_output = request->func == GDA_FUNC_REDUCE_SCATTER && !schedule.top &&
                                     schedule.all_sign && gda_passes(limits) == 1;
    return schedule;
}
