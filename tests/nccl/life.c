/* Processes exit, abort, die, pause, split, shrink and grow in a seeded order, on host memory.
 * Nothing may hang, give wrong data, or fail unless it needs a rank that has gone.
 * usage: test-nccl-life FIRST_SEED LAST_SEED */
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <nccl.h>

#include "dataplane/comm.h"

#define STEPS 10
#define FIRST_SIZE 4
#define MOST 5
#define PROCESSES (FIRST_SIZE + STEPS)
#define ROOM 40000
#define HANG_SECONDS 120

/* Those up to EXCLUDE lose a rank. */
enum event {
    EXIT,
    QUIT,
    KILL,
    ABORT,
    DESTROY,
    EXCLUDE,
    PAUSE,
    SPLIT,
    GROW,
    EVENTS
};
static const char *const event_names[EVENTS] = {"exit",    "_exit", "kill",  "abort", "destroy",
                                                "exclude", "pause", "split", "grow"};

struct step {
    enum event event;
    int size, members[MOST + 1]; /* the process of each rank; a new one follows the last */
    int chosen;                  /* the rank that goes, pauses or makes the id */
    size_t count;
    unsigned choices; /* bits for the smaller decisions */
};

static struct step steps[STEPS];
static struct {
    ncclUniqueId ids[STEPS + 1];
    atomic_int id_ready[STEPS + 1], added[STEPS], arrived[STEPS], ended[PROCESSES];
} *shared;

/* This process. `part` came from the last split, and holds the processes in `part_members`. */
static unsigned seed;
static int self, now;
static ncclComm_t comm, part;
static unsigned part_members;

#define REQUIRE(condition) require(condition, #condition, __LINE__)
#define OK(call) REQUIRE((call) == ncclSuccess)

static void require(bool holds, const char *what, int line)
{
    if (holds)
        return;
    fprintf(stderr, "seed %u, step %d, process %d, line %d: %s\n  last error: %s\n", seed, now,
            self, line, what, ncclGetLastError(NULL));
    _exit(1);
}

static int plan(void)
{
    struct step next = {.size = FIRST_SIZE, .members = {0, 1, 2, 3}};
    unsigned short state[3] = {(unsigned short)seed, (unsigned short)(seed >> 16), 1};
    int processes = FIRST_SIZE;

    printf("seed %u:", seed);
    for (struct step *step = steps; step < steps + STEPS; step++) {
        long draw = nrand48(state) % (EVENTS + 3);
        next.event =
            draw >= EVENTS || (draw <= EXCLUDE && next.size == 2) ? GROW : (enum event)draw;
        next.event = next.event == GROW && next.size == MOST ? SPLIT : next.event;
        /* Rank 0 serves the others, so it goes most often. */
        next.chosen = nrand48(state) % 3 ? (int)(nrand48(state) % next.size) : 0;
        next.count = nrand48(state) % 2 ? 3 : ROOM;
        next.choices = (unsigned)nrand48(state) >> 8;
        next.members[next.size] = processes;
        *step = next;
        printf(" %s %d/%d", event_names[next.event], next.chosen, next.size);
        processes += next.event == GROW;
        next.size += next.event == GROW ? 1 : -(next.event <= EXCLUDE);
        if (next.event <= EXCLUDE)
            memmove(next.members + next.chosen, next.members + next.chosen + 1,
                    (size_t)(MOST - next.chosen) * sizeof *next.members);
    }
    putchar('\n');
    fflush(stdout);
    return processes;
}

static void await(const atomic_int *counter, int value)
{
    while (*counter < value)
        usleep(2000);
}

static unsigned members_of(const struct step *step)
{
    unsigned members = 0;

    for (int rank = 0; rank < step->size; rank++)
        members |= 1U << step->members[rank];
    return members;
}

/* Each process adds its own bit, so the sum tells who took part. */
static ncclResult_t add_up(ncclComm_t on, unsigned members, size_t count)
{
    static unsigned values[ROOM];

    for (unsigned i = 0; i < count; i++)
        values[i] = (i + (unsigned)now + 1) << self;
    ncclResult_t result = ncclAllReduce(values, values, count, ncclUint32, ncclSum, on, NULL);
    for (unsigned i = 0; i < count && result == ncclSuccess; i++)
        REQUIRE(values[i] == (i + (unsigned)now + 1) * members);
    return result;
}

