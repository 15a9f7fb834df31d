/* `gdactl bench pairs`: the bandwidth from every rank to every other, or along each rail. */
#pragma once

#include "cli/bench/bench.h"

struct pairs_rank {
    int rail, position; /* the set of ranks that it is paired with, and its position there */
};

struct pairs_link {
    float bandwidth; /* GB/s */
    uint32_t path;   /* none where nothing was measured */
};

struct pairs {
    const struct bench_config *config;
    int ranks, rails, width;            /* `width` is the size of the largest rail */
    const struct bench_device *devices; /* by rank, as is `each` */
    struct pairs_rank *each;
    int *members;             /* by rail and position: a rank, or -1 */
    struct pairs_link *links; /* by sender and the receiver's position */
};

/* Round-robin schedule: a position's partner in one of the `width - 1 + width % 2` rounds that pair
 * every two. For an odd width the result may be `width`, which means no partner. */
int pairs_partner(int width, int round, int position);

/* How many links are below the minimum. */
int pairs_failures(const struct pairs *pairs);

/* Prints the matrix, and names what is slow. */
gda_status pairs_report(const struct pairs *pairs);
