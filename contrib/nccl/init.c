/* Makes ids, and communicators from them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "contrib/nccl/task.h"

/* Under NCCL_COMM_ID every process makes the same id, which is this and the address. */
#define ADDRESS_ID "NCCL_COMM_ID="

_Static_assert(sizeof(ncclUniqueId) == sizeof(gda_job_id), "an id is a job's id");

uint64_t hash_mix(uint64_t hash, uint64_t number)
{
    return (hash ^ number) * UINT64_C(0x100000001b3);
}

uint64_t hash_of_id(const gda_job_id *id)
{
    uint64_t hash = 1;

    for (size_t i = 0; i < sizeof id->bytes; i++)
        hash = hash_mix(hash, id->bytes[i]);
    return hash;
}

ncclResult_t id_create(const char *call, gda_job_id *id)
{
    char names[LIST_SIZE];

    GDA_TRY(ctrl_load(call));
    GDA_TRY(interfaces_choose(call, names));
    return result_of(call, ctrl.id_create(*names ? names : "*", id));
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    const char *address = conf_value("NCCL_COMM_ID");

    if (!address || !id)
        return id_create(__func__, (gda_job_id *)id);
    *id = (ncclUniqueId){{0}};
    if (snprintf(id->internal, sizeof *id, ADDRESS_ID "%s", address) >= (int)sizeof *id)
        return FAIL(ncclInvalidArgument, __func__, "NCCL_COMM_ID is too long for an id");
    return ncclSuccess;
}

/* NULL for an ordinary id. */
static const char *address_in(const gda_job_id *id)
{
    bool has = memcmp(id, ADDRESS_ID, strlen(ADDRESS_ID)) == 0 && !id->bytes[sizeof *id - 1];
    return has ? (const char *)id->bytes + strlen(ADDRESS_ID) : NULL;
}

gda_job_options comm_options(struct ncclComm *comm, const struct comm_settings *settings)
{
    gda_job_options options = settings_to_options(settings);

    options.rank = comm->rank;
    options.size = comm->size;
    options.local_rank = comm->device < 0 ? comm->rank : comm->device;
    options.gpu = comm->device < 0 ? NULL : &comm->device;
    /* Never left to choose: the CPU would be handed a GPU's pointers. */
    options.memory = comm->device < 0 ? GDA_MEMORY_HOST : GDA_MEMORY_GPU;
    options.cancel = &comm->cancel;
    return options;
}

/* Once for each path and process. */
static void warn_of_fallback(const gda_comm *inner, gda_path path)
{
    static atomic_uint warned;
    const char *why = gda_comm_passed_over(inner, path);

    if (gda_private_shape(inner).paths & path && *why && !(atomic_fetch_or(&warned, path) & path))
        report_once("the %s path falls back: %s", gda_path_name(path), why);
}

void comm_warn_of_fallbacks(const struct ncclComm *comm, const gda_comm *inner)
{
    struct gda_comm_shape shape = gda_private_shape(inner);

    /* Other hosts are never mapped, and a team size is the user's own choice. */
    if (shape.lacks_peer_access ||
        (shape.team_of[shape.lowest_on_host] != shape.team_of[comm->rank] &&
         !getenv("GDA_TEAM_SIZE")))
        warn_of_fallback(inner, GDA_PATH_MAPPED);
    warn_of_fallback(inner, *gda_comm_passed_over(inner, GDA_PATH_VERBS) ? GDA_PATH_VERBS
                                                                         : GDA_PATH_DIRECT);
    warn_of_fallback(inner, GDA_PATH_TCP);
}

static void report_start(const struct ncclComm *comm, const gda_comm *inner)
{
    const char *name = comm->settings.name;

    report_info("rank %d of %d%s%s runs on gdactl %s, in %s memory; its path to the next is %s",
                comm->rank, comm->size, *name ? " in " : "", name, gda_version(),
                comm->device < 0 ? "host" : "GPU",
                gda_path_name(gda_comm_path(inner, (comm->rank + 1) % comm->size)));
    comm_warn_of_fallbacks(comm, inner);
}

ncclResult_t comm_adopt(const char *call, struct ncclComm *comm, gda_comm *inner)
{
    ncclResult_t result = result_of(call, fuse_prepare(inner, &comm->packing));

    if (result != ncclSuccess) {
        gda_comm_destroy(inner);
        return result;
    }
    report_start(comm, inner);
    pthread_mutex_lock(&comm->lock);
    comm->inner = inner;
    comm->state = ncclSuccess;
    if (comm->marks & COMM_REVOKED)
        gda_comm_abort(inner, NULL);
    else if (comm->device >= 0 && comm->settings.holds_stream)
        gda_private_on_failure(inner, GDA_HOLD_STREAM);
    pthread_mutex_unlock(&comm->lock);
    return ncclSuccess;
}

