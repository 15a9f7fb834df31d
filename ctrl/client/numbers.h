/* Numbers as users type them. The whole text must be the number, and nothing wraps. */
#ifndef CTRL_CLIENT_NUMBERS_H
#define CTRL_CLIENT_NUMBERS_H

#include <gdactl/dataplane.h>

/* `name` is the flag or variable, for the message. */
gda_status parse_count(const char *name, const char *text, uint64_t min, uint64_t max,
                       uint64_t *count);

/* Bytes, or binary K, M, G or T, which B or iB may follow. */
gda_status parse_size(const char *name, const char *text, uint64_t *bytes);

/* Seconds, or a number of us, ms, s, m or h. Zero is refused. */
gda_status parse_duration(const char *name, const char *text, uint64_t *nanoseconds);

#endif
