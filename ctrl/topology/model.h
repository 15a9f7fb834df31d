/* A cluster's hosts, each as a tree of NUMA nodes, host bridges, PCIe switches, GPUs and NICs.
 * Every reader, and discovery, builds this. Whatever a source does not say stays unknown. */
#pragma once

#include "ctrl/files/hostlist.h"

enum {
    TOPO_MAX_NICS_PER_GPU = 4,
    TOPO_MAX_GPUS = 256,   /* in a host */
    TOPO_MAX_NICS = 1024,  /* in a host */
    TOPO_MAX_NODES = 4096, /* in a host */
    TOPO_MAX_PORTS = 256,  /* in a NIC */
    TOPO_MAX_DEPTH = 24,
    TOPO_MAX_PARTS = 1000000, /* nodes and ports in a file */
};

enum {
    TOPO_NVIDIA = 0x10de,
    TOPO_AMD = 0x1002,
    TOPO_MELLANOX = 0x15b3,
    TOPO_AMAZON = 0x1d0f,
};

/* The name of a host that a file leaves unnamed. It stands for any host. */
#define TOPO_ANY_HOST "*"

/* A PCI address that sorts as it reads, with TOPO_BUS_KNOWN set; 0 for none. */
typedef uint64_t topo_bus;
#define TOPO_BUS_KNOWN ((topo_bus)1 << 63)
enum {
    TOPO_ID_SIZE = 24
};

/* Takes either case, and a domain of any length or none. Returns 0 for anything else. */
topo_bus topo_bus_parse(const char *text);
const char *topo_bus_text(topo_bus bus, char buffer[static TOPO_ID_SIZE]);

/* In the order in which a host's nodes are sorted. */
enum topo_kind {
    TOPO_GPU,
    TOPO_NIC,
    TOPO_SWITCH,
    TOPO_HOST_BRIDGE,
    TOPO_NUMA,
    TOPO_PCI_BRIDGE, /* one port; topo_finish merges these into switches */
    TOPO_OTHER,
};

/* Nearest first, after the unknown. */
enum topo_path {
    TOPO_PATH_UNKNOWN,
    TOPO_PIX,
    TOPO_PXB,
    TOPO_PHB,
    TOPO_NODE,
    TOPO_SYS,
};

enum topo_state {
    TOPO_STATE_UNKNOWN, /* taken to be up */
    TOPO_ACTIVE,
    TOPO_DOWN,
    TOPO_INIT,
    TOPO_ARMED,
    TOPO_UNBOUND,      /* the NIC has no driver */
    TOPO_INACCESSIBLE, /* libibverbs opens other devices, but not this one */
};

enum topo_layer {
    TOPO_LAYER_UNKNOWN,
    TOPO_INFINIBAND,
    TOPO_ETHERNET,
};

/* What tells a port's rail. */
enum topo_rail_kind {
    TOPO_RAIL_NAME,   /* which a file gives */
    TOPO_RAIL_SUBNET, /* an InfiniBand subnet prefix other than the default */
    TOPO_RAIL_KINDS,
};

/* By the enums above; each ends with NULL. */
extern const char *const topo_path_names[], *const topo_state_names[], *const topo_layer_names[];
extern const char *const topo_rail_keys[];

/* A PCIe link. hwloc's files give only the bandwidth. */
struct topo_link {
    int speed; /* MT/s */
    int width;
    int bandwidth; /* MB/s */
};

struct topo_port {
    const char *name; /* of its device, such as mlx5_0; NULL if unknown */
    const char *guid;
    const char *rail[TOPO_RAIL_KINDS]; /* NULL if unknown */
    int number;
    int rate;             /* Mb/s */
    int mtu;              /* of RDMA packets; known only to discovery */
    bool no_atomics;      /* as libibverbs says of its device */
    topo_bus data_direct; /* the root port above its device's second function, or 0 */
    enum topo_state state;
    enum topo_layer layer;
};

/* A NIC that a GPU is told to use. */
struct topo_pin {
    struct topo_node *nic;
    const char *text; /* as written; it may name one device or port of the NIC */
    struct position at;
};

struct topo_node {
    enum topo_kind kind;
    int order;                /* index in host->nodes once finished, and until then in the source */
    struct topo_node *parent; /* NULL at the top */
    struct position at;
    topo_bus bus;
    topo_bus slot; /* the PCIe port above it, where the source lists ports */
    struct topo_link link;
    uint16_t vendor, device;
    int numa;         /* of a NUMA node, or of a GPU, overriding the tree; otherwise -1 */
    const char *cpus; /* likewise, as a list; otherwise NULL */

    /* A GPU's */
    int index;
    int pin_count;
    struct topo_pin *pins;
    const char *model, *uuid;
    unsigned char *paths; /* enum topo_path for each NIC, overriding the tree; may be NULL */
    struct topo_gpu_links *links; /* NULL if unknown */
    bool only_uuid;               /* a file names it by nothing else, so its index means nothing */

    /* A NIC's */
    struct topo_port *ports;
    int port_count;
    bool rdma;
};

/* One description, which several hosts may share. */
struct topo_host {
    const char *name;
    bool name_is_list;
    size_t first_name, name_count; /* in topo.names */
    struct topo_node **nodes;
    int node_count;
    /* Once finished, the runs of `nodes` that hold GPUs by index, and NICs by bus id and name. */
    struct topo_node **gpus, **nics;
    int gpu_count, nic_count;
    int unidentified;    /* devices for which a file gives no class */
    bool no_legend;      /* a pasted matrix lacks the names of its NICs */
    bool no_verbs;       /* discovery found RDMA devices, and libibverbs could open none of them */
    const char *warning; /* of what else its file left in doubt */
    const char *nvml_error; /* why discovery could not ask NVML about some GPU, or any */
    /* The file that was laid over a discovered host, and its entry there. */
    const struct topo *file;
    const struct topo_host *described;
};

