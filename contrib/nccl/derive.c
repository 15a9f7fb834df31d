/* Makes communicators from another: by splitting, shrinking or growing it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "contrib/nccl/task.h"

struct derivation {
    /* Gives NULL where this rank gets no communicator. */
    gda_status (*make)(struct derivation *derivation, gda_comm **made);
    struct ncclComm *parent;
    struct comm_settings settings;
    uint64_t hash;
    ncclComm_t *out;

    int color, key; /* of a split */
    int size;       /* to grow to */
    struct offered_id {
        gda_job_id id;
        uint32_t given; /* a whole word, so that a tree sends equal offers once */
    } offer;
    int excluded_count, excluded[];
};

static gda_status exclude(struct derivation *derivation, gda_comm *from, gda_comm **made)
{
    gda_job_options options = comm_options(derivation->parent, &derivation->settings);
    return ctrl.exclude(from, derivation->excluded, derivation->excluded_count, &options, made);
}

/* A revoked communicator exchanges nothing, so one of the same ranks stands in for it. */
static gda_status open_parent(struct derivation *derivation, gda_comm **parent)
{
    *parent = derivation->parent->inner;
    return comm_has(derivation->parent, COMM_REVOKED) ? exclude(derivation, *parent, parent)
                                                      : GDA_OK;
}

/* Keeps the last error. */
static gda_status discard(gda_comm *inner, gda_status status)
{
    char error[GDA_ERROR_TEXT];

    snprintf(error, sizeof error, "%s", gda_last_error());
    gda_comm_destroy(inner);
    return gda_fail(status, "%s", error);
}

static gda_status close_parent(const struct derivation *derivation, gda_comm *parent,
                               gda_status status)
{
    return parent == derivation->parent->inner ? status : discard(parent, status);
}

static gda_status split(struct derivation *derivation, gda_comm **made)
{
    gda_comm *parent = NULL, *part = NULL;

    derivation->hash = hash_mix(hash_mix(derivation->hash, ++derivation->parent->splits),
                                (uint64_t)derivation->color);
    GDA_TRY(open_parent(derivation, &parent));
    GDA_TRY(close_parent(derivation, parent,
                         gda_comm_split(parent, derivation->color, derivation->key, &part)));
    /* A part has its parent's options, so other ones take another communicator. */
    if (part && !settings_alike(&derivation->settings, &derivation->parent->settings))
        return discard(part, exclude(derivation, part, made));
    *made = part;
    return GDA_OK;
}

/* The excluded do not call, so the parent's count of splits must stay as it is. */
static gda_status shrink(struct derivation *derivation, gda_comm **made)
{
    uint64_t ranks = 0;

    for (int i = 0; i < derivation->excluded_count; i++)
        ranks += hash_mix(UINT64_MAX, (uint64_t)derivation->excluded[i]);
    derivation->hash = hash_mix(derivation->hash, ranks);
    return exclude(derivation, derivation->parent->inner, made);
}

/* Only one rank need have the id, and the others learn it. */
static gda_status share_id(struct derivation *derivation, gda_comm *parent)
{
    size_t size = (size_t)derivation->parent->size;
    struct offered_id *all = calloc(size, sizeof *all);
    gda_status status = gda_comm_share(parent, &derivation->offer, sizeof *all, all);

    for (size_t rank = size; status == GDA_OK && all && rank-- > 0;)
        if (all[rank].given)
            derivation->offer = all[rank];
    free(all);
    if (status == GDA_OK && !derivation->offer.given)
        return gda_fail(GDA_ERR_INVALID, "no rank has an id from ncclCommGetUniqueId");
    return status;
}

static gda_status grow(struct derivation *derivation, gda_comm **made)
{
    gda_job_options options = comm_options(derivation->parent, &derivation->settings);
    gda_comm *parent = NULL;

    GDA_TRY(open_parent(derivation, &parent));
    GDA_TRY(close_parent(derivation, parent, share_id(derivation, parent)));
    derivation->hash = hash_of_id(&derivation->offer.id);
    options.size = derivation->size;
    options.id = &derivation->offer.id;
    return ctrl.join(&options, made);
}

static ncclResult_t run_derivation(struct task *task)
{
    struct derivation *derivation = task->derivation;
    gda_comm *inner = NULL;

    if (!task->comm->inner)
        return FAIL(ncclInvalidUsage, task->call, "the communicator has been freed");
    GDA_TRY(result_of(task->call, derivation->make(derivation, &inner)));
    if (!inner)
        return ncclSuccess;
    struct ncclComm *made = comm_new(gda_comm_rank(inner), gda_comm_size(inner), task->comm->device,
                                     derivation->hash, &derivation->settings);
    if (!made)
        return result_of(task->call, discard(inner, gda_out_of_memory()));
    ncclResult_t result = comm_adopt(task->call, made, inner);
    if (result == ncclSuccess)
        *derivation->out = made;
    else
        comm_release(made);
    return result;
}

