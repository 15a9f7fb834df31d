/*
 * A rank that makes the calls on its standard input, one to a line, and answers each
 * with "ok" or "error MESSAGE". Communicators are numbered. SIGUSR1 cancels a join or an exclude.
 * It is independent if it has an argument. Warnings are printed as "warning TEXT". A wrong result
 * ends it with status 3.
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include <gdactl/ctrl.h>

#include "dataplane/base/error.h"

#define MOST_ELEMENTS (1 << 20)

static gda_comm *comms[1024];
static uint32_t data[MOST_ELEMENTS];
static int cancelled, sends_left;

/* Takes the place of the C library's, so that the process can die between any two messages. */
__attribute__((visibility("default"))) ssize_t send(int fd, const void *buf, size_t n, int flags)
{
    if (__atomic_sub_fetch(&sends_left, 1, __ATOMIC_RELAXED) == 0)
        kill(getpid(), SIGKILL);
    return sendto(fd, buf, n, flags, NULL, 0);
}

static void cancel(int signal_number)
{
    __atomic_store_n(&cancelled, signal_number, __ATOMIC_RELAXED);
}

static void warn(const char *text)
{
    printf("warning %s\n", text);
}

static gda_job_options common = {sizeof common, .warn = warn, .cancel = &cancelled};

static const char *word(void)
{
    static char *rest;
    static char line[1024];

    if (!rest)
        rest = fgets(line, sizeof line, stdin);
    if (!rest)
        return "exit";
    const char *next = strsep(&rest, " \n");
    rest = rest && *rest ? rest : NULL;
    return next;
}

static int number(void)
{
    return (int)strtol(word(), NULL, 10);
}

static void fill(int count, uint32_t factor)
{
    for (int i = 0; i < count; i++)
        data[i] = factor * (uint32_t)(i + 1);
}

static gda_status check(gda_status status, int count, uint32_t factor)
{
    for (int i = 0; status == GDA_OK && i < count; i++) {
        if (data[i] != factor * (uint32_t)(i + 1)) {
            printf("WRONG element %d\n", i);
            _exit(3);
        }
    }
    return status;
}

static gda_status make_id(void)
{
    gda_job_id id;

    GDA_TRY(gda_job_id_create(NULL, &id));
    printf("id ");
    for (size_t i = 0; i < sizeof id.bytes; i++)
        printf("%02x", id.bytes[i]);
    putchar('\n');
    return GDA_OK;
}

/* RANK SIZE ID, or an address for the id. */
static gda_status join(gda_comm **comm)
{
    gda_job_options options = common;
    gda_job_id id;

    options.rank = number();
    options.size = number();
    options.address = word();
    if (strlen(options.address) == 2 * sizeof id) {
        for (size_t i = 0; i < sizeof id; i++)
            id.bytes[i] = (unsigned char)strtoul(
                (char[]){options.address[2 * i], options.address[2 * i + 1], '\0'}, NULL, 16);
        options.id = &id;
    }
    return gda_job_join(&options, comm);
}

/* NEW COUNT RANK... */
static gda_status exclude(gda_comm **comm)
{
    int made = number(), count = number(), ranks[64];

    for (int i = 0; i < count; i++)
        ranks[i] = number();
    return gda_job_exclude(*comm, ranks, count, &common, &comms[made]);
}

/* NEW COLOR */
static gda_status split(gda_comm **comm)
{
    int made = number();

    return gda_comm_split(*comm, number(), 0, &comms[made]);
}

/* COUNT */
static gda_status reduce(gda_comm **comm)
{
    int count = number(), size = gda_comm_size(*comm);

    fill(count, (uint32_t)gda_comm_rank(*comm) + 1);
    return check(gda_all_reduce(data, data, (size_t)count, GDA_UINT32, GDA_SUM, *comm, NULL), count,
                 (uint32_t)(size * (size + 1) / 2));
}

/* PEER COUNT, as for the next */
static gda_status send_to(gda_comm **comm)
{
    int peer = number(), count = number();

    fill(count, (uint32_t)gda_comm_rank(*comm) + 1);
    return gda_send(data, (size_t)count, GDA_UINT32, peer, *comm, NULL);
}

