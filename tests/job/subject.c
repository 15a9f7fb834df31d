/*
 * A rank for the job tests to start, watch and kill. It runs checked all-reduces.
 * Usage: job-subject [NAME=NUMBER...], with the names of `options` below.
 *
 * It prints "ready PID" after the first, "error MESSAGE" when a call fails, and at the end "done"
 * with the job's ranks and its path to each. Status 1 is an error, and 3 a wrong result.
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include <gdactl/ctrl.h>

#include "dataplane/base/clock.h"
#include "dataplane/base/error.h"
#include "dataplane/private.h"

enum {
    STEPS,     /* all-reduces; 0 for no end */
    COUNT,     /* of elements */
    COPIES,    /* three in four steps are other collectives */
    JOINS,     /* one after the other */
    SPLIT,     /* reduce among the ranks of the same parity */
    SHRINK,    /* after a failure, go on for this many steps */
    QUIT,      /* this rank exits after its work, and does not leave */
    EARLY,     /* this rank leaves the job, and the others go on without it in a part */
    FORK,      /* this rank has a child that outlives it */
    IDLE,      /* this rank never enters the second collective */
    SLOW,      /* this rank computes for AFTER microseconds before it */
    INSIDE,    /* this rank is killed inside it */
    DOOMED,    /* this rank is killed AFTER microseconds from its start */
    SHRINKING, /* this rank is killed AFTER microseconds into its shrink */
    GROW,      /* with SHRINK: first try to grow to this many ranks */
    DEATHS,    /* a restarted rank does only the SHRINK steps, or dies up to this restart */
    AFTER,
    OPTIONS,
};

static struct {
    const char *name;
    long value;
} options[OPTIONS] = {
    {"steps", 1},   {"count", 1000},   {"copies", 0}, {"joins", 1},  {"split", 0}, {"shrink", 0},
    {"quit", -1},   {"early", -1},     {"fork", -1},  {"idle", -1},  {"slow", -1}, {"inside", -1},
    {"doomed", -1}, {"shrinking", -1}, {"grow", 0},   {"deaths", 0}, {"after", 1},
};

#define OPTION(name) options[name].value

static long own_rank, restart;

static void die_after(long microseconds)
{
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL};
    struct itimerspec when = {
        .it_value = {microseconds / 1000000, microseconds % 1000000 * 1000 + 1}};
    timer_t timer;

    if (timer_create(CLOCK_MONOTONIC, &event, &timer) != 0 || timer_settime(timer, 0, &when, NULL))
        abort();
}

static void misbehave(void)
{
    uint64_t until = gda_deadline((uint64_t)OPTION(AFTER) * 1000);

    while (own_rank == OPTION(IDLE))
        pause();
    while (own_rank == OPTION(SLOW) && gda_now() < until)
        continue;
    /* The others keep it waiting until then. */
    if (own_rank == OPTION(INSIDE))
        die_after(50000);
    else if (OPTION(INSIDE) >= 0 && own_rank != OPTION(SHRINKING))
        nanosleep(&(struct timespec){.tv_nsec = 300000000}, NULL);
}

/* Element i ends as `first` + i, or in an all-reduce as a multiple of that. */
static uint32_t input_of(enum gda_func func, uint32_t rank, uint32_t slice, uint32_t first,
                         uint32_t i)
{
    switch (func) {
    case GDA_FUNC_BROADCAST: return rank ? 0 : first + i;
    case GDA_FUNC_ALL_GATHER: return i - rank * slice < slice ? first + i : 0;
    case GDA_FUNC_ALL_TO_ALL: return first + rank * slice + i % slice;
    default: return (rank + 1) * (first + i);
    }
}

static gda_status call_once(gda_comm *comm, uint32_t *buffer, uint32_t *copy, uint32_t step)
{
    static const enum gda_func funcs[] = {GDA_FUNC_ALL_REDUCE, GDA_FUNC_BROADCAST,
                                          GDA_FUNC_ALL_GATHER, GDA_FUNC_ALL_TO_ALL};
    uint32_t size = (uint32_t)gda_comm_size(comm), rank = (uint32_t)gda_comm_rank(comm);
    uint32_t slice = (uint32_t)OPTION(COUNT) / size, first = step * 7919 + 1;
    enum gda_func func = funcs[OPTION(COPIES) && slice ? step % 4 : 0];
    size_t count = func == GDA_FUNC_ALL_REDUCE ? (size_t)OPTION(COUNT) : (size_t)slice * size;

    for (uint32_t i = 0; i < count; i++)
        copy[i] = input_of(func, rank, slice, first, i);
    GDA_TRY(gda_private_copy(comm, buffer, copy, count * sizeof *copy));
    GDA_TRY(
        func == GDA_FUNC_BROADCAST ? gda_broadcast(buffer, buffer, count, GDA_UINT32, 0, comm, NULL)
        : func == GDA_FUNC_ALL_GATHER
            ? gda_all_gather(buffer + (size_t)rank * slice, buffer, slice, GDA_UINT32, comm, NULL)
        : func == GDA_FUNC_ALL_TO_ALL
            ? gda_all_to_all(buffer, buffer, slice, GDA_UINT32, comm, NULL)
            : gda_all_reduce(buffer, buffer, count, GDA_UINT32, GDA_SUM, comm, NULL));
    GDA_TRY(gda_comm_sync(comm, NULL));
    GDA_TRY(gda_private_copy(comm, copy, buffer, count * sizeof *copy));
    for (uint32_t i = 0; i < count; i++) {
        if (copy[i] != (func == GDA_FUNC_ALL_REDUCE ? size * (size + 1) / 2 : 1) * (first + i)) {
            printf("WRONG element %u in step %u\n", i, step);
            _exit(3);
        }
    }
    return GDA_OK;
}

