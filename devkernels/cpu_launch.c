/* Runs kernels on the CPU, and gives the CPU arch what it cannot do inline. */
#include <pthread.h>
#include <sched.h>
#include <stdalign.h>
#include <stdlib.h>
#include <time.h>

#include <gdactl/device/arch/arch.h>

#define MAX_LANES 4096U

struct gda_cpu_barrier {
    pthread_mutex_t lock;
    pthread_cond_t opened;
    unsigned size, waiting, generation;
    bool votes, result;
};

struct launch {
    void (*kernel)(const void *);
    const void *args;
    pthread_mutex_t gate; /* held until it is known whether every thread could be started */
    bool cancelled;
};

struct lane {
    struct gda_cpu_lane self;
    struct launch *launch;
    pthread_t thread;
    /* In use where this is the first lane of its warp, gda_warps or block. */
    struct gda_cpu_barrier warp, warps, block;
    struct gda_warp_range range;
    alignas(16) char shared[GDA_CPU_SHARED_BYTES];
};

static const struct gda_cpu_lane alone = {0, 1, {0, 1, NULL}, {0, 1, NULL}, NULL};
static _Thread_local const struct gda_cpu_lane *current = &alone;

const struct gda_cpu_lane *gda_cpu_self(void)
{
    return current;
}

bool gda_cpu_vote(struct gda_cpu_barrier *barrier, bool vote)
{
    pthread_mutex_lock(&barrier->lock);
    unsigned generation = barrier->generation;
    barrier->votes |= vote;
    if (++barrier->waiting == barrier->size) {
        barrier->result = barrier->votes;
        barrier->votes = false;
        barrier->waiting = 0;
        barrier->generation++;
        pthread_cond_broadcast(&barrier->opened);
    }
    while (barrier->generation == generation)
        pthread_cond_wait(&barrier->opened, &barrier->lock);
    bool result = barrier->result;
    pthread_mutex_unlock(&barrier->lock);
    return result;
}

void gda_cpu_yield(uint64_t spins)
{
    const uint64_t yield_for = 4000000, longest_sleep = 500000;
    static _Thread_local uint64_t since;
    uint64_t now = gda_clock_ns();

    if (spins <= GDA_SPINS_PER_CHECK + 1)
        since = now;
    /* Sleeping for 1/32 of the time waited hardly delays a wait. Yields would keep half of the core
     * from the operating system's threads, which may be moving what it waits for. */
    uint64_t sleep_ns = (now - since) / 32 < longest_sleep ? (now - since) / 32 : longest_sleep;
    if (now - since > yield_for)
        nanosleep(&(struct timespec){.tv_nsec = (long)sleep_ns}, NULL);
    else
        sched_yield();
}

