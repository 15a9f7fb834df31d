/* Background threads, and timed waits for them. */
#ifndef DATAPLANE_BASE_THREAD_H
#define DATAPLANE_BASE_THREAD_H

#include <pthread.h>

#include "dataplane/base/clock.h"
#include "dataplane/base/error.h"

/* Starts a thread that takes none of the program's signals, whose handlers expect its own. It is
 * detached if `thread` is NULL. */
gda_status gda_thread_start(void *(*run)(void *), void *argument, pthread_t *thread);

void gda_cond_init(pthread_cond_t *condition);
/* Waits on such a condition until a time of gda_now(). False once that has passed. */
bool gda_cond_wait(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t deadline);

#endif
