/* MPI and gdactl in one program, where they share PMIx. Usage: job-with-mpi mpi-first|mpi-last */
#include <stdio.h>
#include <string.h>

#include <mpi.h>

#include <gdactl/ctrl.h>

int main(int argc, char **argv)
{
    bool first = argc > 1 && strcmp(argv[1], "mpi-first") == 0;
    int rank = -1, one = 1, size = 0;
    gda_comm *comm = NULL;

    if (first)
        MPI_Init(&argc, &argv);
    if (gda_job_join(NULL, &comm) != GDA_OK) {
        puts(gda_last_error());
        return 1;
    }
    if (!first)
        MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Allreduce(&one, &size, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == gda_comm_rank(comm) && size == gda_comm_size(comm))
        printf("MPI and gdactl agree on %d ranks\n", size);
    MPI_Finalize();
    return gda_job_leave(comm) != GDA_OK;
}
