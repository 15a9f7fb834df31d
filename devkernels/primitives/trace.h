/* Writes a collective's entry in the trace. One lane of the first block does it all.
 *
 * A kernel cannot end before its stores to the host have arrived. So a short call leaves its end in
 * the device's memory, and the next call, or the next reading of the clock, passes that on. */
#pragma once

#include <gdactl/device.h>

#include "devkernels/launch/collectives.h"

GDA_DEVICE void gda_trace_publish_end(uint64_t *ring, uint64_t end)
{
    gda_arch_store(GDA_TRACE_ENTRY(ring, end >> GDA_TRACE_BITS) + GDA_TRACE_END, end);
}

GDA_DEVICE void gda_trace_arrival(const struct gda_common *call, uint64_t number)
{
    uint64_t last_end = gda_arch_load(call->comm.control + GDA_LAST_END_AT);
    uint64_t *entry = GDA_TRACE_ENTRY(call->trace, number);
    struct gda_pair label = {GDA_TRACE_WORD(number, call->label),
                             GDA_TRACE_WORD(number, call->label >> GDA_TRACE_BITS)};

    gda_arch_store(entry + GDA_TRACE_ARRIVAL, GDA_TRACE_WORD(number, gda_clock_ns()));
    gda_arch_store_pair(entry + GDA_TRACE_LABEL_LOW, label);
    gda_trace_publish_end(call->trace, last_end);
}

GDA_DEVICE void gda_trace_end(const struct gda_common *call, uint64_t number)
{
    uint64_t end = GDA_TRACE_WORD(number, gda_clock_ns());

    gda_arch_store(call->comm.control + GDA_LAST_END_AT, end);
    if (call->reports_end)
        gda_trace_publish_end(call->trace, end);
}

GDA_DEVICE void gda_trace_read_clock(const struct gda_clock_reading *reading)
{
    gda_arch_store(reading->time, gda_clock_ns());
    gda_trace_publish_end(reading->ring, gda_arch_load(reading->control + GDA_LAST_END_AT));
}
