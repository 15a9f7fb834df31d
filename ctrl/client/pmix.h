/* PMIx, which mpirun and srun offer. Its library is loaded at the first call. */
#ifndef CTRL_CLIENT_PMIX_H
#define CTRL_CLIENT_PMIX_H

#include "ctrl/protocol/credentials.h"

struct pmix_job {
    int rank, size, local_rank, local_size;
    char name[320];
};

gda_status pmix_get_job(struct pmix_job *job);

/* Rank 0 gives the id and the others take it. Every rank makes as many calls as the others. */
gda_status pmix_pass_id(uint64_t deadline, gda_job_id *id);

#endif
