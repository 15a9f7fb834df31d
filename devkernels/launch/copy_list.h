/* The arguments of the kernel with which a transfer agent copies a list to or from a peer. */
#pragma once

#include <gdactl/types.h>

#define GDA_COPY_LIST_ENTRIES 4096U

/* In the GPU's memory. The first three start as 0. */
struct gda_copy_list {
    uint64_t started, ended; /* blocks */
    uint64_t verdict;        /* one more than `revoked` was */
    uint64_t padding;
    gda_entry entries[GDA_COPY_LIST_ENTRIES]; /* with addresses for offsets */
};

/* The last two are in host memory that the peer shares; see dataplane/agent/mapped.c. */
struct gda_copy_list_call {
    struct gda_copy_list *list;
    uint32_t count;
    const uint64_t *revoked;
    uint64_t *copying;
};
