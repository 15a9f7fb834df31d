/* The service's event loop: accepts connections, dispatches their messages and times them out. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "ctrl/server/state.h"

#define TICK_NS 50000000
/* For a new connection to authenticate, and for an observer to ask and read. */
#define IDLE_TIMEOUT (30 * GDA_SECOND)
/* Unauthenticated connections beyond those expected. They must not use up the descriptors of a
 * rank's process. */
#define SPARE_UNAUTHENTICATED 128

static bool poll_for(struct service *service, int operation, int fd, uint32_t events, void *tag)
{
    return epoll_ctl(service->poller, operation, fd, &(struct epoll_event){events, {tag}}) == 0;
}

static void update_polling(struct service *service, struct session *session)
{
    if (session->connection->blocked == session->polls_output)
        return;
    session->polls_output = !session->polls_output;
    poll_for(service, EPOLL_CTL_MOD, session->connection->fd,
             session->polls_output ? EPOLLIN | EPOLLOUT : EPOLLIN, session);
}

void session_send_frame(struct service *service, struct session *session, struct frame *frame)
{
    if (!session)
        return;
    connection_send_frame(session->connection, frame);
    update_polling(service, session);
}

void session_send(struct service *service, struct session *session, uint32_t type, const void *body,
                  size_t size)
{
    if (!session)
        return;
    connection_send(session->connection, type, body, size, NULL, 0);
    update_polling(service, session);
}

void session_send_failure(struct service *service, struct session *session, uint64_t group,
                          gda_status status, const char *cause)
{
    struct failure failure = {group, service->welcome.generation, status};

    if (!session)
        return;
    connection_send(session->connection, MSG_FAILED, &failure, sizeof failure, cause,
                    strlen(cause));
    update_polling(service, session);
}

/* `loss` is how the session's rank was lost, if it has one that has not left. */
static void drop(struct service *service, struct session *session, enum loss loss)
{
    if (session->role == ROLE_RANK && session->connection->state == CONNECTION_NO_MEMORY)
        service_stop(service, "the job's service has run out of memory");
    if (session->role == ROLE_RANK && !session->closing)
        membership_lose(service, session->index, loss);
    if (session->role == ROLE_AGENT) {
        service->agents[session->index] = NULL;
        service->hooks.agent(service->hooks.context, session->index, NULL);
    }
    service->unauthenticated -= session->role == ROLE_UNAUTHENTICATED;
    TAILQ_REMOVE(&service->sessions, session, order);
    /* Closing is not enough while a child that has not yet called exec holds the socket. */
    poll_for(service, EPOLL_CTL_DEL, session->connection->fd, 0, NULL);
    connection_close(session->connection);
    free(session);
}

static gda_status admit(struct service *service, struct session *session,
                        const struct message *message)
{
    const struct service_hello *hello = (const struct service_hello *)message->body;

    if (message->type != MSG_HELLO || message->size != sizeof *hello ||
        hello->version != PROTOCOL_VERSION)
        return gda_fail(GDA_ERR_MISMATCH,
                        "the job runs gdactl " GDA_VERSION ", with protocol version %d, and this "
                        "process speaks another",
                        PROTOCOL_VERSION);
    if (hello->role == ROLE_RANK) {
        GDA_TRY(membership_admit(service, session, hello));
    } else if (hello->role == ROLE_AGENT && hello->index >= 0 && hello->index < service->hosts &&
               !service->agents[hello->index]) {
        service->agents[hello->index] = session;
    } else if (hello->role != ROLE_OBSERVER) {
        return gda_fail(GDA_ERR_MISMATCH, "the job has no place for this process");
    }
    session->role = (enum role)hello->role;
    session->index = hello->index;
    session->silence = 0;
    service->unauthenticated--;
    return GDA_OK;
}

static void handle_hello(struct service *service, struct session *session,
                         const struct message *message)
{
    struct failure refusal = {.status = admit(service, session, message)};

    if (refusal.status != GDA_OK) {
        connection_send(session->connection, MSG_REFUSED, &refusal, sizeof refusal,
                        gda_last_error(), strlen(gda_last_error()));
        session->closing = true;
        return;
    }
    struct welcome welcome = service->welcome;
    if (session->role == ROLE_RANK && service->entries[session->index].is_new)
        welcome.grows_to = service->grows_to;
    session_send(service, session, MSG_WELCOME, &welcome, sizeof welcome);
    if (session->role == ROLE_AGENT)
        service->hooks.agent(service->hooks.context, session->index, message);
    if (session->role == ROLE_RANK && service->standbys)
        departures_greet(service, session);
    if (session->role == ROLE_RANK && service->failure)
        session_send_failure(service, session, WHOLE_JOB, service->failure, service->job.cause);
}

