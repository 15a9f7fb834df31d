/* Dispatch and combine, against the benchmark's reference. */
#include <pthread.h>
#include <stdio.h>

#include "cli/bench/layer.h"
#include "dataplane/grid.h"
#include "tests/collectives/rig.h"

#define MASK_TIMEOUT (400 * GDA_MILLISECOND)

static uint64_t round_seed;
static unsigned budget; /* if not 0, the blocks that the process may keep */

static struct expert_layer open_layer(struct rank *self, struct expert_layer layer)
{
    layer.comm = self->comm;
    layer.options.struct_size = sizeof layer.options;
    layer.combines = true;
    MUST(gda_experts_create(self->comm, &layer.options, &layer.experts));
    MUST(expert_layer_allocate(&layer));
    ranks_barrier();
    return layer;
}

static void free_arrays(struct rank *self, struct expert_layer *layer)
{
    ranks_barrier();
    layer_free(self->comm, &layer->memory);
    ranks_barrier();
}

static void launch(struct rank *self, const struct expert_layer *layer, unsigned flags)
{
    gda_dispatch_args dispatch = expert_layer_dispatch(layer);
    gda_combine_args combine = expert_layer_combine(layer);

    dispatch.flags |= flags;
    combine.flags |= flags;
    MUST(gda_dispatch(&dispatch, layer->experts, self->stream));
    if (flags)
        MUST(gda_experts_receive(layer->experts, self->stream));
    MUST(gda_combine(&combine, layer->experts, self->stream));
    if (flags)
        MUST(gda_experts_receive(layer->experts, self->stream));
}

static void check(struct rank *self, const struct expert_layer *layer)
{
    uint64_t wrong = 0;

    MUST(gda_comm_sync(self->comm, self->stream));
    MUST(layer_check(self->comm, &layer->memory, &wrong));
    if (!CHECK(wrong == 0))
        fprintf(stderr, "%llu wrong with seed %llu, layout %d\n", (unsigned long long)wrong,
                (unsigned long long)layer->seed, layer->options.layout);
}

static void try_seed(struct rank *self, struct expert_layer *layer, uint64_t seed)
{
    layer->seed = layer->routing_seed = seed;
    MUST(expert_layer_fill(layer));
    launch(self, layer, seed % 2 ? GDA_SEND_PHASE : 0);
    check(self, layer);
}

static unsigned pick(uint64_t seed, uint64_t what, unsigned count)
{
    return (unsigned)(reference_random(seed, what, 0) % count);
}

static struct expert_layer random_layer(uint64_t seed, unsigned ranks)
{
    static const unsigned flags[] = {0, GDA_SCALES_ROUNDED, GDA_SCALES_TRANSPOSED,
                                     GDA_SCALES_UE8M0};
    struct expert_layer layer = {
        .options = {.experts = 1 + pick(seed, 0, 40),
                    .top_k = 1 + pick(seed, 1, 11),
                    .hidden = 128 * (1 + pick(seed, 2, on_gpu ? 70 : 4)),
                    .max_tokens = 1 + pick(seed, 3, on_gpu ? 300 : 24),
                    .layout = (gda_row_layout)(seed % 3),
                    .alignment = seed % 3 == GDA_ROWS_PACKED ? pick(seed, 4, 9) : 0,
                    .forwards = seed % 2,
                    .zero_copy = pick(seed, 5, 2),
                    .mask_timeout = seed % 4 == 2 ? 60 * GDA_SECOND : 0},
        .fp8 = pick(seed, 6, 3),
        .every_output = pick(seed, 7, 3),
    };

    layer.tokens = layer.options.max_tokens;
    layer.sends_fp8 = layer.fp8 && pick(seed, 8, 3) == 0;
    layer.scale_flags = layer.fp8 ? flags[pick(seed, 9, 4)] : 0;
    if (layer.scale_flags == GDA_SCALES_UE8M0)
        layer.options.hidden = 1024;
    unsigned local = (layer.options.experts + ranks - 1) / ranks;
    layer.capacity = (size_t)ranks * layer.tokens;
    if (layer.options.layout == GDA_ROWS_PACKED)
        layer.capacity =
            layer.capacity * (local < layer.options.top_k ? local : layer.options.top_k) +
            (size_t)local * (layer.options.alignment - !!layer.options.alignment);
    return layer;
}

