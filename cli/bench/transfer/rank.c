/* One rank of `gdactl bench transfer`. The job only brings the two agents together. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "cli/bench/transfer/transfer.h"
#include "dataplane/base/system.h"

#define USUAL_PAGES 4096
#define USUAL_BYTES (UINT64_C(64) << 20)

struct transfer_end {
    uint64_t pool;
    unsigned char blob[GDA_AGENT_BLOB];
};

struct transfer_run {
    const struct transfer_config *config;
    gda_comm *comm;
    int rank, gpu;
    struct gda_runtime runtime;
    void *stream;
    gda_agent *agent;
    gda_peer_id peer;
    struct transfer_end ends[2];
    struct gda_block pool;
    char *image, *found; /* on the host: what a source holds, and room to check a target */
    uint32_t *order[2];  /* of each rank's pages; requests take the first half */
    gda_agent_span *spans[2];
    struct transfer_report report;
    uint64_t wrong;
};

static uint64_t pages_of(const struct transfer_config *config, uint64_t size)
{
    return config->pages ? config->pages : MIN(USUAL_PAGES, MAX(USUAL_BYTES / size, 1));
}

/* The pages that a pool is cut into. */
static uint64_t slots_of(const struct transfer_config *config, uint64_t size)
{
    return 2 * config->depth * pages_of(config, size);
}

static uint64_t next_random(uint64_t *state)
{
    *state = *state * UINT64_C(6364136223846793005) + 1;
    return *state ^ *state >> 32;
}

static gda_status allocate(struct transfer_run *run)
{
    const struct bench_config *config = &run->config->bench;
    size_t bytes = 0, slots = slots_of(run->config, config->first);
    struct bench_sweep sweep = {.size = config->first};

    do
        bytes = MAX(bytes, (slots_of(run->config, sweep.size) * sweep.size + 4095) / 4096 * 4096);
    while (bench_sweep_on(config, &sweep));
    if (6 * bytes > gda_available_memory())
        return GDA_FAIL(GDA_ERR_NO_MEMORY,
                        "pools of %zu MiB need more host memory than there is; lower -e, --pages "
                        "or --depth",
                        bytes >> 20);
    if (run->gpu >= 0)
        GDA_TRY(run->runtime.alloc(bytes, &run->pool));
    else
        run->pool = (struct gda_block){aligned_alloc(4096, bytes), bytes, -1};
    run->image = malloc(bytes);
    run->found = calloc(1, bytes);
    for (int rank = 0; rank < 2; rank++) {
        run->order[rank] = calloc(slots, sizeof **run->order);
        run->spans[rank] = calloc(slots, sizeof **run->spans);
        if (!run->order[rank] || !run->spans[rank] || !run->pool.base || !run->image || !run->found)
            return gda_out_of_memory();
    }
    for (uint64_t state = 1, i = 0; i < bytes / 8; i++)
        ((uint64_t *)run->image)[i] = next_random(&state) | UINT64_C(0x0101010101010101);
    return gda_private_copy(run->comm, run->pool.base, run->image, bytes);
}

static gda_status start_agent(struct transfer_run *run, const gda_job_options *job)
{
    int hosts[2], host = gda_private_shape(run->comm).lowest_on_host;
    struct transfer_end own = {.pool = (uintptr_t)run->pool.base};

    GDA_TRY(gda_comm_share(run->comm, &host, sizeof host, hosts));
    gda_agent_options options = {
        sizeof options,
        run->rank ? "rank 1" : "rank 0",
        .paths = job->paths,
        .timeout = job->timeout,
        .nics = *gda_comm_nics(run->comm) ? gda_comm_nics(run->comm) : NULL,
        .interface = job->interface || hosts[0] != hosts[1] ? job->interface : "lo",
        .gid = job->gid,
        .traffic_class = job->traffic_class,
        .service_level = job->service_level,
    };
    /* Where Yama is on, this lets the other rank, which has the same parent, copy. */
    prctl(PR_SET_PTRACER, getppid());
    GDA_TRY(gda_agent_create(&options, &run->agent));
    GDA_TRY(gda_agent_register(run->agent, run->pool.base, run->pool.bytes, run->gpu,
                               GDA_PEERS_READ | GDA_PEERS_WRITE));
    gda_agent_export(run->agent, own.blob);
    return gda_comm_share(run->comm, &own, sizeof own, run->ends);
}

