/* A group as the service keeps it, for groups.c, rounds.c, directory.c and laggards.c. */
#pragma once

#include "ctrl/server/state.h"

/* One all-gather. After a failover a group may have several under way. */
struct round {
    struct round *next;
    uint16_t sequence;
    bool in_tree;
    size_t bytes; /* that each member brings */
    int arrived, waiting, first_member;
    uint64_t opened, deadline; /* by the service's clock */
    struct frame *reply;
};

struct group_member {
    struct rank_entry *entry; /* NULL until its first message */
    struct round *waits_in;
    struct published_record *records;
    bool closed, leaving;
};

struct service_group {
    struct service_group *next;
    uint64_t number;
    int size, closed;
    gda_status failure;
    bool all_notified; /* every member knows of the failure, not only those that were waiting */
    bool has_gathered;
    char cause[CAUSE_SIZE];
    struct round *rounds;
    struct departures departures;
    struct group_member members[];
};

#define EACH_GROUP(group, service)                                                                 \
    for (int bucket = 0; bucket < GROUP_BUCKETS; bucket++)                                         \
        for (struct service_group *group = (service)->groups[bucket]; group; group = group->next)

/* rounds.c */
/* Takes a member's record, and answers the round if it was the last. */
gda_status round_arrive(struct service *service, struct service_group *group,
                        const struct message *message);
void round_withdraw(struct service_group *group, struct group_member *member);
void rounds_clear(struct service_group *group);

/* directory.c */
/* Handles a MSG_PUT or a MSG_GET. */
gda_status directory_handle(struct service *service, struct service_group *group,
                            const struct message *message);
void directory_clear(struct service_group *group);

/* laggards.c */
/* Adds to a timeout's cause the members that never entered the collective, if there are any. */
void laggards_append(const struct service *service, const struct service_group *group,
                     char cause[static CAUSE_SIZE]);
/* Whether the members that wait in the round are the ones that keep the others in a collective. */
bool laggards_wait_in(const struct service *service, const struct service_group *group,
                      const struct round *round, char cause[static CAUSE_SIZE]);
