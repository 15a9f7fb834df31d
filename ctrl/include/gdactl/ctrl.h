/* Joins the job that this program was started in. */
#ifndef GDACTL_CTRL_H
#define GDACTL_CTRL_H

#include <gdactl/dataplane.h>

/* A field that is zero is taken from its GDA_* variable; docs/settings.md lists them. */
typedef struct gda_job_options {
    size_t struct_size;

    /* With a size, these four stand in for the launcher's, as ranks that are threads need. */
    int rank, size, local_rank;
    const char *address; /* a Unix socket that rank 0 opens: a path, or "@name" */

    const int *gpu; /* default: the local rank, modulo the number of GPUs */

    /* As in gda_comm_options. */
    gda_memory memory;
    unsigned paths, channels, blocks;
    uint64_t timeout;

    const char *nics;     /* narrows the choice of NICs: "mlx5_0,mlx5_2:1", "mlx5_*" or "^mlx5_1" */
    const char *topology; /* a file whose pins, paths and CPUs override discovery */
} gda_job_options;

/* Collective. `options` may be NULL. A program that was started alone is a job of one rank.
 * On a GPU, the calling thread is narrowed to those of its CPUs that are near that GPU, if any are.
 */
GDA_API gda_status gda_job_join(const gda_job_options *options, gda_comm **comm);

/* Like gda_comm_destroy. */
GDA_API gda_status gda_job_leave(gda_comm *comm);

#endif
