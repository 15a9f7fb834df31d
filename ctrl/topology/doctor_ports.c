/* Checks of the RDMA ports. */
#include <string.h>

#include "ctrl/files/text.h"
#include "ctrl/topology/discover.h"
#include "ctrl/topology/doctor.h"
#include "ctrl/topology/sysfs.h"

/* Walks the active ports that the filter takes. Starts as zero. */
struct walk {
    bool inactive_too;
    const struct topo_node *nic;
    const struct topo_port *port;
    int nic_at, port_at;
};

static bool next_port(const struct doctor_context *ctx, struct walk *walk)
{
    for (; walk->nic_at < ctx->host->nic_count; walk->nic_at++, walk->port_at = 0) {
        walk->nic = ctx->host->nics[walk->nic_at];
        while (doctor_covers(ctx, walk->nic) && walk->port_at < walk->nic->port_count) {
            walk->port = &walk->nic->ports[walk->port_at++];
            if ((walk->inactive_too || walk->port->state == TOPO_ACTIVE) &&
                topo_filter_takes(ctx->map->filter, walk->nic, walk->port))
                return true;
        }
    }
    return false;
}

void doctor_check_port_state(struct doctor_context *ctx)
{
    static const char *const remedies[] = {
        [TOPO_DOWN] = "Check the cable and the switch, and 'ip link set up' a RoCE interface. "
                      "Leave out unused ports with --nics.",
        [TOPO_INIT] = "Start a subnet manager, such as opensm, on the fabric.",
        [TOPO_ARMED] = "If the port stays armed, read the subnet manager's log.",
        [TOPO_UNBOUND] = "Load the card's RDMA driver, such as mlx5_ib, and read dmesg.",
        [TOPO_INACCESSIBLE] = "Give this user or container the device's files in /dev/infiniband, "
                              "or leave it out with --nics.",
    };
    char id[TOPO_ID_SIZE];
    int count = 0;

    if (ctx->host->no_verbs)
        doctor_note(ctx, DOCTOR_FINDING,
                    "Install rdma-core's providers (ibverbs-providers), load ib_uverbs, and give a "
                    "container /dev/infiniband.",
                    "libibverbs cannot open any device");
    for (struct walk walk = {.inactive_too = true}; next_port(ctx, &walk); count++) {
        const struct topo_port *port = walk.port;
        const char *name = port->name ? port->name : topo_label(walk.nic, id);
        if (port->state == TOPO_STATE_UNKNOWN)
            doctor_note(ctx, DOCTOR_UNKNOWN, NULL, "%s:%d reports no state", name, port->number);
        else if (port->state != TOPO_ACTIVE)
            doctor_note(ctx, DOCTOR_FINDING, remedies[port->state], "%s:%d is %s", name,
                        port->number, topo_state_names[port->state]);
    }
    doctor_note(ctx, DOCTOR_FINE, NULL, "%d of %d are active", count, count);
}

static bool serves_a_gpu(const struct doctor_context *ctx, const struct topo_node *nic)
{
    for (int i = 0; i < ctx->host->gpu_count; i++)
        if (topo_is_nearest(ctx->map, ctx->host->gpus[i], nic))
            return true;
    return ctx->host->gpu_count == 0;
}

/* Linux does not say what a port is rated for, so identical NICs are compared. Storage NICs are
 * often the same model on a slower fabric, which is why only those nearest to a GPU count. */
void doctor_check_port_rate(struct doctor_context *ctx)
{
    char is[16], could[16];

    for (struct walk a = {0}; next_port(ctx, &a);) {
        const struct topo_port *best = a.port;
        if (!serves_a_gpu(ctx, a.nic))
            continue;
        for (struct walk b = {0}; next_port(ctx, &b);)
            if (b.port->rate > best->rate && b.port->layer == a.port->layer &&
                b.nic->vendor == a.nic->vendor && b.nic->device == a.nic->device &&
                serves_a_gpu(ctx, b.nic))
                best = b.port;
        if (a.port->rate == 0)
            doctor_note(ctx, DOCTOR_UNKNOWN, NULL, "%s:%d reports no rate", a.port->name,
                        a.port->number);
        else if (best != a.port)
            doctor_note(ctx, DOCTOR_FINDING,
                        "Reseat or replace the cable, and check the switch port's speed.",
                        "%s:%d runs at %s Gb/s and its twin %s:%d at %s", a.port->name,
                        a.port->number, text_from_thousandths(a.port->rate, is), best->name,
                        best->number, text_from_thousandths(best->rate, could));
    }
    doctor_note(ctx, DOCTOR_FINE, NULL, "no port is slower than its twins");
}

