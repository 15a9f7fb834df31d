/* Lays out the collectives' staging, and launches their kernels. */
#include "dataplane/collectives/collectives.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "dataplane/engine/exports.h"

#define PAGE 4096

size_t gda_collectives_lay_out(struct gda_collectives *state)
{
    const struct gda_bootstrap *boot = state->boot;
    size_t first = GDA_CONSUMED_AT((size_t)boot->members, boot->channels, gda_endpoint_count(boot));

    state->limits = gda_policy_limits((struct gda_shape){
        .gpu = state->device->gpu >= 0,
        .ranks = (unsigned)boot->size,
        .teams = (unsigned)boot->teams,
        .members = (unsigned)boot->members,
        .fewest = (unsigned)boot->smallest_team,
        .fixed_blocks = boot->options.blocks,
        .largest = (unsigned)boot->largest_team,
        .radix = gda_radix_of(&boot->options),
        .forwards = boot->forwards,
    });
    const struct gda_limits *limits = &state->limits;
    struct gda_areas areas = gda_policy_areas(limits);
    size_t ll_at = first + GDA_LINE * (1 + limits->staged_blocks); /* behind the budget's words */
    unsigned ll_words = roundup(2 * (limits->packet_lead + limits->packet_units), GDA_LINE);
    size_t intra_at =
        8 *
        (ll_at + GDA_PACKET_BUFFER(limits->shape.members, limits->staged_blocks, 0, 0) * ll_words);

    state->large.common =
        (struct gda_common){.buffers_at = (uint32_t)ll_at, .buffer_words = ll_words};
    state->large.staging = (struct gda_staging){
        .intra_at = intra_at,
        .intra_bytes = areas.intra_block,
        .slot_bytes = GDA_SLOT_CHUNKS(limits->shape.members) * limits->chunk,
    };
    state->pipes = (gda_dev_pipes){
        .intra_bytes = limits->intra_ring,
        .inter_bytes = limits->inter_ring,
        .share_bits = limits->pipe_share_bits,
        .lacked_places = boot->lacked_places,
        .intra_at = intra_at + limits->staged_blocks * areas.intra_block,
    };
    state->pipes.states_at = (state->pipes.intra_at + areas.intra_pipes) / 8;
    state->list_at =
        state->pipes.states_at + (size_t)boot->size * limits->pipes * GDA_PIPE_STATE_WORDS;
    size_t work_queues = MIN(2 * (size_t)boot->size, GDA_MAX_TRANSFERS);
    return state->list_at + (GDA_MAX_TRANSFERS * sizeof(struct gda_listed) +
                             2 * work_queues * limits->pipes * sizeof(struct gda_work_queue)) /
                                8;
}

/* Where the engine cannot reach GPU memory, its calls to the GPU could wait behind a kernel. */
static gda_status open_inter_team_window(struct gda_collectives *state)
{
    gda_window_options options = {sizeof options,
                                  .flags = state->rma->stage_on_host ? GDA_WINDOW_HOST : 0};
    struct gda_areas areas = gda_policy_areas(&state->limits);
    gda_window *window = NULL;

    if (state->boot->teams == 1)
        return GDA_OK;
    state->pipes.inter_at = state->inter.pairs_at + areas.inter_pairs + areas.inter_counts;
    state->rooms_at = state->pipes.inter_at + areas.inter_pipes;
    if (state->boot->connected > state->boot->members)
        options.bytes = state->rooms_at + areas.inter_rooms;
    state->rma->windows->for_staging = true;
    GDA_TRY(gda_window_create(state->rma->comm, &options, &window));
    state->rma->windows->for_staging = false;
    if (!window->handle.mapped)
        return gda_fail(GDA_ERR_UNSUPPORTED, "a team could not map its collectives' staging");
    state->inter.window = state->pipes.net_window = window->handle;
    return GDA_OK;
}

static bool is_one_gpu(const struct gda_bootstrap *boot)
{
    const struct gda_peer_info *all = boot->peer_info;

    if (boot->near_count < boot->size)
        return false;
    for (int rank = 1; rank < boot->size; rank++)
        if (memcmp(all[0].uuid, all[rank].uuid, sizeof all->uuid) != 0)
            return false;
    return true;
}

/* Ranks that share a GPU run fewer blocks than have staging, so each can make longer steps. */
static void widen_staging(struct gda_collectives *state)
{
    struct gda_limits *limits = &state->limits;
    unsigned times = limits->shape.teams == 1 ? limits->staged_blocks / limits->blocks : 1;

    limits->chunk *= times;
    state->large.staging.intra_bytes *= times;
    state->large.staging.slot_bytes *= times;
}

gda_status gda_collectives_open(struct gda_collectives *state)
{
    struct gda_limits *limits = &state->limits;
    struct gda_share share, *shares = NULL;
    int count = 0;

    if (state->rma->stage_on_host)
        gda_policy_stage_on_host(limits, state->rma->on_sockets);
    gda_status status = gda_budget_share(state, &share);
    if (status == GDA_OK && state->boot->teams > 1)
        status = gda_inter_team_open(state);
    if (status == GDA_OK && state->boot->teams > 1 && !state->rma->stage_on_host)
        status = gda_exports_open(state->rma->engine, state->buffers);
    if (status == GDA_OK)
        status = gda_pinned_alloc(state->device->backend, PAGE, &state->activity,
                                  (void **)&state->large.common.activity);
    GDA_TRY(gda_bootstrap_gather_alike(state->boot, GDA_STEP_CREATE, status, &share, sizeof share,
                                       &shares, &count));
    for (int rank = 0; rank < count; rank++)
        gda_policy_lower(limits, shares[rank]);
    free(shares);
    widen_staging(state);
    state->budget.words = state->rma->handle.control +
                          GDA_COUNTERS_AT(state->large.common.buffers_at, limits->staged_blocks);
    gda_budget_join(state, share);
    /* Where no link lies between the ranks, a result that all read moves the fewest bytes. */
    limits->reads_results = !limits->shape.gpu || is_one_gpu(state->boot);

    state->large.common.comm = state->pipes.comm = state->rma->handle;
    state->small.common = state->packets.common = state->short_call.common = state->large.common;
    state->short_call.staging = state->large.staging;
    state->inter.large = state->large;
    state->pipes.blocks = MIN(limits->pipes, limits->resident);
    state->pipes.usual_blocks = MIN(limits->blocks, state->pipes.blocks);
    return open_inter_team_window(state);
}

void gda_collectives_close(struct gda_collectives *state)
{
    gda_budget_part(state);
    gda_trace_free(state->trace);
    gda_pinned_free(state->device->backend, &state->activity);
    gda_device_free(state->device, &state->tables);
    free(state->seats);
    free(state->premuls);
}

gda_status gda_launch_in_order(struct gda_collectives *state, unsigned kernel, unsigned blocks,
                               unsigned lanes, const void *args, void *stream)
{
    int outer;

    GDA_TRY(gda_fault_status(state->control));
    GDA_TRY(state->device->backend->enter(state->device->gpu, &outer));
    gda_status status = state->device->backend->queue_launch(
        state->device->queue, kernel, MIN(blocks, state->limits.resident), lanes, args, stream);
    state->device->backend->leave(outer);
    /* The peers are waiting for the threads that could not start. */
    if (status != GDA_OK && !state->limits.shape.gpu)
        gda_fault_raise_own(state->control, status, GDA_FUNC_NONE, gda_last_error());
    /* On a GPU the kernel is only queued, and a fault may well come from a later call. */
    return status != GDA_OK || state->limits.shape.gpu ? status : gda_fault_status(state->control);
}
