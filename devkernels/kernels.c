/* Every kernel, for whichever target compiles this file. */
#include "devkernels/launch/kernels.h"

#include "devkernels/algorithms/all_to_all.h"
#include "devkernels/algorithms/two_shot.h"
#include "devkernels/algorithms/one_shot.h"
#include "devkernels/algorithms/send_recv.h"
#include "devkernels/launch/host_op.h"
#include "devkernels/loopback.h"

/* Collectives are launched in one dimension. */
#define COLLECTIVE_KERNEL(name, Args, call)                                                        \
    GDA_KERNEL(name, Args)                                                                         \
    {                                                                                              \
        gda_assume_flat();                                                                         \
        call;                                                                                      \
    }

COLLECTIVE_KERNEL(collective_small, struct gda_small_call, gda_small(args))
COLLECTIVE_KERNEL(collective_sum_float16, struct gda_small_call, gda_short_sum(args, GDA_FLOAT16))
COLLECTIVE_KERNEL(collective_sum_float32, struct gda_small_call, gda_short_sum(args, GDA_FLOAT32))
COLLECTIVE_KERNEL(collective_sum_bfloat16, struct gda_small_call, gda_short_sum(args, GDA_BFLOAT16))
COLLECTIVE_KERNEL(collective_flow, struct gda_large_call, gda_flow(args))
COLLECTIVE_KERNEL(collective_exchange, struct gda_large_call, gda_all_pairs(args))
COLLECTIVE_KERNEL(collective_transfers, struct gda_transfers_call, gda_transfers(args))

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
        (gda_kernel)errand,
        (gda_kernel)loopback,
    };
    /* clang-format on */
    return kernels[number];
}
