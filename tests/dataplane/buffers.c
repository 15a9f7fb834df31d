/* Registered buffers, memory from gda_mem_alloc, and suspending a communicator. */
#include <stdio.h>

#include "cli/bench/workload.h"
#include "tests/dataplane/stage.h"

#define PIECE ((size_t)2 << 20)
#define BYTES ((size_t)192 << 10) /* of a call */

static const struct gda_backend *backend_of(const struct rank *self)
{
    return self->comm->device.backend;
}

static gda_status settled(gda_buffer *buffer)
{
    gda_status status;

    while ((status = gda_buffer_status(buffer)) == GDA_PENDING)
        ranks_sleep(200);
    return status;
}

static gda_buffer *register_mapped(struct rank *self, char *base, size_t bytes)
{
    gda_buffer *buffer = NULL;

    MUST(gda_buffer_register(self->comm, base, bytes, &buffer));
    MUST(settled(buffer));
    return buffer;
}

static char *shareable(const struct rank *self, size_t bytes)
{
    void *base = NULL;

    MUST(gda_mem_alloc(gda_comm_gpu(self->comm), bytes, &base));
    return base;
}

static struct workload sum_at(char *start, uint64_t seed)
{
    return (struct workload){GDA_FUNC_ALL_REDUCE, GDA_INT32, GDA_SUM, 0,
                             BYTES / 4,           seed,      start,   .recv = start};
}

static void *capture_sum(struct rank *self, char *start)
{
    struct workload work = sum_at(start, 0);
    void *graph = NULL;

    MUST(backend_of(self)->graph_begin(self->stream));
    MUST(workload_launch(self->comm, &work, GDA_SUM, self->stream));
    MUST(backend_of(self)->graph_end(self->stream, &graph));
    return graph;
}

/* One checked all-reduce, from the graph unless that is NULL. The barriers keep one thread's
 * allocating and freeing apart from another's kernel. */
static void sum(struct rank *self, char *start, void *graph)
{
    static _Thread_local uint64_t seed;
    struct workload work = sum_at(start, ++seed);
    uint64_t wrong = 0;

    MUST(workload_fill(self->comm, &work));
    ranks_barrier();
    MUST(graph ? backend_of(self)->graph_launch(graph, self->stream)
               : workload_launch(self->comm, &work, GDA_SUM, self->stream));
    MUST(gda_comm_sync(self->comm, self->stream));
    ranks_barrier();
    MUST(workload_check(self->comm, &work, &wrong));
    CHECK(wrong == 0);
}

/* Makes an all-reduce, and tells whether its kernel was given a registered buffer. */
static bool is_zero_copy(struct rank *self, char *start)
{
    struct gda_buffers *buffers = &self->comm->buffers;
    bool launched = false;

    pthread_mutex_lock(&buffers->lock);
    for (gda_buffer *one = LIST_FIRST(&buffers->all); one; one = LIST_NEXT(one, entry))
        one->launched = false;
    pthread_mutex_unlock(&buffers->lock);
    sum(self, start, NULL);
    pthread_mutex_lock(&buffers->lock);
    for (gda_buffer *one = LIST_FIRST(&buffers->all); one; one = LIST_NEXT(one, entry))
        launched |= one->launched;
    pthread_mutex_unlock(&buffers->lock);
    return launched;
}

/* Of other ranks' buffers. The importer has answered all that it was asked. */
static bool maps_nothing(const struct rank *self)
{
    ranks_barrier();
    bool empty = LIST_EMPTY(&self->comm->buffers.importer.imports);
    ranks_barrier();
    return empty;
}

static gda_status launch_ring(struct rank *self, char *start)
{
    int next = (self->rank + 1) % self->size, last = (self->rank + self->size - 1) % self->size;
    gda_transfer both[] = {{start, BYTES / 4, GDA_INT32, next, false},
                           {start + BYTES, BYTES / 4, GDA_INT32, last, true}};

    return gda_send_recv(both, 2, NULL, self->comm, self->stream);
}

