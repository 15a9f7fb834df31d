/* What crosses between teams, and communicators that are only parts of a job. */
#include <math.h>
#include <sys/param.h>

#include "dataplane/comm.h"
#include "dataplane/engine/exports.h"
#include "tests/collectives/rig.h"

#define BYTES ((uint64_t)1 << 20)
#define CHANNELS 4

/* The bytes that this rank's whole team has sent to the other, on each channel. */
static void count_traffic(struct rank *self, uint64_t bytes[CHANNELS])
{
    uint64_t own[CHANNELS] = {0}, all[GDA_MAX_TEAM][CHANNELS];
    const int *team_of = self->comm->boot.team_of;

    /* An engine counts what it has sent by the time that its peer has answered. */
    MUST(gda_comm_barrier(self->comm, self->stream));
    MUST(gda_comm_sync(self->comm, self->stream));
    for (int peer = 0; peer < self->size; peer++) {
        for (unsigned channel = 0; channel < CHANNELS; channel++) {
            gda_counters counters = {.struct_size = sizeof counters};
            MUST(gda_comm_counters(self->comm, peer, channel, &counters));
            own[channel] += counters.bytes;
        }
    }
    MUST(gda_comm_share(self->comm, own, sizeof own, all));
    for (unsigned channel = 0; channel < CHANNELS; channel++) {
        bytes[channel] = 0;
        for (int rank = 0; rank < self->size; rank++)
            bytes[channel] += team_of[rank] == team_of[self->rank] ? all[rank][channel] : 0;
    }
}

static void between_two_teams(struct rank *self)
{
    /* Halves of the whole buffer that each team must send; the root's team first. */
    static const struct {
        enum gda_func func;
        uint64_t halves[2];
    } cases[] = {
        {GDA_FUNC_ALL_REDUCE, {2, 2}}, {GDA_FUNC_REDUCE_SCATTER, {1, 1}},
        {GDA_FUNC_ALL_GATHER, {1, 1}}, {GDA_FUNC_BROADCAST, {2, 0}},
        {GDA_FUNC_REDUCE, {0, 2}},
    };
    struct rig_memory memory = rig_memory(self, 2 * BYTES);
    uint64_t before[CHANNELS], after[CHANNELS];

    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        uint64_t due = cases[i].halves[self->comm->boot.team_of[self->rank]] * BYTES / 2, sent = 0;
        uint64_t slices = workload_is_sliced(cases[i].func) ? (uint64_t)self->size : 1;
        count_traffic(self, before);
        rig_try(self,
                &(struct workload){cases[i].func, GDA_BFLOAT16, .count = BYTES / 2 / slices,
                                   .seed = i, .send = memory.ordinary, .recv = memory.window});
        count_traffic(self, after);
        for (unsigned channel = 0; channel < CHANNELS; channel++) {
            sent += after[channel] - before[channel];
            CHECK(after[channel] - before[channel] >= due / CHANNELS / 2);
        }
        CHECK(sent >= due && sent < due + BYTES / 64);
    }
    rig_free(self, &memory);
}

static void traffic_is_spread_over_channels_and_does_not_grow_with_a_team(void)
{
    for (unsigned members = 1; members <= 4; members *= 2)
        rig_run((struct rig){2 * (int)members, between_two_teams, CHANNELS, .team_size = members});
}

/* The puts are long, and go to a rank and on a channel that no chunk of the barrier takes. */
static void put_then_barrier(struct rank *self)
{
    const uint64_t bytes = 8 * BYTES;
    gda_window *window = NULL;

    MUST(gda_window_alloc(self->comm, 2 * bytes, &window));
    char *base = gda_window_base(window);
    for (uint64_t round = 1, seen = 0; round <= 3; round++) {
        ranks_copy(self, base + bytes - 8, &round, sizeof round);
        if (self->rank == 0)
            MUST(gda_host_put((gda_host_channel){self->comm, 3, 1}, (gda_host_place){window, bytes},
                              (gda_host_place){window, 0}, bytes, NULL));
        MUST(gda_comm_barrier(self->comm, NULL));
        ranks_copy(self, &seen, base + 2 * bytes - 8, sizeof seen);
        CHECK(seen == (self->rank == 3 ? round : 0));
        ranks_barrier();
    }
}

