/* Turns a checked collective and its plan into a kernel's arguments. */
#include <sys/param.h>

#include "dataplane/collectives/call.h"

/* Above this size, a kernel can afford to tell the host that it has ended. */
#define REPORT_END_BYTES (UINT64_C(4) << 20)
static gda_status fill_common(struct gda_collectives *state, const struct gda_checked_call *call,
                              struct gda_common *common)
{
    const struct gda_collective *collective = call->collective;

    if (call->kind.reduces && collective->type >= GDA_FLOAT8_E4M3_FNUZ &&
        state->device->backend->lacks_fnuz)
        return gda_fail(GDA_ERR_UNSUPPORTED, "an NVIDIA GPU does not reduce the FNUZ types");
    common->func = (uint8_t)collective->func;
    common->type = (uint8_t)collective->type;
    GDA_TRY(gda_set_op(state, collective->op, common));
    common->signature = GDA_SIGNATURE(collective->func, collective->type, common->op,
                                      collective->root, (uint64_t)collective->count);
    common->send = call->send.start;
    common->recv = call->recv.start;
    common->reports_end = !state->limits.shape.gpu || state->limits.shape.teams > 1 ||
                          call->send.bytes + call->recv.bytes > REPORT_END_BYTES;
    common->comm.wait.timeout = state->rma->handle.wait.timeout;
    return GDA_OK;
}

/* To whom this rank sends in a collective of a single trip, and from whom it receives. */
struct trip {
    struct gda_member_range destinations, sources;
};

static inline struct trip single_trip(const struct gda_checked_call *call,
                                      const gda_dev_comm *handle)
{
    struct gda_member_range all = {0, (uint16_t)handle->members},
                            root = {(uint16_t)call->collective->root, 1};
    struct gda_member_range if_root = {0, root.first == handle->rank ? all.count : 0};

    switch (call->collective->func) {
    case GDA_FUNC_REDUCE: return (struct trip){root, if_root};
    case GDA_FUNC_BROADCAST: return (struct trip){if_root, root};
    default: return (struct trip){all, all};
    }
}

static void fill_one_shot(const struct gda_checked_call *call, const struct gda_plan *plan,
                          struct gda_one_shot_call *small)
{
    struct trip trip = single_trip(call, &small->common.comm);

    small->bytes = (uint32_t)call->bytes;
    small->send_stride = call->kind.sliced_send ? small->bytes : 0;
    small->recv_stride = call->kind.sliced_recv ? small->bytes : 0;
    small->lead = 1 + (small->common.op == GDA_PREMUL_SUM);
    small->width = small->lead + plan->units;
    small->reciprocal = ((1U << GDA_RECIPROCAL_BITS) + small->width - 1) / small->width;
    small->destinations = trip.destinations;
    small->sources = trip.sources;
    small->reduces = call->kind.reduces && small->sources.count;
}

/* What the short kernels reduce. Dividing by a power of two is multiplying by its inverse. */
static bool is_plain_sum(gda_type type, gda_op op, unsigned members)
{
    return (op == GDA_SUM || (op == GDA_AVG && powerof2(members))) &&
           (type == GDA_FLOAT32 || type == GDA_BFLOAT16 || type == GDA_FLOAT16);
}

static unsigned one_shot_kernel(const struct gda_limits *limits,
                                const struct gda_one_shot_call *small, const struct gda_plan *plan)
{
    const struct gda_common *common = &small->common;
    unsigned members = (unsigned)common->comm.members;
    bool short_sum =
        (!limits->shape.gpu || small->width * members <= plan->lanes) &&
        (common->func == GDA_FUNC_ALL_REDUCE || common->func == GDA_FUNC_REDUCE_SCATTER) &&
        common->op == GDA_SUM && is_plain_sum(common->type, GDA_SUM, members) &&
        ((uintptr_t)common->send | small->bytes) % 8 == 0;

    return !short_sum                     ? GDA_KERNEL_ONE_SHOT
           : common->type == GDA_FLOAT32  ? GDA_KERNEL_SUM_FLOAT32
           : common->type == GDA_BFLOAT16 ? GDA_KERNEL_SUM_BFLOAT16
                                          : GDA_KERNEL_SUM_FLOAT16;
}

