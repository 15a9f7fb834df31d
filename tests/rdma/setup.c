/* Which addresses, NICs and path ranks choose, and what they say when there is none. */
#include "dataplane/net/rdma/qp.h"
#include "tests/nic/model.h"
#include "tests/rdma/rig.h"

#define BOTH_NICS "mlx5_0,mlx5_1:1"

static struct fabric {
    const char *model;
    const char *nics[2]; /* by rank; default: each has one of its own */
    const char *gid;
    gda_status status;
    gda_path path;   /* the one that auto takes */
    const char *why; /* the error, or why the path before that one was passed over */
} fabric;

static gda_comm_options options_for(const struct rank *self)
{
    const char *nics = fabric.nics[self->rank], *own = self->rank ? "mlx5_1" : "mlx5_0";
    /* A NIC that does not answer is given a quarter of the deadline. */
    uint64_t timeout = strstr(fabric.model, "deaf") ? 10 * GDA_SECOND : 0;

    return (gda_comm_options){
        .nics = nics ? nics : own, .gid = fabric.gid, .channels = 3, .timeout = timeout};
}

static void choose_path(struct rank *self)
{
    struct rig rig;
    gda_status status = rig_try_open(self, options_for(self), RIG_BYTES, &rig);

    if (fabric.status != GDA_OK) {
        CHECK_FAILS(status, fabric.status, fabric.why);
        return;
    }
    MUST(status);
    const char *why = gda_comm_passed_over(rig.comm, (gda_path)(fabric.path / 2));
    gda_fail(GDA_OK, "%s: %s", fabric.model, why);
    CHECK(gda_comm_path(rig.comm, rig.peer.peer) == fabric.path);
    CHECK(!fabric.why || strstr(why, fabric.why));
    rig_exercise(&rig);
    rig_close(&rig);
}

#define TRY_EACH(paths, fabrics)                                                                   \
    for (size_t i = 0; i < sizeof(fabrics) / sizeof *(fabrics); i++) {                             \
        fabric = (fabrics)[i];                                                                     \
        rig_run(paths, fabric.model, choose_path);                                                 \
        CU_ASSERT_EQUAL(nic_model_counts().live, 0);                                               \
    }

static void awkward_fabrics_work(void)
{
    static const struct fabric fabrics[] = {
        {"GIDS=holes", .path = GDA_PATH_DIRECT},
        {"GIDS=ipv6", .path = GDA_PATH_DIRECT},
        {"GIDS=link-local", .path = GDA_PATH_DIRECT},
        {"GIDS=pod", {"mlx5_0", "mlx5_0"}, .path = GDA_PATH_DIRECT},
        {"SLOW_LOOKUPS=3", .path = GDA_PATH_DIRECT},
        {"LINK=ib PARTITIONS=limited", .path = GDA_PATH_DIRECT},
        {"LINK=ib SUBNET=1,2", .path = GDA_PATH_DIRECT},
        {"LINK=ib SUBNET=1", .path = GDA_PATH_DIRECT},
        {"ECE=7,0 OLD_KERNEL=1", .path = GDA_PATH_DIRECT},
        {"MTU=4096,512", .path = GDA_PATH_DIRECT},
        {"RELAXED=yes,ignored", .path = GDA_PATH_DIRECT},
        {"NICS=3", {"mlx5_2", BOTH_NICS}, .path = GDA_PATH_DIRECT},
        {"NICS=3 ATOMICS=1,0,1", {BOTH_NICS ",mlx5_2", BOTH_NICS}, .path = GDA_PATH_VERBS},
    };
    TRY_EACH(RIG_AUTO, fabrics)
}

