/* The host's part of the direct path: the loopback check, errors, and kernels' doorbells. */
#include <stdlib.h>
#include <sys/param.h>

#include "dataplane/base/backoff.h"
#include "dataplane/net/rdma/qp.h"
#include "devkernels/launch/kernels.h"

#define CHECK_TIME (5 * GDA_SECOND)
#define DEEPEST 1024U
#define POLLED_AT_ONCE 64U
#define QUERIED_AT_ONCE 4U /* each waits for the firmware */

bool rdma_direct_ring(struct rdma *rdma)
{
    bool busy = false;

    for (struct rdma_queue *queue = rdma->prepared; rdma->engine_rings && queue;
         queue = queue->next) {
        /* Pairs with the release in gda_sq_ring. */
        uint64_t wanted = gda_arch_load_acquire(&queue->shadow->wanted);
        if (wanted == queue->rung)
            continue;
        gda_mlx5_ring(queue->record, queue->doorbell, queue->number, wanted, false);
        gda_arch_fence_nic();
        queue->rung = wanted;
        busy = true;
    }
    return busy;
}

enum ibv_wc_status rdma_direct_error_in(uint64_t syndrome_word)
{
    switch (syndrome_word >> 56) {
    case MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR: return IBV_WC_LOC_LEN_ERR;
    case MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR: return IBV_WC_LOC_QP_OP_ERR;
    case MLX5_CQE_SYNDROME_LOCAL_PROT_ERR: return IBV_WC_LOC_PROT_ERR;
    case MLX5_CQE_SYNDROME_WR_FLUSH_ERR: return IBV_WC_WR_FLUSH_ERR;
    case MLX5_CQE_SYNDROME_BAD_RESP_ERR: return IBV_WC_BAD_RESP_ERR;
    case MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR: return IBV_WC_LOC_ACCESS_ERR;
    case MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR: return IBV_WC_REM_INV_REQ_ERR;
    case MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR: return IBV_WC_REM_ACCESS_ERR;
    case MLX5_CQE_SYNDROME_REMOTE_OP_ERR: return IBV_WC_REM_OP_ERR;
    case MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR: return IBV_WC_RETRY_EXC_ERR;
    case MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR: return IBV_WC_REM_ABORT_ERR;
    default: return IBV_WC_GENERAL_ERR;
    }
}

/* Kernels stop at the first failed entry, so it is never overwritten. */
enum ibv_wc_status rdma_queue_error(struct rdma_queue *queue)
{
    if (!queue->qp) {
        uint64_t failure = gda_arch_load(&queue->shadow->failure);
        return failure          ? rdma_direct_error_in(failure)
               : queue->stopped ? IBV_WC_FATAL_ERR
                                : IBV_WC_SUCCESS;
    }
    for (;; queue->checked++) {
        uint64_t polled = gda_arch_load(&queue->shadow->polled);
        queue->checked = MAX(queue->checked, polled);
        unsigned kind = gda_mlx5_completion(queue->entries, queue->depth, queue->checked).kind;
        if (kind == GDA_MLX5_UNWRITTEN)
            return IBV_WC_SUCCESS;
        if (kind != GDA_MLX5_DONE)
            return rdma_direct_error_in(
                queue->entries[queue->checked % queue->depth * GDA_MLX5_WORDS +
                               GDA_MLX5_SYNDROME_WORD]);
    }
}

enum ibv_wc_status rdma_direct_poll_errors(struct rdma *rdma, size_t *endpoint)
{
    struct rdma_queue *queue = rdma->next_to_check ? rdma->next_to_check : rdma->prepared;
    enum ibv_wc_status error = IBV_WC_SUCCESS;

    for (unsigned i = 0; queue && !error && i < POLLED_AT_ONCE; i++, queue = queue->next) {
        *endpoint = (size_t)(queue - rdma->queues);
        if (!rdma->peers[*endpoint / rdma->boot->channels].lost)
            error = rdma_queue_error(queue);
    }
    rdma->next_to_check = queue;
    return error;
}

