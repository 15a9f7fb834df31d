/* Agents, pools and processes for the tests. */
#include "tests/agent/rig.h"

#include <dirent.h>
#include <inttypes.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "dataplane/private.h"

int rig_gpu = -1;
gda_path rig_path;
static char **arguments;
static gda_comm *comm; /* of one rank, for its calls to the GPU */

void rig_must(gda_status status, const char *call, const char *file, int line)
{
    if (status == GDA_OK)
        return;
    fprintf(stderr, "%s:%d: %s: %s: %s\n", file, line, call, gda_status_name(status),
            gda_last_error());
    _exit(2);
}

bool rig_failed_as(gda_status status, gda_status wanted, const char *words)
{
    bool right = status == wanted && strstr(gda_last_error(), words);

    if (!right)
        fprintf(stderr, "wanted '%s', got %s: %s\n", words, gda_status_name(status),
                gda_last_error());
    return right;
}

void rig_open(char **argv)
{
    if (!argv[1] || !argv[2])
        exit(2);
    arguments = argv;
    /* Where Yama is on, a process may otherwise read only its descendants. */
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    for (rig_path = 1; strcmp(gda_path_name(rig_path), argv[2]) != 0;)
        rig_path *= 2;
    if (strcmp(argv[1], "gpu") != 0)
        return;
    if (!gda_gpu_count())
        suite_skip(gda_last_error());
    rig_gpu = 0;
    MUST(gda_comm_create(
        &(gda_comm_options){.struct_size = sizeof(gda_comm_options), .memory = GDA_MEMORY_GPU},
        &comm));
}

void rig_close(void)
{
    if (comm)
        MUST(gda_comm_destroy(comm));
}

gda_agent_options rig_options(const char *name, uint64_t timeout)
{
    static const char key[GDA_AGENT_KEY] = "the tests' key, in both halves";

    return (gda_agent_options){sizeof(gda_agent_options), name,    key,
                               .paths = rig_path,         timeout, .interface = "lo"};
}

gda_agent *rig_agent(const char *name, uint64_t timeout)
{
    gda_agent_options options = rig_options(name, timeout);
    gda_agent *agent = NULL;

    MUST(gda_agent_create(&options, &agent));
    return agent;
}

gda_peer_id rig_connect(gda_agent *agent, const gda_agent *other)
{
    unsigned char blob[GDA_AGENT_BLOB];
    gda_peer_id peer = 0;

    gda_agent_export(other, blob);
    MUST(gda_agent_import(agent, blob, sizeof blob, &peer));
    return peer;
}

gda_agent_event *rig_await(gda_agent *agent, gda_event_kind kind)
{
    for (gda_agent_event *event = NULL;; gda_agent_event_free(event)) {
        MUST(gda_agent_next_event(agent, PATIENCE, &event));
        if (event->kind == kind)
            return event;
    }
}

int rig_count(const char *folder)
{
    DIR *listing = opendir(folder);
    int count = -2;

    while (listing && readdir(listing))
        count++;
    if (listing)
        closedir(listing);
    return count;
}

static void *allocate(size_t bytes)
{
    void *memory = calloc(1, bytes + 8);

    if (!memory)
        abort();
    return memory;
}

struct pool pool_make(size_t bytes, bool plain)
{
    struct gda_block block = {0};

    if (rig_gpu < 0)
        block.base = allocate(bytes);
    else if (plain)
        MUST(gda_private_runtime(comm).alloc(bytes, &block));
    else
        MUST(gda_mem_alloc(rig_gpu, bytes, (void **)&block.base));
    return (struct pool){block.base, bytes, rig_gpu, plain};
}

void pool_free(struct pool pool)
{
    if (pool.gpu < 0)
        free(pool.base);
    else if (pool.plain)
        gda_private_runtime(comm).free(&(struct gda_block){pool.base, pool.bytes, -1});
    else
        MUST(gda_mem_free(pool.base));
}

static uint64_t *pattern(size_t bytes, uint64_t seed)
{
    uint64_t *words = allocate(bytes);

    for (size_t i = 0; seed && i <= bytes / 8; i++)
        words[i] = (seed * 0x10001 + i) * UINT64_C(0x9e3779b97f4a7c15);
    return words;
}

static void copy(struct pool pool, void *to, const void *from, size_t bytes)
{
    if (pool.gpu < 0)
        memcpy(to, from, bytes);
    else
        MUST(gda_private_copy(comm, to, from, bytes));
}

void pool_fill(struct pool pool, size_t at, size_t bytes, uint64_t seed)
{
    uint64_t *words = pattern(bytes, seed);

    copy(pool, pool.base + at, words, bytes);
    free(words);
}

bool pool_holds(struct pool pool, size_t at, size_t bytes, uint64_t seed)
{
    uint64_t *wanted = pattern(bytes, seed), *found = allocate(bytes);

    copy(pool, found, pool.base + at, bytes);
    bool same = memcmp(wanted, found, bytes) == 0;
    free(wanted);
    free(found);
    return same;
}

gda_agent_span pool_span(struct pool pool, size_t at, size_t bytes)
{
    return (gda_agent_span){(uintptr_t)pool.base + at, bytes};
}

gda_agent_request *rig_prepare(gda_agent *agent, gda_peer_id peer, unsigned flags,
                               gda_agent_span local, gda_agent_span remote)
{
    gda_agent_request *request = NULL;

    MUST(gda_agent_prepare(agent, peer, flags, &(gda_agent_list){&local, .count = 1},
                           &(gda_agent_list){&remote, .count = 1}, &request));
    return request;
}

gda_status rig_run(gda_agent_request *request, const char *notification)
{
    gda_status status =
        gda_agent_post(request, notification, notification ? strlen(notification) + 1 : 0);

    if (status == GDA_OK)
        status = gda_agent_wait(request, PATIENCE);
    gda_agent_release(request);
    return status;
}

pid_t rig_spawn(uint64_t port, uint64_t first, uint64_t second, uint64_t third)
{
    uint64_t numbers[] = {port, first, second, third};
    char texts[4][24];
    char *argv[] = {arguments[0], arguments[1], arguments[2], "--peer", texts[0],
                    texts[1],     texts[2],     texts[3],     NULL};
    pid_t pid = 0;

    for (int i = 0; i < 4; i++)
        snprintf(texts[i], sizeof *texts, "%" PRIu64, numbers[i]);
    if (posix_spawn(&pid, "/proc/self/exe", NULL, NULL, argv, environ) != 0)
        abort();
    return pid;
}

bool rig_is_peer(int argc, char **argv, uint64_t numbers[4])
{
    if (argc != 8 || strcmp(argv[3], "--peer") != 0)
        return false;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (int i = 0; i < 4; i++)
        numbers[i] = strtoull(argv[4 + i], NULL, 10);
    return true;
}

int rig_reap(pid_t pid)
{
    int status = 0;

    waitpid(pid, &status, 0);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

void rig_await_stop(pid_t pid)
{
    waitid(P_PID, (id_t)pid, &(siginfo_t){0}, WSTOPPED | WEXITED | WNOWAIT);
}

uint64_t rig_random(uint64_t *state)
{
    *state = *state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return *state >> 33;
}
