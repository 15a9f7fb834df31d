#include "ctrl/job/exchange.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "ctrl/job/wire.h"
#include "dataplane/os/os.h"

#define PROTOCOL UINT64_C(0x31306c7463616467) /* "gdactl01" */
/* A rank waits this much past its deadline for rank 0 to say who is missing. */
#define GRACE GDA_SECOND

struct request {
    uint64_t protocol, deadline, bytes;
    int32_t rank, size;
};

struct answer {
    uint32_t status;
    char why[252];
};

struct star {
    int rank, size;
    int *lines;           /* by rank; the other ranks have only the line to rank 0 */
    struct pollfd *waits; /* rank 0's: a line is here for as long as its request is due */
};

static uint64_t after_grace(uint64_t deadline)
{
    return deadline > UINT64_MAX - GRACE ? UINT64_MAX : deadline + GRACE;
}

static gda_status lost(gda_status status, int rank)
{
    if (status == GDA_OK)
        return status;
    return gda_fail(status, "rank %d %s", rank,
                    status == GDA_ERR_TIMEOUT ? "did not answer in time" : "has left the job");
}

/* Rank 0's side */

static gda_status name_the_missing(const struct star *star, const char *what)
{
    char names[128] = "";
    int missing = 0;

    for (int rank = 1; rank < star->size; rank++) {
        size_t used = strlen(names);
        if ((star->lines[rank] < 0 || star->waits[rank].fd >= 0) && ++missing <= 8)
            snprintf(names + used, sizeof names - used, "%s%d", used ? ", " : "", rank);
    }
    return gda_fail(GDA_ERR_TIMEOUT, "rank%s %s%s did not %s in time", missing > 1 ? "s" : "",
                    names, missing > 8 ? " and others" : "", what);
}

static void answer(int line, gda_status status, const void *data, size_t bytes, uint64_t deadline)
{
    struct answer head = {.status = status};

    if (status != GDA_OK)
        snprintf(head.why, sizeof head.why, "%.250s", gda_last_error());
    /* A rank that has gone is found out by the next request. */
    if (wire_send(line, &head, sizeof head, deadline) == GDA_OK && status == GDA_OK)
        wire_send(line, data, bytes, deadline);
}

static gda_status answer_all(struct star *star, gda_status status, const void *data, size_t bytes,
                             uint64_t deadline)
{
    for (int rank = 1; rank < star->size; rank++)
        if (star->lines[rank] >= 0)
            answer(star->lines[rank], status, data, bytes, after_grace(deadline));
    return status;
}

/* Takes a newcomer in, or turns it away and goes on. Returns whether it took a place. */
static bool admit(struct star *star, int line, uint64_t *deadline)
{
    struct request hello;
    gda_status status = wire_receive(line, &hello, sizeof hello, *deadline);

    if (status != GDA_OK || hello.protocol != PROTOCOL)
        status = gda_fail(GDA_ERR_MISMATCH, "rank 0 runs another version of gdactl");
    else if (hello.size != star->size)
        status = gda_fail(GDA_ERR_MISMATCH, "the job has %d ranks, not %d", star->size, hello.size);
    else if (hello.rank < 1 || hello.rank >= star->size || star->lines[hello.rank] >= 0)
        status = gda_fail(GDA_ERR_MISMATCH, "the job already has a rank %d", hello.rank);
    if (status != GDA_OK) {
        answer(line, status, NULL, 0, 0);
        close(line);
        return false;
    }
    star->lines[hello.rank] = line;
    *deadline = hello.deadline < *deadline ? hello.deadline : *deadline;
    return true;
}

static int listen_at(const char *address)
{
    struct stat file;
    int listener = gda_unix_listen(address, SOCK_STREAM);

    if (listener >= 0 || errno != EADDRINUSE || address[0] == '@')
        return listener;
    /* A socket that nobody answers was left by a job that was killed while it joined. */
    int line = gda_unix_connect(address, SOCK_STREAM);
    if (line < 0 && errno == ECONNREFUSED && lstat(address, &file) == 0 && S_ISSOCK(file.st_mode))
        unlink(address);
    if (line >= 0)
        close(line);
    return gda_unix_listen(address, SOCK_STREAM);
}

