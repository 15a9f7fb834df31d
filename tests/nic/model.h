/* What a test can ask of the NIC model besides verbs. All of it concerns the calling process. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Counts run from the start of the process, so compare two readings. */
struct nic_model_counts {
    uint64_t live; /* device lists, contexts, domains, regions, channels and queues not released */
    uint64_t calls, failed_calls; /* set-up calls, and those that were made to fail */
    uint64_t violations;
    uint64_t doorbells, requests, lookups;
    uint64_t overtakes;    /* requests that arrived before an earlier one of their queue */
    uint64_t lost_atomics; /* updates that another NIC overwrote */
    uint64_t dmabuf_regions, data_direct_regions, dmabuf_umems; /* made from nic_model_dmabufs */
    char last_violation[256];
};

struct nic_model_counts nic_model_counts(void);

/* Makes the Nth set-up call from now fail, or with 0, none. */
void nic_model_fail_call(uint64_t nth);

/* Takes mlx5_<index>'s link down, until it is restored or the settings are next read. */
void nic_model_fail_link(unsigned index);
void nic_model_restore_link(unsigned index);

/* Reports a fatal error of mlx5_<index> as an asynchronous event, and in no other way. */
void nic_model_fail_device(unsigned index);

/* A model of a GPU's driver exports a file that is as long as the memory, and begins with this. */
struct nic_model_dmabuf {
    uint64_t magic;
    char *start; /* in this process */
    bool by_pcie;
};
#define NIC_MODEL_DMABUF UINT64_C(0x6675622d616d64)
