/* The dataplane alone: MPI starts the ranks and introduces them, and gdactl moves the data. */
#include <limits.h>
#include <stdio.h>

#include <gdactl/dataplane.h>
#include <mpi.h>

#define COUNT 100000

/* MPI ends the whole job when a rank fails, so this needs no deadline. */
static gda_status all_gather(void *context, const void *mine, void *all, size_t bytes,
                             uint64_t timeout)
{
    (void)timeout;
    if (bytes > INT_MAX || MPI_Allgather(mine, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE,
                                         *(MPI_Comm *)context) != MPI_SUCCESS)
        return gda_fail(GDA_ERR_SYSTEM, "MPI could not gather %zu bytes", bytes);
    return GDA_OK;
}

static void check(gda_status status)
{
    if (status != GDA_OK) {
        fprintf(stderr, "with_mpi: %s\n", gda_last_error());
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

int main(int argc, char **argv)
{
    static int32_t numbers[COUNT];
    MPI_Comm world = MPI_COMM_WORLD;
    gda_exchange exchange = {sizeof exchange, .context = &world, .all_gather = all_gather};
    gda_comm_options options = {sizeof options, .exchange = &exchange, .memory = GDA_MEMORY_HOST};
    gda_comm *comm = NULL;
    int wrong = 0;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(world, &options.rank);
    MPI_Comm_size(world, &options.size);
    check(gda_comm_create(&options, &comm));

    for (int i = 0; i < COUNT; i++)
        numbers[i] = i + options.rank;
    check(gda_all_reduce(numbers, numbers, COUNT, GDA_INT32, GDA_SUM, comm, NULL));
    for (int i = 0; i < COUNT; i++)
        wrong += numbers[i] != options.size * (2 * i + options.size - 1) / 2;
    printf("rank %d of %d has %d wrong sums\n", options.rank, options.size, wrong);

    check(gda_comm_destroy(comm));
    MPI_Finalize();
    return wrong != 0;
}