static void a_barrier_covers_puts_to_other_teams(void)
{
    bool chosen = on_gpu;

    /* On host memory the host's puts are a kernel's. */
    on_gpu = false;
    rig_run((struct rig){4, put_then_barrier, .channels = 2, .team_size = 2});
    rig_run(
        (struct rig){6, put_then_barrier, .channels = 2, .team_size = 3, .separate_rails = true});
    on_gpu = chosen;
}

static uint64_t sent_to_rank_1(const gda_comm *comm)
{
    gda_counters counters = {.struct_size = sizeof counters};

    MUST(gda_comm_counters(comm, 1, 0, &counters));
    return counters.bytes;
}

static uint64_t at_first;

static void await_more_than_a_signal(const gda_comm *comm)
{
    for (int sleeps = 0; sleeps < 20000 && sent_to_rank_1(comm) == at_first; sleeps++)
        ranks_sleep(1000);
    CHECK(sent_to_rank_1(comm) > at_first);
}

/* A peer in another collective would take a bare signal for a chunk's, and read that too early. */
static void open_alone(struct rank *self)
{
    if (self->rank == 0)
        at_first = sent_to_rank_1(self->comm);
    rig_watch(self, &(struct workload){.func = GDA_FUNC_BARRIER}, await_more_than_a_signal);
}

static void a_barrier_opens_with_a_signature(void)
{
    rig_run((struct rig){2, .body = open_alone});
}

/* Their sums do not fit the type. The last is the largest that fp16 has. */
static void average_large_values(struct rank *self)
{
    static const struct {
        gda_type type;
        double value;
    } cases[] = {{GDA_FLOAT16, 40000},
                 {GDA_FLOAT8_E4M3, 320},
                 {GDA_FLOAT8_E5M2, -32768},
                 {GDA_FLOAT16, 65504}};
    char *data = stage_window(self, 4096), values[2000];

    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        size_t size = reference_size(cases[i].type), count = sizeof values / size;
        uint64_t value = reference_from_double(cases[i].type, cases[i].value), wrong = 0;
        for (size_t at = 0; at < sizeof values; at += size)
            memcpy(values + at, &value, size);
        ranks_copy(self, data, values, sizeof values);
        MUST(gda_all_reduce(data, data, count, cases[i].type, GDA_AVG, self->comm, self->stream));
        MUST(gda_comm_sync(self->comm, self->stream));
        ranks_copy(self, values, data, sizeof values);
        for (size_t at = 0; at < sizeof values; at += size)
            wrong += memcmp(values + at, &value, size) != 0;
        CHECK(wrong == 0);
    }
}

static void the_mean_of_equal_values_is_that_value(void)
{
    rig_run((struct rig){4, average_large_values, .team_size = 2});
    rig_run((struct rig){5, average_large_values, .team_size = 4});
    rig_run((struct rig){10, average_large_values, .team_size = 2, .radix = 2});
}

#define MEANS 3001

/* The ranks' inputs of one element lie near one exponent: the lowest, the highest or any. */
static uint64_t mean_input(gda_type type, int rank, uint64_t index)
{
    unsigned bits = 8 * (unsigned)reference_size(type);
    uint64_t sign = UINT64_C(1) << (bits - 1), spread = bits == 8 ? 24 : 4096;
    uint64_t top = reference_from_double(type, 65504) - spread;
    uint64_t own = reference_random(type, (uint64_t)rank, index);
    uint64_t bases[] = {0, top, reference_random(type, 1000, index) % top};

    return (bases[index % 3] + own % (spread + 1)) | (index % 2 ? own >> 32 & sign : 0);
}

/* As release 0.1.0 made it: the mean of the teams' sums, each rounded to the type. False if one of
 * those may have overflowed. */
static bool released_mean(const struct rank *self, gda_type type, const uint64_t *inputs,
                          uint64_t *mean)
{
    int most = self->comm->boot.largest_team, teams = 0;
    uint64_t sums[GDA_MAX_TEAM];
    double largest = reference_to_double(type, reference_from_double(type, 65504));
    bool fits = true;

    for (int first = 0; first < self->size; first += most, teams++) {
        sums[teams] =
            reference_reduce(type, GDA_SUM, inputs + first, NULL, MIN(most, self->size - first), 1);
        fits &= fabs(reference_to_double(type, sums[teams])) < largest;
    }
    *mean = reference_reduce(type, GDA_AVG, sums, NULL, teams, self->size);
    return fits;
}

