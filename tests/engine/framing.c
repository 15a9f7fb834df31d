/* Frames, with GPU memory staged and the stream cut at random. */
#include <stdlib.h>
#include <string.h>

#include "tests/engine/end.h"
#include "tests/fuzz/fuzz.h"
#include "tests/support/suite.h"

#define BYTES (UINT64_C(5) << 20)
#define HALF (BYTES / 2)

static struct end *ends[2];

static void open_both(uint64_t seed)
{
    for (int rank = 0; rank < 2; rank++)
        ends[rank] = end_open(rank, BYTES, seed + (uint64_t)rank);
    ends[0]->other = ends[1];
    ends[1]->other = ends[0];
}

static void progress_both(void)
{
    for (int rank = 0; rank < 2; rank++) {
        gda_framer_send(ends[rank]->framer);
        gda_framer_receive(ends[rank]->framer);
    }
}

static void post(struct end *end, struct gda_task task)
{
    while (!gda_framer_post(end->framer, &end->endpoint, &task))
        progress_both();
}

static void flush(struct end *end)
{
    uint64_t serial = end->endpoint.finished + 1;

    post(end, (struct gda_task){GDA_DO_FLUSH, .serial = serial});
    while (end->endpoint.finished != serial && !gda_fault(&ends[1]->control))
        progress_both();
}

static uint64_t *signal_of(const struct end *end)
{
    return end->control.own->signals + (size_t)END_CHANNELS * !end->boot.rank * GDA_NET_SIGNALS +
           GDA_NET_SIGNALS + 3;
}

/* First halves are only read, and second halves only written, by rank 0's puts and gets. */
static struct gda_task transfer_at_random(struct end *end, char *expected[2][END_WINDOWS])
{
    static const uint64_t longest[] = {20, 20, 3000, 3000, 90000, HALF};
    bool gets = end_random(end, 3) == 0;
    uint64_t bytes = 1 + end_random(end, longest[end_random(end, 6)] - 1);
    uint64_t to = end_random(end, END_WINDOWS), from = end_random(end, END_WINDOWS);
    struct gda_task task = {
        .opcode = gets ? GDA_DO_GET : GDA_DO_PUT,
        .to = &end->windows[to],
        .from = &end->windows[from],
        .to_offset = HALF + end_random(end, HALF - bytes),
        .from_offset = end_random(end, HALF - bytes),
        .bytes = bytes,
    };

    memcpy(expected[!gets][to] + task.to_offset, expected[gets][from] + task.from_offset, bytes);
    return task;
}

static bool holds(int rank, char *expected[2][END_WINDOWS])
{
    return memcmp(ends[rank]->windows[END_HOST].base, expected[rank][END_HOST], BYTES) == 0 &&
           memcmp(ends[rank]->windows[END_GPU].base, expected[rank][END_GPU], BYTES) == 0;
}

static void all_is_delivered_in_order_and_before_its_signal(void)
{
    char *expected[2][END_WINDOWS];

    open_both(20261);
    for (int i = 0; i < 2 * END_WINDOWS; i++) {
        struct end *end = ends[i / 2];
        for (uint64_t at = 0; at < HALF; at += 7)
            end->windows[i % 2].base[at] = (char)(1 + end_random(end, 255));
        expected[i / 2][i % 2] = malloc(BYTES);
        if (!expected[i / 2][i % 2])
            abort();
        memcpy(expected[i / 2][i % 2], end->windows[i % 2].base, BYTES);
    }
    for (uint64_t round = 1; round <= 10; round++) {
        for (uint64_t left = 1 + end_random(ends[0], 16); left; left--)
            post(ends[0], transfer_at_random(ends[0], expected));
        post(ends[0], (struct gda_task){GDA_DO_SIGNAL, 3, .operand = 1});
        while (*signal_of(ends[1]) < round)
            progress_both();
        CU_ASSERT(holds(1, expected));
        flush(ends[0]);
        CU_ASSERT(holds(0, expected));
    }
    for (int i = 0; i < 2 * END_WINDOWS; i++)
        free(expected[i / 2][i % 2]);
    end_close(ends[0]);
    end_close(ends[1]);
}