static gda_status read_first_byte(struct transfer_run *run)
{
    gda_agent_span local = {run->ends[0].pool, 1}, remote = {run->ends[1].pool, 1};
    gda_agent_request *request = NULL;
    uint64_t began = gda_now();

    GDA_TRY(gda_agent_import(run->agent, run->ends[1].blob, GDA_AGENT_BLOB, &run->peer));
    GDA_TRY(gda_agent_prepare(run->agent, run->peer, GDA_AGENT_READ,
                              &(gda_agent_list){&local, .count = 1},
                              &(gda_agent_list){&remote, .count = 1}, &request));
    GDA_TRY(gda_agent_post(request, NULL, 0));
    GDA_TRY(gda_agent_wait(request, GDA_FOREVER));
    run->report.first_byte = (double)(gda_now() - began) / GDA_SECOND;
    return gda_agent_query(run->agent, run->peer, &run->report.peer);
}

static void scatter(struct transfer_run *run, uint64_t size)
{
    uint64_t state = size;

    for (int rank = 0; rank < 2; rank++) {
        for (uint32_t i = 0; i < slots_of(run->config, size); i++) {
            uint32_t other = (uint32_t)(next_random(&state) % (i + 1));
            run->order[rank][i] = run->order[rank][other];
            run->order[rank][other] = i;
            run->spans[rank][i] = (gda_agent_span){run->ends[rank].pool + i * size, size};
        }
    }
}

/* Each request is posted again as soon as it has ended. */
static gda_status post_rounds(const struct transfer_config *config, gda_agent_request **requests,
                              uint64_t rounds)
{
    uint64_t depth = config->depth;

    for (uint64_t i = 0; i < depth * (rounds + 1); i++) {
        if (i >= depth)
            GDA_TRY(gda_agent_wait(requests[i % depth], GDA_FOREVER));
        if (i < depth * rounds)
            GDA_TRY(gda_agent_post(requests[i % depth], config->notifies ? "" : NULL, 0));
    }
    return GDA_OK;
}

static gda_status time_requests(const struct transfer_run *run, unsigned way,
                                struct transfer_row *row)
{
    uint64_t depth = run->config->depth, iters = run->config->bench.iters;
    gda_agent_request *requests[TRANSFER_MOST_DEPTH] = {0};

    for (uint64_t i = 0; i < depth; i++) {
        gda_agent_list lists[2];
        for (int rank = 0; rank < 2; rank++)
            lists[rank] = (gda_agent_list){run->spans[rank], slots_of(run->config, row->size),
                                           run->order[rank] + i * row->pages, row->pages};
        GDA_TRY(gda_agent_prepare(run->agent, run->peer, way, lists, lists + 1, &requests[i]));
    }
    GDA_TRY(post_rounds(run->config, requests, 1));
    uint64_t began = gda_now();
    GDA_TRY(post_rounds(run->config, requests, iters));
    row->seconds[way] = (double)(gda_now() - began) / GDA_SECOND / (double)(depth * iters);
    for (uint64_t i = 0; i < depth; i++)
        gda_agent_release(requests[i]);
    return GDA_OK;
}

static gda_status take_notifications(const struct transfer_run *run)
{
    gda_agent_event *event = NULL;
    gda_status status = GDA_OK;

    for (uint64_t left = run->config->depth * (run->config->bench.iters + 1);
         left && status == GDA_OK; gda_agent_event_free(event)) {
        GDA_TRY(gda_agent_next_event(run->agent, GDA_FOREVER, &event));
        left -= event->kind == GDA_EVENT_NOTIFIED;
        if (event->kind == GDA_EVENT_LEFT || event->kind == GDA_EVENT_FAILED)
            status = gda_fail(GDA_ERR_ABORTED, "rank 0 has failed: %s", event->cause);
    }
    return status;
}

/* Also counts the pages that no request names, unless they are still zero. */
static gda_status count_wrong(const struct transfer_run *run, uint64_t size, uint64_t *wrong)
{
    uint64_t slots = slots_of(run->config, size);

    GDA_TRY(gda_private_copy(run->comm, run->found, run->pool.base, slots * size));
    for (uint64_t i = 0; i < slots; i++) {
        const char *page = run->found + run->order[run->rank][i] * size;
        *wrong += i < slots / 2
                      ? memcmp(page, run->image + run->order[!run->rank][i] * size, size) != 0
                      : *page || memcmp(page, page + 1, size - 1) != 0;
    }
    return GDA_OK;
}

static gda_status measure(struct transfer_run *run, unsigned way, struct transfer_row *row)
{
    bool receives = run->rank == (way == GDA_AGENT_WRITE);
    size_t bytes = slots_of(run->config, row->size) * row->size;
    uint64_t wrong = 0, both[2];

    memset(run->found, 0, bytes);
    GDA_TRY(gda_private_copy(run->comm, run->pool.base, receives ? run->found : run->image, bytes));
    GDA_TRY(gda_comm_share(run->comm, NULL, 0, NULL));
    if (run->rank == 0)
        GDA_TRY(time_requests(run, way, row));
    else if (run->config->notifies)
        GDA_TRY(take_notifications(run));
    GDA_TRY(gda_comm_share(run->comm, NULL, 0, NULL));
    if (receives)
        GDA_TRY(count_wrong(run, row->size, &wrong));
    GDA_TRY(gda_comm_share(run->comm, &wrong, sizeof wrong, both));
    row->wrong += both[0] + both[1];
    return GDA_OK;
}

