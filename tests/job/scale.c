/*
 * Times the bootstrap of a large job, with 8 ranks to a host, and counts its bytes.
 *
 * usage: job-scale bootstrap|independent|create RANKS [RANKS_TO_A_PROCESS]
 *
 * Each rank is a thread that joins the job with the library's own code. With `create` it makes a
 * communicator. One machine cannot hold the memory of thousands of those. So otherwise it runs
 * dataplane/bootstrap until it has its peers and team, and then makes the calls to the exchange
 * that a job of 16 ranks has just made for its memory and NICs. `independent` joins as the NCCL
 * library does. Last, each fetches the contacts that a first all-reduce by levels needs. GDA_NICS
 * names RDMA NICs. It fails above 64 KiB for each rank.
 */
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
#include "dataplane/bootstrap/bootstrap.h"

#define TIMEOUT (300 * GDA_SECOND)
#define PER_HOST 8
#define MOST_BYTES 512 /* of a record */
#define HEADERS 52     /* of IP and TCP */

struct logged_call {
    enum message_type type;
    size_t bytes, words; /* of its record, and that it reduces */
    int neighbours; /* its host's ranks, and then perhaps the next host's and the previous one's */
};

/* In memory that the processes share. */
static struct measurement {
    pthread_barrier_t barrier;
    atomic_ullong bytes, service_bytes;
    int count;
    struct logged_call calls[128];
} *shared;

static gda_job_id id;
static int size;
static bool creates, independent, in_service = true;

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

/* These pass a communicator's calls on, and log those of rank 0. */

static const struct gda_tree_exchange *_Atomic real;
static atomic_uint contacts_key;
static atomic_size_t contact_bytes;
static _Thread_local int calls_made;

static int rank_of(const void *group)
{
    return ((const struct bootstrap_group *)group)->header.member;
}

static void log_call(const void *group, struct logged_call call)
{
    expect(call.bytes <= MOST_BYTES, "a record's size");
    calls_made++;
    if (creates && rank_of(group) == 0 && shared->count < 128)
        shared->calls[shared->count++] = call;
}

static gda_status all_gather(void *group, const void *mine, void *all, size_t bytes, uint64_t time)
{
    log_call(group, (struct logged_call){MSG_ALL_GATHER, .bytes = bytes});
    return bootstrap_exchange(group).all_gather(group, mine, all, bytes, time);
}

static gda_status all_reduce(void *group, uint64_t *words, size_t count,
                             const struct gda_neighbor_gather *gather, uint64_t time)
{
    int neighbours = gather ? gather->count : 0;

    expect(!gather || (neighbours >= PER_HOST && neighbours <= PER_HOST + 2),
           "a rank's neighbours");
    log_call(group, (struct logged_call){MSG_ALL_REDUCE, gather ? gather->bytes : 0, count,
                                         neighbours > PER_HOST ? PER_HOST + 2 : neighbours});
    return real->all_reduce(group, words, count, gather, time);
}

static gda_status classify(void *group, uint64_t key, int *lowest, uint64_t time)
{
    log_call(group, (struct logged_call){MSG_CLASSIFY, .bytes = sizeof key});
    return real->classify(group, key * (uint64_t)(rank_of(group) / PER_HOST * 2 + 1), lowest, time);
}

static gda_status put(void *group, const void *record, size_t bytes, unsigned *key)
{
    log_call(group, (struct logged_call){MSG_PUT, .bytes = bytes});
    GDA_TRY(real->put(group, record, bytes, key));
    contacts_key = *key;
    contact_bytes = bytes;
    return GDA_OK;
}

/* It is not logged, since a rank skips it if its peer has called first. A replay always makes it.
 */
static gda_status get(void *group, unsigned key, const int *ranks, int count, void *records,
                      size_t bytes, uint64_t time)
{
    expect(count == 1, "the contacts that set-up fetches");
    return real->get(group, key, ranks, count, records, bytes, time);
}

static const struct gda_tree_exchange logged = {all_reduce, classify, put, get};

static gda_status open_tree(void *group, uint64_t time, const struct gda_tree_exchange **tree)
{
    GDA_TRY(tree_offer(group, time, tree));
    expect(*tree, "the tree has not opened");
    real = *tree;
    *tree = &logged;
    return GDA_OK;
}

static void replay_call(void *group, struct logged_call call, int *all)
{
    int rank = rank_of(group), first = rank - rank % PER_HOST;
    int next = (rank + PER_HOST) % size, last_host = size - PER_HOST;
    int near[PER_HOST + 2] = {[PER_HOST] = next, (rank + last_host) % size};
    size_t words = call.bytes / sizeof *all;
    int mine[MOST_BYTES / sizeof(int)] = {rank + 1};
    uint64_t reduced[MOST_BYTES / 8] = {(uint64_t)rank + 1};
    struct gda_neighbor_gather gather = {near, call.neighbours, mine, all, call.bytes};
    unsigned key;

    switch (call.type) {
    case MSG_ALL_REDUCE:
        for (int i = 0; i < PER_HOST; i++)
            near[i] = first + i;
        must(real->all_reduce(group, reduced, call.words, gather.count ? &gather : NULL, TIMEOUT));
        expect(reduced[0] == (uint64_t)size * (uint64_t)(size + 1) / 2, "a sum");
        for (int i = 0; i < gather.count; i++)
            expect(all[(size_t)near[i] * words] == near[i] + 1, "a neighbour's record");
        break;
    case MSG_PUT:
        must(real->put(group, mine, call.bytes, &key));
        contacts_key = key;
        contact_bytes = call.bytes;
        break;
    default: expect(false, "a call that reaches every rank, after the teams are known");
    }
}

