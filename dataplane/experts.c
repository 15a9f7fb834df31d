/* The calls of <gdactl/experts.h>: lays out the window, checks arguments and launches. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include <gdactl/experts.h>

#include "dataplane/base/options.h"
#include "dataplane/grid.h"

_Static_assert(GDA_MAX_EXPERTS <= GDA_MAX_BUCKETS && GDA_MAX_TOP_K <= GDA_COMBINE_ENTRIES,
               "shared memory must hold them");

#define MAX_INDEX (UINT64_C(1) << 30) /* kernels count rows, vectors and entries in 32 bits */
#define LINE 128
/* A GPU's dispatch with fewer bytes gains less by an offer than its second round of flags costs. */
#define LEAST_OFFERED_BYTES (UINT64_C(4) << 20)

struct gda_experts {
    gda_comm *comm;
    gda_window *window; /* which owns this */
    struct gda_experts_shape shape;
    unsigned blocks;
    unsigned pending; /* the kernel of the call that has only sent, or 0 */
    union {
        struct gda_dispatch_call dispatch;
        struct gda_combine_call combine;
    } call;
};

static gda_status check_options(const gda_comm *comm, const gda_experts_options *options)
{
    uint64_t ranks = (uint64_t)comm->boot.size, local = howmany(options->experts, ranks);
    uint64_t tokens = options->max_tokens, top_k = options->top_k;

    if (!options->experts || local * ranks > GDA_MAX_EXPERTS)
        return gda_fail(GDA_ERR_INVALID,
                        "experts is %u; rounded up to the ranks, it must be from 1 to %d",
                        options->experts, GDA_MAX_EXPERTS);
    if (!top_k || top_k > GDA_MAX_TOP_K)
        return gda_fail(GDA_ERR_INVALID, "top_k is %u, and must be from 1 to %d", options->top_k,
                        GDA_MAX_TOP_K);
    if (!options->hidden || options->hidden % GDA_SCALE_VALUES || options->hidden > 1U << 20)
        return gda_fail(GDA_ERR_INVALID,
                        "hidden is %u, and must be a multiple of 128, up to 1048576",
                        options->hidden);
    if (!tokens || tokens * options->hidden / 8 > MAX_INDEX ||
        tokens * ranks * MAX(local, top_k) > MAX_INDEX)
        return gda_fail(GDA_ERR_INVALID, "max_tokens is %u, which is 0 or too many",
                        options->max_tokens);
    if ((unsigned)options->layout > GDA_ROWS_BY_RANK)
        return gda_fail(GDA_ERR_INVALID, "%d is not a layout of rows", (int)options->layout);
    if (options->alignment > (options->layout == GDA_ROWS_PACKED ? 65536 : 1))
        return gda_fail(GDA_ERR_INVALID, "alignment is for GDA_ROWS_PACKED, and at most 65536");
    if (options->forwards && options->mask_timeout)
        return gda_fail(GDA_ERR_INVALID, "forwards does not go with mask_timeout, since a rank "
                                         "that fails would take others' tokens with it");
    for (int rank = 0; rank < comm->boot.size; rank++)
        if (gda_comm_path(comm, rank) == GDA_PATH_NONE)
            return gda_fail(GDA_ERR_UNREACHABLE, "rank %d is not a peer", rank);
    return GDA_OK;
}

static gda_status agree_on_options(gda_comm *comm, gda_status mine,
                                   const gda_experts_options *options)
{
    static const char *const names[] = {"experts",      "top_k",     "hidden",   "max_tokens",
                                        "layout",       "alignment", "forwards", "zero_copy",
                                        "mask_timeout", "blocks"};
    uint64_t own[] = {options->experts,    options->top_k,     options->hidden,
                      options->max_tokens, options->layout,    MAX(options->alignment, 1),
                      options->forwards,   options->zero_copy, options->mask_timeout,
                      options->blocks};
    size_t count = sizeof own / sizeof *own;
    uint64_t *all = NULL;

    gda_status status =
        gda_bootstrap_gather(&comm->boot, GDA_STEP_WINDOW, mine, own, sizeof own, &all);
    for (size_t i = count; status == GDA_OK && i < count * (size_t)comm->boot.size; i++)
        if (all[i] != all[i % count])
            status = gda_fail(GDA_ERR_MISMATCH, "ranks 0 and %zu disagree on %s", i / count,
                              names[i % count]);
    free(all);
    return status;
}

