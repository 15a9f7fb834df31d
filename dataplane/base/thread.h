/* Background threads, and timed waits for them. */
#pragma once

#include <pthread.h>

#include "dataplane/base/clock.h"
#include "dataplane/base/error.h"

/* Starts a thread that takes none of the program's signals, whose handlers expect its own. It is
 * detached if `thread` is NULL. */
gda_status gda_thread_start(void *(*run)(void *), void *argument, pthread_t *thread);
/* Runs it on such a thread and waits, or on the caller's if none can start. */
void gda_thread_run(void *(*run)(void *), void *argument);

/* A condition whose deadlines are times of gda_now(). The wait is false once that has passed. */
void gda_cond_init(pthread_cond_t *condition);
bool gda_cond_wait(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t deadline);
