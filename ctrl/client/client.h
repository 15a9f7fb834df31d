/* A rank's connection to its job's service, and the communicators that use it. A thread for each
 * connection sends heartbeats, receives replies, and fails communicators when a rank dies. */
#pragma once

#include "ctrl/client/identity.h"
#include "ctrl/server/service.h"

/* One communicator's side of a bootstrap group. Its client's lock guards it. */
struct bootstrap_group {
    struct bootstrap_group *next;
    struct client *client;
    struct gather header;
    gda_comm *comm; /* while it may be watched */

    gda_status failure;
    char cause[CAUSE_SIZE];
    bool reported; /* the service knows of the failure */

    /* Where the answer to a gather goes, until it has come */
    bool waits;
    char *all;
    size_t bytes;

    unsigned paths;
    uint64_t started, started_at; /* collectives, and when the last was first seen */

    /* Only for a group of the whole job, which owns them. */
    int32_t *ranks;           /* by member; NULL before any shrink */
    gda_job_options *options; /* of the join, for a shrink to use again */
    int gpu;                  /* to which options->gpu points */
};

struct client {
    struct client *next;
    struct identity identity;
    struct server_thread *server;
    unsigned references, joins; /* under the lock of the list of clients */
    pthread_t thread;
    int wake_fd;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct connection *connection;
    struct welcome welcome; /* kept at the newest generation */
    struct heartbeat heartbeat;
    struct bootstrap_group *groups;
    struct traffic past; /* of the communicators that are gone */
    bool leaving, disconnected, has_shrunk;
    gda_status failure; /* of this generation */
    char cause[CAUSE_SIZE];
    char local_failure[CAUSE_SIZE];   /* the last failure that this rank found for itself */
    struct bootstrap_group *shrinker; /* waits for the list of survivors */
};

/* client.c */

/* Sets up what happens when this process forks or exits. */
gda_status client_prepare(void);

/* A process that joins a job again shares the connection. *joins counts the earlier times. */
gda_status client_open(const struct identity *identity, uint64_t liveness, uint64_t deadline,
                       struct client **opened, unsigned *joins);
void client_retain(struct client *client);
void client_release(struct client *client);

/* The group of a communicator that this library made, or NULL. */
struct bootstrap_group *client_find_group(const gda_comm *comm);

/* With the lock held. */
void client_send(struct client *client, uint32_t type, const void *head, size_t head_size,
                 const void *rest, size_t rest_size);

/* rendezvous.c: starts the service if this rank is to run it, and connects to it. */
gda_status client_connect(struct client *client, uint64_t liveness, uint64_t deadline);

/* bootstrap.c */

/* These return once every member has arrived. The exchange's release frees the group. */
gda_status bootstrap_join(const struct identity *identity, uint64_t liveness, uint64_t timeout,
                          struct bootstrap_group **joined);
gda_status bootstrap_shrink(struct bootstrap_group *old, uint64_t timeout,
                            struct bootstrap_group **made);

gda_exchange bootstrap_exchange(struct bootstrap_group *group);

/* Tells the other members why the communicator could not be created, and frees the group. Returns
 * the status, or the job's own failure with its message if there is one. *retry then says whether
 * another shrink could succeed. */
gda_status bootstrap_abandon(struct bootstrap_group *group, gda_status status, bool *retry);

/* For the client's thread, with the lock held. */
void bootstrap_fail(struct bootstrap_group *group, gda_status status, const char *cause);
void bootstrap_take_records(struct bootstrap_group *group, const struct message *message);
void bootstrap_take_survivors(struct bootstrap_group *group, const struct message *message);
void bootstrap_report_failure(struct bootstrap_group *group);

/* report.c, likewise. The first returns the collective that the group is in, or NULL. */
const char *bootstrap_note_activity(struct bootstrap_group *group);
void bootstrap_add_traffic(const struct bootstrap_group *group, struct traffic *traffic);
void client_send_heartbeat(struct client *client);