static void auto_says_why_it_passed_a_path_over(void)
{
    static const struct fabric fabrics[] = {
        {"MLX5=yes,no", .path = GDA_PATH_VERBS, .why = "rank 1: mlx5_1 is not an mlx5"},
        {"MLX5=deaf,yes", .path = GDA_PATH_VERBS,
         .why = "rank 0: mlx5_0 failed the loopback check"},
        {"ATOMICS=1,0", .path = GDA_PATH_VERBS, .why = "rank 1: mlx5_1 has no atomics"},
        {"ATOMICS=1,fail", .path = GDA_PATH_VERBS, .why = "rank 1: mlx5_1 has no atomics"},
        {"PORT=up,down", .path = GDA_PATH_TCP, .why = "rank 1: the port of mlx5_1 is not active"},
        {"NICS=1", .path = GDA_PATH_TCP, .why = "rank 1: libibverbs finds no mlx5_1"},
        {"", {"", NULL}, .path = GDA_PATH_TCP, .why = "rank 0: it has no RDMA NIC"},
        {"LINK=ib,roce", .path = GDA_PATH_TCP, .why = "no kind of link and address in common"},
        /* Only trying shows that the link-local addresses which both have are no use. */
        {"GIDS=ipv4,ipv6 TOLERATE=1", .path = GDA_PATH_TCP, .why = "on connecting"},
        {"NICS=3 GIDS=ipv4,ipv6,ipv4 TOLERATE=1",
         {"mlx5_2", BOTH_NICS},
         .path = GDA_PATH_TCP,
         .why = "on connecting"},
        {"SLOW_LOOKUPS=1000", .path = GDA_PATH_TCP, .why = "Connection timed out"},
        {"", .gid = "10.99.0.0/16", .path = GDA_PATH_TCP,
         .why = "no GID that the gid setting takes"},
    };
    TRY_EACH(RIG_AUTO, fabrics)
}

/* Here `why` is what is said of `path`, though direct is still taken. */
static void make_do(struct rank *self)
{
    struct rig rig = rig_open(self, options_for(self), RIG_BYTES);
    const char *why = gda_comm_passed_over(rig.comm, fabric.path);

    gda_fail(GDA_OK, "%s: %s", fabric.model, why);
    CHECK(gda_comm_path(rig.comm, rig.peer.peer) == GDA_PATH_DIRECT && strstr(why, fabric.why));
    rig_exercise(&rig);
    rig_close(&rig);
}

static void what_falls_short_is_worked_around_and_reported(void)
{
    static const struct fabric fabrics[] = {
        {"ROUTE_MTU=1024", .path = GDA_PATH_DIRECT, .why = "with an MTU of 1024"},
        {"PORT=down,up",
         {BOTH_NICS, BOTH_NICS},
         .path = GDA_PATH_VERBS,
         .why = "left out: the port of mlx5_0"},
        {"LINK=ib,roce",
         {BOTH_NICS, BOTH_NICS},
         .path = GDA_PATH_VERBS,
         .why = "not both InfiniBand or both RoCE"},
        /* One reason does not hide the next, nor does an unallowed path hide either. */
        {"PORT=down,up RELAXED=refused",
         {BOTH_NICS, BOTH_NICS},
         .path = GDA_PATH_DIRECT,
         .why = "see gdactl doctor; writes are in strict order, which is slower: mlx5_1"},
    };
    for (size_t i = 0; i < sizeof fabrics / sizeof *fabrics; i++) {
        fabric = fabrics[i];
        rig_run(fabric.path | GDA_PATH_DIRECT, fabric.model, make_do);
    }
}

static void look_up_without_a_budget(struct rank *self)
{
    gda_comm *comm = NULL;

    MUST(rig_try(self, (gda_comm_options){0}, &comm));
    struct rdma *rdma = comm->net.opened[0].state;
    CHECK(comm->net.opened[0].transport->repair && rdma->retry_budget < (int64_t)(30 * GDA_SECOND));
    CHECK(strstr(gda_comm_passed_over(comm, GDA_PATH_VERBS), "accumulates, since a NIC cannot"));
    __atomic_store_n(&rdma->retry_budget, 0, __ATOMIC_RELAXED);
    ranks_barrier();
    uint64_t before = nic_model_counts().lookups;
    ranks_barrier();
    MUST(gda_host_signal((gda_host_channel){comm, self->rank ^ 2, 0}, gda_by(0, 1), NULL));
    MUST(gda_host_wait((gda_host_channel){comm, self->rank ^ 2, 0}, gda_until(0, 1), 0));
    ranks_barrier();
    CHECK(nic_model_counts().lookups - before == 2);
    MUST(gda_comm_destroy(comm));
}