static void any_shape(struct rank *self)
{
    if (budget)
        rig_limit_blocks(self, budget);
    for (uint64_t seed = round_seed; seed < round_seed + (budget ? 1 : 6); seed++) {
        struct expert_layer layer = random_layer(seed, (unsigned)self->size);
        layer.memory.registered = pick(seed, 10 + (uint64_t)self->rank, 3);
        layer = open_layer(self, layer);
        for (layer.routing = 0; layer.routing <= LAYER_ONE_EXPERT; layer.routing++) {
            /* The fill writes the experts' buffer without a dispatch before it. */
            if (layer.options.zero_copy)
                ranks_barrier();
            try_seed(self, &layer, 3 * seed + layer.routing);
        }
        free_arrays(self, &layer);
        MUST(gda_experts_destroy(layer.experts));
    }
}

static void every_layout_and_routing_gives_the_references_bits(void)
{
    const struct rig rigs[] = {
        {1, any_shape, .blocks = 2},
        {3, any_shape, .blocks = 0},
        {2, any_shape, .blocks = 3, .lanes = 6},
        {5, any_shape, .team_size = 2},
    };

    for (size_t i = 0; i < COUNT_OF(rigs); i++, round_seed += 6)
        rig_run(rigs[i]);
}

/* With 1, only each rank's first block stays. With more, ranks keep different numbers. */
static void blocks_over_the_budget_leave_their_work_to_the_rest(void)
{
    round_seed = 24;
    for (budget = 1; budget < 12; budget += 4, round_seed++)
        rig_run((struct rig){2, any_shape, .blocks = 5, .lanes = 2});
    budget = 0;
}

static const struct expert_layer usual = {
    .options = {.experts = 8, .top_k = 3, .hidden = 256, .max_tokens = 16},
    .tokens = 16,
    .fp8 = true,
    .capacity = 64,
};

static uint64_t bytes_sent_to(struct rank *self, int peer)
{
    gda_counters counters = {.struct_size = sizeof counters};

    MUST(gda_comm_counters(self->comm, peer, 0, &counters));
    return counters.bytes;
}

/* Every token has experts on both ranks of the other team. */
static void forwarding(struct rank *self)
{
    struct expert_layer layer = usual;
    int relay = self->rank ^ 2, other = self->rank ^ 3;

    layer.options = (gda_experts_options){.experts = 4,
                                          .top_k = 4,
                                          .hidden = 4096,
                                          .max_tokens = 16,
                                          .layout = GDA_ROWS_BY_RANK,
                                          .forwards = true};
    layer.fp8 = false;
    layer = open_layer(self, layer);
    uint64_t before[] = {bytes_sent_to(self, relay), bytes_sent_to(self, other)};
    gda_dispatch_args dispatch = expert_layer_dispatch(&layer);
    MUST(expert_layer_fill(&layer));
    MUST(gda_dispatch(&dispatch, layer.experts, self->stream));
    MUST(gda_comm_sync(self->comm, self->stream));
    ranks_barrier();
    CHECK((bytes_sent_to(self, relay) - before[0]) / 8192 == 16);
    CHECK(bytes_sent_to(self, other) == before[1]);
    try_seed(self, &layer, 1);
    free_arrays(self, &layer);
}

static void a_forwarded_token_crosses_to_a_team_once(void)
{
    if (rig_path == GDA_PATH_TCP)
        rig_run((struct rig){4, forwarding, .team_size = 2});
    else
        puts("skipped: it reads the counters of tcp");
}

