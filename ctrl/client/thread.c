/* The thread that serves a process's clients. Nothing that it runs may wait for another process. */
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/param.h>

#include "ctrl/client/client.h"

/* Further clients get another thread. */
#define MOST_CLIENTS 64

struct client_slot {
    struct client *client; /* or NULL */
    struct pollfd watched;
    bool polled;
};

struct client_thread {
    pthread_t handle;
    int poller, wake_fd;

    pthread_mutex_t lock; /* guards the rest; after the list's lock, and before a client's */
    unsigned count;       /* it ends at 0 */
    struct client_slot slots[MOST_CLIENTS];
};

/* A socket that the poller refuses is still read, whenever its client is due. */
static uint64_t visit(struct client_thread *thread, unsigned number, bool ready)
{
    struct client_slot *slot = &thread->slots[number];
    const struct failover *failover = slot->client->failover;
    struct pollfd before = slot->watched;
    unsigned calls = failover ? failover->calls : 0;
    uint64_t due = client_progress(slot->client, ready || !slot->polled, &slot->watched);
    struct epoll_event event = {(uint32_t)slot->watched.events, {.u32 = number}};

    /* An independent rank's next socket may have the number of the one that it has closed. */
    if (slot->watched.fd >= 0 &&
        ((failover && failover->calls != calls) || slot->watched.fd != before.fd ||
         slot->watched.events != before.events))
        slot->polled = epoll_ctl(thread->poller, EPOLL_CTL_MOD, slot->watched.fd, &event) == 0 ||
                       epoll_ctl(thread->poller, EPOLL_CTL_ADD, slot->watched.fd, &event) == 0;
    if (slot->watched.fd < 0 && before.fd >= 0 && !failover)
        epoll_ctl(thread->poller, EPOLL_CTL_DEL, before.fd, NULL);
    return due;
}

static void *serve(void *argument)
{
    struct client_thread *thread = argument;
    struct epoll_event events[1 + MOST_CLIENTS];
    uint64_t due = 0;
    eventfd_t wakes;

    pthread_mutex_lock(&thread->lock);
    for (int count = 0; thread->count; pthread_mutex_lock(&thread->lock)) {
        bool all = gda_now() >= due, ready[1 + MOST_CLIENTS] = {false};
        for (int i = 0; i < count; i++)
            ready[events[i].data.u32] = true;
        bool woken = ready[MOST_CLIENTS] && eventfd_read(thread->wake_fd, &wakes) == 0;
        due = all ? UINT64_MAX : due;
        for (unsigned i = 0; i < MOST_CLIENTS; i++) {
            struct client *client = thread->slots[i].client;
            if (woken && client && atomic_exchange(&client->woken, false))
                ready[i] = true;
            uint64_t next = client && (all || ready[i]) ? visit(thread, i, ready[i]) : due;
            due = MIN(due, next);
        }
        pthread_mutex_unlock(&thread->lock);
        uint64_t left = due - MIN(due, gda_now());
        count = epoll_wait(thread->poller, events, 1 + MOST_CLIENTS,
                           (int)howmany(left, GDA_MILLISECOND));
    }
    pthread_mutex_unlock(&thread->lock);
    return NULL;
}

void client_wake(struct client *client)
{
    client->woken = true;
    eventfd_write(client->thread->wake_fd, 1);
}

static void destroy(struct client_thread *thread)
{
    net_close(thread->poller);
    net_close(thread->wake_fd);
    pthread_mutex_destroy(&thread->lock);
    free(thread);
}

static gda_status start(struct client *client)
{
    struct client_thread *thread = client->thread = malloc(sizeof *thread);
    struct epoll_event wake = {EPOLLIN, {.u32 = MOST_CLIENTS}};

    if (!thread)
        return gda_out_of_memory();
    *thread = (struct client_thread){
        .lock = PTHREAD_MUTEX_INITIALIZER, .count = 1, .slots = {{client, .watched.fd = -1}}};
    thread->poller = net_own(epoll_create1(EPOLL_CLOEXEC));
    thread->wake_fd = net_own(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    gda_status status = thread->poller < 0 || thread->wake_fd < 0 ||
                                epoll_ctl(thread->poller, EPOLL_CTL_ADD, thread->wake_fd, &wake)
                            ? gda_fail_errno("cannot watch the job's service")
                            : gda_thread_start(serve, thread, &thread->handle);
    if (status != GDA_OK)
        destroy(thread);
    return status;
}

/* With the thread's lock. */
static struct client_slot *slot_of(struct client_thread *thread, const struct client *client)
{
    struct client_slot *slot = thread->slots;

    while (slot->client != client)
        slot++;
    return slot;
}

gda_status client_attach(struct client *client, const struct client *others)
{
    while (others && others->thread->count == MOST_CLIENTS)
        others = others->next;
    if (!others)
        return start(client);

    struct client_thread *thread = client->thread = others->thread;
    pthread_mutex_lock(&thread->lock);
    *slot_of(thread, NULL) = (struct client_slot){client, .watched.fd = -1};
    thread->count++;
    pthread_mutex_unlock(&thread->lock);
    client_wake(client);
    return GDA_OK;
}

void client_detach(struct client *client)
{
    struct client_thread *thread = client->thread;

    pthread_mutex_lock(&thread->lock);
    struct client_slot *slot = slot_of(thread, client);
    epoll_ctl(thread->poller, EPOLL_CTL_DEL, slot->watched.fd, NULL);
    slot->client = NULL;
    thread->count--;
    pthread_mutex_unlock(&thread->lock);
    if (thread->count)
        return;
    client_wake(client);
    pthread_join(thread->handle, NULL);
    destroy(thread);
}
