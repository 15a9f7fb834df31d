/* For the benchmarks that run beside MPI: its all-gather as a bootstrap, and ending on an error. */
#pragma once

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include <gdactl/dataplane.h>
#include <mpi.h>

static inline void check(gda_status status)
{
    if (status != GDA_OK) {
        fprintf(stderr, "%s: %s\n", program_invocation_short_name, gda_last_error());
        MPI_Abort(MPI_COMM_WORLD, 1);
        abort();
    }
}

static inline gda_status gather(void *context, const void *mine, void *all, size_t bytes,
                                uint64_t timeout)
{
    (void)context, (void)timeout;
    MPI_Allgather(mine, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE, MPI_COMM_WORLD);
    return GDA_OK;
}
