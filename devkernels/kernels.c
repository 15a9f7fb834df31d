/* Every kernel, for whichever target compiles this file. */
#include "devkernels/kernels.h"

#include "devkernels/bench/one_sided.h"
#include "devkernels/collectives/reduce_scatter.h"
#include "devkernels/errand.h"

#define DEFINE(name, type)                                                                         \
    GDA_KERNEL(scatter_packets_##name, struct gda_collective)                                      \
    {                                                                                              \
        gda_reduce_scatter_rounds(args, type, true);                                               \
    }                                                                                              \
    GDA_KERNEL(scatter_read_##name, struct gda_collective)                                         \
    {                                                                                              \
        gda_reduce_scatter_rounds(args, type, false);                                              \
    }

#if GDA_GPU
#define DEFINE_FOR(type) DEFINE(type, type)
GDA_EACH_TYPE(DEFINE_FOR)
#define PACKETS(type) (gda_kernel) scatter_packets_##type,
#define READ(type) (gda_kernel) scatter_read_##type,
#else
/* The CPU's inner loops choose their type themselves, so one kernel serves all. */
DEFINE(any, (gda_type)args->type)
#define PACKETS(type) scatter_packets_any,
#define READ(type) scatter_read_any,
#endif

GDA_KERNEL(errand, struct gda_errand)
{
    gda_errand_report(args);
}

gda_kernel gda_kernel_at(unsigned number)
{
    /* clang-format off */
    static const gda_kernel kernels[GDA_KERNELS] = {
        GDA_EACH_TYPE(PACKETS)
        GDA_EACH_TYPE(READ)
        (gda_kernel)bench_barrier,
        (gda_kernel)bench_put,
        (gda_kernel)bench_get,
        (gda_kernel)bench_accumulate,
        (gda_kernel)bench_put_signal,
        (gda_kernel)bench_packet,
        (gda_kernel)errand,
    };
    /* clang-format on */
    return kernels[number];
}