static void more_gets_than_may_be_unanswered_wait_their_turn(void)
{
    open_both(7);
    for (uint64_t i = 0; i < 4 * GDA_OUTSTANDING; i++) {
        struct end *end = ends[i % 2];
        gda_window *window = &end->windows[i / 2 % 2];
        end->other->windows[i / 2 % 2].base[i] = (char)(i | 1);
        post(end, (struct gda_task){GDA_DO_GET, 0, window, window, i, i, .bytes = 1});
        post(end, (struct gda_task){GDA_DO_ACCUMULATE, 0, window, NULL, HALF, .operand = -i});
    }
    flush(ends[0]);
    flush(ends[1]);
    uint64_t sum = 0, wrong = 0;
    for (uint64_t i = 0; i < 4 * GDA_OUTSTANDING; i++) {
        wrong += ends[i % 2]->windows[i / 2 % 2].base[i] != (char)(i | 1);
        sum += i + (i < 4 ? *(uint64_t *)(ends[i % 2]->windows[i / 2].base + HALF) : 0);
    }
    CU_ASSERT(wrong == 0 && sum == 0);
    CU_ASSERT(ends[0]->framer->requests_sent < 4 * GDA_OUTSTANDING); /* so it has wrapped */
    end_close(ends[0]);
    end_close(ends[1]);
}

static size_t copies_for_two_puts(bool fenced)
{
    open_both(3);
    gda_window *gpu = &ends[0]->windows[END_GPU], *host = &ends[0]->windows[END_HOST];
    ends[1]->whole = true;
    post(ends[0], (struct gda_task){GDA_DO_PUT, 0, gpu, host, .bytes = 64});
    if (fenced)
        post(ends[0], (struct gda_task){.opcode = GDA_DO_FENCE});
    post(ends[0], (struct gda_task){GDA_DO_PUT, 0, gpu, host, 64, .bytes = 8});
    while (gda_framer_must_send(ends[0]->framer))
        gda_framer_send(ends[0]->framer);
    flush(ends[0]);
    size_t copies = end_copies(ends[1]);
    end_close(ends[0]);
    end_close(ends[1]);
    return copies;
}

/* The bytes of one copy are written in no order. */
static void neighbouring_puts_are_one_copy_unless_a_fence_parts_them(void)
{
    CU_ASSERT_EQUAL(copies_for_two_puts(false), 1);
    CU_ASSERT_EQUAL(copies_for_two_puts(true), 2);
}

/* Rank 0 copies them in several parts. */
static void short_puts_of_each_length_write_their_bytes_and_no_more(void)
{
    open_both(4);
    gda_window *gpu = &ends[1]->windows[END_GPU], *host = &ends[1]->windows[END_HOST];
    char *found = ends[0]->windows[END_GPU].base;
    ends[0]->whole = true;
    for (int i = 0; i < 64; i++)
        host->base[i] = (char)(i + 1);
    for (uint64_t offset = 7; offset <= 8; offset++) {
        for (uint64_t bytes = 1; bytes <= 48; bytes++) {
            char expected[64] = {0};
            memcpy(expected + offset, host->base, bytes);
            memset(found, 0, sizeof expected);
            post(ends[1], (struct gda_task){GDA_DO_PUT, 0, gpu, host, offset, .bytes = bytes});
            while (gda_framer_must_send(ends[1]->framer))
                gda_framer_send(ends[1]->framer);
            flush(ends[1]);
            CU_ASSERT(memcmp(found, expected, sizeof expected) == 0);
        }
    }
    end_close(ends[0]);
    end_close(ends[1]);
}

static void a_fault_gets_past_messages_that_nobody_takes(void)
{
    struct gda_message message = {0};
    struct gda_task task = {GDA_DO_MESSAGE, .operand = (uintptr_t)&message};
    unsigned sent = 0;

    open_both(5);
    for (int turn = 0; turn < 2000; turn++) {
        sent += gda_framer_post(ends[0]->framer, &ends[0]->endpoint, &task);
        progress_both();
    }
    CU_ASSERT(sent > GDA_MESSAGE_SLOTS && sent <= GDA_MESSAGE_SLOTS + GDA_CREDITS);
    for (int turn = 0; turn < 100; turn++) {
        gda_framer_send_fault(ends[0]->framer, GDA_ERR_ABORTED, "enough");
        gda_framer_receive(ends[1]->framer);
    }
    CU_ASSERT_STRING_EQUAL(ends[1]->control.cause, "enough");
    end_close(ends[0]);
    end_close(ends[1]);
}

