/* NCCL's calls with a thread or a process for each rank. tests/collectives has the arithmetic. */
#include <unistd.h>

#include "tests/nccl/ranks.h"

void reduce_each_way(struct rig *rig, size_t count)
{
    int root = rig->size / 2, last = rig->size - 1;
    int32_t *send = rig->send, *recv = rig->recv;

    rig_reset(rig);
    OK(ncclReduce(send, rig->rank == root ? recv : NULL, INTS(count), ncclSum, root, ON(rig)));
    CHECK(rig_holds(rig, recv, count, rig->rank == root ? ALL(rig) : 0, 0));
    OK(ncclAllReduce(send, recv, INTS(count), ncclMax, ON(rig)));
    CHECK(rig_holds(rig, recv, count, 1U << last, 0));
    OK(ncclReduceScatter(send, recv, INTS(count), ncclSum, ON(rig)));
    CHECK(rig_holds(rig, recv, count, ALL(rig), count * (size_t)rig->rank));
    OK(ncclAllReduce(send, send, INTS(count), ncclSum, ON(rig)));
    CHECK(rig_holds(rig, send, count, ALL(rig), 0));
    CHECK(rig_holds(rig, recv + count, 1, 0, 0));
}

static void copy_each_way(struct rig *rig, size_t count)
{
    int root = rig->size / 2;
    size_t own = count * (size_t)rig->rank;
    int32_t *send = rig->send, *recv = rig->recv;
    bool is_root = rig->rank == root;

    rig_reset(rig);
    OK(ncclGather(send, is_root ? recv : NULL, INTS(count), root, ON(rig)));
    for (int from = 0; from < rig->size; from++)
        CHECK(rig_holds(rig, recv + count * (size_t)from, count, is_root ? 1U << from : 0, 0));
    OK(ncclAlltoAll(send, recv, INTS(count), ON(rig)));
    for (int from = 0; from < rig->size; from++)
        CHECK(rig_holds(rig, recv + count * (size_t)from, count, 1U << from, own));
    OK(ncclAllGather(send + 1, recv, INTS(count), ON(rig)));
    for (int from = 0; from < rig->size; from++)
        CHECK(rig_holds(rig, recv + count * (size_t)from, count, 1U << from, 1));
    OK(ncclScatter(is_root ? send : NULL, recv, INTS(count), root, ON(rig)));
    CHECK(rig_holds(rig, recv, count, 1U << root, own));
    OK(ncclBroadcast(is_root ? send + 2 : NULL, recv, INTS(count), root, ON(rig)));
    CHECK(rig_holds(rig, recv, count, 1U << root, 2));
    CHECK(rig_holds(rig, recv + count * (size_t)rig->size, 1, 0, 0));

    OK(ncclScatter(send, send + own, INTS(count), root, ON(rig)));
    CHECK(rig_holds(rig, send + own, count, 1U << root, own));
    rig_reset(rig);
    OK(ncclGather(send + own, send, INTS(count), root, ON(rig)));
    for (int from = 0; from < rig->size && is_root; from++)
        CHECK(rig_holds(rig, send + count * (size_t)from, count, 1U << from, count * (size_t)from));
    OK(ncclBcast(send, INTS(count), 0, ON(rig)));
    CHECK(rig_holds(rig, send, count, 1, 0));
}

static void run_collectives(struct rig *rig)
{
    static const size_t counts[] = {0, 5, 100003};

    for (size_t i = 0; i < sizeof counts / sizeof *counts; i++) {
        reduce_each_way(rig, counts[i]);
        copy_each_way(rig, counts[i]);
    }
}

static void collectives(void)
{
    rig_run(1, run_collectives);
    rig_run(3, run_collectives);
}

static void run_in_windows(struct rig *rig)
{
    ncclWindow_t send = NULL, recv = NULL;
    void *handle = NULL, *base = NULL;

    OK(ncclCommWindowRegister(rig->comm, rig->send, 4 * (size_t)ROOM, &send, NCCL_WIN_DEFAULT));
    OK(ncclCommWindowRegister(rig->comm, rig->recv, 4 * (size_t)ROOM, &recv,
                              NCCL_WIN_COLL_SYMMETRIC));
    CHECK(ncclWinGetUserPtr(rig->comm, recv, &base) == ncclSuccess && base == rig->recv);
    OK(ncclCommRegister(rig->comm, rig->send, 64, &handle));
    run_collectives(rig);

    REFUSED(ncclCommDeregister(rig->comm, send), ncclInvalidArgument, "not registered");
    OK(ncclCommDeregister(rig->comm, handle));
    REFUSED(ncclCommDeregister(rig->comm, handle), ncclInvalidArgument, "not registered");
    /* Each rank does this alone, and in any order. */
    OK(ncclCommWindowDeregister(rig->comm, rig->rank ? recv : send));
    reduce_each_way(rig, 100003);
}