static uint64_t take(uint64_t *used, uint64_t bytes)
{
    uint64_t at = *used;

    *used += roundup(bytes, LINE);
    return at;
}

/* Outboxes from one team that a member of another may hold. */
static uint32_t copies_from_team(const struct gda_bootstrap *boot)
{
    return (uint32_t)howmany(boot->largest_team, boot->smallest_team);
}

/* Returns the window's bytes. */
static uint64_t lay_out(const gda_comm *comm, const gda_experts_options *options,
                        struct gda_experts_shape *shape)
{
    uint64_t ranks = (uint64_t)comm->boot.size, row = 2 * (uint64_t)shape->hidden;
    uint64_t entries = (uint64_t)shape->max_tokens * shape->top_k, used = 0;
    uint64_t weights = sizeof(float) * (shape->by_rank ? shape->top_k : 1);
    uint64_t staged = shape->all_mapped ? 0 : ranks * shape->pair_rows;
    uint64_t copies = shape->all_mapped ? 0
                      : shape->forwards ? (uint64_t)comm->boot.teams * copies_from_team(&comm->boot)
                                        : ranks;

    take(&used, sizeof(struct gda_outbox_head) + sizeof(uint32_t) * (shape->buckets + 1));
    shape->order_at = take(&used, entries * sizeof(uint32_t));
    shape->choices_at = take(&used, entries * sizeof(struct gda_choice));
    shape->rows_at = take(&used, shape->max_tokens * row);
    shape->outbox_bytes = used;

    used = 0;
    take(&used, ranks * sizeof(uint64_t));
    shape->flags_bytes = shape->flagged ? GDA_BARRIERS * ranks * sizeof(uint64_t) : 0;
    shape->flags_at = take(&used, 2 * shape->flags_bytes);
    shape->offers_at = take(&used, shape->flagged ? ranks * sizeof(struct gda_offer) : 0);
    shape->firsts_at = take(&used, shape->buckets * sizeof(uint32_t));
    shape->landed_weights_at = take(&used, shape->landing_rows * weights);
    shape->landed_at = take(&used, shape->landing_rows * row);
    shape->outboxes_at = take(&used, (1 + copies) * shape->outbox_bytes);
    shape->half_bytes = used;

    if (options->zero_copy && options->layout == GDA_ROWS_BY_EXPERT)
        shape->buffer_rows = shape->buckets * shape->max_tokens;
    else if (options->zero_copy)
        shape->buffer_rows =
            (uint32_t)ranks * shape->pair_rows + shape->rank_buckets * (shape->alignment - 1);
    used = 0;
    take(&used, sizeof(struct gda_experts_state));
    shape->routes_at = take(&used, ranks * sizeof(struct gda_route));
    shape->halves_at = take(&used, 2 * shape->half_bytes);
    shape->staged_weights_at = take(&used, staged * weights);
    shape->staged_at = take(&used, staged * row);
    shape->buffer_at = take(&used, shape->buffer_rows * row);
    return used;
}

