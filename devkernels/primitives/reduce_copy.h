/*
 * Reduce-copy, whose inner loops differ by target. Each of these makes the block's share of the
 * work that its shared memory lists, and has a sync before and after it:
 *
 *   gda_block_reduce(type, reduction)   reduces several sources in order into several targets
 *   gda_block_copy(count, share)    makes a list of copies
 */
#ifndef DEVKERNELS_PRIMITIVES_REDUCE_COPY_H
#define DEVKERNELS_PRIMITIVES_REDUCE_COPY_H

#include <gdactl/device/arch/arch.h>

#if GDA_GPU
#include "devkernels/primitives/copy_gpu.h"
#include "devkernels/primitives/reduce_gpu.h"
#else
#include "devkernels/primitives/reduce_copy_cpu.h"
#endif

#endif
