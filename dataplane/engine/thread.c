/* The engine's thread, which serves all of a process's communicators on one device. It spins on
 * those that have had traffic, and looks at the others now and then. An engine on the CPU whose
 * transports all have descriptors starts idle: until it is used, it is not polled. */
#include <sched.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <unistd.h>

#include "dataplane/base/system.h"
#include "dataplane/base/thread.h"
#include "dataplane/engine/engine.h"

/* A push to a ring wakes nobody, so this sleep is also the longest delay. */
#define IDLE_SLEEP (1000 * GDA_MICROSECOND)
#define CALLER_DRIVEN_SLEEP (500 * GDA_MICROSECOND)
/* How long the thread spins after traffic. Kernels depend on it, but CPU ranks need the core. */
#define GPU_SPIN (20 * GDA_MILLISECOND)
#define HOST_SPIN (300 * GDA_MICROSECOND)
/* How seldom it tries to receive while an engine's descriptors say that nothing has come. Trying
 * costs a system call, but a transport may hold what it could not deliver before. */
#define SILENT_TIME (10 * GDA_MILLISECOND)
/* Descriptors past these do not end a sleep. */
#define MOST_WATCHED 256U

struct gda_engine_thread {
    pid_t process; /* a forked child has its parent's list, but not the threads */
    int gpu, position;
    const struct gda_backend *backend;
    pthread_t handle;
    LIST_ENTRY(gda_engine_thread) entry;
    unsigned users; /* under threads_lock */
    int wake_fd;    /* ends a sleep; -1 in a thread that never has idle engines */

    pthread_mutex_t lock; /* guards the rest; the thread gives it up only while it is wanted */
    pthread_cond_t changed;
    uint64_t wanted; /* atomic */
    bool ending;
    LIST_HEAD(, gda_engine) engines;
};

#define GDA_EACH_ENGINE(each, thread)                                                              \
    for (struct gda_engine *each = LIST_FIRST(&(thread)->engines); each;                           \
         (each) = LIST_NEXT(each, entry))

static pthread_mutex_t threads_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, gda_engine_thread) threads;

static bool is_idle(const struct gda_engine *engine)
{
    return __atomic_load_n(&engine->idle, __ATOMIC_RELAXED) && !gda_fault(engine->net->control);
}

/* Pairs with the release in start, in open.c. */
static bool is_open(const struct gda_engine *engine)
{
    return __atomic_load_n(&engine->open, __ATOMIC_ACQUIRE);
}

static void wake_thread(const struct gda_engine_thread *thread)
{
    if (thread->wake_fd >= 0)
        eventfd_write(thread->wake_fd, 1);
}

/* Makes progress once, and decides when to do so next. */
static void visit(struct gda_engine *engine, uint64_t now)
{
    bool receive = !engine->silent || engine->woken || now >= engine->next_receive;
    bool busy = gda_engine_try_progress(engine, receive);
    bool driven = gda_arch_load(&engine->callers);

    if (busy || engine->woken)
        __atomic_store_n(&engine->idle, false, __ATOMIC_RELAXED);
    if (driven) {
        gda_arch_store(&engine->callers, 0);
        engine->spin_until = 0;
    } else if (busy) {
        engine->spin_until = gda_now() + (engine->net->device->gpu >= 0 ? GPU_SPIN : HOST_SPIN);
    }
    engine->next_visit = now + (driven ? CALLER_DRIVEN_SLEEP : IDLE_SLEEP);
    /* A descriptor stays readable while what it holds cannot be taken. */
    engine->watched = !driven && (busy || !engine->woken);
    engine->woken = engine->silent = false;
    if (receive)
        engine->next_receive = busy ? now : now + SILENT_TIME;
}

/* Visits the engines that it spins on, and at most one other. False if it spins on none. */
static bool spin(struct gda_engine_thread *thread)
{
    uint64_t now = gda_now();
    struct gda_engine *longest_due = NULL;
    bool spinning = false;

    GDA_EACH_ENGINE (engine, thread) {
        if (now < engine->spin_until) {
            spinning = true;
            visit(engine, now);
        } else if (engine->next_visit <= (longest_due ? longest_due->next_visit : now)) {
            longest_due = engine;
        }
    }
    if (spinning && longest_due)
        visit(longest_due, now);
    return spinning;
}

/* Whether something can arrive that no descriptor shows. */
static bool needs_polling(const struct gda_net *net)
{
    GDA_EACH_TRANSPORT (each, net)
        if (each->transport->progress && !each->transport->descriptors)
            return true;
    return false;
}

