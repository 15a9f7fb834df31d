/* Which pairs of ranks connect, when, and what a process's communicators share. */
#include <dirent.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <gdactl/device.h>

#include "dataplane/base/system.h"
#include "dataplane/net/connect/handshake.h"
#include "dataplane/net/rdma/rdma.h"
#include "tests/engine/spy.h"

/* The limit on descriptors is no different under a sanitizer, but making them is slow. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define COMMUNICATORS 10
#else
#define COMMUNICATORS 200
#endif

/* The paths and team size of the case in hand. */
static unsigned paths, team_size;

static gda_comm_options options_for(struct rank *self, struct spy *spy)
{
    gda_comm_options options = spy_options(spy, self, paths);

    options.team_size = team_size;
    options.nics = paths & (GDA_PATH_VERBS | GDA_PATH_DIRECT) ? "mlx5_0" : NULL;
    return options;
}

static gda_status create(struct rank *self, struct spy *spy, const int *peers, int count,
                         gda_comm **comm)
{
    gda_comm_options options = options_for(self, spy);

    options.peers = peers;
    options.peer_count = count;
    return gda_comm_create(&options, comm);
}

static void run(struct world world, unsigned allowed, unsigned most)
{
    paths = allowed;
    team_size = most;
    world.paths = GDA_PATH_MAPPED;
    ranks_run(world);
}

static void run_on_each_network(struct world world)
{
    run(world, GDA_PATH_TCP, 0);
    run(world, GDA_PATH_VERBS, 0);
    run(world, GDA_PATH_DIRECT, 0);
}

static bool is_connected(gda_comm *comm, int rank)
{
    pthread_mutex_lock(&comm->net.connector->lock);
    bool connected = comm->net.peers[gda_peer_index(&comm->boot, rank)].state != GDA_PEER_IDLE;
    pthread_mutex_unlock(&comm->net.connector->lock);
    return connected;
}

/* Rank 2 is in no call of the library while rank 0 connects to it and reads its window. */
static void connect_to_passive(struct rank *self)
{
    struct spy spy = {0};
    gda_host_place start = {NULL, 0};
    gda_comm *comm = NULL;
    int opposite = (self->rank + 2) % 4;

    MUST(create(self, &spy, NULL, 0, &comm));
    MUST(gda_window_alloc(comm, 8, &start.window));
    start.window->base[0] = (char)(10 + self->rank);
    MUST(gda_comm_share(comm, NULL, 0, NULL));
    CHECK(is_connected(comm, (self->rank + 1) % 4) && !is_connected(comm, opposite));
    CHECK(gda_comm_path(comm, opposite) == paths);
    ranks_barrier();
    if (self->rank == 0) {
        gda_host_channel channel = {comm, opposite, 0};
        MUST(gda_host_get(channel, start, start, 1, NULL));
        MUST(gda_host_flush(channel));
        CHECK(start.window->base[0] == 12);
    }
    ranks_barrier();
    CHECK(is_connected(comm, opposite) == (self->rank % 2 == 0));
    /* A quiet that was under way when rank 0 called would have nothing to wait for there. */
    CHECK(self->rank != 2 ||
          comm->net.peers->endpoints->awaited == comm->net.peers->endpoints->quieted);
    ranks_barrier();

    /* Ranks 1 and 3 now call each other at once. */
    gda_dev_comm handle;
    MUST(gda_comm_handle(comm, &handle));
    CHECK(is_connected(comm, opposite));
    MUST(gda_barrier(gda_thread(), &handle, 0));
    MUST(gda_comm_destroy(comm));
}

static void a_pair_connects_on_first_use_while_one_end_is_passive(void)
{
    run_on_each_network((struct world){4, .body = connect_to_passive});
}

