/* The part of a communicator that knows its ranks: their options, hosts and teams, and how they
 * agree through the exchange. A collective call takes `mine`, this rank's status so far, and
 * returns on every rank the failure of the lowest rank that had one. */
#pragma once

#include "dataplane/backends/device.h"
#include "dataplane/base/clock.h"
#include "dataplane/base/options.h"
#include "dataplane/base/socket.h"
#include "dataplane/base/sparse.h"
#include "dataplane/private.h"

#define GDA_PATHS 5
#define GDA_MAX_NICS 8U /* that one rank uses */

/* What a rank publishes at start-up. */
struct gda_peer_info {
    uint32_t layout, gpu, channels, fixed_blocks, capacity, paths, team_size, failover, radix;
    uint32_t cross_nic;
    int32_t rank, device, peer_count;
    uint32_t nics; /* or interfaces, to have a channel each; 0 if the channels were given */
    uint64_t process[2], edges, secret, timeout;
    unsigned char uuid[16];
    char bus_id[32], host[64], ipc_address[GDA_UNIX_ADDRESS];
};

/* What is known of all ranks' peer info. */
struct gda_peer_totals {
    uint64_t edges; /* their sum */
    unsigned fewest_peers, fewest_nics, most_nics;
};

struct gda_bootstrap {
    gda_exchange exchange;
    const struct gda_tree_exchange *tree; /* or NULL */
    bool exchange_broken;
    gda_comm_options options; /* with defaults filled in, its own strings, and no peers */
    int rank, size;
    unsigned channels;
    uint64_t timeout;
    /* In order, the ranks that run on this one's kernel; without a tree, all ranks. */
    int *near, near_count;
    struct gda_peer_info *peer_info; /* by rank; zeros unless it is near, but see gda_learn_host */
    struct gda_peer_totals totals;

    bool *listed;  /* by rank: whether the options make it a peer */
    bool complete; /* every rank is a peer of every other */
    /* The peers, this rank included, and any other ranks with its host_of. Those with its host_of
     * have the same index at each of them. */
    int *peers, connected, most_connected;
    int *index_of;       /* by rank: its index in `peers`, or -1 */
    int *host_of;        /* by rank: the lowest on its host to which a chain of peers there leads */
    int *team_of, teams; /* by rank; teams are numbered in the order of their lowest ranks */
    int largest_team, smallest_team;
    /* With cross-nic off: each rank's place in its team, and by team the rank with this one's. A
     * place that a team lacks has a number behind the ranks: here `lacked_places` more than it. */
    int *member_of, *rail_peers, lacked_places;
    bool forwards; /* sends to other rails, whose ranks are no peers */
    /* The ranks whose memory is mapped here: the team, and those that the copy path reaches. */
    int local_ranks[GDA_MAX_TEAM], local_count, local_self;
    const int *team; /* each member's rank; a slice of local_ranks */
    int member, members;
    bool lacks_peer_access; /* between some GPUs of this host */
    bool stages_on_host;    /* so the one team has its control words in host memory */

    struct gda_reason *reasons[GDA_PATHS]; /* for gda_comm_passed_over */
};

/* Each collective step of setting up or tearing down, so that ranks out of step are told so. */
enum gda_step {
    GDA_STEP_CREATE,
    GDA_STEP_CONNECT,
    GDA_STEP_SPLIT,
    GDA_STEP_WINDOW,
    GDA_STEP_FREE,
    GDA_STEP_DESTROY,
    GDA_STEP_SHARE,
    GDA_STEP_SUSPEND,
    GDA_STEP_RESUME,
};

/* options.c */
/* Takes the options that ranks need to agree on anything, and opens the exchange's tree. It
 * allocates nothing. */
