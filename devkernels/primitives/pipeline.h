/*
 * A pipeline of two or three stages among a team, through slots of staging that have credits.
 *
 * In step t, stage s works on chunk t - 2s, and a member begins step t once all have ended step
 * t - 2. So one counter says both that a chunk has arrived and that a slot is free, four slots are
 * enough, and the counter has a whole step in which to travel. The block's last warp sends and
 * awaits the counters, so that the fences overlap the other warps' work.
 *
 * Step 0 comes before the header exchange, which stands for its counter. Its slot is free by then,
 * because the slots go on in turn from one call to the next.
 */
#pragma once

#include <assert.h>

#include "devkernels/primitives/header.h"

#define GDA_STEP_LAG 2U
#define GDA_PIPELINE_FAILED UINT32_MAX

static_assert(GDA_PIPELINE_SLOTS == 2 * GDA_STEP_LAG, "a slot is written, read and then freed");

/* A member has two sets of slots for each other member, which the first two stages write. */
enum gda_slot_set {
    GDA_INPUT_SLOTS,
    GDA_RESULT_SLOTS,
};

enum gda_stage_kinds {
    GDA_COPIES_ONLY, /* which spares a kernel the code of reductions */
    GDA_MAY_REDUCE,
};

/* The slots that `sender` writes in a member's staging, as an operand. */
GDA_DEVICE char *gda_slots(const struct gda_large_call *call, unsigned block, int member,
                           enum gda_slot_set set, int sender)
{
    uint32_t index = set * GDA_PIPELINE_SLOTS * call->common.comm.members + sender;
    return gda_in_slots(gda_block_staging(call, block, member) + index * call->staging.chunk);
}

/* The member of a list's entry. Each rank starts with the next, so they do not all pick one. */
GDA_DEVICE int gda_member_in_turn(const gda_dev_comm *comm, int entry)
{
    int member = comm->member + 1 + entry;
    return member < comm->members ? member : member - comm->members;
}

GDA_DEVICE struct gda_chunk gda_pipeline_chunk(const struct gda_large_call *call, uint64_t barriers,
                                               uint64_t span, uint32_t index)
{
    uint32_t slot = ((uint32_t)barriers + index) % GDA_PIPELINE_SLOTS;
    struct gda_chunk chunk = {index * span, span,
                              slot * call->common.comm.members * call->staging.chunk};
    return chunk;
}

/* Step 0, for a rank whose first stage has these many copies. A rank that has failed writes
 * nothing, since its peers may not have read the slot. */
GDA_DEVICE void gda_pipeline_start(const struct gda_large_call *call,
                                   const struct gda_call_state *state, int copies)
{
    if (copies)
        gda_block_copy(state->fault ? 0 : copies,
                       gda_pipeline_chunk(call, state->barriers, call->chunk, 0));
    else
        gda_set_copies(0, 0);
}

/* With one chunk, the odd steps are empty. */
GDA_DEVICE uint32_t gda_step_stride(struct gda_pipeline pipeline)
{
    return pipeline.chunks == 1 ? GDA_STEP_LAG : 1;
}

GDA_DEVICE uint32_t gda_steps(struct gda_pipeline pipeline)
{
    return pipeline.chunks + GDA_STEP_LAG * (pipeline.stages - 1);
}

/* These two are one warp's work. */
GDA_DEVICE void gda_step_signal(const struct gda_common *call, uint32_t step,
                                enum gda_barrier_order order)
{
    gda_sync(gda_warp());
    gda_barrier_arrive(gda_warp(), &call->comm, GDA_BARRIERS + gda_smem()->large.block,
                       gda_smem()->large.barriers + step, order);
}

GDA_DEVICE gda_status gda_step_await(const struct gda_common *call, uint32_t step)
{
    gda_group warp = gda_warp();
    gda_status fault = warp.rank == warp.size - 1 ? gda_fault_since_reading(&call->comm) : GDA_OK;
    gda_status status =
        gda_barrier_wait(warp, &call->comm, (enum gda_func)call->func,
                         GDA_BARRIERS + gda_smem()->large.block, gda_smem()->large.barriers + step);

    return gda_group_status(warp, fault != GDA_OK ? fault : status);
}

/* Waits for a word of shared memory to reach a value, and returns what it holds. The warp that
 * writes it has a timeout. */
GDA_DEVICE uint32_t gda_await_warps(const uint32_t *word, uint32_t least)
{
    uint32_t seen;

    GDA_NO_UNROLL
    for (uint64_t spins = 0; (seen = gda_arch_load_block(word)) < least; spins++)
        gda_arch_relax(spins);
    return seen;
}

