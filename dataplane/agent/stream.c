/* Writes and reads messages on a socket. Payloads go straight to and from registered host memory.
 */
#include <errno.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/param.h>

#include "dataplane/agent/agent.h"
#include "dataplane/base/system.h"

/* In one call, so that a busy socket leaves time for the others. */
#define MOST_READS 16
/* More than any peer is owed, unless it asks and never reads. */
#define MOST_QUEUED (1U << 20)
#define DISCARD_BYTES 16384

struct agent_message *agent_send(struct agent_stream *stream, struct agent_header header,
                                 const void *body)
{
    struct agent_message *message = stream->fd >= 0 && stream->queued - stream->sent < MOST_QUEUED
                                        ? malloc(sizeof *message + header.length)
                                        : NULL;

    if (!message) {
        agent_peer_fail(stream->peer, gda_out_of_memory());
        return NULL;
    }
    *message = (struct agent_message){.fd = -1, .header = header};
    if (body)
        memcpy(message->body, body, header.length);
    TAILQ_INSERT_TAIL(&stream->out, message, link);
    stream->queued++;
    return message;
}

void agent_send_failure(struct agent_peer *peer, struct agent_header header)
{
    header.length = (uint32_t)strlen(gda_last_error());
    agent_send(peer->streams, header, gda_last_error());
}

/* Lists the payload's bytes from `skip` on, and returns in how many parts. */
static size_t list_payload(const struct agent_batch *batch, size_t skip, struct iovec *parts)
{
    struct iovec whole = {batch->staged, batch->extent.bytes};
    const struct iovec *part = batch->staged ? &whole : batch->local;
    size_t count = batch->staged ? 1 : batch->count;

    for (; count > 1 && skip >= part->iov_len; count--)
        skip -= part++->iov_len;
    memcpy(parts, part, count * sizeof *parts);
    *parts = (struct iovec){(char *)parts->iov_base + skip, parts->iov_len - skip};
    return count;
}

/* Returns GDA_PENDING if the socket has not taken all. */
static gda_status write_message(struct agent_stream *stream, struct agent_message *message)
{
    struct iovec parts[1 + AGENT_BATCH_SPANS];
    struct msghdr out = {.msg_iov = parts};
    struct agent_batch *payload = message->has_payload ? message->batch : NULL;
    size_t head = sizeof message->header + message->header.length;

    /* A Unix socket takes so short a message whole or not at all. */
    if (message->fd >= 0)
        return gda_send_with_fd(stream->fd, &message->header, head, message->fd) ? GDA_OK
               : errno == EAGAIN || errno == EPIPE ? GDA_PENDING
                                                   : gda_fail_errno("cannot pass it a descriptor");
    if (payload && payload->extent.on_gpu && !payload->staged) {
        GDA_TRY(agent_gpu_stage(stream->peer->agent, payload));
        GDA_TRY(agent_gpu_copy(stream->peer->agent, payload, true));
    }
    if (message->sent < head)
        parts[out.msg_iovlen++] =
            (struct iovec){(char *)&message->header + message->sent, head - message->sent};
    if (payload)
        out.msg_iovlen +=
            list_payload(payload, MAX(message->sent, head) - head, parts + out.msg_iovlen);
    ssize_t wrote = sendmsg(stream->fd, &out, MSG_NOSIGNAL);
    /* Reading reports a broken connection, after what the peer has sent before. */
    if (wrote < 0)
        return errno == EFAULT ? gda_fail_errno("cannot read registered memory") : GDA_PENDING;
    message->sent += (size_t)wrote;
    return message->sent == head + (payload ? payload->extent.bytes : 0) ? GDA_OK : GDA_PENDING;
}

static void drop_first(struct agent_stream *stream)
{
    struct agent_message *message = TAILQ_FIRST(&stream->out);

    TAILQ_REMOVE(&stream->out, message, link);
    gda_close(&message->fd);
    free(message);
    stream->sent++;
}

/* A payload stays first while it is being written, so no other thread gets past it. */
static void write_messages(struct agent_stream *stream, bool with_payloads)
{
    struct agent_peer *peer = stream->peer;
    gda_agent *agent = peer->agent;
    gda_status status = GDA_OK;

    for (struct agent_message *message;
         peer->failure == GDA_OK && (message = TAILQ_FIRST(&stream->out));) {
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): removing the first moves the head */
        if (message->has_payload && !with_payloads)
            return;
        struct agent_batch *batch = message->batch;
        if (message->has_payload)
            pthread_mutex_unlock(&agent->lock);
        status = write_message(stream, message);
        if (message->has_payload)
            pthread_mutex_lock(&agent->lock);
        if (status != GDA_OK)
            break;
        agent->woken |= message->header.kind == AGENT_BEGIN && with_payloads;
        drop_first(stream);
        if (batch && batch->request) {
            batch->sent = true;
            agent_gpu_unstage(agent, batch);
        } else if (batch) {
            agent_batch_end(batch, GDA_OK);
        }
    }
    if (status > GDA_PENDING)
        agent_peer_fail(peer, status);
    if (stream->blocked != (status == GDA_PENDING)) {
        stream->blocked = !stream->blocked;
        agent_wake(agent); /* others' requests may have waited for their announcements */
        epoll_ctl(agent->poller, EPOLL_CTL_MOD, stream->fd,
                  &(struct epoll_event){EPOLLIN | (stream->blocked ? EPOLLOUT : 0), {stream}});
    }
}