static void require_healthy(ncclComm_t on)
{
    ncclResult_t state = ncclInternalError;

    OK(ncclCommGetAsyncError(on, &state));
    OK(state);
}

/* Ranks end their communicators in different orders. */
static void end_both(ncclResult_t (*end)(ncclComm_t))
{
    OK(end(self % 2 ? comm : part));
    OK(end(self % 2 ? part : comm));
}

static int after_chosen(const struct step *step)
{
    return (step->chosen + 1) % step->size;
}

static bool has_network(void)
{
    return seed % 2 == 0;
}

/* A process that runs no exit handlers takes with it what its engine has yet to send. */
static bool may_drop_data(const struct step *step)
{
    return has_network() && (step->event == QUIT || step->event == KILL);
}

/* The engine is kept away meanwhile, since a GPU's send too ends before the engine has seen it. */
static void send_last(const struct step *step)
{
    uint64_t *wanted = &gda_nccl_comm(comm)->net.wanted;

    __atomic_fetch_add(wanted, 1, __ATOMIC_RELAXED);
    OK(ncclSend(&self, 1, ncclInt, after_chosen(step), comm, NULL));
    __atomic_fetch_sub(wanted, 1, __ATOMIC_RELAXED);
}

static void depart(const struct step *step)
{
    if (may_drop_data(step))
        await(&shared->added[now], step->size);
    else if (step->event != EXCLUDE)
        send_last(step);
    if (step->event == KILL)
        raise(SIGKILL);
    if (step->event == QUIT)
        _exit(0);
    if (step->event != EXIT)
        end_both(step->event == ABORT ? ncclCommAbort : ncclCommDestroy);
    exit(0);
}

/* The survivors pass a number around, on the communicator that has lost a rank. */
static void pass_around(const struct step *step, int rank)
{
    int next = (rank + 1) % step->size, before = (rank + step->size - 1) % step->size, got = -1;

    next = next == step->chosen ? (next + 1) % step->size : next;
    before = before == step->chosen ? (before + step->size - 1) % step->size : before;
    OK(ncclGroupStart());
    OK(ncclSend(&self, 1, ncclInt, next, comm, NULL));
    OK(ncclRecv(&got, 1, ncclInt, before, comm, NULL));
    OK(ncclGroupEnd());
    REQUIRE(got == step->members[before]);
}

/* The rank that has gone left a buffered send. */
static void receive_last_send(const struct step *step)
{
    int got = -1;

    OK(ncclRecv(&got, 1, ncclInt, step->chosen, comm, NULL));
    REQUIRE(got == step->members[step->chosen]);
}

/* What does not need the rank works, and what does fails and names it. */
static void outlive(const struct step *step, int rank)
{
    int process = step->members[step->chosen], unused;
    char name[16];

    await(&shared->ended[process], 1);
    usleep(20000);
    require_healthy(comm);
    pass_around(step, rank);
    if (rank == after_chosen(step) && !may_drop_data(step))
        receive_last_send(step);
    if (part && !(part_members >> process & 1))
        OK(add_up(part, part_members, step->count));
    require_healthy(comm);
    shared->arrived[now]++;
    await(&shared->arrived[now], step->size - 1);
    if (step->choices & 1)
        return;
    REQUIRE((step->choices & 2
                 ? add_up(comm, members_of(step), step->count)
                 : ncclRecv(&unused, 1, ncclInt, step->chosen, comm, NULL)) == ncclRemoteError);
    snprintf(name, sizeof name, "rank %d", step->chosen);
    REQUIRE(strstr(ncclGetLastError(NULL), name) != NULL);
}

static void replace(ncclComm_t by)
{
    OK(ncclCommAbort(comm));
    comm = by;
}

