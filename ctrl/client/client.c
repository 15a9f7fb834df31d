#include "ctrl/client/client.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* For the service to acknowledge that a rank leaves. */
#define FAREWELL_TIME (2 * GDA_SECOND)

/* Taken before any client's own lock. */
static pthread_mutex_t clients_lock = PTHREAD_MUTEX_INITIALIZER;
static struct client *clients;

void client_send(struct client *client, uint32_t type, const void *head, size_t head_size,
                 const void *rest, size_t rest_size)
{
    if (client->gone)
        return;
    link_send(client->link, type, head, head_size, rest, rest_size);
    if (link_is_blocked(client->link) || link_state(client->link) != LINK_OPEN)
        eventfd_write(client->waker, 1);
}

static void fail_job(struct client *client, gda_status status, const char *cause)
{
    if (!client->failure) {
        client->failure = status;
        snprintf(client->cause, sizeof client->cause, "%s", cause);
    }
    for (struct party *party = client->parties; party; party = party->next)
        party_fail(party, client->failure, client->cause);
}

static struct party *party_named(const struct client *client, uint64_t group, uint32_t generation)
{
    struct party *party = client->parties;

    while (party && (party->place.group != group || party->place.generation != generation))
        party = party->next;
    return party;
}

static void hear_failure(struct client *client, const struct message *message)
{
    const struct failure *failure = (const struct failure *)message->body;
    const char *cause = message->body + sizeof *failure;
    struct party *party = failure->group == THE_SHRINK
                              ? client->shrinker
                              : party_named(client, failure->group, failure->generation);

    if (failure->group == WHOLE_JOB)
        fail_job(client, (gda_status)failure->status, cause);
    else if (party)
        party_fail(party, (gda_status)failure->status, cause);
}

static void hear(struct client *client, const struct message *message)
{
    const struct gathered *head = (const struct gathered *)message->body;

    if (message->type == MSG_FAILED && message->size >= sizeof(struct failure)) {
        hear_failure(client, message);
    } else if (message->type == MSG_GATHERED && message->size >= sizeof *head) {
        struct party *party = party_named(client, head->group, head->generation);
        if (party)
            party_take_records(party, message);
    } else if (message->type == MSG_SURVIVORS && message->size >= sizeof *head) {
        client->welcome.generation = head->generation;
        client->failure = GDA_OK;
        client->has_shrunk = true;
        if (client->shrinker)
            party_take_survivors(client->shrinker, message);
    }
}

static void lose_service(struct client *client, const char *how)
{
    char cause[CAUSE_SIZE];

    snprintf(cause, sizeof cause, "%s %s, and with it the job's service", client->welcome.keeper,
             how);
    fail_job(client, GDA_ERR_ABORTED, cause);
    if (client->shrinker)
        party_fail(client->shrinker, GDA_ERR_ABORTED, client->cause);
    client->gone = true;
}

static void look(struct client *client)
{
    struct message message;

    link_flush(client->link);
    while (link_receive(client->link, &message))
        hear(client, &message);
    if (link_state(client->link) != LINK_OPEN)
        lose_service(client, "has ended");
    else if (pulse_has_stopped(&client->pulse, client->link))
        lose_service(client, "is stopped or cut off");
    for (struct party *party = client->parties; party; party = party->next) {
        party_note_activity(party);
        party_share_failure(party);
    }
    if (pulse_is_due(&client->pulse))
        client_beat(client);
}

static void *watch(void *argument)
{
    struct client *client = argument;
    struct pollfd events[] = {{.fd = link_fd(client->link)}, {client->waker, POLLIN, 0}};
    eventfd_t wakes;

    pthread_mutex_lock(&client->lock);
    for (look(client); !client->leaving && !client->gone; look(client)) {
        int patience = pulse_poll_ms(&client->pulse);
        events[0].events = link_is_blocked(client->link) ? POLLIN | POLLOUT : POLLIN;
        pthread_mutex_unlock(&client->lock);
        if (poll(events, 2, patience) > 0 && events[1].revents)
            eventfd_read(client->waker, &wakes);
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
    uint64_t deadline = gda_deadline(FAREWELL_TIME);
    struct message message;

    if (client->link && !client->gone) {
        link_send(client->link, MSG_LEAVE, NULL, 0, NULL, 0);
        while (link_await(client->link, deadline, &message))
            continue;
    }
    link_close(client->link);
    keeper_release(client->keeper);
    net_close(client->waker);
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
        .holders = 1,
        .joins = 1,
        .waker = net_own(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
        .lock = PTHREAD_MUTEX_INITIALIZER,
    };
    condition_init(&client->changed);
    gda_status status = client->waker < 0 ? gda_fail_errno("cannot make an eventfd")
                                          : client_reach(client, liveness, deadline);
    client->pulse = pulse_start(client->welcome.liveness);
    if (status == GDA_OK)
        status = quiet_thread(&client->thread, watch, client);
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
    keepers_forget();
    unlock_clients();
}

/* Exit may be called from a signal handler, on a thread that holds the lock. */
static bool lock_soon(pthread_mutex_t *lock)
{
    for (int tries = 0; tries < 200; tries++) {
        if (pthread_mutex_trylock(lock) == 0)
            return true;
        poll(NULL, 0, 1);
    }
    return false;
}

/* A rank that exits without leaving says so, which tells that from a death. And other ranks may
 * still be working, in communicators that this process is not in, with a service that it runs. */
static void at_exit(int status, void *unused)
{
    bool told = lock_soon(&clients_lock);

    (void)unused;
    if (!told)
        return;
    for (struct client *client = clients; client && told; client = client->next) {
        told = lock_soon(&client->lock);
        if (told) {
            client_send(client, MSG_EXIT, NULL, 0, NULL, 0);
            pthread_mutex_unlock(&client->lock);
        }
    }
    unlock_clients();
    if (told && status == 0)
        keepers_outlast_ranks();
}

static void watch_process(void)
{
    pthread_atfork(lock_clients, unlock_clients, forget_clients);
    on_exit(at_exit, NULL);
}

gda_status client_prepare(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    /* First, so that a fork takes the lock of the list before the lock around OpenSSL. */
    GDA_TRY(link_prepare());
    pthread_once(&once, watch_process);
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
        client->holders++;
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

void client_hold(struct client *client)
{
    lock_clients();
    client->holders++;
    unlock_clients();
}

void client_drop(struct client *client)
{
    lock_clients();
    bool last = --client->holders == 0;
    for (struct client **slot = &clients; last && *slot; slot = &(*slot)->next) {
        if (*slot == client) {
            *slot = client->next;
            break;
        }
    }
    unlock_clients();
    if (!last)
        return;

    pthread_mutex_lock(&client->lock);
    client->leaving = true;
    pthread_cond_broadcast(&client->changed);
    pthread_mutex_unlock(&client->lock);
    eventfd_write(client->waker, 1);
    pthread_join(client->thread, NULL);
    destroy(client);
}

struct party *client_find_party(const gda_comm *comm)
{
    struct party *party = NULL;

    lock_clients();
    for (struct client *client = clients; comm && client && !party; client = client->next) {
        pthread_mutex_lock(&client->lock);
        for (party = client->parties; party && party->comm != comm;)
            party = party->next;
        pthread_mutex_unlock(&client->lock);
    }
    unlock_clients();
    return party;
}
