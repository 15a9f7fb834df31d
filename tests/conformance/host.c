/* The host's one-sided calls. */
#include <pthread.h>

#include "tests/conformance/conformance.h"

#define AREA (UINT64_C(3) << 20)

enum {
    DATA,
    CREDIT,
};

static gda_host_channel channel_to(const struct rank *self, int step, unsigned index)
{
    return (gda_host_channel){self->comm, (self->rank + self->size + step) % self->size,
                              index % self->comm->boot.channels};
}

static void give(gda_host_channel to, gda_host_channel from)
{
    MUST(gda_host_signal(to, (gda_increment){CREDIT, 1}, NULL));
    MUST(gda_host_wait(from, (gda_condition){CREDIT, true, 1}, GDA_DEFAULT_TIMEOUT));
}

static void send_to_next(gda_host_channel next, unsigned way, gda_host_place to,
                         gda_host_place from, uint64_t bytes)
{
    gda_increment one = {DATA, 1};
    gda_request request;
    gda_status status;
    gda_entry entries[] = {
        {to.offset + bytes / 2, from.offset + bytes / 2, bytes - bytes / 2},
        {to.offset, from.offset, bytes / 2},
        {0, 0, UINT64_MAX}, /* not in the run that is sent */
    };

    if (way == 0) {
        MUST(gda_host_put_signal(next, to, from, bytes, one, &(gda_call){0, &request}));
        while ((status = gda_host_request_test(next, &request)) == GDA_PENDING)
            ranks_sleep(20);
        MUST(status);
    } else if (way == 1) {
        MUST(gda_host_put(next, to, from, bytes, &(gda_call){GDA_DEFER, &request}));
        MUST(gda_host_request_wait(next, &request, GDA_DEFAULT_TIMEOUT));
        conformance_fill(from.window, from.offset, bytes, 0);
        MUST(gda_host_signal(next, one, &(gda_call){GDA_RING, NULL}));
    } else if (way == 2) {
        MUST(gda_host_put(next, to, (gda_host_place){from.window, 2 * AREA}, bytes, NULL));
        MUST(gda_host_fence(next));
        MUST(gda_host_put_signal(next, to, from, bytes, one, &(gda_call){GDA_DEFER, NULL}));
    } else if (way == 3) {
        MUST(gda_host_put_list(next, (gda_host_list){to.window, from.window, entries, 2}, one,
                               NULL));
    } else {
        MUST(gda_host_signal(next, one, NULL)); /* it fetches them itself */
        return;
    }
    MUST(gda_host_flush(next));
    conformance_fill(from.window, from.offset, bytes, 0);
}

static void pass_around(struct rank *self)
{
    static const uint64_t sizes[] = {0, 8, 1025, 70001, AREA - 77};
    gda_window *windows[] = {conformance_window(self->comm, 3 * AREA, 0),
                             conformance_window(self->comm, 3 * AREA, GDA_WINDOW_HOST)};

    for (unsigned round = 0; round < 25; round++) {
        gda_host_channel next = channel_to(self, 1, round), previous = channel_to(self, -1, round);
        uint64_t bytes = sizes[round / 5];
        gda_host_place from = {windows[round % 3 == 1], round % 7};
        gda_host_place to = {windows[round % 4 == 2], AREA + 8 + round % 3};

        conformance_fill(from.window, from.offset, bytes, 1 + round + self->rank);
        conformance_fill(to.window, to.offset - 8, bytes + 16, 0);
        give(previous, next);
        send_to_next(next, round % 5, to, from, bytes);
        MUST(gda_host_wait(previous, (gda_condition){DATA, true, 1}, GDA_DEFAULT_TIMEOUT));
        if (round % 5 == 4) {
            MUST(gda_host_get(previous, to, from, bytes, NULL));
            MUST(gda_host_flush(previous));
        }
        CHECK(conformance_holds(to.window, to.offset, bytes, 1 + round + previous.peer));
        CHECK(!conformance_word(to.window, to.offset - 8));
        CHECK(!conformance_word(to.window, to.offset + bytes));
        give(previous, next);
    }
}

static void the_host_moves_bytes_in_every_way(void)
{
    conformance_run((struct world){3, .body = pass_around});
}

