/* How two agents connect: blobs, the hellos that show the key, and the choice of paths. The caller
 * runs its end on the program's thread, and the other end on one that lasts as long. */
#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/param.h>

#include "dataplane/agent/agent.h"
#include "dataplane/base/system.h"
#include "dataplane/net/connect/records.h"

#define VERSION "gdactl agent 2"
/* For an address that does not answer, when there is another to try. */
#define SHORT_TIMEOUT (4 * GDA_SECOND)
/* An idle peer whose host has gone is noticed after some ten times this many seconds. */
#define KEEPALIVE 10

struct agent_greeting {
    char version[16], name[GDA_AGENT_NAME];
    struct gda_contact contact;
    uint64_t paths, peer_id; /* the second is the sender's for this connection */
};

struct agent_blob {
    char version[16], name[GDA_AGENT_NAME];
    struct gda_contact contact;
    uint8_t key[GDA_AGENT_KEY];
    uint64_t instance, checksum;
};
_Static_assert(sizeof(struct agent_blob) <= GDA_AGENT_BLOB, "the public size holds it");
_Static_assert(GDA_AGENT_KEY == 2 * GDA_SECRET_BYTES, "each end presents half");

/* One connection that is to be made. */
struct agent_call {
    const uint8_t *key;
    enum gda_purpose purpose;
    uint64_t target; /* an instance or 0; to add a socket, the other end's peer id */
};

static gda_status may_wait(const void *argument)
{
    const struct agent_handshake *handshake = argument;

    if (__atomic_load_n(&handshake->agent->closing, __ATOMIC_RELAXED))
        return gda_fail(GDA_ERR_ABORTED, "this agent is being destroyed");
    return gda_now() > handshake->deadline ? gda_fail(GDA_ERR_TIMEOUT, "no answer came in time")
                                           : GDA_OK;
}

gda_status agent_swap(struct agent_handshake *handshake, gda_status mine, const void *ours,
                      void *theirs, size_t bytes)
{
    struct gda_records records = {handshake->fd, &handshake->broken, may_wait, handshake,
                                  "the peer"};
    return gda_records_swap(&records, mine, ours, theirs, bytes);
}

gda_status agent_agree(struct agent_handshake *handshake, gda_status mine)
{
    char nothing = 0;
    return agent_swap(handshake, mine, &nothing, &nothing, 0);
}

