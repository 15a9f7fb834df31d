/* The functions of libibverbs and libmlx5, which library.c loads when they are first needed. */
#ifndef DATAPLANE_NET_RDMA_VERBS_H
#define DATAPLANE_NET_RDMA_VERBS_H

#include <infiniband/mlx5dv.h>

#include "dataplane/base/error.h"

#define RDMA_EACH_VERB(X)                                                                          \
    X(ibv_get_device_list)                                                                         \
    X(ibv_free_device_list)                                                                        \
    X(ibv_get_device_name)                                                                         \
    X(ibv_open_device)                                                                             \
    X(ibv_close_device)                                                                            \
    X(ibv_query_device)                                                                            \
    X(ibv_query_port)                                                                              \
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
    X(ibv_destroy_qp)                                                                              \
    X(ibv_wc_status_str)
#define RDMA_EACH_MLX5_VERB(X)                                                                     \
    X(mlx5dv_is_supported)                                                                         \
    X(mlx5dv_create_cq)                                                                            \
    X(mlx5dv_create_qp)                                                                            \
    X(mlx5dv_init_obj)

#define RDMA_DECLARE(name) __typeof__(name) *(name);
extern struct rdma_verbs {
    RDMA_EACH_VERB(RDMA_DECLARE)
    RDMA_EACH_MLX5_VERB(RDMA_DECLARE)
} verbs;

/* Each fills in its half of `verbs`. */
gda_status rdma_load_verbs(void);
gda_status rdma_load_mlx5(void);

#endif
