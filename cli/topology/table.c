/* The default view: a table of GPUs and one of NICs, and then the matrices. */
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/param.h>
#include <unistd.h>

#include "cli/common/print.h"
#include "cli/common/table.h"
#include "cli/topology/view.h"
#include "ctrl/files/text.h"
#include "ctrl/topology/discover.h"
#include "ctrl/topology/rails.h"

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
    /* The generation follows from these, and the table must stay narrow. */
    struct topo_link brief = {.width = node->link.width,
                              .bandwidth = topo_link_bandwidth(node->link)};
    char id[TOPO_ID_SIZE], link[48];

    text_cell(table, topo_bus_text(node->bus, id));
    number_cell(table, topo_numa(node));
    text_cell(table, topo_link_text(brief.bandwidth ? brief : node->link, link));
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
    char text[VIEW_TEXT] = "";
    bool users[TOPO_MAX_GPUS];

    view_port_name(nic, port, text);
    text_cell(table, text);
    location_cells(table, nic);
    text_cell(table, port && port->state ? topo_state_names[port->state] : NULL);
    text_cell(table, port && port->rate ? text_from_thousandths(port->rate, text) : NULL);
    text_cell(table, port && port->layer ? topo_layer_names[port->layer] : NULL);
    text_cell(table, port ? topo_port_rail(port) : NULL);
    for (int i = 0; i < map->host->gpu_count; i++) {
        const struct topo_node *gpu = map->host->gpus[i];
        users[i] = topo_is_assigned(map, gpu, nic) && topo_uses_port(map, gpu, nic, port);
    }
    *text = '\0';
    topo_list_gpus(map->host, users, text, sizeof(text));
    text_cell(table, topo_filter_takes(map->filter, nic, port) ? text : "(filtered out)");
    table_end_row(table);
}

static void fill_nics(struct table *table, void *context)
{
    const struct topo_map *map = context;

    table_heading(table, "NIC\tBus id\tNUMA\tPCIe link\tState\tGb/s\tLink layer\tRail\tUsed by");
    for (int i = 0; i < map->host->nic_count; i++) {
        const struct topo_node *nic = map->host->nics[i];
        for (int j = 0; topo_is_listed(map, i) && (j < nic->port_count || j == 0); j++)
            fill_port(table, map, nic, nic->port_count ? &nic->ports[j] : NULL);
    }
}

enum {
    DEFAULT_WIDTH = 120,
    MAX_BLOCK_COLUMNS = 30, /* which a table can hold */
    GAP = 2,
};

/* A row for each GPU. */
struct matrix {
    const struct topo_map *map;
    /* Writes a cell, or with no GPU the column's heading. */
    void (*cell)(const struct topo_map *map, const struct topo_node *gpu,
                 const struct topo_node *column, char text[static VIEW_TEXT]);
    const struct topo_node *columns[TOPO_MAX_NICS];
    int count;
    int first, last; /* of the block being printed */
};

/* Under a pager, stderr is still the terminal. */
static int terminal_width(void)
{
    const char *variable = getenv("COLUMNS");
    struct winsize size = {0};
    uint64_t width = 0;

    if (variable && text_whole_number(variable, 10, 100000, &width) && width)
        return (int)width;
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0)
        ioctl(STDERR_FILENO, TIOCGWINSZ, &size);
    return size.ws_col ? size.ws_col : DEFAULT_WIDTH;
}

static void fill_block(struct table *table, void *context)
{
    const struct matrix *matrix = context;
    const struct topo_host *host = matrix->map->host;
    char id[TOPO_ID_SIZE], text[VIEW_TEXT];

    for (int row = -1; row < host->gpu_count; row++) {
        const struct topo_node *gpu = row < 0 ? NULL : host->gpus[row];
        /* The corner would show "-" if it were empty. */
        table_cell(table, "%s", gpu ? topo_label(gpu, id) : " ");
        for (int i = matrix->first; i < matrix->last; i++) {
            matrix->cell(matrix->map, gpu, matrix->columns[i], text);
            table_cell(table, "%s", text);
        }
        table_end_row(table);
    }
}

static int column_width(const struct matrix *matrix, int column)
{
    const struct topo_host *host = matrix->map->host;
    char text[VIEW_TEXT];
    int width = 0;

    for (int row = -1; row < host->gpu_count; row++) {
        matrix->cell(matrix->map, row < 0 ? NULL : host->gpus[row], matrix->columns[column], text);
        width = MAX(width, cli_print_text(NULL, text));
    }
    return GAP + width;
}

