/*
 * The SM budget: the most blocks that a process's communicators together keep on a GPU.
 *
 * A block that would exceed it ends at once, and a block of the same launch adopts its work. A
 * launch's leader always stays, and adopts the lowest block first. Block b waits only for block b
 * of other ranks, so the lowest unfinished one runs everywhere, and nothing can deadlock while the
 * GPU holds the leaders. Each further launch gets half of what is left, so that a third one is not
 * starved.
 */
#pragma once

#include "devkernels/primitives/reduce_copy.h"

GDA_VARIABLE uint64_t gda_running_blocks;

/* Each GDA_BUDGET_GROUP blocks have a leader and a word. That holds a bit for each of them that
 * has ended at once, and above those a count of all that have started. */
#define GDA_STARTED (UINT64_C(1) << GDA_BUDGET_GROUP)

GDA_DEVICE bool gda_budget_applies(const struct gda_budget *budget)
{
    return GDA_UNLIKELY(budget->blocks != 0);
}

GDA_DEVICE uint64_t *gda_budget_word(const struct gda_budget *budget)
{
    return budget->words + gda_block_index() / GDA_BUDGET_GROUP;
}

GDA_DEVICE bool gda_budget_leads(void)
{
    return gda_block_index() % GDA_BUDGET_GROUP == 0;
}

/* For one lane. Counts the block among the running ones, if it may stay. */
GDA_DEVICE bool gda_budget_admits(const struct gda_budget *budget, uint64_t *running_blocks)
{
    uint64_t running = gda_arch_reserve(running_blocks, 1);
    bool stays = gda_budget_leads() || running < budget->unshared ||
                 running + gda_block_index() < budget->blocks;

    if (!stays)
        gda_arch_add(running_blocks, UINT64_MAX);
    return stays;
}

/* Whether the block may stay. If so, it must end with gda_budget_leave. */
GDA_DEVICE bool gda_budget_enter(const struct gda_budget *budget)
{
    unsigned block = gda_block_index();
    bool stays = false;

    if (!gda_budget_applies(budget))
        return true;
    if (gda_block().rank == 0) {
        stays = gda_budget_admits(budget, &gda_running_blocks);
        gda_arch_add(gda_budget_word(budget),
                     GDA_STARTED | (uint64_t)!stays << block % GDA_BUDGET_GROUP);
    }
    return gda_arch_any(gda_block(), stays);
}

GDA_DEVICE uint64_t gda_budget_group_size(void)
{
    return gda_min(gda_block_count() - gda_block_index(), GDA_BUDGET_GROUP);
}

enum gda_adoption {
    GDA_ADOPT_LOWEST,
    GDA_ADOPT_ALL,
};

/* Takes over blocks of this one's group that have ended at once, and returns their bits. */
GDA_DEVICE uint32_t gda_budget_adopt(const struct gda_budget *budget, enum gda_adoption adoption)
{
    uint64_t *word = gda_budget_word(budget);

    gda_sync(gda_block());
    GDA_NO_UNROLL
    for (uint64_t spins = 0; gda_block().rank == 0; gda_arch_relax(spins++)) {
        uint64_t seen = gda_arch_load(word);
        uint32_t ended = (uint32_t)seen, taken = adoption == GDA_ADOPT_ALL ? ended : ended & -ended;
        /* The others need only room on the GPU to start, so this needs no timeout. */
        if (gda_budget_leads() && seen / GDA_STARTED < gda_budget_group_size())
            continue;
        gda_smem()->adopted = taken;
        if (!taken || gda_arch_cas(word, seen, seen - taken) == seen)
            break;
    }
    gda_sync(gda_block());
    return gda_smem()->adopted;
}

/* A leader must first have found nothing left to adopt. */
GDA_DEVICE void gda_budget_leave(const struct gda_budget *budget)
{
    if (!gda_budget_applies(budget) || gda_block().rank != 0)
        return;
    if (gda_budget_leads())
        gda_arch_add(gda_budget_word(budget), -(gda_budget_group_size() * GDA_STARTED));
    gda_arch_add(&gda_running_blocks, UINT64_MAX);
}

/* The next block whose work this one is to do, or -1 once it has left. */
GDA_DEVICE int gda_budget_next(const struct gda_budget *budget)
{
    uint32_t adopted = gda_budget_adopt(budget, GDA_ADOPT_LOWEST);

    if (adopted)
        return (int)(gda_block_index() / GDA_BUDGET_GROUP * GDA_BUDGET_GROUP) +
               __builtin_popcount(adopted - 1);
    gda_budget_leave(budget);
    return -1;
}

/* Runs a statement for each block that this one adopts, and leaves. */
#define GDA_EACH_ADOPTED(block, budget)                                                            \
    GDA_NO_UNROLL                                                                                  \
    for (int block; ((block) = gda_budget_next(budget)) >= 0;)
