/* A block's shared memory, and the work that reduce-copy is given. */
#pragma once

#include "devkernels/launch/collectives.h"
#include "devkernels/primitives/numeric.h"

/* The sources and targets of one reduction, or of a list of copies. */
struct gda_operands {
    const char *from[GDA_MAX_TEAM];
    char *to[GDA_MAX_TEAM];
    uint64_t bytes[GDA_MAX_TEAM]; /* of each copy */
    uint64_t scale[GDA_MAX_TEAM]; /* each source's scalar */
};

/* What a member tells another when a large collective opens. An address of 0 means "staged". */
struct gda_header {
    uint64_t send; /* its input, as the other has mapped it; in an all-to-all, the other's part */
    union {
        uint64_t recv;       /* two-shot: its output, likewise */
        uint64_t part_bytes; /* all-to-all */
    };
    union {
        uint64_t scalar;         /* two-shot: of a pre-multiplied sum */
        uint64_t max_part_bytes; /* all-to-all: the most that it sends to any rank */
    };
};

struct gda_smem {
    struct gda_operands operands;
    union {
        /* The arrays are by member. */
        struct {
            struct gda_header headers[GDA_MAX_TEAM]; /* to it, and after the exchange from it */
            uint64_t *header_buffers[GDA_MAX_TEAM];
            uint32_t header_flag;
            char *net_bases[GDA_MAX_TEAM]; /* its part of the net window */
            struct gda_large_call call;
        } large;
        struct gda_work_queue queues[GDA_SMEM_WORK_QUEUES];
        uint64_t packets[GDA_PACKET_ITEMS];
    };
};

/* Work that `parts` blocks share. The same bytes of any copy of one length go to the same block. */
struct gda_partition {
    uint32_t part, parts;
};

/* Reduces the sources in order, and writes the result to every target, which may be a source. */
struct gda_reduction {
    uint64_t bytes;
    uint32_t stride; /* if not 0, the sources lie this far apart, and only the first is listed */
    int32_t sources, targets;
    int32_t divisor; /* 0 except in an average */
    uint32_t op;
    struct gda_partition partition;
};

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
