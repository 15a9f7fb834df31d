/* What the dataplane needs from a kind of memory and its processor. Private to one release. */
#pragma once

#include "dataplane/private.h"

/* Lets another process map a block: by the runtime's IPC handle, or in pieces from descriptors. */
struct gda_ipc_handle {
    uint64_t span, skip; /* the size of the whole mapping, and where the block starts in it */
    uint32_t pieces;
    unsigned char opaque[64];
};

struct gda_piece {
    uint64_t offset, bytes;
};

/* What one call allocated or mapped. The process never has the same id again. */
struct gda_allocation {
    char *base;
    size_t bytes;
    uint64_t id;
};

/* From this size on, a block of the library's own is not a part of a larger allocation. */
#define GDA_LARGE_BLOCK ((size_t)1 << 20)

struct gda_store {
    void *word;
    uint64_t value;
};

/* What the caller's memory is wanted for. */
enum gda_use {
    GDA_AS_BUFFER,
    GDA_AS_WINDOW,
    GDA_AS_REGISTERED, /* a window that is not readied for NICs, as that breaks a capture */
};

/* Keeps one communicator's kernels in order across streams and graphs. */
struct gda_queue;

/* All but the first four calls act on the device that was entered. */
struct gda_backend {
    const char *version;
    bool lacks_fnuz; /* its kernels do not reduce those types */
    gda_status (*count)(int *count);
    gda_status (*query)(int device, gda_gpu_info *info);
    /* `outer` is what to give to `leave`. */
    gda_status (*enter)(int device, int *outer);
    void (*leave)(int outer);

    /* Zeroed memory, as a program would get it from the runtime. */
    gda_status (*alloc)(size_t bytes, struct gda_block *block);
    void (*free)(const struct gda_block *block);
    /* The same for the library's own use. Freeing it need not wait for the kernels that use it. */
    gda_status (*alloc_own)(size_t bytes, struct gda_block *block);
    void (*free_own)(const struct gda_block *block);
    /* Waits for the process's kernels. Meanwhile it may hold up other threads' launches. */
    void (*wait_idle)(void);
    /* Checks that the device can use the caller's memory in that way. */
    gda_status (*check)(const void *base, size_t bytes, enum gda_use use);
    /* Lets kernels use host memory. */
    gda_status (*pin)(void *page, size_t bytes, void **device_ptr);
    gda_status (*pin_registers)(void *page, size_t bytes, void **device_ptr); /* a NIC's */
    void (*unpin)(void *page);
    /* Between any two kinds of memory. Waits for the copy, and for no kernel. */
    gda_status (*copy)(void *to, const void *from, size_t bytes);

    gda_status (*export_block)(const struct gda_block *block, struct gda_ipc_handle *ipc);
    /* Exports the piece at piece->offset. The caller closes the descriptor. HIP has no pieces. */
    gda_status (*export_piece)(const struct gda_block *block, const struct gda_ipc_handle *ipc,
                               struct gda_piece *piece, int *fd);
    gda_status (*map)(const struct gda_ipc_handle *ipc, char **start);
    gda_status (*map_piece)(char *start, struct gda_piece piece, int fd);
    void (*unmap)(const struct gda_ipc_handle *ipc, char *start);

    /* For a stream from stream_open, these two also take no queue. */
    gda_status (*queue_launch)(struct gda_queue *queue, unsigned kernel, unsigned blocks,
                               unsigned lanes, const void *args, void *stream);
    gda_status (*queue_sync)(struct gda_queue *queue, void *stream);

    /* Binds this thread to the device, and keeps it from disturbing others' graph captures. */
    gda_status (*bind_thread)(int device);
    gda_status (*stream_open)(void **stream);
    void (*stream_close)(void *stream);
    gda_status (*stream_copy)(void *to, const void *from, size_t bytes, void *stream);
    gda_status (*stream_launch)(unsigned kernel, const void *args, void *stream); /* one lane */

