/* Starts a thread with every signal blocked. */
#include "dataplane/base/thread.h"

#include <errno.h>
#include <signal.h>

gda_status gda_thread_start(void *(*run)(void *), void *argument, pthread_t *thread)
{
    sigset_t all, before;

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    errno = error;
    return error ? gda_fail_errno("cannot start a thread") : GDA_OK;
}
