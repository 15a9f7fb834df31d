/* The back end for host memory and the CPU. It shares by memfd, which ends with its last user. */
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <gdactl/device/arch/arch.h>

#include "dataplane/backends/backend.h"
#include "dataplane/base/system.h"
#include "devkernels/launch/experts.h"

static gda_status enter(int device, int *outer)
{
    *outer = device;
    return GDA_OK;
}

static void leave(int outer)
{
    (void)outer;
}

static gda_status map_at(char **start, size_t bytes, int flags, int fd)
{
    void *mapped = mmap(*start, bytes, flags & MAP_SHARED ? PROT_READ | PROT_WRITE : PROT_NONE,
                        flags | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0);

    if (mapped == MAP_FAILED)
        return gda_fail_errno("cannot map %zu bytes", bytes);
    *start = mapped;
    return GDA_OK;
}

static gda_status alloc_file(size_t bytes, bool sparse, struct gda_block *block)
{
    /* Asking the kernel for more would not fail, but start its out-of-memory killer. */
    uint64_t available = sparse ? UINT64_MAX : gda_available_memory();
    if (bytes > available)
        return gda_fail(GDA_ERR_NO_MEMORY,
                        "cannot allocate %zu bytes of host memory: %llu are available", bytes,
                        (unsigned long long)available);

    /* Shared memory is a file, and passing that limit would kill the process. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur)
        return gda_fail(GDA_ERR_NO_MEMORY,
                        "cannot allocate %zu bytes of shared host memory: the limit on a file's "
                        "size is %llu (ulimit -f)",
                        bytes, (unsigned long long)limit.rlim_cur);

    int fd = memfd_create("gdactl", MFD_CLOEXEC), error;
    if (fd < 0)
        return gda_fail_errno("cannot create shared memory");
    /* Taking the pages now puts them on their owner's NUMA node, and rules out a later SIGBUS. */
    do
        error = !sparse                       ? posix_fallocate(fd, 0, (off_t)bytes)
                : ftruncate(fd, (off_t)bytes) ? errno
                                              : 0;
    while (error == EINTR);
    errno = error;

    char *base = NULL;
    gda_status status = error ? gda_fail_errno("cannot allocate %zu bytes of host memory", bytes)
                              : map_at(&base, bytes, MAP_SHARED | (sparse ? 0 : MAP_POPULATE), fd);
    if (status == GDA_OK)
        *block = (struct gda_block){base, bytes, fd};
    else
        close(fd);
    return status;
}

static gda_status alloc(size_t bytes, struct gda_block *block)
{
    return alloc_file(bytes, false, block);
}

/* A file's page is committed when it is first touched, and a refusal then is a SIGBUS. */
gda_status gda_host_alloc_sparse(size_t bytes, struct gda_block *block)
{
    return alloc_file(bytes, !gda_commits_strictly(), block);
}

static void release(const struct gda_block *block)
{
    munmap(block->base, block->bytes);
    if (block->fd >= 0)
        close(block->fd);
}

gda_status gda_pinned_alloc(const struct gda_backend *backend, size_t bytes,
                            struct gda_block *block, void **device_ptr)
{
    struct gda_block made = {NULL, bytes, -1};

    /* Shared, so that a fork cannot move what a NIC or a GPU has been given. */
    GDA_TRY(backend == &gda_host_backend ? map_at(&made.base, bytes, MAP_SHARED, -1)
                                         : alloc(bytes, &made));
    gda_close(&made.fd);
    gda_status status = backend->pin(made.base, bytes, device_ptr);
    if (status == GDA_OK)
        *block = made;
    else
        release(&made);
    return status;
}

void gda_pinned_free(const struct gda_backend *backend, struct gda_block *block)
{
    if (!block->base)
        return;
    backend->unpin(block->base);
    release(block);
    block->base = NULL;
}

