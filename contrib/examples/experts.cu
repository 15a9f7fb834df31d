/*
 * A mixture-of-experts layer as one CUDA graph. The GPU routes each token to its best experts,
 * dispatches it to the ranks that hold them, and combines what they return. No count ever reaches
 * the host. usage: experts [TOKENS [REPLAYS]]
 */
#include <cstdio>
#include <cstdlib>

#include <cuda_bf16.h>
#include <gdactl/ctrl.h>

constexpr int EXPERTS = 256, TOP = 8, HIDDEN = 7168, MAX_TOKENS = 512;

struct alignas(16) Row {
    __nv_bfloat16 values[HIDDEN];
    int expert; /* counted within its rank */
};

struct Routing {
    uint64_t sent[EXPERTS], sent_at[EXPERTS], got[EXPERTS], got_at[EXPERTS]; /* bytes, by rank */
    int experts[MAX_TOKENS * TOP], rows[MAX_TOKENS * TOP];
    unsigned step, wrong;
};

struct Layer {
    int rank, ranks, tokens;
    Routing *routing;
    Row *outgoing, *incoming;
};

/* Stands in for the model: small whole numbers keep every sum exact. */
static __device__ unsigned noise(Layer layer, unsigned token, unsigned index)
{
    unsigned x = (((layer.routing->step * 64 + layer.rank) * MAX_TOKENS + token) * 8191 + index);
    x = (x ^ x >> 15) * 0x2c1b3c6dU;
    return ((x ^ x >> 13) * 0x297a2d39U) >> 16;
}

static __device__ float apply(int expert, float value)
{
    return value * (float)(1 + expert % 4) + (float)(expert >> 2);
}

/* A lane for each token. Popularity falls steeply and moves on each step; some experts get none. */
static __global__ void route(Layer layer)
{
    __shared__ int counts[EXPERTS], firsts[EXPERTS];
    Routing *routing = layer.routing;
    int token = (int)threadIdx.x, each = EXPERTS / layer.ranks;
    int *experts = routing->experts + token * TOP, *rows = routing->rows + token * TOP;

    if (token < layer.ranks)
        counts[token] = 0;
    __syncthreads();
    for (unsigned k = 0, last = ~0U; k < TOP && token < layer.tokens; k++) {
        unsigned best = 0;
        for (unsigned expert = 0; expert < EXPERTS; expert++) {
            unsigned fame = expert % 7 ? 8 + (expert + 5 * routing->step) % EXPERTS / 8 : ~0U;
            unsigned score = noise(layer, token, HIDDEN + expert) / fame * EXPERTS + expert;
            best = score < last && score > best ? score : best;
        }
        last = best;
        experts[k] = (int)(best % EXPERTS);
        rows[k] = atomicAdd(&counts[experts[k] / each], 1);
    }
    __syncthreads();
    for (int rank = 0, row = 0; token == 0 && rank < layer.ranks; row += counts[rank++]) {
        firsts[rank] = row;
        routing->sent[rank] = counts[rank] * sizeof(Row);
        routing->sent_at[rank] = row * sizeof(Row);
    }
    __syncthreads();
    for (int k = 0; k < TOP && token < layer.tokens; k++)
        rows[k] += firsts[experts[k] / each];
}

/* A block for each token and expert. */
static __global__ void pack(Layer layer)
{
    Row *row = layer.outgoing + layer.routing->rows[blockIdx.x];

    if (threadIdx.x == 0)
        row->expert = layer.routing->experts[blockIdx.x] % (EXPERTS / layer.ranks);
    for (unsigned i = threadIdx.x; i < HIDDEN; i += blockDim.x)
        row->values[i] = (float)(noise(layer, blockIdx.x / TOP, i) % 32);
}

static __global__ void run_experts(Layer layer)
{
    uint64_t bytes = layer.routing->got_at[layer.ranks - 1] + layer.routing->got[layer.ranks - 1];

    for (uint64_t nth = blockIdx.x; nth < bytes / sizeof(Row); nth += gridDim.x) {
        Row *row = layer.incoming + nth;
        for (unsigned i = threadIdx.x; i < HIDDEN; i += blockDim.x)
            row->values[i] =
                apply(layer.rank * (EXPERTS / layer.ranks) + row->expert, row->values[i]);
    }
}

