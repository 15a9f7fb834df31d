/* A block's shared memory, and the work that reduce-copy is given. */
#pragma once

#include "devkernels/launch/collectives.h"
#include "devkernels/primitives/numeric.h"

/* The sources and targets of one reduction, or of a list of copies. */
struct gda_operands {
    const char *from[GDA_MAX_TEAM];
    char *to[GDA_MAX_TEAM];
    union {
        uint64_t bytes[GDA_MAX_TEAM]; /* of each copy */
        uint64_t scale[GDA_MAX_TEAM]; /* each source's scalar */
    };
};

/* Reduces the sources in order, and writes the result to every target, which may be a source. */
struct gda_reduction {
    uint64_t bytes;
    uint32_t stride; /* if not 0, the sources lie this far apart, and only the first is listed */
    int32_t sources, targets;
    int32_t divisor; /* 0 except in an average */
    uint32_t op;
    gda_type type;
};

/* A reduction, or if that has no sources, a list of as many copies as it has targets. */
struct gda_work {
    struct gda_reduction reduction;
    struct gda_operands operands;
};

#define GDA_STAGES 3U

/* What a member tells another when a large collective opens. An address of 0 means "staged". */
struct gda_header {
    uint64_t send; /* its input, as the other has mapped it; in an all-to-all, the other's part */
    union {
        uint64_t recv;       /* its output, likewise */
        uint64_t part_bytes; /* all-to-all */
    };
    union {
        uint64_t scalar;         /* of a pre-multiplied sum */
        uint64_t max_part_bytes; /* all-to-all: the most that it sends to any rank */
        uint64_t flags;          /* a short two-shot's */
    };
};

/* See pipeline.h. */
struct gda_pipeline {
    uint64_t span; /* of a chunk */
    uint32_t chunks, stages;
};

/* What a large collective keeps. The arrays are by member. */
struct gda_large_smem {
    struct gda_header headers[GDA_MAX_TEAM]; /* to it, and after the exchange from it */
    uint64_t *controls[GDA_MAX_TEAM];        /* since an acquire drops the team's table from L1 */
    uint64_t sequence, barriers;
    /* The inner loops need every register, so this keeps what outlasts them. */
    uint32_t block;
    struct gda_pipeline pipeline;
    uint32_t busy; /* a bit for each stage that has work */
    uint32_t ready, done[2];
    /* Between teams: */
    struct gda_peer_pointers send;
    char *net_bases[GDA_MAX_TEAM]; /* its part of the net window */
    struct gda_inter_call call;
};

struct gda_smem {
    union {
        struct gda_work works[GDA_STAGES]; /* by stage of a pipeline; other code uses the first */
        uint64_t packets[GDA_LANE_PACKETS * GDA_GPU_LANES];
    };
    union {
        struct gda_large_smem large;
        struct gda_work_queue queues[GDA_SMEM_WORK_QUEUES];
        uint64_t scalars[GDA_MAX_TEAM];
    };
    uint32_t adopted; /* see budget.h */
};

/* The bytes of a work that one step covers. */
struct gda_chunk {
    uint64_t at, span;
    uint32_t slot_at; /* takes the place of `at` for an operand in a slot */
};

/* Work that `parts` warps share. */
struct gda_partition {
    uint32_t part, parts;
};

#define GDA_IN_SLOT (UINT64_C(1) << 63)

/* Marks an operand as the first of several slots, which its chunks take in turn. */
GDA_DEVICE char *gda_in_slots(char *first)
{
    return (char *)((uintptr_t)first | GDA_IN_SLOT);
}

GDA_DEVICE char *gda_chunk_of(const char *operand, struct gda_chunk chunk)
{
    uintptr_t address = (uintptr_t)operand;
    return (char *)(address + (address & GDA_IN_SLOT ? GDA_IN_SLOT + chunk.slot_at : chunk.at));
}

GDA_DEVICE const char *gda_source(const struct gda_operands *operands, uint32_t stride, int source)
{
    return operands->from[stride ? 0 : source] + (uint64_t)stride * (uint32_t)source;
}

#define GDA_ELEMENT(bits, base, i) (((uint##bits##_t __attribute__((may_alias)) *)(base))[i])

GDA_DEVICE uint64_t gda_element_load(gda_type type, const char *from, uint64_t i)
{
    switch (GDA_SIZE_OF(type)) {
    case 1: return GDA_ELEMENT(8, from, i);
    case 2: return GDA_ELEMENT(16, from, i);
    case 4: return GDA_ELEMENT(32, from, i);
    default: return GDA_ELEMENT(64, from, i);
    }
}

GDA_DEVICE void gda_element_store(gda_type type, char *to, uint64_t i, uint64_t element)
{
    switch (GDA_SIZE_OF(type)) {
    case 1: GDA_ELEMENT(8, to, i) = (uint8_t)element; break;
    case 2: GDA_ELEMENT(16, to, i) = (uint16_t)element; break;
    case 4: GDA_ELEMENT(32, to, i) = (uint32_t)element; break;
    default: GDA_ELEMENT(64, to, i) = element;
    }
}