static void check_means(const struct rank *self, gda_type type, const char *values, uint64_t first,
                        uint64_t count)
{
    struct reference_teams teams = {self->comm->boot.team_of, self->size,
                                    (int)self->comm->collectives.limits.shape.radix};
    uint64_t inputs[GDA_MAX_TEAM], room[GDA_MAX_TEAM], wrong = 0, released = 0;
    size_t size = reference_size(type);

    for (uint64_t i = 0; i < count; i++) {
        uint64_t got = 0, mean;
        memcpy(&got, values + i * size, size);
        for (int rank = 0; rank < self->size; rank++)
            inputs[rank] = mean_input(type, rank, first + i);
        wrong += got != reference_reduce_teams(type, GDA_AVG, inputs, inputs, teams, room) ||
                 !isfinite(reference_to_double(type, got));
        if (!teams.radix && released_mean(self, type, inputs, &mean)) {
            wrong += got != mean;
            released++;
        }
    }
    CHECK(wrong == 0 && (teams.radix || (released > count / 2 && released < count)));
}

/* The second round takes many chunks. */
static void average_any_values(struct rank *self)
{
    static const gda_type types[] = {GDA_FLOAT16, GDA_FLOAT8_E4M3, GDA_FLOAT8_E5M2};
    char *data = stage_window(self, 2 * MEANS), values[2 * MEANS];

    for (size_t i = 0; i < 4 * COUNT_OF(types); i++) {
        gda_type type = types[i / 2 % COUNT_OF(types)];
        size_t size = reference_size(type), count = i % 2 ? MEANS / (size_t)self->size : MEANS;
        if (i == 2 * COUNT_OF(types))
            rig_shrink(self);
        for (size_t at = 0; at < MEANS; at++)
            memcpy(values + at * size, &(uint64_t){mean_input(type, self->rank, at)}, size);
        ranks_copy(self, data, values, MEANS * size);
        ranks_barrier();
        uint64_t first = i % 2 * count * (uint64_t)self->rank;
        MUST((i % 2 ? gda_reduce_scatter : gda_all_reduce)(data, data + first * size, count, type,
                                                           GDA_AVG, self->comm, self->stream));
        MUST(gda_comm_sync(self->comm, self->stream));
        ranks_barrier();
        ranks_copy(self, values, data + first * size, count * size);
        check_means(self, type, values, first, count);
    }
}

static void a_mean_fits_and_keeps_the_released_bits(void)
{
    rig_run((struct rig){4, average_any_values, .team_size = 2});
    rig_run((struct rig){7, average_any_values, .team_size = 3});
    rig_run((struct rig){5, average_any_values, .radix = 2});
}

struct usage {
    uint64_t peers, bytes;
};

static struct usage usage_so_far(struct rank *self)
{
    struct usage usage = {0, 0};
    gda_window *window = NULL;

    /* Freeing a window waits for all that is under way. */
    MUST(gda_window_alloc(self->comm, 8, &window));
    MUST(gda_window_free(window));
    for (int peer = 0; peer < self->size; peer++) {
        gda_counters counters = {.struct_size = sizeof counters};
        if (gda_comm_path(self->comm, peer) == GDA_PATH_MAPPED ||
            !__atomic_load_n(
                &self->comm->net.peers[gda_peer_index(&self->comm->boot, peer)].channels,
                __ATOMIC_ACQUIRE))
            continue;
        MUST(gda_comm_counters(self->comm, peer, 0, &counters));
        usage.peers++;
        usage.bytes += counters.bytes;
    }
    ranks_barrier();
    return usage;
}

