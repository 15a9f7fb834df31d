/* Registers memory with every NIC, under a relaxed key and a strict one. */
#include <stdlib.h>
#include <string.h>

#include <gdactl/device.h>

#include "dataplane/base/system.h"
#include "dataplane/net/rdma/qp.h"

#define ACCESS_DATA_DIRECT 1

struct memory {
    char *base;
    size_t bytes;
    uint64_t address;
    int fd; /* a dma-buf in which it starts at `offset`, or -1 */
    uint64_t offset;
    bool on_gpu, data_direct;
};

static struct ibv_mr *register_as(const struct rdma_nic *nic, const struct memory *memory,
                                  int access)
{
    /* This kind must begin where its dma-buf does. */
    if (memory->data_direct)
        return verbs.mlx5dv_reg_dmabuf_mr(nic->domain, 0, memory->offset + memory->bytes,
                                          memory->address - memory->offset, memory->fd, access,
                                          ACCESS_DATA_DIRECT);
    if (memory->fd >= 0)
        return verbs.ibv_reg_dmabuf_mr(nic->domain, memory->offset, memory->bytes, memory->address,
                                       memory->fd, access);
    return verbs.ibv_reg_mr_iova2(nic->domain, memory->base, memory->bytes, memory->address,
                                  (unsigned)access);
}

static gda_status register_with(const struct rdma *rdma, unsigned index, struct memory memory,
                                struct rdma_region *region)
{
    const struct rdma_nic *nic = &rdma->nics[index];
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                 (rdma->info.ports[index].atomics ? IBV_ACCESS_REMOTE_ATOMIC : 0);
    access &= ~region->denied;
    struct ibv_mr *strict = register_as(nic, &memory, access);

    /* A plain address on a GPU needs the peer-memory module. */
    if (!strict && memory.fd >= 0 && !memory.data_direct) {
        memory.fd = -1;
        strict = register_as(nic, &memory, access);
    }
    if (!strict)
        return rdma_verb_failed(nic, 0, "register memory");
    if (memory.on_gpu)
        gda_log(rdma->boot, "%s registers %zu bytes of GPU memory through %s", nic->name,
                memory.bytes,
                memory.data_direct ? "Data Direct"
                : memory.fd >= 0   ? "dma-buf"
                                   : "the peer-memory module, since dma-buf failed");
    region->strict[index] = strict;
    region->relaxed[index] = register_as(nic, &memory, access | IBV_ACCESS_RELAXED_ORDERING);
    if (!region->relaxed[index]) {
        rdma_verb_failed(nic, 0, "make a relaxed key");
        RDMA_NOTE(rdma, "writes are in strict order, which is slower: %s", gda_last_error());
    }
    const struct ibv_mr *relaxed = region->relaxed[index] ? region->relaxed[index] : strict;
    region->local[index] = (struct gda_key){memory.address, relaxed->lkey, strict->lkey};
    region->remote[index] = (struct gda_key){memory.address, relaxed->rkey, strict->rkey};
    return GDA_OK;
}

gda_status rdma_register(struct rdma *rdma, char *base, const void *device_ptr, size_t bytes,
                         bool on_gpu, struct rdma_region *region)
{
    struct memory memory = {base, bytes,  (uintptr_t)device_ptr,      -1,
                            0,    on_gpu, on_gpu && rdma->data_direct};
    gda_status status = GDA_OK;

    if (on_gpu && rdma->device->backend->export_dmabuf(base, bytes, memory.data_direct, &memory.fd,
                                                       &memory.offset) != GDA_OK) {
        memory.fd = -1;
        if (memory.data_direct)
            return GDA_ERR_UNSUPPORTED;
    }
    for (unsigned nic = 0; status == GDA_OK && nic < rdma->info.nics; nic++)
        status = register_with(rdma, nic, memory, region);
    gda_close(&memory.fd);
    if (status == GDA_OK)
        return GDA_OK;
    rdma_deregister(region);
    return on_gpu && !memory.data_direct
               ? gda_fail(status, "GPU memory needs dma-buf or the peer-memory module: %s",
                          gda_last_error())
               : status;
}

void rdma_deregister(struct rdma_region *region)
{
    for (unsigned nic = 0; nic < GDA_MAX_NICS; nic++) {
        if (region->relaxed[nic])
            verbs.ibv_dereg_mr(region->relaxed[nic]);
        if (region->strict[nic])
            verbs.ibv_dereg_mr(region->strict[nic]);
    }
    *region = (struct rdma_region){0};
}

gda_status rdma_register_block(const struct rdma_nic *nic, const struct gda_block *block,
                               int access, struct ibv_mr **key)
{
    struct memory memory = {block->base, block->bytes, (uintptr_t)block->base, .fd = -1};

    *key = register_as(nic, &memory, IBV_ACCESS_LOCAL_WRITE | access);
    return *key ? GDA_OK : rdma_verb_failed(nic, 0, "register its buffers");
}

struct gda_key rdma_signals_at(const struct rdma_peer *peer, unsigned channel, unsigned route)
{
    struct gda_key key = peer->info->signals[rdma_nic_of(peer->info, route)];
    size_t endpoint = (size_t)peer->base->index_there * peer->rdma->boot->channels + channel;

    key.address += sizeof(uint64_t) * GDA_NET_SIGNALS * endpoint;
    return key;
}

static size_t key_bytes(const struct rdma *rdma)
{
    return RDMA_KEY_AT(rdma->boot->connected, 0) * sizeof(struct gda_key);
}

