#include <gdactl/ctrl.h>

#include "ctrl/job/exchange.h"
#include "ctrl/job/placement.h"
#include "ctrl/job/settings.h"
#include "dataplane/os/os.h"

static gda_status resolve(const gda_job_options *given, gda_job_options *job)
{
    if (given)
        GDA_TRY(gda_options_copy(job, sizeof *job, given, "gda_job_options"));
    GDA_TRY(settings_from_environment(job));
    job->size += !job->size;
    if (job->size > GDA_MAX_RANKS || job->rank < 0 || job->rank >= job->size || job->local_rank < 0)
        return gda_fail(GDA_ERR_INVALID, "there is no rank %d (local rank %d) in a job of %d",
                        job->rank, job->local_rank, job->size);
    if (job->size > 1 && !(job->address && (job->address[0] == '/' || job->address[0] == '@')))
        return gda_fail(GDA_ERR_INVALID,
                        "the job's address is '%s'; give a Unix socket, as /path or @name",
                        job->address ? job->address : "");
    return GDA_OK;
}

gda_status gda_job_join(const gda_job_options *given, gda_comm **comm)
{
    gda_job_options job = {0};
    gda_exchange exchange = {.struct_size = sizeof exchange};

    GDA_TRY(resolve(given, &job));
    int gpus = job.memory == GDA_MEMORY_HOST ? 0 : gda_gpu_count();
    gda_comm_options options = {
        .struct_size = sizeof options,
        .rank = job.rank,
        .size = job.size,
        .exchange = &exchange,
        .memory = job.memory,
        .gpu = job.gpu ? *job.gpu : job.local_rank % (gpus ? gpus : 1),
        .paths = job.paths,
        .channels = job.channels,
        .blocks = job.blocks,
        .timeout = job.timeout ? job.timeout : GDA_DEFAULT_DEADLINE,
    };

    if (job.size > 1)
        GDA_TRY(exchange_open(job.address, job.rank, job.size, options.timeout, &exchange));
    gda_status status = placement_create(&job, gpus > 0, &options, comm);
    if (status != GDA_OK && exchange.release)
        exchange.release(exchange.context);
    return status;
}

gda_status gda_job_leave(gda_comm *comm)
{
    return gda_comm_destroy(comm);
}
