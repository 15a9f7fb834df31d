/* NCCL's calls with one thread for all ranks, and what is refused. */
#include <dirent.h>
#include <dlfcn.h>

#include <rccl/rccl.h>

#include "tests/nccl/rig.h"

#define RANKS 3
#define EACH_OF(rig, rigs) for (struct rig *rig = (rigs); rig < (rigs) + RANKS; rig++)

static void open_all(struct rig rigs[RANKS])
{
    ncclComm_t comms[RANKS];

    OK(ncclCommInitAll(comms, RANKS, (int[RANKS]){0}));
    for (int rank = 0; rank < RANKS; rank++) {
        rig_open(&rigs[rank], comms[rank]);
        CHECK(rigs[rank].rank == rank);
    }
}

static void check_all_reduce(struct rig rigs[RANKS])
{
    OK(ncclGroupStart());
    EACH_OF (rig, rigs)
        OK(ncclAllReduce(rig->send, rig->recv, ROOM, ncclInt32, ncclSum, rig->comm, rig->stream));
    OK(ncclGroupEnd());
    EACH_OF (rig, rigs)
        CHECK(rig_holds(rig, rig->recv, ROOM, ALL(rig), 0));
}

/* Only making things needs a group. They are ended rank after rank, as nccl-tests does. */
static void run_one_thread(struct rank *self)
{
    struct rig rigs[RANKS];
    ncclComm_t parts[RANKS];
    ncclWindow_t windows[RANKS][2];

    (void)self;
    open_all(rigs);
    OK(ncclGroupStart());
    EACH_OF (rig, rigs) {
        OK(ncclCommWindowRegister(rig->comm, rig->send, 4 * (size_t)ROOM, windows[rig->rank], 0));
        OK(ncclCommWindowRegister(rig->comm, rig->recv, 4 * (size_t)ROOM, windows[rig->rank] + 1,
                                  0));
        OK(ncclCommSplit(rig->comm, 0, -rig->rank, &parts[rig->rank], NULL));
    }
    OK(ncclGroupEnd());
    check_all_reduce(rigs);

    /* More than one kernel holds. */
    OK(ncclGroupStart());
    EACH_OF (rig, rigs) {
        for (size_t i = 0; i < 300; i++) {
            int peer = (int)(i / 100);
            OK(ncclRecv(rig->recv + i, 1, ncclInt32, peer, parts[rig->rank], rig->stream));
            OK(ncclSend(rig->send + i % 100, 1, ncclInt32, peer, parts[rig->rank], rig->stream));
        }
    }
    OK(ncclGroupEnd());
    EACH_OF (rig, rigs)
        for (size_t peer = 0; peer < RANKS; peer++)
            CHECK(rig_holds(rig, rig->recv + 100 * peer, 100, 1U << (RANKS - 1 - peer), 0));

    EACH_OF (rig, rigs) {
        OK(ncclCommFinalize(parts[rig->rank]));
        OK(ncclCommDestroy(parts[rig->rank]));
        OK(ncclCommWindowDeregister(rig->comm, windows[rig->rank][0]));
        OK(ncclCommWindowDeregister(rig->comm, windows[rig->rank][1]));
        OK(ncclCommDestroy(rig->comm));
        rig->comm = NULL;
    }
    EACH_OF (rig, rigs)
        rig_close(rig);
}

static void one_thread(void)
{
    rig_run_alone(run_one_thread);
}

/* Rank r sends r + 1 elements to each rank. Then come more calls than a launch queue holds. */
static void run_many_calls(struct rank *self)
{
    static const size_t counts[RANKS] = {1, 2, 3}, offsets[RANKS] = {0, 10, 20};
    struct rig rigs[RANKS];

    (void)self;
    open_all(rigs);
    OK(ncclGroupStart());
    EACH_OF (rig, rigs) {
        size_t own = counts[rig->rank];
        OK(ncclAllToAllv(rig->send, (size_t[]){own, own, own}, offsets, rig->recv, counts, offsets,
                         ncclInt32, rig->comm, rig->stream));
    }
    OK(ncclGroupEnd());
    EACH_OF (rig, rigs)
        for (int from = 0; from < RANKS; from++)
            CHECK(rig_holds(rig, rig->recv + offsets[from], counts[from], 1U << from,
                            offsets[rig->rank]));

    size_t calls = on_gpu ? 3000 : 30;
    OK(ncclGroupStart());
    EACH_OF (rig, rigs)
        for (size_t i = 0; i < calls; i++) /* in two types, so that they are not fused */
            OK(ncclAllReduce(rig->send + i, rig->recv + i, 1, i % 2 ? ncclInt32 : ncclUint32,
                             ncclSum, rig->comm, rig->stream));
    OK(ncclGroupEnd());
    EACH_OF (rig, rigs)
        CHECK(rig_holds(rig, rig->recv, calls, ALL(rig), 0));
    EACH_OF (rig, rigs)
        rig_close(rig);
}