gda_status gda_bootstrap_init(struct gda_bootstrap *boot, const gda_comm_options *given);
/* Checks the other options, and keeps them. */
gda_status gda_bootstrap_configure(struct gda_bootstrap *boot, const gda_comm_options *given);
void gda_bootstrap_close(struct gda_bootstrap *boot);
/* Records why a path was not taken, unless it has a reason already. Any thread may call these. */
void gda_skip_path(struct gda_bootstrap *boot, gda_path path, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* Records how a path that is taken falls short, once for each format. */
void gda_note_path(struct gda_bootstrap *boot, gda_path path, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* Why it was skipped, and then the notes. The text lasts until the next function is called. */
const char *gda_skip_reason(const struct gda_bootstrap *boot, gda_path path);
void gda_forget_reasons(struct gda_bootstrap *boot);

static inline bool gda_fails_over(const struct gda_bootstrap *boot)
{
    return boot->options.failover == GDA_SWITCH_ON;
}

/* log.c: explains a choice in the debug log, if that is on. */
void gda_log(const struct gda_bootstrap *boot, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* agree.c */
/* The rank that gda_last_error begins with, if ranks have agreed on that error, or else -1. */
int gda_agreed_rank(void);
/* The rest are collective. */
gda_status gda_agree_on(struct gda_bootstrap *boot, enum gda_step step, gda_status mine);
/* Also leaves `*holds` true only if it was on every rank. */
gda_status gda_agree_if(struct gda_bootstrap *boot, enum gda_step step, gda_status mine,
                        bool *holds);
/* All-gather. Allocates `*all`, with a record for each rank, unless it fails. */
gda_status gda_bootstrap_gather(struct gda_bootstrap *boot, enum gda_step step, gda_status mine,
                                const void *record, size_t bytes, void *all);
/* The same for records that are mostly alike. If a tree finds that they are, `*count` is 1 and
 * one stands for all. Otherwise it is the number of ranks. */
gda_status gda_bootstrap_gather_alike(struct gda_bootstrap *boot, enum gda_step step,
                                      gda_status mine, const void *record, size_t bytes, void *all,
                                      int *count);
/* An all-gather of which only the near ranks' records are filled in. With a tree, it also sums the
 * first of `totals` over all ranks and takes the least of the others. They may be NULL. This and
 * the next two give a table for gda_sparse_free. */
#define GDA_TOTALS 6
gda_status gda_bootstrap_gather_near(struct gda_bootstrap *boot, enum gda_step step,
                                     gda_status mine, const void *record, size_t bytes, void *all,
                                     uint64_t totals[GDA_TOTALS]);
/* Only with a tree. Sends to `ranks`, and fills in the records of those that list this one. */
gda_status gda_bootstrap_gather_among(struct gda_bootstrap *boot, enum gda_step step,
                                      gda_status mine, const int *ranks, int count,
                                      const void *record, size_t bytes, void *all);
/* All-gather, of which only the records of boot->peers need be filled in. */
gda_status gda_bootstrap_gather_peers(struct gda_bootstrap *boot, enum gda_step step,
                                      gda_status mine, const void *record, size_t bytes, void *all);
/* Sets boot->near. Unless the exchange fails, it leaves `mine` for the next step to report. */
gda_status gda_find_near(struct gda_bootstrap *boot, gda_status mine);

/* peer_info.c */
/* Fills in all but the set of peers and the IPC socket. */
void gda_peer_info_write(const struct gda_bootstrap *boot, const gda_comm_options *given,
                         const struct gda_device *device, struct gda_peer_info *info);
/* Collective. Sets boot->peer_info and boot->totals, and fails unless ranks agree where they must.
 */
gda_status gda_peer_info_gather(struct gda_bootstrap *boot, gda_status mine,
                                const struct gda_peer_info *own);
/* Keeps the host's name and the timeout of a rank that may not be near. Calls must not overlap. */
void gda_learn_host(struct gda_bootstrap *boot, int rank, const char *host, uint64_t timeout);
/* Collective. Does that for every rank, which is too slow for anything but an error. */
gda_status gda_learn_all_hosts(struct gda_bootstrap *boot);
bool gda_same_process(const struct gda_peer_info *a, const struct gda_peer_info *b);
/* Whether another rank has this one's process and GPU. */
bool gda_shares_runtime(const struct gda_bootstrap *boot);

/* For messages, from any thread. These are 0 and "another host" until they have been learnt. */
static inline uint64_t gda_timeout_of(const struct gda_bootstrap *boot, int rank)
{
    /* Pairs with the release in gda_learn_host. */
    return __atomic_load_n(&boot->peer_info[rank].timeout, __ATOMIC_ACQUIRE);
}

static inline const char *gda_host_name(const struct gda_bootstrap *boot, int rank)
{
    return gda_timeout_of(boot, rank) ? boot->peer_info[rank].host : "another host";
}

/* Gives each NIC a channel, unless the options gave their number. The teams must be known. */
void gda_choose_channels(struct gda_bootstrap *boot);

/* peers.c */
/* Checks the options' list, and describes it in the peer info. */
gda_status gda_list_peers(struct gda_bootstrap *boot, const gda_comm_options *given,
                          struct gda_peer_info *info);
/* Collective, once the hosts are known. Fails unless the lists form a symmetric graph. */
gda_status gda_number_peers(struct gda_bootstrap *boot);

static inline bool gda_is_peer(const struct gda_bootstrap *boot, int rank)
{
    return rank >= 0 && rank < boot->size && boot->listed[rank];
}

/* The rank's index in boot->peers, or -1. */
static inline int gda_peer_index(const struct gda_bootstrap *boot, int rank)
{
    return rank >= 0 && rank < boot->size ? boot->index_of[rank] : -1;
}

/* teams.c */
/* Collective. Finds by trying which ranks could share memory, into boot->host_of. */
gda_status gda_find_hosts(struct gda_bootstrap *boot, gda_status mine);

/* Ranks map each other if `group_of` gives them the same rank, as far as the options allow. */
gda_status gda_form_teams(struct gda_bootstrap *boot, const int *group_of);

/* An endpoint is one channel to one peer. Every rank has room for as many as any has. */
static inline size_t gda_endpoint_count(const struct gda_bootstrap *boot)
{
    return (size_t)boot->most_connected * boot->channels;
}
