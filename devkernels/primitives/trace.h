/* Writes a collective's entry in the trace. One lane of the first block does it all.
 *
 * A kernel cannot end before its stores to the host have arrived. So a short call leaves its end in
 * the device's memory, and the next call, or the next reading of the clock, passes that on. */
#pragma once

#include <gdactl/device.h>

#include "devkernels/launch/collectives.h"

/* Copies the last call's end to the ring, which it returns. */
GDA_DEVICE uint64_t *gda_trace_publish_end(const uint64_t *trace)
{
    struct gda_pair words = gda_arch_load_pair(trace);
    uint64_t end = words.low, *ring = (uint64_t *)words.high;

    gda_arch_store(GDA_TRACE_ENTRY(ring, end >> GDA_TRACE_BITS) + GDA_TRACE_END, end);
    return ring;
}

GDA_DEVICE void gda_trace_arrival(const struct gda_common *call, uint64_t number)
{
    uint64_t arrival = GDA_TRACE_WORD(number, gda_clock_ns());
    uint64_t *entry = GDA_TRACE_ENTRY(gda_trace_publish_end(call->trace), number);
    struct gda_pair label = {GDA_TRACE_WORD(number, call->label),
                             GDA_TRACE_WORD(number, call->label >> GDA_TRACE_BITS)};

    gda_arch_store_pair(entry + GDA_TRACE_LABEL_LOW, label);
    gda_arch_store(entry + GDA_TRACE_ARRIVAL, arrival);
}

GDA_DEVICE void gda_trace_end(const struct gda_common *call, uint64_t number)
{
    gda_arch_store(call->trace + GDA_TRACE_LAST_END, GDA_TRACE_WORD(number, gda_clock_ns()));
    if (call->reports_end)
        gda_trace_publish_end(call->trace);
}

GDA_DEVICE void gda_trace_read_clock(const struct gda_clock_reading *reading)
{
    gda_arch_store(reading->time, gda_clock_ns());
    gda_trace_publish_end(reading->trace);
}
