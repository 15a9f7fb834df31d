/* The kernels of dispatch, combine and the fused norm, for whichever target compiles this file. */
#include "devkernels/experts/combine.h"
#include "devkernels/experts/dispatch.h"
#include "devkernels/experts/norm.h"

#define KERNEL(name, Args, body)                                                                   \
    GDA_KERNEL(name, Args)                                                                         \
    {                                                                                              \
        gda_assume_flat();                                                                         \
        body;                                                                                      \
    }

#define AS_WORKER(run)                                                                             \
    gda_arch_await_stream();                                                                       \
    struct gda_worker worker = gda_worker_enter(&args->grid);                                      \
    if (!worker.count)                                                                             \
        return;                                                                                    \
    run(args, worker);                                                                             \
    gda_worker_leave(&args->grid)

KERNEL(dispatch, struct gda_dispatch_call, AS_WORKER(gda_dispatch_run))
KERNEL(combine, struct gda_combine_call, AS_WORKER(gda_combine_run))
KERNEL(experts_control, struct gda_experts_control, gda_arch_await_stream();
       gda_experts_command(args))
KERNEL(norm_bfloat16, struct gda_norm_call, gda_all_reduce_norm_run(args, GDA_BFLOAT16, false))
KERNEL(norm_bfloat16_polled, struct gda_norm_call,
       gda_all_reduce_norm_run(args, GDA_BFLOAT16, true))
KERNEL(norm_float16, struct gda_norm_call, gda_all_reduce_norm_run(args, GDA_FLOAT16, false))
KERNEL(norm_float16_polled, struct gda_norm_call, gda_all_reduce_norm_run(args, GDA_FLOAT16, true))

gda_kernel gda_experts_kernel_at(unsigned number)
{
    static const gda_kernel kernels[GDA_ALL_KERNELS - GDA_KERNEL_DISPATCH] = {
        (gda_kernel)dispatch,
        (gda_kernel)combine,
        (gda_kernel)experts_control,
        (gda_kernel)norm_bfloat16,
        (gda_kernel)norm_bfloat16_polled,
        (gda_kernel)norm_float16,
        (gda_kernel)norm_float16_polled,
    };
    return kernels[number - GDA_KERNELS];
}
