/* Creates, splits, finalizes, destroys and aborts communicators. */
#include <stdlib.h>
#include <string.h>

#include "contrib/nccl/task.h"
#include "dataplane/base/clock.h"

/* NCCL's calls have no deadline, and its programs bring their own. */
#define DEFAULT_TIMEOUT (GDA_SECOND * 24 * 60 * 60)

_Static_assert(sizeof(ncclUniqueId) == sizeof(gda_job_id), "an id is a job's id");

/* The communicators of this process. */
static struct {
    pthread_mutex_t lock;
    pthread_cond_t removed;
    struct ncclComm *first;
} live_comms = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, NULL};

static void list_add(struct ncclComm *comm)
{
    pthread_mutex_lock(&live_comms.lock);
    comm->next = live_comms.first;
    live_comms.first = comm;
    pthread_mutex_unlock(&live_comms.lock);
}

static void list_remove(struct ncclComm *comm)
{
    pthread_mutex_lock(&live_comms.lock);
    struct ncclComm **slot = &live_comms.first;
    while (*slot && *slot != comm)
        slot = &(*slot)->next;
    if (*slot)
        *slot = comm->next;
    pthread_cond_broadcast(&live_comms.removed);
    pthread_mutex_unlock(&live_comms.lock);
}

/* Whether this process has a rank of that communicator in that phase. Hold the list's lock. */
static bool has_rank(uint64_t hash, enum comm_phase phase)
{
    const struct ncclComm *comm = live_comms.first;

    while (comm && (comm->hash != hash || comm->phase != phase))
        comm = comm->next;
    return comm != NULL;
}

/* A step of FNV-1a, which also takes whole numbers. */
static uint64_t mix(uint64_t hash, uint64_t number)
{
    return (hash ^ number) * UINT64_C(0x100000001b3);
}

static uint64_t hash_of(const ncclUniqueId *id)
{
    uint64_t hash = 1;

    for (size_t i = 0; i < sizeof id->internal; i++)
        hash = mix(hash, (unsigned char)id->internal[i]);
    return hash;
}

static void end_setup(struct ncclComm *comm, gda_comm *inner, ncclResult_t state)
{
    pthread_mutex_lock(&comm->lock);
    comm->inner = inner;
    comm->state = state;
    if (comm->aborted)
        gda_comm_abort(inner, NULL);
    pthread_mutex_unlock(&comm->lock);
    if (inner)
        report_info("rank %d of %d runs on gdactl %s, in %s memory; its path to the next is %s",
                    comm->rank, comm->size, gda_version(), comm->device < 0 ? "host" : "GPU",
                    gda_path_name(gda_comm_path(inner, (comm->rank + 1) % comm->size)));
}

static ncclResult_t join(const struct task *task, gda_comm **inner)
{
    const struct ncclComm *comm = task->comm;
    const char *timeout = getenv("GDA_TIMEOUT");
    char interfaces[INTERFACES_SIZE];

    GDA_TRY(interfaces_choose(task->call, interfaces));
    gda_job_options options = {
        .struct_size = sizeof options,
        .rank = comm->rank,
        .size = comm->size,
        .local_rank = comm->device < 0 ? comm->rank : comm->device,
        .id = &task->init.id,
        .gpu = comm->device < 0 ? NULL : &comm->device,
        /* Never left to choose: the CPU would be handed a GPU's pointers. */
        .memory = comm->device < 0 ? GDA_MEMORY_HOST : GDA_MEMORY_GPU,
        .timeout = timeout && *timeout ? 0 : DEFAULT_TIMEOUT,
        .interface = *interfaces ? interfaces : NULL,
    };
    GDA_TRY(result_of(task->call, gda_job_join(&options, inner)));

    /* The service behind an id ends only when its job does, so an unused one is given a job. */
    gda_comm *alone = NULL;
    options.id = &task->init.spare;
    options.rank = 0;
    options.size = 1;
    options.memory = GDA_MEMORY_HOST;
    if (task->init.has_spare && gda_job_join(&options, &alone) == GDA_OK)
        gda_job_leave(alone);
    return ncclSuccess;
}

/* Being on a thread of its own, it also leaves the caller's CPUs as they were. */
static ncclResult_t run_init(struct task *task)
{
    gda_comm *inner = NULL;
    ncclResult_t result = join(task, &inner);

    end_setup(task->comm, inner, result);
    return result;
}

static void cancel_init(struct task *task)
{
    *task->init.out = NULL;
    list_remove(task->comm);
    comm_release(task->comm);
}

static ncclResult_t finish_init(struct task *task)
{
    ncclResult_t result = task->init.blocking ? task_await(task, UINT64_MAX) : ncclInProgress;

    if (result != ncclSuccess && result != ncclInProgress)
        cancel_init(task);
    return result;
}

