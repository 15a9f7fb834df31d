/* The threads that play the NICs, for as long as any context is open. */
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <time.h>

#include "tests/nic/nic.h"

enum {
    SHORTEST_SLEEP_NS = 10000,
    LONGEST_SLEEP_NS = 1000000
};

static pthread_mutex_t holding = PTHREAD_MUTEX_INITIALIZER;
static unsigned holders;

static bool has_dead_receives(const struct qp *qp)
{
    return LOAD(qp->state) == IBV_QPS_ERR &&
           LOAD(qp->nic.receives_used) != LOAD(qp->receives_posted);
}

static bool serve_all(struct worker *worker, bool *waiting)
{
    bool moved = doorbells_listen_on_gpus(worker);

    for (struct qp *qp = worker->qps; qp; qp = qp->next) {
        if (!doorbell_rang(qp) && !qp->nic.first && qp->nic.fetched == qp->nic.rung &&
            !has_dead_receives(qp))
            continue;
        dma_queue_enter(qp);
        moved |= requester_step(worker, qp);
        if (has_dead_receives(qp))
            receives_flush(qp);
        dma_queue_leave();
        *waiting |= qp->nic.first != NULL;
    }
    gpu_store_now(worker);
    return moved;
}

static void idle_sleep(uint64_t ns)
{
    ns = ns < SHORTEST_SLEEP_NS ? SHORTEST_SLEEP_NS : ns;
    nanosleep(&(struct timespec){0, ns < LONGEST_SLEEP_NS ? (long)ns : LONGEST_SLEEP_NS}, NULL);
}

/* Sleeps rather than yields: among more spinning threads than cores, a sleeper gets back sooner. */
static void *work(void *argument)
{
    struct worker *worker = argument;
    uint64_t spin = nic.set.sink ? 10000000 : 5000, last_moved = now_ns(), last_watched = 0;

    dma_thread_begin();
    prctl(PR_SET_NAME, "nic-model");
    prctl(PR_SET_TIMERSLACK, 1000);
    worker->staging = nic_zeroed(PIECE);
    while (LOAD(holders)) {
        bool waiting = false;

        pthread_mutex_lock(&worker->lock);
        bool moved = serve_all(worker, &waiting);
        uint64_t now = now_ns();
        if (now - last_watched > 10 * LONGEST_SLEEP_NS) {
            for (struct qp *qp = worker->qps; qp; qp = qp->next)
                doorbell_watch(qp, now);
            last_watched = now;
        }
        pthread_mutex_unlock(&worker->lock);

        if (moved)
            last_moved = now;
        if (LOAD(nic.waiters) || now - last_moved > spin)
            idle_sleep(waiting ? 0 : (now - last_moved) / 8);
    }
    free(worker->staging);
    dma_thread_end();
    return NULL;
}

void thread_start(pthread_t *thread, void *(*body)(void *), void *argument)
{
    sigset_t all, before;

    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    if (pthread_create(thread, NULL, body, argument)) {
        fputs("nic-model: cannot start a thread\n", stderr);
        abort();
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

bool workers_hold(void)
{
    pthread_mutex_lock(&holding);
    bool held = holders || wire_open();
    if (held && ADD(holders, 1) == 1) {
        nic.worker_count = nic.set.sink ? nic.set.sink : 1;
        for (unsigned i = 0; i < nic.worker_count; i++)
            thread_start(&nic.workers[i].thread, work, &nic.workers[i]);
    }
    pthread_mutex_unlock(&holding);
    return held;
}

void workers_drop(void)
{
    pthread_mutex_lock(&holding);
    if (ADD(holders, -1) == 0) {
        for (unsigned i = 0; i < nic.worker_count; i++)
            pthread_join(nic.workers[i].thread, NULL);
        wire_close();
    }
    pthread_mutex_unlock(&holding);
}

/* As with real verbs, a child can open devices but cannot use what its parent had open. */
static void start_afresh(void)
{
    if (!holders)
        return;
    wire_forget();
    memset(&nic, 0, sizeof nic);
    holders = 0;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, start_afresh);
}