static void windows(void)
{
    rig_run(2, run_in_windows);
}

/* Ranks give their sends, receives and a collective in different orders, on two streams. */
static void run_mixed_group(struct rig *rig)
{
    const size_t count = 50000;
    int next = (rig->rank + 1) % rig->size, before = (rig->rank + rig->size - 1) % rig->size;
    cudaStream_t other = rig_stream(rig);

    ranks_barrier();
    OK(ncclGroupStart());
    for (int i = 0; i < 3; i++) {
        int step = (i + rig->rank) % 3;
        if (step == 0) {
            OK(ncclGroupStart());
            OK(ncclSend(rig->send, INTS(count), next, rig->comm, other));
            OK(ncclSend(rig->send + 9, INTS(3), next, rig->comm, other));
            OK(ncclGroupEnd());
        } else if (step == 1) {
            OK(ncclRecv(rig->recv, INTS(count), before, ON(rig)));
            OK(ncclRecv(rig->recv + count, INTS(3), before, ON(rig)));
        } else {
            OK(ncclAllReduce(rig->send, rig->recv + 2 * count, INTS(count), ncclSum, ON(rig)));
        }
    }
    CHECK(rig_holds(rig, rig->recv, 3 * count, 0, 0));
    ranks_barrier();
    OK(ncclGroupEnd());
    CHECK(rig_holds(rig, rig->recv, count, 1U << before, 0));
    CHECK(rig_holds(rig, rig->recv + count, 3, 1U << before, 9));
    CHECK(rig_holds(rig, rig->recv + 2 * count, count, ALL(rig), 0));
    ranks_barrier();
    rig->backend->stream_close(other);
}

static void mixed_group(void)
{
    rig_run(3, run_mixed_group);
}

/* An operation may be destroyed before its group ends, and must keep its number until then. */
static void run_premultiplied(struct rig *rig)
{
    OK(ncclGroupStart());
    for (size_t chosen = 0; chosen < 2; chosen++) {
        int32_t scalar = rig->rank == (int)chosen;
        ncclRedOp_t op = ncclSum;
        OK(ncclRedOpCreatePreMulSum(&op, &scalar, ncclInt32, ncclScalarHostImmediate, rig->comm));
        OK(ncclAllReduce(rig->send, rig->recv + 8 * chosen, INTS(8), op, ON(rig)));
        OK(ncclRedOpDestroy(op, rig->comm));
    }
    OK(ncclGroupEnd());
    CHECK(rig_holds(rig, rig->recv, 8, 1, 0));
    CHECK(rig_holds(rig, rig->recv + 8, 8, 2, 0));
    CHECK(ncclRedOpDestroy(ncclNumOps, rig->comm) == ncclInvalidArgument);
    CHECK(ncclRedOpDestroy(ncclSum, rig->comm) == ncclInvalidArgument);
}

static void premultiplied(void)
{
    rig_run(2, run_premultiplied);
}

static void run_split(struct rig *rig)
{
    ncclComm_t part = rig->comm;
    int rank = -1, size = -1;

    OK(ncclCommSplit(rig->comm, rig->rank == 1 ? NCCL_SPLIT_NOCOLOR : 5, -rig->rank, &part, NULL));
    OK(ncclCommFinalize(rig->comm));
    CHECK(ncclBcast(rig->send, INTS(1), 0, ON(rig)) == ncclInvalidUsage);
    ranks_barrier();
    if (rig->rank == 1) {
        CHECK(part == NULL);
        return;
    }
    OK(ncclCommUserRank(part, &rank));
    OK(ncclCommCount(part, &size));
    CHECK(size == 2 && rank == (rig->rank == 0));
    OK(ncclAllReduce(rig->send, rig->recv, INTS(1000), ncclSum, part, rig->stream));
    CHECK(rig_holds(rig, rig->recv, 1000, 5, 0));
    OK(ncclCommDestroy(part));
}

static void split(void)
{
    rig_run(3, run_split);
}