/* A block for each token. Holds its weighted sum against one made without leaving the rank. */
static __global__ void combine(Layer layer)
{
    for (unsigned i = threadIdx.x; i < HIDDEN; i += blockDim.x) {
        float sum = 0, due = 0, input = (float)(noise(layer, blockIdx.x, i) % 32);
        for (unsigned k = 0, choice = blockIdx.x * TOP; k < TOP; k++, choice++) {
            sum += (float)(TOP - k) * (float)layer.outgoing[layer.routing->rows[choice]].values[i];
            due += (float)(TOP - k) * apply(layer.routing->experts[choice], input);
        }
        if (sum != due)
            atomicAdd(&layer.routing->wrong, 1);
    }
}

static __global__ void next_step(Layer layer)
{
    layer.routing->step++;
}

static void check(gda_status status)
{
    if (status != GDA_OK) {
        fprintf(stderr, "experts: %s\n", gda_last_error());
        exit(1);
    }
}

static void check(cudaError_t error)
{
    check(error == cudaSuccess ? GDA_OK
                               : gda_fail(GDA_ERR_SYSTEM, "%s", cudaGetErrorString(error)));
}

static void enqueue(Layer layer, gda_comm *comm, cudaStream_t stream)
{
    Routing *r = layer.routing;
    size_t ours = sizeof(Row) * layer.tokens * TOP, all = ours * layer.ranks;
    /* Receivers learn their counts on the way out, and use them as they are on the way back. */
    gda_parts out = {sizeof out, r->sent, r->sent_at, r->got,
                     r->got_at,  ours,    all,        GDA_LEARN_COUNTS | GDA_PACK_OFFSETS};
    gda_parts back = {sizeof back, r->got, r->got_at, r->sent, r->sent_at, all, ours, 0};

    route<<<1, MAX_TOKENS, 0, stream>>>(layer);
    pack<<<layer.tokens * TOP, 256, 0, stream>>>(layer);
    check(gda_all_to_all_v(layer.outgoing, layer.incoming, &out, GDA_UINT8, comm, stream));
    run_experts<<<256, 256, 0, stream>>>(layer);
    check(gda_all_to_all_v(layer.incoming, layer.outgoing, &back, GDA_UINT8, comm, stream));
    combine<<<layer.tokens, 256, 0, stream>>>(layer);
    next_step<<<1, 1, 0, stream>>>(layer);
}

int main(int argc, char **argv)
{
    long tokens = argc > 1 ? strtol(argv[1], NULL, 10) : 64;
    long replays = argc > 2 ? strtol(argv[2], NULL, 10) : 1000;
    gda_window *window;
    gda_comm *comm;
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t runnable;
    static Routing after;

    check(gda_job_join(NULL, &comm));
    Layer layer = {gda_comm_rank(comm), gda_comm_size(comm), (int)tokens, NULL, NULL, NULL};
    if (gda_comm_gpu(comm) < 0 || EXPERTS % layer.ranks || tokens < 1 || tokens > MAX_TOKENS)
        check(gda_fail(GDA_ERR_INVALID, "it needs GPUs, ranks that divide %d, and 1 to %d tokens",
                       EXPERTS, MAX_TOKENS));
    check(cudaSetDevice(gda_comm_gpu(comm)));
    check(gda_window_alloc(comm, sizeof(Row) * tokens * TOP * (1 + layer.ranks), &window));
    layer.outgoing = (Row *)gda_window_base(window);
    layer.incoming = layer.outgoing + tokens * TOP;
    check(cudaMalloc(&layer.routing, sizeof(Routing)));

    check(cudaStreamCreate(&stream));
    check(cudaMemsetAsync(layer.routing, 0, sizeof(Routing), stream));
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    enqueue(layer, comm, stream);
    check(cudaStreamEndCapture(stream, &graph));
    check(cudaGraphInstantiate(&runnable, graph));
    for (long i = 0; i < replays; i++)
        check(cudaGraphLaunch(runnable, stream));
    check(gda_comm_sync(comm, stream));

    check(cudaMemcpy(&after, layer.routing, sizeof after, cudaMemcpyDeviceToHost));
    printf("rank %d made %u steps with %u wrong values; its experts got %zu rows in the last\n",
           layer.rank, after.step, after.wrong,
           (size_t)(after.got_at[layer.ranks - 1] + after.got[layer.ranks - 1]) / sizeof(Row));
    check(gda_job_leave(comm));
    return after.wrong != 0;
}