static struct gda_trips trips_of(const struct gda_checked_call *call, const struct gda_plan *plan,
                                 const gda_dev_comm *handle)
{
    struct gda_member_range all = {0, (uint16_t)handle->members};
    bool two_trips = plan->two_trips, all_reduce = two_trips && call->kind.reduces;
    struct trip trip = all_reduce ? (struct trip){all, all} : single_trip(call, handle);
    uint32_t slice = (uint32_t)plan->slice;

    return (struct gda_trips){
        .bytes = slice,
        .total = two_trips ? (uint32_t)call->bytes : slice * all.count,
        .send_stride = two_trips || call->kind.sliced_send ? slice : 0,
        .recv_stride = two_trips || call->kind.sliced_recv ? slice : 0,
        .destinations = trip.destinations,
        .sources = trip.sources,
        .two_trips = two_trips,
        .reduces = call->kind.reduces && trip.sources.count,
    };
}

static void fill_packets(const struct gda_limits *limits, const struct gda_checked_call *call,
                         const struct gda_plan *plan, struct gda_packets_call *args)
{
    const struct gda_common *common = &args->common;

    args->trips = trips_of(call, plan, &common->comm);
    args->lead = limits->packet_lead;
    args->units = plan->units;
    args->width_bits = plan->width_bits;
    args->unit_bits = 31U - (unsigned)__builtin_clz(2 * plan->units - 1);
    args->aligned = ((uintptr_t)common->send | (uintptr_t)common->recv | call->bytes) % 8 == 0;
    args->receivers = (struct gda_member_range){0, 0};
    args->parts = args->trips.reduces;
    if (plan->two_trips) {
        args->receivers = common->func == GDA_FUNC_REDUCE
                              ? single_trip(call, &common->comm).destinations
                              : (struct gda_member_range){0, (uint16_t)common->comm.members};
        args->parts = MAX(MIN(plan->lanes >> args->unit_bits, args->receivers.count), 1);
    }
}

enum use {
    OWN_USE,
    PEERS_USE,
};

static struct gda_peer_pointers peer_pointers(const struct gda_collectives *state,
                                              const struct gda_operand *buffer, enum use use)
{
    if (use == OWN_USE || !buffer->bytes || state->boot->members == 1)
        return (struct gda_peer_pointers){.offset = (uintptr_t)buffer->start};
    return buffer->mapping.pointers;
}

/* The end of a kernel releases only what is on the GPU. */
static bool needs_release(struct gda_peer_pointers pointers, const struct gda_operand *buffer)
{
    return pointers.views && !buffer->mapping.on_gpu;
}

/* In place, a broadcast's root receives nothing. */
static void fill_short(const struct gda_collectives *state, const struct gda_checked_call *call,
                       const struct gda_plan *plan, struct gda_short_call *args)
{
    struct gda_common *common = &args->common;
    struct gda_peer_pointers staged = {0};
    bool sums = call->kind.reduces;

    args->trips = trips_of(call, plan, &common->comm);
    args->share = (uint32_t)GDA_SHARE_OF(plan->slice, plan->blocks);
    args->chunk = plan->chunk;
    args->width_bits = plan->width_bits;
    args->factor = common->op == GDA_AVG ? 1 / (float)common->comm.members : 1;
    args->receives = call->recv.bytes && (sums || common->send != common->recv);
    args->reads_results = plan->reads_results;
    args->aligned = ((uintptr_t)common->send | (uintptr_t)common->recv) % 16 == 0;
    args->stages_own_input = sums && (uintptr_t)common->send % 16;
    args->stages_own_output = sums && (uintptr_t)common->recv % 16;
    args->count = call->collective->count;
    args->send = args->stages_own_input ? staged : peer_pointers(state, &call->send, PEERS_USE);
    args->recv = !plan->two_trips || !args->receives ? peer_pointers(state, &call->recv, OWN_USE)
                 : args->stages_own_output           ? staged
                                                     : peer_pointers(state, &call->recv, PEERS_USE);
    common->skips_release =
        !needs_release(args->send, &call->send) && !needs_release(args->recv, &call->recv);
}

