/* What only a CUDA program does: its own memory as windows, its own streams, and graphs. */
#include <stdio.h>

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "tests/collectives/rig.h"

#define MIB ((size_t)1 << 20)
#define CUDA(call) MUST((call) == 0 ? GDA_OK : GDA_ERR_SYSTEM)

#if CUDART_VERSION < 13000
#define cudaGraphAddNode cudaGraphAddNode_v2
#endif

static void *driver_call(const char *name)
{
    void *call = NULL;
    CUDA(cudaGetDriverEntryPointByVersion(name, &call, 12000, 0, NULL));
    return call;
}

#define DRIVER(name, ...) CUDA((__extension__(__typeof__(&(name))) driver_call(#name))(__VA_ARGS__))

static void scatter_in(struct rank *self, char *base, size_t bytes, char *recv)
{
    gda_window *window = NULL;

    MUST(gda_window_register(self->comm, base, bytes, &window));
    CHECK(gda_window_base(window) == base);
    stage_scatter(self, &(struct scatter){GDA_FLOAT32, GDA_SUM, bytes / 4 / (size_t)self->size, 1,
                                          base, recv});
    MUST(gda_window_free(window));
}

static void inside_cuda_malloc(struct rank *self)
{
    gda_window *whole = NULL, *none = NULL;
    char *base = NULL, *recv = NULL;
    unsigned synchronous = 0;

    CUDA(cudaMalloc((void **)&base, 8 * MIB));
    CUDA(cudaMalloc((void **)&recv, 2 * MIB));
    scatter_in(self, base + MIB + 4 * (size_t)self->rank, 3 * MIB, recv);
    /* One allocation under two windows outlives the first to be freed. */
    MUST(gda_window_register(self->comm, base, 4 * MIB, &whole));
    scatter_in(self, base + 4 * MIB, 3 * MIB, NULL);
    stage_scatter(self, &(struct scatter){GDA_INT8, GDA_MAX, MIB, 2, base, recv});
    MUST(gda_window_free(whole));
    DRIVER(cuPointerGetAttribute, &synchronous, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
           (CUdeviceptr)base);
    CHECK(synchronous);
    CHECK_FAILS(gda_window_register(self->comm, base + 4, 8 * MIB, &none), GDA_ERR_INVALID,
                "run past their allocation, by 4");
    CUDA(cudaFree(base));
    CUDA(cudaFree(recv));
}

static void a_pointer_inside_an_allocation_is_a_window(void)
{
    ranks_run((struct world){3, .body = inside_cuda_malloc});
}