static struct gda_experts_shape shape_of(const gda_comm *comm, const gda_experts_options *options,
                                         bool mapped)
{
    uint32_t ranks = (uint32_t)comm->boot.size;
    struct gda_experts_shape shape = {
        .experts = options->experts,
        .rank_experts = howmany(options->experts, ranks),
        .top_k = options->top_k,
        .hidden = options->hidden,
        .max_tokens = options->max_tokens,
        .alignment = options->layout == GDA_ROWS_BY_EXPERT ? 0 : MAX(options->alignment, 1),
        .by_rank = options->layout == GDA_ROWS_BY_RANK,
        .forwards = options->forwards && mapped && comm->boot.teams > 1,
        .all_mapped = mapped && comm->boot.teams == 1,
        /* Deadlines must not overflow. */
        .mask_timeout = MIN(options->mask_timeout, UINT64_C(1) << 60),
    };

    shape.flagged = shape.all_mapped && !shape.mask_timeout;
    shape.per_rank = gda_divisor_of(ranks);
    shape.per_token = gda_divisor_of(shape.top_k);
    shape.per_group = gda_divisor_of(shape.hidden / GDA_SCALE_VALUES);
    shape.per_bucket = gda_divisor_of(shape.by_rank ? shape.rank_experts : 1);
    shape.rank_buckets = shape.by_rank ? 1 : shape.rank_experts;
    shape.buckets = ranks * shape.rank_buckets;
    shape.pair_rows = shape.max_tokens * MIN(shape.top_k, shape.rank_buckets);
    shape.landing_rows = shape.mask_timeout ? ranks * shape.pair_rows
                                            : shape.max_tokens * MIN(shape.top_k, shape.buckets);
    return shape;
}

/* The rank that holds the outbox of `source` for `reader`, and that outbox's number there. */
static int holder_of(const gda_experts *experts, int source, int reader, uint32_t *copy)
{
    const struct gda_bootstrap *boot = &experts->comm->boot;
    const struct gda_seat *seats = experts->comm->collectives.seats; /* with several teams */
    int team = boot->team_of[reader], holder = reader;
    uint32_t members = 0;

    *copy = 0;
    if (source == reader || (boot->team_of[source] == team && experts->window->handle.mapped))
        return source;
    *copy = 1 + (uint32_t)source;
    if (!experts->shape.forwards)
        return reader;
    for (int rank = 0; rank < boot->size; rank++)
        members += boot->team_of[rank] == team;
    members = MAX(members, 1);
    /* The member with the source's number is on its rail. */
    for (int rank = 0; rank < boot->size; rank++)
        if (boot->team_of[rank] == team && seats[rank].member == seats[source].member % members)
            holder = rank;
    *copy = 1 + (uint32_t)boot->team_of[source] * copies_from_team(boot) +
            seats[source].member / members;
    return holder;
}

static gda_status launch(gda_experts *experts, unsigned kernel, const void *args, void *stream)
{
    struct gda_collectives *state = &experts->comm->collectives;
    unsigned blocks = kernel == GDA_KERNEL_EXPERTS_CONTROL ? 1 : experts->blocks;

    GDA_TRY(gda_control_check_resumed(state->control));
    if (kernel != GDA_KERNEL_EXPERTS_CONTROL)
        experts->call.dispatch.grid = gda_grid_of(experts->comm, blocks); /* a combine's too */
    return gda_launch_in_order(state, kernel, blocks, state->limits.lanes, args, stream);
}

static gda_status open_routes(gda_experts *experts)
{
    gda_comm *comm = experts->comm;
    const struct gda_backend *backend = comm->device.backend;
    int self = comm->boot.rank, outer = -1;

    GDA_TRY(gda_comm_handle(comm, &experts->shape.comm));
    struct gda_route *routes = calloc((size_t)comm->boot.size, sizeof *routes);
    if (!routes)
        return gda_out_of_memory();
    for (int peer = 0; peer < comm->boot.size; peer++) {
        routes[peer].holder = holder_of(experts, peer, self, &routes[peer].copy);
        int relay = holder_of(experts, self, peer, &routes[peer].relay_copy);
        routes[peer].relay = relay == self ? -1 : relay;
    }
    gda_status status = backend->enter(comm->device.gpu, &outer);
    if (status == GDA_OK)
        status = backend->copy(experts->window->base + experts->shape.routes_at, routes,
                               (size_t)comm->boot.size * sizeof *routes);
    backend->leave(outer);
    free(routes);
    GDA_TRY(status);
    struct gda_experts_control open = {.shape = experts->shape, .order = GDA_EXPERTS_OPEN};
    GDA_TRY(launch(experts, GDA_KERNEL_EXPERTS_CONTROL, &open, NULL));
    return gda_grid_open(comm, experts->blocks);
}