/* One checked send to the next rank, from the graph unless that is NULL. */
static void pass_on(struct rank *self, char *start, void *graph)
{
    static _Thread_local int32_t round;
    int32_t word = 100 * ++round + self->rank;

    ranks_copy(self, start + BYTES - 4, &word, 4);
    ranks_barrier();
    MUST(graph ? backend_of(self)->graph_launch(graph, self->stream) : launch_ring(self, start));
    MUST(gda_comm_sync(self->comm, self->stream));
    ranks_barrier();
    ranks_copy(self, &word, start + 2 * BYTES - 4, 4);
    CHECK(word == 100 * round + (self->rank + self->size - 1) % self->size);
}

static void register_in_turn(struct rank *self)
{
    char *base = shareable(self, PIECE), *start = base + 4096 + 16 * (size_t)self->rank;
    gda_buffer *buffer = NULL;

    for (int rank = 0; rank < self->size; rank++) {
        if (rank == self->rank)
            buffer = register_mapped(self, start, 2 * BYTES);
        CHECK(is_zero_copy(self, start) == (self->rank <= rank));
    }
    CHECK(!is_zero_copy(self, start - 4) && !is_zero_copy(self, start + BYTES + 4));
    CHECK(maps_nothing(self) == !as_processes);
    pass_on(self, start, NULL);
    MUST(gda_buffer_deregister(buffer));
    CHECK(maps_nothing(self) && !is_zero_copy(self, start));

    /* Calls go on while the peers map it, and the communicator ends the registration. */
    MUST(gda_buffer_register(self->comm, base, PIECE, &buffer));
    for (int i = 0; i < 4; i++)
        sum(self, start, NULL);
    MUST(gda_job_leave(self->comm));
    self->comm = NULL;
    MUST(gda_mem_free(base));
}

static void a_rank_registers_alone(void)
{
    ranks_run((struct world){3, .body = register_in_turn});
}

/* Host memory comes from mmap, and a GPU's from cudaMalloc. */
static char *ordinary(const struct rank *self, struct gda_block *block)
{
    MUST(backend_of(self)->alloc(PIECE, block));
    return block->base;
}

static void register_ordinary(struct rank *self)
{
    struct gda_block block;
    char *base = ordinary(self, &block);
    gda_buffer *buffer = NULL, *empty = NULL;

    MUST(gda_buffer_register(self->comm, base + 256, BYTES, &buffer));
    if (!on_gpu && as_processes)
        CHECK_FAILS(settled(buffer), GDA_ERR_UNSUPPORTED, "get it from gda_mem_alloc");
    else
        CHECK(settled(buffer) == GDA_OK && is_zero_copy(self, base + 256));
    sum(self, base + 256, NULL);
    MUST(gda_buffer_deregister(buffer));
    CHECK(maps_nothing(self));

    CHECK_FAILS(gda_buffer_register(self->comm, NULL, 8, &empty), GDA_ERR_INVALID, "8 bytes");
    CHECK_FAILS(gda_buffer_register(self->comm, base, SIZE_MAX, &empty), GDA_ERR_INVALID, "cannot");
    if (on_gpu)
        CHECK_FAILS(gda_buffer_register(self->comm, base, PIECE + 1, &empty), GDA_ERR_INVALID,
                    "run past");
    CHECK_FAILS(gda_mem_free(base), GDA_ERR_INVALID, "not from gda_mem_alloc");
    CHECK(empty == NULL);
    MUST(gda_buffer_register(self->comm, NULL, 0, &empty));
    MUST(gda_buffer_deregister(empty));
    backend_of(self)->free(&block);
}

static void ordinary_memory_is_mapped_or_says_why_not(void)
{
    ranks_run((struct world){2, .body = register_ordinary});
}