static gda_activity activity_of(ncclComm_t comm)
{
    gda_activity activity = {.struct_size = sizeof activity};

    MUST(gda_comm_activity(gda_nccl_comm(comm), &activity));
    return activity;
}

#define CALLS 7
#define AT(call) ((size_t)(call) * 4001) /* in elements, so that some buffers are not aligned */
#define COUNT(call) (1 + (size_t)(call) * 167)

enum fused_kind {
    ALL_REDUCE,
    REDUCE,
    REDUCE_SCATTER,
    BROADCAST,
    ALL_GATHER,
    ALL_TO_ALL,
    KINDS
};

static ncclResult_t call_fused(const struct rig *rig, enum fused_kind kind, int call,
                               cudaStream_t stream)
{
    const int32_t *send = rig->send + call;
    int32_t *recv = rig->recv + AT(call);
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
#define REST rig->comm, stream, call % 2 ? &config : NULL

    switch (kind) {
    case ALL_REDUCE: return ncclAllReduceConfig(send, recv, INTS(COUNT(call)), ncclSum, REST);
    case REDUCE:
        return ncclReduceConfig(send, rig->rank == 1 ? recv : NULL, INTS(COUNT(call)), ncclSum, 1,
                                REST);
    case REDUCE_SCATTER:
        return ncclReduceScatterConfig(send, recv, INTS(COUNT(call)), ncclSum, REST);
    case BROADCAST:
        return ncclBroadcastConfig(rig->rank == 1 ? send : NULL, recv, INTS(COUNT(call)), 1, REST);
    case ALL_GATHER: return ncclAllGatherConfig(send, recv, INTS(COUNT(call)), REST);
    default: return ncclAlltoAllConfig(send, recv, INTS(COUNT(call)), REST);
    }
}

static void check_fused(const struct rig *rig, enum fused_kind kind, int call)
{
    size_t count = COUNT(call), slices = kind >= ALL_GATHER ? (size_t)rig->size : 1;
    size_t own = kind == REDUCE_SCATTER || kind == ALL_TO_ALL ? count * (size_t)rig->rank : 0;
    unsigned ranks = kind == BROADCAST ? 2 : kind == REDUCE && rig->rank != 1 ? 0 : ALL(rig);

    for (size_t from = 0; from < slices; from++)
        CHECK(rig_holds(rig, rig->recv + AT(call) + from * count, count,
                        kind >= ALL_GATHER ? 1U << from : ranks, (size_t)call + own));
    CHECK(rig_holds(rig, rig->recv + AT(call) + slices * count, 4, 0, 0));
}

static void run_fused(struct rig *rig)
{
    cudaStream_t other = rig_stream(rig);

    for (enum fused_kind kind = 0; kind < KINDS; kind++) {
        uint64_t before = activity_of(rig->comm).started;
        rig_reset(rig);
        ranks_barrier();
        OK(ncclGroupStart());
        for (int call = 0; call < CALLS; call++)
            OK(call_fused(rig, kind, call, call == rig->rank ? other : rig->stream));
        OK(ncclGroupEnd());
        for (int call = 0; call < CALLS; call++)
            check_fused(rig, kind, call);
        CHECK(activity_of(rig->comm).started == before + (kind == REDUCE ? CALLS : 1));
    }
    /* Only the root sees that these share a buffer, and yet all ranks must fuse them alike. */
    rig_reset(rig);
    OK(ncclGroupStart());
    for (int call = 0; call < CALLS; call++)
        OK(ncclBcast(rig->send, INTS(4), 1, ON(rig)));
    for (int call = 0; call < CALLS; call++)
        OK(ncclReduce(rig->send + 4, rig->send + 4, INTS(4), ncclMax, 1, ON(rig)));
    OK(ncclGroupEnd());
    CHECK(rig_holds(rig, rig->send, 4, 2, 0));
    CHECK(rig_holds(rig, rig->send + 4, 4, rig->rank == 1 ? 4 : 1U << rig->rank, 4));
    /* Each of these reads the result of the one before. */
    rig_reset(rig);
    OK(ncclGroupStart());
    for (int call = 0; call < CALLS; call++)
        OK(ncclAllReduce(call ? rig->recv + call - 1 : rig->send, rig->recv + call, INTS(1),
                         ncclMax, ON(rig)));
    OK(ncclGroupEnd());
    CHECK(rig_holds(rig, rig->recv + CALLS - 1, 1, 1U << (rig->size - 1), 0));
    ranks_barrier();
    rig->backend->stream_close(other);
}

