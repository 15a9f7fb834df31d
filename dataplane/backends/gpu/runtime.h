/* CUDA's and HIP's runtimes under one set of names: GPU(Malloc) is cudaMalloc or hipMalloc. */
#pragma once

#include "dataplane/backends/backend.h"
#include "dataplane/base/error.h"

#ifdef GDA_HIP
#include <hip/hip_runtime_api.h>
#define GPU(name) hip##name
#define GPU_NAME "hip"
typedef hipDeviceProp_t gpu_properties;
#else
#include <cuda_runtime_api.h>
#define GPU(name) cuda##name
#define GPU_NAME "cuda"
typedef struct cudaDeviceProp gpu_properties;
#endif

typedef GPU(Error_t) gpu_error;
typedef GPU(Stream_t) gpu_stream;
typedef GPU(Event_t) gpu_event;
typedef GPU(Graph_t) gpu_graph;
typedef GPU(GraphExec_t) gpu_graph_exec;
typedef GPU(GraphNode_t) gpu_node;
typedef GPU(IpcMemHandle_t) gpu_ipc_handle;

gda_status gpu_status(gpu_error error, const char *call);

#define GPU_CALL(name, ...) gpu_status(GPU(name)(__VA_ARGS__), GPU_NAME #name)
#define GPU_TRY(name, ...) GDA_TRY(GPU_CALL(name, __VA_ARGS__))

/* Older HIP knows the process's default stream only as NULL. */
static inline gpu_stream gpu_stream_of(void *stream)
{
    return stream == GDA_LEGACY_STREAM ? NULL : stream;
}

/* The device that was entered. */
int gpu_current(void);

/* memory.c */
gda_status gpu_zero(void *base, size_t bytes);
void gpu_wait_idle(void);
gda_status gpu_alloc(size_t bytes, struct gda_block *block);
void gpu_free(const struct gda_block *block);
gda_status gpu_check(const void *base, size_t bytes, enum gda_use use);
gda_status gpu_pin(void *page, size_t bytes, void **device_ptr);
gda_status gpu_pin_registers(void *page, size_t bytes, void **device_ptr);
void gpu_unpin(void *page);
gda_status gpu_copy(void *to, const void *from, size_t bytes);
gda_status gpu_enable_peer_access(int device, const struct gda_block *block);
bool gpu_has_atomics(const char *bus_id);
gda_status gpu_export_block(const struct gda_block *block, struct gda_ipc_handle *ipc);
gda_status gpu_map(const struct gda_ipc_handle *ipc, char **start);
void gpu_unmap(const struct gda_ipc_handle *ipc, char *start);

/* queue.c */
gda_status gpu_queue_open(bool shares_process, bool mixes_graphs, struct gda_queue **queue);
gda_status gpu_queue_launch(struct gda_queue *queue, unsigned kernel, unsigned blocks,
                            unsigned lanes, const void *args, void *given);
void *gpu_queue_stream(const struct gda_queue *queue, void *stream);
void *gpu_queue_capture(struct gda_queue *queue, void *stream);
gda_status gpu_queue_drain(struct gda_queue *queue);
gda_status gpu_queue_sync(struct gda_queue *queue, void *stream);
void gpu_queue_close(struct gda_queue *queue);

#define GPU_MAX_DEVICES 128

/* cuda.c and vmm.c, or hip.c: where the two differ by more than a name. */
bool gpu_thread_has_device(void);
gda_status gpu_query_more(int device, const gpu_properties *properties, gda_gpu_info *info);
gda_status gpu_alloc_coherent(void **base, size_t bytes);
gda_status gpu_adopt_window(const void *pointer, bool for_nics);
/* The SMs that this thread's kernels can have. */
gda_status gpu_processors(int device, int *processors);
/* The device that holds the memory, GPU_PINNED for host memory that kernels reach, or GPU_NONE. */
enum {
    GPU_PINNED = -1,
    GPU_NONE = -2,
};
int gpu_device_of(const void *pointer);
/* Whether the program has let this device use that memory of another. */
bool gpu_reaches_peer(const void *pointer);
gda_status gpu_allocation_of(const void *pointer, char **base, size_t *bytes);
gda_status gpu_identify(const void *pointer, struct gda_allocation *allocation);
bool gpu_is_remappable(const void *pointer);
/* The pool of memory from cudaMallocAsync, or NULL. */
void *gpu_pool_of(const void *pointer);
/* Whether kernels reach all of the process's memory. */
bool gpu_shares_page_tables(void);
gda_status gpu_export_dmabuf(const char *base, size_t bytes, bool by_pcie, int *fd,
                             uint64_t *offset);
bool gpu_orders_nic_writes(void);
/* Memory from the virtual memory calls has no IPC handle, and is shared as descriptors. */
bool gpu_is_vmm(const void *pointer);
gda_status gpu_reserve(size_t bytes, char **start);
gda_status gpu_grant(char *start, size_t bytes, int device);
void gpu_unreserve(char *start, size_t bytes);

/* Never reused, unlike a stream's address. 0 where it cannot be told. */
uint64_t gpu_stream_id(gpu_stream stream);
/* In the remote memory-sync domain, a kernel's fences do not wait for compute kernels' writes. */
bool gpu_has_sync_domains(void);
/* Whether the kernels that were loaded have a gda_arch_await_stream that waits. */
bool gpu_can_launch_early(void);

struct gpu_launch {
    unsigned kernel, blocks, lanes;
    const void *args;
    gpu_stream stream;
    bool remote_domain, early;
};
gda_status gpu_launch(const struct gpu_launch *launch);

const char *gpu_objects_to_link(const char *bus_id, bool however_slow);

/* nvml.c: what can be told of a GPU that is hidden from this process. HIP has only the first. */
bool gpu_hidden_has_atomics(const char *bus_id);
bool gpu_hidden_is_on_other_node(const char *bus_id);

/* CUDA only. */
gda_status gpu_alloc_own(size_t bytes, struct gda_block *block);
void gpu_free_own(const struct gda_block *block);
gda_status gpu_open_to_peers(const struct gda_block *block);
bool gpu_can_discard(void);
void gpu_discard(char *start, size_t bytes);
gda_status gpu_restore(const struct gda_block *block);
gda_status gpu_graph_on_free(void *graph, void (*freed)(void *), void *argument);
bool gpu_graph_allocates(void *graph, const char *start, size_t bytes);
gda_status gpu_export_piece(const struct gda_block *block, const struct gda_ipc_handle *ipc,
                            struct gda_piece *piece, int *fd);
gda_status gpu_map_piece(char *start, struct gda_piece piece, int fd);
gda_status gpu_context_find(void **context);
void gpu_context_push(void *context);
void gpu_context_pop(void);
gda_status gpu_stream_copy_rows(void *to, const void *from, size_t width, size_t rows,
                                void *stream);
gda_status gpu_stream_store(const struct gda_store *stores, unsigned count, void *stream);

struct gpu_capture {
    bool active;
    unsigned long long id;
    gpu_graph graph;
    const gpu_node *leaves; /* what the stream's next node would follow */
    size_t count;
};
gda_status gpu_capture_of(gpu_stream stream, struct gpu_capture *capture);
gda_status gpu_capture_follow(gpu_stream stream, gpu_node node);
/* Makes `node` follow `after` in place of `before`. */
gda_status gpu_graph_reparent(gpu_graph graph, gpu_node node, gpu_node before, gpu_node after);
