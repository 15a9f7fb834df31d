/* The calls of transfer agents, between agents of one process. usage: MEMORY PATH [CASE...] */
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <gdactl/agent_trigger.h>

#include "dataplane/agent/agent.h"
#include "dataplane/base/system.h"
#include "tests/agent/rig.h"

#define PAGES 320U
#define POOL (PAGES * PAGE)

/* `a` has connected to `b`, and each has registered a pool. */
struct pair {
    gda_agent *a, *b;
    gda_peer_id to_b, to_a;
    struct pool ours, theirs;
};

static struct pair pair_open(unsigned access)
{
    struct pair pair = {rig_agent("a", PATIENCE), rig_agent("b", PATIENCE),
                        .ours = pool_make(POOL, true), pool_make(POOL, false)};

    MUST(gda_agent_register(pair.a, pair.ours.base, POOL, rig_gpu, BOTH));
    pair.to_b = rig_connect(pair.a, pair.b);
    MUST(gda_agent_register(pair.b, pair.theirs.base, POOL, rig_gpu, access));
    gda_agent_event *joined = rig_await(pair.b, GDA_EVENT_JOINED);
    CU_ASSERT_STRING_EQUAL(joined->name, "a");
    pair.to_a = joined->peer;
    gda_agent_event_free(joined);
    return pair;
}

static void pair_close(struct pair pair)
{
    gda_agent_destroy(pair.a);
    gda_agent_destroy(pair.b);
    pool_free(pair.ours);
    pool_free(pair.theirs);
}

static gda_agent_request *pages(struct pair pair, unsigned flags, size_t first, size_t count)
{
    return rig_prepare(pair.a, pair.to_b, flags, pool_span(pair.ours, first * PAGE, count * PAGE),
                       pool_span(pair.theirs, first * PAGE, count * PAGE));
}

static gda_agent_peer query(gda_agent *agent, gda_peer_id peer)
{
    gda_agent_peer info = {.struct_size = sizeof info};

    MUST(gda_agent_query(agent, peer, &info));
    return info;
}

static void chosen_pages_arrive_before_their_notification(void)
{
    struct pair pair = pair_open(BOTH);
    gda_agent_span ours[PAGES], theirs[PAGES];
    uint32_t from[PAGES], to[PAGES];
    gda_agent_request *request;

    for (uint32_t i = 0; i < PAGES; i++) {
        ours[i] = pool_span(pair.ours, i * PAGE, PAGE);
        theirs[i] = pool_span(pair.theirs, i * PAGE, PAGE);
        from[i] = i * 7 % PAGES;
        to[i] = i * 11 % PAGES;
    }
    MUST(gda_agent_prepare(pair.a, pair.to_b, GDA_AGENT_WRITE,
                           &(gda_agent_list){ours, PAGES, from, PAGES - 1},
                           &(gda_agent_list){theirs, PAGES, to, PAGES - 1}, &request));
    for (uint64_t round = 1; round <= 2; round++) {
        for (uint32_t i = 0; i < PAGES; i++)
            pool_fill(pair.ours, from[i] * PAGE, PAGE, round * PAGES + i);
        MUST(gda_agent_post(request, &round, sizeof round));
        gda_agent_event *event = rig_await(pair.b, GDA_EVENT_NOTIFIED);
        for (uint32_t i = PAGES; i-- > 0;)
            CU_ASSERT(
                pool_holds(pair.theirs, to[i] * PAGE, PAGE, i < PAGES - 1 ? round * PAGES + i : 0));
        CU_ASSERT(event->peer == pair.to_a && event->bytes == sizeof round &&
                  memcmp(event->data, &round, sizeof round) == 0);
        gda_agent_event_free(event);
        MUST(gda_agent_wait(request, PATIENCE));
    }
    gda_agent_peer info = query(pair.a, pair.to_b);
    CU_ASSERT(info.path == rig_path && strcmp(info.name, "b") == 0);
    CU_ASSERT_EQUAL(rig_path == GDA_PATH_MAPPED  ? info.mapped_bytes
                    : rig_path == GDA_PATH_VERBS ? info.verbs_bytes
                                                 : info.tcp_bytes,
                    2 * (PAGES - 1) * PAGE);
    pair_close(pair);
}

/* As if the agent had been given three interfaces. */
static void a_request_spreads_over_all_sockets_or_nics(void)
{
    struct pair pair = pair_open(BOTH);
    unsigned channels = rig_path == GDA_PATH_TCP ? 3 : rig_path == GDA_PATH_VERBS ? 2 : 1;

    pair.a->contact.stripes = 3;
    pair.to_b = rig_connect(pair.a, pair.b);
    pool_fill(pair.ours, 0, POOL, 1);
    MUST(rig_run(pages(pair, GDA_AGENT_WRITE, 0, PAGES), "all"));
    gda_agent_event *event = rig_await(pair.b, GDA_EVENT_NOTIFIED);
    CU_ASSERT(pool_holds(pair.theirs, 0, POOL, 1));
    CU_ASSERT(query(pair.a, pair.to_b).channels == channels &&
              query(pair.b, event->peer).channels == channels);
    gda_agent_event_free(event);
    pthread_mutex_lock(&pair.a->lock);
    for (unsigned i = 0; rig_path == GDA_PATH_TCP && i < channels; i++)
        CU_ASSERT(TAILQ_FIRST(&pair.a->peers)->streams[i].sent > 0);
    pthread_mutex_unlock(&pair.a->lock);
    pair_close(pair);
}

