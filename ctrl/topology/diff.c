/* Pairs two hosts' devices, and compares their links, ports and choices of NICs. */
#include "ctrl/topology/map.h"

#include <stdio.h>
#include <string.h>

#include "ctrl/files/text.h"

const char *const topo_change_names[] = {"missing", "mapping", "slower", "added", "faster"};

struct comparison {
    const struct topo_map *before, *after;
    topo_diff_report *report;
    void *context;
};

static void report_change(const struct comparison *c, enum topo_change change,
                          const struct topo_node *node, const char *detail)
{
    char device[TOPO_DEVICE_TEXT];

    c->report(c->context, change, topo_device_text(node, device), detail);
}

/* Sources round, and count a link's overhead, differently. Real steps are a fifth or more. */
static bool differs(int a, int b)
{
    return a && b && ((int64_t)a * 10 < (int64_t)b * 9 || (int64_t)b * 10 < (int64_t)a * 9);
}

static void compare_links(const struct comparison *c, const struct topo_node *a,
                          const struct topo_node *b)
{
    int was = topo_link_bandwidth(a->link), is = topo_link_bandwidth(b->link);
    char detail[256] = "", from[48], to[48];

    if (!was || !is) { /* A file may give one half of a link. */
        bool speeds = a->link.speed && b->link.speed;
        was = speeds ? a->link.speed : a->link.width;
        is = speeds ? b->link.speed : b->link.width;
    }
    if (!differs(was, is))
        return;
    text_append(detail, sizeof(detail), "its PCIe link went from %s to %s",
                topo_link_text(a->link, from), topo_link_text(b->link, to));
    if (topo_may_be_idle(b) && is < was)
        text_append(detail, sizeof(detail), " (an idle GPU may do this; compare under load)");
    report_change(c, is < was ? TOPO_SLOWER : TOPO_FASTER, a, detail);
}

/* The port may be on any function of the NIC. */
static const struct topo_port *find_port(const struct topo_host *host, const struct topo_node *was,
                                         const struct topo_port *other)
{
    for (int i = 0; other->name && i < host->nic_count; i++) {
        const struct topo_node *nic = host->nics[i];
        for (int j = 0, count = topo_same_device(nic, was) ? nic->port_count : 0; j < count; j++)
            if (nic->ports[j].name && strcmp(nic->ports[j].name, other->name) == 0 &&
                nic->ports[j].number == other->number)
                return &nic->ports[j];
    }
    return NULL;
}

static void compare_rails(const struct comparison *c, const struct topo_node *nic,
                          const struct topo_port *was, const struct topo_port *is)
{
    char detail[1024];

    for (enum topo_rail_kind kind = 0; kind < TOPO_RAIL_KINDS; kind++) {
        if (!was->rail[kind] || !is->rail[kind] || strcmp(was->rail[kind], is->rail[kind]) == 0)
            continue;
        snprintf(detail, sizeof(detail), "port %s:%d went from %s %s to %s",
                 was->name ? was->name : "", was->number, topo_rail_keys[kind], was->rail[kind],
                 is->rail[kind]);
        report_change(c, TOPO_REMAPPED, nic, detail);
    }
}

static void compare_ports(const struct comparison *c, const struct topo_node *a,
                          const struct topo_node *b)
{
    for (int i = 0; i < a->port_count && b->port_count; i++) {
        const struct topo_port *was = &a->ports[i], *is = find_port(c->after->host, a, was);
        char detail[512] = "", from[16], to[16];

        /* Devices get renamed; with as many ports as before, their order tells which is which. */
        is = is || a->port_count != b->port_count ? is : &b->ports[i];
        if (!topo_filter_takes(c->before->filter, a, was))
            continue;
        if (is)
            compare_rails(c, a, was, is);
        text_append(detail, sizeof(detail), "port %s:%d ", was->name ? was->name : "", was->number);
        if (!is && b->port_count < a->port_count) {
            text_append(detail, sizeof(detail), "is gone");
            report_change(c, TOPO_MISSING, a, detail);
        } else if (is && topo_port_is_up(was) != topo_port_is_up(is) && is->state) {
            text_append(detail, sizeof(detail), "is now %s", topo_state_names[is->state]);
            report_change(c, topo_port_is_up(is) ? TOPO_FASTER : TOPO_SLOWER, a, detail);
        } else if (is && topo_port_is_up(is) && was->rate && is->rate && was->rate != is->rate) {
            text_append(detail, sizeof(detail), "went from %s to %s Gb/s",
                        text_from_thousandths(was->rate, from),
                        text_from_thousandths(is->rate, to));
            report_change(c, is->rate < was->rate ? TOPO_SLOWER : TOPO_FASTER, a, detail);
        }
    }
}

