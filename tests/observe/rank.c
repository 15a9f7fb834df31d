/*
 * A rank whose job the tests watch. Usage: observed-rank SCENARIO [NUMBER]
 * With INDEPENDENT in its environment, it joins as an independent rank.
 * It prints "ready PID" once it has joined, and "error MESSAGE" if its scenario fails.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <gdactl/ctrl.h>

#include "dataplane/base/clock.h"
#include "dataplane/base/error.h"
#include "dataplane/private.h"

#define LARGE_COUNT ((size_t)1 << 20)

static gda_comm *comm;
static int rank, size;
static long number;
static float *buffer;
static void *stream;

static gda_status reduce(gda_comm *among, size_t count)
{
    GDA_TRY(gda_all_reduce(buffer, buffer, count, GDA_FLOAT32, GDA_SUM, among, stream));
    return gda_comm_sync(among, stream);
}

/* The last rank comes NUMBER ms late to the third. */
static gda_status mixed(void)
{
    gda_comm *half = NULL;

    GDA_TRY(reduce(comm, 2));
    GDA_TRY(reduce(comm, LARGE_COUNT));
    if (rank == size - 1)
        gda_sleep((uint64_t)number * GDA_MILLISECOND);
    GDA_TRY(gda_all_gather(buffer + 16 * rank, buffer, 16, GDA_INT32, comm, stream));
    GDA_TRY(gda_comm_sync(comm, stream));
    GDA_TRY(gda_comm_split(comm, rank % 2, 0, &half));
    gda_status status = gda_broadcast(buffer, buffer, 3, GDA_UINT8, 0, half, stream);
    gda_comm_destroy(half);
    return status;
}

static gda_status many(void)
{
    for (long i = 0; i < number; i++)
        GDA_TRY(reduce(comm, 2));
    return GDA_OK;
}

static gda_status exits(void)
{
    GDA_TRY(reduce(comm, 2));
    exit(0);
}

/* Rank 0 leaves first. The others go on among themselves at the end of their input. */
static gda_status outlives(void)
{
    gda_comm *rest = NULL;

    GDA_TRY(gda_comm_split(comm, rank ? 0 : GDA_NO_COLOR, 0, &rest));
    GDA_TRY(reduce(comm, 2));
    if (!rest)
        return GDA_OK;
    getchar();
    gda_status status = gda_comm_share(rest, NULL, 0, NULL);
    if (status == GDA_OK)
        status = reduce(rest, 4);
    gda_comm_destroy(rest);
    return status;
}

/* Three calls in a graph, which is replayed NUMBER times. */
static gda_status replays(void)
{
    struct gda_runtime runtime = gda_private_runtime(comm);
    void *graph = NULL;

    GDA_TRY(runtime.graph_begin(stream));
    for (size_t count = 2; count <= 8; count *= 2)
        GDA_TRY(gda_all_reduce(buffer, buffer, count, GDA_FLOAT32, GDA_SUM, comm, stream));
    GDA_TRY(runtime.graph_end(stream, &graph));
    for (long i = 0; i < number; i++)
        GDA_TRY(runtime.graph_launch(graph, stream));
    GDA_TRY(gda_comm_sync(comm, stream));
    runtime.graph_free(graph);
    return GDA_OK;
}

/* All compute for 5 ms before each call, and rank 1 for NUMBER ms more. */
static gda_status steps(void)
{
    for (;;) {
        gda_sleep((uint64_t)(5 + (rank == 1 ? number : 0)) * GDA_MILLISECOND);
        GDA_TRY(reduce(comm, 2));
    }
}

/* Rank NUMBER never makes the second call. The communicator numbers the job's ranks backwards. */
static gda_status absent(void)
{
    gda_comm *backwards = NULL;

    GDA_TRY(gda_comm_split(comm, 0, -rank, &backwards));
    gda_status status = reduce(backwards, 2);
    while (status == GDA_OK && rank == number && gda_comm_status(backwards) == GDA_OK)
        gda_sleep(10 * GDA_MILLISECOND);
    if (status == GDA_OK)
        status = reduce(backwards, 4);
    gda_comm_destroy(backwards);
    return status;
}

/* Rank 0 waits for a signal of the last, and each other rank to receive from the one before. */
static gda_status receives(void)
{
    if (rank == 0)
        return gda_host_wait((gda_host_channel){comm, size - 1, 0}, (gda_condition){0, false, 1},
                             GDA_DEFAULT_TIMEOUT);
    GDA_TRY(gda_recv(buffer, 4, GDA_FLOAT32, rank - 1, comm, stream));
    return gda_comm_sync(comm, stream);
}

static const struct {
    const char *name;
    gda_status (*run)(void);
} scenarios[] = {{"mixed", mixed},       {"many", many},        {"exits", exits},
                 {"outlives", outlives}, {"replays", replays},  {"steps", steps},
                 {"absent", absent},     {"receives", receives}};

static gda_status run(gda_status (*scenario)(void))
{
    gda_job_options options = {sizeof options, .independent = getenv("INDEPENDENT") != NULL};
    gda_window *window = NULL;

    GDA_TRY(gda_job_join(&options, &comm));
    rank = gda_comm_rank(comm);
    size = gda_comm_size(comm);
    GDA_TRY(gda_private_set_device(comm));
    GDA_TRY(gda_private_runtime(comm).stream_open(&stream));
    GDA_TRY(gda_window_alloc(comm, LARGE_COUNT * sizeof *buffer, &window));
    buffer = gda_window_base(window);
    printf("ready %d\n", getpid());
    return scenario();
}

int main(int argc, char **argv)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    number = argc > 2 ? strtol(argv[2], NULL, 10) : 0;
    for (size_t i = 0; argc > 1 && i < sizeof scenarios / sizeof *scenarios; i++) {
        if (strcmp(argv[1], scenarios[i].name) != 0)
            continue;
        gda_status status = run(scenarios[i].run);
        if (status != GDA_OK)
            printf("error %s\n", gda_last_error());
        return (gda_job_leave(comm) | status) != GDA_OK;
    }
    return 2;
}