static void either_end_moves_any_length_at_any_alignment(void)
{
    static const size_t lengths[] = {1, 15, 4097, (1 << 20) - 1, (2 << 20) + 5};
    struct pair pair = pair_open(BOTH);

    for (size_t i = 0; i < sizeof lengths / sizeof *lengths; i++) {
        size_t bytes = lengths[i], here = 2 * i + 1, there = i;
        pool_fill(pair.ours, here, bytes, 1);
        pool_fill(pair.ours, here + bytes, 64, 2);
        pool_fill(pair.theirs, there + bytes, 64, 3);
        MUST(rig_run(rig_prepare(pair.b, pair.to_a, GDA_AGENT_READ,
                                 pool_span(pair.theirs, there, bytes),
                                 pool_span(pair.ours, here, bytes)),
                     NULL));
        CU_ASSERT(pool_holds(pair.theirs, there, bytes, 1));
        CU_ASSERT(pool_holds(pair.theirs, there + bytes, 64, 3));
        pool_fill(pair.theirs, there, bytes, 4);
        MUST(rig_run(rig_prepare(pair.b, pair.to_a, GDA_AGENT_WRITE,
                                 pool_span(pair.theirs, there, bytes),
                                 pool_span(pair.ours, here, bytes)),
                     "written"));
        gda_agent_event_free(rig_await(pair.a, GDA_EVENT_NOTIFIED));
        CU_ASSERT(pool_holds(pair.ours, here, bytes, 4));
        CU_ASSERT(pool_holds(pair.ours, here + bytes, 64, 2));
    }
    pair_close(pair);
}

/* With a GPU on one host, its entries take three routes, and none of them is a socket. */
static void a_list_may_mix_registrations_and_kinds_of_memory(void)
{
    struct pool host = {calloc(2, PAGE), 2 * PAGE, .gpu = -1}, gpu = pool_make(2 * PAGE, true);
    struct pool into_host = {calloc(2, PAGE), 2 * PAGE, .gpu = -1},
                into_gpu = pool_make(2 * PAGE, true);
    gda_agent_options options = rig_options("a", PATIENCE);
    gda_agent *agent;
    gda_agent_request *request;

    MUST(gda_agent_create(&options, &agent));
    struct pool all[] = {host, gpu, into_host, into_gpu};
    gda_agent_span from[4], to[4];
    for (size_t i = 0; i < 4; i++) {
        MUST(gda_agent_register(agent, all[i].base, all[i].bytes, all[i].gpu, BOTH));
        from[i] = pool_span(all[i % 2], i / 2 * PAGE, PAGE);
        to[i] = pool_span(all[2 + i / 2], i % 2 * PAGE, PAGE);
        pool_fill(all[i % 2], i / 2 * PAGE, PAGE, i + 1);
    }
    MUST(gda_agent_prepare(agent, rig_connect(agent, agent), GDA_AGENT_WRITE,
                           &(gda_agent_list){from, .count = 4}, &(gda_agent_list){to, .count = 4},
                           &request));
    MUST(rig_run(request, NULL));
    gda_agent_destroy(agent);
    for (size_t i = 0; i < 4; i++)
        CU_ASSERT(pool_holds(all[2 + i / 2], i % 2 * PAGE, PAGE, i + 1));
    for (size_t i = 0; i < 4; i++)
        pool_free(all[i]);
}

static void host_memory_that_no_gpu_takes_goes_by_a_socket_and_says_so(void)
{
    if (rig_gpu < 0 || rig_path != GDA_PATH_MAPPED) {
        puts("skipped");
        return;
    }
    struct pool host = {calloc(2, POOL), 2 * POOL, .gpu = -1}, gpu = pool_make(2 * POOL, true);
    gda_agent_options options = rig_options("a", PATIENCE);
    gda_agent *agents[2];

    options.paths |= GDA_PATH_TCP;
    for (int i = 0; i < 2; i++)
        MUST(gda_agent_create(&options, &agents[i]));
    MUST(gda_agent_register(agents[0], gpu.base, gpu.bytes, rig_gpu, 0));
    MUST(gda_agent_register(agents[1], host.base, host.bytes, -1, BOTH));
    struct agent_region *region = agents[0]->by_address.sorted->item;
    *region->record.bus_id = '?'; /* a GPU that is hidden from the other */
    gda_peer_id peer = rig_connect(agents[0], agents[1]);
    pool_fill(gpu, 0, gpu.bytes, 1);
    MUST(rig_run(rig_prepare(agents[0], peer, GDA_AGENT_WRITE, pool_span(gpu, 0, gpu.bytes),
                             pool_span(host, 0, host.bytes)),
                 "written"));
    gda_agent_event_free(rig_await(agents[1], GDA_EVENT_NOTIFIED));
    gda_agent_peer info = query(agents[0], peer);
    CU_ASSERT(pool_holds(host, 0, host.bytes, 1));
    CU_ASSERT(info.tcp_bytes == gpu.bytes && !info.mapped_bytes);
    CU_ASSERT(strstr(info.passed_over, "cannot pin memory for GPU ?") != NULL);
    for (int i = 0; i < 2; i++)
        gda_agent_destroy(agents[i]);
    pool_free(host);
    pool_free(gpu);
}

