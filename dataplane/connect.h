#ifndef DATAPLANE_CONNECT_H
#define DATAPLANE_CONNECT_H

#include "dataplane/comm.h"

/* Collective. Checks the options, meets the other ranks, and sets up all that kernels need. */
gda_status gda_connect(gda_comm *comm, const gda_comm_options *options, int *outer);

#endif
