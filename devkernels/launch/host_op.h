/* A host op: one call of the device API, made by a host thread or by a kernel of one lane. */
#pragma once

#include <gdactl/device.h>

struct gda_host_op {
    enum gda_opcode opcode;
    gda_channel channel;
    gda_place to, from;
    uint64_t bytes;
    gda_increment increment; /* an accumulate's value is its `by` */
    uint64_t *failure;       /* where the kernel leaves a status that is not GDA_OK */
};

/* A flush with a request does not wait. */
GDA_DEVICE gda_status gda_host_op_run(const struct gda_host_op *op, const gda_call *call)
{
    gda_group self = gda_thread();
    gda_channel channel = op->channel;

    switch (op->opcode) {
    case GDA_DO_PUT: return gda_put(self, channel, op->to, op->from, op->bytes, call);
    case GDA_DO_GET: return gda_get(self, channel, op->to, op->from, op->bytes, call);
    case GDA_DO_SIGNAL: return gda_signal(self, channel, op->increment, call);
    case GDA_DO_PUT_SIGNAL:
        return gda_put_signal(self, channel, op->to, op->from, op->bytes, op->increment, call);
    case GDA_DO_ACCUMULATE:
        return gda_accumulate(self, channel, op->to, (int64_t)op->increment.by, call);
    case GDA_DO_FENCE: return gda_fence(self, channel);
    default:
        if (!call || channel.path == GDA_PATH_MAPPED)
            return gda_flush(self, channel);
        return gda_net_call(self, channel, gda_trigger_of(GDA_DO_FLUSH, NULL), GDA_OWN_PATH, call);
    }
}

/* A host op on the caller's stream. Only the peer and the index of its channel count. */
struct gda_stream_op {
    struct gda_host_op op;
    gda_dev_comm comm;
    bool waits; /* for the condition, in place of an opcode */
    gda_condition condition;
};

/* The stream's later work cannot see a status, so any failure is the communicator's. */
GDA_DEVICE void gda_stream_op_run(const struct gda_stream_op *args)
{
    const gda_dev_comm *comm = &args->comm;
    struct gda_host_op op = args->op;

    op.channel = gda_channel_to(comm, op.channel.peer, op.channel.index);
    gda_status status =
        args->waits ? gda_wait(gda_thread(), op.channel, args->condition, GDA_DEFAULT_TIMEOUT)
                    : gda_host_op_run(&op, NULL);
    if (status == GDA_OK && op.bytes && op.channel.path != GDA_PATH_MAPPED)
        status = gda_flush(gda_thread(), op.channel);
    if (status == GDA_OK)
        return;
    gda_raise(comm,
              GDA_FAULT(status, GDA_FUNC_STREAM, GDA_MISMATCH_NONE, comm->rank, op.channel.peer));
    gda_broadcast_fault(gda_thread(), comm);
}
