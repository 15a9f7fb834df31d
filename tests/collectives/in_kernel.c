/* The kernel of in_kernel.h, for every target. */
#include "tests/collectives/in_kernel.h"

#include <gdactl/pipes.h>

GDA_KERNEL(transfer, struct in_kernel)
{
    gda_group group = args->by_warps ? gda_warp() : gda_block();
    unsigned block = gda_block_index();
    gda_status status = GDA_OK;

    if (gda_block().rank >= group.size || gda_block().rank != group.rank)
        return;
    if (args->together)
        status = gda_pipe_group(group, &args->pipes, block, args->transfers, 2, &args->options);
    for (int i = 0; i < 2 && !args->together && status == GDA_OK; i++)
        status = gda_pipe_transfer(group, &args->pipes, block, args->transfers[i], &args->options);
    if (group.rank == group.size - 1)
        args->statuses[block] = status;
}

#if GDA_GPU
bool in_kernel_on_gpu(const struct in_kernel *args, unsigned blocks, void *stream)
{
    transfer<<<blocks, 200, 0, (cudaStream_t)stream>>>(*args);
    return cudaGetLastError() == cudaSuccess;
}
#else
bool in_kernel_on_cpu(const struct in_kernel *args, unsigned blocks)
{
    return gda_cpu_launch(transfer, blocks, args->by_warps ? GDA_WARP + 1 : 2, args) == GDA_OK;
}
#endif
