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
static_assert(GDA_STAGES <= 3, "half of a stage's bit is its number");

enum gda_stage_kinds {
    GDA_COPIES_ONLY, /* which spares a kernel the code of reductions */
    GDA_MAY_REDUCE,
};

/* As operands: where `sender` writes its input, or its result, in the slots in `control`. */
GDA_DEVICE char *gda_input_slots(const struct gda_large_call *call, unsigned block,
                                 uint64_t *control, int sender)
{
    return gda_in_slots(gda_block_staging(call, block, control) + sender * call->input_stride);
}

GDA_DEVICE char *gda_result_slots(const struct gda_large_call *call, unsigned block,
                                  uint64_t *control, int sender)
{
    return gda_in_slots(gda_block_staging(call, block, control) +
                        (call->results_at + sender * call->result_stride));
}

/* The member of a list's entry. Each rank starts with the next, so they do not all pick one. */
GDA_DEVICE int gda_member_in_turn(const gda_dev_comm *comm, int entry)
{
    int member = comm->member + 1 + entry;
    return member < comm->members ? member : member - comm->members;
}

GDA_DEVICE bool gda_returns_results(const struct gda_large_call *call)
{
    return GDA_PRIVATE_CACHES && call->returns_results;
}

GDA_DEVICE struct gda_chunk gda_pipeline_chunk(const struct gda_large_call *call, uint64_t barriers,
                                               uint64_t span, uint32_t index)
{
    uint32_t slot = ((uint32_t)barriers + index) % GDA_PIPELINE_SLOTS;
    struct gda_chunk chunk = {index * span, span, slot * call->staging.slot_bytes};

    /* A chunk then keeps its place for twice as long, so a slot's two halves take turns. */
    if (gda_returns_results(call) && index / GDA_PIPELINE_SLOTS % 2)
        chunk.slot_at += call->results_at;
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

GDA_DEVICE uint32_t gda_steps(struct gda_pipeline pipeline)
{
    return pipeline.chunks + GDA_STEP_LAG * (pipeline.stages - 1);
}

/* These two are the work of one warp, or of the whole block. The release pairs with the acquire
 * in gda_barrier_wait. */
GDA_DEVICE void gda_step_signal(gda_group group, const gda_dev_comm *comm, uint32_t step,
                                enum gda_barrier_order order)
{
    const struct gda_large_smem *large = &gda_smem()->large;

    gda_sync(group);
    GDA_EACH_MEMBER (member, group, comm)
        gda_barrier_tell(large->controls[member], comm, GDA_BARRIERS + large->block,
                         large->barriers + step, order);
}

GDA_DEVICE gda_status gda_step_await(gda_group group, const struct gda_common *call, uint32_t step)
{
    const struct gda_large_smem *large = &gda_smem()->large;
    gda_status fault = group.rank == group.size - 1 ? gda_fault_since_reading(&call->comm) : GDA_OK;
    gda_status status = gda_barrier_wait(group, &call->comm, (enum gda_func)call->func,
                                         GDA_BARRIERS + large->block, large->barriers + step);

    return gda_group_status(group, fault != GDA_OK ? fault : status);
}

/* Waits for a word of shared memory to reach a value, and returns what it holds. The warp that
 * writes it has a timeout. */
GDA_DEVICE uint32_t gda_await_warps(const uint32_t *word, uint32_t least)
{
    uint32_t seen;

    GDA_NO_UNROLL
    for (uint64_t spins = 0; (seen = gda_arch_load_block(word)) < least; spins++)
        gda_arch_pause(spins);
    return seen;
}

/* The last warp's part. No worker is two steps ahead of another, so two counts are enough. */
GDA_DEVICE gda_status gda_pipeline_control(const struct gda_common *call, uint32_t workers,
                                           enum gda_barrier_order order)
{
    struct gda_large_smem *large = &gda_smem()->large;
    gda_status status = GDA_OK;

    GDA_NO_UNROLL
    for (uint32_t step = 1; status == GDA_OK && step + GDA_STEP_LAG < gda_steps(large->pipeline);
         step++) {
        /* Pairs with the release in gda_pipeline_work. */
        gda_await_warps(&large->done[step % 2], workers);
        gda_step_signal(gda_warp(), &call->comm, step, order);
        status = gda_step_await(gda_warp(), call, step);
        if (gda_warp().rank != 0)
            continue;
        gda_arch_add_block(&large->done[step % 2], -workers);
        /* Pairs with the acquire in gda_pipeline_work. */
        gda_arch_add_block(&large->ready, status == GDA_OK ? 1 : GDA_PIPELINE_FAILED - (step - 1));
    }
    return status;
}

GDA_DEVICE uint32_t gda_workers(void)
{
    uint32_t warps = gda_all_warps().parts;
    return warps - (warps > 1);
}

/* Makes a warp's share of one chunk of a stage, and returns its next part. */
GDA_DEVICE uint32_t gda_stage_run(const struct gda_large_call *call, uint32_t stage, uint32_t index,
                                  struct gda_partition warps, enum gda_stage_kinds kinds)
{
    const struct gda_smem *smem = gda_smem();
    struct gda_chunk chunk =
        gda_pipeline_chunk(call, smem->large.barriers, smem->large.pipeline.span, index);

    return kinds == GDA_MAY_REDUCE && smem->works[stage].reduction.sources
               ? gda_reduction_run(stage, chunk, warps)
               : gda_copies_run(stage, chunk, warps);
}

/* A worker's part. A block's only warp is its own control warp too. */
GDA_DEVICE gda_status gda_pipeline_work(const struct gda_large_call *call,
                                        enum gda_stage_kinds kinds)
{
    struct gda_large_smem *large = &gda_smem()->large;
    bool alone = GDA_ONE_WARP_BLOCKS && gda_all_warps().parts == 1;
    uint32_t part = gda_all_warps().part;

    GDA_NO_UNROLL
    for (uint32_t step = 1; step < gda_steps(large->pipeline); step++) {
        if (step > GDA_STEP_LAG && alone) {
            gda_status status = gda_step_await(gda_warp(), &call->common, step - GDA_STEP_LAG);
            if (status != GDA_OK)
                return status;
        } else if (step > GDA_STEP_LAG) {
            uint32_t ready = gda_await_warps(&large->ready, step - GDA_STEP_LAG);
            if (gda_arch_any(gda_warp(), ready == GDA_PIPELINE_FAILED))
                return GDA_OK;
        }
        GDA_NO_UNROLL
        for (uint32_t busy = large->busy; busy; busy &= busy - 1) {
            struct gda_partition workers = {part, gda_workers()};
            uint32_t stage = (busy & -busy) / 2, index = step - GDA_STEP_LAG * stage;
            if (index < large->pipeline.chunks)
                part = gda_stage_run(call, stage, index, workers, kinds);
        }
        if (step + GDA_STEP_LAG >= gda_steps(large->pipeline))
            continue;
        gda_sync(gda_warp());
        if (alone)
            gda_step_signal(gda_warp(), &call->common.comm, step, GDA_RELEASE);
        else if (gda_warp().rank == 0)
            gda_arch_add_block(&large->done[step % 2], 1);
    }
    return GDA_OK;
}

/* With one chunk nothing can overlap, so the whole block takes the stages in turn. */
GDA_DEVICE gda_status gda_pipeline_once(const struct gda_large_call *call,
                                        enum gda_barrier_order order, enum gda_stage_kinds kinds)
{
    gda_stage_run(call, 1, 0, gda_all_warps(), kinds);
    if (gda_smem()->large.pipeline.stages < GDA_STAGES)
        return GDA_OK;
    gda_step_signal(gda_block(), &call->common.comm, GDA_STEP_LAG, order);
    gda_status status = gda_step_await(gda_block(), &call->common, GDA_STEP_LAG);
    if (status == GDA_OK)
        gda_stage_run(call, 2, 0, gda_all_warps(), GDA_COPIES_ONLY);
    return status;
}

/* Keeps the call's state in shared memory, since the stages need the registers. A sync must follow.
 */
GDA_DEVICE void gda_pipeline_enter(const struct gda_call_state *state, struct gda_pipeline pipeline)
{
    struct gda_large_smem *large = &gda_smem()->large;

    if (state->group.rank == state->group.size - 1) {
        large->block = state->block;
        large->sequence = state->sequence;
        large->barriers = state->barriers;
        large->pipeline = pipeline;
        large->ready = large->done[0] = large->done[1] = 0;
    }
}

GDA_DEVICE void gda_pipeline_leave(struct gda_call_state *state)
{
    const struct gda_large_smem *large = &gda_smem()->large;

    state->block = large->block;
    state->sequence = large->sequence;
    /* Past every step, and at the slot after the last chunk's. */
    state->barriers = large->barriers + large->pipeline.chunks + GDA_PIPELINE_SLOTS;
}

/* A stage with nothing to do would still cost a GPU 0.6 us in each step. */
GDA_DEVICE void gda_pipeline_find_work(uint32_t stages)
{
    uint32_t busy = 0;

    GDA_NO_UNROLL
    for (uint32_t stage = 0; stage < stages; stage++) {
        const struct gda_work *work = &gda_smem()->works[stage];
        bool found = work->reduction.bytes != 0;
        GDA_EACH_ENTRY (copy, work->reduction.sources ? 0 : work->reduction.targets)
            found |= work->operands.bytes[copy] != 0;
        busy |= (uint32_t)gda_arch_any(gda_block(), found) << stage;
    }
    if (gda_block().rank == 0)
        gda_smem()->large.busy = busy;
    gda_sync(gda_block());
}

/* Runs the listed works, from step 1 on. `order` is for every step's counter. */
GDA_DEVICE gda_status gda_pipeline_run(const struct gda_large_call *call,
                                       struct gda_call_state *state, struct gda_pipeline pipeline,
                                       enum gda_barrier_order order, enum gda_stage_kinds kinds)
{
    gda_status status;

    gda_pipeline_enter(state, pipeline);
    gda_sync(state->group);
    if (pipeline.chunks > 1)
        gda_pipeline_find_work(pipeline.stages);
    if (pipeline.chunks == 1)
        status = gda_pipeline_once(call, order, kinds);
    else if (gda_all_warps().part == gda_workers())
        status = gda_pipeline_control(&call->common, gda_workers(), order);
    else
        status = gda_pipeline_work(call, kinds);
    gda_pipeline_leave(state);
    return gda_group_status(state->group, status);
}
