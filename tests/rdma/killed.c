/* A rank is killed in the middle of a transfer, on the NICs that are named. */
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <gdactl/device.h>

#include "dataplane/base/clock.h"
#include "dataplane/base/error.h"
#include "tests/support/suite.h"

#define BYTES (1U << 18)

static const char *nics;
static int rank, line;

/* Nothing but the NICs can tell the survivor, since this is used only while setting up. */
static gda_status all_gather(void *context, const void *mine, void *all, size_t bytes,
                             uint64_t timeout)
{
    (void)context, (void)timeout;
    memcpy((char *)all + (size_t)rank * bytes, mine, bytes);
    bool done =
        send(line, mine, bytes, MSG_NOSIGNAL) == (ssize_t)bytes &&
        recv(line, (char *)all + (size_t)!rank * bytes, bytes, MSG_WAITALL) == (ssize_t)bytes;
    return done ? GDA_OK : GDA_ERR_SYSTEM;
}

static gda_status transfer(gda_comm **comm)
{
    gda_exchange exchange = {sizeof exchange, .all_gather = all_gather};
    gda_comm_options options = {sizeof options,
                                rank,
                                2,
                                &exchange,
                                GDA_MEMORY_HOST,
                                .paths = GDA_PATH_VERBS,
                                .channels = 2,
                                .timeout = 30 * GDA_SECOND,
                                .nics = nics};
    gda_window *window;

    GDA_TRY(gda_comm_create(&options, comm));
    GDA_TRY(gda_window_alloc(*comm, BYTES, &window));
    gda_host_place place = {window, 0};
    for (unsigned round = 0; rank == 0; round++)
        GDA_TRY(gda_host_put_signal((gda_host_channel){*comm, 1, round % 2}, place, place, BYTES,
                                    gda_by(0, 1), NULL));
    for (unsigned channel = 0; channel < 2; channel++)
        GDA_TRY(gda_host_wait((gda_host_channel){*comm, 0, channel}, gda_until(0, 2),
                              GDA_DEFAULT_TIMEOUT));
    return raise(SIGKILL) ? GDA_ERR_SYSTEM : GDA_OK;
}

static void the_survivor_names_the_dead_rank(void)
{
    gda_comm *comm = NULL;
    int lines[2], ending = 0;

    CU_ASSERT_FATAL(socketpair(AF_UNIX, SOCK_STREAM, 0, lines) == 0);
    pid_t child = fork();
    rank = child == 0;
    line = lines[rank];
    close(lines[!rank]);
    gda_status status = transfer(&comm);
    if (child == 0)
        _exit(1);
    printf("\n    %s\n", gda_last_error());
    CU_ASSERT_EQUAL(status, GDA_ERR_ABORTED);
    CU_ASSERT(strstr(gda_last_error(), " to rank 1 (on ") &&
              strstr(gda_last_error(), "the rank has ended"));
    CU_ASSERT_EQUAL(gda_comm_destroy(comm), GDA_ERR_ABORTED);
    CU_ASSERT(waitpid(child, &ending, 0) == child && WIFSIGNALED(ending) &&
              WTERMSIG(ending) == SIGKILL);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {TEST(the_survivor_names_the_dead_rank)};

    if (argc != 2) {
        fprintf(stderr, "usage: %s NIC,NIC\n", *argv);
        return 2;
    }
    nics = argv[1];
    return SUITE_RUN(1, argv, tests);
}