/* Two more pairs connect, and each gives up at its first lookup. */
static void all_peers_draw_on_one_budget_for_slow_lookups(void)
{
    rig_path = GDA_PATH_VERBS | GDA_PATH_TCP;
    setenv("NIC_MODEL_SLOW_LOOKUPS", "1000", 1);
    ranks_run((struct world){4, look_up_without_a_budget, .paths = GDA_PATH_MAPPED});
    unsetenv("NIC_MODEL_SLOW_LOOKUPS");
}

static void use_many_channels(struct rank *self)
{
    struct rig rig = rig_open(self, (gda_comm_options){.channels = 32}, RIG_BYTES * 8);

    rig_exercise(&rig);
    CHECK(strstr(gda_comm_passed_over(rig.comm, GDA_PATH_DIRECT), "share doorbells, since mlx5_"));
    rig_close(&rig);
}

static void queues_share_doorbells_when_pages_run_short(void)
{
    rig_run(GDA_PATH_DIRECT, "DOORBELL_PAGES=12", use_many_channels);
}

static void use_default_channels(struct rank *self)
{
    struct rig rig =
        rig_open(self, (gda_comm_options){.nics = self->rank ? BOTH_NICS : NULL}, 1U << 20);

    MUST(gda_all_reduce(rig.window->base, rig.window->base, 1U << 20, GDA_UINT8, GDA_SUM, rig.comm,
                        NULL));
    CHECK(rig.comm->boot.channels == 2);
    CHECK(rig_counters(&rig, 0).bytes > 1U << 18 && rig_counters(&rig, 1).bytes > 1U << 18);
    rig_close(&rig);
}

static void a_collective_uses_each_nic_without_a_setting(void)
{
    rig_run_both("", use_default_channels);
}

static void reduce_on_rails(struct rank *self)
{
    static const size_t counts[] = {1, 1U << 16};
    gda_comm_options options = {.nics = self->rank % 2 ? "mlx5_1" : "mlx5_0", .team_size = 2};
    int32_t *values = malloc(sizeof *values * counts[1]);
    gda_comm *comm = NULL;

    MUST(values ? rig_try(self, options, &comm) : GDA_ERR_NO_MEMORY);
    for (const size_t *count = counts; count < counts + 2; count++) {
        for (size_t i = 0; i < *count; i++)
            values[i] = self->rank + 1;
        MUST(gda_all_reduce(values, values, *count, GDA_INT32, GDA_SUM, comm, NULL));
        CHECK(values[0] == 10 && values[*count - 1] == 10);
    }
    CHECK(gda_comm_path(comm, self->rank ^ 2) == GDA_PATH_DIRECT);
    CHECK(!*gda_comm_passed_over(comm, GDA_PATH_DIRECT));
    ranks_barrier();
    MUST(gda_host_signal((gda_host_channel){comm, self->rank ^ 3, 0}, gda_by(0, 1), NULL));
    MUST(gda_host_wait((gda_host_channel){comm, self->rank ^ 3, 0}, gda_until(0, 1), 0));
    CHECK(gda_comm_path(comm, self->rank ^ 3) == GDA_PATH_TCP);
    CHECK(strstr(gda_comm_passed_over(comm, GDA_PATH_DIRECT), "on connecting") != NULL);
    MUST(gda_comm_destroy(comm));
    free(values);
}