static void send_status(struct service *service, struct session *session,
                        const struct message *question)
{
    size_t ranks = question->size ? (size_t)service->job.size : 0;
    struct job_summary job = service->job;

    job.age = gda_now() - service->started_at;
    job.liveness = service->welcome.liveness;
    if (!service->used)
        *job.cause = '\0';
    if (ranks)
        groups_mark_laggards(service);
    struct frame *frame =
        frame_create(MSG_STATUS, &job, sizeof job, NULL, ranks * sizeof(struct rank_summary));
    for (size_t rank = 0; frame && rank < ranks; rank++) {
        struct rank_entry *entry = &service->entries[rank];
        entry->summary.silence = entry->session ? entry->session->silence : 0;
        ((struct rank_summary *)(frame->body + sizeof job))[rank] = entry->summary;
    }
    session_send_frame(service, session, frame);
    frame_release(frame);
}

static bool handle_message(struct service *service, struct session *session,
                           const struct message *message)
{
    if (session->role == ROLE_UNAUTHENTICATED) {
        handle_hello(service, session, message);
    } else if (session->role == ROLE_RANK) {
        return membership_handle(service, session, message);
    } else if (message->type == MSG_HEARTBEAT) {
        session_send(service, session, MSG_HEARTBEAT, NULL, 0);
    } else if (session->role == ROLE_AGENT) {
        service->hooks.agent(service->hooks.context, session->index, message);
    } else if (message->type == MSG_STATUS) {
        send_status(service, session, message);
    } else if (message->type == MSG_STOP) {
        service_stop(service, "the job was stopped by 'gdactl stop'");
        if (service->hooks.stop)
            service->hooks.stop(service->hooks.context);
        session_send(service, session, MSG_STOP, NULL, 0);
    } else {
        return false;
    }
    return true;
}

static bool is_finished(const struct session *session)
{
    return session->connection->state != CONNECTION_OPEN ||
           (session->closing && !session->connection->blocked);
}

static void serve(struct service *service, struct session *session)
{
    struct message message;
    bool valid = true;

    connection_flush(session->connection);
    while (valid && connection_receive(session->connection, &message)) {
        valid = session->closing || handle_message(service, session, &message);
        if (connection_is_drained(session->connection))
            break;
    }
    if (connection_had_input(session->connection) && session->role != ROLE_UNAUTHENTICATED)
        session->silence = 0;
    if (!valid || is_finished(session))
        drop(service, session, LOSS_DEATH);
    else
        update_polling(service, session);
}

static bool evict_unauthenticated(struct service *service)
{
    for (struct session *session = TAILQ_FIRST(&service->sessions); session;
         session = TAILQ_NEXT(session, order)) {
        if (session->role == ROLE_UNAUTHENTICATED) {
            drop(service, session, LOSS_DEATH);
            return true;
        }
    }
    return false;
}

/* A few at a time, so that new connections finish their handshakes before they could be evicted. */
static void accept_connections(struct service *service)
{
    for (int taken = 0; taken < SPARE_UNAUTHENTICATED / 8; taken++) {
        int fd = net_accept(service->listener);
        if (fd < 0 && (errno == EMFILE || errno == ENFILE) && !evict_unauthenticated(service))
            poll_for(service, EPOLL_CTL_MOD, service->listener, 0, &service->listener);
        if (fd < 0)
            return;
        if (service->unauthenticated >= SPARE_UNAUTHENTICATED + service->absent + service->hosts)
            evict_unauthenticated(service);

        struct connection *connection = connection_open(fd, &service->credentials.key, SIDE_SERVER);
        struct session *session = connection ? calloc(1, sizeof *session) : NULL;
        if (!session || !poll_for(service, EPOLL_CTL_ADD, fd, EPOLLIN, session)) {
            connection_close(connection);
            free(session);
            return;
        }
        session->connection = connection;
        service->unauthenticated++;
        TAILQ_INSERT_TAIL(&service->sessions, session, order);
    }
}

static void tick(struct service *service)
{
    uint64_t liveness = service->welcome.liveness ? service->welcome.liveness : DEFAULT_LIVENESS;
    uint64_t gap = gda_now() - service->last_tick;
    uint64_t passed = time_awake(&service->last_tick, liveness), ticks;
    uint64_t longest = longest_silence(liveness);

    if (read(service->timer, &ticks, sizeof ticks) < 0)
        return;
    service->clock += gap > SHORTEST_PAUSE ? 0 : gap;
    /* A large job's sessions are looked at as seldom as they send heartbeats. */
    service->unchecked += passed;
    passed = service->unchecked < service_heartbeat_period(service) / 32 ? 0 : service->unchecked;
    service->unchecked -= passed;
    for (struct session *session = TAILQ_FIRST(&service->sessions), *next; passed && session;
         session = next) {
        bool member = session->role == ROLE_RANK || session->role == ROLE_AGENT;
        next = TAILQ_NEXT(session, order);
        session->silence += passed;
        if (is_finished(session))
            drop(service, session, LOSS_DEATH);
        else if (session->may_pause && !session->closing &&
                 !(session->silence > longest && net_is_cut_off(session->connection->fd, longest)))
            departures_note_pause(service, session->index, session->silence);
        else if (session->silence > (member ? longest : IDLE_TIMEOUT))
            drop(service, session, LOSS_SILENCE);
    }
    membership_tick(service);
    groups_tick(service);
    if (service->standbys)
        departures_tick(service);
    /* accept_connections stops polling the listener when the process runs out of descriptors. */
    poll_for(service, EPOLL_CTL_MOD, service->listener, EPOLLIN, &service->listener);
}

