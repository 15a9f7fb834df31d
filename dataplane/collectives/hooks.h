/* What the rest of a communicator knows of its collectives. */
#ifndef DATAPLANE_COLLECTIVES_HOOKS_H
#define DATAPLANE_COLLECTIVES_HOOKS_H

#include <gdactl/dataplane.h>

#include "dataplane/collectives/policy.h"
#include "devkernels/kernels.h"

struct gda_collectives;

/* Once the cards and teams are known: sets comm->limits, and asks for `words` zeroed control words
 * from word `first` on, which must start a cache line. A whole team asks for the same. */
gda_status gda_collectives_plan(gda_comm *comm, size_t first, size_t *words);

/* Collective, and the last step of making a communicator. */
gda_status gda_collectives_open(gda_comm *comm);

/* Undoes as much as was done, after the communicator's windows have been released. */
void gda_collectives_close(gda_comm *comm);

/* Words for a fault's site and dispute, or NULL for a number that is neither. */
const char *gda_site_name(unsigned site);
const char *gda_dispute_name(unsigned dispute);

/* TRANSITIONAL: switch to dataplane/private.h. */
#include "dataplane/private.h"
#define gda_private_launch(comm, kernel, blocks, lanes, args, stream)                              \
    ((void)(args), gda_private_stream_warm(comm, stream))
#define gda_private_send_recv(list, count, options, order, comm, stream)                           \
    gda_private_send_recv_overlapping(list, count, comm, stream)

#endif
