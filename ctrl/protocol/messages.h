/*
 * What a job's service and its clients say to each other. Like the dataplane's own records, these
 * are in the byte order of the hosts. Text follows a struct, or stands alone, with no terminator.
 *
 * A job lives in generations. A death fails the generation, and with it every communicator, and a
 * shrink begins the next. So does growing, which is a shrink that waits for newcomers. A group is
 * the ranks of one communicator, within one generation.
 *
 * A job of independent ranks has one generation. Its first service only passes their standby
 * addresses to rank 0. The first rank of its succession that has not gone then runs the service.
 */
#pragma once

#include "ctrl/protocol/connection.h"
#include "ctrl/protocol/observe.h"

/* Raise it in any release that changes a message. Another version is refused at its hello. */
#define PROTOCOL_VERSION 2
/* How a MSG_CLOSE begins its text if the rank's communicator has failed. */
#define HAS_FAILED "has failed: "
#define DEFAULT_LIVENESS (10 * GDA_SECOND)
/* A thread that wakes several times a second takes a longer gap for a suspension. */
#define SHORTEST_PAUSE (1500 * GDA_MILLISECOND)

enum {
    CAUSE_SIZE = 448,
    REPORTED_GROUPS = 8,
    TREE_SUCCESSORS = 32,
};

enum message_type {
    /* Every version begins with these two, and with a hello's first field. */
    MSG_HELLO,     /* struct service_hello */
    MSG_REFUSED,   /* struct failure and text; GDA_PENDING asks the client to try again */
    MSG_WELCOME,   /* struct welcome */
    MSG_HEARTBEAT, /* both ways; a rank's has a struct report */

    /* From a rank */
    MSG_TRACE,  /* struct trace_head, and what its kind says */
    MSG_GATHER, /* struct gather and a record */
    MSG_CLOSE,  /* struct gather, and perhaps why: the rank has finished with the group */
    MSG_SHRINK, /* struct gather, for its timeout and the members to grow to or 0; its last error */
    MSG_LEAVE,
    MSG_EXIT, /* its process is exiting normally, without having left */

    /* To a rank */
    MSG_GATHERED,  /* struct gathered and the records */
    MSG_FAILED,    /* struct failure and text; a rank sends it too, for its communicator */
    MSG_SURVIVORS, /* struct gathered and the ranks, as int32_t */

    /* An observer asks, and is answered with the same type. */
    MSG_STATUS, /* struct job_summary, then each rank_summary unless the question is empty */
    MSG_STOP,

    MSG_LAUNCHER, /* the first of those between a launcher and its agents */

    /* To an independent rank */
    MSG_GONE = 64, /* struct gathered; then for each, its number as int32_t and why, terminated */
    MSG_WARNING,   /* text */
    MSG_STANDBYS,  /* struct standby, for each of some ranks */

    /* From a rank whose group has a tree */
    MSG_WITHDRAW = 80, /* struct gather: its GATHER_IN_TREE has ended */
    MSG_PUT,           /* struct record_request and a record */
    MSG_GET, /* struct record_request and members, as int32_t; the answer has a struct gathered */

    /* Between ranks. Each begins with the size of a member's record or of its words, as uint64_t.
     */
    MSG_ALL_GATHER,
    MSG_ALL_REDUCE,
    MSG_CLASSIFY,
};

enum role {
    ROLE_UNAUTHENTICATED,
    ROLE_RANK,
    ROLE_AGENT,
    ROLE_OBSERVER,
};

/* Values of a hello's `independent`, besides 0. */
enum {
    INDEPENDENT_BY_ADDRESS = 1,
    INDEPENDENT_BY_ID,
};

struct service_hello {
    uint32_t version, role;
    int32_t index, size; /* a rank and the job's size, or an agent's host */
    int32_t pid;
    char host[64];
    uint32_t independent;
    uint64_t liveness; /* used if the service was started without one */
};

struct welcome {
    uint64_t liveness;
    uint32_t generation, may_shrink;
    int64_t grows_to; /* if the rank is a newcomer, which must ask for that size too; or 0 */
    char owner[96];   /* the process that runs the service, for messages */
    char number[16];  /* of the job */
};

struct gather {
    uint64_t group, timeout;
    uint32_t generation;
    int32_t member, members;
    uint16_t flags;
    uint16_t sequence; /* counts an independent group's gathers */
};

enum {
    GATHER_ANSWERED = 1, /* by an earlier service, so only the others may still need the record */
    GATHER_LEAVING = 2,  /* the rank is destroying the communicator */
    GATHER_IN_TREE = 4,  /* it only says that the rank has been waiting in its group's tree */
};

struct record_request {
    struct gather header;
    uint32_t key, bytes; /* of each record */
};

/* Where a rank listens: for its children in a tree, or if it is independent to run the service. */
struct standby {
    char host[46]; /* numeric, or empty for that of the first service */
    uint16_t port; /* 0 if it is not known */
    int32_t pid, rank;
};

/* The order in which independent ranks take over the service. The first `window` that have not gone
 * know every rank's standby address, and the others know only theirs. */
struct succession {
    int size, window, stride;
};

struct gathered {
    uint64_t group;
    uint32_t generation;
    uint32_t alike; /* the records were all the same, and only one follows */
};

