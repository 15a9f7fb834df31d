/* A fallback that comes after set-up, on the NIC model with two rails that are not joined. */
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/nccl/rig.h"

static int log_file;

static bool logged(const char *wanted)
{
    char text[4096] = "";

    return pread(log_file, text, sizeof text - 1, 0) >= 0 && strstr(text, wanted);
}

static void send_across(struct rig *rig)
{
    ncclResult_t state = ncclInProgress;

    CHECK(!logged("falls back"));
    ranks_barrier();
    OK(ncclGroupStart());
    OK(ncclSend(rig->send, 1, ncclInt32, rig->rank ^ 3, rig->comm, rig->stream));
    OK(ncclRecv(rig->recv, 1, ncclInt32, rig->rank ^ 3, rig->comm, rig->stream));
    OK(ncclGroupEnd());
    CHECK(rig_holds(rig, rig->recv, 1, 1U << (rig->rank ^ 3), 0));
    OK(ncclCommGetAsyncError(rig->comm, &state));
    ranks_barrier();
    CHECK(state == ncclSuccess && logged("the verbs path falls back: on connecting"));
}

static void a_later_fallback_is_a_warning_too(void)
{
    char path[32];

    log_file = memfd_create("log", MFD_CLOEXEC);
    snprintf(path, sizeof path, "/proc/self/fd/%d", log_file);
    setenv("NCCL_DEBUG_FILE", path, 1);
    setenv("GDA_TEAM_SIZE", "2", 1);
    rig_run(4, send_across);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {TEST(a_later_fallback_is_a_warning_too)};

    rig_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}
