/* A rank's NICs: the verbs that drive them, their ports, and the choice of a GID. */
#pragma once

#include <infiniband/mlx5dv.h>

#include "dataplane/base/error.h"

/* The functions of libibverbs and libmlx5, which library.c loads when they are first needed. */
#define RDMA_EACH_VERB(X)                                                                          \
    X(ibv_fork_init)                                                                               \
    X(ibv_get_device_list)                                                                         \
    X(ibv_free_device_list)                                                                        \
    X(ibv_get_device_name)                                                                         \
    X(ibv_open_device)                                                                             \
    X(ibv_close_device)                                                                            \
    X(ibv_query_device)                                                                            \
    X(ibv_query_port)                                                                              \
    X(ibv_query_pkey)                                                                              \
    X(ibv_get_async_event)                                                                         \
    X(ibv_ack_async_event)                                                                         \
    X(ibv_event_type_str)                                                                          \
    X(_ibv_query_gid_ex)                                                                           \
    X(ibv_alloc_pd)                                                                                \
    X(ibv_dealloc_pd)                                                                              \
    X(ibv_reg_mr_iova2)                                                                            \
    X(ibv_reg_dmabuf_mr)                                                                           \
    X(ibv_dereg_mr)                                                                                \
    X(ibv_create_cq)                                                                               \
    X(ibv_destroy_cq)                                                                              \
    X(ibv_create_qp)                                                                               \
    X(ibv_modify_qp)                                                                               \
    X(ibv_query_ece)                                                                               \
    X(ibv_set_ece)                                                                                 \
    X(ibv_destroy_qp)                                                                              \
    X(ibv_wc_status_str)
#define RDMA_EACH_MLX5_VERB(X)                                                                     \
    X(mlx5dv_is_supported)                                                                         \
    X(mlx5dv_create_cq)                                                                            \
    X(mlx5dv_create_qp)                                                                            \
    X(mlx5dv_init_obj)
/* libmlx5 leads to the first two, in the libibverbs that it needs. */
#define RDMA_EACH_DEVX_VERB(X)                                                                     \
    X(ibv_create_ah)                                                                               \
    X(ibv_destroy_ah)                                                                              \
    X(mlx5dv_devx_alloc_uar)                                                                       \
    X(mlx5dv_devx_free_uar)                                                                        \
    X(mlx5dv_devx_umem_reg)                                                                        \
    X(mlx5dv_devx_umem_reg_ex)                                                                     \
    X(mlx5dv_devx_umem_dereg)                                                                      \
    X(mlx5dv_devx_query_eqn)                                                                       \
    X(mlx5dv_devx_obj_create)                                                                      \
    X(mlx5dv_devx_obj_modify)                                                                      \
    X(mlx5dv_devx_obj_query)                                                                       \
    X(mlx5dv_devx_obj_destroy)
#define RDMA_EACH_DATA_DIRECT_VERB(X)                                                              \
    X(mlx5dv_get_data_direct_sysfs_path)                                                           \
    X(mlx5dv_reg_dmabuf_mr)

#define RDMA_DECLARE(name) __typeof__(name) *(name);
extern struct rdma_verbs {
    RDMA_EACH_VERB(RDMA_DECLARE)
    RDMA_EACH_MLX5_VERB(RDMA_DECLARE)
    RDMA_EACH_DEVX_VERB(RDMA_DECLARE)
    /* Headers before rdma-core 54 lack these. */
    int (*mlx5dv_get_data_direct_sysfs_path)(struct ibv_context *context, char *path, size_t size);
    struct ibv_mr *(*mlx5dv_reg_dmabuf_mr)(struct ibv_pd *domain, uint64_t offset, size_t bytes,
                                           uint64_t address, int fd, int access, int mlx5_access);
} verbs;

/* Each fills in its part of `verbs`. */
gda_status rdma_load_verbs(void);
gda_status rdma_load_mlx5(void);
gda_status rdma_load_devx(void);
gda_status rdma_load_data_direct(void);
/* Before anything is registered. */
void rdma_guard_against_fork(void);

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
    uint16_t lid, floating_lid;         /* the second is for other subnets, or 0 */
    uint8_t mtu, reads;                 /* reads and atomics that may be in flight */
    bool ethernet, global, atomics;
};

/* A completion queue that several of the engine's queue pairs share. */
struct rdma_cq {
    struct ibv_cq *handle;
    unsigned depth; /* of each of those */
    size_t room;    /* the entries that none has reserved */
    struct rdma_cq *next;
};

/* One port, as one communicator uses it. */
struct rdma_nic {
    char name[RDMA_NAME];
    uint8_t port;
    uint16_t pkey_index;
    int most_completions;
    struct rdma_device *device; /* the process's, as are the next two */
    struct ibv_context *context;
    struct ibv_pd *domain;
    struct rdma_cq *cqs; /* newest first */
    struct ibv_mr *scratch;
};

/* device.c */
/* Finds the device by the NIC's name, and fills in the NIC's context and domain. */
gda_status rdma_device_open(struct rdma_nic *nic);
void rdma_device_close(struct rdma_nic *nic);
/* Takes an asynchronous event, if one has come. Whoever takes it, all users learn of a fatal one.
 */
bool rdma_device_event(const struct rdma_nic *nic, enum ibv_event_type *type);
bool rdma_device_failed(const struct rdma_nic *nic);
/* For a raw queue: it gives a doorbell, which other queues may share. NULL if none can be had.
 * `*refused` says that the NIC had no page for a new one. */
struct ibv_td *rdma_thread_domain(const struct rdma_nic *nic, bool *refused);

/* gid.c */
struct rdma_gid_filter {
    int index, bits; /* -1 where they are not given */
    union ibv_gid prefix;
};

gda_status rdma_gid_parse(const char *text, struct rdma_gid_filter *filter);
gda_status rdma_gid_choose(const struct rdma_nic *nic, int length,
                           const struct rdma_gid_filter *filter, struct rdma_port *port);
/* RDMA_FAMILIES where they have no way to talk. */
enum rdma_family rdma_common_family(const struct rdma_port *ours, const struct rdma_port *theirs);

/* nic.c: fails with a message for a verb that has returned `error`, or NULL and errno. */
gda_status rdma_verb_failed(const struct rdma_nic *nic, int error, const char *what);