static void many_calls(void)
{
    rig_run_alone(run_many_calls);
}

static int count_threads(void)
{
    DIR *tasks = opendir("/proc/self/task");
    int count = 0;

    while (tasks && readdir(tasks))
        count++;
    if (tasks)
        closedir(tasks);
    return count;
}

/* A GPU's runtime keeps threads of its own. */
static bool threads_return_to(int count)
{
    for (int tries = 0; !on_gpu && tries < 30000 && count_threads() > count; tries++)
        ranks_sleep(1000);
    return on_gpu || count_threads() <= count;
}

static void run_non_blocking(struct rank *self)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclUniqueId ids[2];
    ncclComm_t comms[RANKS];
    struct rig rigs[RANKS];
    ncclResult_t state = ncclSuccess;
    int threads = count_threads();

    (void)self;
    config.blocking = 0;
    OK(ncclGetUniqueId(&ids[0]));
    OK(ncclGetUniqueId(&ids[1]));
    CHECK(ncclCommInitRankScalable(&comms[0], RANKS, 0, 2, ids, &config) == ncclInProgress);
    OK(ncclCommGetAsyncError(comms[0], &state));
    CHECK(state == ncclInProgress && !gda_nccl_comm(comms[0]));
    REFUSED(ncclBcast(NULL, 0, ncclInt8, 0, comms[0], NULL), ncclInvalidUsage, "being set up");
    OK(ncclGroupStart());
    for (int rank = 1; rank < RANKS; rank++)
        OK(ncclCommInitRankScalable(&comms[rank], RANKS, rank, 2, ids, &config));
    CHECK(ncclGroupEnd() == ncclInProgress);
    for (int rank = 0; rank < RANKS; rank++) {
        OK(rig_outlast(comms[rank], ncclInProgress));
        rig_open(&rigs[rank], comms[rank]);
    }
    check_all_reduce(rigs);
    EACH_OF (rig, rigs)
        rig_close(rig);
    CHECK(threads_return_to(threads));
}

static void non_blocking(void)
{
    rig_run_alone(run_non_blocking);
}

static void run_abort_while_joining(struct rank *self)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t early = NULL, late = NULL;
    ncclUniqueId id;
    int threads = count_threads();

    (void)self;
    config.blocking = 0;
    OK(ncclGetUniqueId(&id));
    CHECK(ncclCommInitRankConfig(&early, 2, id, 0, &config) == ncclInProgress);
    ranks_sleep(100000);
    OK(ncclCommAbort(early));
    /* The id's service waits for a first rank, so it may be there still. */
    CHECK(ncclCommInitRankConfig(&late, 2, id, 1, &config) == ncclInProgress);
    OK(ncclCommAbort(late));
    CHECK(threads_return_to(threads));
}

static void abort_while_joining(void)
{
    rig_run_alone(run_abort_while_joining);
}

static void run_bad_groups(struct rank *self)
{
    struct rig rigs[RANKS];

    (void)self;
    open_all(rigs);
    REFUSED(ncclGroupEnd(), ncclInvalidUsage, "ncclGroupEnd: no group is open");

    /* An error that is seen at once drops the group, and harms nothing. */
    OK(ncclGroupStart());
    OK(ncclBroadcast(rigs->send, rigs->recv, 4, ncclInt32, 0, rigs->comm, rigs->stream));
    REFUSED(ncclSend(rigs->send, 4, ncclInt32, RANKS, rigs->comm, NULL), ncclInvalidArgument,
            "ncclSend: there is no rank 3");
    CHECK(ncclGroupEnd() == ncclInvalidArgument);
    CHECK(rig_holds(rigs, rigs->recv, 4, 0, 0));

    /* nccl-tests sends in place, which gdactl's own call would refuse. */
    OK(ncclGroupStart());
    OK(ncclSend(rigs->recv, 4, ncclInt32, 0, rigs->comm, rigs->stream));
    OK(ncclRecv(rigs->recv, 4, ncclInt32, 0, rigs->comm, rigs->stream));
    OK(ncclGroupEnd());
    CHECK(rig_holds(rigs, rigs->recv, 4, 0, 0));

    REFUSED(ncclBcast(rigs->send, 4, ncclNumTypes, 0, rigs->comm, NULL), ncclInvalidArgument, "12");
    REFUSED(ncclBcast(rigs->send, 4, ncclInt8, 0, NULL, NULL), ncclInvalidArgument, "comm is NULL");
    REFUSED(ncclGather(rigs->send, rigs->recv, SIZE_MAX / 2, ncclInt32, 0, rigs->comm, NULL),
            ncclInvalidArgument, "do not fit");
    REFUSED(ncclGather(rigs->send, NULL, 4, ncclInt32, 0, rigs->comm, NULL), ncclInvalidArgument,
            "ncclGather: the root's recv is NULL");
    REFUSED(ncclAllReduce(rigs->send, rigs->recv, 4, ncclInt32, ncclMaxRedOp, rigs->comm, NULL),
            ncclInvalidArgument, "ncclAllReduce: ");
    check_all_reduce(rigs);

    /* One that is seen only when other ranks have begun must not leave them waiting. */
    OK(ncclGroupStart());
    EACH_OF (rig, rigs)
        OK(ncclAllReduce(rig->rank == 1 ? NULL : rig->send, rig->recv, 4, ncclInt32, ncclSum,
                         rig->comm, rig->stream));
    CHECK(ncclGroupEnd() != ncclSuccess);
    OK(ncclGroupStart());
    EACH_OF (rig, rigs) {
        REFUSED(rig_outlast(rig->comm, ncclSuccess), ncclRemoteError, "send is (nil)");
        OK(ncclCommAbort(rig->comm));
        rig->comm = NULL;
    }
    OK(ncclGroupEnd());
    EACH_OF (rig, rigs)
        rig_close(rig);
}

