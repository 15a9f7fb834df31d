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

static gda_status open_device(struct rdma_nic *nic, struct ibv_device **devices)
{
    size_t length = strcspn(nic->name, ":");
    char *end = nic->name + length;
    unsigned long port = *end ? strtoul(end + 1, &end, 10) : 1;

    if (*end || !port || port > UINT8_MAX)
        return GDA_FAIL(GDA_ERR_INVALID, "'%s' is not a NIC's name, or name:port", nic->name);
    nic->port = (uint8_t)port;
    for (; *devices; devices++) {
        const char *name = verbs.ibv_get_device_name(*devices);
        if (strlen(name) != length || strncmp(name, nic->name, length) != 0)
            continue;
        nic->context = verbs.ibv_open_device(*devices);
        return nic->context ? GDA_OK : rdma_verb_failed(nic, 0, "be opened");
    }
    return GDA_FAIL(GDA_ERR_UNSUPPORTED, "libibverbs finds no %.*s; is its provider installed?",
                    (int)length, nic->name);
}

static gda_status describe_port(struct rdma_nic *nic, const struct rdma_gid_filter *filter,
                                struct rdma_port *port)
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
    port->reads = (uint8_t)MIN(reads, 128);
    port->ethernet = found.link_layer == IBV_LINK_LAYER_ETHERNET;
    port->global = port->ethernet || found.flags & IBV_QPF_GRH_REQUIRED;
    port->atomics = device.atomic_cap != IBV_ATOMIC_NONE;
    return rdma_gid_choose(nic, found.gid_tbl_len, filter, port);
}

/* No more are opened than there are channels to use them. */
static gda_status open_named(struct rdma *rdma, struct ibv_device **devices,
                             const struct rdma_gid_filter *filter)
{
    struct rdma_info *info = &rdma->info;
    const char *names = rdma->boot->options.nics;

    do {
        struct rdma_nic *nic = &rdma->nics[info->nics];
        size_t length = strcspn(names, ",");
        snprintf(nic->name, sizeof nic->name, "%.*s", (int)MIN(length, RDMA_NAME), names);
        names += length;
        GDA_TRY(open_device(nic, devices));
        GDA_TRY(describe_port(nic, filter, &info->ports[info->nics]));
        nic->domain = verbs.ibv_alloc_pd(nic->context);
        if (!nic->domain)
            return rdma_verb_failed(nic, 0, "make a protection domain");
        GDA_TRY(rdma_register_local(nic, &rdma->scratch, &nic->scratch));
    } while (++info->nics < RDMA_MAX_NICS && info->nics < rdma->boot->channels && *names++);
    return GDA_OK;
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
static gda_status make_signals(struct rdma *rdma, gda_memory memory)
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
    struct ibv_device **devices = (verbs.ibv_get_device_list)(NULL);
    if (!devices)
        return gda_fail_errno("libibverbs cannot list the NICs");
    gda_status status = open_named(rdma, devices, filter);
    verbs.ibv_free_device_list(devices);
    GDA_TRY(status);

    if (rdma->device->gpu >= 0 && make_signals(rdma, GDA_MEMORY_GPU) == GDA_OK)
        return GDA_OK;
    if (rdma->device->gpu >= 0)
        snprintf(rdma->info.why, sizeof rdma->info.why, "%s", gda_last_error());
    return make_signals(rdma, GDA_MEMORY_HOST);
}

void rdma_nics_close(struct rdma *rdma)
{
    free_signals(rdma);
    for (struct rdma_nic *nic = rdma->nics; nic < rdma->nics + RDMA_MAX_NICS; nic++) {
        if (nic->completions)
            verbs.ibv_destroy_cq(nic->completions);
        if (nic->slots)
            verbs.ibv_dereg_mr(nic->slots);
        if (nic->scratch)
            verbs.ibv_dereg_mr(nic->scratch);
        if (nic->domain)
            verbs.ibv_dealloc_pd(nic->domain);
        if (nic->context)
            verbs.ibv_close_device(nic->context);
    }
    gda_pinned_free(&gda_host_backend, &rdma->scratch);
    gda_pinned_free(&gda_host_backend, &rdma->slots);
}