static gda_status find_signal(const gda_comm *comm, uint32_t *signal)
{
    unsigned unused = (1U << GDA_SIGNALS) - 1;

    for (const gda_window *each = comm->window_table.newest; each; each = each->next)
        unused &= ~each->signals;
    if (!unused)
        return gda_fail(GDA_ERR_NO_MEMORY, "a communicator has at most %d of them", GDA_SIGNALS);
    *signal = 31 - (uint32_t)__builtin_clz(unused);
    return GDA_OK;
}

static gda_status make_window(gda_experts *made, const gda_experts_options *options, bool mapped)
{
    made->shape = shape_of(made->comm, options, mapped);
    if (options->mask_timeout)
        gda_arch_store(&made->comm->collectives.masks, 1);
    return gda_window_alloc(made->comm, lay_out(made->comm, options, &made->shape), &made->window);
}

static gda_status create(gda_comm *comm, const gda_experts_options *given, gda_experts **experts)
{
    gda_experts_options options = {0};
    gda_experts made = {.comm = comm};
    uint32_t signal = 0;

    GDA_TRY(gda_comm_status(comm));
    gda_status status = gda_options_copy(&options, sizeof options, given, "gda_experts_options");
    if (status == GDA_OK)
        status = experts ? check_options(comm, &options)
                         : gda_fail(GDA_ERR_INVALID, "there is nowhere to put the object");
    if (status == GDA_OK)
        status = find_signal(comm, &signal);
    GDA_TRY(agree_on_options(comm, status, &options));
    GDA_TRY(make_window(&made, &options, true));
    /* Then members too need copies of each other's outboxes. */
    if (!made.window->handle.mapped) {
        GDA_TRY(gda_window_free(made.window));
        GDA_TRY(make_window(&made, &options, false));
    }
    made.shape.signal = signal;
    made.shape.window = made.window->handle;
    made.blocks = MIN(options.blocks ? options.blocks : comm->collectives.limits.blocks,
                      comm->collectives.limits.resident);
    made.window->signals = 1U << signal;
    gda_experts *kept = made.window->user = malloc(sizeof made);
    status =
        gda_agree_on(&comm->boot, GDA_STEP_WINDOW, kept ? open_routes(&made) : gda_out_of_memory());
    if (status != GDA_OK || !kept || !experts) {
        gda_rma_window_release(&comm->rma, made.window);
        return status;
    }
    *kept = made;
    *experts = kept;
    return GDA_OK;
}

static gda_status named(const char *call, gda_status status)
{
    return status == GDA_OK ? GDA_OK : gda_fail(status, "%s: %s", call, gda_last_error());
}

gda_status gda_experts_create(gda_comm *comm, const gda_experts_options *options,
                              gda_experts **experts)
{
    return named("gda_experts_create", create(comm, options, experts));
}

gda_status gda_experts_destroy(gda_experts *experts)
{
    return experts ? gda_window_free(experts->window) : GDA_OK;
}

size_t gda_experts_handle_bytes(const gda_experts *experts)
{
    if (!experts)
        return 0;
    const struct gda_experts_shape *shape = &experts->shape;
    return sizeof(struct gda_handle_head) + shape->buckets * sizeof(struct gda_row_range) +
           (size_t)shape->max_tokens * shape->top_k * sizeof(struct gda_entry_slot);
}

void *gda_experts_buffer(const gda_experts *experts, size_t *rows)
{
    size_t held = experts ? experts->shape.buffer_rows : 0;

    if (rows)
        *rows = held;
    return held ? experts->window->base + experts->shape.buffer_at : NULL;
}

static gda_status check_idle(const gda_experts *experts)
{
    if (!experts)
        return GDA_FAIL(GDA_ERR_INVALID, "experts is NULL");
    if (experts->pending)
        return GDA_FAIL(GDA_ERR_INVALID, "the last call still needs its gda_experts_receive");
    return GDA_OK;
}

static gda_status check_tokens(const gda_experts *experts, size_t tokens)
{
    if (tokens > experts->shape.max_tokens)
        return gda_fail(GDA_ERR_INVALID, "%zu tokens are more than max_tokens, which is %u", tokens,
                        experts->shape.max_tokens);
    return GDA_OK;
}