/* The target makes no call at all, and the origin none after its first. */
static void leave_to_the_engine(struct rank *self)
{
    gda_window *window = conformance_window(self->comm, 4096, 0);
    gda_host_channel other = channel_to(self, 1, 0);

    conformance_fill(window, 0, 2048, 1 + self->rank);
    ranks_barrier();
    if (self->rank == 0) {
        MUST(gda_host_get(other, (gda_host_place){window, 2048}, (gda_host_place){window, 0}, 2048,
                          NULL));
        MUST(gda_host_flush(other));
        CHECK(conformance_holds(window, 2048, 2048, 2));
        MUST(gda_host_put(other, (gda_host_place){window, 2048}, (gda_host_place){window, 0}, 2048,
                          NULL));
    }
    /* Freeing another window waits for all that is in flight. */
    MUST(gda_window_free(conformance_window(self->comm, 0, 0)));
    CHECK(conformance_holds(window, 2048, 2048, 2 - self->rank));
}

static void a_target_need_not_take_part(void)
{
    conformance_run((struct world){2, .body = leave_to_the_engine});
}

/* A kernel's first launch on a stream must not come while another rank's is waiting. */
static void warm_up(struct rank *self)
{
    MUST(gda_host_signal(channel_to(self, 0, 0), (gda_increment){CREDIT, 0}, NULL));
    MUST(gda_host_flush(channel_to(self, 0, 0)));
    ranks_barrier();
}

/* Only the stream orders these calls: what a rank passes on has arrived, and is then overwritten.
 */
static void pass_on_a_stream(struct rank *self)
{
    static const uint64_t sizes[] = {0, 8, 65, 70001};
    gda_window *window = conformance_window(self->comm, UINT64_C(3) << 17, 0);
    gda_host_place own = {window, 0}, first = {window, 1 << 17}, second = {window, 2 << 17};
    gda_host_channel next = channel_to(self, 1, 1), previous = channel_to(self, -1, 1);
    void *stream = self->stream;

    MUST(gda_stream_signal(channel_to(self, 0, 0), gda_by(CREDIT, 0), stream));
    for (unsigned round = 0; round < sizeof sizes / sizeof *sizes; round++) {
        uint64_t bytes = sizes[round];
        conformance_fill(window, 0, bytes, 1 + round + self->rank);
        MUST(gda_comm_sync(self->comm, stream));
        ranks_barrier();
        MUST(gda_stream_put_signal(next, first, own, bytes, gda_by(DATA, 1), stream));
        MUST(gda_stream_wait(previous, gda_next(DATA, 1), stream));
        MUST(gda_stream_put(next, second, first, bytes, stream));
        MUST(gda_stream_get(next, first, own, bytes, stream));
        MUST(gda_stream_signal(next, gda_by(DATA, 1), stream));
        MUST(gda_stream_wait(previous, gda_until(DATA, 2 * round + 2), stream));
        MUST(gda_stream_wait(previous, gda_next(DATA, 1), stream));
        MUST(gda_comm_sync(self->comm, stream));
        CHECK(conformance_holds(window, second.offset, bytes,
                                1 + round + channel_to(self, -2, 0).peer));
        CHECK(conformance_holds(window, first.offset, bytes, 1 + round + next.peer));
        ranks_barrier();
    }
    CHECK_FAILS(gda_stream_put(next, second, own, 1 << 18, stream), GDA_ERR_INVALID, "not within");
    CHECK_FAILS(gda_stream_wait(next, gda_next(16, 1), stream), GDA_ERR_INVALID, "no signal 16");
}

static void a_stream_orders_its_calls(void)
{
    conformance_run((struct world){3, .body = pass_on_a_stream});
}

static void trade_on_a_stream(struct rank *self, gda_window *window)
{
    gda_host_channel other = channel_to(self, 1, 0);

    MUST(gda_stream_put_signal(other, (gda_host_place){window, 4096}, (gda_host_place){window, 0},
                               4096, gda_by(DATA, 1), self->stream));
    MUST(gda_stream_wait(other, gda_next(DATA, 1), self->stream));
}

