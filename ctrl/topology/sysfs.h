/* Reads /sys and /proc below a root, which is "" for the running machine. A missing file is an
 * ordinary answer. Paths are formats, and begin with a slash. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

#define SYSFS_PCI "/sys/bus/pci/devices"
#define SYSFS_RDMA "/sys/class/infiniband"
#define SYSFS_NET "/sys/class/net"
#define SYSFS_FORMAT(index) __attribute__((format(printf, index, (index) + 1)))

struct sysfs_text {
    char text[8192];
    size_t size; /* as read */
};

/* The file's bytes as they are. False if it cannot be read. */
SYSFS_FORMAT(3) bool sysfs_bytes(const char *root, struct sysfs_text *out, const char *path, ...);

/* Its text, with no space at the end and ? for what is not UTF-8. "" if it cannot be read. */
SYSFS_FORMAT(3)
const char *sysfs_read(const char *root, struct sysfs_text *out, const char *path, ...);

/* The number that it begins with, decimal or 0x. -1 for anything else. */
SYSFS_FORMAT(2) int sysfs_number(const char *root, const char *path, ...);

/* The same for a number that may have a fraction, times 1000. 0 for anything else. */
SYSFS_FORMAT(2) int sysfs_thousandths(const char *root, const char *path, ...);

SYSFS_FORMAT(2) bool sysfs_exists(const char *root, const char *path, ...);

/* Where the path leads, with its links followed. "" if nowhere. */
SYSFS_FORMAT(3)
const char *sysfs_resolve(const char *root, char out[static PATH_MAX], const char *path, ...);

/* A folder's names, in natural order. */
struct sysfs_list {
    struct dirent **entries;
    int count, next;
};

SYSFS_FORMAT(2) struct sysfs_list sysfs_list(const char *root, const char *path, ...);

/* The next name, or NULL at the end, where the list frees itself. So read every list to its end. */
const char *sysfs_next(struct sysfs_list *list);

/* In text of "Name: value" or "name value" lines, what follows the name. NULL if it is absent. */
const char *sysfs_field(const char *text, const char *name);
