/* The public calls of gdactl/ctrl.h: join, shrink and leave. */
#include <errno.h>
#include <stdio.h>

#include <gdactl/ctrl.h>

#include "ctrl/client/client.h"
#include "ctrl/client/settings.h"
#include "ctrl/topology/place.h"
#include "dataplane/base/options.h"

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

    /* First, so that the engine's thread inherits the CPUs, and its memory is near them. */
    bool bound = bind_near(&placement.cpus, &before);
    gda_status status = gda_comm_create(&options, comm);
    if (status != GDA_OK && bound)
        sched_setaffinity(0, sizeof before, before.set);
    return status;
}

/* The group is NULL for a rank that is alone. */
static gda_status create(const gda_job_options *job, struct bootstrap_group *group, gda_comm **comm)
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
    if (group) {
        group->options = settings_duplicate(job);
        if (!group->options)
            return gda_out_of_memory();
        group->gpu = options.gpu;
        group->options->gpu = &group->gpu;
    }
    return create_placed(job, gpus > 0, options, comm);
}

gda_status gda_job_join(const gda_job_options *given, gda_comm **comm)
{
    gda_job_options job = {0};
    struct identity identity;
    struct bootstrap_group *group = NULL;
    bool retry;

    if (!comm)
        return gda_fail(GDA_ERR_INVALID, "gda_job_join: comm is NULL");
    if (given)
        GDA_TRY(gda_options_copy(&job, sizeof job, given, "gda_job_options"));
    GDA_TRY(settings_from_environment(&job));
    if (job.liveness && job.liveness < SHORTEST_LIVENESS)
        return gda_fail(GDA_ERR_INVALID, "liveness is in ns, and the least is half a second");
    GDA_TRY(identity_find(&job, &identity));
    job.local_rank = identity.local_rank;
    settings_from_defaults(&job);
    if (identity.rendezvous == RENDEZVOUS_NONE)
        return create(&job, NULL, comm);

    GDA_TRY(bootstrap_join(&identity, job.liveness, job.timeout, &group));
    gda_status status = create(&job, group, comm);
    return status == GDA_OK ? status : bootstrap_abandon(group, status, &retry);
}

gda_status gda_job_shrink(gda_comm *comm, gda_comm **survivors)
{
    struct bootstrap_group *old = client_find_group(comm), *group = NULL;
    gda_status status = GDA_OK;

    if (!old || !old->options || !survivors)
        return gda_fail(GDA_ERR_INVALID, "gda_job_shrink needs the communicator of a whole job of "
                                         "several ranks, and somewhere to put the new one");
    /* Each further death costs a rank, so this ends. */
    for (bool retry = true; retry;) {
        GDA_TRY(bootstrap_shrink(old, old->options->timeout, &group));
        status = create(old->options, group, survivors);
        if (status == GDA_OK)
            break;
        status = bootstrap_abandon(group, status, &retry);
    }
    return status;
}

int gda_job_rank(const gda_comm *comm, int rank)
{
    const struct bootstrap_group *group = client_find_group(comm);

    if (rank < 0 || rank >= gda_comm_size(comm))
        return -1;
    if (!group)
        return gda_comm_size(comm) == 1 ? 0 : -1;
    return group->ranks ? group->ranks[rank] : group->options ? rank : -1;
}

gda_status gda_job_leave(gda_comm *comm)
{
    return gda_comm_destroy(comm);
}
