/* The default view: GPUs, NICs and the matrix between them. */
#include <string.h>

#include "cli/common/print.h"
#include "cli/topology/view.h"
#include "ctrl/files/text.h"
#include "ctrl/topology/discover.h"

enum {
    MATRIX_WIDTH = 120
};

/* A table is filled twice: once to measure its columns, and once to print them. */
struct grid {
    const struct view *view;
    FILE *out; /* NULL while measuring */
    int widths[TOPO_MAX_NICS + 1];
    bool known[TOPO_MAX_NICS + 1]; /* A column with nothing known in it is left out. */
    int row, column;
    int owed;        /* spaces, which are not printed at the end of a line */
    int first, last; /* the run of the host's NICs that a block of the matrix holds */
};

static void cell(struct grid *grid, const char *text)
{
    if (!grid->out && grid->row > 0 && strcmp(text, "-") != 0)
        grid->known[grid->column] = true;
    if (grid->out && !grid->known[grid->column]) {
        grid->column++;
        return;
    }
    if (grid->out && *text)
        fprintf(grid->out, "%*s", grid->owed, "");
    int width = cli_print_text(grid->out, text), *widest = &grid->widths[grid->column++];
    *widest = width > *widest ? width : *widest;
    grid->owed = (*text ? 0 : grid->owed) + *widest - width + 2;
}

static void known_cell(struct grid *grid, const char *text)
{
    cell(grid, text && *text ? text : "-");
}

static void number_cell(struct grid *grid, int number)
{
    char text[16];

    snprintf(text, sizeof(text), "%d", number);
    known_cell(grid, number < 0 ? NULL : text);
}

static void end_row(struct grid *grid)
{
    if (grid->out)
        fputc('\n', grid->out);
    grid->column = grid->owed = 0;
    grid->row++;
}

static void print_grid(struct grid *grid, void (*fill)(struct grid *grid))
{
    fill(grid);
    grid->out = grid->view->out;
    fputc('\n', grid->out);
    fill(grid);
}

static void head_cells(struct grid *grid, const char *first)
{
    cell(grid, first);
    cell(grid, "Bus id");
    cell(grid, "NUMA");
    cell(grid, "PCIe link");
}

static void place_cells(struct grid *grid, const struct topo_node *node)
{
    char id[TOPO_ID_SIZE], link[48];

    known_cell(grid, topo_bus_text(node->bus, id));
    number_cell(grid, topo_numa(node));
    known_cell(grid, topo_link_text(node->link, link));
}

/* The device's name, with the port's number where the name alone would be ambiguous. */
static void name_port(const struct topo_node *nic, const struct topo_port *port,
                      char text[static VIEW_TEXT])
{
    char id[TOPO_ID_SIZE];
    int namesakes = 0;

    for (int i = 0; port && port->name && i < nic->port_count; i++)
        namesakes += nic->ports[i].name && strcmp(nic->ports[i].name, port->name) == 0;
    text_append(text, VIEW_TEXT, "%s", namesakes ? port->name : topo_label(nic, id));
    if (namesakes > 1 || (namesakes && port->number != 1))
        text_append(text, VIEW_TEXT, ":%d", port->number);
}

void view_assigned(const struct view *view, const struct topo_node *gpu,
                   char text[static VIEW_TEXT])
{
    const struct topo_choice *choice = &view->map->choices[gpu->place];

    for (int i = 0; i < choice->count; i++) {
        const struct topo_node *nic = choice->nics[i];
        const char *joint = i ? ", " : "";
        for (int j = 0; j < nic->port_count || j == 0; j++) {
            const struct topo_port *port = nic->port_count ? &nic->ports[j] : NULL;
            if (!topo_uses_port(view->map, gpu, nic, port))
                continue;
            text_append(text, VIEW_TEXT, "%s", joint);
            name_port(nic, port, text);
            joint = "+";
        }
    }
    text_append(text, VIEW_TEXT, "%s",
                choice->pinned  ? " (pinned)"
                : choice->count ? ""
                                : "no NIC");
}

void view_port(const struct topo_node *nic, const struct topo_port *port,
               char text[static VIEW_TEXT])
{
    char rate[16];

    name_port(nic, port, text);
    if (port->state)
        text_append(text, VIEW_TEXT, " %s", topo_state_names[port->state]);
    if (port->rate)
        text_append(text, VIEW_TEXT, " %s Gb/s", text_from_thousandths(port->rate, rate));
    if (port->layer)
        text_append(text, VIEW_TEXT, " %s", topo_layer_names[port->layer]);
}

static void fill_gpus(struct grid *grid)
{
    const struct view *view = grid->view;
    const struct topo_host *host = view->map->host;
    char id[TOPO_ID_SIZE];

    head_cells(grid, "GPU");
    cell(grid, "CPUs");
    if (view->ordinals)
        cell(grid, "Visible as");
    cell(grid, "Path");
    cell(grid, "Uses");
    end_row(grid);
    for (int i = 0; i < host->gpu_count; i++) {
        const struct topo_node *gpu = host->gpus[i];
        const struct topo_choice *choice = &view->map->choices[i];
        enum topo_path path =
            choice->count ? topo_path(host, gpu, choice->nics[0]) : TOPO_PATH_UNKNOWN;
        char uses[VIEW_TEXT];

        cell(grid, topo_label(gpu, id));
        place_cells(grid, gpu);
        known_cell(grid, topo_cpus(gpu));
        if (view->ordinals && view->ordinals[i] < 0)
            cell(grid, view->ordinals[i] == TOPO_HIDDEN ? "hidden" : "unknown");
        else if (view->ordinals)
            number_cell(grid, view->ordinals[i]);
        known_cell(grid, path ? topo_path_names[path] : NULL);
        *uses = '\0';
        view_assigned(view, gpu, uses);
        cell(grid, uses);
        end_row(grid);
    }
}

