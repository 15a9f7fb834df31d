/*
 * The device calls in PTX, for a whole block of a Triton kernel. ptxas inlines nothing, so the
 * Python package pastes each function's body in as inline assembly, and puts its operands for the
 * names argumentN and resultN. All are 64-bit words. Handles go by value, so that they stay in
 * registers, as an acquire would drop them from the cache.
 */
#include <gdactl/device.h>

template <int count> GDA_DEVICE void take_words(uint64_t *words)
{
    if constexpr (count > 0) {
        take_words<count - 1>(words);
        asm volatile("mov.b64 %0, argument%1;" : "=l"(words[count - 1]) : "n"(count - 1));
    }
}

template <int count> GDA_DEVICE void give_words(const uint64_t *words)
{
    if constexpr (count > 0) {
        give_words<count - 1>(words);
        asm volatile("mov.b64 result%1, %0;" ::"l"(words[count - 1]), "n"(count - 1));
    }
}

/* Triton's blocks have one dimension. */
GDA_DEVICE gda_group program(void)
{
    gda_group group = {threadIdx.x, blockDim.x, GDA_SCOPE_BLOCK};
    return group;
}

/* `expression` sees the arguments as the fields of `in`. */
#define CALL(name, Result, expression, ...)                                                        \
    extern "C" __device__ void gdactl_##name(void)                                                 \
    {                                                                                              \
        struct {                                                                                   \
            __VA_ARGS__;                                                                           \
        } in;                                                                                      \
        uint64_t taken[sizeof in / 8], given[sizeof(Result) / 8];                                  \
        take_words<sizeof in / 8>(taken);                                                          \
        memcpy(&in, taken, sizeof in);                                                             \
        Result out = (Result)(expression);                                                         \
        memcpy(given, &out, sizeof out);                                                           \
        give_words<sizeof(Result) / 8>(given);                                                     \
    }

#define ON_CHANNEL(name, expression, ...)                                                          \
    CALL(name, uint64_t, expression, gda_channel channel; __VA_ARGS__)

/* A number that does not fit must stay a bad argument. */
GDA_DEVICE unsigned narrow(uint64_t value)
{
    return value > UINT32_MAX ? UINT32_MAX : (unsigned)value;
}

template <typename Handle> GDA_DEVICE const Handle *global(uint64_t address)
{
    return (const Handle *)__cvta_global_to_generic(address);
}

extern "C" {
__device__ uint32_t gdactl_layout = GDA_LAYOUT;
}

CALL(window, gda_dev_window, *global<gda_dev_window>(in.window), uint64_t window)
CALL(channel, gda_channel,
     gda_channel_to(global<gda_dev_comm>(in.comm), (int)narrow(in.peer), narrow(in.index)),
     uint64_t comm, peer, index)
CALL(barrier, uint64_t, gda_barrier(program(), global<gda_dev_comm>(in.comm), narrow(in.index)),
     uint64_t comm, index)

ON_CHANNEL(put, gda_put(program(), in.channel, in.to, in.from, in.bytes, NULL), gda_place to, from;
           uint64_t bytes)
ON_CHANNEL(get, gda_get(program(), in.channel, in.to, in.from, in.bytes, NULL), gda_place to, from;
           uint64_t bytes)
ON_CHANNEL(put_strided, gda_put_strided(program(), in.channel, in.rows, NULL), gda_rows rows)
ON_CHANNEL(signal, gda_signal(program(), in.channel, gda_by(narrow(in.signal), in.by), NULL),
           uint64_t signal, by)
ON_CHANNEL(put_signal,
           gda_put_signal(program(), in.channel, in.to, in.from, in.bytes,
                          gda_by(narrow(in.signal), in.by), NULL),
           gda_place to, from;
           uint64_t bytes, signal, by)
ON_CHANNEL(wait_until,
           gda_wait(program(), in.channel, gda_until(narrow(in.signal), in.value), in.timeout),
           uint64_t signal, value, timeout)
ON_CHANNEL(wait_next,
           gda_wait(program(), in.channel, gda_next(narrow(in.signal), in.count), in.timeout),
           uint64_t signal, count, timeout)
CALL(fence, uint64_t, gda_fence(program(), in.channel), gda_channel channel)
CALL(flush, uint64_t, gda_flush(program(), in.channel), gda_channel channel)
ON_CHANNEL(peer_pointer, gda_peer_pointer(in.channel, in.place, in.bytes), gda_place place;
           uint64_t bytes)
