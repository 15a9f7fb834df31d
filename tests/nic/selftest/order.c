/* The model reorders whatever hardware may, and nothing else. */
#include "tests/nic/selftest/rig.h"

#define ADDING IBV_WR_ATOMIC_FETCH_AND_ADD

/* What may happen must happen within LONG rounds. What may not is watched for in SHORT ones. */
enum {
    SHORT = 200,
    LONG = 20000
};

static void set(uint64_t *word, uint64_t value)
{
    __atomic_store_n(word, value, __ATOMIC_RELAXED);
}

static uint64_t get(const uint64_t *word)
{
    return __atomic_load_n(word, __ATOMIC_RELAXED);
}

/* Whether `second` ever arrives before `first`, where the two share word 0 of the target. */
static bool overtakes(const char *settings, struct work first, struct work second, int rounds)
{
    bool reads = first.opcode == IBV_WR_RDMA_READ, seen = false;

    pair_connect(settings, (struct end){0});
    first.bytes = second.bytes = 8;
    second.local = 1;
    for (uint64_t round = 1; (int)round <= rounds && !seen; round++) {
        a.words[0] = 2 * round;
        a.words[1] = 2 * round + 1;
        NEED(!post(&a, &b, first) && !outcome(second));
        if (second.opcode == IBV_WR_RDMA_READ)
            seen = a.words[1] != 2 * round;
        else
            seen = reads ? a.words[0] == 2 * round + 1 : b.words[0] == 2 * round;
    }
    pair_close();
    return seen;
}

static void writes_pass_writes_if_relaxed_or_routed_adaptively(void)
{
    struct work strict = {0}, relaxed = {.relaxed = true}, read = {.opcode = IBV_WR_RDMA_READ};
    struct work fenced = {.flags = IBV_SEND_FENCE, .relaxed = true};
    uint64_t before = nic_model_counts().overtakes;

    CU_ASSERT(!overtakes("ADAPTIVE=0", relaxed, strict, SHORT));
    CU_ASSERT(!overtakes("", relaxed, read, SHORT));
    CU_ASSERT(!overtakes("", read, fenced, SHORT));
    CU_ASSERT(!overtakes("ADAPTIVE=0 RELAXED=ignored", relaxed, relaxed, SHORT));
    CU_ASSERT(!overtakes("DELAY_US=0", relaxed, relaxed, SHORT));
    CU_ASSERT_EQUAL(nic_model_counts().overtakes, before);
    CU_ASSERT(overtakes("", strict, strict, LONG));
    CU_ASSERT(overtakes("ADAPTIVE=0", relaxed, relaxed, LONG));
    CU_ASSERT(overtakes("", strict, relaxed, LONG));
    CU_ASSERT(overtakes("", relaxed, fenced, LONG));
    CU_ASSERT(overtakes("", read, strict, LONG));
    CU_ASSERT(nic_model_counts().overtakes >= before + 4);
}

enum sign {
    STRICT_ADD,
    RELAXED_ADD,
    OTHER_QUEUE,
    MESSAGE,
    LAST_WORD
};

/* Whether a reader ever sees the sign of a relaxed write before the write's first word. */
static bool comes_early(enum sign sign, int rounds)
{
    struct end c = {0}, d = {.nic = 1};
    struct work data = {.flags = IBV_SEND_SIGNALED, .bytes = 256, .relaxed = true};
    struct work add = {ADDING, IBV_SEND_SIGNALED, 40, 40, 8, sign == RELAXED_ADD, .operand = 1};
    bool seen = false;

    pair_connect("", (struct end){0});
    NEED(end_open(&c) && end_open(&d));
    NEED(!end_connect(&c, end_route(&c, &d)) && !end_connect(&d, end_route(&d, &c)));
    for (uint64_t round = 1; (int)round <= rounds && !seen; round++) {
        a.words[0] = a.words[31] = round;
        NEED(!post(&a, &b, data));
        if (sign == MESSAGE) {
            NEED(!post_receive(&b, 50, 8));
            NEED(!post(&a, &b, (struct work){.opcode = IBV_WR_SEND}) && !completion(&b).status);
        } else if (sign == LAST_WORD) {
            rig_await(&b.words[31], round);
        } else {
            NEED(sign == OTHER_QUEUE ? !post(&c, &d, add) : !post(&a, &b, add));
            rig_await(&(sign == OTHER_QUEUE ? &d : &b)->words[40], round);
        }
        seen = get(&b.words[0]) != round;
        NEED(!completion(&a).status);
        NEED(sign >= MESSAGE || !completion(sign == OTHER_QUEUE ? &c : &a).status);
    }
    end_close(&c);
    end_close(&d);
    pair_close();
    return seen;
}

