/* Keeps ranges sorted by their starts. */
#include "dataplane/memory/ranges.h"

#include <stdlib.h>
#include <string.h>

static size_t count_starting_by(const struct gda_ranges *ranges, uintptr_t address)
{
    size_t low = 0, high = ranges->count;

    while (low < high) {
        size_t middle = (low + high) / 2;
        if (ranges->sorted[middle].start <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void find_farthest(struct gda_ranges *ranges, size_t from)
{
    struct gda_range_entry *sorted = ranges->sorted;

    for (size_t i = from; i < ranges->count; i++) {
        size_t before = i ? sorted[i - 1].farthest : 0;
        sorted[i].farthest = sorted[before].end > sorted[i].end ? before : i;
    }
}

gda_status gda_ranges_add(struct gda_ranges *ranges, const void *start, size_t bytes, void *item)
{
    size_t at = count_starting_by(ranges, (uintptr_t)start);
    struct gda_range_entry *sorted = realloc(ranges->sorted, (ranges->count + 1) * sizeof *sorted);

    if (!sorted)
        return gda_out_of_memory();
    memmove(sorted + at + 1, sorted + at, (ranges->count - at) * sizeof *sorted);
    sorted[at] = (struct gda_range_entry){(uintptr_t)start, (uintptr_t)start + bytes, .item = item};
    ranges->sorted = sorted;
    ranges->count++;
    find_farthest(ranges, at);
    return GDA_OK;
}

void gda_ranges_remove(struct gda_ranges *ranges, const void *item)
{
    struct gda_range_entry *sorted = ranges->sorted;
    size_t at = 0;

    while (at < ranges->count && sorted[at].item != item)
        at++;
    if (at == ranges->count)
        return;
    memmove(sorted + at, sorted + at + 1, (--ranges->count - at) * sizeof *sorted);
    find_farthest(ranges, at);
    if (!ranges->count) {
        free(sorted);
        ranges->sorted = NULL;
    }
}

void *gda_ranges_find(const struct gda_ranges *ranges, const void *start, size_t bytes)
{
    size_t count = count_starting_by(ranges, (uintptr_t)start);

    if (!count)
        return NULL;
    const struct gda_range_entry *range = &ranges->sorted[ranges->sorted[count - 1].farthest];
    return (uintptr_t)start + bytes <= range->end ? range->item : NULL;
}
