/* What the readers of NCCL's and hwloc's XML share. */
#pragma once

#include "ctrl/topology/gpu_links.h"

/* Links name their far ends before those are read, so they wait until the hosts are finished. */
struct xml_links {
    /* NCCL's: one for each <gpu>, with a count of 0, and one for each link inside it. */
    struct nccl_link {
        const struct topo_host *host;
        struct topo_node *gpu;
        enum topo_link_type type;
        bool to_switch;
        topo_bus target;
        int count;
    } *list;
    size_t count;

    /* hwloc's */
    struct lookup objects; /* the nodes, by their gp_index */
    bool always_listed;    /* this hwloc writes a matrix whenever a GPU's library shows a link */
    struct hwloc_matrix {
        struct position at;
        struct xml_text {
            char *chars;
            size_t size;
        } indexes, values;
    } matrices[TOPO_XGMI + 1];
};

/* An open element. It starts with its parent's host and node. */
struct xml_element {
    struct topo *topo;
    bool is_root;
    const char *name;        /* valid only while the element is being opened, */
    const char **attributes; /* as are these */
    struct position at;
    struct topo_host *host;
    struct topo_node *node;
    struct xml_links *links;
    /* hwloc's */
    int version;
    struct hwloc_matrix *matrix;  /* that this element is, or is in */
    struct xml_text *text;        /* gets the element's text, if it is not NULL */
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

/* Each dialect sees every element as it opens, then each host before it is finished, and last the
 * links. */
void nccl_open(struct xml_element *element);
void nccl_close(struct topo *topo, struct topo_host *host);
void nccl_add_links(struct topo *topo, struct xml_links *links);
void hwloc_xml_open(struct xml_element *element);
void hwloc_xml_close(struct topo *topo, struct topo_host *host);
void hwloc_xml_add_links(struct topo *topo, struct xml_links *links);

/* read_hwloc_links.c's part of hwloc_xml_open. */
void hwloc_xml_note_links(struct xml_element *element);