/* Rank 2's listener is held up by a first call, while a second one comes and hangs up. */
static void call_twice(struct rank *self)
{
    struct spy spy = {0};
    gda_comm *comm = NULL;
    gda_dev_comm handle;

    MUST(create(self, &spy, NULL, 0, &comm));
    struct gda_connector *connector = comm->net.connector;
    if (self->rank == 2) {
        struct gda_hello hello = {.rank = 2};
        int fds[3];
        memcpy(hello.secret, connector->own.secret, sizeof hello.secret);
        pthread_mutex_lock(&connector->lock);
        for (int i = 0; i < 3; i++, hello.rank = i == 1 ? 0 : 2) {
            fds[i] = gda_tcp_connect_to(&gda_loopback, connector->own.port);
            CHECK(poll(&(struct pollfd){fds[i], POLLOUT, 0}, 1, 60000) == 1);
            CHECK(send(fds[i], &hello, sizeof hello, MSG_NOSIGNAL) == sizeof hello);
        }
        close(fds[1]);
        pthread_mutex_unlock(&connector->lock);
        CHECK(poll(&(struct pollfd){fds[2], POLLIN, 0}, 1, 60000) == 1);
        close(fds[0]);
        close(fds[2]);
        CHECK(!is_connected(comm, 0));
    }
    ranks_barrier();
    MUST(gda_comm_handle(comm, &handle));
    MUST(gda_comm_destroy(comm));
}

static void a_call_that_was_given_up_does_not_spoil_the_next(void)
{
    run((struct world){4, .body = call_twice}, GDA_PATH_TCP, 0);
}

/* On a GPU the collective is captured, and replayed only once every rank has its graph. */
static void connect_in_collective(struct rank *self)
{
    struct spy spy = {0};
    gda_window *window = NULL;
    gda_comm *comm = NULL;
    void *graph = NULL;
    int sum = self->rank;

    MUST(create(self, &spy, NULL, 0, &comm));
    const struct gda_backend *backend = comm->device.backend;
    MUST(gda_window_alloc(comm, sizeof sum, &window));
    ranks_copy(self, window->base, &sum, sizeof sum);
    if (on_gpu)
        MUST(backend->graph_begin(self->stream));
    MUST(gda_all_reduce(window->base, window->base, 1, GDA_INT32, GDA_SUM, comm, self->stream));
    if (on_gpu) {
        MUST(backend->graph_end(self->stream, &graph));
        ranks_barrier();
        MUST(backend->graph_launch(graph, self->stream));
    }
    MUST(gda_comm_sync(comm, self->stream));
    ranks_barrier();
    ranks_copy(self, &sum, window->base, sizeof sum);
    CHECK(sum == 6);
    if (graph)
        backend->graph_free(graph);
    MUST(gda_comm_destroy(comm));
}

static void a_collective_connects_its_ranks_even_under_capture(void)
{
    run_on_each_network((struct world){4, .body = connect_in_collective});
}

static void use_ring(struct rank *self)
{
    int size = self->size, far = (self->rank + 2) % size;
    int peers[] = {(self->rank + 1) % size, self->rank, (self->rank + size - 1) % size};
    struct spy spy = {0};
    gda_comm *comm = NULL;
    gda_dev_comm handle;

    MUST(create(self, &spy, peers, 3, &comm));
    MUST(spy_use(comm));
    MUST(gda_comm_handle(comm, &handle));
    MUST(gda_barrier(gda_thread(), &handle, 0));
    CHECK(gda_comm_path(comm, peers[0]) & paths && gda_comm_path(comm, far) == GDA_PATH_NONE);
    CHECK(gda_channel_to(&handle, far, 0).status == GDA_ERR_UNREACHABLE);
    CHECK_FAILS(gda_host_fence((gda_host_channel){comm, far, 0}), GDA_ERR_UNREACHABLE,
                "not among this communicator's peers");
    CHECK_FAILS(gda_all_reduce(&far, &far, 1, GDA_INT32, GDA_SUM, comm, NULL), GDA_ERR_UNREACHABLE,
                "it needs all 5 ranks");
    MUST(gda_comm_destroy(comm));
}

static void peers_may_form_a_ring(void)
{
    struct world world = {5, .body = use_ring};

    run_on_each_network(world);
    run(world, GDA_PATH_MAPPED, 0);
    run(world, GDA_PATH_COPY, 0);
    run(world, GDA_PATH_MAPPED | GDA_PATH_TCP, 2);
}

