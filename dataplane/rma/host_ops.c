/* Host ops: the host's calls that only the GPU can make, as copies and kernels on a stream. */
#include "dataplane/rma/rma.h"
#include "devkernels/launch/kernels.h"

/* The process's open communicators, by GPU, so that a free on one GPU holds up no other. Each lock
 * comes before any host_ops_lock, and starts as zeros, which on Linux is unlocked. */
static struct runtime {
    pthread_mutex_t lock;
    LIST_HEAD(, gda_rma) all;
} runtimes[64];

static struct runtime *runtime_of(const struct gda_rma *rma)
{
    return &runtimes[(size_t)(rma->device->gpu + 1) % (sizeof runtimes / sizeof *runtimes)];
}

void gda_host_ops_open(struct gda_rma *rma)
{
    pthread_mutex_lock(&runtime_of(rma)->lock);
    LIST_INSERT_HEAD(&runtime_of(rma)->all, rma, entry);
    pthread_mutex_unlock(&runtime_of(rma)->lock);
}

void gda_host_ops_close(struct gda_rma *rma)
{
    pthread_mutex_lock(&runtime_of(rma)->lock);
    if (rma->entry.le_prev)
        LIST_REMOVE(rma, entry);
    pthread_mutex_unlock(&runtime_of(rma)->lock);
    gda_copy_stream_close(&rma->host_ops);
}

/* Whoever waits for a host op that fails here is told of that. */
static void lock_and_drain(struct gda_rma *rma)
{
    pthread_mutex_lock(&rma->host_ops_lock);
    if (rma->host_ops.stream)
        rma->device->backend->queue_sync(rma->device->queue, rma->host_ops.stream);
}

void gda_host_ops_pause(struct gda_rma *rma)
{
    struct runtime *runtime = runtime_of(rma);

    if (!rma->device->shares_runtime) {
        lock_and_drain(rma);
        return;
    }
    pthread_mutex_lock(&runtime->lock);
    for (struct gda_rma *other = LIST_FIRST(&runtime->all); other; other = LIST_NEXT(other, entry))
        if (other->device->shares_runtime)
            lock_and_drain(other);
}

void gda_host_ops_resume(struct gda_rma *rma)
{
    struct runtime *runtime = runtime_of(rma);

    if (!rma->device->shares_runtime) {
        pthread_mutex_unlock(&rma->host_ops_lock);
        return;
    }
    for (struct gda_rma *other = LIST_FIRST(&runtime->all); other; other = LIST_NEXT(other, entry))
        if (other->device->shares_runtime)
            pthread_mutex_unlock(&other->host_ops_lock);
    pthread_mutex_unlock(&runtime->lock);
}

static gda_status launch(struct gda_rma *rma, struct gda_host_op op, enum gda_opcode opcode)
{
    op.opcode = opcode;
    rma->host_ops.issued++;
    return rma->device->backend->stream_launch(GDA_KERNEL_HOST_OP, &op, rma->host_ops.stream);
}

static gda_status enqueue(struct gda_rma *rma, const struct gda_host_op *op, bool finishes)
{
    enum gda_opcode opcode = op->opcode;
    bool gets = opcode == GDA_DO_GET, mapped = op->channel.path == GDA_PATH_MAPPED;
    gda_place theirs = gets ? op->from : op->to, ours = gets ? op->to : op->from;

    if (!rma->host_ops.event) {
        gda_copy_stream_close(&rma->host_ops);
        GDA_TRY(gda_copy_stream_open(&rma->host_ops, rma->device->backend, NULL));
    }
    /* A stream's copies and kernels each end before the next begins. */
    if (mapped && opcode >= GDA_DO_FENCE)
        return GDA_OK;
    if (mapped && GDA_HAS_SOURCE(opcode) && theirs.window.mapped) {
        const gda_window *window = gda_window_numbered(rma->windows, theirs.window.number);
        struct gda_buffer_ref remote = {window->extents[op->channel.peer].base, theirs.offset};
        struct gda_buffer_ref local = {ours.window.base, ours.offset};
        gda_copy_stream_copy(&rma->host_ops, gets ? local : remote, gets ? remote : local,
                             op->bytes);
        gda_copy_stream_submit(&rma->host_ops);
        GDA_TRY(rma->host_ops.failure);
        return opcode == GDA_DO_PUT_SIGNAL ? launch(rma, *op, GDA_DO_SIGNAL) : GDA_OK;
    }
    GDA_TRY(launch(rma, *op, opcode));
    return finishes && !mapped && opcode != GDA_DO_FLUSH ? launch(rma, *op, GDA_DO_FLUSH) : GDA_OK;
}

