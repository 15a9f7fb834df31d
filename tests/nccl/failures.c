/* NCCL's calls when a rank aborts, hangs or disagrees. ranks.c runs them. */
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/nccl/ranks.h"

struct failing_call {
    struct rig *rig;
    atomic_bool ended;
};

static void *make_failing_call(void *argument)
{
    struct failing_call *call = argument;
    struct rig *rig = call->rig;

    ncclAllReduce(rig->send, rig->recv, INTS(1000), ncclSum, ON(rig));
    gda_comm_sync(gda_nccl_comm(rig->comm), rig->stream);
    call->ended = true;
    return NULL;
}

static int hold_log;

static bool is_logged(const char *text)
{
    char logged[1024] = "";

    for (int tries = 0; tries < 60000 && !strstr(logged, text); tries++) {
        ranks_sleep(1000);
        CHECK(pread(hold_log, logged, sizeof logged - 1, 0) >= 0);
    }
    return strstr(logged, text) != NULL;
}

/* The CPU's kernel can be held too, which stands in for a stream. */
static void run_hold(struct rig *rig)
{
    struct failing_call call = {rig, false};
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t part = NULL;
    pthread_t thread;

    if (!on_gpu)
        gda_private_on_failure(gda_nccl_comm(rig->comm), GDA_HOLD_STREAM);
    if (rig->rank == 0 && CHECK(pthread_create(&thread, NULL, make_failing_call, &call) == 0)) {
        CHECK(is_logged("rank 0 holds its stream until its communicator is aborted: "));
        REFUSED(rig_outlast(rig->comm, ncclSuccess), ncclRemoteError, "rank 1");
        ranks_sleep(100000);
        CHECK(!call.ended);
        OK(ncclCommRevoke(rig->comm, NCCL_REVOKE_DEFAULT));
        pthread_join(thread, NULL);
    } else {
        OK(ncclCommRevoke(rig->comm, NCCL_REVOKE_DEFAULT));
    }
    CHECK(rig_outlast(rig->comm, ncclInProgress) == ncclSuccess);
    REFUSED(ncclBcast(rig->send, INTS(1), 0, ON(rig)), ncclInvalidUsage, "has been revoked");

    config.maxCTAs = 1;
    OK(ncclCommSplit(rig->comm, 0, 0, &part, &config));
    CHECK(gda_nccl_comm(part)->boot.options.blocks == 1);
    OK(ncclCommDestroy(rig->comm));
    rig->comm = part;
    ranks_barrier();
    reduce_each_way(rig, 5);
}

void a_failed_call_holds_until_revoked(void)
{
    char path[32];

    hold_log = memfd_create("log", 0);
    snprintf(path, sizeof path, "/proc/self/fd/%d", hold_log);
    setenv("NCCL_DEBUG_FILE", path, 1);
    ncclResetDebugInit();
    rig_run(2, run_hold);
    unsetenv("NCCL_DEBUG_FILE");
    ncclResetDebugInit();
    close(hold_log);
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

void peer_aborts(void)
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
    }
    /* Rank 1 has made no call that needs rank 0. */
    ranks_barrier();
    if (rig->rank == 1) {
        CHECK(rig_outlast(rig->comm, ncclInProgress) == ncclSuccess);
        OK(ncclCommDestroy(rig->comm));
    }
    rig->comm = NULL;
}

void watchdog(void)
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

void disagreement(void)
{
    rig_run(2, run_disagreement);
}
