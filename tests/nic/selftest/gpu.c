/* GPU memory on the model, against a stand-in for the driver. */
#include <sys/mman.h>
#include <unistd.h>

#include "tests/nic/selftest/driver.h"
#include "tests/nic/selftest/rig.h"

static char *device, *contents;

static void exercise(struct ibv_mr *mr)
{
    struct work work = {.bytes = 3 << 19, .rkey = mr->rkey, .remote_address = (uintptr_t)device};

    for (size_t i = 0; i < WORDS; i++)
        a.words[i] = i + mr->rkey;
    CU_ASSERT(!outcome(work) && memcmp(contents, a.words, work.bytes) == 0);
    CU_ASSERT(
        !outcome((struct work){IBV_WR_ATOMIC_FETCH_AND_ADD, .local = 1, .bytes = 8, .operand = 5,
                               .rkey = work.rkey, .remote_address = work.remote_address}));
    CU_ASSERT(a.words[1] == mr->rkey && *(uint64_t *)contents == mr->rkey + 5ULL);
    NEED(!post(&b, &a,
               (struct work){0, IBV_SEND_SIGNALED, .bytes = work.bytes, .lkey = mr->lkey,
                             .local_address = (uintptr_t)device}));
    CU_ASSERT(!completion(&b).status && memcmp(contents, a.words, work.bytes) == 0);
    ibv_dereg_mr(mr);
}

static void registers_only_as_set(void)
{
    static const char *const ways[] = {"GPU=none", "GPU=peermem", "GPU=dmabuf", "GPU=both"};
    int fd = memfd_create("dmabuf", 0);

    device = driver_memory(&contents);
    NEED(fd >= 0 && !ftruncate(fd, DRIVER_BYTES));
    for (int way = 0; way < 4; way++) {
        pair_connect(ways[way], (struct end){0});
        struct ibv_mr *mr = ibv_reg_mr(b.pd, device, DRIVER_BYTES, ALL_ACCESS);
        CU_ASSERT(way & 1 ? mr != NULL : !mr && errno == EFAULT);
        if (mr)
            exercise(mr);
        mr = ibv_reg_dmabuf_mr(b.pd, 0, DRIVER_BYTES, (uintptr_t)device, fd, ALL_ACCESS);
        CU_ASSERT(way & 2 ? mr != NULL : !mr && errno == EOPNOTSUPP);
        if (mr)
            exercise(mr);
        pair_close();
    }
    close(fd);
}

static void *give(struct ibv_pd *pd, void *memory, size_t bytes, size_t alignment, uint64_t type)
{
    NEED(pd && bytes && alignment && type);
    return memory;
}

static void take(struct ibv_pd *pd, void *context, void *memory, uint64_t type)
{
    NEED(pd && context == memory && type);
}

static bool makes_queue_in(void *memory)
{
    struct ibv_pd *parent = ibv_alloc_parent_domain(
        a.context, &(struct ibv_parent_domain_init_attr){a.pd, NULL, 3, give, take, memory});
    struct ibv_cq_ex *cq = ibv_create_cq_ex(
        a.context, &(struct ibv_cq_init_attr_ex){
                       .cqe = 1, .comp_mask = IBV_CQ_INIT_ATTR_MASK_PD, .parent_domain = parent});

    NEED((!cq || !ibv_destroy_cq(ibv_cq_ex_to_cq(cq))) && !ibv_dealloc_pd(parent));
    return cq;
}

static void checks_what_the_allocator_gives(void)
{
    device = driver_memory(&contents);
    contents[4095] = 1;
    pair_open("", (struct end){0});
    CU_ASSERT(makes_queue_in(IBV_ALLOCATOR_USE_DEFAULT) && !makes_queue_in(NULL));
    CU_ASSERT(!makes_queue_in(device) && violated("GPU memory"));
    CU_ASSERT(!makes_queue_in(contents + 64) && violated("aligned"));
    CU_ASSERT(!makes_queue_in(contents) && violated("zeroed"));
    pair_close();
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {TEST(registers_only_as_set),
                                        TEST(checks_what_the_allocator_gives)};
    return SUITE_RUN(argc, argv, tests);
}
