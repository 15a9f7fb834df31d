/* The service's connections: taking them in, hearing them, and letting them go. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "ctrl/server/state.h"

#define TICK_NS 50000000
/* For a caller to show its key, and for an observer to ask and read. */
#define VISIT_TIME (30 * GDA_SECOND)
/* Beyond those who are expected. Strangers must not use up the descriptors of a rank's process. */
#define SPARE_STRANGERS 128

static bool poll_for(struct service *service, int operation, int fd, uint32_t events, void *tag)
{
    return epoll_ctl(service->poller, operation, fd, &(struct epoll_event){events, {tag}}) == 0;
}

static void follow(struct service *service, struct peer *peer)
{
    if (link_is_blocked(peer->link) == peer->polls_output)
        return;
    peer->polls_output = !peer->polls_output;
    poll_for(service, EPOLL_CTL_MOD, link_fd(peer->link),
             peer->polls_output ? EPOLLIN | EPOLLOUT : EPOLLIN, peer);
}

void peer_share(struct service *service, struct peer *peer, struct frame *frame)
{
    if (!peer)
        return;
    link_share(peer->link, frame);
    follow(service, peer);
}

void peer_send(struct service *service, struct peer *peer, uint32_t type, const void *body,
               size_t size)
{
    link_send(peer->link, type, body, size, NULL, 0);
    follow(service, peer);
}

struct frame *failure_frame(uint32_t type, struct failure failure, const char *text)
{
    size_t length = strlen(text);
    struct frame *frame = frame_create(type, sizeof failure + length);

    if (frame) {
        memcpy(frame->body, &failure, sizeof failure);
        memcpy(frame->body + sizeof failure, text, frame->size - sizeof failure);
    }
    return frame;
}

static void drop(struct service *service, struct peer *peer, bool silent)
{
    if (peer->role == ROLE_RANK && !peer->dismissed)
        roster_lose(service, peer->index, silent ? LOSS_SILENCE : LOSS_DEATH);
    if (peer->role == ROLE_AGENT) {
        service->agents[peer->index] = NULL;
        service->hooks.agent(service->hooks.context, peer->index, NULL);
    }
    service->strangers -= peer->role == ROLE_STRANGER;
    TAILQ_REMOVE(&service->peers, peer, order);
    /* Closing is not enough while a child that has not yet called exec holds the socket. */
    poll_for(service, EPOLL_CTL_DEL, link_fd(peer->link), 0, NULL);
    link_close(peer->link);
    free(peer);
}

static gda_status admit(struct service *service, struct peer *peer, const struct message *message)
{
    const struct hello *hello = (const struct hello *)message->body;

    if (message->type != MSG_HELLO || message->size != sizeof *hello ||
        hello->version != PROTOCOL_VERSION)
        return gda_fail(GDA_ERR_MISMATCH,
                        "the job runs gdactl " GDA_VERSION ", with protocol version %d, and this "
                        "process speaks another",
                        PROTOCOL_VERSION);
    if (hello->role == ROLE_RANK) {
        GDA_TRY(roster_admit(service, peer, hello));
    } else if (hello->role == ROLE_AGENT && hello->index >= 0 && hello->index < service->hosts &&
               !service->agents[hello->index]) {
        service->agents[hello->index] = peer;
    } else if (hello->role != ROLE_OBSERVER) {
        return gda_fail(GDA_ERR_MISMATCH, "the job has no place for this process");
    }
    peer->role = (enum role)hello->role;
    peer->index = hello->index;
    peer->silence = 0;
    service->strangers--;
    return GDA_OK;
}

static void greet(struct service *service, struct peer *peer, const struct message *message)
{
    gda_status status = admit(service, peer, message);
    struct frame *bad_news = NULL;

    if (status != GDA_OK) {
        bad_news = failure_frame(MSG_REFUSED, (struct failure){.status = status}, gda_last_error());
        peer->dismissed = true;
    } else {
        peer_send(service, peer, MSG_WELCOME, &service->welcome, sizeof service->welcome);
    }
    if (peer->role == ROLE_AGENT)
        service->hooks.agent(service->hooks.context, peer->index, message);
    if (peer->role == ROLE_RANK && service->failure)
        bad_news = failure_frame(
            MSG_FAILED, (struct failure){WHOLE_JOB, service->welcome.generation, service->failure},
            service->job.cause);
    if (bad_news)
        peer_share(service, peer, bad_news);
    frame_drop(bad_news);
}