/* No packet passes between RoCE and InfiniBand. */
static void on_rails_that_are_not_joined_only_a_call_across_them_takes_tcp(void)
{
    rig_path = GDA_DEFAULT_PATHS;
    setenv("NIC_MODEL_LINK", "roce,ib", 1);
    ranks_run((struct world){4, reduce_on_rails, .paths = GDA_PATH_MAPPED});
    unsetenv("NIC_MODEL_LINK");
}

static void a_path_that_is_insisted_on_fails_with_its_reason(void)
{
    static const struct fabric fabrics[] = {
        {"MLX5=no", .status = GDA_ERR_UNREACHABLE, .why = "direct: rank 0: mlx5_0 is not an mlx5"},
        {"NICS=0", .status = GDA_ERR_UNREACHABLE,
         .why = "direct: rank 0: libibverbs finds no mlx5_0"},
        {"", {"mlx5_0", "mlx5_1:x"}, .status = GDA_ERR_INVALID, .why = "'mlx5_1:x' is not a NIC's"},
        {"", {"mlx5_0:0", NULL}, .status = GDA_ERR_INVALID, .why = "'mlx5_0:0' is not a NIC's"},
        {"", .gid = "256", .status = GDA_ERR_INVALID, .why = "the gid '256' is not"},
        {"", .gid = "10.0.0.0/33", .status = GDA_ERR_INVALID, .why = "is not an index"},
        {"", .gid = "fd00::/", .status = GDA_ERR_INVALID, .why = "is not an index"},
        {"", .gid = "-1", .status = GDA_ERR_INVALID, .why = "is not an index"},
    };
    TRY_EACH(GDA_PATH_DIRECT, fabrics)
}

/* The port is the NIC's index, and the Q_Key holds the ECE options. */
static struct ibv_qp_attr attributes_of(const struct rig *rig, unsigned channel)
{
    const struct rdma_qp *qp = rig->comm->net.peers[rig->peer.peer].endpoints[channel].state;
    struct ibv_qp_attr attributes = {0};

    CHECK(ibv_query_qp(qp->handle, &attributes, IBV_QP_AV | IBV_QP_PATH_MTU,
                       &(struct ibv_qp_init_attr){0}) == 0);
    attributes.port_num = (uint8_t)qp->nic;
    struct ibv_ece ece = {0};
    CHECK(ibv_query_ece(qp->handle, &ece) == 0);
    attributes.qkey = ece.options;
    return attributes;
}

static void apply_settings(struct rank *self)
{
    gda_comm_options options = {.nics = self->rank ? BOTH_NICS : "mlx5_0",
                                .channels = 3,
                                .traffic_class = 106,
                                .service_level = 3,
                                .gid = fabric.gid};
    struct rig rig = rig_open(self, options, RIG_BYTES);

    for (unsigned channel = 0; channel < 3; channel++) {
        struct ibv_qp_attr found = attributes_of(&rig, channel);
        CHECK(found.port_num == (self->rank ? channel % 2 : 0));
        CHECK(found.path_mtu == (channel % 2 ? IBV_MTU_1024 : IBV_MTU_4096));
        CHECK(found.qkey == (fabric.gid ? 0 : channel % 2 ? 2 : 3));
        CHECK(found.ah_attr.sl == 3 && found.ah_attr.grh.traffic_class == 106);
        CHECK(found.ah_attr.grh.dgid.raw[0] == (fabric.gid ? 0xfe : 0));
        CHECK(!fabric.gid || found.ah_attr.grh.sgid_index == (strcmp(fabric.gid, "0") != 0));
    }
    rig_close(&rig);
}

static void settings_and_ports_decide_each_connection(void)
{
    fabric.gid = NULL;
    rig_run(GDA_PATH_VERBS, "MTU=4096,1024 GIDS=holes ECE=3,6", apply_settings);
    fabric.gid = "0";
    rig_run(GDA_PATH_VERBS, "MTU=4096,1024 GIDS=link-local", apply_settings);
    fabric.gid = "fe80::/10";
    rig_run(GDA_PATH_VERBS, "MTU=4096,1024 GIDS=link-local", apply_settings);
}

