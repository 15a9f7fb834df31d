/* Making and freeing communicators and windows, and what is left when that fails. */
#include <dirent.h>
#include <stdio.h>
#include <unistd.h>

#include "cli/bench/pattern.h"
#include "tests/dataplane/stage.h"

static void disagree_on_options(struct rank *self)
{
    gda_exchange exchange;
    const gda_comm_options good = stage_options(self, &exchange);
    gda_comm *comm = NULL;
    int own[] = {self->rank}, twice[] = {0, 1, 1};

#define REFUSED(status, text, change)                                                              \
    do {                                                                                           \
        gda_comm_options options = good;                                                           \
        if (self->rank == 1)                                                                       \
            (change);                                                                              \
        CHECK_FAILS(gda_comm_create(&options, &comm), status, text);                               \
    } while (0)
    REFUSED(GDA_ERR_MISMATCH, "channels: rank 0 has 1, and rank 1 has 4", options.channels = 4);
    REFUSED(GDA_ERR_MISMATCH, "blocks: rank 0 has 0, and rank 1 has 2", options.blocks = 2);
    REFUSED(GDA_ERR_INVALID, "rank 1: 257 channels", options.channels = 257);
    REFUSED(GDA_ERR_INVALID, "rank 1: 129 blocks", options.blocks = 129);
    REFUSED(GDA_ERR_MISMATCH, "ranks 0 and 1 allow different paths", options.paths = GDA_PATH_TCP);
    REFUSED(GDA_ERR_MISMATCH, "team size: rank 0 has 0, and rank 1 has 2", options.team_size = 2);
    REFUSED(GDA_ERR_INVALID, "9 to 8 is not a range",
            (options.first_port = 9, options.last_port = 8));
    REFUSED(GDA_ERR_MISMATCH, "another set of peers",
            (options.peers = own, options.peer_count = 1));
    REFUSED(GDA_ERR_INVALID, "listed twice", (options.peers = twice, options.peer_count = 3));
    REFUSED(GDA_ERR_INVALID, "its own set", (options.peers = twice, options.peer_count = 1));
    REFUSED(GDA_ERR_MISMATCH, "calls itself rank 2", options.rank = 2);
    CHECK(comm == NULL);
    MUST(gda_comm_create(&good, &comm));
    MUST(gda_comm_destroy(comm));
}

static void one_ranks_bad_option_fails_all_and_is_named(void)
{
    ranks_run((struct world){3, .body = disagree_on_options});
}

static void misuse_alone(struct rank *self)
{
    struct {
        gda_comm_options known;
        uint64_t newer;
    } future = {{.struct_size = sizeof future, .memory = self->job.memory}, 1};
    gda_comm_options options = {0};
    gda_comm *comm = NULL;
    gda_dev_comm handle;

    CHECK_FAILS(gda_comm_create(NULL, &comm), GDA_ERR_INVALID, "struct_size");
    CHECK_FAILS(gda_comm_create(&options, &comm), GDA_ERR_INVALID, "struct_size");
    options = (gda_comm_options){sizeof options, .size = 2};
    CHECK_FAILS(gda_comm_create(&options, &comm), GDA_ERR_INVALID, "need an exchange");
    options.rank = 2;
    CHECK_FAILS(gda_comm_create(&options, &comm), GDA_ERR_INVALID, "no rank 2");
    CHECK_FAILS(gda_comm_create(&future.known, &comm), GDA_ERR_UNSUPPORTED, "newer");
    future.newer = 0;
    MUST(gda_comm_create(&future.known, &comm));
    CHECK(gda_comm_size(comm) == 1 && gda_comm_rank(comm) == 0);
    CHECK_FAILS(gda_comm_handle_as(comm, GDA_LAYOUT + 1, &handle), GDA_ERR_LAYOUT, "rebuild");
    MUST(gda_comm_destroy(comm));

    /* An older caller's struct ends early, and what lies beyond it is not read. */
    future.known.struct_size = offsetof(gda_comm_options, channels);
    future.known.channels = 999;
    MUST(gda_comm_create(&future.known, &comm));
    MUST(gda_comm_destroy(comm));
}

static void options_of_other_releases_are_told_apart(void)
{
    ranks_run((struct world){1, misuse_alone, .unjoined = true});
}

