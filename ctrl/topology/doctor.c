/* Runs the checks, and works out which path the host qualifies for. */
#include "ctrl/topology/doctor.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "ctrl/files/text.h"

static const struct {
    const char *id;
    void (*run)(struct doctor_context *ctx);
    enum {
        NEEDS_NOTHING,
        NEEDS_NIC, /* one that doctor_covers */
        NEEDS_NIC_AND_GPU
    } needs;
    bool (*is_reported)(const struct doctor_context *ctx); /* NULL for always */
} checks[DOCTOR_CHECKS] = {
    [DOCTOR_MEMLOCK] = {"memlock", doctor_check_memlock, .needs = NEEDS_NIC},
    [DOCTOR_ACS] = {"acs", doctor_check_acs, .needs = NEEDS_NIC_AND_GPU},
    [DOCTOR_IOMMU] = {"iommu", doctor_check_iommu, .needs = NEEDS_NIC_AND_GPU},
    [DOCTOR_PEER_MEMORY] = {"peer-memory", doctor_check_peer_memory, .needs = NEEDS_NIC_AND_GPU},
    [DOCTOR_DOORBELL] = {"gpu-doorbell", doctor_check_doorbell, .needs = NEEDS_NIC_AND_GPU},
    [DOCTOR_PORT_STATE] = {"port-state", doctor_check_port_state, .needs = NEEDS_NIC},
    [DOCTOR_PORT_RATE] = {"port-rate", doctor_check_port_rate, .needs = NEEDS_NIC},
    [DOCTOR_PCIE_LINK] = {"pcie-link", doctor_check_pcie_link, .needs = NEEDS_NOTHING},
    [DOCTOR_ROCE_GID] = {"roce-gid", doctor_check_roce_gid, .needs = NEEDS_NOTHING},
    [DOCTOR_MTU] = {"mtu", doctor_check_mtu, .needs = NEEDS_NIC},
    [DOCTOR_GPUS] = {"gpus", doctor_check_gpus, .is_reported = doctor_expects_gpus},
    [DOCTOR_GPU_LINKS] = {"gpu-links", doctor_check_gpu_links, .is_reported = doctor_expects_links},
    [DOCTOR_RAILS] = {"rails", doctor_check_rails, .is_reported = doctor_expects_rails},
    [DOCTOR_NIC_DISTANCE] = {"nic-distance", doctor_check_nic_distance,
                             .is_reported = doctor_has_far_nics},
};

void doctor_note(struct doctor_context *ctx, enum doctor_status status, const char *remedy,
                 const char *format, ...)
{
    struct doctor_result *result = ctx->result;
    char note[sizeof(result->detail) + 1];
    va_list values;

    if (status < result->status)
        return;
    if (status > result->status)
        *result = (struct doctor_result){.id = result->id, .status = status};
    va_start(values, format);
    vsnprintf(note, sizeof(note), format, values);
    va_end(values);
    if (remedy && !strstr(result->remedy, remedy))
        text_append(result->remedy, sizeof(result->remedy), "%s%s", *result->remedy ? " " : "",
                    remedy);
    if (!strstr(result->detail, note))
        text_append(result->detail, sizeof(result->detail), "%s%s", *result->detail ? "; " : "",
                    note);
}

bool doctor_covers(const struct doctor_context *ctx, const struct topo_node *node)
{
    return node->kind == TOPO_NIC && node->rdma && topo_nic_status(ctx->map, node) >= TOPO_NOT_UP;
}

static bool covers_any(const struct doctor_context *ctx)
{
    for (int i = 0; i < ctx->host->nic_count; i++)
        if (doctor_covers(ctx, ctx->host->nics[i]))
            return true;
    return false;
}

/* udev may rename devices, so the PCI id counts too: from Connect-IB on, and BlueField. */
bool doctor_is_mlx5(const struct topo_node *nic)
{
    const char *name = topo_nic_name(nic);
    bool recent = (nic->device >= 0x1011 && nic->device < 0x1100) || nic->device >> 8 == 0xa2;

    return (name && text_starts(name, "mlx5")) || (nic->vendor == TOPO_MELLANOX && recent);
}

