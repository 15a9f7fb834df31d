/*
 * DevX: firmware commands, decoded into the verbs that the rest of the model checks. The layouts
 * are Linux's, as offsets of 32-bit words and ranges of bits, and share nothing with the library's.
 * Decoding clears each field, so a bit that is left is one that the caller put in a wrong place.
 */
#include <stdlib.h>
#include <unistd.h>

#include "tests/nic/nic.h"

enum kind {
    UMEM,
    UAR,
    CQ,
    QP
};

enum {
    COMMAND_BYTES = 0x110,
    ANSWER_BYTES = 0x10,
    CQC = 0x10,
    QPC = 0x18,
    ADS = QPC + 0x18,
    DOMAIN_NUMBER = 0x31,
    EVENT_QUEUE = 7,
    BAD_PARAMETER = 3,
};

struct mlx5dv_devx_obj {
    union {
        struct mlx5dv_devx_umem umem;
        struct mlx5dv_devx_uar uar;
    };
    enum kind kind;
    uint32_t number;
    struct context *context;
    struct mlx5dv_devx_obj *next, *uses[5];
    unsigned users;
    struct place place; /* these two of a umem */
    size_t bytes;
    struct cq *cq;
    struct qp *qp;
};

struct command {
    uint8_t bytes[COMMAND_BYTES];
    struct mlx5dv_devx_obj *object;
    const char *fault; /* the first */
};

static uint32_t take(struct command *command, size_t offset, unsigned high, unsigned low)
{
    uint32_t word, mask = (uint32_t)((2ULL << high) - (1ULL << low));

    memcpy(&word, command->bytes + offset, 4);
    memcpy(command->bytes + offset, &(uint32_t){word & htobe32(~mask)}, 4);
    return (be32toh(word) & mask) >> low;
}

static void take_bytes(struct command *command, size_t offset, void *to, size_t bytes)
{
    memcpy(to, command->bytes + offset, bytes);
    memset(command->bytes + offset, 0, bytes);
}

static bool demand(struct command *command, bool holds, const char *fault)
{
    if (!holds && !command->fault)
        command->fault = fault;
    return holds;
}

static void put(void *answer, size_t offset, uint32_t word)
{
    memcpy((char *)answer + offset, &(uint32_t){htobe32(word)}, 4);
}

static int refuse(void *answer)
{
    put(answer, 0, (uint32_t)BAD_PARAMETER << 24);
    put(answer, 4, 0x5eed);
    return errno = EREMOTEIO;
}

/* Returns 0 if all of the command has been understood. */
static int judge(struct command *command, void *answer)
{
    for (size_t i = 0; i < COMMAND_BYTES; i++)
        demand(command, !command->bytes[i], "a field that is reserved or not modelled is set");
    if (!command->fault)
        return 0;
    nic_misuse(EINVAL, "a DevX command is refused: %s", command->fault);
    return refuse(answer);
}

static struct mlx5dv_devx_obj *object_new(struct ibv_context *verbs, enum kind kind)
{
    static uint32_t made;
    struct context *context = context_of(verbs);

    if (nic_call_fails())
        return NULL;
    if (context->device->set.devx == DEVX_NO || context->device->set.mlx5 == MLX5_NO)
        return nic_refuse(EOPNOTSUPP);

    struct mlx5dv_devx_obj *object = nic_zeroed(sizeof *object);
    *object = (struct mlx5dv_devx_obj){.kind = kind, .number = ADD(made, 1), .context = context};
    nic_lock();
    object->next = context->devx_objects;
    context->devx_objects = object;
    nic_unlock();
    object_made(&context->users);
    return object;
}

int mlx5dv_devx_obj_destroy(struct mlx5dv_devx_obj *obj)
{
    struct mlx5dv_devx_obj **link = &obj->context->devx_objects;

    if (LOAD(obj->users))
        return object_release("a DevX object", &obj->users, NULL);
    if (obj->qp)
        ibv_destroy_qp(&obj->qp->verbs);
    if (obj->cq)
        ibv_destroy_cq(&obj->cq->verbs.cq);
    nic_lock();
    while (*link != obj)
        link = &(*link)->next;
    *link = obj->next;
    nic_unlock();
    for (size_t i = 0; i < sizeof obj->uses / sizeof(void *) && obj->uses[i]; i++)
        ADD(obj->uses[i]->users, -1);
    object_release("a DevX object", NULL, &obj->context->users);
    free(obj);
    return 0;
}

/* Finds what a command names, and holds it for the object that is being made. */
static struct mlx5dv_devx_obj *use(struct command *command, enum kind kind, uint32_t number)
{
    struct mlx5dv_devx_obj **slot = command->object->uses;

