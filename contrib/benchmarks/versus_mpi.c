/*
 * Times gdactl's collectives and MPI's in turn, on the same ranks and host memory, and compares
 * their results. usage: mpirun -n 2 versus-mpi [LARGEST_BYTES]
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <gdactl/dataplane.h>
#include <mpi.h>

#include "contrib/benchmarks/over_mpi.h"

#define TRIALS 9

enum way {
    WITH_MPI,
    IN_WINDOW,
    ORDINARY,
    WAYS,
};

struct buffers {
    float *send, *recv;
};

static gda_comm *comm;
static int rank, ranks;

/* Returns the elements of the output. */
static size_t call(bool scatters, enum way way, struct buffers on, size_t count)
{
    count /= scatters ? (size_t)ranks : 1;
    if (way != WITH_MPI)
        check((scatters ? gda_reduce_scatter : gda_all_reduce)(on.send, on.recv, count, GDA_FLOAT32,
                                                               GDA_SUM, comm, NULL));
    else
        (scatters ? MPI_Reduce_scatter_block : MPI_Allreduce)(on.send, on.recv, (int)count,
                                                              MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    return count;
}

/* The slowest rank's microseconds for one call. */
static double time_calls(bool scatters, enum way way, struct buffers on, size_t count)
{
    size_t calls = 2 + (1U << 20) / (count + 512);

    call(scatters, way, on, count);
    double start = MPI_Wtime();
    for (size_t i = 0; i < calls; i++)
        call(scatters, way, on, count);
    double micros = 1e6 * (MPI_Wtime() - start) / (double)calls;
    MPI_Allreduce(MPI_IN_PLACE, &micros, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return micros;
}

static int by_time(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void compare(bool scatters, const struct buffers on[WAYS], size_t bytes)
{
    double micros[WAYS][TRIALS], median[WAYS];
    size_t count = bytes / sizeof(float);

    for (int trial = 0; trial < TRIALS; trial++)
        for (enum way way = WITH_MPI; way < WAYS; way++)
            micros[way][trial] = time_calls(scatters, way, on[way], count);
    for (enum way way = WITH_MPI; way < WAYS; way++) {
        qsort(micros[way], TRIALS, sizeof **micros, by_time);
        median[way] = micros[way][TRIALS / 2];
        memset(on[way].recv, (int)way + 1, bytes);
        size_t output = call(scatters, way, on[way], count) * sizeof(float);
        if (memcmp(on[way].recv, on[WITH_MPI].recv, output) != 0)
            check(gda_fail(GDA_ERR_MISMATCH, "the results differ at %zu bytes", bytes));
    }
    if (rank == 0)
        printf("%-14s %9zu %10.2f %10.2f %5.2fx %10.2f %5.2fx\n",
               scatters ? "reduce_scatter" : "all_reduce", bytes, median[WITH_MPI],
               median[IN_WINDOW], median[WITH_MPI] / median[IN_WINDOW], median[ORDINARY],
               median[WITH_MPI] / median[ORDINARY]);
}

int main(int argc, char **argv)
{
    static const size_t sizes[] = {8,         128,     4 << 10, 64 << 10,
                                   256 << 10, 1 << 20, 8 << 20, 64 << 20};
    const size_t most = 64 << 20, largest = argc > 1 ? strtoull(argv[1], NULL, 10) : most;
    gda_exchange exchange = {sizeof exchange, .all_gather = gather};
    struct buffers on[WAYS];
    gda_window *window = NULL;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    check(gda_comm_create(&(gda_comm_options){sizeof(gda_comm_options), rank, ranks, &exchange,
                                              .memory = GDA_MEMORY_HOST},
                          &comm));
    size_t room = (largest < most ? largest : most) / 4096 * 4096 + 4096;
    check(gda_window_alloc(comm, 2 * room, &window));
    for (enum way way = WITH_MPI; way < WAYS; way++) {
        float *memory = way == IN_WINDOW ? gda_window_base(window) : aligned_alloc(4096, 2 * room);
        check(memory ? GDA_OK : gda_fail(GDA_ERR_NO_MEMORY, "out of memory"));
        on[way] = (struct buffers){memory, (float *)((char *)memory + room)};
        /* Whole numbers sum to the same in any order. */
        for (size_t i = 0; i < room / sizeof *memory; i++)
            memory[i] = (float)((i * 7 + (size_t)rank) % 1021);
    }

    if (rank == 0)
        printf("# %d ranks, float sums; microseconds, as the median of %d trials\n"
               "# %-12s %9s %10s %17s %17s\n",
               ranks, TRIALS, "call", "bytes", "MPI", "in a window", "ordinary memory");
    for (int scatters = 0; scatters < 2; scatters++)
        for (size_t i = 0; i < sizeof sizes / sizeof *sizes && sizes[i] <= largest; i++)
            compare(scatters, on, sizes[i]);

    free(on[WITH_MPI].send);
    free(on[ORDINARY].send);
    check(gda_comm_destroy(comm));
    MPI_Finalize();
    return 0;
}
