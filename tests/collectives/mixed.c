/* Seeded sequences of all the collectives give the reference's bits, wherever their buffers are. */
#include <limits.h>

#include "tests/collectives/rig.h"

#define GUARD 32
#define BATCH 12

static const enum gda_func sites[] = {
    GDA_FUNC_ALL_REDUCE, GDA_FUNC_REDUCE_SCATTER, GDA_FUNC_REDUCE,       GDA_FUNC_ALL_GATHER,
    GDA_FUNC_BROADCAST,  GDA_FUNC_ALL_TO_ALL,     GDA_FUNC_ALL_TO_ALL_V, GDA_FUNC_ALL_REDUCE,
    GDA_FUNC_SEND,       GDA_FUNC_BARRIER,
};

static struct sequence {
    uint64_t seed, batches;
    uint64_t largest; /* bytes of a whole buffer */
    bool shrunk;
} sequence;

/* If not 0, the blocks that the process may keep, as if other communicators were open. */
static uint16_t budget;
/* Draws only what a short two-shot takes, apart from the size. */
static bool only_short;

static uint64_t random_bytes(const struct rank *self, uint64_t seed, bool sliced)
{
    uint64_t random = reference_random(seed, 0, 0), packets = stage_packet_bytes(self);
    uint64_t most = sequence.largest / (sliced ? (uint64_t)self->size : 1), bytes;

    switch (reference_random(seed, 0, 1) % 8) {
    case 0: bytes = random % 40; break;
    case 1: bytes = random % packets; break;
    case 2: bytes = packets - 8 + random % 24; break;
    case 3: bytes = random % most / 16 * 16; break;
    case 4: bytes = random % (most / 16); break;
    case 5: bytes = random % (packets * 2 * (uint64_t)self->size) / 8 * 8 + random % 3 / 2; break;
    default: bytes = random % most;
    }
    return bytes < most ? bytes : most;
}

static size_t room_of(void)
{
    return (sequence.largest + 1023) / 256 * 256;
}

/* In some calls all ranks make the same choices of memory and alignment, and in some their own. */
static char *place(const struct rank *self, const struct rig_memory *memory, uint64_t seed,
                   size_t slot, size_t element)
{
    uint64_t common = reference_random(seed, slot % 2, 2);
    uint64_t own = reference_random(seed, slot % 2, 100 + (uint64_t)self->rank);
    uint64_t kind = reference_random(seed, 0, 3) % 4, skew = common % 3 == 0 ? own : common;
    bool ordinary = kind == 3 ? own >> 8 & 1 : kind == 2;

    return (ordinary ? memory->ordinary : memory->window) + slot * room_of() + 2 * GUARD +
           (common % 3 == 1 ? 0 : (skew >> 16) % 16 * element);
}

static void make_short(const struct rank *self, struct workload *work)
{
    static const gda_type types[] = {GDA_FLOAT32, GDA_FLOAT16, GDA_BFLOAT16};
    uint64_t random = reference_random(work->seed, 0, 12);
    uint64_t bytes =
        random % sequence.largest / (workload_is_sliced(work->func) ? (uint64_t)self->size : 1);

    work->type = types[(random >> 40) % COUNT_OF(types)];
    work->op = workload_reduces(work->func) && random >> 50 & 1 ? GDA_AVG : GDA_SUM;
    work->count = bytes / 16 * 16 / reference_size(work->type);
}