    while (*slot)
        slot++;
    nic_lock();
    *slot = command->object->context->devx_objects;
    while (*slot && ((*slot)->kind != kind || (*slot)->number != number))
        *slot = (*slot)->next;
    nic_unlock();
    if (demand(command, *slot, "it names an object that its context lacks"))
        ADD((*slot)->users, 1);
    return *slot;
}

/* `id` and `offset` are where the command has those. */
static struct place take_memory(struct command *command, size_t id, size_t offset, size_t bytes)
{
    const struct mlx5dv_devx_obj *umem = use(command, UMEM, take(command, id, 31, 0));
    uint64_t at = (uint64_t)take(command, offset, 31, 0) << 32 | take(command, offset + 4, 31, 0);

    demand(command, at % (bytes < PAGE ? bytes : PAGE) == 0, "a queue or record is not aligned");
    if (!umem || !demand(command, at + bytes <= umem->bytes, "a queue ends beyond its umem"))
        return (struct place){0};
    return (struct place){umem->place.at + at, umem->place.gpu};
}

static int create_cq(struct command *command, void *answer)
{
    struct mlx5dv_devx_obj *object = command->object;
    uint32_t entries = 1U << take(command, CQC + 0xc, 28, 24);
    struct place ring = take_memory(command, 0x58, 0x50, (size_t)entries * 64);

    take_memory(command, CQC + 0x4, CQC + 0x38, 8);
    use(command, UAR, take(command, CQC + 0xc, 23, 0));
    demand(command, take(command, 0x5c, 31, 31) && take(command, CQC, 25, 25), "no umem is valid");
    demand(command, take(command, CQC + 0x14, 7, 0) == EVENT_QUEUE, "there is no such event queue");
    demand(command, take(command, CQC, 17, 17), "only queues that ignore overrun are modelled");
    if (judge(command, answer))
        return errno;
    object->cq = (struct cq *)nic_cq_create(
        &object->context->verbs.context,
        &(struct ibv_cq_init_attr_ex){.cqe = entries - 1,
                                      .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS,
                                      .flags = IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN},
        64);
    if (!object->cq)
        return errno;
    object->cq->devx_ring = ring;
    return 0;
}

static int create_qp(struct command *command, void *answer)
{
    struct mlx5dv_devx_obj *object = command->object;
    uint32_t blocks = 1U << take(command, QPC + 0x8, 14, 11);
    struct place ring = take_memory(command, 0x108, 0x100, (size_t)blocks * MLX5_SEND_WQE_BB);
    struct place record = take_memory(command, QPC + 0xe4, QPC + 0xa0, 8);
    const struct mlx5dv_devx_obj *uar = use(command, UAR, take(command, QPC + 0xc, 23, 0));
    const struct mlx5dv_devx_obj *cq = use(command, CQ, take(command, QPC + 0x7c, 23, 0));

    use(command, CQ, take(command, QPC + 0x9c, 23, 0));
    demand(command, take(command, 0x10c, 31, 31) && take(command, QPC + 0xd0, 28, 28),
           "no umem is valid");
    demand(command, take(command, QPC, 12, 11) == 3, "the path is not in the migrated state");
    demand(command, take(command, QPC + 0x4, 23, 0) == DOMAIN_NUMBER, "there is no such domain");
    demand(command, object->uses[0] == object->uses[1], "a record in another umem is not modelled");
    demand(command, take(command, QPC + 0xac, 26, 24) == 3, "receive queues are not modelled");
    if (judge(command, answer) || !cq || !uar)
        return errno;
    object->qp = (struct qp *)nic_qp_create(
        &object->context->verbs.context,
        &(struct ibv_qp_init_attr_ex){.send_cq = &cq->cq->verbs.cq,
                                      .recv_cq = &cq->cq->verbs.cq,
                                      .cap = {.max_send_wr = blocks, .max_send_sge = 1},
                                      .qp_type = IBV_QPT_RC,
                                      .comp_mask =
                                          IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                                      .pd = LOAD(object->context->named_domain),
                                      .send_ops_flags = IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD},
        false);
    if (!object->qp)
        return errno;
    nic_lock();
    object->number = object->qp->verbs.qp_num;
    object->qp->devx_ring = ring;
    object->qp->devx_record = record;
    object->qp->umem = object->uses[0];
    object->qp->doorbell = uar->uar.reg_addr;
    object->qp->raw = true;
    nic_unlock();
    return 0;
}

static uint32_t take_opcode(struct command *command, const void *in, size_t inlen, size_t needed)
{
    if (demand(command, inlen >= needed, "it is too short"))
        memcpy(command->bytes, in, needed);
    return take(command, 0, 31, 16);
}

