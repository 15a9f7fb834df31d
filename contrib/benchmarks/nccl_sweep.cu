/*
 * Times and checks each collective through NCCL's interface, with ranks as threads on one GPU.
 * LD_PRELOAD chooses the library. usage: nccl-sweep RANKS LARGEST_BYTES [CALL...]
 */
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include <cuda_runtime.h>
#include <nccl.h>
#include <pthread.h>
#include <unistd.h>

enum Call {
    ALL_REDUCE,
    REDUCE_SCATTER,
    REDUCE,
    ALL_GATHER,
    BROADCAST,
    ALLTOALL,
    SENDRECV,
    SENDS_TO_ALL,
    CALLS,
};

static const char *const names[CALLS] = {"all_reduce", "reduce_scatter", "reduce",
                                         "all_gather", "broadcast",      "alltoall",
                                         "sendrecv",   "sends_to_all"};
constexpr int TRIALS = 5;

/* `count` is the floats of the larger buffer. */
struct Work {
    Call call;
    int rank, ranks;
    float *send, *recv;
    size_t count;
};

static pthread_barrier_t barrier;
static __device__ unsigned wrong;

static void require(bool good, const char *what)
{
    if (!good) {
        fprintf(stderr, "nccl-sweep: %s\n", what);
        _exit(1);
    }
}

static void check(cudaError_t error)
{
    require(error == cudaSuccess, cudaGetErrorString(error));
}

static void check(ncclResult_t result)
{
    require(result == ncclSuccess, ncclGetLastError(nullptr));
}

/* Whole numbers sum to the same in any order. */
static __device__ float input(int rank, size_t i)
{
    return (float)((i * 7 + (size_t)rank * 131) % 1021);
}

static __device__ float output(Work work, size_t i)
{
    size_t slice = work.count / work.ranks, own = work.rank * slice;
    float sum = 0;

    switch (work.call) {
    case ALL_GATHER: return input((int)(i / slice), i % slice);
    case BROADCAST: return input(0, i);
    case ALLTOALL:
    case SENDS_TO_ALL: return input((int)(i / slice), own + i % slice);
    case SENDRECV: return input((work.rank + work.ranks - 1) % work.ranks, i);
    default:
        for (int rank = 0; rank < work.ranks; rank++)
            sum += input(rank, work.call == REDUCE_SCATTER ? own + i : i);
        return sum;
    }
}

static __global__ void fill_or_verify(Work work, bool verifies)
{
    size_t outputs = work.call == REDUCE_SCATTER        ? work.count / work.ranks
                     : work.call == REDUCE && work.rank ? 0
                                                        : work.count;

    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < work.count;
         i += gridDim.x * blockDim.x) {
        if (!verifies) {
            work.send[i] = input(work.rank, i);
            work.recv[i] = -1;
        } else if (i < outputs && work.recv[i] != output(work, i)) {
            wrong = 1;
        }
    }
}

static ncclResult_t launch(Work work, ncclComm_t comm, cudaStream_t stream)
{
    auto [call, rank, ranks, send, recv, count] = work;
    size_t slice = count / ranks;

    switch (call) {
    case ALL_REDUCE: return ncclAllReduce(send, recv, count, ncclFloat, ncclSum, comm, stream);
    case REDUCE_SCATTER:
        return ncclReduceScatter(send, recv, slice, ncclFloat, ncclSum, comm, stream);
    case REDUCE: return ncclReduce(send, recv, count, ncclFloat, ncclSum, 0, comm, stream);
    case ALL_GATHER: return ncclAllGather(send, recv, slice, ncclFloat, comm, stream);
    case BROADCAST: return ncclBroadcast(send, recv, count, ncclFloat, 0, comm, stream);
    case ALLTOALL: return ncclAlltoAll(send, recv, slice, ncclFloat, comm, stream);
    case SENDRECV:
        check(ncclGroupStart());
        check(ncclSend(send, count, ncclFloat, (rank + 1) % ranks, comm, stream));
        check(ncclRecv(recv, count, ncclFloat, (rank + ranks - 1) % ranks, comm, stream));
        return ncclGroupEnd();
    default:
        check(ncclGroupStart());
        for (int peer = 0; peer < ranks; peer++) {
            check(ncclSend(send + peer * slice, slice, ncclFloat, peer, comm, stream));
            check(ncclRecv(recv + peer * slice, slice, ncclFloat, peer, comm, stream));
        }
        return ncclGroupEnd();
    }
}

/* Many of CUDA's calls wait for a peer's spinning kernel, so ranks go from step to step together.
 */
static void synchronize(cudaStream_t stream)
{
    check(cudaStreamSynchronize(stream));
    pthread_barrier_wait(&barrier);
}