static void across_pieces(struct rank *self)
{
    CUmemAllocationProp kind = {
        CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        .location = {CU_MEM_LOCATION_TYPE_DEVICE, gda_comm_gpu(self->comm)}};
    CUmemAccessDesc access = {kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    size_t piece = self->rank ? 2 * MIB : 4 * MIB, total = 12 * MIB;
    gda_window *none = NULL;
    CUdeviceptr base = 0;

    DRIVER(cuMemAddressReserve, &base, 2 * total, 0, 0, 0);
    for (size_t at = 0; at < total; at += piece) {
        CUmemGenericAllocationHandle handle = 0;
        DRIVER(cuMemCreate, &handle, piece, &kind, 0);
        DRIVER(cuMemMap, base + at, piece, 0, handle, 0);
        DRIVER(cuMemRelease, handle);
    }
    DRIVER(cuMemSetAccess, base, total, &access, 1);
    scatter_in(self, (char *)base + 3 * MIB, 6 * MIB, NULL);
    CHECK_FAILS(gda_window_register(self->comm, (char *)base, total + 1, &none), GDA_ERR_INVALID,
                "run past their allocation, by 1");
    DRIVER(cuMemUnmap, base, total);
    DRIVER(cuMemAddressFree, base, 2 * total);
}

static void virtual_memory_in_pieces_is_a_window(void)
{
    ranks_run((struct world){3, .body = across_pieces});
}

static void from_a_pool(struct rank *self)
{
    gda_buffer *buffer = NULL;
    gda_status status;
    char *base = NULL;

    CUDA(cudaMallocAsync((void **)&base, 3 * MIB, self->stream));
    CUDA(cudaStreamSynchronize(self->stream));
    MUST(gda_buffer_register(self->comm, base, 3 * MIB, &buffer));
    while ((status = gda_buffer_status(buffer)) == GDA_PENDING)
        ranks_sleep(200);
    if (as_processes)
        CHECK_FAILS(status, GDA_ERR_UNSUPPORTED, "cudaMallocAsync");
    else
        CHECK(status == GDA_OK);
    stage_scatter(self, &(struct scatter){GDA_INT8, GDA_MAX, MIB, 2, base, NULL});
    MUST(gda_buffer_deregister(buffer));
    CUDA(cudaFreeAsync(base, self->stream));
}

static void memory_from_a_pool_is_mapped_only_in_its_process(void)
{
    ranks_run((struct world){3, .body = from_a_pool});
}

static void allocate_while_capturing(struct rank *self)
{
    const struct gda_backend *backend = self->comm->device.backend;
    char *out = stage_window(self, MIB), *in = NULL, last = 0;
    void *graph = NULL;

    MUST(backend->graph_begin(self->stream));
    CUDA(cudaMallocAsync((void **)&in, MIB, self->stream));
    CUDA(cudaMemsetAsync(in, 7, MIB, self->stream));
    MUST(gda_all_reduce(in, out, MIB, GDA_INT8, GDA_SUM, self->comm, self->stream));
    CUDA(cudaFreeAsync(in, self->stream));
    MUST(backend->graph_end(self->stream, &graph));
    ranks_barrier();
    MUST(backend->graph_launch(graph, self->stream));
    MUST(gda_comm_sync(self->comm, self->stream));
    ranks_copy(self, &last, out + MIB - 1, 1);
    CHECK(last == 7 * self->size);
    ranks_barrier();
    backend->graph_free(graph);
}

static void a_buffer_may_be_allocated_inside_a_graph(void)
{
    ranks_run((struct world){2, .body = allocate_while_capturing});
}

static size_t free_bytes(void)
{
    size_t left = 0, all = 0;

    ranks_barrier();
    CUDA(cudaMemGetInfo(&left, &all));
    ranks_barrier();
    return left;
}

static void suspend(struct rank *self)
{
    gda_memory_use use = {.struct_size = sizeof use};
    size_t before = free_bytes();

    MUST(gda_comm_memory(self->comm, &use));
    MUST(gda_comm_suspend(self->comm));
    size_t after = free_bytes();
    if (!CHECK(use.suspendable > MIB && after >= before + (size_t)self->size * use.suspendable))
        fprintf(stderr, "%zu bytes were free, and %zu after suspending %zu on each rank\n", before,
                after, (size_t)use.suspendable);
    MUST(gda_comm_resume(self->comm));
}

static void suspending_gives_memory_back(void)
{
    ranks_run((struct world){3, .body = suspend});
}

enum {
    CALLS = 4
};

/* Small and large calls alternate, each on buffers of its own. */
static void make_calls(struct rank *self, struct workload calls[CALLS])
{
    for (int i = 0; i < CALLS; i++) {
        size_t slice = i % 2 ? 4 * MIB : 256, whole = slice * (size_t)self->size;
        char *send = stage_window(self, whole + slice);
        calls[i] = (struct workload){i < 2 ? GDA_FUNC_REDUCE_SCATTER : GDA_FUNC_ALL_REDUCE,
                                     GDA_BFLOAT16,
                                     GDA_AVG,
                                     .count = slice / 2,
                                     .send = send,
                                     .recv = send + whole};
    }
}

static void refill(struct rank *self, struct workload calls[CALLS])
{
    for (int i = 0; i < CALLS; i++) {
        calls[i].seed += (uint64_t)i + 1;
        MUST(workload_fill(self->comm, &calls[i]));
    }
    ranks_barrier();
}

/* The two calls are on branches that only the library puts in order. */
static cudaGraphExec_t capture_forked(struct rank *self, struct rank *other,
                                      const struct workload calls[2])
{
    void *graph = NULL;
    cudaEvent_t event = NULL;

    CUDA(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    MUST(self->comm->device.backend->graph_begin(self->stream));
    CUDA(cudaEventRecord(event, self->stream));
    CUDA(cudaStreamWaitEvent(other->stream, event, 0));
    MUST(rig_launch(self, &calls[1]));
    MUST(rig_launch(other, &calls[0]));
    CUDA(cudaEventRecord(event, other->stream));
    CUDA(cudaStreamWaitEvent(self->stream, event, 0));
    MUST(self->comm->device.backend->graph_end(self->stream, &graph));
    CUDA(cudaEventDestroy(event));
    MUST(gda_comm_sync(self->comm, self->stream));
    return graph;
}

static void mix_streams_and_graphs(struct rank *self)
{
    struct rank other = *self, third = *self;
    struct workload calls[CALLS];

    rig_own_stream(&other);
    rig_own_stream(&third);
    make_calls(self, calls);
    cudaGraphExec_t graph = capture_forked(self, &other, calls);
    for (int replay = 0; replay < 20; replay++) {
        refill(self, calls);
        MUST(rig_launch(&other, &calls[3]));
        CUDA(cudaGraphLaunch(graph, self->stream));
        MUST(rig_launch(&third, &calls[2]));
        /* The last call's stream has waited for all the others. */
        for (int i = 0; i < CALLS; i++)
            rig_check(&third, &calls[i]);
    }
    ranks_barrier();
    CUDA(cudaGraphExecDestroy(graph));
    CUDA(cudaStreamDestroy(other.stream));
    CUDA(cudaStreamDestroy(third.stream));
}

static void calls_keep_their_order_across_streams_and_graphs(void)
{
    ranks_run((struct world){3, .body = mix_streams_and_graphs});
}

static void call_in_a_conditional_node(struct rank *self)
{
    struct cudaGraphNodeParams node = {.type = cudaGraphNodeTypeConditional};
    struct workload calls[CALLS];
    cudaGraph_t graph = NULL, body = NULL;
    cudaGraphExec_t runnable = NULL;

    make_calls(self, calls);
    CUDA(cudaGraphCreate(&graph, 0));
    CUDA(cudaGraphConditionalHandleCreate(&node.conditional.handle, graph, 1,
                                          cudaGraphCondAssignDefault));
    node.conditional.type = cudaGraphCondTypeIf;
    node.conditional.size = 1;
    CUDA(cudaGraphAddNode(&(cudaGraphNode_t){0}, graph, NULL, NULL, 0, &node));
    CUDA(cudaStreamBeginCaptureToGraph(self->stream, *node.conditional.phGraph_out, NULL, NULL, 0,
                                       cudaStreamCaptureModeThreadLocal));
    for (int i = 0; i < CALLS; i++)
        MUST(rig_launch(self, &calls[i]));
    CUDA(cudaStreamEndCapture(self->stream, &body));
    CUDA(cudaGraphInstantiate(&runnable, graph, 0));
    CUDA(cudaGraphUpload(runnable, self->stream));
    CUDA(cudaStreamSynchronize(self->stream));
    refill(self, calls);
    CUDA(cudaGraphLaunch(runnable, self->stream));
    for (int i = 0; i < CALLS; i++)
        rig_check(self, &calls[i]);
    ranks_barrier();
    CUDA(cudaGraphExecDestroy(runnable));
    CUDA(cudaGraphDestroy(graph));
}

static void without_graph_mixing_a_conditional_node_can_hold_calls(void)
{
    setenv("GDA_GRAPH_MIXING", "off", 1);
    ranks_run((struct world){2, .body = call_in_a_conditional_node});
    unsetenv("GDA_GRAPH_MIXING");
}

static void use_no_stream(struct rank *self)
{
    struct rank plain = *self;
    struct workload calls[CALLS];

    plain.stream = NULL;
    make_calls(self, calls);
    refill(self, calls);
    for (int i = 0; i < CALLS; i++)
        MUST(rig_launch(&plain, &calls[i]));
    for (int i = 0; i < CALLS; i++)
        rig_check(&plain, &calls[i]);
}

static void the_null_stream_works_for_ranks_that_share_a_gpu(void)
{
    ranks_run((struct world){3, .body = use_no_stream});
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(a_pointer_inside_an_allocation_is_a_window),
        TEST(virtual_memory_in_pieces_is_a_window),
        TEST(memory_from_a_pool_is_mapped_only_in_its_process),
        TEST(a_buffer_may_be_allocated_inside_a_graph),
        TEST(suspending_gives_memory_back),
        TEST(calls_keep_their_order_across_streams_and_graphs),
        TEST(without_graph_mixing_a_conditional_node_can_hold_calls),
        TEST(the_null_stream_works_for_ranks_that_share_a_gpu),
    };
    rig_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}