static void only_strict_signals_follow_their_data(void)
{
    CU_ASSERT(!comes_early(STRICT_ADD, SHORT));
    CU_ASSERT(!comes_early(MESSAGE, SHORT));
    CU_ASSERT(comes_early(RELAXED_ADD, LONG));
    CU_ASSERT(comes_early(OTHER_QUEUE, LONG));
    CU_ASSERT(comes_early(LAST_WORD, LONG));
}

static void sources_are_read_late_unless_inline(void)
{
    bool late = false;

    pair_connect("DELAY_US=500", (struct end){0});
    for (int round = 0; round < LONG && (!late || round < 20); round++) {
        unsigned inlined = round % 2 ? IBV_SEND_INLINE : 0;

        set(a.words, 1);
        NEED(!post(&a, &b, (struct work){0, IBV_SEND_SIGNALED | inlined, .bytes = 8}));
        set(a.words, 2);
        NEED(!completion(&a).status);
        CU_ASSERT(!inlined || b.words[0] == 1);
        late |= b.words[0] == 2;
    }
    CU_ASSERT(late);
    pair_close();
}

/* Two queues add to one word, which the second reaches through NIC `via`. */
static uint64_t updates_lost(int via, int rounds)
{
    struct end c = {0}, d = {.nic = via};
    uint64_t sum = 0;

    pair_connect("", (struct end){0});
    NEED(end_open(&c) && end_open(&d));
    NEED(!end_connect(&c, end_route(&c, &d)) && !end_connect(&d, end_route(&d, &c)));
    struct ibv_mr *shared = ibv_reg_mr(d.pd, b.words, 8, ALL_ACCESS);
    for (; rounds-- && sum == b.words[0]; sum += 16) {
        for (int i = 0; i < 8; i++) {
            struct work add = {ADDING, i == 7 ? IBV_SEND_SIGNALED : 0, .bytes = 8, .operand = 1};
            NEED(!post(&a, &b, add));
            add.rkey = shared->rkey;
            NEED(!post(&c, &b, add));
        }
        NEED(!completion(&a).status && !completion(&c).status);
    }
    sum -= b.words[0];
    ibv_dereg_mr(shared);
    end_close(&c);
    end_close(&d);
    pair_close();
    return sum;
}

static void two_nics_lose_atomics(void)
{
    CU_ASSERT(updates_lost(1, SHORT) == 0 && nic_model_counts().lost_atomics == 0);
    CU_ASSERT(updates_lost(0, LONG) > 0 && nic_model_counts().lost_atomics > 0);
}

/* With no delay the data is always there, so that only ThreadSanitizer can object. */
static int read_after_signal(const char *how)
{
    struct end c = {0}, d = {.nic = 1};
    bool same_queue = strcmp(how, "other-queue") != 0;

    pair_connect("DELAY_US=0", (struct end){0});
    NEED(end_open(&c) && end_open(&d));
    NEED(!end_connect(&c, end_route(&c, &d)) && !end_connect(&d, end_route(&d, &c)));
    a.words[0] = 7;
    NEED(!post(&a, &b, (struct work){.bytes = 8, .relaxed = true}));
    for (unsigned sleeps = 0; !get(b.words);)
        rig_wait(&sleeps);
    NEED(!post(same_queue ? &a : &c, same_queue ? &b : &d,
               (struct work){ADDING, 0, 8, 8, 8, strcmp(how, "relaxed") == 0, .operand = 1}));
    rig_await(&(same_queue ? &b : &d)->words[8], 1);
    return b.words[0] != 7;
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(writes_pass_writes_if_relaxed_or_routed_adaptively),
        TEST(only_strict_signals_follow_their_data),
        TEST(sources_are_read_late_unless_inline),
        TEST(two_nics_lose_atomics),
    };

    if (argc == 3 && strcmp(argv[1], "--signal") == 0)
        return read_after_signal(argv[2]);
    return SUITE_RUN(argc, argv, tests);
}
