/* The arguments of the kernel that packs small buffers into one, for a fused collective. */
#pragma once

#include <gdactl/types.h>

#define GDA_PACK_BUFFERS 128U
#define GDA_PACK_LANES 256U

/* Slice s of the buffer has `bytes`, and is packed at s * stride + at. */
struct gda_packed {
    char *data;
    uint32_t at, bytes;
};

struct gda_pack_call {
    char *packed;
    uint32_t stride, slices, count;
    bool unpacks;
    struct gda_packed buffers[GDA_PACK_BUFFERS];
};
