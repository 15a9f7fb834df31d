/* Checks of the kernel and the GPU drivers. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ctrl/files/text.h"
#include "ctrl/topology/doctor.h"
#include "ctrl/topology/sysfs.h"

void doctor_check_memlock(struct doctor_context *ctx)
{
    struct sysfs_text file;
    uint64_t bytes = 0;

    const char *soft =
        sysfs_field(sysfs_read(ctx->root, &file, "/proc/self/limits"), "Max locked memory");
    if (soft && text_starts(soft, "unlimited"))
        doctor_note(ctx, DOCTOR_FINE, NULL, "locked memory is unlimited");
    else if (soft && text_number(&soft, 10, UINT64_MAX, &bytes))
        doctor_note(ctx, DOCTOR_FINDING,
                    "Make it unlimited where jobs start: '* - memlock unlimited' in "
                    "/etc/security/limits.conf, LimitMEMLOCK=infinity for a systemd service, or "
                    "--ulimit memlock=-1 for a container.",
                    "locked memory is limited to %llu KiB, and all registered memory counts",
                    (unsigned long long)bytes / 1024);
    else
        doctor_note(ctx, DOCTOR_UNKNOWN, "Run 'ulimit -l' where jobs start.",
                    "/proc/self/limits cannot be read");
}

static bool has_gpu_of(const struct doctor_context *ctx, unsigned vendor)
{
    for (int i = 0; i < ctx->host->gpu_count; i++)
        if (ctx->host->gpus[i]->vendor == vendor)
            return true;
    return false;
}

enum tristate {
    NO,
    YES,
    UNSURE
};

/* RDMA has taken dma-buf since Linux 5.12. Red Hat's 4.18 has it too, in some updates. */
static enum tristate kernel_takes_dma_buf(const char *release)
{
    const char *text = release;
    uint64_t major = 0, minor = 0;

    if (!text_number(&text, 10, 999, &major) || *text++ != '.' ||
        !text_number(&text, 10, 999, &minor))
        return UNSURE;
    return major * 1000 + minor >= 5012 ? YES : strstr(release, ".el8") ? UNSURE : NO;
}

static void check_nvidia_memory(struct doctor_context *ctx, const char *release)
{
    static const char remedy[] = "Run 'modprobe nvidia-peermem', or use NVIDIA's open kernel "
                                 "modules on Linux 5.12 or later.";
    const char *root = ctx->root;
    struct sysfs_text file;
    const char *version = sysfs_read(root, &file, "/proc/driver/nvidia/version");
    enum tristate kernel = kernel_takes_dma_buf(release);

    if (sysfs_exists(root, "/sys/module/nvidia_peermem") ||
        sysfs_exists(root, "/sys/module/nv_peer_mem") ||
        sysfs_exists(root, "/sys/kernel/mm/memory_peers/nv_mem"))
        doctor_note(ctx, DOCTOR_FINE, NULL, "NVIDIA's peermem module is loaded");
    else if (!*version)
        doctor_note(ctx, DOCTOR_UNKNOWN, "Load the NVIDIA driver and run this again.",
                    "the NVIDIA driver is not loaded");
    else if (!strstr(version, "Open Kernel Module"))
        doctor_note(ctx, DOCTOR_FINDING, remedy,
                    "peermem is not loaded, and NVIDIA's closed kernel module has no dma-buf");
    else if (kernel == YES)
        doctor_note(ctx, DOCTOR_FINE, NULL, "NVIDIA's open kernel module offers dma-buf");
    else
        doctor_note(ctx, kernel == NO ? DOCTOR_FINDING : DOCTOR_UNKNOWN, remedy,
                    "peermem is not loaded, and the kernel (%.64s) %s dma-buf for RDMA",
                    *release ? release : "unknown", kernel == NO ? "predates" : "may lack");
}

static enum tristate kernel_has_p2p_dma_buf(const char *root, const char *release)
{
    char path[PATH_MAX], *line = NULL;
    size_t size = 0;
    int found = 0;
    FILE *config = fopen(sysfs_resolve(root, path, "/boot/config-%s", release), "re");

