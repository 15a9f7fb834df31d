/* A kernel that pushes numbered triggers, for the ring's test and its benchmark. */
#pragma once

#include <gdactl/device/handles.h>

struct pusher_args {
    struct gda_ring ring;
    struct gda_wait_control wait;
    unsigned blocks, lanes;
    uint64_t each; /* triggers from each lane */
    bool plain;    /* signals alone, with nothing to fence */
};

/* Every opcode in turn, and operands that are all zeros, all ones, or the top bit alone. */
#define PUSHER_OPCODE(number) (1 + (uint32_t)((number) % (GDA_OPCODES - 1)))
#define PUSHER_OPERAND(number)                                                                     \
    ((number) % 4 == 3 ? (number) : (number) % 4 == 2 ? GDA_LAP : -((number) % 4))

#ifdef __cplusplus
extern "C" {
#endif
gda_status pusher_launch_cpu(const struct pusher_args *args, void *stream);
gda_status pusher_launch_gpu(const struct pusher_args *args, void *stream);
#ifdef __cplusplus
}
#endif