/* With no wait between calls, ranks run ahead of each other as far as they can. */
static void two_in_flight(struct rank *self)
{
    struct expert_layer layers[] = {open_layer(self, usual), open_layer(self, usual)};

    for (int i = 0; i < 2; i++) {
        layers[i].seed = layers[i].routing_seed = 10 + 2 * (uint64_t)i;
        MUST(expert_layer_fill(&layers[i]));
    }
    for (int round = 0; round < 20; round++) {
        gda_dispatch_args dispatch = expert_layer_dispatch(&layers[0]);
        gda_combine_args combine = expert_layer_combine(&layers[0]);
        dispatch.flags = GDA_SEND_PHASE;
        MUST(gda_dispatch(&dispatch, layers[0].experts, self->stream));
        CHECK_FAILS(gda_combine(&combine, layers[0].experts, self->stream), GDA_ERR_INVALID,
                    "still needs");
        launch(self, &layers[1], 0);
        MUST(gda_experts_receive(layers[0].experts, self->stream));
        for (int i = 0; i < round % 4; i++)
            MUST(gda_combine(&combine, layers[0].experts, self->stream));
    }
    for (int i = 0; i < 2; i++) {
        check(self, &layers[i]);
        free_arrays(self, &layers[i]);
    }
}

static void two_objects_have_calls_in_flight_together(void)
{
    rig_run((struct rig){4, two_in_flight, .team_size = 2});
}

/* Whether the last call of the newest object offered its rows. */
static bool has_offered(struct rank *self)
{
    struct gda_experts_state state;

    MUST(gda_comm_sync(self->comm, self->stream));
    ranks_copy(self, &state, self->comm->window_table.newest->base, sizeof state);
    return state.offers == 2 * state.calls[0] + 1;
}

/* A GPU offers only a long dispatch's rows. */
static struct expert_layer long_layer(gda_row_layout layout)
{
    struct expert_layer layer = usual;

    layer.options.hidden = on_gpu ? 131072 : 256;
    layer.options.layout = layout;
    layer.options.alignment = layout == GDA_ROWS_PACKED ? 4 : 0;
    layer.capacity = 0;
    layer.every_output = true;
    return layer;
}

/* Each layout with no row to spare, while all ranks register, and while rank 1 does not. */
static void in_place(struct rank *self)
{
    for (unsigned round = 0; round < 6; round++) {
        struct expert_layer layer = long_layer((gda_row_layout)(round % 3));
        layer.fp8 = round != 1;
        layer.sends_fp8 = round == 3;
        layer.options.hidden *= round == 2 && !on_gpu ? 2 : 1; /* its scales are whole vectors */
        bool offers = layer.memory.registered = round < 3 || self->rank != 1;
        layer = open_layer(self, layer);
        gda_dispatch_args dispatch = expert_layer_dispatch(&layer);
        gda_combine_args combine = expert_layer_combine(&layer);
        MUST(expert_layer_fill(&layer));
        MUST(gda_dispatch(&dispatch, layer.experts, self->stream));
        CHECK(has_offered(self) == (offers && !(on_gpu && layer.sends_fp8)));
        MUST(gda_combine(&combine, layer.experts, self->stream));
        CHECK(has_offered(self) == offers);
        /* No peer may be reading the results now. */
        rig_paint(self, layer.memory.device[LAYER_RESULTS], 256);
        check(self, &layer);
        free_arrays(self, &layer);
        MUST(gda_experts_destroy(layer.experts));
    }
}

static void registered_rows_are_used_in_place(void)
{
    if (rig_path == GDA_PATH_MAPPED)
        rig_run((struct rig){3, in_place, .blocks = 2});
    else
        puts("skipped: it needs one team");
}

/* The sums take the place of the rows. */
static void overwriting(struct rank *self)
{
    struct expert_layer layer = usual;

    layer.memory.registered = true;
    layer = open_layer(self, layer);
    gda_dispatch_args dispatch = expert_layer_dispatch(&layer);
    gda_combine_args combine = expert_layer_combine(&layer);
    combine.recv = layer.memory.device[LAYER_RESULTS];
    MUST(expert_layer_fill(&layer));
    MUST(gda_dispatch(&dispatch, layer.experts, self->stream));
    MUST(gda_combine(&combine, layer.experts, self->stream));
    MUST(gda_comm_sync(self->comm, self->stream));
    ranks_barrier();
    ranks_copy(self, layer.memory.device[LAYER_COMBINED], combine.recv,
               layer.memory.bytes[LAYER_COMBINED]);
    check(self, &layer);
    free_arrays(self, &layer);
}

