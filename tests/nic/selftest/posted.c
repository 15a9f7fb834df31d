/* Posted verbs on the model: what they move, how they fail, and what is checked. */
#include <poll.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/nic/selftest/rig.h"

#define ADDING IBV_WR_ATOMIC_FETCH_AND_ADD

static const struct work word = {.bytes = 8};

static void fill(struct end *end)
{
    for (size_t i = 0; i < WORDS; i++)
        end->words[i] = (i + 1) * 0x9e3779b97f4a7c15;
}

static enum ibv_event_type next_event(struct end *end)
{
    struct ibv_async_event event;

    NEED(poll(&(struct pollfd){end->context->async_fd, POLLIN, 0}, 1, 60000) == 1);
    NEED(ibv_get_async_event(end->context, &event) == 0);
    ibv_ack_async_event(&event);
    return event.event_type;
}

static void writes_and_reads(void)
{
    static const uint32_t sizes[] = {0, 1, 8, 60, 129, 4097, 70001, (1 << 20) + 65, (3 << 19) + 3};

    pair_connect("", (struct end){0});
    fill(&a);
    for (size_t i = 0; i < 4 * sizeof sizes / sizeof *sizes; i++) {
        uint32_t bytes = sizes[i / 4];
        char *target = (char *)b.words + i;
        struct work work = {.flags = bytes <= 60 && i % 2 ? IBV_SEND_INLINE : 0,
                            .bytes = bytes,
                            .relaxed = i % 4,
                            .remote_address = (uintptr_t)target};

        memset(target, 0, bytes + 1);
        CU_ASSERT(!outcome(work) && memcmp(target, a.words, bytes) == 0 && !target[bytes]);
        work = (struct work){IBV_WR_RDMA_READ, .local = WORDS / 2, .bytes = bytes,
                             .remote_address = (uintptr_t)target};
        memset(a.words + WORDS / 2, 0, bytes);
        CU_ASSERT(!outcome(work) && memcmp(a.words + WORDS / 2, a.words, bytes) == 0);
    }
    pair_close();
}

static void adds_and_swaps(void)
{
    pair_connect("", (struct end){0});
    b.words[0] = 5;
    CU_ASSERT(!outcome((struct work){ADDING, .bytes = 8, .operand = -7}));
    CU_ASSERT(a.words[0] == 5 && b.words[0] == (uint64_t)-2);
    CU_ASSERT(!outcome((struct work){IBV_WR_ATOMIC_CMP_AND_SWP, .bytes = 8, .operand = 5}));
    CU_ASSERT(a.words[0] == (uint64_t)-2 && b.words[0] == (uint64_t)-2);
    CU_ASSERT(!outcome((struct work){IBV_WR_ATOMIC_CMP_AND_SWP, .bytes = 8, .operand = -2}));
    CU_ASSERT(b.words[0] == (uint64_t)-1);
    pair_close();
}

static void sends_wait_for_receives(void)
{
    struct ibv_cq *cq;
    void *owner;

    pair_connect("", (struct end){.notifies = true});
    fill(&b);
    NEED(!post(&b, &a, (struct work){IBV_WR_SEND_WITH_IMM, .bytes = 24, .operand = 77}));
    NEED(
        !post(&b, &a, (struct work){IBV_WR_RDMA_WRITE_WITH_IMM, IBV_SEND_SIGNALED, .operand = 78}));
    usleep(3000);
    NEED(!ibv_req_notify_cq(a.cq, 0) && !post_receive(&a, 10, 32) && !post_receive(&a, 20, 32));
    CU_ASSERT(!ibv_get_cq_event(a.channel, &cq, &owner) && cq == a.cq && owner == &a);
    CU_ASSERT(ibv_destroy_cq(cq) && violated("unacknowledged"));
    ibv_ack_cq_events(cq, 1);

    struct ibv_wc wc = completion(&a);
    CU_ASSERT(wc.opcode == IBV_WC_RECV && wc.wr_id == 10 && wc.byte_len == 24 && wc.imm_data == 77);
    CU_ASSERT(a.words[10] == b.words[0] && !a.words[11] && a.words[13] == b.words[2]);
    wc = completion(&a);
    CU_ASSERT(wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM && wc.wr_id == 20 && wc.imm_data == 78 &&
              wc.wc_flags == IBV_WC_WITH_IMM && wc.qp_num == a.qp->qp_num);
    wc = completion(&b);
    CU_ASSERT(wc.wr_id == 1 && wc.opcode == IBV_WC_RDMA_WRITE);

    NEED(!post_receive(&b, 10, 16) && !post_receive(&b, 20, 16));
    CU_ASSERT(outcome((struct work){IBV_WR_SEND, .bytes = 17}) == IBV_WC_REM_INV_REQ_ERR);
    CU_ASSERT(violated("meets a receive of 16"));
    CU_ASSERT_EQUAL(completion(&b).status, IBV_WC_LOC_LEN_ERR);
    CU_ASSERT_EQUAL(completion(&b).status, IBV_WC_WR_FLUSH_ERR);
    pair_close();
}