/* Ranks 0 and 1 are joined only through rank 3, and rank 2 is alone, so it makes no barrier. */
static void use_star(struct rank *self)
{
    static const int lists[][3] = {{0, 3}, {1, 3}, {2}, {3, 1, 0}}, counts[] = {2, 2, 1, 3};
    struct spy spy = {0};
    gda_comm *comm = NULL;
    gda_dev_comm handle;

    MUST(create(self, &spy, lists[self->rank], counts[self->rank], &comm));
    MUST(gda_comm_handle(comm, &handle));
    if (self->rank != 2)
        MUST(gda_barrier(gda_thread(), &handle, 0));
    CHECK(self->rank == 2 || gda_comm_path(comm, 3) & (paths | GDA_PATH_MAPPED));
    MUST(gda_comm_destroy(comm));
    CHECK_FAILS(
        create(self, &spy, lists[self->rank], self->rank == 3 ? 2 : counts[self->rank], &comm),
        GDA_ERR_MISMATCH, "rank 0: its peer, rank 3, gives another set of peers");
}

static void peers_may_differ_in_number_but_must_list_each_other(void)
{
    run((struct world){4, .body = use_star}, GDA_PATH_MAPPED, 0);
    run((struct world){4, .body = use_star}, GDA_PATH_DIRECT, 0);
}

/* Rank 2 hangs up on rank 0, whose secret is wrong, and learns of that only through the others. */
static void call_in_vain(struct rank *self)
{
    struct spy spy = {0};
    gda_comm *comm = NULL;
    char expected[200];

    MUST(create(self, &spy, NULL, 0, &comm));
    const char *host = comm->boot.peer_info[0].host;
    snprintf(expected, sizeof expected, "rank 0 (on %s) cannot connect to rank 2 (on %s): ", host,
             host);
    if (self->rank == 0)
        comm->net.connector->contacts[2].secret[0] ^= 1;
    ranks_barrier();
    gda_host_channel channel = {comm, self->rank ? self->rank - 1 : 2, 0};
    CHECK_FAILS(gda_host_wait(channel, gda_until(0, 1), GDA_FOREVER), GDA_ERR_ABORTED, expected);
    ranks_barrier();
    CHECK(gda_comm_destroy(comm) == GDA_ERR_ABORTED);
}

static void a_failed_connection_names_both_ranks_and_hosts_on_every_rank(void)
{
    run((struct world){4, .body = call_in_vain}, GDA_PATH_TCP, 0);
    run((struct world){4, .body = call_in_vain}, GDA_PATH_DIRECT, 0);
}

static void hide_addresses(struct spy *spy, const void *all, size_t bytes)
{
    struct gda_contact *contacts = (struct gda_contact *)all;

    for (int rank = 0; all && bytes == sizeof *contacts && rank < spy->self->size; rank++)
        contacts[rank] = (struct gda_contact){.port = contacts[rank].port};
}

static void connect_without_routes(struct rank *self)
{
    struct spy spy = {.look = hide_addresses};
    gda_comm *comm = NULL;
    gda_dev_comm handle;
    gda_status status = create(self, &spy, NULL, 0, &comm);

    if (paths == GDA_PATH_TCP) {
        CHECK_FAILS(status, GDA_ERR_UNREACHABLE, "has no address that leads there");
        return;
    }
    MUST(status);
    CHECK(strstr(gda_comm_passed_over(comm, (gda_path)paths), "went through the exchange"));
    MUST(spy_use(comm));
    MUST(gda_comm_handle(comm, &handle));
    MUST(gda_barrier(gda_thread(), &handle, 0));
    MUST(gda_comm_destroy(comm));
}

static void rdma_needs_no_tcp_route(void)
{
    run_on_each_network((struct world){4, .body = connect_without_routes});
}