static void a_combine_may_overwrite_its_rows(void)
{
    rig_run((struct rig){2, overwriting, .blocks = 2});
}

/* Rank 1 comes to the combine only once rank 0 is seen to be in it. */
static void *await_the_combine(void *comm)
{
    gda_activity seen;

    while (seen = rig_activity(comm), seen.started < 2)
        ranks_sleep(200);
    CHECK(seen.call && !strcmp(seen.call, "combine") && seen.started == 2 && seen.finished == 1);
    ranks_barrier();
    return NULL;
}

static void watched(struct rank *self)
{
    struct expert_layer layer = open_layer(self, usual);
    gda_dispatch_args dispatch = expert_layer_dispatch(&layer);
    gda_combine_args combine = expert_layer_combine(&layer);
    pthread_t thread;

    MUST(expert_layer_fill(&layer));
    dispatch.flags = GDA_SEND_PHASE;
    MUST(gda_dispatch(&dispatch, layer.experts, self->stream));
    MUST(gda_experts_receive(layer.experts, self->stream));
    bool watches =
        self->rank == 0 && CHECK(!pthread_create(&thread, NULL, await_the_combine, self->comm));
    if (!watches)
        ranks_barrier();
    MUST(gda_combine(&combine, layer.experts, self->stream));
    check(self, &layer);
    if (watches)
        pthread_join(thread, NULL);
    gda_activity after = rig_activity(self->comm);
    CHECK(!after.call && after.started == 2 && after.finished == 2 && after.bytes == 2 * 16 * 512);
    free_arrays(self, &layer);
}

static void another_thread_sees_which_call_waits(void)
{
    rig_run((struct rig){2, watched, .blocks = 2});
}

/* Three calls, so that replays alternate between the halves of the window. */
static void *capture(struct rank *self, const struct expert_layer *layer)
{
    struct gda_runtime runtime = gda_private_runtime(self->comm);
    gda_dispatch_args dispatch = expert_layer_dispatch(layer);
    void *graph = NULL;

    ranks_barrier();
    MUST(runtime.graph_begin(self->stream));
    MUST(gda_dispatch(&dispatch, layer->experts, self->stream));
    launch(self, layer, GDA_SEND_PHASE);
    MUST(runtime.graph_end(self->stream, &graph));
    ranks_barrier();
    return graph;
}

/* On a GPU it replays the graph. */
static void serve(struct rank *self, struct expert_layer *layer, void *graph, uint64_t masked)
{
    layer->masked = masked;
    layer->seed = layer->routing_seed += 3;
    MUST(expert_layer_fill(layer));
    if (graph)
        MUST(gda_private_runtime(self->comm).graph_launch(graph, self->stream));
    else
        launch(self, layer, layer->seed % 2 ? GDA_SEND_PHASE : 0);
    check(self, layer);
}

static uint64_t mask_of(struct rank *self, const struct expert_layer *layer)
{
    int32_t mask[4], *room = (int32_t *)layer->memory.device[LAYER_SEND];
    uint64_t bits = 0;

    MUST(gda_experts_get_mask(layer->experts, room, self->stream));
    MUST(gda_comm_sync(self->comm, self->stream));
    ranks_copy(self, mask, room, (size_t)self->size * sizeof *mask);
    for (int rank = 0; rank < self->size; rank++)
        bits |= (uint64_t)mask[rank] << rank;
    return bits;
}

