/* Peers that are killed or stopped at chosen moments. usage: MEMORY PATH [CASE...] */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "dataplane/agent/agent.h"
#include "tests/agent/rig.h"

#define POOL (128 * PAGE)
/* It also bounds the pauses of healthy peers, on a machine that may be busy. */
#define TIMEOUT (3 * GDA_SECOND)
#define EXPORTED __attribute__((visibility("default")))

enum role {
    SERVES,
    STOPS_IN_A_WRITE,
};

/* A peer stops itself at the last moment before it would move a request's bytes: in the system call
 * if there is one, and otherwise once it has announced the request and, unless a kernel is launched
 * at once, looked at its sockets. */
static enum {
    RUNS,
    WILL_STOP,
    HAS_ANNOUNCED
} trap;             /* atomic */
static bool pauses; /* atomic: it holds this process's agents' threads */

static void stop_if(bool condition)
{
    if (condition && __atomic_load_n(&trap, __ATOMIC_RELAXED) == HAS_ANNOUNCED) {
        __atomic_store_n(&trap, RUNS, __ATOMIC_RELAXED);
        raise(SIGSTOP);
    }
}

static bool copies_by_call(void)
{
    return rig_path == GDA_PATH_MAPPED && rig_gpu < 0;
}

static bool copies_by_kernel(void)
{
    return rig_path == GDA_PATH_MAPPED && rig_gpu >= 0;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */
EXPORTED ssize_t process_vm_writev(pid_t pid, const struct iovec *lvec, unsigned long liovcnt,
                                   const struct iovec *rvec, unsigned long riovcnt,
                                   unsigned long flags)
{
    stop_if(copies_by_call());
    return syscall(SYS_process_vm_writev, pid, lvec, liovcnt, rvec, riovcnt, flags);
}

EXPORTED ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
    const struct iovec *first = message->msg_iov;

    if (__atomic_load_n(&trap, __ATOMIC_RELAXED) == WILL_STOP &&
        memmem(first->iov_base, first->iov_len, "second", 6))
        __atomic_store_n(&trap, HAS_ANNOUNCED, __ATOMIC_RELAXED);
    ssize_t sent = syscall(SYS_sendmsg, fd, message, flags);
    stop_if(copies_by_kernel());
    return sent;
}

