/* The library's kernels, for whichever target compiles this file. */
#include "devkernels/launch/kernels.h"

#include "devkernels/algorithms/all_to_all.h"
#include "devkernels/algorithms/one_shot.h"
#include "devkernels/algorithms/pack.h"
#include "devkernels/algorithms/send_recv.h"
#include "devkernels/algorithms/two_shot.h"
#include "devkernels/launch/host_op.h"
#include "devkernels/loopback.h"
#include "devkernels/primitives/trace.h"

/* Collectives are launched in one dimension. */
#define COLLECTIVE_KERNEL(name, Args, call)                                                        \
    GDA_KERNEL(name, Args)                                                                         \
    {                                                                                              \
        gda_assume_flat();                                                                         \
        call;                                                                                      \
    }

COLLECTIVE_KERNEL(collective_one_shot, struct gda_one_shot_call, gda_one_shot(args))
COLLECTIVE_KERNEL(collective_sum_float16, struct gda_one_shot_call,
                  gda_short_sum(args, GDA_FLOAT16))
COLLECTIVE_KERNEL(collective_sum_float32, struct gda_one_shot_call,
                  gda_short_sum(args, GDA_FLOAT32))
COLLECTIVE_KERNEL(collective_sum_bfloat16, struct gda_one_shot_call,
                  gda_short_sum(args, GDA_BFLOAT16))
COLLECTIVE_KERNEL(collective_two_shot, struct gda_large_call, gda_two_shot(args))
COLLECTIVE_KERNEL(collective_all_to_all, struct gda_large_call, gda_all_to_all_pairs(args))
COLLECTIVE_KERNEL(collective_send_recv, struct gda_send_recv_call, gda_send_recv_run(args))

GDA_KERNEL(host_op, struct gda_host_op)
{
    gda_status status = gda_host_op_run(args, NULL);

    if (status != GDA_OK)
        gda_arch_store(args->failure, status);
}

GDA_KERNEL(loopback, struct gda_loopback)
{
    gda_arch_store(args->result, 1U + gda_loopback_try(args));
}

GDA_KERNEL(pack, struct gda_pack_call)
{
    gda_pack(args);
}

GDA_KERNEL(read_clock, struct gda_clock_reading)
{
    gda_trace_read_clock(args);
}

gda_kernel gda_kernel_at(unsigned number)
{
    static const gda_kernel kernels[GDA_KERNELS] = {
        (gda_kernel)collective_one_shot,
        (gda_kernel)collective_sum_float16,
        (gda_kernel)collective_sum_float32,
        (gda_kernel)collective_sum_bfloat16,
        (gda_kernel)collective_two_shot,
        (gda_kernel)collective_all_to_all,
        (gda_kernel)collective_send_recv,
        (gda_kernel)host_op,
        (gda_kernel)loopback,
        (gda_kernel)pack,
        (gda_kernel)read_clock,
    };
    return kernels[number];
}

unsigned gda_kernel_smem(unsigned number)
{
    (void)number;
    return 0;
}
