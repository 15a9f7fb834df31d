/* The kernel of filler.h. */
#include "tests/collectives/filler.h"

static __global__ void fill(const volatile int *release)
{
    while (threadIdx.x == 0 && !*release)
        __nanosleep(100000);
    __syncthreads();
}

bool filler_launch(unsigned blocks, const volatile int *release, void *stream)
{
    fill<<<blocks, 256, 0, (cudaStream_t)stream>>>(release);
    return cudaGetLastError() == cudaSuccess;
}
