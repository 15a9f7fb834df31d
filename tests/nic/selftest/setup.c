/* What the model says of its devices, and what it checks while objects are made and connected. */
#include <dlfcn.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/nic/selftest/rig.h"

static const struct work word = {.bytes = 8};

static void loads_by_name_and_version(void)
{
    void *verbs = dlopen("libibverbs.so.1", RTLD_NOW), *mlx5 = dlopen("libmlx5.so.1", RTLD_NOW);

    NEED(verbs && mlx5);
    CU_ASSERT(dlsym(verbs, "nic_model_counts") && dlsym(mlx5, "nic_model_counts"));
    CU_ASSERT(dlvsym(verbs, "ibv_reg_mr_iova2", "IBVERBS_1.8") != NULL);
    CU_ASSERT(dlvsym(mlx5, "mlx5dv_init_obj", "MLX5_1.2") != NULL);
}

static void describes_each_nic(void)
{
    struct ibv_device_attr_ex device;
    struct ibv_port_attr port;
    int count = 0;

    pair_open("NICS=3 MTU=4096,1024 PORT=up,down ATOMICS=1,0 MAX_MESSAGE=99 MLX5=yes,no",
              (struct end){0});
    struct ibv_device **list = ibv_get_device_list(&count);
    NEED(list && count == 3 && !list[3]);
    CU_ASSERT_STRING_EQUAL(ibv_get_device_name(list[2]), "mlx5_2");
    CU_ASSERT(mlx5dv_is_supported(list[0]) && !mlx5dv_is_supported(list[2]));
    ibv_free_device_list(list);
    CU_ASSERT(!ibv_query_port(a.context, 1, &port) && port.state == IBV_PORT_ACTIVE &&
              port.active_mtu == IBV_MTU_4096 && port.max_msg_sz == 99);
    CU_ASSERT(!ibv_query_port(b.context, 1, &port) && port.state == IBV_PORT_DOWN &&
              port.active_mtu == IBV_MTU_1024);
    CU_ASSERT(!ibv_query_device_ex(b.context, NULL, &device) &&
              device.orig_attr.atomic_cap == IBV_ATOMIC_NONE);
    CU_ASSERT_EQUAL(mlx5dv_query_device(b.context, &(struct mlx5dv_context){0}), EOPNOTSUPP);
    pair_close();
}

static void connects_on_every_fabric(void)
{
    static const struct {
        const char *settings;
        int index;
        uint8_t first_byte;
    } fabrics[] = {{"MTU=512,2048", 3, 0},
                   {"GIDS=ipv6", 3, 0x20},
                   {"GIDS=link-local", 1, 0xfe},
                   {"GIDS=holes", 11, 0},
                   {"LINK=ib", 0, 0xfe}};

    for (size_t i = 0; i < sizeof fabrics / sizeof *fabrics; i++) {
        pair_connect(fabrics[i].settings, (struct end){0});
        CU_ASSERT_EQUAL(end_route(&b, &a).ah_attr.grh.sgid_index, fabrics[i].index);
        CU_ASSERT_EQUAL(end_route(&b, &a).ah_attr.grh.dgid.raw[0], fabrics[i].first_byte);
        CU_ASSERT_EQUAL(outcome(word), IBV_WC_SUCCESS);
        pair_close();
    }
    pair_open("GIDS=ipv4,ipv6", (struct end){0});
    CU_ASSERT_EQUAL(end_connect(&a, end_route(&a, &b)), ENETUNREACH);
    pair_close();
}

/* Spoils one attribute of a's route, which modify_qp must refuse. */
#define REFUSED(change, text)                                                                      \
    do {                                                                                           \
        struct ibv_qp_attr attr = end_route(&a, &b);                                               \
        attr.change;                                                                               \
        CU_ASSERT(end_connect(&a, attr) == EINVAL && violated(text));                              \
        NEED(!end_step(&a, attr, IBV_QPS_RESET));                                                  \
    } while (0)

static void checks_each_change_of_state(void)
{
    struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT, .port_num = 1};
    int mask = IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX;
    struct ibv_gid_entry entry;
    union ibv_gid gid;

    pair_open("GIDS=holes MTU=1024", (struct end){0});
    CU_ASSERT_EQUAL(ibv_query_gid_ex(a.context, 1, 3, &entry, 0), ENODATA);
    CU_ASSERT(!ibv_query_gid(a.context, 1, 3, &gid) && !gid.global.interface_id);
    CU_ASSERT(end_step(&a, init, IBV_QPS_RTS) && violated("no change leads"));
    CU_ASSERT(ibv_modify_qp(a.qp, &init, mask) && violated("lacks attributes 0x8"));
    CU_ASSERT(ibv_modify_qp(a.qp, &init, mask | IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY) &&
              violated("takes no"));
    CU_ASSERT(post(&a, &b, word) && violated("before the queue is ready"));
    CU_ASSERT(post_receive(&a, 0, 16) && violated("in reset"));
    REFUSED(ah_attr.grh.sgid_index = 3, "hole");
    REFUSED(ah_attr.grh.sgid_index = 1, "router");
    REFUSED(ah_attr.grh.sgid_index = 6, "router");
    REFUSED(ah_attr.grh.hop_limit = 1, "router");
    REFUSED(ah_attr.is_global = 0, "global route");
    REFUSED(ah_attr.sl = 16, "service level");
    REFUSED(path_mtu = IBV_MTU_2048, "MTU");
    REFUSED(max_rd_atomic = 17, "out of range");
    CU_ASSERT(!end_connect(&a, end_route(&a, &b)) && !end_connect(&b, end_route(&b, &a)));
    CU_ASSERT_EQUAL(outcome(word), IBV_WC_SUCCESS);
    pair_close();
}