/* Rank 2 leaves before rank 0 has connected to it, and while rank 1 is. */
static void outlive(struct rank *self)
{
    struct spy spy = {0};
    gda_comm_options options = options_for(self, &spy);
    gda_comm *comm = NULL;

    options.independent = true;
    MUST(gda_comm_create(&options, &comm));
    ranks_barrier();
    if (self->rank == 2)
        MUST(gda_comm_destroy(comm));
    ranks_barrier();
    if (self->rank < 2) {
        gda_host_channel gone = {comm, 2, 0}, other = {comm, !self->rank, 0};
        gda_status status = gda_host_signal(gone, gda_by(0, 1), NULL);
        CHECK_FAILS(status == GDA_OK ? gda_host_wait(gone, gda_until(0, 1), GDA_FOREVER) : status,
                    GDA_ERR_ABORTED, "rank 2 (on ");
        MUST(gda_host_signal(other, gda_by(0, 1), NULL));
        MUST(gda_host_wait(other, gda_until(0, 1), GDA_DEFAULT_TIMEOUT));
    }
    if (self->rank != 2)
        MUST(gda_comm_destroy(comm));
}

static void an_independent_rank_that_has_gone_fails_only_the_calls_to_it(void)
{
    run_on_each_network((struct world){4, .body = outlive});
}

static int threads_named(const char *wanted)
{
    DIR *folder = opendir("/proc/self/task");
    int count = 0;

    for (const struct dirent *task; folder && (task = readdir(folder));) {
        char text[300];
        snprintf(text, sizeof text, "/proc/self/task/%s/comm", task->d_name);
        FILE *file = fopen(text, "re");
        count += file && fgets(text, sizeof text, file) && strstr(text, wanted);
        if (file)
            fclose(file);
    }
    if (folder)
        closedir(folder);
    return count;
}

static size_t resident_bytes(const struct gda_part *part)
{
    size_t page = (size_t)getpagesize(), bytes = 0;
    unsigned char state = 0;

    for (size_t at = 0; at < part->bytes; at += page)
        bytes += mincore(part->base + at, 1, &state) == 0 && !(state & 1) ? 0 : page;
    return bytes;
}

/* Only ranks 0 and 3 make calls. The others' engines must still serve them, and pass a fault on. */
static void leave_unused(struct rank *self)
{
    struct spy spy = {0};
    gda_comm *comm = NULL;
    int opposite = (self->rank + 3) % 6;

    MUST(create(self, &spy, NULL, 0, &comm));
    CHECK(gda_comm_path(comm, opposite) == GDA_PATH_TCP && gda_private_paths(comm) == GDA_PATH_TCP);
    CHECK(!gda_private_sent_bytes(comm) && !gda_peer_is_known(&comm->net, opposite));
    CHECK(__atomic_load_n(&comm->engine->idle, __ATOMIC_RELAXED));
    CHECK(threads_named("gdactl-engine") == 1);
    const struct gda_part *staging = comm->window_table.newest->memory.parts;
    CHECK(staging->bytes > 1 << 20 && (gda_commits_strictly() || resident_bytes(staging) == 0));
    ranks_barrier();
    for (int peer = 1; self->rank == 0 && peer < 3; peer++) {
        gda_host_channel channel = {comm, peer, 0};
        MUST(gda_host_signal(channel, gda_by(0, 1), NULL));
        MUST(gda_host_flush(channel));
    }
    uint64_t end = gda_deadline(60 * GDA_SECOND);
    if (self->rank == 1 || self->rank == 2) {
        const uint64_t *from_first = comm->control.own->signals;
        while (!__atomic_load_n(from_first, __ATOMIC_RELAXED) && gda_now() < end)
            gda_sleep(GDA_MILLISECOND);
        CHECK(__atomic_load_n(from_first, __ATOMIC_RELAXED) == 1);
    }
    ranks_barrier();
    if (self->rank == 3)
        gda_comm_abort(comm, "on purpose");
    while (!gda_comm_status(comm) && gda_now() < end)
        gda_sleep(GDA_MILLISECOND);
    CHECK(gda_comm_status(comm) == GDA_ERR_ABORTED && strstr(gda_last_error(), "on purpose"));
    ranks_barrier();
    gda_comm_destroy(comm);
}

