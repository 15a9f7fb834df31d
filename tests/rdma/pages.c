/* Doorbell pages and queue memory, under a driver that maps each page once, elsewhere. */
#include <stdlib.h>
#include <unistd.h>

#include "dataplane/net/rdma/rdma.h"
#include "tests/support/suite.h"

#define SHIFT ((uintptr_t)1 << 40)

static size_t page_bytes;
static unsigned mapped[4], blocks;

static gda_status pin_registers(void *page, size_t bytes, void **device_ptr)
{
    size_t number = (uintptr_t)page / page_bytes;

    CU_ASSERT(bytes == page_bytes && (uintptr_t)page % page_bytes == 0 && !mapped[number]);
    if (number == 3)
        return GDA_ERR_SYSTEM;
    mapped[number]++;
    *device_ptr = (void *)((uintptr_t)page + SHIFT);
    return GDA_OK;
}

static void unpin(void *page)
{
    CU_ASSERT_FATAL((uintptr_t)page < SHIFT);
    CU_ASSERT_EQUAL(mapped[(uintptr_t)page / page_bytes]--, 1);
}

gda_status gda_pinned_alloc(const struct gda_backend *backend, size_t bytes,
                            struct gda_block *block, void **device_ptr)
{
    (void)backend;
    *block = (struct gda_block){aligned_alloc(page_bytes, bytes), bytes, -1};
    *device_ptr = block->base;
    blocks++;
    return GDA_OK;
}

void gda_pinned_free(const struct gda_backend *backend, struct gda_block *block)
{
    (void)backend;
    free(block->base);
    blocks--;
}

static gda_status pin(void *start, size_t bytes, void **device_ptr)
{
    (void)bytes;
    *device_ptr = (void *)((uintptr_t)start + SHIFT);
    return GDA_OK;
}

const struct gda_backend gda_host_backend;
static const struct gda_backend driver = {
    .pin = pin, .pin_registers = pin_registers, .unpin = unpin};
static struct rdma_pinned pinned = {.backend = &driver};

static void a_page_stays_mapped_until_its_last_doorbell_goes(void)
{
    uintptr_t doorbells[] = {page_bytes + 0x800, page_bytes + 0xa00, 2 * page_bytes + 0x800};
    void *pages[3], *refused = NULL;

    for (int i = 0; i < 3; i++)
        CU_ASSERT_EQUAL((uintptr_t)rdma_doorbell_map(&pinned, (void *)doorbells[i], &pages[i]),
                        doorbells[i] + SHIFT);
    CU_ASSERT_PTR_NULL(rdma_doorbell_map(&pinned, (void *)(3 * page_bytes + 0x800), &refused));
    rdma_doorbell_unmap(&pinned, refused);
    rdma_doorbell_unmap(&pinned, pages[0]);
    CU_ASSERT(mapped[1] && mapped[2]);
    rdma_doorbell_unmap(&pinned, pages[1]);
    CU_ASSERT(!mapped[1] && mapped[2]);
    rdma_doorbell_unmap(&pinned, pages[2]);
    CU_ASSERT(!mapped[2]);
}

static void queues_are_aligned_and_found_again(void)
{
    static const size_t sizes[] = {64, 1U << 16, 64, 1U << 20, 1U << 21, 64};

    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        size_t alignment = sizes[i] > 64 ? page_bytes : 64;
        char *taken = rdma_pinned_alloc(&pinned, sizes[i], alignment), *last = taken + sizes[i] - 1;
        CU_ASSERT_EQUAL((uintptr_t)taken % alignment, 0);
        CU_ASSERT_EQUAL(rdma_pinned_pin(&pinned), GDA_OK);
        CU_ASSERT_EQUAL((uintptr_t)rdma_pinned_device_ptr(&pinned, last), (uintptr_t)last + SHIFT);
    }
    CU_ASSERT_FALSE(rdma_pinned_holds(&pinned, &pinned));
    rdma_pinned_free(&pinned);
    CU_ASSERT_EQUAL(blocks, 0);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(a_page_stays_mapped_until_its_last_doorbell_goes),
        TEST(queues_are_aligned_and_found_again),
    };

    page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    return SUITE_RUN(argc, argv, tests);
}
