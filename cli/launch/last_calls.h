/* The last collectives of a job's ranks, as the launcher and `gdactl status` print them. */
#pragma once

#include "ctrl/protocol/messages.h"

struct last_calls {
    int size;
    const struct rank_summary *(*rank)(const void *context, int rank);
    const void *context;
    __attribute__((format(printf, 1, 2))) void (*say)(const char *format, ...); /* one line */
};

/* Ranks with the same calls share their lines. Says nothing if no rank has made a call. */
void last_calls_print(const struct last_calls *job);