/* As if others' kernels were running in all of them. */
static void hold_slots(gda_agent *agent, bool held)
{
    pthread_mutex_lock(&agent->lock);
    for (unsigned i = 0; i < AGENT_DEPTH; i++)
        agent->gpu->slots[i].launched = held ? UINT64_MAX : 0;
    pthread_mutex_unlock(&agent->lock);
}

static void a_request_does_not_go_on_into_a_later_registration(void)
{
    if (rig_gpu < 0 || rig_path != GDA_PATH_MAPPED) {
        puts("skipped");
        return;
    }
    struct pair pair = pair_open(BOTH);
    gda_agent_request *request = pages(pair, GDA_AGENT_READ, 0, 1);

    MUST(rig_run(pages(pair, GDA_AGENT_READ, 0, 1), NULL));
    pool_fill(pair.theirs, 0, PAGE, 1);
    hold_slots(pair.a, true);
    MUST(gda_agent_post(request, NULL, 0));
    pthread_mutex_lock(&pair.a->lock);
    request->announced = UINT64_MAX; /* so that it does not look at the addresses meanwhile */
    pthread_mutex_unlock(&pair.a->lock);
    MUST(gda_agent_deregister(pair.a, pair.ours.base));
    MUST(gda_agent_register(pair.a, pair.ours.base, POOL, rig_gpu, 0));
    hold_slots(pair.a, false);
    pthread_mutex_lock(&pair.a->lock);
    request->announced = 0;
    pthread_mutex_unlock(&pair.a->lock);
    FAILS(gda_agent_wait(request, PATIENCE), GDA_ERR_INVALID, "'a' has no registration");
    CU_ASSERT(pool_holds(pair.ours, 0, PAGE, 0));
    pair_close(pair);
}

static void the_target_learns_of_a_quiet_request_that_was_cut_off(void)
{
    if (rig_gpu < 0 || rig_path != GDA_PATH_MAPPED) {
        puts("skipped");
        return;
    }
    struct pair pair = pair_open(BOTH);
    gda_agent_request *request = pages(pair, GDA_AGENT_WRITE, 0, 1);
    gda_agent_event *event;

    MUST(rig_run(pages(pair, GDA_AGENT_WRITE, 0, 1), NULL));
    hold_slots(pair.a, true);
    MUST(gda_agent_post(request, NULL, 0));
    gda_agent_disconnect(pair.b, pair.to_a);
    FAILS(gda_agent_wait(request, PATIENCE), GDA_ERR_ABORTED, "disconnected");
    for (int i = 0; i < 2; i++) {
        MUST(gda_agent_next_event(pair.b, 0, &event));
        CU_ASSERT_EQUAL(event->kind, i ? GDA_EVENT_LEFT : GDA_EVENT_FAILED);
        gda_agent_event_free(event);
    }
    pair_close(pair);
}

static bool forbids_reading; /* atomic */

/* As Yama would. */
__attribute__((visibility("default"))) ssize_t process_vm_readv(pid_t pid, const struct iovec *lvec,
                                                                unsigned long liovcnt,
                                                                const struct iovec *rvec,
                                                                unsigned long riovcnt,
                                                                unsigned long flags)
{
    errno = EPERM;
    return __atomic_load_n(&forbids_reading, __ATOMIC_RELAXED)
               ? -1
               : syscall(SYS_process_vm_readv, pid, lvec, liovcnt, rvec, riovcnt, flags);
}

static void a_process_that_may_not_be_read_takes_a_socket_and_says_so(void)
{
    static char words[2][8] = {"", "secret"};
    gda_agent_options options = rig_options("a", PATIENCE);
    gda_agent *agent;

    __atomic_store_n(&forbids_reading, true, __ATOMIC_RELAXED);
    for (int with_tcp = 0; with_tcp < 2; with_tcp++) {
        options.paths = GDA_PATH_MAPPED | (with_tcp ? GDA_PATH_TCP : 0);
        MUST(gda_agent_create(&options, &agent));
        MUST(gda_agent_register(agent, words, sizeof words, -1, BOTH));
        gda_peer_id peer = rig_connect(agent, agent);
        gda_status status = rig_run(rig_prepare(agent, peer, GDA_AGENT_READ,
                                                (gda_agent_span){(uintptr_t)words[0], 8},
                                                (gda_agent_span){(uintptr_t)words[1], 8}),
                                    NULL);
        CU_ASSERT(with_tcp ? status == GDA_OK
                           : rig_failed_as(status, GDA_ERR_UNREACHABLE, "ptrace_scope"));
        gda_agent_peer info = query(agent, peer);
        CU_ASSERT(info.tcp_bytes == (with_tcp ? 8 : 0) && strstr(info.passed_over, "ptrace_scope"));
        gda_agent_destroy(agent);
        CU_ASSERT_STRING_EQUAL(words[0], with_tcp ? "secret" : "");
    }
    __atomic_store_n(&forbids_reading, false, __ATOMIC_RELAXED);
}

