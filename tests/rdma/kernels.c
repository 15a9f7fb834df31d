/* The kernels of kernels.h, for every target. */
#include "tests/rdma/kernels.h"

#include <gdactl/device.h>

#define EXPECT(condition)                                                                          \
    do {                                                                                           \
        if (!(condition))                                                                          \
            gda_arch_store((uint64_t *)(args->window.base + KERNEL_RESULT), __LINE__);             \
    } while (0)
#define DOES(call) EXPECT((call) == GDA_OK)

GDA_DEVICE gda_place word_at(const struct kernel_args *args, uint64_t index)
{
    return gda_at(args->window, KERNEL_DATA + 8 * index);
}

GDA_DEVICE uint64_t *words_of(const struct kernel_args *args)
{
    return (uint64_t *)(args->window.base + KERNEL_DATA);
}

/* The receiver answers each round, so that the next cannot overwrite what it is reading. */
GDA_DEVICE void in_order(const struct kernel_args *args, gda_channel peer)
{
    enum {
        WORDS = 64,
        FLAG = WORDS + 1,
    };
    gda_group self = gda_thread();
    uint64_t *words = words_of(args);
    bool fences = args->kernel == KERNEL_FENCES;

    for (uint64_t round = 1; args->comm.rank == 0 && round <= args->rounds; round++) {
        for (unsigned i = 0; i <= FLAG; i++)
            words[i] = round;
        DOES(gda_put(self, peer, word_at(args, 0), word_at(args, 0), 8 * (uint64_t)WORDS, NULL));
        if (fences)
            DOES(gda_fence(self, peer));
        for (unsigned i = WORDS; fences && i <= FLAG; i++)
            DOES(gda_put(self, peer, word_at(args, i), word_at(args, i), 8, NULL));
        if (!fences)
            DOES(gda_signal(self, peer, gda_by(0, 1), NULL));
        DOES(gda_flush(self, peer));
        DOES(gda_wait(self, peer, gda_next(0, 1), GDA_DEFAULT_TIMEOUT));
    }
    for (uint64_t round = 1; args->comm.rank == 1 && round <= args->rounds; round++) {
        gda_status status =
            fences ? GDA_OK : gda_wait(self, peer, gda_next(0, 1), GDA_DEFAULT_TIMEOUT);
        struct gda_spin spin = {0, 0};
        while (fences && status == GDA_OK && gda_arch_load_acquire(words + FLAG) != round)
            status = gda_spin_again(&spin, peer.wait, GDA_DEFAULT_TIMEOUT);
        DOES(status);
        for (unsigned i = 0; i < WORDS; i++)
            EXPECT(gda_arch_load(words + i) == round);
        DOES(gda_signal(self, peer, gda_by(0, 1), NULL));
    }
}

GDA_DEVICE void adds(const struct kernel_args *args, gda_channel peer)
{
    for (uint64_t round = 1; args->comm.rank == 0 && round <= args->rounds; round++) {
        DOES(gda_accumulate(gda_thread(), peer, word_at(args, 0), 1, NULL));
        DOES(round % 2 ? gda_signal(gda_thread(), peer, gda_by(0, 1), NULL)
                       : gda_put_signal(gda_thread(), peer, word_at(args, 1), word_at(args, 1), 8,
                                        gda_by(0, 1), NULL));
        DOES(gda_wait(gda_thread(), peer, gda_next(0, 1), GDA_DEFAULT_TIMEOUT));
    }
    for (uint64_t round = 1; args->comm.rank == 1 && round <= args->rounds; round++) {
        DOES(gda_wait(gda_thread(), peer, gda_next(0, 1), GDA_DEFAULT_TIMEOUT));
        EXPECT(gda_arch_load(words_of(args)) == round);
        DOES(gda_signal(gda_thread(), peer, gda_by(0, 1), NULL));
    }
}

GDA_DEVICE void barriers(const struct kernel_args *args, gda_channel peer)
{
    for (uint64_t round = 1; round <= args->rounds; round++) {
        DOES(gda_signal(gda_thread(), peer, gda_by(0, 1), NULL));
        DOES(gda_barrier(gda_thread(), &args->comm, 0));
        DOES(gda_test(gda_thread(), peer, gda_until(0, round)));
    }
}

GDA_DEVICE uint64_t stamp(uint64_t index)
{
    return (index + 1) * UINT64_C(0x9e3779b97f4a7c15);
}