/* Nothing promises the same address again, but it is usual, and a test of the rest otherwise. */
static void reuse_address(struct rank *self)
{
    char *base = shareable(self, PIECE);
    gda_buffer *buffer = register_mapped(self, base, PIECE);

    for (int round = 0; round < 3; round++) {
        sum(self, base, NULL);
        for (int rank = 0; rank < self->size; rank++, ranks_barrier()) {
            if (rank != self->rank)
                continue;
            MUST(gda_mem_free(base));
            base = shareable(self, PIECE);
        }
        sum(self, base, NULL);
        MUST(settled(buffer));
    }
    MUST(gda_buffer_deregister(buffer));
    CHECK(maps_nothing(self));
    MUST(gda_mem_free(base));
}

static void a_reused_address_gives_no_stale_data(void)
{
    ranks_run((struct world){2, .body = reuse_address});
}

/* Rank 1 waits in a collective for rank 0, which first has it map each kind of memory, and unmap
 * the first. CUDA closes another process's cudaMalloc memory only once no kernel runs. */
static void register_under_a_wait(struct rank *self)
{
    struct gda_block block;
    char *kinds[] = {shareable(self, PIECE), ordinary(self, &block)};

    ranks_barrier();
    if (self->rank == 0)
        ranks_sleep(50000);
    if (self->rank == 0)
        CHECK(gda_buffer_deregister(register_mapped(self, kinds[0], PIECE)) == GDA_OK);
    gda_buffer *second = self->rank == 0 && on_gpu ? register_mapped(self, kinds[1], PIECE) : NULL;
    MUST(gda_comm_barrier(self->comm, self->stream));
    MUST(gda_comm_sync(self->comm, self->stream));
    MUST(gda_buffer_deregister(second));
    ranks_barrier();
    MUST(gda_mem_free(kinds[0]));
    backend_of(self)->free(&block);
}

static void a_peer_maps_while_its_kernel_waits(void)
{
    ranks_run((struct world){2, .body = register_under_a_wait});
}

static void deregister_after_abort(struct rank *self)
{
    char *base = shareable(self, PIECE);
    gda_buffer *buffer = register_mapped(self, base, PIECE);

    sum(self, base, NULL);
    gda_comm_abort(self->comm, "planted");
    CHECK_FAILS(gda_buffer_deregister(buffer), GDA_ERR_ABORTED, "may still map");
    MUST(gda_mem_free(base));
}

static void a_failed_communicator_keeps_its_mappings(void)
{
    ranks_run((struct world){2, deregister_after_abort, .fails = true});
}

/* Three pieces in one range, as in PyTorch's expandable segments. */
static const struct gda_ipc_handle segment = {.span = 3 * PIECE, .pieces = 3};

static void fill_piece(const struct rank *self, char *piece)
{
    MUST(backend_of(self)->restore(&(struct gda_block){piece, PIECE, -1}));
}

static char *make_segment(const struct rank *self)
{
    char *base = NULL;

    MUST(backend_of(self)->map(&segment, &base));
    for (size_t at = 0; at < segment.span; at += PIECE)
        fill_piece(self, base + at);
    return base;
}

static void remap_piece(const struct rank *self, char *piece)
{
    backend_of(self)->discard(piece, PIECE);
    fill_piece(self, piece);
}

static void remap_under_registration(struct rank *self)
{
    char *base = make_segment(self), *across = base + PIECE - BYTES / 2;
    gda_buffer *buffer = register_mapped(self, base + 512, segment.span - 512);

    CHECK(is_zero_copy(self, across));
    remap_piece(self, base + PIECE);
    CHECK(is_zero_copy(self, base + 512));
    sum(self, across, NULL);
    MUST(settled(buffer));
    CHECK(is_zero_copy(self, across));

    remap_piece(self, base);
    backend_of(self)->discard(base + 2 * PIECE, PIECE);
    sum(self, across, NULL);
    CHECK_FAILS(settled(buffer), GDA_ERR_INVALID, "has no memory at");
    fill_piece(self, base + 2 * PIECE);
    sum(self, across, NULL);
    MUST(settled(buffer));
    sum(self, across + PIECE, NULL);
    MUST(gda_buffer_deregister(buffer));
    CHECK(maps_nothing(self));
    backend_of(self)->unmap(&segment, base);
}

