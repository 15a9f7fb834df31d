/* Spawns a host's ranks, relays their output line by line, and reaps them. */
#include "cli/launch/ranks.h"

#include <errno.h>
#include <fcntl.h>
#include <pty.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/common/print.h"
#include "cli/launch/process_tree.h"
#include "ctrl/topology/cpus.h"
#include "ctrl/topology/discover.h"

#define READ_BYTES (64 << 10)
/* A longer one is cut into lines. */
#define LONGEST_LINE (1 << 20)

struct start {
    char **argv;
    bool terminal, share_cpus;
};

void take_share_of_cpus(int rank, int ranks)
{
    struct topo_cpus allowed, share = {0};

    if (sched_getaffinity(0, sizeof allowed, allowed.set) != 0)
        return;
    int count = CPU_COUNT_S(sizeof allowed, allowed.set), index = 0;
    for (size_t cpu = 0; count >= ranks && cpu < TOPO_MAX_CPUS; cpu++)
        if (CPU_ISSET_S(cpu, sizeof allowed, allowed.set) && index++ * ranks / count == rank)
            CPU_SET_S(cpu, sizeof share, share.set);
    if (index)
        sched_setaffinity(0, sizeof share, share.set);
}

/* A rank on a GPU is bound as it joins, when it is known which GPU the runtime has given it. */
static bool uses_gpus(void)
{
    const char *memory = getenv("GDA_MEMORY");
    struct topo topo = {0};

    if (memory && *memory)
        return strcmp(memory, "gpu") == 0;
    bool found =
        topo_discover(&topo, topo_root(NULL), NULL, TOPO_SYSFS_ONLY) && topo.hosts[0]->gpu_count;
    topo_free(&topo);
    return found || access("/dev/nvidiactl", F_OK) == 0 || access("/dev/kfd", F_OK) == 0;
}

/* On a terminal, programs write each line as it ends. */
static bool open_stream(bool terminal, int ends[2])
{
    struct termios raw = {0};

    cfmakeraw(&raw);
    if (!(terminal && openpty(&ends[0], &ends[1], NULL, &raw, NULL) == 0) && pipe(ends) != 0)
        return false;
    fcntl(ends[0], F_SETFD, FD_CLOEXEC);
    fcntl(ends[1], F_SETFD, FD_CLOEXEC);
    fcntl(ends[0], F_SETFL, O_NONBLOCK);
    return true;
}

bool set_number(const char *name, int value)
{
    char text[16];

    snprintf(text, sizeof text, "%d", value);
    return setenv(name, text, 1) == 0;
}

static _Noreturn void exec_rank(const struct ranks *ranks, int local_rank,
                                const struct start *start, int out, int err)
{
    int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);

    if (dup2(out, STDOUT_FILENO) < 0 || dup2(err, STDERR_FILENO) < 0 || nothing < 0 ||
        dup2(nothing, STDIN_FILENO) < 0)
        _exit(127);
    set_number("GDA_RANK", ranks->first + local_rank);
    set_number("RANK", ranks->first + local_rank);
    set_number("ROLE_RANK", ranks->first + local_rank);
    set_number("GDA_LOCAL_RANK", local_rank);
    set_number("LOCAL_RANK", local_rank);
    if (start->share_cpus)
        take_share_of_cpus(local_rank, ranks->count);
    execvp(start->argv[0], start->argv);
    _exit(cli_error(errno == ENOENT ? 127 : 126, "cannot run %s: %s", start->argv[0],
                    strerror(errno)));
}

static void start_rank(struct ranks *ranks, int local_rank, const struct start *start)
{
    struct rank *rank = &ranks->each[local_rank];
    int out[2] = {-1, -1}, err[2] = {-1, -1};
    pid_t pid =
        open_stream(start->terminal, out) && open_stream(false, err) ? process_fork(SIGKILL) : -1;

    if (pid == 0)
        exec_rank(ranks, local_rank, start, out[1], err[1]);
    if (pid < 0) {
        const char *why = strerror(errno);
        struct ending ending = {ranks->first + local_rank, W_EXITCODE(127, 0)};
        connection_send(ranks->connection, MSG_ENDED, &ending, sizeof ending, why, strlen(why));
    } else {
        struct started started = {ranks->first + local_rank, pid};
        connection_send(ranks->connection, MSG_STARTED, &started, sizeof started, NULL, 0);
    }
    *rank = (struct rank){.pid = pid > 0 ? pid : 0, .streams = {{.fd = out[0]}, {.fd = err[0]}}};
    ranks->running += pid > 0;
    if (out[1] >= 0)
        close(out[1]);
    if (err[1] >= 0)
        close(err[1]);
}

static void set_variable(char *entry)
{
    char *value = strchr(entry, '=');

    if (value) {
        *value++ = '\0';
        setenv(entry, value, 1);
    }
}

