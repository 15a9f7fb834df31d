/* Times a kernel's loop by its own clock. */
#ifndef DEVKERNELS_ROUNDS_H
#define DEVKERNELS_ROUNDS_H

#include <gdactl/device/port.h>

#include "devkernels/kernels.h"

enum gda_stamp {
    GDA_STAMP_START,
    GDA_STAMP_END,
};

GDA_DEVICE void gda_rounds_stamp(const struct gda_rounds *rounds, enum gda_stamp which)
{
    if (rounds->stamps && gda_block().rank == 0)
        rounds->stamps[2 * gda_block_index() + which] = gda_clock_ns();
}

#endif
