/* The NVLink and xGMI links of a finished host's GPUs. */
#pragma once

#include "ctrl/topology/model.h"

enum topo_link_type {
    TOPO_NVLINK,
    TOPO_XGMI,
};

/* By that enum: as people write it, and as the key in YAML and JSON. */
extern const char *const topo_link_type_names[], *const topo_link_type_keys[];

enum {
    TOPO_UNCOUNTED = -1,
    TOPO_MAX_LINKS = 127, /* in any one count */
};

/* One GPU's links, counted by where they end. */
struct topo_gpu_links {
    enum topo_link_type type;
    /* By index in host->gpus, or NULL for none. TOPO_UNCOUNTED is at least one. */
    signed char *peers;
    /* TOPO_UNCOUNTED where the source shows only pairs; `peers` then includes what switches join */
    int switches;
    int others; /* to a CPU, or to a GPU that is not listed; may be TOPO_UNCOUNTED too */
    int down;   /* as NVML reports them, which includes those that were never wired */
};

/* Records that the source knows the GPU's links, and returns them. NULL fails the load. */
struct topo_gpu_links *topo_know_links(struct topo *topo, struct topo_node *gpu,
                                       enum topo_link_type type);

/* Adds to one of the counts above. */
void topo_count_links(int *count, int more);

/* Adds links from a GPU whose links are known. A `peer` that is no other GPU counts as `others`. */
void topo_add_links(struct topo *topo, const struct topo_host *host, const struct topo_node *gpu,
                    const struct topo_node *peer, int count);

/* Whether an xGMI path of this weight, as the kernel and rocm-smi give it, is a single hop. */
bool topo_xgmi_is_direct(uint64_t weight);

/* The links from the GPU to the peer: those in `peers`, and with those through switches. */
int topo_direct_links(const struct topo_node *gpu, const struct topo_node *peer);
int topo_links_between(const struct topo_node *gpu, const struct topo_node *peer);

/* All its links that are up, where an uncounted pair is one. 0 if they are unknown. */
int topo_link_total(const struct topo_host *host, const struct topo_node *gpu);

/* Whether any of the host's GPUs has a link, up or down. */
bool topo_has_links(const struct topo_host *host);

/* Says how the GPU's links fall short of those of the host's other GPUs. False if they do not. */
bool topo_lacks_links(const struct topo_host *host, const struct topo_node *gpu, char *text,
                      size_t size);
