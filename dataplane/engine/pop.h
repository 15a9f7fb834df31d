/* The consumer's end of <gdactl/device/ring.h>. */
#ifndef DATAPLANE_POP_H
#define DATAPLANE_POP_H

#include <gdactl/device/ring.h>

/* Pairs with the release in gda_ring_write, or the fence in gda_ring_push. */
static inline bool gda_ring_read(struct gda_ring ring, uint64_t position, uint64_t words[2])
{
    const uint64_t *slot = GDA_RING_WORD(ring, position);
    uint64_t lap = GDA_RING_LAP(ring, position);

    words[0] = gda_port_load_acquire(slot) ^ lap;
    words[1] = gda_port_load_acquire(slot + 1) ^ lap;
    return !((words[0] | words[1]) & GDA_LAP);
}

/* Returns the slots of the trigger at `position`, or 0 while it is not whole. An opcode that is
 * none takes one slot, and is the caller's to refuse. */
static inline unsigned gda_ring_pop(struct gda_ring ring, uint64_t position,
                                    struct gda_trigger *trigger)
{
    uint64_t words[6] = {0};

    if (!gda_ring_read(ring, position, words))
        return 0;
    uint32_t opcode = words[0] & 0xff;
    unsigned slots = opcode ? GDA_TRIGGER_SLOTS(opcode) : 1;
    if ((slots > 1 && !gda_ring_read(ring, position + 1, words + 2)) ||
        (slots > 2 && !gda_ring_read(ring, position + 2, words + 4)))
        return 0;
    *trigger = (struct gda_trigger){
        .opcode = opcode,
        .flags = words[0] >> 8 & 0xff,
        .signal = words[0] >> 16 & 0xff,
        .track = (uint32_t)(words[0] >> 24),
        .to = words[2],
        .from = GDA_HAS_SOURCE(opcode) ? words[1] : 0,
        .bytes = words[3],
        .operand = (GDA_HAS_SOURCE(opcode) ? words[4] : words[1]) | words[0] >> 62 << 63,
        .has_word = words[0] >> 60 & 1,
        .word = words[5] | words[0] >> 61 << 63,
    };
    return slots;
}

/* Frees the slots before `position`. Pairs with the acquire in gda_ring_push. */
static inline void gda_ring_retire(struct gda_ring ring, uint64_t position)
{
    gda_port_store_release(ring.tail, position);
}

#endif
