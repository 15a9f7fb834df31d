/*
 * Peers join, and are killed, stopped or turned away at seeded moments, while pages go both ways.
 * One more peer is left alone, and must see no failure.
 *
 * usage: MEMORY PATH JOINS [SEED]
 */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/agent/rig.h"

#define SEATS 4U /* the first is the healthy peer's */
#define PAGES 16U
#define BYTES (PAGES * PAGE)
#define TIMEOUT (5 * GDA_SECOND)
#define WRONG_PAGE 3

/* A peer has written its pages, and wants the owner's in return. */
struct note {
    uint64_t seat, visit, seed, reply_to;
};

static struct seat {
    pthread_mutex_t lock;
    struct pool inbox;
    uint64_t visit; /* or 0 while the inbox is withdrawn */
    gda_peer_id peer;
    uint64_t rounds, state;
} seats[SEATS];

static gda_agent *owner;
static struct pool source;
static uint64_t joins, visits, wrong, healthy_failures, all_rounds; /* atomic but for the first */

static uint64_t count(uint64_t *counter, uint64_t more)
{
    return __atomic_add_fetch(counter, more, __ATOMIC_RELAXED);
}

/* Local page i goes with remote page i * 5, so that none are neighbours. */
static gda_agent_request *scattered(gda_agent *agent, gda_peer_id peer, unsigned flags,
                                    uint64_t local, uint64_t remote)
{
    gda_agent_span ours[PAGES], theirs[PAGES];
    gda_agent_request *request;

    for (uint64_t i = 0; i < PAGES; i++) {
        ours[i] = (gda_agent_span){local + i * PAGE, PAGE};
        theirs[i] = (gda_agent_span){remote + i * 5 % PAGES * PAGE, PAGE};
    }
    MUST(gda_agent_prepare(agent, peer, flags, &(gda_agent_list){ours, .count = PAGES},
                           &(gda_agent_list){theirs, .count = PAGES}, &request));
    return request;
}

static void fill(struct pool pool, uint64_t seed)
{
    for (uint64_t i = 0; i < PAGES; i++)
        pool_fill(pool, i * PAGE, PAGE, seed + i);
}

static bool arrived(struct pool pool, uint64_t seed)
{
    bool right = true;

    for (uint64_t i = 0; i < PAGES; i++)
        right &= pool_holds(pool, i * 5 % PAGES * PAGE, PAGE, seed + i);
    return right;
}

/* Returns false once something has failed. */
static bool play_round(gda_agent *agent, gda_peer_id peer, struct pool pool, uint64_t inbox,
                       const struct note *note)
{
    gda_agent_request *request =
        scattered(agent, peer, GDA_AGENT_WRITE, (uintptr_t)pool.base, inbox);
    gda_agent_event *event = NULL;

    fill(pool, note->seed);
    bool well = gda_agent_post(request, note, sizeof *note) == GDA_OK &&
                gda_agent_wait(request, PATIENCE) == GDA_OK &&
                gda_agent_next_event(agent, PATIENCE, &event) == GDA_OK &&
                event->kind == GDA_EVENT_NOTIFIED;
    gda_agent_release(request);
    if (well && !arrived(pool, 1))
        exit(WRONG_PAGE);
    uint64_t from = well ? *(const uint64_t *)event->data : 0;
    gda_agent_event_free(event);
    well = well && rig_run(rig_prepare(agent, peer, GDA_AGENT_READ, pool_span(pool, 0, PAGE),
                                       (gda_agent_span){from + 3 * PAGE, PAGE}),
                           NULL) == GDA_OK;
    if (well && !pool_holds(pool, 0, PAGE, 4))
        exit(WRONG_PAGE);
    return well;
}

