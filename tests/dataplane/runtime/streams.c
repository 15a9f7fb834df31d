/* The model's streams and graphs. A block runs with one lane. */
#include <stdatomic.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <gdactl/device/arch/arch.h>

#include "devkernels/launch/collectives.h"
#include "tests/dataplane/runtime/model.h"

#define MOST_NODES 8

struct user_object {
    void (*freed)(void *);
    void *argument;
};

struct graph {
    unsigned long long id;
    unsigned references, kernels, objects;
    struct node {
        void (*kernel)(const void *);
        unsigned blocks;
        struct gda_launch args; /* as room */
    } nodes[MOST_NODES];
    struct user_object owned[2 * MOST_NODES];
};

/* A thread captures one stream at a time. */
static _Thread_local struct {
    gpu_stream stream;
    struct graph *graph;
    gpu_node last;
} capture;

bool model_captures(void)
{
    return capture.graph != NULL;
}

static bool is_captured(gpu_stream stream)
{
    return capture.graph && capture.stream == stream;
}

gpu_error GPU(StreamCreateWithFlags)(gpu_stream *stream, unsigned flags)
{
    static atomic_uintptr_t made = 16;

    (void)flags;
    *stream = (gpu_stream)++made;
    return GPU(Success);
}

gpu_error GPU(StreamDestroy)(gpu_stream stream)
{
    REQUIRE(!is_captured(stream));
    return GPU(Success);
}

gpu_error GPU(EventCreateWithFlags)(gpu_event *event, unsigned flags)
{
    return GPU(StreamCreateWithFlags)((gpu_stream *)event, flags);
}

/* Kernels acquire single words that the host copies, and the host polls signals by copying. */
gpu_error GPU(MemcpyAsync)(void *to, const void *from, size_t bytes, enum GPU(MemcpyKind) kind,
                           gpu_stream stream)
{
    (void)kind, (void)stream;
    REQUIRE(!capture.graph);
    if (bytes > 8 * GDA_SIGNALS || ((uintptr_t)to | (uintptr_t)from | bytes) % 8)
        memcpy(to, from, bytes);
    else
        for (size_t i = 0; i < bytes / 8; i++)
            gda_arch_store_release((uint64_t *)to + i,
                                   gda_arch_load_acquire((const uint64_t *)from + i));
    return GPU(Success);
}

gpu_error GPU(MemsetAsync)(void *to, int value, size_t bytes, gpu_stream stream)
{
    (void)stream;
    REQUIRE(!capture.graph);
    memset(to, value, bytes);
    return GPU(Success);
}

gpu_error GPU(LaunchKernel)(const void *kernel, dim3 grid, dim3 block, void **args, size_t shared,
                            gpu_stream stream)
{
    void (*run)(const void *);

    (void)block, (void)shared;
    memcpy(&run, &kernel, sizeof run);
    if (kernel == gda_kernel_at(GDA_KERNEL_PEER_TRIAL) && model_has("no-atomics"))
        ((struct gda_peer_trial *)args[0])->sum = NULL;
    if (!is_captured(stream))
        return gda_cpu_launch(run, grid.x, 1, args[0]) ? GPU(ErrorUnknown) : GPU(Success);

    REQUIRE(capture.graph->kernels < MOST_NODES);
    struct node *node = &capture.graph->nodes[capture.graph->kernels++];
    node->kernel = run;
    node->blocks = grid.x;
    /* Only the kernel knows the size of its arguments, and this stops where memory does. */
    struct iovec to = {&node->args, sizeof node->args}, from = {args[0], sizeof node->args};
    REQUIRE(syscall(SYS_process_vm_readv, getpid(), &to, 1, &from, 1, 0) > 0);
    capture.last = (gpu_node)node;
    return GPU(Success);
}

gpu_error GPU(StreamBeginCapture)(gpu_stream stream, enum GPU(StreamCaptureMode) mode)
{
    static atomic_ullong made;

    (void)mode;
    capture.stream = stream;
    capture.last = NULL;
    REQUIRE(capture.graph = calloc(1, sizeof *capture.graph));
    capture.graph->id = ++made;
    capture.graph->references = 1;
    return GPU(Success);
}