static void report(struct service *service, struct peer *peer, bool with_ranks)
{
    size_t ranks = with_ranks ? (size_t)service->job.size : 0;
    struct frame *frame =
        frame_create(MSG_STATUS, sizeof service->job + ranks * sizeof(struct rank_summary));

    if (frame) {
        struct rank_summary *summaries = (struct rank_summary *)(frame->body + sizeof service->job);
        service->job.age = gda_now() - service->born;
        service->job.liveness = service->welcome.liveness;
        if (ranks)
            groups_mark_laggards(service);
        memcpy(frame->body, &service->job, sizeof service->job);
        if (!service->used)
            *((struct job_summary *)frame->body)->cause = '\0';
        for (size_t rank = 0; rank < ranks; rank++) {
            const struct seat *seat = &service->seats[rank];
            summaries[rank] = seat->summary;
            summaries[rank].silence = seat->peer ? seat->peer->silence : 0;
        }
    }
    peer_share(service, peer, frame);
    frame_drop(frame);
}

static bool hear(struct service *service, struct peer *peer, const struct message *message)
{
    if (peer->role == ROLE_STRANGER) {
        greet(service, peer, message);
    } else if (peer->role == ROLE_RANK) {
        return roster_hear(service, peer, message);
    } else if (message->type == MSG_BEAT) {
        peer_send(service, peer, MSG_BEAT, NULL, 0);
    } else if (peer->role == ROLE_AGENT) {
        service->hooks.agent(service->hooks.context, peer->index, message);
    } else if (message->type == MSG_STATUS) {
        report(service, peer, message->size > 0);
    } else if (message->type == MSG_STOP) {
        service_stop(service, "the job was stopped by 'gdactl stop'");
        if (service->hooks.stop)
            service->hooks.stop(service->hooks.context);
        peer_send(service, peer, MSG_STOP, NULL, 0);
    } else {
        return false;
    }
    return true;
}

static bool is_finished(const struct peer *peer)
{
    return link_state(peer->link) != LINK_OPEN || (peer->dismissed && !link_is_blocked(peer->link));
}

static void serve(struct service *service, struct peer *peer)
{
    struct message message;
    bool sane = true;

    link_flush(peer->link);
    while (sane && link_receive(peer->link, &message))
        sane = peer->dismissed || hear(service, peer, &message);
    if (link_heard(peer->link) && peer->role != ROLE_STRANGER)
        peer->silence = 0;
    if (!sane || is_finished(peer))
        drop(service, peer, false);
    else
        follow(service, peer);
}

static bool evict_a_stranger(struct service *service)
{
    for (struct peer *peer = TAILQ_FIRST(&service->peers); peer; peer = TAILQ_NEXT(peer, order)) {
        if (peer->role == ROLE_STRANGER) {
            drop(service, peer, false);
            return true;
        }
    }
    return false;
}

/* A few at a time, so that callers get through their handshakes before they could be evicted. */
static void take_callers(struct service *service)
{
    for (int taken = 0; taken < SPARE_STRANGERS / 8; taken++) {
        int fd = net_accept(service->listener);
        if (fd < 0 && (errno == EMFILE || errno == ENFILE) && !evict_a_stranger(service))
            poll_for(service, EPOLL_CTL_MOD, service->listener, 0, &service->listener);
        if (fd < 0)
            return;
        if (service->strangers >= SPARE_STRANGERS + service->absent + service->hosts)
            evict_a_stranger(service);

        struct link *link = link_open(fd, &service->ticket.key, true);
        struct peer *peer = link ? calloc(1, sizeof *peer) : NULL;
        if (!peer || !poll_for(service, EPOLL_CTL_ADD, fd, EPOLLIN, peer)) {
            link_close(link);
            free(peer);
            return;
        }
        peer->link = link;
        service->strangers++;
        TAILQ_INSERT_TAIL(&service->peers, peer, order);
    }
}