void rdma_direct_query(struct rdma *rdma)
{
    struct rdma_queue *queue = rdma->next_to_query ? rdma->next_to_query : rdma->prepared;

    for (unsigned asked = 0; queue && asked < QUERIED_AT_ONCE; queue = queue->next) {
        if (queue->qp || !gda_arch_load(&queue->shadow->counts.doorbells))
            continue;
        queue->stopped = rdma_devx_has_stopped(queue);
        asked++;
    }
    rdma->next_to_query = queue;
}

static bool ring_for_check(struct gda_progress_hook *hook, bool receive)
{
    (void)receive;
    return rdma_direct_ring((struct rdma *)hook);
}

/* The check's own words, in pinned memory. */
enum {
    FAULT,
    LAST_POLL,
    RESULT,
    WORDS,
};

static gda_status check_nic(struct rdma *rdma, unsigned nic)
{
    const struct rdma_peer *self = rdma->self;
    void *stream = rdma->net->copy_stream.stream;
    uint64_t timeout = rdma->boot->timeout / 4;
    uint64_t *words = rdma_pinned_alloc(&rdma->pinned, WORDS * sizeof *words, 2 * sizeof *words);

    if (!words)
        return gda_out_of_memory();
    GDA_TRY(rdma_pinned_pin(&rdma->pinned));
    uint64_t *device_ptr = rdma_pinned_device_ptr(&rdma->pinned, words);
    struct gda_loopback check = {
        rdma_shared_queues(rdma) + gda_endpoint_number(rdma->net, self->base, nic),
        rdma->signal_region.local[nic].strict,
        {device_ptr + FAULT, device_ptr + FAULT, timeout ? MIN(timeout, CHECK_TIME) : CHECK_TIME,
         NULL, 0},
        device_ptr + RESULT,
    };
    /* A CPU has finished the check when the call returns, so it rings as it waits. */
    rdma->hook.run = ring_for_check;
    check.wait.hook = rdma->device->gpu < 0 ? &rdma->hook : NULL;
    GDA_TRY(rdma->device->backend->stream_launch(GDA_KERNEL_LOOPBACK, &check, stream));
    /* The kernel has a deadline of its own, once it has started. */
    struct gda_backoff backoff = {gda_deadline(rdma->boot->timeout), 0};
    while (!gda_arch_load(words + RESULT) && (rdma_direct_ring(rdma) || gda_backoff(&backoff)))
        continue;
    GDA_TRY(rdma->device->backend->queue_sync(NULL, stream));
    if (words[RESULT] == 1U + GDA_OK)
        return GDA_OK;

    enum ibv_wc_status error = rdma_queue_error(self->queues + nic);
    return gda_fail(GDA_ERR_UNSUPPORTED, "%s failed the loopback check: %s", rdma->nics[nic].name,
                    error                                    ? verbs.ibv_wc_status_str(error)
                    : words[RESULT] == 1U + GDA_ERR_MISMATCH ? "the data was wrong"
                    : rdma->engine_rings ? "no answer to the doorbell"
                                         : "no answer to the doorbell; try doorbell=engine");
}

