#include "dataplane/os/os.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <time.h>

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

gda_status gda_fail_errno(const char *format, ...)
{
    int error = errno;
    char what[256], why[128];
    va_list args;

    va_start(args, format);
    vsnprintf(what, sizeof what, format, args);
    va_end(args);
    return gda_fail(error == ENOMEM || error == ENOSPC ? GDA_ERR_NO_MEMORY : GDA_ERR_SYSTEM,
                    "%s: %s", what, strerror_r(error, why, sizeof why));
}

gda_status gda_options_copy(void *ours, size_t size, const void *theirs, const char *name)
{
    size_t given = theirs ? *(const size_t *)theirs : 0;

    memset(ours, 0, size);
    if (given < sizeof given || given > 4096)
        return gda_fail(GDA_ERR_INVALID, "pass a %s whose struct_size is sizeof(%s)", name, name);
    for (size_t i = size; i < given; i++)
        if (((const char *)theirs)[i])
            return gda_fail(GDA_ERR_UNSUPPORTED, "%s sets a field that is newer than gdactl %s",
                            name, GDA_VERSION);
    memcpy(ours, theirs, given < size ? given : size);
    return GDA_OK;
}
