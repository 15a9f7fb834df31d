/* Writes ranges of ranks, and runs of like calls. */
#include "ctrl/protocol/describe.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "ctrl/files/text.h"

#define LONGEST_LIST 56

static void append_range(char *text, size_t size, const struct rank_ranges *ranges)
{
    text_append(text, size, "%s%d", *ranges->closed ? ", " : "", ranges->first);
    if (ranges->last > ranges->first)
        text_append(text, size, "-%d", ranges->last);
}

void rank_ranges_add(struct rank_ranges *ranges, int rank)
{
    if (!ranges->count++) {
        ranges->first = ranges->last = rank;
    } else if (rank == ranges->last + 1) {
        ranges->last = rank;
    } else if (strlen(ranges->closed) > LONGEST_LIST) {
        ranges->unnamed++;
    } else {
        append_range(ranges->closed, sizeof ranges->closed, ranges);
        ranges->first = ranges->last = rank;
    }
}

const char *rank_ranges_text(struct rank_ranges *ranges)
{
    snprintf(ranges->text, sizeof ranges->text, "rank%s %s", ranges->count > 1 ? "s" : "",
             ranges->closed);
    append_range(ranges->text, sizeof ranges->text, ranges);
    if (ranges->unnamed)
        text_append(ranges->text, sizeof ranges->text, " and %d more", ranges->unnamed);
    return ranges->text;
}

int describe_calls(const struct gda_call_record calls[static REPORTED_CALLS], int first,
                   uint64_t finished, char text[static CALL_TEXT])
{
    if (first >= REPORTED_CALLS || !calls[first].number)
        return 0;
    struct gda_call_names names = gda_private_call_names(calls[first].label);
    bool open = calls[first].number > finished;
    int next = first + 1;

    while (!open && next < REPORTED_CALLS && calls[next].number &&
           calls[next].label == calls[first].label)
        next++;
    snprintf(text, CALL_TEXT, "#%" PRIu64, calls[next - 1].number);
    if (next > first + 1)
        text_append(text, CALL_TEXT, "-%" PRIu64, calls[first].number);
    text_append(text, CALL_TEXT, " %s", names.collective);
    if (names.type)
        text_append(text, CALL_TEXT, " of %" PRIu64 " B, %s", names.bytes, names.type);
    if (names.op)
        text_append(text, CALL_TEXT, ", %s", names.op);
    text_append(text, CALL_TEXT, " (%s)%s", names.algorithm, open ? ", NOT FINISHED" : "");
    return next;
}