/* Those of its place in the other teams of each level's group. */
static void fetch_neighbours(void *group, void *records)
{
    int rank = rank_of(group), radix = GDA_TREE_RADIX, ranks[4 * GDA_TREE_RADIX], count = 0;

    for (int step = PER_HOST; step < size; step *= radix) {
        int first = rank - rank / step % radix * step;
        for (int other = first; other < MIN(size, first + radix * step); other += step)
            if (other != rank)
                ranks[count++] = other;
    }
    must(real->get(group, contacts_key, ranks, count, records, contact_bytes, TIMEOUT));
}

/* What gda_comm_create does before it allocates memory. */
static void find_team(const gda_comm_options *options, struct gda_bootstrap *boot)
{
    struct gda_peer_info info = {0};

    must(gda_bootstrap_init(boot, options));
    must(gda_bootstrap_configure(boot, options));
    must(gda_list_peers(boot, options, &info));
    gda_peer_info_write(boot, options, &(struct gda_device){.gpu = -1}, &info);
    must(gda_peer_info_gather(boot, GDA_OK, &info));
    must(gda_find_hosts(boot, GDA_OK));
    must(gda_number_peers(boot));
    must(gda_form_teams(boot, boot->host_of));
    expect(boot->teams == size / PER_HOST && boot->member == boot->rank % PER_HOST &&
               boot->team_of[size - 1] == boot->teams - 1,
           "the teams");
}

static void *run_rank(void *number)
{
    gda_job_options job = {
        .rank = (int)(intptr_t)number, .size = size, .id = &id, .independent = independent};
    struct bootstrap_group *group = NULL;
    struct gda_bootstrap boot = {0};
    struct identity identity;
    gda_comm *comm = NULL;
    int *all = malloc((size_t)size * MOST_BYTES);

    expect(all, "memory");
    must(identity_find(&job, &identity));
    identity.wants_tree = true;
    must(bootstrap_join(&identity, TIMEOUT, TIMEOUT, &group));
    gda_exchange exchange = {sizeof exchange, group, all_gather, .open_tree = open_tree};
    gda_comm_options options = {sizeof options,
                                job.rank,
                                size,
                                &exchange,
                                GDA_MEMORY_HOST,
                                .timeout = TIMEOUT,
                                .nics = getenv("GDA_NICS"),
                                .reduce_order = GDA_REDUCE_ORDER_TREE};
    if (creates)
        must(gda_comm_create(&options, &comm));
    else
        find_team(&options, &boot);
    for (int i = calls_made; !creates && i < shared->count; i++)
        replay_call(group, shared->calls[i], all);
    int next = (job.rank + PER_HOST) % size;
    for (*all = 0; !creates && *all != next + 1;)
        must(real->get(group, contacts_key, &next, 1, all, contact_bytes, TIMEOUT));
    pthread_barrier_wait(&shared->barrier);
    pthread_barrier_wait(&shared->barrier);
    fetch_neighbours(group, all);
    pthread_barrier_wait(&shared->barrier);
    pthread_barrier_wait(&shared->barrier);
    must(gda_comm_destroy(comm));
    gda_bootstrap_close(&boot);
    bootstrap_release(group);
    free(all);
    return NULL;
}

static _Noreturn void run_process(int first, int count)
{
    pthread_t *threads = calloc((size_t)count, sizeof *threads);

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    in_service = false;
    expect(threads, "memory");
    gda_reserve_descriptors(SIZE_MAX);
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
    if (what)
        printf(
            "%d ranks, %s: %.2f s, %.1f MiB (%llu bytes a rank), %.1f MiB of it from the service\n",
            size, what, (double)(gda_now() - start) / 1e9, (double)shared->bytes / (1 << 20),
            shared->bytes / (unsigned)size, (double)shared->service_bytes / (1 << 20));
    fflush(stdout);
}

/* Returns how many calls rank 0 logged, before it destroyed its communicator. */
static int run_job(int ranks, int per_process, const char *what)
{
    pthread_barrierattr_t attributes;
    pthread_t watcher;
    uint64_t start = gda_now();

    size = ranks;
    shared->bytes = shared->service_bytes = 0;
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
    int calls = shared->count;
    pthread_barrier_wait(&shared->barrier);
    report(what ? "with a first all-reduce's contacts" : NULL, start);
    expect(shared->bytes <= (uint64_t)size << 16, "the traffic");
    pthread_barrier_wait(&shared->barrier);
    pthread_join(watcher, NULL);
    return calls;
}

int main(int argc, char **argv)
{
    int ranks = argc > 2 ? (int)strtol(argv[2], NULL, 10) : 0;
    int per_process = argc > 3 ? (int)strtol(argv[3], NULL, 10) : 64;
    struct rusage service, others;

    if (ranks < 2 * PER_HOST || ranks % PER_HOST || per_process < 1 || per_process % PER_HOST) {
        fprintf(stderr,
                "usage: job-scale bootstrap|independent|create RANKS [RANKS_TO_A_PROCESS]\n");
        return 2;
    }
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    creates = true;
    int calls = run_job(2 * PER_HOST, PER_HOST, NULL);
    creates = strcmp(argv[1], "create") == 0;
    independent = strcmp(argv[1], "independent") == 0;
    shared->count = creates ? 0 : calls;
    calls = run_job(ranks, per_process, argv[1]);
    getrusage(RUSAGE_SELF, &service);
    getrusage(RUSAGE_CHILDREN, &others);
    printf("%d calls; CPU time, with leaving: the service %ld s, the ranks %ld s\n", calls,
           service.ru_utime.tv_sec + service.ru_stime.tv_sec,
           others.ru_utime.tv_sec + others.ru_stime.tv_sec);
    return 0;
}
