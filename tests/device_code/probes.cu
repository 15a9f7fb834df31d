/* Kernels as users write them, which are compiled only so that their cost can be read. */
#include <gdactl/pipes.h>

struct exchange {
    gda_dev_comm comm;
    gda_dev_window window;
    uint64_t to, from, bytes;
    int peer;
    gda_status *status;
};

/* Nothing is known at compile time but the group, and the status is used. */
#define EXCHANGE(group)                                                                            \
    extern "C" __global__ void exchange_by_##group(struct exchange args)                           \
    {                                                                                              \
        gda_channel channel = gda_channel_to(&args.comm, args.peer, blockIdx.x);                   \
        gda_status status =                                                                        \
            gda_put_signal(gda_##group(), channel, gda_at(args.window, args.to),                   \
                           gda_at(args.window, args.from), args.bytes, gda_by(0, 1), NULL);        \
        if (status == GDA_OK)                                                                      \
            status = gda_wait(gda_##group(), channel, gda_next(0, 1), GDA_DEFAULT_TIMEOUT);        \
        *args.status = status;                                                                     \
    }

EXCHANGE(thread)
EXCHANGE(warp)
EXCHANGE(block)
