/* All-to-all-v: counts that are learnt, checked, skewed, changed between replays, or too large. */
#include "tests/collectives/rig.h"

#define RANKS 5
#define ROOM 40000

struct arrays {
    uint64_t send_counts[RANKS], send_offsets[RANKS], recv_counts[RANKS], recv_offsets[RANKS];
};

struct exchange {
    struct rank *self;
    struct rig_memory memory;
    char *send, *recv;
    struct arrays own, *arrays;
    gda_parts parts;
};

enum skew {
    ALL_EMPTY,
    SOME_EMPTY,
    ALL_TO_ONE,
    ONE_TO_ALL,
    SKEWS,
};

static uint64_t count_of(uint64_t seed, int from, int to)
{
    uint64_t random = reference_random(seed, (uint64_t)from, (uint64_t)to);
    uint64_t odd = random % (ROOM / RANKS - 8) | 1;

    switch (seed % SKEWS) {
    case SOME_EMPTY: return random >> 62 ? odd >> (random >> 32) % 12 : 0;
    case ALL_TO_ONE: return to == (int)(seed % RANKS) ? odd : 0;
    case ONE_TO_ALL: return from == (int)(seed % RANKS) ? odd : 0;
    default: return 0;
    }
}

static char byte_of(uint64_t seed, int from, int to, uint64_t at)
{
    return (char)(reference_random(seed, (uint64_t)from, RANKS + (uint64_t)to) + at * 7 + at / 251);
}

static struct exchange open_exchange(struct rank *self, unsigned flags, bool ordinary)
{
    struct exchange it = {self, .memory = rig_memory(self, 2 * ROOM + sizeof(struct arrays))};

    it.send = ordinary ? it.memory.ordinary : it.memory.window;
    it.recv = it.send + ROOM;
    it.arrays = (struct arrays *)(it.memory.ordinary + 2 * ROOM);
    it.parts = (gda_parts){sizeof it.parts,
                           it.arrays->send_counts,
                           it.arrays->send_offsets,
                           it.arrays->recv_counts,
                           it.arrays->recv_offsets,
                           ROOM,
                           ROOM,
                           flags};
    rig_shrink(self);
    return it;
}

/* Parts lie in reverse order and apart, except where the receiver is to pack them. */
static void plan(struct exchange *it, uint64_t seed)
{
    int rank = it->self->rank;
    uint64_t sent = 0, received = 0;

    for (int peer = RANKS - 1; peer >= 0; peer--) {
        it->own.send_counts[peer] = count_of(seed, rank, peer);
        it->own.send_offsets[peer] = sent;
        it->own.recv_counts[peer] =
            it->parts.flags & GDA_LEARN_COUNTS ? 77 : count_of(seed, peer, rank);
        it->own.recv_offsets[peer] = received;
        sent += count_of(seed, rank, peer) + 1;
        received += count_of(seed, peer, rank) + 3;
    }
}

static void fill(struct exchange *it, uint64_t seed)
{
    int rank = it->self->rank;
    char data[ROOM] = {0};

    for (int peer = 0; peer < RANKS; peer++)
        for (uint64_t at = 0; at < count_of(seed, rank, peer); at++)
            data[it->own.send_offsets[peer] % ROOM + at] = byte_of(seed, rank, peer, at);
    ranks_copy(it->self, it->send, data, ROOM);
    ranks_copy(it->self, it->arrays, &it->own, sizeof it->own);
    rig_paint(it->self, it->recv, ROOM);
    ranks_barrier();
}

static gda_status launch(const struct exchange *it)
{
    return gda_all_to_all_v(it->send, it->recv, &it->parts, GDA_UINT8, it->self->comm,
                            it->self->stream);
}

static void check(struct exchange *it, uint64_t seed)
{
    int rank = it->self->rank;
    char got[ROOM], expected[ROOM];
    struct arrays after;
    uint64_t packed = 0;

    MUST(gda_comm_sync(it->self->comm, it->self->stream));
    ranks_copy(it->self, &after, it->arrays, sizeof after);
    ranks_copy(it->self, got, it->recv, ROOM);
    memset(expected, 0x5a, ROOM);
    for (int peer = 0; peer < RANKS; peer++) {
        uint64_t count = count_of(seed, peer, rank);
        uint64_t offset = it->parts.flags & GDA_PACK_OFFSETS ? packed : it->own.recv_offsets[peer];
        CHECK(after.recv_counts[peer] == count && after.recv_offsets[peer] == offset);
        for (uint64_t at = 0; at < count; at++)
            expected[offset + at] = byte_of(seed, peer, rank, at);
        packed += count;
    }
    CHECK(memcmp(got, expected, ROOM) == 0);
}

