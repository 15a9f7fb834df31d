/* Teams on a host whose GPUs do not all reach each other. Only the first two cases need no model.
 */
#include <dlfcn.h>
#include <sched.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/bench/workload.h"
#include "tests/dataplane/stage.h"

#define BYTES ((size_t)256 << 10)

/* What a communicator is to be. `teams` has a digit for each rank. */
static struct expected {
    gda_peer_access setting;
    bool has_nic;
    const char *teams;
    const char *said;               /* by every rank; NULL where all GPUs are mapped */
    const char *cause;              /* by rank 0 */
    unsigned team_size;             /* where set, only the last team says anything of peer access */
    const char *trait;              /* of the model */
    bool own_pids;                  /* each rank is the first process of a PID namespace */
    enum gda_atomic_domain atomics; /* where set, of a window that accumulates */
} expected;

static void check_calls(struct rank *self, char *buffer)
{
    static const enum gda_func funcs[] = {GDA_FUNC_ALL_REDUCE, GDA_FUNC_ALL_TO_ALL};
    static const size_t counts[] = {2, 4096, BYTES / 4 / 4};

    for (size_t i = 0; i < 6; i++) {
        struct workload work = {funcs[i / 3],  GDA_INT32, GDA_SUM, 0,
                                counts[i % 3], i + 1,     buffer,  .recv = buffer + BYTES};
        uint64_t wrong = 0;
        MUST(workload_fill(self->comm, &work));
        ranks_barrier();
        MUST(workload_launch(self->comm, &work, GDA_SUM, self->stream));
        MUST(gda_comm_sync(self->comm, self->stream));
        MUST(workload_check(self->comm, &work, &wrong));
        CHECK(wrong == 0);
    }
}

static void check_put(struct rank *self, gda_window *window)
{
    gda_host_channel next = {self->comm, (self->rank + 1) % self->size, 0};
    gda_host_channel last = {self->comm, (self->rank + self->size - 1) % self->size, 0};
    int32_t word = 100 + self->rank;

    ranks_copy(self, gda_window_base(window), &word, 4);
    ranks_barrier();
    MUST(gda_host_put(next, (gda_host_place){window, 8}, (gda_host_place){window, 0}, 4, NULL));
    MUST(gda_host_signal(next, (gda_increment){0, 1}, NULL));
    MUST(gda_host_wait(last, gda_until(0, 1), GDA_DEFAULT_TIMEOUT));
    ranks_copy(self, &word, (char *)gda_window_base(window) + 8, 4);
    CHECK(word == 100 + last.peer);
}

/* What only one vendor's GPUs can do. */
static void check_vendor(struct rank *self, char *own)
{
    gda_window_options options = {sizeof options, NULL, .bytes = 4096};
    gda_window *window = NULL;
    uint8_t one = 0x40, sum = 0;

    ranks_copy(self, own, &one, 1);
    ranks_barrier();
    gda_status status =
        gda_all_reduce(own, own, 1, GDA_FLOAT8_E4M3_FNUZ, GDA_SUM, self->comm, self->stream);
    if (self->comm->device.backend->lacks_fnuz) {
        CHECK_FAILS(status, GDA_ERR_UNSUPPORTED, "FNUZ");
        return;
    }
    MUST(status);
    MUST(gda_comm_sync(self->comm, self->stream));
    ranks_copy(self, &sum, own, 1);
    CHECK(self->size == 3 && sum == 0x4c);

    int (*hip_malloc)(void **, size_t) = NULL;
    Dl_info model = {0};
    CHECK(dladdr(self->comm->device.backend, &model));
    *(void **)&hip_malloc = dlsym(dlopen(model.dli_fname, RTLD_NOW | RTLD_NOLOAD), "hipMalloc");
    CHECK(hip_malloc && hip_malloc(&options.base, options.bytes) == 0);
    CHECK_FAILS(gda_window_create(self->comm, &options, &window), GDA_ERR_INVALID,
                "coarse-grained");
}