static void set_path(struct doctor_report *report, const char *path, const char *reason)
{
    report->path = path;
    text_append(report->reason, sizeof(report->reason), "%s", reason);
}

/* Only opening a connection shows whether these stop an RDMA path. */
static void add_caveat(struct doctor_report *report)
{
    static const enum doctor_check caveats[] = {DOCTOR_MEMLOCK, DOCTOR_ROCE_GID, DOCTOR_IOMMU,
                                                DOCTOR_ACS};

    for (size_t i = 0; i < sizeof(caveats) / sizeof(*caveats); i++) {
        const struct doctor_result *result = &report->results[caveats[i]];
        if (result->status == DOCTOR_FINDING) {
            text_append(report->reason, sizeof(report->reason),
                        ", but the %s finding may rule it out", result->id);
            return;
        }
    }
}

static const char *why_direct(const struct topo_host *host, const struct doctor_report *report)
{
    if (!host->gpu_count)
        return "the NICs are mlx5";
    if (report->results[DOCTOR_PEER_MEMORY].status == DOCTOR_UNKNOWN)
        return "the GPUs' NICs are mlx5, and it is verbs if they cannot reach GPU memory";
    if (report->results[DOCTOR_DOORBELL].status == DOCTOR_FINDING)
        return "the GPUs' NICs are mlx5, and a CPU thread will ring them";
    return "the GPUs' NICs are mlx5, and can reach GPU memory";
}

/* Follows the choice that dataplane/net/rdma makes. */
static void find_path(const struct doctor_context *ctx, struct doctor_report *report)
{
    const struct topo_map *map = ctx->map;
    const struct topo_host *host = map->host;
    bool up = false, connected = false, mlx5 = true, atomics = true;

    for (int i = 0; i < host->nic_count; i++) {
        const struct topo_node *nic = host->nics[i];
        if (!nic->rdma || map->nic_status[i] != TOPO_USABLE || (host->gpu_count && !map->users[i]))
            continue;
        up = true;
        connected = connected || nic->vendor != TOPO_AMAZON;
        mlx5 = mlx5 && doctor_is_mlx5(nic);
        for (int j = 0; j < nic->port_count; j++)
            atomics = atomics && !nic->ports[j].no_atomics;
    }
    if (!up)
        set_path(report, "tcp", covers_any(ctx) ? "no RDMA port is up" : "there is no RDMA NIC");
    else if (host->no_verbs)
        set_path(report, "tcp", "libibverbs cannot open any device");
    else if (!connected)
        set_path(report, "tcp", "EFA has no reliable-connection queue pairs");
    else if (!mlx5)
        set_path(report, "verbs", "direct needs mlx5 NICs");
    else if (!atomics)
        set_path(report, "verbs", "direct needs NICs with atomics");
    else if (report->results[DOCTOR_PEER_MEMORY].status == DOCTOR_FINDING)
        set_path(report, "verbs", "direct needs NICs that reach GPU memory");
    else
        set_path(report, "direct", why_direct(host, report));
    if (strcmp(report->path, "tcp") != 0)
        add_caveat(report);
}

void doctor_run(const struct topo_map *map, const char *root, struct doctor_report *report)
{
    struct doctor_context ctx = {.map = map, .host = map->host, .root = root};

    memset(report, 0, sizeof(*report));
    for (int i = 0; i < DOCTOR_CHECKS; i++) {
        if (checks[i].is_reported && !checks[i].is_reported(&ctx))
            continue;
        ctx.result = &report->results[report->count++];
        ctx.result->id = checks[i].id;
        if (checks[i].needs != NEEDS_NOTHING && !covers_any(&ctx))
            doctor_note(&ctx, DOCTOR_FINE, NULL, "does not apply: there is no RDMA NIC");
        else if (checks[i].needs == NEEDS_NIC_AND_GPU && !ctx.host->gpu_count)
            doctor_note(&ctx, DOCTOR_FINE, NULL, "does not apply: there is no GPU");
        else
            checks[i].run(&ctx);
    }
    find_path(&ctx, report);
}