static gda_status open_with(struct rdma *rdma, gda_memory memory)
{
    struct rdma_peer *self = rdma->self;
    struct rdma_qp_address addresses[GDA_MAX_NICS];

    rdma->pinned.backend = rdma->device->backend;
    rdma->queues = gda_sparse_alloc(rdma->endpoints, sizeof *rdma->queues);
    if (!rdma->queues)
        return gda_out_of_memory();
    rdma->engine_rings = rdma->boot->options.doorbell == GDA_DOORBELL_ENGINE;
    if (memory == GDA_MEMORY_GPU && rdma->engine_rings)
        return gda_fail(GDA_ERR_UNSUPPORTED, "the engine is to ring the doorbells");
    if (memory == GDA_MEMORY_GPU)
        GDA_TRY(rdma_gpu_queues_open(rdma));
    GDA_TRY(gda_upload(rdma->device, NULL, rdma->endpoints * sizeof(struct gda_sq),
                       &rdma->queue_table));
    GDA_TRY(
        gda_upload(rdma->device, NULL, GDA_MAX_WINDOWS * sizeof(uint64_t), &rdma->window_table));
    GDA_TRY(rdma_queues_make(self));
    for (unsigned nic = 0; nic < rdma->info.nics; nic++)
        addresses[nic] = rdma_queue_address(&self->queues[nic]);
    GDA_TRY(rdma_queues_connect(self, addresses));
    GDA_TRY(rdma_queues_prepare(rdma, self->base));
    for (unsigned nic = 0; nic < rdma->info.nics; nic++)
        GDA_TRY(check_nic(rdma, nic));
    rdma->net->direct = (struct gda_direct){
        rdma_shared_queues(rdma),
        (const uint64_t *)rdma->window_table.base,
        rdma->info.on_gpu && (rdma->info.unordered || rdma->info.nics > 1),
    };
    return GDA_OK;
}

gda_status rdma_direct_open(struct rdma *rdma)
{
    GDA_TRY(rdma_load_mlx5());
    for (unsigned i = 0; i < rdma->info.nics; i++) {
        const struct rdma_nic *nic = &rdma->nics[i];
        if (!verbs.mlx5dv_is_supported(nic->context->device))
            return gda_fail(GDA_ERR_UNSUPPORTED, "%s is not an mlx5 (ConnectX) NIC", nic->name);
        if (!rdma->info.ports[i].atomics)
            return gda_fail(
                GDA_ERR_UNSUPPORTED, "%s has no atomics%s", nic->name,
                rdma->boot->options.nic_atomics == GDA_SWITCH_OFF ? ": nic-atomics is off" : "");
    }
    rdma->depth = DEEPEST;
    while (rdma->depth > GDA_SQ_MIN_DEPTH && rdma->endpoints * rdma->depth > RDMA_MOST_REQUESTS)
        rdma->depth /= 2;
    if (rdma->boot->options.queues == GDA_MEMORY_GPU) {
        if (open_with(rdma, GDA_MEMORY_GPU) == GDA_OK)
            return GDA_OK;
        gda_note_path(rdma->boot, GDA_PATH_DIRECT, "its queues are in host memory: %s",
                      gda_last_error());
        rdma_direct_close(rdma);
    }
    return open_with(rdma, GDA_MEMORY_HOST);
}

void rdma_direct_close(struct rdma *rdma)
{
    if (!rdma->queues)
        return;
    GDA_EACH_PEER (base, rdma->net)
        rdma_queues_destroy(rdma_peer_of(rdma, base));
    rdma_gpu_queues_close(rdma);
    rdma_pinned_free(&rdma->pinned);
    gda_device_free(rdma->device, &rdma->queue_table);
    gda_device_free(rdma->device, &rdma->window_table);
    gda_sparse_free(rdma->queues);
    rdma->queues = rdma->prepared = rdma->next_to_check = rdma->next_to_query = NULL;
    rdma->engine_rings = false;
    rdma->net->direct = (struct gda_direct){0};
}

void rdma_direct_count(void *state, uint32_t endpoint, gda_counters *counters)
{
    const struct rdma *rdma = state;
    const struct rdma_queue *queue = &rdma->queues[endpoint];
    const struct gda_sq_counts *counts = &queue->shadow->counts;

    counters->operations += gda_arch_load(&counts->operations);
    counters->bytes += gda_arch_load(&counts->bytes);
    counters->doorbells += gda_arch_load(&counts->doorbells);
    counters->strict_writes += gda_arch_load(&counts->strict_writes);
    counters->errors += gda_arch_load(&queue->errors);
}
