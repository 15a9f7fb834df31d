/* The numbers and arguments of the kernels in devkernels/experts/, and the layout of their windows.
 */
#pragma once

#include "devkernels/launch/collectives.h"

/* They follow the numbers of kernels.h, and all call gda_arch_await_stream. */
enum {
    GDA_KERNEL_DISPATCH = GDA_KERNELS,
    GDA_KERNEL_COMBINE,
    GDA_KERNEL_EXPERTS_CONTROL,
    GDA_KERNEL_NORM_BFLOAT16,
    GDA_KERNEL_NORM_BFLOAT16_POLLED,
    GDA_KERNEL_NORM_FLOAT16,
    GDA_KERNEL_NORM_FLOAT16_POLLED,
    GDA_ALL_KERNELS,
};

#ifdef __cplusplus
extern "C" {
#endif
gda_kernel gda_experts_kernel_at(unsigned number);
#ifdef __cplusplus
}
#endif

static inline __attribute__((unused)) gda_kernel gda_any_kernel_at(unsigned number)
{
    return number < GDA_KERNELS ? gda_kernel_at(number) : gda_experts_kernel_at(number);
}

static inline __attribute__((unused)) bool gda_awaits_stream(unsigned number)
{
    return number < GDA_KERNEL_HOST_OP || number >= GDA_KERNELS;
}

#define GDA_SCALE_VALUES 128U /* that share a scale */
#define GDA_MAX_BUCKETS 2048U
#define GDA_COMBINE_ENTRIES 1024U /* that a block looks up at once: at least one token's */

/* Divides numbers below 2 to the 31 by a multiplication. A GPU's division takes 20 instructions. */
struct gda_divisor {
    uint32_t factor, shift;
};

static inline __attribute__((unused)) struct gda_divisor gda_divisor_of(uint32_t by)
{
    struct gda_divisor divisor = {0, 31};

    while (UINT64_C(1) << (divisor.shift - 31) < by)
        divisor.shift++;
    divisor.factor = (uint32_t)(((UINT64_C(1) << divisor.shift) + by - 1) / by);
    return divisor;
}

/* A communicator has one, in its control words. */
struct gda_grid_state {
    uint64_t *running_blocks; /* the collectives' count, for the SM budget */
    uint64_t entered, calls;
};

/* What every launch has: see experts/grid.h. */
struct gda_grid {
    struct gda_budget budget;
    struct gda_grid_state *state;
    uint64_t *activity;
};

/* A caller's rows that another rank may use in place, as that rank maps them. */
struct __attribute__((aligned(16))) gda_offer {
    char *rows; /* or NULL */
    uint32_t count;
};

/*
 * An entry is one of a token's ids. A bucket is what gets one row of a token: an expert, or with
 * `by_rank` a rank. Rank r has the buckets from r * rank_buckets on.
 *
 * A dispatch writes each token's row once, into an outbox in the sender's window, with a list of
 * the tokens of each bucket. A member reads the rows that it needs from there. Other ranks read
 * from a copy of the outbox, which has only their rows, in their own window or in a member's.
 *
 * A combine's rows are read from the experts' buffer, or else written to the landing rows of the
 * tokens' rank.
 *
 * With `flagged`, a rank may offer its caller's rows instead: a combine's to be read, and a
 * dispatch's to be written by the other ranks that have made an offer.
 */

/* What a rank keeps about each rank, itself included. */
struct gda_route {
    char *window;              /* as mapped here, or NULL */
    const char *outbox;        /* where its dispatches are read, in the first half */
    int32_t holder;            /* whose window that is */
    int32_t relay;             /* who gets the copy of this rank's outbox that it reads, or -1 */
    uint32_t copy, relay_copy; /* those two outboxes' numbers in their windows */
    uint64_t origin;           /* its signal's value when the object was made */
    uint64_t sent;             /* what this rank has added to its own signal there */
    uint64_t masked;
};

/* The start of the window. Each word is the number of a call, but for the count of blocks. */
struct gda_experts_state {
    uint64_t sent, blocks_done, arrived;
    uint64_t offers;              /* twice that, and 1 more if the call makes an offer */
    uint64_t calls[GDA_BARRIERS]; /* with `flagged`, takes the place of `sent` for each block */
};

struct gda_choice {
    int32_t id;
    float weight;
};

/* A handle has a head, a range for each local bucket and source, and a slot for each entry. */
struct gda_handle_head {
    uint32_t tokens, unused[3];
};

struct __attribute__((aligned(16))) gda_row_range {
    uint32_t first, count;
    uint32_t landing; /* its first landing row at the source */
    uint32_t before;  /* the source's rows in earlier buckets of this rank */
};

