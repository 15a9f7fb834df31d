/* Copies small buffers into one, or back, with a warp for each slice. */
#pragma once

#include <gdactl/device/arch/arch.h>

#include "devkernels/launch/pack.h"

GDA_DEVICE void gda_pack(const struct gda_pack_call *call)
{
    unsigned warps = (gda_block().size + GDA_WARP - 1) / GDA_WARP;

    GDA_NO_UNROLL
    for (unsigned item = gda_block_index() * warps + gda_block().rank / GDA_WARP;
         item < call->count * call->slices; item += gda_block_count() * warps) {
        struct gda_packed buffer = call->buffers[item % call->count];
        uint64_t slice = item / call->count;
        char *own = buffer.data + slice * buffer.bytes;
        char *packed = call->packed + slice * call->stride + buffer.at;
        gda_arch_copy(gda_warp(), call->unpacks ? own : packed, call->unpacks ? packed : own,
                      buffer.bytes);
    }
}
