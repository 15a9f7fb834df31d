/* The trigger ring. With `measure` as its last argument, prints its rates instead. */
#include <pthread.h>
#include <sched.h>
#include <stdio.h>

#include "dataplane/engine/engine.h"
#include "dataplane/engine/pop.h"
#include "tests/engine/pusher.h"
#include "tests/support/ranks.h"

#ifndef GDA_TEST_GPU
#define pusher_launch_gpu pusher_launch_cpu
#endif

#define BATCH 512 /* as the engine's */

struct consumer {
    struct pusher_args args;
    uint64_t popped, wrong, position, nanoseconds;
};

static bool is_as_pushed(const struct gda_trigger *got, uint64_t lane, uint64_t i)
{
    uint64_t number = i + lane;
    unsigned opcode = PUSHER_OPCODE(number), slots = GDA_TRIGGER_SLOTS(opcode);
    bool has_operand = !GDA_HAS_SOURCE(opcode) || slots == 3;

    return got->opcode == opcode && got->flags == number % 3 && got->signal == i % 256 &&
           (slots == 1 || (got->to == ~GDA_LAP - number && got->bytes == number)) &&
           (!GDA_HAS_SOURCE(opcode) || got->from == ~GDA_LAP - i) &&
           (slots < 3 || (got->has_word == i % 2 && got->word == PUSHER_OPERAND(i / 2))) &&
           (!has_operand || got->operand == PUSHER_OPERAND(number));
}

/* These two take a batch from `position` on, and return its triggers. */
static unsigned dequeue(struct gda_ring ring, uint64_t *position)
{
    struct gda_popped taken;
    unsigned count = 0;
    uint64_t at = *position;

    for (unsigned slots; count < BATCH && (slots = gda_ring_pop(ring, at, &taken)); count++)
        at += slots;
    *position = at;
    return count;
}

static unsigned check(struct consumer *self, uint64_t *position, uint64_t *next)
{
    uint64_t lanes = (uint64_t)self->args.blocks * self->args.lanes;
    struct gda_popped taken = {{0}};
    unsigned count = 0;

    for (unsigned slots;
         count < BATCH && (slots = gda_ring_pop(self->args.ring, *position, &taken)); count++) {
        struct gda_trigger trigger = gda_ring_decode(&taken);
        uint64_t lane = ~trigger.endpoint & 0xfffffffU;
        self->wrong += lane >= lanes || !is_as_pushed(&trigger, lane, next[lane]++);
        *position += slots;
    }
    return count;
}

static void *consume(void *argument)
{
    struct consumer *self = argument;
    struct gda_ring ring = self->args.ring;
    uint64_t lanes = (uint64_t)self->args.blocks * self->args.lanes, start = 0;
    uint64_t *next = calloc(lanes, sizeof *next), deadline = gda_deadline(60 * GDA_SECOND);
    uint64_t position = GDA_RING_START(ring), popped = 0;

    while (next && popped < lanes * self->args.each) {
        unsigned batch = self->args.plain ? dequeue(ring, &position) : check(self, &position, next);
        start = batch && !popped ? gda_now() : start;
        popped += batch;
        if (batch)
            gda_ring_retire(ring, position);
        else if (gda_now() > deadline || (!on_gpu && sched_yield()))
            break;
    }
    self->nanoseconds = gda_now() - start;
    self->position = position;
    self->popped = popped;
    free(next);
    return NULL;
}

static struct consumer pass_through(struct rank *self, unsigned order, struct pusher_args args)
{
    gda_window_options options = {sizeof options, NULL, 128 + (16U << order), GDA_WINDOW_HOST};
    gda_window *host = NULL, *device = NULL;
    pthread_t thread;

    MUST(gda_window_create(self->comm, &options, &host));
    MUST(gda_window_alloc(self->comm, 256, &device));
    uint64_t *words = gda_window_base(host);
    args.ring = (struct gda_ring){words + GDA_LINE, words, NULL, gda_window_base(device), order};
    args.wait = self->comm->rma.handle.wait;
    *words = GDA_RING_START(args.ring);
    ranks_copy(self, args.ring.head, words, 8);
    ranks_copy(self, args.ring.head + GDA_LINE, words, 8);

    struct consumer consumer = {.args = args};
    if (pthread_create(&thread, NULL, consume, &consumer) != 0)
        abort();
    MUST((on_gpu ? pusher_launch_gpu : pusher_launch_cpu)(&args, self->stream));
    pthread_join(thread, NULL);
    MUST(gda_comm_sync(self->comm, self->stream));
    CHECK(consumer.popped == (uint64_t)args.blocks * args.lanes * args.each && !consumer.wrong);
    /* It began below zero. */
    CHECK(consumer.position < GDA_LAP);
    return consumer;
}

static void push_everything(struct rank *self)
{
    pass_through(self, 2, (struct pusher_args){.blocks = 2, .lanes = on_gpu ? 40 : 5, .each = 44});
    pass_through(self, 7,
                 (struct pusher_args){.blocks = 2, .lanes = on_gpu ? 512 : 3, .each = 300});
}

static void more_producers_than_slots_lose_and_mangle_nothing(void)
{
    ranks_run((struct world){1, .body = push_everything});
}

static struct gda_trigger planted;