/* Not empty, and not link-local in IPv6 (fe80::/10) or IPv4 (169.254/16). */
/* The table has holes in containers, so every entry is looked at. */
static void check_gids(struct doctor_context *ctx, const struct topo_port *port)
{
    struct sysfs_list gids =
        sysfs_list(ctx->root, SYSFS_RDMA "/%s/ports/%d/gids", port->name, port->number);
    struct sysfs_text file;
    bool found = false, unsure = gids.count == 0;

    for (const char *index = sysfs_next(&gids); index; index = sysfs_next(&gids)) {
        if (found ||
            !discover_is_routable(sysfs_read(ctx->root, &file, SYSFS_RDMA "/%s/ports/%d/gids/%s",
                                             port->name, port->number, index)))
            continue;
        sysfs_read(ctx->root, &file, SYSFS_RDMA "/%s/ports/%d/gid_attrs/types/%s", port->name,
                   port->number, index);
        found = strcmp(file.text, "RoCE v2") == 0;
        unsure = unsure || !*file.text;
    }
    if (!found && unsure)
        doctor_note(ctx, DOCTOR_UNKNOWN, NULL, "the GID table of %s:%d cannot be read", port->name,
                    port->number);
    else if (!found)
        doctor_note(ctx, DOCTOR_FINDING,
                    "Give the port's network interface an IPv4 or a global IPv6 address, in the "
                    "network namespace where jobs run.",
                    "%s:%d has no routable RoCE v2 GID", port->name, port->number);
}

void doctor_check_roce_gid(struct doctor_context *ctx)
{
    bool any = false;

    for (struct walk walk = {0}; next_port(ctx, &walk);) {
        /* iWARP is Ethernet too, and has no such GIDs. Its node type is 4, RNIC. */
        if (walk.port->layer != TOPO_ETHERNET ||
            sysfs_number(ctx->root, SYSFS_RDMA "/%s/node_type", walk.port->name) == 4)
            continue;
        any = true;
        check_gids(ctx, walk.port);
    }
    doctor_note(ctx, DOCTOR_FINE, NULL,
                any ? "every RoCE port has a routable v2 GID"
                    : "does not apply: no RoCE port is active");
}

void doctor_check_mtu(struct doctor_context *ctx)
{
    for (struct walk a = {0}; next_port(ctx, &a);) {
        const struct topo_port *best = a.port;
        int peers = 0;
        for (struct walk b = {0}; next_port(ctx, &b);) {
            peers += b.port != a.port && b.port->layer == a.port->layer;
            best = b.port->layer == a.port->layer && b.port->mtu > best->mtu ? b.port : best;
        }
        if (peers && a.port->mtu == 0)
            doctor_note(ctx, DOCTOR_UNKNOWN,
                        "Compare active_mtu in ibv_devinfo on the running host.",
                        "some ports' MTU is known only to libibverbs");
        else if (best != a.port)
            doctor_note(
                ctx, DOCTOR_FINDING,
                "Give all the ports of a fabric one MTU: 'ip link set INTERFACE mtu 4200' or "
                "more for RoCE, and the subnet manager's setting for InfiniBand.",
                "%s:%d has an RDMA MTU of %d and %s:%d of %d", a.port->name, a.port->number,
                a.port->mtu, best->name, best->number, best->mtu);
    }
    doctor_note(ctx, DOCTOR_FINE, NULL, "no two of this host's ports on one link layer differ");
}