static void pieces_may_be_remapped(void)
{
    ranks_run((struct world){2, .body = remap_under_registration});
}

static void replay_registered(struct rank *self)
{
    char *base = make_segment(self), *other = shareable(self, PIECE);
    gda_buffer *buffer = NULL;

    MUST(gda_buffer_register(self->comm, base, segment.span, &buffer));
    void *graph = capture_sum(self, base), *ring = NULL;
    MUST(backend_of(self)->graph_begin(self->stream));
    MUST(launch_ring(self, base));
    MUST(backend_of(self)->graph_end(self->stream, &ring));
    sum(self, base, graph);
    MUST(settled(buffer));
    sum(self, base, graph);
    pass_on(self, base, ring);
    MUST(gda_buffer_deregister(buffer));
    remap_piece(self, base);
    sum(self, base, graph);
    buffer = register_mapped(self, other, PIECE); /* in the same slot of the table */
    sum(self, base, graph);
    pass_on(self, base, ring);
    MUST(gda_buffer_deregister(buffer));
    backend_of(self)->graph_free(ring);
    backend_of(self)->graph_free(graph);
    backend_of(self)->unmap(&segment, base);
    MUST(gda_mem_free(other));
}

static void a_graph_outlives_a_registration(void)
{
    ranks_run((struct world){2, .body = replay_registered});
}

/* Waits until the exporter has nothing to do, and counts the buffers that are mapped. */
static int count_mapped(struct rank *self)
{
    struct gda_buffers *buffers = &self->comm->buffers;
    int count = 0;

    pthread_mutex_lock(&buffers->lock);
    while (buffers->busy || !TAILQ_EMPTY(&buffers->queue))
        pthread_cond_wait(&buffers->changed, &buffers->lock);
    for (gda_buffer *one = LIST_FIRST(&buffers->all); one; one = LIST_NEXT(one, entry))
        count += one->state == GDA_BUFFER_MAPPED;
    pthread_mutex_unlock(&buffers->lock);
    return count;
}

static void capture_unregistered(struct rank *self)
{
    gda_graph_register *setting = &self->comm->boot.options.graph_register;
    char *base = make_segment(self);
    void *graphs[2] = {capture_sum(self, base), NULL};

    CHECK(count_mapped(self) == !as_processes);
    remap_piece(self, base);
    sum(self, base, graphs[0]);
    backend_of(self)->graph_free(graphs[0]);
    CHECK(count_mapped(self) == !as_processes);

    *setting = GDA_GRAPH_REGISTER_OFF;
    backend_of(self)->graph_free(capture_sum(self, base));
    CHECK(self->comm->buffers.made == !as_processes);

    *setting = GDA_GRAPH_REGISTER_ON;
    for (size_t i = 0; i < 2; i++)
        graphs[i] = capture_sum(self, base + i * BYTES);
    CHECK(count_mapped(self) == 1 && !is_zero_copy(self, base));
    sum(self, base, graphs[0]);
    backend_of(self)->graph_free(graphs[0]);
    sum(self, base + BYTES, graphs[1]);
    backend_of(self)->graph_free(graphs[1]);
    while (count_mapped(self) != !as_processes)
        ranks_sleep(200);
    graphs[1] = capture_sum(self, base);

    const struct gda_backend *backend = backend_of(self);
    MUST(gda_job_leave(self->comm));
    self->comm = NULL;
    backend->graph_free(graphs[1]);
    backend->unmap(&segment, base);
}

/* Unlike virtual memory, this has a setting for NICs that a capture must leave alone. */
static void capture_ordinary(struct rank *self)
{
    struct gda_block block;
    char *base = ordinary(self, &block);

    ranks_barrier();
    void *graph = capture_sum(self, base);
    CHECK(count_mapped(self) == !as_processes);
    sum(self, base, graph);
    backend_of(self)->graph_free(graph);
    backend_of(self)->free(&block);
}

static void a_capture_registers_what_is_safe(void)
{
    ranks_run((struct world){2, .body = capture_ordinary});
    ranks_run((struct world){2, .body = capture_unregistered});
}

