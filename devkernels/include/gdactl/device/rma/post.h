/*
 * The state of one lane's call through the engine or a NIC. Private.
 *
 * ptxas gives a kernel the registers of all the functions in its deepest call together. So this
 * lies on the stack, functions take only its address, and each reads it anew after a call of its
 * own.
 */
#pragma once

#include <gdactl/device/rma/mlx5_wqe.h>
#include <gdactl/device/rma/trigger_ring.h>

#define GDA_SQ_MAX_WQES 2U /* that one lane submits at once */

/* How far the inline part of a put on a direct channel has come. */
enum gda_put_stage {
    GDA_PUT_NOT_BEGUN,
    GDA_PUT_RESERVED,
    GDA_PUT_WRITTEN,
    GDA_PUT_DONE,
};

struct gda_post {
    struct gda_trigger trigger;
    struct gda_wait_control wait;
    const struct gda_net_queues *net;
    uint64_t *signals_out;
    int32_t peer;
    uint32_t first_endpoint;
    uint8_t stage;
    bool direct, requested;
    bool delivers; /* it is a fallback that returns only when it has arrived */

    /* The rest starts without a value. */
    uint64_t ticket; /* the position in the ring or the send queue after the call */
    struct gda_spin spin;
    struct gda_trigger whole; /* while a fallback posts it in parts */
    struct gda_sq *queue;
    struct gda_wqe wqes[GDA_SQ_MAX_WQES];
    uint32_t count, flags; /* of the WQEs, and for their doorbell */
    uint64_t first, end;   /* the slots of the lane's coalesced group */
    uint64_t packet[2];
};

GDA_DEVICE const struct gda_net_queues *gda_queues_of(const struct gda_post *post)
{
    const struct gda_net_queues *net = post->net;

    GDA_ASSUME_GLOBAL(net);
    return net;
}

/* Makes a failed wait the communicator's error, where nothing could go on after it. */
GDA_OUTLINED gda_status gda_post_fault(const struct gda_post *post, enum gda_func func,
                                       gda_status status)
{
    gda_arch_cas(post->wait.abort_flag, 0,
                 GDA_FAULT(status, func, GDA_MISMATCH_NONE, post->net->rank, post->peer));
    return GDA_FAULT_STATUS(gda_read_fault(post->wait));
}