/* GPU memory that no NIC takes is left without keys, and staged. */
static gda_status register_window(struct rdma *rdma, gda_window *window)
{
    struct gda_registration *made = gda_sparse_alloc(1, sizeof *made + key_bytes(rdma));

    window->registration = made;
    if (!made)
        return gda_out_of_memory();
    if (!window->handle.bytes || (window->on_gpu && !rdma->info.on_gpu))
        return GDA_OK;
    gda_status status = rdma_register(rdma, window->base, window->handle.base, window->handle.bytes,
                                      window->on_gpu, &made->region);
    memcpy(made->keys, made->region.local, sizeof made->region.local);
    if (status == GDA_OK || !window->on_gpu)
        return status;
    gda_note_path(rdma->boot, rdma->queues ? GDA_PATH_DIRECT : GDA_PATH_VERBS,
                  "a window of rank %d is staged in host memory: %s", rdma->boot->rank,
                  gda_last_error());
    return GDA_OK;
}

static gda_status show_to_kernels(const struct rdma *rdma, const gda_window *window)
{
    struct gda_registration *registration = window->registration;
    const char *table = NULL;

    GDA_TRY(gda_mirror(rdma->device, registration->keys, key_bytes(rdma), &registration->table,
                       &table));
    uint64_t entry =
        (uintptr_t)table | (rdma->device->gpu >= 0 && !window->on_gpu ? GDA_KEYS_HOST_RESIDENT : 0);
    return rdma->device->backend->copy((uint64_t *)rdma->window_table.base + window->handle.number,
                                       &entry, sizeof entry);
}

/* A NIC can add for a window only if all writers come through it, the owner included. They have all
 * been connected for a window that accumulates. */
static bool serves_every_peer(const struct rdma *rdma)
{
    for (int i = 0; i < rdma->boot->connected; i++)
        if (rdma->boot->listed[rdma->boot->peers[i]] && !rdma->peers[i].connected)
            return false;
    return true;
}

/* With a tree, the collectives' staging costs no rank a key of every other. No handshake is under
 * way while it is made, so the peers that are connected get them now, and the rest in their own. */
static gda_status gather_staging_keys(struct rdma *rdma, gda_status mine, const gda_window *window,
                                      const struct gda_key *own, struct gda_key **all)
{
    int *ranks = malloc((size_t)rdma->boot->connected * sizeof *ranks), count = 0;

    memcpy(rdma->info.staging, own, sizeof rdma->info.staging);
    rdma->staging = window;
    gda_connector_wait(rdma->net); /* whose lock shows that to later handshakes */
    GDA_EACH_PEER (base, rdma->net)
        if (ranks && (rdma_peer_of(rdma, base)->connected || base->path == GDA_PATH_MAPPED))
            ranks[count++] = base->rank;
    gda_status status = gda_bootstrap_gather_among(
        rdma->boot, GDA_STEP_WINDOW, mine != GDA_OK || ranks ? mine : gda_out_of_memory(), ranks,
        count, own, rdma->most_nics * sizeof *own, all);
    free(ranks);
    return status;
}

gda_status rdma_prepare(void *state, struct gda_net_peer *base)
{
    struct rdma *rdma = state;
    const struct rdma_peer *peer = rdma_peer_of(rdma, base);

    if (rdma->staging && peer->info->staging->address) {
        struct gda_registration *registration = rdma->staging->registration;
        size_t at = RDMA_KEY_AT(peer->number, 0), bytes = sizeof peer->info->staging;
        memcpy(registration->keys + at, peer->info->staging, bytes);
        if (registration->table.base)
            GDA_TRY(rdma->device->backend->copy((struct gda_key *)registration->table.base + at,
                                                peer->info->staging, bytes));
    }
    return rdma_queues_prepare(rdma, base);
}

gda_status rdma_add_window(void *state, gda_window *window)
{
    struct rdma *rdma = state;
    struct gda_key own[GDA_MAX_NICS] = {0}, *all = NULL;
    size_t bytes = rdma->most_nics * sizeof *own;
    gda_status status = register_window(rdma, window);

    if (status == GDA_OK)
        memcpy(own, window->registration->region.remote, sizeof own);
    bool few = rdma->boot->tree && rdma->net->windows->for_staging;
    if (few)
        GDA_TRY(gather_staging_keys(rdma, status, window, own, &all));
    else
        GDA_TRY(gda_bootstrap_gather_peers(rdma->boot, GDA_STEP_WINDOW, status, own, bytes, &all));
    for (int i = 0; i < rdma->boot->connected; i++)
        if (!few || gda_peer_is_known(rdma->net, i))
            memcpy(window->registration->keys + RDMA_KEY_AT(i, 0),
                   all + (size_t)rdma->boot->peers[i] * rdma->most_nics, bytes);
    gda_sparse_free(all);

    bool everywhere = window->handle.atomics == GDA_ATOMICS_ENGINE &&
                      (own[0].address || !window->handle.bytes) && serves_every_peer(rdma);
    GDA_TRY(gda_agree_if(rdma->boot, GDA_STEP_WINDOW,
                         rdma->queues ? show_to_kernels(rdma, window) : GDA_OK, &everywhere));
    if (everywhere)
        window->handle.atomics = (uint8_t)rdma->atomic_domain;
    return GDA_OK;
}

void rdma_remove_window(void *state, gda_window *window)
{
    const struct rdma *rdma = state;
    struct gda_registration *registration = window->registration;

    if (!registration)
        return;
    rdma_deregister(&registration->region);
    gda_device_free(rdma->device, &registration->table);
    gda_sparse_free(registration);
    window->registration = NULL;
}
