/*
 * A launch's blocks: which of them work, what they tell the host, and their flags to a team.
 *
 * Every block waits for all blocks of all ranks, so none can do another's work afterwards, as a
 * collective's do. Those that the SM budget admits share the whole call out among themselves.
 */
#pragma once

#include "devkernels/experts/lanes.h"
#include "devkernels/primitives/budget.h"
#include "devkernels/primitives/header.h"

/* A block that stays. One that must end at once has a count of 0. */
struct gda_worker {
    uint32_t index, count;
};

/* The fields of gda_grid_state.entered. */
#define GDA_ONE_STARTED 1U
#define GDA_ONE_STAYED (1U << 10)
#define GDA_ONE_NUMBERED (1U << 20)
#define GDA_ENTERED(word, one) ((uint32_t)(word) / (one) % GDA_ONE_STAYED)

GDA_OUTLINED struct gda_worker gda_number_worker(const struct gda_grid *grid)
{
    uint64_t *entered = &grid->state->entered;
    bool stays = gda_budget_admits(&grid->budget, grid->state->running_blocks);
    uint64_t seen = gda_arch_reserve(entered, GDA_ONE_STARTED + stays * GDA_ONE_STAYED);
    struct gda_worker worker = {GDA_ENTERED(seen, GDA_ONE_STAYED), 0};

    if (!stays)
        return worker;
    /* The others need only room on the GPU to start, so this needs no timeout. */
    for (uint64_t spins = 0; GDA_ENTERED(seen, GDA_ONE_STARTED) < gda_block_count(); spins++) {
        gda_arch_relax(spins);
        seen = gda_arch_load(entered);
    }
    worker.count = GDA_ENTERED(seen, GDA_ONE_STAYED);
    seen = gda_arch_reserve(entered, GDA_ONE_NUMBERED);
    if (GDA_ENTERED(seen, GDA_ONE_NUMBERED) == worker.count - 1)
        gda_arch_store(entered, 0);
    return worker;
}

/* A block that stays must end with gda_worker_leave. */
GDA_DEVICE struct gda_worker gda_worker_enter(const struct gda_grid *grid)
{
    struct gda_worker worker = {gda_block_index(), gda_block_count()};
    uint32_t *numbered = gda_experts_smem()->worker;

    if (!gda_budget_applies(&grid->budget))
        return worker;
    if (gda_block().rank == 0) {
        worker = gda_number_worker(grid);
        numbered[0] = worker.index;
        numbered[1] = worker.count;
    }
    gda_sync(gda_block());
    worker.index = numbered[0];
    worker.count = numbered[1];
    return worker;
}

GDA_DEVICE void gda_worker_leave(const struct gda_grid *grid)
{
    if (!gda_budget_applies(&grid->budget))
        return;
    gda_sync(gda_block());
    if (gda_block().rank == 0)
        gda_arch_add(grid->state->running_blocks, UINT64_MAX);
}

/* Words that each block of the grid has are kept up by the workers in turn. */
#define GDA_EACH_BLOCK_OF(block, worker)                                                           \
    GDA_NO_UNROLL                                                                                  \
    for (uint32_t block = (worker).index; (block) < gda_block_count(); (block) += (worker).count)

struct gda_interval {
    uint32_t begin, end;
};

GDA_DEVICE uint32_t gda_share_start(uint32_t count, uint32_t index, uint32_t workers)
{
    if (GDA_LIKELY(!(workers & (workers - 1))))
        return (uint32_t)((uint64_t)count * index >> __builtin_popcount(workers - 1));
    return count / workers * index + count % workers * index / workers;
}

/* A worker's share of `count` things. */
GDA_DEVICE struct gda_interval gda_share_of(struct gda_worker worker, uint32_t count)
{
    struct gda_interval span = {gda_share_start(count, worker.index, worker.count),
                                gda_share_start(count, worker.index + 1, worker.count)};
    return span;
}

/* The lane that writes the word of gda_comm_activity. */
GDA_DEVICE bool gda_reports(struct gda_worker worker)
{
    return worker.index == 0 && gda_block().rank == gda_block().size - 1;
}

/* Only starts to load the count of calls and the fault, so that they share a trip with others. */
GDA_DEVICE struct gda_pair gda_report_load(const struct gda_grid *grid, const gda_dev_comm *comm,
                                           struct gda_worker worker)
{
    struct gda_pair loaded = {0, 0};

    if (gda_reports(worker)) {
        loaded.low = gda_arch_load(&grid->state->calls);
        loaded.high = gda_arch_load(comm->wait.abort_flag);
    }
    return loaded;
}

/* `calls` is 1 if this launch starts a call, and `func` is NONE if it waits for no rank. A launch
 * that follows a fault would take the place of the call that failed. */
