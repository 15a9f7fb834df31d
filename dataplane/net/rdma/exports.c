/* The keys of windows whose parts come and go. They lie in host memory, so that the engine can
 * change them with no GPU call. A kernel reads two for each long message. */
#include <string.h>

#include <gdactl/device.h>

#include "dataplane/net/rdma/rdma.h"

_Static_assert(sizeof(struct gda_registration) % sizeof(struct gda_key) == 0,
               "kernels load a key whole");

gda_status rdma_add_empty_windows(void *state, gda_window *const *windows, unsigned count)
{
    struct rdma *rdma = state;
    const struct gda_backend *backend = rdma->device->backend;
    size_t bytes = sizeof(struct gda_registration) +
                   RDMA_KEY_AT(rdma->boot->connected, 0) * sizeof(struct gda_key);
    void *device_ptr = NULL;

    GDA_TRY(gda_pinned_alloc(backend, count * bytes, &rdma->exported, &device_ptr));
    for (unsigned i = 0; i < count; i++) {
        uint64_t entry = (uintptr_t)device_ptr + i * bytes +
                         offsetof(struct gda_registration, keys) + GDA_KEYS_CHANGE;
        windows[i]->registration = (struct gda_registration *)(rdma->exported.base + i * bytes);
        if (rdma->queues)
            GDA_TRY(backend->copy((uint64_t *)rdma->window_table.base + windows[i]->handle.number,
                                  &entry, sizeof entry));
    }
    return GDA_OK;
}

gda_status rdma_set_own_part(void *state, gda_window *window, char *base, size_t bytes,
                             struct gda_key *keys)
{
    struct rdma_region *region = &window->registration->region;

    rdma_deregister(region);
    if (bytes)
        GDA_TRY(rdma_register(state, base, base, bytes, window->on_gpu, region));
    memcpy(window->registration->keys, region->local, sizeof region->local);
    memcpy(keys, region->remote, sizeof region->remote);
    return GDA_OK;
}

void rdma_set_peer_part(gda_window *window, int peer, const struct gda_key *keys)
{
    memcpy(window->registration->keys + RDMA_KEY_AT(peer, 0), keys, GDA_MAX_NICS * sizeof *keys);
}
