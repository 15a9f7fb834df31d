/* Fails each of one rank's allocations in turn, through set-up and tear-down, and takes its
 * descriptors away. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

#include "tests/engine/spy.h"

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): glibc's own names */
void *__libc_malloc(size_t size);
void *__libc_calloc(size_t nmemb, size_t size);
void __libc_free(void *ptr);
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

/* Only the calling thread counts, and not while it is in the exchange. */
static _Thread_local bool watching, in_exchange, struck;
static _Thread_local long countdown, held;

static bool strikes(void)
{
    bool now = watching && !in_exchange && countdown-- == 0;

    struck |= now;
    if (now)
        errno = ENOMEM; /* pthread_create insists on it */
    return now;
}

static void *counted(void *memory)
{
    held += memory && watching && !in_exchange;
    return memory;
}

__attribute__((visibility("default"))) void *malloc(size_t size)
{
    return strikes() ? NULL : counted(__libc_malloc(size));
}

__attribute__((visibility("default"))) void *calloc(size_t nmemb, size_t size)
{
    return strikes() ? NULL : counted(__libc_calloc(nmemb, size));
}

__attribute__((visibility("default"))) void free(void *ptr)
{
    held -= ptr && watching && !in_exchange;
    __libc_free(ptr);
}

static void pause_in_exchange(struct spy *spy, const void *all, size_t bytes)
{
    (void)spy, (void)bytes;
    in_exchange = !all;
}

static int count_entries(const char *path)
{
    DIR *folder = opendir(path);
    int count = 0;

    while (folder && readdir(folder))
        count++;
    if (folder)
        closedir(folder);
    return count;
}

/* Descriptors and mappings of shared memory. */
static int holdings(void)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    int count = count_entries("/proc/self/fd");
    char line[512];

    while (maps && fgets(line, sizeof line, maps))
        count += strstr(line, "memfd:gdactl") != NULL;
    if (maps)
        fclose(maps);
    return count;
}

static gda_status live_once(const gda_comm_options *options, char *own)
{
    gda_window_options sums = {sizeof sums, own, 64, GDA_WINDOW_ACCUMULATE};
    gda_window *window = NULL;
    gda_comm *comm = NULL;

    GDA_TRY(gda_comm_create(options, &comm));
    gda_status status = gda_window_create(comm, &sums, &window);
    if (status == GDA_OK)
        status = gda_window_free(window);
    gda_status destroyed = gda_comm_destroy(comm);
    return status == GDA_OK ? destroyed : status;
}

static unsigned paths, team_size;

static void fail_each(struct rank *self)
{
    struct spy spy = {.look = pause_in_exchange};
    gda_comm_options options = spy_options(&spy, self, paths);
    uint64_t own[8];
    int failures = 0;

    options.team_size = team_size;
    options.interface = "lo";
    MUST(live_once(&options, paths & GDA_PATH_TCP ? (char *)own : NULL));
    int before = holdings();
    for (long turn = 0;; turn++) {
        struct {
            int struck, failed;
        } mine, all[3];
        /* A rank whose engine fails leaves its exchange at once, and so tells the others. */
        MUST(self->comm->boot.exchange.split(self->comm->boot.exchange.context, self->rank,
                                             self->size, (uint64_t)turn + 1, &spy.real));
        countdown = self->rank == 1 ? turn : -1;
        held = struck = 0;
        watching = true;
        mine.failed = live_once(&options, paths & GDA_PATH_TCP ? (char *)own : NULL) != GDA_OK;
        watching = false;
        spy.real.release(spy.real.context);
        mine.struck = struck;
        /* The engine's thread may allocate what this one frees. */
        CHECK(held <= 0 || !mine.failed);
        MUST(gda_comm_share(self->comm, &mine, sizeof mine, all));
        /* glibc absorbs some failures, and then no rank fails. */
        CHECK(all[0].failed == all[1].failed && all[2].failed == all[1].failed);
        failures += mine.failed;
        if (!all[1].struck)
            break;
    }
    CHECK(failures > 20);
    CHECK(holdings() == before);
}

static void run(unsigned allowed, unsigned most)
{
    paths = allowed;
    team_size = most;
    ranks_run((struct world){3, .body = fail_each});
}

static void any_one_may_fail_across_teams(void)
{
    run(GDA_PATH_MAPPED | GDA_PATH_TCP, 2);
}

static void any_one_may_fail_where_a_window_opens_the_engine(void)
{
    run(GDA_PATH_MAPPED | GDA_PATH_TCP, 0);
}

static void any_one_may_fail_on_the_copy_path(void)
{
    run(GDA_PATH_COPY, 0);
}

/* Rank 2 has no descriptor for rank 0's call, and the error must say so. */
static void call_a_full_process(struct rank *self)
{
    struct spy spy = {0};
    gda_comm_options options = spy_options(&spy, self, GDA_PATH_TCP);
    gda_comm *comm = NULL;
    struct rlimit limit;

    MUST(gda_comm_create(&options, &comm));
    if (self->rank == 2) {
        CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
        limit.rlim_cur = 128;
        CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
        while (fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0) >= 0)
            continue;
    }
    ranks_barrier();
    gda_host_channel channel = {comm, self->rank ? self->rank - 1 : 2, 0};
    CHECK_FAILS(gda_host_wait(channel, (gda_condition){0, false, 1}, GDA_FOREVER), GDA_ERR_SYSTEM,
                "rank 2 has too many open files (see ulimit -n)");
    CHECK(gda_comm_destroy(comm) == GDA_ERR_SYSTEM);
}

static void a_caller_is_told_that_descriptors_have_run_out(void)
{
    ranks_run((struct world){4, .body = call_a_full_process});
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(any_one_may_fail_across_teams),
        TEST(any_one_may_fail_where_a_window_opens_the_engine),
        TEST(any_one_may_fail_on_the_copy_path),
        TEST(a_caller_is_told_that_descriptors_have_run_out),
    };
    ranks_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}
