/* Maps large tables, and leaves small ones to calloc. */
#include "dataplane/base/sparse.h"

#include <stdalign.h>
#include <stdlib.h>
#include <sys/mman.h>

#define LARGE ((size_t)64 << 10)

struct table_head {
    alignas(max_align_t) size_t bytes;
};

static void *map(size_t bytes)
{
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

    if (start == MAP_FAILED)
        return NULL;
    madvise(start, bytes, MADV_NOHUGEPAGE); /* or one entry could take 2 MiB */
    return start;
}

void *gda_sparse_alloc(size_t count, size_t bytes)
{
    size_t size = sizeof(struct table_head) + count * bytes;
    struct table_head *header = size < LARGE ? calloc(1, size) : map(size);

    if (!header)
        return NULL;
    header->bytes = size;
    return header + 1;
}

void gda_sparse_free(void *table)
{
    struct table_head *header = table ? (struct table_head *)table - 1 : NULL;

    if (header && header->bytes >= LARGE)
        munmap(header, header->bytes);
    else
        free(header);
}
