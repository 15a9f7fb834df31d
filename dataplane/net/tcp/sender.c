/* A thread that makes the long writes, so that the engine can read meanwhile. Each costs about as
 * much time in the kernel as its read. */
#include <errno.h>
#include <sched.h>
#include <stdlib.h>

#include "dataplane/base/thread.h"
#include "dataplane/net/tcp/tcp.h"

/* How long it waits for the next write before it sleeps. */
#define SPIN (200 * GDA_MICROSECOND)

struct tcp_sender {
    pthread_t thread;
    uint64_t unfinished;  /* atomic */
    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    STAILQ_HEAD(, tcp_socket) queue;
    bool ending;
};

/* Returns NULL at the end. */
static struct tcp_socket *next_socket(struct tcp_sender *sender)
{
    for (uint64_t end = gda_deadline(SPIN); !gda_arch_load(&sender->unfinished) && gda_now() < end;)
        sched_yield();
    pthread_mutex_lock(&sender->lock);
    while (STAILQ_EMPTY(&sender->queue) && !sender->ending)
        pthread_cond_wait(&sender->changed, &sender->lock);
    struct tcp_socket *sock = STAILQ_FIRST(&sender->queue);
    if (sock)
        STAILQ_REMOVE_HEAD(&sender->queue, write.entry);
    pthread_mutex_unlock(&sender->lock);
    return sock;
}

static void *run_sender(void *argument)
{
    struct tcp_sender *sender = argument;

    for (struct tcp_socket *sock; (sock = next_socket(sender));) {
        gda_arch_store(&sock->write.state, TCP_WRITING);
        sock->write.result = tcp_write_long(sock, sock->write.parts);
        sock->write.error = errno;
        /* These pair with the acquires in tcp_write_state and tcp_sender_drain. */
        gda_arch_store_release(&sock->write.state, TCP_WRITTEN);
        gda_arch_add_release(&sender->unfinished, UINT64_MAX);
    }
    return NULL;
}

static bool start_sender(struct tcp *tcp)
{
    struct tcp_sender *sender = malloc(sizeof *sender);

    if (!sender)
        return false;
    *sender =
        (struct tcp_sender){.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    STAILQ_INIT(&sender->queue);
    if (gda_thread_start(run_sender, sender, &sender->thread) != GDA_OK) {
        free(sender);
        return false;
    }
    pthread_setname_np(sender->thread, "gdactl-sender");
    /* Pairs with the acquire in tcp_sender_drain. */
    __atomic_store_n(&tcp->sender, sender, __ATOMIC_RELEASE);
    return true;
}

bool tcp_sender_take(struct tcp_socket *sock, struct gda_parts_out parts)
{
    struct tcp *tcp = sock->tcp;

    if (!tcp->sender && tcp->may_have_sender)
        tcp->may_have_sender = start_sender(tcp);
    if (!tcp->sender)
        return false;
    sock->write.parts = parts;
    gda_arch_store(&sock->write.state, TCP_QUEUED);
    pthread_mutex_lock(&tcp->sender->lock);
    STAILQ_INSERT_TAIL(&tcp->sender->queue, sock, write.entry);
    gda_arch_add(&tcp->sender->unfinished, 1);
    pthread_mutex_unlock(&tcp->sender->lock);
    pthread_cond_signal(&tcp->sender->changed);
    return true;
}

/* Unless the communicator has failed, a quiet has ended the window's writes already. */
void tcp_sender_drain(void *state, gda_window *window)
{
    const struct tcp *tcp = state;
    const struct tcp_sender *sender = __atomic_load_n(&tcp->sender, __ATOMIC_ACQUIRE);

    (void)window;
    while (sender && gda_fault(tcp->net->control) && gda_arch_load_acquire(&sender->unfinished))
        gda_sleep(50 * GDA_MICROSECOND);
}

void tcp_sender_stop(struct tcp_sender *sender)
{
    if (!sender)
        return;
    pthread_mutex_lock(&sender->lock);
    sender->ending = true;
    pthread_mutex_unlock(&sender->lock);
    pthread_cond_signal(&sender->changed);
    pthread_join(sender->thread, NULL);
    free(sender);
}
