/* What collectives record of themselves in host memory: the last few always, and all of them, with
 * their times, in a trace. */
#pragma once

#include <stdint.h>

/* A call's label says what it is. The host works it out, and the kernel only copies it. */
#define GDA_LABEL(func, type, op, kernel, bytes)                                                   \
    ((uint64_t)(func) | (uint64_t)(type) << 8 | (uint64_t)(op) << 12 | (uint64_t)(kernel) << 16 |  \
     (uint64_t)(bytes) << 24)
#define GDA_LABEL_FUNC(label) ((unsigned)((label) & 0xff))
#define GDA_LABEL_TYPE(label) ((unsigned)((label) >> 8 & 0xf))
#define GDA_LABEL_OP(label) ((unsigned)((label) >> 12 & 0xf))
#define GDA_LABEL_KERNEL(label) ((unsigned)((label) >> 16 & 0xff))
#define GDA_LABEL_BYTES(label) ((label) >> 24)

#define GDA_RECENT_CALLS 8U

/* A trace is a ring of entries, by the call's number. Each word has the low bits of that number
 * above its value, so that the host can tell a whole entry with no fence. */
#define GDA_TRACE_CALLS 65536U
enum {
    GDA_TRACE_LABEL_LOW,
    GDA_TRACE_LABEL_HIGH,
    GDA_TRACE_ARRIVAL, /* this and the next are the low bits of gda_clock_ns() */
    GDA_TRACE_END,
    GDA_TRACE_WORDS,
};
#define GDA_TRACE_BITS 44
#define GDA_TRACE_VALUE(word) ((word) & ((UINT64_C(1) << GDA_TRACE_BITS) - 1))
#define GDA_TRACE_WORD(number, value)                                                              \
    ((uint64_t)(number) << GDA_TRACE_BITS | GDA_TRACE_VALUE(value))
#define GDA_TRACE_ENTRY(ring, number) ((ring) + (number) % GDA_TRACE_CALLS * GDA_TRACE_WORDS)

/* A call's `trace` points to two words in the device's memory. */
enum {
    GDA_TRACE_LAST_END, /* the last call's GDA_TRACE_END */
    GDA_TRACE_RING,     /* the address of the ring */
};

/* The arguments of the kernel that tells the host the device's time. */
struct gda_clock_reading {
    uint64_t *time;
    const uint64_t *trace;
};