static gda_status work(gda_comm *comm, long steps, bool first)
{
    gda_window *window = NULL;

    GDA_TRY(gda_private_set_device(comm));
    GDA_TRY(gda_window_alloc(comm, (size_t)OPTION(COUNT) * sizeof(uint32_t), &window));
    uint32_t *copy = calloc((size_t)OPTION(COUNT), sizeof *copy);
    gda_status status = copy ? GDA_OK : gda_out_of_memory();
    for (long step = 0; status == GDA_OK && (!steps || step < steps); step++) {
        status = call_once(comm, gda_window_base(window), copy, (uint32_t)step);
        if (status == GDA_OK && first && step == 0) {
            printf("ready %d\n", getpid());
            misbehave();
        }
    }
    free(copy);
    return status;
}

static gda_status tell(gda_status status)
{
    if (status != GDA_OK)
        printf("error %s\n", gda_last_error());
    return status;
}

static void print_done(const gda_comm *comm)
{
    printf("done");
    for (int rank = 0; rank < gda_comm_size(comm); rank++) {
        const char *path = gda_path_name(gda_comm_path(comm, rank));
        printf(" %d:%s", gda_job_rank(comm, rank), rank == gda_comm_rank(comm) ? "self" : path);
    }
    putchar('\n');
}

static gda_status take_part(void)
{
    gda_comm *comm = NULL, *other = NULL;

    GDA_TRY(tell(gda_job_join(NULL, &comm)));
    own_rank = gda_comm_rank(comm);
    if (own_rank == OPTION(FORK) && fork() == 0)
        for (alarm(60);;)
            pause();
    if (OPTION(EARLY) >= 0) {
        GDA_TRY(
            tell(gda_comm_split(comm, own_rank == OPTION(EARLY) ? GDA_NO_COLOR : 0, 0, &other)));
        GDA_TRY(tell(gda_job_leave(comm)));
        if (!other)
            return GDA_OK;
        comm = other;
        other = NULL;
    }
    gda_status status =
        OPTION(SPLIT) ? gda_comm_split(comm, gda_comm_rank(comm) % 2, 0, &other) : GDA_OK;
    if (restart && restart <= OPTION(DEATHS))
        raise(SIGKILL);
    if (status == GDA_OK)
        status = work(other ? other : comm, restart ? OPTION(SHRINK) : OPTION(STEPS), !restart);
    tell(status);
    gda_comm_destroy(other);

    while (status != GDA_OK && OPTION(SHRINK)) {
        if (own_rank == OPTION(SHRINKING))
            die_after(OPTION(AFTER));
        bool grown = OPTION(GROW) && tell(gda_job_grow(comm, (int)OPTION(GROW), &other)) == GDA_OK;
        if (!grown && tell(gda_job_shrink(comm, &other)) != GDA_OK)
            break;
        gda_job_leave(comm);
        comm = other;
        while (own_rank == OPTION(SHRINKING))
            pause();
        status = tell(work(comm, OPTION(SHRINK), false));
    }
    if (status == GDA_OK)
        print_done(comm);
    if (own_rank == OPTION(QUIT))
        exit(0);
    gda_status left = gda_job_leave(comm);
    return status == GDA_OK ? tell(left) : status;
}

int main(int argc, char **argv)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (int i = 1; i < argc; i++) {
        size_t length = strcspn(argv[i], "="), option = 0;
        while (option < OPTIONS && (strlen(options[option].name) != length ||
                                    strncmp(options[option].name, argv[i], length) != 0))
            option++;
        if (option == OPTIONS || !argv[i][length])
            return 2;
        options[option].value = strtol(argv[i] + length + 1, NULL, 10);
    }
    const char *rank = getenv("GDA_RANK");
    const char *restarts = getenv("TORCHELASTIC_RESTART_COUNT");
    restart = restarts ? strtol(restarts, NULL, 10) : 0;
    if (rank && strtol(rank, NULL, 10) == OPTION(DOOMED) && !restart)
        die_after(OPTION(AFTER));
    for (long join = 0; join < OPTION(JOINS); join++)
        if (take_part() != GDA_OK)
            return 1;
    return 0;
}
