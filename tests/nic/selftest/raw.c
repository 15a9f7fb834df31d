/* Raw mlx5 queues on the model, filled with mlx5dv.h's setters. `--rate THREADS` times the sink. */
#include <time.h>
#include <unistd.h>

#include "tests/nic/selftest/rig.h"

enum {
    SIGNALLED = MLX5_WQE_CTRL_CQ_UPDATE
};

static const struct end raw = {.raw = true};

static void *segment(const struct end *end, uint64_t block, unsigned nth)
{
    return (char *)end->sq.sq.buf + (block * 64 + nth * 16) % (end->sq.sq.wqe_cnt * 64);
}

static struct mlx5_wqe_ctrl_seg *begin(struct end *end, uint8_t opcode, uint8_t flags, uint8_t ds)
{
    struct mlx5_wqe_ctrl_seg *control = segment(end, end->filled, 0);

    memset(control, 0, sizeof *control);
    mlx5dv_set_ctrl_seg(control, end->filled, opcode, 0, end->qp->qp_num, flags, ds, 0, 0);
    end->last = end->filled;
    end->filled += (ds + 3) / 4;
    return control;
}

static void aim(struct end *end, const struct ibv_mr *mr, size_t word)
{
    *(struct mlx5_wqe_raddr_seg *)segment(end, end->last, 1) =
        (struct mlx5_wqe_raddr_seg){htobe64((uintptr_t)mr->addr + 8 * word), htobe32(mr->rkey), 0};
}

static struct mlx5_wqe_ctrl_seg *put(struct end *end, const struct ibv_mr *to, uint8_t flags)
{
    struct mlx5_wqe_ctrl_seg *control = begin(end, MLX5_OPCODE_RDMA_WRITE, flags, 3);

    aim(end, to, 0);
    mlx5dv_set_data_seg(segment(end, end->last, 2), 8, end->strict->lkey, (uintptr_t)end->words);
    return control;
}

static void add(uint64_t operand, uint8_t flags)
{
    begin(&a, MLX5_OPCODE_ATOMIC_FA, flags, 4);
    aim(&a, b.strict, 1);
    *(struct mlx5_wqe_atomic_seg *)segment(&a, a.last, 2) =
        (struct mlx5_wqe_atomic_seg){htobe64(operand), 0};
    mlx5dv_set_data_seg(segment(&a, a.last, 3), 8, a.strict->lkey, (uintptr_t)(a.words + 1));
}

static void put_inline(size_t word, uint32_t bytes, uint8_t value)
{
    begin(&a, MLX5_OPCODE_RDMA_WRITE, 0, 2 + (bytes + 4 + 15) / 16);
    aim(&a, b.relaxed, word);
    *(uint32_t *)segment(&a, a.last, 2) = htobe32(MLX5_INLINE_SEG | bytes);
    for (uint32_t i = 4; i < bytes + 4; i++)
        ((uint8_t *)segment(&a, a.last, 2 + i / 16))[i % 16] = value;
}

static void record(struct end *end, uint32_t next)
{
    __atomic_store_n(&end->sq.dbrec[MLX5_SND_DBR], htobe32(next), __ATOMIC_RELEASE);
}

static void strike(struct end *end, uint64_t value, unsigned half)
{
    __atomic_store_n((uint64_t *)end->sq.bf.reg + half * end->sq.bf.size / 8, value,
                     __ATOMIC_RELEASE);
}

static uint64_t next_free(uint64_t index)
{
    return htobe64((index & 0xffff) << 40 | (uint64_t)a.qp->qp_num << 8);
}

static void ring(struct end *end)
{
    record(end, end->filled & 0xffff);
    strike(end, *(uint64_t *)segment(end, end->last, 0), 0);
}

/* Takes the next entry, if there is one. */
static bool reap(struct end *end, struct mlx5_err_cqe *copy)
{
    uint32_t count = end->entries.cqe_cnt;
    struct mlx5_cqe64 *entry = (struct mlx5_cqe64 *)end->entries.buf + end->consumed % count;
    uint8_t last = __atomic_load_n(&entry->op_own, __ATOMIC_ACQUIRE);

    if (last >> 4 == MLX5_CQE_INVALID || (last & 1) != (end->consumed / count & 1))
        return false;
    memcpy(copy, entry, sizeof *copy);
    __atomic_store_n(end->entries.dbrec, htobe32(++end->consumed & 0xffffff), __ATOMIC_RELEASE);
    return true;
}

