/* The service's state, which its own files share. */
#pragma once

#include <sys/queue.h>

#include "ctrl/server/observer.h"

enum {
    GROUP_BUCKETS = 256
};

/* An accepted connection, and who is at its other end. */
struct session {
    TAILQ_ENTRY(session) order;
    struct connection *connection;
    enum role role;
    int index;
    uint64_t silence;
    bool polls_output;
    bool may_pause; /* its rank is lost only if its host is cut off */
    bool closing;   /* its messages are ignored, and it is closed once its queue is sent */
};

struct rank_entry {
    struct rank_summary summary;
    struct session *session;
    int probe; /* a connection to the standby socket of a rank that is absent, or -1 */
    bool reaped, paused, is_successor;
    bool is_new; /* it has come to a job that is growing, and is not yet a member */
};

/* Who has gone from a job or a group of independent ranks, as in MSG_GONE. */
struct departures {
    char *records;
    size_t size, announced;
};

struct service {
    struct service_hooks hooks;
    struct credentials credentials;
    struct welcome welcome;
    struct job_summary job; /* has a cause once the generation has failed */
    gda_status failure;
    int poller, listener, discovery, timer;
    uint64_t started_at, last_tick;
    uint64_t unchecked; /* time that is not yet in the sessions' silence */
    uint64_t clock;     /* the time for which it has run, so that no deadline counts a suspension */

    TAILQ_HEAD(, session) sessions; /* oldest first */
    int unauthenticated;
    struct session **agents;
    int hosts;

    struct rank_entry *entries;
    int absent, shrinking;
    int grows_to;   /* what those that are shrinking have asked for, or 0 */
    bool used;      /* a rank has joined; a launcher's command need not join at all */
    bool abandoned; /* a deadline has passed, so absent ranks are no longer waited for */
    bool stopped;
    uint64_t shrink_deadline, last_needed, last_arrival;
    struct service_group *groups[GROUP_BUCKETS];
    struct observer observer;

    /* Only for independent ranks */
    struct frame *standbys; /* a MSG_STANDBYS of all ranks */
    struct succession succession;
    int places;                             /* of the succession, whose ranks have been named */
    int successors[TREE_SUCCESSORS], named; /* those of them that have not gone */
    struct address first_address;
    struct departures departures;
    int own_rank;
    bool out_of_memory;
};

static inline uint64_t service_deadline(const struct service *service, uint64_t timeout)
{
    return timeout > UINT64_MAX - service->clock ? UINT64_MAX : service->clock + timeout;
}

static inline uint64_t service_heartbeat_period(const struct service *service)
{
    return heartbeat_period(service->welcome.liveness, service->job.size);
}

/* service.c. These never free the session. They do nothing for NULL. */
void session_send_frame(struct service *service, struct session *session, struct frame *frame);
void session_send(struct service *service, struct session *session, uint32_t type, const void *body,
                  size_t size);
void session_send_failure(struct service *service, struct session *session, uint64_t group,
                          gda_status status, const char *cause);

/* membership.c */
gda_status membership_open(struct service *service, int size);
gda_status membership_admit(struct service *service, struct session *session,
                            const struct service_hello *hello);
/* False for a message that breaks the protocol. */
bool membership_handle(struct service *service, struct session *session,
                       const struct message *message);
void membership_lose(struct service *service, int rank, enum loss loss);
void membership_tick(struct service *service);

/* Builds "rank 3" or "ranks 3, 5 and 2 more". Starts as zero. */
struct rank_list {
    char names[96], text[128];
    int count;
};
void rank_list_add(struct rank_list *list, int rank);
const char *rank_list_text(struct rank_list *list);

/* groups.c */
bool groups_handle(struct service *service, struct rank_entry *entry,
                   const struct message *message);
void groups_mark_laggards(struct service *service);
/* The job's rank that is this member of the group, or -1. */
int groups_job_rank(struct service *service, uint64_t number, int member);
void groups_tick(struct service *service);
void groups_clear(struct service *service);
void groups_announce(struct service *service);

/* departures.c */
gda_status departures_open(struct service *service, const struct service_options *options);
/* Tells a rank that has joined who has gone, and where the next services would be. */
void departures_greet(struct service *service, struct session *session);
void departures_add(struct service *service, struct departures *list, int index, const char *why);
/* What has not been announced, or NULL. The caller releases it. */
struct frame *departures_take_news(struct departures *list, uint64_t group);
/* Sends a newcomer what has been announced. */
void departures_repeat(struct service *service, const struct departures *list, uint64_t group,
                       struct session *session);
void departures_announce(struct service *service);
/* Warns the other ranks when a silence has grown long, and when it has ended. */
void departures_note_pause(struct service *service, int rank, uint64_t silence);
void departures_stop_probe(struct rank_entry *entry);
void departures_tick(struct service *service);