static const struct gda_frame bad_frames[] = {
    {0},
    {.kind = GDA_FRAME_FAULT + 1},
    {GDA_FRAME_PUT, END_WINDOWS, .value = 1},
    {GDA_FRAME_PUT, UINT16_MAX, .value = 1},
    {GDA_FRAME_PUT, .offset = 4095, .value = 2},
    {GDA_FRAME_PUT, .offset = UINT64_MAX, .value = 2},
    {GDA_FRAME_PUT, .offset = 2, .value = UINT64_MAX},
    {GDA_FRAME_GET, .offset = 4096, .value = 1},
    {GDA_FRAME_PACKET, .offset = 8, .value = 16},
    {GDA_FRAME_PACKET, .value = 15},
    {GDA_FRAME_DATA, .value = 1},
    {.kind = GDA_FRAME_ACK},
    {GDA_FRAME_CREDIT, .value = 1},
    {GDA_FRAME_SIGNAL, .channel = END_CHANNELS, .value = 1},
    {GDA_FRAME_SIGNAL, .signal = GDA_NET_SIGNALS, .value = 1},
    {GDA_FRAME_ACCUMULATE, .offset = 4, .value = 1},
    {GDA_FRAME_ACCUMULATE, .offset = 4096, .value = 1},
    {GDA_FRAME_MESSAGE, .value = GDA_MAX_MESSAGE + 1},
    {GDA_FRAME_MESSAGE, .channel = END_CHANNELS},
    {GDA_FRAME_FAULT, .offset = GDA_ERR_ABORTED, .value = UINT64_MAX},
    {GDA_FRAME_FAULT, .offset = GDA_OK},
};

#define BAD_FRAMES (sizeof bad_frames / sizeof *bad_frames)

static void a_bad_frame_writes_nothing_and_names_its_sender(void)
{
    static const char zeros[4096];
    char ones[300];

    memset(ones, 1, sizeof ones);
    for (size_t i = 0; i < BAD_FRAMES; i++) {
        struct end *end = end_open(0, sizeof zeros, i);
        end_feed(end, &bad_frames[i], sizeof *bad_frames);
        end_feed(end, ones, sizeof ones);
        for (int turn = 0; turn < 100; turn++)
            gda_framer_receive(end->framer);
        CU_ASSERT_EQUAL(GDA_FAULT_PEER(gda_fault(&end->control)), 1);
        CU_ASSERT(strstr(end->control.cause, "rank 1 sent a frame that is not valid") != NULL);
        CU_ASSERT(memcmp(end->windows[END_HOST].base, zeros, sizeof zeros) == 0);
        CU_ASSERT_EQUAL(end->endpoint.counters.errors, 1);
        end_close(end);
    }
}

/* The fuzzer's target, on frames that are nearly right. Under ASan, a stray access fails it. */
static void seeded_frames_stay_in_bounds(void)
{
    struct end *dice = end_open(1, 1, 99);
    struct gda_frame frames[12];

    for (int round = 0; round < 1500; round++) {
        for (size_t i = 0; i < sizeof frames / sizeof *frames; i++)
            frames[i] = (struct gda_frame){(uint16_t)(1 + end_random(dice, GDA_FRAME_MESSAGE)),
                                           (uint16_t)end_random(dice, 2),
                                           (uint16_t)end_random(dice, 2),
                                           (uint16_t)end_random(dice, 200),
                                           4112 - 16 * end_random(dice, 12),
                                           end_random(dice, 2) ? 24 * end_random(dice, 4) : 16};
        CU_ASSERT_EQUAL(LLVMFuzzerTestOneInput((const uint8_t *)frames, sizeof frames - round % 2),
                        0);
    }
    end_close(dice);
}

static void messages_keep_their_order_across_the_wrap(void)
{
    struct end *end = end_open(0, 1, 0);
    struct gda_host_control *host_control = end->control.own;
    struct gda_message_queue *queue = &host_control->for_program;
    int taken = 0;

    /* As if the last lap had been delivered and taken. */
    queue->sent = queue->taken = -(uint64_t)GDA_MESSAGE_SLOTS;
    for (unsigned i = 0; i < GDA_MESSAGE_SLOTS; i++)
        queue->slots[i].number = queue->sent - GDA_MESSAGE_SLOTS + i + 1;
    for (int sent = 0, lap = 0; lap < 3; lap++) {
        while (gda_message_push(host_control, &(struct gda_message){.source = sent}))
            sent++;
        CU_ASSERT_EQUAL(sent - taken, GDA_MESSAGE_SLOTS);
        for (; gda_message_peek(queue) && gda_message_peek(queue)->source == taken; taken++)
            gda_message_drop(queue);
        CU_ASSERT_EQUAL(taken, sent);
    }
    end_close(end);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(all_is_delivered_in_order_and_before_its_signal),
        TEST(more_gets_than_may_be_unanswered_wait_their_turn),
        TEST(neighbouring_puts_are_one_copy_unless_a_fence_parts_them),
        TEST(short_puts_of_each_length_write_their_bytes_and_no_more),
        TEST(a_fault_gets_past_messages_that_nobody_takes),
        TEST(a_bad_frame_writes_nothing_and_names_its_sender),
        TEST(seeded_frames_stay_in_bounds),
        TEST(messages_keep_their_order_across_the_wrap),
    };
    return SUITE_RUN(argc, argv, tests);
}
