/* The control service, with ranks and with unauthenticated connections. The ranks are threads that
 * share an id. */
#include <poll.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "ctrl/client/client.h"
#include "tests/support/ranks.h"

#define TIMEOUT (60 * GDA_SECOND)

static gda_job_id ids[2];

static gda_job_options by_id(const struct rank *self, int job)
{
    gda_job_options options = self->job;

    options.address = NULL;
    options.id = &ids[job];
    return options;
}

static void run_with_ids(int size, int jobs, void (*body)(struct rank *self))
{
    for (int job = 0; job < jobs; job++)
        CU_ASSERT_EQUAL_FATAL(gda_job_id_create("localhost", &ids[job]), GDA_OK);
    ranks_run((struct world){size, body, .unjoined = true});
}

static void check_share(gda_comm *comm, int salt)
{
    int mine = salt + gda_comm_rank(comm), all[8];

    MUST(gda_comm_share(comm, &mine, sizeof mine, all));
    for (int rank = 0; rank < gda_comm_size(comm); rank++)
        CHECK(all[rank] == salt + rank);
}

static void await_failure(gda_comm *comm)
{
    for (uint64_t end = gda_deadline(TIMEOUT); gda_comm_status(comm) == GDA_OK && gda_now() < end;)
        ranks_sleep(1000);
}

static void two_jobs(struct rank *self)
{
    gda_job_options first = by_id(self, 0), second = by_id(self, 1);
    gda_comm *comms[2];

    second.rank = self->size - 1 - self->rank;
    MUST(gda_job_join(&first, &comms[0]));
    MUST(gda_job_join(&second, &comms[1]));
    check_share(comms[0], 100);
    ranks_barrier();
    if (self->rank == 1)
        gda_comm_abort(comms[0], "on purpose");
    await_failure(comms[0]);
    CHECK_FAILS(gda_job_leave(comms[0]), GDA_ERR_ABORTED, "on purpose");
    check_share(comms[1], 200);
    CHECK(gda_job_rank(comms[1], 2) == 2 && gda_job_rank(comms[1], 3) == -1);
    CHECK(gda_job_leave(comms[1]) == GDA_OK);
}

static void jobs_in_one_process_stay_apart(void)
{
    run_with_ids(3, 2, two_jobs);
}

static gda_status try_hello(const struct credentials *credentials, struct service_hello hello)
{
    struct connection *connection = NULL;
    struct welcome welcome;
    gda_status status =
        service_connect(credentials, &hello, gda_deadline(TIMEOUT), &connection, &welcome);

    connection_close(connection);
    return status;
}

static void send_garbage(const struct credentials *credentials, const char *start)
{
    char bytes[4096];
    int fd = net_connect(&credentials->address, gda_deadline(TIMEOUT));

    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = i < strlen(start) ? start[i] : (char)(i * 131 + 7);
    CHECK(send(fd, bytes, sizeof bytes, MSG_NOSIGNAL) == sizeof bytes);
    while (CHECK(gda_fd_wait(fd, POLLIN, gda_deadline(TIMEOUT))) && recv(fd, bytes, 64, 0) > 0)
        continue;
    net_close(fd);
}

static void disturb(const struct rank *self, const struct credentials *credentials)
{
    gda_job_options options = by_id(self, 0);
    struct service_hello hello = hello_from(ROLE_RANK, 1);
    struct credentials wrong = *credentials;
    gda_comm *comm;

    wrong.key.bytes[31] ^= 1;
    hello.size = self->size;
    CHECK_FAILS(try_hello(&wrong, hello), GDA_ERR_UNREACHABLE, "does not have this key");
    hello.version++;
    CHECK_FAILS(try_hello(credentials, hello), GDA_ERR_MISMATCH, "protocol version 2");
    CHECK_FAILS(try_hello(credentials, hello_from(ROLE_AGENT, 0)), GDA_ERR_MISMATCH, "no place");
    send_garbage(credentials, "GET / HTTP/1.0\r\n\r\n");
    send_garbage(credentials, "\x16\x03\x01\x01\x01");
    CHECK_FAILS(gda_job_join(&options, &comm), GDA_ERR_MISMATCH, "already has a rank 0");
    options.size++;
    CHECK_FAILS(gda_job_join(&options, &comm), GDA_ERR_MISMATCH, "has 2 ranks, not 3");
    options.id = &(gda_job_id){{0}};
    CHECK_FAILS(gda_job_join(&options, &comm), GDA_ERR_INVALID, "did not come from");
    options.bootstrap = GDA_BOOTSTRAP_TREE + 1;
    CHECK_FAILS(gda_job_join(&options, &comm), GDA_ERR_INVALID, "3 is not a gda_bootstrap_shape");
}

