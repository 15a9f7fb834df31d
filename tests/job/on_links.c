/*
 * Times each collective with gdactl and with MPI in turn, one rank to a host, and counts the
 * packets that leave eth0. measure_links.py starts it. usage: job-on-links BYTES CALLS
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <gdactl/dataplane.h>

#include "contrib/benchmarks/over_mpi.h"

#define TRIALS 3

enum library {
    WITH_GDACTL,
    WITH_MPI,
    LIBRARIES,
};

static gda_comm *comm;
static int rank, ranks;

static void call_gdactl(enum gda_func func, const int *send, int *recv, size_t count)
{
    size_t slice = count / (size_t)ranks;

    check(func == GDA_FUNC_ALL_REDUCE
              ? gda_all_reduce(send, recv, count, GDA_INT32, GDA_SUM, comm, NULL)
          : func == GDA_FUNC_BROADCAST
              ? gda_broadcast(rank ? NULL : recv, recv, count, GDA_INT32, 0, comm, NULL)
          : func == GDA_FUNC_REDUCE
              ? gda_reduce(send, recv, count, GDA_INT32, GDA_SUM, 0, comm, NULL)
          : func == GDA_FUNC_REDUCE_SCATTER
              ? gda_reduce_scatter(send, recv, slice, GDA_INT32, GDA_SUM, comm, NULL)
          : func == GDA_FUNC_ALL_GATHER ? gda_all_gather(send, recv, slice, GDA_INT32, comm, NULL)
                                        : gda_all_to_all(send, recv, slice, GDA_INT32, comm, NULL));
}

static void call_mpi(enum gda_func func, const int *send, int *recv, size_t elements)
{
    int count = (int)elements, slice = count / ranks;
    MPI_Comm world = MPI_COMM_WORLD;

    switch (func) {
    case GDA_FUNC_ALL_REDUCE: MPI_Allreduce(send, recv, count, MPI_INT, MPI_SUM, world); break;
    case GDA_FUNC_BROADCAST: MPI_Bcast(recv, count, MPI_INT, 0, world); break;
    case GDA_FUNC_REDUCE: MPI_Reduce(send, recv, count, MPI_INT, MPI_SUM, 0, world); break;
    case GDA_FUNC_REDUCE_SCATTER:
        MPI_Reduce_scatter_block(send, recv, slice, MPI_INT, MPI_SUM, world);
        break;
    case GDA_FUNC_ALL_GATHER:
        MPI_Allgather(send, slice, MPI_INT, recv, slice, MPI_INT, world);
        break;
    default: MPI_Alltoall(send, slice, MPI_INT, recv, slice, MPI_INT, world);
    }
}

/* It is the tenth number of the interface's line. */
static double packets_sent(void)
{
    FILE *file = fopen("/proc/net/dev", "re");
    char line[512], *at = NULL;
    double packets = 0;

    while (file && !at && fgets(line, sizeof line, file))
        at = strstr(line, " eth0:");
    if (file)
        fclose(file);
    check(at ? GDA_OK : gda_fail(GDA_ERR_INVALID, "this host has no eth0"));
    at = strchr(line, ':') + 1;
    for (int field = 0; field < 10; field++)
        packets = strtod(at, &at);
    return packets;
}

/* For one call. */
struct result {
    double seconds, most_packets, mean_packets;
};

static struct result measure(enum library library, enum gda_func func, const int *send, int *recv,
                             size_t count, long calls)
{
    MPI_Barrier(MPI_COMM_WORLD);
    double packets = packets_sent(), start = MPI_Wtime();
    for (long i = 0; i < calls; i++)
        (library == WITH_MPI ? call_mpi : call_gdactl)(func, send, recv, count);
    double own[] = {(MPI_Wtime() - start) / (double)calls,
                    (packets_sent() - packets) / (double)calls};
    double most[2], sum[2];
    MPI_Allreduce(own, most, 2, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    MPI_Allreduce(own, sum, 2, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    return (struct result){most[0], most[1], sum[1] / ranks};
}

/* `buffers` are the input, and each library's output. */
static void compare(enum gda_func func, int *buffers, size_t count, long calls)
{
    struct result best[LIBRARIES] = {{0}};

    for (size_t i = 0; i < (1 + LIBRARIES) * count; i++)
        buffers[i] = (int)(i % count % 1021) + rank;
    for (int trial = 0; trial < TRIALS; trial++) {
        for (enum library each = WITH_GDACTL; each < LIBRARIES; each++) {
            struct result result =
                measure(each, func, buffers, buffers + (1 + each) * count, count, calls);
            best[each] = !trial || result.seconds < best[each].seconds ? result : best[each];
        }
    }
    if (memcmp(buffers + count, buffers + 2 * count, count * sizeof *buffers) != 0)
        check(gda_fail(GDA_ERR_MISMATCH, "the results differ"));
    for (enum library each = WITH_GDACTL; rank == 0 && each < LIBRARIES; each++)
        printf(" %g %g %g", best[each].seconds, best[each].most_packets, best[each].mean_packets);
}

int main(int argc, char **argv)
{
    static const struct {
        enum gda_func func;
        const char *name;
    } ops[] = {{GDA_FUNC_ALL_REDUCE, "all_reduce"}, {GDA_FUNC_BROADCAST, "broadcast"},
               {GDA_FUNC_REDUCE, "reduce"},         {GDA_FUNC_REDUCE_SCATTER, "reduce_scatter"},
               {GDA_FUNC_ALL_GATHER, "all_gather"}, {GDA_FUNC_ALL_TO_ALL, "alltoall"}};
    gda_exchange exchange = {sizeof exchange, .all_gather = gather};
    size_t count = argc == 3 ? strtoull(argv[1], NULL, 10) / sizeof(int) : 0;
    int *buffers = count ? calloc(1 + LIBRARIES, count * sizeof *buffers) : NULL;

    if (!buffers)
        return 2;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    check(gda_comm_create(&(gda_comm_options){sizeof(gda_comm_options), rank, ranks, &exchange,
                                              .memory = GDA_MEMORY_HOST, .paths = GDA_PATH_TCP},
                          &comm));
    /* The last three need an element for each rank. */
    for (size_t op = 0; op < (count < (size_t)ranks ? 3 : sizeof ops / sizeof *ops); op++) {
        if (rank == 0)
            printf("%s", ops[op].name);
        compare(ops[op].func, buffers, count, strtol(argv[2], NULL, 10));
        if (rank == 0)
            puts("");
    }
    free(buffers);
    check(gda_comm_destroy(comm));
    MPI_Finalize();
    return 0;
}
