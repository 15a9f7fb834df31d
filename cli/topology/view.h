/* The parts of the topology commands: the ways to print one mapped host, and a job's hosts. */
#pragma once

#include <jansson.h>

#include "cli/launch/fanout.h"
#include "ctrl/topology/gpu_links.h"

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

/* The table's last parts. The first needs a GPU and a listed NIC. */
void view_path_matrix(const struct view *view);
void view_link_matrix(const struct view *view);

/* Pieces that the views share. Those that fill a buffer add to what it holds. */
void view_heading(const struct view *view);
void view_reasons(const struct view *view);
void view_assigned(const struct view *view, const struct topo_node *gpu,
                   char text[static VIEW_TEXT]);
void view_port_name(const struct topo_node *nic, const struct topo_port *port,
                    char text[static VIEW_TEXT]);
void view_link_count(enum topo_link_type type, int count, char text[static VIEW_TEXT]);

/* Where the GPU's links end, as in "NV16 to switches, 2 down". */
void view_link_ends(const struct topo_host *host, const struct topo_node *gpu,
                    char text[static VIEW_TEXT]);

/* A job's hosts. Starts as zero. */
struct job_topology {
    struct fanout fanout;
    struct topo all; /* those that answered, borrowed from the fanout */
    json_t *dead;    /* the others, as objects of host and reason */
};

int hosts_collect(struct job_topology *hosts, const struct cli_args *args);
void hosts_free(struct job_topology *hosts);

/* A host of the kind that most are of. */
const struct topo_host *hosts_most_common(const struct topo *all);

/* How each host differs from that one, and which GPUs it lacks of the job's topology file, which
 * may be empty. They are objects of host, model, change, device and detail. */
json_t *hosts_differences(const struct topo *all, const struct topo *file);

/* On stderr they are warnings. */
void hosts_print_differences(FILE *out, const json_t *differences);
void hosts_print_dead(FILE *out, const json_t *dead);
