/* The launcher's stdout and stderr, written by a thread so that a reader who pauses, as a pager
 * does, holds up the ranks' output and nothing else. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Start it after the last fork. Until then, and if it fails, output only piles up. */
bool output_start(void);

/* Queues lines, each after the prefix, and ends the last if it has no end. */
void output_lines(int fd, const char *prefix, const char *text, size_t size);

/* Queues "gdactl: MESSAGE" for stderr, made safe for a terminal. */
__attribute__((format(printf, 1, 2))) void output_say(const char *format, ...);

size_t output_backlog(void);

/* Why stdout could not be written, or 0. */
int output_error(void);

/* Waits at most so long for all to be written, and says whether it is. */
bool output_wait(uint64_t timeout);
