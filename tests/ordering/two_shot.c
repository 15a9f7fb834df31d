/* One of the library's kernels, for the tests that would otherwise compile them all again. */
#include "devkernels/algorithms/two_shot.h"

GDA_KERNEL(probe_two_shot, struct gda_large_call)
{
    gda_assume_flat();
    gda_two_shot(args, gda_block_index());
}

gda_kernel kept_two_shot = (gda_kernel)probe_two_shot;