static void follow_the_plan(struct rank *self)
{
    static const enum gda_func funcs[] = {GDA_FUNC_ALL_REDUCE, GDA_FUNC_BROADCAST,
                                          GDA_FUNC_REDUCE_SCATTER, GDA_FUNC_ALL_TO_ALL};
    char *data = stage_window(self, BYTES);

    for (size_t i = 0; i < 2 * COUNT_OF(funcs); i++) {
        uint64_t bytes = i % 2 ? 300001 / (workload_is_sliced(funcs[i / 2]) ? self->size : 1) : 8;
        struct gda_described_call call = {funcs[i / 2], bytes, 1, (unsigned)self->size,
                                          &self->comm->boot.options};
        struct gda_plan_summary plan;
        struct usage before = usage_so_far(self), all[GDA_MAX_TEAM], most = {0, 0};
        rig_try(self, &(struct workload){call.func, GDA_UINT8, .count = bytes, .send = data,
                                         .recv = data + BYTES / 2});
        struct usage own = usage_so_far(self);
        own.bytes -= before.bytes;
        MUST(gda_comm_share(self->comm, &own, sizeof own, all));
        for (int rank = 0; rank < self->size; rank++)
            most =
                (struct usage){MAX(most.peers, all[rank].peers), MAX(most.bytes, all[rank].bytes)};
        MUST(gda_private_describe(&call, &plan));
        CHECK(most.peers == plan.peers);
        /* A signature has 16 bytes. */
        CHECK(most.bytes >= plan.traffic.bytes &&
              most.bytes <= plan.traffic.bytes + 16 * MAX(plan.peers, plan.traffic.signals));
        CHECK(call.func == GDA_FUNC_ALL_TO_ALL || most.peers <= 5 || self->size == 10);
    }
}

static void a_call_connects_and_sends_what_its_plan_says(void)
{
    bool chosen = on_gpu;

    /* The plan is for ranks that do not share a GPU. */
    on_gpu = false;
    rig_run((struct rig){8, follow_the_plan, 1, .radix = 2});
    rig_run((struct rig){9, follow_the_plan, 1, .team_size = 2, .radix = 3});
    rig_run((struct rig){10, follow_the_plan, .channels = 1});
    on_gpu = chosen;
}

static void exchange_along_rails(struct rank *self)
{
    static const enum gda_func funcs[] = {GDA_FUNC_ALL_TO_ALL, GDA_FUNC_ALL_TO_ALL_V};
    char *data = stage_window(self, BYTES);

    rig_shrink(self);
    for (size_t i = 0; i < COUNT_OF(funcs); i++)
        rig_try(self, &(struct workload){funcs[i], GDA_UINT8, .count = 5001, .send = data,
                                         .recv = data + BYTES / 4,
                                         .parts = (uint64_t *)(data + BYTES / 2)});
    CHECK(usage_so_far(self).peers == 2);
}

static void an_all_to_all_connects_only_the_ranks_of_a_rail(void)
{
    rig_run((struct rig){9, exchange_along_rails, .team_size = 3});
}

static void call_each_collective(struct rank *self)
{
    static const enum gda_func funcs[] = {
        GDA_FUNC_ALL_REDUCE, GDA_FUNC_REDUCE_SCATTER, GDA_FUNC_ALL_GATHER,  GDA_FUNC_BROADCAST,
        GDA_FUNC_REDUCE,     GDA_FUNC_ALL_TO_ALL,     GDA_FUNC_ALL_TO_ALL_V};
    char *data = stage_window(self, BYTES);

    rig_shrink(self);
    for (uint64_t i = 0; i < 2 * COUNT_OF(funcs); i++) {
        uint64_t random = reference_random(i, (uint64_t)self->size, 0);
        rig_try(self, &(struct workload){funcs[i / 2], GDA_INT32,
                                         .root = i % 2 ? self->size - 1 : (int)(random % 3),
                                         .count = i % 2 ? 600 + random % 400 : 1, .seed = i,
                                         .send = data, .recv = data + BYTES / 4,
                                         .parts = (uint64_t *)(data + BYTES / 2)});
    }
    MUST(gda_comm_barrier(self->comm, self->stream));
    MUST(gda_comm_sync(self->comm, self->stream));
}

/* Teams of 3 and 3 become 2 and 3, in reverse order, and one rank is left alone. */
static void split_unequally(struct rank *self)
{
    struct rank part = *self;

    MUST(gda_comm_split(self->comm, self->rank == 5, -self->rank, &part.comm));
    part.rank = gda_comm_rank(part.comm);
    part.size = gda_comm_size(part.comm);
    if (part.size > 1) {
        call_each_collective(&part);
        CHECK(part.comm->boot.smallest_team == 2 && rig_crossings(&part) == 0);
    }
    ranks_barrier();
    MUST(gda_comm_destroy(part.comm));
}

