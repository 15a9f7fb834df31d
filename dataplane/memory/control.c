/* Allocates a rank's control words and host control block, and maps the other local ranks'. */
#include "dataplane/memory/control.h"

static size_t host_control_bytes(const struct gda_bootstrap *boot)
{
    size_t endpoints = boot->members < boot->connected ? gda_endpoint_count(boot) : 0;
    return (sizeof(struct gda_host_control) + 8 * endpoints * GDA_NET_SIGNALS + 4095) / 4096 * 4096;
}

gda_status gda_control_open(struct gda_control *control, gda_status mine, size_t words)
{
    struct gda_ipc *ipc = control->ipc;

    control->host.backend = &gda_host_backend;
    control->host.pinner = ipc->device->gpu < 0 ? NULL : ipc->device->backend;
    GDA_TRY(gda_ipc_share(ipc, GDA_STEP_CREATE, mine, NULL, host_control_bytes(ipc->boot),
                          &control->host));
    control->own = gda_host_control_of(control, ipc->boot->local_self);
    control->words.backend = ipc->device->backend;
    return gda_ipc_share(ipc, GDA_STEP_CREATE, GDA_OK, NULL, 8 * words, &control->words);
}

void gda_control_close(struct gda_control *control)
{
    gda_shared_release(control->ipc, &control->words);
    gda_shared_release(control->ipc, &control->host);
}
