/* A rank's connection to its job's service, and the communicators that use it. The client
 * thread sends heartbeats, receives replies, and fails communicators when a rank dies. */
#pragma once

#include <stdatomic.h>

#include "ctrl/client/identity.h"
#include "ctrl/client/observe.h"
#include "ctrl/server/service.h"

/* One communicator's side of a bootstrap group. Its client's lock guards it. */
struct bootstrap_group {
    struct bootstrap_group *next;
    struct client *client;
    struct gather header;
    gda_comm *comm; /* while it may be watched */

    gda_status failure;
    char cause[CAUSE_SIZE];
    bool reported;     /* the service knows of the failure */
    bool closed;       /* and that this rank has finished with the group */
    const int *cancel; /* while its communicator is being made */

    /* Where the answer to a gather goes, until it has come */
    bool waits;
    char *all;
    size_t bytes;

    bool wants_tree;   /* the same on all members */
    struct tree *tree; /* once it is open */
    struct sent_request *puts, *get;

    uint64_t started, started_at; /* collectives, and when the last was first seen */
    struct group_view view;

    int32_t *ranks; /* by member, its rank in the job; NULL where the two are the same */
    struct exclusion *exclusions;

    /* Not for the group of a split. It owns them. */
    gda_job_options *options; /* for a shrink to use again */
    int gpu, *peers;          /* to which the options point */

    /* Only for independent ranks */
    char **gone;                    /* by member: why it has gone, or NULL */
    const char *first_gone;         /* one of those */
    struct frame *asked, *answered; /* its newest gathers, for the next service */
};

/* How often gda_job_exclude has made a group of one set of members. */
struct exclusion {
    struct exclusion *next;
    uint64_t set, count;
};

/* What an independent rank needs in order to find the next service, or to run it. */
struct failover {
    uint64_t job; /* never 0, and the same on all its ranks */
    struct succession succession;
    int listener;
    int place, host; /* the rank that runs the service, or will, and its place in the succession */
    int call;        /* a connection to it that is being made, or -1 */
    uint64_t call_until;
    unsigned calls; /* that it has made */
    bool host_is_paused, has_losses;
    bool is_orphaned; /* every rank that it knew of has gone */
    uint64_t served;  /* the time for which services have answered */
    struct sent_close *closes;
    char **causes; /* by rank: why it has gone, or NULL */
    struct standby standbys[];
};

struct client {
    struct client *next;
    struct identity identity;
    struct server_thread *server;
    unsigned references, joins; /* under the lock of the list of clients */
    struct client_thread *thread;
    atomic_bool woken;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct connection *connection; /* NULL between two services */
    struct failover *failover;     /* or NULL */
    uint64_t awake, last_progress; /* how long the process has run without a pause */
    uint64_t next_read;
    struct welcome welcome; /* kept at the newest generation */
    struct heartbeat heartbeat;
    struct bootstrap_group *groups;
    struct traffic past; /* of the communicators that are gone */
    struct client_view view;
    bool disconnected, has_shrunk;
    int grown_to;       /* the most that it has asked for */
    gda_status failure; /* of this generation */
    char cause[CAUSE_SIZE];
    char local_failure[CAUSE_SIZE];   /* the last failure that this rank found for itself */
    struct bootstrap_group *shrinker; /* waits for the list of survivors */
};

/* client.c */

/* Sets up what happens when this process forks or exits. */
gda_status client_prepare(void);

/* A process that joins a job again shares the connection. *joins counts the earlier times. */
gda_status client_open(const struct identity *identity, uint64_t liveness,
                       struct patience *patience, struct client **opened, unsigned *joins);
/* The client with which an independent rank goes on after its first. Takes the failover. */
gda_status client_open_next(const struct identity *identity, uint64_t liveness,
                            struct failover *failover, struct client **opened);
#define OFFERED_JOBS 8
/* Retains and counts such clients that have the rank, the size and the options of `first`. */
int client_find_alike(const struct client *first, struct client *found[OFFERED_JOBS]);
void client_retain(struct client *client);
void client_release(struct client *client);

/* The group of a communicator that this library made, or NULL. */
struct bootstrap_group *client_find_group(const gda_comm *comm);

/* For its thread. Says what to wait for, and returns until when. */
uint64_t client_progress(struct client *client, bool may_be_ready, struct pollfd *watched);

/* With the lock held. */
void client_send(struct client *client, uint32_t type, const void *head, size_t head_size,
                 const void *rest, size_t rest_size);
void client_send_frame(struct client *client, struct frame *frame);

/* thread.c. The first two need the lock of the list of clients, of which `others` is the head. */
gda_status client_attach(struct client *client, const struct client *others);
void client_detach(struct client *client);
void client_wake(struct client *client);

