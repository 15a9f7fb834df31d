/* Loads and launches the benchmark's kernels, for whichever target compiles this file. */
#include "devkernels/bench/one_sided.h"
#include "devkernels/bench/timed.h"

static const gda_kernel table[BENCH_KERNELS] = {
    (gda_kernel)bench_barrier,    (gda_kernel)bench_put,        (gda_kernel)bench_get,
    (gda_kernel)bench_accumulate, (gda_kernel)bench_put_signal, (gda_kernel)bench_packet,
    (gda_kernel)bench_one_shot,   (gda_kernel)bench_two_shot,   (gda_kernel)bench_all_to_all,
    (gda_kernel)bench_packets,    (gda_kernel)bench_short,      (gda_kernel)bench_hierarchical,
    (gda_kernel)bench_pairwise,   (gda_kernel)bench_send_recv,
};

#if GDA_GPU

#ifdef __HIP__
#define GPU(name) hip##name
#else
#define GPU(name) cuda##name
#endif

static const char *why(GPU(Error_t) error)
{
    return error == GPU(Success) ? NULL : GPU(GetErrorString)(error);
}

/* Loading a kernel at its first launch would wait for the running ones, which may wait for it. So
 * would growing the stacks for it. */
static const char *load(void)
{
    const char *failure = NULL;

    for (unsigned kernel = 0; !failure && kernel < BENCH_KERNELS; kernel++) {
        GPU(FuncAttributes) attributes;
        failure = why(GPU(FuncGetAttributes)(&attributes, table[kernel]));
#ifndef __HIP__
        size_t limit = 0;
        failure = failure ? failure : why(cudaDeviceGetLimit(&limit, cudaLimitStackSize));
        if (!failure && limit < attributes.localSizeBytes)
            failure = why(cudaDeviceSetLimit(cudaLimitStackSize, attributes.localSizeBytes));
#endif
    }
    return failure;
}

static const char *launch(enum bench_kernel kernel, unsigned blocks, unsigned lanes,
                          const void *args, void *stream)
{
    void *parameters[] = {(void *)args};
    return why(
        GPU(LaunchKernel)(table[kernel], blocks, lanes, parameters, 0, (GPU(Stream_t))stream));
}

#else

static const char *load(void)
{
    return NULL;
}

static const char *launch(enum bench_kernel kernel, unsigned blocks, unsigned lanes,
                          const void *args, void *stream)
{
    (void)stream;
    gda_status status = gda_cpu_launch(table[kernel], blocks, lanes, args);
    return status == GDA_OK ? NULL : "cannot start its threads";
}

#endif

const struct bench_kernels *gda_bench_kernels(void)
{
    static const struct bench_kernels kernels = {load, launch};
    return &kernels;
}
