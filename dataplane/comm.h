/* A communicator as the sum of its parts. For the files of this folder and for tests only. */
#pragma once

#include "dataplane/collectives/collectives.h"

struct gda_comm {
    struct gda_rma rma; /* first, for gda_rma_of */
    struct gda_device device;
    struct gda_bootstrap boot;
    struct gda_ipc ipc;
    struct gda_control control;
    struct gda_windows window_table;
    struct gda_buffers buffers;
    struct gda_net net;
    struct gda_engine *engine;
    struct gda_collectives collectives;
    struct gda_block scratch;
    uint64_t splits;
    bool leaving;
};
_Static_assert(offsetof(gda_comm, rma) == 0, "gda_rma_of casts a communicator");
