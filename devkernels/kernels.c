/* Every kernel, for whichever target compiles this file. */
#include "devkernels/kernels.h"

#include "devkernels/bench/one_sided.h"
#include "devkernels/collectives/exchange.h"
#include "devkernels/collectives/flow.h"
#include "devkernels/collectives/small.h"
#include "devkernels/collectives/transfers.h"
#include "devkernels/errand.h"
#include "devkernels/loopback.h"

GDA_KERNEL(errand, struct gda_errand)
{
    gda_errand_report(args);
}

GDA_KERNEL(loopback, struct gda_loopback)
{
    gda_loopback_check(args);
}

gda_kernel gda_kernel_at(unsigned number)
{
    /* clang-format off */
    static const gda_kernel kernels[GDA_KERNELS] = {
        (gda_kernel)collective_small,
        (gda_kernel)collective_sum_float16,
        (gda_kernel)collective_sum_float32,
        (gda_kernel)collective_sum_bfloat16,
        (gda_kernel)collective_flow,
        (gda_kernel)collective_exchange,
        (gda_kernel)collective_transfers,
        (gda_kernel)bench_barrier,
        (gda_kernel)bench_put,
        (gda_kernel)bench_get,
        (gda_kernel)bench_accumulate,
        (gda_kernel)bench_put_signal,
        (gda_kernel)bench_packet,
        (gda_kernel)errand,
        (gda_kernel)loopback,
    };
    /* clang-format on */
    return kernels[number];
}
