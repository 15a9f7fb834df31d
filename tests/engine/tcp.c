/* How the tcp path connects, and what becomes of a connection that breaks. */
#include "dataplane/net/connect/listener.h"

#include <arpa/inet.h>
#include <poll.h>
#include <signal.h>
#include <unistd.h>

#include "dataplane/net/tcp/tcp.h"
#include "tests/engine/spy.h"

#define UNKNOWN_CLIENTS 150

static _Thread_local struct gda_contact listener;
static _Thread_local int clients[UNKNOWN_CLIENTS];

static void record_listener(struct spy *spy, const void *all, size_t bytes)
{
    (void)spy;
    if (all && bytes == sizeof listener)
        memcpy(&listener, all, sizeof listener);
}

/* Rank 0 is listening, and rank 1 has yet to connect. Most of these clients send nothing at all. */
static void connect_clients(struct spy *spy, const void *all, size_t bytes)
{
    struct {
        struct gda_hello head;
        char more[4000];
    } hello = {.head.rank = 1};

    record_listener(spy, all, bytes);
    if (!all || bytes != sizeof listener || spy->self->rank != 1)
        return;
    memcpy(hello.head.secret, listener.secret, sizeof hello.head.secret);
    hello.head.secret[15] ^= 1;
    for (int i = 0; i < UNKNOWN_CLIENTS; i++) {
        static const size_t lengths[] = {1, sizeof hello.head - 1, sizeof hello.head, sizeof hello};
        clients[i] = gda_tcp_connect_to(&gda_loopback, listener.port);
        CHECK(poll(&(struct pollfd){clients[i], POLLOUT, 0}, 1, 60000) == 1);
        if (i < 8)
            CHECK(send(clients[i], &hello, lengths[i % 4], MSG_NOSIGNAL) > 0);
        if (i >= 4 && i < 9)
            shutdown(clients[i], SHUT_WR);
    }
}

static void connect_among_clients(struct rank *self)
{
    struct spy spy = {.look = connect_clients};
    gda_comm_options options = spy_options(&spy, self, GDA_PATH_TCP);
    gda_comm *comm = NULL;
    char byte;

    MUST(gda_comm_create(&options, &comm));
    MUST(spy_use(comm));
    MUST(gda_comm_destroy(comm));
    for (int i = 0; self->rank == 1 && i < UNKNOWN_CLIENTS; i++) {
        CHECK(poll(&(struct pollfd){clients[i], POLLIN, 0}, 1, 60000) == 1);
        CHECK(recv(clients[i], &byte, 1, 0) <= 0);
        close(clients[i]);
    }
}

static void unauthenticated_clients_learn_nothing_and_delay_nobody(void)
{
    ranks_run((struct world){2, .body = connect_among_clients});
}

static void choose_ports(struct rank *self)
{
    struct spy spy = {.look = record_listener};
    gda_comm_options options = spy_options(&spy, self, GDA_PATH_TCP);
    gda_comm *comm = NULL;
    uint16_t taken = 0;
    int holder = -1;

    MUST(gda_tcp_listen_in_range(&gda_loopback, 0, 0, &taken, &holder));
    options.first_port = options.last_port = taken;
    CHECK_FAILS(gda_comm_create(&options, &comm), GDA_ERR_SYSTEM,
                "rank 0: cannot listen on a port from");
    options.last_port = taken + 200 < UINT16_MAX ? taken + 200 : UINT16_MAX;
    options.interface = "nothing*,no";
    CHECK_FAILS(gda_comm_create(&options, &comm), GDA_ERR_UNREACHABLE,
                "no interface that matches nothing*,no");
    options.interface = "l?";
    MUST(gda_comm_create(&options, &comm));
    CHECK(self->rank ||
          (listener.port > taken && listener.port <= options.last_port && !listener.count));
    MUST(spy_use(comm));
    MUST(gda_comm_destroy(comm));
    close(holder);
}

static void the_interface_and_the_ports_can_be_set(void)
{
    ranks_run((struct world){2, .body = choose_ports});
}

static struct gda_address address(const char *text, uint8_t prefix, bool unlikely)
{
    struct gda_address made = {.prefix = prefix, .unlikely = unlikely};

    CU_ASSERT_EQUAL(inet_pton(AF_INET6, text, &made.ip), 1);
    return made;
}

