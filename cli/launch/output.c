/* A queue of output lines, and the thread that writes them. */
#include "cli/launch/output.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/common/print.h"
#include "dataplane/base/socket.h"
#include "dataplane/base/thread.h"

#define NO_RANK (-1)

struct piece {
    struct piece *next;
    int fd;
    int rank; /* whose log it is for, in place of fd. A piece of no size empties that */
    size_t size;
    char text[];
};

static struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    pthread_t thread;
    struct piece *first, *last;
    const char *log_folder;
    char error[PATH_MAX + 100];
    _Atomic size_t backlog; /* these two are also read without the lock */
    _Atomic bool failed;
    bool running;
} queue = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* With the lock held. */
static void note_error(const char *what, int error)
{
    if (queue.failed)
        return;
    snprintf(queue.error, sizeof queue.error, "cannot write %s: %s", what, strerror(error));
    queue.failed = true;
}

static int write_piece(int fd, const struct piece *piece)
{
    for (size_t done = 0; done < piece->size;) {
        ssize_t written = write(fd, piece->text + done, piece->size - done);
        if (written >= 0)
            done += (size_t)written;
        else if (errno == EAGAIN)
            gda_fd_wait(fd, POLLOUT, UINT64_MAX);
        else if (errno != EINTR)
            return errno;
    }
    return 0;
}

/* Opened each time, as a job may have more ranks than a process may have files. */
static int write_log(const struct piece *piece, char path[static PATH_MAX])
{
    snprintf(path, PATH_MAX, "%s/rank-%d.log", queue.log_folder, piece->rank);
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | (piece->size ? O_APPEND : O_TRUNC), 0666);
    if (fd < 0)
        return errno;
    int error = write_piece(fd, piece);
    return close(fd) != 0 && !error ? errno : error;
}

static void *write_all(void *unused)
{
    char path[PATH_MAX];

    (void)unused;
    pthread_mutex_lock(&queue.lock);
    while (queue.running) {
        struct piece *piece = queue.first;
        if (!piece) {
            pthread_cond_wait(&queue.changed, &queue.lock);
            continue;
        }
        pthread_mutex_unlock(&queue.lock);
        int error = piece->rank == NO_RANK ? write_piece(piece->fd, piece) : write_log(piece, path);
        pthread_mutex_lock(&queue.lock);
        /* Whoever closed stderr did not want it. */
        if (error && !(error == EBADF && piece->fd == STDERR_FILENO))
            note_error(piece->rank == NO_RANK ? "the output" : path, error);
        queue.first = piece->next;
        queue.backlog -= piece->size;
        free(piece);
        pthread_cond_broadcast(&queue.changed);
    }
    pthread_mutex_unlock(&queue.lock);
    return NULL;
}

gda_status output_start(void)
{
    gda_cond_init(&queue.changed);
    queue.running = true;
    gda_status status = gda_thread_start(write_all, NULL, &queue.thread);
    if (status != GDA_OK)
        queue.running = false;
    return status;
}

static size_t line_length(const char *text, size_t size)
{
    const char *end = memchr(text, '\n', size);

    return end ? (size_t)(end - text) : size;
}

static void enqueue(int fd, int rank, const char *prefix, const char *text, size_t size)
{
    size_t total = 0, prefix_length = strlen(prefix);

    for (size_t at = 0, length; at < size; at += length + 1) {
        length = line_length(text + at, size - at);
        total += prefix_length + length + 1;
    }
    struct piece *piece = malloc(sizeof *piece + total);
    if (piece) {
        char *end = piece->text;
        *piece = (struct piece){NULL, fd, rank, total};
        for (size_t at = 0, length; at < size; at += length + 1) {
            length = line_length(text + at, size - at);
            end = mempcpy(mempcpy(end, prefix, prefix_length), text + at, length);
            *end++ = '\n';
        }
    }
    pthread_mutex_lock(&queue.lock);
    if (piece) {
        *(queue.first ? &queue.last->next : &queue.first) = piece;
        queue.last = piece;
        queue.backlog += total;
    } else {
        note_error("the output", ENOMEM);
    }
    if (queue.running)
        pthread_cond_broadcast(&queue.changed);
    pthread_mutex_unlock(&queue.lock);
}

void output_lines(int fd, const char *prefix, const char *text, size_t size)
{
    enqueue(fd, NO_RANK, prefix, text, size);
}

gda_status output_open_logs(const char *folder)
{
    char path[PATH_MAX - sizeof "/rank-1048576.log"];

    if ((size_t)snprintf(path, sizeof path, "%s/", folder) >= sizeof path)
        return gda_fail(GDA_ERR_INVALID, "the name of the folder for logs is too long");
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        if (access(path, F_OK) != 0 && mkdir(path, 0777) != 0 && errno != EEXIST)
            return gda_fail_errno("cannot make the folder %s for logs", path);
    }
    if (access(path, W_OK | X_OK) != 0)
        return gda_fail_errno("cannot write logs in %s", folder);
    queue.log_folder = folder;
    return GDA_OK;
}

void output_empty_logs(int ranks)
{
    for (int rank = 0; rank < ranks; rank++)
        enqueue(-1, rank, "", "", 0);
}

void output_log(int rank, const char *text, size_t size)
{
    if (size)
        enqueue(-1, rank, "", text, size);
}

void output_say(const char *format, ...)
{
    char message[2048], *line = NULL;
    size_t size = 0;
    va_list values;

    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    FILE *safe = open_memstream(&line, &size);
    if (!safe)
        return;
    cli_print_text(safe, message);
    if (fclose(safe) == 0)
        output_lines(STDERR_FILENO, "gdactl: ", line, size);
    free(line);
}

size_t output_backlog(void)
{
    return queue.backlog;
}

const char *output_error(void)
{
    return queue.failed ? queue.error : NULL;
}

bool output_stop(uint64_t timeout)
{
    uint64_t deadline = gda_deadline(timeout);

    pthread_mutex_lock(&queue.lock);
    while (queue.first && gda_cond_wait(&queue.changed, &queue.lock, deadline))
        continue;
    bool written = !queue.first;
    queue.running = !written;
    pthread_cond_broadcast(&queue.changed);
    pthread_mutex_unlock(&queue.lock);
    if (written) {
        pthread_join(queue.thread, NULL);
        pthread_cond_destroy(&queue.changed);
    }
    return written;
}