void service_step(struct service *service)
{
    struct epoll_event events[256];
    int count = epoll_wait(service->poller, events, sizeof events / sizeof *events, 0);
    bool can_accept = false, ticked = false;

    for (int i = 0; i < count; i++) {
        void *tag = events[i].data.ptr;
        if (tag == &service->listener)
            can_accept = true;
        else if (tag == &service->timer)
            ticked = true;
        else if (tag == &service->discovery)
            discovery_serve(service->discovery, &service->credentials);
        else
            serve(service, tag);
    }
    /* Last, because these free sessions to which the events above may point. */
    if (can_accept)
        accept_connections(service);
    if (ticked)
        tick(service);
    observer_step(service);
}

static gda_status open_sockets(struct service *service)
{
    static const struct itimerspec period = {{0, TICK_NS}, {0, TICK_NS}};

    service->discovery = discovery_listen(service->job.number);
    if (service->discovery < 0)
        return errno == EADDRINUSE ? gda_fail(GDA_PENDING, "another job here has the same address")
                                   : gda_fail_errno("cannot open a Unix socket");
    if (service->listener < 0)
        GDA_TRY(net_listen(&service->credentials.address, &service->listener));
    service->poller = net_own(epoll_create1(EPOLL_CLOEXEC));
    service->timer = net_own(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC));
    if (service->poller < 0 || service->timer < 0 ||
        timerfd_settime(service->timer, 0, &period, NULL) != 0 ||
        !poll_for(service, EPOLL_CTL_ADD, service->timer, EPOLLIN, &service->timer) ||
        !poll_for(service, EPOLL_CTL_ADD, service->discovery, EPOLLIN, &service->discovery) ||
        !poll_for(service, EPOLL_CTL_ADD, service->listener, EPOLLIN, &service->listener))
        return gda_fail_errno("cannot start the job's service");
    return GDA_OK;
}

gda_status service_open(const struct service_options *options, struct service **opened)
{
    char random_number[JOB_NUMBER_SIZE];

    GDA_TRY(tls_init());
    GDA_TRY(job_number(NULL, random_number));
    GDA_TRY(net_reserve(0));
    struct service *service = malloc(sizeof *service);
    if (!service)
        return gda_out_of_memory();
    *service = (struct service){
        .hooks = options->hooks,
        .credentials = options->credentials,
        .welcome = {.liveness = options->liveness, .may_shrink = options->may_shrink},
        .job.pid = getpid(),
        .poller = -1,
        .listener = -1,
        .discovery = -1,
        .timer = -1,
        .started_at = gda_now(),
        .last_tick = gda_now(),
        .first_address = options->credentials.address,
        .own_rank = options->rank,
        .agents = calloc((size_t)options->hosts + 1, sizeof(struct session *)),
        .hosts = options->hosts,
    };
    TAILQ_INIT(&service->sessions);
    snprintf(service->job.number, sizeof service->job.number, "%s",
             options->number ? options->number : random_number);
    memcpy(service->welcome.number, service->job.number, sizeof service->job.number);
    snprintf(service->job.name, sizeof service->job.name, "%s", options->name);
    snprintf(service->welcome.owner, sizeof service->welcome.owner, "%s", options->owner);

    gda_status status = service->agents ? GDA_OK : gda_out_of_memory();
    if (status == GDA_OK && options->size)
        status = membership_open(service, options->size);
    if (status == GDA_OK && options->standbys) {
        status = departures_open(service, options);
        service->credentials.address =
            standby_address(&options->standbys[options->rank], &service->first_address);
        service->listener = *options->listener;
        *options->listener = -1;
    }
    if (status == GDA_OK)
        status = open_sockets(service);
    if (status == GDA_OK)
        *opened = service;
    else
        service_close(service);
    return status;
}

void service_close(struct service *service)
{
    if (!service)
        return;
    if (service->standbys)
        departures_announce(service);
    observer_close(service);
    /* The port first: a process that finds the discovery socket gone may take the address. */
    net_close(service->listener);
    net_close(service->discovery);
    for (struct session *session = TAILQ_FIRST(&service->sessions), *next; session;
         session = next) {
        next = TAILQ_NEXT(session, order);
        connection_close(session->connection);
        free(session);
    }
    groups_clear(service);
    net_close(service->timer);
    net_close(service->poller);
    for (int rank = 0; service->entries && rank < service->job.size; rank++)
        departures_stop_probe(&service->entries[rank]);
    frame_release(service->standbys);
    free(service->departures.records);
    free(service->entries);
    free(service->agents);
    explicit_bzero(&service->credentials, sizeof service->credentials);
    free(service);
}

const struct credentials *service_credentials(const struct service *service)
{
    return &service->credentials;
}

int service_fd(const struct service *service)
{
    return service->poller;
}

void service_send_to_agent(struct service *service, int host, uint32_t type, const void *body,
                           size_t size)
{
    session_send(service, service->agents[host], type, body, size);
}
