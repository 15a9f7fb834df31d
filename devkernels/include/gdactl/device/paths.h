/* The paths whose code is compiled into this file's kernels. Private, but for the macro. */
#pragma once

#include <gdactl/types.h>

#ifndef GDA_DEVICE_PATHS
#define GDA_DEVICE_PATHS (~0)
#endif

/* Whether GDA_DEVICE_PATHS leaves out any of these paths. */
GDA_ANYWHERE bool gda_left_out(unsigned paths)
{
    return (paths & ~((unsigned)(GDA_DEVICE_PATHS) | GDA_PATH_MAPPED)) != 0;
}

/* Then there is no code for the engine's ring, and so no fallback either. */
GDA_ANYWHERE bool gda_mapped_only(void)
{
    return ((unsigned)(GDA_DEVICE_PATHS) & ~(unsigned)GDA_PATH_MAPPED) == 0;
}
