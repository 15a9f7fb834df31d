/* A kernel that puts a word to its own rank, and waits for the signal. */
#include <stdio.h>

#include <gdactl/ctrl.h>
#include <gdactl/device.h>

__global__ void put_word(gda_dev_comm comm, gda_dev_window window)
{
    gda_channel channel = gda_channel_to(&comm, comm.rank, 0);
    uint64_t *words = (uint64_t *)window.base;

    words[0] = 42;
    gda_put_signal(gda_thread(), channel, gda_at(window, 8), gda_at(window, 0), 8, gda_by(0, 1),
                   NULL);
    if (gda_wait(gda_thread(), channel, gda_next(0, 1), GDA_DEFAULT_TIMEOUT) == GDA_OK)
        printf("got %d\n", (int)words[1]);
}

int main()
{
    gda_comm *comm;
    gda_window *window;
    gda_dev_comm comm_handle;
    gda_dev_window window_handle;

    if (!gda_gpu_count() || gda_job_join(NULL, &comm) != GDA_OK ||
        gda_window_alloc(comm, 16, &window) != GDA_OK ||
        gda_comm_handle(comm, &comm_handle) != GDA_OK ||
        gda_window_handle(window, &window_handle) != GDA_OK) {
        puts(gda_last_error());
        return 1;
    }
    put_word<<<1, 1>>>(comm_handle, window_handle);
    return cudaDeviceSynchronize() != cudaSuccess || gda_job_leave(comm) != GDA_OK;
}
