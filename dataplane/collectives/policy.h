/* The limits of a communicator's collectives: blocks, packets and staging. Every rank comes to the
 * same. */
#pragma once

#include "dataplane/collectives/levels.h"

/* More lanes would slow a one-shot's barriers by more than they save. */
#define GDA_ONE_SHOT_LANES 256U
#define GDA_STAGING_LIMIT (UINT64_C(64) << 20) /* with up to 16 teams */

/* A pipeline's slot holds an input and a result from each member. */
#define GDA_SLOT_CHUNKS(members) (2 * (members))

struct gda_shape {
    bool gpu;
    unsigned ranks, teams;
    unsigned members, fewest; /* of this rank's team, and of the smallest */
    unsigned fixed_blocks;    /* or 0 */
    unsigned largest;         /* the members of the largest team */
    unsigned radix;           /* the most teams that are reduced in one step, or 0 for all */
    bool forwards;            /* sends keep to their rails */
};

struct gda_limits {
    struct gda_shape shape;
    unsigned resident; /* the blocks that fit the device at once */
    unsigned blocks;   /* no collective has more */
    unsigned lanes;

    unsigned staged_blocks; /* that have staging and packet buffers */
    /* A packet buffer's packets before the data and of data, and the most that a one-shot uses. */
    unsigned packet_lead, packet_units, one_shot_units;
    bool reads_results;   /* of a staged two-shot, where otherwise their owners write them */
    bool returns_results; /* an all-reduce's results overwrite their staged inputs; CPU only */
    unsigned chunk;
    /* Between teams: */
    struct gda_levels levels;
    unsigned net_blocks, net_slot;                /* the first: the blocks that have slots */
    unsigned all_to_all_blocks, all_to_all_chunk; /* the second is 0 if there are too many ranks */

    unsigned pipes, pipe_share_bits, intra_ring, inter_ring;
    unsigned room_bytes; /* for each pipe's long transfers between teams, whatever their peers */
};

/* The bytes of each area of staging. */
struct gda_areas {
    uint64_t intra_block, intra_pipes; /* in the control words */
    uint64_t inter_slots, inter_pairs, inter_counts, inter_pipes, inter_rooms; /* in a window */
};

/* One rank's share of a device, in blocks. */
struct gda_share {
    unsigned resident;
    unsigned launch; /* for one collective */
    unsigned budget; /* for all its communicators together */
};

/* For each of `sharers` ranks on a GPU that holds `capacity` blocks at once. */
struct gda_share gda_policy_share(struct gda_shape shape, unsigned capacity, unsigned sharers);

struct gda_limits gda_policy_limits(struct gda_shape shape);
/* The caller then does this with every rank's share, each of which has at least one block. */
void gda_policy_lower(struct gda_limits *limits, struct gda_share share);
/* For a GPU whose staging between teams turns out to be in host memory. */
void gda_policy_stage_on_host(struct gda_limits *limits, bool on_sockets);
struct gda_areas gda_policy_areas(const struct gda_limits *limits);
uint64_t gda_staging_bytes(const struct gda_limits *limits);

/* The resident grid for moving this many bytes. */
unsigned gda_policy_blocks(const struct gda_limits *limits, uint64_t bytes);
