/* Gives each rank its pipes, sends on whole lines, and reports ranks that end or stay stopped. */
#include "cli/job/relay.h"

#include <errno.h>
#include <fcntl.h>
#include <pty.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/common/print.h"
#include "cli/job/environment.h"
#include "ctrl/topology/discover.h"

#define READ_BYTES (64 << 10)
/* A longer one is cut into lines. */
#define LONGEST_LINE (1 << 20)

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

enum stream_kind {
    STREAM_PIPE,
    STREAM_TERMINAL, /* to which programs write each line as it ends */
};

/* Opens the end that the agent reads, and the end that the rank writes. */
static bool open_stream(enum stream_kind kind, int *reader, int *writer)
{
    struct termios raw = {0};
    int ends[2];

    cfmakeraw(&raw);
    if (!(kind == STREAM_TERMINAL && openpty(&ends[0], &ends[1], NULL, &raw, NULL) == 0) &&
        pipe(ends) != 0)
        return false;
    *reader = ends[0];
    *writer = ends[1];
    fcntl(*reader, F_SETFD, FD_CLOEXEC);
    fcntl(*writer, F_SETFD, FD_CLOEXEC);
    fcntl(*reader, F_SETFL, O_NONBLOCK);
    return true;
}

static void report_end(struct relay *relay, struct ending ending, const char *why)
{
    relay->undecided += ending.status && relay->request->may_restart;
    connection_send(relay->connection, MSG_ENDED, &ending, sizeof ending, why, strlen(why));
}

static void start_rank(struct relay *relay, int local_rank)
{
    enum stream_kind output = relay->request->terminal ? STREAM_TERMINAL : STREAM_PIPE;
    struct stream *streams = relay->each[local_rank].streams;
    int rank = relay->spawner.first + local_rank;
    int stdio[] = {open("/dev/null", O_RDONLY | O_CLOEXEC), -1, -1};

    streams[0] = (struct stream){{rank, STDOUT_FILENO}, .fd = -1};
    streams[1] = (struct stream){{rank, STDERR_FILENO}, .fd = -1};
    if (stdio[0] >= 0 && open_stream(output, &streams[0].fd, &stdio[1]) &&
        open_stream(STREAM_PIPE, &streams[1].fd, &stdio[2]) &&
        spawner_start(&relay->spawner, local_rank, stdio)) {
        struct started started = {rank, relay->spawner.pids[local_rank]};
        connection_send(relay->connection, MSG_STARTED, &started, sizeof started, NULL, 0);
    } else {
        report_end(relay, (struct ending){rank, W_EXITCODE(127, 0)}, strerror(errno));
    }
    for (int i = 0; i < 3; i++)
        gda_close(&stdio[i]);
}

bool relay_start(struct relay *relay, const struct message *message)
{
    const struct spawn_request *request = (const struct spawn_request *)message->body;

    if (message->size < sizeof *request || relay->each || request->count < 1 || !request->arguments)
        return false;
    relay->request = calloc(1, message->size + 1);
    if (!relay->request)
        return false;
    char *body = memcpy(relay->request, message->body, message->size);
    size_t count = 2 + (size_t)request->arguments, found = 0;
    char **words = count <= message->size ? calloc(count + 1, sizeof *words) : NULL;
    char *word = body + sizeof *request, *end = body + message->size;
    for (; words && found < count && word < end; word += strlen(word) + 1)
        words[found++] = word;
    relay->each = found == count ? calloc((size_t)request->count, sizeof *relay->each) : NULL;
    pid_t *pids = relay->each ? calloc((size_t)request->count, sizeof *pids) : NULL;
    if (!pids || !environment_add_libraries(words[1]) || !environment_add(word, end)) {
        free(pids);
        free(words);
        return false;
    }

    if (chdir(words[0]) == 0)
        setenv("PWD", words[0], 1);
    else
        cli_warn("ranks %d to %d do not start in %s: %s", request->first,
                 request->first + request->count - 1, words[0], strerror(errno));
    relay->spawner = (struct spawner){
        .program = words[2],
        .argv = words + 2,
        .first = request->first,
        .count = request->count,
        .session = SESSION_NEW,
        .share_cpus = !uses_gpus(),
        .pids = pids,
    };
    net_reserve(2 * (size_t)request->count); /* if it fails, so does a rank's start, and says why */

    for (int local_rank = 0; local_rank < relay->spawner.count; local_rank++)
        start_rank(relay, local_rank);
    return true;
}