struct mlx5dv_devx_obj *mlx5dv_devx_obj_create(struct ibv_context *context, const void *in,
                                               size_t inlen, void *out, size_t outlen)
{
    struct command command = {0};
    uint32_t opcode = take_opcode(&command, in, inlen, COMMAND_BYTES);

    if (outlen < ANSWER_BYTES || (opcode != 0x400 && opcode != 0x500))
        return nic_refuse(nic_misuse(EINVAL, "DevX command %#x makes nothing here", opcode));
    command.object = object_new(context, opcode == 0x400 ? CQ : QP);
    if (!command.object)
        return NULL;
    int error = opcode == 0x400                                         ? create_cq(&command, out)
                : context_of(context)->device->set.devx == DEVX_REFUSES ? refuse(out)
                                                                        : create_qp(&command, out);
    if (error) {
        mlx5dv_devx_obj_destroy(command.object);
        return nic_refuse(error);
    }
    put(out, 0x8, command.object->number);
    return command.object;
}

static int take_init(struct command *command, struct ibv_qp_attr *attr)
{
    attr->qp_state = IBV_QPS_INIT;
    attr->port_num = take(command, ADS + 0x24, 23, 16);
    attr->pkey_index = take(command, ADS, 15, 0);
    attr->qp_access_flags = take(command, QPC + 0x90, 15, 15) * IBV_ACCESS_REMOTE_READ |
                            take(command, QPC + 0x90, 14, 14) * IBV_ACCESS_REMOTE_WRITE |
                            take(command, QPC + 0x90, 13, 13) * IBV_ACCESS_REMOTE_ATOMIC;
    if (!take(command, QPC + 0x90, 19, 16))
        attr->qp_access_flags &= ~IBV_ACCESS_REMOTE_ATOMIC;
    demand(command, take(command, QPC, 12, 11) == 3, "the path is not in the migrated state");
    return IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
}

static void take_path(struct command *command, struct ibv_ah_attr *path)
{
    uint8_t mac[6], next_hop[6];

    path->port_num = take(command, ADS + 0x24, 23, 16);
    path->grh.sgid_index = take(command, ADS + 0x8, 23, 16);
    path->grh.hop_limit = take(command, ADS + 0x8, 7, 0);
    path->grh.traffic_class = take(command, ADS + 0xc, 27, 20);
    take_bytes(command, ADS + 0x10, &path->grh.dgid, sizeof path->grh.dgid);
    if (command->object->context->device->set.link == LINK_IB) {
        path->is_global = take(command, ADS + 0x4, 23, 23);
        path->dlid = take(command, ADS + 0x4, 15, 0);
        path->sl = take(command, ADS + 0x24, 27, 24);
        return;
    }
    path->is_global = 1;
    path->sl = take(command, ADS + 0x24, 30, 28);
    take_bytes(command, ADS + 0x26, mac, sizeof mac);
    mac_of(&path->grh.dgid, next_hop);
    demand(command, memcmp(mac, next_hop, sizeof mac) == 0, "the MAC is not the next hop's");
    demand(command, take(command, ADS + 0x20, 15, 0) >= 0xc000, "the UDP port is out of range");
    demand(command, take(command, ADS + 0x20, 21, 16) == path->grh.traffic_class >> 2U,
           "the DSCP is not the traffic class's");
}

static int take_ready_to_receive(struct command *command, struct ibv_qp_attr *attr)
{
    attr->qp_state = IBV_QPS_RTR;
    attr->path_mtu = take(command, QPC + 0x8, 31, 29);
    attr->dest_qp_num = take(command, QPC + 0x14, 23, 0);
    attr->max_dest_rd_atomic = 1U << take(command, QPC + 0x90, 23, 21);
    attr->min_rnr_timer = take(command, QPC + 0x94, 28, 24);
    attr->rq_psn = take(command, QPC + 0x94, 23, 0);
    demand(command, take(command, QPC + 0x8, 28, 24) == 30, "the largest message is not 1 GiB");
    take_path(command, &attr->ah_attr);
    return IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
}

static int take_ready_to_send(struct command *command, struct ibv_qp_attr *attr)
{
    attr->qp_state = IBV_QPS_RTS;
    attr->max_rd_atomic = 1U << take(command, QPC + 0x70, 23, 21);
    attr->retry_cnt = take(command, QPC + 0x70, 18, 16);
    attr->rnr_retry = take(command, QPC + 0x70, 15, 13);
    attr->sq_psn = take(command, QPC + 0x78, 23, 0);
    attr->timeout = take(command, ADS + 0x8, 31, 27);
    return IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
           IBV_QP_MAX_QP_RD_ATOMIC;
}

