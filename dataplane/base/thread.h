/* Background threads. */
#ifndef DATAPLANE_BASE_THREAD_H
#define DATAPLANE_BASE_THREAD_H

#include <pthread.h>

#include "dataplane/base/error.h"

/* Starts a thread that takes none of the program's signals, whose handlers expect its own. */
gda_status gda_thread_start(void *(*run)(void *), void *argument, pthread_t *thread);

#endif
