/* The arguments of the kernel with which a transfer agent copies a list to or from a peer. */
#pragma once

#include <gdactl/types.h>

#define GDA_COPY_LIST_ENTRIES 4096U

/* In the GPU's memory, where each kernel leaves the first three as 0, and again in the host's. */
struct gda_copy_list {
    uint64_t started, ended; /* blocks */
    uint64_t verdict;        /* one more than `revoked` was */
    uint64_t done;           /* on the host: the number of the last call that has ended */
    gda_entry entries[GDA_COPY_LIST_ENTRIES]; /* with addresses for offsets */
};

struct gda_copy_list_call {
    struct gda_copy_list *list;
    uint32_t count;
    uint64_t number, *done;
    const uint64_t *revoked; /* these two are in the peer's gate; see dataplane/agent/mapped.c */
    uint64_t *copying;
};
