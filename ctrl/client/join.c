/* The public calls of gdactl/ctrl.h: join, shrink, grow, exclude and leave. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <gdactl/ctrl.h>

#include "ctrl/client/client.h"
#include "ctrl/client/settings.h"
#include "ctrl/topology/place.h"
#include "dataplane/base/options.h"

/* Up to this many ranks, opening a tree costs more than it saves. */
#define MOST_IN_STAR 256

gda_status gda_job_id_create(const char *host, gda_job_id *id)
{
    struct service_hello self = hello_from(ROLE_OBSERVER, 0);
    struct service_options options = {.name = program_invocation_short_name, .may_shrink = true};
    gda_job_id trial;

    if (!id)
        return gda_fail(GDA_ERR_INVALID, "gda_job_id_create: id is NULL");
    snprintf(options.owner, sizeof options.owner, "process %d on %s", self.pid, self.host);
    GDA_TRY(client_prepare());
    GDA_TRY(address_of_this_host(host, &options.credentials.address));
    GDA_TRY(gda_random(&options.credentials.key, sizeof options.credentials.key));
    GDA_TRY(credentials_to_id(&options.credentials, &trial));
    GDA_TRY(server_thread_start(&options, NULL));
    return credentials_to_id(&options.credentials, id);
}

/* Never widens what a scheduler or taskset allowed. Where none of that is near, it stays. */
static bool bind_near(const struct topo_cpus *near, struct topo_cpus *before)
{
    struct topo_cpus both;

    if (sched_getaffinity(0, sizeof *before, before->set) != 0)
        return false;
    CPU_AND_S(sizeof both, both.set, before->set, near->set);
    return CPU_COUNT_S(sizeof both, both.set) > 0 &&
           sched_setaffinity(0, sizeof both, both.set) == 0;
}

/* Creates the communicator with the NICs that the topology gives this rank, and leaves the calling
 * thread bound near its GPU. On failure the thread's CPUs are as they were. */
static gda_status create_placed(const gda_job_options *job, bool on_gpu, gda_comm_options options,
                                gda_comm **comm)
{
    gda_gpu_info gpu = {.struct_size = sizeof gpu};
    struct topo_placement placement;
    struct topo_cpus before;

    /* The ordinal means nothing to the topology: *_VISIBLE_DEVICES renumbers the GPUs. */
    if (on_gpu)
        GDA_TRY(gda_gpu_query(options.gpu, &gpu));
    struct topo_request request = {on_gpu ? gpu.bus_id : NULL, job->local_rank, job->nics,
                                   job->topology};
    if (!topo_place(&request, &placement))
        return gda_fail(GDA_ERR_INVALID, "%s", placement.error);
    options.nics = placement.nics;
    debug_print(GDA_DEBUG_INFO, options.rank, options.size, "%s%s takes %s%s. %s",
                on_gpu ? "GPU " : "host memory", gpu.bus_id, *placement.nics ? "" : "no NIC",
                placement.nics, placement.why);

    /* First, so that the engine's thread inherits the CPUs, and its memory is near them. */
    bool bound = bind_near(&placement.cpus, &before);
    gda_status status = gda_comm_create(&options, comm);
    if (status != GDA_OK && bound)
        sched_setaffinity(0, sizeof before, before.set);
    return status;
}

/* Keeps what a shrink needs again, with the peers under their numbers in the job. `ranks` gives
 * those, unless it is NULL. */
static gda_status keep_options(struct bootstrap_group *group, const gda_job_options *job,
                               const int32_t *ranks, int gpu)
{
    size_t peers = job->peers && job->peer_count > 0 ? (size_t)job->peer_count : 0;

    group->peers = job->peers ? calloc(peers + 1, sizeof *group->peers) : NULL;
    if (job->peers && !group->peers)
        return gda_out_of_memory();
    for (size_t i = 0; i < peers; i++) {
        int peer = job->peers[i];
        bool renumbered = ranks && peer >= 0 && peer < group->header.members;
        group->peers[i] = renumbered ? ranks[peer] : peer;
    }
    group->options = settings_duplicate(job);
    if (!group->options)
        return gda_out_of_memory();
    group->gpu = gpu;
    group->options->gpu = &group->gpu;
    group->options->peers = group->peers;
    group->options->cancel = NULL;
    return GDA_OK;
}