static gda_status receive_from(gda_comm **comm)
{
    int peer = number(), count = number();

    fill(count, 0);
    return check(gda_recv(data, (size_t)count, GDA_UINT32, peer, *comm, NULL), count,
                 (uint32_t)peer + 1);
}

/* PEER PEER */
static gda_status receive_from_two(gda_comm **comm)
{
    gda_transfer transfers[2];

    for (size_t i = 0; i < 2; i++)
        transfers[i] = (gda_transfer){data + i * MOST_ELEMENTS / 2, MOST_ELEMENTS / 2, GDA_UINT32,
                                      number(), true};
    return gda_send_recv(transfers, 2, NULL, *comm, NULL);
}

/* TIMES */
static gda_status share(gda_comm **comm)
{
    for (int times = number(), all[16]; times > 0; times--) {
        int mine = times * 100 + gda_comm_rank(*comm);
        GDA_TRY(gda_comm_share(*comm, &mine, sizeof mine, all));
        for (int rank = 0; rank < gda_comm_size(*comm); rank++)
            data[rank] = (uint32_t)(all[rank] - times * 100 + 1);
        check(GDA_OK, gda_comm_size(*comm), 1);
    }
    return GDA_OK;
}

/* BYTES */
static gda_status share_much(gda_comm **comm)
{
    data[0] = (uint32_t)gda_comm_rank(*comm); /* equal records would be sent only once */
    return gda_comm_share(*comm, data, (size_t)number(), data);
}

/* BYTES */
static gda_status make_window(gda_comm **comm)
{
    gda_window *window;

    return gda_window_alloc(*comm, (size_t)number(), &window);
}

/* SECONDS, for the communicators that follow */
static gda_status set_timeout(gda_comm **unused)
{
    (void)unused;
    common.timeout = (uint64_t)number() * 1000000000;
    return GDA_OK;
}

/* SENDS */
static gda_status doom(gda_comm **unused)
{
    (void)unused;
    __atomic_store_n(&sends_left, number(), __ATOMIC_RELAXED);
    return GDA_OK;
}

static gda_status status_of(gda_comm **comm)
{
    return gda_comm_status(*comm);
}

static gda_status abort_it(gda_comm **comm)
{
    gda_comm_abort(*comm, "on purpose");
    return GDA_OK;
}

static gda_status leave(gda_comm **comm)
{
    gda_comm *left = *comm;

    *comm = NULL;
    return gda_job_leave(left);
}

static gda_status call(const char *name)
{
    static const struct {
        const char *name;
        gda_status (*run)(gda_comm **comm);
    } calls[] = {
        {"join", join},
        {"exclude", exclude},
        {"split", split},
        {"reduce", reduce},
        {"send", send_to},
        {"recv", receive_from},
        {"recv2", receive_from_two},
        {"share", share},
        {"status", status_of},
        {"abort", abort_it},
        {"leave", leave},
        {"much", share_much},
        {"window", make_window},
        {"doom", doom},
        {"timeout", set_timeout},
    };

    if (strcmp(name, "exit") == 0)
        exit(0);
    if (strcmp(name, "_exit") == 0)
        _exit(0);
    if (strcmp(name, "id") == 0)
        return make_id();
    for (size_t i = 0; i < sizeof calls / sizeof *calls; i++)
        if (strcmp(name, calls[i].name) == 0)
            return calls[i].run(&comms[number()]);
    return gda_fail(GDA_ERR_INVALID, "there is no call %s", name);
}

int main(int argc, char **argv)
{
    (void)argv;
    common.independent = argc > 1;
    setvbuf(stdout, NULL, _IOLBF, 0);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = cancel, .sa_flags = SA_RESTART}, NULL);
    for (puts("ok");;) {
        if (call(word()) == GDA_OK)
            puts("ok");
        else
            printf("error %s\n", gda_last_error());
        __atomic_store_n(&cancelled, 0, __ATOMIC_RELAXED);
    }
}
