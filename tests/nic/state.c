/* The model's lock, its bookkeeping, and its complaints. */
#include <stdarg.h>
#include <stdlib.h>
#include <time.h>

#include "tests/nic/nic.h"

struct nic nic;

static pthread_mutex_t complaining = PTHREAD_MUTEX_INITIALIZER;

void nic_lock(void)
{
    ADD(nic.waiters, 1);
    for (int i = 0; i < MAX_WORKERS; i++)
        pthread_mutex_lock(&nic.workers[i].lock);
    pthread_mutex_lock(&nic.memory);
    ADD(nic.waiters, -1);
    dma_setup_enter();
}

void nic_unlock(void)
{
    dma_setup_leave();
    pthread_mutex_unlock(&nic.memory);
    for (int i = MAX_WORKERS; i--;)
        pthread_mutex_unlock(&nic.workers[i].lock);
}

bool nic_call_fails(void)
{
    if (ADD(nic.counts.calls, 1) != LOAD(nic.fail_at))
        return false;
    ADD(nic.counts.failed_calls, 1);
    errno = ENOMEM;
    return true;
}

__attribute__((format(printf, 2, 0))) static void complain(const struct qp *qp, const char *format,
                                                           va_list arguments)
{
    char *text = nic.counts.last_violation;
    size_t room = sizeof nic.counts.last_violation, used = 0;

    pthread_mutex_lock(&complaining);
    if (qp)
        used = snprintf(text, room, "mlx5_%u, QP %#x: ", qp->device->index, qp->verbs.qp_num);
    vsnprintf(text + used, room - used, format, arguments);
    fprintf(stderr, "nic-model: violation: %s\n", text);
    if (!nic.set.tolerate)
        abort();
    nic.counts.violations++;
    pthread_mutex_unlock(&complaining);
}

#define COMPLAIN(qp, format)                                                                       \
    do {                                                                                           \
        va_list arguments;                                                                         \
        va_start(arguments, format);                                                               \
        complain(qp, format, arguments);                                                           \
        va_end(arguments);                                                                         \
    } while (0)

int nic_misuse(int result, const char *format, ...)
{
    COMPLAIN(NULL, format);
    return errno = result;
}

int qp_violation(const struct qp *qp, int result, const char *format, ...)
{
    COMPLAIN(qp, format);
    return result;
}

void *nic_refuse(int error)
{
    errno = error;
    return NULL;
}

void *nic_zeroed(size_t bytes)
{
    void *memory = calloc(1, bytes ? bytes : 1);

    if (!memory) {
        fputs("nic-model: out of memory\n", stderr);
        abort();
    }
    return memory;
}

void object_made(unsigned *owner_users)
{
    ADD(nic.counts.live, 1);
    if (owner_users)
        ADD(*owner_users, 1);
}

int object_release(const char *what, const unsigned *users, unsigned *owner_users)
{
    if (users && LOAD(*users))
        return nic_misuse(EBUSY, "%s is released while %u objects use it", what, LOAD(*users));
    ADD(nic.counts.live, -1);
    if (owner_users)
        ADD(*owner_users, -1);
    return 0;
}

uint64_t now_ns(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ULL + now.tv_nsec;
}

uint64_t timeout_ns(void)
{
    return nic.set.timeout_ms * 1000000ULL;
}

struct nic_model_counts nic_model_counts(void)
{
    nic_lock();
    pthread_mutex_lock(&complaining);
    struct nic_model_counts counts = nic.counts;
    pthread_mutex_unlock(&complaining);
    for (int i = 0; i < MAX_WORKERS; i++) {
        counts.doorbells += nic.workers[i].doorbells;
        counts.requests += nic.workers[i].requests;
        counts.overtakes += nic.workers[i].overtakes;
    }
    nic_unlock();
    return counts;
}

void nic_model_fail_call(uint64_t nth)
{
    STORE(nic.fail_at, nth ? LOAD(nic.counts.calls) + nth : 0);
}

void nic_model_fail_link(unsigned index)
{
    nic_lock();
    if (index < MAX_NICS)
        link_fail(&nic.devices[index]);
    nic_unlock();
}

void nic_model_restore_link(unsigned index)
{
    STORE(nic.devices[index % MAX_NICS].set.down, 0);
}
