/* The direct path's queues made through DevX, and what becomes of them when that fails. */
#include "dataplane/net/rdma/qp.h"
#include "tests/nic/model.h"
#include "tests/rdma/rig.h"

static struct setup {
    const char *model;
    const char *why;   /* rank 0's queues are on the host */
    bool peer_on_host; /* by its own choice */
    unsigned channels; /* default: 3 */
    gda_doorbell doorbell;
} setup;

static gda_comm_options options_for(const struct rank *self)
{
    return (gda_comm_options){.nics = self->rank ? "mlx5_1" : "mlx5_0",
                              .channels = setup.channels ? setup.channels : 3,
                              /* A NIC that does not answer is given a quarter of this. */
                              .timeout = strstr(setup.model, "deaf") ? 6 * GDA_SECOND : 0,
                              .traffic_class = 106,
                              .service_level = 3,
                              .doorbell = setup.doorbell,
                              .queues = self->rank && setup.peer_on_host ? GDA_MEMORY_HOST
                                                                         : GDA_MEMORY_GPU};
}

static bool uses_devx(const struct rig *rig)
{
    const struct rdma *rdma = *rig->comm->net.peers[rig->peer.peer].shared;

    CHECK(gda_comm_path(rig->comm, rig->peer.peer) == GDA_PATH_DIRECT);
    return rdma->peers[rig->peer.peer].queues->devx.qp;
}

static void exercise(struct rank *self)
{
    struct rig rig = rig_open(self, options_for(self), 8 * RIG_BYTES);
    const char *why = gda_comm_passed_over(rig.comm, GDA_PATH_DIRECT);

    gda_fail(GDA_OK, "%s: %s", setup.model, why);
    if (self->rank == 0 && setup.why)
        CHECK(!uses_devx(&rig) && strstr(why, "queues are in host memory") &&
              strstr(why, setup.why));
    else
        CHECK(setup.why || uses_devx(&rig) == !(self->rank && setup.peer_on_host));
    rig_exercise(&rig);
    rig_close(&rig);
}

static void try_each(const struct setup *setups, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        setup = setups[i];
        rig_run(GDA_PATH_DIRECT, setup.model, exercise);
        CU_ASSERT_EQUAL(nic_model_counts().live, 0);
    }
}

static void they_connect_on_each_kind_of_fabric(void)
{
    static const struct setup setups[] = {
        {.model = "GIDS=holes MTU=4096,512"}, {.model = "GIDS=ipv6 ROUTE_MTU=1024"},
        {.model = "SLOW_LOOKUPS=5"},          {.model = "LINK=ib PARTITIONS=limited"},
        {.model = "LINK=ib SUBNET=1,2"},      {"ECE=7", .peer_on_host = true},
    };
    try_each(setups, sizeof setups / sizeof *setups);
}

static void host_queues_take_their_place_and_say_why(void)
{
    static const struct setup setups[] = {
        {"DEVX=no,yes", .why = "mlx5_0 cannot register memory with DevX"},
        {"DEVX=refuses,yes", .why = "DevX queue pair: firmware status 0x3, syndrome 0x5eed"},
        {"DEVX=deaf,yes", .why = "mlx5_0 failed the loopback check"},
        {"DEVX=astray,yes", .why = "on connecting: mlx5_0 to rank 1"},
        {"DEVX=yes,astray", .why = "failed on connecting"},
        {"DEVX=astray ROUTE_MTU=1024", .why = "retry counter exceeded"},
        {"", "the engine is to ring", .doorbell = GDA_DOORBELL_ENGINE},
    };
    try_each(setups, sizeof setups / sizeof *setups);
}

static void run_kernels(struct rank *self)
{
    /* Enough to wrap the NIC's 16-bit counter. */
    unsigned lanes = on_gpu ? 512 : 2, rounds = 65536 / (2 * lanes) + 8;
    struct rig rig = rig_open(self, options_for(self), KERNEL_FLOOD_BYTES(2 * lanes, rounds));

    CHECK(uses_devx(&rig));
    rig_launch(&rig, (struct kernel_args){KERNEL_FLOOD, 2, lanes, .rounds = rounds});
    rig_close(&rig);
}

static void many_threads_share_one(void)
{
    setup = (struct setup){"DELAY_US=2", .channels = 1};
    rig_run(GDA_PATH_DIRECT, setup.model, run_kernels);
}

static bool polls;

/* The engine is held, or it could learn from the NIC first. */
static void put_and_poll(const struct rig *rig)
{
    const struct rdma *rdma = *rig->comm->net.peers[1].shared;
    struct gda_sq *queue = rdma_shared_queues(rdma) + (rdma->peers[1].queues - rdma->queues);

    pthread_mutex_lock(&rig->comm->net.lock);
    MUST(gda_host_put(rig->peer, RIG_AT(*rig, 0), RIG_AT(*rig, 0), 100, NULL));
    for (uint64_t end = gda_deadline(60 * GDA_SECOND); !queue->shadow->failure && gda_now() < end;)
        CHECK(!gda_sq_poll(queue, queue->reserved));
    pthread_mutex_unlock(&rig->comm->net.lock);
}

static void cut_link(struct rank *self)
{
    struct rig rig = rig_open(self, options_for(self), RIG_BYTES);

    CHECK(uses_devx(&rig));
    ranks_barrier();
    if (self->rank == 0) {
        nic_model_fail_link(0);
        if (polls)
            put_and_poll(&rig);
        else
            MUST(gda_host_put(rig.peer, RIG_AT(rig, 0), RIG_AT(rig, 0), 100, NULL));
        CHECK_FAILS(gda_host_wait(rig.peer, gda_until(0, 1), GDA_FOREVER), GDA_ERR_ABORTED,
                    on_gpu  ? "a link is down"
                    : polls ? "retry counter exceeded"
                            : "with queues=host the NIC would say");
    }
    ranks_barrier();
    gda_comm_abort(rig.comm, NULL);
    CHECK(gda_comm_destroy(rig.comm) == GDA_ERR_ABORTED);
}

static void a_dead_link_ends_a_wait_whether_or_not_it_polls_the_queue(void)
{
    setup = (struct setup){.model = ""};
    polls = !on_gpu; /* only a CPU's queue can be polled from here */
    rig_run(GDA_PATH_DIRECT, "", cut_link);
    polls = false;
    rig_run(GDA_PATH_DIRECT, "", cut_link);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(they_connect_on_each_kind_of_fabric),
        TEST(host_queues_take_their_place_and_say_why),
        TEST(many_threads_share_one),
        TEST(a_dead_link_ends_a_wait_whether_or_not_it_polls_the_queue),
    };

    ranks_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}