/* Spoils one attribute of b's route, which only a's first read reveals. */
#define MISMATCHED(settings, change, text)                                                         \
    do {                                                                                           \
        pair_open(settings, (struct end){0});                                                      \
        struct ibv_qp_attr mine = end_route(&a, &b), theirs = end_route(&b, &a);                   \
        change;                                                                                    \
        NEED(!end_connect(&a, mine) && !end_connect(&b, theirs));                                  \
        CU_ASSERT(outcome((struct work){IBV_WR_RDMA_READ, .bytes = 8}) && violated(text));         \
        pair_close();                                                                              \
    } while (0)

static void checks_that_both_ends_agree(void)
{
    MISMATCHED("MTU=4096,1024", mine.path_mtu = IBV_MTU_4096, "1024 here and 4096");
    MISMATCHED("", mine.sq_psn = 5, "sequence numbers");
    MISMATCHED("", mine.ah_attr.grh.dgid.raw[15]++, "not this port's");
    MISMATCHED("LINK=ib", mine.ah_attr.dlid++, "not this port's");
    MISMATCHED("", theirs.dest_qp_num++, "connected to");
    MISMATCHED("", theirs.max_dest_rd_atomic = 1, "exceeds this end's 1");
    MISMATCHED("", mine.max_rd_atomic = 0, "above zero");
    MISMATCHED("", theirs.qp_access_flags = IBV_ACCESS_REMOTE_WRITE, "queue pair lacks");
}

static void checks_registrations(void)
{
    int fd = memfd_create("dmabuf", 0);
    NEED(fd >= 0 && !ftruncate(fd, 8192));

    pair_connect("", (struct end){0});
    CU_ASSERT(!ibv_reg_mr(b.pd, b.words, 8, IBV_ACCESS_REMOTE_WRITE) && violated("LOCAL_WRITE"));
    CU_ASSERT(!ibv_reg_mr(b.pd, b.words, 0, 0) && violated("empty"));
    CU_ASSERT(!ibv_reg_mr(b.pd, (void *)4096, 8, 0) && errno == EFAULT);
    CU_ASSERT(!ibv_reg_dmabuf_mr(b.pd, 8, 8, 16, fd, 0) && violated("within a page"));
    CU_ASSERT(!ibv_reg_dmabuf_mr(b.pd, 8, 8192, 8, fd, 0) && violated("beyond"));
    CU_ASSERT(!ibv_reg_dmabuf_mr(b.pd, 8, 8, 8, -1, 0) && violated("not open"));

    struct ibv_mr *mr = ibv_reg_dmabuf_mr(b.pd, 4104, 16, 0x7008, fd, ALL_ACCESS);
    uint64_t seen = 0;
    NEED(mr);
    a.words[0] = 42;
    CU_ASSERT(!outcome((struct work){.bytes = 8, .rkey = mr->rkey, .remote_address = 0x7010}));
    CU_ASSERT(pread(fd, &seen, 8, 4112) == 8 && seen == 42);
    ibv_dereg_mr(mr);
    close(fd);
    pair_close();

    rig_settings("RELAXED=refused");
    CU_ASSERT(!end_open(&a) && a.strict && !a.relaxed && errno == EINVAL);
    pair_close();
}

static void checks_the_order_of_release(void)
{
    pair_open("", (struct end){.raw = true});
    CU_ASSERT(ibv_destroy_cq(a.cq) == EBUSY && violated("completion queue is released"));
    CU_ASSERT(ibv_dealloc_pd(a.parent) == EBUSY && violated("protection domain is released"));
    CU_ASSERT(ibv_dealloc_td(a.td) == EBUSY && violated("thread domain is released"));
    CU_ASSERT(ibv_close_device(a.context) && violated("context is released"));
    CU_ASSERT_EQUAL(nic_model_counts().live, 8 + 6);
    pair_close();
}

static void fails_each_call_in_turn(void)
{
    uint64_t before = nic_model_counts().failed_calls, nth = 0;

    rig_settings("");
    for (bool opened = false; !opened; pair_close()) {
        nic_model_fail_call(++nth);
        a.raw = true;
        opened = end_open(&a);
    }
    nic_model_fail_call(0);
    CU_ASSERT(nth == 11 && nic_model_counts().failed_calls == before + 10);
    rig_settings("FAIL_CALL=3");
    CU_ASSERT(!end_open(&a) && a.context && !a.pd);
    pair_close();
}

static bool aborts(const char *settings)
{
    int status = 0;
    pid_t child = fork();

    if (child == 0) {
        signal(SIGABRT, SIG_DFL);
        pair_open(settings, (struct end){0});
        post(&a, &b, word);
        _exit(0);
    }
    return waitpid(child, &status, 0) == child && WIFSIGNALED(status) &&
           WTERMSIG(status) == SIGABRT;
}

static void aborts_on_a_violation_or_a_bad_setting(void)
{
    CU_ASSERT(!aborts(""));
    CU_ASSERT(aborts("TOLERATE=0"));
    CU_ASSERT(aborts("ATOMIC=0"));
    CU_ASSERT(aborts("MTU=4096,1500"));
    CU_ASSERT(aborts("NICS=9"));
    CU_ASSERT(aborts("SEED=1,2"));
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(loads_by_name_and_version),
        TEST(describes_each_nic),
        TEST(connects_on_every_fabric),
        TEST(checks_each_change_of_state),
        TEST(checks_that_both_ends_agree),
        TEST(checks_registrations),
        TEST(checks_the_order_of_release),
        TEST(fails_each_call_in_turn),
        TEST(aborts_on_a_violation_or_a_bad_setting),
    };
    return SUITE_RUN(argc, argv, tests);
}