static void unauthenticated(struct rank *self)
{
    gda_job_options options = by_id(self, 0);
    struct credentials credentials;
    int silent[200] = {0}, count = self->rank == 0 ? 200 : 0;

    MUST(credentials_from_id(&ids[0], &credentials));
    for (int i = 0; i < count; i++)
        silent[i] = net_connect(&credentials.address, gda_deadline(TIMEOUT));
    ranks_barrier();
    MUST(gda_job_join(&options, &self->comm));
    if (self->rank == 0) {
        disturb(self, &credentials);
        /* The oldest has made room, and the newest still waits. */
        CHECK(gda_fd_wait(silent[0], POLLIN, gda_deadline(TIMEOUT)));
        CHECK(!gda_fd_wait(silent[count - 1], POLLIN, 0));
    }
    check_share(self->comm, 5);
    for (int i = 0; i < count; i++)
        net_close(silent[i]);
}

static void unauthenticated_connections_do_not_disturb_the_job(void)
{
    run_with_ids(2, 1, unauthenticated);
}

static void absent(struct rank *self)
{
    gda_job_options options = by_id(self, 0);
    gda_comm *comm;

    options.size = 5;
    options.rank = 2 * self->rank;
    options.timeout = self->rank == 1 ? 2 * GDA_SECOND : TIMEOUT;
    CHECK_FAILS(gda_job_join(&options, &comm), GDA_ERR_TIMEOUT, "ranks 1, 3 did not join");
}

static void ranks_that_never_arrive_are_named(void)
{
    run_with_ids(3, 1, absent);
}

static void absent_host(struct rank *self)
{
    gda_comm *comm;

    self->job.size = 2;
    self->job.rank = 1;
    self->job.timeout = GDA_SECOND / 20;
    CHECK_FAILS(gda_job_join(&self->job, &comm), GDA_ERR_TIMEOUT, "rank 0 did not");
}

static void rank_zero_is_named_too(void)
{
    ranks_run((struct world){1, absent_host, .unjoined = true});
}

static void again(struct rank *self)
{
    for (int round = 0; round < 5; round++) {
        gda_comm *first, *second;
        MUST(gda_job_join(&self->job, &first));
        MUST(gda_job_join(&self->job, &second));
        check_share(first, round);
        CHECK(gda_job_leave(first) == GDA_OK);
        check_share(second, round);
        CHECK(gda_job_leave(second) == GDA_OK);
    }
}

static void a_job_can_be_joined_twice_and_again(void)
{
    ranks_run((struct world){3, again, .unjoined = true});
}

static void large(struct rank *self)
{
    const gda_exchange *exchange = &self->comm->boot.exchange;
    size_t words = 100000, wrong = 0; /* more than a socket takes at once */
    uint32_t *mine = calloc((size_t)(1 + self->size) * words, sizeof *mine), *all = mine + words;

    if (!mine)
        abort();
    for (size_t i = 0; i < words; i++)
        mine[i] = (uint32_t)self->rank << 24 | (uint32_t)i;
    MUST(exchange->all_gather(exchange->context, mine, all, words * sizeof *mine, TIMEOUT));
    for (size_t i = 0; i < words * (size_t)self->size; i++)
        wrong += all[i] != (i / words << 24 | i % words);
    CHECK(!wrong);
    CHECK_FAILS(
        exchange->all_gather(exchange->context, mine, all, self->rank == 1 ? 8 : 4, TIMEOUT),
        GDA_ERR_MISMATCH, "different calls");
    free(mine);
}

static void large_records_arrive_and_unequal_ones_are_refused(void)
{
    ranks_run((struct world){3, large, .fails = true});
}

