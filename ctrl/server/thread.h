/* Runs a job's service on a thread, where there is no launcher to run it. */
#ifndef CTRL_SERVER_THREAD_H
#define CTRL_SERVER_THREAD_H

#include "ctrl/server/service.h"
#include "dataplane/base/thread.h"

struct server_thread;

/* Fills in the port in the options. Where `started` is NULL, the service ends with its job. */
gda_status server_thread_start(struct service_options *options, struct server_thread **started);

/* Lets the service end as soon as no rank is connected, and waits a little for that: the process
 * may be about to exit while other ranks still wait for replies. Takes NULL. */
void server_thread_release(struct server_thread *server);

/* Returns once no service of this process is needed. Liveness bounds the wait for a dead rank. */
void server_threads_wait(void);

/* For a forked child, which has none of their threads. */
void server_threads_forget(void);

#endif