/* The first round connects. A GPU then replays a graph, which host memory does not have. */
static void replay(struct rank *self)
{
    const struct gda_backend *backend = self->comm->device.backend;
    gda_window *window = conformance_window(self->comm, 8192, 0);
    void *graph = NULL;

    for (unsigned round = 0; round < 4; round++) {
        conformance_fill(window, 0, 4096, 1 + 2 * round + self->rank);
        if (on_gpu && round == 1) {
            MUST(backend->graph_begin(self->stream));
            trade_on_a_stream(self, window);
            MUST(backend->graph_end(self->stream, &graph));
        }
        ranks_barrier();
        if (graph)
            MUST(backend->graph_launch(graph, self->stream));
        else
            trade_on_a_stream(self, window);
        MUST(gda_comm_sync(self->comm, self->stream));
        CHECK(conformance_holds(window, 4096, 4096, 2 + 2 * round - self->rank));
        ranks_barrier();
    }
    if (graph)
        backend->graph_free(graph);
}

static void a_streams_calls_can_be_replayed(void)
{
    conformance_run((struct world){2, .body = replay});
}

static void wait_in_vain(struct rank *self)
{
    ranks_set_timeout(self, 20000000);
    ranks_barrier();
    if (self->rank == 0) {
        gda_status status =
            gda_stream_wait(channel_to(self, 1, 0), gda_next(DATA, 1), self->stream);
        CHECK(status == (on_gpu ? GDA_OK : GDA_ERR_TIMEOUT));
        CHECK_FAILS(gda_comm_sync(self->comm, self->stream), GDA_ERR_TIMEOUT,
                    "on a stream: rank 0 gave up waiting for rank 1");
    }
    ranks_barrier();
}

static void an_expired_wait_on_a_stream_fails_the_communicator(void)
{
    conformance_run((struct world){2, .body = wait_in_vain, .fails = true});
}

static void write_through_a_pointer(struct rank *self)
{
    gda_window *window = conformance_window(self->comm, 64 * (size_t)(self->rank + 1), 0);
    gda_host_channel other = channel_to(self, 1, 0);
    gda_host_place last = {window, 64 * (uint64_t)other.peer + 56};
    uint64_t word = 1 + (uint64_t)self->rank;
    bool mapped = gda_comm_path(self->comm, other.peer) == GDA_PATH_MAPPED;

    CHECK(!gda_host_peer_pointer(other, last, 9) && strstr(gda_last_error(), "not within"));
    void *theirs = gda_host_peer_pointer(other, last, 8);
    CHECK(mapped ? theirs != NULL : !theirs && strstr(gda_last_error(), "not mapped"));
    if (theirs)
        ranks_copy(self, theirs, &word, sizeof word);
    ranks_barrier();
    CHECK(conformance_word(window, 64 * (uint64_t)self->rank + 56) == (mapped ? 3 - word : 0));
}

static void the_host_gets_a_mapped_peers_pointer(void)
{
    conformance_run((struct world){2, .body = write_through_a_pointer});
}

struct streamer {
    gda_host_channel channel;
    gda_host_place start;
    uint64_t stop;
};

static void *stream(void *argument)
{
    struct streamer *self = argument;

    for (unsigned i = 1; !__atomic_load_n(&self->stop, __ATOMIC_RELAXED); i++) {
        MUST(gda_host_put(self->channel, (gda_host_place){self->start.window, 8}, self->start, 8,
                          NULL));
        MUST(i % 64 ? gda_host_fence(self->channel) : gda_host_flush(self->channel));
    }
    return NULL;
}

static void free_beside_a_stream(struct rank *self)
{
    struct streamer streamer = {
        channel_to(self, 1, 0), {conformance_window(self->comm, 16, GDA_WINDOW_HOST), 0}, 0};
    gda_window *other = conformance_window(self->comm, 0, GDA_WINDOW_HOST);
    pthread_t thread;

    warm_up(self);
    if (pthread_create(&thread, NULL, stream, &streamer) != 0)
        abort();
    ranks_sleep(2000);
    CHECK(gda_window_free(other) == GDA_OK);
    __atomic_store_n(&streamer.stop, 1, __ATOMIC_RELAXED);
    pthread_join(thread, NULL);
}

static void a_window_is_freed_while_another_is_busy(void)
{
    conformance_run((struct world){2, .body = free_beside_a_stream});
}

