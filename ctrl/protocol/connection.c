/* Drives OpenSSL over a non-blocking socket, with a queue of outgoing frames. */
#include "ctrl/protocol/connection.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>

#include <openssl/err.h>
#include <openssl/ssl.h>

#define IDENTITY "gdactl"
/* The most that one flush sends, so that a large reply to thousands of ranks is interleaved, and
 * none of them times out. */
#define FLUSH_BYTES (64 << 10)

struct queued {
    struct queued *next;
    struct frame *frame;
};

struct frame *frame_create(uint32_t type, const void *head, size_t head_size, const void *rest,
                           size_t rest_size)
{
    size_t size = head_size + rest_size;
    struct frame *frame = size <= MESSAGE_MAX_BYTES ? calloc(1, sizeof *frame + size) : NULL;

    if (!frame)
        return NULL;
    *frame = (struct frame){1, {type, (uint32_t)size}};
    if (head)
        memcpy(frame->body, head, head_size);
    if (rest)
        memcpy(frame->body + head_size, rest, rest_size);
    return frame;
}

void frame_release(struct frame *frame)
{
    if (frame && --frame->references == 0)
        free(frame);
}

/* OpenSSL's own socket code would raise SIGPIPE in the user's program. */
static int send_bytes(struct connection *connection, const char *data, int size)
{
    ssize_t sent =
        connection->unwritable ? size : send(connection->fd, data, (size_t)size, MSG_NOSIGNAL);

    if (sent >= 0)
        return (int)sent;
    if (errno == EAGAIN) {
        connection->blocked = true;
        return -1;
    }
    /* The other end has closed. Reads give its last messages, and then report the close. */
    connection->unwritable = true;
    return size;
}

static int receive_bytes(struct connection *connection, char *data, int size)
{
    ssize_t got = recv(connection->fd, data, (size_t)size, 0);

    connection->had_input |= got > 0;
    connection->emptied = got < size;
    return (int)got;
}

static int receive_plain(struct connection *connection, char *data, int size)
{
    if (connection->ahead_start == connection->ahead_end) {
        if (size >= (int)sizeof connection->ahead)
            return receive_bytes(connection, data, size);
        int got = receive_bytes(connection, connection->ahead, sizeof connection->ahead);
        if (got <= 0)
            return got;
        connection->ahead_start = 0;
        connection->ahead_end = (unsigned)got;
    }
    unsigned taken = MIN((unsigned)size, connection->ahead_end - connection->ahead_start);
    memcpy(data, connection->ahead + connection->ahead_start, taken);
    connection->ahead_start += taken;
    return (int)taken;
}

static int socket_write(BIO *bio, const char *data, int size)
{
    int sent = send_bytes(BIO_get_data(bio), data, size);

    BIO_clear_retry_flags(bio);
    if (sent < 0)
        BIO_set_retry_write(bio);
    return sent;
}

static int socket_read(BIO *bio, char *data, int size)
{
    int got = receive_bytes(BIO_get_data(bio), data, size);

    BIO_clear_retry_flags(bio);
    if (got < 0 && errno == EAGAIN)
        BIO_set_retry_read(bio);
    return got;
}