    /* Host memory leaves the rest NULL. */
    int (*current)(void); /* the calling thread's device */
    /* Loads every kernel, and says how many blocks of any of them the device holds at once. */
    gda_status (*prepare)(unsigned *capacity);
    /* Lets this device use a block that this process has on `device`. */
    gda_status (*enable_peer_access)(int device, const struct gda_block *block);
    /* Fails unless the device's own memory is there. */
    gda_status (*identify)(const void *pointer, struct gda_allocation *allocation);
    /* Whether other memory can be put at this address while a graph that uses it stays valid. */
    bool (*is_remappable)(const void *pointer);
    /* These four are for large blocks of the library's own, and HIP leaves them NULL. Discarding
     * frees such a block, or unmaps a peer's, and keeps the addresses. */
    gda_status (*open_to_peers)(const struct gda_block *block); /* all GPUs that can reach it */
    bool (*can_discard)(void);
    void (*discard)(char *start, size_t bytes);
    gda_status (*restore)(const struct gda_block *block); /* not zeroed */
    /* Whether this device's atomics are known to be atomic in the memory of that GPU. */
    bool (*has_atomics)(const char *bus_id);
    /* Why the link to that GPU is not to be used although accesses pass, or NULL. */
    const char *(*objects_to_link)(const char *bus_id, bool however_slow);
    /* With `shares_process`, NULL stands for the thread's own stream and not the process's.
     * Without `mixes_graphs`, a graph's kernels are in order only among themselves. */
    gda_status (*queue_open)(bool shares_process, bool mixes_graphs, struct gda_queue **queue);
    void *(*queue_stream)(const struct gda_queue *queue, void *stream); /* the runtime's for it */
    /* The graph that the stream is capturing, or NULL. */
    void *(*queue_capture)(struct gda_queue *queue, void *stream);
    /* Calls `freed` once that graph and its copies have gone, or soon if this fails. */
    gda_status (*graph_on_free)(void *graph, void (*freed)(void *), void *argument);
    /* Whether a node of that graph allocates the bytes. HIP leaves it NULL. */
    bool (*graph_allocates)(void *graph, const char *start, size_t bytes);
    gda_status (*queue_drain)(struct gda_queue *queue);
    void (*queue_close)(struct gda_queue *queue);
    /* The bytes start at `*offset` in the dma-buf, which the caller closes. `by_pcie` asks a GPU
     * that has a link of its own to the CPU for addresses on its PCIe link instead. */
    gda_status (*export_dmabuf)(const char *base, size_t bytes, bool by_pcie, int *fd,
                                uint64_t *offset);
    /* Whether a running kernel sees a NIC's writes in the order in which they arrive. */
    bool (*orders_nic_writes)(void);
    /* At most 64, in order, each after all before it is visible. A GPU may leave this NULL too. */
    gda_status (*stream_store)(const struct gda_store *stores, unsigned count, void *stream);
    /* CUDA's second context for the device, which lasts as long as the process, and in which the
     * program holds nothing up. Between a push and a pop, the thread's calls are made there. */
    gda_status (*context_find)(void **context);
    void (*context_push)(void *context);
    void (*context_pop)(void);
    /* As stream_copy of rows that are adjacent. Two or more from the host need no SM. */
    gda_status (*stream_copy_rows)(void *to, const void *from, size_t width, size_t rows,
                                   void *stream);
    gda_status (*event_open)(void **event);
    void (*event_close)(void *event);
    gda_status (*event_record)(void *event, void *stream);
    gda_status (*event_wait)(void *event, void *stream);
    gda_status (*event_test)(void *event); /* may return GDA_PENDING */
    gda_status (*graph_begin)(void *stream);
    gda_status (*graph_end)(void *stream, void **graph);
    gda_status (*graph_launch)(void *graph, void *stream);
    void (*graph_free)(void *graph);
};

extern const struct gda_backend gda_host_backend;

/* As its alloc, but a page is taken only when it is first used, if the kernel overcommits. */
gda_status gda_host_alloc_sparse(size_t bytes, struct gda_block *block);

/* Zeroed host memory that kernels see at `*device_ptr`. For the CPU's it is sparse too. Freeing an
 * empty block is fine. */
gda_status gda_pinned_alloc(const struct gda_backend *backend, size_t bytes,
                            struct gda_block *block, void **device_ptr);
void gda_pinned_free(const struct gda_backend *backend, struct gda_block *block);

/* The first GPU back end that loads and finds a device, or NULL and why in gda_last_error(). */
const struct gda_backend *gda_gpu_backend(void);

/* The one symbol of libgdactl-cuda and libgdactl-hip. */
GDA_API const struct gda_backend gda_backend_table;