static void cancel_derivation(struct task *task)
{
    free(task->derivation);
}

static ncclResult_t finish_derivation(struct task *task)
{
    ncclResult_t result = task_await(task, UINT64_MAX);

    free(task->derivation);
    return result;
}

static ncclResult_t check(const char *call, struct ncclComm *parent, ncclComm_t *out)
{
    if (!out)
        return FAIL(ncclInvalidArgument, call, "the pointer for the new communicator is NULL");
    *out = NULL;
    return comm_check_for(call, parent, COMM_REVOKED);
}

/* Copies the derivation and its list, since a group runs it later. It runs on a thread of its own,
 * which leaves the caller's CPUs as they were. */
static ncclResult_t derive(const char *call, struct derivation *given, const int *excluded,
                           const ncclConfig_t *config)
{
    static const struct task_kind kind = {
        .run = run_derivation, .finish = finish_derivation, .cancel = cancel_derivation};
    size_t list_bytes = (size_t)given->excluded_count * sizeof *excluded;

    given->hash = given->parent->hash;
    given->settings = given->parent->settings;
    if (config)
        GDA_TRY(group_record(settings_read(call, config, &given->settings)));
    struct derivation *copy = malloc(sizeof *copy + list_bytes);
    if (!copy)
        return group_record(FAIL(ncclSystemError, call, "out of host memory"));
    *copy = *given;
    if (excluded)
        memcpy(copy->excluded, excluded, list_bytes);
    struct task task = {call, &kind, given->parent, .derivation = NULL};
    task.derivation = copy;
    return submit(&task);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *part,
                           ncclConfig_t *config)
{
    GDA_TRY(group_record(check(__func__, comm, part)));
    return derive(__func__,
                  &(struct derivation){split, comm, .out = part, .color = color, .key = key}, NULL,
                  config);
}

/* Before anything is revoked, so that a bad list loses nothing. */
static ncclResult_t check_shrink(const char *call, const struct ncclComm *comm, const int *excluded,
                                 int count, int flags)
{
    if (!excluded || count < 1)
        return FAIL(ncclInvalidArgument, call, "there are no ranks to exclude");
    if (flags & ~NCCL_SHRINK_ABORT)
        return FAIL(ncclInvalidArgument, call, "%#x is not a set of NCCL_SHRINK flags", flags);
    for (int i = 0; i < count; i++)
        if (excluded[i] < 0 || excluded[i] >= comm->size || excluded[i] == comm->rank)
            return FAIL(ncclInvalidArgument, call, "rank %d of %d cannot exclude rank %d",
                        comm->rank, comm->size, excluded[i]);
    return ncclSuccess;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): NCCL's declaration */
ncclResult_t ncclCommShrink(ncclComm_t comm, int *excluded, int count, ncclComm_t *rest,
                            ncclConfig_t *config, int flags)
{
    GDA_TRY(group_record(check(__func__, comm, rest)));
    GDA_TRY(group_record(check_shrink(__func__, comm, excluded, count, flags)));
    if (flags & NCCL_SHRINK_ABORT)
        comm_revoke(comm);
    return derive(__func__,
                  &(struct derivation){shrink, comm, .out = rest, .excluded_count = count},
                  excluded, config);
}

ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *id)
{
    GDA_TRY(comm_check_for(__func__, comm, COMM_REVOKED));
    GDA_TRY(id_create(__func__, (gda_job_id *)id));
    pthread_mutex_lock(&comm->lock);
    memcpy(&comm->grow_id, id, sizeof *id);
    comm->has_grow_id = true;
    pthread_mutex_unlock(&comm->lock);
    return ncclSuccess;
}

ncclResult_t ncclCommGrow(ncclComm_t comm, int size, const ncclUniqueId *id, int rank,
                          ncclComm_t *grown, ncclConfig_t *config)
{
    struct derivation derivation = {grow, comm, .out = grown, .size = size};

    if (!comm)
        return group_record(
            comm_init(__func__, (struct init_args){rank, size, -1, id, 1, config}, grown));
    GDA_TRY(group_record(check(__func__, comm, grown)));
    if (rank != -1 || size <= comm->size)
        return group_record(FAIL(ncclInvalidArgument, __func__,
                                 "a rank of the communicator must give rank -1 and a size above %d",
                                 comm->size));
    pthread_mutex_lock(&comm->lock);
    memcpy(&derivation.offer.id, id ? (const void *)id : &comm->grow_id, sizeof(gda_job_id));
    derivation.offer.given = id || comm->has_grow_id;
    comm->has_grow_id = false;
    pthread_mutex_unlock(&comm->lock);
    return derive(__func__, &derivation, NULL, config);
}