static void lose_rank(const struct step *step, int rank)
{
    int excluded = step->chosen;
    bool stays = step->event == EXCLUDE;
    ncclComm_t rest = NULL;

    if (rank == excluded && stays)
        OK(add_up(comm, members_of(step), 3));
    if (rank == excluded)
        depart(step);
    if (!stays)
        outlive(step, rank);
    if (!stays && step->choices & 4)
        OK(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
    OK(ncclCommShrink(comm, &excluded, 1, &rest, NULL,
                      !stays && step->choices & 8 ? NCCL_SHRINK_ABORT : NCCL_SHRINK_DEFAULT));
    if (stays)
        OK(add_up(comm, members_of(step), 3));
    replace(rest);
    if (part_members >> step->members[excluded] & 1) {
        OK(ncclCommDestroy(part));
        part = NULL;
        part_members = 0;
    }
}

static void split(const struct step *step, int rank)
{
    unsigned color = step->choices >> rank & 1;

    OK(ncclCommDestroy(part));
    OK(ncclCommSplit(comm, (int)color, -rank, &part, NULL));
    part_members = 0;
    for (int other = 0; other < step->size; other++)
        part_members |= (unsigned)((step->choices >> other & 1) == color) << step->members[other];
    OK(add_up(part, part_members, step->count));
}

static void grow(const struct step *step, int rank)
{
    ncclUniqueId *id = rank == step->chosen ? &shared->ids[now] : NULL;
    ncclComm_t grown = NULL;

    if (id) {
        OK(ncclCommGetUniqueId(comm, id));
        shared->id_ready[now] = 1;
    }
    OK(ncclCommGrow(comm, step->size + 1, id, -1, &grown, NULL));
    OK(ncclCommDestroy(comm));
    comm = grown;
}

static void take_step(const struct step *step)
{
    int rank = -1, size = -1;

    OK(ncclCommUserRank(comm, &rank));
    OK(ncclCommCount(comm, &size));
    REQUIRE(size == step->size && step->members[rank] == self);
    /* No barrier follows, so a rank goes while its peers are still in this call. */
    OK(add_up(comm, members_of(step), step->count));
    shared->added[now]++;
    if (step->event <= EXCLUDE)
        lose_rank(step, rank);
    else if (step->event == SPLIT)
        split(step, rank);
    else if (step->event == GROW)
        grow(step, rank);
    else if (rank == step->chosen)
        raise(SIGSTOP);
}

static void live(void)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(HANG_SECONDS);
    if (self == 1) {
        OK(ncclGetUniqueId(&shared->ids[STEPS]));
        shared->id_ready[STEPS] = 1;
    }
    await(&shared->id_ready[STEPS], 1);
    if (self < FIRST_SIZE)
        OK(ncclCommInitRank(&comm, FIRST_SIZE, shared->ids[STEPS], self));
    for (const struct step *step = steps; step < steps + STEPS; step++, now++) {
        if (comm) {
            take_step(step);
        } else if (step->event == GROW && step->members[step->size] == self) {
            await(&shared->id_ready[now], 1);
            OK(ncclCommGrow(NULL, step->size + 1, &shared->ids[now], step->size, &comm, NULL));
        }
    }
    end_both(ncclCommDestroy);
    exit(0);
}

static bool is_killed(int process)
{
    for (const struct step *step = steps; step < steps + STEPS; step++)
        if (step->event == KILL && step->members[step->chosen] == process)
            return true;
    return false;
}

/* On failure, ending this process ends its children. */
static void run_seed(void)
{
    int processes = plan(), ending = 0;
    pid_t pids[PROCESSES] = {0};

    memset(shared, 0, sizeof *shared);
    setenv("GDA_TEAM_SIZE", has_network() ? "2" : "128", 1);
    for (self = 0; self < processes; self++) {
        REQUIRE((pids[self] = fork()) >= 0);
        if (!pids[self])
            live();
    }
    for (int left = processes; left;) {
        pid_t pid = waitpid(-1, &ending, WUNTRACED);
        for (self = 0; self < PROCESSES - 1 && pids[self] != pid;)
            self++;
        if (WIFSTOPPED(ending)) {
            usleep(700000); /* longer than GDA_LIVENESS */
            kill(pid, SIGCONT);
            continue;
        }
        REQUIRE(!WIFSIGNALED(ending) || WTERMSIG(ending) != SIGALRM);
        REQUIRE(ending == (is_killed(self) ? SIGKILL : 0));
        shared->ended[self] = 1;
        left--;
    }
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 3);
    setenv("GDA_MEMORY", "host", 1);
    setenv("GDA_LIVENESS", "500ms", 1);
    setenv("GDA_INTERFACE", "lo", 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
    unsetenv("GDA_TIMEOUT");
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    REQUIRE(shared != MAP_FAILED);
    for (seed = (unsigned)strtoul(argv[1], NULL, 10); seed <= strtoul(argv[2], NULL, 10); seed++)
        run_seed();
    return 0;
}
