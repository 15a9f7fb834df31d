/* The device side's bytes, against what rdma-core's own header writes and reads. */
#include <infiniband/mlx5dv.h>
#include <string.h>

#include <gdactl/device.h>

#include "tests/support/suite.h"

#define QUEUE 0xabc123U
#define POISON 0x5a

union block {
    uint64_t words[GDA_MLX5_WORDS];
    struct {
        struct mlx5_wqe_ctrl_seg control;
        struct mlx5_wqe_raddr_seg remote;
        union {
            struct mlx5_wqe_data_seg data;
            struct mlx5_wqe_atomic_seg atomic;
            struct mlx5_wqe_inl_data_seg inlined;
        };
        struct mlx5_wqe_data_seg result;
    };
};

static const struct gda_wqe sample = {
    .remote = UINT64_C(0x0102030405060708),
    .local = UINT64_C(0x1112131415161718),
    .operand = UINT64_C(0xf1f2f3f4f5f6f7f8),
    .remote_key = 0x21222324,
    .local_key = 0x31323334,
};

/* `expected` has all but its first two segments. Nothing past the last may be touched. */
static void compare(union block expected, struct gda_wqe work, uint8_t opcode, uint8_t segments)
{
    static const uint64_t indices[] = {0, 5, 0x1234, 0xffff, 0x10000, UINT64_MAX};
    static const uint8_t ours[] = {0, GDA_MLX5_SIGNALLED, GDA_MLX5_FENCED};
    static const uint8_t theirs[] = {0, MLX5_WQE_CTRL_CQ_UPDATE, MLX5_WQE_CTRL_FENCE};
    union block found;

    expected.remote =
        (struct mlx5_wqe_raddr_seg){htobe64(work.remote), htobe32(work.remote_key), 0};
    memset((char *)&expected + 16 * (size_t)segments, POISON,
           sizeof expected - 16 * (size_t)segments);
    for (size_t i = 0; i < sizeof indices / sizeof *indices; i++) {
        work.flags = ours[i % 3];
        memset(&found, POISON, sizeof found);
        gda_mlx5_encode(found.words, QUEUE, indices[i], &work, ours[i / 3]);
        mlx5dv_set_ctrl_seg(&expected.control, (uint16_t)indices[i], opcode, 0, QUEUE,
                            theirs[i % 3] | theirs[i / 3], segments, 0, 0);
        CU_ASSERT(memcmp(found.words, expected.words, sizeof found.words) == 0);
    }
}

static void writes_and_reads(void)
{
    static const uint32_t lengths[] = {GDA_MLX5_INLINE + 1, 0x010203, 1U << 30};
    struct gda_wqe work = sample;
    union block expected = {{0}};

    for (size_t i = 0; i < sizeof lengths / sizeof *lengths; i++) {
        work.bytes = lengths[i];
        mlx5dv_set_data_seg(&expected.data, work.bytes, work.local_key, work.local);
        work.opcode = GDA_MLX5_WRITE;
        compare(expected, work, MLX5_OPCODE_RDMA_WRITE, 3);
        work.opcode = GDA_MLX5_READ;
        compare(expected, work, MLX5_OPCODE_RDMA_READ, 3);
    }
}

static void inline_writes_of_every_length_and_alignment(void)
{
    alignas(8) char source[GDA_MLX5_INLINE + 8];
    struct gda_wqe work = sample;

    for (size_t i = 0; i < sizeof source; i++)
        source[i] = (char)(0x80 + i);
    work.opcode = GDA_MLX5_WRITE;
    for (work.bytes = 1; work.bytes <= GDA_MLX5_INLINE; work.bytes++) {
        for (const char *start = source; start < source + 8; start++) {
            union block expected = {{0}};
            expected.inlined.byte_count = htobe32(work.bytes | MLX5_INLINE_SEG);
            memcpy((char *)&expected + 32 + sizeof expected.inlined, start, work.bytes);
            work.local = (uintptr_t)start;
            compare(expected, work, MLX5_OPCODE_RDMA_WRITE,
                    (uint8_t)(2 + (work.bytes + 4 + 15) / 16));
        }
    }
}

static void atomics_and_empty_requests(void)
{
    struct gda_wqe work = sample;
    union block expected = {{0}};

    work.opcode = GDA_MLX5_ADD;
    work.bytes = 8;
    expected.atomic.swap_add = htobe64(work.operand);
    mlx5dv_set_data_seg(&expected.result, 8, work.local_key, work.local);
    compare(expected, work, MLX5_OPCODE_ATOMIC_FA, 4);
    work.opcode = GDA_MLX5_NOP;
    compare(expected, work, MLX5_OPCODE_NOP, 1);
}

static void doorbells(void)
{
    struct mlx5_wqe_ctrl_seg expected;
    uint64_t doorbell = 0;
    uint32_t record = 0;

    gda_mlx5_ring(&record, &doorbell, QUEUE, 0x71234, false);
    mlx5dv_set_ctrl_seg(&expected, 0x1234, 0, 0, QUEUE, 0, 0, 0, 0);
    CU_ASSERT_EQUAL(record, htobe32(0x1234));
    CU_ASSERT(memcmp(&doorbell, &expected, sizeof doorbell) == 0);
}

static void completions(void)
{
    union {
        struct mlx5_cqe64 entries[4];
        uint64_t words[4 * GDA_MLX5_WORDS];
    } ring = {{{.op_own = MLX5_CQE_INVALID << 4},
               {.op_own = MLX5_CQE_REQ << 4, .wqe_counter = htobe16(0xfe01), .signature = 0xff},
               {.op_own = MLX5_CQE_REQ_ERR << 4}}};

    CU_ASSERT_EQUAL(gda_mlx5_completion(ring.words, 4, 0).kind, GDA_MLX5_UNWRITTEN);
    CU_ASSERT_EQUAL(gda_mlx5_completion(ring.words, 4, 1).kind, GDA_MLX5_DONE);
    CU_ASSERT_EQUAL(gda_mlx5_completion(ring.words, 4, 1).index, 0xfe01);
    CU_ASSERT_EQUAL(gda_mlx5_completion(ring.words, 4, 2).kind, GDA_MLX5_FAILED);
    CU_ASSERT_EQUAL(gda_mlx5_completion(ring.words, 4, 5).kind, GDA_MLX5_UNWRITTEN);
    mlx5dv_set_cqe_owner(&ring.entries[1], 1);
    CU_ASSERT_EQUAL(gda_mlx5_completion(ring.words, 4, 5).kind, GDA_MLX5_DONE);
    CU_ASSERT_EQUAL(gda_mlx5_completion(ring.words, 4, 9).kind, GDA_MLX5_UNWRITTEN);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(writes_and_reads),
        TEST(inline_writes_of_every_length_and_alignment),
        TEST(atomics_and_empty_requests),
        TEST(doorbells),
        TEST(completions),
    };

    return SUITE_RUN(argc, argv, tests);
}