static void print_matrix(struct matrix *matrix)
{
    const struct topo_host *host = matrix->map->host;
    char id[TOPO_ID_SIZE];
    int room = terminal_width() - (int)strlen(topo_label(host->gpus[host->gpu_count - 1], id));

    for (; matrix->first < matrix->count; matrix->first = matrix->last) {
        int most = MIN(matrix->count, matrix->first + MAX_BLOCK_COLUMNS);
        int used = column_width(matrix, matrix->last++);
        for (; matrix->last < most; matrix->last++) {
            used += column_width(matrix, matrix->last);
            if (used > room)
                break;
        }
        putchar('\n');
        table_print(TABLE_ALL_COLUMNS, fill_block, matrix);
    }
}

static void path_cell(const struct topo_map *map, const struct topo_node *gpu,
                      const struct topo_node *nic, char text[static VIEW_TEXT])
{
    enum topo_path path = gpu ? topo_path(map->host, gpu, nic) : TOPO_PATH_UNKNOWN;

    *text = '\0';
    if (gpu)
        text_append(text, VIEW_TEXT, "%s%s", path ? topo_path_names[path] : "?",
                    topo_is_assigned(map, gpu, nic) ? "*" : "");
    else
        topo_list_devices(nic, "+", text, VIEW_TEXT);
}

void view_path_matrix(const struct view *view)
{
    struct matrix matrix = {.map = view->map, .cell = path_cell};

    for (int i = 0; i < view->map->host->nic_count; i++)
        if (topo_is_listed(view->map, i))
            matrix.columns[matrix.count++] = view->map->host->nics[i];
    print_matrix(&matrix);
    puts("* is in use. Nearest first: PIX (one switch), PXB (several),\n"
         "PHB (a host bridge), NODE (between host bridges), SYS (between NUMA nodes),\n"
         "? (unknown).");
}

void view_link_count(enum topo_link_type type, int count, char text[static VIEW_TEXT])
{
    text_append(text, VIEW_TEXT, type == TOPO_NVLINK ? "NV" : "XGMI");
    if (count != TOPO_UNCOUNTED)
        text_append(text, VIEW_TEXT, "%d", count);
}

static void add_link_end(const struct topo_node *gpu, int count, const char *end, char *text)
{
    if (count <= 0)
        return;
    text_append(text, VIEW_TEXT, "%s", *text ? ", " : "");
    view_link_count(gpu->links->type, count, text);
    text_append(text, VIEW_TEXT, " to %s", end);
}

void view_link_ends(const struct topo_host *host, const struct topo_node *gpu,
                    char text[static VIEW_TEXT])
{
    const struct topo_gpu_links *links = gpu->links;
    int direct = 0;

    if (!links || links->switches == TOPO_UNCOUNTED)
        return;
    for (int i = 0; i < host->gpu_count; i++)
        topo_count_links(&direct, topo_direct_links(gpu, host->gpus[i]));
    add_link_end(gpu, direct, "GPUs", text);
    add_link_end(gpu, links->switches, "switches", text);
    add_link_end(gpu, links->others, "others", text);
    if (links->down)
        text_append(text, VIEW_TEXT, "%s%d down", *text ? ", " : "", links->down);
}

/* The column with no peer is the last. */
static void link_cell(const struct topo_map *map, const struct topo_node *gpu,
                      const struct topo_node *peer, char text[static VIEW_TEXT])
{
    int count = gpu && peer ? topo_links_between(gpu, peer) : 0;

    *text = '\0';
    if (!gpu && !peer)
        text_append(text, VIEW_TEXT, "Links");
    else if (!peer)
        view_link_ends(map->host, gpu, text);
    else if (!gpu)
        topo_label(peer, text);
    else if (count)
        view_link_count(gpu->links->type, count, text);
    else
        text_append(text, VIEW_TEXT, gpu == peer ? "X" : gpu->links && peer->links ? "-" : "?");
}

void view_link_matrix(const struct view *view)
{
    const struct topo_host *host = view->map->host;
    struct matrix matrix = {.map = view->map, .cell = link_cell};
    char ends[VIEW_TEXT] = "";

    if (!topo_has_links(host))
        return;
    for (; matrix.count < host->gpu_count; matrix.count++) {
        matrix.columns[matrix.count] = host->gpus[matrix.count];
        if (!*ends)
            view_link_ends(host, host->gpus[matrix.count], ends);
    }
    matrix.count += *ends != '\0';
    print_matrix(&matrix);
    puts("NV4 is 4 NVLinks, direct or through NVSwitches, and XGMI4 is 4 xGMI links.\n"
         "- is no link, and ? is unknown.");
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
    if (host->gpu_count && nics)
        view_path_matrix(view);
    view_link_matrix(view);
    view_reasons(view);
}
