/*
 * The NIC's accesses to memory. The model is built without ThreadSanitizer and its threads are
 * ignored by it, since their locks would order everything against everything. Instead, each access
 * and each ordering that hardware has is announced here, from a fiber that stands for the queue.
 */
#include "tests/nic/nic.h"

/* NULL unless the program has the sanitizer. */
#define TSAN(name) __asm__("__tsan_" #name) __attribute__((weak))
extern void tsan_acquire(const void *) TSAN(acquire);
extern void tsan_release(const void *) TSAN(release);
extern void tsan_read(const void *, size_t) TSAN(read_range);
extern void tsan_write(const void *, size_t) TSAN(write_range);
extern char tsan_load8(const void *, int) TSAN(atomic8_load);
extern char tsan_add8(void *, char, int) TSAN(atomic8_fetch_add);
extern uint64_t tsan_add64(void *, uint64_t, int) TSAN(atomic64_fetch_add);
extern void tsan_ignore(void) TSAN(ignore_thread_begin);
extern void tsan_heed(void) TSAN(ignore_thread_end);
extern void *tsan_fiber(void) TSAN(get_current_fiber);
extern void *tsan_fiber_create(unsigned) TSAN(create_fiber);
extern void tsan_fiber_destroy(void *) TSAN(destroy_fiber);
extern void tsan_fiber_name(void *, const char *) TSAN(set_fiber_name);
extern void tsan_switch(void *, unsigned) TSAN(switch_to_fiber);

enum {
    FIBERS = 16,
    WITHOUT_SYNC = 1,
    RELEASED_BYTES = 64,
    WORDWISE_BYTES = 1 << 16, /* smaller writes may carry flags that a reader polls */
};

static _Thread_local struct {
    void *own, *fibers[FIBERS];
    void *queue;  /* the fiber of the queue in hand */
    bool checked; /* its peer is in this process, so that the sanitizer sees all that orders it */
} self;

/* Set-up calls release the first and acquire the second, and queues do the reverse. */
static char set_up, quiet;

/*
 * The sanitizer cannot see into another process. So, as it does for sockets, whatever comes from
 * one is taken to follow all that this process has sent.
 */
static char abroad;

#define AS_QUEUE(statement)                                                                        \
    do {                                                                                           \
        if (self.queue) {                                                                          \
            tsan_switch(self.queue, WITHOUT_SYNC);                                                 \
            statement;                                                                             \
            tsan_switch(self.own, WITHOUT_SYNC);                                                   \
        }                                                                                          \
    } while (0)

void caller_acquire(const void *address)
{
    if (tsan_acquire)
        tsan_acquire(address);
}

void caller_release(const void *address)
{
    if (tsan_release)
        tsan_release(address);
}

void dma_acquire(const void *address)
{
    AS_QUEUE(tsan_acquire(address));
}

static void dma_release(const void *address)
{
    AS_QUEUE(tsan_release(address));
}

void dma_setup_enter(void)
{
    caller_acquire(&quiet);
}

void dma_setup_leave(void)
{
    caller_release(&set_up);
}

void dma_thread_begin(void)
{
    if (tsan_fiber) {
        self.own = tsan_fiber();
        tsan_ignore();
    }
}

void dma_thread_end(void)
{
    for (int i = 0; i < FIBERS; i++)
        if (self.fibers[i])
            tsan_fiber_destroy(self.fibers[i]);
    if (self.own)
        tsan_heed();
}

void dma_queue_enter(const struct qp *qp)
{
    if (!self.own)
        return;
    void **fiber = &self.fibers[qp ? qp->serial % FIBERS : 0];
    if (!*fiber) {
        *fiber = tsan_fiber_create(0);
        tsan_fiber_name(*fiber, "NIC queue");
    }
    self.queue = *fiber;
    self.checked = qp && qp->route.to >> INDEX_BITS == nic.slot;
    dma_acquire(&set_up);
}

void dma_packet_out(void)
{
    dma_release(&abroad);
}

void dma_packet_in(void)
{
    dma_acquire(&abroad);
}

void dma_queue_leave(void)
{
    dma_release(&quiet);
    self.queue = NULL;
    self.checked = false;
}

/* Reading a word that others update atomically is no race. */
static void announce_read(const char *from, size_t bytes)
{
    if (bytes > 8)
        tsan_read(from, bytes);
    else
        while (bytes--)
            tsan_load8(from++, __ATOMIC_RELAXED);
}

void dma_note_read(const void *address, size_t bytes)
{
    if (self.checked)
        AS_QUEUE(announce_read(address, bytes));
}

bool dma_read(void *to, struct place from, size_t bytes)
{
    if (from.gpu)
        return gpu_read(from.gpu, to, from.at, bytes);
    dma_note_read(from.at, bytes);
    if (bytes == 8 && (uintptr_t)from.at % 8 == 0) {
        uint64_t word = LOAD(*(uint64_t *)from.at);
        memcpy(to, &word, 8);
    } else {
        memcpy(to, from.at, bytes);
    }
    return true;
}

static size_t step_at(const char *to, size_t bytes)
{
    return bytes >= 8 && (uintptr_t)to % 8 == 0 ? 8 : 1;
}

/* Adding zero counts as an atomic write, which the release then covers, and yet shows nothing. */
static void announce_write(char *to, size_t bytes, bool strict)
{
    if (self.checked && bytes > WORDWISE_BYTES)
        tsan_write(to, bytes);
    for (size_t at = 0; self.checked && bytes <= WORDWISE_BYTES && at < bytes;) {
        size_t step = step_at(to + at, bytes - at);
        if (step == 8)
            tsan_add64(to + at, 0, __ATOMIC_RELAXED);
        else
            tsan_add8(to + at, 0, __ATOMIC_RELAXED);
        at += step;
    }
    /* The sanitizer pairs a load with a release only if their addresses are equal. */
    for (size_t at = 0; strict && bytes <= RELEASED_BYTES && at < bytes; at++)
        if ((uintptr_t)(to + at) % 4 == 0 || at == bytes - 1)
            tsan_release(to + at);
}

bool dma_write(struct place to, const void *from, size_t bytes, bool strict)
{
    if (to.gpu)
        return gpu_write(to.gpu, to.at, from, bytes);
    AS_QUEUE(announce_write(to.at, bytes, strict));
    if (bytes > WORDWISE_BYTES) {
        memcpy(to.at, from, bytes);
        return true;
    }
    /* Aligned words never tear, and arrive in rising order. */
    for (size_t at = 0; at < bytes;) {
        uint64_t word;

        if (step_at(to.at + at, bytes - at) == 8) {
            __builtin_memcpy(&word, (const char *)from + at, 8);
            STORE(*(uint64_t *)(to.at + at), word);
            at += 8;
        } else {
            STORE(to.at[at], ((const char *)from)[at]);
            at++;
        }
    }
    return true;
}