static void an_unused_communicator_takes_no_staging_and_no_polling(void)
{
    run((struct world){6, .body = leave_unused}, GDA_PATH_TCP, 0);
}

/* Rank 1 races its engine's thread for the signal. Either way the engine must be polled afterwards,
 * or the rest of a long reply would never be sent. */
static void take_first_arrival(struct rank *self)
{
    for (int round = 0; round < 20; round++) {
        struct spy spy = {0};
        gda_comm *comm = NULL;

        MUST(create(self, &spy, NULL, 0, &comm));
        ranks_barrier();
        uint64_t end = gda_deadline(60 * GDA_SECOND);
        if (self->rank == 0) {
            gda_host_channel channel = {comm, 1, 0};
            gda_sleep(5 * GDA_MILLISECOND);
            MUST(gda_host_signal(channel, gda_by(0, 1), NULL));
        } else {
            const uint64_t *from_first = comm->control.own->signals;
            while (!__atomic_load_n(from_first, __ATOMIC_RELAXED) && gda_now() < end)
                MUST(gda_comm_progress(comm));
            while (__atomic_load_n(&comm->engine->idle, __ATOMIC_RELAXED) && gda_now() < end)
                gda_sleep(GDA_MILLISECOND);
            CHECK(!__atomic_load_n(&comm->engine->idle, __ATOMIC_RELAXED));
        }
        ranks_barrier();
        MUST(gda_comm_destroy(comm));
    }
}

static void traffic_that_a_caller_takes_ends_the_engines_idleness(void)
{
    run((struct world){2, .body = take_first_arrival}, GDA_PATH_TCP, 0);
}

/* The two ranks are threads, so they even share the limit. */
static void make_many(struct rank *self)
{
    static _Thread_local gda_comm *comms[COMMUNICATORS];
    int count = paths == GDA_PATH_TCP ? COMMUNICATORS : 3;
    struct spy spy = {0};

    for (int i = 0; i < count; i++)
        MUST(create(self, &spy, NULL, 0, &comms[i]));
    MUST(spy_use(comms[0]));
    MUST(spy_use(comms[count - 1]));
    CHECK(threads_named("gdactl-engine") == self->size && threads_named("gdactl-listener") == 1);
    if (paths == GDA_PATH_VERBS) {
        const struct rdma *first = *comms[0]->net.peers[!self->rank].shared;
        const struct rdma *last = *comms[count - 1]->net.peers[!self->rank].shared;
        CHECK(first != last && first->nics[0].context == last->nics[0].context);
    }
    for (int i = 0; i < count; i++)
        MUST(gda_comm_destroy(comms[i]));
}

/* The library must raise a soft limit that they outgrow, and keep within the hard one. */
static void communicators_share_a_thread_a_listener_and_a_nic(void)
{
    CU_ASSERT_EQUAL(setrlimit(RLIMIT_NOFILE, &(struct rlimit){256, 1024}), 0);
    run((struct world){2, .body = make_many}, GDA_PATH_TCP, 0);
    run((struct world){2, .body = make_many}, GDA_PATH_VERBS, 0);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(a_pair_connects_on_first_use_while_one_end_is_passive),
        TEST(a_call_that_was_given_up_does_not_spoil_the_next),
        TEST(a_collective_connects_its_ranks_even_under_capture),
        TEST(peers_may_form_a_ring),
        TEST(peers_may_differ_in_number_but_must_list_each_other),
        TEST(a_failed_connection_names_both_ranks_and_hosts_on_every_rank),
        TEST(rdma_needs_no_tcp_route),
        TEST(an_independent_rank_that_has_gone_fails_only_the_calls_to_it),
        TEST(an_unused_communicator_takes_no_staging_and_no_polling),
        TEST(traffic_that_a_caller_takes_ends_the_engines_idleness),
        TEST(communicators_share_a_thread_a_listener_and_a_nic),
    };
    ranks_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}