/* The faster way on each: a CPU's memcpy for each page, and a GPU's copy of one range. */
static gda_status time_copy(const struct transfer_run *run, struct transfer_row *row)
{
    uint64_t depth = run->config->depth, iters = run->config->bench.iters, began = 0;
    size_t bytes = row->size * row->pages;

    for (uint64_t i = 0; i < depth * (iters + 1); i++) {
        char *range = run->pool.base + i % depth * 2 * bytes;
        if (i == depth) {
            GDA_TRY(gda_comm_sync(run->comm, run->stream));
            began = gda_now();
        }
        if (run->gpu >= 0)
            GDA_TRY(run->runtime.stream_copy(range, range + bytes, bytes, run->stream));
        for (uint64_t page = i % depth * row->pages, end = page + row->pages;
             run->gpu < 0 && page < end; page++)
            memcpy(run->pool.base + run->order[0][page] * row->size,
                   run->image + run->order[1][page] * row->size, row->size);
    }
    GDA_TRY(gda_comm_sync(run->comm, run->stream));
    row->copy_seconds = (double)(gda_now() - began) / GDA_SECOND / (double)(depth * iters);
    return GDA_OK;
}

static gda_status sweep_sizes(struct transfer_run *run, const gda_job_options *job)
{
    struct bench_sweep sweep = {.size = run->config->bench.first};

    if (gda_comm_size(run->comm) != 2)
        return gda_fail(GDA_ERR_INVALID, "transfer takes 2 ranks, and the job has %d",
                        gda_comm_size(run->comm));
    GDA_TRY(gda_private_set_device(run->comm));
    GDA_TRY(run->runtime.stream_open(&run->stream));
    GDA_TRY(allocate(run));
    GDA_TRY(start_agent(run, job));
    if (run->rank == 0) {
        GDA_TRY(read_first_byte(run));
        transfer_report_open(&run->report);
    }
    do {
        struct transfer_row row = {sweep.size, .pages = pages_of(run->config, sweep.size)};
        scatter(run, row.size);
        GDA_TRY(measure(run, GDA_AGENT_WRITE, &row));
        GDA_TRY(measure(run, GDA_AGENT_READ, &row));
        run->wrong += row.wrong;
        if (run->rank == 0) {
            GDA_TRY(time_copy(run, &row));
            transfer_report_row(&run->report, &row);
        }
    } while (bench_sweep_on(&run->config->bench, &sweep));
    if (run->rank == 0) {
        GDA_TRY(gda_agent_query(run->agent, run->peer, &run->report.peer));
        gda_agent_disconnect(run->agent, run->peer);
    }
    return gda_comm_share(run->comm, NULL, 0, NULL);
}

static void release(struct transfer_run *run)
{
    gda_agent_destroy(run->agent);
    if (run->gpu < 0)
        free(run->pool.base);
    else if (run->pool.base)
        run->runtime.free(&run->pool);
    if (run->stream)
        run->runtime.stream_close(run->stream);
    for (int rank = 0; rank < 2; rank++) {
        free(run->order[rank]);
        free(run->spans[rank]);
    }
    free(run->image);
    free(run->found);
}

gda_status transfer_run_rank(const struct bench_config *config, const gda_job_options *job,
                             bool *joined)
{
    struct transfer_run run = {.config = (const struct transfer_config *)config};
    char why[GDA_ERROR_TEXT];

    GDA_TRY(gda_job_join(job, &run.comm));
    *joined = true;
    run.rank = gda_comm_rank(run.comm);
    run.gpu = run.config->on_host == (uint64_t)run.rank ? -1 : gda_comm_gpu(run.comm);
    run.runtime = gda_private_runtime(run.comm);
    run.report = (struct transfer_report){run.config, .peer.struct_size = sizeof run.report.peer,
                                          .on_gpu = run.gpu >= 0};

    gda_status status = sweep_sizes(&run, job);
    gda_status printed = run.rank ? GDA_OK : transfer_report_close(&run.report, status == GDA_OK);
    status = status == GDA_OK ? printed : status;
    snprintf(why, sizeof why, "%s", gda_last_error());
    if (status != GDA_OK)
        gda_comm_abort(run.comm, why);
    release(&run);
    gda_status left = gda_job_leave(run.comm);
    if (status != GDA_OK)
        return gda_fail(status, "%s", why);
    return run.wrong ? gda_fail(GDA_ERR_MISMATCH, "wrong pages: %" PRIu64, run.wrong) : left;
}
