/* Polling on the host: spins at first, then yields the core, then sleeps. */
#pragma once

#include <gdactl/device/arch/arch.h>

#include "dataplane/base/clock.h"

struct gda_backoff {
    uint64_t deadline, spins;
};

/* Call after each poll that found nothing to do. Returns false once the deadline has passed. */
static inline bool gda_backoff(struct gda_backoff *backoff)
{
    gda_arch_relax(backoff->spins++);
    return gda_now() <= backoff->deadline;
}
