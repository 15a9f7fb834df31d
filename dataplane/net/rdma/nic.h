/* A rank's NICs, their ports, and the choice of a GID. */
#ifndef DATAPLANE_NET_RDMA_NIC_H
#define DATAPLANE_NET_RDMA_NIC_H

#include "dataplane/net/rdma/verbs.h"

#define RDMA_MAX_NICS 8U
#define RDMA_NAME 72

/* Two ports use the first of these address families that both have. */
enum rdma_family {
    RDMA_IPV4,
    RDMA_IPV6,
    RDMA_LINK_LOCAL,
    RDMA_FIRST_ROCE, /* RoCE v1, which is not routable */
    RDMA_FAMILIES,
};

struct rdma_port {
    union ibv_gid gids[RDMA_FAMILIES];
    int16_t gid_indices[RDMA_FAMILIES]; /* -1 where it has none */
    uint32_t largest;                   /* bytes in one request */
    uint16_t lid;
    uint8_t mtu, reads; /* reads and atomics that may be in flight */
    bool ethernet, global, atomics;
};

struct rdma_nic {
    char name[RDMA_NAME];
    uint8_t port;
    int most_completions;
    struct ibv_context *context;
    struct ibv_pd *domain;
    struct ibv_cq *completions; /* of all the engine's queue pairs on it */
    struct ibv_mr *scratch, *slots;
};

/* gid.c */
struct rdma_gid_filter {
    int index, bits; /* -1 where they are not given */
    union ibv_gid prefix;
};

gda_status rdma_gid_parse(const char *text, struct rdma_gid_filter *filter);
gda_status rdma_gid_choose(const struct rdma_nic *nic, int entries,
                           const struct rdma_gid_filter *filter, struct rdma_port *port);
/* RDMA_FAMILIES where they have no way to talk. */
enum rdma_family rdma_common_family(const struct rdma_port *ours, const struct rdma_port *theirs);

/* nic.c: fails with a message for a verb that has returned `error`, or NULL and errno. */
gda_status rdma_verb_failed(const struct rdma_nic *nic, int error, const char *what);

#endif