static void tune(int fd)
{
    struct in6_addr there = gda_tcp_peer_address(fd);

    gda_reserve_descriptors((size_t)fd);
    gda_socket_set(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    gda_socket_set(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    gda_socket_set(fd, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE);
    gda_socket_set(fd, IPPROTO_TCP, TCP_KEEPINTVL, KEEPALIVE);
    /* A host has no congestion, and an algorithm that paces costs a third of the rate. */
    if (IN6_ARE_ADDR_EQUAL(&there, &gda_loopback))
        setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
}

static gda_status greet(const struct agent_handshake *attempt, const struct agent_call *call)
{
    struct gda_records records = {attempt->fd, .may_wait = may_wait, .handshake = attempt};
    struct gda_hello hello = {.rank = (int32_t)call->target,
                              .index = (int32_t)(call->target >> 32),
                              .purpose = (uint8_t)call->purpose};

    memcpy(hello.secret, call->key, sizeof hello.secret);
    int error = attempt->fd < 0
                    ? errno
                    : gda_records_move(&records, POLLOUT, &hello, sizeof hello, GDA_FOREVER);
    if (!error) {
        tune(attempt->fd);
        error = gda_records_move(&records, POLLIN, &hello, sizeof hello, GDA_FOREVER);
    }
    if (error == ECONNRESET ||
        (!error && !gda_same_secret(hello.secret, call->key + GDA_SECRET_BYTES)))
        return gda_fail(GDA_ERR_UNREACHABLE, "what listens there does not have this key");
    if (error)
        return error == ECANCELED ? may_wait(attempt)
                                  : gda_fail(GDA_ERR_UNREACHABLE, "%s", strerror(error));
    if (hello.answer == GDA_NO_DESCRIPTORS)
        return gda_fail(GDA_ERR_SYSTEM, "it has too many open files (see ulimit -n)");
    return hello.answer == GDA_ACCEPTED
               ? GDA_OK
               : gda_fail(GDA_ERR_UNREACHABLE, "it has ended, and another agent has its port");
}

/* Tries one of several addresses, on `*fd`, which is closed if that fails. */
static gda_status dial(const gda_agent *agent, struct agent_call call, bool last, int *fd)
{
    uint64_t deadline = gda_deadline(MIN(agent->boot.timeout, last ? GDA_FOREVER : SHORT_TIMEOUT));
    gda_status status =
        greet(&(struct agent_handshake){agent, .fd = *fd, .deadline = deadline}, &call);

    if (status != GDA_OK)
        gda_close(fd);
    return status;
}

static gda_status dial_contact(const gda_agent *agent, struct agent_call call,
                               const struct gda_contact *theirs, unsigned socket, int *fd)
{
    struct in6_addr routes[GDA_ADDRESSES + 1];
    unsigned count = gda_tcp_routes(&agent->contact, theirs, false, socket, routes);
    gda_status status = gda_fail(GDA_ERR_UNREACHABLE, "it has no address");

    /* All its addresses are this host's. */
    count = count ? count : gda_tcp_routes(&agent->contact, theirs, true, socket, routes);
    for (unsigned i = 0; i < count && status != GDA_OK; i++) {
        *fd = gda_tcp_connect_to(&routes[i], theirs->port);
        status = dial(agent, call, i + 1 == count, fd);
    }
    return status;
}

/* One for each interface that either end has named. The listener adds them at the other end. */
static void add_sockets(struct agent_peer *peer, const uint8_t *key,
                        const struct agent_greeting *theirs)
{
    const gda_agent *agent = peer->agent;
    unsigned wanted = MIN(MAX(agent->contact.stripes, theirs->contact.stripes), GDA_ADDRESSES);
    struct agent_call call = {key, GDA_TO_ADD_SOCKET, .target = theirs->peer_id};

    for (; peer->stream_count < wanted; peer->stream_count++) {
        if (dial_contact(agent, call, &theirs->contact, peer->stream_count,
                         &peer->streams[peer->stream_count].fd) != GDA_OK) {
            gda_fail(GDA_ERR_UNREACHABLE, "an interface is not used: %s", gda_last_error());
            agent_pass_over(peer, GDA_PATH_TCP);
            break;
        }
    }
}

static gda_status choose_paths(struct agent_handshake *handshake, const uint8_t *key)
{
    struct agent_peer *peer = handshake->peer;
    const gda_agent *agent = peer->agent;
    struct agent_greeting own = {VERSION, "", agent->contact, agent->boot.options.paths, peer->id},
                          theirs = {0};

    memcpy(own.name, agent->name, sizeof own.name);
    GDA_TRY(agent_swap(handshake, GDA_OK, &own, &theirs, sizeof own));
    if (memcmp(own.version, theirs.version, sizeof own.version) != 0 ||
        theirs.contact.count > GDA_ADDRESSES)
        return gda_fail(GDA_ERR_MISMATCH, "it speaks another version of the protocol");
    memcpy(peer->info.name, theirs.name, sizeof theirs.name - 1);
    peer->paths = (unsigned)(own.paths & theirs.paths);

    gda_status status = peer->paths & GDA_PATH_MAPPED ? agent_mapped_connect(handshake) : GDA_OK;
    if (status != GDA_OK && status != GDA_ERR_UNREACHABLE)
        agent_pass_over(peer, GDA_PATH_MAPPED);
    if (!handshake->broken && !peer->mapped && peer->paths & GDA_PATH_VERBS) {
        status = agent_queues_connect(handshake);
        if (status != GDA_OK)
            agent_pass_over(peer, GDA_PATH_VERBS);
    }
    if (handshake->broken)
        return status;
    peer->info.path = peer->mapped ? GDA_PATH_MAPPED : peer->queues ? GDA_PATH_VERBS : GDA_PATH_TCP;
    if (!(peer->paths & peer->info.path))
        return gda_fail(GDA_ERR_UNREACHABLE, "no path that both allow leads there%s%s",
                        *peer->info.passed_over ? "; " : "", peer->info.passed_over);
    if (handshake->dials && peer->info.path == GDA_PATH_TCP)
        add_sockets(peer, key, &theirs);
    /* A NIC that did not answer may have used up much of the time. */
    handshake->deadline = gda_deadline(agent->boot.timeout);
    return agent_agree(handshake, GDA_OK);
}

/* Hands the peer to the agent's thread, or frees it. */
static gda_status shake_hands(struct agent_handshake *handshake, const uint8_t *key)
{
    struct agent_peer *peer = handshake->peer;
    gda_agent *agent = peer->agent;

    handshake->deadline = gda_deadline(agent->boot.timeout);
    gda_status status = choose_paths(handshake, key);
    pthread_mutex_lock(&agent->lock);
    peer->streams->fd = handshake->fd;
    if (status != GDA_OK) {
        agent_peer_free(peer);
    } else {
        peer->state = AGENT_CONNECTED;
        peer->info.channels = peer->queues ? peer->info.channels : peer->stream_count;
        for (struct agent_stream *each = peer->streams; each < peer->streams + peer->stream_count;
             each++)
            if (epoll_ctl(agent->poller, EPOLL_CTL_ADD, each->fd,
                          &(struct epoll_event){EPOLLIN, {each}}) != 0)
                agent_peer_fail(peer, gda_fail_errno("cannot watch a socket"));
        if (!handshake->dials)
            agent_event_post(agent, agent_event_make(peer, NULL, 0), GDA_EVENT_JOINED, GDA_OK, "");
    }
    pthread_mutex_unlock(&agent->lock);
    return status;
}

static void *answer_call(void *argument)
{
    struct agent_handshake *handshake = argument;
    gda_agent *agent = handshake->peer->agent;

    pthread_mutex_lock(&agent->lock); /* until the hello has been answered */
    pthread_mutex_unlock(&agent->lock);
    shake_hands(handshake, agent->key);
    free(handshake);
    agent_helper_end(agent);
    return NULL;
}

/* Both return whether they have taken the descriptor. */
static bool start_handshake(gda_agent *agent, int fd)
{
    struct agent_handshake *handshake = malloc(sizeof *handshake);
    struct agent_peer *peer = handshake ? agent_peer_make(agent) : NULL;

    if (peer) {
        *handshake = (struct agent_handshake){agent, peer, .fd = fd};
        if (agent_helper_start(agent, answer_call, handshake) == GDA_OK)
            return true;
        agent_peer_free(peer);
    }
    free(handshake);
    return false;
}

static bool add_socket(gda_agent *agent, gda_peer_id id, int fd)
{
    AGENT_EACH (struct agent_peer, peer, &agent->peers, link) {
        if (peer->id == id && peer->state == AGENT_JOINING && peer->stream_count < GDA_ADDRESSES) {
            peer->streams[peer->stream_count++].fd = fd;
            return true;
        }
    }
    return false;
}

static void take_call(struct gda_acceptor *acceptor, int fd, const struct gda_hello *hello,
                      enum gda_answer answer)
{
    gda_agent *agent = (gda_agent *)acceptor;
    uint64_t target = (uint32_t)hello->rank | (uint64_t)(uint32_t)hello->index << 32;
    struct gda_hello reply = {.answer = (uint8_t)answer};

    tune(fd);
    memcpy(reply.secret, agent->key + GDA_SECRET_BYTES, sizeof reply.secret);
    pthread_mutex_lock(&agent->lock);
    if (answer == GDA_ACCEPTED && hello->purpose == GDA_TO_ADD_SOCKET)
        reply.answer = add_socket(agent, target, fd) ? GDA_ACCEPTED : GDA_CROSSED;
    else if (answer == GDA_ACCEPTED && target && target != agent->instance)
        reply.answer = GDA_CROSSED;
    else if (answer == GDA_ACCEPTED && !start_handshake(agent, fd))
        reply.answer = GDA_NO_DESCRIPTORS;
    send(fd, &reply, sizeof reply, MSG_NOSIGNAL); /* a new socket has room for this much */
    pthread_mutex_unlock(&agent->lock);
    if (reply.answer != GDA_ACCEPTED)
        gda_close(&fd);
}

gda_status agent_listen(gda_agent *agent)
{
    const gda_comm_options *options = &agent->boot.options;

    GDA_TRY(gda_tcp_addresses(options->interface, &agent->contact));
    agent->acceptor = (struct gda_acceptor){agent->key, .take = take_call};
    return gda_acceptor_open(&agent->acceptor,
                             (struct gda_listen_options){options->first_port, options->last_port,
                                                         !agent->contact.count, .alone = true},
                             &agent->contact.port);
}

static gda_status connect_over(gda_agent *agent, int fd, const uint8_t *key, gda_peer_id *id)
{
    pthread_mutex_lock(&agent->lock);
    struct agent_peer *peer = agent_peer_make(agent);
    pthread_mutex_unlock(&agent->lock);
    if (!peer) {
        gda_close(&fd);
        return gda_out_of_memory();
    }
    gda_peer_id made = peer->id;
    GDA_TRY(shake_hands(&(struct agent_handshake){agent, peer, fd, .dials = true}, key));
    *id = made;
    return GDA_OK;
}

gda_status gda_agent_connect(gda_agent *agent, const char *host, unsigned port, gda_peer_id *peer)
{
    struct addrinfo *found = NULL;
    gda_status status = GDA_ERR_UNREACHABLE;
    int fd = -1;

    if (!agent || !host || !peer || !port || port > UINT16_MAX)
        return gda_fail(GDA_ERR_INVALID,
                        "gda_agent_connect: agent, host or peer is NULL, or %u is not a port",
                        port);
    int error = getaddrinfo(host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (error)
        return gda_fail(status, "cannot find %s: %s", host, gai_strerror(error));
    for (const struct addrinfo *each = found; each && status != GDA_OK; each = each->ai_next) {
        fd = gda_tcp_connect(each->ai_addr, (uint16_t)port);
        status = dial(agent, (struct agent_call){.key = agent->key}, !each->ai_next, &fd);
    }
    freeaddrinfo(found);
    if (status == GDA_OK)
        status = connect_over(agent, fd, agent->key, peer);
    return status == GDA_OK
               ? status
               : gda_fail(status, "cannot connect to %s port %u: %s", host, port, gda_last_error());
}

/* FNV-1a. It keeps a damaged blob from sending the key to some other address. */
static uint64_t checksum_of(const struct agent_blob *blob)
{
    uint64_t hash = UINT64_C(0xcbf29ce484222325);

    for (size_t i = 0; i < offsetof(struct agent_blob, checksum); i++)
        hash = (hash ^ ((const uint8_t *)blob)[i]) * UINT64_C(0x100000001b3);
    return hash;
}

void gda_agent_export(const gda_agent *agent, unsigned char blob[GDA_AGENT_BLOB])
{
    struct agent_blob made;

    memset(&made, 0, sizeof made);
    memcpy(made.version, VERSION, sizeof VERSION);
    memcpy(made.name, agent->name, sizeof made.name);
    memcpy(&made.contact, &agent->contact, sizeof made.contact);
    memcpy(made.key, agent->key, sizeof made.key);
    made.instance = agent->instance;
    made.checksum = checksum_of(&made);
    memset(blob, 0, GDA_AGENT_BLOB);
    memcpy(blob, &made, sizeof made);
}

gda_status gda_agent_import(gda_agent *agent, const void *blob, size_t bytes, gda_peer_id *peer)
{
    struct agent_blob theirs;
    int fd = -1;

    if (!agent || !blob || !peer)
        return gda_fail(GDA_ERR_INVALID, "gda_agent_import: agent, blob or peer is NULL");
    if (bytes != GDA_AGENT_BLOB)
        return gda_fail(GDA_ERR_INVALID, "an agent's blob has %d bytes, and this has %zu",
                        GDA_AGENT_BLOB, bytes);
    memcpy(&theirs, blob, sizeof theirs);
    if (memcmp(theirs.version, VERSION, sizeof VERSION) != 0 ||
        theirs.checksum != checksum_of(&theirs) || theirs.contact.count > GDA_ADDRESSES)
        return gda_fail(GDA_ERR_INVALID, "the blob is damaged, or is from another version");
    gda_status status = dial_contact(
        agent, (struct agent_call){theirs.key, .target = theirs.instance}, &theirs.contact, 0, &fd);
    if (status == GDA_OK)
        status = connect_over(agent, fd, theirs.key, peer);
    return status == GDA_OK
               ? status
               : gda_fail(status, "cannot connect to '%.*s' on port %u: %s", GDA_AGENT_NAME,
                          theirs.name, theirs.contact.port, gda_last_error());
}
