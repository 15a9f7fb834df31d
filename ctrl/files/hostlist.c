/* Expands the ranges in a host list, by recursion over its brackets. */
#include "ctrl/files/hostlist.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "ctrl/files/text.h"

struct expansion {
    struct load *load;
    struct position at;
    const char *pattern;
    struct hostlist *list;
    const char *end; /* of the comma-separated part being expanded */
    char name[LIMIT_NAME_BYTES + 1];
};

bool hostlist_add(struct load *load, struct position at, const char *name, struct hostlist *list)
{
    if (list->count == LIMIT_HOSTS)
        return load_fail(load, at, "this passes the limit of %d hosts; check the ranges",
                         LIMIT_HOSTS);
    const char **names = load_grow(load, list->names, list->count, sizeof(*names));
    if (!names)
        return false;
    names[list->count++] = name;
    list->names = names;
    return true;
}

static bool refuse(struct expansion *e, const char *cause)
{
    return load_fail(e->load, e->at, "the host name '%.80s' %s", e->pattern, cause);
}

static bool too_long(struct expansion *e)
{
    return load_fail(e->load, e->at, "the host name '%.80s' is longer than the limit of %d bytes",
                     e->pattern, LIMIT_NAME_BYTES);
}

static bool expand(struct expansion *e, const char *text, size_t length);

/* `text` follows a [, and `rest` the matching ]. */
static bool expand_ranges(struct expansion *e, const char *text, const char *rest, size_t length)
{
    do {
        uint64_t first = 0, last = 0;
        text += strspn(text, " ");
        int width = (int)strspn(text, "0123456789");
        if (!text_range(&text, INT64_MAX, &first, &last) || (*text != ',' && *text != ']'))
            return refuse(e, "has a bad range; write it as in node[01-16,20]");
        if (last < first)
            return refuse(e, "has a range that runs backwards; put the lower number first");
        for (uint64_t number = first; number <= last; number++) {
            size_t room = sizeof(e->name) - length;
            size_t added = (size_t)snprintf(e->name + length, room, "%0*" PRIu64, width, number);
            if (!(added < room ? expand(e, rest, length + added) : too_long(e)))
                return false;
        }
    } while (*text++ == ',');
    return true;
}

/* The first `length` bytes of the name are written, and `text` gives the rest. */
static bool expand(struct expansion *e, const char *text, size_t length)
{
    for (; *text && *text != ','; text++) {
        const char *close = *text == '[' ? strchr(text, ']') : NULL;
        if (close)
            return expand_ranges(e, text + 1, close + 1, length);
        if (*text == '[' || *text == ']')
            return refuse(e, "has a bracket without its partner; write it as in node[01-16]");
        if (length == LIMIT_NAME_BYTES)
            return too_long(e);
        text += *text == '\\' && text[1];
        e->name[length++] = *text;
    }
    e->end = text;
    if (length == 0)
        return refuse(e, "is empty, or has a stray comma");
    const char *name = load_copy(e->load, e->name, length);
    return name && hostlist_add(e->load, e->at, name, e->list);
}

bool hostlist_expand(struct load *load, struct position at, const char *pattern,
                     struct hostlist *list)
{
    struct expansion e = {.load = load, .at = at, .pattern = pattern, .list = list, .end = pattern};

    for (const char *text = pattern; expand(&e, text, 0); text = e.end + 1 + strspn(e.end + 1, " "))
        if (!*e.end)
            return true;
    return false;
}
