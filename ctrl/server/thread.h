/* Runs a job's service on a thread, where there is no launcher to run it. */
#ifndef CTRL_SERVER_THREAD_H
#define CTRL_SERVER_THREAD_H

#include "ctrl/server/service.h"

struct keeper;

/* Fills in the ticket's port. Where `started` is NULL, the service ends with its job. */
gda_status keeper_start(struct service_options *options, struct keeper **started);

/* Lets the service end as soon as no rank is connected, and waits a little for that: the process
 * may be about to exit, and the others are still to have their last answers. Takes NULL. */
void keeper_release(struct keeper *keeper);

/* Returns once no service of this process is needed. Liveness bounds the wait for a dead rank. */
void keepers_outlast_ranks(void);

/* For a forked child, which has none of their threads. */
void keepers_forget(void);

/* Waits on a condition until a time of gda_now(). False once that has passed. */
bool wait_until(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t deadline);
void condition_init(pthread_cond_t *condition);

#endif