static void fused(void)
{
    rig_run(3, run_fused);
}

/* Each rank lists all its sends first, and their lists differ in length and in order. */
static void run_long_group(struct rig *rig)
{
    OK(ncclGroupStart());
    for (int i = 0; i < 2 * rig->size; i++) {
        int peer = (i + rig->rank) % rig->size;
        size_t pieces = peer == rig->rank ? (size_t)peer : 1100;
        for (size_t piece = 0; piece < pieces; piece++)
            OK(i < rig->size
                   ? ncclSend(rig->send + piece, INTS(1), peer, ON(rig))
                   : ncclRecv(rig->recv + 2000 * (size_t)peer + piece, INTS(1), peer, ON(rig)));
    }
    OK(ncclGroupEnd());
    for (int peer = 0; peer < rig->size; peer++)
        CHECK(rig_holds(rig, rig->recv + 2000 * (size_t)peer,
                        peer == rig->rank ? (size_t)peer : 1100, 1U << peer, 0));
}

static void long_group(void)
{
    rig_run(3, run_long_group);
}

static void run_lenient_calls(struct rig *rig)
{
    size_t count = rig->rank ? 16 : 4;
    ncclDataType_t type = rig->rank ? ncclChar : ncclFloat;

    if (rig->rank == 0)
        OK(ncclAllReduce(NULL, NULL, INTS(0), ncclSum, ON(rig)));
    OK(ncclBroadcast(rig->send, rig->recv, count, type, 1, ON(rig)));
    CHECK(rig_holds(rig, rig->recv, 4, 2, 0));
    OK(ncclAllGather(rig->send, rig->recv, count, type, ON(rig)));
    CHECK(rig_holds(rig, rig->recv, 4, 1, 0));
    OK(ncclGroupStart());
    OK(ncclSend(rig->send + 1, count, type, !rig->rank, ON(rig)));
    OK(ncclRecv(rig->recv, count, type, !rig->rank, ON(rig)));
    OK(ncclGroupEnd());
    CHECK(rig_holds(rig, rig->recv, 4, 1U << !rig->rank, 1));

    OK(ncclSend(rig->send + 2, INTS(1000), !rig->rank, ON(rig)));
    OK(ncclAllReduce(rig->send, rig->recv + 1000, INTS(4), ncclSum, ON(rig)));
    OK(ncclRecv(rig->recv, INTS(1000), !rig->rank, ON(rig)));
    CHECK(rig_holds(rig, rig->recv, 1000, 1U << !rig->rank, 2));
}

/* An empty collective is dropped, copies count bytes, and both ranks may send first. */
static void lenient_calls(void)
{
    rig_run(2, run_lenient_calls);
}

static void run_sender_leaves(struct rig *rig)
{
    static const size_t counts[] = {1, 1000, 0};

    for (size_t i = 0; i < sizeof counts / sizeof *counts && rig->rank == 0; i++)
        OK(ncclSend(rig->send + i, INTS(counts[i]), 1, ON(rig)));
    if (rig->rank == 0) {
        MUST(gda_comm_sync(gda_nccl_comm(rig->comm), rig->stream));
        OK(ncclCommAbort(rig->comm));
        rig->comm = NULL;
    }
    ranks_barrier();
    if (rig->rank == 0)
        return;
    ranks_sleep(100000); /* for the news to arrive */
    for (size_t i = 0; i < sizeof counts / sizeof *counts; i++) {
        OK(ncclRecv(rig->recv, INTS(counts[i]), 0, ON(rig)));
        CHECK(rig_holds(rig, rig->recv, counts[i], 1, i));
    }
    CHECK(rig_outlast(rig->comm, ncclInProgress) == ncclSuccess);
}

static void buffered_sends_outlast_their_sender(void)
{
    rig_run(2, run_sender_leaves);
    setenv("NCCL_P2P_DISABLE", "1", 1);
    rig_run(2, run_sender_leaves);
    unsetenv("NCCL_P2P_DISABLE");
}

static float simulate(const struct rig *rig, int calls, size_t count)
{
    ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;

    OK(ncclGroupStart());
    for (int call = 0; call < calls; call++)
        OK(ncclAllReduce(rig->send, rig->recv, INTS(count), ncclSum, ON(rig)));
    OK(ncclGroupSimulateEnd(&info));
    return info.estimatedTime;
}

