/* NCCL's calls with a thread or a process for each rank. tests/collectives has the arithmetic. */
#include "tests/nccl/rig.h"

#define INTS(count) count, ncclInt32
#define ON(rig) (rig)->comm, (rig)->stream

static void reduce_each_way(struct rig *rig, size_t count)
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
    void *handle = NULL;

    OK(ncclCommWindowRegister(rig->comm, rig->send, 4 * (size_t)ROOM, &send, NCCL_WIN_DEFAULT));
    OK(ncclCommWindowRegister(rig->comm, rig->recv, 4 * (size_t)ROOM, &recv,
                              NCCL_WIN_COLL_SYMMETRIC));
    CHECK(gda_nccl_comm(rig->comm)->window_table.newest->base == (char *)rig->recv);
    OK(ncclCommRegister(rig->comm, rig->send, 64, &handle));
    run_collectives(rig);

    REFUSED(ncclCommDeregister(rig->comm, send), ncclInvalidArgument, "not registered");
    OK(ncclCommDeregister(rig->comm, handle));
    REFUSED(ncclCommDeregister(rig->comm, handle), ncclInvalidArgument, "not registered");
    OK(ncclCommWindowDeregister(rig->comm, recv));
    reduce_each_way(rig, 100003);
    CHECK(gda_nccl_comm(rig->comm)->window_table.newest->base == (char *)rig->send);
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

/* Whichever call learns of the failure, the receive ends, and has written nothing. */
static void expect_failure(struct rig *rig, const char *cause)
{
    ncclResult_t result = ncclRecv(rig->recv, INTS(4), 1, ON(rig));

    CHECK(result == ncclRemoteError || (on_gpu && result == ncclSuccess));
    REFUSED(rig_outlast(rig->comm, ncclSuccess), ncclRemoteError, cause);
    REFUSED(ncclBcast(rig->send, INTS(1), 0, ON(rig)), ncclRemoteError, cause);
    OK(ncclCommAbort(rig->comm));
    rig->comm = NULL;
    CHECK(rig_holds(rig, rig->recv, 4, 0, 0));
}

static void run_peer_aborts(struct rig *rig)
{
    if (rig->rank == 0) {
        expect_failure(rig, "rank 1 aborted");
        return;
    }
    ranks_sleep(20000);
    OK(ncclCommAbort(rig->comm));
    rig->comm = NULL;
}

static void peer_aborts(void)
{
    rig_run(2, run_peer_aborts);
}

struct watchdog {
    ncclComm_t comm;
    ncclWindow_t window;
};

/* As PyTorch's does, once the call has begun: it deregisters, which no peer joins, and aborts. */
static void *watch(void *argument)
{
    struct watchdog *dog = argument;
    gda_activity activity = {.struct_size = sizeof activity};

    while (gda_comm_activity(gda_nccl_comm(dog->comm), &activity) == GDA_OK && !activity.call)
        ranks_sleep(1000);
    OK(ncclCommWindowDeregister(dog->comm, dog->window));
    OK(ncclCommAbort(dog->comm));
    return NULL;
}

static void run_watchdog(struct rig *rig)
{
    struct watchdog dog = {rig->comm, NULL};
    pthread_t thread;

    OK(ncclCommWindowRegister(rig->comm, rig->send, 4096, &dog.window, NCCL_WIN_DEFAULT));
    ranks_barrier();
    if (rig->rank == 0 && CHECK(pthread_create(&thread, NULL, watch, &dog) == 0)) {
        CHECK(ncclAllReduce(rig->send, rig->recv, INTS(4), ncclSum, ON(rig)) ==
              (on_gpu ? ncclSuccess : ncclRemoteError));
        pthread_join(thread, NULL);
    } else {
        REFUSED(rig_outlast(rig->comm, ncclSuccess), ncclRemoteError, "rank 0 aborted");
        CHECK(ncclCommDestroy(rig->comm) == ncclRemoteError || !as_processes);
    }
    rig->comm = NULL;
}

static void watchdog(void)
{
    rig_run(2, run_watchdog);
}

static void run_disagreement(struct rig *rig)
{
    ncclAllReduce(rig->send, rig->recv, INTS(4 + (size_t)rig->rank), ncclSum, ON(rig));
    REFUSED(rig_outlast(rig->comm, ncclSuccess), ncclInvalidUsage, "disagree on the count");
    ranks_barrier();
    OK(ncclCommAbort(rig->comm));
    rig->comm = NULL;
}

static void disagreement(void)
{
    rig_run(2, run_disagreement);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(collectives), TEST(windows),     TEST(mixed_group), TEST(premultiplied),
        TEST(split),       TEST(peer_aborts), TEST(watchdog),    TEST(disagreement),
    };

    rig_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}
