/* The default view: GPUs, NICs and the matrix between them. */
#include <string.h>

#include "cli/common/print.h"
#include "cli/common/table.h"
#include "cli/topology/view.h"
#include "ctrl/files/text.h"
#include "ctrl/topology/discover.h"

#define MATRIX_WIDTH 120

/* The matrix has a table for each run of the host's NICs that fits the width. */
struct block {
    const struct topo_map *map;
    int first, last;
};

static void print_section(void (*fill)(struct table *table, void *context), const void *context)
{
    putchar('\n');
    table_print(TABLE_FILLED_COLUMNS, fill, (void *)context);
}

static void text_cell(struct table *table, const char *text)
{
    table_cell(table, "%s", text ? text : "");
}

static void number_cell(struct table *table, int number)
{
    if (number < 0)
        text_cell(table, NULL);
    else
        table_cell(table, "%d", number);
}

static void location_cells(struct table *table, const struct topo_node *node)
{
    char id[TOPO_ID_SIZE], link[48];

    text_cell(table, topo_bus_text(node->bus, id));
    number_cell(table, topo_numa(node));
    text_cell(table, topo_link_text(node->link, link));
}

/* The device's name, with the port's number where the name alone would be ambiguous. */
void view_port_name(const struct topo_node *nic, const struct topo_port *port,
                    char text[static VIEW_TEXT])
{
    char id[TOPO_ID_SIZE];
    int same_name = 0;

    for (int i = 0; port && port->name && i < nic->port_count; i++)
        same_name += nic->ports[i].name && strcmp(nic->ports[i].name, port->name) == 0;
    text_append(text, VIEW_TEXT, "%s", same_name ? port->name : topo_label(nic, id));
    if (same_name > 1 || (same_name && port->number != 1))
        text_append(text, VIEW_TEXT, ":%d", port->number);
}

void view_assigned(const struct view *view, const struct topo_node *gpu,
                   char text[static VIEW_TEXT])
{
    const struct topo_choice *choice = &view->map->choices[gpu->order];

    for (int i = 0; i < choice->count; i++) {
        const struct topo_node *nic = choice->nics[i];
        const char *separator = i ? ", " : "";
        for (int j = 0; j < nic->port_count || j == 0; j++) {
            const struct topo_port *port = nic->port_count ? &nic->ports[j] : NULL;
            if (!topo_uses_port(view->map, gpu, nic, port))
                continue;
            text_append(text, VIEW_TEXT, "%s", separator);
            view_port_name(nic, port, text);
            separator = "+";
        }
    }
    text_append(text, VIEW_TEXT, "%s",
                choice->pinned  ? " (pinned)"
                : choice->count ? ""
                                : "no NIC");
}

static void fill_gpus(struct table *table, void *context)
{
    const struct view *view = context;
    const struct topo_host *host = view->map->host;
    char id[TOPO_ID_SIZE];

    table_heading(table, view->ordinals
                             ? "GPU\tBus id\tNUMA\tPCIe link\tCPUs\tVisible as\tPath\tUses"
                             : "GPU\tBus id\tNUMA\tPCIe link\tCPUs\tPath\tUses");
    for (int i = 0; i < host->gpu_count; i++) {
        const struct topo_node *gpu = host->gpus[i];
        const struct topo_choice *choice = &view->map->choices[i];
        enum topo_path path =
            choice->count ? topo_path(host, gpu, choice->nics[0]) : TOPO_PATH_UNKNOWN;
        char uses[VIEW_TEXT] = "";

        text_cell(table, topo_label(gpu, id));
        location_cells(table, gpu);
        text_cell(table, topo_cpus(gpu));
        if (view->ordinals && view->ordinals[i] < 0)
            text_cell(table, view->ordinals[i] == TOPO_HIDDEN ? "hidden" : "unknown");
        else if (view->ordinals)
            number_cell(table, view->ordinals[i]);
        text_cell(table, path ? topo_path_names[path] : NULL);
        view_assigned(view, gpu, uses);
        text_cell(table, uses);
        table_end_row(table);
    }
}

static void fill_port(struct table *table, const struct topo_map *map, const struct topo_node *nic,
                      const struct topo_port *port)
{
    char text[VIEW_TEXT] = "", id[TOPO_ID_SIZE];

    view_port_name(nic, port, text);
    text_cell(table, text);
    location_cells(table, nic);
    text_cell(table, port && port->state ? topo_state_names[port->state] : NULL);
    text_cell(table, port && port->rate ? text_from_thousandths(port->rate, text) : NULL);
    text_cell(table, port && port->layer ? topo_layer_names[port->layer] : NULL);
    *text = '\0';
    for (int i = 0; i < map->host->gpu_count; i++) {
        const struct topo_node *gpu = map->host->gpus[i];
        if (topo_is_assigned(map, gpu, nic) && topo_uses_port(map, gpu, nic, port))
            text_append(text, sizeof(text), "%s%s", *text ? ", " : "", topo_label(gpu, id));
    }
    text_cell(table, topo_filter_takes(map->filter, nic, port) ? text : "(filtered out)");
    table_end_row(table);
}