static struct gda_owners owners_but(uint64_t share, int members, int except)
{
    return (struct gda_owners){GDA_SHARE_OF(share, (uint64_t)(members - (except >= 0))), except};
}

/* A broadcast's root has the most to write already, so it owns no slice. Nor does a reduce's root
 * that has to copy the whole input and output. Between two ranks it owns all, and copies nothing.
 */
static void fill_pipeline(const struct gda_checked_call *call, const struct gda_plan *plan,
                          struct gda_large_call *large)
{
    int members = large->common.comm.members;
    bool sliced = call->kind.sliced_send || call->kind.sliced_recv;

    large->slice = call->bytes;
    large->share = GDA_SHARE_OF(call->bytes, plan->blocks);
    large->owners =
        sliced ? (struct gda_owners){call->bytes, -1}
               : owners_but(large->share, members, members > 1 ? large->broadcast_root : -1);
    large->staged_owners =
        large->reduce_root >= 0 && members > 1
            ? owners_but(large->share, members,
                         members == 2 ? 1 - large->reduce_root : large->reduce_root)
            : large->owners;
    uint64_t longest = sliced ? large->share : large->staged_owners.slice;
    large->chunks = (uint32_t)MAX(howmany(longest, plan->chunk), 1);
    large->reads_results = plan->reads_results;
    large->returns_results = plan->returns_results;
    large->results_at = plan->inputs * plan->chunk;
    large->input_stride = plan->inputs > 1 ? plan->chunk : 0;
    large->result_stride = plan->results > 1 ? plan->chunk : 0;
}

static void fill_large(const struct gda_collectives *state, const struct gda_checked_call *call,
                       const struct gda_plan *plan, struct gda_large_call *large)
{
    enum gda_func func = call->collective->func;
    int root = call->collective->root;
    bool one_team = state->limits.shape.teams == 1;
    bool peers_write = func == GDA_FUNC_ALL_REDUCE || func == GDA_FUNC_ALL_GATHER ||
                       func == GDA_FUNC_REDUCE ||
                       (func == GDA_FUNC_BROADCAST && root != state->boot->rank);
    const gda_parts *parts = call->parts;

    large->broadcast_root = func == GDA_FUNC_BROADCAST ? root : -1;
    large->reduce_root = func == GDA_FUNC_REDUCE ? root : -1;
    large->count = call->collective->count;
    large->total =
        call->bytes *
        (call->kind.sliced_send || call->kind.sliced_recv ? (uint64_t)state->boot->size : 1);
    large->slice = plan->slice;
    large->chunk = plan->chunk;
    large->send =
        peer_pointers(state, &call->send, func == GDA_FUNC_ALL_GATHER ? OWN_USE : PEERS_USE);
    large->recv = peer_pointers(state, &call->recv, peers_write ? PEERS_USE : OWN_USE);
    /* A barrier must also publish what was written to other memory. */
    large->common.skips_release = func != GDA_FUNC_BARRIER && one_team &&
                                  !needs_release(large->send, &call->send) &&
                                  !needs_release(large->recv, &call->recv);
    if (one_team)
        fill_pipeline(call, plan, large);
    if (func == GDA_FUNC_ALL_TO_ALL_V)
        large->varying = (struct gda_varying){parts->send_counts,
                                              parts->send_offsets,
                                              parts->recv_counts,
                                              parts->recv_offsets,
                                              parts->send_capacity,
                                              parts->recv_capacity,
                                              parts->flags & GDA_LEARN_COUNTS,
                                              parts->flags & GDA_PACK_OFFSETS};
}

