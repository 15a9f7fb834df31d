/*
 * Times the bootstrap of a large job, with 8 ranks to a host, and counts its bytes.
 *
 * usage: job-scale create|independent RANKS [RANKS_TO_A_PROCESS]
 *
 * Each rank is a thread that joins the job and calls gda_comm_create, on host memory and with every
 * other rank as a peer. `independent` joins as the NCCL library does. Last, each fetches the
 * contacts that a first all-reduce by levels needs. GDA_NICS names RDMA NICs. It fails above 64 KiB
 * for each rank.
 */
#include <malloc.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ctrl/client/tree.h"
#include "dataplane/base/options.h"
#include "dataplane/base/system.h"

#define TIMEOUT (300 * GDA_SECOND)
#define PER_HOST 8
#define MOST_BYTES 512 /* of a contact */
#define HEADERS 52     /* of IP and TCP */

/* In memory that the processes share. */
static struct measurement {
    pthread_barrier_t barrier;
    atomic_ullong bytes, service_bytes, resident_kib, cpu_time;
    atomic_uint rounds;
} *shared;

static gda_job_id id;
static int size, per_process;
static bool independent, in_service = true;

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
ssize_t __real_send(int fd, const void *data, size_t bytes, int flags);
ssize_t __wrap_send(int fd, const void *data, size_t bytes, int flags);
ssize_t __wrap_send(int fd, const void *data, size_t bytes, int flags)
{
    ssize_t sent = __real_send(fd, data, bytes, flags);

    shared->bytes += (size_t)MAX(sent, 0) + HEADERS;
    if (in_service)
        shared->service_bytes += (size_t)MAX(sent, 0) + HEADERS;
    return sent;
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

static void must(gda_status status)
{
    if (status == GDA_OK)
        return;
    fprintf(stderr, "%s\n", gda_last_error());
    _exit(1);
}

static void expect(bool holds, const char *what)
{
    must(holds ? GDA_OK : gda_fail(GDA_ERR_MISMATCH, "wrong: %s", what));
}

/* These pass a communicator's calls on, but make each 8 ranks a host, and note their contacts. */

static const struct gda_tree_exchange *_Atomic real;
static atomic_uint contacts_key;
static atomic_size_t contact_bytes;

static int rank_of(const void *group)
{
    return ((const struct bootstrap_group *)group)->header.member;
}

static gda_status classify(void *group, uint64_t key, int *lowest, uint64_t time)
{
    return real->classify(group, key + (uint64_t)(rank_of(group) / PER_HOST), lowest, time);
}

static gda_status put(void *group, const void *record, size_t bytes, unsigned *key)
{
    expect(bytes <= MOST_BYTES, "a contact's size");
    GDA_TRY(real->put(group, record, bytes, key));
    contacts_key = *key;
    contact_bytes = bytes;
    return GDA_OK;
}

static gda_status open_tree(void *group, uint64_t time, const struct gda_tree_exchange **tree)
{
    static _Thread_local struct gda_tree_exchange own;

    GDA_TRY(tree_offer(group, time, tree));
    expect(*tree, "the tree has not opened");
    real = *tree;
    own = (struct gda_tree_exchange){real->all_reduce, classify, put, real->get};
    *tree = &own;
    return GDA_OK;
}

/* Those of its place in the other teams of each level's group. */
static void fetch_neighbours(void *group)
{
    int rank = rank_of(group), radix = GDA_TREE_RADIX, ranks[4 * GDA_TREE_RADIX], count = 0;

    for (int step = PER_HOST; step < size; step *= radix) {
        int first = rank - rank / step % radix * step;
        for (int other = first; other < MIN(size, first + radix * step); other += step)
            if (other != rank)
                ranks[count++] = other;
    }
    void *records = malloc((size_t)(count + 1) * MOST_BYTES);
    expect(records, "memory");
    must(real->get(group, contacts_key, ranks, count, records, contact_bytes, TIMEOUT));
    free(records);
}

static void check_shape(const gda_comm *comm, int rank)
{
    struct gda_comm_shape shape = gda_private_shape(comm);
    gda_path far = gda_comm_path(comm, (rank + size / 2) % size);

    expect(shape.teams == size / PER_HOST && shape.team_of[rank] == rank / PER_HOST &&
               shape.team_of[size - 1] == shape.teams - 1,
           "the teams");
    expect(far & (getenv("GDA_NICS") ? GDA_PATH_DIRECT | GDA_PATH_VERBS : GDA_PATH_TCP), "a path");
}

/* Once in each process, when all ranks have their communicators. */
static void add_usage(void)
{
    struct rusage usage;
    struct timespec time;

    getrusage(RUSAGE_SELF, &usage);
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
    shared->resident_kib += (uint64_t)usage.ru_maxrss;
    shared->cpu_time += (uint64_t)time.tv_sec * GDA_SECOND + (uint64_t)time.tv_nsec;
}

static void *run_rank(void *number)
{
    gda_job_options job = {
        .rank = (int)(intptr_t)number, .size = size, .id = &id, .independent = independent};
    struct bootstrap_group *group = NULL;
    struct identity identity;
    gda_comm *comm = NULL;

    must(identity_find(&job, &identity));
    identity.wants_tree = true;
    must(bootstrap_join(&identity, TIMEOUT, TIMEOUT, &group));
    gda_exchange exchange = bootstrap_exchange(group);
    exchange.open_tree = open_tree;
    gda_comm_options options = {sizeof options,
                                job.rank,
                                size,
                                &exchange,
                                GDA_MEMORY_HOST,
                                .timeout = TIMEOUT,
                                .nics = getenv("GDA_NICS"),
                                .independent = independent,
                                .reduce_order = GDA_REDUCE_ORDER_TREE};
    must(gda_comm_create(&options, &comm));
    check_shape(comm, job.rank);
    shared->rounds = group->tree->rounds;
    pthread_barrier_wait(&shared->barrier);
    if (job.rank % per_process == 0)
        add_usage();
    pthread_barrier_wait(&shared->barrier);
    fetch_neighbours(group);
    pthread_barrier_wait(&shared->barrier);
    pthread_barrier_wait(&shared->barrier);
    must(gda_comm_destroy(comm));
    return NULL;
}

static _Noreturn void run_process(int first, int count)
{
    pthread_t *threads = calloc((size_t)count, sizeof *threads);

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    in_service = false;
    expect(threads, "memory");
    gda_reserve_descriptors(SIZE_MAX);
    mallopt(M_ARENA_MAX, 1); /* a real rank's main thread has no heap of its own either */
    for (int i = 1; i < count; i++)
        must(gda_thread_start(run_rank, (void *)(intptr_t)(first + i), &threads[i]));
    run_rank((void *)(intptr_t)first);
    for (int i = 1; i < count; i++)
        pthread_join(threads[i], NULL);
    _exit(0);
}

/* A process that has failed leaves the others at a barrier. */
static void *watch_processes(void *unused)
{
    for (int ending = 0; wait(&ending) > 0;)
        expect(ending == 0, "a process has failed");
    return unused;
}

/* Prints what has happened since `start`, once all ranks are at the barrier. */
static void report(const char *what, uint64_t start)
{
    pthread_barrier_wait(&shared->barrier);
    printf("%d ranks, %s: %.2f s, %.1f MiB (%llu bytes a rank), %.1f MiB of it from the service\n",
           size, what, (double)(gda_now() - start) / 1e9, (double)shared->bytes / (1 << 20),
           shared->bytes / (unsigned)size, (double)shared->service_bytes / (1 << 20));
    fflush(stdout);
}

static void run_job(const char *what)
{
    pthread_barrierattr_t attributes;
    pthread_t watcher;
    uint64_t start = gda_now();

    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&shared->barrier, &attributes, (unsigned)size + 1);
    struct service_options service = {.credentials.address.host = "127.0.0.1", .name = "scale"};
    must(client_prepare());
    must(gda_random(&service.credentials.key, sizeof service.credentials.key));
    must(server_thread_start(&service, NULL));
    must(credentials_to_id(&service.credentials, &id));
    for (int first = 0; first < size; first += per_process) {
        pid_t child = fork();
        if (child == 0)
            run_process(first, MIN(per_process, size - first));
        expect(child > 0, "a fork");
    }
    must(gda_thread_start(watch_processes, NULL, &watcher));
    report(what, start);
    add_usage();
    pthread_barrier_wait(&shared->barrier);
    printf("for each rank: %u rounds in the tree, %llu KiB of memory and %.2f ms of CPU time\n",
           shared->rounds, shared->resident_kib / (unsigned)size,
           (double)shared->cpu_time / size / 1e6);
    report("with a first all-reduce's contacts", start);
    expect(shared->bytes <= (uint64_t)size << 16, "the traffic");
    pthread_barrier_wait(&shared->barrier);
    pthread_join(watcher, NULL);
    printf("all have left after %.2f s\n", (double)(gda_now() - start) / 1e9);
}

int main(int argc, char **argv)
{
    size = argc > 2 ? (int)strtol(argv[2], NULL, 10) : 0;
    per_process = argc > 3 ? (int)strtol(argv[3], NULL, 10) : 64;
    if (size < 2 * PER_HOST || size % PER_HOST || per_process < 1 || per_process % PER_HOST ||
        (strcmp(argv[1], "create") != 0 && strcmp(argv[1], "independent") != 0)) {
        fprintf(stderr, "usage: job-scale create|independent RANKS [RANKS_TO_A_PROCESS]\n");
        return 2;
    }
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    independent = strcmp(argv[1], "independent") == 0;
    run_job(argv[1]);
    return 0;
}