static void suspend_and_resume(struct rank *self)
{
    struct gda_block block;
    char *base = ordinary(self, &block), *words = (char *)self->comm->rma.handle.control;
    gda_memory_use use = {.struct_size = sizeof use};
    struct gda_allocation allocation;

    self->comm->boot.options.graph_register = GDA_GRAPH_REGISTER_OFF;
    void *graph = on_gpu ? capture_sum(self, base) : NULL;
    CHECK_FAILS(gda_comm_resume(self->comm), GDA_ERR_INVALID, "not suspended");
    for (int round = 0; round < 2; round++) {
        sum(self, base, graph);
        MUST(gda_comm_suspend(self->comm));
        MUST(gda_comm_memory(self->comm, &use));
        CHECK(use.suspended && use.total < 64 << 20 && use.suspendable == (on_gpu ? use.total : 0));
        CHECK(!on_gpu || backend_of(self)->identify(words, &allocation) != GDA_OK);
        CHECK_FAILS(gda_comm_barrier(self->comm, self->stream), GDA_ERR_INVALID, "is suspended");
        MUST(gda_comm_resume(self->comm));
        sum(self, base, NULL);
    }
    if (graph)
        backend_of(self)->graph_free(graph);
    backend_of(self)->free(&block);
    MUST(gda_comm_suspend(self->comm));
}

static void a_suspended_communicator_resumes(void)
{
    ranks_run((struct world){3, .body = suspend_and_resume});
}

static void ranges_match_a_scan(void)
{
    static char space[512];
    struct span {
        size_t at, bytes; /* no bytes: not in the index */
    } spans[48] = {0};
    struct gda_ranges ranges = {0};
    unsigned seed = 1, wrong = 0;

    for (int step = 0; step < 5000; step++) {
        struct span *span = &spans[rand_r(&seed) % 48];
        gda_ranges_remove(&ranges, span);
        *span = (struct span){(size_t)rand_r(&seed) % 400, (size_t)rand_r(&seed) % 8 * 4};
        if (span->bytes)
            wrong += gda_ranges_add(&ranges, space + span->at, span->bytes, span) != GDA_OK;
        size_t at = (size_t)rand_r(&seed) % 450, end = at + 1 + (size_t)rand_r(&seed) % 16;
        const struct span *found = gda_ranges_find(&ranges, space + at, end - at);
        bool held = false;
        for (span = spans; span < spans + 48; span++)
            held |= span->at <= at && end <= span->at + span->bytes;
        wrong += found ? found->at > at || end > found->at + found->bytes : held;
    }
    for (size_t i = 0; i < 48; i++)
        gda_ranges_remove(&ranges, &spans[i]);
    CU_ASSERT(wrong == 0 && !ranges.sorted);
}

int main(int argc, char **argv)
{
    static const struct test gpu_tests[] = {
        TEST(a_rank_registers_alone),
        TEST(ordinary_memory_is_mapped_or_says_why_not),
        TEST(a_reused_address_gives_no_stale_data),
        TEST(a_peer_maps_while_its_kernel_waits),
        TEST(a_failed_communicator_keeps_its_mappings),
        TEST(a_suspended_communicator_resumes),
        TEST(pieces_may_be_remapped),
        TEST(a_graph_outlives_a_registration),
        TEST(a_capture_registers_what_is_safe),
    };
    static const struct test host_tests[] = {
        TEST(a_rank_registers_alone),
        TEST(ordinary_memory_is_mapped_or_says_why_not),
        TEST(a_reused_address_gives_no_stale_data),
        TEST(a_peer_maps_while_its_kernel_waits),
        TEST(a_failed_communicator_keeps_its_mappings),
        TEST(a_suspended_communicator_resumes),
        TEST(ranges_match_a_scan),
    };
    ranks_choose(&argc, &argv);
    return on_gpu ? SUITE_RUN(argc, argv, gpu_tests) : SUITE_RUN(argc, argv, host_tests);
}
