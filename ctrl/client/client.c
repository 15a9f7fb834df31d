/* The client thread, the process's list of clients, and what a fork or an exit does to them. */
#include "ctrl/client/client.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

/* For the service to acknowledge that a rank leaves. */
#define LEAVE_TIMEOUT (2 * GDA_SECOND)

/* Taken before any client's own lock. */
static pthread_mutex_t clients_lock = PTHREAD_MUTEX_INITIALIZER;
static struct client *clients;

void client_send(struct client *client, uint32_t type, const void *head, size_t head_size,
                 const void *rest, size_t rest_size)
{
    if (client->disconnected)
        return;
    connection_send(client->connection, type, head, head_size, rest, rest_size);
    if (client->connection->blocked || client->connection->state != CONNECTION_OPEN)
        eventfd_write(client->wake_fd, 1);
}

static void fail_job(struct client *client, gda_status status, const char *cause)
{
    if (!client->failure) {
        client->failure = status;
        snprintf(client->cause, sizeof client->cause, "%s", cause);
    }
    for (struct bootstrap_group *group = client->groups; group; group = group->next)
        bootstrap_fail(group, client->failure, client->cause);
}

static struct bootstrap_group *find_group(const struct client *client, uint64_t number,
                                          uint32_t generation)
{
    struct bootstrap_group *group = client->groups;

    if (number == THE_SHRINK)
        return client->shrinker;
    while (group && (group->header.group != number || group->header.generation != generation))
        group = group->next;
    return group;
}

static void handle_message(struct client *client, const struct message *message)
{
    const struct failure *failure = (const struct failure *)message->body;
    const struct gathered *head = (const struct gathered *)message->body;

    if (message->type == MSG_FAILED && message->size >= sizeof *failure) {
        const char *cause = message->body + sizeof *failure;
        struct bootstrap_group *group = find_group(client, failure->group, failure->generation);
        if (failure->group == WHOLE_JOB)
            fail_job(client, (gda_status)failure->status, cause);
        else if (group)
            bootstrap_fail(group, (gda_status)failure->status, cause);
    } else if (message->type == MSG_GATHERED && message->size >= sizeof *head) {
        struct bootstrap_group *group = find_group(client, head->group, head->generation);
        if (group)
            bootstrap_take_records(group, message);
    } else if (message->type == MSG_SURVIVORS && message->size >= sizeof *head) {
        client->welcome.generation = head->generation;
        client->failure = GDA_OK;
        client->has_shrunk = true;
        if (client->shrinker)
            bootstrap_take_survivors(client->shrinker, message);
    }
}

static void lose_service(struct client *client, const char *how)
{
    char cause[CAUSE_SIZE];

    snprintf(cause, sizeof cause, "%s %s, and with it the job's service", client->welcome.owner,
             how);
    fail_job(client, GDA_ERR_ABORTED, cause);
    if (client->shrinker)
        bootstrap_fail(client->shrinker, GDA_ERR_ABORTED, client->cause);
    client->disconnected = true;
}

static void progress(struct client *client)
{
    struct message message;

    connection_flush(client->connection);
    while (connection_receive(client->connection, &message))
        handle_message(client, &message);
    if (client->connection->state != CONNECTION_OPEN)
        lose_service(client, "has ended");
    else if (heartbeat_timed_out(&client->heartbeat, client->connection))
        lose_service(client, "is stopped or cut off");
    for (struct bootstrap_group *group = client->groups; group; group = group->next) {
        bootstrap_note_activity(group);
        bootstrap_report_failure(group);
    }
    if (heartbeat_is_due(&client->heartbeat))
        client_send_heartbeat(client);
}

static void *run_client_thread(void *argument)
{
    struct client *client = argument;
    struct pollfd events[] = {{.fd = client->connection->fd}, {client->wake_fd, POLLIN, 0}};
    eventfd_t wakes;

    pthread_mutex_lock(&client->lock);
    for (progress(client); !client->leaving && !client->disconnected; progress(client)) {
        int timeout_ms = heartbeat_poll_ms(&client->heartbeat);
        events[0].events = client->connection->blocked ? POLLIN | POLLOUT : POLLIN;
        pthread_mutex_unlock(&client->lock);
        if (poll(events, 2, timeout_ms) > 0 && events[1].revents)
            eventfd_read(client->wake_fd, &wakes);
        pthread_mutex_lock(&client->lock);
    }
    /* A program that exits without leaving would otherwise leave an ended thread unjoined. */
    while (!client->leaving)
        pthread_cond_wait(&client->changed, &client->lock);
    pthread_mutex_unlock(&client->lock);
    return NULL;
}

