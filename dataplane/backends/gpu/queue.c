/* Orders a communicator's kernels, which share its LL buffers and so must run one after another.
 * One event carries that order: a launch waits for it, unless its stream already does, and records
 * it. A graph does so once at each end. */
#include <stdlib.h>

#include "dataplane/backends/gpu/runtime.h"
#include "devkernels/launch/experts.h"

/* How many captures may be open on one communicator at once. */
#define CAPTURES 16

struct capture_chain {
    unsigned long long capture;
    gpu_node last, record;
};

struct gda_queue {
    gpu_event order;
    gpu_stream default_stream;
    uint64_t last_stream; /* the id of the one that recorded it, or 0 */
    bool has_domains, launches_early, mixes_graphs;
    struct capture_chain chains[CAPTURES];
    unsigned chained;
};

gda_status gpu_queue_open(bool shares_process, bool mixes_graphs, struct gda_queue **queue)
{
    struct gda_queue *made = calloc(1, sizeof *made);

    if (!made)
        return gda_out_of_memory();
    /* In one stream, a rank's kernel would wait for a peer's that is queued behind it. */
    made->default_stream = shares_process ? GPU(StreamPerThread) : NULL;
    made->mixes_graphs = mixes_graphs;
    made->has_domains = gpu_has_sync_domains();
    made->launches_early = gpu_can_launch_early();
    gda_status status = GPU_CALL(EventCreateWithFlags, &made->order, GPU(EventDisableTiming));
    if (status == GDA_OK)
        *queue = made;
    else
        free(made);
    return status;
}

void gpu_queue_close(struct gda_queue *queue)
{
    (void)GPU(EventDestroy)(queue->order);
    free(queue);
}

gda_status gpu_queue_drain(struct gda_queue *queue)
{
    return GPU_CALL(EventSynchronize, queue->order);
}

static gpu_stream stream_of(const struct gda_queue *queue, void *given)
{
    return given ? gpu_stream_of(given) : queue->default_stream;
}

void *gpu_queue_stream(const struct gda_queue *queue, void *stream)
{
    return stream_of(queue, stream);
}

void *gpu_queue_capture(struct gda_queue *queue, void *stream)
{
    struct gpu_capture capture;

    gda_status status = gpu_capture_of(stream_of(queue, stream), &capture);
    return status == GDA_OK && capture.active ? capture.graph : NULL;
}

gda_status gpu_queue_sync(struct gda_queue *queue, void *stream)
{
    return GPU_CALL(StreamSynchronize, stream_of(queue, stream));
}

/* Makes the stream's next node follow this communicator's last one, in this graph or outside. */
static gda_status join_chain(struct gda_queue *queue, gpu_stream stream,
                             const struct gpu_capture *capture, struct capture_chain **found)
{
    for (struct capture_chain *chain = queue->chains; chain < queue->chains + CAPTURES; chain++) {
        if (!chain->last || chain->capture != capture->id)
            continue;
        *found = chain;
        for (size_t i = 0; i < capture->count; i++)
            if (capture->leaves[i] == chain->last)
                return GDA_OK;
        return gpu_capture_follow(stream, chain->last);
    }

    gpu_node wait;
    *found = &queue->chains[queue->chained++ % CAPTURES];
    **found = (struct capture_chain){.capture = capture->id};
    if (!queue->mixes_graphs)
        return GDA_OK;
    GPU_TRY(GraphAddEventWaitNode, &wait, capture->graph, NULL, 0, queue->order);
    return gpu_capture_follow(stream, wait);
}

/* Moves the graph's record of the event behind the kernel that was just captured. */
static gda_status extend_chain(struct gda_queue *queue, gpu_stream stream,
                               struct capture_chain *chain)
{
    struct gpu_capture capture;

    GDA_TRY(gpu_capture_of(stream, &capture));
    if (capture.count != 1)
        return gda_fail(GDA_ERR_SYSTEM, "the stream's capture ended during a collective");
    gpu_node kernel = capture.leaves[0];
    if (chain->record)
        GDA_TRY(gpu_graph_reparent(capture.graph, chain->record, chain->last, kernel));
    else if (queue->mixes_graphs)
        GPU_TRY(GraphAddEventRecordNode, &chain->record, capture.graph, &kernel, 1, queue->order);
    chain->last = kernel;
    return GDA_OK;
}

/* Once there are graphs, any stream may have recorded the event. */
static gda_status follow_last(struct gda_queue *queue, gpu_stream stream)
{
    uint64_t id = queue->chained ? 0 : gpu_stream_id(stream);

    if (!id || id != queue->last_stream)
        GPU_TRY(StreamWaitEvent, stream, queue->order, 0);
    queue->last_stream = id;
    return GDA_OK;
}

gda_status gpu_queue_launch(struct gda_queue *queue, unsigned kernel, unsigned blocks,
                            unsigned lanes, const void *args, void *given)
{
    if (!queue)
        return gpu_launch(&(struct gpu_launch){kernel, blocks, lanes, args, given,
                                               gpu_has_sync_domains(), false});

    gpu_stream stream = stream_of(queue, given);
    struct gpu_capture capture;
    struct capture_chain *chain = NULL;
    struct gpu_launch launch = {kernel,
                                blocks,
                                lanes,
                                args,
                                stream,
                                queue->has_domains,
                                queue->launches_early && gda_awaits_stream(kernel)};

    GDA_TRY(gpu_capture_of(stream, &capture));
    if (capture.active)
        GDA_TRY(join_chain(queue, stream, &capture, &chain));
    else
        GDA_TRY(follow_last(queue, stream));
    GDA_TRY(gpu_launch(&launch));
    return chain ? extend_chain(queue, stream, chain) : GPU_CALL(EventRecord, queue->order, stream);
}
