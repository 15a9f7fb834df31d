/* The address exchange of a one-host job: a star of Unix sockets, with rank 0 at its centre. */
#ifndef CTRL_JOB_EXCHANGE_H
#define CTRL_JOB_EXCHANGE_H

#include <gdactl/dataplane.h>

/* Returns once every rank has arrived, or names those that have not. */
gda_status exchange_open(const char *address, int rank, int size, uint64_t timeout,
                         gda_exchange *exchange);

#endif