static void cross_rails(struct rank *self)
{
    MUST(gda_comm_barrier(self->comm, self->stream));
    MUST(gda_comm_sync(self->comm, self->stream));
    ranks_barrier();
    CHECK(rig_crossings(self) == (self->rank == 2 ? 1 : self->rank));
}

static void collectives_keep_to_rails_between_unequal_teams(void)
{
    rig_run((struct rig){4, call_each_collective, .hosts = "abbb", .separate_rails = true});
    rig_run((struct rig){9, call_each_collective, .team_size = 4, .separate_rails = true});
    rig_run((struct rig){9, call_each_collective, .hosts = "abcbcacbc", .radix = 2,
                         .separate_rails = true});
    rig_run((struct rig){6, split_unequally, .team_size = 3, .separate_rails = true});
    /* With cross-nic on, the rig's check would fail. */
    rig_run((struct rig){3, cross_rails, .team_size = 2});
}

/* Rank 1's output is in no window. Each call's buffers are overwritten as soon as it ends. */
static void copy_between_windows(struct rank *self)
{
    const struct gda_collectives *state = &self->comm->collectives;
    const uint64_t bytes = (on_gpu ? 120011 : 30011) / (state->boot->largest_team > 1 ? 4 : 1);
    struct rig_memory memory = rig_memory(self, 2 * BYTES);
    const struct gda_schedule *schedule = &state->inter.schedule;

    rig_shrink(self);
    for (int i = 0; i < 8; i++) {
        char *base = self->rank == 1 && i < 4 ? memory.ordinary : memory.window;
        struct workload work = {i % 2 ? GDA_FUNC_BROADCAST : GDA_FUNC_ALL_GATHER,
                                GDA_UINT8,
                                .root = i % 2 * i % self->size,
                                .count = i % 2 ? 4 * bytes : bytes,
                                .seed = (uint64_t)i,
                                .send = base,
                                .recv = base + BYTES};
        if (i % 4 >= 2)
            workload_in_place(&work, self->comm, work.recv);
        rig_try(self, &work);
        rig_paint(self, base + BYTES, 6 * bytes);
        bool direct =
            !self->comm->rma.stage_on_host &&
            (i % 2 || (!schedule->top && self->size % self->comm->boot.largest_team == 0));
        CHECK(schedule->uses_outputs == direct &&
              (state->inter.output != 0) == (direct && base == memory.window));
    }
    rig_free(self, &memory);
}

/* With three levels, a slot can be written from one while the NIC still has to read it for another.
 */
static void long_copies_go_straight_between_windows(void)
{
    rig_run((struct rig){3, copy_between_windows, .channels = 2, .blocks = 2});
    rig_run((struct rig){5, copy_between_windows, .radix = 2});
    rig_run((struct rig){6, copy_between_windows, .team_size = 2, .blocks = 1});
    rig_run((struct rig){5, copy_between_windows, .team_size = 3, .blocks = 1});
}

/* The first calls tell the neighbours of a buffer. The second buffer takes the first one's place.
 */
static void copy_between_buffers(struct rank *self)
{
    const uint64_t bytes = on_gpu ? 30011 : 7001;

    rig_shrink(self);
    for (uint64_t round = 0; round < 2; round++) {
        struct rig_memory memory = rig_registered(self, 2 * BYTES);
        uint64_t straight = 0;
        for (uint64_t i = 0; i < 1000 && straight < 2; i++) {
            bool own, all[GDA_MAX_TEAM];
            rig_try(self, &(struct workload){
                              i % 2 ? GDA_FUNC_BROADCAST : GDA_FUNC_ALL_GATHER, GDA_UINT8,
                              .root = (int)(i % 2), .count = i % 2 ? 4 * bytes : bytes, .seed = i,
                              .send = memory.ordinary, .recv = memory.ordinary + BYTES});
            own = self->comm->collectives.inter.output || self->comm->rma.stage_on_host;
            MUST(gda_comm_share(self->comm, &own, sizeof own, all));
            straight += !memchr(all, false, (size_t)self->size);
        }
        CHECK(straight == 2);
        rig_free(self, &memory);
    }
}

