/* Host messages. */
#include "tests/conformance/conformance.h"

#define PAGE 5000
#define PAGES 40
#define FLOOD 3000

struct received {
    gda_window *window;
    int handled, from[3];
};

/* Message n has n % 240 + 1 bytes, all n. */
static void send_numbered(gda_host_channel channel, int number)
{
    unsigned char data[GDA_MAX_MESSAGE];

    memset(data, number, sizeof data);
    MUST(gda_host_message(channel, data, (size_t)number % GDA_MAX_MESSAGE + 1));
}

static void take_numbered(void *context, gda_host_channel from, const void *data, size_t bytes)
{
    struct received *received = context;
    int number = received->from[from.peer]++;

    received->handled++;
    CHECK(bytes == (size_t)number % GDA_MAX_MESSAGE + 1);
    CHECK(((const unsigned char *)data)[bytes - 1] == (unsigned char)number);
    if (received->window) {
        CHECK(from.index == from.comm->boot.channels - 1);
        CHECK(conformance_holds(received->window, (uint64_t)(PAGES + number) * PAGE, PAGE,
                                1 + number));
    }
}

static void handle_until(struct rank *self, const struct received *received, int count)
{
    for (uint64_t end = gda_deadline(self->job.timeout);
         received->handled < count && gda_now() < end;) {
        MUST(gda_comm_progress(self->comm));
        ranks_sleep(received->handled < count ? 10 : 0);
    }
    CHECK(received->handled == count);
}

static void announce_pages(struct rank *self)
{
    struct received received = {.window = conformance_window(self->comm, 2 * PAGES * PAGE, 0)};
    gda_host_channel other = {self->comm, 1 - self->rank, self->comm->boot.channels - 1};

    MUST(gda_comm_on_message(self->comm, take_numbered, &received));
    for (int page = 0; page < PAGES; page++) {
        gda_host_place from = {received.window, (uint64_t)page * PAGE};
        conformance_fill(received.window, from.offset, PAGE, 1 + page);
        MUST(gda_host_put(other, (gda_host_place){received.window, from.offset + PAGES * PAGE},
                          from, PAGE, page % 2 ? &(gda_call){GDA_DEFER, NULL} : NULL));
        send_numbered(other, page);
    }
    handle_until(self, &received, PAGES);
}

static void a_handler_sees_the_puts_before_its_message(void)
{
    conformance_run((struct world){2, .body = announce_pages});
}

static void flood(struct rank *self)
{
    struct received received = {0};

    MUST(gda_comm_on_message(self->comm, take_numbered, &received));
    for (int number = 0; number < FLOOD; number++)
        for (int peer = 0; peer < self->size; peer++)
            send_numbered((gda_host_channel){self->comm, peer, 0}, number);
    handle_until(self, &received, FLOOD * self->size);
}

static void ranks_that_flood_each_other_lose_nothing(void)
{
    conformance_run((struct world){3, .body = flood});
}

static void answer(void *context, gda_host_channel from, const void *data, size_t bytes)
{
    struct received *received = context;

    CHECK(bytes == 0 && data != NULL);
    CHECK(gda_comm_on_message(from.comm, NULL, NULL) == GDA_ERR_INVALID);
    if (++received->handled < 20 || from.peer == 0)
        MUST(gda_host_message(from, NULL, 0));
}

static void volley(struct rank *self)
{
    struct received received = {0};

    MUST(gda_comm_on_message(self->comm, answer, &received));
    if (self->rank == 0)
        MUST(gda_host_message((gda_host_channel){self->comm, 1, 0}, NULL, 0));
    handle_until(self, &received, 20);
}

static void a_handler_may_answer(void)
{
    conformance_run((struct world){2, .body = volley});
}

static void serve_page(void *context, gda_host_channel from, const void *data, size_t bytes)
{
    struct received *received = context;
    gda_host_place start = {received->window, 0};

    (void)data, (void)bytes;
    received->handled++;
    MUST(gda_host_put_signal(from, start, start, PAGE, (gda_increment){0, 1}, NULL));
    MUST(gda_host_flush(from));
}

static void ask_for_pages(struct rank *self)
{
    struct received received = {.window = conformance_window(self->comm, PAGE, 0)};
    gda_host_channel other = {self->comm, 1 - self->rank, 0};

    if (self->rank == 0) {
        for (int i = 0; i < 2 * (int)GDA_MESSAGE_SLOTS; i++)
            send_numbered(other, i);
        MUST(gda_host_wait(other, (gda_condition){0, false, 2 * GDA_MESSAGE_SLOTS},
                           GDA_DEFAULT_TIMEOUT));
    } else {
        ranks_sleep(20000);
        MUST(gda_comm_on_message(self->comm, serve_page, &received));
        handle_until(self, &received, 2 * GDA_MESSAGE_SLOTS);
    }
}

static void a_handler_may_flush_while_messages_pile_up(void)
{
    conformance_run((struct world){2, .body = ask_for_pages});
}

/* Messages that nobody handles hold their channel up, and with it a flush. */
static void hold_one_channel(struct rank *self)
{
    gda_host_channel held = {self->comm, 1 - self->rank, 0}, open = {self->comm, 1 - self->rank, 1};
    gda_path path = gda_comm_path(self->comm, held.peer);
    bool holds = path == GDA_PATH_TCP || path == GDA_PATH_COPY;
    int count = GDA_MESSAGE_SLOTS + (holds ? 100 : 0);
    struct received received = {0};
    gda_request request;

    if (self->rank == 0) {
        for (int number = 0; number < count; number++)
            send_numbered(held, number);
        MUST(gda_host_signal(held, (gda_increment){0, 1}, &(gda_call){0, &request}));
        for (int i = 0; i < 20; i++) {
            MUST(gda_host_signal(open, (gda_increment){0, 1}, NULL));
            MUST(gda_host_flush(open));
        }
        CHECK(!holds || gda_host_request_wait(held, &request, 1000000) == GDA_ERR_TIMEOUT);
        MUST(gda_host_signal(open, (gda_increment){0, 1}, NULL));
        MUST(gda_host_request_wait(held, &request, GDA_DEFAULT_TIMEOUT));
    } else {
        MUST(gda_host_wait(open, (gda_condition){0, false, 21}, GDA_DEFAULT_TIMEOUT));
        MUST(gda_comm_on_message(self->comm, take_numbered, &received));
        MUST(gda_host_wait(held, (gda_condition){0, false, 1}, GDA_DEFAULT_TIMEOUT));
        handle_until(self, &received, count);
    }
}

static void a_flush_that_waits_stalls_no_other_channel(void)
{
    conformance_run((struct world){2, hold_one_channel, .channels = 2});
}

const struct test message_tests[] = {
    TEST(a_handler_sees_the_puts_before_its_message),
    TEST(ranks_that_flood_each_other_lose_nothing),
    TEST(a_handler_may_answer),
    TEST(a_handler_may_flush_while_messages_pile_up),
    TEST(a_flush_that_waits_stalls_no_other_channel),
    {0},
};