static void list_choice(const struct topo_choice *choice, char *text, size_t size)
{
    char id[TOPO_ID_SIZE];

    for (int i = 0; i < choice->count; i++)
        text_append(text, size, "%s%s", i ? ", " : "", topo_label(choice->nics[i], id));
    if (choice->count == 0)
        text_append(text, size, "no NIC");
}

/* Whether each NIC of a is among b's. */
static bool within(const struct topo_choice *a, const struct topo_choice *b)
{
    for (int i = 0; i < a->count; i++) {
        bool found = false;
        for (int j = 0; j < b->count; j++)
            found = found || topo_same_device(a->nics[i], b->nics[j]);
        if (!found)
            return false;
    }
    return true;
}

/* Whether a pin now keeps the GPU off this port, though its NICs have a device of that name. */
static bool pinned_away(const struct topo_map *map, const struct topo_node *gpu,
                        const struct topo_port *port)
{
    const struct topo_choice *choice = &map->choices[gpu->order];
    bool named = false;

    for (int i = 0; choice->pinned && port->name && i < choice->count; i++) {
        for (int j = 0; j < choice->nics[i]->port_count; j++) {
            const struct topo_port *each = &choice->nics[i]->ports[j];
            if (!each->name || strcmp(each->name, port->name) != 0)
                continue;
            if (each->number == port->number && topo_uses_port(map, gpu, choice->nics[i], each))
                return false;
            named = true;
        }
    }
    return named;
}

static void compare_used_ports(const struct comparison *c, const struct topo_node *a,
                               const struct topo_node *b)
{
    const struct topo_choice *was = &c->before->choices[a->order];
    char detail[512];

    for (int i = 0; i < was->count; i++) {
        for (int j = 0; j < was->nics[i]->port_count; j++) {
            const struct topo_port *port = &was->nics[i]->ports[j];
            if (!topo_uses_port(c->before, a, was->nics[i], port) ||
                !pinned_away(c->after, b, port))
                continue;
            snprintf(detail, sizeof(detail), "no longer uses port %s:%d", port->name, port->number);
            report_change(c, TOPO_REMAPPED, a, detail);
        }
    }
}

static void compare_choices(const struct comparison *c, const struct topo_node *a,
                            const struct topo_node *b)
{
    const struct topo_choice *was = &c->before->choices[a->order],
                             *is = &c->after->choices[b->order];
    char detail[2400] = "used ";

    if (within(was, is) && within(is, was)) {
        compare_used_ports(c, a, b);
        return;
    }
    list_choice(was, detail, sizeof(detail));
    text_append(detail, sizeof(detail), " and now uses ");
    list_choice(is, detail, sizeof(detail));
    report_change(c, TOPO_REMAPPED, a, detail);
}

/* The one switch with this bus id. Hint files invent such ids, and may repeat them. */
static const struct topo_node *only_switch(const struct topo_host *host, topo_bus bus)
{
    const struct topo_node *found = NULL;
    int count = 0;

    for (int i = 0; bus && i < host->node_count; i++) {
        if (host->nodes[i]->kind == TOPO_SWITCH && host->nodes[i]->bus == bus) {
            found = host->nodes[i];
            count++;
        }
    }
    return count == 1 ? found : NULL;
}

static bool matters(const struct topo_map *map, const struct topo_node *node)
{
    return node->kind == TOPO_GPU ||
           (node->kind == TOPO_NIC && (topo_nic_status(map, node) >= TOPO_NOT_UP ||
                                       map->users[topo_nic_index(map->host, node)]));
}

void topo_diff(const struct topo_map *before, const struct topo_map *after,
               topo_diff_report *report, void *context)
{
    const struct comparison c = {before, after, report, context};

    for (int i = 0; i < before->host->node_count; i++) {
        const struct topo_node *a = before->host->nodes[i];
        const struct topo_node *b = matters(before, a) ? topo_counterpart(after->host, a) : NULL;

        if (a->kind == TOPO_SWITCH && only_switch(before->host, a->bus))
            b = only_switch(after->host, a->bus);
        if (!b && matters(before, a))
            report_change(&c, TOPO_MISSING, a, "is gone");
        if (!b)
            continue;
        compare_links(&c, a, b);
        compare_ports(&c, a, b);
        if (a->kind == TOPO_GPU)
            compare_choices(&c, a, b);
    }
    topo_diff_links(before->host, after->host, report, context);
    for (int i = 0; i < after->host->node_count; i++) {
        const struct topo_node *b = after->host->nodes[i];
        if (matters(after, b) && !topo_counterpart(before->host, b))
            report_change(&c, TOPO_ADDED, b, "is new");
    }
}