    if (!config)
        return UNSURE;
    while (getline(&line, &size, config) >= 0)
        found += text_starts(line, "CONFIG_PCI_P2PDMA=y") ||
                 text_starts(line, "CONFIG_DMABUF_MOVE_NOTIFY=y");
    free(line);
    fclose(config);
    return found == 2 ? YES : NO;
}

static void check_amd_memory(struct doctor_context *ctx, const char *release)
{
    static const char remedy[] =
        "Install ROCm's amdgpu-dkms, or run Linux 5.12 or later built with "
        "CONFIG_PCI_P2PDMA and CONFIG_DMABUF_MOVE_NOTIFY.";
    const char *root = ctx->root;
    enum tristate kernel = kernel_takes_dma_buf(release);

    kernel = kernel == YES ? kernel_has_p2p_dma_buf(root, release) : kernel;
    if (sysfs_exists(root, "/sys/kernel/mm/memory_peers/amdkfd") ||
        sysfs_exists(root, "/sys/kernel/memory_peers/amdkfd") ||
        sysfs_exists(root, "/sys/memory_peers/amdkfd"))
        doctor_note(ctx, DOCTOR_FINE, NULL, "amdgpu is registered for peer memory");
    else if (!sysfs_exists(root, "/sys/module/amdgpu"))
        doctor_note(ctx, DOCTOR_UNKNOWN, "Load amdgpu and run this again.", "amdgpu is not loaded");
    else if (kernel == YES)
        doctor_note(ctx, DOCTOR_FINE, NULL,
                    "the kernel offers dma-buf between amdgpu and the NICs");
    else
        doctor_note(
            ctx, kernel == NO ? DOCTOR_FINDING : DOCTOR_UNKNOWN, remedy,
            "amdgpu is not registered for peer memory, and the kernel %s peer-to-peer dma-buf",
            kernel == NO ? "lacks" : "may lack");
}

void doctor_check_peer_memory(struct doctor_context *ctx)
{
    struct sysfs_text release;

    sysfs_read(ctx->root, &release, "/proc/sys/kernel/osrelease");
    if (has_gpu_of(ctx, TOPO_AMD))
        check_amd_memory(ctx, release.text);
    if (has_gpu_of(ctx, TOPO_NVIDIA) || !has_gpu_of(ctx, TOPO_AMD))
        check_nvidia_memory(ctx, release.text);
}

/* The line reads: RegistryDwords: "Name=1;Other=0x10;" */
static bool overrides_peer_mapping(const char *line)
{
    static const char name[] = "PeerMappingOverride=";
    const char *found = strcasestr(line, name);

    return found && found < strchrnul(line, '\n') && strtoul(found + strlen(name), NULL, 0) != 0;
}

void doctor_check_doorbell(struct doctor_context *ctx)
{
    struct sysfs_text file;
    bool mlx5 = false;

    for (int i = 0; i < ctx->host->nic_count; i++)
        mlx5 |= doctor_covers(ctx, ctx->host->nics[i]) && doctor_is_mlx5(ctx->host->nics[i]);
    const char *line =
        sysfs_field(sysfs_read(ctx->root, &file, "/proc/driver/nvidia/params"), "RegistryDwords");
    if (!mlx5 || !has_gpu_of(ctx, TOPO_NVIDIA))
        doctor_note(ctx, DOCTOR_FINE, NULL, "does not apply: there is no %s",
                    mlx5 ? "NVIDIA GPU" : "mlx5 NIC");
    else if (!line)
        doctor_note(ctx, DOCTOR_UNKNOWN, "Load the NVIDIA driver and run this again.",
                    "/proc/driver/nvidia/params cannot be read");
    else if (overrides_peer_mapping(line))
        doctor_note(ctx, DOCTOR_FINE, NULL, "PeerMappingOverride is set");
    else
        doctor_note(
            ctx, DOCTOR_FINDING,
            "Put 'options nvidia NVreg_RegistryDwords=\"PeerMappingOverride=1;\"' in "
            "/etc/modprobe.d/nvidia.conf, rebuild the initramfs and reboot.",
            "PeerMappingOverride is not set, so a CPU thread must ring the NIC for a kernel");
}