/* The group is NULL for a rank that is alone. `whole` is NULL, or the same options with the peers
 * under their numbers in the job, and with those that may come back. */
static gda_status create(const gda_job_options *job, const gda_job_options *whole,
                         struct bootstrap_group *group, gda_comm **comm)
{
    gda_exchange exchange =
        group ? bootstrap_exchange(group) : (gda_exchange){.struct_size = sizeof exchange};
    int gpus = job->memory == GDA_MEMORY_HOST ? 0 : gda_gpu_count();
    gda_comm_options options = {
        .struct_size = sizeof options,
        .rank = group ? group->header.member : 0,
        .size = group ? group->header.members : 1,
        .exchange = &exchange,
        .gpu = job->gpu ? *job->gpu : job->local_rank % (gpus ? gpus : 1),
    };

    settings_to_comm_options(job, &options);
    options.peers = job->peers;
    options.peer_count = job->peer_count;
    options.independent = group ? group->client->identity.independent : job->independent;
    if (group)
        GDA_TRY(keep_options(group, whole ? whole : job, whole ? NULL : group->ranks, options.gpu));
    if (group)
        GDA_TRY(observe_set_trace(group->client, job->trace));
    return create_placed(job, gpus > 0, options, comm);
}

static gda_status read_options(const gda_job_options *given, gda_job_options *job)
{
    *job = (gda_job_options){0};
    if (given)
        GDA_TRY(gda_options_copy(job, sizeof *job, given, "gda_job_options"));
    GDA_TRY(settings_from_environment(job));
    if (job->liveness && job->liveness < SHORTEST_LIVENESS)
        return gda_fail(GDA_ERR_INVALID, "liveness is in ns, and the least is half a second");
    if ((unsigned)job->bootstrap > GDA_BOOTSTRAP_TREE)
        return gda_fail(GDA_ERR_INVALID, "%d is not a gda_bootstrap_shape", (int)job->bootstrap);
    settings_from_defaults(job);
    debug_enable(job->debug);
    return GDA_OK;
}

/* With the old options, and those of the old peers that have survived. */
static gda_status create_shrunk(const gda_job_options *old, struct bootstrap_group *group,
                                gda_comm **survivors)
{
    gda_job_options job = *old;
    int *peers = old->peers ? calloc((size_t)group->header.members, sizeof *peers) : NULL;

    if (old->peers && !peers)
        return gda_out_of_memory();
    job.peers = peers;
    job.peer_count = 0;
    for (int member = 0; peers && member < group->header.members; member++) {
        int i = 0;
        while (i < old->peer_count && old->peers[i] != group->ranks[member])
            i++;
        if (i < old->peer_count)
            peers[job.peer_count++] = member;
    }
    gda_status status = create(&job, old, group, survivors);
    free(peers);
    return status;
}

static bool wants_tree(const gda_job_options *job, int size)
{
    return job->bootstrap ? job->bootstrap == GDA_BOOTSTRAP_TREE : size > MOST_IN_STAR;
}

/* Makes the next generation's communicator. `size` is as for bootstrap_shrink. */
static gda_status regroup(struct bootstrap_group *old, const gda_job_options *job, int size,
                          gda_comm **next)
{
    struct bootstrap_group *group = NULL;
    gda_status status = GDA_OK;

    /* Each further death costs a rank or a newcomer, so this ends. */
    for (bool retry = true; retry;) {
        GDA_TRY(bootstrap_shrink(old, size, job->timeout, &group));
        if (size) /* which is all that newcomers know of the job */
            group->wants_tree = wants_tree(job, size);
        status = create_shrunk(job, group, next);
        if (status == GDA_OK)
            break;
        status = bootstrap_abandon(group, status, &retry);
    }
    return status;
}

gda_status gda_job_join(const gda_job_options *given, gda_comm **comm)
{
    gda_job_options job;
    struct identity identity;
    struct bootstrap_group *group = NULL;
    bool retry;

    if (!comm)
        return gda_fail(GDA_ERR_INVALID, "gda_job_join: comm is NULL");
    GDA_TRY(read_options(given, &job));
    GDA_TRY(identity_find(&job, &identity));
    job.local_rank = identity.local_rank;
    identity.wants_tree = wants_tree(&job, identity.size);
    identity.traced = job.trace && *job.trace;
    /* A service writes the trace, so even a rank that is alone needs one. */
    if (identity.rendezvous == RENDEZVOUS_NONE && identity.traced)
        GDA_TRY(identity_serve_alone(&identity));
    if (identity.rendezvous == RENDEZVOUS_NONE)
        return create(&job, NULL, NULL, comm);

    gda_status status = bootstrap_join(&identity, job.liveness, job.timeout, &group);
    if (status == GDA_PENDING && group) {
        status = regroup(group, &job, (int)group->client->welcome.grows_to, comm);
        bootstrap_release(group);
        return status;
    }
    GDA_TRY(status);
    status = create(&job, NULL, group, comm);
    return status == GDA_OK ? status : bootstrap_abandon(group, status, &retry);
}

