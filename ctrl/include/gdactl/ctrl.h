/* Joining the job that this program was started in. docs/jobs.md says how jobs start and fail. */
#ifndef GDACTL_CTRL_H
#define GDACTL_CTRL_H

#include <gdactl/dataplane.h>

/* A job's address and key. Plain bytes, to be sent to the ranks and kept from everyone else. */
typedef struct gda_job_id {
    unsigned char bytes[128];
} gda_job_id;

/* Starts a new job and gives its id, like ncclGetUniqueId. Send the id to the ranks, for
 * gda_job_join. The job's control service runs on a thread of this process, which need not be a
 * rank. It ends when its ranks have left, or if they are independent when they have joined, and
 * exit(0) waits for that. `host` is where they will
 * reach it: a name, an IP address or an interface, and "localhost" for one host. NULL means
 * GDA_INTERFACE, or else this host's own address. */
GDA_API gda_status gda_job_id_create(const char *host, gda_job_id *id);

/* What a process logs to its stderr. */
typedef enum gda_debug {
    GDA_DEBUG_NONE,
    GDA_DEBUG_WARN, /* fallbacks, and a failed communicator's last calls */
    GDA_DEBUG_INFO, /* also why each path and NIC was chosen */
} gda_debug;

/* How ranks share their set-up records. */
typedef enum gda_bootstrap_shape {
    GDA_BOOTSTRAP_DEFAULT, /* a star for up to 256 ranks, and then a tree */
    GDA_BOOTSTRAP_STAR,    /* each gets every other's, through the job's service */
    GDA_BOOTSTRAP_TREE,    /* each gets those that it needs, through other ranks */
} gda_bootstrap_shape;

/* A field that is zero is taken from its GDA_* variable; docs/settings.md lists them. */
typedef struct gda_job_options {
    size_t struct_size;

    /* If `size` is set, these replace the launcher's. Several ranks need an address or an id. */
    int rank, size, local_rank;
    const char *address; /* where rank 0 listens: "host:port", or "@name" within one host */
    const gda_job_id *id;

    const int *gpu; /* default: the local rank, modulo the number of GPUs */

    /* As in gda_comm_options. */
    gda_memory memory;
    unsigned paths, channels, blocks;
    uint64_t timeout;

    /* A stopped or unreachable rank is declared dead within this many ns; default: 10 s. */
    uint64_t liveness;

    const char *nics;     /* narrows the choice of NICs: "mlx5_0,mlx5_2:1", "mlx5_*" or "^mlx5_1" */
    const char *topology; /* a file whose pins, paths and CPUs override discovery */

    /* As in gda_comm_options. */
    unsigned team_size, first_port, last_port, traffic_class, service_level;
    const char *interface, *gid;
    gda_doorbell doorbell;
    const int *peers;
    int peer_count;

    /* Ranks end in any order, and one that has gone fails only the calls that need it. A paused one
     * is waited for. The same on all ranks; see docs/joining.md. */
    bool independent;
    /* Is told when an independent rank pauses and resumes, and when a failed NCCL call holds its
     * stream. It runs on a thread of the library, and must not call it. */
    void (*warn)(const char *text);

    /* Once another thread or a signal handler has stored anything but 0 here, the call that was
     * given these options fails with GDA_ERR_ABORTED. */
    const int *cancel;

    const char *trace; /* a file for all ranks' collectives, which the job's service writes */
    gda_debug debug;
    gda_graph_register graph_register; /* as in gda_comm_options */

    /* As in gda_comm_options. */
    uint64_t retry_time;
    unsigned mtu, pkey;
    gda_switch nic_atomics, gpudirect, failover;
    gda_peer_access peer_access;
    gda_memory queues;
    gda_reduce_order reduce_order;
    unsigned reduce_radix;
    gda_bootstrap_shape bootstrap;      /* the same on all ranks */
    gda_switch graph_mixing, cross_nic; /* as in gda_comm_options */
} gda_job_options;

/* Joins this process's job, and creates a communicator of all its ranks. Collective. `options` may
 * be NULL. A program that was started alone is a job of one rank. On a GPU, the calling thread is
 * bound to those of its CPUs that are near that GPU, if any are. When a rank dies, every
 * communicator of the job fails with an error that names it. End with gda_job_leave. */
GDA_API gda_status gda_job_join(const gda_job_options *options, gda_comm **comm);

/* Creates a communicator of the job's surviving ranks, in their old order. All of them must call
 * it. `comm` came from gda_job_join or from this call. It has failed afterwards, but its windows
 * can still be read, and it still needs gda_job_leave. */
GDA_API gda_status gda_job_shrink(gda_comm *comm, gda_comm **survivors);

/* Creates a communicator of the job's living ranks and of newcomers. It waits until they are `size`
 * together. The living ranks call it as they would gda_job_shrink, which they can still do if this
 * fails. A newcomer calls gda_job_join, as a rank that has gone or as one beyond the job's size.
 * All are in the order of those numbers. */
GDA_API gda_status gda_job_grow(gda_comm *comm, int size, gda_comm **grown);

/* Creates a communicator without some ranks, like ncclCommShrink. `ranks` lists `count` ranks of
 * `comm`, which must not call it. All the others must, with the same list, and keep their order.
 * `comm` may be a split, and is not changed. If the ranks are independent, it may have failed, and
 * the listed ranks may have gone. `options` is as for gda_job_join, but the rank, the job and the
 * GPU come from `comm`, unless `options` asks for host memory. End with gda_job_leave. */
GDA_API gda_status gda_job_exclude(gda_comm *comm, const int *ranks, int count,
                                   const gda_job_options *options, gda_comm **rest);

/* Finds a rank's original number after gda_job_shrink or gda_job_grow. Returns the number with
 * which `rank` of `comm` joined the job, or -1. */
GDA_API int gda_job_rank(const gda_comm *comm, int rank);

/* Leaves the job, and frees `comm` as gda_comm_destroy does. The peers of a process that ends
 * without this call treat it as dead. */
GDA_API gda_status gda_job_leave(gda_comm *comm);

#endif
