/* Derives keys, packs job ids, and serves and queries discovery sockets. */
#include "ctrl/protocol/credentials.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <openssl/sha.h>

#include "ctrl/protocol/connection.h"

#define SHORTEST_SECRET 16
#define LONGEST_SECRET 4096

static void write_hex(const unsigned char *bytes, size_t count, char *text)
{
    for (size_t i = 0; i < count; i++)
        snprintf(text + 2 * i, 3, "%02x", bytes[i]);
}

static gda_status digest(const char *text, size_t length, struct key *key)
{
    GDA_TRY(tls_init());
    if (!SHA256((const unsigned char *)text, length, key->bytes))
        return gda_fail(GDA_ERR_SYSTEM, "OpenSSL offers no SHA-256");
    return GDA_OK;
}

gda_status secret_create(char secret[static SECRET_SIZE])
{
    unsigned char bytes[SECRET_SIZE / 2];

    GDA_TRY(gda_random(bytes, sizeof bytes));
    write_hex(bytes, sizeof bytes, secret);
    return GDA_OK;
}

gda_status key_from_secret(const char *source, const char *secret, size_t length, struct key *key)
{
    bool too_long = length > LONGEST_SECRET;

    while (length && isspace((unsigned char)secret[length - 1]))
        length--;
    if (length < SHORTEST_SECRET || too_long)
        return GDA_FAIL(GDA_ERR_INVALID,
                        "%s: a key has %d to %d characters; make one with 'openssl rand -hex 32'",
                        source, SHORTEST_SECRET, LONGEST_SECRET);
    return digest(secret, length, key);
}

static gda_status key_from_file(const char *path, struct key *key)
{
    char secret[LONGEST_SECRET + 1];
    struct stat file;
    gda_status status;
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    ssize_t length = fd < 0 ? -1 : read(fd, secret, sizeof secret);

    if (length < 0 || fstat(fd, &file) != 0)
        status = gda_fail_errno("GDA_KEY_FILE: cannot read %s", path);
    else if (file.st_mode & (S_IRWXG | S_IRWXO))
        status = gda_fail(GDA_ERR_INVALID, "GDA_KEY_FILE: %s is open to other users; chmod 600 it",
                          path);
    else
        status = key_from_secret("GDA_KEY_FILE", secret, (size_t)length, key);
    explicit_bzero(secret, sizeof secret);
    gda_close(&fd);
    return status;
}

gda_status key_from_environment(struct key *key)
{
    const char *secret = getenv("GDA_KEY"), *path = getenv("GDA_KEY_FILE");

    if (secret && *secret)
        return key_from_secret("GDA_KEY", secret, strlen(secret), key);
    return path && *path ? key_from_file(path, key) : GDA_PENDING;
}

struct packed_id {
    char magic[4];
    uint16_t port;
    struct key key;
    char host[90];
};
_Static_assert(sizeof(struct packed_id) == sizeof(gda_job_id), "an id has no bytes to spare");

static const char id_magic[4] = {'g', 'd', 'a', 1};

gda_status credentials_to_id(const struct credentials *credentials, gda_job_id *id)
{
    struct packed_id packed = {.port = credentials->address.port, .key = credentials->key};
    size_t length = strlen(credentials->address.host);

    if (length >= sizeof packed.host)
        return gda_fail(GDA_ERR_INVALID, "the name %s is too long for a job's id; give its address",
                        credentials->address.host);
    memcpy(packed.magic, id_magic, sizeof id_magic);
    memcpy(packed.host, credentials->address.host, length + 1);
    memcpy(id, &packed, sizeof packed);
    return GDA_OK;
}

gda_status credentials_from_id(const gda_job_id *id, struct credentials *credentials)
{
    struct packed_id packed;

    memcpy(&packed, id, sizeof packed);
    if (memcmp(packed.magic, id_magic, sizeof id_magic) != 0 || packed.host[sizeof packed.host - 1])
        return GDA_FAIL(GDA_ERR_INVALID, "the job's id did not come from gda_job_id_create");
    *credentials = (struct credentials){.key = packed.key, .address.port = packed.port};
    memcpy(credentials->address.host, packed.host, sizeof packed.host);
    return GDA_OK;
}

