/* What the service's own files share. */
#ifndef CTRL_SERVER_STATE_H
#define CTRL_SERVER_STATE_H

#include <sys/queue.h>

#include "ctrl/server/service.h"

enum {
    GROUP_BUCKETS = 256
};

/* A connection. */
struct peer {
    TAILQ_ENTRY(peer) order;
    struct link *link;
    enum role role;
    int index;
    uint64_t silence;
    bool polls_output;
    bool dismissed; /* it is no longer heard, and is closed once it has been told all */
};

struct seat {
    struct rank_summary summary;
    struct peer *peer;
    bool buried;
};

struct service {
    struct service_hooks hooks;
    struct ticket ticket;
    struct welcome welcome;
    struct job_summary job; /* has a cause once the generation has failed */
    gda_status failure;
    int poller, listener, door, timer;
    uint64_t born, last_tick;

    TAILQ_HEAD(, peer) peers; /* oldest first */
    int strangers;
    struct peer **agents;
    int hosts;

    struct seat *seats;
    int absent, shrinking;
    bool used;      /* a launcher's command need not join at all */
    bool abandoned; /* a deadline has passed, so the absent are no longer waited for */
    bool stopped;
    uint64_t shrink_deadline, last_needed;
    struct group *groups[GROUP_BUCKETS];
};

/* service.c. A peer may be NULL, and is never freed by these. */
void peer_share(struct service *service, struct peer *peer, struct frame *frame);
void peer_send(struct service *service, struct peer *peer, uint32_t type, const void *body,
               size_t size);
struct frame *failure_frame(uint32_t type, struct failure failure, const char *text);

/* roster.c: who is in the job. */
gda_status roster_open(struct service *service, int size);
gda_status roster_admit(struct service *service, struct peer *peer, const struct hello *hello);
/* False for a message that makes no sense. */
bool roster_hear(struct service *service, struct peer *peer, const struct message *message);
void roster_lose(struct service *service, int rank, enum loss loss);
void roster_tick(struct service *service);

/* Builds "rank 3" or "ranks 3, 5 and 2 more". Starts as zero. */
struct roll {
    char names[96], text[128];
    int count;
};
void roll_add(struct roll *roll, int rank);
const char *roll_text(struct roll *roll);

/* groups.c: all-gathers. */
bool groups_hear(struct service *service, int rank, const struct message *message);
void groups_mark_laggards(struct service *service);
void groups_tick(struct service *service);
void groups_clear(struct service *service);

#endif
