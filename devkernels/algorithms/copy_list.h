/* Copies a list, with a warp for each entry, unless the peer has revoked its memory. */
#pragma once

#include <gdactl/device/arch/arch.h>

#include "devkernels/launch/copy_list.h"

GDA_DEVICE void gda_copy_list(const struct gda_copy_list_call *call)
{
    unsigned warps = (gda_block().size + GDA_WARP - 1) / GDA_WARP;
    uint64_t *copying = call->copying + gda_block_index();
    bool revoked = false;

    if (gda_block().rank == 0) {
        gda_arch_store(copying, 1);
        /* Pairs with the store in agent_mapped_revoke: one of the two sees the other's word. */
        gda_arch_fence();
        revoked = gda_arch_load(call->revoked);
    }
    unsigned count = gda_arch_any(gda_block(), revoked) ? 0 : call->count;
    GDA_NO_UNROLL
    for (unsigned i = gda_block_index() * warps + gda_block().rank / GDA_WARP; i < count;
         i += gda_block_count() * warps) {
        gda_entry entry = call->entries[i];
        gda_arch_copy(gda_warp(), (char *)entry.to, (const char *)entry.from, entry.bytes);
    }
    gda_sync(gda_block());
    /* Pairs with the load in kernels_have_ended. */
    if (gda_block().rank == 0)
        gda_arch_store_release(copying, 0);
}