static void notifications_hold_from_nothing_to_64_kib(void)
{
    static char text[GDA_MAX_NOTIFICATION + 1];
    struct pair pair = pair_open(0);

    for (size_t i = 0; i < sizeof text; i++)
        text[i] = (char)(i % 251);
    for (size_t bytes = 0; bytes <= GDA_MAX_NOTIFICATION; bytes += GDA_MAX_NOTIFICATION) {
        MUST(gda_agent_notify(pair.b, pair.to_a, text, bytes));
        gda_agent_event *event = rig_await(pair.a, GDA_EVENT_NOTIFIED);
        CU_ASSERT(event->bytes == bytes && memcmp(event->data, text, bytes) == 0);
        CU_ASSERT_STRING_EQUAL(event->name, "b");
        gda_agent_event_free(event);
    }
    FAILS(gda_agent_notify(pair.b, pair.to_a, text, sizeof text), GDA_ERR_INVALID, "65536");

    gda_status status = GDA_OK;
    for (int sent = 0; status == GDA_OK && sent < 1100; sent++)
        status = gda_agent_notify(pair.b, pair.to_a, text, GDA_MAX_NOTIFICATION);
    FAILS(status, GDA_ERR_NO_MEMORY, "too many events unread");
    gda_agent_event_free(rig_await(pair.a, GDA_EVENT_NOTIFIED));
    CU_ASSERT_EQUAL(gda_agent_notify(pair.b, pair.to_a, text, 1), GDA_OK);
    pair_close(pair);
}

static void many_requests_are_waited_for_in_any_order_or_watched(void)
{
    struct pair pair = pair_open(BOTH);
    struct pollfd watched = {gda_agent_descriptor(pair.a), POLLIN, 0};
    gda_agent_request *requests[PAGES];
    gda_agent_event *event;
    unsigned finished = 0;

    pool_fill(pair.theirs, 0, POOL, 5);
    CU_ASSERT_EQUAL(poll(&watched, 1, 0), 0);
    for (unsigned i = 0; i < PAGES; i++) {
        requests[i] = pages(pair, i % 2 ? GDA_AGENT_WATCH : GDA_AGENT_READ, i, 1);
        FAILS(gda_agent_test(requests[i]), GDA_ERR_INVALID, "not been posted");
        MUST(gda_agent_post(requests[i], NULL, 0));
    }
    CU_ASSERT_EQUAL(poll(&watched, 1, 60000), 1);
    for (unsigned i = PAGES; i-- > 0;)
        MUST(gda_agent_wait(requests[i], PATIENCE));
    CU_ASSERT(pool_holds(pair.ours, 0, POOL, 5));
    gda_agent_release(requests[1]); /* and its event with it */
    for (; gda_agent_next_event(pair.a, 0, &event) == GDA_OK; gda_agent_event_free(event))
        finished += event->kind == GDA_EVENT_FINISHED && gda_agent_test(event->request) == GDA_OK;
    CU_ASSERT_EQUAL(finished, PAGES / 2 - 1);
    CU_ASSERT_EQUAL(poll(&watched, 1, 0), 0);
    pair_close(pair);
}

struct poster {
    struct pair pair;
    pthread_t thread;
    uint64_t number, rounds, wrong; /* the second is atomic */
    gda_status status;
};

/* Until the peer has gone. Odd ones poll, and have their pages in host memory. */
static void *post_and_check(void *argument)
{
    struct poster *poster = argument;
    struct pair pair = poster->pair;
    uint64_t state = poster->number, at = poster->number * PAGE;
    struct pool host = {calloc(1, at + PAGE), at + PAGE, .gpu = -1};

    MUST(gda_agent_register(pair.a, host.base, host.bytes, -1, 0));
    pair.ours = poster->number % 2 ? host : pair.ours;
    gda_agent_request *request = pages(pair, GDA_AGENT_WRITE, poster->number, 1);
    for (uint64_t seed = 1; poster->status == GDA_OK; seed++) {
        pool_fill(pair.ours, at, PAGE, seed);
        gda_agent_post(request, rig_random(&state) % 3 ? NULL : "", 0);
        while ((poster->status = gda_agent_wait(request, poster->number % 2 ? 0 : PATIENCE)) ==
               GDA_PENDING)
            sched_yield();
        poster->wrong += poster->status == GDA_OK && !pool_holds(pair.theirs, at, PAGE, seed);
        __atomic_store_n(&poster->rounds, seed, __ATOMIC_RELAXED);
    }
    MUST(gda_agent_deregister(pair.a, host.base));
    pool_free(host);
    return NULL;
}

