/* A queue of output lines, and the thread that writes them. */
#include "cli/launch/output.h"

#include <errno.h>
#include <poll.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/common/print.h"
#include "dataplane/base/socket.h"
#include "dataplane/base/thread.h"

struct piece {
    struct piece *next;
    int fd;
    size_t size;
    char text[];
};

static struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct piece *first, *last;
    _Atomic size_t backlog; /* these two are also read without the lock */
    _Atomic int error;
    bool started;
} queue = {.lock = PTHREAD_MUTEX_INITIALIZER};

static int write_piece(const struct piece *piece)
{
    for (size_t done = 0; done < piece->size;) {
        ssize_t written = write(piece->fd, piece->text + done, piece->size - done);
        if (written >= 0)
            done += (size_t)written;
        else if (errno == EAGAIN)
            gda_fd_wait(piece->fd, POLLOUT, UINT64_MAX);
        else if (errno != EINTR)
            return errno;
    }
    return 0;
}

static void *write_all(void *unused)
{
    (void)unused;
    pthread_mutex_lock(&queue.lock);
    for (;;) {
        while (!queue.first)
            pthread_cond_wait(&queue.changed, &queue.lock);
        struct piece *piece = queue.first;
        pthread_mutex_unlock(&queue.lock);
        int error = write_piece(piece);
        pthread_mutex_lock(&queue.lock);
        if (error && piece->fd == STDOUT_FILENO)
            queue.error = error;
        queue.first = piece->next;
        queue.backlog -= piece->size;
        free(piece);
        pthread_cond_broadcast(&queue.changed);
    }
    return NULL;
}

bool output_start(void)
{
    gda_cond_init(&queue.changed);
    queue.started = gda_thread_start(write_all, NULL, NULL) == GDA_OK;
    return queue.started;
}

static size_t line_length(const char *text, size_t size)
{
    const char *end = memchr(text, '\n', size);

    return end ? (size_t)(end - text) : size;
}

void output_lines(int fd, const char *prefix, const char *text, size_t size)
{
    size_t total = 0, prefix_length = strlen(prefix);

    for (size_t at = 0, length; at < size; at += length + 1) {
        length = line_length(text + at, size - at);
        total += prefix_length + length + 1;
    }
    struct piece *piece = malloc(sizeof *piece + total);
    if (piece) {
        char *end = piece->text;
        *piece = (struct piece){NULL, fd, total};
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
        queue.error = ENOMEM;
    }
    if (queue.started)
        pthread_cond_broadcast(&queue.changed);
    pthread_mutex_unlock(&queue.lock);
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

int output_error(void)
{
    return queue.error;
}

bool output_wait(uint64_t timeout)
{
    uint64_t deadline = gda_deadline(timeout);

    pthread_mutex_lock(&queue.lock);
    while (queue.started && queue.first && gda_cond_wait(&queue.changed, &queue.lock, deadline))
        continue;
    bool written = !queue.started || !queue.first;
    pthread_mutex_unlock(&queue.lock);
    return written;
}
