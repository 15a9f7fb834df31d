/* The benchmark's kernels, under a name that nvcc and hipcc take for their own. */
#include "devkernels/bench/kernels.c" // NOLINT(bugprone-suspicious-include)