/* On a GPU, both registrations rest on the first one's pin. */
static void register_twice(struct rank *self)
{
    gda_window_options options = {sizeof options, calloc(1, 8192), 8192, GDA_WINDOW_HOST};
    gda_host_channel own = channel_to(self, 0, 0);
    gda_window *first = NULL, *second = NULL;

    MUST(gda_window_create(self->comm, &options, &first));
    MUST(gda_window_create(self->comm, &options, &second));
    MUST(gda_window_free(first));
    MUST(self->comm->device.backend->check(options.base, options.bytes, GDA_AS_BUFFER));
    conformance_fill(second, 0, 4096, 1);
    MUST(
        gda_host_put(own, (gda_host_place){second, 4096}, (gda_host_place){second, 0}, 4096, NULL));
    MUST(gda_host_flush(own));
    CHECK(conformance_holds(second, 4096, 4096, 1));
    MUST(gda_window_free(second));
    free(options.base);
}

static void memory_may_be_in_two_windows(void)
{
    conformance_run((struct world){1, .body = register_twice});
}

#define ADDERS 3
#define ADDS (on_gpu ? 20 : 300)

struct adder {
    gda_host_channel root;
    gda_host_place word;
    pthread_t thread;
};

static void *add(void *argument)
{
    const struct adder *adder = argument;
    static const int64_t values[] = {0, -5, INT64_MAX, INT64_MAX, INT64_MIN, INT64_MIN};

    for (int i = 0; i < 6 * ADDS; i++)
        MUST(gda_host_accumulate(adder->root, adder->word, values[i % 6], NULL));
    MUST(gda_host_signal(adder->root, (gda_increment){DATA, 1}, NULL));
    return NULL;
}

static void add_from_threads(struct rank *self)
{
    gda_window *window = conformance_window(self->comm, 64, GDA_WINDOW_ACCUMULATE);
    struct adder adders[ADDERS];

    warm_up(self);
    for (unsigned i = 0; i < ADDERS; i++) {
        adders[i] = (struct adder){channel_to(self, -self->rank, i), .word = {window, 8}};
        if (pthread_create(&adders[i].thread, NULL, add, &adders[i]) != 0)
            abort();
    }
    for (unsigned i = 0; i < ADDERS; i++)
        pthread_join(adders[i].thread, NULL);
    for (int rank = 0; self->rank == 0 && rank < self->size; rank++)
        for (unsigned i = 0; i < ADDERS; i++)
            MUST(gda_host_wait(channel_to(self, rank, i), (gda_condition){DATA, true, 1}, 0));
    CHECK((int64_t)conformance_word(window, 8) ==
          (self->rank ? 0 : -7 * ADDS * ADDERS * self->size));
}

static void threads_of_the_host_accumulate_together(void)
{
    conformance_run((struct world){3, .body = add_from_threads});
}