bool ranks_start(struct ranks *ranks, const struct message *message)
{
    const struct spawn_request *request = (const struct spawn_request *)message->body;

    if (message->size < sizeof *request || ranks->each || request->count < 1 || !request->arguments)
        return false;
    size_t count = 1 + (size_t)request->arguments, found = 0;
    char **words = count <= message->size ? calloc(count + 1, sizeof *words) : NULL;
    char *word = message->body + sizeof *request, *end = message->body + message->size;
    for (; words && found < count && word < end; word += strlen(word) + 1)
        words[found++] = word;
    ranks->each = found == count ? calloc((size_t)request->count, sizeof *ranks->each) : NULL;
    if (!ranks->each) {
        free(words);
        return false;
    }

    if (chdir(words[0]) == 0)
        setenv("PWD", words[0], 1);
    else
        cli_warn("ranks %d to %d do not start in %s: %s", request->first,
                 request->first + request->count - 1, words[0], strerror(errno));
    for (size_t length; word < end; word += length + 1) {
        length = strlen(word);
        set_variable(word);
    }
    ranks->first = request->first;
    ranks->count = request->count;
    net_reserve(2 * (size_t)ranks->count); /* if it fails, so does a rank's start, and says why */

    struct start start = {words + 1, request->terminal, !uses_gpus()};
    for (int local_rank = 0; local_rank < ranks->count; local_rank++)
        start_rank(ranks, local_rank, &start);
    free(words);
    return true;
}

/* Sends what is held, and then so many more bytes. */
static void send_lines(struct ranks *ranks, int local_rank, int which, const char *more,
                       size_t size)
{
    struct stream *stream = &ranks->each[local_rank].streams[which];
    struct output head = {ranks->first + local_rank, STDOUT_FILENO + which};
    struct frame *frame = frame_create(MSG_OUTPUT, sizeof head + stream->size + size);

    if (frame) {
        char *text = mempcpy(frame->body, &head, sizeof head);
        if (stream->size)
            memcpy(text, stream->held, stream->size);
        memcpy(text + stream->size, more, size);
        ranks->uncredited += frame->size;
    }
    connection_send_frame(ranks->connection, frame);
    frame_release(frame);
    stream->size = 0;
}

size_t ranks_read(struct ranks *ranks, int local_rank, int which)
{
    static char bytes[READ_BYTES];
    struct stream *stream = &ranks->each[local_rank].streams[which];
    ssize_t got = stream->fd < 0 ? 0 : read(stream->fd, bytes, sizeof bytes);

    if (stream->fd >= 0 && (got == 0 || (got < 0 && errno != EAGAIN))) {
        close(stream->fd);
        stream->fd = -1;
    }
    if (got <= 0)
        return 0;
    const char *last = memrchr(bytes, '\n', (size_t)got);
    size_t whole = last ? (size_t)(last + 1 - bytes) : 0, rest = (size_t)got - whole;
    if (whole)
        send_lines(ranks, local_rank, which, bytes, whole);
    if (!rest)
        return (size_t)got;

    char *held =
        stream->size + rest <= LONGEST_LINE ? realloc(stream->held, stream->size + rest) : NULL;
    if (held) {
        memcpy(held + stream->size, bytes + whole, rest);
        stream->held = held;
        stream->size += rest;
    } else {
        send_lines(ranks, local_rank, which, bytes + whole, rest);
    }
    return (size_t)got;
}

void ranks_drain(struct ranks *ranks, int local_rank)
{
    for (int which = 0; which < 2; which++) {
        /* No more than a pipe holds, as a descendant may be writing still. */
        for (size_t total = 0, got = 1; got && total <= LONGEST_LINE; total += got)
            got = ranks_read(ranks, local_rank, which);
        if (ranks->each[local_rank].streams[which].size)
            send_lines(ranks, local_rank, which, "", 0);
    }
}

bool ranks_reap(struct ranks *ranks)
{
    int status;
    pid_t pid;

    while ((pid = waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED)) > 0) {
        for (int local_rank = 0; local_rank < ranks->count; local_rank++) {
            if (ranks->each[local_rank].pid != pid)
                continue;
            ranks->each[local_rank].stopped = WIFSTOPPED(status);
            if (WIFSTOPPED(status) || WIFCONTINUED(status))
                continue;
            struct ending ending = {ranks->first + local_rank, status};
            ranks->each[local_rank].pid = 0;
            ranks->running--;
            ranks_drain(ranks, local_rank);
            connection_send(ranks->connection, MSG_ENDED, &ending, sizeof ending, NULL, 0);
        }
    }
    return pid == 0;
}

void ranks_time_stops(struct ranks *ranks, uint64_t liveness)
{
    uint64_t passed = time_awake(&ranks->last_check, liveness);

    for (int local_rank = 0; local_rank < ranks->count; local_rank++) {
        struct rank *rank = &ranks->each[local_rank];
        struct started which = {ranks->first + local_rank, rank->pid};

        rank->stopped_for = rank->stopped ? rank->stopped_for + passed : 0;
        if (rank->stopped_for > longest_silence(liveness) + heartbeat_period(liveness)) {
            connection_send(ranks->connection, MSG_STOPPED, &which, sizeof which, NULL, 0);
            rank->stopped_for = 0;
        }
    }
}

void ranks_free(struct ranks *ranks)
{
    for (int local_rank = 0; local_rank < ranks->count; local_rank++) {
        for (int which = 0; which < 2; which++) {
            struct stream *stream = &ranks->each[local_rank].streams[which];
            if (stream->fd >= 0)
                close(stream->fd);
            free(stream->held);
        }
    }
    free(ranks->each);
}