gda_status gda_host_op_post(struct gda_rma *rma, struct gda_host_op op, const gda_window *to,
                            const gda_window *from, gda_request *request)
{
    int outer;

    /* The kernel needs its own addresses in place of the host's. */
    op.channel.net = rma->handle.net;
    op.channel.wait = rma->handle.wait;
    op.failure = &((struct gda_host_control *)rma->handle.wait.host_abort_flag)->host_op_failure;
    if (to)
        op.to.window = to->handle;
    if (from)
        op.from.window = from->handle;
    GDA_TRY(rma->device->backend->enter(rma->device->gpu, &outer));
    pthread_mutex_lock(&rma->host_ops_lock);
    gda_status status = enqueue(rma, &op, request != NULL);
    if (request)
        *request = (gda_request){rma->host_ops.issued, status == GDA_OK};
    pthread_mutex_unlock(&rma->host_ops_lock);
    rma->device->backend->leave(outer);
    return status;
}

/* Beyond this, the runtime's copy is quicker than one lane's. */
#define LANE_COPY_BYTES 64

gda_status gda_stream_op_post(struct gda_rma *rma, struct gda_stream_op *args, const gda_window *to,
                              const gda_window *from, void *stream)
{
    const struct gda_backend *backend = rma->device->backend;
    struct gda_host_op *op = &args->op;
    bool gets = op->opcode == GDA_DO_GET, launches = true;
    char *theirs = op->bytes > LANE_COPY_BYTES
                       ? gda_peer_pointer(op->channel, gets ? op->from : op->to, op->bytes)
                       : NULL;
    gda_status status = GDA_OK;
    int outer;

    args->comm = rma->handle;
    if (to && from) {
        op->to.window = to->handle;
        op->from.window = from->handle;
    }
    GDA_TRY(backend->enter(rma->device->gpu, &outer));
    if (backend->queue_stream)
        stream = backend->queue_stream(rma->device->queue, stream);
    if (theirs) {
        status = backend->stream_copy(gets ? op->to.window.base + op->to.offset : theirs,
                                      gets ? theirs : op->from.window.base + op->from.offset,
                                      op->bytes, stream);
        launches = op->opcode == GDA_DO_PUT_SIGNAL;
        op->opcode = GDA_DO_SIGNAL;
    }
    if (status == GDA_OK && launches)
        status = backend->stream_launch(GDA_KERNEL_STREAM_OP, args, stream);
    backend->leave(outer);
    return status;
}

gda_status gda_host_op_test(struct gda_rma *rma, uint64_t sequence)
{
    int outer;
    gda_status status = GDA_PENDING;

    GDA_TRY(rma->device->backend->enter(rma->device->gpu, &outer));
    /* A thread that frees a window may hold the lock past this caller's deadline. */
    if (pthread_mutex_trylock(&rma->host_ops_lock) == 0) {
        status = gda_copy_stream_done(&rma->host_ops, sequence) ? GDA_OK : GDA_PENDING;
        if (rma->host_ops.failure != GDA_OK)
            status = rma->host_ops.failure;
        pthread_mutex_unlock(&rma->host_ops_lock);
    }
    rma->device->backend->leave(outer);
    /* It is not known whose op that was, so the whole communicator fails. */
    uint64_t failure = gda_arch_load(&rma->control->own->host_op_failure);
    if (failure)
        gda_fault_raise_own(rma->control, (gda_status)failure, GDA_FUNC_TRANSPORT,
                            "a one-sided call of the host did not finish");
    return failure ? gda_fault_status(rma->control) : status;
}