/* independent.c: gives the client, and the number of the group, with which the rank goes on. */
gda_status independent_join(struct bootstrap_group *first, uint64_t timeout, struct client **next,
                            uint64_t *group);

/* rendezvous.c */
/* Starts the service if this rank is to run it, and connects to it. */
gda_status client_connect(struct client *client, struct patience *patience);
struct service_hello client_hello(const struct client *client);
struct service_options client_service_options(const struct client *client);
/* Listens where the hosts that reach the job's first service can reach this rank. */
gda_status client_listen(const struct client *client, struct standby *own, int *listener);

/* failover.c */
struct failover *failover_create(int size, bool is_tree);
void failover_free(struct failover *failover);
/* The rest need the lock. This one, for the client's thread, finds a service if there is none. */
gda_status failover_progress(struct client *client);
/* Has the peers take this rank for gone. */
void failover_resign(struct client *client);
/* The group is NULL for ranks that have gone from the whole job. */
void failover_take_departures(struct client *client, struct bootstrap_group *group,
                              const struct message *message);
void failover_take_standbys(struct failover *failover, const struct message *message);
/* Tells a new group which of its members have gone already. */
void failover_tell_group(struct bootstrap_group *group);
void failover_send_close(struct bootstrap_group *group, const char *why);

/* groups.c */

/* These return once every member has arrived. The exchange's release frees the group. The
 * first gives GDA_PENDING and a group to a newcomer, which goes on with the second. */
gda_status bootstrap_join(const struct identity *identity, uint64_t liveness, uint64_t timeout,
                          struct bootstrap_group **joined);
/* With a size other than 0, it waits for newcomers until there are that many members. */
gda_status bootstrap_shrink(struct bootstrap_group *old, int size, uint64_t timeout,
                            struct bootstrap_group **made);

/* These wait for nobody. `members` are the parent's, in their new order. */
gda_status bootstrap_split(void *parent, int rank, int size, uint64_t tag, gda_exchange *part);
gda_status bootstrap_include(void *parent, const int *members, int size, uint64_t tag,
                             gda_exchange *part);
gda_status bootstrap_exclude(struct bootstrap_group *parent, const bool *excluded,
                             struct bootstrap_group **made);
/* For the client's thread, with the lock held. */
void bootstrap_take_survivors(struct bootstrap_group *group, const struct message *message);

/* bootstrap.c */

/* A rank waits this much past its deadline for the service to say who is missing. */
#define GRACE (3 * GDA_SECOND)

gda_exchange bootstrap_exchange(struct bootstrap_group *group);
void bootstrap_release(void *context);

/* Tells the other members why the communicator could not be created, and frees the group. Returns
 * the status, or the job's own failure with its message if there is one. *retry then says whether
 * another shrink could succeed. */
gda_status bootstrap_abandon(struct bootstrap_group *group, gda_status status, bool *retry);

/* With the lock held. The first sends a request, and waits for its reply. */
gda_status bootstrap_ask(struct bootstrap_group *group, uint32_t type, const void *records,
                         uint64_t timeout);
/* Only sends it. */
void bootstrap_send_request(struct bootstrap_group *group, uint32_t type, struct gather request,
                            const void *records);
/* Fails the group where the patience has ended, or else returns. */
void bootstrap_check_patience(struct bootstrap_group *group, struct patience *patience);
struct patience bootstrap_patience(const struct bootstrap_group *group, uint64_t timeout);
/* Fails the group on every member, with gda_last_error as the cause. */
void bootstrap_fail_all(struct bootstrap_group *group, gda_status status);
/* Tells the other members of a failure that this rank has found. */
void bootstrap_send_failure(struct bootstrap_group *group, gda_status status, const char *cause);
void bootstrap_fail(struct bootstrap_group *group, gda_status status, const char *cause);
void bootstrap_take_records(struct bootstrap_group *group, const struct message *message);
/* `why` follows the member's name in a message. */
void bootstrap_lose(struct bootstrap_group *group, int member, const char *why);
void bootstrap_report_failure(struct bootstrap_group *group);

/* directory.c: the calls of gda_tree_exchange, and then some that need the lock. */
gda_status directory_put(void *context, const void *record, size_t bytes, unsigned *key);
gda_status directory_get(void *context, unsigned key, const int *members, int count, void *records,
                         size_t bytes, uint64_t timeout);
void directory_take_answer(struct bootstrap_group *group, const struct message *message);
/* Tells a new service what the last one knew, or was asked. */
void directory_repeat(struct bootstrap_group *group);
void directory_free(struct bootstrap_group *group);

/* report.c, with the lock held. The first returns the collective that the group is in, or NULL. */
const char *bootstrap_note_activity(struct bootstrap_group *group);
void bootstrap_add_traffic(const struct bootstrap_group *group, struct traffic *traffic);
void client_send_heartbeat(struct client *client);
