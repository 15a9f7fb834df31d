/* The kernels of this folder, under a name that nvcc and hipcc take for their own. */
#include "devkernels/experts/kernels.c" // NOLINT(bugprone-suspicious-include)
