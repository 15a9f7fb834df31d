/* An index of address ranges, which may overlap. Finding one is a binary search. */
#pragma once

#include "dataplane/base/error.h"

struct gda_range_entry {
    uintptr_t start, end;
    void *item;
    size_t farthest; /* of this range and those before it, the one that ends last */
};

struct gda_ranges {
    struct gda_range_entry *sorted;
    size_t count;
};

gda_status gda_ranges_add(struct gda_ranges *ranges, const void *start, size_t bytes, void *item);
/* Does nothing if the item is not there. The last one frees the index. */
void gda_ranges_remove(struct gda_ranges *ranges, const void *item);
/* An item whose range holds all of these bytes, or NULL. */
void *gda_ranges_find(const struct gda_ranges *ranges, const void *start, size_t bytes);
