/* The collectives' tuning: block counts, the sizes of chunks and pipes, and of packet buffers. */
#include "dataplane/collectives/policy.h"

#include <sys/param.h>

#include "devkernels/launch/collectives.h"

#define KIB UINT64_C(1024)
#define MIB (KIB * KIB)

#define USUAL_BLOCKS 16U

/* A block gets 8 KiB, which it loads at once, until more would only lengthen the barriers. */
static const struct {
    uint64_t up_to;
    unsigned blocks;
} gpu_ladder[] = {
    {8 * KIB, 1},    {16 * KIB, 2},    {32 * KIB, 4},    {64 * KIB, 8},
    {256 * KIB, 16}, {1024 * KIB, 32}, {UINT64_MAX, 64},
};

/* A rank leaves three quarters of the GPU to compute. Ranks that share it leave half, so that some
 * group of SMs has room for a cluster. A number of blocks that was asked for leaves room only for
 * other launches' leaders. */
struct gda_share gda_policy_share(struct gda_shape shape, unsigned capacity, unsigned sharers)
{
    unsigned resident = capacity / sharers;
    unsigned budget = shape.fixed_blocks ? resident * 7 / 8 : MIN(capacity / 4, resident / 2);

    budget = MAX(budget, 1);
    return (struct gda_share){resident, shape.fixed_blocks ? resident : budget, budget};
}

void gda_policy_lower(struct gda_limits *limits, struct gda_share share)
{
    limits->resident = MIN(limits->resident, share.resident);
    limits->blocks = MIN(limits->blocks, share.launch);
}

/* The size of each of `count` slots with a header of `head` bytes, in an area of at most `budget`.
 * Host memory is committed at once, so there it uses an eighth, if a slot still gets a page. */
static unsigned fit(struct gda_shape shape, uint64_t wanted, uint64_t count, unsigned head,
                    uint64_t budget)
{
    uint64_t room = budget / count, thrifty = MAX(room / 8, 4 * KIB);

    room = room > head ? room - head : 0;
    room = MIN(room, shape.gpu ? wanted : MIN(wanted, thrifty));
    return (unsigned)(room < 256 ? room / 64 * 64 : room / 256 * 256);
}

/* Of an all-to-all between teams. */
static uint64_t cells_of(const struct gda_limits *limits)
{
    return UINT64_C(2) * GDA_PAIR_SLOTS * limits->all_to_all_blocks * (limits->shape.teams - 1) *
           limits->shape.largest;
}

/* For a team's sends by packets. */
static uint64_t packet_areas(unsigned members)
{
    return members * (uint64_t)GDA_PIPE_PACKET_AREA;
}

/* For the chunks that a team's members stage for each other, where there are several teams. */
static uint64_t team_room(struct gda_shape shape)
{
    return 8 * MIB - packet_areas(shape.largest) / 2;
}

/* A team's staging is laid out for this before the paths are known. */
static unsigned longest_all_to_all_chunk(const struct gda_limits *limits)
{
    struct gda_shape shape = limits->shape;

    return fit(shape, 256 * KIB, (uint64_t)limits->staged_blocks * GDA_PAIR_SLOTS * shape.largest,
               0, team_room(shape));
}

static void size_all_to_all(struct gda_limits *limits, unsigned blocks)
{
    struct gda_shape shape = limits->shape;

    while (blocks > 1 && (uint64_t)blocks * shape.ranks > 2 * KIB)
        blocks /= 2;
    limits->all_to_all_blocks = blocks;
    limits->all_to_all_chunk = fit(shape, longest_all_to_all_chunk(limits), cells_of(limits),
                                   GDA_CELL_HEAD, 10 * MIB * MIN(howmany(shape.teams, 16), 4));
}

