/*
 * The tree through which a large group's members share their records, past the job's service.
 *
 * A member's parent is its number with the lowest nonzero octal digit cleared. So a subtree is a
 * range of members, and where hosts have 8 ranks in a row, only their first talk to other hosts.
 * The calling thread does all the work. The service still says who has failed or is missing.
 */
#pragma once

#include "ctrl/client/client.h"
#include "dataplane/private.h"

enum {
    TREE_RADIX = 8,
    MOST_CHILDREN = 7 * (TREE_RADIX - 1), /* for GDA_MAX_RANKS */
};

struct tree_link {
    struct connection *connection;
    int member, end; /* the member at its other end, and for a child the end of its subtree */
    char host[64];   /* of that member */
};

struct tree {
    struct tree_link parent; /* unless this is member 0 */
    int end, child_count;
    uint16_t rounds;
    struct tree_link children[];
};

/* One round: messages go up to member 0, and answers come down. Once it has failed, the calls that
 * take it do nothing. */
struct tree_round {
    struct bootstrap_group *group;
    uint32_t type;
    uint64_t bytes, timeout; /* the first of each member's record, or of its words */

    gda_status status;
    char *data; /* what has been appended or received; aligned for any type */
    size_t size;

    /* The rest is for tree.c alone. */
    struct patience patience;
    uint64_t announce_at, give_up_at;
    bool announced, may_be_answered;
};

/* tree_links.c */
/* Collective, and does nothing unless the group wants a tree and has none. If some members cannot
 * reach each other, none wants one any more. */
gda_status tree_open(struct bootstrap_group *group, uint64_t timeout);
/* A barrier through the service, which fails unless all members want a tree or none does. It leaves
 * `*linked` true only if it was on every member, and logs why it was not. That may be NULL. */
gda_status tree_vote(struct bootstrap_group *group, bool *linked, uint64_t timeout);
/* Takes NULL. */
void tree_disconnect(struct tree *tree);

/* tree.c */
/* Takes a round with its first four fields set. Its data is then `mine` and each child's message.
 */
void tree_begin(struct tree_round *round, const void *mine, size_t size);
/* Sends to the parent, and appends its answer to the first `kept` bytes of the data. */
void tree_ask(struct tree_round *round, const void *question, size_t size, size_t kept);
void tree_send(struct tree_round *round, const struct tree_link *link, const void *body,
               size_t size);
/* Fails the round on all members, with gda_last_error as the cause. */
void tree_fail(struct tree_round *round, gda_status status);
/* Frees the data, and returns the status. */
gda_status tree_end(struct tree_round *round);

/* tree_calls.c: two of gda_exchange's calls. */
gda_status tree_all_gather(struct bootstrap_group *group, const void *mine, void *all, size_t bytes,
                           uint64_t timeout);
gda_status tree_offer(void *context, uint64_t timeout, const struct gda_tree_exchange **offered);

/* runs.c: shortens `size` bytes of records, in which each word is mostly a fixed step from the one
 * a fixed distance before. `code` has room for 4 bytes more. Returns its size. */
size_t runs_encode(const void *records, size_t size, size_t record_bytes, uint32_t *code);
/* False if the code does not give `size` bytes. */
bool runs_decode(const uint32_t *code, size_t code_size, void *records, size_t size);