GDA_DEVICE void gda_report_start(const struct gda_grid *grid, struct gda_worker worker,
                                 struct gda_pair loaded, unsigned calls, enum gda_func func)
{
    uint64_t idle = loaded.high ? 0 : (loaded.low + calls) << 8;

    if (!gda_reports(worker))
        return;
    gda_experts_smem()->idle = idle;
    if (!idle)
        return;
    gda_arch_store(&grid->state->calls, idle >> 8);
    gda_arch_store(grid->activity, func == GDA_FUNC_NONE ? idle : idle | GDA_BUSY | func);
}

/* A kernel cannot end before a store to the host has arrived, so this comes as soon as every rank
 * has made the call. */
GDA_DEVICE void gda_report_idle(const struct gda_grid *grid, struct gda_worker worker)
{
    if (gda_reports(worker) && gda_experts_smem()->idle)
        gda_arch_store(grid->activity, gda_experts_smem()->idle);
}

/* A word for each block of each rank, in every rank's window. It holds a call's number, above bits
 * that are the caller's. The ranks are one team. */
struct gda_flags {
    const gda_dev_comm *comm;
    const gda_dev_window *window;
    uint64_t at, number;
    struct gda_divisor per_rank;
    enum gda_func func;
};

#define GDA_FLAG_BITS 4

/* With GDA_READS_DONE it only lets the ranks overwrite what the block has read. */
GDA_DEVICE void gda_flags_store(struct gda_flags flags, struct gda_worker worker, unsigned bits,
                                enum gda_barrier_order order)
{
    uint32_t ranks = (uint32_t)flags.comm->size;
    uint64_t value = flags.number << GDA_FLAG_BITS | bits;

    gda_sync(gda_block());
    GDA_EACH (peer, 0, ranks) {
        uint64_t *theirs =
            (uint64_t *)(flags.window->extents[peer].base + flags.at) + flags.comm->rank;
        /* Pairs with the acquire in gda_flag_await. */
        if (order == GDA_RELEASE)
            gda_prepare_publish();
        GDA_EACH_BLOCK_OF (block, worker)
            gda_publish(theirs + block * ranks, value);
    }
}

/* Shares the flags out among a block's lanes. The first are those of the first worker. */
#define GDA_EACH_FLAG(flag, flags)                                                                 \
    GDA_EACH (flag, 0, (uint32_t)(flags).comm->size * gda_block_count())

GDA_DEVICE uint32_t gda_rank_of_flag(struct gda_flags flags, uint32_t flag)
{
    return flag - gda_divide(flag, flags.per_rank) * (uint32_t)flags.comm->size;
}

GDA_DEVICE gda_status gda_flag_await(struct gda_flags flags, uint32_t flag, unsigned *bits)
{
    const uint64_t *word = (const uint64_t *)(flags.window->base + flags.at) + flag;
    struct gda_spin spin = {0, 0};
    uint64_t value;

    /* Pairs with the release in gda_flags_store. */
    while ((value = gda_arch_load_acquire(word)) >> GDA_FLAG_BITS != flags.number) {
        gda_status status =
            gda_spin_on_member(&spin, flags.comm, flags.func, (int)gda_rank_of_flag(flags, flag));
        if (GDA_UNLIKELY(status != GDA_OK))
            return status;
    }
    *bits = value % (1U << GDA_FLAG_BITS);
    return GDA_OK;
}

/* Synchronises the block, and tells the other ranks if a lane has raised a fault. */
GDA_DEVICE bool gda_block_succeeds(const gda_dev_comm *comm, gda_status status)
{
    if (GDA_LIKELY(!gda_arch_any(gda_block(), status != GDA_OK)))
        return true;
    gda_broadcast_fault(gda_block(), comm);
    return false;
}

/* By the offers in shared memory. */
enum gda_flag_senders {
    GDA_AWAIT_ALL,
    GDA_AWAIT_OFFERING,
    GDA_AWAIT_STAGING,
};

/* Returns false after a fault. */
GDA_DEVICE bool gda_flags_await(struct gda_flags flags, enum gda_flag_senders awaited)
{
    const struct gda_offer *offers = gda_experts_smem()->offers;
    gda_status status = GDA_OK;
    unsigned bits;

    GDA_EACH_FLAG (flag, flags)
        if (status == GDA_OK &&
            (awaited == GDA_AWAIT_ALL ||
             !offers[gda_rank_of_flag(flags, flag)].rows == (awaited == GDA_AWAIT_STAGING)))
            status = gda_flag_await(flags, flag, &bits);
    return gda_block_succeeds(flags.comm, status);
}