/* One rank simulates alone, so nothing may run. */
static void run_simulation(struct rig *rig)
{
    if (rig->rank == 0) {
        float small = simulate(rig, 1, 4), large = simulate(rig, 1, ROOM);
        CHECK(simulate(rig, 0, 4) == 0 && small > 0 && large > 2 * small);
        CHECK(simulate(rig, 2, ROOM) == 2 * large);
        CHECK(simulate(rig, 8, 4) < 4 * small); /* as they would be fused */
        CHECK(rig_holds(rig, rig->recv, ROOM, 0, 0));
    }
    reduce_each_way(rig, 5);
}

static void simulation(void)
{
    rig_run(2, run_simulation);
}

/* Rank 0 is dropped, and comes back as the last rank. */
static void run_shrink_and_grow(struct rig *rig)
{
    ncclComm_t rest = NULL, grown = NULL;
    ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;

    if (rig->rank) {
        REFUSED(ncclCommShrink(rig->comm, &rig->rank, 1, &rest, NULL, NCCL_SHRINK_ABORT),
                ncclInvalidArgument, "cannot exclude");
        OK(ncclCommShrink(rig->comm, (int[]){0}, 1, &rest, NULL, NCCL_SHRINK_DEFAULT));
        OK(ncclAllReduce(rig->send, rig->recv, INTS(9), ncclSum, rest, rig->stream));
        CHECK(rig_holds(rig, rig->recv, 9, 6, 0));
        REFUSED(ncclCommGrow(rest, 3, NULL, -1, &grown, NULL), ncclInvalidArgument,
                "no rank has an id");
    }
    if (rig->rank == 2)
        OK(ncclCommGetUniqueId(rest, rig_id));
    ranks_barrier();
    OK(ncclCommGrow(rest, 3, rest ? NULL : rig_id, rest ? -1 : 2, &grown, NULL));
    OK(ncclCommQueryProperties(grown, &properties));
    CHECK(properties.rank == (rig->rank + 2) % 3 && properties.nRanks == 3 &&
          properties.nLsaTeams == 1 && !properties.deviceApiSupport);
    ranks_barrier();
    OK(ncclBroadcast(rig->send, rig->recv, INTS(9), 2, grown, rig->stream));
    CHECK(rig_holds(rig, rig->recv, 9, 1, 0));
    reduce_each_way(rig, 5);
    ranks_barrier();
    OK(ncclCommDestroy(rest));
    OK(ncclCommDestroy(grown));
}

static void shrink_and_grow(void)
{
    rig_run(3, run_shrink_and_grow);
}

static uint64_t stat_of(ncclComm_t comm, ncclCommMemStat_t stat)
{
    uint64_t value = UINT64_MAX;

    OK(ncclCommMemStats(comm, stat, &value));
    return value;
}

/* tests/dataplane checks that the memory really goes. */
static void run_suspend(struct rig *rig)
{
    uint64_t suspendable = stat_of(rig->comm, ncclStatGpuMemSuspend);
    uint64_t total = stat_of(rig->comm, ncclStatGpuMemTotal);

    CHECK((suspendable > 0) == on_gpu && suspendable < total);
    CHECK(stat_of(rig->comm, ncclStatGpuMemPersist) == total - suspendable);
    reduce_each_way(rig, 100003);
    REFUSED(ncclCommResume(rig->comm), ncclInvalidUsage, "is not suspended");
    OK(ncclCommSuspend(rig->comm, NCCL_SUSPEND_MEM));
    CHECK(stat_of(rig->comm, ncclStatGpuMemSuspended) == 1);
    REFUSED(ncclBcast(rig->send, INTS(1), 0, ON(rig)), ncclInvalidUsage, "is suspended");
    OK(ncclCommResume(rig->comm));
    CHECK(stat_of(rig->comm, ncclStatGpuMemSuspended) == 0);
    reduce_each_way(rig, 100003);
}

static void suspend(void)
{
    rig_run(2, run_suspend);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(collectives),     TEST(windows),
        TEST(mixed_group),     TEST(premultiplied),
        TEST(split),           TEST(peer_aborts),
        TEST(watchdog),        TEST(disagreement),
        TEST(fused),           TEST(suspend),
        TEST(long_group),      TEST(lenient_calls),
        TEST(shrink_and_grow), TEST(a_failed_call_holds_until_revoked),
        TEST(simulation),      TEST(buffered_sends_outlast_their_sender),
    };

    rig_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}