static void fill_nics(struct table *table, void *context)
{
    const struct topo_map *map = context;

    table_heading(table, "NIC\tBus id\tNUMA\tPCIe link\tState\tGb/s\tLink layer\tUsed by");
    for (int i = 0; i < map->host->nic_count; i++) {
        const struct topo_node *nic = map->host->nics[i];
        for (int j = 0; topo_is_listed(map, i) && (j < nic->port_count || j == 0); j++)
            fill_port(table, map, nic, nic->port_count ? &nic->ports[j] : NULL);
    }
}

static const char *name_nic(const struct topo_node *nic, char text[static VIEW_TEXT])
{
    *text = '\0';
    return topo_list_devices(nic, "+", text, VIEW_TEXT);
}

static void fill_matrix(struct table *table, void *context)
{
    const struct block *block = context;
    const struct topo_map *map = block->map;
    const struct topo_host *host = map->host;
    char id[TOPO_ID_SIZE], text[VIEW_TEXT];

    text_cell(table, " "); /* the corner, which would show "-" if it were empty */
    for (int j = block->first; j < block->last; j++)
        if (topo_is_listed(map, j))
            text_cell(table, name_nic(host->nics[j], text));
    table_end_row(table);
    for (int i = 0; i < host->gpu_count; i++) {
        text_cell(table, topo_label(host->gpus[i], id));
        for (int j = block->first; j < block->last; j++) {
            enum topo_path path = topo_path(host, host->gpus[i], host->nics[j]);
            snprintf(text, sizeof(text), "%s%s", path ? topo_path_names[path] : "?",
                     topo_is_assigned(map, host->gpus[i], host->nics[j]) ? "*" : "");
            if (topo_is_listed(map, j))
                text_cell(table, text);
        }
        table_end_row(table);
    }
}

/* In blocks, as a matrix whose lines wrap cannot be read. */
static void print_matrix(const struct view *view)
{
    const struct topo_host *host = view->map->host;
    const int cell_width = (int)strlen("NODE*"), room = MATRIX_WIDTH - (int)strlen("GPU10");
    char text[VIEW_TEXT];
    int first = 0, used = 0;

    for (int i = 0; i < host->nic_count; i++) {
        if (!topo_is_listed(view->map, i))
            continue;
        int width = cli_print_text(NULL, name_nic(host->nics[i], text));
        width = 2 + (width > cell_width ? width : cell_width);
        if (used > 0 && used + width > room) {
            print_section(fill_matrix, &(struct block){view->map, first, i});
            first = i;
            used = 0;
        }
        used += width;
    }
    print_section(fill_matrix, &(struct block){view->map, first, host->nic_count});
}

static int count_listed(const struct topo_map *map)
{
    int count = 0;

    for (int i = 0; i < map->host->nic_count; i++)
        count += topo_is_listed(map, i);
    return count;
}

static void add_count(char text[static VIEW_TEXT], int count, const char *noun)
{
    if (count == 0)
        text_append(text, VIEW_TEXT, "no %s", noun);
    else
        text_append(text, VIEW_TEXT, "%d %s%s", count, noun, count == 1 ? "" : "s");
}

void view_heading(const struct view *view)
{
    const struct topo_host *host = view->map->host;
    char counts[VIEW_TEXT] = "";

    if (host->name_count > 1)
        text_append(counts, sizeof(counts), "%zu hosts, each with ", host->name_count);
    add_count(counts, host->gpu_count, "GPU");
    text_append(counts, sizeof(counts), " and ");
    add_count(counts, count_listed(view->map), "NIC");
    if (view->number > 0)
        putchar('\n');
    cli_print_line(stdout, "%s: %s",
                   strcmp(host->name, TOPO_ANY_HOST) == 0 ? "Unnamed host" : host->name, counts);
}

void view_reasons(const struct view *view)
{
    const struct topo_host *host = view->map->host;
    char text[VIEW_TEXT];

    for (int i = 0; view->explain && i < host->gpu_count; i++) {
        if (i == 0)
            putchar('\n');
        topo_explain(view->map, host->gpus[i], text, sizeof(text));
        cli_print_line(stdout, "GPU%d: %s", host->gpus[i]->index, text);
    }
}

void view_table(const struct view *view)
{
    const struct topo_host *host = view->map->host;
    char others[VIEW_TEXT] = "", id[TOPO_ID_SIZE];
    int nics = count_listed(view->map);

    view_heading(view);
    if (host->gpu_count)
        print_section(fill_gpus, view);
    if (nics)
        print_section(fill_nics, view->map);
    for (int i = 0; i < host->nic_count; i++)
        if (!topo_is_listed(view->map, i))
            text_append(others, sizeof(others), "%s%s", *others ? ", " : "",
                        topo_label(host->nics[i], id));
    if (*others)
        cli_print_line(stdout, "Not RDMA, and used only when named: %s", others);
    if (host->gpu_count && nics) {
        print_matrix(view);
        puts("* is in use. Nearest first: PIX (one switch), PXB (several), PHB (a host bridge),\n"
             "NODE (between host bridges), SYS (between NUMA nodes), ? (unknown).");
    }
    view_reasons(view);
}
