/* The CPU's inner loop of a reduction: one build for each instruction set, chosen at run time. */
#ifndef DEVKERNELS_CPU_REDUCE_H
#define DEVKERNELS_CPU_REDUCE_H

#include "devkernels/collectives/numeric.h"

/* Reduces the bytes from `start` to `end`. */
typedef void gda_cpu_reducer(gda_type type, const struct gda_reduction *reduction, uint64_t start,
                             uint64_t end);

gda_cpu_reducer gda_reduce_portable, gda_reduce_avx2, gda_reduce_avx512;

enum gda_isa {
    GDA_ISA_PORTABLE,
    GDA_ISA_AVX2,
    GDA_ISA_AVX512,
};

/* NULL where this processor cannot run it. */
gda_cpu_reducer *gda_cpu_reducer_for(enum gda_isa isa);

/* Reduces the calling lane's share with the best reducer that there is. */
void gda_port_reduce(gda_type type, const struct gda_reduction *reduction);

GDA_DEVICE struct gda_sources *gda_port_sources(void)
{
    _Static_assert(sizeof(struct gda_sources) <= GDA_CPU_SHARED_BYTES, "a block must hold them");
    return gda_cpu_self()->shared;
}

#endif
