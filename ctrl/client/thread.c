/* The thread that serves a process's clients. Nothing that it runs may wait for another process. */
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/param.h>

#include "ctrl/client/client.h"

/* Each wait polls all of a thread's clients, so further ones get another thread. */
#define MOST_CLIENTS 64

struct client_thread {
    pthread_t handle;
    int wake_fd;

    pthread_mutex_t lock; /* guards the rest; after the list's lock, and before a client's */
    bool changed;
    unsigned count; /* it ends at 0 */
    struct client *clients[MOST_CLIENTS];
};

static void *serve(void *argument)
{
    struct client_thread *thread = argument;
    struct pollfd watched[1 + MOST_CLIENTS] = {{thread->wake_fd, POLLIN, 0}};
    uint64_t due = 0;
    eventfd_t wakes;

    pthread_mutex_lock(&thread->lock);
    for (unsigned count; (count = thread->count); pthread_mutex_lock(&thread->lock)) {
        bool all = watched->revents || thread->changed || gda_now() >= due;
        if (watched->revents)
            eventfd_read(thread->wake_fd, &wakes);
        due = all ? UINT64_MAX : due;
        thread->changed = false;
        for (unsigned i = 0; i < count; i++) {
            uint64_t next = all || watched[1 + i].revents
                                ? client_progress(thread->clients[i], &watched[1 + i])
                                : due;
            due = MIN(due, next);
        }
        pthread_mutex_unlock(&thread->lock);
        uint64_t now = gda_now();
        struct timespec sleep = gda_timespec(due > now ? due - now : 0);
        ppoll(watched, 1 + count, &sleep, NULL);
    }
    pthread_mutex_unlock(&thread->lock);
    return NULL;
}

void client_wake(const struct client *client)
{
    eventfd_write(client->thread->wake_fd, 1);
}

static void destroy(struct client_thread *thread)
{
    net_close(thread->wake_fd);
    pthread_mutex_destroy(&thread->lock);
    free(thread);
}

static gda_status start(struct client *client)
{
    struct client_thread *thread = client->thread = malloc(sizeof *thread);

    if (!thread)
        return gda_out_of_memory();
    *thread = (struct client_thread){.wake_fd = net_own(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
                                     .lock = PTHREAD_MUTEX_INITIALIZER,
                                     .count = 1,
                                     .clients = {client}};
    gda_status status = thread->wake_fd < 0 ? gda_fail_errno("cannot make an eventfd")
                                            : gda_thread_start(serve, thread, &thread->handle);
    if (status != GDA_OK)
        destroy(thread);
    return status;
}

gda_status client_attach(struct client *client, const struct client *others)
{
    while (others && others->thread->count == MOST_CLIENTS)
        others = others->next;
    if (!others)
        return start(client);

    struct client_thread *thread = client->thread = others->thread;
    pthread_mutex_lock(&thread->lock);
    thread->clients[thread->count++] = client;
    thread->changed = true;
    pthread_mutex_unlock(&thread->lock);
    client_wake(client);
    return GDA_OK;
}

void client_detach(struct client *client)
{
    struct client_thread *thread = client->thread;
    struct client **slot = thread->clients;

    pthread_mutex_lock(&thread->lock);
    while (*slot != client)
        slot++;
    *slot = thread->clients[--thread->count];
    thread->changed = true;
    pthread_mutex_unlock(&thread->lock);
    client_wake(client);
    if (thread->count)
        return;
    pthread_join(thread->handle, NULL);
    destroy(thread);
}