static void threads_post_at_once_while_memory_and_then_the_peer_go(void)
{
    struct pair pair = pair_open(BOTH);
    struct poster posters[AGENT_DEPTH + 2];
    static char spare;

    for (unsigned i = 0; i < AGENT_DEPTH + 2; i++) {
        posters[i] = (struct poster){pair, .number = i};
        pthread_create(&posters[i].thread, NULL, post_and_check, posters + i);
    }
    uint64_t deadline = gda_deadline(PATIENCE);
    for (unsigned i = 0; i < AGENT_DEPTH + 2; i++) {
        while (__atomic_load_n(&posters[i].rounds, __ATOMIC_RELAXED) < 20 && gda_now() < deadline) {
            MUST(gda_agent_register(pair.a, &spare, 1, -1, 0));
            gda_sleep(GDA_MILLISECOND);
            MUST(gda_agent_deregister(pair.a, &spare));
        }
    }
    gda_agent_disconnect(pair.b, pair.to_a);
    for (struct poster *each = posters; each < posters + AGENT_DEPTH + 2; each++) {
        pthread_join(each->thread, NULL);
        CU_ASSERT(each->rounds >= 20 && !each->wrong);
        CU_ASSERT(each->status == GDA_ERR_ABORTED || each->status == GDA_ERR_UNREACHABLE);
    }
    pair_close(pair);
}

static gda_status post_as_kernel(uint64_t *trigger)
{
    gda_trigger_post(gda_thread(), trigger);
    while (gda_trigger_test(trigger) == GDA_PENDING)
        gda_sleep(100 * GDA_MICROSECOND);
    return gda_trigger_test(trigger);
}

static void a_kernel_posts_an_armed_request(void)
{
    struct pair pair = pair_open(BOTH);
    gda_agent_request *request = pages(pair, GDA_AGENT_WRITE, 0, 4);
    uint64_t *trigger; /* pinned memory has one address for the CPU and the GPU */

    MUST(gda_agent_arm(request, "layer", 6, &trigger));
    FAILS(gda_agent_post(request, NULL, 0), GDA_ERR_INVALID, "armed");
    for (uint64_t round = 1; round <= 3; round++) {
        if (round == 3)
            gda_agent_disconnect(pair.a, pair.to_b);
        pool_fill(pair.ours, 0, 4 * PAGE, round);
        CU_ASSERT_EQUAL(post_as_kernel(trigger), round < 3 ? GDA_OK : GDA_ERR_UNREACHABLE);
        if (round < 3)
            gda_agent_event_free(rig_await(pair.b, GDA_EVENT_NOTIFIED));
        CU_ASSERT(pool_holds(pair.theirs, 0, 4 * PAGE, round < 3 ? round : 2));
    }
    pair_close(pair);
}

/* The list is longer than the queues, and has inline writes. A withdrawal costs one post by verbs.
 */
static void a_kernel_submits_its_list_to_the_nics_itself(void)
{
    enum {
        SPANS = 3000,
        STRIDE = 64,
        BYTES = SPANS * STRIDE
    };
    static gda_agent_span ours[SPANS], theirs[SPANS];
    static char spare;
    uint64_t *triggers[2];

    if (rig_gpu >= 0 || rig_path != GDA_PATH_VERBS) { /* this thread is the kernel */
        puts("skipped");
        return;
    }
    rig_path = GDA_PATH_DIRECT;
    struct pair pair = pair_open(BOTH);
    rig_path = GDA_PATH_VERBS;
    for (size_t i = 0, at = 0; i < SPANS; at += ours[i++].bytes) {
        ours[i] = pool_span(pair.ours, at, i % 2 ? 2 * STRIDE - 5 : 5);
        theirs[i] = pool_span(pair.theirs, PAGE + at, ours[i].bytes);
    }
    gda_agent_list lists[] = {{ours, .count = SPANS}, {theirs, .count = SPANS}};
    gda_agent_request *write, *read;
    MUST(gda_agent_prepare(pair.a, pair.to_b, GDA_AGENT_WRITE, lists, lists + 1, &write));
    MUST(gda_agent_prepare(pair.b, pair.to_a, GDA_AGENT_READ, lists + 1, lists, &read));
    MUST(gda_agent_arm(write, "layer", 6, &triggers[0]));
    MUST(gda_agent_arm(read, "layer", 6, &triggers[1]));
    MUST(gda_agent_register(pair.b, &spare, 1, -1, 0));
    for (uint64_t round = 0; round < 6; round++) {
        if (round == 3)
            MUST(gda_agent_deregister(pair.b, &spare));
        pool_fill(pair.ours, 0, BYTES, round + 1);
        CU_ASSERT_EQUAL(post_as_kernel(triggers[round % 2]), GDA_OK);
        gda_agent_event_free(rig_await(round % 2 ? pair.a : pair.b, GDA_EVENT_NOTIFIED));
        CU_ASSERT(pool_holds(pair.theirs, PAGE, BYTES, round + 1));
    }
    gda_agent_peer at_a = query(pair.a, pair.to_b), at_b = query(pair.b, pair.to_a);
    CU_ASSERT(at_a.direct_bytes == 3 * BYTES && !at_a.verbs_bytes);
    CU_ASSERT(at_b.direct_bytes == 2 * BYTES && at_b.verbs_bytes == BYTES);

    pool_fill(pair.ours, 0, BYTES, 8);
    gda_trigger_post(gda_thread(), triggers[1]);
    gda_agent_release(read);
    CU_ASSERT(pool_holds(pair.theirs, PAGE, BYTES, 8));

    /* As a kernel that had read the word just before the withdrawal. */
    MUST(gda_agent_deregister(pair.b, pair.theirs.base));
    pool_fill(pair.ours, 0, BYTES, 7);
    CU_ASSERT_EQUAL(triggers[0][GDA_TRIGGER_READY], 0);
    triggers[0][GDA_TRIGGER_READY] = 4;
    CU_ASSERT_EQUAL(post_as_kernel(triggers[0]), GDA_ERR_ABORTED);
    CU_ASSERT(pool_holds(pair.theirs, PAGE, BYTES, 8));
    pair_close(pair);
}