static int be_peer(unsigned port, uint64_t seat, uint64_t visit, uint64_t inbox)
{
    gda_agent *agent = rig_agent(seat ? "visitor" : "healthy", PATIENCE);
    struct pool pool = pool_make(BYTES, visit % 2);
    struct note note = {seat, visit, visit << 20, (uintptr_t)pool.base};
    gda_peer_id peer;

    MUST(gda_agent_register(agent, pool.base, BYTES, rig_gpu, GDA_PEERS_WRITE));
    if (gda_agent_connect(agent, "127.0.0.1", port, &peer) == GDA_OK)
        for (; play_round(agent, peer, pool, inbox, &note); note.seed += PAGES)
            gda_sleep(seat ? 0 : 2 * GDA_MILLISECOND);
    gda_agent_destroy(agent);
    pool_free(pool);
    rig_close();
    return 0;
}

static void take_note(const gda_agent_event *event)
{
    struct note note;

    memcpy(&note, event->data, sizeof note);
    struct seat *seat = &seats[note.seat];
    pthread_mutex_lock(&seat->lock);
    if (seat->visit == note.visit) {
        count(&wrong, !arrived(seat->inbox, note.seed));
        seat->peer = event->peer;
        seat->rounds++;
        count(&all_rounds, 1);
    }
    pthread_mutex_unlock(&seat->lock);
    gda_agent_request *reply = scattered(owner, event->peer, GDA_AGENT_WRITE | GDA_AGENT_WATCH,
                                         (uintptr_t)source.base, note.reply_to);
    if (gda_agent_post(reply, &source.base, sizeof source.base) != GDA_OK)
        gda_agent_release(reply);
}

/* Until the healthy peer leaves. */
static void *take_events(void *unused)
{
    for (bool ended = false; !ended;) {
        gda_agent_event *event;
        MUST(gda_agent_next_event(owner, PATIENCE, &event));
        bool healthy = strcmp(event->name, "healthy") == 0;
        ended = healthy && event->kind == GDA_EVENT_LEFT;
        pthread_mutex_lock(&seats->lock);
        if (healthy && seats->visit && (event->status != GDA_OK || ended)) {
            fprintf(stderr, "the healthy peer: %s\n", event->cause);
            count(&healthy_failures, 1);
        }
        pthread_mutex_unlock(&seats->lock);
        if (event->kind == GDA_EVENT_NOTIFIED)
            take_note(event);
        gda_agent_release(event->request);
        gda_agent_event_free(event);
    }
    return unused;
}

static void set_visit(struct seat *seat, uint64_t visit)
{
    pthread_mutex_lock(&seat->lock);
    seat->visit = visit;
    seat->rounds = 0;
    pthread_mutex_unlock(&seat->lock);
}

static pid_t admit(struct seat *seat, uint64_t visit)
{
    set_visit(seat, visit);
    MUST(gda_agent_register(owner, seat->inbox.base, BYTES, rig_gpu, GDA_PEERS_WRITE));
    return rig_spawn(gda_agent_port(owner), (uint64_t)(seat - seats), visit,
                     (uintptr_t)seat->inbox.base);
}

/* Waits for a further round, and gives the peer. */
static gda_peer_id await_round(struct seat *seat)
{
    pthread_mutex_lock(&seat->lock);
    for (uint64_t seen = seat->rounds, end = gda_deadline(PATIENCE); seat->rounds == seen;) {
        pthread_mutex_unlock(&seat->lock);
        MUST(gda_now() < end ? GDA_OK : gda_fail(GDA_ERR_TIMEOUT, "a peer makes no progress"));
        gda_sleep(200 * GDA_MICROSECOND);
        pthread_mutex_lock(&seat->lock);
    }
    gda_peer_id peer = seat->peer;
    pthread_mutex_unlock(&seat->lock);
    return peer;
}