static void fill_port(struct grid *grid, const struct topo_node *nic, const struct topo_port *port)
{
    const struct topo_map *map = grid->view->map;
    char text[VIEW_TEXT], id[TOPO_ID_SIZE];

    *text = '\0';
    name_port(nic, port, text);
    cell(grid, text);
    place_cells(grid, nic);
    known_cell(grid, port && port->state ? topo_state_names[port->state] : NULL);
    known_cell(grid, port && port->rate ? text_from_thousandths(port->rate, text) : NULL);
    known_cell(grid, port && port->layer ? topo_layer_names[port->layer] : NULL);
    *text = '\0';
    for (int i = 0; i < map->host->gpu_count; i++) {
        const struct topo_node *gpu = map->host->gpus[i];
        if (topo_is_assigned(map, gpu, nic) && topo_uses_port(map, gpu, nic, port))
            text_append(text, sizeof(text), "%s%s", *text ? ", " : "", topo_label(gpu, id));
    }
    known_cell(grid, topo_filter_takes(map->filter, nic, port) ? text : "(filtered out)");
    end_row(grid);
}

static void fill_nics(struct grid *grid)
{
    const struct topo_map *map = grid->view->map;

    head_cells(grid, "NIC");
    cell(grid, "State");
    cell(grid, "Gb/s");
    cell(grid, "Link layer");
    cell(grid, "Used by");
    end_row(grid);
    for (int i = 0; i < map->host->nic_count; i++) {
        const struct topo_node *nic = map->host->nics[i];
        for (int j = 0; topo_counts(map, i) && (j < nic->port_count || j == 0); j++)
            fill_port(grid, nic, nic->port_count ? &nic->ports[j] : NULL);
    }
}

/* All of a card's devices, as in "mlx5_0+mlx5_1". */
static const char *name_card(const struct topo_node *nic, char text[static VIEW_TEXT])
{
    char id[TOPO_ID_SIZE];

    *text = '\0';
    text_append(text, VIEW_TEXT, "%s", topo_label(nic, id));
    for (int i = 1; i < nic->port_count && nic->ports[i].name; i++)
        if (strcmp(nic->ports[i].name, nic->ports[i - 1].name) != 0)
            text_append(text, VIEW_TEXT, "+%s", nic->ports[i].name);
    return text;
}

static void fill_matrix(struct grid *grid)
{
    const struct topo_map *map = grid->view->map;
    const struct topo_host *host = map->host;
    char id[TOPO_ID_SIZE], text[VIEW_TEXT];

    cell(grid, "");
    for (int j = grid->first; j < grid->last; j++)
        if (topo_counts(map, j))
            cell(grid, name_card(host->nics[j], text));
    end_row(grid);
    for (int i = 0; i < host->gpu_count; i++) {
        cell(grid, topo_label(host->gpus[i], id));
        for (int j = grid->first; j < grid->last; j++) {
            enum topo_path path = topo_path(host, host->gpus[i], host->nics[j]);
            snprintf(text, sizeof(text), "%s%s", path ? topo_path_names[path] : "?",
                     topo_is_assigned(map, host->gpus[i], host->nics[j]) ? "*" : "");
            if (topo_counts(map, j))
                cell(grid, text);
        }
        end_row(grid);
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
        if (!topo_counts(view->map, i))
            continue;
        int width = cli_print_text(NULL, name_card(host->nics[i], text));
        width = 2 + (width > cell_width ? width : cell_width);
        if (used > 0 && used + width > room) {
            print_grid(&(struct grid){.view = view, .first = first, .last = i}, fill_matrix);
            first = i;
            used = 0;
        }
        used += width;
    }
    print_grid(&(struct grid){.view = view, .first = first, .last = host->nic_count}, fill_matrix);
}

static int count_listed(const struct topo_map *map)
{
    int count = 0;

    for (int i = 0; i < map->host->nic_count; i++)
        count += topo_counts(map, i);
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
        fputc('\n', view->out);
    cli_print_line(view->out, "%s: %s",
                   strcmp(host->name, TOPO_ANY_HOST) == 0 ? "Unnamed host" : host->name, counts);
}

void view_reasons(const struct view *view)
{
    const struct topo_host *host = view->map->host;
    char text[VIEW_TEXT];

    for (int i = 0; view->explain && i < host->gpu_count; i++) {
        if (i == 0)
            fputc('\n', view->out);
        topo_explain(view->map, host->gpus[i], text, sizeof(text));
        cli_print_line(view->out, "GPU%d: %s", host->gpus[i]->index, text);
    }
}

void view_table(const struct view *view)
{
    const struct topo_host *host = view->map->host;
    char others[VIEW_TEXT] = "", id[TOPO_ID_SIZE];
    int nics = count_listed(view->map);

    view_heading(view);
    if (host->gpu_count)
        print_grid(&(struct grid){.view = view}, fill_gpus);
    if (nics)
        print_grid(&(struct grid){.view = view}, fill_nics);
    for (int i = 0; i < host->nic_count; i++)
        if (!topo_counts(view->map, i))
            text_append(others, sizeof(others), "%s%s", *others ? ", " : "",
                        topo_label(host->nics[i], id));
    if (*others)
        cli_print_line(view->out, "Not RDMA, and used only when named: %s", others);
    if (host->gpu_count && nics) {
        print_matrix(view);
        fputs("* is in use. Nearest first: PIX (one switch), PXB (several), PHB (a host bridge),\n"
              "NODE (between host bridges), SYS (between NUMA nodes), ? (unknown).\n",
              view->out);
    }
    view_reasons(view);
}
