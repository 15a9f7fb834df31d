/* When gda_window_free blocks host ops, and whose. Host memory poses as a shared GPU runtime. */
#include "dataplane/base/thread.h"
#include "tests/engine/spy.h"

static _Thread_local gda_comm *watched;

/* Another rank may hold the lock for a moment. If this thread holds it, the wait expires. */
static void check_unlocked(struct spy *spy, const void *all, size_t bytes)
{
    struct timespec deadline;

    (void)spy, (void)bytes;
    if (all || !watched)
        return;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += 20;
    if (CHECK(pthread_mutex_timedlock(&watched->rma.host_ops_lock, &deadline) == 0))
        pthread_mutex_unlock(&watched->rma.host_ops_lock);
}

static void free_watched(struct rank *self)
{
    struct spy spy = {.look = check_unlocked};
    gda_comm_options options = spy_options(&spy, self, GDA_PATH_MAPPED);
    gda_comm *comm = NULL;

    MUST(gda_comm_create(&options, &comm));
    watched = comm;
    for (int shared = 0; shared < 2; shared++) {
        comm->device.shares_runtime = shared;
        ranks_barrier();
        MUST(spy_use(comm));
        ranks_barrier();
    }
    watched = NULL;
    MUST(gda_comm_destroy(comm));
}

static void no_rank_waits_for_another_while_it_blocks_host_ops(void)
{
    ranks_run((struct world){2, .body = free_watched});
}

struct poster {
    struct gda_rma *rma;
    bool started, finished;
};

/* Stands for a host op that takes long to queue. */
static void *post_slowly(void *argument)
{
    struct poster *poster = argument;

    pthread_mutex_lock(&poster->rma->host_ops_lock);
    __atomic_store_n(&poster->started, true, __ATOMIC_RELAXED);
    gda_sleep(100 * GDA_MILLISECOND);
    __atomic_store_n(&poster->finished, true, __ATOMIC_RELAXED);
    pthread_mutex_unlock(&poster->rma->host_ops_lock);
    return NULL;
}

static void free_beside_a_poster(struct rank *self)
{
    struct poster poster = {.rma = &self->comm->rma};
    gda_comm *other = NULL;
    gda_window *window = NULL;
    pthread_t thread;

    MUST(gda_comm_split(self->comm, 0, 0, &other));
    MUST(gda_window_alloc(other, 8, &window));
    self->comm->device.shares_runtime = other->device.shares_runtime = true;
    MUST(gda_thread_start(post_slowly, &poster, &thread));
    while (!__atomic_load_n(&poster.started, __ATOMIC_RELAXED))
        gda_sleep(GDA_MILLISECOND);
    MUST(gda_window_free(window));
    CHECK(__atomic_load_n(&poster.finished, __ATOMIC_RELAXED));
    pthread_join(thread, NULL);
    MUST(gda_comm_destroy(other));
}

static void a_free_waits_for_the_host_ops_of_all_that_share_its_runtime(void)
{
    ranks_run((struct world){1, .body = free_beside_a_poster});
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(no_rank_waits_for_another_while_it_blocks_host_ops),
        TEST(a_free_waits_for_the_host_ops_of_all_that_share_its_runtime),
    };
    ranks_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}