/* The send phase is launched now, and the other too unless it is left for later. */
static gda_status start(gda_experts *experts, unsigned kernel, uint64_t tokens, unsigned flags,
                        void *stream)
{
    uint32_t *phases = kernel == GDA_KERNEL_DISPATCH ? &experts->call.dispatch.phases
                                                     : &experts->call.combine.phases;

    *phases = GDA_PHASE_SEND | (flags & GDA_SEND_PHASE ? 0 : GDA_PHASE_RECEIVE);
    GDA_TRY(launch(experts, kernel, &experts->call, stream));
    gda_note_bytes(&experts->comm->collectives, 2 * tokens * experts->shape.hidden);
    *phases = GDA_PHASE_RECEIVE;
    experts->pending = flags & GDA_SEND_PHASE ? kernel : 0;
    return GDA_OK;
}

/* Also finds the pointers that the call offers. */
static gda_status check_dispatch(const gda_dispatch_args *args, const gda_experts *experts,
                                 struct gda_peer_pointers *offered)
{
    const struct gda_experts_shape *shape = &experts->shape;
    unsigned for_scales = GDA_SCALES_ROUNDED | GDA_SCALES_TRANSPOSED | GDA_SCALES_UE8M0;
    size_t groups = shape->hidden / GDA_SCALE_VALUES, tokens = args->tokens;
    size_t rows = args->capacity * (shape->alignment ? 1 : shape->rank_buckets);
    size_t for_row = shape->by_rank ? shape->top_k : 1;
    size_t counts = shape->by_rank ? shape->buckets : shape->rank_buckets;

    GDA_TRY(check_tokens(experts, tokens));
    if (args->capacity > 2 * MAX_INDEX || rows * for_row > 2 * MAX_INDEX)
        return gda_fail(GDA_ERR_INVALID, "a capacity of %zu rows is too large", args->capacity);
    if (args->flags & ~(GDA_SEND_PHASE | for_scales))
        return gda_fail(GDA_ERR_INVALID, "%#x is not a set of flags", args->flags);
    if (!args->recv_scales && (args->send_scales || args->flags & for_scales))
        return gda_fail(GDA_ERR_INVALID, "send_scales and the flags for scales need recv_scales");
    if (args->flags & GDA_SCALES_UE8M0 && groups % 4)
        return gda_fail(GDA_ERR_INVALID, "GDA_SCALES_UE8M0 needs a multiple of 512 for hidden");
    if (args->recv_ids && !shape->by_rank)
        return gda_fail(GDA_ERR_INVALID, "recv_ids is only for GDA_ROWS_BY_RANK");
    if (args->recv_weights && !args->weights && tokens)
        return gda_fail(GDA_ERR_INVALID, "recv_weights needs weights");
    const struct gda_array arrays[] = {
        {"recv", args->recv, rows * shape->hidden * (args->recv_scales ? 1 : 2), 16, false},
        {"send", args->send, tokens * shape->hidden * (args->send_scales ? 1 : 2), 16, false},
        {"send_scales", args->send_scales, tokens * groups * 4, 4, true},
        {"ids", args->ids, tokens * shape->top_k * 8, 8, false},
        {"weights", args->weights, tokens * shape->top_k * 4, 4, true},
        {"recv_scales", args->recv_scales, rows * groups * (args->flags & GDA_SCALES_UE8M0 ? 1 : 4),
         4, true},
        {"handle", args->handle, gda_experts_handle_bytes(experts), 16, false},
        {"counts", args->counts, counts * 4, 4, true},
        {"sources", args->sources, rows * 4, 4, true},
        {"recv_ids", args->recv_ids, rows * for_row * 8, 8, true},
        {"recv_weights", args->recv_weights, rows * for_row * 4, 4, true},
    };
    GDA_TRY(gda_check_arrays(&experts->comm->collectives, arrays, sizeof arrays / sizeof *arrays));
    /* Peers write offered rows while this rank still reads its tokens. */
    if (shape->flagged && !(args->flags & GDA_SEND_PHASE) &&
        (experts->comm->device.gpu < 0 || arrays[1].bytes >= LEAST_OFFERED_BYTES) &&
        !gda_arrays_overlap(&arrays[0], &arrays[1]) && !gda_arrays_overlap(&arrays[0], &arrays[2]))
        *offered = gda_grid_pointers(experts->comm, &arrays[0]);
    return GDA_OK;
}