static ncclResult_t check_config(const char *call, const ncclConfig_t *config)
{
    if (config && config->magic != NCCL_API_MAGIC)
        return FAIL(ncclInvalidArgument, call, "config did not come from NCCL_CONFIG_INITIALIZER");
    if (config && config->blocking != NCCL_CONFIG_UNDEF_INT && (unsigned)config->blocking > 1)
        return FAIL(ncclInvalidArgument, call, "config.blocking is %d, and not 0 or 1",
                    config->blocking);
    return ncclSuccess;
}

struct init_args {
    int rank, size;
    int device; /* or -1 for the calling thread's */
    const ncclUniqueId *ids;
    int id_count;
    const ncclConfig_t *config;
};

static ncclResult_t init(const char *call, struct init_args args, ncclComm_t *out)
{
    static const struct task_kind kind = {
        .run = run_init, .finish = finish_init, .cancel = cancel_init};
    struct task task = {call, &kind, .init.out = out};
    const char *memory = getenv("GDA_MEMORY");

    if (!out || !args.ids)
        return FAIL(ncclInvalidArgument, call, "comm or ids is NULL");
    *out = NULL;
    if (args.rank < 0 || args.rank >= args.size)
        return FAIL(ncclInvalidArgument, call, "there is no rank %d in a communicator of %d",
                    args.rank, args.size);
    if (args.id_count < 1 || args.id_count > args.size)
        return FAIL(ncclInvalidArgument, call, "%d ids cannot serve %d ranks", args.id_count,
                    args.size);
    GDA_TRY(check_config(call, args.config));
    if (!cuda_in_use() && memory && strcmp(memory, "gpu") == 0)
        return FAIL(ncclUnhandledCudaError, call, "GDA_MEMORY is gpu, but CUDA finds none");

    task.init.blocking = !args.config || args.config->blocking;
    task.init.has_spare = args.rank > 0 && args.rank < args.id_count;
    memcpy(&task.init.id, args.ids, sizeof task.init.id);
    memcpy(&task.init.spare, args.ids + (task.init.has_spare ? args.rank : 0), sizeof task.init.id);
    int device = !cuda_in_use() ? -1 : args.device < 0 ? cuda_device() : args.device;
    *out = task.comm = comm_new(args.rank, args.size, device, hash_of(args.ids));
    if (!task.comm)
        return FAIL(ncclSystemError, call, "out of host memory");
    list_add(task.comm);
    return submit(&task);
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    char names[INTERFACES_SIZE];

    GDA_TRY(interfaces_choose(__func__, names));
    names[strcspn(names, ",")] = '\0';
    return result_of(__func__, gda_job_id_create(*names ? names : NULL, (gda_job_id *)id));
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank)
{
    return group_record(init(__func__, (struct init_args){rank, size, -1, &id, 1, NULL}, comm));
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config)
{
    return group_record(init(__func__, (struct init_args){rank, size, -1, &id, 1, config}, comm));
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int size, int rank, int id_count,
                                      ncclUniqueId *ids, ncclConfig_t *config)
{
    return group_record(
        init(__func__, (struct init_args){rank, size, -1, ids, id_count, config}, comm));
}

static ncclResult_t init_all(const char *call, ncclComm_t *comms, int size, const int *devices)
{
    ncclUniqueId id;

    if (!comms || size < 1)
        return FAIL(ncclInvalidArgument, call, "comms is NULL, or size is below 1");
    for (int rank = 0; rank < size && cuda_in_use(); rank++) {
        gda_gpu_info info = {.struct_size = sizeof info};
        if (gda_gpu_query(devices ? devices[rank] : rank, &info) != GDA_OK)
            return result_of(call, GDA_ERR_INVALID);
    }
    GDA_TRY(result_of(call, gda_job_id_create("localhost", (gda_job_id *)&id)));
    for (int rank = 0; rank < size; rank++)
        GDA_TRY(init(call,
                     (struct init_args){rank, size, devices ? devices[rank] : rank, &id, 1, NULL},
                     &comms[rank]));
    return ncclSuccess;
}

ncclResult_t ncclCommInitAll(ncclComm_t *comms, int size, const int *devices)
{
    ncclGroupStart();
    ncclResult_t result = group_record(init_all(__func__, comms, size, devices));
    ncclResult_t ended = ncclGroupEnd();
    return result == ncclSuccess ? ended : result;
}

