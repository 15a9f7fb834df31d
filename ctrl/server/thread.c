/* The server thread, and the reference count that it shares with whoever started it. */
#include "ctrl/server/service.h"

#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>

struct server_thread {
    struct service *service;
    uint64_t release_timeout;
    pthread_mutex_t lock;
    pthread_cond_t ended;
    bool released;
    int references;
};

static atomic_int servers_needed;

static void destroy(struct server_thread *server)
{
    pthread_cond_destroy(&server->ended);
    pthread_mutex_destroy(&server->lock);
    free(server);
}

static void unlock_and_drop(struct server_thread *server)
{
    bool last = --server->references == 0;

    pthread_cond_signal(&server->ended);
    pthread_mutex_unlock(&server->lock);
    if (last)
        destroy(server);
}

static void *serve(void *argument)
{
    struct server_thread *server = argument;
    struct service *service = server->service;
    int needed = 0;

    for (bool released = false; !(released ? service_is_empty : service_is_done)(service) ||
                                service_awaits_trace(service);) {
        gda_fd_wait(service_fd(service), POLLIN, UINT64_MAX);
        service_step(service);
        servers_needed += service_is_needed(service) - needed;
        needed = service_is_needed(service);
        pthread_mutex_lock(&server->lock);
        released = server->released;
        pthread_mutex_unlock(&server->lock);
    }
    service_close(service);
    tls_thread_exit();
    pthread_mutex_lock(&server->lock);
    unlock_and_drop(server);
    return NULL;
}

gda_status server_thread_start(struct service_options *options, struct server_thread **started)
{
    struct server_thread *server = malloc(sizeof *server);

    if (!server)
        return gda_out_of_memory();
    *server = (struct server_thread){
        .release_timeout = 2 * GDA_SECOND + (uint64_t)options->size * GDA_MILLISECOND,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .references = started ? 2 : 1,
    };
    gda_cond_init(&server->ended);
    gda_status status = service_open(options, &server->service);
    if (status == GDA_OK) {
        options->credentials = *service_credentials(server->service);
        status = gda_thread_start(serve, server, NULL);
    }
    if (status != GDA_OK) {
        service_close(server->service);
        destroy(server);
        return status;
    }
    if (started)
        *started = server;
    return GDA_OK;
}

void server_threads_wait(void)
{
    while (servers_needed)
        gda_sleep(5 * GDA_MILLISECOND);
}

void server_threads_forget(void)
{
    servers_needed = 0;
}

void server_thread_release(struct server_thread *server)
{
    if (!server)
        return;
    uint64_t deadline = gda_deadline(server->release_timeout);

    pthread_mutex_lock(&server->lock);
    server->released = true;
    while (server->references > 1 && gda_cond_wait(&server->ended, &server->lock, deadline))
        continue;
    unlock_and_drop(server);
}
