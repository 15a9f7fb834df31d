/* Places a rank on its host: its NICs and its CPUs. */
#ifndef CTRL_CLIENT_PLACEMENT_H
#define CTRL_CLIENT_PLACEMENT_H

#include <gdactl/ctrl.h>

/* Creates the communicator with the NICs that the topology gives this rank, and leaves the calling
 * thread bound near its GPU. On failure the thread's CPUs are as they were. */
gda_status placement_create(const gda_job_options *job, bool on_gpu,
                            const gda_comm_options *options, gda_comm **comm);

#endif
