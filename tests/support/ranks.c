/* Starts a test's ranks, and counts their checks. */
#include "tests/support/ranks.h"

#include <assert.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

bool on_gpu, as_processes, by_launcher;

/* In memory that child processes share. */
static struct tally {
    atomic_uint checks, failures;
    pthread_barrier_t barrier;
} *tally;

static _Thread_local int own_rank;

/* Under a launcher: the job of this program's processes, and a rank's communicator for barriers. */
static gda_comm *launched;
static gda_job_id ids[2];
static _Thread_local gda_comm *barrier;

/* What the importer's thread has done reaches this process's other threads by way of the owner's
 * process, where TSan cannot follow. */
// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
__attribute__((visibility("default"))) const char *__tsan_default_suppressions(void);
const char *__tsan_default_suppressions(void)
{
    return "race:^perform$";
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

bool ranks_check(bool holds, const char *what, const char *file, int line)
{
    /* Relaxed, or the count would order ranks and hide their races from TSan. */
    atomic_fetch_add_explicit(&tally->checks, 1, memory_order_relaxed);
    if (!holds && atomic_fetch_add(&tally->failures, 1) < 20)
        fprintf(stderr, "\n%s:%d: rank %d: %s\n    last error: %s\n", file, line, own_rank, what,
                gda_last_error());
    return holds;
}

void ranks_barrier(void)
{
    if (barrier)
        MUST(gda_comm_share(barrier, NULL, 0, NULL));
    else
        pthread_barrier_wait(&tally->barrier);
}

void ranks_set_timeout(struct rank *self, uint64_t timeout)
{
    self->comm->boot.timeout = self->comm->rma.handle.wait.timeout = timeout;
}

void ranks_sleep(unsigned microseconds)
{
    nanosleep(&(struct timespec){microseconds / 1000000, microseconds % 1000000 * 1000L}, NULL);
}

void ranks_copy(struct rank *self, void *to, const void *from, size_t bytes)
{
    MUST(self->comm->device.backend->copy(to, from, bytes));
}

static void check_gpu(void)
{
    gda_gpu_info info = {.struct_size = sizeof info};

    if (gda_gpu_query(0, &info) != GDA_OK)
        suite_skip(gda_last_error());
    if (as_processes && !info.concurrent_processes)
        suite_skip("processes share a GPU only under MPS");
}

static void leave_job(void)
{
    gda_job_leave(launched);
}

static void join_job(void)
{
    gda_job_options options = {sizeof options, .memory = on_gpu ? GDA_MEMORY_GPU : GDA_MEMORY_HOST};

    if (gda_job_join(&options, &launched) != GDA_OK) {
        fprintf(stderr, "%s\n", gda_last_error());
        exit(1);
    }
    atexit(leave_job);
}

/* A world's ranks are threads, dealt out in turn, so that neighbours are in different processes. */
static void share_ids(void)
{
    gda_job_id *all = calloc((size_t)gda_comm_size(launched), sizeof ids);

    for (int i = 0; gda_comm_rank(launched) == 0 && i < 2; i++)
        MUST(gda_job_id_create(getenv("GDA_INTERFACE"), &ids[i]));
    MUST(gda_comm_share(launched, ids, sizeof ids, all));
    if (all)
        memcpy(ids, all, sizeof ids);
    free(all);
}

static bool runs_here(int rank)
{
    return !launched || rank % gda_comm_size(launched) == gda_comm_rank(launched);
}

static void join_launched(struct rank *self)
{
    gda_job_options options = self->job;

    options.address = self->job.address = NULL;
    self->job.id = &ids[0];
    self->job.gpu = on_gpu ? &launched->device.gpu : NULL;
    options.id = &ids[1];
    options.memory = GDA_MEMORY_HOST;
    options.paths = GDA_PATH_TCP;
    options.channels = 1;
    MUST(gda_job_join(&options, &barrier));
}

void ranks_choose(int *argc, char ***argv)
{
    int ending = 0;

    if (*argc < 3) {
        fprintf(stderr, "usage: %s host|gpu threads|processes|launched [TEST...]\n", **argv);
        exit(2);
    }
    on_gpu = strcmp((*argv)[1], "gpu") == 0;
    as_processes = strcmp((*argv)[2], "processes") == 0;
    by_launcher = strcmp((*argv)[2], "launched") == 0;
    (*argv)[2] = **argv;
    *argv += 2;
    *argc -= 2;
    tally = mmap(NULL, sizeof *tally, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    /* Threads need a hardware queue each, and processes share 96 under MPS. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", as_processes ? "8" : "32", 0);
    if (by_launcher)
        join_job();
    if (!on_gpu)
        return;

    /* A process that has touched the GPU cannot fork ranks, so a child looks. */
    pid_t child = as_processes ? fork() : 0;
    if (child == 0)
        check_gpu();
    if (child == 0 && as_processes)
        exit(0);
    if (child && (waitpid(child, &ending, 0) != child || ending))
        exit(WIFEXITED(ending) && ending ? WEXITSTATUS(ending) : 1);
}

static void join(struct rank *self)
{
    int outer;

    MUST(gda_job_join(&self->job, &self->comm));
    assert(self->comm);
    MUST(self->comm->device.backend->enter(gda_comm_gpu(self->comm), &outer));
    MUST(self->comm->device.backend->stream_open(&self->stream));
    MUST(gda_private_stream_warm(self->comm, self->stream));
    /* Tests count lanes for warps of 4. */
    if (self->world->lanes && !on_gpu)
        self->comm->collectives.limits.lanes = self->world->lanes * GDA_WARP / 4;
    ranks_barrier();
}

static void *run_rank(void *argument)
{
    struct rank *self = argument;

    own_rank = self->rank;
    if (launched)
        join_launched(self);
    if (!self->world->unjoined)
        join(self);
    const struct gda_backend *backend = self->comm ? self->comm->device.backend : NULL;
    self->world->body(self);
    ranks_barrier();
    if (self->comm)
        CHECK((gda_job_leave(self->comm) != GDA_OK) == self->world->fails);
    if (backend)
        backend->stream_close(self->stream);
    if (barrier)
        MUST(gda_job_leave(barrier));
    return NULL;
}

static pid_t fork_rank(struct rank *self)
{
    pid_t child = fork();

    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        run_rank(self);
        exit(0);
    }
    return child;
}

void ranks_run(struct world world)
{
    struct rank ranks[GDA_MAX_TEAM];
    pthread_t threads[GDA_MAX_TEAM] = {0};
    pthread_barrierattr_t shared;
    char address[GDA_UNIX_ADDRESS];
    int ending = 0;

    tally->checks = tally->failures = 0;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&tally->barrier, &shared, (unsigned)world.size);
    MUST(gda_unix_fresh_address(address));
    if (launched)
        share_ids();
    for (int rank = 0; rank < world.size; rank++) {
        if (!runs_here(rank))
            continue;
        ranks[rank] = (struct rank){rank, world.size, .world = &world};
        ranks[rank].job = (gda_job_options){
            .struct_size = sizeof(gda_job_options),
            .rank = rank,
            .size = world.size,
            .local_rank = rank,
            .address = address,
            .memory = on_gpu ? GDA_MEMORY_GPU : GDA_MEMORY_HOST,
            .channels = world.channels,
            .blocks = world.blocks,
            .paths = world.paths,
            .team_size = world.team_size,
            .reduce_order = world.radix ? GDA_REDUCE_ORDER_TREE : GDA_REDUCE_ORDER_DEFAULT,
            .reduce_radix = world.radix,
            .cross_nic = world.separate_rails ? GDA_SWITCH_OFF : 0,
            .timeout = 60 * GDA_SECOND,
        };
        if (as_processes ? fork_rank(&ranks[rank]) < 0
                         : pthread_create(&threads[rank], NULL, run_rank, &ranks[rank]) != 0)
            abort();
    }
    for (int rank = 0; rank < world.size; rank++) {
        if (!runs_here(rank))
            continue;
        /* A rank that dies leaves the others waiting for it, and they die with this process. */
        if (as_processes ? wait(&ending) < 0 || ending : pthread_join(threads[rank], NULL) != 0)
            abort();
    }
    pthread_barrier_destroy(&tally->barrier);
    CU_ASSERT(tally->checks > 1);
    CU_ASSERT_EQUAL(tally->failures, 0);
}