static void tick(struct service *service)
{
    uint64_t liveness = service->welcome.liveness ? service->welcome.liveness : DEFAULT_LIVENESS;
    uint64_t passed = time_awake(&service->last_tick, liveness), ticks;

    if (read(service->timer, &ticks, sizeof ticks) < 0)
        return;
    for (struct peer *peer = TAILQ_FIRST(&service->peers), *next; peer; peer = next) {
        bool member = peer->role == ROLE_RANK || peer->role == ROLE_AGENT;
        next = TAILQ_NEXT(peer, order);
        peer->silence += passed;
        if (is_finished(peer))
            drop(service, peer, false);
        else if (peer->silence > (member ? longest_silence(liveness) : VISIT_TIME))
            drop(service, peer, true);
    }
    roster_tick(service);
    groups_tick(service);
    /* It rests until here when the process has run out of descriptors. */
    poll_for(service, EPOLL_CTL_MOD, service->listener, EPOLLIN, &service->listener);
}

void service_step(struct service *service)
{
    struct epoll_event events[256];
    int count = epoll_wait(service->poller, events, sizeof events / sizeof *events, 0);
    bool callers = false, ticked = false;

    for (int i = 0; i < count; i++) {
        void *tag = events[i].data.ptr;
        if (tag == &service->listener)
            callers = true;
        else if (tag == &service->timer)
            ticked = true;
        else if (tag == &service->door)
            door_serve(service->door, &service->ticket);
        else
            serve(service, tag);
    }
    /* These free other peers, to which the events above may point. */
    if (callers)
        take_callers(service);
    if (ticked)
        tick(service);
}

static gda_status open_sockets(struct service *service, const char *number)
{
    static const struct itimerspec period = {{0, TICK_NS}, {0, TICK_NS}};

    service->door = door_open(number);
    if (service->door < 0)
        return errno == EADDRINUSE ? gda_fail(GDA_PENDING, "another job here has the same address")
                                   : gda_fail_errno("cannot open a Unix socket");
    GDA_TRY(net_listen(&service->ticket.address, &service->listener));
    service->poller = net_own(epoll_create1(EPOLL_CLOEXEC));
    service->timer = net_own(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC));
    if (service->poller < 0 || service->timer < 0 ||
        timerfd_settime(service->timer, 0, &period, NULL) != 0 ||
        !poll_for(service, EPOLL_CTL_ADD, service->timer, EPOLLIN, &service->timer) ||
        !poll_for(service, EPOLL_CTL_ADD, service->door, EPOLLIN, &service->door) ||
        !poll_for(service, EPOLL_CTL_ADD, service->listener, EPOLLIN, &service->listener))
        return gda_fail_errno("cannot start the job's service");
    return GDA_OK;
}

gda_status service_open(const struct service_options *options, struct service **opened)
{
    GDA_TRY(link_prepare());
    struct service *service = malloc(sizeof *service);

    if (!service)
        return gda_out_of_memory();
    *service = (struct service){
        .hooks = options->hooks ? *options->hooks : (struct service_hooks){0},
        .ticket = options->ticket,
        .welcome = {.liveness = options->liveness, .may_shrink = options->may_shrink},
        .job.pid = getpid(),
        .poller = -1,
        .listener = -1,
        .door = -1,
        .timer = -1,
        .born = gda_now(),
        .last_tick = gda_now(),
        .last_needed = gda_now(),
        .agents = calloc((size_t)options->hosts + 1, sizeof(struct peer *)),
        .hosts = options->hosts,
    };
    TAILQ_INIT(&service->peers);
    snprintf(service->job.number, sizeof service->job.number, "%s", options->number);
    snprintf(service->job.name, sizeof service->job.name, "%s", options->name);
    snprintf(service->welcome.keeper, sizeof service->welcome.keeper, "%s", options->keeper);

    gda_status status = service->agents ? GDA_OK : gda_out_of_memory();
    if (status == GDA_OK && options->size)
        status = roster_open(service, options->size);
    if (status == GDA_OK)
        status = open_sockets(service, options->number);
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
    /* The port first: whoever finds the door gone may take the address. */
    net_close(service->listener);
    net_close(service->door);
    for (struct peer *peer = TAILQ_FIRST(&service->peers), *next; peer; peer = next) {
        next = TAILQ_NEXT(peer, order);
        link_close(peer->link);
        free(peer);
    }
    groups_clear(service);
    net_close(service->timer);
    net_close(service->poller);
    free(service->seats);
    free(service->agents);
    explicit_bzero(&service->ticket, sizeof service->ticket);
    free(service);
}

const struct ticket *service_ticket(const struct service *service)
{
    return &service->ticket;
}

int service_fd(const struct service *service)
{
    return service->poller;
}

void service_tell(struct service *service, int host, struct frame *frame)
{
    peer_share(service, service->agents[host], frame);
}
