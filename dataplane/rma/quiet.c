/* Waits until all that a communicator has started has completed, as NVSHMEM's quiet does. */
#include <stdlib.h>

#include "dataplane/base/backoff.h"
#include "dataplane/rma/rma.h"

/* Other threads may go on launching on their stream. Under compute-sanitizer, its synchronisation
 * would wait for those too, and hold up every copy meanwhile. An op may have failed. */
static gda_status await_host_ops(struct gda_rma *rma)
{
    struct gda_backoff backoff = {UINT64_MAX, 0}; /* their kernels have deadlines of their own */
    struct gda_copy_stream *ops = &rma->host_ops;

    pthread_mutex_lock(&rma->host_ops_lock);
    for (uint64_t issued = ops->issued;
         !gda_copy_stream_done(ops, issued) && ops->failure == GDA_OK;) {
        pthread_mutex_unlock(&rma->host_ops_lock);
        gda_backoff(&backoff);
        pthread_mutex_lock(&rma->host_ops_lock);
    }
    gda_status status = ops->failure;
    pthread_mutex_unlock(&rma->host_ops_lock);
    return status;
}

/* Unlike gda_host_flush, it runs no message handler. */
static gda_status flush(struct gda_rma *rma, gda_host_channel channel)
{
    struct gda_host_op op = {.opcode = GDA_DO_FLUSH};
    struct gda_backoff backoff = {UINT64_MAX, 0}; /* the kernel has a deadline of its own */
    gda_request request;
    gda_status status;

    GDA_TRY(gda_host_open(channel, &op.channel));
    if (rma->device->gpu < 0)
        return gda_host_explain(channel, gda_host_op_run(&op, NULL));
    GDA_TRY(gda_host_op_post(rma, op, NULL, NULL, &request));
    while ((status = gda_host_op_test(rma, request.ticket)) == GDA_PENDING)
        gda_backoff(&backoff);
    return status;
}

/* Flushes what kernels have posted to NICs themselves. On a GPU each flush takes a kernel, so one
 * copy of the queues tells which of them need it. */
static gda_status flush_direct_queues(struct gda_rma *rma)
{
    struct gda_sq *queues = rma->net->direct.queues, *copy = NULL;
    unsigned channels = rma->boot->channels;
    size_t count = queues ? (size_t)rma->boot->connected * channels : 0;
    gda_status status = GDA_OK;

    if (queues && rma->device->gpu >= 0) {
        copy = aligned_alloc(alignof(struct gda_sq), count * sizeof *copy);
        if (!copy)
            return gda_out_of_memory();
        status = rma->device->backend->copy(copy, queues, count * sizeof *copy);
        queues = copy;
    }
    GDA_EACH_PEER (peer, rma->net) {
        for (unsigned channel = 0; status == GDA_OK && queues && channel < channels; channel++) {
            const struct gda_sq *queue = &queues[gda_endpoint_number(rma->net, peer, channel)];
            if (gda_peer_ready(peer) && peer->path == GDA_PATH_DIRECT &&
                !gda_has_gone(rma->control, peer->rank) &&
                gda_arch_load(&queue->finished) != gda_arch_load(&queue->reserved))
                status = flush(rma, (gda_host_channel){rma->comm, peer->rank, channel});
        }
    }
    free(copy);
    return status;
}

gda_status gda_rma_quiet(struct gda_rma *rma)
{
    const struct gda_device *device = rma->device;

    if (device->queue)
        GDA_TRY(device->backend->queue_drain(device->queue));
    GDA_TRY(await_host_ops(rma));
    if (!rma->engine->open)
        return GDA_OK;
    if (gda_fault_for_engine(rma->control))
        return gda_fault_status(rma->control);
    /* An independent rank that has failed still owes its other peers what the engine holds. */
    gda_status flushed = flush_direct_queues(rma);
    GDA_TRY(gda_engine_quiet(rma->engine));
    return flushed;
}

gda_status gda_rma_quiesce(struct gda_rma *rma, enum gda_step step, uint64_t window)
{
    gda_status status = gda_rma_quiet(rma);
    uint64_t *all = NULL;
    int count = 0;

    GDA_TRY(gda_fault_status(rma->control));
    GDA_TRY(
        gda_bootstrap_gather_alike(rma->boot, step, status, &window, sizeof window, &all, &count));
    for (int rank = 1; status == GDA_OK && rank < count; rank++)
        if (all[rank] != all[0])
            status = gda_fail(GDA_ERR_MISMATCH, "ranks 0 and %d free different windows", rank);
    free(all);
    return status;
}