static struct workload draw(const struct rank *self, const struct rig_memory *memory, uint64_t seed,
                            size_t index)
{
    struct workload work = {
        .func = sites[reference_random(seed, 0, 4) % COUNT_OF(sites)],
        .type = (gda_type)(reference_random(seed, 0, 5) % REFERENCE_TYPES),
        .seed = seed,
        .parts =
            (uint64_t *)(memory->window + 2 * BATCH * room_of()) + 2 * (size_t)self->size * index,
    };

    if (workload_reduces(work.func))
        work.op =
            (int)(reference_random(seed, 0, 6) % 2 * reference_random(seed, 0, 7) % REFERENCE_OPS);
    if (workload_has_root(work.func))
        work.root = (int)(reference_random(seed, 0, 8) % (uint64_t)self->size);
    if (work.func != GDA_FUNC_BARRIER)
        work.count =
            random_bytes(self, seed, workload_is_sliced(work.func)) / reference_size(work.type);
    if (only_short && work.func != GDA_FUNC_BARRIER)
        make_short(self, &work);
    size_t element = reference_size(work.type);
    work.send = place(self, memory, seed, 2 * index, element);
    work.recv = place(self, memory, seed, 2 * index + 1, element);
    if (reference_random(seed, (uint64_t)self->rank, 9) % 4 == 0)
        workload_in_place(&work, self->comm, work.recv);
    return work;
}

/* What lies just outside the output, and outside the input where that holds it. */
static void guards_of(const struct rank *self, const struct workload *work, char *guards[2])
{
    size_t element = reference_size(work->type), sent = workload_sent(work, self->size) * element;
    bool inside = work->func == GDA_FUNC_REDUCE_SCATTER &&
                  (uintptr_t)work->recv - (uintptr_t)work->send <= sent;

    guards[0] = (inside ? work->send : work->recv) - GUARD;
    guards[1] =
        inside ? work->send + sent : work->recv + workload_received(work, self->size) * element;
}

static void run_sequence(struct rank *self)
{
    struct rig_memory memory = rig_memory(self, BATCH * (2 * room_of() + 16 * (size_t)self->size));
    struct workload works[BATCH];
    char *guards[BATCH][2];

    if (sequence.shrunk)
        rig_shrink(self);
    if (budget)
        rig_limit_blocks(self, budget);
    for (uint64_t batch = 0; batch < sequence.batches; batch++) {
        for (size_t i = 0; i < BATCH; i++) {
            works[i] = draw(self, &memory, sequence.seed + batch * BATCH + i, i);
            guards_of(self, &works[i], guards[i]);
            rig_paint(self, guards[i][0], GUARD);
            rig_paint(self, guards[i][1], GUARD);
            MUST(workload_fill(self->comm, &works[i]));
        }
        /* A GPU's copies can wait for kernels, which would be waiting for this rank. */
        if (on_gpu)
            ranks_barrier();
        for (size_t i = 0; i < BATCH; i++) {
            uint64_t delay = reference_random(works[i].seed, (uint64_t)self->rank, 10) % 2048;
            if (delay < 256)
                ranks_sleep((unsigned)delay);
            /* Every way of delivering results, whichever this device would choose. */
            self->comm->collectives.limits.reads_results =
                reference_random(works[i].seed, 0, 11) % 2;
            self->comm->collectives.limits.returns_results =
                !on_gpu && reference_random(works[i].seed, 0, 13) % 2;
            MUST(rig_launch(self, &works[i]));
        }
        MUST(gda_comm_sync(self->comm, self->stream));
        CHECK(!rig_activity(self->comm).call);
        if (on_gpu)
            ranks_barrier();
        for (size_t i = 0; i < BATCH; i++) {
            rig_check(self, &works[i]);
            CHECK(rig_is_painted(self, guards[i][0], GUARD) &&
                  rig_is_painted(self, guards[i][1], GUARD));
        }
    }
    rig_free(self, &memory);
}

/* GDA_TEST_SEED picks other sequences. */
static void run(struct rig rig, uint64_t batches, uint64_t largest, bool shrunk)
{
    static uint64_t runs;
    const char *seed = getenv("GDA_TEST_SEED");

    sequence = (struct sequence){1000 * ++runs + 1000000 * (seed ? strtoull(seed, NULL, 10) : 0),
                                 batches, largest, shrunk};
    rig.body = run_sequence;
    rig_run(rig);
}

static void at_each_number_of_ranks(void)
{
    static const int sizes[] = {1, 2, 3, 5, 8};

    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        run((struct rig){.size = sizes[i]},
            rig_path == GDA_PATH_MAPPED ? 60 / (uint64_t)sizes[i] : 3, on_gpu ? 400000 : 12000,
            true);
}