static void disturb(struct seat *seat, pid_t pid)
{
    uint64_t choice = rig_random(&seat->state) % 100;
    gda_peer_id peer = choice < 15 ? 0 : await_round(seat); /* or it is killed as it connects */

    gda_sleep(rig_random(&seat->state) % 3000 * GDA_MICROSECOND);
    /* The NIC model stops with its process, and then holds up all who send to it. */
    if (choice < 40 || (choice < 90 && rig_path == GDA_PATH_VERBS)) {
        kill(pid, SIGKILL);
    } else if (choice < 90) { /* and the rest lose the memory as they run */
        kill(pid, SIGSTOP);
        rig_await_stop(pid);
        if (choice < 55) {
            kill(pid, SIGCONT);
            await_round(seat);
        } else if (choice < 89) { /* and the last is waited for */
            gda_agent_disconnect(owner, peer);
        }
    }
}

static void *host_visitors(void *argument)
{
    struct seat *seat = argument;

    for (uint64_t visit; (visit = count(&visits, 1)) <= joins;) {
        pid_t pid = admit(seat, visit);
        disturb(seat, pid);
        set_visit(seat, 0);
        MUST(gda_agent_deregister(owner, seat->inbox.base));
        pool_fill(seat->inbox, 0, BYTES, visit);
        kill(pid, SIGCONT);
        int status = rig_reap(pid);
        count(&wrong,
              (status && status != 128 + SIGKILL) || !pool_holds(seat->inbox, 0, BYTES, visit));
    }
    return NULL;
}

/* Descriptors, threads and shared mappings. A GPU's driver keeps some of its own. */
static int holdings(void)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    int total = rig_count("/proc/self/fd") + rig_count("/proc/self/task");
    char line[512];

    while (maps && fgets(line, sizeof line, maps))
        total += strstr(line, "memfd:gdactl") != NULL;
    if (maps)
        fclose(maps);
    return total;
}

int main(int argc, char **argv)
{
    uint64_t numbers[4], seed = argc == 5 ? strtoull(argv[4], NULL, 10) : 1;
    bool is_peer = rig_is_peer(argc, argv, numbers);
    pthread_t threads[SEATS];

    rig_open(argv);
    if (is_peer)
        return be_peer((unsigned)numbers[0], numbers[1], numbers[2], numbers[3]);
    joins = strtoull(argv[3], NULL, 10);
    owner = rig_agent("owner", TIMEOUT);
    source = pool_make(BYTES, true);
    fill(source, 1);
    MUST(gda_agent_register(owner, source.base, BYTES, rig_gpu, GDA_PEERS_READ));
    for (unsigned i = 0; i < SEATS; i++)
        seats[i] = (struct seat){PTHREAD_MUTEX_INITIALIZER, pool_make(BYTES, false),
                                 .state = seed * SEATS + i};
    pthread_create(threads, NULL, take_events, NULL);
    pid_t healthy = admit(seats, joins + 1);
    await_round(seats);
    await_round(seats);
    int before = holdings();

    for (unsigned i = 1; i < SEATS; i++)
        pthread_create(threads + i, NULL, host_visitors, seats + i);
    for (unsigned i = 1; i < SEATS; i++)
        pthread_join(threads[i], NULL);
    gda_peer_id peer = await_round(seats);
    /* The models and drivers of NICs and GPUs keep things of their own. */
    bool counts = rig_gpu < 0 && rig_path != GDA_PATH_VERBS;
    for (uint64_t end = gda_deadline(TIMEOUT); counts && holdings() > before && gda_now() < end;)
        gda_sleep(GDA_MILLISECOND);
    bool leaks = counts && holdings() > before;

    set_visit(seats, 0);
    gda_agent_disconnect(owner, peer);
    pthread_join(*threads, NULL);
    wrong += rig_reap(healthy) != 0;
    gda_agent_destroy(owner);
    for (unsigned i = 0; i < SEATS; i++)
        pool_free(seats[i].inbox);
    pool_free(source);
    rig_close();
    printf("%ju joins, %ju rounds: %ju wrong, %ju failures of the healthy peer, %s\n",
           (uintmax_t)joins, (uintmax_t)all_rounds, (uintmax_t)wrong, (uintmax_t)healthy_failures,
           !counts ? "leaks not counted"
           : leaks ? "a leak"
                   : "no leak");
    return wrong || healthy_failures || leaks;
}
