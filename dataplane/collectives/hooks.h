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

/* These are exported for the programs and libraries of the same release only. */
GDA_API gda_status gda_private_launch(gda_comm *comm, unsigned kernel, unsigned blocks,
                                      unsigned lanes, const void *args, void *stream);

/* Any collective. What it does not use is zero. */
struct gda_order {
    enum gda_site site;
    const void *send;
    void *recv;
    size_t count;
    gda_type type;
    gda_op op;
    int root;
    const gda_parts *parts;
    struct gda_rounds rounds; /* to loop inside the kernel */
    unsigned *blocks;         /* if not NULL, is told the grid */
    bool may_overlap;         /* a call's sends and receives, whose result is then undefined */
};
GDA_API gda_status gda_private_collective(const struct gda_order *order, gda_comm *comm,
                                          void *stream);
/* gda_send_recv with the order's last three fields. */
GDA_API gda_status gda_private_send_recv(const gda_transfer *transfers, size_t count,
                                         const gda_transfer_options *options,
                                         const struct gda_order *order, gda_comm *comm,
                                         void *stream);

#endif