static void long_copies_go_straight_between_registered_buffers(void)
{
    rig_run((struct rig){3, copy_between_buffers, .channels = 2, .blocks = 1});
    rig_run((struct rig){4, copy_between_buffers, .team_size = 2, .blocks = 1});
}

/* Making 32,767 windows takes a minute, so the free numbers are only marked as taken. */
static void run_out_of_numbers(struct rank *self)
{
    static gda_window taken;
    gda_window **numbered = self->comm->window_table.numbered, *window;
    struct rig_memory memory = rig_registered(self, BYTES);
    unsigned made = 0;

    for (unsigned i = 0; i < GDA_MAX_WINDOWS; i++)
        if (!numbered[i])
            numbered[i] = &taken;
    if (self->rank == 0)
        MUST(gda_buffer_deregister(memory.buffer));
    CHECK(gda_window_alloc(self->comm, 8, &window) == GDA_ERR_NO_MEMORY);
    if (self->rank == 1)
        MUST(gda_buffer_deregister(memory.buffer));
    while (gda_window_alloc(self->comm, 8, &window) == GDA_OK)
        made++;
    CHECK(made == (self->comm->rma.stage_on_host ? 0 : self->comm->engine->exports->count));

    MUST(gda_buffer_register(self->comm, memory.ordinary, BYTES, &memory.buffer));
    for (int turn = 0; turn < 3; turn++)
        rig_try(self, &(struct workload){GDA_FUNC_BROADCAST, GDA_INT32, .count = BYTES / 4,
                                         .send = memory.ordinary, .recv = memory.ordinary});
    rig_free(self, &memory);
}

static void windows_take_the_last_numbers_unless_a_rank_has_a_buffer(void)
{
    rig_run((struct rig){2, .body = run_out_of_numbers});
}

/* The others then send their last credits to a rank that has gone. */
static void leave_at_once(struct rank *self)
{
    struct rig_memory memory = rig_memory(self, BYTES);
    struct rank own = *self;
    gda_exchange exchange;
    gda_comm_options options = stage_options(self, &exchange);

    options.paths = rig_path;
    options.independent = true;
    MUST(gda_comm_create(&options, &own.comm));
    rig_try(&own, &(struct workload){GDA_FUNC_BROADCAST, GDA_INT32, .count = BYTES / 4,
                                     .send = memory.ordinary, .recv = memory.ordinary});
    MUST(gda_comm_destroy(own.comm));
    rig_free(self, &memory);
}

static void an_independent_rank_may_leave_as_soon_as_its_call_ends(void)
{
    bool chosen = on_gpu;

    /* Freeing a GPU's memory would wait for the other ranks' kernels. */
    on_gpu = false;
    rig_run((struct rig){3, .body = leave_at_once});
    on_gpu = chosen;
}

/* An independent communicator of 3 and 1 ranks, in which rank 0 forwards for ranks 1 and 2. */
static struct rank on_separate_rails(const struct rank *self)
{
    struct rank own = *self;
    gda_exchange exchange;
    gda_comm_options options = stage_options(self, &exchange);

    options.paths = rig_path | GDA_PATH_MAPPED;
    options.cross_nic = GDA_SWITCH_OFF;
    options.independent = true;
    options.team_size = 3;
    MUST(gda_comm_create(&options, &own.comm));
    return own;
}

/* Ranks 0 and 1 leave at once. */
static void outlast_the_forwarder(struct rank *self)
{
    struct rank own = on_separate_rails(self);
    int32_t values[2] = {self->rank, -1};
    int peer = 5 - self->rank;
    gda_transfer both[] = {{values, 1, GDA_INT32, peer, false},
                           {values + 1, 1, GDA_INT32, peer, true}};

    if (self->rank >= 2) {
        ranks_sleep(50000);
        MUST(gda_send_recv(both, 2, NULL, own.comm, NULL));
        CHECK(values[1] == peer);
    }
    MUST(gda_comm_destroy(own.comm));
}

/* The forwarder's engine stands still while rank 2 takes its data and leaves. A sender that waited
 * for the credit would take rank 2 for lost, if that went first. */