static gda_status dispatch(const gda_dispatch_args *given, gda_experts *experts, void *stream)
{
    struct gda_peer_pointers offered = {0};
    gda_dispatch_args args;

    GDA_TRY(named("dispatch", gda_options_copy(&args, sizeof args, given, "gda_dispatch_args")));
    GDA_TRY(named("dispatch", check_dispatch(&args, experts, &offered)));
    uint32_t hidden = experts->shape.hidden;
    bool fp8 = args.recv_scales != NULL;
    experts->call.dispatch = (struct gda_dispatch_call){
        .shape = experts->shape,
        .offered = offered,
        .tokens = (uint32_t)args.tokens,
        .capacity = (uint32_t)args.capacity,
        .row_bytes = fp8 ? hidden : 2 * hidden,
        .record_bytes = fp8 ? roundup(hidden + hidden / GDA_SCALE_VALUES * 4, LINE) : 2 * hidden,
        .fp8 = fp8,
        .rounds = args.flags & (GDA_SCALES_ROUNDED | GDA_SCALES_UE8M0),
        .transposes = args.flags & GDA_SCALES_TRANSPOSED,
        .ue8m0 = args.flags & GDA_SCALES_UE8M0,
        .send = args.send,
        .send_scales = args.send_scales,
        .weights = args.weights,
        .ids = args.ids,
        .recv = args.recv,
        .recv_scales = args.recv_scales,
        .handle = args.handle,
        .counts = args.counts,
        .sources = args.sources,
        .recv_ids = args.recv_ids,
        .recv_weights = args.recv_weights,
    };
    return start(experts, GDA_KERNEL_DISPATCH, args.tokens, args.flags, stream);
}

gda_status gda_dispatch(const gda_dispatch_args *args, gda_experts *experts, void *stream)
{
    GDA_TRY(named("dispatch", check_idle(experts)));
    gda_buffers_begin_call(&experts->comm->buffers, stream);
    gda_status status = dispatch(args, experts, stream);
    gda_buffers_end_call(&experts->comm->buffers);
    return status;
}

static gda_status check_combine(const gda_combine_args *args, const gda_experts *experts)
{
    const struct gda_experts_shape *shape = &experts->shape;
    size_t entries = args->tokens * shape->top_k, row = 2 * (size_t)shape->hidden;

    GDA_TRY(check_tokens(experts, args->tokens));
    if (args->rows > 2 * MAX_INDEX)
        return gda_fail(GDA_ERR_INVALID, "%zu rows are too many", args->rows);
    if (args->flags & ~(unsigned)GDA_SEND_PHASE)
        return gda_fail(GDA_ERR_INVALID, "%#x is not a set of flags", args->flags);
    if (args->weights && shape->by_rank)
        return gda_fail(GDA_ERR_INVALID,
                        "with GDA_ROWS_BY_RANK, the experts' rank applies weights");
    if (args->rows && entries && !args->send_weights != !args->recv_weights)
        return gda_fail(GDA_ERR_INVALID, "send_weights and recv_weights need each other");
    const struct gda_array arrays[] = {
        {"handle", args->handle, gda_experts_handle_bytes(experts), 16, false},
        {"send", args->send, args->rows * row, 16, false},
        {"weights", args->weights, entries * 4, 4, true},
        {"bias[0]", args->bias[0], args->tokens * row, 16, true},
        {"bias[1]", args->bias[1], args->tokens * row, 16, true},
        {"recv", args->recv, args->tokens * row, 16, false},
        {"send_weights", args->send_weights, args->rows * (shape->by_rank ? shape->top_k : 1) * 4,
         4, true},
        {"recv_weights", args->recv_weights, entries * 4, 4, true},
    };
    return gda_check_arrays(&experts->comm->collectives, arrays, sizeof arrays / sizeof *arrays);
}