static void a_shared_subnet_is_tried_first_and_ones_own_address_never(void)
{
    struct gda_contact ours = {.count = 2}, theirs = {.count = 4, .has_loopback = true};
    struct in6_addr routes[GDA_ADDRESSES + 1];

    ours.addresses[0] = address("::ffff:192.0.2.1", 121, false);
    ours.addresses[1] = theirs.addresses[0] = address("::ffff:198.51.100.1", 120, true);
    theirs.addresses[1] = address("::ffff:203.0.113.9", 120, true);
    theirs.addresses[2] = address("2001:db8::2", 64, false);
    theirs.addresses[3] = address("::ffff:192.0.2.127", 121, false);
    CU_ASSERT_EQUAL(gda_tcp_routes(&ours, &theirs, false, 0, routes), 3);
    for (int i = 0; i < 3; i++)
        CU_ASSERT(IN6_ARE_ADDR_EQUAL(&routes[i], &theirs.addresses[3 - i].ip));
    CU_ASSERT_EQUAL(gda_tcp_routes(&ours, &theirs, true, 0, routes), 5);
    CU_ASSERT(IN6_ARE_ADDR_EQUAL(routes, &gda_loopback));
    /* Only one network has a host's very addresses, but every host may have the same bridge. */
    ours.has_loopback = true;
    CU_ASSERT_EQUAL(gda_tcp_routes(&ours, &ours, false, 0, routes), 3);
    CU_ASSERT(IN6_ARE_ADDR_EQUAL(routes, &gda_loopback));
    theirs.count = 1;
    CU_ASSERT_EQUAL(gda_tcp_routes(&theirs, &theirs, false, 0, routes), 0);
}

static struct tcp *tcp_of(const gda_comm *comm)
{
    return comm->net.opened[0].state;
}

/* Whatever the memory and the cores. */
static void allow_sender(gda_comm *comm)
{
    pthread_mutex_lock(&comm->net.lock);
    tcp_of(comm)->may_have_sender = true;
    pthread_mutex_unlock(&comm->net.lock);
}

/* Both ranks write more than the sockets hold, in long and short puts, and reuse the source. */
static void put_both_ways(struct rank *self, bool as_staging)
{
    const size_t bytes = 12 << 20;
    gda_host_channel channel = {self->comm, !self->rank, 0};
    gda_window *window = NULL;

    MUST(gda_window_alloc(self->comm, 2 * bytes, &window));
    pthread_mutex_lock(&self->comm->net.lock);
    window->staging = as_staging;
    pthread_mutex_unlock(&self->comm->net.lock);
    uint32_t *source = gda_window_base(window), *target = source + bytes / 4, wrong = 0;
    for (uint32_t round = 1; round <= 2; round++) {
        for (uint32_t i = 0; i < bytes / 4; i += 61)
            source[i] = i * round + (uint32_t)self->rank;
        for (size_t at = 0, length = 8; at < bytes; at += length, length = length * 7 % 3000001)
            MUST(gda_host_put(channel, (gda_host_place){window, bytes + at},
                              (gda_host_place){window, at},
                              length < bytes - at ? length : bytes - at, NULL));
        MUST(gda_host_signal(channel, (gda_increment){0, 1}, NULL));
        MUST(gda_host_flush(channel));
        MUST(gda_host_wait(channel, (gda_condition){0, true, 1}, 0));
        for (uint32_t i = 0; i < bytes / 4; i += 61)
            wrong += target[i] != i * round + (uint32_t)channel.peer;
        ranks_barrier();
    }
    CHECK(wrong == 0);
    MUST(gda_window_free(window));
}

static void put_by_the_sender(struct rank *self)
{
    allow_sender(self->comm);
    put_both_ways(self, true);
    CHECK(__atomic_load_n(&tcp_of(self->comm)->sender, __ATOMIC_RELAXED));
}

static void long_writes_keep_their_order_on_the_senders_thread(void)
{
    ranks_run((struct world){2, put_by_the_sender, .paths = GDA_PATH_TCP});
}

