/* Every NCCL call on a communicator becomes a task. A communicator's tasks run one after another:
 * on the caller's thread where that cannot deadlock, and otherwise on a thread of its own. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include <gdactl/ctrl.h>

#include "contrib/nccl/report.h"

enum comm_phase {
    COMM_IN_USE,
    COMM_LEAVING,
};

struct ncclComm {
    int rank, size, device;
    atomic_int refs; /* one for the program, and one for each copied task */

    /* `hash` is the same on all ranks, like NCCL's commHash. init.c guards `next` and `phase`. */
    uint64_t hash, splits;
    struct ncclComm *next;
    enum comm_phase phase;

    /* Guards the rest. Only a running task writes `inner`, so tasks read it freely. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    gda_comm *inner;
    ncclResult_t state; /* of its set-up */
    bool finalized, aborted;
    bool busy;
    struct task *queue;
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

struct data_call {
    const void *send;
    void *recv;
    size_t count;
    gda_type type;
    gda_op op;
    int peer; /* or the root */
    bool receives;
    cudaStream_t stream;
};

struct task {
    const char *call;
    const struct task_kind *kind;
    struct ncclComm *comm;
    union {
        struct data_call data;
        struct {
            gda_job_id id, spare;
            bool has_spare, blocking;
            ncclComm_t *out;
        } init;
        struct {
            int color, key;
            ncclComm_t *out;
        } split;
        struct {
            void *base;
            size_t bytes;
            ncclWindow_t *out;
        } window;
        struct {
            const void *scalar;
            gda_type type;
            gda_scalar where;
            gda_op op;
        } premul;
        gda_window *freed;
    };

    struct task *next_transfer; /* a group's later sends and receives on this communicator */
    bool grouped;               /* with other tasks, which may hang if this one fails */
    bool queued;                /* it had to wait for earlier tasks */
    bool done;                  /* guarded by the communicator's lock, with `result` */
    ncclResult_t result;
    atomic_int refs;
    struct task *next_in_group, *next_in_queue;
};

/* Returns NULL without memory. */
struct ncclComm *comm_new(int rank, int size, int device, uint64_t hash);
void comm_release(struct ncclComm *comm);

/* Fails unless the communicator takes calls. */
ncclResult_t comm_check(const char *call, struct ncclComm *comm);

/* Copies a task, so that it can outlive its call. Returns NULL without memory. */
struct task *task_copy(const struct task *task);
void task_release(struct task *task);

/* Runs it on the calling thread, after those that are queued. */
ncclResult_t task_perform(struct task *task);
/* Queues a copied task for the worker thread. */
void task_post(struct task *task);
/* Returns its result, or ncclInProgress after the timeout, which is UINT64_MAX for none. */
ncclResult_t task_await(struct task *task, uint64_t timeout);

/* group.c: runs the task, or adds it to this thread's open group. */
ncclResult_t submit(struct task *task);
/* Returns `result`, and makes the open group fail if that is an error. */
ncclResult_t group_record(ncclResult_t result);

/* memory.c: frees the handles of what is still registered. Windows go with the communicator. */
void memory_free_handles(struct ncclComm *comm);

/* calls.c: sends and receives, which a group joins into one task for each communicator. */
extern const struct task_kind transfers;

#define INTERFACES_SIZE 256

/* interfaces.c: lists by name, with commas, the network interfaces that GDA_INTERFACE or else
 * NCCL_SOCKET_IFNAME allows. The list is empty if neither is set. */
ncclResult_t interfaces_choose(const char *call, char names[static INTERFACES_SIZE]);

/* cuda.c: what NCCL's calls need from CUDA. It loads the driver when first needed, if any. */
#define LEGACY_STREAM ((cudaStream_t)1)
#define THREAD_STREAM ((cudaStream_t)2)

/* False where CUDA finds no GPU, or GDA_MEMORY is "host". */
bool cuda_in_use(void);

/* The calling thread's device, which is 0 until it chooses one. */
int cuda_device(void);

/* On the calling thread's device. */
ncclResult_t cuda_alloc(const char *call, size_t bytes, void **pointer);
ncclResult_t cuda_free(const char *call, void *pointer);

/* Makes `waiter` wait for what `awaited` holds now. */
ncclResult_t cuda_stream_wait(const char *call, int device, cudaStream_t waiter,
                              cudaStream_t awaited);
