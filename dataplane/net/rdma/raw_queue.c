/* Makes the direct path's queues, and shows them to kernels. Plain verbs make those on the host. */
#include "dataplane/net/rdma/qp.h"

static void *allocate(struct ibv_pd *domain, void *pinned, size_t bytes, size_t alignment,
                      uint64_t kind)
{
    (void)domain, (void)kind;
    /* A doorbell record gets a cache line to itself. */
    return rdma_pinned_alloc(pinned, bytes < 64 ? 64 : bytes, alignment < 64 ? 64 : alignment);
}

/* All of it goes together, in rdma_direct_close. */
static void keep(struct ibv_pd *domain, void *pinned, void *address, uint64_t kind)
{
    (void)domain, (void)pinned, (void)address, (void)kind;
}

static gda_status make_domain(struct rdma_pinned *pinned, const struct rdma_nic *nic,
                              struct rdma_queue *queue)
{
    struct ibv_parent_domain_init_attr attributes = {
        .pd = nic->domain,
        .td = rdma_thread_domain(nic, &queue->lacks_page),
        .comp_mask =
            IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT,
        .alloc = allocate,
        .free = keep,
        .pd_context = pinned,
    };
    queue->domain = ibv_alloc_parent_domain(nic->context, &attributes);
    return queue->domain ? GDA_OK : rdma_verb_failed(nic, 0, "make a parent domain");
}

static gda_status make_qp(const struct rdma_nic *nic, struct rdma_queue *queue, unsigned depth)
{
    /* The library adds one. It cannot overrun, since it is as deep as the send queue. */
    struct ibv_cq_init_attr_ex completions = {
        .cqe = depth - 1,
        .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD,
        .flags = IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN,
        .parent_domain = queue->domain,
    };
    struct mlx5dv_cq_init_attr entries = {.comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE,
                                          .cqe_size = GDA_MLX5_WORDS * sizeof(uint64_t)};
    queue->completions =
        ibv_cq_ex_to_cq(verbs.mlx5dv_create_cq(nic->context, &completions, &entries));
    if (!queue->completions)
        return rdma_verb_failed(nic, 0, "make a raw completion queue");

    /* With only these operations, the library budgets one block for each request. */
    struct ibv_qp_init_attr_ex qp = {
        .send_cq = queue->completions,
        .recv_cq = queue->completions,
        .cap = {.max_send_wr = depth, .max_send_sge = 1},
        .qp_type = IBV_QPT_RC,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = queue->domain,
        .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ |
                          IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD,
    };
    struct mlx5dv_qp_init_attr results = {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS,
                                          .create_flags = MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE};
    queue->qp = verbs.mlx5dv_create_qp(nic->context, &qp, &results);
    return queue->qp ? GDA_OK : rdma_verb_failed(nic, 0, "make a raw queue pair");
}

static gda_status expose(const struct rdma_pinned *pinned, const struct rdma_nic *nic,
                         struct rdma_queue *queue)
{
    struct mlx5dv_qp qp = {0};
    struct mlx5dv_cq completions = {0};
    struct mlx5dv_obj objects = {.qp = {queue->qp, &qp}, .cq = {queue->completions, &completions}};
    int error = verbs.mlx5dv_init_obj(&objects, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ);

    if (error)
        return rdma_verb_failed(nic, error, "show its queues");
    if (qp.sq.stride != MLX5_SEND_WQE_BB || completions.cqe_size != MLX5_SEND_WQE_BB ||
        qp.sq.wqe_cnt < GDA_SQ_MIN_DEPTH || completions.cqe_cnt != qp.sq.wqe_cnt ||
        !rdma_pinned_holds(pinned, qp.sq.buf) || !rdma_pinned_holds(pinned, qp.dbrec) ||
        !rdma_pinned_holds(pinned, completions.buf))
        return gda_fail(GDA_ERR_UNSUPPORTED, "libmlx5 has not laid out the queues of %s as asked",
                        nic->name);
    queue->requests = qp.sq.buf;
    queue->entries = completions.buf;
    queue->record = qp.dbrec + MLX5_SND_DBR;
    queue->doorbell = qp.bf.reg;
    queue->depth = qp.sq.wqe_cnt;
    queue->number = queue->qp->qp_num;
    return GDA_OK;
}

