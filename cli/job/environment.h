/* The agent's environment, which its ranks inherit. Both calls are false without memory. */
#pragma once

#include <stdbool.h>

/* Sets the NAME=value entries that lie between the two, each with its zero byte. A later one
 * overrides. Call it once. */
bool environment_add(const char *entries, const char *end);

/* Appends to LD_LIBRARY_PATH those of these folders that it lacks. */
bool environment_add_libraries(const char *folders);