static ncclResult_t run_split(struct task *task)
{
    struct ncclComm *parent = task->comm;
    uint64_t hash = mix(mix(parent->hash, ++parent->splits), (uint64_t)task->split.color);
    gda_comm *inner = NULL;

    GDA_TRY(result_of(task->call,
                      gda_comm_split(parent->inner, task->split.color, task->split.key, &inner)));
    if (!inner)
        return ncclSuccess;
    struct ncclComm *part =
        comm_new(gda_comm_rank(inner), gda_comm_size(inner), parent->device, hash);
    if (!part) {
        gda_comm_abort(inner, "out of host memory");
        return result_of(task->call, gda_comm_destroy(inner));
    }
    end_setup(part, inner, ncclSuccess);
    list_add(part);
    *task->split.out = part;
    return ncclSuccess;
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *part,
                           ncclConfig_t *config)
{
    static const struct task_kind kind = {.run = run_split};

    if (!part)
        return group_record(FAIL(ncclInvalidArgument, __func__, "part is NULL"));
    *part = NULL;
    GDA_TRY(group_record(comm_check(__func__, comm)));
    GDA_TRY(group_record(check_config(__func__, config)));
    return submit(&(struct task){__func__, &kind, comm, .split = {color, key, part}});
}

/* A communicator's kernels run in order, so an empty message to itself follows them all. */
static ncclResult_t run_finalize(struct task *task)
{
    struct ncclComm *comm = task->comm;
    gda_transfer to_self[] = {{.peer = comm->rank}, {.peer = comm->rank, .receive = true}};

    pthread_mutex_lock(&comm->lock);
    comm->finalized = true;
    pthread_mutex_unlock(&comm->lock);
    GDA_TRY(result_of(task->call, gda_send_recv(to_self, 2, NULL, comm->inner, THREAD_STREAM)));
    return result_of(task->call, gda_comm_sync(comm->inner, THREAD_STREAM));
}

ncclResult_t ncclCommFinalize(ncclComm_t comm)
{
    static const struct task_kind kind = {.run = run_finalize};

    if (!comm)
        return ncclSuccess;
    GDA_TRY(group_record(comm_check(__func__, comm)));
    return submit(&(struct task){__func__, &kind, comm, .data = {0}});
}

static ncclResult_t run_leave(struct task *task)
{
    struct ncclComm *comm = task->comm;
    gda_activity activity = {.struct_size = sizeof activity};

    pthread_mutex_lock(&comm->lock);
    gda_comm *inner = comm->inner;
    bool aborted = comm->aborted;
    comm->inner = NULL;
    memory_free_handles(comm);
    pthread_mutex_unlock(&comm->lock);

    if (inner && gda_comm_activity(inner, &activity) == GDA_OK)
        report_info("rank %d of %d leaves after %llu collectives and %llu bytes", comm->rank,
                    comm->size, (unsigned long long)activity.started,
                    (unsigned long long)activity.bytes);
    gda_status status = gda_job_leave(inner);
    list_remove(comm);
    return aborted ? ncclSuccess : result_of(task->call, status);
}

/* One thread may destroy rank after rank. So only a process's last rank waits, for them all. */
static ncclResult_t finish_destroy(struct task *task)
{
    struct ncclComm *comm = task->comm;

    pthread_mutex_lock(&live_comms.lock);
    comm->phase = COMM_LEAVING;
    bool last = !has_rank(comm->hash, COMM_IN_USE);
    while (last && has_rank(comm->hash, COMM_LEAVING))
        pthread_cond_wait(&live_comms.removed, &live_comms.lock);
    pthread_mutex_unlock(&live_comms.lock);
    ncclResult_t result = last ? task_await(task, UINT64_MAX) : ncclSuccess;
    comm_release(comm);
    return result;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    static const struct task_kind kind = {
        .run = run_leave, .finish = finish_destroy, .always_runs = true};

    return comm ? submit(&(struct task){__func__, &kind, comm, .data = {0}}) : ncclSuccess;
}

/* A set-up that waits for a missing rank cannot be cut short, so it is left to end by itself. */
static ncclResult_t finish_abort(struct task *task)
{
    struct ncclComm *comm = task->comm;

    pthread_mutex_lock(&comm->lock);
    bool setting_up = comm->state == ncclInProgress;
    pthread_mutex_unlock(&comm->lock);
    if (setting_up)
        list_remove(comm);
    else
        task_await(task, UINT64_MAX);
    comm_release(comm);
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    static const struct task_kind kind = {
        .run = run_leave, .finish = finish_abort, .always_runs = true};

    if (!comm)
        return ncclSuccess;
    /* At once, in a group too: freeing GPU memory waits for every communicator's kernels. */
    pthread_mutex_lock(&comm->lock);
    comm->aborted = true;
    gda_comm_abort(comm->inner, NULL);
    pthread_mutex_unlock(&comm->lock);
    return submit(&(struct task){__func__, &kind, comm, .data = {0}});
}