/* The microseconds of one call in a replayed graph, until the slowest rank has ended. */
static double measure(Work work, ncclComm_t comm, cudaStream_t stream)
{
    int calls = work.count <= 1 << 18 ? 20 : 2, replays = work.count <= 1 << 24 ? 20 : 1;
    double micros[TRIALS];
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    unsigned failed;

    check(launch(work, comm, stream));
    synchronize(stream);
    fill_or_verify<<<128, 512, 0, stream>>>(work, false);
    synchronize(stream);
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    for (int i = 0; i < calls; i++)
        check(launch(work, comm, stream));
    check(cudaStreamEndCapture(stream, &graph));
    check(cudaGraphInstantiate(&replay, graph));
    check(cudaGraphUpload(replay, stream));
    synchronize(stream);
    for (double &time : micros) {
        auto start = std::chrono::steady_clock::now();
        for (int i = 0; i < replays; i++)
            check(cudaGraphLaunch(replay, stream));
        synchronize(stream);
        time = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
                   .count();
    }
    fill_or_verify<<<128, 512, 0, stream>>>(work, true);
    synchronize(stream);
    check(cudaMemcpyFromSymbol(&failed, wrong, sizeof failed));
    require(!failed, "the output is wrong");
    check(cudaGraphExecDestroy(replay));
    check(cudaGraphDestroy(graph));
    synchronize(stream);
    std::sort(micros, micros + TRIALS);
    return micros[TRIALS / 2] / (calls * replays);
}

static void sweep(int rank, int ranks, ncclUniqueId id, size_t largest,
                  const std::vector<Call> &calls)
{
    ncclComm_t comm;
    ncclWindow_t window;
    cudaStream_t stream;
    void *memory[2];

    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    fill_or_verify<<<1, 1, 0, stream>>>(Work{}, false);
    check(ncclMemAlloc(&memory[0], 2 * largest));
    check(cudaMalloc(&memory[1], 2 * largest));
    synchronize(stream);
    check(ncclCommInitRank(&comm, ranks, id, rank));
    check(ncclCommWindowRegister(comm, memory[0], 2 * largest, &window, NCCL_WIN_COLL_SYMMETRIC));
    synchronize(stream);
    for (Call call : calls) {
        for (size_t bytes : {1 << 10, 32 << 10, 1 << 20, 64 << 20, 1 << 30}) {
            size_t count = bytes / sizeof(float) / ranks * ranks;
            double micros[2];
            if (bytes > largest)
                break;
            for (int i = 0; i < 2; i++) {
                float *send = (float *)memory[i], *recv = (float *)((char *)memory[i] + largest);
                micros[i] = measure({call, rank, ranks, send, recv, count}, comm, stream);
            }
            if (rank == 0)
                printf("%-14s %10zu %12.2f %12.2f\n", names[call], bytes, micros[0], micros[1]);
        }
    }
    check(ncclCommWindowDeregister(comm, window));
    check(ncclCommDestroy(comm));
}

int main(int argc, char **argv)
{
    int ranks = argc > 2 ? (int)strtol(argv[1], nullptr, 10) : 0, version;
    size_t largest = argc > 2 ? strtoull(argv[2], nullptr, 10) / 1024 * 1024 : 0;
    std::vector<Call> calls;
    std::vector<std::thread> threads;
    ncclUniqueId id;

    require(ranks > 0 && ranks <= 16 && largest && largest <= 1 << 30,
            "usage: nccl-sweep RANKS LARGEST_BYTES [CALL...], up to 16 ranks and 1 GiB");
    for (int call = 0; call < CALLS; call++)
        if (argc == 3 || std::any_of(argv + 3, argv + argc,
                                     [=](char *name) { return !strcmp(name, names[call]); }))
            calls.push_back((Call)call);
    require(argc == 3 || calls.size() == (size_t)argc - 3, "a call is unknown or repeated");

    /* Ranks whose streams share a hardware queue would wait for each other. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
    setvbuf(stdout, nullptr, _IOLBF, 0);
    check(ncclGetVersion(&version));
    check(ncclGetUniqueId(&id));
    printf("# version %d, %d ranks, floats; microseconds, as the median of %d trials\n"
           "# %-12s %10s %12s %12s\n",
           version, ranks, TRIALS, "call", "bytes", "in a window", "ordinary");
    pthread_barrier_init(&barrier, nullptr, (unsigned)ranks);
    threads.reserve((size_t)ranks);
    for (int rank = 0; rank < ranks; rank++)
        threads.emplace_back(sweep, rank, ranks, id, largest, calls);
    for (std::thread &thread : threads)
        thread.join();
    return 0;
}
