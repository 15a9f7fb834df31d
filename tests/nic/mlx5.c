/* The stand-in for libmlx5. */
#include "tests/nic/nic.h"

/* Headers before rdma-core 54 lack these. */
int mlx5dv_get_data_direct_sysfs_path(struct ibv_context *context, char *buf, size_t buf_len);
struct ibv_mr *mlx5dv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
                                    uint64_t iova, int fd, int access, int mlx5_access);

bool mlx5dv_is_supported(struct ibv_device *device)
{
    return ((struct device *)device)->set.mlx5 != MLX5_NO;
}

int mlx5dv_query_device(struct ibv_context *ctx_in, struct mlx5dv_context *attrs_out)
{
    if (!mlx5dv_is_supported(ctx_in->device))
        return EOPNOTSUPP;
    if (nic_call_fails())
        return errno;
    attrs_out->version = 0;
    attrs_out->flags = MLX5DV_CONTEXT_FLAGS_CQE_V1;
    attrs_out->comp_mask &= MLX5DV_CONTEXT_MASK_DYN_BFREGS;
    if (attrs_out->comp_mask)
        attrs_out->max_dynamic_bfregs = 1024;
    return 0;
}

struct ibv_cq_ex *mlx5dv_create_cq(struct ibv_context *context, struct ibv_cq_init_attr_ex *cq_attr,
                                   struct mlx5dv_cq_init_attr *mlx5_cq_attr)
{
    uint64_t mask = mlx5_cq_attr ? mlx5_cq_attr->comp_mask : 0;
    unsigned stride = mask ? mlx5_cq_attr->cqe_size : 0;

    if (!mlx5dv_is_supported(context->device) || mask & ~MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE)
        return nic_refuse(EOPNOTSUPP);
    if (mask && stride != 64 && stride != 128)
        return nic_refuse(nic_misuse(EINVAL, "completion entries have 64 or 128 bytes"));
    return nic_cq_create(context, cq_attr, stride);
}

struct ibv_qp *mlx5dv_create_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *qp_attr,
                                struct mlx5dv_qp_init_attr *mlx5_qp_attr)
{
    uint64_t mask = mlx5_qp_attr ? mlx5_qp_attr->comp_mask : 0;

    if (!mlx5dv_is_supported(context->device) || mask & ~MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS)
        return nic_refuse(EOPNOTSUPP);
    return nic_qp_create(
        context, qp_attr,
        !mask || !(mlx5_qp_attr->create_flags & MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE));
}

static int expose_qp(struct qp *qp, struct mlx5dv_qp *out)
{
    if (!mlx5dv_is_supported(&qp->device->verbs))
        return EOPNOTSUPP;
    if (qp->filled)
        return nic_misuse(EINVAL, "ibv_post_send is mixed with raw access to the queue");
    *out = (struct mlx5dv_qp){
        .dbrec = (__be32 *)qp->record.base,
        .sq = {qp->send_ring, qp->blocks, MLX5_SEND_WQE_BB},
        .rq = {qp->ring.base, qp->attr.cap.max_recv_wr, qp->receive_stride},
        .bf = {qp->doorbell, qp->domain->parent.td ? REGISTER_HALF : 0},
    };
    STORE(qp->raw, true);
    return 0;
}

static int expose_cq(struct cq *cq, struct mlx5dv_cq *out)
{
    if (!mlx5dv_is_supported(cq->verbs.cq.context->device))
        return EOPNOTSUPP;
    *out = (struct mlx5dv_cq){.buf = cq->ring.base,
                              .dbrec = (__be32 *)cq->record.base,
                              .cqe_cnt = cq->entries,
                              .cqe_size = cq->stride,
                              .cqn = cq->verbs.cq.handle};
    STORE(cq->raw, true);
    return 0;
}

int mlx5dv_init_obj(struct mlx5dv_obj *obj, uint64_t obj_type)
{
    int error = obj_type & ~(MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ | MLX5DV_OBJ_PD | MLX5DV_OBJ_AH)
                    ? EOPNOTSUPP
                    : 0;

    if (nic_call_fails())
        return errno;
    if (!error && obj_type & MLX5DV_OBJ_QP)
        error = expose_qp((struct qp *)obj->qp.in, obj->qp.out);
    if (!error && obj_type & MLX5DV_OBJ_CQ)
        error = expose_cq((struct cq *)obj->cq.in, obj->cq.out);
    if (!error && obj_type & MLX5DV_OBJ_PD)
        obj->pd.out->pdn = devx_number_of_domain(obj->pd.in);
    if (!error && obj_type & MLX5DV_OBJ_AH)
        obj->ah.out->av = &((struct address_handle *)obj->ah.in)->av;
    return error;
}

/* The model of CUDA's runtime has its GPUs in domain ffff. */
int mlx5dv_get_data_direct_sysfs_path(struct ibv_context *context, char *buf, size_t buf_len)
{
    unsigned way = context_of(context)->device->set.data_direct;
    const char *domain = way == DATA_DIRECT_ELSEWHERE ? "0009" : "ffff";

    if (way == DATA_DIRECT_NO)
        return ENODEV;
    int length =
        snprintf(buf, buf_len, "/devices/pci%s:00/%s:00:00.0/%s:03:00.0", domain, domain, domain);
    return (size_t)length < buf_len ? 0 : ENOSPC;
}

struct ibv_mr *mlx5dv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
                                    uint64_t iova, int fd, int access, int mlx5_access)
{
    if (mlx5_access != 1 || context_of(pd->context)->device->set.data_direct == DATA_DIRECT_NO)
        return nic_refuse(EOPNOTSUPP);
    if (offset)
        return nic_refuse(nic_misuse(EINVAL, "a Data Direct region begins where its dma-buf does"));
    return dmabuf_register(pd, offset, length, iova, fd, access, true);
}
