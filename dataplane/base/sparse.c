/* Maps large tables, and leaves small ones to calloc. */
#include "dataplane/base/sparse.h"

#include <stdalign.h>
#include <stdlib.h>
#include <sys/mman.h>

#define LARGE ((size_t)64 << 10)

struct header {
    alignas(max_align_t) size_t bytes;
};

void *gda_sparse_alloc(size_t count, size_t bytes)
{
    size_t size = sizeof(struct header) + count * bytes;
    struct header *header = size < LARGE ? calloc(1, size)
                                         : mmap(NULL, size, PROT_READ | PROT_WRITE,
                                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

    if (!header || header == MAP_FAILED)
        return NULL;
    /* One entry would otherwise take a huge page. */
    if (size >= LARGE)
        madvise(header, size, MADV_NOHUGEPAGE);
    header->bytes = size;
    return header + 1;
}

void gda_sparse_free(void *table)
{
    struct header *header = table ? (struct header *)table - 1 : NULL;

    if (header && header->bytes >= LARGE)
        munmap(header, header->bytes);
    else
        free(header);
}
