#include "devkernels/cpu/reduce.h"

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

void gda_port_reduce(gda_type type, const struct gda_reduction *reduction)
{
    gda_cpu_reducer *reduce = NULL;
    for (int isa = GDA_ISA_AVX512; !reduce; isa--)
        reduce = gda_cpu_reducer_for((enum gda_isa)isa);

    const struct gda_cpu_lane *self = gda_cpu_self();
    uint64_t lanes = self->blocks * self->in_block.size;
    uint64_t lane = self->block * self->in_block.size + self->in_block.rank;
    uint64_t share = (reduction->bytes / lanes / 64 + 1) * 64, end = (lane + 1) * share;

    reduce(type, reduction, lane * share, end < reduction->bytes ? end : reduction->bytes);
}