static gda_status combine(const gda_combine_args *given, gda_experts *experts, void *stream)
{
    gda_combine_args args;

    GDA_TRY(named("combine", gda_options_copy(&args, sizeof args, given, "gda_combine_args")));
    GDA_TRY(named("combine", check_combine(&args, experts)));
    size_t row = 2 * (size_t)experts->shape.hidden;
    const struct gda_array send = {"send", args.send, args.rows * row, 16, false};
    const struct gda_array recv = {"recv", args.recv, args.tokens * row, 16, false};
    bool apart = !gda_arrays_overlap(&send, &recv);
    bool zero_copy = apart && args.send && args.send == gda_experts_buffer(experts, NULL) &&
                     args.rows <= experts->shape.buffer_rows;
    /* After a send phase the caller may overwrite its rows. */
    bool stays = apart && !zero_copy && !(args.flags & GDA_SEND_PHASE);
    experts->call.combine = (struct gda_combine_call){
        .shape = experts->shape,
        .offered = stays && experts->shape.flagged ? gda_grid_pointers(experts->comm, &send)
                                                   : (struct gda_peer_pointers){0},
        .tokens = (uint32_t)args.tokens,
        .rows = (uint32_t)args.rows,
        .zero_copy = zero_copy,
        .reads_own = stays,
        .send = args.send,
        .handle = args.handle,
        .weights = args.weights,
        .bias = {args.bias[0], args.bias[1]},
        .send_weights = args.send_weights,
        .recv = args.recv,
        .recv_weights = args.recv_weights,
    };
    return start(experts, GDA_KERNEL_COMBINE, args.tokens, args.flags, stream);
}

gda_status gda_combine(const gda_combine_args *args, gda_experts *experts, void *stream)
{
    GDA_TRY(named("combine", check_idle(experts)));
    gda_buffers_begin_call(&experts->comm->buffers, stream);
    gda_status status = combine(args, experts, stream);
    gda_buffers_end_call(&experts->comm->buffers);
    return status;
}

gda_status gda_experts_receive(gda_experts *experts, void *stream)
{
    if (!experts || !experts->pending)
        return gda_fail(GDA_ERR_INVALID, "gda_experts_receive: no call has only sent");
    GDA_TRY(launch(experts, experts->pending, &experts->call, stream));
    experts->pending = 0;
    return GDA_OK;
}

static gda_status control_mask(gda_experts *experts, struct gda_experts_control call, void *stream)
{
    if (!experts || !experts->shape.mask_timeout)
        return gda_fail(GDA_ERR_INVALID, "a mask needs an object that has a mask_timeout");
    int size = experts->comm->boot.size;
    const struct gda_array mask = {"mask", call.mask, (size_t)size * 4, 4, false};
    GDA_TRY(call.order == GDA_EXPERTS_GET_MASK
                ? gda_check_arrays(&experts->comm->collectives, &mask, 1)
                : check_idle(experts));
    if (call.rank >= size || call.rank < (call.order == GDA_EXPERTS_SET_MASK ? 0 : GDA_ALL_RANKS))
        return gda_fail(GDA_ERR_INVALID, "there is no rank %d to mask or unmask", call.rank);
    call.shape = experts->shape;
    return launch(experts, GDA_KERNEL_EXPERTS_CONTROL, &call, stream);
}

gda_status gda_experts_get_mask(gda_experts *experts, int32_t *mask, void *stream)
{
    return control_mask(
        experts, (struct gda_experts_control){.order = GDA_EXPERTS_GET_MASK, .mask = mask}, stream);
}

gda_status gda_experts_set_mask(gda_experts *experts, int rank, void *stream)
{
    return control_mask(
        experts, (struct gda_experts_control){.order = GDA_EXPERTS_SET_MASK, .rank = rank}, stream);
}

gda_status gda_experts_clear_mask(gda_experts *experts, int rank, void *stream)
{
    return control_mask(experts,
                        (struct gda_experts_control){.order = GDA_EXPERTS_CLEAR_MASK, .rank = rank},
                        stream);
}
