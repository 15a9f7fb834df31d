#include "ctrl/protocol/connection.h"

#include <errno.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include <openssl/err.h>
#include <openssl/ssl.h>

#define IDENTITY "gdactl"
/* Of one flush, so that a large answer to thousands goes out in turns, and none hears silence. */
#define TURN_BYTES (64 << 10)

/* A frame goes out from its `type` on, so this is how every message begins. */
struct header {
    uint32_t type, size;
};

struct queued {
    struct queued *next;
    struct frame *frame;
};

struct link {
    int fd;
    SSL *ssl;
    struct key key;
    enum link_state state;
    bool shaken, blocked, heard, unwritable;

    struct queued *first, *last;
    size_t sent;

    struct header header;
    char *body;
    size_t received; /* the header's bytes included */
};

struct frame *frame_create(uint32_t type, size_t size)
{
    struct frame *frame = size <= LINK_MAX_BYTES ? calloc(1, sizeof *frame + size) : NULL;

    if (frame)
        *frame = (struct frame){1, type, (uint32_t)size};
    return frame;
}

void frame_drop(struct frame *frame)
{
    if (frame && --frame->holders == 0)
        free(frame);
}

/* OpenSSL's own socket code would raise SIGPIPE in the user's program. */
static int socket_write(BIO *bio, const char *data, int size)
{
    struct link *link = BIO_get_data(bio);
    ssize_t sent = link->unwritable ? size : send(link->fd, data, (size_t)size, MSG_NOSIGNAL);

    BIO_clear_retry_flags(bio);
    if (sent >= 0)
        return (int)sent;
    if (errno == EAGAIN) {
        BIO_set_retry_write(bio);
        link->blocked = true;
        return -1;
    }
    /* What the other end said before it went is still to be read, and reading finds the end. */
    link->unwritable = true;
    return size;
}

static int socket_read(BIO *bio, char *data, int size)
{
    struct link *link = BIO_get_data(bio);
    ssize_t got = recv(link->fd, data, (size_t)size, 0);

    BIO_clear_retry_flags(bio);
    if (got < 0 && errno == EAGAIN)
        BIO_set_retry_read(bio);
    link->heard |= got > 0;
    return (int)got;
}

static long socket_control(BIO *bio, int command, long number, void *pointer)
{
    (void)bio, (void)number, (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

static unsigned give_key(SSL *ssl, const char *identity, unsigned char *key, unsigned room)
{
    const struct link *link = SSL_get_app_data(ssl);

    if (room < sizeof link->key || !identity || strcmp(identity, IDENTITY) != 0)
        return 0;
    memcpy(key, &link->key, sizeof link->key);
    return sizeof link->key;
}

static unsigned offer_key(SSL *ssl, const char *hint, char *identity, unsigned identity_room,
                          unsigned char *key, unsigned room)
{
    (void)hint;
    snprintf(identity, identity_room, IDENTITY);
    return give_key(ssl, identity, key, room);
}

static SSL_CTX *context;
static BIO_METHOD *sockets;

/* A program may make a job's id and then fork its ranks, while the service's thread is inside
 * OpenSSL and holds its locks. So a fork shuts the gate, and waits for the calls under way. */
static pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
static atomic_int calls_under_way;

static void before_fork(void)
{
    pthread_mutex_lock(&gate);
    while (calls_under_way)
        sched_yield();
}

static void after_fork(void)
{
    pthread_mutex_unlock(&gate);
}

static void enter_openssl(void)
{
    pthread_mutex_lock(&gate);
    calls_under_way++;
    pthread_mutex_unlock(&gate);
    ERR_clear_error(); /* as SSL_get_error needs */
}

static void leave_openssl(void)
{
    calls_under_way--;
}

static void set_up(void)
{
    pthread_atfork(before_fork, after_fork, after_fork);
    /* A program may exit while the threads that watch its job still run. */
    OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, NULL);
    SSL_CTX *made = SSL_CTX_new(TLS_method());

    sockets = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "gdactl");
    if (!made || !sockets || !BIO_meth_set_write(sockets, socket_write) ||
        !BIO_meth_set_read(sockets, socket_read) || !BIO_meth_set_ctrl(sockets, socket_control) ||
        !SSL_CTX_set_min_proto_version(made, TLS1_3_VERSION) ||
        !SSL_CTX_set_ciphersuites(made, "TLS_AES_128_GCM_SHA256")) {
        SSL_CTX_free(made);
        return;
    }
    /* A system's first choice may cost twenty times as much, for each of thousands of ranks. */
    if (!SSL_CTX_set1_groups_list(made, "X25519:P-256"))
        SSL_CTX_set1_groups_list(made, "P-256");
    SSL_CTX_set_num_tickets(made, 0);
    SSL_CTX_set_session_cache_mode(made, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_mode(made, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_RELEASE_BUFFERS);
    SSL_CTX_set_read_ahead(made, 1);
    SSL_CTX_set_psk_server_callback(made, give_key);
    SSL_CTX_set_psk_client_callback(made, offer_key);
    context = made;
}

gda_status link_prepare(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, set_up);
    return context ? GDA_OK : gda_fail(GDA_ERR_SYSTEM, "OpenSSL cannot set up TLS 1.3");
}

void link_thread_ends(void)
{
    enter_openssl();
    OPENSSL_thread_stop();
    leave_openssl();
}

struct link *link_open(int fd, const struct key *key, bool accepting)
{
    struct link *link = link_prepare() == GDA_OK ? malloc(sizeof *link) : NULL;