/* An all-to-all uses the schedule only to compare signatures. */
static void fill_inter(const struct gda_collectives *state, const struct gda_checked_call *call,
                       const struct gda_plan *plan, struct gda_inter_call *inter)
{
    const struct gda_collective *collective = call->collective;
    struct gda_inter_request request = {
        .func = collective->func,
        .bytes = plan->kernel == GDA_KERNEL_PAIRWISE ? 0 : call->bytes,
        .self = inter->seat,
        .root = state->seats[collective->root],
        .scales = inter->common.op == GDA_PREMUL_SUM,
        .averages = inter->common.op == GDA_AVG,
        .type = collective->type,
        .reaches_windows = !state->rma->stage_on_host,
    };

    fill_large(state, call, plan, &inter->large);
    inter->schedule = gda_schedule_of(&state->limits, &request);
    /* The team reads a rail's share from wherever the network has put it. */
    struct gda_peer_pointers output = peer_pointers(state, &call->recv, PEERS_USE);
    inter->output = inter->schedule.uses_outputs && (output.views || output.offset)
                        ? gda_net_address(state, call->recv.start, call->recv.bytes,
                                          state->neighbours, state->neighbour_count)
                        : 0;
    inter->large.recv = inter->output ? output : (struct gda_peer_pointers){0};
    if (inter->schedule.batch > 1)
        inter->large.send = (struct gda_peer_pointers){0};
}

gda_status gda_call_prepare(struct gda_collectives *state, const struct gda_checked_call *call,
                            struct gda_prepared *prepared)
{
    const struct gda_collective *collective = call->collective;
    struct gda_plan plan = gda_plan_of(&state->limits, collective->func, call->bytes);

    if (plan.kernel == GDA_KERNEL_SHORT && call->kind.reduces &&
        !is_plain_sum(collective->type, collective->op, state->limits.shape.members))
        plan = gda_plan_large(&state->limits, collective->func, call->bytes);
    struct gda_common *common = plan.kernel == GDA_KERNEL_ONE_SHOT  ? &state->small.common
                                : plan.kernel == GDA_KERNEL_PACKETS ? &state->packets.common
                                : plan.kernel == GDA_KERNEL_SHORT   ? &state->short_call.common
                                : state->limits.shape.teams > 1     ? &state->inter.common
                                                                    : &state->large.common;

    GDA_TRY(fill_common(state, call, common));
    common->budget = gda_budget_of(state, plan.blocks);
    if (plan.kernel == GDA_KERNEL_ONE_SHOT) {
        fill_one_shot(call, &plan, &state->small);
        plan.kernel = one_shot_kernel(&state->limits, &state->small, &plan);
        *prepared = (struct gda_prepared){plan, &state->small, sizeof state->small};
    } else if (plan.kernel == GDA_KERNEL_PACKETS) {
        fill_packets(&state->limits, call, &plan, &state->packets);
        *prepared = (struct gda_prepared){plan, &state->packets, sizeof state->packets};
    } else if (plan.kernel == GDA_KERNEL_SHORT) {
        fill_short(state, call, &plan, &state->short_call);
        *prepared = (struct gda_prepared){plan, &state->short_call, sizeof state->short_call};
    } else if (state->limits.shape.teams > 1) {
        fill_inter(state, call, &plan, &state->inter);
        *prepared = (struct gda_prepared){plan, &state->inter, sizeof state->inter};
    } else {
        fill_large(state, call, &plan, &state->large);
        *prepared = (struct gda_prepared){plan, &state->large, sizeof state->large};
    }
    gda_note_call(state, common, plan.kernel, call->bytes);
    return GDA_OK;
}