static void uneven_windows(struct rank *self)
{
    size_t bytes = 1000 * (size_t)self->rank;
    gda_window *window = NULL;
    struct pattern zeros = {.size = 1, .count = bytes};
    uint64_t wrong = 0;

    MUST(gda_window_alloc(self->comm, bytes, &window));
    CHECK(gda_window_bytes(window) == bytes && (uintptr_t)gda_window_base(window) % 256 == 0);
    MUST(pattern_check(self->comm, &zeros, gda_window_base(window), &wrong));
    CHECK(wrong == 0);
    MUST(gda_window_free(window));

    window = NULL;
    CHECK_FAILS(gda_window_alloc(self->comm, self->rank == 2 ? SIZE_MAX / 4 : 64, &window),
                GDA_ERR_NO_MEMORY, "rank 2: cannot allocate");
    CHECK_FAILS(gda_window_register(self->comm, NULL, self->rank == 1, &window), GDA_ERR_INVALID,
                "rank 1: cannot register");
    gda_window_options options = {sizeof options, .flags = self->rank ? GDA_WINDOW_ACCUMULATE : 0};
    CHECK_FAILS(gda_window_create(self->comm, &options, &window), GDA_ERR_MISMATCH, "flags");
    CHECK_FAILS(self->rank ? gda_window_alloc(self->comm, 8, &window)
                           : gda_comm_share(self->comm, NULL, 0, NULL),
                GDA_ERR_MISMATCH, "is creating a window");
    CHECK_FAILS(gda_comm_share(self->comm, &wrong, SIZE_MAX / (size_t)self->size + 1, &wrong),
                GDA_ERR_NO_MEMORY, "memory");
    CHECK(window == NULL);
    stage_scatter(self, &(struct scatter){GDA_INT8, GDA_SUM, 8, 1, stage_window(self, 64), NULL});
}

static void windows_differ_in_size_and_fail_together(void)
{
    ranks_run((struct world){3, .body = uneven_windows});
}

static void register_host_memory(struct rank *self)
{
    char *own = malloc(9000);
    gda_window *window = NULL;
    gda_status status = gda_window_register(self->comm, own + 4, 8000, &window);

    if (on_gpu) {
        CHECK_FAILS(status, GDA_ERR_INVALID, "is not GPU memory");
    } else if (as_processes) {
        gda_exchange exchange;
        gda_comm_options options = stage_options(self, &exchange);
        gda_comm *comm = NULL;
        MUST(status);
        CHECK(window && !window->handle.mapped);
        CHECK(strstr(gda_comm_passed_over(self->comm, GDA_PATH_MAPPED), "proxy fallback") != NULL);
        MUST(gda_window_free(window));
        options.paths = GDA_PATH_MAPPED;
        MUST(gda_comm_create(&options, &comm));
        CHECK_FAILS(gda_window_register(comm, own, 8000, &window), GDA_ERR_UNSUPPORTED,
                    "gda_window_alloc");
        MUST(gda_comm_destroy(comm));
    } else {
        MUST(status);
        stage_scatter(self, &(struct scatter){GDA_FLOAT32, GDA_SUM, 1000, 1, own + 4, NULL});
        MUST(gda_window_free(window));
    }
    free(own);
}

static void malloc_memory_is_mapped_only_between_host_threads(void)
{
    ranks_run((struct world){2, .body = register_host_memory});
}

static void free_out_of_order(struct rank *self)
{
    gda_window *windows[2] = {NULL, NULL};

    MUST(gda_window_alloc(self->comm, 64, &windows[0]));
    MUST(gda_window_alloc(self->comm, 64, &windows[1]));
    CHECK(gda_window_free(windows[self->rank]) != GDA_OK);
    CHECK_FAILS(gda_comm_status(self->comm), GDA_ERR_ABORTED, "free different windows");
}

static void freeing_different_windows_fails_the_communicator(void)
{
    ranks_run((struct world){2, free_out_of_order, .fails = true});
}

/* The sockets and the shared memory of this process. */
static int holdings(void)
{
    DIR *descriptors = opendir("/proc/self/fd");
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[512];
    int count = 0;

    int folder = descriptors ? dirfd(descriptors) : -1;
    if (folder < 0 || !maps)
        abort();
    for (const struct dirent *entry; (entry = readdir(descriptors));) {
        memset(line, 0, sizeof line);
        if (readlinkat(folder, entry->d_name, line, sizeof line - 1) > 0)
            count += strstr(line, "socket:") || strstr(line, "memfd:gdactl");
    }
    while (fgets(line, sizeof line, maps))
        count += strstr(line, "memfd:gdactl") != NULL;
    closedir(descriptors);
    fclose(maps);
    return count;
}

static int holdings_at_rest(void)
{
    ranks_barrier();
    int count = holdings();
    ranks_barrier();
    return count;
}

struct flaky {
    gda_exchange real;
    int calls_left;
};

