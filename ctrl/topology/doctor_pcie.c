/* Checks of the PCIe paths between GPUs and NICs. */
#include <string.h>

#include "ctrl/files/text.h"
#include "ctrl/topology/discover.h"
#include "ctrl/topology/doctor.h"
#include "ctrl/topology/sysfs.h"

enum {
    EXTENDED_CONFIG = 0x100, /* where the chain of extended capabilities starts */
    ACS_CAPABILITY = 0x000d,
    ACS_CONTROL = 6,
    ACS_REDIRECTS = 1 << 2 | 1 << 3, /* requests and completions */
};

static unsigned word_at(const struct sysfs_text *config, size_t offset)
{
    const unsigned char *bytes = (const unsigned char *)config->text + offset;

    return bytes[0] | (unsigned)bytes[1] << 8;
}

static void check_port_acs(struct doctor_context *ctx, topo_bus port)
{
    struct sysfs_text config;
    char id[TOPO_ID_SIZE];
    size_t at = EXTENDED_CONFIG;

    if (!port)
        return;
    if (!sysfs_bytes(ctx->root, &config, SYSFS_PCI "/%s/config", topo_bus_text(port, id)) ||
        config.size <= EXTENDED_CONFIG) {
        doctor_note(ctx, DOCTOR_UNKNOWN, "Run this as root.",
                    "the switches' extended configuration cannot be read");
        return;
    }
    /* The count ends a chain that loops. */
    for (int left = 1024; left > 0 && at >= EXTENDED_CONFIG && at + 8 <= config.size; left--) {
        if (word_at(&config, at) == ACS_CAPABILITY &&
            word_at(&config, at + ACS_CONTROL) & ACS_REDIRECTS)
            doctor_note(
                ctx, DOCTOR_FINDING,
                "On bare metal, turn ACS off in the firmware, or run 'setpci -s PORT "
                "ECAP_ACS+6.w=0000' for each port at every boot. A host of virtual machines "
                "needs ACS: enable ATS on the NICs there.",
                "port %s redirects peer traffic to the CPU", id);
        at = word_at(&config, at + 2) >> 4 & ~3U;
    }
}

void doctor_check_acs(struct doctor_context *ctx)
{
    bool switched = false;

    for (int i = 0; i < ctx->host->gpu_count; i++) {
        const struct topo_choice *choice = &ctx->map->choices[i];
        for (int j = 0; j < choice->count; j++) {
            const struct topo_node *ends[] = {ctx->host->gpus[i], choice->nics[j]};
            const struct topo_node *common = topo_common(ends[0], ends[1]);
            if (!common || common->kind != TOPO_SWITCH)
                continue;
            switched = true;
            /* Below the shared switch, traffic goes upwards whatever ACS says. */
            for (int end = 0; end < 2; end++) {
                while (ends[end]->parent != common)
                    ends[end] = ends[end]->parent;
                check_port_acs(ctx, ends[end]->slot);
            }
        }
    }
    doctor_note(ctx, DOCTOR_FINE, NULL,
                switched ? "no switch between a GPU and its NIC redirects"
                         : "does not apply: no GPU shares a switch with its NIC");
}

static void check_device_iommu(struct doctor_context *ctx, const struct topo_node *node, bool arm)
{
    struct sysfs_text file;
    char id[TOPO_ID_SIZE], label[TOPO_ID_SIZE];

    if (!topo_bus_text(node->bus, id) || !sysfs_exists(ctx->root, SYSFS_PCI "/%s/iommu_group", id))
        return;
    const char *type = sysfs_read(ctx->root, &file, SYSFS_PCI "/%s/iommu_group/type", id);
    if (strcmp(type, "identity") == 0)
        return;
    if (!text_starts(type, "DMA"))
        doctor_note(ctx, DOCTOR_UNKNOWN, "Look for 'Default domain type' in dmesg.",
                    "an IOMMU is on, and its mode is %.32s", *type ? type : "not shown");
    else if (arm)
        doctor_note(ctx, DOCTOR_UNKNOWN, "Follow the platform's guide.",
                    "the SMMU translates addresses, which some Arm servers need");
    else
        doctor_note(ctx, DOCTOR_FINDING, "Boot with iommu=pt, or turn the IOMMU off.",
                    "it translates for %s (%.32s)", topo_label(node, label), type);
}

void doctor_check_iommu(struct doctor_context *ctx)
{
    bool arm = false;

    struct sysfs_list units = sysfs_list(ctx->root, "/sys/class/iommu");
    for (const char *name = sysfs_next(&units); name; name = sysfs_next(&units))
        arm = arm || text_starts(name, "smmu");
    for (int i = 0; i < ctx->host->node_count; i++)
        if (ctx->host->nodes[i]->kind == TOPO_GPU || doctor_covers(ctx, ctx->host->nodes[i]))
            check_device_iommu(ctx, ctx->host->nodes[i], arm);
    doctor_note(ctx, DOCTOR_FINE, NULL, "it is off or passes through for every GPU and NIC");
}

/* Returns whether the link's state and rating are both known. */
static bool check_link(struct doctor_context *ctx, const struct topo_node *node)
{
    struct topo_link rated = discover_link(ctx->root, node->bus, "max"), now = node->link;
    struct topo_link slot = discover_link(ctx->root, node->slot, "max");
    char label[TOPO_ID_SIZE], is[48], could[48], offered[48];
    bool small_slot =
        (slot.speed && slot.speed < rated.speed) || (slot.width && slot.width < rated.width);

    if (!now.speed || !now.width || !rated.speed || !rated.width)
        return false;
    /* A switch's uplink is built to be as fast as what it is wired to, and no more. */
    if (node->kind == TOPO_SWITCH && slot.speed && slot.width) {
        rated.speed = slot.speed < rated.speed ? slot.speed : rated.speed;
        rated.width = slot.width < rated.width ? slot.width : rated.width;
        small_slot = false;
    }
    if (now.speed >= rated.speed && now.width >= rated.width)
        return true;
    bool idle = topo_may_be_idle(node) && now.width >= rated.width;
    doctor_note(ctx, idle ? DOCTOR_UNKNOWN : DOCTOR_FINDING,
                idle ? "Idle GPUs slow their links; run this again under load."
                     : "Reseat the card, riser or cable, and check the slot's generation and "
                       "bifurcation in the firmware.",
                "%s%s runs at %s and is rated for %s%s%s",
                node->kind == TOPO_SWITCH ? "switch " : "", topo_label(node, label),
                topo_link_text(now, is), topo_link_text(rated, could),
                small_slot ? ", in a slot that offers " : "",
                small_slot ? topo_link_text(slot, offered) : "");
    return true;
}

void doctor_check_pcie_link(struct doctor_context *ctx)
{
    char label[TOPO_ID_SIZE];
    bool any = false;

    for (int i = 0; i < ctx->host->node_count; i++) {
        const struct topo_node *node = ctx->host->nodes[i];
        if (!node->bus || (node->kind != TOPO_GPU && !doctor_covers(ctx, node)))
            continue;
        any = true;
        if (!check_link(ctx, node))
            doctor_note(ctx, DOCTOR_UNKNOWN, "A virtual machine hides links; check on its host.",
                        "%s reports no %s", topo_label(node, label),
                        node->link.speed && node->link.width ? "rated speed" : "link speed");
        for (node = node->parent; node && node->kind == TOPO_SWITCH; node = node->parent)
            check_link(ctx, node);
    }
    doctor_note(ctx, DOCTOR_FINE, NULL,
                any ? "every link runs at its rated speed and width"
                    : "does not apply: there is no GPU or RDMA NIC on PCIe");
}