static void refuse(struct rank *self)
{
    gda_comm *other = conformance_parity_comm(self);
    gda_window *window = conformance_window(self->comm, 64 * (size_t)(self->rank + 1), 0);
    gda_window *sums = conformance_window(self->comm, 64, GDA_WINDOW_ACCUMULATE);
    gda_host_place start = {window, 0}, foreign = {conformance_window(other, 64, 0), 0};
    gda_host_channel next = channel_to(self, 1, 0), wide = {self->comm, 0, GDA_MAX_CHANNELS};
    gda_entry entries[] = {{0, 8, 8}, {UINT64_MAX, 0, 2}};
    gda_increment one = {DATA, 1};

    conformance_fill(window, 0, 64, 1 + self->rank);
    ranks_barrier();
#define REFUSED(call, text) CHECK_FAILS(call, GDA_ERR_INVALID, text)
    REFUSED(gda_host_put(next, start, start, 65, NULL),
            "65 bytes at offset 0 are not within rank 0's 64");
    REFUSED(gda_host_get(next, start, (gda_host_place){window, UINT64_MAX}, 2, NULL), "not within");
    REFUSED(gda_host_put(next, foreign, start, 8, NULL), "another communicator's");
    REFUSED(gda_host_put(wide, start, start, 8, NULL), "no channel 256 to rank 0");
    REFUSED(gda_host_flush((gda_host_channel){self->comm, 2, 0}), "no channel 0 to rank 2");
    REFUSED(gda_host_flush((gda_host_channel){0}), "NULL");
    REFUSED(gda_host_put(next, start, start, 8, &(gda_call){3, NULL}), "neither");
    REFUSED(gda_host_put_signal(next, start, start, 8, (gda_increment){16, 1}, NULL),
            "no signal 16");
    REFUSED(gda_host_put_list(next, (gda_host_list){window, window, entries, 2}, one, NULL),
            "entry 1: ");
    REFUSED(gda_host_accumulate(next, start, 1, NULL), "GDA_WINDOW_ACCUMULATE");
    REFUSED(gda_host_accumulate(next, (gda_host_place){sums, 4}, 1, NULL), "aligned");
    REFUSED(gda_host_accumulate(next, (gda_host_place){sums, 64}, 1, NULL), "not within");
    REFUSED(gda_host_wait(next, (gda_condition){16, false, 1}, GDA_FOREVER), "no signal 16");
    REFUSED(gda_host_message(next, entries, GDA_MAX_MESSAGE + 1), "longer than 240");
    CHECK_FAILS(gda_host_signal((gda_host_channel){other, next.peer, 0}, one, NULL),
                GDA_ERR_UNREACHABLE, "is not among this communicator's peers");
    CHECK_FAILS(gda_host_wait(next, (gda_condition){DATA, true, 1}, 2000000), GDA_ERR_TIMEOUT,
                "gave up waiting on channel 0 to rank");
    give(next, next);
    CHECK(gda_host_test(next, (gda_condition){DATA, false, 1}) == GDA_PENDING);
    CHECK(conformance_holds(window, 0, 64, 1 + self->rank));
    MUST(gda_comm_destroy(other));
}

static void the_host_is_told_what_was_wrong(void)
{
    conformance_run((struct world){2, .body = refuse});
}

static void count(struct rank *self)
{
    gda_host_place start = {conformance_window(self->comm, 4096, 0), 0}, end = {start.window, 2048};
    gda_host_channel last = channel_to(self, 1, self->comm->boot.channels - 1);
    gda_counters before = {.struct_size = sizeof before}, after = before;

    MUST(gda_comm_counters(self->comm, last.peer, last.index, &before));
    MUST(gda_host_put(last, end, start, 100, &(gda_call){GDA_DEFER, NULL}));
    MUST(gda_host_put_signal(last, end, start, 23, (gda_increment){DATA, 1}, NULL));
    MUST(gda_host_flush(last));
    MUST(gda_comm_counters(self->comm, last.peer, last.index, &after));
    bool counted = gda_comm_path(self->comm, last.peer) != GDA_PATH_MAPPED;
    CHECK(after.operations - before.operations == (counted ? 3 : 0));
    CHECK(after.bytes - before.bytes == (counted ? 123 : 0));
    CHECK((after.doorbells > before.doorbells) == counted && after.errors == 0);
    CHECK(gda_comm_counters(self->comm, last.peer, last.index + 1, &after) == GDA_ERR_INVALID);
}

static void a_channel_counts_what_it_sends(void)
{
    conformance_run((struct world){2, .body = count});
}

static void use_the_last_channel(struct rank *self)
{
    gda_host_channel other = channel_to(self, 1, GDA_MAX_CHANNELS - 1);

    give(other, other);
    CHECK(gda_host_test(channel_to(self, 1, 0), (gda_condition){CREDIT, false, 1}) == GDA_PENDING);
}

static void there_may_be_256_channels(void)
{
    conformance_run((struct world){2, use_the_last_channel, .channels = GDA_MAX_CHANNELS});
}

const struct test host_tests[] = {
    TEST(the_host_moves_bytes_in_every_way),
    TEST(a_target_need_not_take_part),
    TEST(a_stream_orders_its_calls),
    TEST(a_streams_calls_can_be_replayed),
    TEST(an_expired_wait_on_a_stream_fails_the_communicator),
    TEST(the_host_gets_a_mapped_peers_pointer),
    TEST(a_window_is_freed_while_another_is_busy),
    TEST(memory_may_be_in_two_windows),
    TEST(threads_of_the_host_accumulate_together),
    TEST(the_host_is_told_what_was_wrong),
    TEST(a_channel_counts_what_it_sends),
    TEST(there_may_be_256_channels),
    {0},
};