static void bad_groups(void)
{
    rig_run_alone(run_bad_groups);
}

static void run_bad_joins(struct rank *self)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER, blank = {0};
    ncclUniqueId id, wrong = {{0}};
    ncclComm_t comm = NULL, other = NULL;

    (void)self;
    OK(ncclGetUniqueId(&id));
    REFUSED(ncclGetUniqueId(NULL), ncclInvalidArgument, "ncclGetUniqueId: ");
    REFUSED(ncclCommInitRank(NULL, 1, id, 0), ncclInvalidArgument, "NULL");
    REFUSED(ncclCommInitRank(&comm, 2, id, 2), ncclInvalidArgument, "no rank 2");
    REFUSED(ncclCommInitRank(&comm, 1, wrong, 0), ncclInvalidArgument, "id did not come from");
    REFUSED(ncclCommInitRankConfig(&comm, 1, id, 0, &blank), ncclInvalidArgument, "INITIALIZER");
    REFUSED(ncclCommInitRankScalable(&comm, 1, 0, 0, &id, NULL), ncclInvalidArgument, "0 ids");
    REFUSED(ncclCommInitAll(&comm, 0, NULL), ncclInvalidArgument, "below 1");
    config.blocking = 2;
    REFUSED(ncclCommInitRankConfig(&comm, 1, id, 0, &config), ncclInvalidArgument, "blocking is 2");

    config.blocking = 0;
    CHECK(ncclCommInitRankConfig(&comm, 1, wrong, 0, &config) == ncclInProgress);
    CHECK(rig_outlast(comm, ncclInProgress) == ncclInvalidArgument);
    REFUSED(ncclCommFinalize(comm), ncclInvalidUsage, "could not be set up");
    OK(ncclCommDestroy(comm));

    OK(ncclGroupStart());
    OK(ncclCommInitRank(&comm, 2, id, 0));
    CHECK(ncclCommInitRank(&other, 2, id, -1) == ncclInvalidArgument);
    CHECK(ncclGroupEnd() == ncclInvalidArgument && !comm && !other);

    /* Byte 20 is part of the key. */
    wrong = id;
    wrong.internal[20] ^= 1;
    CHECK(ncclCommInitRank(&comm, 1, wrong, 0) != ncclSuccess && !comm);
    CHECK(strstr(ncclGetLastError(NULL), "key") != NULL);
    OK(ncclCommInitRank(&comm, 1, id, 0));
    OK(ncclCommDestroy(comm));
    CHECK(ncclCommInitRank(&comm, 1, id, 0) != ncclSuccess && !comm);
    CHECK(strstr(ncclGetLastError(NULL), "127.0.0.1") != NULL);
}

static void bad_joins(void)
{
    rig_run_alone(run_bad_joins);
}

/* NVIDIA's header declares these. */
static void unsupported(void)
{
    static const char *const names[] = {"ncclPutSignal", "ncclDevCommCreate", "ncclParamGetU64"};

    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        ncclResult_t (*call)(void *);
        *(void **)&call = dlsym(RTLD_DEFAULT, names[i]);
        CU_ASSERT(call && call(NULL) == ncclInvalidUsage);
        CU_ASSERT_PTR_NOT_NULL(strstr(ncclGetLastError(NULL), names[i]));
    }
    CU_ASSERT(dlsym(RTLD_DEFAULT, "pncclSend") == dlsym(RTLD_DEFAULT, "ncclSend"));
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(one_thread), TEST(non_blocking), TEST(abort_while_joining), TEST(bad_groups),
        TEST(bad_joins),  TEST(unsupported),  TEST(many_calls),
    };

    rig_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}
