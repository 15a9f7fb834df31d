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

/* One of `parts` runs of whole cache lines. */
static struct range part_of(struct range whole, uint32_t part, uint32_t parts)
{
    if (parts == 1)
        return whole;
    uint64_t each = ((whole.end - whole.start) / parts / 64 + 1) * 64;
    uint64_t start = gda_min(whole.start + part * each, whole.end);
    return (struct range){start, gda_min(start + each, whole.end)};
}

/* The calling lane's part of a chunk of `bytes` in all. */
static struct range own_range(uint64_t bytes, struct gda_chunk chunk,
                              struct gda_partition partition)
{
    struct range whole = {0, gda_clip(bytes, chunk.at, chunk.span)};
    gda_group warp = gda_warp();

    return part_of(part_of(whole, partition.part, partition.parts), warp.rank, warp.size);
}

uint32_t gda_reduction_run(unsigned number, struct gda_chunk chunk, struct gda_partition partition)
{
    const struct gda_work *work = &gda_smem()->works[number];
    const struct gda_reduction *reduction = &work->reduction;
    struct range range = own_range(reduction->bytes, chunk, partition);
    gda_cpu_reducer *reducer = NULL;
    struct gda_operands operands;

    for (int source = 0; source < (reduction->stride ? 1 : reduction->sources); source++) {
        operands.from[source] = gda_chunk_of(work->operands.from[source], chunk);
        operands.scale[source] = work->operands.scale[source];
    }
    for (int target = 0; target < reduction->targets; target++)
        operands.to[target] = gda_chunk_of(work->operands.to[target], chunk);
    for (int isa = GDA_ISA_AVX512; !reducer; isa--)
        reducer = gda_cpu_reducer_for((enum gda_isa)isa);
    reducer(reduction, &operands, range.start, range.end);
    return partition.part;
}

uint32_t gda_copies_run(unsigned number, struct gda_chunk chunk, struct gda_partition partition)
{
    const struct gda_work *work = &gda_smem()->works[number];
    const struct gda_operands *operands = &work->operands;

    for (int i = 0; i < work->reduction.targets; i++) {
        struct range range = own_range(operands->bytes[i], chunk, partition);
        if (range.start < range.end)
            memcpy(gda_chunk_of(operands->to[i], chunk) + range.start,
                   gda_chunk_of(operands->from[i], chunk) + range.start, range.end - range.start);
    }
    return partition.part;
}
