/* The arguments of the kernel with which a transfer agent copies a list to or from a peer. */
#pragma once

#include <gdactl/types.h>

#define GDA_COPY_LIST_BLOCKS 256U

/* All of it is in host memory. The peer shares the last two; see dataplane/agent/mapped.c. */
struct gda_copy_list_call {
    const gda_entry *entries; /* with addresses for offsets */
    uint32_t count;
    const uint64_t *revoked;
    uint64_t *copying; /* a word for each block */
};
