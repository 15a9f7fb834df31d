/* Arranges teams in levels, sizes the slots between them, and schedules a call. */
#pragma once

#include "devkernels/launch/collectives.h"

/* What each message has before a call takes another block. */
#define GDA_BLOCK_MESSAGE 32768U

/* Each level cuts the teams, or the groups of the level below, into the fewest runs that are no
 * longer than the radix. The runs are as equal as can be, so their sizes differ by at most one. */
struct gda_levels {
    int top;
    unsigned items[GDA_LEVELS + 1]; /* that a level groups */
    unsigned fewest[GDA_LEVELS], most[GDA_LEVELS];
    unsigned first[GDA_LEVELS + 1]; /* the sum of `most` below each level */
    unsigned pass_bits;             /* one for each level whose groups differ */
    unsigned pieces;                /* the product of `fewest` */
};

/* A radix of 0 has no limit. */
struct gda_levels gda_levels_of(unsigned teams, unsigned radix);

/* A team's position in its group at each level, and the group's number. */
struct gda_team_path {
    unsigned positions[GDA_LEVELS], groups[GDA_LEVELS];
};

struct gda_team_path gda_team_path_of(const struct gda_levels *levels, unsigned team);
/* The team with that position at one level, and otherwise the path's. It must exist. */
unsigned gda_neighbour_team(const struct gda_levels *levels, struct gda_team_path path, int level,
                            unsigned position);
/* The team whose slices a piece of the rails' buffers holds in a pass, or -1. */
int gda_team_of_piece(const struct gda_levels *levels, unsigned pass, unsigned piece);

struct gda_limits;

/* The arguments of a call that its schedule depends on. */
struct gda_inter_request {
    enum gda_func func;
    uint64_t bytes; /* of its count */
    struct gda_seat self, root;
    bool averages, scales; /* the second: its inputs are pre-multiplied */
    gda_type type;
    bool reaches_windows; /* the network moves the program's memory with no staging */
};

/* Sets the limits' levels, and the sizes of what a block has in the net window. */
void gda_size_slots(struct gda_limits *limits);
uint64_t gda_inter_block_bytes(const struct gda_limits *limits);
uint64_t gda_signature_set_bytes(const struct gda_limits *limits);
uint64_t gda_signatures_bytes(const struct gda_limits *limits); /* of all blocks */
/* The passes in which a reduce-scatter or an all-gather serves every rank. */
unsigned gda_passes(const struct gda_limits *limits);

/* All ranks come to the same grid, chunks and parts. */
unsigned gda_schedule_blocks(const struct gda_limits *limits, enum gda_func func, uint64_t bytes);
struct gda_schedule gda_schedule_of(const struct gda_limits *limits,
                                    const struct gda_inter_request *request);
