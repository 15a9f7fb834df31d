/* Reads /proc/meminfo and getrandom, and closes descriptors. */
#include "dataplane/base/system.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

uint64_t gda_available_memory(void)
{
    static const char key[] = "MemAvailable:";
    FILE *file = fopen("/proc/meminfo", "re");
    uint64_t bytes = UINT64_MAX;
    char line[128];

    if (!file)
        return bytes;
    while (bytes == UINT64_MAX && fgets(line, sizeof line, file))
        if (strncmp(line, key, strlen(key)) == 0)
            bytes = strtoull(line + strlen(key), NULL, 10) * 1024;
    fclose(file);
    return bytes;
}

gda_status gda_random(void *bytes, size_t count)
{
    ssize_t got;
    do
        got = getrandom(bytes, count, 0);
    while (got < 0 && errno == EINTR);
    return got == (ssize_t)count ? GDA_OK : gda_fail_errno("cannot get random bytes");
}

void gda_close(int *fd)
{
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}
