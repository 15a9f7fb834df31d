/* The library's kernels, for whichever target compiles this file. */
#include "devkernels/launch/kernels.h"

#include "devkernels/algorithms/all_to_all.h"
#include "devkernels/algorithms/copy_list.h"
#include "devkernels/algorithms/hierarchical.h"
#include "devkernels/algorithms/one_shot.h"
#include "devkernels/algorithms/pack.h"
#include "devkernels/algorithms/pairwise.h"
#include "devkernels/algorithms/send_recv.h"
#include "devkernels/algorithms/two_shot.h"
#include "devkernels/algorithms/two_shot_packets.h"
#include "devkernels/algorithms/two_shot_short.h"
#include "devkernels/launch/host_op.h"
#include "devkernels/loopback.h"
#include "devkernels/primitives/budget.h"
#include "devkernels/primitives/trace.h"

/* Collectives are launched in one dimension. A block's own work has code of its own, since a loop
 * around it would cost it registers. */
#define COLLECTIVE_KERNEL(name, Args, own, adopted)                                                \
    GDA_KERNEL(name, Args)                                                                         \
    {                                                                                              \
        gda_assume_flat();                                                                         \
        gda_arch_await_stream();                                                                   \
        if (!gda_budget_enter(&args->common.budget))                                               \
            return;                                                                                \
        own(args, gda_block_index());                                                              \
        if (!gda_budget_applies(&args->common.budget))                                             \
            return;                                                                                \
        GDA_EACH_ADOPTED (block, &args->common.budget)                                             \
            adopted(args, (unsigned)block);                                                        \
        gda_call_report_adopted(&args->common);                                                    \
    }

#define OUTLINE(name, Args, algorithm)                                                             \
    GDA_OUTLINED void name(const Args *args, unsigned block)                                       \
    {                                                                                              \
        gda_assume_flat();                                                                         \
        algorithm(args, block);                                                                    \
    }

OUTLINE(one_shot, struct gda_one_shot_call, gda_one_shot)
OUTLINE(packets, struct gda_packets_call, gda_two_shot_packets)
OUTLINE(short_call, struct gda_short_call, gda_two_shot_short)
OUTLINE(two_shot, struct gda_large_call, gda_two_shot)
OUTLINE(all_to_all, struct gda_large_call, gda_all_to_all_team)
OUTLINE(hierarchical, struct gda_inter_call, gda_hierarchical)
OUTLINE(pairwise, struct gda_inter_call, gda_pairwise)

/* The CPU gains nothing from a second copy. */
#if GDA_GPU
#define INLINED(algorithm, outlined) algorithm
#else
#define INLINED(algorithm, outlined) outlined
#endif

#define SUM_FLOAT16(args, block) gda_short_sum(args, block, GDA_FLOAT16)
#define SUM_FLOAT32(args, block) gda_short_sum(args, block, GDA_FLOAT32)
#define SUM_BFLOAT16(args, block) gda_short_sum(args, block, GDA_BFLOAT16)

COLLECTIVE_KERNEL(collective_one_shot, struct gda_one_shot_call, INLINED(gda_one_shot, one_shot),
                  one_shot)
COLLECTIVE_KERNEL(collective_sum_float16, struct gda_one_shot_call, SUM_FLOAT16, one_shot)
COLLECTIVE_KERNEL(collective_sum_float32, struct gda_one_shot_call, SUM_FLOAT32, one_shot)
COLLECTIVE_KERNEL(collective_sum_bfloat16, struct gda_one_shot_call, SUM_BFLOAT16, one_shot)
COLLECTIVE_KERNEL(collective_packets, struct gda_packets_call,
                  INLINED(gda_two_shot_packets, packets), packets)
COLLECTIVE_KERNEL(collective_short, struct gda_short_call, INLINED(gda_two_shot_short, short_call),
                  short_call)
COLLECTIVE_KERNEL(collective_two_shot, struct gda_large_call, INLINED(gda_two_shot, two_shot),
                  two_shot)
COLLECTIVE_KERNEL(collective_all_to_all, struct gda_large_call,
                  INLINED(gda_all_to_all_team, all_to_all), all_to_all)
COLLECTIVE_KERNEL(collective_hierarchical, struct gda_inter_call, hierarchical, hierarchical)
COLLECTIVE_KERNEL(collective_pairwise, struct gda_inter_call, pairwise, pairwise)

GDA_OUTLINED void send_recv(const struct gda_send_recv_call *args, enum gda_warp_state state)
{
    gda_assume_flat();
    gda_send_recv_run(args, state);
}

GDA_KERNEL(collective_send_recv, struct gda_send_recv_call)
{
    gda_assume_flat();
    gda_arch_await_stream();
    INLINED(gda_send_recv_run, send_recv)(args, GDA_WARP_UNSTARTED);
}

GDA_KERNEL(collective_send_recv_packets, struct gda_send_recv_call)
{
    gda_assume_flat();
    gda_arch_await_stream();
    enum gda_warp_state state = gda_send_recv_packets(args);
    if (GDA_UNLIKELY(gda_arch_any(gda_block(), state != GDA_WARP_ENDED)))
        send_recv(args, state);
}

GDA_KERNEL(host_op, struct gda_host_op)
{
    gda_status status = gda_host_op_run(args, NULL);

    if (status != GDA_OK)
        gda_arch_store(args->failure, status);
}

GDA_KERNEL(stream_op, struct gda_stream_op)
{
    gda_stream_op_run(args);
}

GDA_KERNEL(loopback, struct gda_loopback)
{
    gda_arch_store(args->result, 1U + gda_loopback_try(args));
}

GDA_KERNEL(peer_trial, struct gda_peer_trial)
{
    uint64_t word = gda_arch_load(args->from);

    gda_arch_store(args->to, word);
    if (args->sum)
        gda_arch_add(args->sum, word);
}

GDA_KERNEL(pack, struct gda_pack_call)
{
    gda_pack(args);
}

GDA_KERNEL(read_clock, struct gda_clock_reading)
{
    gda_trace_read_clock(args);
}

GDA_KERNEL(copy_list, struct gda_copy_list_call)
{
    gda_copy_list_run(args);
}

GDA_KERNEL(locate_budget, struct gda_locate_budget)
{
    *args->running_blocks = &gda_running_blocks;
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
        (gda_kernel)collective_packets,
        (gda_kernel)collective_short,
        (gda_kernel)collective_hierarchical,
        (gda_kernel)collective_pairwise,
        (gda_kernel)collective_send_recv,
        (gda_kernel)collective_send_recv_packets,
        (gda_kernel)host_op,
        (gda_kernel)stream_op,
        (gda_kernel)loopback,
        (gda_kernel)peer_trial,
        (gda_kernel)pack,
        (gda_kernel)read_clock,
        (gda_kernel)copy_list,
        (gda_kernel)locate_budget,
    };
    return kernels[number];
}
