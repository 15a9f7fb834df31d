/* Reads the limits on memory and descriptors, the boot id and random bytes, and closes descriptors.
 */
#include "dataplane/base/system.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

/* The two versions of cgroups. The last two are keys in memory.stat. */
static const struct cgroup_files {
    const char *controller, *root, *limit, *usage, *active_cache, *inactive_cache;
} cgroups[] = {
    {"::", "/sys/fs/cgroup", "memory.max", "memory.current", "active_file ", "inactive_file "},
    {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
     "total_active_file ", "total_inactive_file "},
};

/* The number after `key` at the start of a line, or `otherwise`. */
static uint64_t read_number(const char *folder, const char *name, const char *key,
                            uint64_t otherwise)
{
    char text[2 * PATH_MAX], *end = NULL;

    snprintf(text, sizeof text, "%s/%s", folder, name);
    FILE *file = fopen(text, "re");
    if (!file)
        return otherwise;
    bool found = false;
    while (!found && fgets(text, sizeof text, file))
        found = strncmp(text, key, strlen(key)) == 0;
    fclose(file);
    uint64_t number = found ? strtoull(text + strlen(key), &end, 10) : 0;
    return found && end != text + strlen(key) ? number : otherwise;
}

/* Lowers `most` to what a cgroup and those above it have left. Cached files can be dropped. */
static uint64_t left_in_cgroup(const struct cgroup_files *files, const char *path, uint64_t most)
{
    char folder[PATH_MAX];

    snprintf(folder, sizeof folder, "%s%.*s", files->root, (int)strcspn(path, "\n"), path);
    for (; strlen(folder) >= strlen(files->root); *strrchr(folder, '/') = '\0') {
        uint64_t limit = read_number(folder, files->limit, "", UINT64_MAX);
        if (limit >= INT64_MAX / 2)
            continue;
        uint64_t used = read_number(folder, files->usage, "", 0);
        uint64_t room = limit + read_number(folder, "memory.stat", files->active_cache, 0) +
                        read_number(folder, "memory.stat", files->inactive_cache, 0);
        most = MIN(most, room - MIN(used, room));
    }
    return most;
}

uint64_t gda_available_memory(void)
{
    uint64_t kib = read_number("/proc", "meminfo", "MemAvailable:", UINT64_MAX);
    uint64_t bytes = kib == UINT64_MAX ? kib : kib * 1024;
    FILE *file = fopen("/proc/self/cgroup", "re");
    char line[PATH_MAX];

    if (!file)
        return bytes;
    while (fgets(line, sizeof line, file)) {
        const char *rest = line + strspn(line, "0123456789");
        for (size_t i = 0; i < sizeof cgroups / sizeof *cgroups; i++)
            if (strncmp(rest, cgroups[i].controller, strlen(cgroups[i].controller)) == 0)
                bytes = left_in_cgroup(&cgroups[i], rest + strlen(cgroups[i].controller), bytes);
    }
    fclose(file);
    return bytes;
}

bool gda_commits_strictly(void)
{
    return read_number("/proc/sys/vm", "overcommit_memory", "", 0) == 2;
}

uint64_t gda_reserve_descriptors(size_t count)
{
    struct rlimit limit;

    if (getrlimit(RLIMIT_NOFILE, &limit) != 0)
        return UINT64_MAX;
    /* Descriptors are numbered from the lowest free one, which so counts those that are open. */
    int lowest = eventfd(0, EFD_CLOEXEC);
    if (lowest < 0)
        return 0;
    close(lowest);
    if (MIN(count, INT_MAX) + (size_t)lowest > limit.rlim_cur / 4 &&
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max}) == 0)
        limit.rlim_cur = limit.rlim_max;
    return limit.rlim_cur - (uint64_t)lowest;
}

uint64_t gda_boot_id(void)
{
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    uint64_t id = 0;

    if (!file)
        return 0;
    for (int letter; (letter = getc(file)) != EOF;)
        id = (id ^ (unsigned)letter) * UINT64_C(0x100000001b3);
    fclose(file);
    return id;
}

uint64_t gda_network_namespace(void)
{
    struct stat network;

    return stat("/proc/thread-self/ns/net", &network) == 0 ? network.st_ino : 0;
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