struct __attribute__((aligned(16))) gda_entry_slot {
    int32_t bucket; /* or -1 */
    uint32_t index; /* in its range */
    uint32_t landing;
    uint32_t repeats; /* an earlier entry of the token has the same bucket */
};

struct gda_experts_shape {
    gda_dev_comm comm;
    gda_dev_window window;
    uint32_t experts, rank_experts, buckets, rank_buckets, top_k, hidden, max_tokens;
    uint32_t alignment; /* of packed parts, or 0 if each has the call's capacity */
    uint32_t signal;
    uint32_t pair_rows; /* the most that one rank gets from another */
    uint32_t landing_rows, buffer_rows;
    bool by_rank, forwards, all_mapped;
    bool flagged; /* all are mapped and none can be masked, so blocks tell each other directly */
    struct gda_divisor per_rank, per_token, per_group,
        per_bucket; /* by ranks, top_k, a row's groups, a bucket's experts */
    uint64_t mask_timeout;
    /* In the window. Odd and even calls each have a half. */
    uint64_t routes_at, halves_at, half_bytes, staged_weights_at, staged_at, buffer_at;
    /* In a half, which starts with each rank's stamp for a combine. */
    uint64_t flags_at, flags_bytes, offers_at, firsts_at, landed_weights_at, landed_at, outboxes_at,
        outbox_bytes;
    /* In an outbox, which starts with a head, and where each bucket starts in `order`. */
    uint64_t order_at, choices_at, rows_at;
};

struct gda_outbox_head {
    uint64_t stamp;
    uint64_t weighted; /* whether its choices have weights */
};

enum {
    GDA_PHASE_SEND = 1,
    GDA_PHASE_RECEIVE = 2,
};

struct gda_dispatch_call {
    struct gda_experts_shape shape;
    struct gda_grid grid;
    struct gda_peer_pointers offered; /* `recv`, or zero */
    uint32_t phases, tokens, capacity;
    uint32_t row_bytes, record_bytes; /* without and with scales and padding */
    bool fp8, rounds, transposes, ue8m0;
    const char *send;
    const float *send_scales, *weights;
    const int64_t *ids;
    char *recv, *recv_scales, *handle;
    int32_t *counts, *sources;
    int64_t *recv_ids;
    float *recv_weights;
};

struct gda_combine_call {
    struct gda_experts_shape shape;
    struct gda_grid grid;
    struct gda_peer_pointers offered; /* `send`, or zero */
    uint32_t phases, tokens, rows;
    bool zero_copy;
    bool reads_own; /* this rank's own rows are summed from `send` */
    const char *send, *handle, *bias[2];
    const float *weights, *send_weights;
    char *recv;
    float *recv_weights;
};

enum gda_experts_order {
    GDA_EXPERTS_OPEN,
    GDA_EXPERTS_GET_MASK,
    GDA_EXPERTS_SET_MASK,
    GDA_EXPERTS_CLEAR_MASK,
};

struct gda_experts_control {
    struct gda_experts_shape shape;
    enum gda_experts_order order;
    int32_t rank; /* or -1 for all */
    int32_t *mask;
};

#define GDA_NORM_GROUPS 2048U /* whose sums of squares a block keeps at once: at least a row's */
#define GDA_NORM_SETS 3U      /* of polled memory, which calls take in turn */

/* The window starts with two words for each block: its count of calls, and the `polled_vectors` of
 * the last. Two arrays of flags follow. A set has each rank's header, and then polled data. Odd and
 * even calls each have a half for other data. Either is a share from each rank, and then the sums.
 */
struct gda_norm_call {
    gda_dev_comm comm;
    gda_dev_window window;
    struct gda_grid grid;
    struct gda_peer_pointers input; /* `send`, or zero */
    uint64_t signature;
    uint32_t ranks; /* 1 where `send` is the sum already */
    uint32_t tokens, hidden, vectors;
    uint32_t rows_at_once;                           /* that have GDA_NORM_GROUPS at most */
    uint32_t share;                                  /* the vectors that each rank sums, at most */
    uint32_t headers;                                /* the vectors of a set before its data */
    uint32_t polled_vectors;                         /* that the call uses of its set */
    bool one_shot;                                   /* every rank sums all */
    struct gda_divisor per_rank, per_row, per_share; /* by ranks, and by those numbers of vectors */
    float epsilon, gamma_bias;
    uint64_t sets_at, set_bytes, flags_at, flags_bytes, plain_at, half_bytes;
    const char *send, *residual, *gamma;
    const float *scale;
    char *recv, *recv_residual;
    float *recv_scales;
};
