/* The host's side of devkernels/experts/grid.h. */
#include "dataplane/grid.h"

#define BUDGET_WORDS (GDA_BARRIERS / GDA_BUDGET_GROUP)

_Static_assert(8 * BUDGET_WORDS + sizeof(struct gda_grid_state) <= 8 * GDA_LINE,
               "the state follows the budget's words in their line");

struct gda_grid gda_grid_of(const gda_comm *comm, unsigned blocks)
{
    const struct gda_collectives *state = &comm->collectives;

    return (struct gda_grid){gda_budget_of(state, blocks),
                             (struct gda_grid_state *)(state->budget.words + BUDGET_WORDS),
                             state->large.common.activity + GDA_ACTIVITY_EXPERTS};
}

gda_status gda_grid_open(gda_comm *comm, unsigned blocks)
{
    struct gda_collectives *state = &comm->collectives;
    struct gda_locate_budget locate = {&gda_grid_of(comm, blocks).state->running_blocks};

    GDA_TRY(gda_control_check_resumed(state->control));
    gda_budget_widen(state, blocks);
    GDA_TRY(gda_launch_in_order(state, GDA_KERNEL_LOCATE_BUDGET, 1, 1, &locate, NULL));
    return gda_comm_sync(comm, NULL);
}

/* The end of a kernel releases only what is on the GPU. */
struct gda_peer_pointers gda_grid_pointers(gda_comm *comm, const struct gda_array *array)
{
    struct gda_mapping mapping = {0};

    if (array->bytes && comm->boot.size > 1)
        (void)gda_check_buffer(&comm->collectives, array->name, array->start, array->bytes,
                               GDA_UINT8, &mapping);
    return mapping.on_gpu || comm->device.gpu < 0 ? mapping.pointers
                                                  : (struct gda_peer_pointers){0};
}

bool gda_arrays_overlap(const struct gda_array *one, const struct gda_array *other)
{
    uintptr_t first = (uintptr_t)one->start, second = (uintptr_t)other->start;

    return first && second && one->bytes && other->bytes && first < second + other->bytes &&
           second < first + one->bytes;
}
