/*
 * Dispatch and combine for mixture-of-experts layers, as described in docs/experts.md.
 *
 * Every rank makes each call, in the same order, even with no tokens. All arrays are in the
 * communicator's kind of memory, and rows are bf16 unless they are said to be fp8. Rows and handles
 * are aligned to 16 bytes. On a GPU a call is queued on `stream`, in order with the communicator's
 * collectives, and may be captured in a graph; on host memory it has finished on return.
 */
#ifndef GDACTL_EXPERTS_H
#define GDACTL_EXPERTS_H

#include <gdactl/dataplane.h>

typedef struct gda_experts gda_experts;

/* How a rank receives rows. Within each part they are ordered by source rank, and then by token. */
typedef enum gda_row_layout {
    GDA_ROWS_BY_EXPERT, /* a part of `capacity` rows for each local expert */
    GDA_ROWS_PACKED,    /* the same parts, each at the next multiple of `alignment` */
    GDA_ROWS_BY_RANK,   /* one part, with one row for each token that has an expert here */
} gda_row_layout;

#define GDA_MAX_EXPERTS 2048 /* after rounding up to a multiple of the ranks */
#define GDA_MAX_TOP_K 1024

/* The same on all ranks. Zero is the default of the fields after `max_tokens`. */
typedef struct gda_experts_options {
    size_t struct_size;
    unsigned experts; /* rank r has those from r * L on, where L is experts / ranks, rounded up */
    unsigned top_k;   /* ids for each token */
    unsigned hidden;  /* values in a row: a multiple of 128 */
    unsigned max_tokens; /* that one rank dispatches at once */
    gda_row_layout layout;
    unsigned alignment; /* in rows, for GDA_ROWS_PACKED; default: 1 */
    unsigned blocks;    /* thread blocks of a call, as far as they fit; default: a collective's */
    bool forwards;  /* a token goes once to each other team, and not once to each of its ranks */
    bool zero_copy; /* makes the memory of gda_experts_buffer */
    /* In ns. If it is not 0, a rank that has gone, or is this late, is masked and is no error. */
    uint64_t mask_timeout;
} gda_experts_options;

/* Creates or frees what dispatch and combine need for layers of one shape. Collective. The object
 * connects every rank, and takes the highest signal of channel 0 that no other such object has.
 * gda_comm_destroy frees it too. */
GDA_API gda_status gda_experts_create(gda_comm *comm, const gda_experts_options *options,
                                      gda_experts **experts);
GDA_API gda_status gda_experts_destroy(gda_experts *experts);

/* Gives the size of a handle, in which gda_dispatch leaves the routing for gda_combine. Returns the
 * bytes. */
GDA_API size_t gda_experts_handle_bytes(const gda_experts *experts);

/* Locates the memory from which gda_combine need not copy the experts' results. It holds the most
 * rows that a dispatch can give, and their number is stored in `rows` unless that is NULL. After a
 * combine, it may be written again once the object's next call has received. Returns the address,
 * or NULL without the option `zero_copy`. */
GDA_API void *gda_experts_buffer(const gda_experts *experts, size_t *rows);

enum {
    GDA_SEND_PHASE = 1,        /* only send, and leave the rest to gda_experts_receive */
    GDA_SCALES_ROUNDED = 2,    /* round each scale up to a power of two */
    GDA_SCALES_TRANSPOSED = 4, /* a part's scales are [hidden / 128][capacity] */
    GDA_SCALES_UE8M0 = 8,      /* rounded, and as exponents: [hidden / 512][capacity][4] bytes */
};

typedef struct gda_dispatch_args {
    size_t struct_size;
    size_t tokens;
    const void *send;         /* [tokens][hidden] */
    const float *send_scales; /* NULL, or [tokens][hidden / 128] if `send` is fp8 already */
    const int64_t *ids;       /* [tokens][top_k]; -1 is no expert */
    const float *weights;     /* NULL, or [tokens][top_k] */

    void *recv;        /* [rows][hidden] */
    size_t capacity;   /* the rows of `recv`, or with GDA_ROWS_BY_EXPERT those for each expert */
    void *recv_scales; /* NULL, or [rows][hidden / 128] floats, which makes `recv` fp8 (e4m3) */
    void *handle;
    /* Each of these may be NULL. */
    int32_t *counts;     /* rows for each local expert, or with GDA_ROWS_BY_RANK from each rank */
    int32_t *sources;    /* for each row: its rank * max_tokens + its token */
    int64_t *recv_ids;   /* GDA_ROWS_BY_RANK: [rows][top_k] local experts, and -1 for the others */
    float *recv_weights; /* one for each row, or with GDA_ROWS_BY_RANK [rows][top_k] */
    unsigned flags;
} gda_dispatch_args;

/* Sends each token's row to the ranks of its experts. An id that a token repeats gives one row. The
 * same ids give the same order of rows, so this is also the backward pass of gda_combine. An id out
 * of range, or more rows than `capacity`, fails the communicator. */
GDA_API gda_status gda_dispatch(const gda_dispatch_args *args, gda_experts *experts, void *stream);

typedef struct gda_combine_args {
    size_t struct_size;
    size_t tokens; /* as in the dispatch */
    const void *handle;
    const void *send;     /* the experts' results, laid out as the dispatch's `recv` */
    size_t rows;          /* of `send` */
    const float *weights; /* NULL, or [tokens][top_k] to multiply by; not with GDA_ROWS_BY_RANK */
    const void *bias[2];  /* each NULL, or [tokens][hidden] with which the sums start */
    void *recv;           /* [tokens][hidden] */
    /* Both or neither, on all ranks: values that are laid out as the dispatch's `recv_weights`, and
     * are summed into [tokens][top_k]. That is the backward pass for the weights. */
    const float *send_weights;
    float *recv_weights;
    unsigned flags; /* 0 or GDA_SEND_PHASE */
} gda_combine_args;

/* Returns the rows of a dispatch to their tokens, and sums them. Each token's rows are added in the
 * order of its ids, in fp32, and rounded once. Masked ranks' rows are left out. */
GDA_API gda_status gda_combine(const gda_combine_args *args, gda_experts *experts, void *stream);

/* Finishes the object's call that had GDA_SEND_PHASE. Until then that call's outputs and handle
 * must stay valid, the object takes no other call, and no kernel runs for it. */
GDA_API gda_status gda_experts_receive(gda_experts *experts, void *stream);

#define GDA_ALL_RANKS (-1)

/* Reads, sets or clears the mask of ranks that this rank's calls leave out, in stream order. `mask`
 * gets a 1 or 0 for each rank. Setting concerns only the caller. Clearing, of one rank or of
 * GDA_ALL_RANKS, is a call of every rank that is alive, masked or not, and waits for those that it
 * leaves unmasked. They need the option `mask_timeout`. */
GDA_API gda_status gda_experts_get_mask(gda_experts *experts, int32_t *mask, void *stream);
GDA_API gda_status gda_experts_set_mask(gda_experts *experts, int rank, void *stream);
GDA_API gda_status gda_experts_clear_mask(gda_experts *experts, int rank, void *stream);

#endif