static gda_status flaky_all_gather(void *context, const void *mine, void *all, size_t bytes,
                                   uint64_t timeout)
{
    struct flaky *flaky = context;

    if (flaky->calls_left-- == 0)
        return gda_fail(GDA_ERR_TIMEOUT, "planted");
    return flaky->real.all_gather(flaky->real.context, mine, all, bytes, timeout);
}

static gda_status live_once(const gda_comm_options *options)
{
    gda_comm *comm = NULL;
    gda_window *kept = NULL, *freed = NULL;

    GDA_TRY(gda_comm_create(options, &comm));
    gda_status status = gda_window_alloc(comm, 4096, &kept);
    if (status == GDA_OK)
        status = gda_window_alloc(comm, 4096, &freed);
    if (status == GDA_OK)
        status = gda_window_free(freed);
    gda_status destroyed = gda_comm_destroy(comm);
    return status == GDA_OK ? destroyed : status;
}

static void fail_each_exchange(struct rank *self)
{
    struct flaky flaky = {.calls_left = -1};
    gda_comm_options options = stage_options(self, &flaky.real);

    options.exchange =
        &(gda_exchange){sizeof(gda_exchange), &flaky, .all_gather = flaky_all_gather};
    MUST(live_once(&options));
    int calls = -1 - flaky.calls_left, before = holdings_at_rest();
    CHECK(calls > 10);
    for (int call = 0; call < calls; call++) {
        flaky.calls_left = call;
        CHECK(live_once(&options) != GDA_OK);
        ranks_barrier();
    }
    CHECK(holdings_at_rest() == before);
}

static void a_failure_at_any_step_leaves_nothing_behind(void)
{
    ranks_run((struct world){3, .body = fail_each_exchange});
}

static void scatter_once(struct rank *self)
{
    stage_limit_packets(self);
    uint64_t slice = stage_read_bytes(self);
    char *send = stage_window(self, slice * (size_t)self->size);

    stage_scatter(self, &(struct scatter){GDA_INT8, GDA_SUM, 8, 1, send, NULL});
    stage_scatter(self, &(struct scatter){GDA_INT8, GDA_SUM, slice, 2, send, NULL});
}

/* From 24 ranks on, descriptors are handed over in more than one batch. */
static void many_ranks_connect(void)
{
    ranks_run((struct world){on_gpu ? 12 : 33, scatter_once, .channels = GDA_MAX_CHANNELS});
}

#define RACES 200

static pthread_barrier_t racers;

static void *fail_each_round(void *comm)
{
    for (int round = 0; round < RACES; round++) {
        pthread_barrier_wait(&racers);
        gda_comm_fail(comm, GDA_ERR_SYSTEM, "planted");
        pthread_barrier_wait(&racers);
    }
    return NULL;
}

static void fail_from_two_threads(struct rank *self)
{
    gda_exchange exchange;
    gda_comm_options options = stage_options(self, &exchange);
    gda_comm *comm = NULL;
    pthread_t other;
    int unexplained = 0;

    MUST(gda_comm_create(&options, &comm));
    struct gda_host_control *own = comm->control.own;
    pthread_barrier_init(&racers, NULL, 2);
    MUST(pthread_create(&other, NULL, fail_each_round, comm) ? GDA_ERR_SYSTEM : GDA_OK);
    for (int round = 0; round < RACES; round++) {
        __atomic_store_n(&own->abort_flag, 0, __ATOMIC_RELAXED);
        __atomic_store_n(&own->reason_for, 0, __ATOMIC_RELAXED);
        /* A thread that has slept for the lock is slow to release it, which widens the race. */
        pthread_mutex_lock(&comm->control.lock);
        pthread_barrier_wait(&racers);
        ranks_sleep(100);
        pthread_mutex_unlock(&comm->control.lock);
        while (!__atomic_load_n(&own->reason_for, __ATOMIC_RELAXED))
            continue;
        gda_comm_fail(comm, GDA_ERR_TIMEOUT, "planted");
        pthread_barrier_wait(&racers);
        unexplained += own->abort_flag != own->reason_for;
    }
    pthread_join(other, NULL);
    CHECK(unexplained == 0);
    gda_comm_destroy(comm);
}

static void the_fault_that_wins_a_race_keeps_its_reason(void)
{
    ranks_run((struct world){1, .body = fail_from_two_threads});
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(one_ranks_bad_option_fails_all_and_is_named),
        TEST(options_of_other_releases_are_told_apart),
        TEST(windows_differ_in_size_and_fail_together),
        TEST(malloc_memory_is_mapped_only_between_host_threads),
        TEST(freeing_different_windows_fails_the_communicator),
        TEST(a_failure_at_any_step_leaves_nothing_behind),
        TEST(the_fault_that_wins_a_race_keeps_its_reason),
        TEST(many_ranks_connect),
    };
    ranks_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}