    if (!link) {
        net_close(fd);
        return NULL;
    }
    enter_openssl();
    *link = (struct link){.fd = fd, .ssl = SSL_new(context), .key = *key};
    BIO *bio = link->ssl ? BIO_new(sockets) : NULL;
    if (bio) {
        BIO_set_data(bio, link);
        BIO_set_init(bio, 1);
        SSL_set_bio(link->ssl, bio, bio);
        SSL_set_app_data(link->ssl, link);
        /* The service has no certificate and a caller trusts none, so only the key can do. */
        SSL_set_verify(link->ssl, accepting ? SSL_VERIFY_NONE : SSL_VERIFY_PEER, NULL);
        (accepting ? SSL_set_accept_state : SSL_set_connect_state)(link->ssl);
    }
    leave_openssl();
    if (bio)
        return link;
    link_close(link);
    return NULL;
}

static void dequeue(struct link *link)
{
    struct queued *first = link->first;

    link->first = first->next;
    link->sent = 0;
    frame_drop(first->frame);
    free(first);
}

void link_close(struct link *link)
{
    if (!link)
        return;
    while (link->first)
        dequeue(link);
    enter_openssl();
    SSL_free(link->ssl);
    leave_openssl();
    shutdown(link->fd, SHUT_WR); /* in case a child was forked just as the socket was made */
    net_close(link->fd);
    free(link->body);
    explicit_bzero(&link->key, sizeof link->key);
    free(link);
}

int link_fd(const struct link *link)
{
    return link->fd;
}

enum link_state link_state(const struct link *link)
{
    return link->state;
}

bool link_is_blocked(const struct link *link)
{
    return link->blocked;
}

bool link_heard(struct link *link)
{
    bool heard = link->heard;

    link->heard = false;
    return heard;
}

/* Takes what an SSL call returned. */
static bool went(struct link *link, int result)
{
    int error = result > 0 ? SSL_ERROR_NONE : SSL_get_error(link->ssl, result);

    if (error != SSL_ERROR_NONE && error != SSL_ERROR_WANT_READ && error != SSL_ERROR_WANT_WRITE) {
        link->state = !link->shaken && error == SSL_ERROR_SSL ? LINK_REFUSED : LINK_CLOSED;
        ERR_clear_error();
    }
    return result > 0;
}

static bool is_ready(struct link *link)
{
    if (link->state == LINK_OPEN && !link->shaken)
        link->shaken = went(link, SSL_do_handshake(link->ssl));
    return link->state == LINK_OPEN && link->shaken;
}

static void flush(struct link *link)
{
    link->blocked = false;
    if (!is_ready(link))
        return;
    for (size_t turn = 0; link->first && !link->blocked;) {
        const struct frame *frame = link->first->frame;
        const char *bytes = (const char *)frame + offsetof(struct frame, type);
        size_t size = sizeof(struct header) + frame->size;
        int sent = SSL_write(link->ssl, bytes + link->sent, (int)(size - link->sent));

        if (!went(link, sent))
            return;
        link->sent += (size_t)sent;
        if (link->sent == size)
            dequeue(link);
        turn += (size_t)sent;
        link->blocked = link->first && turn >= TURN_BYTES;
    }
}

void link_flush(struct link *link)
{
    enter_openssl();
    flush(link);
    leave_openssl();
}

void link_share(struct link *link, struct frame *frame)
{
    struct queued *queued = frame ? malloc(sizeof *queued) : NULL;

    if (!queued) {
        link->state = LINK_CLOSED;
        return;
    }
    *queued = (struct queued){NULL, frame};
    frame->holders++;
    *(link->first ? &link->last->next : &link->first) = queued;
    link->last = queued;
    if (!link->blocked)
        link_flush(link);
}

void link_send(struct link *link, uint32_t type, const void *head, size_t head_size,
               const void *rest, size_t rest_size)
{
    struct frame *frame = frame_create(type, head_size + rest_size);

    if (frame && head_size)
        memcpy(frame->body, head, head_size);
    if (frame && rest_size)
        memcpy(frame->body + head_size, rest, rest_size);
    link_share(link, frame);
    frame_drop(frame);
}

/* Reads until the message has `until` bytes. `part` holds those from `from` on. */
static bool fill(struct link *link, void *part, size_t from, size_t until)
{
    while (link->received < until) {
        int got = SSL_read(link->ssl, (char *)part + (link->received - from),
                           (int)(until - link->received));
        if (!went(link, got))
            return false;
        link->received += (size_t)got;
    }
    return true;
}

static bool receive(struct link *link, struct message *message)
{
    const size_t header = sizeof link->header;

    if (!link->shaken)
        flush(link);
    if (!link->received) {
        free(link->body);
        link->body = NULL;
    }
    if (!link->shaken || !is_ready(link) || !fill(link, &link->header, 0, header))
        return false;
    size_t size = link->header.size;
    if (!link->body && size <= LINK_MAX_BYTES)
        link->body = malloc(size + 1);
    if (!link->body)
        link->state = LINK_CLOSED;
    if (!link->body || !fill(link, link->body, header, header + size))
        return false;
    link->body[size] = '\0';
    link->received = 0;
    *message = (struct message){link->header.type, size, link->body};
    return true;
}

bool link_receive(struct link *link, struct message *message)
{
    enter_openssl();
    bool received = receive(link, message);
    leave_openssl();
    return received;
}

bool link_await(struct link *link, uint64_t deadline, struct message *message)
{
    for (;;) {
        link_flush(link);
        if (link_receive(link, message))
            return true;
        if (link->state != LINK_OPEN ||
            !net_wait(link->fd, link->blocked ? POLLIN | POLLOUT : POLLIN, deadline))
            return false;
    }
}
