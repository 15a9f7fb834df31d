/* Two network namespaces as two hosts, each with two ranks, a docker0 and link-local addresses. */
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <unistd.h>

#include "tests/engine/spy.h"
#include "tests/engine/traffic.h"

/* The first and the second host's address on the link between them, or NULL for none. */
static const char *const *addresses;

static bool shell(const char *command)
{
    return system(command) == 0; /* NOLINT(cert-env33-c,bugprone-command-processor) */
}

static void move_in(struct rank *self)
{
    char text[400];
    int pids[4], pid = getpid(), host = self->rank / 2;

    CHECK(self->rank % 2 || unshare(CLONE_NEWNET) == 0);
    MUST(gda_comm_share(self->comm, &pid, sizeof pid, pids));
    snprintf(text, sizeof text, "/proc/%d/ns/net", pids[2 * host]);
    int fd = open(text, O_RDONLY | O_CLOEXEC);
    CHECK(fd >= 0 && setns(fd, CLONE_NEWNET) == 0 && close(fd) == 0);
    snprintf(text, sizeof text, "ip link add eth0 type veth peer name eth0 netns %d", pids[2]);
    CHECK(self->rank || shell(text));
    ranks_barrier();
    snprintf(text, sizeof text,
             "set -e; ip link add docker0 type veth peer name veth1; "
             "ip address add 198.51.100.1/24 dev docker0; ip address add 169.254.0.%d/16 dev eth0; "
             "%s ip address add %s dev eth0; for name in lo docker0 veth1 eth0; do ip link set "
             "$name up; done",
             1 + host, addresses ? "" : ":", addresses ? addresses[host] : "");
    CHECK(self->rank % 2 || shell(text));
    ranks_barrier();
}

static void connect_across(struct rank *self)
{
    struct spy spy = {0};
    gda_comm_options options = spy_options(&spy, self, 0);
    gda_comm *comm = NULL;

    move_in(self);
    if (!addresses) {
        CHECK_FAILS(gda_comm_create(&options, &comm), GDA_ERR_UNREACHABLE,
                    "has no address that leads there");
        options.paths = GDA_PATH_MAPPED;
        CHECK_FAILS(gda_comm_create(&options, &comm), GDA_ERR_UNREACHABLE,
                    "; mapped: not every peer is on this host");
        return;
    }
    MUST(gda_comm_create(&options, &comm));
    for (int peer = 0; peer < self->size; peer++)
        CHECK(gda_comm_path(comm, peer) ==
              (peer / 2 == self->rank / 2 ? GDA_PATH_MAPPED : GDA_PATH_TCP));
    CHECK(strstr(gda_comm_passed_over(comm, GDA_PATH_MAPPED), "this host") != NULL);
    MUST(spy_use(comm));
    MUST(gda_comm_destroy(comm));
}

static uint64_t bytes_sent_on(const char *interface)
{
    FILE *file = fopen("/proc/thread-self/net/dev", "re");
    char line[400];
    uint64_t bytes = 0;

    while (file && fgets(line, sizeof line, file)) {
        char *at = strstr(line, interface);
        at = at ? strchr(at, ':') + 1 : NULL;
        for (int column = 0; at && column < 9; column++)
            bytes = strtoull(at, &at, 10);
    }
    if (file)
        fclose(file);
    return bytes;
}

static void move_in_with_two_links(struct rank *self)
{
    char text[200];
    int pids[4], pid = getpid();

    move_in(self);
    MUST(gda_comm_share(self->comm, &pid, sizeof pid, pids));
    snprintf(text, sizeof text, "ip link add eth1 type veth peer name eth1 netns %d", pids[2]);
    CHECK(self->rank || shell(text));
    ranks_barrier();
    snprintf(text, sizeof text, "ip address add 203.0.113.%d/24 dev eth1 && ip link set eth1 up",
             1 + self->rank / 2);
    CHECK(self->rank % 2 || shell(text));
    ranks_barrier();
}

/* No setting but `interface` tells of the second link. */
static void use_two_links(struct rank *self)
{
    enum {
        COUNT = 1 << 18,
    };
    static float numbers[COUNT];
    struct spy spy = {0};
    gda_comm_options options = spy_options(&spy, self, 0);
    gda_comm *comm = NULL;

    move_in_with_two_links(self);
    options.interface = "eth*";
    options.channels = 0;
    MUST(gda_comm_create(&options, &comm));
    numbers[COUNT - 1] = (float)self->rank;
    MUST(gda_all_reduce(numbers, numbers, COUNT, GDA_FLOAT32, GDA_SUM, comm, NULL));
    CHECK(comm->boot.channels == 2 && numbers[COUNT - 1] == 6);
    MUST(gda_comm_destroy(comm));
    CHECK(bytes_sent_on("eth0") > sizeof numbers / 4 && bytes_sent_on("eth1") > sizeof numbers / 4);
}

static void a_collective_uses_every_interface_that_is_given(void)
{
    addresses = (const char *const[]){"192.0.2.1/24", "192.0.2.2/24"};
    ranks_run((struct world){4, .body = use_two_links});
}

