/* A process's listener: a thread that sleeps until a peer calls, reads its hello, and hands the
 * connection to the acceptor whose secret it holds. */
#include "dataplane/net/connect/listener.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "dataplane/base/clock.h"
#include "dataplane/base/system.h"
#include "dataplane/base/thread.h"

/* Connections that have not yet authenticated. One more evicts the oldest. */
#define PENDING 128
#define HELLO_TIME (30 * GDA_SECOND)
#define PAUSE (10 * GDA_MILLISECOND)

struct pending {
    int fd;
    size_t got;
    uint64_t deadline;
    struct gda_hello hello;
};

struct gda_listener {
    struct gda_listen_options options;
    pid_t process; /* a forked child has its parent's list, but not the threads */
    uint64_t network;
    uint16_t port;
    int fd, stop;
    int spare; /* is given up when descriptors run out, so that the caller can be told */
    pthread_t thread;
    pthread_mutex_t lock; /* guards the acceptors */
    LIST_HEAD(, gda_acceptor) acceptors;
    LIST_ENTRY(gda_listener) entry;
    unsigned pending_count;
    struct pending pending[PENDING]; /* oldest first */
};

static pthread_mutex_t listeners_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, gda_listener) listeners;

bool gda_same_secret(const uint8_t *ours, const uint8_t *theirs)
{
    unsigned differs = 0;

    for (size_t i = 0; i < GDA_SECRET_BYTES; i++)
        differs |= ours[i] ^ theirs[i];
    return !differs;
}

static bool hold_spare(struct gda_listener *listener)
{
    if (listener->spare < 0)
        listener->spare = fcntl(listener->stop, F_DUPFD_CLOEXEC, 0);
    return listener->spare >= 0;
}

/* A caller that this process has kept waiting may have gone on to another of its addresses. */
static bool has_hung_up(int fd)
{
    return poll(&(struct pollfd){fd, POLLRDHUP, 0}, 1, 0) > 0;
}

static void hand_over(struct gda_listener *listener, struct pending *pending)
{
    enum gda_answer answer = hold_spare(listener) ? GDA_ACCEPTED : GDA_NO_DESCRIPTORS;

    pthread_mutex_lock(&listener->lock);
    struct gda_acceptor *acceptor = LIST_FIRST(&listener->acceptors);
    while (acceptor && !gda_same_secret(acceptor->secret, pending->hello.secret))
        acceptor = LIST_NEXT(acceptor, entry);
    if (acceptor && !has_hung_up(pending->fd)) {
        acceptor->take(acceptor, pending->fd, &pending->hello, answer);
        pending->fd = -1;
    }
    pthread_mutex_unlock(&listener->lock);
}

/* Leaves the connection open only while part of its hello is missing. */
static void read_hello(struct gda_listener *listener, struct pending *pending)
{
    ssize_t got = recv(pending->fd, (char *)&pending->hello + pending->got,
                       sizeof pending->hello - pending->got, 0);

    pending->got += got > 0 ? (size_t)got : 0;
    if (pending->got == sizeof pending->hello)
        hand_over(listener, pending);
    else if (got > 0 || (got < 0 && (errno == EAGAIN || errno == EINTR)))
        return;
    gda_close(&pending->fd);
}

static void drop_closed(struct gda_listener *listener)
{
    unsigned kept = 0;

    for (unsigned i = 0; i < listener->pending_count; i++)
        if (listener->pending[i].fd >= 0)
            listener->pending[kept++] = listener->pending[i];
    listener->pending_count = kept;
}

static void accept_one(struct gda_listener *listener)
{
    int fd = gda_tcp_accept(listener->fd);

    if (fd < 0 && (errno == EMFILE || errno == ENFILE)) {
        gda_sleep(PAUSE);
        gda_close(listener->spare < 0 && listener->pending_count ? &listener->pending->fd
                                                                 : &listener->spare);
    } else if (fd >= 0 && listener->pending_count == PENDING) {
        gda_close(&listener->pending->fd);
    }
    drop_closed(listener);
    if (fd >= 0)
        listener->pending[listener->pending_count++] =
            (struct pending){fd, .deadline = gda_deadline(HELLO_TIME)};
}

