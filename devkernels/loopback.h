/* The start-up check of the direct path: a put, an accumulate and a signal from a NIC to itself. */
#pragma once

#include <gdactl/device.h>

#include "devkernels/launch/kernels.h"

GDA_DEVICE gda_status gda_loopback_try(const struct gda_loopback *check)
{
    /* The put is too long to go inline, so the NIC has to fetch it. */
    enum {
        WORDS = 4,
        SUM = 2 * WORDS,
        SIGNAL,
    };
    const uint64_t pattern = UINT64_C(0x0123456789abcdef);
    struct gda_sq *queue = check->queue;
    struct gda_key signals = queue->peer_signals;
    uint64_t *words = (uint64_t *)signals.address;
    struct gda_wqe wqes[] = {
        {(uintptr_t)(words + WORDS), signals.address, 0, signals.relaxed, check->local_key,
         8 * WORDS, GDA_MLX5_WRITE, 0},
        gda_direct_scratch_wqe(queue, GDA_MLX5_ADD, (uintptr_t)(words + SUM), signals.strict,
                               -pattern),
        gda_direct_scratch_wqe(queue, GDA_MLX5_ADD, (uintptr_t)(words + SIGNAL), signals.strict, 1),
        gda_direct_flush_read(queue),
    };
    struct gda_post post;
    gda_status status = GDA_OK;

    /* An earlier check, of other queues, may have left its results. */
    gda_arch_store(words + SUM - 1, 0);
    gda_arch_store(words + SIGNAL, 0);
    gda_arch_store(words + WORDS - 1, pattern);
    gda_arch_store(words + SUM, pattern + 5);
    post.wait = check->wait;
    post.queue = queue;
    for (unsigned i = 0; status == GDA_OK && i < sizeof wqes / sizeof *wqes; i++)
        status = gda_sq_submit_one(&post, wqes[i], 0);
    if (status == GDA_OK)
        status = gda_sq_await(&post, GDA_DEFAULT_TIMEOUT);
    if (status != GDA_OK)
        return status;
    return gda_arch_load_acquire(words + SIGNAL) == 1 && gda_arch_load(words + SUM) == 5 &&
                   gda_arch_load(words + SUM - 1) == pattern
               ? GDA_OK
               : GDA_ERR_MISMATCH;
}
