/* What the readers of NCCL's and hwloc's XML share. */
#pragma once

#include "ctrl/topology/model.h"

/* An open element. It starts with its parent's host and node. */
struct xml_element {
    struct topo *topo;
    bool is_root;
    const char *name;        /* valid only while the element is being opened, */
    const char **attributes; /* as are these */
    struct position at;
    struct topo_host *host;
    struct topo_node *node;
    /* hwloc's */
    int version;
    const char *cpuset, *nodeset; /* of the closest object that is not I/O */
    const char *device;           /* the RDMA device that this element is, or is in */
};

/* Fails the load at the element. */
#define XML_FAIL(element, ...) load_fail(&(element)->topo->load, (element)->at, __VA_ARGS__)

/* NULL where it is absent or empty. */
const char *xml_attribute(const struct xml_element *element, const char *name);

/* These fail the load where the attribute is there and malformed. */
int xml_number(const struct xml_element *element, const char *name, int base, int fallback);
topo_bus xml_bus(const struct xml_element *element, const char *name);
const char *xml_cpus(const struct xml_element *element, const char *mask);

/* Each dialect sees every element as it opens, and then each host before it is finished. */
void nccl_open(struct xml_element *element);
void nccl_close(struct topo *topo, struct topo_host *host);
void hwloc_xml_open(struct xml_element *element);
void hwloc_xml_close(struct topo *topo, struct topo_host *host);
