/* What a communicator must do about its registrations when it ends. */
#ifndef NCCL_MEMORY_H
#define NCCL_MEMORY_H

#include "contrib/nccl/task.h"

/* Frees the handles of what is still registered. The windows go with the communicator. */
void memory_free_handles(struct ncclComm *comm);

#endif