/* On a GPU, each form is captured once and then replayed with other counts. */
static void every_skew(struct rank *self)
{
    const struct gda_backend *backend = self->comm->device.backend;

    for (unsigned flags = 0; flags <= (GDA_LEARN_COUNTS | GDA_PACK_OFFSETS); flags++) {
        struct exchange it =
            open_exchange(self, flags, flags == 1 || (flags == 2 && self->rank % 2));
        void *graph = NULL;
        if (on_gpu) {
            MUST(backend->graph_begin(self->stream));
            MUST(launch(&it));
            MUST(backend->graph_end(self->stream, &graph));
        }
        for (uint64_t seed = 0; seed < 2 * SKEWS; seed++) {
            plan(&it, seed);
            fill(&it, seed);
            MUST(graph ? backend->graph_launch(graph, self->stream) : launch(&it));
            check(&it, seed);
        }
        ranks_barrier();
        if (graph)
            backend->graph_free(graph);
        rig_free(self, &it.memory);
    }
}

static void empty_odd_and_lopsided_parts_arrive(void)
{
    rig_run((struct rig){RANKS, every_skew, .team_size = 3});
    rig_run((struct rig){RANKS, every_skew, .blocks = 2, .lanes = 2, .team_size = 4});
}

static const struct mistake {
    unsigned flags;
    gda_status status;
    const char *text;
    int64_t capacity, count; /* what is added to rank 1's, from what fits exactly */
    uint64_t recv_offset, send_offset;
} mistakes[] =
    {
        {GDA_LEARN_COUNTS | GDA_PACK_OFFSETS, GDA_ERR_INVALID,
         "all_to_all_v: rank 1 has no room in its receive buffer for the part from rank 4",
         .capacity = -1},
        {0, GDA_ERR_INVALID, "no room in its receive buffer for the part from rank 2",
         .recv_offset = UINT64_MAX - 1},
        {0, GDA_ERR_MISMATCH, "all_to_all_v: ranks 1 and 2 disagree on the count", .count = 1},
        {0, GDA_ERR_INVALID, "rank 1 has no room in its send buffer for its part to rank 1",
         .send_offset = ROOM},
},
  *mistake;

static void make_mistake(struct rank *self)
{
    const uint64_t seed = 6; /* everything goes to rank 1 */
    struct exchange it = open_exchange(self, mistake->flags, false);
    uint64_t total = 0;

    plan(&it, seed);
    for (int peer = 0; peer < RANKS; peer++)
        total += count_of(seed, peer, 1);
    if (self->rank == 1) {
        it.parts.recv_capacity = mistake->capacity ? total + (uint64_t)mistake->capacity : ROOM;
        it.own.recv_counts[2] += (uint64_t)mistake->count;
        it.own.recv_offsets[2] =
            mistake->recv_offset ? mistake->recv_offset : it.own.recv_offsets[2];
        it.own.send_offsets[1] += mistake->send_offset;
    }
    fill(&it, seed);
    launch(&it);
    CHECK_FAILS(gda_comm_sync(self->comm, self->stream), mistake->status, mistake->text);
    CHECK(rig_is_painted(self, it.recv, ROOM));
    rig_free(self, &it.memory);
}

static void a_part_that_does_not_fit_is_an_error_and_writes_nothing(void)
{
    for (mistake = mistakes; mistake < mistakes + COUNT_OF(mistakes); mistake++)
        rig_run((struct rig){RANKS, make_mistake, .blocks = 2, .team_size = 2, .fails = true});
}

static void refusals(struct rank *self)
{
    struct exchange it = open_exchange(self, GDA_LEARN_COUNTS, false), bad;

#define REFUSES(change, text)                                                                      \
    bad = it;                                                                                      \
    (change);                                                                                      \
    CHECK_FAILS(launch(&bad), GDA_ERR_INVALID, text)
    REFUSES(bad.parts.flags = 4, "not a set of flags");
    REFUSES(bad.parts.send_counts = NULL, "send_counts is");
    REFUSES(bad.parts.recv_offsets = NULL, "recv_offsets is");
    REFUSES(bad.parts.recv_counts = it.arrays->send_offsets + 1, "overlaps send_offsets");
    REFUSES(bad.parts.send_capacity = SIZE_MAX, "do not fit");
    REFUSES(bad.recv = it.send + ROOM - 1, "recv overlaps send");
    CHECK_FAILS(gda_all_to_all_v(it.send, it.recv, NULL, GDA_INT8, self->comm, NULL),
                GDA_ERR_INVALID, "parts is NULL");
    plan(&it, 1);
    fill(&it, 1);
    MUST(launch(&it));
    check(&it, 1);
    rig_free(self, &it.memory);
}

static void bad_arguments_are_refused_and_harm_nothing(void)
{
    rig_run((struct rig){RANKS, .body = refusals});
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(empty_odd_and_lopsided_parts_arrive),
        TEST(a_part_that_does_not_fit_is_an_error_and_writes_nothing),
        TEST(bad_arguments_are_refused_and_harm_nothing),
    };
    rig_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}
