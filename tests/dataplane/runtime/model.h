/* A model of the CUDA and HIP runtimes, on which the GPU back ends' host code runs with no GPU. GPU
 * memory is memfds, and a launch runs the CPU's kernel to its end. It shows nothing of speed, of
 * what blocks, or of a real driver's answers. Misuse aborts.
 *
 * MODEL_GPUS has a digit for each GPU, and GPUs with the same digit have peer access. A capital
 * letter in its place claims access to all, and its mappings of other GPUs' memory lose writes.
 * GPUs with small letters reach each other by PCIe, and the letter is their NUMA node.
 *
 * MODEL_TRAIT may list more:
 *
 *   hidden        only NVML can find another GPU by its bus id
 *   mig           the GPUs are parts of one, with one bus id
 *   no-atomics    atomics between GPUs are lost, as far as the start-up trial sees
 *   grace         kernels reach all host memory, by a link with native atomics
 *   ampere        the GPUs are older than Hopper
 *   pool          memory from Malloc is a pool's, which peer access does not open
 *   green         the context has 16 SMs
 *   fabric        virtual memory exports only fabric handles
 *   gfx1100       an AMD GPU is that, and not a gfx942
 *   old-driver    the driver is for CUDA 12.2 */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "dataplane/backends/gpu/runtime.h"

#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0 : (fprintf(stderr, "model: %s: %s\n", __func__, #condition), abort()))

#define MODEL_GRANULARITY ((size_t)2 << 20)

enum model_kind {
    MODEL_NONE,
    MODEL_MALLOC,
    MODEL_IPC,
    MODEL_PIECE,
    MODEL_PINNED,
};

struct model_mapping {
    enum model_kind kind;
    char *base;
    size_t bytes;
    int fd, device;
    uint64_t id;
    unsigned flags; /* of hipExtMallocWithFlags */
};

/* devices.c */
extern _Thread_local int model_device;
bool model_has(const char *trait);
int model_count(void);
bool model_is_enabled(int device, int owner);
bool model_reaches(int device, int owner);
bool model_loses_writes(int device, int owner);

/* streams.c: whether this thread does. */
bool model_captures(void);

/* mappings.c */
/* A memfd that remembers its GPU. */
int model_create(size_t bytes, int device);
int model_owner(int fd);
/* Takes the descriptor. Maps at `mapping.base` unless that is NULL, and returns where. */
char *model_map(struct model_mapping mapping, int protection);
struct model_mapping model_find(const void *pointer);
void model_unmap(const void *base, enum model_kind kind);
