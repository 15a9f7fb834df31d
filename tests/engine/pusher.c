/* The kernel of pusher.h, for every target. */
#include "tests/engine/pusher.h"

#include <gdactl/device/rma/trigger_ring.h>

GDA_KERNEL(push, struct pusher_args)
{
    uint32_t lane = gda_block_index() * args->lanes + gda_block().rank;
    gda_status status = GDA_OK;
    uint64_t end;

    for (uint64_t i = 0; args->plain && status == GDA_OK && i < args->each; i++) {
        struct gda_trigger trigger = {GDA_DO_SIGNAL, 0, 0, lane, 0, 0, 0, i, 0, 0};
        status = gda_ring_push(&args->ring, &args->wait, &trigger, false, &end);
    }
    for (uint64_t i = 0; !args->plain && status == GDA_OK && i < args->each; i++) {
        uint64_t number = i + lane;
        struct gda_trigger trigger = {
            PUSHER_OPCODE(number),
            (uint32_t)(number % 3),
            (uint32_t)(i % 256),
            ~lane & 0xfffffffU,
            ~GDA_LAP - number,
            ~GDA_LAP - i,
            number,
            PUSHER_OPERAND(number),
            i % 2,
            PUSHER_OPERAND(i / 2),
        };
        status = gda_ring_push(&args->ring, &args->wait, &trigger, i % 16 == 0, &end);
    }
}

#if GDA_GPU
gda_status pusher_launch_gpu(const struct pusher_args *args, void *stream)
{
    push<<<args->blocks, args->lanes, 0, (cudaStream_t)stream>>>(*args);
    return cudaGetLastError() == cudaSuccess ? GDA_OK : GDA_ERR_SYSTEM;
}
#else
gda_status pusher_launch_cpu(const struct pusher_args *args, void *stream)
{
    (void)stream;
    return gda_cpu_launch(push, args->blocks, args->lanes, args);
}
#endif