static void a_bad_list_moves_nothing_and_both_ends_learn(void)
{
    struct pair pair = pair_open(GDA_PEERS_READ);
    gda_agent_span ours = pool_span(pair.ours, 0, PAGE), theirs = pool_span(pair.theirs, 0, PAGE);
    const struct {
        unsigned flags;
        gda_agent_span local, remote;
        const char *words;
    } cases[] = {
        {GDA_AGENT_WRITE, ours, theirs, "'b' does not let peers write"},
        {GDA_AGENT_READ, ours, pool_span(pair.theirs, POOL - PAGE + 1, PAGE), "'b' has no reg"},
        {GDA_AGENT_READ, ours, {theirs.address - 1, PAGE}, "'b' has no reg"},
        {GDA_AGENT_READ, ours, {UINT64_MAX - 8, PAGE}, "'b' has no reg"},
        {GDA_AGENT_READ, pool_span(pair.ours, POOL - 1, PAGE), theirs, "'a' has no reg"},
        {GDA_AGENT_READ, {ours.address, -ours.address}, {theirs.address, -ours.address}, "'a' has"},
    };
    gda_agent_request *request;

    pool_fill(pair.ours, 0, POOL, 1);
    pool_fill(pair.theirs, 0, POOL, 2);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        MUST(gda_agent_prepare(
            pair.a, pair.to_b, cases[i].flags,
            &(gda_agent_list){(gda_agent_span[]){ours, cases[i].local}, .count = 2},
            &(gda_agent_list){(gda_agent_span[]){theirs, cases[i].remote}, .count = 2}, &request));
        FAILS(rig_run(request, "which"), GDA_ERR_INVALID, cases[i].words);
        gda_agent_event *event = rig_await(pair.b, GDA_EVENT_FAILED);
        CU_ASSERT(event->status == GDA_ERR_INVALID && strstr(event->cause, cases[i].words));
        CU_ASSERT_STRING_EQUAL(event->data, "which");
        gda_agent_event_free(event);
    }
    CU_ASSERT(pool_holds(pair.ours, 0, POOL, 1) && pool_holds(pair.theirs, 0, POOL, 2));
    MUST(rig_run(pages(pair, GDA_AGENT_READ, 0, PAGES), NULL));
    CU_ASSERT(pool_holds(pair.ours, 0, POOL, 2));

    gda_agent_list one = {&ours, .count = 1}, none = {0}, longer = {&cases[5].local, .count = 1};
    FAILS(gda_agent_prepare(pair.a, pair.to_b, 0, &one, &none, &request), GDA_ERR_INVALID,
          "has 1 entries");
    FAILS(gda_agent_prepare(pair.a, pair.to_b, 0, &one, &longer, &request), GDA_ERR_INVALID,
          "entry 0 pairs");
    FAILS(gda_agent_prepare(pair.a, pair.to_b, 0, &one,
                            &(gda_agent_list){&theirs, 1, &(uint32_t){1}, 1}, &request),
          GDA_ERR_INVALID, "remote span 1");
    FAILS(gda_agent_register(pair.a, pair.ours.base + 8, 8, rig_gpu, 0), GDA_ERR_INVALID,
          "overlap");
    FAILS(gda_agent_deregister(pair.a, pair.ours.base + 8), GDA_ERR_INVALID, "no registration");
    if (rig_gpu >= 0)
        FAILS(gda_agent_register(pair.a, &pair, 8, rig_gpu, 0), GDA_ERR_INVALID, "memory of GPU");
    pair_close(pair);
}

static void withdrawing_under_a_request_keeps_the_peer(void)
{
    struct pair pair = pair_open(BOTH);
    gda_agent_request *request = pages(pair, GDA_AGENT_WRITE, 0, PAGES);

    pool_fill(pair.ours, 0, POOL, 1);
    for (unsigned round = 0; round < 8; round++) {
        gda_agent *owner = round % 2 ? pair.a : pair.b;
        struct pool pool = round % 2 ? pair.ours : pair.theirs;
        MUST(gda_agent_post(request, NULL, 0));
        gda_sleep(round * 200 * GDA_MICROSECOND);
        MUST(gda_agent_deregister(owner, pool.base));
        pool_fill(pool, 0, POOL, 2 + round);
        gda_status status = gda_agent_wait(request, PATIENCE);
        CU_ASSERT(status == GDA_OK || status == GDA_ERR_INVALID);
        FAILS(rig_run(pages(pair, GDA_AGENT_WRITE, 0, 1), NULL), GDA_ERR_INVALID, "registration");
        CU_ASSERT(pool_holds(pool, 0, POOL, 2 + round));
        MUST(gda_agent_register(owner, pool.base, POOL, rig_gpu, BOTH));
        MUST(rig_run(pages(pair, GDA_AGENT_WRITE, 0, 1), NULL));
    }
    pair_close(pair);
}