static gda_status resize(const char *call, gda_comm *comm, int size, gda_comm **next)
{
    struct bootstrap_group *old = client_find_group(comm);

    if (!old || !old->options || !next)
        return gda_fail(GDA_ERR_INVALID,
                        "%s needs the communicator of a whole job of several ranks, and somewhere "
                        "to put the new one",
                        call);
    if (old->client->identity.independent)
        return gda_fail(GDA_ERR_UNSUPPORTED, "independent ranks %s",
                        size ? "grow by joining a new id" : "shrink with gda_job_exclude");
    return regroup(old, old->options, size, next);
}

gda_status gda_job_shrink(gda_comm *comm, gda_comm **survivors)
{
    return resize(__func__, comm, 0, survivors);
}

gda_status gda_job_grow(gda_comm *comm, int size, gda_comm **grown)
{
    if (size < 1 || size > GDA_MAX_RANKS)
        return gda_fail(GDA_ERR_INVALID, "a job cannot grow to %d ranks", size);
    return resize(__func__, comm, size, grown);
}

static gda_status mark_excluded(const gda_comm *comm, const int *ranks, int count, bool *excluded)
{
    for (int i = 0; i < count; i++) {
        if (ranks[i] < 0 || ranks[i] >= gda_comm_size(comm))
            return gda_fail(GDA_ERR_INVALID, "cannot exclude rank %d from a communicator of %d",
                            ranks[i], gda_comm_size(comm));
        if (ranks[i] == gda_comm_rank(comm))
            return gda_fail(GDA_ERR_INVALID, "rank %d cannot exclude itself", ranks[i]);
        excluded[ranks[i]] = true;
    }
    return GDA_OK;
}

gda_status gda_job_exclude(gda_comm *comm, const int *ranks, int count,
                           const gda_job_options *given, gda_comm **rest)
{
    struct bootstrap_group *parent = client_find_group(comm), *group = NULL;
    int gpu = gda_comm_gpu(comm);
    gda_job_options job;
    bool retry;

    if ((!parent && gda_comm_size(comm) != 1) || count < 0 || (count && !ranks) || !rest)
        return gda_fail(GDA_ERR_INVALID, "gda_job_exclude needs a communicator of a job, a list of "
                                         "ranks, and somewhere to put the new communicator");
    GDA_TRY(read_options(given, &job));
    job.local_rank = parent ? parent->client->identity.local_rank : 0;
    if (job.memory == GDA_MEMORY_HOST && given && given->memory == GDA_MEMORY_HOST)
        gpu = -1;
    job.memory = gpu < 0 ? GDA_MEMORY_HOST : GDA_MEMORY_GPU;
    job.gpu = gpu < 0 ? NULL : &gpu;

    bool *excluded = calloc((size_t)gda_comm_size(comm), sizeof *excluded);
    gda_status status =
        excluded ? mark_excluded(comm, ranks, count, excluded) : gda_out_of_memory();
    if (status == GDA_OK && parent)
        status = bootstrap_exclude(parent, excluded, &group);
    free(excluded);
    GDA_TRY(status);
    if (group)
        group->cancel = job.cancel;
    status = create(&job, NULL, group, rest);
    return status == GDA_OK || !group ? status : bootstrap_abandon(group, status, &retry);
}

int gda_job_rank(const gda_comm *comm, int rank)
{
    const struct bootstrap_group *group = client_find_group(comm);

    if (rank < 0 || rank >= gda_comm_size(comm))
        return -1;
    if (!group)
        return gda_comm_size(comm) == 1 ? 0 : -1;
    return !group->options ? -1 : group->ranks ? group->ranks[rank] : rank;
}

gda_status gda_job_leave(gda_comm *comm)
{
    return gda_comm_destroy(comm);
}