/* The second host's packets vanish, and the first host's have no way out. */
static void take_first_link_down(void)
{
    CHECK(shell("ip link set eth0 down"));
}

/* Data still reaches the first host, but no acknowledgement leaves it. */
static void mute_second_link(void)
{
    CHECK(shell("ip route add blackhole 203.0.113.2"));
}

static void survive_cuts(struct rank *self)
{
    static const struct {
        void (*cut)(void);
        const char *mend, *interface;
    } cuts[] = {{take_first_link_down, "ip link set eth0 up", "eth0"},
                {mute_second_link, "ip route del blackhole 203.0.113.2", "eth1"}};
    struct spy spy = {0};
    gda_comm_options options = spy_options(&spy, self, 0);
    struct traffic traffic;
    gda_comm *comm = NULL;

    move_in_with_two_links(self);
    /* A link that is dormant still carries, but its host lists it last. */
    CHECK(self->rank != 2 || shell("ip link set eth0 mode dormant state dormant"));
    ranks_barrier();
    options.interface = "eth*";
    options.channels = 0;
    options.failover = GDA_SWITCH_ON;
    options.retry_time = 100 * GDA_MILLISECOND;
    MUST(gda_comm_create(&options, &comm));
    traffic_open(&traffic, comm, self->rank ^ 2);
    for (unsigned i = 0; i < 2; i++) {
        traffic_round(&traffic, self->rank ? NULL : cuts[i].cut, 2);
        CHECK(self->rank || shell(cuts[i].mend));
        traffic_await_return(&traffic);
        uint64_t before = bytes_sent_on(cuts[i].interface);
        traffic_round(&traffic, NULL, 0);
        CHECK(bytes_sent_on(cuts[i].interface) > before + 50000);
    }
    bool reported = strstr(gda_comm_passed_over(comm, GDA_PATH_TCP), "it has failed over"), all[4];
    MUST(gda_comm_share(self->comm, &reported, sizeof reported, all));
    CHECK(all[0] || all[2]);
    MUST(gda_comm_destroy(comm));
}

static void traffic_leaves_a_link_that_is_cut_and_returns_to_it(void)
{
    addresses = (const char *const[]){"192.0.2.1/24", "192.0.2.2/24"};
    ranks_run((struct world){4, .body = survive_cuts});
}

static uint64_t unacknowledged(const gda_comm *comm, int *rank)
{
    const struct gda_open_transport *tcp = &comm->net.opened[0];
    return tcp->transport->unacknowledged(tcp->state, rank);
}

static void cut_link(struct rank *self)
{
    struct spy spy = {0};
    gda_comm_options options = spy_options(&spy, self, GDA_PATH_MAPPED | GDA_PATH_TCP);
    gda_comm *comm = NULL;
    int silent = -1;

    move_in(self);
    MUST(gda_comm_create(&options, &comm));
    CHECK(!unacknowledged(comm, &silent));
    ranks_barrier();
    CHECK(self->rank != 2 || shell("ip address flush dev eth0"));
    ranks_barrier();
    if (self->rank == 0) {
        MUST(gda_host_signal((gda_host_channel){comm, 2, 0}, (gda_increment){0, 1}, NULL));
        for (int polls = 0; polls < 3000 && !unacknowledged(comm, &silent); polls++)
            ranks_sleep(10000);
        CHECK(silent == 2);
    }
    ranks_barrier();
    gda_comm_abort(comm, NULL);
    CHECK(gda_comm_destroy(comm) == GDA_ERR_ABORTED);
}

static void a_host_that_is_cut_off_shows_as_unacknowledged_data(void)
{
    addresses = (const char *const[]){"192.0.2.1/24", "192.0.2.2/24"};
    ranks_run((struct world){4, .body = cut_link});
}

static void run(const char *const *given)
{
    addresses = given;
    ranks_run((struct world){4, .body = connect_across});
}

static void hosts_with_one_name_are_told_apart_and_connect_over_ipv4(void)
{
    run((const char *const[]){"192.0.2.1/24", "192.0.2.2/24"});
}

static void they_connect_over_ipv6_alone(void)
{
    run((const char *const[]){"2001:db8::1/64 nodad", "2001:db8::2/64 nodad"});
}

static void docker0_and_link_local_addresses_are_no_way_across(void)
{
    run(NULL);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(hosts_with_one_name_are_told_apart_and_connect_over_ipv4),
        TEST(they_connect_over_ipv6_alone),
        TEST(a_host_that_is_cut_off_shows_as_unacknowledged_data),
        TEST(a_collective_uses_every_interface_that_is_given),
        TEST(traffic_leaves_a_link_that_is_cut_and_returns_to_it),
        TEST(docker0_and_link_local_addresses_are_no_way_across),
    };

    if (!shell("unshare --net sh -c 'ip link add v0 type veth && ip address add ::2 dev v0'"))
        suite_skip("it takes root, iproute2 and IPv6 to make two hosts of network namespaces");
    ranks_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}