/* The last warp's part. No worker is two steps ahead of another, so two counts are enough. */
GDA_DEVICE gda_status gda_pipeline_control(const struct gda_common *call,
                                           struct gda_pipeline pipeline,
                                           enum gda_barrier_order order, uint32_t workers)
{
    struct gda_smem *smem = gda_smem();
    uint32_t stride = gda_step_stride(pipeline);
    gda_status status = GDA_OK;

    GDA_NO_UNROLL
    for (uint32_t step = stride; status == GDA_OK && step + GDA_STEP_LAG < gda_steps(pipeline);
         step += stride) {
        /* Pairs with the release in gda_pipeline_work. */
        gda_await_warps(&smem->large.done[step % 2], workers);
        gda_step_signal(call, step, order);
        status = gda_step_await(call, step);
        if (gda_warp().rank != 0)
            continue;
        gda_arch_add_block(&smem->large.done[step % 2], -workers);
        /* Pairs with the acquire in gda_pipeline_work. */
        gda_arch_add_block(&smem->large.ready,
                           status == GDA_OK ? stride : GDA_PIPELINE_FAILED - (step - stride));
    }
    return status;
}

GDA_DEVICE uint32_t gda_workers(void)
{
    uint32_t warps = gda_all_warps().parts;
    return warps - (warps > 1);
}

/* Makes a worker's share of a step, and returns its next part. */
GDA_DEVICE uint32_t gda_step_work(const struct gda_large_call *call, uint32_t step, uint32_t part,
                                  enum gda_stage_kinds kinds)
{
    const struct gda_smem *smem = gda_smem();

    GDA_NO_UNROLL
    for (uint32_t stage = 0; stage < smem->large.pipeline.stages; stage++) {
        uint32_t index = step - GDA_STEP_LAG * stage;
        if (index >= smem->large.pipeline.chunks)
            continue;
        struct gda_partition workers = {part, gda_workers()};
        struct gda_chunk chunk =
            gda_pipeline_chunk(call, smem->large.barriers, smem->large.pipeline.span, index);
        part = kinds == GDA_MAY_REDUCE && smem->works[stage].reduction.sources
                   ? gda_reduction_run(stage, chunk, workers)
                   : gda_copies_run(stage, chunk, workers);
    }
    return part;
}

/* A worker's part. A block's only warp is its own control warp too. */
GDA_DEVICE gda_status gda_pipeline_work(const struct gda_large_call *call,
                                        enum gda_barrier_order order, enum gda_stage_kinds kinds)
{
    struct gda_smem *smem = gda_smem();
    const struct gda_pipeline *pipeline = &smem->large.pipeline;
    bool alone = GDA_ONE_WARP_BLOCKS && gda_all_warps().parts == 1;
    uint32_t part = gda_all_warps().part;

    GDA_NO_UNROLL
    for (uint32_t step = gda_step_stride(*pipeline); step < gda_steps(*pipeline);
         step += gda_step_stride(*pipeline)) {
        if (step > GDA_STEP_LAG && alone) {
            gda_status status = gda_step_await(&call->common, step - GDA_STEP_LAG);
            if (status != GDA_OK)
                return status;
        } else if (step > GDA_STEP_LAG) {
            uint32_t ready = gda_await_warps(&smem->large.ready, step - GDA_STEP_LAG);
            if (gda_arch_any(gda_warp(), ready == GDA_PIPELINE_FAILED))
                return GDA_OK;
        }
        part = gda_step_work(call, step, part, kinds);
        if (step + GDA_STEP_LAG >= gda_steps(*pipeline))
            continue;
        gda_sync(gda_warp());
        if (alone)
            gda_step_signal(&call->common, step, order);
        else if (gda_warp().rank == 0)
            gda_arch_add_block(&smem->large.done[step % 2], 1);
    }
    return GDA_OK;
}

/* Runs the listed works, from step 1 on. `order` is that of the counters. */
GDA_DEVICE gda_status gda_pipeline_run(const struct gda_large_call *call,
                                       struct gda_call_state *state, struct gda_pipeline pipeline,
                                       enum gda_barrier_order order, enum gda_stage_kinds kinds)
{
    struct gda_smem *smem = gda_smem();

    if (state->group.rank == 0) {
        smem->large.block = state->block;
        smem->large.sequence = state->sequence;
        smem->large.barriers = state->barriers;
        smem->large.pipeline = pipeline;
        smem->large.ready = smem->large.done[0] = smem->large.done[1] = 0;
    }
    gda_sync(state->group);
    gda_status status = gda_all_warps().part == gda_workers()
                            ? gda_pipeline_control(&call->common, pipeline, order, gda_workers())
                            : gda_pipeline_work(call, order, kinds);
    state->block = smem->large.block;
    state->sequence = smem->large.sequence;
    /* Past every step, and at the slot after the last chunk's. */
    state->barriers = smem->large.barriers + smem->large.pipeline.chunks + GDA_PIPELINE_SLOTS;
    return gda_group_status(state->group, status);
}