/* Special values of a group's number. */
enum {
    WHOLE_JOB,
    THE_SHRINK,
    FIRST_GROUP,
};

/* Is set in the number of a split's group, and of any other that is not counted. */
#define PART_OF_JOB (UINT64_C(1) << 63)

struct failure {
    uint64_t group;
    uint32_t generation, status;
};

struct group_report {
    uint64_t group, started;
    uint64_t unchanged;  /* ns since `started` last grew */
    char collective[24]; /* the collective that it is in, or empty */
    uint64_t may_mask;   /* that call can end without a member that is late */
};

struct traffic {
    uint64_t collectives, collective_bytes;
    uint64_t sent_bytes; /* on the mapped path, only those of collectives and sends */
    uint64_t waited;     /* ns in which a wait for a peer was late */
};

/* Only the groups that are in use are sent. */
struct report {
    struct traffic traffic; /* of all its communicators, past ones too */
    int32_t gpu;
    uint32_t paths;
    char nics[128];
    uint64_t clock; /* its own time */
    struct activity_report activity;
    struct fallback_report fallback;
    struct group_report groups[REPORTED_GROUPS];
};

enum rank_state {
    RANK_ABSENT,
    RANK_JOINED,
    RANK_LEFT,
    RANK_DEAD,
    RANK_ENDED, /* without having joined */
};

struct job_summary {
    char number[16], name[256], cause[CAUSE_SIZE];
    char trace_error[256]; /* why the trace has ended early, or empty */
    uint64_t age, liveness;
    int32_t size, joined, pid;
    uint32_t shrinks;
};

struct rank_summary {
    uint32_t state;
    int32_t pid;
    uint8_t gathering, shrinking;
    uint8_t lags; /* others have waited a while for it, in a collective or a gather */
    uint8_t unused[5];
    uint64_t silence;
    char host[64];
    struct straggle straggle;
    struct report report;
};

/* How often each end of a connection sends a heartbeat. As far as the liveness allows, a service
 * gets at most 2,048 a second. */
static inline uint64_t heartbeat_period(uint64_t liveness, int ranks)
{
    uint64_t period = ranks > 2048 ? (uint64_t)ranks * GDA_SECOND / 2048 : GDA_SECOND;

    return liveness / 10 < period ? liveness / 10 : period;
}

/* The silence after which one end takes the other for dead. */
static inline uint64_t longest_silence(uint64_t liveness)
{
    return liveness - liveness / 5;
}

/* The time since *last, which it advances. It is capped, so that a process that was suspended or
 * starved does not take its own pause for the other end's silence. */
static inline uint64_t time_awake(uint64_t *last, uint64_t liveness)
{
    uint64_t now = gda_now(), passed = now - *last;

    *last = now;
    return passed < liveness / 4 ? passed : liveness / 4;
}

/* handshake.c: the connecting end of the protocol, for ranks, agents and observers. */

struct service_hello hello_from(enum role role, int index);

/* One attempt. GDA_PENDING where a later one may succeed, and GDA_ERR_UNREACHABLE for a key that
 * the other end does not have. Every failure sets the message. */
gda_status service_connect(const struct credentials *credentials, const struct service_hello *hello,
                           uint64_t deadline, struct connection **opened, struct welcome *welcome);

struct address standby_address(const struct standby *standby, const struct address *first);

struct succession succession_of(int size, bool is_tree);

static inline int succession_rank(const struct succession *succession, int place)
{
    return (int)((int64_t)place * succession->stride % succession->size);
}

/* Says that a rank is paused, or for a silence of 0 that it has resumed. */
void pause_text(char text[static CAUSE_SIZE], int rank, int pid, const char *host,
                uint64_t silence);

/* A timeout that does not count the time for which this process is suspended, and that the program
 * can cut short. */
struct patience {
    uint64_t left, last;
    const int *cancel; /* or NULL */
    uint64_t period;   /* between two checks; a gap that is much longer is a pause */
};
struct patience patience_start(uint64_t timeout, const int *cancel);
/* GDA_OK while the wait may go on. Otherwise GDA_ERR_TIMEOUT, or GDA_ERR_ABORTED with a message. */
gda_status patience_check(struct patience *patience);
/* When to call that again. */
uint64_t patience_next(const struct patience *patience);

gda_status service_connect_with(const struct credentials *credentials,
                                const struct service_hello *hello, struct patience *patience,
                                struct connection **opened, struct welcome *welcome);

/* Exponential backoff between attempts. *delay starts as 0. False at the deadline. */
bool backoff_sleep(uint64_t *delay, uint64_t deadline);

/* Says when to send a heartbeat, and when the service has been silent for too long. */
struct heartbeat {
    uint64_t liveness, period, last_check, silence, next_due;
};
struct heartbeat heartbeat_start(uint64_t liveness, int ranks);
bool heartbeat_is_due(struct heartbeat *heartbeat);
/* The connection may be NULL. */
bool heartbeat_timed_out(struct heartbeat *heartbeat, struct connection *connection);

/* The longest that the caller may wait between calls of the two above. */
int heartbeat_poll_ms(const struct heartbeat *heartbeat);
