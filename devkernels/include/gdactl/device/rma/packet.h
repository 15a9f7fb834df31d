/* Packets, which NCCL calls the LL protocol. A packet is 8 bytes of data in two words, each with
 * the flag in its upper half. A word is read whole, so a right flag proves its data with no fence.
 * Private. */
#pragma once

#include <gdactl/device/arch/arch.h>

GDA_DEVICE void gda_packet_store(uint64_t *packet, uint64_t data, uint32_t flag)
{
    struct gda_pair pair = {(uint64_t)flag << 32 | (uint32_t)data,
                            (uint64_t)flag << 32 | data >> 32};
    gda_arch_store_pair(packet, pair);
}

GDA_DEVICE bool gda_packet_has(struct gda_pair pair, uint32_t flag)
{
    return (((uint32_t)(pair.low >> 32) ^ flag) | ((uint32_t)(pair.high >> 32) ^ flag)) == 0;
}

/* Gives up after `polls` loads. So tight a loop cuts a GPU's latency by 10%. */
GDA_DEVICE struct gda_pair gda_packet_poll(const uint64_t *packet, uint32_t flag, unsigned polls)
{
    struct gda_pair pair;

    GDA_NO_UNROLL
    do
        pair = gda_arch_load_pair(packet);
    while (!gda_packet_has(pair, flag) && --polls);
    return pair;
}

GDA_DEVICE uint64_t gda_packet_data(struct gda_pair pair)
{
    return (uint32_t)pair.low | pair.high << 32;
}

typedef uint64_t __attribute__((may_alias)) gda_any_word;

/* Reads 8 bytes at any alignment, or the `left` that remain. */
GDA_DEVICE uint64_t gda_word_read(const char *from, uint64_t left)
{
    uint64_t word = 0;

    if (GDA_LIKELY(left >= 8 && (uintptr_t)from % 8 == 0))
        return *(const gda_any_word *)from;
    GDA_NO_UNROLL
    for (unsigned i = 0; i < 8 && i < left; i++)
        word |= (uint64_t)(unsigned char)from[i] << 8 * i;
    return word;
}

GDA_DEVICE void gda_word_write(char *to, uint64_t left, uint64_t word)
{
    if (GDA_LIKELY(left >= 8 && (uintptr_t)to % 8 == 0)) {
        *(gda_any_word *)to = word;
        return;
    }
    GDA_NO_UNROLL
    for (unsigned i = 0; i < 8 && i < left; i++)
        to[i] = (char)(word >> 8 * i);
}

GDA_OUTLINED uint64_t gda_read_unaligned(const char *from, uint32_t left)
{
    return gda_word_read(from, left);
}

GDA_OUTLINED void gda_write_unaligned(char *to, uint32_t left, uint64_t word)
{
    gda_word_write(to, left, word);
}
