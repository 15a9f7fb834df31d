/* Registered buffers, shareable memory, and suspending a communicator. <gdactl/dataplane.h>
 * includes it. docs/memory.md is the guide. */
#ifndef GDACTL_MEMORY_H
#define GDACTL_MEMORY_H

#include <gdactl/types.h>

typedef struct gda_comm gda_comm;
typedef struct gda_buffer gda_buffer;

/* Registers the caller's memory, so that collectives and sends use it with no copy. It is local,
 * waits for no peer, and may overlap other calls on the communicator. The team maps the memory in
 * the background. Until then, and if it cannot, calls on it are staged. Ranges may overlap. */
GDA_API gda_status gda_buffer_register(gda_comm *comm, void *base, size_t bytes,
                                       gda_buffer **buffer);

/* Tells whether the team has mapped a registered buffer, without waiting. Returns GDA_OK if so,
 * GDA_PENDING if not yet, and an error if calls on it stay staged. gda_last_error then says why. */
GDA_API gda_status gda_buffer_status(gda_buffer *buffer);

/* Ends a registration and frees its handle, even if the call fails. It is local, and waits for the
 * calls that this rank has launched. Returns GDA_OK only once no peer maps the memory.
 * gda_comm_destroy ends the registrations that are left. */
GDA_API gda_status gda_buffer_deregister(gda_buffer *buffer);

/* Allocates zeroed memory that other processes and GPUs can map, with no communicator. `gpu` is -1
 * for host memory. A GPU rounds `bytes` up to a multiple of 2 MiB. */
GDA_API gda_status gda_mem_alloc(int gpu, size_t bytes, void **base);
/* Frees memory from gda_mem_alloc. Like cudaFree, it waits for the GPU's kernels. NULL is fine. */
GDA_API gda_status gda_mem_free(void *base);

/* Gives a communicator's staging back to the GPU. Collective. Until gda_comm_resume, calls that
 * would run a kernel fail, and the program must run no graph or kernel that uses it. */
GDA_API gda_status gda_comm_suspend(gda_comm *comm);
/* Takes a suspended communicator's staging again. Collective. Its calls, graphs and kernels then
 * work as before. If it fails for lack of memory, it can be repeated. */
GDA_API gda_status gda_comm_resume(gda_comm *comm);

typedef struct gda_memory_use {
    size_t struct_size;   /* set by the caller */
    uint64_t total;       /* bytes of staging and of the windows that the library allocated */
    uint64_t suspendable; /* the part that gda_comm_suspend frees */
    bool suspended;
} gda_memory_use;

/* Reports the memory that a communicator holds on its device when it is not suspended. */
GDA_API gda_status gda_comm_memory(const gda_comm *comm, gda_memory_use *use);

#endif
