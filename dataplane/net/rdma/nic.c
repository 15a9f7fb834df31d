/* Opens this rank's NICs, and gives them the memory in which its signals arrive. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/resource.h>

#include "dataplane/base/system.h"
#include "dataplane/net/rdma/rdma.h"

/* Whatever a port says, no mlx5 driver is known to send more. */
#define LARGEST_REQUEST (1U << 30)
#define FULL_MEMBER 0x8000U /* a partition key's top bit */

gda_status rdma_verb_failed(const struct rdma_nic *nic, int error, const char *what)
{
    struct rlimit locked;
    char advice[96] = "";

    error = error ? error : errno;
    if ((error == ENOMEM || error == EPERM) && getrlimit(RLIMIT_MEMLOCK, &locked) == 0 &&
        locked.rlim_cur != RLIM_INFINITY)
        snprintf(advice, sizeof advice, "; locked memory is limited to %llu KiB (ulimit -l)",
                 (unsigned long long)locked.rlim_cur / 1024);
    errno = error;
    gda_fail_errno("%s cannot %s", nic->name, what);
    return GDA_FAIL(error == ENOMEM ? GDA_ERR_NO_MEMORY : GDA_ERR_SYSTEM, "%s%s", gda_last_error(),
                    advice);
}

static gda_status read_name(struct rdma_nic *nic)
{
    char *end = nic->name + strcspn(nic->name, ":");
    unsigned long port = *end ? strtoul(end + 1, &end, 10) : 1;

    if (*end || !port || port > UINT8_MAX)
        return GDA_FAIL(GDA_ERR_INVALID, "'%s' is not a NIC's name, or name:port", nic->name);
    nic->port = (uint8_t)port;
    return GDA_OK;
}

/* Two limited members of a partition cannot talk, so a full membership comes first. */
static gda_status choose_partition(struct rdma_nic *nic, int length, unsigned wanted)
{
    int chosen = wanted ? -1 : 0;

    for (int index = 0; index < length; index++) {
        __be16 found = 0;
        if (verbs.ibv_query_pkey(nic->context, nic->port, index, &found) != 0)
            return rdma_verb_failed(nic, 0, "read its partitions");
        unsigned key = be16toh(found), partition = key & ~FULL_MEMBER;
        if (!partition || (wanted && partition != (wanted & ~FULL_MEMBER)))
            continue;
        chosen = wanted || key & FULL_MEMBER ? index : chosen;
        if (key & FULL_MEMBER)
            break;
    }
    if (chosen < 0)
        return gda_fail(GDA_ERR_UNSUPPORTED, "%s is not in partition %#x", nic->name, wanted);
    nic->pkey_index = (uint16_t)chosen;
    return GDA_OK;
}

static gda_status describe_port(struct rdma_nic *nic, const gda_comm_options *options,
                                const struct rdma_gid_filter *filter, struct rdma_port *port)
{
    struct ibv_device_attr device = {0};
    struct ibv_port_attr found = {0};
    int error = verbs.ibv_query_device(nic->context, &device);

    if (!error)
        error =
            (verbs.ibv_query_port)(nic->context, nic->port, (struct _compat_ibv_port_attr *)&found);
    if (error)
        return rdma_verb_failed(nic, error, "describe its port");
    if (found.state != IBV_PORT_ACTIVE)
        return gda_fail(GDA_ERR_UNSUPPORTED, "the port of %s is not active; see gdactl doctor",
                        nic->name);

    int reads = MIN(device.max_qp_rd_atom, device.max_qp_init_rd_atom);
    if (reads < 1)
        return gda_fail(GDA_ERR_UNSUPPORTED, "%s has no reliable connections with reads",
                        nic->name);
    nic->most_completions = device.max_cqe;
    port->largest = MIN(found.max_msg_sz, LARGEST_REQUEST);
    port->lid = found.lid;
    port->mtu = (uint8_t)found.active_mtu;
    while (128U << port->mtu > options->mtu)
        port->mtu--;
    port->reads = (uint8_t)MIN(reads, 128);
    port->ethernet = found.link_layer == IBV_LINK_LAYER_ETHERNET;
    port->global = port->ethernet || found.flags & IBV_QPF_GRH_REQUIRED;
    port->atomics = device.atomic_cap != IBV_ATOMIC_NONE && options->nic_atomics != GDA_SWITCH_OFF;
    if (!port->ethernet)
        GDA_TRY(choose_partition(nic, found.pkey_tbl_len, options->pkey));
    return rdma_gid_choose(nic, found.gid_tbl_len, filter, port);
}

bool rdma_port_is_active(const struct rdma_nic *nic)
{
    struct ibv_port_attr found = {0};

    (verbs.ibv_query_port)(nic->context, nic->port, (struct _compat_ibv_port_attr *)&found);
    return found.state == IBV_PORT_ACTIVE;
}

static void close_nic(struct rdma_nic *nic)
{
    for (struct rdma_cq *cq; (cq = nic->cqs); free(cq)) {
        nic->cqs = cq->next;
        verbs.ibv_destroy_cq(cq->handle);
    }
    if (nic->scratch)
        verbs.ibv_dereg_mr(nic->scratch);
    rdma_device_close(nic);
    *nic = (struct rdma_nic){0};
}

