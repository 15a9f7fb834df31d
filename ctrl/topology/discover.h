/* Finds out what a machine has, with no privilege. Only the GPUs' links need their driver. */
#pragma once

#include "ctrl/topology/model.h"

/* The folder that stands for /: the one given, else hwloc's HWLOC_FSROOT, else "". */
const char *topo_root(const char *sysroot);

enum topo_method {
    /* hwloc takes the root from HWLOC_FSROOT, and reports faulty firmware on stderr. NVML, which is
     * asked only about the running machine, may take a second. */
    TOPO_WITH_LIBRARIES,
    /* Silent and thread-safe, as the library must be. It gives the same tree, and no GPU's links.
     */
    TOPO_SYSFS_ONLY,
};

/* Fills an empty topo with one host. `root` is from topo_root. Virtual network interfaces are
 * listed only where the filter, which may be NULL, asks for them. */
bool topo_discover(struct topo *topo, const char *root, const struct topo_filter *filter,
                   enum topo_method method);

/* The description in `file` of the host called `name`, or NULL. A file that names one host alone
 * is taken for a description of this one too. The second call fails the load where it is NULL. */
const struct topo_host *topo_entry_for(const struct topo *file, const char *name);
const struct topo_host *topo_need_host(struct topo *file, const char *name);

/* Lays a description over the discovered host: its pins, paths, rails and GPUs' CPUs. Names, states
 * and links stay as discovered. Errors go to the file's load, which must outlive `live`. */
bool topo_overlay(struct topo *live, struct topo *file, const struct topo_host *described);

/* A GPU that `described`, which may be NULL, pins and the host lacks; or NULL. */
const struct topo_node *topo_lost_pin(const struct topo_host *host,
                                      const struct topo_host *described);
/* After the overlay, fails the file's load if there is one. */
bool topo_need_pinned_gpus(const struct topo *live, struct topo *file);

enum {
    TOPO_HIDDEN = -1,
    TOPO_UNSURE = -2
};

/* The number that CUDA or HIP gives each GPU under the *_VISIBLE_DEVICES variables, or one of the
 * two above. False, with nothing written, where no such variable applies. */
bool topo_ordinals(const struct topo_host *host, int ordinals[static TOPO_MAX_GPUS]);

/* A device's link as sysfs has it. `which` is "current" or "max". */
struct topo_link discover_link(const char *root, topo_bus bus, const char *which);

/* Whether a GID, as sysfs has it, holds an address that is not link-local. */
bool discover_is_routable(const char *gid);

/* The steps of topo_discover, for its own files. */
struct discovery {
    struct topo *topo;
    struct topo_host *host;
    const char *root;
    struct nvml *nvml;
};

void discover_tree(struct discovery *discovery, enum topo_method method);
void discover_ports(struct discovery *discovery, const struct topo_filter *filter);
void discover_amd_order(struct discovery *discovery);
void discover_nvml_gpus(struct discovery *discovery);

/* These follow topo_finish. The first puts a NIC as near to a GPU as its Data Direct function is.
 * The last also ends the use of NVML. */
void discover_data_direct(const struct discovery *discovery);
void discover_xgmi(struct discovery *discovery);
void discover_nvlinks(struct discovery *discovery);
