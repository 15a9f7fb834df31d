/*
 * The formats of an mlx5 NIC: work queue entries (WQEs), the doorbell and completions. Private.
 *
 * A WQE here is one basic block (WQEBB) of up to four 16-byte segments, with big-endian fields:
 *
 *   control   index and opcode | queue and segments | flags | 0
 *   remote    address | key | 0
 *   atomic    addend | 0
 *   data      length | key | address            or inline: length with its top bit set | the bytes
 */
#pragma once

#include <gdactl/device/arch/nic.h>
#include <gdactl/device/rma/packet.h>

#define GDA_MLX5_WORDS 8U /* of a block, and of a completion entry */
#define GDA_MLX5_INLINE 28U
#define GDA_MLX5_SYNDROME_WORD 6U /* of a failed completion entry; its top byte */

enum {
    GDA_MLX5_NOP = 0x00,
    GDA_MLX5_WRITE = 0x08,
    GDA_MLX5_READ = 0x10,
    GDA_MLX5_ADD = 0x12,
};

enum {
    GDA_MLX5_SIGNALLED = 0x08,
    GDA_MLX5_FENCED = 0x80, /* it and all after it wait for the earlier reads and atomics */
};

/* The kinds of completion entry. */
enum {
    GDA_MLX5_DONE = 0,
    GDA_MLX5_FAILED = 13,
    GDA_MLX5_UNWRITTEN = 15,
};

/* A write of up to GDA_MLX5_INLINE bytes goes inline, so `local` must then be readable here. */
struct gda_wqe {
    uint64_t remote, local, operand;
    uint32_t remote_key, local_key, bytes;
    uint16_t opcode, flags;
};

/* Two big-endian 32-bit fields, or the halves of one of 64 bits. */
GDA_DEVICE uint64_t gda_big_fields(uint32_t first, uint32_t second)
{
    return gda_big32(first) | (uint64_t)gda_big32(second) << 32;
}

GDA_DEVICE uint64_t gda_big64(uint64_t value)
{
    return gda_big_fields((uint32_t)(value >> 32), (uint32_t)value);
}

GDA_DEVICE struct gda_pair gda_mlx5_control(uint32_t queue, uint64_t index, unsigned opcode,
                                            unsigned segments, unsigned flags)
{
    struct gda_pair segment = {
        gda_big_fields((uint32_t)(index & 0xffff) << 8 | opcode, queue << 8 | segments),
        (uint64_t)flags << 24};
    return segment;
}

GDA_DEVICE struct gda_pair gda_mlx5_remote(uint64_t address, uint32_t key)
{
    struct gda_pair segment = {gda_big64(address), gda_big32(key)};
    return segment;
}

GDA_DEVICE struct gda_pair gda_mlx5_data(uint64_t address, uint32_t key, uint32_t bytes)
{
    struct gda_pair segment = {gda_big_fields(bytes, key), gda_big64(address)};
    return segment;
}

/* Four bytes, of the length or left over from the segment before, and then twelve more. */
GDA_DEVICE struct gda_pair gda_mlx5_inline(uint32_t carried, uint64_t low, uint64_t high)
{
    struct gda_pair segment = {carried | low << 32, low >> 32 | high << 32};
    return segment;
}

#define GDA_MLX5_INLINE_LENGTH(bytes) gda_big32((bytes) | 0x80000000U)

/* The inline bytes from `at` on, with zeros past their end. */
GDA_DEVICE uint64_t gda_mlx5_inlined(const struct gda_wqe *wqe, unsigned at)
{
    return at < wqe->bytes ? gda_word_read((const char *)wqe->local + at, wqe->bytes - at) : 0;
}

GDA_DEVICE void gda_mlx5_encode(uint64_t *block, uint32_t queue, uint64_t index,
                                const struct gda_wqe *wqe, unsigned flags)
{
    uint64_t *next = block + 2;

    if (wqe->opcode != GDA_MLX5_NOP) {
        gda_arch_store_pair(next, gda_mlx5_remote(wqe->remote, wqe->remote_key));
        next += 2;
    }
    if (wqe->opcode == GDA_MLX5_ADD) {
        struct gda_pair addend = {gda_big64(wqe->operand), 0};
        gda_arch_store_pair(next, addend);
        next += 2;
    }
    if (wqe->opcode == GDA_MLX5_WRITE && wqe->bytes <= GDA_MLX5_INLINE) {
        uint32_t carried = GDA_MLX5_INLINE_LENGTH(wqe->bytes);
        GDA_NO_UNROLL
        for (unsigned at = 0; at < wqe->bytes + 4; at += 16, next += 2) {
            uint64_t low = gda_mlx5_inlined(wqe, at), high = gda_mlx5_inlined(wqe, at + 8);
            gda_arch_store_pair(next, gda_mlx5_inline(carried, low, high));
            carried = (uint32_t)(high >> 32);
        }
    } else if (wqe->opcode != GDA_MLX5_NOP) {
        gda_arch_store_pair(next, gda_mlx5_data(wqe->local, wqe->local_key, wqe->bytes));
        next += 2;
    }
    gda_arch_store_pair(block, gda_mlx5_control(queue, index, wqe->opcode,
                                                (unsigned)(next - block) / 2, wqe->flags | flags));
}

/* `on_gpu` says that the queue and its record are in the memory of the GPU that posts. */
GDA_DEVICE void gda_mlx5_fence(bool on_gpu)
{
    if (on_gpu)
        gda_arch_fence_nic_device();
    else
        gda_arch_fence_nic();
}

/* Starts the WQEs before `end`, whose stores the caller has fenced. It must fence again before
 * another thread may ring, or that one's doorbell could reach the NIC first. */
GDA_DEVICE void gda_mlx5_ring(uint32_t *record, uint64_t *doorbell, uint32_t queue, uint64_t end,
                              bool on_gpu)
{
    gda_arch_store_record(record, gda_big32((uint32_t)(end & 0xffff)));
    /* The NIC reads the doorbell record as soon as the doorbell is rung. */
    gda_mlx5_fence(on_gpu);
    gda_arch_store_register(doorbell, gda_big_fields((uint32_t)(end & 0xffff) << 8, queue << 8));
}

struct gda_completion {
    unsigned kind;
    uint16_t index; /* of the WQE that it finishes, with all before it */
};

/* Entry `number` of a ring of `entries`, whose last bit is the owner bit. */
GDA_DEVICE struct gda_completion gda_mlx5_completion(const uint64_t *ring, uint32_t entries,
                                                     uint64_t number)
{
    /* Pairs with the NIC's write of the entry, which follows that of the data it has read. */
    uint64_t word = gda_arch_load_acquire(ring + (number & (entries - 1)) * GDA_MLX5_WORDS + 7);
    uint32_t last = gda_big32((uint32_t)(word >> 32));
    bool written = (last & 1) == ((number & entries) != 0);
    struct gda_completion found = {written ? last >> 4 & 15 : (unsigned)GDA_MLX5_UNWRITTEN,
                                   (uint16_t)(last >> 16)};
    return found;
}
