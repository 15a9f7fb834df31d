/*
 * The ordering rules of RDMA, for the direct path's kernels and the verbs path's engine. Private.
 *
 * Adaptive routing may place a write before any earlier request, whatever its key, and no verb says
 * whether a fabric does. Reads, atomics and the completions of sends keep their place in the NIC.
 * Beyond it, on PCIe, a relaxed key lets a request overtake earlier ones. A strict key does not,
 * but only within one memory. A completion does not prove that a write has left the peer's PCIe
 * queues; a read or an atomic that follows it does. A fenced WQE, and all behind it, wait for
 * those.
 *
 * So a write that must follow others is always fenced, behind a read or an atomic.
 */
#pragma once

#include <gdactl/device/rma/trigger_ring.h>

/* Some registered memory, as one NIC knows it. An address of 0 means that it does not. */
struct gda_key {
    uint64_t address;
    uint32_t relaxed, strict;
};

/* `after_fence` means that the writes before the last gda_fence are not yet known to have arrived.
 */
GDA_DEVICE uint32_t gda_key_for(struct gda_key key, unsigned opcode, bool after_fence)
{
    return after_fence || opcode == GDA_DO_ACCUMULATE ? key.strict : key.relaxed;
}

/* Whether an atomic's strict key is too little, so that it must wait for a read. That key orders
 * nothing between host memory and a GPU's, nor within a GPU that reorders a NIC's writes. */
GDA_DEVICE bool gda_strict_key_fails(bool two_memories, bool gpu_reorders)
{
    return two_memories || gpu_reorders;
}

/* On PCIe one atomic may overtake another. So a signal is fenced behind an unfinished accumulate,
 * and a barrier's signal behind other signals too. */
GDA_DEVICE bool gda_signal_is_fenced(bool follows_accumulate, bool barrier_follows_signal)
{
    return follows_accumulate || barrier_follows_signal;
}
