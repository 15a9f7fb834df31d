/* What a communicator keeps for its collectives. */
#ifndef DATAPLANE_COLLECTIVES_STATE_H
#define DATAPLANE_COLLECTIVES_STATE_H

#include "dataplane/comm.h"

struct gda_premul {
    bool used;
    gda_type type;
    uint64_t scalar;
    const void *scalar_at;
};

struct gda_collectives {
    uint32_t scratch;
    struct gda_premul *premuls;
    size_t premul_count;
};

#endif