static void stuck(struct rank *self)
{
    struct expert_layer layer = usual;

    layer.options.mask_timeout = 5 * MASK_TIMEOUT;
    layer = open_layer(self, layer);
    void *graph = on_gpu ? capture(self, &layer) : NULL;
    serve(self, &layer, graph, 0);
    CHECK(mask_of(self, &layer) == 0);
    if (self->rank != 1) {
        for (int i = 0; i < 3; i++)
            serve(self, &layer, graph, 2);
        CHECK(mask_of(self, &layer) == 2);
    }
    ranks_barrier();
    if (self->rank == 1) {
        launch(self, &layer, 0);
        CHECK(mask_of(self, &layer) == 13);
    }
    ranks_barrier();
    MUST(gda_experts_clear_mask(layer.experts, GDA_ALL_RANKS, self->stream));
    layer.routing_seed = 100;
    serve(self, &layer, graph, 0);
    CHECK(mask_of(self, &layer) == 0);

    if (self->rank != 2) {
        MUST(gda_experts_set_mask(layer.experts, 2, self->stream));
        serve(self, &layer, graph, 4);
    }
    /* Rank 2 misses this clearing, and must still come to the same count of calls. */
    if (self->rank != 2) {
        MUST(gda_experts_clear_mask(layer.experts, 1, self->stream));
        serve(self, &layer, graph, 4);
    }
    ranks_barrier();
    MUST(gda_experts_clear_mask(layer.experts, 2, self->stream));
    layer.routing_seed = 200;
    serve(self, &layer, graph, 0);
    ranks_barrier();
    if (graph)
        gda_private_runtime(self->comm).graph_free(graph);
    free_arrays(self, &layer);
}

static void a_stuck_rank_is_masked_and_can_return(void)
{
    rig_run((struct rig){4, stuck, .team_size = 2});
}

/* Rank 0 has masked rank 2, and so goes on to wait for rank 1, which is waiting for rank 2. That
 * one leaves meanwhile, and for longer than the service would allow beside another collective. */
static void behind_a_waiter(struct rank *self)
{
    struct expert_layer layer = usual;

    layer.options.mask_timeout = 8 * MASK_TIMEOUT;
    layer = open_layer(self, layer);
    layer.masked = 4;
    MUST(expert_layer_fill(&layer));
    if (self->rank == 0)
        MUST(gda_experts_set_mask(layer.experts, 2, self->stream));
    if (self->rank != 2) {
        gda_dispatch_args dispatch = expert_layer_dispatch(&layer);
        gda_combine_args combine = expert_layer_combine(&layer);
        dispatch.flags = GDA_SEND_PHASE;
        MUST(gda_dispatch(&dispatch, layer.experts, self->stream));
        /* So rank 1's timeout ends after rank 0's. */
        if (self->rank == 1)
            ranks_sleep(MASK_TIMEOUT / 4 / GDA_MICROSECOND);
        MUST(gda_experts_receive(layer.experts, self->stream));
        MUST(gda_combine(&combine, layer.experts, self->stream));
        check(self, &layer);
        CHECK(mask_of(self, &layer) == 4);
    }
    if (on_gpu) { /* where freeing would hold up the others' launches */
        free_arrays(self, &layer);
        return;
    }
    layer_free(self->comm, &layer.memory);
    MUST(gda_job_leave(self->comm));
    self->comm = NULL;
}

static void a_rank_that_waits_for_a_stuck_one_is_not_masked(void)
{
    rig_run((struct rig){3, behind_a_waiter, .blocks = 0});
}

static void dead(struct rank *self)
{
    struct expert_layer layer = usual;
    gda_exchange exchange;
    gda_comm_options options = stage_options(self, &exchange);
    struct rank inner = *self;

    options.independent = true;
    options.paths = rig_path;
    MUST(gda_comm_create(&options, &inner.comm));
    layer.options.mask_timeout = 600 * GDA_SECOND;
    layer = open_layer(&inner, layer);
    serve(&inner, &layer, NULL, 0);
    ranks_barrier();
    if (self->rank == 1) {
        gda_comm_abort(inner.comm, "on purpose");
    } else {
        gda_comm_lose(inner.comm, 1, "rank 1 has ended");
        for (int i = 0; i < 3; i++)
            serve(&inner, &layer, NULL, 2);
        CHECK(mask_of(&inner, &layer) == 2);
    }
    free_arrays(&inner, &layer);
    gda_comm_destroy(inner.comm);
}

