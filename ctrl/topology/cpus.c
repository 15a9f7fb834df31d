/* CPU lists and masks, to and from hwloc's bitmaps. hwloc's own parsers are not for users' text:
 * they read 010 as octal, can hang on 08, and pass over what is malformed or too large. */
#include "ctrl/topology/cpus.h"

#include <string.h>

#include "ctrl/files/text.h"

static hwloc_bitmap_t refuse(hwloc_bitmap_t cpus)
{
    hwloc_bitmap_free(cpus);
    return NULL;
}

hwloc_bitmap_t topo_cpus_from_list(const char *text)
{
    hwloc_bitmap_t cpus = hwloc_bitmap_alloc();
    uint64_t first = 0, last = 0, total = 0;

    do {
        text += strspn(text, " ");
        if (!cpus || !text_range(&text, TOPO_MAX_CPUS - 1, &first, &last) || last < first)
            return refuse(cpus);
        total += last - first + 1;
        hwloc_bitmap_set_range(cpus, (unsigned)first, (int)last);
    } while (*text++ == ',');
    return text[-1] == '\0' && total <= TOPO_MAX_CPUS ? cpus : refuse(cpus);
}

hwloc_bitmap_t topo_cpus_from_mask(const char *text)
{
    static const char endless[] = "0xf...f"; /* hwloc's "and all above" */
    hwloc_bitmap_t cpus = hwloc_bitmap_alloc();
    unsigned word = 0;

    text += text_starts(text, endless) ? strlen(endless) : 0;
    for (const char *at = text; *at; at++)
        word += *at == ',';
    do {
        uint64_t bits = 0;
        text += text_starts(text, "0x") ? 2 : 0;
        text_number(&text, 16, UINT32_MAX, &bits); /* hwloc leaves a word of zeros empty */
        if (!cpus || (bits && word >= TOPO_MAX_CPUS / 32))
            return refuse(cpus);
        for (; bits; bits &= bits - 1)
            hwloc_bitmap_set(cpus, word * 32 + (unsigned)__builtin_ctzll(bits));
        word--;
    } while (*text++ == ',');
    return text[-1] == '\0' ? cpus : refuse(cpus);
}

const char *topo_cpus_to_list(struct load *load, hwloc_const_bitmap_t cpus)
{
    int length = cpus ? hwloc_bitmap_list_snprintf(NULL, 0, cpus) : 0;
    char *list = length > 0 ? load_alloc(load, (size_t)length + 1) : NULL;

    if (list)
        hwloc_bitmap_list_snprintf(list, (size_t)length + 1, cpus);
    return list;
}