static void leave_behind_the_credit(struct rank *self)
{
    struct rank own = on_separate_rails(self);
    gda_transfer_options buffered = {sizeof buffered, .buffered = true};
    gda_transfer one = {&(int32_t){0}, 1, GDA_INT32, 5 - self->rank, self->rank == 2};
    uint64_t time = 0, times[4];

    if (self->rank == 3) {
        MUST(gda_send_recv(&one, 1, &buffered, own.comm, NULL));
        MUST(gda_comm_destroy(own.comm));
    }
    ranks_barrier();
    if (self->rank == 0)
        pthread_mutex_lock(&own.comm->net.lock);
    ranks_barrier();
    if (self->rank == 0) {
        ranks_sleep(100000);
        time = gda_now();
        pthread_mutex_unlock(&own.comm->net.lock);
    }
    if (self->rank == 2)
        MUST(gda_send_recv(&one, 1, &buffered, own.comm, NULL));
    if (self->rank < 3)
        MUST(gda_comm_destroy(own.comm));
    time = time ? time : gda_now();
    MUST(gda_comm_share(self->comm, &time, sizeof time, times));
    CHECK(times[2] > times[0]);
}

static void lose_the_forwarder(struct rank *self)
{
    struct rank own = on_separate_rails(self);

    if (self->rank >= 2) {
        gda_comm_lose(own.comm, 0, "rank 0 has ended");
        CHECK_FAILS(gda_recv(&(int32_t){0}, 1, GDA_INT32, 5 - self->rank, own.comm, NULL),
                    GDA_ERR_ABORTED, "rank 0 has ended");
    }
    ranks_barrier();
    gda_comm_destroy(own.comm);
}

static void forwarding_outlasts_a_rank_that_leaves_but_not_a_lost_one(void)
{
    bool chosen = on_gpu;

    on_gpu = false;
    if (as_processes)
        rig_run((struct rig){4, .body = outlast_the_forwarder});
    rig_run((struct rig){4, .body = leave_behind_the_credit});
    rig_run((struct rig){4, .body = lose_the_forwarder});
    on_gpu = chosen;
}

static enum gda_func func_in_vain;
static int gone_rank;

/* Of rank 1's two peers, the one that it waits for first makes no call, and the other has gone. */
static void wait_in_vain(struct rank *self)
{
    struct rank own = *self;
    gda_exchange exchange;
    gda_comm_options options = stage_options(self, &exchange);

    options.paths = self->comm->boot.options.paths;
    options.independent = true;
    MUST(gda_comm_create(&options, &own.comm));
    char *data = stage_window(&own, 64);
    struct workload work = {func_in_vain, GDA_INT8, .count = 8, .send = data, .recv = data + 32};
    rig_try(&own, &work);
    ranks_barrier();
    if (self->rank == 1) {
        gda_comm_lose(own.comm, gone_rank, "it has ended");
        ranks_set_timeout(&own, 20 * GDA_SECOND);
        CHECK_FAILS(rig_launch(&own, &work), GDA_ERR_ABORTED, "it has ended");
    }
    ranks_barrier();
    gda_comm_destroy(own.comm);
}

static void a_rank_that_waits_for_an_idle_one_finds_that_another_has_gone(void)
{
    bool chosen = on_gpu;

    /* A GPU has a lane for each. */
    on_gpu = false;
    func_in_vain = GDA_FUNC_ALL_TO_ALL;
    gone_rank = 0;
    rig_run((struct rig){3, .body = wait_in_vain});
    func_in_vain = GDA_FUNC_ALL_REDUCE;
    rig_run((struct rig){3, .body = wait_in_vain});
    func_in_vain = GDA_FUNC_REDUCE;
    gone_rank = 2;
    rig_run((struct rig){3, .body = wait_in_vain});
    ranks_run((struct world){3, wait_in_vain, .paths = GDA_PATH_MAPPED});
    on_gpu = chosen;
}