static void a_request_that_is_posted_again_is_checked_again(void)
{
    struct pair pair = pair_open(BOTH);
    struct pool extra = pool_make(PAGE, true);
    gda_agent_span ours[] = {pool_span(pair.ours, 0, PAGE), pool_span(pair.ours, PAGE, PAGE)};
    gda_agent_span theirs[] = {pool_span(pair.theirs, 0, PAGE), pool_span(extra, 0, PAGE)};
    gda_agent_request *request;

    MUST(gda_agent_register(pair.b, extra.base, PAGE, rig_gpu, BOTH));
    MUST(gda_agent_prepare(pair.a, pair.to_b, GDA_AGENT_WRITE, &(gda_agent_list){ours, .count = 2},
                           &(gda_agent_list){theirs, .count = 2}, &request));
    MUST(gda_agent_post(request, NULL, 0));
    MUST(gda_agent_wait(request, PATIENCE));
    MUST(gda_agent_deregister(pair.b, extra.base));
    MUST(gda_agent_notify(pair.b, pair.to_a, "withdrawn", 10));
    pool_fill(pair.ours, 0, PAGE, 1);
    FAILS(rig_run(request, NULL), GDA_ERR_INVALID, "'b' has no registration");
    CU_ASSERT(pool_holds(pair.theirs, 0, PAGE, 0));
    pair_close(pair);
    pool_free(extra);
}

static void either_end_can_leave_and_come_back(void)
{
    struct pair pair = pair_open(BOTH);

    for (int round = 0; round < 2; round++) {
        gda_agent_disconnect(round ? pair.a : pair.b, round ? pair.to_b : pair.to_a);
        for (int end = 0; end < 2; end++) {
            gda_agent_event *left = rig_await(end ? pair.a : pair.b, GDA_EVENT_LEFT);
            CU_ASSERT_EQUAL(left->status, GDA_OK);
            gda_agent_event_free(left);
        }
        FAILS(rig_run(pages(pair, GDA_AGENT_READ, 0, 1), NULL), GDA_ERR_UNREACHABLE, "has gone");
        MUST(gda_agent_connect(pair.a, "127.0.0.1", gda_agent_port(pair.b), &pair.to_b));
        MUST(rig_run(pages(pair, GDA_AGENT_READ, 0, 1), NULL));
    }
    pair_close(pair);
}

static void only_the_key_and_a_fresh_blob_get_in(void)
{
    gda_agent_options options = rig_options("keyless", PATIENCE);
    gda_agent *owner = rig_agent("owner", PATIENCE), *stranger;
    unsigned char blob[GDA_AGENT_BLOB], damaged[GDA_AGENT_BLOB];
    gda_agent_event *event;
    gda_peer_id peer;

    options.key = NULL;
    MUST(gda_agent_create(&options, &stranger));
    FAILS(gda_agent_connect(stranger, "127.0.0.1", gda_agent_port(owner), &peer),
          GDA_ERR_UNREACHABLE, "does not have this key");
    FAILS(gda_agent_connect(owner, "127.0.0.1", gda_agent_port(stranger), &peer),
          GDA_ERR_UNREACHABLE, "does not have this key");
    gda_agent_export(owner, blob);
    FAILS(gda_agent_import(stranger, blob, 100, &peer), GDA_ERR_INVALID, "this has 100");
    for (size_t at = 0; at < 352; at++) {
        memcpy(damaged, blob, sizeof blob);
        damaged[at] ^= 1U << at % 8;
        FAILS(gda_agent_import(stranger, damaged, sizeof blob, &peer), GDA_ERR_INVALID, "damaged");
    }
    CU_ASSERT_EQUAL(gda_agent_next_event(owner, 0, &event), GDA_PENDING);
    MUST(gda_agent_import(stranger, blob, sizeof blob, &peer));

    options = rig_options("owner", PATIENCE);
    options.port = gda_agent_port(owner);
    FAILS(gda_agent_create(&options, &(gda_agent *){0}), GDA_ERR_SYSTEM, "cannot listen");
    gda_agent_destroy(owner);
    MUST(gda_agent_create(&options, &owner));
    FAILS(gda_agent_import(stranger, blob, sizeof blob, &peer), GDA_ERR_UNREACHABLE,
          "another agent has its port");
    gda_agent_destroy(owner);
    gda_agent_destroy(stranger);
}

/* Writes past the library of `a`, as a peer with a fault might. */
static void send_raw(struct pair pair, gda_peer_id id, const void *bytes, size_t count)
{
    pthread_mutex_lock(&pair.a->lock);
    AGENT_EACH (struct agent_peer, peer, &pair.a->peers, link)
        if (peer->id == id)
            CU_ASSERT_EQUAL(send(peer->streams->fd, bytes, count, MSG_NOSIGNAL), (ssize_t)count);
    pthread_mutex_unlock(&pair.a->lock);
}

