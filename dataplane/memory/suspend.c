/* Frees the control words, which hold the staging, and restores them at the same addresses. Their
 * counters and buffered sends wait in host memory meanwhile. */
#include <stdlib.h>

#include "dataplane/memory/control.h"

static const struct gda_block *own_block(const struct gda_control *control)
{
    return &control->words.parts[control->ipc->boot->local_self].region->block;
}

uint64_t gda_control_suspendable(const struct gda_control *control)
{
    return control->can_suspend ? own_block(control)->bytes : 0;
}

static gda_status save(const struct gda_control *control, char **saved)
{
    const struct gda_block *block = own_block(control);

    *saved = malloc(block->bytes);
    if (!*saved)
        return gda_out_of_memory();
    return control->words.backend->copy(*saved, block->base, block->bytes);
}

gda_status gda_control_suspend(struct gda_control *control)
{
    bool possible = control->can_suspend;
    char *saved = NULL;

    gda_status status = gda_agree_if(control->ipc->boot, GDA_STEP_SUSPEND,
                                     possible ? save(control, &saved) : GDA_OK, &possible);
    if (status != GDA_OK || !possible) {
        free(saved);
        saved = NULL;
    }
    GDA_TRY(status);
    control->suspended = true;
    control->saved = saved;
    if (saved)
        gda_shared_discard(control->ipc, &control->words);
    /* The memory is free only once every peer has unmapped it. */
    return gda_agree_on(control->ipc->boot, GDA_STEP_SUSPEND, GDA_OK);
}

gda_status gda_control_resume(struct gda_control *control)
{
    const struct gda_block *block = own_block(control);
    gda_status status = GDA_OK;

    if (control->saved)
        status = gda_shared_restore(control->ipc, GDA_STEP_RESUME, &control->words);
    if (control->saved && status == GDA_OK)
        status = control->words.backend->copy(block->base, control->saved, block->bytes);
    status = gda_agree_on(control->ipc->boot, GDA_STEP_RESUME, status);
    if (control->saved && status != GDA_OK)
        gda_shared_discard(control->ipc, &control->words);
    GDA_TRY(status);
    free(control->saved);
    control->saved = NULL;
    control->suspended = false;
    return GDA_OK;
}

gda_status gda_control_check_resumed(const struct gda_control *control)
{
    return control->suspended
               ? gda_fail(GDA_ERR_INVALID, "the communicator is suspended; resume it first")
               : GDA_OK;
}
