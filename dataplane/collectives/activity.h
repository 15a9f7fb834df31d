/* What the host knows of the collectives that have run: counts, the last calls, and the trace. */
#pragma once

#include "dataplane/backends/device.h"
#include "devkernels/launch/collectives.h"

struct gda_collectives;

struct gda_trace;

/* activity.c */
/* Counts a collective of `bytes` for each `count`, and has its kernel record it. The call's func,
 * type and op must be set. */
void gda_note_call(struct gda_collectives *state, struct gda_common *call, unsigned kernel,
                   uint64_t bytes);
void gda_note_transfer(struct gda_collectives *state, const struct gda_listed *transfer);
void gda_note_bytes(struct gda_collectives *state, uint64_t bytes);
void gda_activity_read(const struct gda_collectives *state, gda_activity *activity);
/* Leaves out dispatch, combine and the norm, which are in neither the last calls nor the trace. */
void gda_collectives_activity(const struct gda_collectives *state, gda_activity *activity);
void gda_progress_read(const struct gda_collectives *state, struct gda_progress *progress);

/* trace.c: see gda_private_trace_start and the calls after it. */
gda_status gda_trace_start(struct gda_collectives *state);
void gda_trace_stop(struct gda_trace *trace);
size_t gda_trace_read(struct gda_collectives *state, struct gda_traced_call *calls, size_t most);
/* Stops it first. Takes NULL. */
void gda_trace_free(struct gda_trace *trace);
