/* Asks NVML of the GPUs that CUDA_VISIBLE_DEVICES hides from CUDA. */
#include <dlfcn.h>
#include <pthread.h>

#include "dataplane/backends/gpu/runtime.h"

/* From nvml.h, which not every toolkit has. */
enum {
    P2P_ATOMICS = 3,
    P2P_OK = 0,
    BETWEEN_NODES = 50,
};

static struct {
    int (*find)(const char *bus_id, void **gpu);
    int (*pair_status)(void *one, void *other, int which, int *status);
    int (*common_ancestor)(void *one, void *other, int *level);
    bool ready;
} nvml;

static void load(void)
{
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
    int (*start)(void) = NULL;

    if (!library)
        return;
    *(void **)&start = dlsym(library, "nvmlInit_v2");
    *(void **)&nvml.find = dlsym(library, "nvmlDeviceGetHandleByPciBusId_v2");
    *(void **)&nvml.pair_status = dlsym(library, "nvmlDeviceGetP2PStatus");
    *(void **)&nvml.common_ancestor = dlsym(library, "nvmlDeviceGetTopologyCommonAncestor");
    nvml.ready = start && nvml.find && nvml.pair_status && nvml.common_ancestor && start() == 0;
}

/* False where a cgroup hides the GPU from NVML too. */
static bool find_pair(const char *bus_id, void **ours, void **theirs)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    char own[32];

    pthread_once(&once, load);
    return nvml.ready && GPU_CALL(DeviceGetPCIBusId, own, sizeof own, gpu_current()) == GDA_OK &&
           nvml.find(own, ours) == 0 && nvml.find(bus_id, theirs) == 0;
}

bool gpu_hidden_has_atomics(const char *bus_id)
{
    void *ours, *theirs;
    int status;

    return find_pair(bus_id, &ours, &theirs) &&
           nvml.pair_status(ours, theirs, P2P_ATOMICS, &status) == 0 && status == P2P_OK;
}

bool gpu_hidden_is_on_other_node(const char *bus_id)
{
    void *ours, *theirs;
    int level;

    return find_pair(bus_id, &ours, &theirs) && nvml.common_ancestor(ours, theirs, &level) == 0 &&
           level == BETWEEN_NODES;
}
