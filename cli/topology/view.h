/* The parts of `topology show`: the ways to print one mapped host, and a job's hosts. */
#pragma once

#include <jansson.h>

#include "cli/launch/fanout.h"

#define VIEW_TEXT 4096

struct view {
    const struct topo_map *map;
    const int *ordinals; /* from topo_ordinals, or NULL */
    bool explain;
    size_t number; /* of the host in the output */
};

void view_table(const struct view *view);
void view_tree(const struct view *view);

/* One subgraph, to go between DOT_BEGIN and DOT_END. */
void view_dot(const struct view *view);
#define DOT_BEGIN "graph topology {\n  rankdir=LR;\n  node [shape=box];\n"
#define DOT_END "}\n"

/* NULL when memory has run out. */
json_t *view_json(const struct view *view);

/* Pieces that the table and the tree share. The two that fill a buffer add to what it holds. */
void view_heading(const struct view *view);
void view_reasons(const struct view *view);
void view_assigned(const struct view *view, const struct topo_node *gpu,
                   char text[static VIEW_TEXT]);
void view_port_name(const struct topo_node *nic, const struct topo_port *port,
                    char text[static VIEW_TEXT]);

/* Fills `all` with the hosts, which it borrows from the fanout. */
int hosts_collect(struct fanout *fanout, const struct cli_args *args, struct topo *all);

/* How each host differs from the most common kind, as objects of host, model, device and detail. */
json_t *hosts_differences(const struct topo *all);

/* On stderr they are warnings. */
void hosts_print_differences(FILE *out, const json_t *differences);
