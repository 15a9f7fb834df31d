/* Copies a list, with a warp for each entry, unless the peer has revoked its memory. */
#pragma once

#include <gdactl/device/arch/arch.h>

#include "devkernels/launch/copy_list.h"

/* Only the first block to start asks the host, whose word the blocks would read one at a time. */
GDA_DEVICE bool gda_list_is_revoked(const struct gda_copy_list_call *call)
{
    uint64_t verdict = 0;

    if (gda_arch_reserve(&call->list->started, 1) == 0) {
        gda_arch_store(call->copying, 1);
        /* Pairs with the store in agent_mapped_revoke: one of the two sees the other's word. */
        gda_arch_fence();
        gda_arch_store_device(&call->list->verdict, 1 + !!gda_arch_load(call->revoked));
    }
    for (uint64_t spins = 1; !verdict; spins++) {
        verdict = gda_arch_load_device(&call->list->verdict);
        if (!verdict)
            gda_arch_relax(spins);
    }
    return verdict > 1;
}

GDA_DEVICE void gda_list_leave(const struct gda_copy_list_call *call)
{
    /* Pairs with the release below, in the last block. */
    gda_arch_fence();
    if (gda_arch_reserve(&call->list->ended, 1) + 1 != gda_block_count())
        return;
    gda_arch_store_device(&call->list->started, 0);
    gda_arch_store_device(&call->list->ended, 0);
    gda_arch_store_device(&call->list->verdict, 0);
    /* Pairs with the loads in kernels_have_ended and done_in. */
    gda_prepare_publish();
    gda_publish(call->copying, 0);
    gda_publish(call->done, call->number);
}

GDA_DEVICE void gda_copy_list_run(const struct gda_copy_list_call *call)
{
    unsigned warps = (gda_block().size + GDA_WARP - 1) / GDA_WARP;
    bool revoked = gda_block().rank == 0 && gda_list_is_revoked(call);
    unsigned count = gda_arch_any(gda_block(), revoked) ? 0 : call->count;

    GDA_NO_UNROLL
    for (unsigned i = gda_block_index() * warps + gda_block().rank / GDA_WARP; i < count;
         i += gda_block_count() * warps) {
        gda_entry entry = call->list->entries[i];
        gda_arch_copy(gda_warp(), (char *)entry.to, (const char *)entry.from, entry.bytes);
    }
    gda_sync(gda_block());
    if (gda_block().rank == 0)
        gda_list_leave(call);
}