static gda_status host(struct star *star, const char *address, uint64_t deadline)
{
    int listener = listen_at(address);
    gda_status status = GDA_OK;

    if (listener < 0)
        return gda_fail_errno("rank 0 cannot listen at %s", address);
    for (int joined = 1; status == GDA_OK && joined < star->size;) {
        int line = gda_unix_accept(listener);
        if (line >= 0)
            joined += admit(star, line, &deadline);
        else if (errno != EAGAIN && errno != ECONNABORTED)
            status = gda_fail_errno("rank 0 cannot accept another rank");
        else if (wire_poll(&(struct pollfd){listener, POLLIN, 0}, 1, deadline) != GDA_OK)
            status = name_the_missing(star, "join");
    }
    /* The address is free again before any rank goes on, perhaps to join a second time. */
    if (address[0] != '@')
        unlink(address);
    close(listener);
    return answer_all(star, status, NULL, 0, deadline);
}

static gda_status collect(struct star *star, char *all, size_t bytes, uint64_t deadline)
{
    for (int rank = 1; rank < star->size; rank++)
        star->waits[rank].fd = star->lines[rank];
    for (int due = star->size - 1; due;) {
        if (wire_poll(star->waits, (size_t)star->size, deadline) != GDA_OK)
            return name_the_missing(star, "arrive");
        for (int rank = 1; rank < star->size; rank++) {
            struct request request;
            if (!star->waits[rank].revents)
                continue;
            GDA_TRY(
                lost(wire_receive(star->lines[rank], &request, sizeof request, deadline), rank));
            if (request.bytes != bytes)
                return gda_fail(GDA_ERR_MISMATCH, "ranks 0 and %d are in different calls", rank);
            GDA_TRY(
                lost(wire_receive(star->lines[rank], all + (size_t)rank * bytes, bytes, deadline),
                     rank));
            deadline = request.deadline < deadline ? request.deadline : deadline;
            star->waits[rank].fd = -1;
            due--;
        }
    }
    return GDA_OK;
}

/* The other ranks' side */

static gda_status ask(struct star *star, const void *mine, void *all, size_t bytes,
                      uint64_t deadline)
{
    struct request request = {PROTOCOL, deadline, bytes, star->rank, star->size};
    struct answer head;
    int line = star->lines[0];

    /* If rank 0 has gone, it may have said why first. */
    deadline = after_grace(deadline);
    if (wire_send(line, &request, sizeof request, deadline) == GDA_OK)
        wire_send(line, mine, bytes, deadline);
    GDA_TRY(lost(wire_receive(line, &head, sizeof head, deadline), 0));
    if (head.status != GDA_OK)
        return gda_fail((gda_status)head.status, "%.*s", (int)sizeof head.why, head.why);
    return lost(wire_receive(line, all, bytes * (size_t)star->size, deadline), 0);
}

static gda_status call(struct star *star, const char *address, uint64_t deadline)
{
    for (long nap = 100000;; nap = nap < 20000000 ? 2 * nap : nap) {
        star->lines[0] = gda_unix_connect(address, SOCK_STREAM);
        if (star->lines[0] >= 0)
            return ask(star, NULL, NULL, 0, deadline);
        if (errno != ENOENT && errno != ECONNREFUSED && errno != EAGAIN)
            return gda_fail_errno("cannot reach rank 0 at %s", address);
        if (gda_now() >= deadline)
            return gda_fail(GDA_ERR_TIMEOUT, "rank 0 did not open %s in time", address);
        nanosleep(&(struct timespec){.tv_nsec = nap}, NULL);
    }
}

static gda_status all_gather(void *context, const void *mine, void *all, size_t bytes,
                             uint64_t timeout)
{
    struct star *star = context;
    uint64_t deadline = gda_deadline(timeout);

    if (star->rank != 0)
        return ask(star, mine, all, bytes, deadline);
    memcpy(all, mine, bytes);
    gda_status status = collect(star, all, bytes, deadline);
    return answer_all(star, status, all, bytes * (size_t)star->size,
                      status == GDA_OK ? deadline : 0);
}

static void release(void *context)
{
    struct star *star = context;

    for (int rank = 0; rank < star->size; rank++)
        if (star->lines[rank] >= 0)
            close(star->lines[rank]);
    free(star);
}

gda_status exchange_open(const char *address, int rank, int size, uint64_t timeout,
                         gda_exchange *exchange)
{
    struct star *star = malloc(sizeof *star + (size_t)size * (sizeof(struct pollfd) + sizeof(int)));

    if (!star)
        return gda_out_of_memory();
    *star = (struct star){rank, size, .waits = (struct pollfd *)(star + 1)};
    star->lines = (int *)(star->waits + size);
    for (int i = 0; i < size; i++) {
        star->lines[i] = -1;
        star->waits[i] = (struct pollfd){-1, POLLIN, 0};
    }

    gda_status status = (rank == 0 ? host : call)(star, address, gda_deadline(timeout));
    if (status == GDA_OK)
        *exchange = (gda_exchange){sizeof *exchange, star, all_gather, .release = release};
    else
        release(star);
    return status;
}