static void in_parts(struct rank *self)
{
    struct rank part = *self;

    MUST(gda_comm_split(self->comm, self->rank % 2, -self->rank, &part.comm));
    part.rank = gda_comm_rank(part.comm);
    part.size = gda_comm_size(part.comm);
    char *data = stage_window(&part, 65536);
    for (uint64_t count = 1; count < 5000; count *= 70) {
        struct workload work = {GDA_FUNC_REDUCE_SCATTER, GDA_FLOAT32,  GDA_AVG,
                                .count = count,          .send = data, .recv = data};
        workload_in_place(&work, part.comm, data);
        rig_try(&part, &work);
        /* To the parent, the part's window is ordinary memory. */
        rig_try(self, &(struct workload){GDA_FUNC_ALL_REDUCE, GDA_INT32, .count = count,
                                         .send = data, .recv = data});
    }
    ranks_barrier();
    MUST(gda_comm_destroy(part.comm));
}

static void a_split_has_collectives_of_its_own(void)
{
    ranks_run((struct world){5, .body = in_parts});
}

/* Processes cannot map such memory, and reach it through the engine if at all. */
static void in_the_callers_window(struct rank *self)
{
    struct rig_memory memory = rig_memory(self, 2 * BYTES);
    gda_window *window = NULL;

    MUST(gda_window_register(self->comm, memory.ordinary, BYTES, &window));
    for (uint64_t bytes = BYTES / 2; bytes <= 2 * BYTES; bytes *= 4)
        rig_try(self, &(struct workload){GDA_FUNC_ALL_REDUCE, GDA_INT32, .count = bytes / 4,
                                         .send = memory.ordinary, .recv = memory.ordinary});
    MUST(gda_window_free(window));
    rig_free(self, &memory);
}

static void a_buffer_may_lie_in_or_run_past_registered_memory(void)
{
    rig_run((struct rig){2, in_the_callers_window, .team_size = 2});
}

/* A rank's place in its team is not its rank here. */
static void along_rails(struct rank *self)
{
    gda_comm *rail = stage_parity_comm(self);
    int next = self->rank + 2 < self->size ? self->rank + 2 : self->rank % 2;
    int before =
        self->rank >= 2 ? self->rank - 2 : self->size - 1 - (self->size - 1 - self->rank) % 2;
    int32_t *data = (int32_t *)stage_window(self, 8), got = -1;
    gda_transfer ring[] = {{data, 1, GDA_INT32, next, false},
                           {data + 1, 1, GDA_INT32, before, true}};

    CHECK_FAILS(gda_comm_barrier(rail, self->stream), GDA_ERR_UNREACHABLE, "needs all 5 ranks");
    CHECK_FAILS(gda_send(data, 1, GDA_INT32, !(self->rank % 2), rail, self->stream),
                GDA_ERR_UNREACHABLE, "not connected");
    ranks_copy(self, data, &self->rank, sizeof self->rank);
    MUST(gda_send_recv(ring, 2, NULL, rail, self->stream));
    MUST(gda_comm_sync(rail, self->stream));
    ranks_copy(self, &got, data + 1, sizeof got);
    CHECK(got == before);
    MUST(gda_comm_destroy(rail));
}

static void a_rail_has_sends_but_no_collectives(void)
{
    ranks_run((struct world){5, .body = along_rails});
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(traffic_is_spread_over_channels_and_does_not_grow_with_a_team),
        TEST(a_barrier_covers_puts_to_other_teams),
        TEST(a_barrier_opens_with_a_signature),
        TEST(the_mean_of_equal_values_is_that_value),
        TEST(a_mean_fits_and_keeps_the_released_bits),
        TEST(a_call_connects_and_sends_what_its_plan_says),
        TEST(an_all_to_all_connects_only_the_ranks_of_a_rail),
        TEST(collectives_keep_to_rails_between_unequal_teams),
        TEST(long_copies_go_straight_between_windows),
        TEST(long_copies_go_straight_between_registered_buffers),
        TEST(windows_take_the_last_numbers_unless_a_rank_has_a_buffer),
        TEST(an_independent_rank_may_leave_as_soon_as_its_call_ends),
        TEST(a_rank_that_waits_for_an_idle_one_finds_that_another_has_gone),
        TEST(forwarding_outlasts_a_rank_that_leaves_but_not_a_lost_one),
        TEST(a_split_has_collectives_of_its_own),
        TEST(a_buffer_may_lie_in_or_run_past_registered_memory),
        TEST(a_rail_has_sends_but_no_collectives),
    };
    rig_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}
