/* Times and checks each collective through NCCL's interface, with all ranks on one GPU. LD_PRELOAD
 * chooses the library. */
#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <thread>
#include <vector>

#include <cuda_runtime.h>
#include <nccl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>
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
static const char usage[] =
    "usage: nccl-sweep [-e] [-p] [-H N] RANKS KIB[,KIB...] [CALL...], up to 16 ranks and 1 GiB\n"
    "  -e  eager calls, in place of replayed graphs\n"
    "  -p  ranks are processes, which need MPS, in place of threads\n"
    "  -H  every N processes are a host, and hosts use loopback TCP; ordinary buffers only";

static struct {
    int ranks, per_host; /* the second is 0 on one host */
    bool eager, processes;
    std::vector<size_t> sizes;
    std::vector<Call> calls;
} options;

/* `count` is the floats of the larger buffer. */
struct Work {
    Call call;
    int rank, ranks;
    float *send, *recv;
    size_t count;
};

static struct Shared {
    pthread_barrier_t barrier;
    ncclUniqueId id;
} *shared;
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
    pthread_barrier_wait(&shared->barrier);
}

static cudaGraphExec_t capture(Work work, int calls, ncclComm_t comm, cudaStream_t stream)
{
    cudaGraph_t graph;
    cudaGraphExec_t replay;

    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    for (int i = 0; i < calls; i++)
        check(launch(work, comm, stream));
    check(cudaStreamEndCapture(stream, &graph));
    check(cudaGraphInstantiate(&replay, graph));
    check(cudaGraphDestroy(graph));
    check(cudaGraphUpload(replay, stream));
    return replay;
}

/* The microseconds of one call, until the slowest rank has ended. */
static double measure(Work work, ncclComm_t comm, cudaStream_t stream)
{
    /* A short graph would time the host's launches. */
    int calls = work.count <= 1 << 24 ? 20 : 2, rounds = work.count <= 1 << 22 ? 25 : 1;
    double micros[TRIALS];
    unsigned failed;

    if (options.per_host) {
        calls = work.count <= 1 << 18 ? 30 : work.count <= 1 << 21 ? 3 : 1;
        rounds = 1;
    }
    check(launch(work, comm, stream));
    synchronize(stream);
    fill_or_verify<<<128, 512, 0, stream>>>(work, false);
    synchronize(stream);
    cudaGraphExec_t replay = options.eager ? nullptr : capture(work, calls, comm, stream);
    synchronize(stream);
    for (double &time : micros) {
        auto start = std::chrono::steady_clock::now();
        for (int i = 0; replay && i < rounds; i++)
            check(cudaGraphLaunch(replay, stream));
        for (int i = 0; !replay && i < rounds * calls; i++)
            check(launch(work, comm, stream));
        synchronize(stream);
        time = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
                   .count();
    }
    fill_or_verify<<<128, 512, 0, stream>>>(work, true);
    synchronize(stream);
    check(cudaMemcpyFromSymbol(&failed, wrong, sizeof failed));
    require(!failed, "the output is wrong");
    if (replay)
        check(cudaGraphExecDestroy(replay));
    synchronize(stream);
    std::sort(micros, micros + TRIALS);
    return micros[TRIALS / 2] / (calls * rounds);
}

static ncclComm_t join(int rank, cudaStream_t stream)
{
    ncclComm_t comm;
    int version;

    if (rank == 0) {
        check(ncclGetVersion(&version));
        check(ncclGetUniqueId(&shared->id));
        printf("# version %d, %d ranks, floats; microseconds, as the median of %d trials\n"
               "# %-12s %10s%s %10s\n",
               version, options.ranks, TRIALS, "call", "KiB",
               options.per_host ? "" : "     window registered", "ordinary");
    }
    synchronize(stream);
    check(ncclCommInitRank(&comm, options.ranks, shared->id, rank));
    return comm;
}

