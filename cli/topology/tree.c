/* The PCIe tree, as indented text and as a Graphviz graph. */
#include <stdlib.h>
#include <string.h>

#include "cli/common/print.h"
#include "cli/topology/view.h"
#include "ctrl/files/text.h"
#include "ctrl/topology/rails.h"

static void print_plain(const char *text)
{
    cli_print_text(stdout, text);
}

/* Prints the node's title, and then each thing that is known of it after a separator. */
static void describe(const struct topo_node *node, const char *separator,
                     void (*print)(const char *text))
{
    char id[TOPO_ID_SIZE], link[48], rate[16], more[VIEW_TEXT] = "", cpus[VIEW_TEXT] = "";

    if (node->kind == TOPO_GPU)
        print(topo_label(node, id));
    else if (node->kind == TOPO_NIC)
        print(node->rdma ? "RDMA NIC" : "NIC");
    else if (node->kind != TOPO_NUMA)
        print(node->kind == TOPO_SWITCH ? "Switch" : "Host bridge");
    else if (node->numa >= 0)
        printf("NUMA node %d", node->numa);
    else
        print("NUMA node unknown");
    if (node->model)
        text_append(more, VIEW_TEXT, "%s", node->model);
    for (int i = 0; i < node->port_count; i++) {
        const struct topo_port *port = &node->ports[i];
        text_append(more, VIEW_TEXT, "%s", i ? ", " : "");
        view_port_name(node, port, more);
        if (port->state)
            text_append(more, VIEW_TEXT, " %s", topo_state_names[port->state]);
        if (port->rate)
            text_append(more, VIEW_TEXT, " %s Gb/s", text_from_thousandths(port->rate, rate));
        if (port->layer)
            text_append(more, VIEW_TEXT, " %s", topo_layer_names[port->layer]);
        if (topo_port_rail(port))
            text_append(more, VIEW_TEXT, " rail %s", topo_port_rail(port));
    }
    if (node->cpus)
        text_append(cpus, VIEW_TEXT, "CPUs %s", node->cpus);

    const char *parts[] = {topo_bus_text(node->bus, id), topo_link_text(node->link, link), more,
                           cpus};
    for (size_t i = 0; i < sizeof(parts) / sizeof(*parts); i++) {
        if (parts[i] && *parts[i]) {
            fputs(separator, stdout);
            print(parts[i]);
        }
    }
}

/* Its NICs and its links. */
static void print_uses(const struct view *view, const struct topo_node *gpu)
{
    const struct topo_host *host = view->map->host;
    char uses[VIEW_TEXT] = "  uses ", links[VIEW_TEXT] = "", peers[VIEW_TEXT] = "";
    bool linked[TOPO_MAX_GPUS];

    view_assigned(view, gpu, uses);
    print_plain(uses);
    view_link_ends(host, gpu, links);
    for (int i = 0; i < host->gpu_count; i++)
        linked[i] = topo_direct_links(gpu, host->gpus[i]);
    topo_list_gpus(host, linked, peers, sizeof(peers));
    if (*links)
        printf("  %s", links);
    if (*peers)
        printf("  %s with %s", topo_link_type_names[gpu->links->type], peers);
}

/* `indent` holds four characters for each level above. */
static void print_children(const struct view *view, const struct topo_node *parent, char *indent,
                           size_t used)
{
    const struct topo_host *host = view->map->host;
    int last = host->node_count - 1;

    while (last >= 0 && host->nodes[last]->parent != parent)
        last--;
    for (int i = 0; i <= last; i++) {
        const struct topo_node *node = host->nodes[i];
        if (node->parent != parent)
            continue;
        printf("%.*s%s", (int)used, indent, i == last ? "`-- " : "|-- ");
        describe(node, "  ", print_plain);
        if (node->kind == TOPO_GPU)
            print_uses(view, node);
        putchar('\n');
        memset(indent + used, ' ', 4);
        indent[used] = i == last ? ' ' : '|';
        if (node->kind > TOPO_NIC)
            print_children(view, node, indent, used + 4);
    }
}

void view_tree(const struct view *view)
{
    char indent[4 * TOPO_MAX_DEPTH + 1] = "";

    view_heading(view);
    print_children(view, NULL, indent, 0);
    view_reasons(view);
}

/* Inside a label's quotes, Graphviz gives a meaning to quotes, backslashes and HTML entities. */
static void print_label(const char *text)
{
    char *safe = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&safe, &size);

    if (!stream)
        return;
    cli_print_text(stream, text);
    fclose(stream);
    for (size_t i = 0; i < size; i++) {
        if (safe[i] == '"' || safe[i] == '\\')
            putchar('\\');
        putchar(safe[i]);
        if (safe[i] == '&')
            fputs("amp;", stdout);
    }
    free(safe);
}

static void print_dot_node(const struct view *view, const struct topo_node *node)
{
    static const char *const styles[TOPO_OTHER] = {
        [TOPO_GPU] = ", style=filled, fillcolor=palegreen",
        [TOPO_NIC] = ", style=filled, fillcolor=lightblue",
        [TOPO_NUMA] = ", style=rounded",
    };

    printf("    n%zu_%d [label=\"", view->number, node->order);
    describe(node, "\\n", print_label);
    printf("\"%s];\n", styles[node->kind] ? styles[node->kind] : "");
    if (node->parent)
        printf("    n%zu_%d -- n%zu_%d;\n", view->number, node->parent->order, view->number,
               node->order);
}

static void print_dot_link(const struct view *view, const struct topo_node *gpu, int to, int count)
{
    char label[VIEW_TEXT] = "";

    view_link_count(gpu->links->type, count, label);
    printf("    n%zu_%d -- n%zu_%d [label=\"%s\", color=darkgreen, constraint=false];\n",
           view->number, gpu->order, view->number, to, label);
}

/* All NVSwitches are one node, numbered after the host's own. */
static void print_dot_links(const struct view *view)
{
    const struct topo_host *host = view->map->host;
    bool switched = false;

    for (int i = 0; i < host->gpu_count; i++) {
        const struct topo_node *gpu = host->gpus[i];
        for (int j = 0; j < host->gpu_count; j++) {
            int count = topo_direct_links(gpu, host->gpus[j]);
            if (count && (i < j || count != topo_direct_links(host->gpus[j], gpu)))
                print_dot_link(view, gpu, j, count);
        }
        if (gpu->links && gpu->links->switches > 0) {
            print_dot_link(view, gpu, host->node_count, gpu->links->switches);
            switched = true;
        }
    }
    if (switched)
        printf("    n%zu_%d [label=\"NVSwitches\"];\n", view->number, host->node_count);
}

void view_dot(const struct view *view)
{
    const struct topo_host *host = view->map->host;
    char name[VIEW_TEXT] = ""; /* Graphviz limits a string's length. */

    text_append(name, sizeof(name) / 4, "%s",
                strcmp(host->name, TOPO_ANY_HOST) == 0 ? "" : host->name);
    printf("  subgraph cluster_%zu {\n    label=\"", view->number);
    print_label(name);
    fputs("\";\n", stdout);
    for (int i = 0; i < host->node_count; i++)
        print_dot_node(view, host->nodes[i]);
    for (int i = 0; i < host->gpu_count; i++) {
        const struct topo_choice *choice = &view->map->choices[i];
        for (int j = 0; j < choice->count; j++)
            printf("    n%zu_%d -- n%zu_%d [style=dashed, color=blue, constraint=false];\n",
                   view->number, i, view->number, choice->nics[j]->order);
    }
    print_dot_links(view);
    fputs("  }\n", stdout);
}