/* The budgets in these two add up to less than GDA_STAGING_LIMIT. */
static void size_chunks(struct gda_limits *limits)
{
    struct gda_shape shape = limits->shape;
    uint64_t blocks = limits->staged_blocks, ranks = shape.ranks;

    /* On a GPU a step must outlast a fence and a trip, and on the CPU it should stay in cache. Two
     * ranks have few pipes, and so more room. */
    if (shape.teams == 1) {
        uint64_t step = shape.gpu ? 512 * KIB : 64 * KIB;
        limits->chunk = fit(
            shape, roundup(step / ranks, 256), blocks * GDA_SLOT_CHUNKS(ranks) * GDA_PIPELINE_SLOTS,
            0, shape.gpu && ranks == 2 && blocks <= USUAL_BLOCKS ? 40 * MIB : 24 * MIB);
        return;
    }
    /* Teams of all sizes cut their chunks alike. */
    limits->chunk = fit(shape, 256 * KIB, blocks * 2 * shape.fewest, 0, team_room(shape));
    limits->net_blocks = limits->staged_blocks;
    gda_size_slots(limits);
    /* An all-to-all needs long messages more than it needs the blocks. Four keep up with a NIC. */
    size_all_to_all(limits, (unsigned)(shape.fixed_blocks ? blocks : MIN(blocks, 4)));
}

/* The same for a pipe's ring, which on the host too holds a buffered send if there is room. */
static unsigned fit_ring(struct gda_shape shape, uint64_t wanted, uint64_t count, uint64_t budget)
{
    return MAX(
        fit(shape, wanted, count, GDA_PIPE_HEAD, budget),
        fit((struct gda_shape){.gpu = true}, GDA_BUFFERED_BYTES, count, GDA_PIPE_HEAD, budget));
}

/* Those that have rings between teams. See pipe_forward.h. */
static uint64_t ring_peers(struct gda_shape shape)
{
    return shape.forwards ? (uint64_t)shape.teams * shape.largest : shape.ranks;
}

static void size_pipes(struct gda_limits *limits)
{
    struct gda_shape shape = limits->shape;
    uint64_t inter_rings = shape.teams > 1 ? 2 * ring_peers(shape) : 1, inter_budget = 12 * MIB;
    uint64_t usual = !shape.gpu ? 2 : shape.teams > 1 ? 4 : GDA_MAX_PIPES;

    limits->pipes = (unsigned)MIN(MAX(shape.fixed_blocks, usual), GDA_MAX_PIPES);
    while (limits->pipes > 1 && inter_budget / (inter_rings * limits->pipes) < 16 * KIB)
        limits->pipes /= 2;
    /* Between teams each block's share is a message of its own. */
    limits->pipe_share_bits = shape.gpu && shape.teams == 1 ? 12 : 15;
    /* Many blocks need more for their packet buffers. */
    limits->intra_ring =
        fit_ring(shape, shape.gpu ? 512 * KIB : 128 * KIB, shape.members * limits->pipes,
                 shape.teams > 1
                     ? 8 * MIB
                     : (limits->staged_blocks > 64 ? 20 : 24) * MIB - packet_areas(shape.members));
    if (shape.teams > 1)
        limits->inter_ring = fit_ring(shape, 512 * KIB, inter_rings * limits->pipes, inter_budget);
    if (shape.teams > 1 && limits->inter_ring < GDA_MIN_PIPE_BYTES)
        limits->pipes = 0;
    if (shape.teams > 1 && limits->pipes)
        limits->room_bytes =
            (unsigned)((shape.gpu ? 4 * MIB : 2 * MIB) * MIN(howmany(shape.teams, 16), 4) /
                       limits->pipes / KIB * KIB);
    /* A share can be nearly twice the least, and a buffered send's must fit in the ring. */
    while (shape.teams > 1 && limits->pipe_share_bits > 10 &&
           2U << limits->pipe_share_bits > limits->inter_ring)
        limits->pipe_share_bits--;
}

