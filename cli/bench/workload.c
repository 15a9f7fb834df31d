/* Fills, makes and checks one collective call. */
#include "cli/bench/workload.h"

#include <stdlib.h>

#include "cli/bench/pattern.h"
#include "cli/bench/reference.h"
#include "dataplane/base/error.h"

bool workload_reduces(enum gda_func func)
{
    return func == GDA_FUNC_ALL_REDUCE || func == GDA_FUNC_REDUCE ||
           func == GDA_FUNC_REDUCE_SCATTER;
}

bool workload_has_root(enum gda_func func)
{
    return func == GDA_FUNC_BROADCAST || func == GDA_FUNC_REDUCE;
}

bool workload_is_sliced(enum gda_func func)
{
    return func == GDA_FUNC_REDUCE_SCATTER || func == GDA_FUNC_ALL_GATHER ||
           func == GDA_FUNC_ALL_TO_ALL || func == GDA_FUNC_ALL_TO_ALL_V;
}

/* Varying parts run from empty to twice the average, and each rank sends and receives one of each
 * length. They keep the average's alignment. */
static uint64_t part_count(const struct workload *work, int ranks, int from, int to)
{
    uint64_t vector = 16 / reference_size(work->type), grain = work->count % vector ? 1 : vector;

    if (work->func != GDA_FUNC_ALL_TO_ALL_V || ranks == 1)
        return work->count;
    return 2 * work->count / grain * (uint64_t)((from + to) % ranks) / (uint64_t)(ranks - 1) *
           grain;
}

static uint64_t part_offset(const struct workload *work, int ranks, int from, int to)
{
    uint64_t offset = 0;

    for (int before = 0; before < to; before++)
        offset += part_count(work, ranks, from, before);
    return offset;
}

uint64_t workload_sent(const struct workload *work, int ranks)
{
    return workload_is_sliced(work->func) && work->func != GDA_FUNC_ALL_GATHER
               ? part_offset(work, ranks, 0, ranks)
               : work->count;
}

uint64_t workload_received(const struct workload *work, int ranks)
{
    return workload_is_sliced(work->func) && work->func != GDA_FUNC_REDUCE_SCATTER
               ? part_offset(work, ranks, 0, ranks)
               : work->count;
}

void workload_in_place(struct workload *work, const gda_comm *comm, char *whole)
{
    char *own = whole + (uint64_t)gda_comm_rank(comm) * work->count * reference_size(work->type);

    if (work->func == GDA_FUNC_ALL_TO_ALL_V || work->func == GDA_FUNC_SEND)
        return;
    work->send = work->func == GDA_FUNC_ALL_GATHER ? own : whole;
    work->recv = work->func == GDA_FUNC_REDUCE_SCATTER ? own : whole;
}

gda_status workload_write_parts(gda_comm *comm, const struct workload *work)
{
    int rank = gda_comm_rank(comm), ranks = gda_comm_size(comm);

    if (work->func != GDA_FUNC_ALL_TO_ALL_V)
        return GDA_OK;
    uint64_t *parts = calloc(2 * (size_t)ranks, sizeof *parts);
    if (!parts)
        return gda_out_of_memory();
    for (int to = 0; to < ranks; to++) {
        parts[to] = part_count(work, ranks, rank, to);
        parts[ranks + to] = part_offset(work, ranks, rank, to);
    }
    gda_status status =
        gda_private_copy(comm, work->parts, parts, 2 * (size_t)ranks * sizeof *parts);
    free(parts);
    return status;
}

/* The output is one run of elements, or one from each rank. */
static int runs_of(const gda_comm *comm, const struct workload *work)
{
    if (work->func == GDA_FUNC_BARRIER ||
        (work->func == GDA_FUNC_REDUCE && work->root != gda_comm_rank(comm)))
        return 0;
    return workload_is_sliced(work->func) && !workload_reduces(work->func) ? gda_comm_size(comm)
                                                                           : 1;
}

static gda_status expect(const gda_comm *comm, const struct workload *work, int run,
                         struct pattern *pattern)
{
    int rank = gda_comm_rank(comm), ranks = gda_comm_size(comm);
    struct pattern_source source = {work->type, work->op, work->seed, 0, work->count};

    if (workload_reduces(work->func)) {
        source.first = work->func == GDA_FUNC_REDUCE_SCATTER ? (uint64_t)rank * work->count : 0;
        return pattern_of_reduction(pattern, comm, source);
    }
    if (work->func == GDA_FUNC_ALL_TO_ALL || work->func == GDA_FUNC_ALL_TO_ALL_V) {
        source.first = part_offset(work, ranks, run, rank);
        source.count = part_count(work, ranks, run, rank);
    }
    int sender = work->func == GDA_FUNC_SEND ? (rank + ranks - 1) % ranks : run;
    pattern_of_rank(pattern, work->func == GDA_FUNC_BROADCAST ? work->root : sender, source);
    return GDA_OK;
}

