/* Reads CLOCK_MONOTONIC, sleeps, and compares it with other clocks. */
#include "dataplane/base/clock.h"

#include <stdbool.h>

uint64_t gda_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * GDA_SECOND + (uint64_t)now.tv_nsec;
}

uint64_t gda_deadline(uint64_t timeout)
{
    uint64_t now = gda_now();
    return timeout > UINT64_MAX - now ? UINT64_MAX : now + timeout;
}

struct timespec gda_timespec(uint64_t nanoseconds)
{
    return (struct timespec){(time_t)(nanoseconds / GDA_SECOND), (long)(nanoseconds % GDA_SECOND)};
}

void gda_sleep(uint64_t nanoseconds)
{
    struct timespec time = gda_timespec(nanoseconds);
    nanosleep(&time, NULL);
}

void gda_clock_bounds_add(struct gda_clock_bounds *bounds, uint64_t before, uint64_t theirs,
                          uint64_t after)
{
    /* Two crystals drift apart by less than 100 ppm. */
    int64_t drift = (int64_t)(after - bounds->at) / 10000;
    int64_t least = (int64_t)(theirs - after), most = (int64_t)(theirs - before);
    int64_t old_least = bounds->least - drift, old_most = bounds->most + drift;

    /* Old bounds that contradict the new ones are from before a clock was set. */
    if (bounds->at && old_least <= most && old_most >= least) {
        least = old_least > least ? old_least : least;
        most = old_most < most ? old_most : most;
    }
    *bounds = (struct gda_clock_bounds){least, most, after};
}

int64_t gda_clock_offset(const struct gda_clock_bounds *bounds)
{
    bool same = bounds->least <= 0 && bounds->most >= 0;

    return same ? 0 : bounds->least + (bounds->most - bounds->least) / 2;
}
