/* The part of a communicator that checks, plans and launches collectives, sends and receives. */
#pragma once

#include "dataplane/collectives/activity.h"
#include "dataplane/collectives/policy.h"
#include "dataplane/memory/buffers.h"
#include "dataplane/private.h"
#include "dataplane/rma/rma.h"
#include "devkernels/launch/collectives.h"

struct gda_premul {
    bool used;
    gda_type type;
    uint64_t scalar;
    const void *scalar_at;
};

/* The ranks that may be running kernels on a GPU, or none on host memory. */
struct gda_sharers {
    unsigned all, in_process;
};

struct gda_collectives {
    struct gda_bootstrap *boot;
    const struct gda_device *device;
    struct gda_control *control;
    const struct gda_windows *windows;
    const struct gda_net *net;
    struct gda_rma *rma;
    struct gda_buffers *buffers;

    struct gda_limits limits;
    /* What all calls have in common stays filled in, to keep small calls fast. */
    struct gda_one_shot_call small;
    struct gda_packets_call packets;
    struct gda_short_call short_call;
    struct gda_large_call large;
    struct gda_inter_call inter;
    gda_dev_pipes pipes;
    size_t list_at;  /* the control word where a long list of transfers starts */
    size_t rooms_at; /* in the net window: the staging of long transfers */

    /* Between teams, in one allocation. The ranks are those that the two algorithms connect. */
    struct gda_seat *seats; /* by rank */
    int *neighbours, *rail_peers;
    size_t neighbour_count, rail_peer_count;

    struct gda_block tables, activity;
    uint64_t bytes, mapped_bytes; /* for gda_activity and gda_progress */
    uint64_t masks;               /* atomic: some experts have had a mask_timeout */
    struct gda_trace *trace;
    uint64_t *trace_ring; /* as kernels see it, or NULL */
    struct gda_premul *premuls;
    size_t premul_count;

    struct gda_sharers sharers;
    struct gda_budget budget;
    /* The blocks that the process's communicators on this GPU could ask for at once, and the most
     * that need no budget. The second is 0 unless this one is in budget.c's list. */
    unsigned demand, fits;
    unsigned widest; /* the most blocks that one of its launches asks for */
    LIST_ENTRY(gda_collectives) entry;
};

/* setup.c */
/* Once the teams are known: sets the limits, and returns the number of control words, with its own
 * zeroed ones behind those of handles.h. A whole team comes to the same. */
size_t gda_collectives_lay_out(struct gda_collectives *state);
/* Collective, and the last step of making a communicator. */
gda_status gda_collectives_open(struct gda_collectives *state);
/* Undoes as much as was done, after the communicator's windows have been released. */
void gda_collectives_close(struct gda_collectives *state);
/* Launches behind the communicator's earlier kernels, whichever stream they are on. */
gda_status gda_launch_in_order(struct gda_collectives *state, unsigned kernel, unsigned blocks,
                               unsigned lanes, const void *args, void *stream);

/* inter_team.c */
/* Makes the tables of the collectives between teams. */
gda_status gda_inter_team_open(struct gda_collectives *state);
/* Connects the ranks that a collective needs, unless there are too many to stage for. */
gda_status gda_inter_team_connect(struct gda_collectives *state, enum gda_func func);

/* budget.c */
gda_status gda_budget_share(struct gda_collectives *state, struct gda_share *share);
/* Once the limits are final, with this rank's own share. */
void gda_budget_join(struct gda_collectives *state, struct gda_share share);
/* For launches that ask for more blocks than a collective. Alone on the GPU they get them all. */
void gda_budget_widen(struct gda_collectives *state, unsigned blocks);
void gda_budget_part(struct gda_collectives *state);
/* What a launch of so many blocks is to keep to. */
struct gda_budget gda_budget_of(const struct gda_collectives *state, unsigned blocks);

/* calls.c and transfers.c. `state` is NULL if the caller's communicator is. */
gda_status gda_collective_run(struct gda_collectives *state,
                              const struct gda_collective *collective, void *stream);
gda_status gda_collective_plan(struct gda_collectives *state,
                               const struct gda_collective *collective, struct gda_launch *launch);

enum gda_overlap {
    GDA_OVERLAP_REFUSED,
    GDA_OVERLAP_ALLOWED, /* of a call's buffers, whose result is then undefined */
};

/* An empty call has no blocks. */
gda_status gda_transfers_plan(struct gda_collectives *state, const gda_transfer *transfers,
                              size_t count, const gda_transfer_options *options,
                              enum gda_overlap overlap, void *stream, struct gda_launch *launch);
gda_status gda_collectives_pipes(const struct gda_collectives *state, gda_dev_pipes *pipes);

/* arguments.c */
gda_status gda_check_type(gda_type type);
/* Checks that kernels can use the buffer. `mapping` may be NULL. */
gda_status gda_check_buffer(struct gda_collectives *state, const char *name, const void *start,
                            size_t bytes, gda_type type, struct gda_mapping *mapping);
/* The GDA_ADDRESS of bytes that this rank can put from, and `writers` to; or 0. The library has
 * window 0. */
uint64_t gda_net_address(const struct gda_collectives *state, const void *start, size_t bytes,
                         const int *writers, size_t count);

/* An argument that only this rank's kernel uses. An empty one may be anything. */
struct gda_array {
    const char *name;
    const void *start;
    size_t bytes;
    unsigned alignment;
    bool optional;
};
gda_status gda_check_arrays(struct gda_collectives *state, const struct gda_array *arrays,
                            size_t count);
/* Sets the call's operation and scalar, for its type. */
gda_status gda_set_op(struct gda_collectives *state, gda_op op, struct gda_common *call);
/* `state` may be NULL here too. */
gda_status gda_premul_create(struct gda_collectives *state, const void *scalar, gda_type type,
                             gda_scalar where, gda_op *op);
gda_status gda_premul_destroy(struct gda_collectives *state, gda_op op);