static void check_comm(struct rank *self)
{
    const char *said = gda_comm_passed_over(self->comm, GDA_PATH_MAPPED);
    bool on_host = expected.said && strstr(expected.said, "host memory");
    gda_window *window = NULL;
    gda_buffer *buffer = NULL;
    void *own = NULL;

    for (int rank = 0; rank < self->size; rank++)
        CHECK(self->comm->boot.team_of[rank] == expected.teams[rank] - '0');
    if (expected.team_size && self->rank < (int)expected.team_size)
        CHECK(!gda_private_shape(self->comm).lacks_peer_access);
    else
        CHECK(expected.said ? strstr(said, expected.said) != NULL : !*said);
    CHECK(self->rank || !expected.cause || strstr(said, expected.cause));
    MUST(gda_window_alloc(self->comm, 2 * BYTES, &window));
    CHECK(window->handle.mapped == !on_host);
    check_calls(self, gda_window_base(window));
    check_put(self, window);
    if (expected.atomics) {
        gda_window_options options = {sizeof options, NULL, 8, GDA_WINDOW_ACCUMULATE};
        MUST(gda_window_create(self->comm, &options, &window));
        CHECK(window->handle.atomics == expected.atomics);
    }

    MUST(gda_mem_alloc(gda_comm_gpu(self->comm), 2 * BYTES, &own));
    MUST(gda_buffer_register(self->comm, own, 2 * BYTES, &buffer));
    if (on_host)
        CHECK_FAILS(gda_buffer_status(buffer), GDA_ERR_UNSUPPORTED, "no peer access");
    MUST(gda_buffer_deregister(buffer));
    check_vendor(self, own);
    MUST(gda_mem_free(own));
}