static void queues_have_limits(void)
{
    pair_connect("ATOMICS=0", (struct end){0});
    CU_ASSERT(post(&a, &b, (struct work){0, IBV_SEND_INLINE, .bytes = 61}) && violated("inline"));
    CU_ASSERT(post(&a, &b, (struct work){ADDING, .bytes = 8}) && violated("lacks operation"));
    for (int i = 0; i < DEPTH; i++)
        NEED(!post(&a, &b, (struct work){0, i == 9 ? IBV_SEND_SIGNALED : 0, .bytes = 8}));
    CU_ASSERT_EQUAL(post(&a, &b, word), ENOMEM);
    CU_ASSERT_EQUAL(completion(&a).wr_id, 9);
    while (!post(&a, &b, word))
        continue;
    CU_ASSERT_EQUAL(a.filled, DEPTH + 10);
    for (int i = 0; i < 5; i++)
        CU_ASSERT_EQUAL(post_receive(&b, 0, 16), i < 4 ? 0 : ENOMEM);
    pair_close();

    pair_connect("", (struct end){.cq_entries = 3});
    for (int i = 0; i < 5; i++)
        NEED(!post(&a, &b, (struct work){0, IBV_SEND_SIGNALED, .bytes = 8}));
    CU_ASSERT(violated("completion queue overrun") && next_event(&a) == IBV_EVENT_CQ_ERR);
    pair_close();
}

#define FAULT(settings, status, text, ...)                                                         \
    do {                                                                                           \
        pair_connect(settings, (struct end){0});                                                   \
        struct ibv_mr *theirs = ibv_reg_mr(b.pd, b.words, 8, IBV_ACCESS_REMOTE_READ);              \
        struct ibv_mr *mine = ibv_reg_mr(a.pd, a.words, 8, 0);                                     \
        CU_ASSERT(outcome((struct work){__VA_ARGS__}) == (status) && violated(text));              \
        NEED(!ibv_dereg_mr(theirs) && !ibv_dereg_mr(mine));                                        \
        pair_close();                                                                              \
    } while (0)

static void checks_keys_bounds_and_access(void)
{
    FAULT("", IBV_WC_REM_ACCESS_ERR, "never issued", .bytes = 8, .rkey = 1);
    FAULT("", IBV_WC_REM_ACCESS_ERR, "region's rkey", .bytes = 8, .rkey = b.strict->lkey);
    FAULT("", IBV_WC_REM_ACCESS_ERR, "on mlx5_0", .bytes = 8, .rkey = a.strict->rkey);
    FAULT("", IBV_WC_REM_ACCESS_ERR, "outside rkey", .bytes = 9, .remote = WORDS - 1);
    FAULT("", IBV_WC_REM_ACCESS_ERR, "outside", .bytes = 1, .remote_address = (size_t)b.words - 1);
    FAULT("", IBV_WC_REM_ACCESS_ERR, "lacks access", .bytes = 8, .rkey = theirs->rkey);
    FAULT("", IBV_WC_REM_ACCESS_ERR, "lacks access", ADDING, .bytes = 8, .rkey = theirs->rkey);
    FAULT("", IBV_WC_LOC_PROT_ERR, "outside lkey", .bytes = 9, .lkey = mine->lkey);
    FAULT("", IBV_WC_LOC_PROT_ERR, "on mlx5_1", .bytes = 8, .lkey = b.strict->lkey);
    FAULT("", IBV_WC_LOC_PROT_ERR, "lacks access", ADDING, .bytes = 8, .lkey = mine->lkey);
    FAULT("", IBV_WC_LOC_LEN_ERR, "eight bytes", ADDING, .bytes = 4);
    FAULT("", IBV_WC_REM_INV_REQ_ERR, "aligned", ADDING, .bytes = 8,
          .remote_address = (size_t)b.words + 4);
    FAULT("ATOMICS=1,0", IBV_WC_REM_INV_REQ_ERR, "no atomics", ADDING, .bytes = 8);
    FAULT("MAX_MESSAGE=99", IBV_WC_LOC_LEN_ERR, "largest message", .bytes = 100);
    FAULT("MAX_MESSAGE=100,99", IBV_WC_REM_INV_REQ_ERR, "target's largest", .bytes = 100);
}

