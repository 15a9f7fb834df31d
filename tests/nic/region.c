/* Memory regions and their keys. */
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/nic/nic.h"

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

#define REMOTE (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
#define FIRST_SERIAL 0x1234U

struct region {
    struct ibv_mr verbs;
    struct place place;
    uint64_t iova;
    unsigned access;
    bool mapped; /* by the model, from a descriptor */
    bool unreachable;
};

/* Serial numbers are never reused, which tells a stale key from an invented one. */
static struct region **regions;
static uint32_t issued;

static const struct settings *settings_of(struct ibv_pd *pd)
{
    return &context_of(pd->context)->device->set;
}

static int check_request(struct ibv_pd *pd, size_t length, unsigned access)
{
    if (nic_call_fails())
        return errno;
    if (access & ~(IBV_ACCESS_LOCAL_WRITE | REMOTE | IBV_ACCESS_OPTIONAL_RANGE))
        return EOPNOTSUPP;
    if (access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) &&
        !(access & IBV_ACCESS_LOCAL_WRITE))
        return nic_misuse(EINVAL, "remote writes and atomics need IBV_ACCESS_LOCAL_WRITE");
    if (nic.set.old_kernel && !LOAD(nic.fork_guarded))
        return nic_misuse(EINVAL, "without ibv_fork_init, a fork could move this memory");
    if (!length)
        return nic_misuse(EINVAL, "a region cannot be empty");
    if (access & IBV_ACCESS_RELAXED_ORDERING && settings_of(pd)->relaxed == RELAXED_REFUSED)
        return EINVAL;
    return 0;
}

static struct ibv_mr *region_add(struct ibv_pd *pd, size_t length, struct region facts)
{
    struct region *region = nic_zeroed(sizeof *region);
    bool relaxed =
        facts.access & IBV_ACCESS_RELAXED_ORDERING && settings_of(pd)->relaxed == RELAXED_YES;