static void plant(struct rank *self)
{
    const gda_dev_comm *handle = &self->comm->rma.host_handle;
    gda_window *window = NULL;
    uint64_t end;

    MUST(gda_window_alloc(self->comm, 64, &window));
    ranks_barrier();
    /* An opcode of 0 would be written as two slots, which is no matter. */
    struct gda_trigger trigger = planted;
    trigger.to |= GDA_ADDRESS(window ? window->handle.number : 0, 0);
    if (self->rank == 0)
        MUST(gda_ring_push(&handle->net->ring, &handle->wait, &trigger, false, &end));
    CHECK_FAILS(gda_host_wait((gda_host_channel){self->comm, 1 - self->rank, 0},
                              (gda_condition){0, false, 1}, 0),
                GDA_ERR_INVALID, "a trigger that no call makes");
}

static void a_trigger_that_no_call_makes_fails_every_rank(void)
{
    static const struct gda_trigger triggers[] = {
        {.opcode = 0, .endpoint = 1},
        {.opcode = GDA_OPCODES, .endpoint = 1},
        {GDA_DO_SIGNAL, .endpoint = 2},
        {GDA_DO_SIGNAL, .signal = 255, .endpoint = 1},
        {GDA_DO_PUT, .endpoint = 1, .to = 60, .bytes = 5},
        {GDA_DO_GET, .endpoint = 1, .from = GDA_ADDRESS(32767, 0), .bytes = 1},
    };

    for (size_t i = 0; i < sizeof triggers / sizeof *triggers; i++) {
        planted = triggers[i];
        ranks_run((struct world){2, plant, .paths = GDA_PATH_TCP, .fails = true});
    }
}

/* The engine is held up, so the ring fills. */
static void overfill(struct rank *self)
{
    gda_host_channel other = {self->comm, 1 - self->rank, 0};
    gda_status status = GDA_OK;

    if (self->rank == 0) {
        self->comm->rma.host_handle.wait.timeout = GDA_SECOND / 50;
        pthread_mutex_lock(&self->comm->net.lock);
        for (int i = 0; status == GDA_OK && i <= 1 << self->comm->engine->kernels_ring.order; i++)
            status = gda_host_signal(other, (gda_increment){0, 1}, NULL);
        pthread_mutex_unlock(&self->comm->net.lock);
    } else {
        status = gda_host_wait(other, (gda_condition){0, false, 1}, GDA_FOREVER);
    }
    CHECK_FAILS(status, GDA_ERR_TIMEOUT, "a full queue: rank 0 gave up waiting for rank 1");
}

static void a_wait_for_room_ends_and_says_so(void)
{
    ranks_run((struct world){2, overfill, .paths = GDA_PATH_TCP, .fails = true});
}

static void stall_a_fallback(struct rank *self)
{
    gda_window *window = NULL;

    MUST(gda_window_alloc(self->comm, 16, &window));
    if (window)
        window->handle.mapped = false;
    ranks_barrier();
    self->comm->rma.host_handle.wait.timeout = self->comm->rma.handle.wait.timeout =
        GDA_SECOND / 50;
    pthread_mutex_lock(&self->comm->net.lock);
    gda_host_channel own = {self->comm, self->rank, 0};
    gda_status status =
        gda_host_put(own, (gda_host_place){window, 8}, (gda_host_place){window, 0}, 8, NULL);
    while (status == GDA_OK) /* on a GPU it was only queued */
        status = gda_comm_status(self->comm);
    pthread_mutex_unlock(&self->comm->net.lock);
    CHECK_FAILS(status, GDA_ERR_TIMEOUT, "a proxy fallback through the engine: rank ");
    CHECK(gda_comm_status(self->comm) == GDA_ERR_TIMEOUT);
}

static void a_fallback_that_expires_fails_the_communicator(void)
{
    ranks_run((struct world){2, stall_a_fallback, .paths = GDA_PATH_TCP, .fails = true});
}

static void measure(struct rank *self)
{
    unsigned order = self->comm->engine->kernels_ring.order;
    const struct pusher_args runs[] = {
        {.blocks = 1, .lanes = 1, .each = 500000, .plain = true},
        {.blocks = 2, .lanes = on_gpu ? 512 : 1, .each = 50000, .plain = true},
        {.blocks = 8, .lanes = on_gpu ? 128 : 1, .each = 50000, .plain = true},
    };

    for (size_t i = 0; i < 3 * sizeof runs / sizeof *runs; i++) {
        struct consumer done = pass_through(self, order, runs[i / 3]);
        printf("\n%u blocks of %u lanes: %.2f M/s", done.args.blocks, done.args.lanes,
               1e3 * (double)done.popped / (double)done.nanoseconds);
    }
}

static void rates(void)
{
    ranks_run((struct world){1, .body = measure});
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(more_producers_than_slots_lose_and_mangle_nothing),
        TEST(a_trigger_that_no_call_makes_fails_every_rank),
        TEST(a_wait_for_room_ends_and_says_so),
        TEST(a_fallback_that_expires_fails_the_communicator),
    };
    static const struct test benchmarks[] = {TEST(rates)};

    ranks_choose(&argc, &argv);
    return strcmp(argv[argc - 1], "measure") == 0 ? SUITE_RUN(1, argv, benchmarks)
                                                  : SUITE_RUN(argc, argv, tests);
}
