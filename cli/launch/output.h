/* The launcher's stdout and stderr and the ranks' log files, written by a thread so that a reader
 * who pauses, as a pager does, holds up the ranks' output and nothing else. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "dataplane/base/error.h"

/* Start it after the last fork. Until then, and if it fails, output only piles up. */
gda_status output_start(void);

/* Queues lines, each after the prefix, and ends the last if it has no end. */
void output_lines(int fd, const char *prefix, const char *text, size_t size);

/* Queues "gdactl: MESSAGE" for stderr, made safe for a terminal. */
__attribute__((format(printf, 1, 2))) void output_say(const char *format, ...);

/* Makes the folder for the ranks' logs, which must outlive the output, and its parents. */
gda_status output_open_logs(const char *folder);

/* Queue the emptying of each rank's log, and lines for one. */
void output_empty_logs(int ranks);
void output_log(int rank, const char *text, size_t size);

size_t output_backlog(void);

/* A message about the first thing that could not be written, or NULL. */
const char *output_error(void);

/* Waits at most so long for all to be written, and says whether it is. If so, the thread has ended,
 * and may be started again. */
bool output_stop(uint64_t timeout);