EXPORTED int epoll_wait(int poller, struct epoll_event *events, int most, int timeout)
{
    int count = epoll_pwait(poller, events, most, timeout, NULL);

    while (__atomic_load_n(&pauses, __ATOMIC_RELAXED))
        gda_sleep(GDA_MILLISECOND);
    stop_if(rig_path != GDA_PATH_MAPPED);
    return count;
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

static int be_peer(unsigned port, enum role role, uint64_t address)
{
    gda_agent *agent = rig_agent(role == SERVES ? "server" : "writer", PATIENCE);
    struct pool pool = pool_make(POOL, address % 2);
    gda_status status = GDA_OK;
    gda_peer_id peer;

    pool_fill(pool, 0, POOL, 1);
    MUST(gda_agent_register(agent, pool.base, POOL, rig_gpu, BOTH));
    MUST(gda_agent_connect(agent, "127.0.0.1", port, &peer));
    if (role == SERVES) {
        gda_agent_notify(agent, peer, &pool.base, sizeof pool.base);
        gda_agent_event_free(rig_await(agent, GDA_EVENT_LEFT));
    } else {
        gda_agent_span ours = pool_span(pool, 0, POOL), theirs = {address, POOL};
        MUST(rig_run(rig_prepare(agent, peer, GDA_AGENT_WRITE, ours, theirs), "first"));
        gda_agent_request *request = rig_prepare(agent, peer, GDA_AGENT_WRITE, ours, theirs);
        __atomic_store_n(&trap, WILL_STOP, __ATOMIC_RELAXED);
        MUST(gda_agent_post(request, "second", 7));
        while ((status = gda_agent_test(request)) == GDA_PENDING)
            gda_sleep(GDA_MILLISECOND);
    }
    gda_agent_destroy(agent);
    pool_free(pool);
    rig_close();
    return (int)status;
}

struct server {
    pid_t pid;
    gda_peer_id peer;
    gda_agent_span pool;
};

static struct server start_server(gda_agent *agent, bool plain)
{
    struct server server = {rig_spawn(gda_agent_port(agent), SERVES, plain, 0), .pool.bytes = POOL};
    gda_agent_event *event = rig_await(agent, GDA_EVENT_NOTIFIED);

    server.peer = event->peer;
    memcpy(&server.pool.address, event->data, sizeof server.pool.address);
    gda_agent_event_free(event);
    return server;
}

static gda_agent_request *read_from(gda_agent *agent, struct server server, struct pool pool)
{
    return rig_prepare(agent, server.peer, GDA_AGENT_READ, pool_span(pool, 0, POOL), server.pool);
}

static void lose_a_server(int signal, gda_status wanted, const char *words)
{
    gda_agent *agent = rig_agent("client", TIMEOUT);
    struct pool pools[] = {pool_make(POOL, true), pool_make(POOL, true)};
    struct server lost = start_server(agent, signal == SIGSTOP),
                  healthy = start_server(agent, signal != SIGSTOP);

    for (int i = 0; i < 2; i++)
        MUST(gda_agent_register(agent, pools[i].base, POOL, rig_gpu, 0));
    MUST(rig_run(read_from(agent, lost, pools[0]), NULL));
    CU_ASSERT(pool_holds(pools[0], 0, POOL, 1));
    kill(lost.pid, SIGSTOP);
    rig_await_stop(lost.pid);
    /* The NIC model stops with its process, and then holds up all who send to it. */
    gda_agent_request *request = rig_path == GDA_PATH_VERBS
                                     ? rig_prepare(agent, lost.peer, GDA_AGENT_READ,
                                                   (gda_agent_span){0}, (gda_agent_span){0})
                                     : read_from(agent, lost, pools[0]);
    /* Without a notification, a kernel's copy needs nothing of the peer. */
    if (copies_by_kernel()) {
        pool_fill(pools[0], 0, POOL, 0);
        MUST(rig_run(read_from(agent, lost, pools[0]), NULL));
        CU_ASSERT(pool_holds(pools[0], 0, POOL, 1));
    }
    MUST(gda_agent_post(request, copies_by_kernel() ? "" : NULL, 0));
    FAILS(gda_agent_post(request, NULL, 0), GDA_ERR_INVALID, "still running");
    MUST(rig_run(read_from(agent, healthy, pools[1]), NULL));
    CU_ASSERT_EQUAL(gda_agent_test(request), GDA_PENDING);
    kill(lost.pid, signal);
    FAILS(gda_agent_wait(request, PATIENCE), wanted, words);
    gda_agent_event *left = rig_await(agent, GDA_EVENT_LEFT);
    CU_ASSERT(left->peer == lost.peer && left->status == wanted);
    gda_agent_event_free(left);

    pool_fill(pools[0], 0, POOL, 2);
    kill(lost.pid, SIGCONT);
    CU_ASSERT_EQUAL(rig_reap(lost.pid), signal == SIGKILL ? 128 + SIGKILL : 0);
    MUST(rig_run(read_from(agent, healthy, pools[1]), NULL));
    CU_ASSERT(pool_holds(pools[0], 0, POOL, 2) && pool_holds(pools[1], 0, POOL, 1));
    gda_agent_destroy(agent);
    CU_ASSERT_EQUAL(rig_reap(healthy.pid), 0);
    pool_free(pools[0]);
    pool_free(pools[1]);
}

/* The agent's thread has not seen the end of the connection yet. */
static void a_write_to_a_peer_that_has_just_died_fails(void)
{
    gda_agent *agent = rig_agent("client", PATIENCE);
    struct pool pool = pool_make(POOL, true);
    struct server server = start_server(agent, false);
    gda_agent_request *request =
        rig_prepare(agent, server.peer, GDA_AGENT_WRITE, pool_span(pool, 0, POOL), server.pool);

    MUST(gda_agent_register(agent, pool.base, POOL, rig_gpu, 0));
    MUST(gda_agent_post(request, NULL, 0));
    MUST(gda_agent_wait(request, PATIENCE));
    __atomic_store_n(&pauses, true, __ATOMIC_RELAXED);
    kill(server.pid, SIGKILL);
    rig_reap(server.pid);
    gda_agent_post(request, NULL, 0);
    CU_ASSERT(gda_agent_wait(request, 50 * GDA_MILLISECOND) != GDA_OK);
    __atomic_store_n(&pauses, false, __ATOMIC_RELAXED);
    CU_ASSERT(gda_agent_wait(request, PATIENCE) > GDA_PENDING);
    gda_agent_destroy(agent);
    pool_free(pool);
}

static void a_killed_peer_fails_only_its_own_requests(void)
{
    lose_a_server(SIGKILL, GDA_ERR_ABORTED, "peer 'server'");
}

static void a_stopped_peer_fails_only_its_own_requests_by_the_deadline(void)
{
    lose_a_server(SIGSTOP, GDA_ERR_TIMEOUT, "has not answered for 3 s");
}

/* Returns once it has written all once, and has stopped. */
static pid_t start_writer(gda_agent *agent, struct pool pool)
{
    MUST(gda_agent_register(agent, pool.base, POOL, pool.gpu, GDA_PEERS_WRITE));
    pid_t writer = rig_spawn(gda_agent_port(agent), STOPS_IN_A_WRITE, (uintptr_t)pool.base, 0);
    gda_agent_event_free(rig_await(agent, GDA_EVENT_NOTIFIED));
    rig_await_stop(writer);
    CU_ASSERT(pool_holds(pool, 0, POOL, 1));
    return writer;
}

static void lose_a_writer(int signal, struct pool pool)
{
    gda_agent *agent = rig_agent("owner", TIMEOUT);
    pid_t writer = start_writer(agent, pool);

    kill(writer, signal);
    MUST(gda_agent_deregister(agent, pool.base));
    pool_fill(pool, 0, POOL, 2);
    kill(writer, SIGCONT);
    int status = rig_reap(writer);
    CU_ASSERT(signal == SIGKILL ? status == 128 + SIGKILL
                                : status == GDA_ERR_ABORTED || status == GDA_ERR_INVALID);
    CU_ASSERT(pool_holds(pool, 0, POOL, 2));
    gda_agent_event *event = rig_await(agent, GDA_EVENT_FAILED);
    CU_ASSERT(event->status != GDA_OK && strcmp(event->data, "second") == 0);
    gda_agent_event_free(event);
    gda_agent_destroy(agent);
    pool_free(pool);
}

static void the_target_learns_which_write_a_killed_peer_left(void)
{
    lose_a_writer(SIGKILL, pool_make(POOL, false));
}

static void a_stopped_peer_that_continues_cannot_touch_withdrawn_memory(void)
{
    lose_a_writer(SIGSTOP, pool_make(POOL, false));
}

/* This agent has no GPU until it needs the server's. */
static void host_memory_is_filled_from_a_peer_of_either_kind(void)
{
    struct pool host = {calloc(1, POOL), POOL, .gpu = -1};
    gda_agent *agent = rig_agent("client", PATIENCE);
    struct server server = start_server(agent, true);

    MUST(gda_agent_register(agent, host.base, POOL, -1, 0));
    MUST(rig_run(read_from(agent, server, host), NULL));
    CU_ASSERT(pool_holds(host, 0, POOL, 1));
    gda_agent_destroy(agent);
    CU_ASSERT_EQUAL(rig_reap(server.pid), 0);
    pool_free(host);
}

static void a_stopped_gpu_writer_cannot_touch_withdrawn_host_memory(void)
{
    if (copies_by_kernel())
        lose_a_writer(SIGSTOP, (struct pool){calloc(1, POOL), POOL, .gpu = -1});
    else
        puts("skipped");
}

/* Over a socket, withdrawing does not wait for the peer, which continues with what it had begun. */
static void a_stopped_peer_cannot_touch_a_later_registration_of_the_addresses(void)
{
    if (rig_path != GDA_PATH_TCP) {
        puts("skipped");
        return;
    }
    gda_agent *agent = rig_agent("owner", PATIENCE);
    struct pool pool = pool_make(POOL, false);
    pid_t writer = start_writer(agent, pool);

    for (bool begun = false; !begun; gda_sleep(GDA_MILLISECOND)) {
        pthread_mutex_lock(&agent->lock);
        begun = TAILQ_FIRST(&agent->peers)->arriving_count;
        pthread_mutex_unlock(&agent->lock);
    }
    MUST(gda_agent_deregister(agent, pool.base));
    pool_fill(pool, 0, POOL, 2);
    MUST(gda_agent_register(agent, pool.base, POOL, rig_gpu, GDA_PEERS_WRITE));
    kill(writer, SIGCONT);
    CU_ASSERT_EQUAL(rig_reap(writer), GDA_ERR_INVALID);
    CU_ASSERT(pool_holds(pool, 0, POOL, 2));
    gda_agent_destroy(agent);
    pool_free(pool);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(a_write_to_a_peer_that_has_just_died_fails),
        TEST(a_killed_peer_fails_only_its_own_requests),
        TEST(a_stopped_peer_fails_only_its_own_requests_by_the_deadline),
        TEST(the_target_learns_which_write_a_killed_peer_left),
        TEST(a_stopped_peer_that_continues_cannot_touch_withdrawn_memory),
        TEST(host_memory_is_filled_from_a_peer_of_either_kind),
        TEST(a_stopped_gpu_writer_cannot_touch_withdrawn_host_memory),
        TEST(a_stopped_peer_cannot_touch_a_later_registration_of_the_addresses),
    };
    uint64_t numbers[4];
    bool is_peer = rig_is_peer(argc, argv, numbers);

    rig_open(argv);
    if (is_peer)
        return be_peer((unsigned)numbers[0], (enum role)numbers[1], numbers[2]);
    int status = SUITE_RUN(argc - 2, argv + 2, tests);
    rig_close();
    return status;
}
