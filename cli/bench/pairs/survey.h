/* What rank 0 knows of the ranks and links, and how it decides what to test and what is slow. None
 * of this communicates or reads a clock. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "ctrl/files/load.h"
#include "dataplane/base/error.h"

#define PAIRS_WHY 200
/* Rounds between two gatherings of the results. */
#define PAIRS_BATCH 4
/* A link is slow below this part of what comparable links, or its saved run, reach. */
#define PAIRS_SLOW 0.8F
/* Twice a path, plus one for a link that leaves its host. */
#define PAIRS_KINDS (2 * GDA_PATH_COPY + 2)

/* What a rank says of itself. */
struct pairs_identity {
    int32_t rank, gpu;
    char host[64], nics[128];
    char error[PAIRS_WHY]; /* why it takes no part, or no more */
};

struct pairs_rank {
    struct pairs_identity is;
    int local;                    /* its number among the ranks of its host */
    int rail, position;           /* the set of ranks that it is paired with, and its place there */
    int reached, missed, retries; /* tests with other hosts: passed, failed, and repeated */
};

/* One direction between two ranks. */
struct pairs_link {
    float bandwidth, latency; /* the best so far, in GB/s and microseconds; 0 if never measured */
    float fresh;              /* the bandwidth in this pass */
    float baseline;           /* in the saved run, or 0 */
    uint8_t path, tests;
    uint8_t steady;   /* tests since the bandwidth last rose much */
    uint8_t outpaced; /* of those, the ones in which the controls were much faster */
    bool control;     /* it has shown itself to be typical */

    /* The same in both directions */
    uint8_t failures; /* of the latest tests, in a row */
    bool corrupts;
    const char *error; /* of the latest test that failed */
};

struct pairs_level {
    float typical, peak; /* the upper quartile of the links, and about the best */
};

enum pairs_patience {
    PAIRS_USUAL,
    PAIRS_HASTY,   /* one of the two has reached no other host */
    PAIRS_PATIENT, /* the pair has failed before */
};

/* What a rank is to do in one round. */
struct pairs_order {
    int32_t peer; /* -1 for none */
    uint8_t patience;
    bool times_latency;
    uint16_t trials;
};

/* What came of it. */
struct pairs_sample {
    float bandwidth, latency; /* to the peer; 0 if not measured */
    uint32_t path;
    int32_t status;
    uint64_t wrong; /* bytes from the peer */
    char error[PAIRS_WHY];
};

struct pairs_ends {
    int from, to;
};

/* Starts as zero, but for the first two. */
struct pairs {
    double minimum; /* GB/s, or 0 */
    bool by_rails;

    int ranks, rails, width; /* `width` is the size of the largest rail */
    struct pairs_rank *each;
    int *members;             /* by rail and position: a rank, or -1 */
    struct pairs_link *links; /* by sender and the receiver's position */
    uint64_t kinds;           /* a bit for each that has been measured */
    struct pairs_level levels[PAIRS_KINDS];

    int pass, round;          /* pass 0 tests every pair, and later ones test some again */
    struct pairs_ends *queue; /* the pairs that a later pass has yet to test */
    size_t queued;
    uint64_t pause; /* in ns, before the rounds that were last planned */
    float *sorted;  /* room for a figure of every link */
    struct arena arena;
};

/* survey.c */

/* `ranks` are in the order of their numbers. */
gda_status pairs_open(struct pairs *pairs, const struct pairs_identity *ranks, int count);
void pairs_close(struct pairs *pairs);

/* The two must be on one rail. */
struct pairs_link *pairs_link(const struct pairs *pairs, struct pairs_ends ends);
/* Steps through all links by sender and receiver. Start with PAIRS_START. */
bool pairs_next(const struct pairs *pairs, struct pairs_ends *ends);
#define PAIRS_START ((struct pairs_ends){0, -1})

bool pairs_leaves_host(const struct pairs *pairs, struct pairs_ends ends);
/* Links are comparable if this is the same. It is below 2 for one that was never measured. */
unsigned pairs_kind(const struct pairs *pairs, struct pairs_ends ends);
bool pairs_both_live(const struct pairs *pairs, struct pairs_ends ends);

/* Sorts into pairs->sorted the figures above 0 of one kind's links, and returns how many. */
size_t pairs_sort(const struct pairs *pairs, unsigned kind,
                  float (*figure)(const struct pairs_link *link));
float pairs_bandwidth(const struct pairs_link *link);

/* Takes one test's samples: that of `ends.from`, and that of `ends.to`. */
void pairs_record(struct pairs *pairs, struct pairs_ends ends, const struct pairs_sample *from,
                  const struct pairs_sample *to);

/* judge.c */

/* Compares the links, at the end of a pass. */
void pairs_judge(struct pairs *pairs);
/* Whether another test could change what is said of a link that works. */
bool pairs_in_doubt(const struct pairs *pairs, struct pairs_ends ends);

struct pairs_verdict {
    bool dead, slow, below_minimum, regressed;
    bool undecided; /* it looked slow, but so did the controls */
};
struct pairs_verdict pairs_verdict(const struct pairs *pairs, struct pairs_ends ends);

/* schedule.c */

/* Round-robin schedule: a position's partner in one of the `width - 1 + width % 2` rounds that pair
 * every two. For an odd width the result may be `width`, which means no partner. */
int pairs_partner(int width, int round, int position);
int pairs_rounds(const struct pairs *pairs);

/* Fills in each rank's next orders, and returns how many rounds they take, or 0 at the end. */
int pairs_plan(struct pairs *pairs, struct pairs_order (*orders)[PAIRS_BATCH]);