/* Sleeps until a descriptor is readable or an engine is due, and then visits them all. */
static void sleep_and_visit(struct gda_engine_thread *thread)
{
    struct pollfd watched[MOST_WATCHED + GDA_WATCHED] = {{thread->wake_fd, POLLIN, 0}};
    struct gda_engine *owners[MOST_WATCHED + GDA_WATCHED];
    uint64_t now = gda_now(), until = thread->wake_fd < 0 ? now + IDLE_SLEEP : UINT64_MAX;
    unsigned count = 1;

    GDA_EACH_ENGINE (engine, thread) {
        if (is_idle(engine) && !is_open(engine))
            continue;
        bool watches = engine->watched && count < MOST_WATCHED && gda_net_try_lock(engine->net);
        if (!watches || !is_idle(engine))
            until = MIN(until, engine->next_visit);
        if (!watches) {
            engine->silent = false;
            continue;
        }
        for (unsigned end = count + gda_net_descriptors(engine->net, watched + count); count < end;)
            owners[count++] = engine;
        gda_net_unlock(engine->net);
        engine->silent = !needs_polling(engine->net);
    }
    struct timespec time = gda_timespec(until > now ? until - now : 0);
    if (ppoll(watched, count, until == UINT64_MAX ? NULL : &time, NULL) > 0)
        for (unsigned i = 1; i < count; i++)
            owners[i]->woken |= watched[i].revents != 0;
    if (watched->revents)
        eventfd_read(thread->wake_fd, &(eventfd_t){0});
    now = gda_now();
    GDA_EACH_ENGINE (engine, thread)
        if (!is_idle(engine) || engine->woken || (!engine->silent && is_open(engine)))
            visit(engine, now);
}

static void *run_thread(void *argument)
{
    struct gda_engine_thread *thread = argument;
    gda_status status = thread->backend->bind_thread(thread->gpu);

    pthread_mutex_lock(&thread->lock);
    for (uint64_t spins = 1; !thread->ending; spins++) {
        struct gda_engine *newest = LIST_FIRST(&thread->engines);
        if (status != GDA_OK && newest && !gda_fault(newest->net->control))
            gda_net_fail(newest->net, NULL, gda_fail(status, "the engine cannot use its GPU"));
        if (gda_arch_load(&thread->wanted))
            pthread_cond_wait(&thread->changed, &thread->lock);
        else if (!spin(thread))
            sleep_and_visit(thread);
        else if (thread->gpu < 0 || spins % 1024 == 0)
            sched_yield();
    }
    pthread_mutex_unlock(&thread->lock);
    return NULL;
}

static void lock(struct gda_engine_thread *thread)
{
    gda_arch_add(&thread->wanted, 1);
    wake_thread(thread);
    pthread_mutex_lock(&thread->lock);
    gda_arch_add(&thread->wanted, UINT64_MAX);
}

static void unlock(struct gda_engine_thread *thread)
{
    pthread_cond_signal(&thread->changed);
    pthread_mutex_unlock(&thread->lock);
}

/* Counts the lower ranks that have this one's process and device. Ranks that are threads must not
 * take turns on one thread, so each position has its own. */
static int position_of(const struct gda_bootstrap *boot)
{
    const struct gda_peer_info *own = &boot->peer_info[boot->rank];
    int position = 0;

    for (const int *near = boot->near; *near < boot->rank; near++)
        position += gda_same_process(own, &boot->peer_info[*near]) &&
                    boot->peer_info[*near].device == own->device;
    return position;
}

static gda_status start_thread(struct gda_engine *engine, int position)
{
    struct gda_engine_thread *thread = malloc(sizeof *thread);

    if (!thread)
        return gda_out_of_memory();
    *thread = (struct gda_engine_thread){getpid(),
                                         engine->net->device->gpu,
                                         position,
                                         engine->net->device->backend,
                                         .wake_fd = -1,
                                         .lock = PTHREAD_MUTEX_INITIALIZER,
                                         .changed = PTHREAD_COND_INITIALIZER};
    /* Without one, it polls idle engines like the rest. */
    if (thread->gpu < 0 && !position)
        thread->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    LIST_INSERT_HEAD(&thread->engines, engine, entry);
    gda_status status = gda_thread_start(run_thread, thread, &thread->handle);
    if (status != GDA_OK) {
        gda_close(&thread->wake_fd);
        free(thread);
        return status;
    }
    pthread_setname_np(thread->handle, "gdactl-engine");
    LIST_INSERT_HEAD(&threads, thread, entry);
    thread->users = 1;
    engine->thread = thread;
    return GDA_OK;
}

