/* Second communicators, and a checked reduce-scatter. */
#include "tests/dataplane/stage.h"

#include "cli/bench/workload.h"
#include "dataplane/collectives/plan.h"

gda_comm_options stage_options(const struct rank *self, gda_exchange *borrowed)
{
    *borrowed = self->comm->boot.exchange;
    borrowed->release = NULL;
    borrowed->watch = NULL;
    return (gda_comm_options){
        .struct_size = sizeof(gda_comm_options),
        .rank = self->rank,
        .size = self->size,
        .exchange = borrowed,
        .memory = self->job.memory,
        .gpu = gda_comm_gpu(self->comm),
        .channels = self->job.channels,
        .timeout = self->job.timeout,
        .nics = gda_comm_nics(self->comm),
    };
}

gda_comm *stage_parity_comm(const struct rank *self)
{
    gda_exchange exchange;
    gda_comm_options options = stage_options(self, &exchange);
    int peers[GDA_MAX_TEAM];
    gda_comm *comm = NULL;

    for (int rank = self->size - 1; rank >= 0; rank--)
        if (rank % 2 == self->rank % 2)
            peers[options.peer_count++] = rank;
    options.peers = peers;
    MUST(gda_comm_create(&options, &comm));
    return comm;
}

char *stage_window(struct rank *self, size_t bytes)
{
    gda_window *window = NULL;

    MUST(gda_window_alloc(self->comm, bytes, &window));
    return gda_window_base(window);
}

void stage_scatter(struct rank *self, const struct scatter *call)
{
    struct workload work = {
        GDA_FUNC_REDUCE_SCATTER, call->type, call->op, 0, call->count, call->seed, call->send,
        .recv = call->recv};
    uint64_t wrong = 0;

    if (!call->recv)
        workload_in_place(&work, self->comm, call->send);
    MUST(workload_fill(self->comm, &work));
    MUST(workload_launch(self->comm, &work, (gda_op)call->op, self->stream));
    MUST(gda_comm_sync(self->comm, self->stream));
    MUST(workload_check(self->comm, &work, &wrong));
    CHECK(wrong == 0);
}

uint64_t stage_packet_bytes(const struct rank *self)
{
    struct gda_limits limits = self->comm->collectives.limits;
    struct gda_shape shape = limits.shape;

    /* Ranks must agree on it, and teams may differ in size. */
    shape.members = shape.fewest;
    limits.one_shot_units = gda_policy_limits(shape).one_shot_units;
    return gda_one_shot_limit(&limits);
}

void stage_limit_packets(const struct rank *self)
{
    struct gda_limits *limits = &self->comm->collectives.limits;
    unsigned units = 4 * limits->one_shot_units / limits->shape.members;

    limits->packet_units = units > 2 ? units : 2;
}

uint64_t stage_read_bytes(const struct rank *self)
{
    return 4 * stage_packet_bytes(self) + 4104;
}
