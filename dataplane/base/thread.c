/* Starts threads with every signal blocked, and waits on conditions by the monotonic clock. */
#include "dataplane/base/thread.h"

#include <errno.h>
#include <signal.h>

gda_status gda_thread_start(void *(*run)(void *), void *argument, pthread_t *thread)
{
    sigset_t all, before;
    pthread_t detached;

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread ? thread : &detached, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error && !thread)
        pthread_detach(detached);
    errno = error;
    return error ? gda_fail_errno("cannot start a thread") : GDA_OK;
}

void gda_thread_run(void *(*run)(void *), void *argument)
{
    pthread_t thread;

    if (gda_thread_start(run, argument, &thread) == GDA_OK)
        pthread_join(thread, NULL);
    else
        run(argument);
}

void gda_cond_init(pthread_cond_t *condition)
{
    pthread_condattr_t attributes;

    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

bool gda_cond_wait(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t deadline)
{
    struct timespec time = gda_timespec(deadline);

    /* NOLINTNEXTLINE(bugprone-spuriously-wake-up-functions,cert-con36-c,cert-con54-cpp) */
    return pthread_cond_timedwait(condition, lock, &time) != ETIMEDOUT;
}
