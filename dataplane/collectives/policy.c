/* The collectives' tuning: block counts, the sizes of chunks and pipes, and the LL threshold. */
#include "dataplane/collectives/policy.h"

#include <assert.h>
#include <sys/param.h>

#include "devkernels/launch/collectives.h"

#define KIB UINT64_C(1024)
#define MIB (KIB * KIB)

#define MOST_BLOCKS 64U
#define PACKET_BLOCKS 16U

/* A block gets 8 KiB, which it loads at once, until more would only lengthen the barriers. */
static const struct {
    uint64_t up_to;
    unsigned blocks;
} gpu_ladder[] = {
    {8 * KIB, 1},
    {16 * KIB, 2},
    {32 * KIB, 4},
    {64 * KIB, 8},
    {256 * KIB, 16},
    {1024 * KIB, 32},
    {UINT64_MAX, MOST_BLOCKS},
};

unsigned gda_policy_share(unsigned capacity, unsigned sharers)
{
    return capacity / sharers;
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

/* The budgets in these two add up to less than GDA_STAGING_LIMIT. */
static void size_chunks(struct gda_limits *limits)
{
    struct gda_shape shape = limits->shape;
    uint64_t blocks = limits->staged_blocks, ranks = shape.ranks;
    /* Within a team a step stays in cache. Between teams it must outweigh two round trips. */
    uint64_t wanted = shape.teams > 1 ? 256 * KIB : roundup(256 * KIB / ranks, 256);

    limits->chunk = limits->all_to_all_chunk =
        fit(shape, wanted, blocks * (ranks + 1), sizeof(struct gda_part_range) + 64,
            shape.teams > 1 ? 16 * MIB : 30 * MIB);
    if (shape.teams == 1)
        return;
    limits->slots = (shape.ranks + shape.fewest - 1) / shape.fewest;
    limits->chunk = fit(shape, limits->chunk, blocks * (1 + shape.teams + 2 * limits->slots),
                        GDA_SLOT_HEAD, 14 * MIB);
    limits->all_to_all_chunk =
        fit(shape, limits->chunk, blocks * 2 * ranks, GDA_SLOT_HEAD, 12 * MIB);
}

static void size_pipes(struct gda_limits *limits)
{
    struct gda_shape shape = limits->shape;
    uint64_t inter_rings = shape.teams > 1 ? 2 * (uint64_t)shape.ranks : 1, inter_budget = 12 * MIB;
    uint64_t usual = !shape.gpu ? 2 : shape.teams > 1 ? 4 : GDA_MAX_PIPES;

    limits->pipes = (unsigned)MIN(MAX(shape.fixed_blocks, usual), GDA_MAX_PIPES);
    while (limits->pipes > 1 && inter_budget / (inter_rings * limits->pipes) < 16 * KIB)
        limits->pipes /= 2;
    /* Between teams each block's share is a message of its own. */
    limits->pipe_share_bits = shape.gpu && shape.teams == 1 ? 12 : 15;
    limits->intra_ring =
        fit(shape, shape.gpu ? 256 * KIB : 128 * KIB, shape.members * limits->pipes, GDA_PIPE_HEAD,
            shape.teams > 1 ? 8 * MIB : 24 * MIB);
    if (shape.teams > 1)
        limits->inter_ring =
            fit(shape, 512 * KIB, inter_rings * limits->pipes, GDA_PIPE_HEAD, inter_budget);
    if (shape.teams > 1 && limits->inter_ring < GDA_MIN_PIPE_BYTES)
        limits->pipes = 0;
}

struct gda_limits gda_policy_limits(struct gda_shape shape)
{
    unsigned usual = !shape.gpu ? 1 : shape.teams > 1 ? 8 : MOST_BLOCKS;
    unsigned packets = GDA_PACKET_ITEMS / shape.members;
    struct gda_limits limits = {
        .shape = shape,
        .blocks = GDA_BARRIERS,
        .lanes = shape.gpu ? GDA_GPU_LANES : 1,
        .staged_blocks = MIN(shape.fixed_blocks ? shape.fixed_blocks : usual,
                             shape.teams > 1 ? GDA_NET_BLOCKS : GDA_BARRIERS),
        /* Packets double the bytes sent, and on the CPU they are slower beyond two cache lines. */
        .packet_units = (shape.gpu ? packets : MIN(packets, 8)) - 2,
    };

    /* Many ranks need the staging more than they need the blocks. */
    while (limits.staged_blocks > 1 && (uint64_t)limits.staged_blocks * shape.ranks > 16 * KIB)
        limits.staged_blocks /= 2;
    size_chunks(&limits);
    size_pipes(&limits);
    return limits;
}

struct gda_areas gda_policy_areas(const struct gda_limits *limits)
{
    uint64_t ranks = limits->shape.ranks, teams = limits->shape.teams;
    struct gda_areas areas = {
        .intra_pipes =
            (uint64_t)limits->shape.members * limits->pipes * (GDA_PIPE_HEAD + limits->intra_ring),
    };

    if (limits->all_to_all_chunk)
        areas.intra_block =
            roundup((ranks + 1) * limits->chunk + ranks * sizeof(struct gda_part_range), 128);
    if (limits->all_to_all_chunk && teams > 1)
        areas.inter_block = (1 + teams + 2 * limits->slots) * (GDA_SLOT_HEAD + limits->chunk) +
                            2 * ranks * (GDA_SLOT_HEAD + limits->all_to_all_chunk);
    if (teams > 1)
        areas.inter_pipes = 2 * ranks * limits->pipes * (GDA_PIPE_HEAD + limits->inter_ring);
    return areas;
}

unsigned gda_policy_grid(const struct gda_limits *limits, uint64_t wanted)
{
    return wanted < 1 ? 1 : (unsigned)MIN(wanted, limits->blocks);
}

unsigned gda_policy_blocks(const struct gda_limits *limits, uint64_t bytes)
{
    size_t rung = 0;

    if (limits->shape.fixed_blocks || !limits->shape.gpu)
        return gda_policy_grid(limits, limits->shape.fixed_blocks);
    while (bytes > gpu_ladder[rung].up_to)
        rung++;
    return gda_policy_grid(limits, gpu_ladder[rung].blocks);
}

static unsigned packet_blocks(const struct gda_limits *limits)
{
    return gda_policy_grid(limits, MIN(limits->staged_blocks, PACKET_BLOCKS));
}

uint64_t gda_policy_small_limit(const struct gda_limits *limits)
{
    return UINT64_C(8) * packet_blocks(limits) * limits->packet_units;
}

struct gda_plan gda_policy_small(const struct gda_limits *limits, uint64_t bytes)
{
    unsigned most = packet_blocks(limits);
    unsigned members = limits->shape.members;

    if (limits->shape.teams > 1 || bytes > gda_policy_small_limit(limits))
        return (struct gda_plan){0};
    unsigned units = bytes ? (unsigned)(bytes + 7) / 8 : 1;
    if (most == 1 && !limits->shape.gpu)
        return (struct gda_plan){1, limits->lanes, units, 0};

    /* As few blocks as give every packet a lane of its own. Idle warps would only slow them. */
    unsigned each = MIN(GDA_COLLECTIVE_LANES / members, limits->packet_units + 2);
    each = each > 2 ? each - 2 : 1;
    unsigned blocks = gda_policy_grid(limits, MIN((units + each - 1) / each, most));
    assert(blocks > 0);
    units = (units + blocks - 1) / blocks;
    uint64_t lanes = MIN(roundup((units + 2) * members, 32), GDA_COLLECTIVE_LANES);
    return (struct gda_plan){blocks, limits->shape.gpu ? (unsigned)lanes : limits->lanes, units, 0};
}

struct gda_plan gda_policy_large(const struct gda_limits *limits, uint64_t slice, unsigned chunk)
{
    unsigned wanted = gda_policy_blocks(limits, slice), blocks = MIN(wanted, limits->staged_blocks);
    unsigned share = (unsigned)MIN(slice / blocks, chunk);

    return (struct gda_plan){blocks, limits->shape.gpu ? GDA_COLLECTIVE_LANES : limits->lanes, 0,
                             MIN(roundup(share + 1, 256), chunk)};
}
