/* Allocates a rank's control words and host control block, and maps the other local ranks'. */
#include "dataplane/memory/control.h"

#include <stdlib.h>

gda_status gda_control_open(struct gda_control *control, gda_status mine, size_t words)
{
    struct gda_ipc *ipc = control->ipc;
    size_t endpoints =
        ipc->boot->members < ipc->boot->connected ? gda_endpoint_count(ipc->boot) : 0;
    size_t bytes = sizeof(struct gda_host_control) + 8 * endpoints * GDA_NET_SIGNALS;

    if (ipc->boot->options.independent) {
        control->gone.bits_at = bytes / 8;
        bytes += ((size_t)ipc->boot->size + 63) / 64 * 8;
        control->gone.causes =
            gda_sparse_alloc((size_t)ipc->boot->size, sizeof *control->gone.causes);
        mine = mine != GDA_OK || control->gone.causes ? mine : gda_out_of_memory();
    }
    control->host.backend = &gda_host_backend;
    control->host.sparse = ipc->boot->teams > 1;
    control->host.pinner = ipc->device->gpu < 0 ? NULL : ipc->device->backend;
    GDA_TRY(gda_ipc_share(ipc, GDA_STEP_CREATE, mine, NULL, (bytes + 4095) / 4096 * 4096,
                          &control->host));
    control->own = gda_host_control_of(control, ipc->boot->local_self);
    const struct gda_backend *backend = ipc->device->backend;
    if (ipc->boot->stages_on_host)
        control->words = (struct gda_shared){&gda_host_backend, .pinner = backend};
    else
        control->words.backend = backend;
    control->words.sparse = control->host.sparse;
    control->can_suspend = 8 * words >= GDA_LARGE_BLOCK && control->words.backend->can_discard &&
                           backend->can_discard();
    return gda_ipc_share(ipc, GDA_STEP_CREATE, GDA_OK, NULL, 8 * words, &control->words);
}

void gda_control_close(struct gda_control *control)
{
    for (int rank = 0; control->gone.any && rank < control->ipc->boot->size; rank++)
        free(control->gone.causes[rank]);
    gda_sparse_free(control->gone.causes);
    control->gone = (struct gda_gone){0};
    free(control->saved);
    gda_shared_release(control->ipc, &control->words);
    gda_shared_release(control->ipc, &control->host);
}
