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

/* The condition of a timed loop that has made `done` rounds. Keeps each apart from the next. */
GDA_DEVICE bool gda_rounds_go_on(const struct gda_rounds *rounds, uint64_t done)
{
    if (GDA_LIKELY(!rounds->stamps))
        return !done;
    gda_sync(gda_block());
    if (done == rounds->skip)
        gda_rounds_stamp(rounds, GDA_STAMP_START);
    if (done < rounds->skip + rounds->count)
        return true;
    gda_rounds_stamp(rounds, GDA_STAMP_END);
    return false;
}

#endif