static struct mlx5_err_cqe next_entry(void)
{
    struct mlx5_err_cqe entry;

    for (unsigned sleeps = 0; !reap(&a, &entry);)
        rig_wait(&sleeps);
    return entry;
}

static bool succeeds(void)
{
    struct mlx5_err_cqe entry = next_entry();
    return entry.op_own >> 4 == MLX5_CQE_REQ && be16toh(entry.wqe_counter) == (uint16_t)a.last;
}

static void is_laid_out_like_hardware(void)
{
    struct mlx5dv_qp plain = {0}, second = {0};

    pair_connect("", raw);
    CU_ASSERT(a.buffers == 4 && a.sq.sq.wqe_cnt == DEPTH && a.entries.cqe_cnt == 2 * DEPTH);
    CU_ASSERT((uintptr_t)a.sq.bf.reg % 4096 == 0x800 && a.sq.bf.size == 256);
    NEED(!mlx5dv_init_obj(&(struct mlx5dv_obj){.qp = {b.qp, &plain}}, MLX5DV_OBJ_QP));
    CU_ASSERT(plain.sq.wqe_cnt == 4 * DEPTH && plain.sq.buf != plain.rq.buf && !plain.bf.size);

    struct ibv_qp *qp = ibv_create_qp(
        a.parent, &(struct ibv_qp_init_attr){NULL, a.cq, a.cq, .qp_type = IBV_QPT_RC});
    NEED(qp && !mlx5dv_init_obj(&(struct mlx5dv_obj){.qp = {qp, &second}}, MLX5DV_OBJ_QP));
    CU_ASSERT_PTR_EQUAL(second.bf.reg, (char *)a.sq.bf.reg + 512);
    ibv_destroy_qp(qp);
    CU_ASSERT(post(&a, &b, (struct work){0}) && violated("mixed"));
    CU_ASSERT(ibv_poll_cq(a.cq, 1, &(struct ibv_wc){0}) < 0 && violated("mixed"));

    b.words[1] = 0x0102;
    add(3, SIGNALLED);
    ring(&a);
    CU_ASSERT_EQUAL(be32toh(next_entry().s_wqe_opcode_qpn), 0x12 << 24 | a.qp->qp_num);
    CU_ASSERT(b.words[1] == 0x0105 && be64toh(a.words[1]) == 0x0102);
    pair_close();
}

/* Batches of one to five blocks a request, in each style of ringing, past two wraps. */
static void wraps_ring_and_counter(void)
{
    uint64_t round = 0, wrong = 0;

    pair_connect("DELAY_US=2", raw);
    for (; a.filled < 2 * 65536 + 100; round++) {
        uint32_t bytes = 1 + round * 7 % 284;

        for (size_t i = 0; i < 11; i++)
            put_inline(64 * (i + 1), bytes, round + i);
        begin(&a, MLX5_OPCODE_NOP, 0, 1);
        add(1, SIGNALLED);
        if (round % 4 == 3)
            strike(&a, next_free(a.filled), 0);
        record(&a, a.filled & 0xffff);
        strike(&a, round % 4 < 2 ? *(uint64_t *)segment(&a, a.last, 0) : next_free(a.filled),
               round % 4 == 1);
        rig_await(&b.words[1], round + 1);
        for (size_t i = 0; i < 11; i++)
            wrong += ((uint8_t *)&b.words[64 * (i + 1)])[bytes - 1] != (uint8_t)(round + i);
        wrong += !succeeds();
    }
    CU_ASSERT(wrong == 0 && b.words[1] == round);
    pair_close();
}

