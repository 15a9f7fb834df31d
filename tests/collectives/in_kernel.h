/* A user's kernel that sends and receives, built for the CPU and for the GPU. */
#pragma once

#include <gdactl/device/transfer.h>

struct in_kernel {
    gda_dev_pipes pipes;
    gda_transfer transfers[2];
    gda_transfer_options options;
    bool together, by_warps;
    uint64_t *statuses; /* by block */
};

#ifdef __cplusplus
extern "C" {
#endif
bool in_kernel_on_cpu(const struct in_kernel *args, unsigned blocks);
bool in_kernel_on_gpu(const struct in_kernel *args, unsigned blocks, void *stream);
#ifdef __cplusplus
}
#endif
