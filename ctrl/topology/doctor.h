/* Health checks of a discovered host. They only read. */
#pragma once

#include "ctrl/topology/map.h"

/* From best to worst. A check's result is the worst that it saw. */
enum doctor_status {
    DOCTOR_FINE,
    DOCTOR_UNKNOWN,
    DOCTOR_FINDING,
};

enum doctor_check {
    DOCTOR_MEMLOCK,
    DOCTOR_ACS,
    DOCTOR_IOMMU,
    DOCTOR_PEER_MEMORY,
    DOCTOR_DOORBELL,
    DOCTOR_PORT_STATE,
    DOCTOR_PORT_RATE,
    DOCTOR_PCIE_LINK,
    DOCTOR_ROCE_GID,
    DOCTOR_MTU,
    /* These are reported only where there is something to check. */
    DOCTOR_GPUS,
    DOCTOR_GPU_LINKS,
    DOCTOR_RAILS,
    DOCTOR_NIC_DISTANCE,
    DOCTOR_CHECKS,
};

struct doctor_result {
    const char *id; /* stable: scripts depend on it */
    enum doctor_status status;
    char detail[2048];
    char remedy[1024]; /* empty where there is none */
};

struct doctor_report {
    struct doctor_result results[DOCTOR_CHECKS];
    int count;
    const char *path; /* between hosts: direct, verbs or tcp */
    char reason[256];
};

/* `root` is the one that the map's host was discovered under. */
void doctor_run(const struct topo_map *map, const char *root, struct doctor_report *report);

/* For the files that hold the checks. */

struct doctor_context {
    const struct topo_map *map;
    const struct topo_host *host;
    const char *root;
    struct doctor_result *result;
};

/* Records one observation. It replaces better ones and joins equal ones. */
__attribute__((format(printf, 4, 5))) void doctor_note(struct doctor_context *ctx,
                                                       enum doctor_status status,
                                                       const char *remedy, const char *format, ...);

/* Whether the node is an RDMA NIC that the filter takes. */
bool doctor_covers(const struct doctor_context *ctx, const struct topo_node *node);

bool doctor_is_mlx5(const struct topo_node *nic);

void doctor_check_memlock(struct doctor_context *ctx);
void doctor_check_peer_memory(struct doctor_context *ctx);
void doctor_check_doorbell(struct doctor_context *ctx);
void doctor_check_acs(struct doctor_context *ctx);
void doctor_check_iommu(struct doctor_context *ctx);
void doctor_check_pcie_link(struct doctor_context *ctx);
void doctor_check_port_state(struct doctor_context *ctx);
void doctor_check_port_rate(struct doctor_context *ctx);
void doctor_check_roce_gid(struct doctor_context *ctx);
void doctor_check_mtu(struct doctor_context *ctx);

bool doctor_expects_gpus(const struct doctor_context *ctx);
void doctor_check_gpus(struct doctor_context *ctx);
bool doctor_expects_links(const struct doctor_context *ctx);
void doctor_check_gpu_links(struct doctor_context *ctx);
bool doctor_expects_rails(const struct doctor_context *ctx);
void doctor_check_rails(struct doctor_context *ctx);
bool doctor_has_far_nics(const struct doctor_context *ctx);
void doctor_check_nic_distance(struct doctor_context *ctx);