static void apply_limits(struct rank *self)
{
    gda_comm_options options = {.mtu = self->rank ? 1500 : 0,
                                .pkey = 0x0002,
                                .retry_time = 100 * GDA_SECOND,
                                .nic_atomics = self->rank ? GDA_SWITCH_OFF : GDA_SWITCH_ON};
    struct rig rig = rig_open(self, options, RIG_BYTES);
    gda_comm *refused = NULL;

    CHECK(strstr(gda_comm_passed_over(rig.comm, GDA_PATH_DIRECT), "rank 1: mlx5_0 has no atomics"));
    struct ibv_qp_attr found = attributes_of(&rig, 0);
    CHECK(found.path_mtu == IBV_MTU_1024 && found.pkey_index == 2 && found.timeout == 22);
    CHECK(rig.window->handle.atomics != GDA_ATOMICS_NIC);
    rig_exercise(&rig);
    rig_close(&rig);
    CHECK_FAILS(rig_try(self, (gda_comm_options){.pkey = 0x8003}, &refused), GDA_ERR_UNREACHABLE,
                "mlx5_0 is not in partition 0x8003");
    CHECK_FAILS(rig_try(self, (gda_comm_options){.mtu = 255}, &refused), GDA_ERR_INVALID,
                "not an MTU");
}

static void the_mtu_partition_retries_and_atomics_can_be_set(void)
{
    rig_run(RIG_PATHS, "LINK=ib PARTITIONS=limited", apply_limits);
}

/* A failure may leave a slower way open, which must work. False once no call was the nth. */
static bool fail_call(struct rank *self, uint64_t nth, unsigned *failures)
{
    uint64_t failed = nic_model_counts().failed_calls;
    gda_status statuses[2];
    struct rig rig;

    ranks_barrier();
    if (self->rank == 0)
        nic_model_fail_call(nth);
    ranks_barrier();
    gda_comm_options options = {
        .nics = BOTH_NICS, .channels = 2, .queues = self->rank ? GDA_MEMORY_GPU : GDA_MEMORY_HOST};
    gda_status status = rig_try_open(self, options, RIG_BYTES, &rig);
    CHECK(status == GDA_OK || strstr(gda_last_error(), "mlx5_") ||
          strstr(gda_last_error(), "rank"));
    MUST(gda_comm_share(self->comm, &status, sizeof status, statuses));
    CHECK(statuses[0] == statuses[1]);
    *failures += status != GDA_OK;
    if (status == GDA_OK)
        rig_exercise(&rig);
    rig_close(&rig);
    ranks_barrier();
    CHECK(nic_model_counts().live == 0);
    return nic_model_counts().failed_calls != failed;
}

static void fail_each_call(struct rank *self)
{
    unsigned failures = 0;
    uint64_t nth = 1;

    while (fail_call(self, nth, &failures))
        nth++;
    nic_model_fail_call(0);
    CHECK(nth > 100 && failures > nth / 10);
}

static void each_verb_may_fail(void)
{
    rig_run(GDA_PATH_DIRECT, "DELAY_US=0", fail_each_call);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(awkward_fabrics_work),
        TEST(auto_says_why_it_passed_a_path_over),
        TEST(what_falls_short_is_worked_around_and_reported),
        TEST(all_peers_draw_on_one_budget_for_slow_lookups),
        TEST(queues_share_doorbells_when_pages_run_short),
        TEST(a_collective_uses_each_nic_without_a_setting),
        TEST(on_rails_that_are_not_joined_only_a_call_across_them_takes_tcp),
        TEST(a_path_that_is_insisted_on_fails_with_its_reason),
        TEST(settings_and_ports_decide_each_connection),
        TEST(the_mtu_partition_retries_and_atomics_can_be_set),
        TEST(each_verb_may_fail),
    };

    ranks_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}