/* Starts as zero. Everything in it is freed by topo_free, whether or not it loaded. */
struct topo {
    struct load load;
    const char *format;
    /* May be set before a file is read: the host that says what its unclassed bus ids are. */
    const struct topo_host *machine;
    struct topo_host **hosts;
    size_t host_count;
    struct hostlist names;
    struct lookup by_name;
    size_t parts;
};

void topo_free(struct topo *topo);

/* Functions that build a host. These fail topo->load when they return NULL or false. */

struct topo_host *topo_add_host(struct topo *topo);

enum topo_name_form {
    TOPO_ONE_NAME,
    TOPO_HOST_LIST, /* with ranges and commas, as hostlist.h has it */
};

/* Names the host that was added last. It may be given several names. */
bool topo_name_host(struct topo *topo, struct position at, const char *name,
                    enum topo_name_form form);

struct topo_node *topo_add_node(struct topo *topo, struct topo_host *host, struct topo_node *parent,
                                enum topo_kind kind, struct position at);

/* The NUMA node with this id, made if need be. Those with id -1 are told apart by their CPUs. */
struct topo_node *topo_numa_node(struct topo *topo, struct topo_host *host, int id,
                                 const char *cpus, struct position at);

/* The NIC's port with this name and number, made if need be. The name is copied. */
struct topo_port *topo_port(struct topo *topo, struct topo_node *nic, const char *name, int number);

/* Takes the port's subnet from its first GID. */
void topo_set_subnet(struct topo *topo, struct topo_port *port, const char *gid);

/* Gives each RDMA NIC that has no port a nameless one, which says that it has no driver. */
void topo_mark_unbound(struct topo *topo, const struct topo_host *host);

/* Sets the kind, the ids and `rdma` from PCI ids. The class has 16 bits; vendor 0 is unknown. */
void topo_identify(struct topo_node *node, unsigned pci_class, unsigned vendor, unsigned device);

/* Drops what leads to no GPU or NIC, sorts and numbers the rest, and refuses duplicates. */
bool topo_finish(struct topo *topo, struct topo_host *host);

/* Records a path that overrides the tree, on a finished host. */
bool topo_set_path(struct topo *topo, const struct topo_host *host, struct topo_node *gpu,
                   const struct topo_node *nic, enum topo_path path);

/* The first node with this bus id, or NULL. In a finished host, GPUs and NICs come first. */
struct topo_node *topo_find_bus(const struct topo_host *host, topo_bus bus);

/* Queries on a finished host. */

/* The description of the host with this name, its short name or any name. NULL if there is none. */
struct topo_host *topo_find_host(const struct topo *topo, const char *name);

/* A UUID without the "GPU-" that NVIDIA's have, and that AMD's get in ROCR_VISIBLE_DEVICES. */
const char *topo_bare_uuid(const char *uuid);

/* Whether two descriptions mean one GPU or NIC: by bus id where both have one, and otherwise by
 * index, UUID or name. NCCL merges a NIC's functions into the first, so that one matches all. */
bool topo_same_device(const struct topo_node *a, const struct topo_node *b);

/* The host's GPU or NIC that is the same device as `other` of another description. */
struct topo_node *topo_counterpart(const struct topo_host *host, const struct topo_node *other);

/* The lowest node above both, or NULL. */
const struct topo_node *topo_common(const struct topo_node *a, const struct topo_node *b);

enum topo_path topo_path(const struct topo_host *host, const struct topo_node *gpu,
                         const struct topo_node *nic);

/* The NIC's index in host->nics. */
int topo_nic_index(const struct topo_host *host, const struct topo_node *nic);

int topo_numa(const struct topo_node *node);
const char *topo_cpus(const struct topo_node *node);

/* MB/s, or 0 if unknown. */
int topo_link_bandwidth(struct topo_link link);

/* "63 GB/s (Gen5 x16)", or what is known of that. */
const char *topo_link_text(struct topo_link link, char buffer[static 48]);

/* Whether it is a GPU at the link speed that many drop to when they have no work. */
bool topo_may_be_idle(const struct topo_node *node);

/* From the number that InfiniBand gives a port's state. */
enum topo_state topo_state_of(int number);

bool topo_port_is_up(const struct topo_port *port);

/* A NIC's first device name, or NULL. */
const char *topo_nic_name(const struct topo_node *nic);

/* A NIC's bus id, or its name where it has none. */
const char *topo_nic_id(const struct topo_node *nic, char buffer[static TOPO_ID_SIZE]);

/* What people call it: "GPU3", a NIC's name, or a bus id. */
const char *topo_label(const struct topo_node *node, char buffer[static TOPO_ID_SIZE]);

/* names.c: how people name devices, in filters, pins and messages. */

enum {
    TOPO_DEVICE_TEXT = 512
};

/* A GPU, NIC or switch in full, as in "NIC mlx5_0 (0000:18:00.0)". */
const char *topo_device_text(const struct topo_node *node, char buffer[static TOPO_DEVICE_TEXT]);

/* Adds the chosen ones of host->gpus to the string, as "GPU0, GPU2-GPU7". */
void topo_list_gpus(const struct topo_host *host, const bool *chosen, char *buffer, size_t size);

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
