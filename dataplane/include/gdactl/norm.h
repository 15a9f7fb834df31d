/* An all-reduce fused with a residual and RMSNorm, as described in docs/experts.md. */
#ifndef GDACTL_NORM_H
#define GDACTL_NORM_H

#include <gdactl/dataplane.h>

typedef struct gda_norm gda_norm;

/* Creates or frees what gda_all_reduce_norm needs for rows of `hidden` values. Collective. `hidden`
 * is a multiple of 128, up to 262,144. A call with more than `max_tokens` rows takes several
 * kernels. gda_comm_destroy frees the object too. */
GDA_API gda_status gda_norm_create(gda_comm *comm, unsigned hidden, unsigned max_tokens,
                                   gda_norm **norm);
GDA_API gda_status gda_norm_destroy(gda_norm *norm);

/* The arrays are in the communicator's kind of memory, and aligned to 16 bytes but for the scales.
 * Ranks must agree on `tokens` and `type`. An output that is not in place overlaps nothing. */
typedef struct gda_norm_args {
    size_t struct_size;
    size_t tokens;
    gda_type type;        /* GDA_BFLOAT16 or GDA_FLOAT16 */
    const void *send;     /* [tokens][hidden] */
    const void *residual; /* NULL, or likewise */
    const void *gamma;    /* [hidden] */
    float epsilon, gamma_bias;
    void *recv_residual; /* the sum plus the residual; may be `residual` or `send` */
    void *recv;          /* its norm; may be `send` unless it is fp8 or `recv_residual` is */
    /* Either of these makes `recv` fp8 (e4m3). */
    const float *scale; /* one value, by which the norm is divided */
    float *recv_scales; /* gets [tokens][hidden / 128], as from gda_dispatch */
} gda_norm_args;

/* Sums rows over all ranks, adds a residual, and normalises each row. `recv_residual` gets h, the
 * result of gda_all_reduce plus `residual`. `recv` gets h / sqrt(mean(h * h) + epsilon) * (gamma +
 * gamma_bias), computed in fp32. A row's bits depend neither on `tokens` nor on the other rows, the
 * grid or the processor. The call is queued as a collective is. */
GDA_API gda_status gda_all_reduce_norm(const gda_norm_args *args, gda_norm *norm, void *stream);

#endif
