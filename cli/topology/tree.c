/* The PCIe tree, as indented text and as a Graphviz graph. */
#include <stdlib.h>
#include <string.h>

#include "cli/common/print.h"
#include "cli/topology/view.h"
#include "ctrl/files/text.h"

/* A node's description, in parts that may be empty. */
struct node_label {
    char parts[5][VIEW_TEXT];
};

static void describe(const struct topo_node *node, struct node_label *label)
{
    char *title = label->parts[0], *more = label->parts[3], id[TOPO_ID_SIZE];

    for (size_t i = 0; i < sizeof(label->parts) / sizeof(*label->parts); i++)
        *label->parts[i] = '\0';
    topo_bus_text(node->bus, node->bus ? label->parts[1] : id);
    topo_link_text(node->link, label->parts[2]);
    if (node->kind == TOPO_GPU)
        text_append(title, VIEW_TEXT, "%s", topo_label(node, id));
    else if (node->kind == TOPO_NIC)
        text_append(title, VIEW_TEXT, node->rdma ? "RDMA NIC" : "NIC");
    else if (node->kind == TOPO_NUMA && node->numa >= 0)
        text_append(title, VIEW_TEXT, "NUMA node %d", node->numa);
    else
        text_append(title, VIEW_TEXT,
                    node->kind == TOPO_NUMA     ? "NUMA node unknown"
                    : node->kind == TOPO_SWITCH ? "Switch"
                                                : "Host bridge");
    if (node->model)
        text_append(more, VIEW_TEXT, "%s", node->model);
    for (int i = 0; i < node->port_count; i++) {
        text_append(more, VIEW_TEXT, "%s", i ? ", " : "");
        view_port(node, &node->ports[i], more);
    }
    if (node->cpus)
        text_append(label->parts[4], VIEW_TEXT, "CPUs %s", node->cpus);
}

static void print_node(const struct view *view, const struct topo_node *node)
{
    struct node_label label;
    char uses[VIEW_TEXT] = "  uses ";

    describe(node, &label);
    for (size_t i = 0; i < sizeof(label.parts) / sizeof(*label.parts); i++) {
        fputs(i && *label.parts[i] ? "  " : "", stdout);
        cli_print_text(stdout, label.parts[i]);
    }
    if (node->kind == TOPO_GPU) {
        view_assigned(view, node, uses);
        cli_print_text(stdout, uses);
    }
    putchar('\n');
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
        if (host->nodes[i]->parent != parent)
            continue;
        printf("%.*s%s", (int)used, indent, i == last ? "`-- " : "|-- ");
        print_node(view, host->nodes[i]);
        memset(indent + used, ' ', 4);
        indent[used] = i == last ? ' ' : '|';
        if (host->nodes[i]->kind > TOPO_NIC)
            print_children(view, host->nodes[i], indent, used + 4);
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
    struct node_label label;

    describe(node, &label);
    printf("    n%zu_%d [label=\"", view->number, node->order);
    for (size_t i = 0; i < sizeof(label.parts) / sizeof(*label.parts); i++) {
        fputs(i && *label.parts[i] ? "\\n" : "", stdout);
        print_label(label.parts[i]);
    }
    printf("\"%s];\n", styles[node->kind] ? styles[node->kind] : "");
    if (node->parent)
        printf("    n%zu_%d -- n%zu_%d;\n", view->number, node->parent->order, view->number,
               node->order);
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
    fputs("  }\n", stdout);
}
