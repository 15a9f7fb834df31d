/* The CPU's inner loops. A reduction has one build for each instruction set, chosen at run time. */
#pragma once

#include "devkernels/primitives/smem.h"

/* Reduces the bytes from `start` to `end`. */
typedef void gda_cpu_reducer(const struct gda_reduction *reduction,
                             const struct gda_operands *operands, uint64_t start, uint64_t end);

gda_cpu_reducer gda_reduce_portable, gda_reduce_avx2, gda_reduce_avx512;

enum gda_isa {
    GDA_ISA_PORTABLE,
    GDA_ISA_AVX2,
    GDA_ISA_AVX512,
};

/* NULL where this processor cannot run it. */
gda_cpu_reducer *gda_cpu_reducer_for(enum gda_isa isa);

uint32_t gda_reduction_run(unsigned number, struct gda_chunk chunk, struct gda_partition partition);
uint32_t gda_copies_run(unsigned number, struct gda_chunk chunk, struct gda_partition partition);

GDA_DEVICE struct gda_smem *gda_smem(void)
{
    _Static_assert(sizeof(struct gda_smem) <= GDA_CPU_SHARED_BYTES, "a block must hold it");
    return gda_cpu_self()->shared;
}