/* Spoils a write after `control` and `data` have been set. */
#define MALFORMED(change, code, text)                                                              \
    do {                                                                                           \
        pair_connect("", raw);                                                                     \
        struct mlx5_wqe_ctrl_seg *control = put(&a, b.strict, 0);                                  \
        struct mlx5_wqe_data_seg *data = (struct mlx5_wqe_data_seg *)control + 2;                  \
        NEED(data->lkey);                                                                          \
        change;                                                                                    \
        put(&a, b.strict, 0);                                                                      \
        ring(&a);                                                                                  \
        struct mlx5_err_cqe entry = next_entry();                                                  \
        CU_ASSERT(entry.op_own >> 4 == MLX5_CQE_REQ_ERR && entry.syndrome == (code) &&             \
                  violated(text));                                                                 \
        CU_ASSERT_EQUAL(next_entry().syndrome, MLX5_CQE_SYNDROME_WR_FLUSH_ERR);                    \
        pair_close();                                                                              \
    } while (0)

static void checks_each_request(void)
{
    MALFORMED(control->opmod_idx_opcode ^= htobe32(64 << 8), 2, "stale");
    MALFORMED(control->opmod_idx_opcode ^= htobe32(0x40), 2, "lacks operation 0x48");
    MALFORMED(control->opmod_idx_opcode ^= htobe32(1 << 24), 2, "reserved");
    MALFORMED(control->qpn_ds ^= htobe32(1 << 8), 2, "names QP");
    MALFORMED(control->qpn_ds ^= htobe32(2), 2, "segment count of 1");
    MALFORMED(control->qpn_ds ^= htobe32(8), 2, "not all rung");
    MALFORMED(control->fm_ce_se = 0xa0, 2, "reserved");
    MALFORMED(data->byte_count = 0, 1, "has length 0");
    MALFORMED(data->byte_count = htobe32(MLX5_INLINE_SEG | 13), 2, "13 inline bytes");
    MALFORMED(data->lkey = a.strict->lkey ^ 0xffU << 24, 4, "lkey");

    pair_connect("", (struct end){.raw = true, .scatters = true});
    add(1, 0);
    ring(&a);
    CU_ASSERT(next_entry().syndrome == 2 && violated("SCATTER_TO_CQE"));
    pair_close();
}

#define MISRUNG(steps, text)                                                                       \
    do {                                                                                           \
        pair_connect("TIMEOUT_MS=30", raw);                                                        \
        put(&a, b.strict, SIGNALLED);                                                              \
        ring(&a);                                                                                  \
        NEED(succeeds());                                                                          \
        put(&a, b.strict, 0);                                                                      \
        steps;                                                                                     \
        CU_ASSERT(violated(text));                                                                 \
        pair_close();                                                                              \
    } while (0)

static void checks_the_doorbell(void)
{
    MISRUNG(strike(&a, next_free(2), 0), "before the record");
    MISRUNG(strike(&a, next_free(0), 0), "went back from 1 to 0");
    MISRUNG(strike(&a, next_free(1) ^ htobe64(1 << 8), 0), "names QP");
    MISRUNG((record(&a, 0x10002), strike(&a, next_free(2), 0)), "record holds 0x10002");
    MISRUNG((record(&a, 0), strike(&a, next_free(2), 0)), "record holds 0,");
    MISRUNG((record(&a, 2), strike(&a, next_free(1) | htobe64(1), 0)), "differs from request 1");

    pair_open("", raw);
    put(&a, b.strict, 0);
    ring(&a);
    CU_ASSERT(violated("before the queue was ready"));
    pair_close();
}

static void serves_only_what_it_hears(void)
{
    for (int deaf = 0; deaf < 2; deaf++) {
        uint64_t before = nic_model_counts().requests;

        pair_connect(deaf ? "MLX5=deaf" : "", raw);
        put(&a, b.strict, SIGNALLED);
        record(&a, 1);
        if (deaf)
            ring(&a);
        NEED(!post(&b, &a, (struct work){.flags = IBV_SEND_SIGNALED}) && !completion(&b).status);
        CU_ASSERT_EQUAL(nic_model_counts().requests, before + 1);
        pair_close();
    }
}