static void put_in_place(struct rank *self)
{
    struct tcp_pipe *pipe = &tcp_of(self->comm)->pipe;
    float *sums = calloc(1 << 20, sizeof *sums);

    put_both_ways(self, false);
    CHECK(pipe->null < 0);
    MUST(gda_all_reduce(sums, sums, 1 << 20, GDA_FLOAT32, GDA_SUM, self->comm, NULL));
    free(sums);
    CHECK(pipe->null >= 0);
    if (pipe->null < 0)
        return;
    put_both_ways(self, true);
    CHECK(!*gda_comm_passed_over(self->comm, GDA_PATH_TCP));

    /* As where a container forbids vmsplice. */
    pthread_mutex_lock(&self->comm->net.lock);
    dup2(pipe->null, pipe->ends[1]);
    pthread_mutex_unlock(&self->comm->net.lock);
    put_both_ways(self, true);
    CHECK(strstr(gda_comm_passed_over(self->comm, GDA_PATH_TCP), "long writes are copied"));
}

static void only_the_staging_is_written_without_a_copy(void)
{
    ranks_run((struct world){2, put_in_place, .paths = GDA_PATH_TCP});
}

/* The write is this thread's own, so SIGPIPE would end the process. */
static void write_to_a_shut_socket(struct rank *self)
{
    gda_host_channel channel = {self->comm, 1, 0};
    gda_host_place start = {NULL, 0};
    struct gda_net *net = &self->comm->net;
    sigset_t blocked;

    MUST(gda_window_alloc(self->comm, 1 << 20, &start.window));
    if (self->rank == 0) {
        MUST(gda_host_flush(channel));
        pthread_mutex_lock(&net->lock);
        struct tcp_socket *sock = tcp_of(self->comm)->sockets;
        struct iovec part = {gda_window_base(start.window), 1 << 20};
        shutdown(sock->fd, SHUT_WR);
        CHECK(sock->ops.write(&sock->ops, (struct gda_parts_out){&part, 1, 1}) == 0 &&
              sock->broken);
        pthread_mutex_unlock(&net->lock);
        pthread_sigmask(SIG_BLOCK, NULL, &blocked);
        CHECK(!sigismember(&blocked, SIGPIPE));
    }
    channel.peer = !self->rank;
    CHECK(gda_host_wait(channel, (gda_condition){0, false, 1}, GDA_FOREVER) == GDA_ERR_ABORTED);
}

static void a_broken_socket_raises_no_signal(void)
{
    signal(SIGPIPE, SIG_DFL);
    ranks_run((struct world){2, write_to_a_shut_socket, .paths = GDA_PATH_TCP, .fails = true});
}

/* With no exchange to say so, the sockets alone must tell. Rank 2 shuts them in mid-transfer. */
static void lose_a_peer(struct rank *self)
{
    struct spy spy = {0};
    gda_comm_options options = spy_options(&spy, self, GDA_PATH_TCP);
    gda_host_place start = {NULL, 0};
    gda_comm *comm = NULL;
    gda_status status = GDA_OK;

    MUST(gda_comm_create(&options, &comm));
    MUST(gda_window_alloc(comm, 8 << 20, &start.window));
    allow_sender(comm);
    gda_host_channel last = {comm, 2, 0};
    if (self->rank == 2) {
        MUST(gda_host_wait((gda_host_channel){comm, 0, 0}, (gda_condition){0, false, 1}, 0));
        pthread_mutex_lock(&comm->net.lock);
        comm->engine->stopped = true;
        pthread_mutex_unlock(&comm->net.lock);
        gda_comm_abort(comm, NULL);
    } else {
        while (self->rank == 0 && status == GDA_OK) {
            status = gda_host_put_signal(last, start, start, 8 << 20, (gda_increment){0, 1}, NULL);
            status = status == GDA_OK ? gda_host_flush(last) : status;
        }
        status = gda_host_wait(last, (gda_condition){0, false, 1}, GDA_FOREVER);
        CHECK_FAILS(status, GDA_ERR_ABORTED, "tcp: rank 2 (on ");
    }
    CHECK(gda_comm_destroy(comm) == GDA_ERR_ABORTED);
}

static void a_peer_that_vanishes_is_named(void)
{
    ranks_run((struct world){3, .body = lose_a_peer});
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(unauthenticated_clients_learn_nothing_and_delay_nobody),
        TEST(the_interface_and_the_ports_can_be_set),
        TEST(a_shared_subnet_is_tried_first_and_ones_own_address_never),
        TEST(long_writes_keep_their_order_on_the_senders_thread),
        TEST(only_the_staging_is_written_without_a_copy),
        TEST(a_broken_socket_raises_no_signal),
        TEST(a_peer_that_vanishes_is_named),
    };
    ranks_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}
