#include "tests/dataplane/stage.h"

#include "cli/bench/pattern.h"
#include "cli/bench/reference.h"

gda_comm_options stage_options(const struct rank *self, gda_exchange *borrowed)
{
    *borrowed = self->comm->exchange;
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

char *stage_output(const struct rank *self, const struct scatter *call)
{
    return call->recv ? call->recv
                      : call->send + (size_t)self->rank * call->count * reference_size(call->type);
}

void stage_fill(struct rank *self, const struct scatter *call)
{
    struct pattern pattern;

    if (call->recv) {
        pattern_of_slice(&pattern, self->comm, call->type, call->op, call->seed, call->count);
        MUST(pattern_poison(self->comm, &pattern, call->recv));
    }
    pattern_of_inputs(&pattern, call->type, call->op, call->seed, self->rank,
                      call->count * (uint64_t)self->size);
    MUST(pattern_fill(self->comm, &pattern, call->send));
}

gda_status stage_launch(struct rank *self, const struct scatter *call)
{
    uint64_t scalar = pattern_scalar(call->type, self->rank);
    gda_op op = (gda_op)call->op;

    if (call->op == REFERENCE_MULSUM)
        MUST(gda_op_create_premul_sum(self->comm, &scalar, call->type, GDA_SCALAR_IMMEDIATE, &op));
    gda_status status = gda_reduce_scatter(call->send, stage_output(self, call), call->count,
                                           call->type, op, self->comm, self->stream);
    if (call->op == REFERENCE_MULSUM)
        MUST(gda_op_destroy(self->comm, op));
    return status;
}

void stage_check(struct rank *self, const struct scatter *call)
{
    struct pattern pattern;
    uint64_t wrong = 0;

    MUST(gda_comm_sync(self->comm, self->stream));
    pattern_of_slice(&pattern, self->comm, call->type, call->op, call->seed, call->count);
    MUST(pattern_check(self->comm, &pattern, stage_output(self, call), &wrong));
    if (wrong)
        gda_fail(GDA_OK, "%llu wrong of %llu: type %d, op %d, seed %llu, %d ranks, %s",
                 (unsigned long long)wrong, (unsigned long long)call->count, call->type, call->op,
                 (unsigned long long)call->seed, self->size, call->recv ? "apart" : "in place");
    CHECK(wrong == 0);
}

void stage_scatter(struct rank *self, const struct scatter *call)
{
    stage_fill(self, call);
    MUST(stage_launch(self, call));
    stage_check(self, call);
}

uint64_t stage_packet_bytes(const struct rank *self)
{
    return UINT64_C(8) * self->comm->limits.packet_blocks * self->comm->limits.packet_units;
}

uint64_t stage_read_bytes(const struct rank *self)
{
    return 8 * stage_packet_bytes(self) + 4104;
}