static void through_the_whole_staging(void)
{
    run((struct rig){.size = 2, .channels = 3}, 2, on_gpu ? 40000000 : 1200000, false);
    run((struct rig){.size = 3, .team_size = 2, .channels = 2}, 2, on_gpu ? 40000000 : 1200000,
        false);
}

static void with_teams_of_any_size(void)
{
    static const unsigned shapes[][2] = {{8, 4}, {5, 2}, {5, 4}, {11, 3}};

    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        run((struct rig){.size = (int)shapes[i][0], .team_size = shapes[i][1]}, 3,
            on_gpu ? 400000 : 12000, true);
}

/* Three levels of equal groups and of unequal ones, unequal teams, and groups that are large enough
 * for relays. */
static void on_several_levels(void)
{
    static const struct rig rigs[] = {
        {8, .team_size = 1, .radix = 2},
        {11, .team_size = 1, .radix = 3, .channels = 2},
        {5, .team_size = 1, .radix = 2, .blocks = 2},
        {11, .team_size = 2, .radix = 2},
        {10, .team_size = 1},
        {19, .team_size = 1, .radix = 10},
    };

    /* On host memory, tcp and the other paths share these out. A GPU skips the last, whose 19
     * ranks would all have to share it. */
    for (size_t i = !on_gpu && rig_path != GDA_PATH_TCP; i < COUNT_OF(rigs) - on_gpu;
         i += on_gpu ? 1 : 2)
        run(rigs[i], 2, on_gpu ? 400000 : 12000, true);
}

static void with_teams_whose_ranks_alternate(void)
{
    run((struct rig){.size = 5, .hosts = "ababa"}, 3, on_gpu ? 400000 : 12000, true);
    run((struct rig){.size = 7, .team_size = 3, .hosts = "abababa"}, 3, on_gpu ? 400000 : 12000,
        true);
}

static void on_any_grid(void)
{
    run((struct rig){.size = 2, .blocks = 1, .lanes = 5}, 3, on_gpu ? 100000 : 6000, true);
    run((struct rig){.size = 3, .team_size = 2, .channels = 2, .blocks = 3, .lanes = 2}, 3,
        on_gpu ? 100000 : 12000, true);
    run((struct rig){.size = 3, .blocks = 2, .lanes = 9}, 4, on_gpu ? 100000 : 12000, true);
    if (on_gpu)
        run((struct rig){.size = 2, .blocks = GDA_BARRIERS}, 6, 4000000, true);
}

/* With 1, the leaders do everything. With more, ranks keep different blocks from call to call. */
static void blocks_over_the_budget_are_adopted(void)
{
    for (budget = 1; budget < 12; budget += 6)
        run((struct rig){.size = 3, .blocks = 5}, 5, on_gpu ? 400000 : 12000, true);
    run((struct rig){.size = 2, .blocks = GDA_BUDGET_GROUP + 2}, 1, on_gpu ? 4000000 : 12000, true);
    budget = 0;
}

static void short_two_shots(void)
{
    only_short = true;
    for (int size = 2; size <= 8; size += size / 2)
        run((struct rig){.size = size, .blocks = 2, .lanes = 5}, 4,
            on_gpu ? 220000 : 500 * (uint64_t)size, true);
    run((struct rig){.size = 8}, 4, on_gpu ? 1100000 : 2000, true);
    only_short = false;
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(on_several_levels),
        TEST(at_each_number_of_ranks),
        TEST(through_the_whole_staging),
        TEST(with_teams_of_any_size),
        TEST(on_any_grid),
        TEST(blocks_over_the_budget_are_adopted),
        TEST(short_two_shots),
        TEST(with_teams_whose_ranks_alternate),
    };
    rig_choose(&argc, &argv);
    /* Only a NIC leads to a host that is not there. */
    bool nic = rig_path == GDA_PATH_VERBS || rig_path == GDA_PATH_DIRECT;
    bool no_levels = rig_path == GDA_PATH_MAPPED || as_processes;
    return suite_run(argc, argv, tests + no_levels, COUNT_OF(tests) - no_levels - !nic);
}