static void aborted(struct rank *self)
{
    gda_window *window;

    if (self->rank == 2)
        gda_comm_abort(self->comm, "on purpose");
    else
        CHECK_FAILS(gda_window_alloc(self->comm, 8, &window), GDA_ERR_ABORTED, "on purpose");
}

static void an_abort_reaches_ranks_in_the_exchange(void)
{
    ranks_run((struct world){3, aborted, .fails = true});
}

static void unplaced(struct rank *self)
{
    gda_comm *comm;

    self->job.topology = self->rank == 1 ? "/nowhere.yaml" : NULL;
    CHECK_FAILS(gda_job_join(&self->job, &comm), GDA_ERR_INVALID, "/nowhere.yaml");
}

static void one_ranks_bad_setting_fails_all(void)
{
    ranks_run((struct world){3, unplaced, .unjoined = true});
}

static void quitter(struct rank *self)
{
    gda_comm *old = self->comm;

    if (self->rank == 1) {
        gda_comm_abort(old, "on purpose");
        self->comm = NULL;
    } else {
        MUST(gda_job_shrink(old, &self->comm));
        CHECK(gda_comm_size(self->comm) == 2 && gda_job_rank(self->comm, 1) == 2);
        check_share(self->comm, 9);
    }
    CHECK(gda_job_leave(old) == GDA_ERR_ABORTED);
}

static void explained(struct rank *self)
{
    gda_comm *old = self->comm, *part;

    MUST(gda_comm_split(old, self->rank, 0, &part));
    ranks_barrier();
    if (self->rank == 0) {
        gda_comm_abort(part, "on purpose");
    } else {
        await_failure(part);
        CHECK_FAILS(gda_comm_status(part), GDA_ERR_ABORTED, "shrinking the job, after: ");
    }
    CHECK_FAILS(gda_comm_destroy(part), GDA_ERR_ABORTED, "on purpose");
    MUST(gda_job_shrink(old, &self->comm));
    gda_job_leave(old);
}

static void a_shrink_tells_the_others_its_reason(void)
{
    ranks_run((struct world){2, explained, .fails = false});
}

static void a_shrink_leaves_out_a_rank_that_left(void)
{
    ranks_run((struct world){3, quitter, .fails = false});
}

/* Passes a signal along each edge of a ring, which has lost its last edge where it is `cut`. */
static void check_ring(gda_comm *comm, bool cut)
{
    int rank = gda_comm_rank(comm), size = gda_comm_size(comm);
    gda_host_channel next = {comm, (rank + 1) % size, 0},
                     last = {comm, (rank + size - 1) % size, 0};

    CHECK(gda_comm_path(comm, (rank + 2) % size) == GDA_PATH_NONE);
    if (cut && rank == size - 1)
        CHECK(gda_comm_path(comm, next.peer) == GDA_PATH_NONE);
    else
        MUST(gda_host_signal(next, gda_by(0, 1), NULL));
    if (!cut || rank)
        MUST(gda_host_wait(last, gda_until(0, 1), TIMEOUT));
    MUST(gda_comm_share(comm, NULL, 0, NULL));
}

static void in_a_ring(struct rank *self)
{
    int peers[] = {(self->rank + 1) % 5, self->rank, (self->rank + 4) % 5};
    gda_comm *old;

    self->job.peers = peers;
    self->job.peer_count = 3;
    MUST(gda_job_join(&self->job, &old));
    memset(peers, -1, sizeof peers);
    check_ring(old, false);
    ranks_barrier();
    if (self->rank == 0) {
        gda_comm_abort(old, "on purpose");
    } else {
        MUST(gda_job_shrink(old, &self->comm));
        check_ring(self->comm, true);
    }
    CHECK(gda_job_leave(old) == GDA_ERR_ABORTED);
}

static void a_job_keeps_its_graph_of_peers_when_it_shrinks(void)
{
    ranks_run((struct world){5, in_a_ring, .paths = GDA_PATH_TCP, .unjoined = true});
}

static void many_jobs(struct rank *self)
{
    gda_comm *comms[12];
    char address[GDA_UNIX_ADDRESS + 8];
    gda_job_options options = self->job;

    options.address = address;
    for (int i = 0; i < 12; i++) {
        snprintf(address, sizeof address, "%s-%d", self->job.address, i);
        MUST(gda_job_join(&options, &comms[i]));
    }
    for (int i = 0; i < 12; i++)
        MUST(gda_job_leave(comms[i]));
}

