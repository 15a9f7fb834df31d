/* Puts sets of ranks and lists of calls into words, for logs and for `gdactl status`. */
#pragma once

#include "ctrl/protocol/observe.h"

/* Builds "rank 3" or "ranks 0-2, 5 and 40 more" from ascending ranks. Starts as zero. */
struct rank_ranges {
    char closed[80], text[160];
    int first, last, count, unnamed;
};
void rank_ranges_add(struct rank_ranges *ranges, int rank);
const char *rank_ranges_text(struct rank_ranges *ranges);

enum {
    CALL_TEXT = 160
};

/* Describes calls[first], together with the like ones that follow it, as in "#7-9 all_reduce of 64
 * B, float32, sum (one-shot)". Returns the index of the next, or 0 if there is no such call. */
int describe_calls(const struct gda_call_record calls[static REPORTED_CALLS], int first,
                   uint64_t finished, char text[static CALL_TEXT]);
