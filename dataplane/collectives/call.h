/* A collective on its way from the checks of calls.c to the kernel's arguments of launch.c. */
#pragma once

#include "dataplane/collectives/collectives.h"
#include "dataplane/collectives/plan.h"

/* A buffer holds `count` elements, or that many for each rank. */
struct gda_buffer_use {
    bool reduces, sliced_send, sliced_recv;
};

struct gda_operand {
    char *start;
    size_t bytes; /* 0 where this rank has no use for it */
    struct gda_mapping mapping;
};

struct gda_checked_call {
    const struct gda_collective *collective;
    struct gda_buffer_use kind;
    size_t bytes; /* of `count` elements */
    struct gda_operand send, recv;
    gda_parts *parts; /* room for a copy, which only an all-to-all-v fills in */
};

/* `args` are in the communicator, until its next call. */
struct gda_prepared {
    struct gda_plan plan;
    const void *args;
    size_t bytes;
};

gda_status gda_call_prepare(struct gda_collectives *state, const struct gda_checked_call *call,
                            struct gda_prepared *prepared);