static void a_rank_that_has_gone_is_masked_without_the_timeout(void)
{
    rig_run((struct rig){3, dead, .blocks = 0});
}

static enum {
    BAD_ID,
    NEGATIVE_ID,
    NO_ROOM,
    NO_REGISTERED_ROOM,
    OTHER_TYPE,
    OTHER_ROUNDING,
    ABSENT,
    BAD_HANDLE,
    FAULTS
} fault;

/* The host cannot hold back the second call, which must end although the first has failed. */
static void combine_twice_in_a_graph(struct rank *self, const struct expert_layer *layer)
{
    struct gda_runtime runtime = gda_private_runtime(self->comm);
    gda_combine_args combine = expert_layer_combine(layer);
    void *graph = NULL;

    MUST(runtime.graph_begin(self->stream));
    for (int i = 0; i < 2; i++)
        MUST(gda_combine(&combine, layer->experts, self->stream));
    MUST(runtime.graph_end(self->stream, &graph));
    ranks_barrier();
    MUST(runtime.graph_launch(graph, self->stream));
    gda_comm_sync(self->comm, self->stream);
    runtime.graph_free(graph);
}

static void faulty(struct rank *self)
{
    static const struct {
        gda_status status;
        const char *text;
    } errors[] = {
        {GDA_ERR_INVALID, "rank 1 was given an id"},
        {GDA_ERR_INVALID, "rank 1 was given an id"},
        {GDA_ERR_INVALID, "rank 1 has no room in its receive buffer"},
        {GDA_ERR_INVALID, "rank 1 has no room in its receive buffer"},
        {GDA_ERR_MISMATCH, "disagree on the type"},
        {GDA_ERR_MISMATCH, "disagree on the type"},
        {GDA_ERR_TIMEOUT, "dispatch: rank 0 gave up waiting for rank 1"},
        {GDA_ERR_INVALID, "combine: rank 1 was given a handle"},
    };
    struct expert_layer layer = fault == NO_REGISTERED_ROOM ? long_layer(GDA_ROWS_PACKED) : usual;
    bool guilty = self->rank == 1;

    if (fault == ABSENT)
        ranks_set_timeout(self, MASK_TIMEOUT);
    layer.fp8 = !(guilty && fault == OTHER_TYPE);
    layer.scale_flags = guilty && fault == OTHER_ROUNDING ? GDA_SCALES_ROUNDED : 0;
    layer.memory.registered = fault == NO_REGISTERED_ROOM || fault == BAD_HANDLE;
    layer = open_layer(self, layer);
    gda_dispatch_args dispatch = expert_layer_dispatch(&layer);
    gda_combine_args combine = expert_layer_combine(&layer);
    MUST(expert_layer_fill(&layer));
    MUST(layer_paint(self->comm, &layer.memory));
    int64_t id = fault == BAD_ID ? 8 : INT64_MIN;
    if (guilty && fault <= NEGATIVE_ID)
        ranks_copy(self, (int64_t *)dispatch.ids + 7, &id, sizeof id);
    dispatch.capacity = guilty && fault == NO_ROOM ? 2 : dispatch.capacity;
    dispatch.capacity -= guilty && fault == NO_REGISTERED_ROOM;
    ranks_barrier();
    if (!(guilty && fault == ABSENT))
        gda_dispatch(&dispatch, layer.experts, self->stream);
    gda_comm_sync(self->comm, self->stream);
    if (guilty && fault == BAD_HANDLE)
        rig_paint(self, dispatch.handle, gda_experts_handle_bytes(layer.experts));
    if (on_gpu && fault == BAD_HANDLE)
        combine_twice_in_a_graph(self, &layer);
    else if (!(guilty && fault == ABSENT))
        gda_combine(&combine, layer.experts, self->stream);
    gda_comm_sync(self->comm, self->stream);
    for (int i = 0; i < 5000 && gda_comm_progress(self->comm) == GDA_OK; i++)
        ranks_sleep(1000);
    CHECK_FAILS(gda_comm_status(self->comm), errors[fault].status, errors[fault].text);
    if (guilty && fault <= NO_REGISTERED_ROOM) {
        uint64_t written = 0;
        memset(layer.memory.host[LAYER_COUNTS], 0, layer.memory.bytes[LAYER_COUNTS]);
        MUST(layer_check(self->comm, &layer.memory, &written));
        CHECK(written == 0);
    }
    free_arrays(self, &layer);
}