void agent_stream_write(struct agent_stream *stream)
{
    write_messages(stream, true);
}

void agent_stream_write_short(struct agent_stream *stream)
{
    write_messages(stream, false);
}

/* Returns GDA_PENDING until the stream has got `total` bytes. */
static gda_status receive(struct agent_stream *stream, struct iovec *parts, size_t count,
                          size_t total)
{
    alignas(struct cmsghdr) char control[CMSG_LEN(sizeof(int))];
    struct msghdr in = {NULL, 0, parts, count, control, sizeof control, 0};
    ssize_t got = recvmsg(stream->fd, &in, MSG_CMSG_CLOEXEC);

    if (got < 0 && (errno == EAGAIN || errno == EINTR))
        return GDA_PENDING;
    if (got < 0 && errno == EFAULT)
        return gda_fail_errno("cannot write to registered memory");
    if (got <= 0)
        return GDA_FAIL(GDA_ERR_ABORTED, "it has ended, or has given this agent up");
    const struct cmsghdr *rights = CMSG_FIRSTHDR(&in);
    if (rights && rights->cmsg_type == SCM_RIGHTS && rights->cmsg_len == sizeof control) {
        gda_close(&stream->passed);
        memcpy(&stream->passed, CMSG_DATA(rights), sizeof stream->passed);
    }
    stream->silence = 0;
    stream->got += (size_t)got;
    return stream->got == total ? GDA_OK : GDA_PENDING;
}

static gda_status read_payload(struct agent_stream *stream, struct agent_batch *batch)
{
    struct iovec parts[AGENT_BATCH_SPANS];
    char discarded[DISCARD_BYTES];
    gda_agent *agent = stream->peer->agent;
    size_t bytes = batch->extent.bytes;

    if (batch->refused)
        return receive(stream,
                       &(struct iovec){discarded, MIN(sizeof discarded, bytes - stream->got)}, 1,
                       bytes);
    if (batch->extent.on_gpu && !batch->staged)
        GDA_TRY(agent_gpu_stage(agent, batch));
    GDA_TRY(receive(stream, parts, list_payload(batch, stream->got, parts), bytes));
    return batch->extent.on_gpu ? agent_gpu_copy(agent, batch, false) : GDA_OK;
}

static gda_status read_message(struct agent_stream *stream)
{
    size_t head = sizeof stream->header;

    if (stream->got < head) {
        GDA_TRY(receive(stream,
                        &(struct iovec){(char *)&stream->header + stream->got, head - stream->got},
                        1, head));
        if (stream->header.length > GDA_MAX_NOTIFICATION)
            return gda_fail(GDA_ERR_INVALID, "it sent a message that is too long");
        stream->body = calloc(1, stream->header.length + 1); /* so text in it ends */
        if (!stream->body)
            return gda_out_of_memory();
    }
    size_t total = head + stream->header.length;
    if (stream->got < total)
        GDA_TRY(receive(stream,
                        &(struct iovec){stream->body + (stream->got - head), total - stream->got},
                        1, total));
    gda_status status = agent_take_message(stream);
    free(stream->body);
    stream->body = NULL;
    gda_close(&stream->passed);
    return status;
}

void agent_stream_read(struct agent_stream *stream)
{
    struct agent_peer *peer = stream->peer;
    gda_status status = GDA_OK;

    for (int reads = 0; reads < MOST_READS && status == GDA_OK && peer->failure == GDA_OK;
         reads++) {
        struct agent_batch *batch = stream->filling;
        if (batch) {
            pthread_mutex_unlock(&peer->agent->lock);
            status = read_payload(stream, batch);
            pthread_mutex_lock(&peer->agent->lock);
        } else {
            status = read_message(stream);
        }
        if (status == GDA_OK)
            stream->got = 0;
        if (status == GDA_OK && batch) {
            stream->filling = NULL;
            agent_take_payload(stream, batch);
        }
    }
    if (status > GDA_PENDING)
        agent_peer_fail(peer, status);
}

void agent_stream_close(struct agent_stream *stream)
{
    const struct agent_message *first = TAILQ_FIRST(&stream->out);

    if (stream->fd < 0)
        return;
    if (stream->peer->chosen && !(first && first->sent))
        send(stream->fd, &(struct agent_header){.kind = AGENT_BYE}, sizeof stream->header,
             MSG_NOSIGNAL);
    /* Closing is not enough where a forked child has the socket too. */
    epoll_ctl(stream->peer->agent->poller, EPOLL_CTL_DEL, stream->fd, NULL);
    shutdown(stream->fd, SHUT_RDWR);
    gda_close(&stream->fd);
    gda_close(&stream->passed);
    while (!TAILQ_EMPTY(&stream->out))
        drop_first(stream);
    free(stream->body);
}