/* They need no network, and so never ask for room for its sockets. */
static void jobs_on_one_host_outgrow_the_soft_limit_on_files(void)
{
    struct rlimit limit;

    CU_ASSERT_EQUAL(getrlimit(RLIMIT_NOFILE, &limit), 0);
    CU_ASSERT_EQUAL(setrlimit(RLIMIT_NOFILE, &(struct rlimit){100, limit.rlim_max}), 0);
    ranks_run((struct world){2, many_jobs, .unjoined = true});
}

static void move_to(gda_comm **comm, gda_comm *next, int size)
{
    gda_job_leave(*comm);
    *comm = next;
    CHECK(gda_comm_size(next) == size);
    check_share(next, size);
}

/* Ranks 0 and 1 begin. The third comes as rank 5, and then rank 0 goes and comes back. */
static void growing(struct rank *self)
{
    gda_job_options options = by_id(self, 0);
    gda_comm *comm = NULL, *next = NULL;

    options.rank = self->rank == 2 ? 5 : self->rank;
    options.size = self->rank == 2 ? 6 : 2;
    if (self->rank < 2)
        MUST(gda_job_join(&options, &comm));
    ranks_barrier();
    MUST(comm ? gda_job_grow(comm, 3, &next) : gda_job_join(&options, &next));
    move_to(&comm, next, 3);
    CHECK(gda_comm_rank(comm) == self->rank && gda_job_rank(comm, 2) == 5);

    ranks_barrier();
    CHECK_FAILS(gda_job_grow(comm, 0, &next), GDA_ERR_INVALID, "to 0 ranks");
    if (self->rank)
        CHECK_FAILS(gda_job_grow(comm, 3 + self->rank, &next), GDA_ERR_MISMATCH, "the same size");
    ranks_barrier();
    if (self->rank == 0) {
        gda_job_leave(comm);
        comm = NULL;
    } else {
        MUST(gda_job_shrink(comm, &next));
        move_to(&comm, next, 2);
    }
    ranks_barrier();
    MUST(comm ? gda_job_grow(comm, 3, &next) : gda_job_join(&options, &next));
    move_to(&comm, next, 3);
    CHECK(gda_comm_rank(comm) == self->rank && gda_job_rank(comm, 0) == 0);
    CHECK(gda_job_leave(comm) == GDA_OK);
}

static void new_and_returning_ranks_join_a_running_job(void)
{
    run_with_ids(3, 1, growing);
}

static void nobody_comes(struct rank *self)
{
    gda_job_options options = by_id(self, 0);
    gda_comm *comm = NULL, *next = NULL;

    options.timeout = 3 * GDA_SECOND;
    MUST(gda_job_join(&options, &comm));
    ranks_barrier();
    CHECK_FAILS(gda_job_grow(comm, 3, &next), GDA_ERR_TIMEOUT, "only 2 of 3 ranks came in time");
    MUST(gda_job_shrink(comm, &next));
    move_to(&comm, next, 2);
    CHECK(gda_job_leave(comm) == GDA_OK);
}

static void a_job_goes_on_if_no_newcomer_comes(void)
{
    run_with_ids(2, 1, nobody_comes);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(jobs_in_one_process_stay_apart),
        TEST(unauthenticated_connections_do_not_disturb_the_job),
        TEST(ranks_that_never_arrive_are_named),
        TEST(rank_zero_is_named_too),
        TEST(a_job_can_be_joined_twice_and_again),
        TEST(large_records_arrive_and_unequal_ones_are_refused),
        TEST(an_abort_reaches_ranks_in_the_exchange),
        TEST(one_ranks_bad_setting_fails_all),
        TEST(a_shrink_leaves_out_a_rank_that_left),
        TEST(a_shrink_tells_the_others_its_reason),
        TEST(a_job_keeps_its_graph_of_peers_when_it_shrinks),
        TEST(jobs_on_one_host_outgrow_the_soft_limit_on_files),
        TEST(new_and_returning_ranks_join_a_running_job),
        TEST(a_job_goes_on_if_no_newcomer_comes),
    };
    ranks_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}
