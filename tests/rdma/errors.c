/* How a failure ends the waits of both ranks, and what it is called. */
#include <gdactl/device.h>

#include "dataplane/net/rdma/rdma.h"
#include "tests/nic/model.h"
#include "tests/rdma/rig.h"

static bool says(const char *text)
{
    return strstr(gda_last_error(), text) != NULL;
}

/* The sender waits for a signal and not for its queue, and the receiver has sent nothing. */
static void cut_link(struct rank *self)
{
    struct rig rig =
        rig_open(self, (gda_comm_options){.nics = "mlx5_0,mlx5_1", .channels = 2}, RIG_BYTES);
    gda_host_channel second = {rig.comm, rig.peer.peer, 1};

    ranks_barrier();
    if (self->rank == 0)
        nic_model_fail_link(1);
    /* All but the first fail only as "flushed". */
    for (int i = 0; self->rank == 0 && i < 50; i++)
        MUST(gda_host_put(second, RIG_AT(rig, 0), RIG_AT(rig, 0), 100,
                          &(gda_call){i < 49 ? GDA_DEFER : GDA_RING, NULL}));
    CHECK(gda_host_wait(rig.peer, gda_until(0, 1), GDA_FOREVER) == GDA_ERR_ABORTED);
    CHECK(says("mlx5_1 to rank 1 (on ") && says("channel 1") && says("retry") &&
          says("a link is down"));
    CHECK(rig_counters(&rig, 1).errors == !self->rank && rig_counters(&rig, 0).errors == 0);
    CHECK(gda_host_flush(second) == GDA_ERR_ABORTED);
    CHECK(gda_comm_destroy(rig.comm) == GDA_ERR_ABORTED);
    ranks_barrier();
    CHECK(nic_model_counts().live == 0);
}

static void a_dead_link_ends_every_wait_with_its_first_cause(void)
{
    rig_run_both("", cut_link);
}

static void lose_nic(struct rank *self)
{
    struct rig rig =
        rig_open(self, (gda_comm_options){.nics = self->rank ? "mlx5_1" : NULL}, RIG_BYTES);

    ranks_barrier();
    if (self->rank == 0)
        nic_model_fail_device(1);
    CHECK_FAILS(gda_host_wait(rig.peer, gda_until(0, 1), GDA_FOREVER), GDA_ERR_SYSTEM,
                "mlx5_1 (on ");
    CHECK(gda_comm_destroy(rig.comm) == GDA_ERR_SYSTEM);
}

static void a_nic_that_fails_while_idle_is_noticed(void)
{
    rig_run(GDA_PATH_DIRECT, "", lose_nic);
}

static void fill_dead_queue(struct rank *self)
{
    struct rig rig = rig_open(self, (gda_comm_options){0}, RIG_BYTES);
    gda_dev_window window;
    gda_dev_comm comm;
    gda_status status = GDA_OK;

    MUST(gda_comm_handle(rig.comm, &comm));
    MUST(gda_window_handle(rig.window, &window));
    ranks_barrier();
    nic_model_fail_link(0);
    gda_channel peer = gda_channel_to(&comm, rig.peer.peer, 0);
    while (status == GDA_OK)
        status = gda_put(gda_thread(), peer, gda_at(window, 0), gda_at(window, 8), 8, NULL);
    CHECK(status == GDA_ERR_ABORTED && gda_flush(gda_thread(), peer) == status);
    CHECK_FAILS(gda_comm_destroy(rig.comm), GDA_ERR_ABORTED, "a link is down");
}

static void a_kernel_that_waits_for_room_is_let_go(void)
{
    rig_run_both("", fill_dead_queue);
}

/* Rank 1 plays dead. */
static void lose_keys(struct rank *self)
{
    struct rig rig = rig_open(self, (gda_comm_options){0}, RIG_BYTES);
    struct rdma_region *region = &rig.window->registration->region;

    ranks_barrier();
    if (self->rank == 1) {
        pthread_mutex_lock(&rig.comm->net.lock);
        CHECK(ibv_dereg_mr(region->relaxed[0]) == 0);
        region->relaxed[0] = NULL;
    }
    ranks_barrier();
    if (self->rank == 0) {
        MUST(gda_host_put(rig.peer, RIG_AT(rig, 0), RIG_AT(rig, 0), 100, NULL));
        CHECK_FAILS(gda_host_wait(rig.peer, gda_until(0, 1), GDA_FOREVER), GDA_ERR_ABORTED,
                    "remote access error: the rank has ended");
    }
    ranks_barrier();
    if (self->rank == 1) {
        gda_comm_abort(rig.comm, NULL);
        pthread_mutex_unlock(&rig.comm->net.lock);
    }
    CHECK(gda_comm_destroy(rig.comm) == GDA_ERR_ABORTED);
}

static void a_rank_whose_keys_go_first_has_ended_too(void)
{
    rig_run_both("TOLERATE=1", lose_keys);
}

static void abort_and_leave(struct rank *self)
{
    struct rig rig = rig_open(self, (gda_comm_options){0}, RIG_BYTES);
    gda_status status = GDA_OK;

    ranks_barrier();
    if (self->rank == 1)
        gda_comm_abort(rig.comm, "out of time");
    while (self->rank == 0 && status == GDA_OK)
        status = gda_host_put(rig.peer, RIG_AT(rig, 0), RIG_AT(rig, 8), 8, NULL);
    CHECK_FAILS(gda_comm_destroy(rig.comm), GDA_ERR_ABORTED,
                "rank 1 aborted the communicator: out of time");
}

static void a_rank_that_aborts_is_not_taken_for_a_dead_link(void)
{
    rig_run_both("", abort_and_leave);
}

static void free_with_work_deferred(struct rank *self)
{
    struct rig rig = rig_open(self, (gda_comm_options){.channels = 2}, RIG_BYTES);
    gda_host_channel second = {rig.comm, rig.peer.peer, 1};
    gda_window *source = NULL;

    MUST(gda_window_alloc(rig.comm, 4096, &source));
    memset(source->base, 7, 4096);
    MUST(gda_host_put(second, RIG_AT(rig, 0), (gda_host_place){source, 0}, 4096,
                      &(gda_call){GDA_DEFER, NULL}));
    MUST(gda_window_free(source));
    CHECK(rig.window->base[0] == 7 && rig.window->base[4095] == 7);
    rig_close(&rig);
}

static void a_window_outlives_the_puts_from_it(void)
{
    rig_run_both("", free_with_work_deferred);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(a_dead_link_ends_every_wait_with_its_first_cause),
        TEST(a_nic_that_fails_while_idle_is_noticed),
        TEST(a_kernel_that_waits_for_room_is_let_go),
        TEST(a_rank_whose_keys_go_first_has_ended_too),
        TEST(a_rank_that_aborts_is_not_taken_for_a_dead_link),
        TEST(a_window_outlives_the_puts_from_it),
    };

    ranks_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}