static void *run_listener(void *argument)
{
    struct gda_listener *listener = argument;
    struct pollfd watched[2 + PENDING] = {{listener->stop, POLLIN, 0}, {listener->fd, POLLIN, 0}};

    while (!watched[0].revents) {
        unsigned count = listener->pending_count;
        for (unsigned i = 0; i < count; i++)
            watched[2 + i] = (struct pollfd){listener->pending[i].fd, POLLIN, 0};
        if (poll(watched, 2 + count, count ? 1000 : -1) < 0)
            gda_sleep(PAUSE);
        for (unsigned i = 0; i < count; i++)
            if (watched[2 + i].revents)
                read_hello(listener, &listener->pending[i]);
            else if (gda_now() > listener->pending[i].deadline)
                gda_close(&listener->pending[i].fd);
        drop_closed(listener);
        if (watched[1].revents)
            accept_one(listener);
    }
    return NULL;
}

static void release(struct gda_listener *listener)
{
    for (unsigned i = 0; i < listener->pending_count; i++)
        gda_close(&listener->pending[i].fd);
    gda_close(&listener->fd);
    gda_close(&listener->stop);
    gda_close(&listener->spare);
    pthread_mutex_destroy(&listener->lock);
    free(listener);
}

static gda_status start(struct gda_listener *listener)
{
    const struct gda_listen_options *options = &listener->options;

    GDA_TRY(gda_tcp_listen_in_range(options->loopback_only ? &gda_loopback : NULL,
                                    options->first_port, options->last_port, &listener->port,
                                    &listener->fd));
    listener->stop = eventfd(0, EFD_CLOEXEC);
    if (listener->stop < 0 || !hold_spare(listener))
        return gda_fail_errno("cannot start to listen");
    GDA_TRY(gda_thread_start(run_listener, listener, &listener->thread));
    pthread_setname_np(listener->thread, "gdactl-listener");
    return GDA_OK;
}

/* One that listens everywhere also serves those who need only loopback, and spares them a port. */
static bool serves(const struct gda_listener *listener, struct gda_listen_options options)
{
    return !listener->options.alone && !options.alone &&
           listener->options.first_port == options.first_port &&
           listener->options.last_port == options.last_port &&
           (options.loopback_only || !listener->options.loopback_only);
}

static gda_status find_or_start(struct gda_listen_options options, struct gda_listener **found)
{
    uint64_t network = gda_network_namespace();

    for (*found = LIST_FIRST(&listeners); *found; *found = LIST_NEXT(*found, entry))
        if ((*found)->process == getpid() && (*found)->network == network &&
            serves(*found, options))
            return GDA_OK;

    struct gda_listener *made = malloc(sizeof *made);
    if (!made)
        return gda_out_of_memory();
    *made = (struct gda_listener){options,
                                  getpid(),
                                  network,
                                  .fd = -1,
                                  .stop = -1,
                                  .spare = -1,
                                  .lock = PTHREAD_MUTEX_INITIALIZER};
    gda_status status = start(made);
    if (status != GDA_OK) {
        release(made);
        return status;
    }
    LIST_INSERT_HEAD(&listeners, made, entry);
    *found = made;
    return GDA_OK;
}

gda_status gda_acceptor_open(struct gda_acceptor *acceptor, struct gda_listen_options options,
                             uint16_t *port)
{
    struct gda_listener *listener = NULL;

    pthread_mutex_lock(&listeners_lock);
    gda_status status = find_or_start(options, &listener);
    if (status == GDA_OK) {
        pthread_mutex_lock(&listener->lock);
        LIST_INSERT_HEAD(&listener->acceptors, acceptor, entry);
        pthread_mutex_unlock(&listener->lock);
        acceptor->listener = listener;
        *port = listener->port;
    }
    pthread_mutex_unlock(&listeners_lock);
    return status;
}

void gda_acceptor_close(struct gda_acceptor *acceptor)
{
    struct gda_listener *listener = acceptor->listener;

    if (!listener)
        return;
    acceptor->listener = NULL;
    pthread_mutex_lock(&listeners_lock);
    pthread_mutex_lock(&listener->lock);
    LIST_REMOVE(acceptor, entry);
    pthread_mutex_unlock(&listener->lock);
    if (LIST_EMPTY(&listener->acceptors)) {
        LIST_REMOVE(listener, entry);
        eventfd_write(listener->stop, 1);
        pthread_join(listener->thread, NULL);
        release(listener);
    }
    pthread_mutex_unlock(&listeners_lock);
}
