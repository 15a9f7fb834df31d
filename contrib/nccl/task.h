/* Every NCCL call on a communicator becomes a task. A communicator's tasks run one after another:
 * on the caller's thread where that cannot deadlock, and otherwise on a thread of its own. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "contrib/nccl/settings.h"
#include "dataplane/base/clock.h"
#include "dataplane/private.h"

/* What the program has done to a communicator. */
enum comm_mark {
    COMM_FINALIZED = 1,
    COMM_REVOKED = 2, /* or aborted */
    COMM_SUSPENDED = 4,
    COMM_ANY_MARKS = 7,
};

struct ncclComm {
    int rank, size, device;
    atomic_int refs; /* one for the program, and one for each copied task */
    uint64_t hash;   /* the same on all ranks, like NCCL's commHash */
    struct comm_settings settings;
    int cancel; /* set atomically, to end its set-up or a shrink */

    /* Only tasks use these. */
    uint64_t splits;
    char *packing; /* where collectives are fused */

    /* Guards the rest. Only a running task writes `inner`, so tasks read it freely. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    gda_comm *inner;
    ncclResult_t state; /* of its set-up */
    unsigned marks, borrowers, deregistering;
    bool busy, has_grow_id, deregistration_is_late;
    gda_job_id grow_id;
    struct task *queue, *last_queued;
    struct ncclWindow_vidmem *registered;
};

struct task;

struct task_kind {
    ncclResult_t (*run)(struct task *task);
    /* Optional. The task then never runs on the caller's thread, and this does any waiting. */
    ncclResult_t (*finish)(struct task *task);
    /* Optional. Is called in place of both, if the task's group has failed. */
    void (*cancel)(struct task *task);
    bool launches;    /* on a GPU it only queues a kernel, and waits for no peer */
    bool always_runs; /* it frees something, and runs even if its group has failed */
};

struct task {
    const char *call;
    const struct task_kind *kind;
    struct ncclComm *comm;
    cudaStream_t stream;
    cudaEvent_t launch_event;
    union {
        /* A send's or receive's peer is its root. A gather's func is send, and a scatter's recv. */
        struct gda_collective data;
        struct {
            gda_job_id id, spare;
            bool has_spare;
            ncclComm_t *out;
        } init;
        struct derivation *derivation;
        struct {
            const void *scalar;
            gda_type type;
            gda_scalar where;
            gda_op op;
        } premul;
    };

    struct task *next_joined; /* a group's later calls that run as one with this */
    bool grouped;             /* with other tasks, which may hang if this one fails */
    bool done;                /* guarded by the communicator's lock, with `result` */
    ncclResult_t result;
    atomic_int refs;
    struct task *next_in_group, *next_in_queue;
};

/* task.c */
/* Returns NULL without memory. */
struct ncclComm *comm_new(int rank, int size, int device, uint64_t hash,
                          const struct comm_settings *settings);
void comm_release(struct ncclComm *comm);

/* Fails unless the communicator is set up, and has no marks but those `allowed`. */
ncclResult_t comm_check_for(const char *call, struct ncclComm *comm, unsigned allowed);
#define comm_check(call, comm) comm_check_for(call, comm, 0)
void comm_mark(struct ncclComm *comm, enum comm_mark mark);
bool comm_has(struct ncclComm *comm, enum comm_mark mark);

/* Keeps the inner communicator, which may be NULL, during a call that is no task. */
gda_comm *comm_borrow(struct ncclComm *comm);
void comm_give_back(struct ncclComm *comm);

/* Copies a task, so that it can outlive its call. Returns NULL without memory. */
struct task *task_copy(const struct task *task);
void task_release(struct task *task);

/* Runs it on the calling thread, after those that are queued. */
ncclResult_t task_perform(struct task *task);
/* Queues a copied task for the worker thread. */
void task_post(struct task *task);
/* Returns its result, or ncclInProgress after the timeout, which is UINT64_MAX for none. */
ncclResult_t task_await(struct task *task, uint64_t timeout);
/* Records its launch event, if it has one. */
ncclResult_t task_record_launch(const struct task *task);

/* group.c */
/* Runs the task, or adds it to this thread's open group. */
ncclResult_t submit(struct task *task);
/* Returns `result`, and makes the open group fail if that is an error. */
ncclResult_t group_record(ncclResult_t result);

/* init.c */
struct init_args {
    int rank, size;
    int device; /* or -1 for the calling thread's */
    const ncclUniqueId *ids;
    int id_count;
    const ncclConfig_t *config;
};
ncclResult_t comm_init(const char *call, struct init_args args, ncclComm_t *out);
/* Peers connect on first use, and links are lost later still, so this is asked again and again. */
void comm_warn_of_fallbacks(const struct ncclComm *comm, const gda_comm *inner);
/* A step of FNV-1a, which also takes whole numbers. */
uint64_t hash_mix(uint64_t hash, uint64_t number);
uint64_t hash_of_id(const gda_job_id *id);
/* Makes an id whose service this process runs. */
ncclResult_t id_create(const char *call, gda_job_id *id);
/* What to join or shrink with, on the device of `comm`. Its abort ends that. */
gda_job_options comm_options(struct ncclComm *comm, const struct comm_settings *settings);
/* Collective. Gives a new communicator its inner one, or on failure frees that. */
ncclResult_t comm_adopt(const char *call, struct ncclComm *comm, gda_comm *inner);

/* leave.c: ends the communicator's kernels and waits, and lets its streams go on. */
void comm_revoke(struct ncclComm *comm);

/* memory.c: frees the handles of what is still registered. The rest goes with the communicator. */
void memory_free_handles(struct ncclComm *comm);

/* fuse.c */
extern const struct task_kind collectives;
/* Collective. */
gda_status fuse_prepare(gda_comm *inner, char **packing);
/* Joins to a group's collective those after it that can run as one with it. */
void fuse_collectives(struct task *first);

/* transfers.c: sends and receives, which a group joins; and gather and scatter. */
extern const struct task_kind transfers, with_root;

/* ctrl.c: the calls of libgdactl-ctrl, which is loaded when it is first needed. */
struct ctrl_calls {
    __typeof__(&gda_job_id_create) id_create;
    __typeof__(&gda_job_join) join;
    __typeof__(&gda_job_exclude) exclude;
};
extern struct ctrl_calls ctrl;
ncclResult_t ctrl_load(const char *call);

/* gpu.c */
/* Gives the calling thread's GPU, or -1 for host memory. Fails if gdactl cannot use a GPU that the
 * program may. */
ncclResult_t gpu_choose(const char *call, int *device);
/* For a communicator on host memory. */
ncclResult_t gpu_refuse_pointer(const char *call, const void *pointer);
/* As in RCCL, NCCL's fp8 types stand for the FNUZ formats on gfx94x, which is MI300. */
gda_type gpu_type_of(int device, gda_type type);