/* Each library reads its own variables. */
static void pretend_host(int rank)
{
    setenv("NCCL_HOSTID", std::to_string(rank / options.per_host).c_str(), 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_NET", "Socket", 1);
    setenv("GDA_TEAM_SIZE", std::to_string(options.per_host).c_str(), 1);
    setenv("GDA_PATH", "mapped,tcp", 1);
}

static void sweep(int rank)
{
    size_t largest = *std::max_element(options.sizes.begin(), options.sizes.end());
    int ranks = options.ranks, first = options.per_host ? 2 : 0;
    ncclWindow_t window = nullptr;
    cudaStream_t stream;
    void *memory[3], *registration = nullptr;

    if (options.per_host)
        pretend_host(rank);
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    fill_or_verify<<<1, 1, 0, stream>>>(Work{}, false);
    check(ncclMemAlloc(&memory[0], 2 * largest));
    check(cudaMalloc(&memory[1], 2 * largest));
    check(cudaMalloc(&memory[2], 2 * largest));
    ncclComm_t comm = join(rank, stream);
    if (!options.per_host) {
        check(
            ncclCommWindowRegister(comm, memory[0], 2 * largest, &window, NCCL_WIN_COLL_SYMMETRIC));
        check(ncclCommRegister(comm, memory[1], 2 * largest, &registration));
    }
    synchronize(stream);
    for (Call call : options.calls) {
        for (size_t bytes : options.sizes) {
            size_t count = bytes / sizeof(float) / ranks * ranks;
            double micros[3];
            for (int i = first; i < 3; i++) {
                float *send = (float *)memory[i], *recv = (float *)((char *)memory[i] + largest);
                micros[i] = measure({call, rank, ranks, send, recv, count}, comm, stream);
            }
            if (rank)
                continue;
            printf("%-14s %10zu", names[call], bytes >> 10);
            for (int i = first; i < 3; i++)
                printf(" %10.2f", micros[i]);
            puts("");
        }
    }
    if (!options.per_host) {
        check(ncclCommDeregister(comm, registration));
        check(ncclCommWindowDeregister(comm, window));
    }
    check(ncclCommDestroy(comm));
}

static void parse(int argc, char **argv)
{
    for (int flag; (flag = getopt(argc, argv, "epH:")) != -1;) {
        require(flag != '?', usage);
        (flag == 'e' ? options.eager : options.processes) = true;
        if (flag == 'H') {
            char *end;
            long per_host = strtol(optarg, &end, 10);
            require(per_host > 0 && per_host <= 16 && !*end, usage);
            options.per_host = (int)per_host;
        }
    }
    require(argc >= optind + 2, usage);
    options.ranks = (int)strtol(argv[optind], nullptr, 10);
    require(options.ranks > 0 && options.ranks <= 16, usage);
    for (char *list = argv[optind + 1], *size; (size = strsep(&list, ",")) != nullptr;) {
        size_t kib = strtoull(size, &size, 10);
        require(kib && kib <= 1 << 20 && !*size, usage);
        options.sizes.push_back(kib << 10);
    }
    char **first = argv + optind + 2, **last = argv + argc;
    for (int call = 0; call < CALLS; call++)
        if (first == last ||
            std::any_of(first, last, [=](char *name) { return !strcmp(name, names[call]); }))
            options.calls.push_back((Call)call);
    require(first == last || options.calls.size() == (size_t)(last - first),
            "a call is unknown or repeated");
}

/* The first rank to fail ends the others, which would wait for it at the barrier. */
static int run_processes()
{
    std::vector<pid_t> running;

    for (int rank = 0; rank < options.ranks; rank++) {
        running.push_back(fork());
        require(running.back() >= 0, "cannot fork");
        if (running.back() == 0) {
            sweep(rank);
            exit(0);
        }
    }
    int status = 0;
    while (!running.empty() && status == 0)
        running.erase(std::find(running.begin(), running.end(), wait(&status)));
    for (pid_t rank : running)
        kill(rank, SIGKILL);
    return status != 0;
}

int main(int argc, char **argv)
{
    std::vector<std::thread> threads;
    pthread_barrierattr_t between_processes;

    parse(argc, argv);
    /* Ranks whose streams share a hardware queue would wait for each other. */
    if (!options.processes)
        setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
    /* NCCL would otherwise register the ordinary buffers that a graph captures. So would gdactl. */
    setenv("NCCL_GRAPH_REGISTER", "0", 0);
    setvbuf(stdout, nullptr, _IOLBF, 0);
    shared = (Shared *)mmap(nullptr, sizeof *shared, PROT_READ | PROT_WRITE,
                            MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(shared != MAP_FAILED, "out of memory");
    pthread_barrierattr_init(&between_processes);
    pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&shared->barrier, &between_processes, (unsigned)options.ranks);
    if (options.processes)
        return run_processes();
    threads.reserve((size_t)options.ranks);
    for (int rank = 0; rank < options.ranks; rank++)
        threads.emplace_back(sweep, rank);
    for (std::thread &thread : threads)
        thread.join();
    return 0;
}
