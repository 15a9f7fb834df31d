/* Reduce-copy on the CPU: picks the instruction set, and gives each lane its range. */
#include "devkernels/primitives/reduce_copy_cpu.h"

#include <string.h>

gda_cpu_reducer *gda_cpu_reducer_for(enum gda_isa isa)
{
#ifdef __x86_64__
    /* Every processor with AVX2 also has the F16C conversions. */
    if (isa == GDA_ISA_AVX2 && __builtin_cpu_supports("avx2"))
        return gda_reduce_avx2;
    if (isa == GDA_ISA_AVX512 && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        return gda_reduce_avx512;
#endif
    return isa == GDA_ISA_PORTABLE ? gda_reduce_portable : NULL;
}

struct range {
    uint64_t start, end;
};

/* The calling lane's run of whole cache lines. */
static struct range own_range(uint64_t bytes, struct gda_partition partition)
{
    gda_group block = gda_block();
    uint64_t lanes = (uint64_t)partition.parts * block.size;

    if (lanes == 1)
        return (struct range){0, bytes};
    uint64_t each = (bytes / lanes / 64 + 1) * 64;
    uint64_t start = ((uint64_t)partition.part * block.size + block.rank) * each;
    return (struct range){start, start + each < bytes ? start + each : bytes};
}

void gda_block_reduce(gda_type type, struct gda_reduction reduction)
{
    struct range range = own_range(reduction.bytes, reduction.partition);
    gda_cpu_reducer *reduce = NULL;

    for (int isa = GDA_ISA_AVX512; !reduce; isa--)
        reduce = gda_cpu_reducer_for((enum gda_isa)isa);
    gda_sync(gda_block());
    reduce(type, &reduction, &gda_smem()->operands, range.start, range.end);
    gda_sync(gda_block());
}

void gda_block_copy(int count, struct gda_partition partition)
{
    const struct gda_operands *operands = &gda_smem()->operands;

    gda_sync(gda_block());
    for (int i = 0; i < count; i++) {
        struct range range = own_range(operands->bytes[i], partition);
        if (range.start < range.end)
            memcpy(operands->to[i] + range.start, operands->from[i] + range.start,
                   range.end - range.start);
    }
    gda_sync(gda_block());
}