static gda_status open_next(struct rdma *rdma, const struct rdma_gid_filter *filter)
{
    struct rdma_nic *nic = &rdma->nics[rdma->info.nics];
    struct rdma_port *port = &rdma->info.ports[rdma->info.nics];

    GDA_TRY(read_name(nic));
    GDA_TRY(rdma_device_open(nic));
    GDA_TRY(describe_port(nic, &rdma->boot->options, filter, port));
    if (port->ethernet != rdma->info.ports[0].ethernet)
        return gda_fail(GDA_ERR_UNSUPPORTED, "%s and %s are not both InfiniBand or both RoCE",
                        nic->name, rdma->nics[0].name);
    return rdma_register_block(nic, &rdma->scratch, 0, &nic->scratch);
}

/* More than there are channels are opened only as spares. One that cannot be used is left out. */
static gda_status open_named(struct rdma *rdma, const struct rdma_gid_filter *filter)
{
    struct rdma_info *info = &rdma->info;
    const char *names = rdma->boot->options.nics;
    char why[GDA_ERROR_TEXT] = "";

    do {
        struct rdma_nic *nic = &rdma->nics[info->nics];
        size_t length = strcspn(names, ",");
        snprintf(nic->name, sizeof nic->name, "%.*s", (int)MIN(length, RDMA_NAME), names);
        names += length;
        gda_status status = open_next(rdma, filter);
        if (status == GDA_ERR_INVALID)
            return status;
        if (status != GDA_OK && !*why)
            snprintf(why, sizeof why, "%s", gda_last_error());
        if (status != GDA_OK)
            close_nic(nic);
        info->nics += status == GDA_OK;
    } while (info->nics < GDA_MAX_NICS &&
             (info->nics < rdma->boot->channels || gda_fails_over(rdma->boot)) && *names++);
    if (!info->nics)
        return gda_fail(GDA_ERR_UNSUPPORTED, "%s", why);
    if (*why)
        RDMA_NOTE(rdma, "a NIC is left out: %s", why);
    return GDA_OK;
}

/* Beside a Grace CPU, a ConnectX-8 has a second function under a GPU's own PCIe switch, which
 * spares data the CPU's link. Each root port there is a PCI domain, with which both addresses
 * begin. */
bool rdma_nics_have_data_direct(struct rdma *rdma)
{
    const char *gpu = rdma->device->info.bus_id;
    char path[PATH_MAX];

    if (rdma->device->backend->orders_nic_writes() || rdma_load_data_direct() != GDA_OK)
        return false;
    for (const struct rdma_nic *nic = rdma->nics; nic < rdma->nics + rdma->info.nics; nic++) {
        if (verbs.mlx5dv_get_data_direct_sysfs_path(nic->context, path, sizeof path) != 0)
            return false;
        const char *function = strrchr(path, '/');
        if (function && strtoul(function + 1, NULL, 16) == strtoul(gpu, NULL, 16))
            continue;
        RDMA_NOTE(rdma,
                  "it does without Data Direct, since that of %s leads to another GPU than %s",
                  nic->name, gpu);
        return false;
    }
    return true;
}

static void free_signals(struct rdma *rdma)
{
    rdma_deregister(&rdma->signal_region);
    if (rdma->info.on_gpu)
        gda_device_free(rdma->device, &rdma->signals);
    else
        gda_pinned_free(rdma->device->backend, &rdma->signals);
}

/* A signal is ordered only behind data in the same memory, so signals go where windows will be. */
gda_status rdma_signals_open(struct rdma *rdma, gda_memory memory)
{
    bool on_gpu = memory == GDA_MEMORY_GPU;
    size_t bytes = rdma->endpoints * GDA_NET_SIGNALS * sizeof(uint64_t);

    free_signals(rdma);
    rdma->info.on_gpu = on_gpu;
    if (on_gpu) {
        GDA_TRY(gda_upload(rdma->device, NULL, bytes, &rdma->signals));
        rdma->signals_device_ptr = rdma->signals.base;
    } else {
        GDA_TRY(gda_pinned_alloc(rdma->device->backend, bytes, &rdma->signals,
                                 &rdma->signals_device_ptr));
    }
    GDA_TRY(rdma_register(rdma, rdma->signals.base, rdma->signals_device_ptr, bytes, on_gpu,
                          &rdma->signal_region));
    memcpy(rdma->info.signals, rdma->signal_region.remote, sizeof rdma->info.signals);
    rdma->info.unordered = on_gpu && !rdma->device->backend->orders_nic_writes();
    return GDA_OK;
}

gda_status rdma_nics_open(struct rdma *rdma, const struct rdma_gid_filter *filter)
{
    if (!rdma->boot->options.nics)
        return gda_fail(GDA_ERR_UNSUPPORTED, "it has no RDMA NIC");
    GDA_TRY(rdma_load_verbs());
    GDA_TRY(gda_random(&rdma->info.first_packet, sizeof rdma->info.first_packet));
    GDA_TRY(gda_pinned_alloc(&gda_host_backend, sizeof(uint64_t), &rdma->scratch, &(void *){0}));
    return open_named(rdma, filter);
}

void rdma_nics_close(struct rdma *rdma)
{
    free_signals(rdma);
    for (struct rdma_nic *nic = rdma->nics; nic < rdma->nics + GDA_MAX_NICS; nic++)
        close_nic(nic);
    gda_pinned_free(&gda_host_backend, &rdma->scratch);
}