static void a_slot_is_held_until_reported(void)
{
    pair_connect("", raw);
    a.words[0] = 1;
    while (a.filled < DEPTH - 1)
        put(&a, b.relaxed, 0);
    add(1, 0);
    ring(&a);
    rig_await(&b.words[1], 1);
    record(&a, DEPTH + 1);
    strike(&a, next_free(DEPTH + 1), 0);
    CU_ASSERT(violated("send queue overrun"));
    pair_close();

    /* A send cannot complete until there is a receive. */
    pair_connect("", raw);
    uint64_t before = nic_model_counts().requests;
    struct mlx5_wqe_ctrl_seg *control = begin(&a, MLX5_OPCODE_SEND, SIGNALLED, 1);
    ring(&a);
    for (unsigned sleeps = 0; nic_model_counts().requests == before;)
        rig_wait(&sleeps);
    control->imm = 1;
    NEED(!post_receive(&b, 0, 8));
    CU_ASSERT(next_entry().syndrome == 2 && violated("overwritten"));
    pair_close();
}

static void may_ignore_overrun(void)
{
    pair_connect("", (struct end){.raw = true, .ignores_overrun = true, .cq_entries = 1});
    while (a.filled < 7)
        put(&a, b.strict, SIGNALLED);
    ring(&a);
    const uint32_t *tail = (uint32_t *)a.entries.buf + 15;
    for (unsigned sleeps = 0; be32toh(__atomic_load_n(tail, __ATOMIC_ACQUIRE)) >> 16 != 6;)
        rig_wait(&sleeps);
    CU_ASSERT_EQUAL(be32toh(*tail), 6 << 16 | 1);
    pair_close();
}

static void the_sink_drops_only_payload(void)
{
    pair_connect("SINK=2", raw);
    for (a.words[0] = 1; a.words[0] <= 4; a.words[0]++) {
        for (int i = 0; i < 30; i++)
            put(&a, b.relaxed, 0);
        add(1, 0);
        put(&a, b.relaxed, SIGNALLED);
        ring(&a);
        CU_ASSERT(succeeds());
    }
    CU_ASSERT(b.words[0] == 2 && b.words[1] == 4);
    pair_close();
}

/* One thread keeps 32 queues full, so this is the lesser of its rate and the sink's. */
static int time_sink(const char *threads)
{
    static struct end ends[32];
    struct timespec start, now;
    uint64_t done = 0;
    double seconds = 0, lap = 0, best = 0;

    rig_settings("TOLERATE=0");
    setenv("NIC_MODEL_SINK", threads, 1);
    for (struct end *end = ends; end < ends + 32; end++) {
        end->raw = true;
        NEED(end_open(end) && !end_connect(end, end_route(end, end)));
    }
    clock_gettime(CLOCK_MONOTONIC, &start);
    while (seconds < 3) {
        for (struct end *end = ends; end < ends + 32; end++) {
            if (end->filled && !reap(end, &(struct mlx5_err_cqe){0}))
                continue;
            done += end->filled ? DEPTH : 0;
            for (int i = 1; i <= DEPTH; i++)
                put(end, end->relaxed, i == DEPTH ? SIGNALLED : 0);
            ring(end);
        }
        clock_gettime(CLOCK_MONOTONIC, &now);
        seconds = (double)(now.tv_sec - start.tv_sec) + (double)(now.tv_nsec - start.tv_nsec) / 1e9;
        if (seconds - lap > 0.01) {
            double rate = (double)done / (seconds - lap);
            best = rate > best ? rate : best;
            lap = seconds;
            done = 0;
        }
    }
    printf("%.1f M requests/s in the best 10 ms\n", best / 1e6);
    for (struct end *end = ends; end < ends + 32; end++)
        end_close(end);
    return 0;
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(is_laid_out_like_hardware), TEST(wraps_ring_and_counter),
        TEST(checks_each_request),       TEST(checks_the_doorbell),
        TEST(serves_only_what_it_hears), TEST(a_slot_is_held_until_reported),
        TEST(may_ignore_overrun),        TEST(the_sink_drops_only_payload),
    };

    if (argc == 3 && strcmp(argv[1], "--rate") == 0)
        return time_sink(argv[2]);
    return SUITE_RUN(argc, argv, tests);
}
