#include "dataplane/collectives/policy.h"

#include "devkernels/kernels.h"

#define KIB UINT64_C(1024)

/* A block gets 8 KiB, which is one vector a lane, until more blocks only lengthen the barriers. */
static const struct {
    uint64_t up_to;
    unsigned blocks;
} gpu_ladder[] = {
    {8 * KIB, 1},    {16 * KIB, 2},    {32 * KIB, 4},    {64 * KIB, 8},
    {256 * KIB, 16}, {1024 * KIB, 32}, {UINT64_MAX, 64},
};

unsigned gda_policy_share(unsigned capacity, unsigned sharers)
{
    return capacity / sharers;
}

struct gda_limits gda_policy_limits(bool gpu, unsigned members, unsigned share, unsigned pin)
{
    struct gda_limits limits = {
        .gpu = gpu,
        .blocks = share < GDA_BARRIERS ? share : GDA_BARRIERS,
        .pin = pin,
        .members = members,
        .lanes = gpu ? GDA_GPU_LANES : 1,
        .packet_units = GDA_PACKET_UNITS(gpu),
    };

    /* Packets double the bytes that cross, and on the CPU they lose within a few cache lines. */
    limits.packet_blocks = gda_policy_grid(&limits, gpu ? 16 : 1);
    if (pin && pin < limits.packet_blocks)
        limits.packet_blocks = pin;
    return limits;
}

unsigned gda_policy_grid(const struct gda_limits *limits, uint64_t wanted)
{
    return wanted < 1 ? 1 : wanted < limits->blocks ? (unsigned)wanted : limits->blocks;
}

unsigned gda_policy_blocks(const struct gda_limits *limits, uint64_t bytes)
{
    size_t rung = 0;

    if (limits->pin || !limits->gpu)
        return gda_policy_grid(limits, limits->pin);
    while (bytes > gpu_ladder[rung].up_to)
        rung++;
    return gda_policy_grid(limits, gpu_ladder[rung].blocks);
}

struct gda_plan gda_policy_plan(const struct gda_limits *limits, uint64_t bytes)
{
    uint64_t each = 8 * (uint64_t)limits->packet_units;

    if (bytes > each * limits->packet_blocks)
        return (struct gda_plan){false, gda_policy_blocks(limits, bytes), limits->lanes};

    /* A lane for each packet and a warp for the headers. Idle warps would only slow those. */
    uint64_t lanes = ((bytes + 7) / 8 * limits->members + 63) / 64 * 64 + 64;
    return (struct gda_plan){true, gda_policy_grid(limits, (bytes + each - 1) / each),
                             lanes < limits->lanes ? (unsigned)lanes : limits->lanes};
}