gpu_error GPU(StreamEndCapture)(gpu_stream stream, gpu_graph *graph)
{
    REQUIRE(is_captured(stream));
    *graph = (gpu_graph)capture.graph;
    capture.graph = NULL;
    return GPU(Success);
}

#ifdef GDA_HIP
gpu_error hipStreamGetCaptureInfo_v2(gpu_stream stream, hipStreamCaptureStatus *state,
                                     unsigned long long *id, gpu_graph *graph,
                                     const gpu_node **leaves, size_t *count)
{
#else
#if CUDART_VERSION < 13000
#define cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v3
#endif
gpu_error cudaStreamGetCaptureInfo(gpu_stream stream, enum cudaStreamCaptureStatus *state,
                                   unsigned long long *id, gpu_graph *graph,
                                   const gpu_node **leaves, const cudaGraphEdgeData **edges,
                                   size_t *count)
{
    *edges = NULL;
#endif
    *state = is_captured(stream) ? GPU(StreamCaptureStatusActive) : GPU(StreamCaptureStatusNone);
    if (is_captured(stream)) {
        *id = capture.graph->id;
        *graph = (gpu_graph)capture.graph;
        *leaves = &capture.last;
        *count = capture.last != NULL;
    }
    return GPU(Success);
}

gpu_error GPU(GraphInstantiateWithFlags)(gpu_graph_exec *made, gpu_graph graph,
                                         unsigned long long flags)
{
    REQUIRE(!flags);
    ((struct graph *)graph)->references++;
    *made = (gpu_graph_exec)graph;
    return GPU(Success);
}

gpu_error GPU(GraphLaunch)(gpu_graph_exec given, gpu_stream stream)
{
    const struct graph *graph = (const struct graph *)given;

    (void)stream;
    for (const struct node *node = graph->nodes; node < graph->nodes + graph->kernels; node++)
        REQUIRE(gda_cpu_launch(node->kernel, node->blocks, 1, &node->args) == GDA_OK);
    return GPU(Success);
}

gpu_error GPU(GraphDestroy)(gpu_graph given)
{
    struct graph *graph = (struct graph *)given;

    if (--graph->references)
        return GPU(Success);
    for (unsigned i = 0; i < graph->objects; i++)
        graph->owned[i].freed(graph->owned[i].argument);
    free(graph);
    return GPU(Success);
}

gpu_error GPU(GraphExecDestroy)(gpu_graph_exec graph)
{
    return GPU(GraphDestroy)((gpu_graph)graph);
}

#ifndef GDA_HIP
gpu_error cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **args)
{
    return cudaLaunchKernel(kernel, config->gridDim, config->blockDim, args,
                            config->dynamicSmemBytes, config->stream);
}

gpu_error cudaStreamGetId(gpu_stream stream, unsigned long long *id)
{
    REQUIRE(!is_captured(stream));
    *id = (uintptr_t)stream;
    return cudaSuccess;
}

gpu_error cudaUserObjectCreate(cudaUserObject_t *made, void *argument, cudaHostFn_t freed,
                               unsigned references, unsigned flags)
{
    struct user_object *object = malloc(sizeof *object);

    REQUIRE(object && references == 1 && flags == cudaUserObjectNoDestructorSync);
    *object = (struct user_object){freed, argument};
    *made = (cudaUserObject_t)object;
    return cudaSuccess;
}

gpu_error cudaGraphRetainUserObject(gpu_graph given, cudaUserObject_t object, unsigned references,
                                    unsigned flags)
{
    struct graph *graph = (struct graph *)given;

    REQUIRE(references == 1 && flags == cudaGraphUserObjectMove && graph->objects < 2 * MOST_NODES);
    graph->owned[graph->objects++] = *(struct user_object *)object;
    free(object);
    return cudaSuccess;
}
#endif
