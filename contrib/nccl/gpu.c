/* Chooses between GPU and host memory, and keeps the CPU from being handed a GPU's pointers. The
 * program's own GPU runtime may work where gdactl's back end is missing or cannot load. */
#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>

#include "contrib/nccl/task.h"

/* CUDA's and HIP's numbers for a pointer's attributes. */
#define MEMORY_TYPE 2
#define HOST_POINTER 4

/* Declared here, so that the library is the same whichever toolkits are installed. */
static struct vendor_runtime {
    const char *name, *file, *symbols[3];
    int (*init)(unsigned flags);
    int (*count)(int *devices);
    int (*attribute)(void *value, int attribute, const void *pointer);
} runtimes[] = {
    {"CUDA", "libcuda.so", .symbols = {"cuInit", "cuDeviceGetCount", "cuPointerGetAttribute"}},
    {"HIP", "libamdhip64", .symbols = {"hipInit", "hipGetDeviceCount", "hipPointerGetAttribute"}},
};

#define EACH_RUNTIME(runtime)                                                                      \
    for (struct vendor_runtime *runtime = runtimes;                                                \
         runtime < runtimes + sizeof runtimes / sizeof *runtimes; runtime++)

static int (*hip_capability)(int *major, int *minor, int device);

/* A framework may bring HIP under a name of its own. */
static int note_path(struct dl_phdr_info *library, size_t size, void *paths)
{
    (void)size;
    EACH_RUNTIME(runtime)
    if (strstr(basename(library->dlpi_name), runtime->file))
        ((const char **)paths)[runtime - runtimes] = library->dlpi_name;
    return 0;
}

static void find_runtimes(void)
{
    /* CUDA's runtime loads the driver late. */
    const char *paths[] = {"libcuda.so.1", NULL};

    dl_iterate_phdr(note_path, (void *)paths);
    EACH_RUNTIME(runtime)
    {
        const char *path = paths[runtime - runtimes];
        void *library = path ? dlopen(path, RTLD_LAZY | RTLD_LOCAL) : NULL;
        if (!library)
            continue;
        *(void **)&runtime->init = dlsym(library, runtime->symbols[0]);
        *(void **)&runtime->count = dlsym(library, runtime->symbols[1]);
        *(void **)&runtime->attribute = dlsym(library, runtime->symbols[2]);
        *(void **)&hip_capability = dlsym(library, "hipDeviceComputeCapability");
    }
}

static void find_runtimes_once(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, find_runtimes);
}

ncclResult_t gpu_choose(const char *call, int *device)
{
    const char *memory = getenv("GDA_MEMORY");
    bool on_host = memory && strcmp(memory, "host") == 0;

    *device = !on_host && gda_gpu_count() ? gda_private_current_gpu() : -1;
    if (*device >= 0)
        return ncclSuccess;
    find_runtimes_once();
    if (memory && strcmp(memory, "gpu") == 0)
        return FAIL(ncclUnhandledCudaError, call, "GDA_MEMORY is gpu, but there is %s",
                    gda_last_error());
    EACH_RUNTIME(runtime)
    {
        int count = 0;
        if (!on_host && runtime->init && runtime->count && runtime->init(0) == 0 &&
            runtime->count(&count) == 0 && count > 0)
            return FAIL(ncclUnhandledCudaError, call,
                        "%s finds a GPU, but gdactl has %s; for host memory, set GDA_MEMORY=host",
                        runtime->name, gda_last_error());
    }
    return ncclSuccess;
}

ncclResult_t gpu_refuse_pointer(const char *call, const void *pointer)
{
    EACH_RUNTIME(runtime)
    {
        uint64_t type = 0, on_host = 0;
        if (pointer && runtime->attribute && runtime->attribute(&type, MEMORY_TYPE, pointer) == 0 &&
            type && (runtime->attribute(&on_host, HOST_POINTER, pointer) != 0 || !on_host))
            return FAIL(ncclInvalidArgument, call,
                        "%p is %s's GPU memory, and the communicator is on host memory", pointer,
                        runtime->name);
    }
    return ncclSuccess;
}

gda_type gpu_type_of(int device, gda_type type)
{
    int major = 0, minor = 0;

    if (device < 0 || (type != GDA_FLOAT8_E4M3 && type != GDA_FLOAT8_E5M2))
        return type;
    find_runtimes_once();
    if (!hip_capability || hip_capability(&major, &minor, device) != 0 || major != 9 || minor != 4)
        return type;
    return type == GDA_FLOAT8_E4M3 ? GDA_FLOAT8_E4M3_FNUZ : GDA_FLOAT8_E5M2_FNUZ;
}