static gda_status make_shadow(struct rdma_pinned *pinned, struct rdma_queue *queue)
{
    queue->shadow = rdma_pinned_alloc(pinned, sizeof *queue->shadow, sizeof *queue->shadow);
    return queue->shadow ? GDA_OK : gda_out_of_memory();
}

gda_status rdma_queue_make(struct rdma_pinned *pinned, const struct rdma_nic *nic, unsigned depth,
                           struct rdma_queue *queue)
{
    GDA_TRY(make_domain(pinned, nic, queue));
    GDA_TRY(make_qp(nic, queue, depth));
    GDA_TRY(expose(pinned, nic, queue));
    return make_shadow(pinned, queue);
}

static gda_status make_queues(struct rdma_peer *peer)
{
    struct rdma *rdma = peer->rdma;
    bool on_gpu = rdma_gpu_queues_reserve(peer);

    for (unsigned channel = 0; channel < peer->queue_count; channel++) {
        const struct rdma_nic *nic = &rdma->nics[rdma_nic_of(&rdma->info, channel)];
        struct rdma_queue *queue = peer->queues + channel;
        if (on_gpu) {
            GDA_TRY(rdma_gpu_queue_make(peer, channel));
            GDA_TRY(make_shadow(&rdma->pinned, queue));
        } else {
            GDA_TRY(rdma_queue_make(&rdma->pinned, nic, rdma->depth, queue));
        }
        if (queue->lacks_page)
            gda_note_path(rdma->boot, GDA_PATH_DIRECT,
                          "its queues share doorbells, since %s has no more pages for them",
                          nic->name);
    }
    return GDA_OK;
}

gda_status rdma_queues_make(struct rdma_peer *peer)
{
    struct rdma *rdma = peer->rdma;

    peer->queues = rdma->queues + gda_endpoint_number(rdma->net, peer->base, 0);
    peer->queue_count = peer == rdma->self ? rdma->info.nics : rdma->boot->channels;
    pthread_mutex_lock(&rdma->making);
    gda_status status = make_queues(peer);
    pthread_mutex_unlock(&rdma->making);
    return status;
}

/* Queues on the GPU offer no vendor options. */
struct rdma_qp_address rdma_queue_address(const struct rdma_queue *queue)
{
    return queue->qp ? rdma_qp_address(queue->qp)
                     : (struct rdma_qp_address){.number = queue->number};
}

static void *device_ptr_of(const struct rdma_pinned *pinned, const struct rdma_queue *queue,
                           void *address)
{
    return queue->qp ? rdma_pinned_device_ptr(pinned, address) : address;
}

struct gda_sq rdma_queue_for_kernels(const struct rdma_pinned *pinned,
                                     const struct rdma_queue *queue)
{
    uint64_t start = GDA_SQ_START + (queue->probed ? RDMA_PROBE_WQES : 0);

    return (struct gda_sq){
        .requests = device_ptr_of(pinned, queue, queue->requests),
        .completions = device_ptr_of(pinned, queue, queue->entries),
        .record = device_ptr_of(pinned, queue, queue->record),
        .shadow = rdma_pinned_device_ptr(pinned, queue->shadow),
        .number = queue->number,
        .depth = queue->depth,
        .on_gpu = !queue->qp,
        .reserved = start,
        .published = 2 * start,
        .finished = start,
        .polling = queue->probed ? 2 : 0,
        .fence_end = GDA_SQ_START,
        .accumulate_end = GDA_SQ_START,
    };
}

