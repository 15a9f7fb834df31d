/* Kernels that are compiled only so that their instructions can be read. None is ever launched. */
#include <gdactl/agent_trigger.h>
#include <gdactl/pipes.h>

#include "devkernels/primitives/header.h"

struct probe {
    uint64_t *word, value;
    struct gda_pair pair;
    uint32_t *record;
    gda_dev_pipes pipes;
    gda_place place;
    struct gda_large_call large;
};

#define PROBE(name, statement)                                                                     \
    GDA_KERNEL(probe_##name, struct probe)                                                         \
    {                                                                                              \
        (void)args;                                                                                \
        statement;                                                                                 \
    }                                                                                              \
    gda_kernel kept_##name = (gda_kernel)probe_##name;

/* One operation each. */
PROBE(load, gda_arch_load(args->word))
PROBE(load_pair, gda_arch_load_pair(args->word))
PROBE(load_acquire, gda_arch_load_acquire(args->word))
PROBE(store, gda_arch_store(args->word, args->value))
PROBE(store_pair, gda_arch_store_pair(args->word, args->pair))
PROBE(store_release, gda_arch_store_release(args->word, args->value))
PROBE(add, gda_arch_add(args->word, args->value))
PROBE(add_release, gda_arch_add_release(args->word, args->value))
PROBE(cas, gda_arch_cas(args->word, 0, args->value))
PROBE(fence, gda_arch_fence())
PROBE(fence_acquire, gda_arch_fence_acquire())
PROBE(publish, gda_prepare_publish(); gda_publish(args->word, args->value))
PROBE(publish_pair, gda_prepare_publish(); gda_publish_pair(args->word, args->pair))
PROBE(publish_reads_done, gda_publish_reads_done(args->word, args->value))
PROBE(observe, gda_observe(args->word))
PROBE(doorbell, gda_mlx5_ring(args->record, args->word, 1, args->value, false);
      gda_mlx5_fence(false))

#if GDA_GPU

GDA_DEVICE void make_public_calls(const struct probe *args)
{
    gda_channel channel = gda_channel_to(&args->pipes.comm, 1, 0);
    gda_request request = {args->value, true};

    gda_signal(gda_block(), channel, gda_by(0, 1), NULL);
    gda_wait(gda_block(), channel, gda_next(0, 1), 0);
    gda_wait(gda_block(), channel, gda_until(1, args->value), 0);
    gda_request_wait(gda_block(), channel, &request, 0);
    gda_barrier(gda_block(), &args->pipes.comm, 0);
    gda_pipe_transfer(gda_block(), &args->pipes, 0,
                      gda_receiving(args->word, args->value, GDA_UINT8, 1), NULL);
    gda_trigger_post(gda_block(), args->word);
    gda_arch_store(args->word, gda_trigger_test(args->word + 1));
}

GDA_DEVICE void use_primitives(const struct gda_large_call *call)
{
    gda_header_release(&call->common, call->send);
    struct gda_call_state state = gda_call_begin(&call->common, 0);
    gda_header_exchange(call, &state);
    gda_team_barrier(&state, GDA_RELEASE);
    gda_broadcast_fault(state.group, &call->common.comm);
}

PROBE(public_calls, make_public_calls(args))
PROBE(primitives, use_primitives(&args->large))

#endif
