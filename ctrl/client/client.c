/* A client's messages, the process's list of clients, and what a fork or an exit does to them. */
#include "ctrl/client/client.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "dataplane/private.h"

/* For the service to acknowledge that a rank leaves. */
#define LEAVE_TIMEOUT (2 * GDA_SECOND)

/* Taken before any client's own lock. */
static pthread_mutex_t clients_lock = PTHREAD_MUTEX_INITIALIZER;
static struct client *clients;

void client_send_frame(struct client *client, struct frame *frame)
{
    if (client->disconnected || !client->connection)
        return;
    connection_send_frame(client->connection, frame);
    if (client->connection->blocked || client->connection->state != CONNECTION_OPEN)
        client_wake(client);
}

void client_send(struct client *client, uint32_t type, const void *head, size_t head_size,
                 const void *rest, size_t rest_size)
{
    struct frame *frame = frame_create(type, head, head_size, rest, rest_size);

    client_send_frame(client, frame);
    frame_release(frame);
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

/* `cause` may be gda_last_error. */
static void disconnect(struct client *client, gda_status status, const char *cause)
{
    fail_job(client, status, cause);
    if (client->shrinker)
        bootstrap_fail(client->shrinker, client->failure, client->cause);
    client->disconnected = true;
    /* Its peers take an independent rank for paused for as long as it listens. */
    if (client->failover)
        failover_resign(client);
}

static void handle_message(struct client *client, const struct message *message)
{
    /* Those that are about a group begin alike. */
    const struct failure *head = message->size >= sizeof *head ? (const void *)message->body : NULL;
    struct bootstrap_group *group = head ? find_group(client, head->group, head->generation) : NULL;

    if (message->type == MSG_FAILED && head && head->group == WHOLE_JOB) {
        fail_job(client, (gda_status)head->status, (const char *)(head + 1));
    } else if (message->type == MSG_FAILED && group) {
        bootstrap_fail(group, (gda_status)head->status, (const char *)(head + 1));
    } else if (message->type == MSG_WELCOME && message->size == sizeof client->welcome) {
        observe_next_service(client, (const struct welcome *)message->body);
    } else if (message->type == MSG_TRACE) {
        trace_take_answer(client, message);
    } else if (message->type == MSG_GATHERED && group) {
        bootstrap_take_records(group, message);
    } else if (message->type == MSG_GET && group) {
        directory_take_answer(group, message);
    } else if (message->type == MSG_SURVIVORS && head) {
        client->welcome.generation = head->generation;
        client->failure = GDA_OK;
        client->has_shrunk = true;
        if (client->shrinker)
            bootstrap_take_survivors(client->shrinker, message);
    } else if (message->type == MSG_GONE && head && client->failover) {
        if (group || head->group == WHOLE_JOB)
            failover_take_departures(client, group, message);
    } else if (message->type == MSG_STANDBYS && client->failover) {
        failover_take_standbys(client->failover, message);
    } else if (message->type == MSG_WARNING && client->identity.warn) {
        client->identity.warn(message->body);
    } else if (message->type == MSG_REFUSED && head) {
        disconnect(client, GDA_ERR_ABORTED, (const char *)(head + 1));
    }
}

static gda_status check_service(struct client *client)
{
    struct connection *connection = client->connection;
    const char *owner = client->welcome.owner;

    if (connection && connection->state == CONNECTION_NO_MEMORY)
        return gda_fail(GDA_ERR_NO_MEMORY,
                        "rank %d has run out of memory for the messages of the job's service",
                        client->identity.rank);
    if (client->failover || !connection)
        return failover_progress(client);
    if (connection->state != CONNECTION_OPEN)
        return gda_fail(GDA_ERR_ABORTED, "%s has ended, and with it the job's service", owner);
    if (heartbeat_timed_out(&client->heartbeat, connection) &&
        (!client->identity.independent ||
         net_is_cut_off(connection->fd, longest_silence(client->welcome.liveness))))
        return gda_fail(GDA_ERR_ABORTED, "%s is stopped or cut off, and with it the job's service",
                        owner);
    return GDA_OK;
}

static void progress(struct client *client, bool may_be_ready)
{
    uint64_t gap = gda_now() - client->last_progress;
    struct message message;

    client->last_progress += gap;
    client->awake = gap > SHORTEST_PAUSE ? 0 : client->awake + gap;
    if (client->connection)
        connection_flush(client->connection);
    /* A silence is judged only after a recent read. */
    bool reads = may_be_ready || gda_now() >= client->next_read;
    if (reads)
        client->next_read = gda_deadline(client->heartbeat.period / 2);
    while (reads && client->connection && connection_receive(client->connection, &message)) {
        handle_message(client, &message);
        reads = client->connection && !connection_is_drained(client->connection);
    }
    gda_status status = client->disconnected ? GDA_OK : check_service(client);
    if (status != GDA_OK)
        disconnect(client, status, gda_last_error());
    for (struct bootstrap_group *group = client->groups; group; group = group->next) {
        if (group->comm)
            gda_private_awake(group->comm, client->awake);
        bootstrap_note_activity(group);
        bootstrap_report_failure(group);
    }
    observe_progress(client);
    /* Heartbeats would fill the socket of a service that is paused. */
    if (client->heartbeat.silence <= longest_silence(client->welcome.liveness) &&
        heartbeat_is_due(&client->heartbeat))
        client_send_heartbeat(client);
}

/* Until it has a communicator to watch, a rank of a large job has little to wake for. */
static uint64_t sleep_time(const struct client *client)
{
    uint64_t period = client->heartbeat.period;
    bool watched = client->connection || (client->failover && client->failover->call >= 0);
    bool idle = watched && period > GDA_SECOND;

    for (const struct bootstrap_group *group = client->groups; group; group = group->next)
        idle &= !group->comm;
    return idle ? period / 2 : (uint64_t)heartbeat_poll_ms(&client->heartbeat) * GDA_MILLISECOND;
}

uint64_t client_progress(struct client *client, bool may_be_ready, struct pollfd *watched)
{
    pthread_mutex_lock(&client->lock);
    if (!client->disconnected)
        progress(client, may_be_ready);
    *watched = connection_watch(client->disconnected ? NULL : client->connection);
    if (client->failover && client->failover->call >= 0)
        *watched = (struct pollfd){client->failover->call, POLLOUT, 0};
    uint64_t due = gda_deadline(sleep_time(client));
    pthread_mutex_unlock(&client->lock);
    return due;
}

static void destroy(struct client *client)
{
    /* An independent rank waits for no other process. */
    uint64_t deadline =
        client->identity.independent && !client->server ? 0 : gda_deadline(LEAVE_TIMEOUT);
    struct message message;

    if (client->connection && !client->disconnected) {
        connection_send(client->connection, MSG_LEAVE, NULL, 0, NULL, 0);
        while (connection_await(client->connection, deadline, &message))
            continue;
    }
    observe_close(client);
    connection_close(client->connection);
    server_thread_release(client->server);
    failover_free(client->failover);
    pthread_cond_destroy(&client->changed);
    pthread_mutex_destroy(&client->lock);
    explicit_bzero(&client->identity, sizeof client->identity);
    free(client);
}

/* NULL if memory has run out. */
static struct client *create(const struct identity *identity, uint64_t liveness)
{
    struct client *client = malloc(sizeof *client);

    if (!client)
        return NULL;
    *client = (struct client){
        .identity = *identity,
        .references = 1,
        .joins = 1,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .awake = UINT64_MAX / 2,
        .welcome.liveness = liveness,
    };
    gda_cond_init(&client->changed);
    return client;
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
    uint64_t deadline = gda_deadline(GDA_LEAVE_TIME);

    (void)unused;
    if (!sent)
        return;
    for (struct client *client = clients; client && sent; client = client->next) {
        sent = lock_soon(&client->lock);
        if (sent) {
            for (struct bootstrap_group *group = client->groups; group; group = group->next)
                if (client->failover && group->comm)
                    gda_private_deliver(group->comm, deadline);
            observe_exit(client);
            if (!client->failover)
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

/* Has the thread serve a client that has connected, or else destroys it. */
static gda_status start(struct client *client, gda_status status, struct client **started)
{
    client->heartbeat = heartbeat_start(client->welcome.liveness, client->identity.size);
    client->heartbeat.next_due = gda_deadline(client->heartbeat.period);
    client->last_progress = gda_now();
    lock_clients();
    client->next = clients;
    if (status == GDA_OK)
        status = client_attach(client, clients);
    if (status == GDA_OK)
        *started = clients = client;
    unlock_clients();
    if (status != GDA_OK)
        destroy(client);
    return status;
}

gda_status client_open(const struct identity *identity, uint64_t liveness,
                       struct patience *patience, struct client **opened, unsigned *joins)
{
    GDA_TRY(client_prepare());
    lock_clients();
    struct client *client = *identity->number && !identity->independent ? clients : NULL;
    while (client && (strcmp(client->identity.number, identity->number) != 0 ||
                      client->identity.rank != identity->rank || client->identity.independent))
        client = client->next;
    *joins = client ? client->joins++ : 0;
    if (client)
        client->references++;
    unlock_clients();
    if (client) {
        *opened = client;
        return GDA_OK;
    }
    client = create(identity, liveness);
    return client ? start(client, client_connect(client, patience), opened) : gda_out_of_memory();
}

gda_status client_open_next(const struct identity *identity, uint64_t liveness,
                            struct failover *failover, struct client **opened)
{
    struct client *client = create(identity, liveness);

    if (!client) {
        failover_free(failover);
        return gda_out_of_memory();
    }
    client->failover = failover;
    return start(client, GDA_OK, opened);
}

/* A trace belongs to a job, so a traced one is not shared. */
int client_find_alike(const struct client *first, struct client *found[OFFERED_JOBS])
{
    const struct identity *own = &first->identity;
    int count = 0;

    lock_clients();
    for (struct client *client = clients; client && count < OFFERED_JOBS; client = client->next) {
        const struct identity *its = &client->identity;
        if (!client->failover || its->rank != own->rank || its->size != own->size ||
            its->local_rank != own->local_rank || its->warn != own->warn || its->traced ||
            own->traced || client->welcome.liveness != first->welcome.liveness)
            continue;
        pthread_mutex_lock(&client->lock);
        if (client->connection && !client->failure) {
            client->references++;
            found[count++] = client;
        }
        pthread_mutex_unlock(&client->lock);
    }
    unlock_clients();
    return count;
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
    if (last && *slot) {
        *slot = client->next;
        client_detach(client);
    }
    unlock_clients();
    if (last)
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