static struct gda_sq for_kernels(const struct rdma_peer *peer, unsigned channel)
{
    const struct rdma *rdma = peer->rdma;
    struct gda_sq made = rdma_queue_for_kernels(&rdma->pinned, peer->queues + channel);
    unsigned nic = rdma_nic_of(&rdma->info, channel);
    uint32_t scratch_key = rdma->nics[nic].scratch->lkey;

    made.peer_signals = rdma_signals_at(peer, channel, channel);
    made.scratch = (struct gda_key){(uintptr_t)rdma->scratch.base, scratch_key, scratch_key};
    made.largest = rdma_largest(peer, channel);
    made.own_key = nic;
    made.their_key = (uint32_t)RDMA_KEY_AT(peer->number, rdma_nic_of(peer->info, channel));
    made.loopback = gda_endpoint_number(rdma->net, rdma->net->own_peer, nic);
    made.unordered = peer->info->unordered;
    return made;
}

gda_status rdma_queues_connect(struct rdma_peer *peer, const struct rdma_qp_address *addresses)
{
    for (unsigned channel = 0; channel < peer->queue_count; channel++)
        GDA_TRY(rdma_qp_connect(peer, channel, peer->queues[channel].qp, addresses[channel]));
    return GDA_OK;
}

static gda_status prepare_queue(struct rdma_peer *peer, unsigned channel)
{
    struct rdma *rdma = peer->rdma;
    struct rdma_queue *queue = peer->queues + channel;

    pthread_mutex_lock(&rdma->making);
    gda_status status = rdma_pinned_pin(&rdma->pinned);
    struct gda_sq made = status == GDA_OK ? for_kernels(peer, channel) : (struct gda_sq){0};
    pthread_mutex_unlock(&rdma->making);
    GDA_TRY(status);
    /* A driver that has refused one doorbell will refuse the rest. */
    if (!rdma->engine_rings)
        made.doorbell = rdma_doorbell_map(&rdma->pinned, queue->doorbell, &queue->page);
    /* The engine could not write such a queue's record. */
    if (made.on_gpu && !made.doorbell)
        return gda_fail(GDA_ERR_UNSUPPORTED, "kernels cannot ring the doorbells: %s",
                        gda_last_error());
    if (!rdma->engine_rings && !made.doorbell)
        gda_note_path(rdma->boot, GDA_PATH_DIRECT,
                      "the engine rings its doorbells, since kernels cannot: %s", gda_last_error());
    queue->rung = queue->shadow->wanted = GDA_SQ_START;
    gda_net_lock(rdma->net);
    rdma->engine_rings = !made.doorbell;
    queue->next = rdma->prepared;
    rdma->prepared = queue;
    gda_net_unlock(rdma->net);
    return rdma->device->backend->copy(rdma_shared_queues(rdma) + (queue - rdma->queues), &made,
                                       sizeof made);
}

gda_status rdma_queues_prepare(void *state, struct gda_net_peer *base)
{
    struct rdma *rdma = state;
    struct rdma_peer *peer = rdma_peer_of(rdma, base);

    for (unsigned channel = 0; channel < peer->queue_count; channel++)
        GDA_TRY(prepare_queue(peer, channel));
    return GDA_OK;
}

void rdma_queue_destroy(const struct rdma_pinned *pinned, struct rdma_queue *queue)
{
    rdma_doorbell_unmap(pinned, queue->page);
    rdma_gpu_queue_destroy(queue);
    if (queue->qp)
        verbs.ibv_destroy_qp(queue->qp);
    if (queue->completions)
        verbs.ibv_destroy_cq(queue->completions);
    if (queue->domain)
        verbs.ibv_dealloc_pd(queue->domain);
    *queue = (struct rdma_queue){0};
}

void rdma_queues_destroy(struct rdma_peer *peer)
{
    for (unsigned channel = 0; channel < peer->queue_count; channel++) {
        struct rdma_queue *queue = peer->queues + channel;
        if (queue->probed)
            peer->gpu_queues_end = 0;
        rdma_queue_destroy(&peer->rdma->pinned, queue);
    }
    peer->queue_count = 0;
}
