/* A rank's connection to its job's service, and the communicators that use it. A thread for each
 * connection beats, takes the service's answers, and fails communicators when a rank dies. */
#ifndef CTRL_CLIENT_CLIENT_H
#define CTRL_CLIENT_CLIENT_H

#include "ctrl/client/identity.h"
#include "ctrl/protocol/handshake.h"
#include "ctrl/server/thread.h"

/* One communicator's side of a group. Its client's lock guards it. */
struct party {
    struct party *next;
    struct client *client;
    struct gather place;
    gda_comm *comm; /* while it may be watched */

    gda_status failure;
    char cause[CAUSE_SIZE];
    bool shared; /* the service knows of the failure */

    /* Where the answer to a gather goes, until it has come */
    bool waits;
    char *all;
    size_t bytes;

    unsigned paths;
    uint64_t started, started_at; /* collectives, and when the last was first seen */

    /* For a party of the whole job. Both are freed with it. */
    int32_t *ranks; /* by member; NULL before any shrink */
    void *recipe;
};

struct client {
    struct client *next;
    struct identity identity;
    struct keeper *keeper;
    unsigned holders, joins; /* under the lock of the list of clients */
    pthread_t thread;
    int waker;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct link *link;
    struct welcome welcome; /* kept at the newest generation */
    struct pulse pulse;
    struct party *parties;
    struct traffic past; /* of the communicators that are gone */
    bool leaving, gone, has_shrunk;
    gda_status failure; /* of this generation */
    char cause[CAUSE_SIZE];
    char finding[CAUSE_SIZE]; /* the last failure that this rank found for itself */
    struct party *shrinker;   /* waits to be told its place among the survivors */
};

/* client.c */

/* Sets up what happens when this process forks or exits. */
gda_status client_prepare(void);

/* A process that joins a job again shares the connection. *joins counts the earlier times. */
gda_status client_open(const struct identity *identity, uint64_t liveness, uint64_t deadline,
                       struct client **opened, unsigned *joins);
void client_hold(struct client *client);
void client_drop(struct client *client);

/* The party of a communicator that this library made, or NULL. */
struct party *client_find_party(const gda_comm *comm);

/* With the lock held. */
void client_send(struct client *client, uint32_t type, const void *head, size_t head_size,
                 const void *rest, size_t rest_size);

/* reach.c: starts the service if this rank is to, and gets through to it. */
gda_status client_reach(struct client *client, uint64_t liveness, uint64_t deadline);

/* party.c */

/* These return once every member has come, with a party that the exchange's release will free. */
gda_status party_join(const struct identity *identity, uint64_t liveness, uint64_t timeout,
                      struct party **joined);
gda_status party_of_survivors(struct party *old, uint64_t timeout, struct party **made);

gda_exchange party_exchange(struct party *party);

/* Tells the other members why no communicator came of the party, and frees it. Returns the status,
 * or the job's own failure with its message, if there is one; *retry then says whether a shrink
 * could mend that. */
gda_status party_abandon(struct party *party, gda_status status, bool *retry);

/* For the client's thread, with the lock held. */
void party_fail(struct party *party, gda_status status, const char *cause);
void party_take_records(struct party *party, const struct message *message);
void party_take_survivors(struct party *party, const struct message *message);
void party_share_failure(struct party *party);

/* report.c, likewise. The first returns the collective that the party is in, or NULL. */
const char *party_note_activity(struct party *party);
void party_add_traffic(const struct party *party, struct traffic *traffic);
void client_beat(struct client *client);

#endif