    *region = facts;
    nic_lock();
    if (issued == power_of_two(issued) || !issued) {
        struct region **more = nic_zeroed((2 * issued + 1) * sizeof(struct region *));
        if (issued)
            memcpy(more, regions, issued * sizeof(struct region *));
        free(regions);
        regions = more;
    }
    uint32_t key = (FIRST_SERIAL + issued) << KEY_SHIFT | (relaxed ? KEY_RELAXED : 0);
    region->verbs.context = pd->context;
    region->verbs.pd = pd;
    region->verbs.length = length;
    region->verbs.handle = issued;
    region->verbs.lkey = key;
    region->verbs.rkey = key | KEY_REMOTE;
    regions[issued++] = region;
    nic_unlock();
    object_made(&((struct domain *)pd)->users);
    return &region->verbs;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                                unsigned int access)
{
    size_t skip = (uintptr_t)addr % PAGE;
    int error = check_request(pd, length, access);

    if (error)
        return nic_refuse(error);
    if (iova % PAGE != skip)
        return nic_refuse(nic_misuse(EINVAL, "address and iova must agree within a page"));

    struct gpu *gpu = gpu_holding(addr);
    unsigned way = settings_of(pd)->gpu;
    if (gpu ? way == GPU_DMABUF || way == GPU_NONE
            : msync((char *)addr - skip, skip + length, MS_ASYNC) != 0)
        return nic_refuse(EFAULT);
    return region_add(pd, length,
                      (struct region){{.addr = addr}, {addr, gpu}, iova, .access = access});
}

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                               int access)
{
    return ibv_reg_mr_iova2(pd, addr, length, iova, access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
    return ibv_reg_mr_iova2(pd, addr, length, (uintptr_t)addr, access);
}

/* Where the memory begins, or NULL. Addresses on a GPU's PCIe link are for Data Direct alone. */
static char *dmabuf_start(int fd, bool data_direct)
{
    struct nic_model_dmabuf found = {0};

    if (pread(fd, &found, sizeof found, 0) != sizeof found || found.magic != NIC_MODEL_DMABUF)
        return NULL;
    if (found.by_pcie != data_direct)
        nic_misuse(EINVAL, "the dma-buf was exported for another route to the GPU");
    return found.start;
}

char *dmabuf_take_umem(struct ibv_context *context, int fd, uint64_t offset, size_t bytes)
{
    unsigned way = context_of(context)->device->set.gpu;
    char *start = way == GPU_PEERMEM || way == GPU_NONE ? NULL : dmabuf_start(fd, false);

    if (!start)
        return NULL;
    if (offset + bytes > (uint64_t)lseek(fd, 0, SEEK_END))
        return nic_refuse(nic_misuse(EINVAL, "the umem ends beyond its dma-buf"));
    ADD(nic.counts.dmabuf_umems, 1);
    return start + offset;
}

struct ibv_mr *dmabuf_register(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova,
                               int fd, int access, bool data_direct)
{
    struct region facts = {{.addr = (void *)offset}, {(char *)iova, NULL}, iova, .access = access};
    size_t skip = offset % PAGE;
    int error = check_request(pd, length, access);

    if (error)
        return nic_refuse(error);
    if (settings_of(pd)->gpu == GPU_PEERMEM || settings_of(pd)->gpu == GPU_NONE)
        return nic_refuse(EOPNOTSUPP);
    off_t size = lseek(fd, 0, SEEK_END);
    if (size < 0 && errno == EBADF)
        return nic_refuse(nic_misuse(EBADF, "the dma-buf's descriptor is not open"));
    if (size > 0 && offset + length > (uint64_t)size)
        return nic_refuse(nic_misuse(EINVAL, "the region ends beyond its dma-buf"));
    if (iova % PAGE != skip)
        return nic_refuse(nic_misuse(EINVAL, "offset and iova must agree within a page"));

    char *start = dmabuf_start(fd, data_direct);
    facts.unreachable = data_direct && settings_of(pd)->data_direct == DATA_DIRECT_UNREACHABLE;
    if (start) {
        facts.place.at = start + offset;
        facts.unreachable |= settings_of(pd)->gpu == GPU_UNREACHABLE;
        ADD(*(data_direct ? &nic.counts.data_direct_regions : &nic.counts.dmabuf_regions), 1);
        return region_add(pd, length, facts);
    }
    facts.place.gpu = gpu_holding(facts.place.at);
    if (!facts.place.gpu) {
        char *base = mmap(NULL, skip + length, PROT_READ | PROT_WRITE, MAP_SHARED, fd,
                          (off_t)(offset - skip));
        if (base == MAP_FAILED)
            return nic_refuse(nic_misuse(EINVAL, "the model finds a GPU's dma-buf by its iova, "
                                                 "which must be the device address"));
        facts.place.at = base + skip;
        facts.mapped = true;
    }
    return region_add(pd, length, facts);
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova,
                                 int fd, int access)
{
    return dmabuf_register(pd, offset, length, iova, fd, access, false);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    struct region *region = (struct region *)mr;
    size_t skip = region->iova % PAGE;

    nic_lock();
    regions[mr->handle] = NULL;
    nic_unlock();
    if (region->mapped)
        munmap(region->place.at - skip, skip + mr->length);
    object_release("a region", NULL, &((struct domain *)mr->pd)->users);
    free(region);
    return 0;
}

bool key_resolve(const struct qp *qp, uint32_t key, uint64_t address, uint64_t bytes,
                 unsigned access, struct place *place)
{
    const char *name = access & REMOTE ? "rkey" : "lkey";
    uint32_t serial = (key >> KEY_SHIFT) - FIRST_SERIAL;

    if (serial >= issued)
        return qp_violation(qp, false, "%s %#x was never issued", name, key);
    const struct region *region = regions[serial];
    if (!region) {
        fprintf(stderr, "nic-model: note: %s %#x has been deregistered\n", name, key);
        return false;
    }
    if (key != (access & REMOTE ? region->verbs.rkey : region->verbs.lkey))
        return qp_violation(qp, false, "%#x is not its region's %s", key, name);
    if (((struct domain *)region->verbs.pd)->base != qp->domain->base)
        return qp_violation(qp, false, "%s %#x is of another protection domain, on %s", name, key,
                            region->verbs.context->device->name);
    uint64_t offset = address - region->iova;
    if (offset > region->verbs.length || bytes > region->verbs.length - offset)
        return qp_violation(qp, false,
                            "%" PRIu64 " bytes at %#" PRIx64 " lie outside %s %#x, which has %zu "
                            "at %#" PRIx64,
                            bytes, address, name, key, region->verbs.length, region->iova);
    if (access & ~region->access)
        return qp_violation(qp, false, "%s %#x lacks access flag %#x", name, key, access);
    *place = (struct place){region->place.at + offset, region->place.gpu};
    return !region->unreachable && (!place->gpu || qp->device->set.gpu != GPU_UNREACHABLE);
}

bool list_move(const struct qp *qp, const struct mlx5_wqe_data_seg *list, unsigned count,
               uint32_t offset, uint32_t bytes, char *staged, bool into_list)
{
    for (; count && bytes; count--, list++) {
        uint32_t length = be32toh(list->byte_count);
        struct place place = {0};

        if (offset >= length) {
            offset -= length;
            continue;
        }
        uint32_t share = length - offset < bytes ? length - offset : bytes;
        if (!key_resolve(qp, be32toh(list->lkey), be64toh(list->addr) + offset, share,
                         into_list ? IBV_ACCESS_LOCAL_WRITE : 0, &place))
            return false;
        if (staged) {
            if (into_list ? !dma_write(place, staged, share, false)
                          : !dma_read(staged, place, share))
                return false;
            staged += share;
        }
        bytes -= share;
        offset = 0;
    }
    return true;
}