static gda_status check(const void *base, size_t bytes, enum gda_use use)
{
    (void)base, (void)bytes, (void)use;
    return GDA_OK;
}

static gda_status pin(void *page, size_t bytes, void **device_ptr)
{
    (void)bytes;
    *device_ptr = page;
    return GDA_OK;
}

static void ignore(void *object)
{
    (void)object;
}

static gda_status copy(void *to, const void *from, size_t bytes)
{
    memcpy(to, from, bytes);
    return GDA_OK;
}

static gda_status export_block(const struct gda_block *block, struct gda_ipc_handle *ipc)
{
    if (block->fd < 0)
        return gda_fail(GDA_ERR_UNSUPPORTED, "other processes cannot map this host memory; get it "
                                             "from gda_window_alloc");
    *ipc = (struct gda_ipc_handle){.span = block->bytes, .pieces = 1};
    return GDA_OK;
}

static gda_status export_piece(const struct gda_block *block, const struct gda_ipc_handle *ipc,
                               struct gda_piece *piece, int *fd)
{
    piece->bytes = ipc->span;
    *fd = fcntl(block->fd, F_DUPFD_CLOEXEC, 0);
    return *fd < 0 ? gda_fail_errno("cannot share host memory") : GDA_OK;
}

static gda_status map(const struct gda_ipc_handle *ipc, char **start)
{
    return map_at(start, ipc->span, MAP_PRIVATE, -1);
}

/* Leaves no page fault for later, unless the owner has. */
static gda_status map_piece(char *start, struct gda_piece piece, int fd)
{
    struct stat file;
    bool sparse = fstat(fd, &file) == 0 && file.st_blocks * 512 < file.st_size;

    start += piece.offset;
    return map_at(&start, piece.bytes, MAP_SHARED | MAP_FIXED | (sparse ? 0 : MAP_POPULATE), fd);
}

static void unmap(const struct gda_ipc_handle *ipc, char *start)
{
    munmap(start, ipc->span);
}

/* A launch has finished when it returns, so there is no queue, and a stream holds nothing. */

static gda_status queue_launch(struct gda_queue *queue, unsigned kernel, unsigned blocks,
                               unsigned lanes, const void *args, void *stream)
{
    (void)queue, (void)stream;
    gda_status status = gda_cpu_launch(gda_any_kernel_at(kernel), blocks, lanes, args);
    return status == GDA_OK ? status : gda_fail(status, "cannot start %u threads", blocks * lanes);
}

static gda_status queue_sync(struct gda_queue *queue, void *stream)
{
    (void)queue, (void)stream;
    return GDA_OK;
}

static void wait_idle(void)
{
}

static gda_status bind_thread(int device)
{
    (void)device;
    return GDA_OK;
}

static gda_status stream_open(void **stream)
{
    *stream = NULL;
    return GDA_OK;
}

static gda_status stream_copy(void *to, const void *from, size_t bytes, void *stream)
{
    (void)stream;
    return copy(to, from, bytes);
}

static gda_status stream_launch(unsigned kernel, const void *args, void *stream)
{
    return queue_launch(NULL, kernel, 1, 1, args, stream);
}

const struct gda_backend gda_host_backend = {
    .version = GDA_VERSION,
    .enter = enter,
    .leave = leave,
    .alloc = alloc,
    .free = release,
    .alloc_own = alloc,
    .free_own = release,
    .wait_idle = wait_idle,
    .check = check,
    .pin = pin,
    .pin_registers = pin,
    .unpin = ignore,
    .copy = copy,
    .export_block = export_block,
    .export_piece = export_piece,
    .map = map,
    .map_piece = map_piece,
    .unmap = unmap,
    .queue_launch = queue_launch,
    .queue_sync = queue_sync,
    .bind_thread = bind_thread,
    .stream_open = stream_open,
    .stream_close = ignore,
    .stream_copy = stream_copy,
    .stream_launch = stream_launch,
};