uint64_t gda_cpu_clock(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

/* Kernels round to nearest and keep subnormals, even in a program linked with -ffast-math. */
#if defined(__x86_64__)
#define PLAIN_FLOATS(mode) (((mode) & 0x3f) | 0x1f80)
#define GET_FLOAT_MODE(mode) ((mode) = __builtin_ia32_stmxcsr())
#define SET_FLOAT_MODE(mode) __builtin_ia32_ldmxcsr((unsigned)(mode))
#elif defined(__aarch64__)
#define PLAIN_FLOATS(mode) UINT64_C(0)
#define GET_FLOAT_MODE(mode) __asm__ volatile("mrs %0, fpcr" : "=r"(mode))
#define SET_FLOAT_MODE(mode) __asm__ volatile("msr fpcr, %0" ::"r"(mode))
#else
#define PLAIN_FLOATS(mode) (mode)
#define GET_FLOAT_MODE(mode) ((mode) = 0)
#define SET_FLOAT_MODE(mode) (void)(mode)
#endif

static void run_as(const struct gda_cpu_lane *self, void (*kernel)(const void *), const void *args)
{
    const struct gda_cpu_lane *outer = current;
    uint64_t mode;

    GET_FLOAT_MODE(mode);
    bool plain = mode == PLAIN_FLOATS(mode);
    if (!plain)
        SET_FLOAT_MODE(PLAIN_FLOATS(mode));
    current = self;
    kernel(args);
    current = outer;
    if (!plain)
        SET_FLOAT_MODE(mode);
}

static void *run_lane(void *argument)
{
    struct lane *lane = argument;

    pthread_mutex_lock(&lane->launch->gate);
    pthread_mutex_unlock(&lane->launch->gate);
    if (!lane->launch->cancelled)
        run_as(&lane->self, lane->launch->kernel, lane->launch->args);
    return NULL;
}

static gda_group join_group(struct gda_cpu_barrier *barrier, unsigned rank, unsigned size)
{
    if (rank == 0)
        *barrier = (struct gda_cpu_barrier){
            .lock = PTHREAD_MUTEX_INITIALIZER, .opened = PTHREAD_COND_INITIALIZER, .size = size};
    return (gda_group){rank, size, barrier};
}

gda_group gda_cpu_split(struct gda_warp_range range, unsigned warp_lanes)
{
    gda_group block = current->in_block, none = {1, 1, NULL};
    unsigned warp = block.rank / warp_lanes;
    bool valid = true;

    if (block.size == 1)
        return gda_warp_ranges_fit(range, 0, range, 0) ? block : none;
    struct lane *self = (struct lane *)current, *lanes = self - block.rank;
    self->range = range;
    gda_sync(block); /* the groups before it may also still be in the same barriers */
    for (unsigned lane = 0; lane < block.size; lane += warp_lanes)
        valid &= gda_warp_ranges_fit(range, warp, lanes[lane].range, lane / warp_lanes);
    if (gda_arch_any(block, !valid))
        return none;

    unsigned first = range.first * warp_lanes, left = block.size - first;
    uint64_t most = (uint64_t)range.count * warp_lanes;
    gda_group group =
        join_group(&lanes[first].warps, block.rank - first, left < most ? left : (unsigned)most);
    gda_sync(block);
    return group;
}

static gda_status launch_threads(struct launch *launch, unsigned blocks, unsigned lanes)
{
    struct lane *all = calloc((size_t)blocks * lanes, sizeof *all);
    unsigned started = 0;

    if (!all)
        return GDA_ERR_NO_MEMORY;
    pthread_mutex_lock(&launch->gate);
    while (started < blocks * lanes && !launch->cancelled) {
        unsigned rank = started % lanes, left = lanes - rank / GDA_WARP * GDA_WARP;
        struct lane *lane = &all[started];

        lane->launch = launch;
        lane->self = (struct gda_cpu_lane){
            started / lanes, blocks,
            join_group(&(lane - rank % GDA_WARP)->warp, rank % GDA_WARP,
                       left < GDA_WARP ? left : GDA_WARP),
            join_group(&(lane - rank)->block, rank, lanes), (lane - rank)->shared};
        launch->cancelled = pthread_create(&lane->thread, NULL, run_lane, lane) != 0;
        started += !launch->cancelled;
    }
    pthread_mutex_unlock(&launch->gate);
    while (started)
        pthread_join(all[--started].thread, NULL);
    free(all);
    return launch->cancelled ? GDA_ERR_SYSTEM : GDA_OK;
}

gda_status gda_cpu_launch(void (*kernel)(const void *), unsigned blocks, unsigned lanes,
                          const void *args)
{
    if (!kernel || !blocks || !lanes || blocks > MAX_LANES / lanes)
        return GDA_ERR_INVALID;
    if (blocks * lanes > 1)
        return launch_threads(&(struct launch){kernel, args, PTHREAD_MUTEX_INITIALIZER, false},
                              blocks, lanes);

    alignas(16) char shared[GDA_CPU_SHARED_BYTES];
    struct gda_cpu_lane self = alone;
    self.shared = shared;
    run_as(&self, kernel, args);
    return GDA_OK;
}
