/* Links are cut under the verbs path: the model's, or else those of the Soft-RoCE machine. */
#include <dlfcn.h>
#include <stdio.h>

#include "dataplane/net/rdma/qp.h"
#include "tests/engine/spy.h"
#include "tests/engine/traffic.h"

static void (*model_fail_link)(unsigned index), (*model_restore_link)(unsigned index);
static unsigned cuts, seed, cut_link;

static void set_link(unsigned link, bool up)
{
    char command[40];

    snprintf(command, sizeof command, "ip link set veth%u %s", 2 * link, up ? "up" : "down");
    if (model_fail_link)
        (up ? model_restore_link : model_fail_link)(link);
    else
        CHECK(system(command) == 0); /* NOLINT(cert-env33-c,bugprone-command-processor) */
}

static void cut(void)
{
    ranks_sleep((unsigned)rand_r(&seed) % 200);
    set_link(cut_link, false);
}

static gda_status create(struct rank *self, struct spy *spy, uint64_t timeout, gda_comm **comm)
{
    gda_comm_options options = spy_options(spy, self, GDA_PATH_DIRECT | GDA_PATH_VERBS);

    options.nics = model_fail_link ? "mlx5_0,mlx5_1" : self->rank ? "rxe1,rxe3" : "rxe0,rxe2";
    options.interface = "lo";
    options.channels = 2;
    options.timeout = timeout;
    options.failover = GDA_SWITCH_ON;
    options.retry_time = (model_fail_link ? 20 : 500) * GDA_MILLISECOND;
    return gda_comm_create(&options, comm);
}

static void survive_cuts(struct rank *self)
{
    struct spy spy = {0};
    struct traffic traffic;
    gda_comm *comm = NULL;

    MUST(create(self, &spy, 120 * GDA_SECOND, &comm));
    CHECK(strstr(gda_comm_passed_over(comm, GDA_PATH_DIRECT), "failover is on") != NULL);
    traffic_open(&traffic, comm, !self->rank);
    for (unsigned i = 0; i < cuts; i++) {
        if (self->rank == 0)
            cut_link = (unsigned)rand_r(&seed) % 2;
        traffic_round(&traffic, self->rank ? NULL : cut,
                      self->rank ? 0 : (unsigned)rand_r(&seed) % (TRAFFIC_STEPS + 1));
        if (self->rank == 0)
            set_link(cut_link, true);
        /* Mostly the next cut finds traffic on its detour, or on the way back. */
        if (i % 8 == 7 || i + 1 == cuts)
            traffic_await_return(&traffic);
    }
    pthread_mutex_lock(&comm->net.lock);
    for (unsigned channel = 0; channel < 2; channel++) {
        const struct rdma_qp *qp = comm->net.peers[!self->rank].endpoints[channel].state;
        CHECK(qp->nic == channel);
    }
    pthread_mutex_unlock(&comm->net.lock);
    CHECK(self->rank || strstr(gda_comm_passed_over(comm, GDA_PATH_VERBS), "it has failed over: "));
    MUST(gda_comm_destroy(comm));
}

static void every_call_happens_once_through_seeded_cuts(void)
{
    cuts = model_fail_link ? 200 : 6;
    ranks_run((struct world){2, .body = survive_cuts});
}

static void so_it_does_without_atomics_or_a_route(void)
{
    cuts = 24;
    setenv("NIC_MODEL_ATOMICS", "1,0", 1);
    setenv("NIC_MODEL_NO_ROUTE", "1", 1);
    ranks_run((struct world){2, .body = survive_cuts});
    unsetenv("NIC_MODEL_ATOMICS");
    unsetenv("NIC_MODEL_NO_ROUTE");
}

static void lose_both(struct rank *self)
{
    struct spy spy = {0};
    gda_comm *comm = NULL;

    MUST(create(self, &spy, 60 * GDA_SECOND, &comm));
    ranks_barrier();
    pthread_mutex_lock(&comm->net.lock);
    comm->boot.timeout = GDA_SECOND;
    pthread_mutex_unlock(&comm->net.lock);
    set_link((unsigned)self->rank, false);
    ranks_barrier();
    gda_host_channel peer = {comm, !self->rank, 0};
    MUST(gda_host_signal(peer, (gda_increment){0, 1}, NULL));
    CHECK_FAILS(gda_host_wait(peer, (gda_condition){0, false, 1}, GDA_FOREVER), GDA_ERR_ABORTED,
                "cannot fail over to another link to rank ");
    ranks_barrier();
    CHECK(gda_comm_destroy(comm) == GDA_ERR_ABORTED);
}

static void losing_every_link_is_an_error(void)
{
    ranks_run((struct world){2, .body = lose_both});
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(every_call_happens_once_through_seeded_cuts),
        TEST(so_it_does_without_atomics_or_a_route),
        TEST(losing_every_link_is_an_error),
    };
    void *library = dlopen("libibverbs.so.1", RTLD_NOW);

    *(void **)&model_fail_link = dlsym(library, "nic_model_fail_link");
    *(void **)&model_restore_link = dlsym(library, "nic_model_restore_link");
    ranks_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}