GDA_DEVICE void flood_words(const struct kernel_args *args, gda_channel peer, uint64_t first)
{
    gda_group self = gda_thread();

    for (uint64_t index = first; index < first + args->rounds; index++) {
        gda_request request = {0, false};
        uint64_t way = stamp(index) >> 56;
        gda_call call = {way < 128    ? (unsigned)GDA_DEFER
                         : way == 128 ? (unsigned)GDA_RING
                                      : 0U,
                         way == 129 ? &request : NULL};
        gda_place place = word_at(args, index);
        words_of(args)[index] = stamp(index);
        if (way == 130)
            DOES(gda_fence(self, peer));
        if (way == 131)
            DOES(gda_put_signal(self, peer, place, place, 8, gda_by(1, 1), &call));
        else
            DOES(gda_put(self, peer, place, place, 8, &call));
        DOES(gda_request_wait(self, peer, &request, GDA_DEFAULT_TIMEOUT));
    }
}

GDA_DEVICE void flood(const struct kernel_args *args, gda_channel peer)
{
    gda_group block = gda_block();
    uint64_t lanes = (uint64_t)args->blocks * args->lanes, words = lanes * args->rounds;
    uint64_t lane = (uint64_t)gda_block_index() * args->lanes + block.rank;
    gda_entry *entries = (gda_entry *)(words_of(args) + words + KERNEL_ENTRIES);

    if (args->comm.rank == 1) {
        DOES(gda_wait(block, peer, gda_until(0, lanes + 1), GDA_DEFAULT_TIMEOUT));
        for (uint64_t index = lane; index < words + KERNEL_ENTRIES; index += lanes)
            EXPECT(words_of(args)[index] == stamp(index));
        return;
    }
    flood_words(args, peer, lane * args->rounds);
    DOES(gda_signal(gda_thread(), peer, gda_by(0, 1), NULL));
    if (gda_block_index() != 0)
        return;
    for (uint64_t i = block.rank; i < KERNEL_ENTRIES; i += block.size) {
        gda_entry entry = {KERNEL_DATA + 8 * (words + i), KERNEL_DATA + 8 * (words + i), 8};
        words_of(args)[words + i] = stamp(words + i);
        entries[i] = entry;
    }
    gda_list list = {args->window, args->window, entries, KERNEL_ENTRIES};
    DOES(gda_put_list(block, peer, list, gda_by(0, 1), NULL));
}

GDA_DEVICE void rate(const struct kernel_args *args, const gda_call *call)
{
    gda_channel peer = gda_channel_to(&args->comm, 1, gda_block_index() % args->comm.channels);
    gda_place place = word_at(args, gda_block().rank);

    if (args->comm.rank != 0)
        return;
    for (unsigned round = 0; round < args->rounds; round++)
        DOES(gda_put(gda_thread(), peer, place, place, 8, call));
    DOES(gda_flush(gda_block(), peer));
}

/* A kernel of its own, as a program's would be. */
GDA_KERNEL(post, struct kernel_args)
{
    gda_call deferred = {GDA_DEFER, NULL};

    if (args->kernel == KERNEL_RATE)
        rate(args, NULL);
    else
        rate(args, &deferred);
}

#define KERNEL_FOR(args) ((args)->kernel >= KERNEL_RATE ? post : play)

GDA_KERNEL(play, struct kernel_args)
{
    if (args->kernel == KERNEL_FLOOD)
        flood(args, gda_channel_to(&args->comm, !args->comm.rank, 0));
    else if (args->kernel == KERNEL_ADDS)
        adds(args, gda_channel_to(&args->comm, !args->comm.rank, 0));
    else if (args->kernel == KERNEL_BARRIERS)
        barriers(args, gda_channel_to(&args->comm, !args->comm.rank, 0));
    else if (args->kernel != KERNEL_NOTHING)
        in_order(args, gda_channel_to(&args->comm, !args->comm.rank, 0));
}

#if GDA_GPU
gda_status kernel_launch_gpu(const struct kernel_args *args, void *stream)
{
    KERNEL_FOR(args)<<<args->blocks, args->lanes, 0, (cudaStream_t)stream>>>(*args);
    return cudaGetLastError() == cudaSuccess ? GDA_OK : GDA_ERR_SYSTEM;
}
#else
gda_status kernel_launch_cpu(const struct kernel_args *args, void *stream)
{
    (void)stream;
    return gda_cpu_launch(KERNEL_FOR(args), args->blocks, args->lanes, args);
}
#endif