static void an_error_stops_both_ends(void)
{
    pair_connect("DELAY_US=2000", (struct end){0});
    struct ibv_mr *gone = ibv_reg_mr(b.pd, b.words, 8, ALL_ACCESS);
    uint32_t stale = gone->rkey;

    ibv_dereg_mr(gone);
    a.words[0] = 1;
    NEED(!post(&a, &b, word) && !post(&a, &b, (struct work){.bytes = 8, .rkey = stale}));
    NEED(!post(&a, &b, (struct work){.remote = 1, .bytes = 8, .relaxed = true}));
    struct ibv_wc wc = completion(&a);
    CU_ASSERT(wc.wr_id == 1 && wc.status == IBV_WC_REM_ACCESS_ERR);
    wc = completion(&a);
    CU_ASSERT(wc.wr_id == 2 && wc.status == IBV_WC_WR_FLUSH_ERR);
    CU_ASSERT(b.words[0] == 1 && b.words[1] == 0);
    CU_ASSERT_EQUAL(next_event(&b), IBV_EVENT_QP_ACCESS_ERR);
    CU_ASSERT(!post(&b, &a, word) && completion(&b).status == IBV_WC_WR_FLUSH_ERR);
    pair_close();
}

static void links_and_peers_fail(void)
{
    pair_connect("FAIL_LINK=3", (struct end){0});
    CU_ASSERT(!outcome(word));
    CU_ASSERT(!outcome(word));
    CU_ASSERT(outcome(word) == IBV_WC_RETRY_EXC_ERR && next_event(&a) == IBV_EVENT_PORT_ERR);
    pair_close();

    pair_connect("", (struct end){0});
    nic_model_fail_link(1);
    CU_ASSERT(outcome(word) == IBV_WC_RETRY_EXC_ERR && next_event(&b) == IBV_EVENT_PORT_ERR);
    pair_close();

    pair_connect("", (struct end){0});
    ibv_destroy_qp(b.qp);
    b.qp = NULL;
    CU_ASSERT_EQUAL(outcome(word), IBV_WC_RETRY_EXC_ERR);
    pair_close();
}

static void retries_last_only_so_long(void)
{
    for (int hasty = 0; hasty < 2; hasty++) {
        pair_open("", (struct end){0});
        struct ibv_qp_attr route = end_route(&a, &b);
        route.timeout = hasty ? 5 : 20;
        route.rnr_retry = 2;
        NEED(!end_connect(&a, route) &&
             !post(&a, &b, (struct work){0, IBV_SEND_SIGNALED, .bytes = 8}));
        usleep(3000);
        NEED(hasty || !end_connect(&b, end_route(&b, &a)));
        CU_ASSERT_EQUAL(completion(&a).status, hasty ? IBV_WC_RETRY_EXC_ERR : IBV_WC_SUCCESS);
        CU_ASSERT(hasty ||
                  outcome((struct work){.opcode = IBV_WR_SEND}) == IBV_WC_RNR_RETRY_EXC_ERR);
        pair_close();
    }
}

static void reaches_another_process_until(int signal)
{
    struct twin peer = twin_fork(signal == SIGSTOP ? "TIMEOUT_MS=1000" : "");
    pid_t child = peer.child;

    if (!child)
        _exit((int)read(peer.fd, &child, 1));

    struct work work = {.bytes = 3 << 19, .rkey = peer.relaxed, .remote_address = peer.address};
    fill(&a);
    CU_ASSERT(!outcome(work));
    CU_ASSERT(!outcome((struct work){ADDING, .local = WORDS - 1, .bytes = 8, .operand = 3,
                                     .rkey = peer.relaxed, .remote_address = peer.address}));
    CU_ASSERT_EQUAL(a.words[WORDS - 1], a.words[0]);
    a.words[0] += 3;
    work.opcode = IBV_WR_RDMA_READ;
    work.local = WORDS / 2;
    CU_ASSERT(!outcome(work) && memcmp(a.words, a.words + WORDS / 2, work.bytes) == 0);

    NEED(!kill(child, signal) && waitpid(child, NULL, WUNTRACED) == child);
    CU_ASSERT_EQUAL(outcome(work), IBV_WC_RETRY_EXC_ERR);
    if (signal == SIGSTOP)
        NEED(!kill(child, SIGKILL) && waitpid(child, NULL, 0) == child);
    close(peer.fd);
    pair_close();
}

static void reaches_another_process(void)
{
    reaches_another_process_until(SIGKILL);
    reaches_another_process_until(SIGSTOP);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(writes_and_reads),
        TEST(adds_and_swaps),
        TEST(sends_wait_for_receives),
        TEST(queues_have_limits),
        TEST(checks_keys_bounds_and_access),
        TEST(an_error_stops_both_ends),
        TEST(links_and_peers_fail),
        TEST(retries_last_only_so_long),
        TEST(reaches_another_process),
    };
    return SUITE_RUN(argc, argv, tests);
}
