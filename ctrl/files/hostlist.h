/* Lists of host names as Slurm writes them: "login,rack[1-2]-node[01-16,20]". */
#pragma once

#include "ctrl/files/load.h"

/* Starts as zero, and lives in the load's arena. */
struct hostlist {
    const char **names;
    size_t count;
};

/* Adds the pattern's names, up to LIMIT_HOSTS in the list. A backslash makes the next character
 * plain. Errors are placed at `at`. */
bool hostlist_expand(struct load *load, struct position at, const char *pattern,
                     struct hostlist *list);

/* Adds one name as it is, without copying it. */
bool hostlist_add(struct load *load, struct position at, const char *name, struct hostlist *list);