static gda_status attach(struct gda_engine *engine, int position)
{
    gda_status status = GDA_OK;

    pthread_mutex_lock(&threads_lock);
    struct gda_engine_thread *thread = LIST_FIRST(&threads);
    while (thread && (thread->process != getpid() || thread->gpu != engine->net->device->gpu ||
                      thread->position != position))
        thread = LIST_NEXT(thread, entry);
    if (thread) {
        thread->users++;
        engine->thread = thread;
    } else {
        status = start_thread(engine, position);
    }
    pthread_mutex_unlock(&threads_lock);
    if (!thread)
        return status;
    lock(thread);
    LIST_INSERT_HEAD(&thread->engines, engine, entry);
    unlock(thread);
    return GDA_OK;
}

static void detach(struct gda_engine *engine)
{
    struct gda_engine_thread *thread = engine->thread;

    lock(thread);
    LIST_REMOVE(engine, entry);
    pthread_mutex_lock(&threads_lock);
    bool last = thread->ending = --thread->users == 0;
    if (last)
        LIST_REMOVE(thread, entry);
    engine->thread = NULL;
    pthread_mutex_unlock(&threads_lock);
    unlock(thread);
    if (!last)
        return;
    pthread_join(thread->handle, NULL);
    gda_close(&thread->wake_fd);
    pthread_cond_destroy(&thread->changed);
    pthread_mutex_destroy(&thread->lock);
    free(thread);
}

/* Idle ones all share the first thread. A listed peer may hear of a fault only from this rank, and
 * a teammate that raises one or forwards through it wakes nobody. */
gda_status gda_engine_attach(struct gda_engine *engine, bool unused)
{
    const struct gda_net *net = engine->net;
    const struct gda_bootstrap *boot = net->boot;
    bool idle = unused && net->device->gpu < 0 && boot->complete && !boot->forwards &&
                !gda_fails_over(boot) && !needs_polling(net);

    __atomic_store_n(&engine->idle, idle, __ATOMIC_RELAXED);
    return attach(engine, idle ? 0 : position_of(boot));
}

/* The lock keeps the thread from ending. */
static void wake_thread_of(const struct gda_engine *engine)
{
    pthread_mutex_lock(&threads_lock);
    if (engine->thread)
        wake_thread(engine->thread);
    pthread_mutex_unlock(&threads_lock);
}

void gda_engine_begin(struct gda_engine *engine)
{
    if (engine->thread->position != position_of(engine->net->boot) || is_idle(engine))
        __atomic_store_n(&engine->idle_calls.unused, true, __ATOMIC_RELAXED);
    wake_thread_of(engine);
}

bool gda_engine_detach(struct gda_engine *engine)
{
    pthread_mutex_lock(&engine->moving);
    bool attached = engine->thread;
    if (attached)
        detach(engine);
    pthread_mutex_unlock(&engine->moving);
    return attached;
}

static struct gda_engine *engine_of(struct gda_idle_engine *calls)
{
    return (struct gda_engine *)((char *)calls - offsetof(struct gda_engine, idle_calls));
}

static void wake(struct gda_idle_engine *calls)
{
    struct gda_engine *engine = engine_of(calls);

    if (is_open(engine) && __atomic_exchange_n(&engine->idle, false, __ATOMIC_RELAXED))
        wake_thread_of(engine);
}

static void use(struct gda_idle_engine *calls)
{
    struct gda_engine *engine = engine_of(calls);
    int position = position_of(engine->net->boot);
    gda_status status = GDA_OK;

    wake(calls);
    pthread_mutex_lock(&engine->moving);
    if (engine->thread && engine->thread->position != position) {
        detach(engine);
        status = attach(engine, position);
    }
    __atomic_store_n(&calls->unused, false, __ATOMIC_RELAXED);
    pthread_mutex_unlock(&engine->moving);
    if (status == GDA_OK)
        return;
    gda_fault_raise_own(engine->net->control, status, GDA_FUNC_TRANSPORT, gda_last_error());
    gda_engine_halt(engine);
}

struct gda_idle_engine gda_engine_idle_calls(void)
{
    return (struct gda_idle_engine){.use = use, .wake = wake};
}
