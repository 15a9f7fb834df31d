/* What the launches of dispatch, combine and the fused norm have in common. */
#pragma once

#include "dataplane/comm.h"
#include "devkernels/launch/experts.h"

/* Prepares the communicator for launches of so many blocks, and waits for its kernels. */
gda_status gda_grid_open(gda_comm *comm, unsigned blocks);
struct gda_grid gda_grid_of(const gda_comm *comm, unsigned blocks);

/* Where the team finds a checked array, or all zero. Between gda_buffers_begin_call and its end. */
struct gda_peer_pointers gda_grid_pointers(gda_comm *comm, const struct gda_array *array);
bool gda_arrays_overlap(const struct gda_array *one, const struct gda_array *other);