/* Sends what is held, and then so many more bytes. */
static void send_lines(struct relay *relay, struct stream *stream, const char *more, size_t size)
{
    struct frame *frame =
        frame_create(MSG_OUTPUT, &stream->source, sizeof stream->source, NULL, stream->size + size);

    if (frame) {
        char *text = frame->body + sizeof stream->source;
        if (stream->size)
            memcpy(text, stream->held, stream->size);
        memcpy(text + stream->size, more, size);
        relay->uncredited += frame->header.size;
    }
    connection_send_frame(relay->connection, frame);
    frame_release(frame);
    stream->size = 0;
}

static void close_stream(struct relay *relay, struct stream *stream)
{
    gda_close(&stream->fd);
    if (stream->size)
        send_lines(relay, stream, "", 0);
}

size_t relay_read(struct relay *relay, struct stream *stream)
{
    static char bytes[READ_BYTES];
    ssize_t got = stream->fd < 0 ? 0 : read(stream->fd, bytes, sizeof bytes);

    if (got == 0 || (got < 0 && errno != EAGAIN))
        close_stream(relay, stream);
    if (got <= 0)
        return 0;
    const char *last = memrchr(bytes, '\n', (size_t)got);
    size_t whole = last ? (size_t)(last + 1 - bytes) : 0, rest = (size_t)got - whole;
    if (whole)
        send_lines(relay, stream, bytes, whole);
    if (!rest)
        return (size_t)got;

    char *held =
        stream->size + rest <= LONGEST_LINE ? realloc(stream->held, stream->size + rest) : NULL;
    if (held) {
        memcpy(held + stream->size, bytes + whole, rest);
        stream->held = held;
        stream->size += rest;
    } else {
        send_lines(relay, stream, bytes + whole, rest);
    }
    return (size_t)got;
}

static void drain(struct relay *relay, int local_rank)
{
    for (int which = 0; which < 2; which++) {
        struct stream *stream = &relay->each[local_rank].streams[which];
        /* No more than a pipe holds, as a descendant may be writing still. */
        for (size_t total = 0, got = 1; got && total <= LONGEST_LINE; total += got)
            got = relay_read(relay, stream);
    }
}

static void close_streams(struct relay *relay, int local_rank)
{
    drain(relay, local_rank);
    for (int which = 0; which < 2; which++) {
        struct stream *stream = &relay->each[local_rank].streams[which];
        close_stream(relay, stream);
        free(stream->held);
        stream->held = NULL;
    }
}

void relay_close(struct relay *relay)
{
    for (int local_rank = 0; local_rank < relay->spawner.count; local_rank++)
        close_streams(relay, local_rank);
}

void relay_restart(struct relay *relay, const struct restart *restart)
{
    int local_rank = restart->rank - relay->spawner.first;

    relay->undecided--;
    if (!restart->count || local_rank < 0 || local_rank >= relay->spawner.count ||
        relay->spawner.pids[local_rank])
        return;
    close_streams(relay, local_rank);
    setenv_number("TORCHELASTIC_RESTART_COUNT", restart->count);
    start_rank(relay, local_rank);
}

bool relay_reap(struct relay *relay)
{
    const int flags = WNOHANG | WUNTRACED | WCONTINUED;
    int local_rank, status;
    pid_t pid;

    while ((pid = spawner_wait(&relay->spawner, flags, &local_rank, &status)) > 0) {
        relay->each[local_rank].stopped = WIFSTOPPED(status);
        if (WIFSTOPPED(status) || WIFCONTINUED(status))
            continue;
        drain(relay, local_rank);
        report_end(relay, (struct ending){relay->spawner.first + local_rank, status}, "");
    }
    return pid == 0;
}

void relay_time_stops(struct relay *relay, uint64_t liveness)
{
    uint64_t passed = time_awake(&relay->last_check, liveness);

    for (int local_rank = 0; local_rank < relay->spawner.count; local_rank++) {
        struct relayed_rank *rank = &relay->each[local_rank];
        struct started which = {relay->spawner.first + local_rank, relay->spawner.pids[local_rank]};

        rank->stopped_for = rank->stopped ? rank->stopped_for + passed : 0;
        if (rank->stopped_for > longest_silence(liveness) + heartbeat_period(liveness, 0)) {
            connection_send(relay->connection, MSG_STOPPED, &which, sizeof which, NULL, 0);
            rank->stopped_for = 0;
        }
    }
}