/* A GPU's driver looks its process up there. */
static bool mount_own_proc(void)
{
    return mount("none", "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 &&
           mount("proc", "/proc", "proc", 0, NULL) == 0;
}

/* Only a child enters the new namespace, and it goes on as the rank. */
static void enter_pid_namespace(void)
{
    int ending = 0;

    MUST(unshare(CLONE_NEWPID | CLONE_NEWNS) == 0 ? GDA_OK : GDA_ERR_SYSTEM);
    pid_t child = fork();
    if (child)
        _exit(child < 0 || waitpid(child, &ending, 0) != child || ending);
    CHECK(getpid() == 1);
    CHECK(mount_own_proc());
}

static void make_and_check(struct rank *self)
{
    gda_comm *comm = NULL;
    int outer;

    if (expected.own_pids)
        enter_pid_namespace();
    self->job.peer_access = expected.setting;
    self->job.team_size = expected.team_size;
    self->job.paths = expected.has_nic ? GDA_PATH_TCP : 0;
    MUST(gda_job_join(&self->job, &self->comm));
    if (expected.has_nic) { /* one that is not there, so that the teams talk by TCP */
        gda_exchange exchange;
        gda_comm_options options = stage_options(self, &exchange);
        options.nics = "absent_0:1";
        MUST(gda_comm_create(&options, &comm));
    }
    struct rank inner = *self;
    inner.comm = comm ? comm : self->comm;
    const struct gda_backend *backend = inner.comm->device.backend;
    MUST(backend->enter(gda_comm_gpu(inner.comm), &outer));
    MUST(backend->stream_open(&inner.stream));
    MUST(gda_private_stream_warm(inner.comm, inner.stream));
    ranks_barrier();
    check_comm(&inner);
    backend->stream_close(inner.stream);
    MUST(gda_comm_destroy(comm));
}

static void run(const char *gpus, struct expected wanted)
{
    setenv("MODEL_GPUS", gpus, 1);
    setenv("MODEL_TRAIT", wanted.trait ? wanted.trait : "", 1);
    expected = wanted;
    ranks_run((struct world){(int)strlen(wanted.teams), make_and_check, .unjoined = true});
}

static void the_setting_puts_staging_in_host_memory(void)
{
    run("000",
        (struct expected){GDA_PEER_ACCESS_OFF, false, "000", "host memory", .cause = "is off"});
}

static void ranks_need_not_share_a_pid_namespace(void)
{
    int ending = 0;
    pid_t child = fork();

    if (child == 0)
        _exit(unshare(CLONE_NEWPID | CLONE_NEWNS) != 0 || !mount_own_proc());
    if (waitpid(child, &ending, 0) == child && !ending && as_processes)
        run("000", (struct expected){.teams = "000", .own_pids = true});
    else
        printf("skipped: it needs processes, and the right to make namespaces ");
}

static void gpus_that_all_reach_each_other_are_one_team(void)
{
    run("000", (struct expected){.teams = "000"});
}

static void without_nics_a_host_stays_one_team(void)
{
    run("010", (struct expected){0, false, "000", "host memory", .cause = "rank 1"});
}

static void with_nics_the_pairs_that_work_form_teams(void)
{
    run("010", (struct expected){0, true, "010", "form 2 teams", .cause = "rank 1"});
}

/* A small team size stands for several hosts. */
static void one_bad_host_leaves_the_others_alone(void)
{
    run("0012", (struct expected){.teams = "0012", .said = "form 2 teams", .team_size = 2});
}

/* In the model, only a mapping of another process's memory can lose them. */
static void lost_stores_are_noticed(void)
{
    run("00A", (struct expected){0, true, "001", "form 2 teams", .cause = "are lost"});
}

static void pcie_between_numa_nodes_is_left_out_unless_asked_for(void)
{
    run("aab", (struct expected){0, false, "000", "host memory", .cause = "NUMA"});
    run("aab", (struct expected){GDA_PEER_ACCESS_ANY, .teams = "000"});
}

static void lost_atomics_are_noticed(void)
{
    run("000", (struct expected){0, false, "000", "host memory",
                                 "atomics between the GPUs are lost", .trait = "no-atomics"});
}

static void parts_of_one_gpu_go_through_host_memory(void)
{
    /* The rank that it names is the one whose descriptor came first. */
    run("012", (struct expected){0, false, "000", "host memory", "with rank ", .trait = "mig"});
}

static void hidden_gpus_are_judged_as_visible_ones_are(void)
{
    run("000",
        (struct expected){.teams = "000", .trait = "hidden", .atomics = GDA_ATOMICS_PROCESSORS});
    run("aaa", (struct expected){.teams = "000", .trait = "hidden", .atomics = GDA_ATOMICS_ENGINE});
    run("aab", (struct expected){0, false, "000", "host memory", "NUMA", .trait = "hidden"});
}

static void memory_with_only_fabric_handles_is_mapped(void)
{
    run("000", (struct expected){.teams = "000", .trait = "fabric"});
}

/* For the model of HIP. */
static void amd_gpus_that_need_an_hdp_flush_do_not_use_pcie(void)
{
    run("aaa", (struct expected){GDA_PEER_ACCESS_ANY, false, "000", "host memory", "HDP",
                                 .trait = "gfx1100"});
    run("000", (struct expected){0, false, "000", "host memory", "HDP", .trait = "gfx1100,hidden"});
    run("000", (struct expected){.teams = "000", .trait = "gfx1100"});
    run("aab", (struct expected){.teams = "000"});
}

static void check_device(struct rank *self)
{
    const struct gda_backend *backend = self->comm->device.backend;
    struct gda_block block;
    int outer, ordinary = 0;

    CHECK(self->comm->device.capacity == (strcmp(expected.trait, "green") ? 132 : 16));
    CHECK((backend->check(&ordinary, sizeof ordinary, GDA_AS_BUFFER) == GDA_OK) ==
          !strcmp(expected.trait, "grace"));
    MUST(backend->enter(1, &outer));
    MUST(backend->alloc(8, &block));
    backend->leave(outer);
    CHECK_FAILS(backend->check(block.base, 8, GDA_AS_BUFFER), GDA_ERR_INVALID, "is on GPU 1");
    MUST(backend->enable_peer_access(1, &block));
    CHECK(backend->check(block.base, 8, GDA_AS_BUFFER) == GDA_OK);
    CHECK_FAILS(backend->check(block.base, 8, GDA_AS_WINDOW), GDA_ERR_INVALID, "is on GPU 1");
    backend->free(&block);
}

static void a_rank_uses_the_sms_and_memory_that_its_kernels_can_have(void)
{
    static const char *const traits[] = {"", "green", "grace", "pool"};

    setenv("MODEL_GPUS", "00", 1);
    for (size_t i = 0; i < sizeof traits / sizeof *traits; i++) {
        setenv("MODEL_TRAIT", expected.trait = traits[i], 1);
        ranks_run((struct world){1, .body = check_device});
    }
}

static void join_in_vain(struct rank *self)
{
    CHECK(gda_gpu_count() == 0);
    CHECK_FAILS(gda_job_join(&self->job, &self->comm), GDA_ERR_UNSUPPORTED, "(driver 545)");
}

static void an_old_driver_is_refused_at_once(void)
{
    setenv("MODEL_TRAIT", "old-driver", 1);
    ranks_run((struct world){1, join_in_vain, .unjoined = true});
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(the_setting_puts_staging_in_host_memory),
        TEST(ranks_need_not_share_a_pid_namespace),
        TEST(gpus_that_all_reach_each_other_are_one_team),
        TEST(without_nics_a_host_stays_one_team),
        TEST(with_nics_the_pairs_that_work_form_teams),
        TEST(one_bad_host_leaves_the_others_alone),
        TEST(lost_stores_are_noticed),
        TEST(pcie_between_numa_nodes_is_left_out_unless_asked_for),
        TEST(lost_atomics_are_noticed),
        TEST(parts_of_one_gpu_go_through_host_memory),
        TEST(hidden_gpus_are_judged_as_visible_ones_are),
        TEST(memory_with_only_fabric_handles_is_mapped),
        TEST(amd_gpus_that_need_an_hdp_flush_do_not_use_pcie),
        TEST(a_rank_uses_the_sms_and_memory_that_its_kernels_can_have),
        TEST(an_old_driver_is_refused_at_once),
    };
    setenv("MODEL_GPUS", "000", 1);
    ranks_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}
