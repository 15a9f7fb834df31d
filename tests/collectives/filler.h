/* A kernel that takes every place on the GPU that it can, until a word of pinned memory is set. */
#pragma once

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif
bool filler_launch(unsigned blocks, const volatile int *release, void *stream);
#ifdef __cplusplus
}
#endif
