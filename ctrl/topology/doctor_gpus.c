/* Checks of the GPUs against each other and the topology file: presence, links and NICs. */
#include "ctrl/topology/doctor.h"
#include "ctrl/topology/gpu_links.h"
#include "ctrl/topology/rails.h"

#define LINK_REMEDY                                                                                \
    "Look for Xid, SXid or xGMI errors in dmesg, and check that the fabric manager runs if there " \
    "are NVSwitches. Then reset the GPUs or restart the host. If the links stay down, reseat the " \
    "bridge or have the board serviced."

bool doctor_expects_gpus(const struct doctor_context *ctx)
{
    return ctx->host->described && ctx->host->described->gpu_count;
}

void doctor_check_gpus(struct doctor_context *ctx)
{
    const struct topo_host *described = ctx->host->described;
    char device[TOPO_DEVICE_TEXT];

    for (int i = 0; i < described->gpu_count; i++)
        if (!topo_counterpart(ctx->host, described->gpus[i]))
            doctor_note(ctx, DOCTOR_FINDING,
                        "Look for a GPU that has fallen off the bus in dmesg and lspci, or correct "
                        "the topology file.",
                        "%s of the topology file is missing",
                        topo_device_text(described->gpus[i], device));
    doctor_note(ctx, DOCTOR_FINE, NULL, "the host has every GPU of its topology file");
}

static bool has_unknown_nvlinks(const struct topo_host *host)
{
    for (int i = 0; host->nvml_error && i < host->gpu_count; i++)
        if (host->gpus[i]->vendor == TOPO_NVIDIA && !host->gpus[i]->links)
            return true;
    return false;
}

bool doctor_expects_links(const struct doctor_context *ctx)
{
    const struct topo_host *host = ctx->host;

    return topo_has_links(host) || has_unknown_nvlinks(host) ||
           (host->described && topo_has_links(host->described));
}

static void note_lost_links(void *context, enum topo_change change, const char *device,
                            const char *detail)
{
    if (change <= TOPO_SLOWER)
        doctor_note(context, DOCTOR_FINDING, LINK_REMEDY, "against the topology file, %s: %s",
                    device, detail);
}

static void check_gpu_links(struct doctor_context *ctx, const struct topo_node *gpu)
{
    const struct topo_host *host = ctx->host;
    const struct topo_node *described =
        host->described ? topo_counterpart(host->described, gpu) : NULL;
    bool in_file = described && described->links;
    char text[256];

    if (!gpu->links && gpu->vendor == TOPO_NVIDIA && host->nvml_error)
        doctor_note(ctx, DOCTOR_UNKNOWN, "Check that nvidia-smi works here.", "NVML failed: %s",
                    host->nvml_error);
    else if (!gpu->links && in_file)
        doctor_note(ctx, DOCTOR_UNKNOWN, "Run this on the host, where it may use every GPU.",
                    "no driver shows the links of GPU%d", gpu->index);
    else if (!gpu->links || in_file)
        return;
    else if (topo_lacks_links(host, gpu, text, sizeof(text)))
        doctor_note(ctx, DOCTOR_FINDING, LINK_REMEDY, "%s", text);
    else if (gpu->links->down)
        doctor_note(ctx, DOCTOR_UNKNOWN,
                    "Some boards and bridges leave links unwired. Set GDA_TOPOLOGY to a file saved "
                    "on a good host.",
                    "GPUs have %d NVLink links up and %d down", topo_link_total(host, gpu),
                    gpu->links->down);
}

void doctor_check_gpu_links(struct doctor_context *ctx)
{
    const struct topo_host *host = ctx->host;

    if (host->described)
        topo_diff_links(host->described, host, note_lost_links, ctx);
    for (int i = 0; i < host->gpu_count; i++)
        check_gpu_links(ctx, host->gpus[i]);
    doctor_note(ctx, DOCTOR_FINE, NULL, "no GPU lacks a link");
}

bool doctor_expects_rails(const struct doctor_context *ctx)
{
    return doctor_expects_gpus(ctx) && topo_has_rails(ctx->host->described);
}

void doctor_check_rails(struct doctor_context *ctx)
{
    struct topo_rails rails = {0};
    char text[1024];

    topo_count_rails(&rails, ctx->host->file, ctx->map->filter);
    for (int i = 0; i < ctx->host->gpu_count; i++)
        if (topo_crosses_rails(&rails, ctx->map, ctx->host->gpus[i], text, sizeof(text)))
            doctor_note(ctx, DOCTOR_FINDING,
                        "Bring up the GPU's own NIC, move the cable, or pin the GPU to a NIC on "
                        "its rail.",
                        "%s in the topology file", text);
    doctor_note(ctx, DOCTOR_FINE, NULL, "no GPU is on another rail than in the topology file");
}

/* The first of the GPU's RDMA NICs that lies on another socket, or NULL. */
static const struct topo_node *far_nic(const struct doctor_context *ctx, int gpu)
{
    const struct topo_choice *choice = &ctx->map->choices[gpu];

    for (int i = 0; i < choice->count; i++)
        if (choice->nics[i]->rdma &&
            topo_path(ctx->host, ctx->host->gpus[gpu], choice->nics[i]) == TOPO_SYS)
            return choice->nics[i];
    return NULL;
}

bool doctor_has_far_nics(const struct doctor_context *ctx)
{
    for (int i = 0; i < ctx->host->gpu_count; i++)
        if (far_nic(ctx, i))
            return true;
    return false;
}

void doctor_check_nic_distance(struct doctor_context *ctx)
{
    for (int i = 0; i < ctx->host->gpu_count; i++)
        if (far_nic(ctx, i))
            doctor_note(ctx, DOCTOR_FINDING,
                        "GPUDirect between sockets is often slow. Give the GPU a NIC on its own "
                        "socket, or compare gdactl bench with --gpudirect off.",
                        "GPU%d uses %s, which is on another socket", ctx->host->gpus[i]->index,
                        topo_nic_name(far_nic(ctx, i)));
}