static void garbage_ends_only_its_own_connection(void)
{
    struct pair pair = pair_open(GDA_PEERS_READ);
    struct pool open = pool_make(PAGE, true);
    uint64_t state = 1;

    MUST(gda_agent_register(pair.b, open.base, PAGE / 2, rig_gpu, BOTH));
    for (unsigned round = 0; round < 100; round++) {
        struct {
            struct agent_header header;
            gda_agent_span span;
            uint64_t noise[8];
            struct agent_header end;
        } message = {{AGENT_PUT, .length = sizeof message.span}, .end.length = UINT32_MAX};
        message.span =
            round % 2 ? pool_span(open, PAGE / 2 - 63, 64) : pool_span(pair.theirs, 0, 64);
        for (int i = 0; i < 8; i++)
            message.noise[i] = ~rig_random(&state);
        if (round >= 2)
            message.header = (struct agent_header){
                (uint16_t)(round % (AGENT_BYE + 2)), round % 7 == 0 ? 3 : 0,
                (uint32_t)(rig_random(&state) % 6 * 16), message.span.address, rig_random(&state)};
        gda_peer_id peer = rig_connect(pair.a, pair.b);
        send_raw(pair, peer, &message, sizeof message);
        gda_agent_disconnect(pair.a, peer);
        gda_agent_event *left = rig_await(pair.b, GDA_EVENT_LEFT);
        CU_ASSERT(left->peer != pair.to_a && (round >= 2 || left->status == GDA_ERR_INVALID));
        gda_agent_event_free(left);
    }
    CU_ASSERT(pool_holds(pair.theirs, 0, PAGE, 0) && pool_holds(open, 0, PAGE, 0));
    MUST(rig_run(pages(pair, GDA_AGENT_READ, 0, 1), NULL));
    pair_close(pair);
    pool_free(open);
}

static void a_peer_that_asks_and_never_reads_is_given_up(void)
{
    struct pair pair = pair_open(GDA_PEERS_READ);
    struct {
        struct agent_header header;
        gda_agent_span span;
    } get = {{AGENT_GET, .length = sizeof get.span}, pool_span(pair.theirs, 0, AGENT_BATCH_BYTES)};

    pthread_mutex_lock(&pair.a->lock);
    for (int i = 0; i < 100; i++)
        send(TAILQ_FIRST(&pair.a->peers)->streams->fd, &get, sizeof get, MSG_NOSIGNAL);
    gda_agent_event *left = rig_await(pair.b, GDA_EVENT_LEFT);
    pthread_mutex_unlock(&pair.a->lock);
    CU_ASSERT_EQUAL(left->status, GDA_ERR_INVALID);
    gda_agent_event_free(left);
    pair_close(pair);
}

static long switches(void)
{
    struct rusage usage;

    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_nvcsw;
}

static void idle_peers_cost_no_thread_and_no_wake_up(void)
{
    if (rig_gpu >= 0 || rig_path == GDA_PATH_VERBS) { /* whose drivers have threads */
        puts("skipped");
        return;
    }
    struct pair pair = pair_open(BOTH);
    gda_sleep(100 * GDA_MILLISECOND);
    int threads = rig_count("/proc/self/task"), descriptors = rig_count("/proc/self/fd");

    for (int i = 0; i < 256; i++) {
        pair.to_b = rig_connect(pair.a, pair.b);
        MUST(rig_run(pages(pair, GDA_AGENT_READ, 0, 1), NULL));
    }
    for (uint64_t end = gda_deadline(PATIENCE);
         rig_count("/proc/self/task") > threads && gda_now() < end;)
        gda_sleep(GDA_MILLISECOND);
    long before = switches();
    gda_sleep(300 * GDA_MILLISECOND);
    CU_ASSERT(switches() - before < 12);
    CU_ASSERT(rig_count("/proc/self/task") <= threads);
    CU_ASSERT_EQUAL(rig_count("/proc/self/fd"), descriptors + 2 * 256);
    pair_close(pair);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(chosen_pages_arrive_before_their_notification),
        TEST(a_request_spreads_over_all_sockets_or_nics),
        TEST(either_end_moves_any_length_at_any_alignment),
        TEST(a_list_may_mix_registrations_and_kinds_of_memory),
        TEST(host_memory_that_no_gpu_takes_goes_by_a_socket_and_says_so),
        TEST(a_request_does_not_go_on_into_a_later_registration),
        TEST(the_target_learns_of_a_quiet_request_that_was_cut_off),
        TEST(a_process_that_may_not_be_read_takes_a_socket_and_says_so),
        TEST(notifications_hold_from_nothing_to_64_kib),
        TEST(many_requests_are_waited_for_in_any_order_or_watched),
        TEST(threads_post_at_once_while_memory_and_then_the_peer_go),
        TEST(a_kernel_posts_an_armed_request),
        TEST(a_kernel_submits_its_list_to_the_nics_itself),
        TEST(a_bad_list_moves_nothing_and_both_ends_learn),
        TEST(withdrawing_under_a_request_keeps_the_peer),
        TEST(a_request_that_is_posted_again_is_checked_again),
        TEST(either_end_can_leave_and_come_back),
        TEST(only_the_key_and_a_fresh_blob_get_in),
        TEST(garbage_ends_only_its_own_connection),
        TEST(a_peer_that_asks_and_never_reads_is_given_up),
        TEST(idle_peers_cost_no_thread_and_no_wake_up),
    };

    rig_open(argv);
    int status = SUITE_RUN(argc - 2, argv + 2, tests);
    rig_close();
    return status;
}