gda_status job_number(const char *text, char number[static JOB_NUMBER_SIZE])
{
    struct key hash;

    GDA_TRY(text ? digest(text, strlen(text), &hash) : gda_random(&hash, sizeof hash));
    write_hex(hash.bytes, JOB_NUMBER_SIZE / 2, number);
    return GDA_OK;
}

static const char *discovery_address(const char *number, char name[static GDA_UNIX_ADDRESS])
{
    snprintf(name, GDA_UNIX_ADDRESS, "@gdactl-job-%u-%s", geteuid(), number);
    return name;
}

/* Calls back, until that returns true, with each listener here whose name begins with `prefix`.
 * False with errno if there is no list. */
static bool each_listener(const char *prefix, bool (*visit)(void *context, char *name),
                          void *context)
{
    FILE *sockets = fopen("/proc/net/unix", "re");
    char line[512];

    if (!sockets)
        return false;
    for (bool done = false; !done && fgets(line, sizeof line, sockets);) {
        char *name = strstr(line, prefix);
        line[strcspn(line, "\n")] = '\0';
        /* The flag marks a listener. The sockets that it accepts have the same name. */
        done = name && strstr(line, " 00010000 ") && visit(context, name);
    }
    fclose(sockets);
    return true;
}

static bool try_connecting(void *fd, char *name)
{
    return (*(int *)fd = gda_unix_connect(name, SOCK_STREAM)) >= 0;
}

/* Connects only to a socket of this user. */
static int discovery_connect(const char *number)
{
    char name[GDA_UNIX_ADDRESS];
    int fd = -1;

    discovery_address(number, name);
    if (!try_connecting(&fd, name))
        each_listener(name, try_connecting, &fd);
    if (fd < 0)
        errno = ECONNREFUSED;
    return fd;
}

/* Anyone can bind an abstract name. If another user has, the job adds a random ending to it. */
int discovery_listen(const char *number)
{
    char name[GDA_UNIX_ADDRESS];
    uint32_t ending;
    int fd = net_own(gda_unix_listen(discovery_address(number, name), SOCK_STREAM));

    if (fd >= 0 || errno != EADDRINUSE)
        return fd;
    fd = discovery_connect(number);
    if (fd >= 0 || gda_random(&ending, sizeof ending) != GDA_OK) {
        gda_close(&fd);
        errno = EADDRINUSE;
        return -1;
    }
    snprintf(name + strlen(name), sizeof name - strlen(name), "-%08x", ending);
    return net_own(gda_unix_listen(name, SOCK_STREAM));
}

void discovery_serve(int discovery, const struct credentials *credentials)
{
    for (int caller; (caller = gda_unix_accept(discovery)) >= 0; close(caller))
        send(caller, credentials, sizeof *credentials, MSG_NOSIGNAL);
}

bool discovery_fetch(const char *number, uint64_t deadline, struct credentials *credentials)
{
    int fd = discovery_connect(number), error = 0;

    if (fd < 0)
        return false;
    if (!gda_fd_wait(fd, POLLIN, deadline))
        error = ETIMEDOUT;
    else if (recv(fd, credentials, sizeof *credentials, 0) != sizeof *credentials)
        error = ECONNRESET;
    credentials->address.host[sizeof credentials->address.host - 1] = '\0';
    close(fd);
    errno = error;
    return !error;
}

struct listing {
    void (*found)(void *context, const char *number);
    void *context;
    size_t prefix;
};

static bool list_job(void *context, char *name)
{
    const struct listing *listing = context;
    char *number = name + listing->prefix;
    int fd = -1;

    if (strspn(number, "0123456789abcdef") == JOB_NUMBER_SIZE - 1 && try_connecting(&fd, name)) {
        close(fd);
        number[JOB_NUMBER_SIZE - 1] = '\0';
        listing->found(listing->context, number);
    }
    return false;
}

gda_status discovery_list(void (*found)(void *context, const char *number), void *context)
{
    char prefix[GDA_UNIX_ADDRESS];
    struct listing listing = {found, context, strlen(discovery_address("", prefix))};

    return each_listener(prefix, list_job, &listing) ? GDA_OK
                                                     : gda_fail_errno("cannot read /proc/net/unix");
}
