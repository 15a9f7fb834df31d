/* How people name NICs: in filters, and in pins. */
#ifndef CTRL_TOPOLOGY_NAMES_H
#define CTRL_TOPOLOGY_NAMES_H

#include "ctrl/topology/model.h"

enum topo_match {
    TOPO_EXACT,
    TOPO_GLOB, /* * and ? match as in a shell */
};

/* Whether "mlx5_0", "mlx5_0:1" or a bus id names this port. `port` is NULL for a NIC that lists
 * none. A name is matched whole. */
bool topo_names_port(const char *text, enum topo_match match, const struct topo_node *nic,
                     const struct topo_port *port);

/* The same for any of the NIC's ports. */
bool topo_names_nic(const char *text, enum topo_match match, const struct topo_node *nic);

/* The NIC that the text names. Otherwise fails the load, saying which NICs there are. */
struct topo_node *topo_need_nic(struct load *load, struct position at, const struct topo_host *host,
                                const char *text);

/* Adds the names of the NIC's devices to the string, and returns it. */
const char *topo_list_devices(const struct topo_node *nic, const char *separator, char *buffer,
                              size_t size);

/* Adds the host's NICs to the string, as "mlx5_0, mlx5_1", or "none". */
void topo_list_nics(const struct topo_host *host, char *buffer, size_t size);

enum {
    TOPO_MAX_FILTER = 4096
};

/* "mlx5_0,mlx5_2:1", "mlx5_*" or "^mlx5_1,mlx5_2". A ^ leaves out all that follow it. NCCL's
 * leading =, for whole names, is accepted and changes nothing. */
struct topo_filter {
    char items[TOPO_MAX_FILTER]; /* each ends with a zero byte; the wanted come first */
    int wanted, count;
};

/* NULL or "" takes everything. Returns what is wrong with the text, or NULL. */
const char *topo_filter_parse(struct topo_filter *filter, const char *text);

const char *topo_filter_item(const struct topo_filter *filter, int index);
bool topo_filter_takes(const struct topo_filter *filter, const struct topo_node *nic,
                       const struct topo_port *port);

#endif
