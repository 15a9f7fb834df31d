/* A rank of a job: sums the ranks' numbers, and prints its share. */
#include <stdio.h>

#include <gdactl/ctrl.h>

int main(void)
{
    gda_job_options options = {.struct_size = sizeof options, .memory = GDA_MEMORY_HOST};
    gda_comm *comm;
    gda_window *window;

    if (gda_job_join(&options, &comm) != GDA_OK ||
        gda_window_alloc(comm, (size_t)gda_comm_size(comm) * sizeof(float), &window) != GDA_OK) {
        puts(gda_last_error());
        return 1;
    }
    int rank = gda_comm_rank(comm);
    float *data = gda_window_base(window);
    for (int i = 0; i < gda_comm_size(comm); i++)
        data[i] = (float)(10 * rank + i);
    if (gda_reduce_scatter(data, data + rank, 1, GDA_FLOAT32, GDA_SUM, comm, NULL) != GDA_OK ||
        gda_comm_sync(comm, NULL) != GDA_OK) {
        puts(gda_last_error());
        return 1;
    }
    printf("rank %d has %g\n", rank, data[rank]);
    return gda_job_leave(comm) != GDA_OK;
}
