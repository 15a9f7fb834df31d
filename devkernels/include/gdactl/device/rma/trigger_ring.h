/*
 * The lock-free ring through which any number of threads hand triggers to the engine. Private.
 *
 * A trigger takes one to three slots of two words:
 *
 *   signal, fence, flush, quiet     header  operand
 *   accumulate, packet, message     header  operand | to  bytes
 *   put, get                        header  from    | to  bytes
 *   put with signal (and flush)     header  from    | to  bytes | operand  word
 *
 * The top bit of every word is 1 on even laps and 0 on odd ones. So a zeroed ring is empty, a slot
 * is never cleared, any operand is legal, and the words may arrive in any order.
 */
#pragma once

#include <gdactl/device/rma/wait.h>

enum gda_opcode {
    GDA_DO_PUT = 1,
    GDA_DO_GET,
    GDA_DO_SIGNAL,
    GDA_DO_PUT_SIGNAL,
    GDA_DO_PUT_SIGNAL_FLUSH,
    GDA_DO_ACCUMULATE,
    GDA_DO_PACKET,  /* the operand is its data, and `bytes` its flag */
    GDA_DO_MESSAGE, /* the operand is the address of its bytes, which the engine frees */
    GDA_DO_FENCE,
    GDA_DO_FLUSH,
    GDA_DO_QUIET, /* a flush that also waits until the target's readers can see everything */
    GDA_OPCODES,
};

/* A window's number and an offset in it. No window is made that would not fit. */
#define GDA_OFFSET_BITS 48
#define GDA_ADDRESS(window, offset) ((uint64_t)(window) << GDA_OFFSET_BITS | (offset))
#define GDA_ADDRESS_WINDOW(address) ((unsigned)((address) >> GDA_OFFSET_BITS))
#define GDA_ADDRESS_OFFSET(address) ((address) & ((UINT64_C(1) << GDA_OFFSET_BITS) - 1))

/* Beside a call's flags, for a barrier's signal: a NIC may otherwise let it overtake other ones. */
#define GDA_AFTER_SIGNALS 4U
#define GDA_START(flags) ((flags) & ~GDA_AFTER_SIGNALS)

/* A call whose arguments have been checked. */
struct gda_trigger {
    uint32_t opcode, flags, signal, endpoint;
    uint64_t to, from; /* GDA_ADDRESS */
    uint64_t bytes, operand;
    /* A GPU sends the source of an 8-byte put with signal along, to spare the engine a copy. */
    uint64_t has_word, word;
};

#define GDA_LAP (UINT64_C(1) << 63)
#define GDA_TRIGGER_SLOTS(opcode)                                                                  \
    ((opcode) == GDA_DO_SIGNAL || (opcode) >= GDA_DO_FENCE                  ? 1U                   \
     : (opcode) == GDA_DO_PUT_SIGNAL || (opcode) == GDA_DO_PUT_SIGNAL_FLUSH ? 3U                   \
                                                                            : 2U)
#define GDA_HAS_SOURCE(opcode) ((opcode) < GDA_DO_ACCUMULATE && (opcode) != GDA_DO_SIGNAL)

/* Polls of the cached tail for each read of the engine's. */
#define GDA_TAIL_POLL_INTERVAL 128U

/* Positions start two laps short of wrapping, so that every busy ring tests the wrap. */
#define GDA_RING_START(ring) (-(UINT64_C(2) << (ring).order))
#define GDA_RING_WORD(ring, position)                                                              \
    ((ring).slots + 2 * ((position) & ((UINT64_C(1) << (ring).order) - 1)))
#define GDA_RING_LAP(ring, position) (~((position) >> (ring).order) << 63)

GDA_DEVICE void gda_ring_write(struct gda_ring ring, uint64_t position, uint64_t low, uint64_t high)
{
    uint64_t *slot = GDA_RING_WORD(ring, position), lap = GDA_RING_LAP(ring, position);
    struct gda_pair pair = {(low & ~GDA_LAP) | lap, (high & ~GDA_LAP) | lap};

    /* Pairs with the loads in gda_ring_pop. */
    gda_publish_pair(slot, pair);
}

GDA_DEVICE void gda_ring_fill(struct gda_ring ring, uint64_t position, struct gda_trigger trigger)
{
    uint64_t header = trigger.opcode | trigger.flags << 8 | trigger.signal << 16 |
                      (uint64_t)trigger.endpoint << 24 | trigger.has_word << 60 |
                      trigger.word >> 63 << 61 | trigger.operand >> 63 << 62;

    gda_ring_write(ring, position, header,
                   GDA_HAS_SOURCE(trigger.opcode) ? trigger.from : trigger.operand);
    if (GDA_TRIGGER_SLOTS(trigger.opcode) > 1)
        gda_ring_write(ring, position + 1, trigger.to, trigger.bytes);
    if (GDA_TRIGGER_SLOTS(trigger.opcode) > 2)
        gda_ring_write(ring, position + 2, trigger.operand, trigger.word);
}

/* Pushes for one thread, and gives the position after the trigger. With `fenced`, the engine sees
 * all that the thread has seen. A failure leaves a gap in the ring, so it must become a fault. */
GDA_DEVICE gda_status gda_ring_push(const struct gda_ring *shared,
                                    const struct gda_wait_control *wait,
                                    const struct gda_trigger *trigger, bool fenced, uint64_t *end)
{
    struct gda_ring ring = *shared;
    /* The producers cache the tail, because the engine's is in host memory. */
    uint64_t tail = gda_arch_load_device(ring.head + GDA_LINE);
    uint64_t position = gda_arch_reserve(ring.head, GDA_TRIGGER_SLOTS(trigger->opcode));
    gda_status status = GDA_PENDING;

    *end = position + GDA_TRIGGER_SLOTS(trigger->opcode);
    if (fenced)
        gda_prepare_publish();
    /* The writes are inside the loop, since a lane that has left it may wait for its warp. */
    for (struct gda_spin spin = {0, 0}; status == GDA_PENDING;) {
        if (GDA_LIKELY(*end - tail <= UINT64_C(1) << ring.order)) {
            gda_ring_fill(ring, position, *trigger);
            status = GDA_OK;
        } else {
            /* The first producer that waits reads the engine's tail. The rest read it rarely, in
             * case the cached one is stale. Pairs with the release in gda_ring_retire. */
            bool looks = !GDA_SLOW_HOST_READS || position - tail <= UINT64_C(1) << ring.order ||
                         spin.spins % GDA_TAIL_POLL_INTERVAL == GDA_TAIL_POLL_INTERVAL - 1;
            uint64_t *copy = ring.head + GDA_LINE;
            uint64_t newer = looks ? gda_arch_load_acquire(ring.tail) : gda_arch_load_device(copy);
            bool moved = (int64_t)(newer - tail) > 0;
            if (moved && looks)
                gda_arch_store_device(copy, newer);
            tail = moved ? newer : tail;
            gda_status waited = moved ? GDA_OK : gda_spin_outlined(&spin, wait, 0);
            status = waited == GDA_OK ? GDA_PENDING : waited;
            /* These are read anew, so that they take no registers during that call. */
            ring = *shared;
            position = *end - GDA_TRIGGER_SLOTS(trigger->opcode);
        }
    }
    return status;
}

/* Whether the flush that ended at `ticket` has finished. Pairs with the release in
 * gda_endpoint_finish. */
GDA_DEVICE bool gda_ring_finished(struct gda_ring ring, uint32_t endpoint, uint64_t ticket)
{
    return (int64_t)(gda_arch_load_acquire(ring.finished + endpoint) - ticket) >= 0;
}
