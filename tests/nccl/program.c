/* Two processes that know nothing of gdactl. With an argument, one of them dies. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include <nccl.h>

static void must(ncclResult_t result)
{
    if (result == ncclSuccess)
        return;
    fprintf(stderr, "error %d: %s\n", result, ncclGetLastError(NULL));
    exit(1);
}

int main(int argc, char **argv)
{
    ncclUniqueId id;
    ncclComm_t comm;
    int ends[2], ending = 0;

    (void)argv;
    if (pipe(ends) != 0)
        return 2;
    int rank = fork() == 0;
    close(ends[rank]);
    if (rank == 0)
        must(ncclGetUniqueId(&id));
    if ((rank ? read(ends[0], &id, sizeof id) : write(ends[1], &id, sizeof id)) != sizeof id)
        return 2;

    float value = rank ? 40 : 2;
    must(ncclCommInitRank(&comm, 2, id, rank));
    must(ncclAllReduce(&value, &value, 1, ncclFloat, ncclSum, comm, NULL));
    if (rank && argc > 1)
        _exit(0);
    must(ncclAllReduce(&value, &value, 1, ncclFloat, ncclAvg, comm, NULL));
    must(ncclCommDestroy(comm));
    printf("rank %d has %g\n", rank, value);
    return rank == 0 && (wait(&ending) < 0 || ending);
}