int mlx5dv_devx_obj_modify(struct mlx5dv_devx_obj *obj, const void *in, size_t inlen, void *out,
                           size_t outlen)
{
    struct command command = {.object = obj};
    struct ibv_qp_attr attr = {0};
    uint32_t opcode = take_opcode(&command, in, inlen, COMMAND_BYTES);

    if (outlen < ANSWER_BYTES || !obj->qp || opcode < 0x502 || opcode > 0x504)
        return nic_misuse(EINVAL, "DevX command %#x changes nothing here", opcode);
    demand(&command, take(&command, 0x8, 23, 0) == obj->number, "it names another queue pair");
    int mask = opcode == 0x502   ? take_init(&command, &attr)
               : opcode == 0x503 ? take_ready_to_receive(&command, &attr)
                                 : take_ready_to_send(&command, &attr);
    return judge(&command, out) ? errno
                                : ibv_modify_qp(&obj->qp->verbs, &attr, IBV_QP_STATE | mask);
}

/* Only the state is filled in. */
int mlx5dv_devx_obj_query(struct mlx5dv_devx_obj *obj, const void *in, size_t inlen, void *out,
                          size_t outlen)
{
    struct command command = {.object = obj};

    if (take_opcode(&command, in, inlen, ANSWER_BYTES) != 0x50b || outlen < COMMAND_BYTES ||
        !obj->qp)
        return nic_misuse(EINVAL, "DevX can only ask about a queue pair here");
    demand(&command, take(&command, 0x8, 23, 0) == obj->number, "it names another queue pair");
    if (judge(&command, out))
        return errno;
    put(out, QPC, (uint32_t)LOAD(obj->qp->state) << 28);
    return 0;
}

uint32_t devx_number_of_domain(struct ibv_pd *pd)
{
    STORE(context_of(pd->context)->named_domain, pd);
    return DOMAIN_NUMBER;
}

int mlx5dv_devx_query_eqn(struct ibv_context *context, uint32_t vector, uint32_t *eqn)
{
    *eqn = EVENT_QUEUE;
    return nic_call_fails() ? errno : vector >= (uint32_t)context->num_comp_vectors ? EINVAL : 0;
}

/* Hardware has one register for all who ask for this kind. See register_take. */
struct mlx5dv_devx_uar *mlx5dv_devx_alloc_uar(struct ibv_context *context, uint32_t flags)
{
    if (flags != MLX5DV_UAR_ALLOC_TYPE_NC)
        return nic_refuse(EOPNOTSUPP);

    struct mlx5dv_devx_obj *object = object_new(context, UAR);
    if (!object)
        return NULL;
    nic_lock();
    object->uar =
        (struct mlx5dv_devx_uar){register_take(object->context), .page_id = object->number};
    nic_unlock();
    return &object->uar;
}

void mlx5dv_devx_free_uar(struct mlx5dv_devx_uar *devx_uar)
{
    mlx5dv_devx_obj_destroy((struct mlx5dv_devx_obj *)devx_uar);
}

static struct mlx5dv_devx_umem *umem_new(struct ibv_context *context, struct place place,
                                         size_t bytes)
{
    struct mlx5dv_devx_obj *object = object_new(context, UMEM);

    if (!object)
        return NULL;
    object->umem.umem_id = object->number;
    object->place = place;
    object->bytes = bytes;
    return &object->umem;
}

struct mlx5dv_devx_umem *mlx5dv_devx_umem_reg(struct ibv_context *ctx, void *addr, size_t size,
                                              uint32_t access)
{
    struct gpu *gpu = gpu_holding(addr);

    if (access != IBV_ACCESS_LOCAL_WRITE)
        return nic_refuse(nic_misuse(EINVAL, "a queue's umem needs local writes, and no more"));
    if (gpu && context_of(ctx)->device->set.gpu != GPU_BOTH &&
        context_of(ctx)->device->set.gpu != GPU_PEERMEM)
        return nic_refuse(EFAULT);
    return umem_new(ctx, (struct place){addr, gpu}, size);
}

/* The model cannot tell which GPU memory a real dma-buf stands for, and refuses that. */
struct mlx5dv_devx_umem *mlx5dv_devx_umem_reg_ex(struct ibv_context *ctx,
                                                 struct mlx5dv_devx_umem_in *umem_in)
{
    if (umem_in->comp_mask != MLX5DV_UMEM_MASK_DMABUF || !(umem_in->pgsz_bitmap & PAGE) ||
        umem_in->access != IBV_ACCESS_LOCAL_WRITE ||
        (lseek(umem_in->dmabuf_fd, 0, SEEK_END) < 0 && errno == EBADF))
        return nic_refuse(
            nic_misuse(EINVAL, "a umem needs an open dma-buf, small pages and local writes"));
    char *at = dmabuf_take_umem(ctx, umem_in->dmabuf_fd, (uintptr_t)umem_in->addr, umem_in->size);
    return at ? umem_new(ctx, (struct place){at, NULL}, umem_in->size) : nic_refuse(EOPNOTSUPP);
}

int mlx5dv_devx_umem_dereg(struct mlx5dv_devx_umem *umem)
{
    return mlx5dv_devx_obj_destroy((struct mlx5dv_devx_obj *)umem);
}