gda_status workload_fill(gda_comm *comm, const struct workload *work)
{
    int rank = gda_comm_rank(comm);
    struct pattern pattern;
    char *at = work->recv;

    for (int run = 0; run < runs_of(comm, work); run++) {
        GDA_TRY(expect(comm, work, run, &pattern));
        GDA_TRY(pattern_poison(comm, &pattern, at));
        at += pattern.count * pattern.size;
    }
    if (work->func == GDA_FUNC_BARRIER || (work->func == GDA_FUNC_BROADCAST && work->root != rank))
        return GDA_OK;
    pattern_of_inputs(&pattern, work->type, work->op, work->seed, rank,
                      workload_sent(work, gda_comm_size(comm)));
    GDA_TRY(pattern_fill(comm, &pattern, work->send));
    return workload_write_parts(comm, work);
}

gda_status workload_check(gda_comm *comm, const struct workload *work, uint64_t *wrong)
{
    struct pattern pattern;
    const char *at = work->recv;

    for (int run = 0; run < runs_of(comm, work); run++) {
        GDA_TRY(expect(comm, work, run, &pattern));
        GDA_TRY(pattern_check(comm, &pattern, at, wrong));
        at += pattern.count * pattern.size;
    }
    return GDA_OK;
}

gda_status workload_op(gda_comm *comm, const struct workload *work, gda_op *op)
{
    uint64_t scalar = pattern_scalar(work->type, gda_comm_rank(comm));

    *op = (gda_op)work->op;
    if (work->op != REFERENCE_MULSUM)
        return GDA_OK;
    return gda_op_create_premul_sum(comm, &scalar, work->type, GDA_SCALAR_IMMEDIATE, op);
}

static gda_parts parts_of(const gda_comm *comm, const struct workload *work)
{
    size_t capacity = workload_sent(work, gda_comm_size(comm));

    return (gda_parts){.struct_size = sizeof(gda_parts),
                       .send_counts = work->parts,
                       .send_offsets = work->parts + gda_comm_size(comm),
                       .send_capacity = capacity,
                       .recv_capacity = capacity,
                       .flags = GDA_LEARN_COUNTS | GDA_PACK_OFFSETS};
}

static void ring_of(const gda_comm *comm, const struct workload *work, gda_transfer ring[2])
{
    int rank = gda_comm_rank(comm), ranks = gda_comm_size(comm);

    ring[0] = (gda_transfer){work->send, work->count, work->type, (rank + 1) % ranks, false};
    ring[1] = (gda_transfer){work->recv, work->count, work->type, (rank + ranks - 1) % ranks, true};
}

gda_status workload_launch(gda_comm *comm, const struct workload *work, gda_op op, void *stream)
{
    char *send = work->send, *recv = work->recv;
    gda_type type = work->type;
    size_t count = work->count;
    gda_transfer ring[2];
    gda_parts parts;

    switch (work->func) {
    case GDA_FUNC_ALL_REDUCE: return gda_all_reduce(send, recv, count, type, op, comm, stream);
    case GDA_FUNC_REDUCE: return gda_reduce(send, recv, count, type, op, work->root, comm, stream);
    case GDA_FUNC_BROADCAST:
        return gda_broadcast(send, recv, count, type, work->root, comm, stream);
    case GDA_FUNC_REDUCE_SCATTER:
        return gda_reduce_scatter(send, recv, count, type, op, comm, stream);
    case GDA_FUNC_ALL_GATHER: return gda_all_gather(send, recv, count, type, comm, stream);
    case GDA_FUNC_ALL_TO_ALL: return gda_all_to_all(send, recv, count, type, comm, stream);
    case GDA_FUNC_ALL_TO_ALL_V:
        parts = parts_of(comm, work);
        return gda_all_to_all_v(send, recv, &parts, type, comm, stream);
    case GDA_FUNC_SEND:
        ring_of(comm, work, ring);
        return gda_send_recv(ring, 2, NULL, comm, stream);
    default: return gda_comm_barrier(comm, stream);
    }
}

gda_status workload_plan(gda_comm *comm, const struct workload *work, gda_op op, void *stream,
                         struct gda_launch *launch)
{
    struct gda_collective collective = {work->func, work->send, work->recv, work->count,
                                        work->type, op,         work->root, NULL};
    gda_transfer ring[2];
    gda_parts parts;

    if (work->func == GDA_FUNC_SEND) {
        ring_of(comm, work, ring);
        return gda_private_plan_send_recv(ring, 2, comm, stream, launch);
    }
    if (work->func == GDA_FUNC_ALL_TO_ALL_V) {
        parts = parts_of(comm, work);
        collective.parts = &parts;
        collective.count = 0;
    }
    return gda_private_plan(&collective, comm, launch);
}