static void what_only_a_kernel_can_see_fails_the_communicator(void)
{
    for (fault = 0; fault < FAULTS; fault++)
        rig_run((struct rig){2, faulty, .blocks = 2, .fails = true});
}

static void refusals(struct rank *self)
{
    gda_experts_options options = usual.options;
    gda_experts *none = NULL;

    options.struct_size = sizeof options;
    options.hidden = self->rank ? 200 : 256;
    CHECK_FAILS(gda_experts_create(self->comm, &options, &none), GDA_ERR_INVALID,
                "multiple of 128");
    options.hidden = self->rank ? 128 : 256;
    CHECK_FAILS(gda_experts_create(self->comm, &options, &none), GDA_ERR_MISMATCH, "on hidden");
    options.hidden = 256;
    options.max_tokens = UINT32_MAX;
    CHECK_FAILS(gda_experts_create(self->comm, &options, &none), GDA_ERR_INVALID, "too many");
    CHECK(none == NULL);

    struct expert_layer layer = open_layer(self, usual);
    gda_dispatch_args good = expert_layer_dispatch(&layer), args = good;
    args.tokens = 17;
    CHECK_FAILS(gda_dispatch(&args, layer.experts, NULL), GDA_ERR_INVALID, "more than max_tokens");
    args = good;
    args.recv = (char *)args.recv + 8;
    CHECK_FAILS(gda_dispatch(&args, layer.experts, NULL), GDA_ERR_INVALID, "recv is");
    args = good;
    args.capacity = SIZE_MAX / 2 + 1;
    CHECK_FAILS(gda_dispatch(&args, layer.experts, NULL), GDA_ERR_INVALID, "too large");
    CHECK_FAILS(gda_dispatch(NULL, layer.experts, NULL), GDA_ERR_INVALID, "gda_dispatch_args");
    CHECK_FAILS(gda_combine(NULL, NULL, NULL), GDA_ERR_INVALID, "NULL");
    CHECK_FAILS(gda_experts_receive(layer.experts, NULL), GDA_ERR_INVALID, "no call");
    CHECK_FAILS(gda_experts_set_mask(layer.experts, 0, NULL), GDA_ERR_INVALID, "mask_timeout");
    MUST(gda_comm_suspend(self->comm));
    CHECK_FAILS(gda_dispatch(&good, layer.experts, NULL), GDA_ERR_INVALID, "suspended");
    MUST(gda_comm_resume(self->comm));
    try_seed(self, &layer, 5);
    free_arrays(self, &layer);
}

static void a_bad_argument_fails_only_its_call(void)
{
    rig_run((struct rig){2, refusals, .blocks = 0});
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(every_layout_and_routing_gives_the_references_bits),
        TEST(blocks_over_the_budget_leave_their_work_to_the_rest),
        TEST(registered_rows_are_used_in_place),
        TEST(a_combine_may_overwrite_its_rows),
        TEST(another_thread_sees_which_call_waits),
        TEST(a_forwarded_token_crosses_to_a_team_once),
        TEST(two_objects_have_calls_in_flight_together),
        TEST(a_stuck_rank_is_masked_and_can_return),
        TEST(a_rank_that_waits_for_a_stuck_one_is_not_masked),
        TEST(a_rank_that_has_gone_is_masked_without_the_timeout),
        TEST(what_only_a_kernel_can_see_fails_the_communicator),
        TEST(a_bad_argument_fails_only_its_call),
    };

    rig_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}