static void destroy(struct client *client)
{
    uint64_t deadline = gda_deadline(LEAVE_TIMEOUT);
    struct message message;

    if (client->connection && !client->disconnected) {
        connection_send(client->connection, MSG_LEAVE, NULL, 0, NULL, 0);
        while (connection_await(client->connection, deadline, &message))
            continue;
    }
    connection_close(client->connection);
    server_thread_release(client->server);
    net_close(client->wake_fd);
    pthread_cond_destroy(&client->changed);
    pthread_mutex_destroy(&client->lock);
    explicit_bzero(&client->identity, sizeof client->identity);
    free(client);
}

static gda_status create(const struct identity *identity, uint64_t liveness, uint64_t deadline,
                         struct client **made)
{
    struct client *client = malloc(sizeof *client);

    if (!client)
        return gda_out_of_memory();
    *client = (struct client){
        .identity = *identity,
        .references = 1,
        .joins = 1,
        .wake_fd = net_own(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
        .lock = PTHREAD_MUTEX_INITIALIZER,
    };
    gda_cond_init(&client->changed);
    gda_status status = client->wake_fd < 0 ? gda_fail_errno("cannot make an eventfd")
                                            : client_connect(client, liveness, deadline);
    client->heartbeat = heartbeat_start(client->welcome.liveness);
    if (status == GDA_OK)
        status = gda_thread_start(run_client_thread, client, &client->thread);
    if (status == GDA_OK)
        *made = client;
    else
        destroy(client);
    return status;
}

static void lock_clients(void)
{
    pthread_mutex_lock(&clients_lock);
}

static void unlock_clients(void)
{
    pthread_mutex_unlock(&clients_lock);
}

/* A forked child has neither their threads nor their sockets, and is no part of their jobs. */
static void forget_clients(void)
{
    clients = NULL;
    server_threads_forget();
    unlock_clients();
}

/* Exit may be called from a signal handler, on a thread that holds the lock. */
static bool lock_soon(pthread_mutex_t *lock)
{
    for (int tries = 0; tries < 200; tries++) {
        if (pthread_mutex_trylock(lock) == 0)
            return true;
        gda_sleep(GDA_MILLISECOND);
    }
    return false;
}

/* A rank that exits without leaving tells the service, so that it is not taken for a crash. If this
 * process runs the service, it then waits for the ranks that still need it. */
static void at_exit(int status, void *unused)
{
    bool sent = lock_soon(&clients_lock);

    (void)unused;
    if (!sent)
        return;
    for (struct client *client = clients; client && sent; client = client->next) {
        sent = lock_soon(&client->lock);
        if (sent) {
            client_send(client, MSG_EXIT, NULL, 0, NULL, 0);
            pthread_mutex_unlock(&client->lock);
        }
    }
    unlock_clients();
    if (sent && status == 0)
        server_threads_wait();
}

static void install_process_handlers(void)
{
    pthread_atfork(lock_clients, unlock_clients, forget_clients);
    on_exit(at_exit, NULL);
}

gda_status client_prepare(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    /* First, so that a fork takes the lock of the list before the lock around OpenSSL. */
    GDA_TRY(tls_init());
    pthread_once(&once, install_process_handlers);
    return GDA_OK;
}

gda_status client_open(const struct identity *identity, uint64_t liveness, uint64_t deadline,
                       struct client **opened, unsigned *joins)
{
    GDA_TRY(client_prepare());
    lock_clients();
    struct client *client = *identity->number ? clients : NULL;
    while (client && (strcmp(client->identity.number, identity->number) != 0 ||
                      client->identity.rank != identity->rank))
        client = client->next;
    *joins = client ? client->joins++ : 0;
    if (client)
        client->references++;
    unlock_clients();

    if (!client) {
        GDA_TRY(create(identity, liveness, deadline, &client));
        lock_clients();
        client->next = clients;
        clients = client;
        unlock_clients();
    }
    *opened = client;
    return GDA_OK;
}

void client_retain(struct client *client)
{
    lock_clients();
    client->references++;
    unlock_clients();
}

void client_release(struct client *client)
{
    lock_clients();
    bool last = --client->references == 0;
    struct client **slot = &clients;
    while (*slot && *slot != client)
        slot = &(*slot)->next;
    if (last && *slot)
        *slot = client->next;
    unlock_clients();
    if (!last)
        return;

    pthread_mutex_lock(&client->lock);
    client->leaving = true;
    pthread_cond_broadcast(&client->changed);
    pthread_mutex_unlock(&client->lock);
    eventfd_write(client->wake_fd, 1);
    pthread_join(client->thread, NULL);
    destroy(client);
}

struct bootstrap_group *client_find_group(const gda_comm *comm)
{
    struct bootstrap_group *group = NULL;

    lock_clients();
    for (struct client *client = clients; comm && client && !group; client = client->next) {
        pthread_mutex_lock(&client->lock);
        for (group = client->groups; group && group->comm != comm;)
            group = group->next;
        pthread_mutex_unlock(&client->lock);
    }
    unlock_clients();
    return group;
}
