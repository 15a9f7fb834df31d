/* Asks the topology for a rank's NICs and CPUs, and binds the calling thread. */
#include "ctrl/client/placement.h"

#include "ctrl/topology/place.h"
#include "dataplane/base/error.h"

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

gda_status placement_create(const gda_job_options *job, bool on_gpu,
                            const gda_comm_options *options, gda_comm **comm)
{
    gda_gpu_info gpu = {.struct_size = sizeof gpu};
    gda_comm_options placed = *options;
    struct topo_placement placement;
    struct topo_cpus before;

    /* The ordinal means nothing to the topology: *_VISIBLE_DEVICES renumbers the GPUs. */
    if (on_gpu)
        GDA_TRY(gda_gpu_query(options->gpu, &gpu));
    struct topo_request request = {on_gpu ? gpu.bus_id : NULL, job->local_rank, job->nics,
                                   job->topology};
    if (!topo_place(&request, &placement))
        return gda_fail(GDA_ERR_INVALID, "%s", placement.error);
    placed.nics = placement.nics;

    /* First, so that the engine's thread inherits the CPUs, and its memory is near them. */
    bool bound = bind_near(&placement.cpus, &before);
    gda_status status = gda_comm_create(&placed, comm);
    if (status != GDA_OK && bound)
        sched_setaffinity(0, sizeof before, before.set);
    return status;
}
