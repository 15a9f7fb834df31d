/* A stand-in for NVML that knows the links of MODEL_GPUS. A handle is the GPU's letter there. */
#include <ctype.h>
#include <stdlib.h>

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

int nvmlInit_v2(void)
{
    return 0;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, const char **gpu)
{
    const char *gpus = getenv("MODEL_GPUS");

    *gpu = gpus ? gpus + strtol(bus_id + sizeof "ffff", NULL, 16) : NULL;
    return !gpus;
}

int nvmlDeviceGetP2PStatus(const char *one, const char *other, int which, int *status)
{
    *status = *one == *other && isdigit(*one) ? 0 : 5;
    return which != 3;
}

int nvmlDeviceGetTopologyCommonAncestor(const char *one, const char *other, int *level)
{
    *level = islower(*one) && *one == *other ? 40 : 50;
    return 0;
}