struct gda_limits gda_policy_limits(struct gda_shape shape)
{
    /* Between teams fewer blocks make longer messages, but each member adds a NIC to keep up with.
     */
    unsigned usual = !shape.gpu ? 1 : shape.teams == 1 ? USUAL_BLOCKS : shape.fewest > 4 ? 10 : 8;
    unsigned packets = GDA_PACKET_ITEMS / shape.members;
    struct gda_limits limits = {
        .shape = shape,
        .resident = GDA_BARRIERS,
        .returns_results = !shape.gpu,
        .lanes = shape.gpu ? GDA_GPU_LANES : 1,
        .staged_blocks = MIN(shape.fixed_blocks ? shape.fixed_blocks : usual,
                             shape.teams > 1 ? GDA_NET_BLOCKS : GDA_BARRIERS),
        /* Packets double the bytes sent, and on the CPU they are slower beyond a few cache lines.
         */
        .one_shot_units =
            (shape.gpu ? MAX(GDA_ONE_SHOT_LANES / shape.members, 3) : MIN(packets, 8)) - 2,
        .packet_lead = shape.gpu ? GDA_LINE / 2 : 2,
    };

    limits.blocks = limits.staged_blocks;
    /* Between teams only headers are packets. */
    limits.packet_units =
        shape.gpu && shape.teams == 1 ? 2 * GDA_LANE_PACKETS * GDA_GPU_LANES / shape.members : 12;
    size_chunks(&limits);
    size_pipes(&limits);
    return limits;
}

/* A few blocks fill the PCIe link. One outruns a socket, which gains from its longer messages, but
 * a larger team needs more for its own work. */
void gda_policy_stage_on_host(struct gda_limits *limits, bool on_sockets)
{
    struct gda_shape shape = limits->shape;

    if (shape.teams == 1 || shape.fixed_blocks)
        return;
    limits->net_blocks = shape.fewest > 2 ? 4 : on_sockets && shape.ranks > 4 ? 1 : 2;
    gda_size_slots(limits);
    if (on_sockets && shape.largest <= 2)
        size_all_to_all(limits, 1);
}

struct gda_areas gda_policy_areas(const struct gda_limits *limits)
{
    uint64_t ranks = limits->shape.ranks, teams = limits->shape.teams;
    struct gda_areas areas = {
        .intra_pipes =
            (uint64_t)limits->shape.members * limits->pipes * (GDA_PIPE_HEAD + limits->intra_ring) +
            packet_areas(limits->shape.members),
    };
    uint64_t parts = ranks * sizeof(struct gda_part_range);

    if (teams == 1) {
        areas.intra_block =
            roundup(GDA_SLOT_CHUNKS(ranks) * GDA_PIPELINE_SLOTS * limits->chunk + parts, 128);
        return areas;
    }
    uint64_t pair_chunk = limits->all_to_all_chunk;
    uint64_t longest = pair_chunk ? longest_all_to_all_chunk(limits) : 0;
    areas.intra_block = roundup(MAX(UINT64_C(2) * limits->shape.fewest * limits->chunk,
                                    GDA_PAIR_SLOTS * limits->shape.members * longest) +
                                    (pair_chunk ? parts : 0),
                                128);
    areas.inter_slots =
        gda_signatures_bytes(limits) + limits->net_blocks * gda_inter_block_bytes(limits);
    if (pair_chunk)
        areas.inter_pairs = cells_of(limits) * (GDA_CELL_HEAD + pair_chunk);
    uint64_t pipes = ring_peers(limits->shape) * limits->pipes;
    if (limits->shape.forwards)
        areas.inter_counts = roundup(pipes * GDA_PIPE_COUNTS, 128);
    areas.inter_pipes = roundup(pipes * 2 * (GDA_PIPE_HEAD + limits->inter_ring), 128);
    areas.inter_rooms = (uint64_t)limits->pipes * limits->room_bytes;
    return areas;
}

uint64_t gda_staging_bytes(const struct gda_limits *limits)
{
    struct gda_areas areas = gda_policy_areas(limits);

    return limits->staged_blocks * areas.intra_block + areas.inter_slots + areas.intra_pipes +
           areas.inter_pairs + areas.inter_counts + areas.inter_pipes + areas.inter_rooms;
}

unsigned gda_policy_blocks(const struct gda_limits *limits, uint64_t bytes)
{
    size_t rung = 0;

    if (limits->shape.fixed_blocks || !limits->shape.gpu)
        return MIN(MAX(limits->shape.fixed_blocks, 1), limits->resident);
    while (bytes > gpu_ladder[rung].up_to)
        rung++;
    return MIN(gpu_ladder[rung].blocks, limits->resident);
}
