/* The shared kernels, under a name that nvcc and hipcc take for their own. */
#include "devkernels/kernels.c" // NOLINT(bugprone-suspicious-include)
