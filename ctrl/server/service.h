/* A job's control service: it gathers bootstrap records, watches liveness and answers queries. One
 * thread drives it, by calling service_step whenever service_fd is readable. */
#pragma once

#include "ctrl/protocol/messages.h"
#include "dataplane/base/thread.h"

struct service;

enum loss {
    LOSS_EXIT,
    LOSS_DEATH,
    LOSS_SILENCE, /* its process may well be there still */
};

/* How the service reports to a launcher. */
struct service_hooks {
    void *context;
    /* An agent's hello, and then each of its messages. NULL when it is lost. */
    void (*agent)(void *context, int host, const struct message *message);
    void (*lost)(void *context, int rank, enum loss loss, const char *cause);
    void (*failed)(void *context, const char *cause); /* a communicator, with no rank lost */
    void (*shrunk)(void *context, int survivors);
    void (*stop)(void *context);
};

struct service_options {
    struct credentials credentials; /* a port of 0 takes any */
    const char *number;             /* of the job; NULL takes a random one */
    const char *name;
    char owner[sizeof((struct welcome *)0)->owner];
    int size;          /* 0 takes the first rank's */
    uint64_t liveness; /* likewise */
    int hosts;         /* that have an agent */
    bool may_shrink;
    /* With hooks, the job can be joined anew once all have left. Without, the service is done. */
    struct service_hooks hooks;

    /* For independent ranks. The service takes the listener, and is done when `rank` has left. */
    const struct standby *standbys;
    char *const *gone; /* by rank: not NULL if it has */
    struct succession succession;
    int rank, *listener;
};

/* GDA_PENDING where a job of that number runs here already. */
gda_status service_open(const struct service_options *options, struct service **opened);
void service_close(struct service *service);

const struct credentials *service_credentials(const struct service *service);
int service_fd(const struct service *service);
void service_step(struct service *service);

/* Whether no rank is connected, or the ranks are independent and would find another service. */
bool service_is_empty(const struct service *service);
/* Whether, besides, no rank is waited for. */
bool service_is_done(const struct service *service);

/* Says where a rank has been started, for as long as it has not joined. */
void service_rank_started(struct service *service, int rank, const char *host, int pid);

/* Says that a rank's process has ended. Unless it had left, the job fails with this cause. */
void service_rank_reaped(struct service *service, int rank, const char *cause, bool is_replaced);

/* Whether ranks are at work, and would fail if the service went. */
bool service_is_needed(const struct service *service);

/* Fails every communicator, for good: the job cannot shrink afterwards. */
void service_stop(struct service *service, const char *cause);

const struct rank_summary *service_rank(const struct service *service, int rank);

/* Whether a service that could end should wait a little for the last calls of a trace. */
bool service_awaits_trace(struct service *service);

/* For a launcher whose job has ended. The first returns why the trace is not whole, or NULL. The
 * second records the end for `gdactl status`, with NULL for a success. */
const char *service_finish_trace(struct service *service);
void service_record_end(struct service *service, const char *cause);

/* Does nothing if that agent is not connected. */
void service_send_to_agent(struct service *service, int host, uint32_t type, const void *body,
                           size_t size);

/* thread.c: runs the service on a thread, where there is no launcher to run it. */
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