static ncclResult_t join(const struct task *task)
{
    struct ncclComm *comm = task->comm;
    gda_job_options options = comm_options(comm, &comm->settings);
    gda_comm *inner = NULL, *alone = NULL;

    options.address = address_in(&task->init.id);
    options.id = options.address ? NULL : &task->init.id;
    gda_status status = ctrl.join(&options, &inner);
    if (status != GDA_OK && options.address)
        gda_fail(status, ADDRESS_ID "%s: %s", options.address, gda_last_error());
    GDA_TRY(result_of(task->call, status));

    /* The service behind an id waits for its ranks, so an unused one is given a job. */
    options = (gda_job_options){sizeof options, .size = 1, .id = &task->init.spare,
                                .memory = GDA_MEMORY_HOST};
    if (task->init.has_spare && !address_in(options.id) && ctrl.join(&options, &alone) == GDA_OK)
        gda_comm_destroy(alone);
    return comm_adopt(task->call, comm, inner);
}

/* Being on a thread of its own, it also leaves the caller's CPUs as they were. */
static ncclResult_t run_init(struct task *task)
{
    ncclResult_t result = join(task);

    pthread_mutex_lock(&task->comm->lock);
    task->comm->state = result;
    pthread_mutex_unlock(&task->comm->lock);
    return result;
}

static void cancel_init(struct task *task)
{
    *task->init.out = NULL;
    comm_release(task->comm);
}

static ncclResult_t finish_init(struct task *task)
{
    struct ncclComm *comm = task->comm;
    ncclResult_t result = comm->settings.blocking ? task_await(task, UINT64_MAX) : ncclInProgress;

    /* Another thread's abort has taken the program's reference. */
    if (result != ncclSuccess && result != ncclInProgress && !comm_has(comm, COMM_REVOKED))
        cancel_init(task);
    return result;
}

ncclResult_t comm_init(const char *call, struct init_args args, ncclComm_t *out)
{
    static const struct task_kind kind = {
        .run = run_init, .finish = finish_init, .cancel = cancel_init};
    struct task task = {call, &kind, .init.out = out};
    struct comm_settings settings;
    int device;

    if (!out || !args.ids)
        return FAIL(ncclInvalidArgument, call, "comm or ids is NULL");
    *out = NULL;
    if (args.rank < 0 || args.rank >= args.size)
        return FAIL(ncclInvalidArgument, call, "there is no rank %d in a communicator of %d",
                    args.rank, args.size);
    if (args.id_count < 1 || args.id_count > args.size)
        return FAIL(ncclInvalidArgument, call, "%d ids cannot serve %d ranks", args.id_count,
                    args.size);
    GDA_TRY(settings_read(call, args.config, &settings));
    GDA_TRY(gpu_choose(call, &device));
    GDA_TRY(ctrl_load(call));

    task.init.has_spare = args.rank > 0 && args.rank < args.id_count;
    memcpy(&task.init.id, args.ids, sizeof task.init.id);
    memcpy(&task.init.spare, args.ids + (task.init.has_spare ? args.rank : 0), sizeof task.init.id);
    device = device < 0 || args.device < 0 ? device : args.device;
    *out = task.comm = comm_new(args.rank, args.size, device, hash_of_id(&task.init.id), &settings);
    return task.comm ? submit(&task) : FAIL(ncclSystemError, call, "out of host memory");
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank)
{
    return group_record(
        comm_init(__func__, (struct init_args){rank, size, -1, &id, 1, NULL}, comm));
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config)
{
    return group_record(
        comm_init(__func__, (struct init_args){rank, size, -1, &id, 1, config}, comm));
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int size, int rank, int id_count,
                                      ncclUniqueId *ids, ncclConfig_t *config)
{
    return group_record(
        comm_init(__func__, (struct init_args){rank, size, -1, ids, id_count, config}, comm));
}

static ncclResult_t init_all(const char *call, ncclComm_t *comms, int size, const int *devices)
{
    ncclUniqueId id;
    int current;

    if (!comms || size < 1)
        return FAIL(ncclInvalidArgument, call, "comms is NULL, or size is below 1");
    GDA_TRY(gpu_choose(call, &current));
    for (int rank = 0; rank < size && current >= 0; rank++) {
        gda_gpu_info info = {.struct_size = sizeof info};
        if (gda_gpu_query(devices ? devices[rank] : rank, &info) != GDA_OK)
            return result_of(call, GDA_ERR_INVALID);
    }
    GDA_TRY(ctrl_load(call));
    GDA_TRY(result_of(call, ctrl.id_create("localhost", (gda_job_id *)&id)));
    for (int rank = 0; rank < size; rank++)
        GDA_TRY(comm_init(
            call, (struct init_args){rank, size, devices ? devices[rank] : rank, &id, 1, NULL},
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
