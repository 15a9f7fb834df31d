/* The consumer's end of <gdactl/device/rma/trigger_ring.h>. */
#pragma once

#include <gdactl/device/rma/trigger_ring.h>

/* A trigger as it stood in the ring, with its lap bits. Words past its last slot are stale. */
struct gda_popped {
    uint64_t words[6];
};

/* Pairs with the release in gda_ring_write, or the fence in gda_ring_push. */
static inline bool gda_ring_read(struct gda_ring ring, uint64_t position, uint64_t words[2])
{
    const uint64_t *slot = GDA_RING_WORD(ring, position);
    uint64_t stale = position << (63 - ring.order); /* in its top bit */

    words[0] = gda_arch_load_acquire(slot);
    words[1] = gda_arch_load_acquire(slot + 1);
    return (words[0] ^ stale) & (words[1] ^ stale) & GDA_LAP;
}

/* An invalid opcode takes one slot, and the caller rejects it. */
static inline unsigned gda_popped_slots(const struct gda_popped *popped)
{
#define MORE(opcode) [opcode] = GDA_TRIGGER_SLOTS(opcode) - 1
    /* A table, since branches are most of a pop's time. */
    static const uint8_t more[UINT8_MAX + 1] = {
        MORE(GDA_DO_PUT),        MORE(GDA_DO_GET),
        MORE(GDA_DO_PUT_SIGNAL), MORE(GDA_DO_PUT_SIGNAL_FLUSH),
        MORE(GDA_DO_ACCUMULATE), MORE(GDA_DO_PACKET),
        MORE(GDA_DO_MESSAGE),
    };
#undef MORE
    return 1U + more[(uint8_t)popped->words[0]];
}

/* Returns the slots of the trigger at `position`, or 0 while it is not whole. */
static inline unsigned gda_ring_pop(struct gda_ring ring, uint64_t position,
                                    struct gda_popped *popped)
{
    if (!gda_ring_read(ring, position, popped->words))
        return 0;
    /* Constants, so that the next position need not wait for these loads. */
    unsigned slots = gda_popped_slots(popped);
    if (GDA_LIKELY(slots == 1))
        return 1;
    if (!gda_ring_read(ring, position + 1, popped->words + 2))
        return 0;
    if (slots == 2)
        return 2;
    return gda_ring_read(ring, position + 2, popped->words + 4) ? 3 : 0;
}

static inline struct gda_trigger gda_ring_decode(const struct gda_popped *popped)
{
    const uint64_t *words = popped->words;
    unsigned slots = gda_popped_slots(popped);
    uint64_t header = words[0] & ~GDA_LAP, second = words[1] & ~GDA_LAP;
    uint32_t opcode = header & 0xff;
    uint64_t operand = slots > 2 ? words[4] & ~GDA_LAP : GDA_HAS_SOURCE(opcode) ? 0 : second;

    return (struct gda_trigger){
        .opcode = opcode,
        .flags = header >> 8 & 0xff,
        .signal = header >> 16 & 0xff,
        .endpoint = (uint32_t)(header >> 24),
        .to = slots > 1 ? words[2] & ~GDA_LAP : 0,
        .from = GDA_HAS_SOURCE(opcode) ? second : 0,
        .bytes = slots > 1 ? words[3] & ~GDA_LAP : 0,
        .operand = operand | header >> 62 << 63,
        .has_word = header >> 60 & 1,
        .word = (slots > 2 ? words[5] & ~GDA_LAP : 0) | header >> 61 << 63,
    };
}

/* Frees the slots before `position`. Pairs with the acquire in gda_ring_push. */
static inline void gda_ring_retire(struct gda_ring ring, uint64_t position)
{
    gda_arch_store_release(ring.tail, position);
}