static long socket_control(BIO *bio, int command, long number, void *pointer)
{
    (void)bio, (void)number, (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

static unsigned give_key(SSL *ssl, const char *identity, unsigned char *key, unsigned room)
{
    const struct connection *connection = SSL_get_app_data(ssl);

    if (room < sizeof connection->key || !identity || strcmp(identity, IDENTITY) != 0)
        return 0;
    memcpy(key, &connection->key, sizeof connection->key);
    return sizeof connection->key;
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

/* A program may fork its ranks while the server thread is inside OpenSSL and holds its locks. So a
 * fork keeps new calls out, and waits for those under way. */
static pthread_mutex_t fork_lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_int calls_under_way;

static void before_fork(void)
{
    pthread_mutex_lock(&fork_lock);
    while (calls_under_way)
        sched_yield();
}

static void after_fork(void)
{
    pthread_mutex_unlock(&fork_lock);
}

static void enter_openssl(void)
{
    pthread_mutex_lock(&fork_lock);
    calls_under_way++;
    pthread_mutex_unlock(&fork_lock);
    ERR_clear_error(); /* as SSL_get_error needs */
    errno = 0;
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
    /* The default key exchange may cost twenty times as much, for each of thousands of ranks. */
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

gda_status tls_init(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, set_up);
    return context ? GDA_OK : gda_fail(GDA_ERR_SYSTEM, "OpenSSL cannot set up TLS 1.3");
}

void tls_thread_exit(void)
{
    enter_openssl();
    OPENSSL_thread_stop();
    leave_openssl();
}

struct connection *connection_open(int fd, const struct key *key, enum connection_side side)
{
    struct connection *connection = tls_init() == GDA_OK ? malloc(sizeof *connection) : NULL;

    if (!connection) {
        net_close(fd);
        return NULL;
    }
    if (!key) {
        *connection = (struct connection){.fd = fd, .handshake_done = true};
        return connection;
    }
    enter_openssl();
    *connection = (struct connection){.fd = fd, .ssl = SSL_new(context), .key = *key};
    BIO *bio = connection->ssl ? BIO_new(sockets) : NULL;
    if (bio) {
        BIO_set_data(bio, connection);
        BIO_set_init(bio, 1);
        SSL_set_bio(connection->ssl, bio, bio);
        SSL_set_app_data(connection->ssl, connection);
        /* There are no certificates, so only the key can authenticate. */
        SSL_set_verify(connection->ssl, side == SIDE_SERVER ? SSL_VERIFY_NONE : SSL_VERIFY_PEER,
                       NULL);
        (side == SIDE_SERVER ? SSL_set_accept_state : SSL_set_connect_state)(connection->ssl);
    }
    leave_openssl();
    if (bio)
        return connection;
    connection_close(connection);
    return NULL;
}

static void dequeue(struct connection *connection)
{
    struct queued *first = connection->first;

    connection->first = first->next;
    connection->sent = 0;
    frame_release(first->frame);
    free(first);
}

void connection_close(struct connection *connection)
{
    if (!connection)
        return;
    while (connection->first)
        dequeue(connection);
    enter_openssl();
    SSL_free(connection->ssl);
    leave_openssl();
    shutdown(connection->fd, SHUT_WR); /* in case a child was forked just as the socket was made */
    net_close(connection->fd);
    free(connection->body);
    explicit_bzero(&connection->key, sizeof connection->key);
    free(connection);
}

bool connection_had_input(struct connection *connection)
{
    bool had_input = connection->had_input;

    connection->had_input = false;
    return had_input;
}

/* Whether a call succeeded. A fatal error closes the connection. */
static bool check_result(struct connection *connection, int result)
{
    if (!connection->ssl) {
        if (result == 0 || (result < 0 && errno != EAGAIN))
            connection->state = CONNECTION_CLOSED;
        return result > 0;
    }
    int error = result > 0 ? SSL_ERROR_NONE : SSL_get_error(connection->ssl, result);

    if (error != SSL_ERROR_NONE && error != SSL_ERROR_WANT_READ && error != SSL_ERROR_WANT_WRITE) {
        bool refused = !connection->handshake_done && error == SSL_ERROR_SSL;
        connection->state = refused ? CONNECTION_REFUSED : CONNECTION_CLOSED;
        /* OpenSSL takes a buffer for each record, and does not always say that it could not. */
        if (errno == ENOMEM)
            connection->state = CONNECTION_NO_MEMORY;
        ERR_clear_error();
    }
    return result > 0;
}

static void flush(struct connection *connection)
{
    connection->blocked = false;
    if (connection->state == CONNECTION_OPEN && !connection->handshake_done)
        connection->handshake_done = check_result(connection, SSL_do_handshake(connection->ssl));
    if (connection->state != CONNECTION_OPEN || !connection->handshake_done)
        return;
    for (size_t flushed = 0; connection->first && !connection->blocked;) {
        const struct frame *frame = connection->first->frame;
        const char *bytes = (const char *)frame + offsetof(struct frame, header);
        size_t size = sizeof frame->header + frame->header.size;
        int left = (int)(size - connection->sent);
        int sent = connection->ssl ? SSL_write(connection->ssl, bytes + connection->sent, left)
                                   : send_bytes(connection, bytes + connection->sent, left);

        if (!check_result(connection, sent))
            return;
        connection->sent += (size_t)sent;
        if (connection->sent == size)
            dequeue(connection);
        flushed += (size_t)sent;
        connection->blocked = connection->first && flushed >= FLUSH_BYTES;
    }
}

void connection_flush(struct connection *connection)
{
    if (!connection->ssl || (connection->handshake_done && !connection->first)) {
        flush(connection);
        return;
    }
    enter_openssl();
    flush(connection);
    leave_openssl();
}

void connection_send_frame(struct connection *connection, struct frame *frame)
{
    struct queued *queued = frame ? malloc(sizeof *queued) : NULL;

    if (!queued) {
        connection->state = CONNECTION_NO_MEMORY;
        return;
    }
    *queued = (struct queued){NULL, frame};
    frame->references++;
    *(connection->first ? &connection->last->next : &connection->first) = queued;
    connection->last = queued;
    if (!connection->blocked)
        connection_flush(connection);
}

void connection_send(struct connection *connection, uint32_t type, const void *head,
                     size_t head_size, const void *rest, size_t rest_size)
{
    struct frame *frame = frame_create(type, head, head_size, rest, rest_size);

    connection_send_frame(connection, frame);
    frame_release(frame);
}

/* Reads until the message has `until` bytes. `part` holds those from `from` on. */
static bool fill(struct connection *connection, void *part, size_t from, size_t until)
{
    while (connection->received < until) {
        char *at = (char *)part + (connection->received - from);
        int left = (int)(until - connection->received);
        int got = connection->ssl ? SSL_read(connection->ssl, at, left)
                                  : receive_plain(connection, at, left);
        if (!check_result(connection, got))
            return false;
        connection->received += (size_t)got;
    }
    return true;
}

static bool receive(struct connection *connection, struct message *message)
{
    const size_t header = sizeof connection->header;

    if (!connection->handshake_done)
        flush(connection);
    if (!connection->received) {
        free(connection->body);
        connection->body = NULL;
    }
    if (!connection->handshake_done || connection->state != CONNECTION_OPEN ||
        !fill(connection, &connection->header, 0, header))
        return false;
    size_t size = connection->header.size;
    if (!connection->body && size <= MESSAGE_MAX_BYTES)
        connection->body = malloc(size + 1);
    if (!connection->body)
        connection->state = size <= MESSAGE_MAX_BYTES ? CONNECTION_NO_MEMORY : CONNECTION_CLOSED;
    if (!connection->body || !fill(connection, connection->body, header, header + size))
        return false;
    connection->body[size] = '\0';
    connection->received = 0;
    *message = (struct message){connection->header.type, size, connection->body};
    return true;
}

bool connection_receive(struct connection *connection, struct message *message)
{
    if (!connection->ssl)
        return receive(connection, message);
    enter_openssl();
    bool received = receive(connection, message);
    leave_openssl();
    return received;
}

bool connection_is_drained(const struct connection *connection)
{
    return connection->emptied && connection->ssl && !SSL_has_pending(connection->ssl);
}

struct pollfd connection_watch(const struct connection *connection)
{
    return (struct pollfd){connection ? connection->fd : -1,
                           connection && connection->blocked ? POLLIN | POLLOUT : POLLIN, 0};
}

bool connection_await(struct connection *connection, uint64_t deadline, struct message *message)
{
    for (;;) {
        connection_flush(connection);
        if (connection_receive(connection, message))
            return true;
        if (connection->state != CONNECTION_OPEN ||
            !gda_fd_wait(connection->fd, connection_watch(connection).events, deadline))
            return false;
    }
}
