/* Gives a rank its device, its stream and the benchmark's kernels, and launches those. */
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "cli/bench/bench.h"

/* The module lies beside the GPU back end in use, and like that is never closed. */
static gda_status find_gpu_kernels(struct bench_run *run)
{
    const char *backend = run->runtime.file;
    char path[PATH_MAX];
    __typeof__(&gda_bench_kernels) entry = NULL;

    snprintf(path, sizeof path, "%.*s-bench.so." GDA_VERSION,
             (int)(strrchr(backend, '.') - backend), backend);
    void *module = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    *(void **)&entry = module ? dlsym(module, "gda_bench_kernels") : NULL;
    if (!entry)
        return GDA_FAIL(GDA_ERR_UNSUPPORTED, "cannot load the benchmark's kernels: %s", dlerror());
    run->kernels = entry();
    return GDA_OK;
}

gda_status bench_open_device(struct bench_run *run)
{
    run->shape = gda_private_shape(run->comm);
    run->runtime = gda_private_runtime(run->comm);
    run->kernels = gda_bench_kernels();
    GDA_TRY(gda_comm_handle(run->comm, &run->handle));
    GDA_TRY(gda_private_set_device(run->comm));
    if (gda_comm_gpu(run->comm) >= 0)
        GDA_TRY(find_gpu_kernels(run));

    const char *failure = run->kernels->load();
    if (failure)
        return gda_fail(GDA_ERR_SYSTEM, "cannot load the benchmark's kernels: %s", failure);
    if (!run->stream)
        GDA_TRY(run->runtime.stream_open(&run->stream));
    return gda_private_stream_warm(run->comm, run->stream);
}

gda_status bench_run_kernel(struct bench_run *run, enum bench_kernel kernel, unsigned blocks,
                            unsigned lanes, const void *args)
{
    GDA_TRY(gda_comm_status(run->comm));
    const char *failure = run->kernels->launch(kernel, blocks, lanes, args, run->stream);
    if (failure)
        return gda_fail(GDA_ERR_SYSTEM, "cannot launch a kernel: %s", failure);
    return gda_comm_sync(run->comm, run->stream);
}
