/* Makes the direct path's queues in GPU memory. A handshake may make no GPU call, so the memory
 * for all of them is set aside at the start: send queues, completion queues, then records. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "dataplane/base/system.h"
#include "dataplane/net/rdma/qp.h"

#define RECORD_BYTES 64U
/* Headers before rdma-core 43 lack this, and the last field below. */
#define UMEM_DMABUF 1U

struct umem_request {
    uint64_t address, bytes;
    uint32_t access;
    uint64_t page_sizes, mask;
    int fd;
};

static size_t ring_bytes(const struct rdma *rdma)
{
    return (size_t)rdma->depth * MLX5_SEND_WQE_BB;
}

static gda_status register_memory(struct rdma *rdma)
{
    struct rdma_gpu_queues *all = &rdma->gpu_queues;
    struct umem_request request = {
        0, all->block.bytes, IBV_ACCESS_LOCAL_WRITE, ~UINT64_C(4095), UMEM_DMABUF, -1};
    gda_status status = GDA_OK;

    if (rdma->device->gpu >= 0 &&
        rdma->device->backend->export_dmabuf(all->block.base, all->block.bytes, false, &request.fd,
                                             &request.address) != GDA_OK)
        request.fd = -1;
    for (unsigned i = 0; status == GDA_OK && i < rdma->info.nics; i++) {
        const struct rdma_nic *nic = &rdma->nics[i];
        if (request.fd >= 0)
            all->umems[i] =
                verbs.mlx5dv_devx_umem_reg_ex(nic->context, (struct mlx5dv_devx_umem_in *)&request);
        /* A plain address on a GPU needs the peer-memory module. */
        if (!all->umems[i])
            all->umems[i] = verbs.mlx5dv_devx_umem_reg(nic->context, all->block.base,
                                                       all->block.bytes, request.access);
        if (!all->umems[i])
            status = rdma_verb_failed(nic, 0, "register memory with DevX");
    }
    gda_close(&request.fd);
    return status;
}

gda_status rdma_gpu_queues_open(struct rdma *rdma)
{
    struct rdma_gpu_queues *all = &rdma->gpu_queues;

    GDA_TRY(rdma_load_devx());
    if (!rdma->self->qps)
        return gda_fail(GDA_ERR_UNSUPPORTED, "its NICs cannot reach themselves");
    all->count = (unsigned)MIN(rdma->endpoints, RDMA_MOST_REQUESTS / rdma->depth);
    size_t rings = all->count * ring_bytes(rdma);
    GDA_TRY(gda_upload(rdma->device, NULL,
                       roundup(2 * rings + (size_t)all->count * RECORD_BYTES, GDA_LARGE_BLOCK),
                       &all->block));

    char *unwritten = malloc(rings);
    if (!unwritten)
        return gda_out_of_memory();
    memset(unwritten, 0xff, rings);
    gda_status status = rdma->device->backend->copy(all->block.base + rings, unwritten, rings);
    free(unwritten);
    GDA_TRY(status);
    GDA_TRY(register_memory(rdma));
    return rdma_register(rdma, all->block.base, all->block.base, all->block.bytes,
                         rdma->device->gpu >= 0, &all->region);
}

void rdma_gpu_queues_close(struct rdma *rdma)
{
    struct rdma_gpu_queues *all = &rdma->gpu_queues;

    for (unsigned nic = 0; nic < rdma->info.nics; nic++)
        if (all->umems[nic])
            verbs.mlx5dv_devx_umem_dereg(all->umems[nic]);
    rdma_deregister(&all->region);
    gda_device_free(rdma->device, &all->block);
    *all = (struct rdma_gpu_queues){0};
    GDA_EACH_PEER (base, rdma->net)
        rdma_peer_of(rdma, base)->gpu_queues_end = 0;
}

/* A peer keeps its place for a second handshake, unless the first has posted to its queues. */
bool rdma_gpu_queues_reserve(struct rdma_peer *peer)
{
    struct rdma_gpu_queues *all = &peer->rdma->gpu_queues;

    if (peer->needs_host_queues || __atomic_load_n(&all->failed, __ATOMIC_RELAXED))
        return false;
    if (!peer->gpu_queues_end && all->taken + peer->queue_count <= all->count)
        peer->gpu_queues_end = all->taken += peer->queue_count;
    if (!peer->gpu_queues_end && all->count)
        gda_note_path(peer->rdma->boot, GDA_PATH_DIRECT,
                      "some queues are in host memory, since the GPU has room for %u", all->count);
    return peer->gpu_queues_end;
}

gda_status rdma_gpu_queue_make(struct rdma_peer *peer, unsigned channel)
{
    const struct rdma *rdma = peer->rdma;
    const struct rdma_gpu_queues *all = &rdma->gpu_queues;
    struct rdma_queue *queue = peer->queues + channel;
    unsigned index = rdma_nic_of(&rdma->info, channel);
    const struct rdma_nic *nic = &rdma->nics[index];
    uint32_t place = peer->gpu_queues_end - peer->queue_count + channel;
    uint32_t ring = (uint32_t)ring_bytes(rdma);
    uint32_t records = 2 * all->count * ring + place * RECORD_BYTES;
    struct rdma_devx_layout layout = {all->umems[index]->umem_id, place * ring,
                                      (all->count + place) * ring, records,
                                      records + RECORD_BYTES / 2};

    /* This kind is one for the whole context, so the NIC's doorbell pages do not run short. */
    queue->devx.uar = verbs.mlx5dv_devx_alloc_uar(nic->context, MLX5DV_UAR_ALLOC_TYPE_NC);
    if (!queue->devx.uar)
        return rdma_verb_failed(nic, 0, "give a doorbell through DevX");
    queue->requests = (uint64_t *)(all->block.base + layout.requests);
    queue->entries = (uint64_t *)(all->block.base + layout.entries);
    queue->record = (uint32_t *)(all->block.base + layout.qp_record) + MLX5_SND_DBR;
    queue->doorbell = queue->devx.uar->reg_addr;
    queue->depth = rdma->depth;
    return rdma_devx_make(nic, &layout, queue);
}

void rdma_gpu_queue_destroy(const struct rdma_queue *queue)
{
    if (queue->devx.qp)
        verbs.mlx5dv_devx_obj_destroy(queue->devx.qp);
    if (queue->devx.cq)
        verbs.mlx5dv_devx_obj_destroy(queue->devx.cq);
    if (queue->devx.uar)
        verbs.mlx5dv_devx_free_uar(queue->devx.uar);
}
