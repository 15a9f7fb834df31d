/* The monotonic clock. Times, timeouts and deadlines are all in nanoseconds. */
#pragma once

#include <stdint.h>
#include <time.h>

#define GDA_MICROSECOND UINT64_C(1000)
#define GDA_MILLISECOND UINT64_C(1000000)
#define GDA_SECOND UINT64_C(1000000000)
#define GDA_DEFAULT_DEADLINE (600 * GDA_SECOND)

uint64_t gda_now(void);

/* gda_now() + timeout, without wrapping. */
uint64_t gda_deadline(uint64_t timeout);

struct timespec gda_timespec(uint64_t nanoseconds);

/* A signal ends it early. */
void gda_sleep(uint64_t nanoseconds);

/* What is known of how far another clock is ahead of this one. Starts as zero. */
struct gda_clock_bounds {
    int64_t least, most;
    uint64_t at;
};

/* Narrows the bounds: the other clock read `theirs` between these two times. */
void gda_clock_bounds_add(struct gda_clock_bounds *bounds, uint64_t before, uint64_t theirs,
                          uint64_t after);
/* The best estimate. It is 0 while the two could be the same clock. */
int64_t gda_clock_offset(const struct gda_clock_bounds *bounds);
