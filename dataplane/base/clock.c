/* Reads CLOCK_MONOTONIC, and sleeps. */
#include "dataplane/base/clock.h"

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
