/* Starts the benchmark's own ranks, and reports the first failure among them once. */
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/bench/bench.h"
#include "cli/common/print.h"
#include "cli/launch/root_cause.h"
#include "cli/launch/spawn.h"

/* CUDA has 32 hardware queues, and the library's own copies take one. */
#define MAX_THREADS 30

/* This process has warned of them, and its ranks would do so again. */
static void drop_unknown_variables(void)
{
    char **kept = environ;

    for (char **entry = environ; *entry; entry++)
        if (strncmp(*entry, "GDA_", 4) != 0 || settings_know(*entry))
            *kept++ = *entry;
    *kept = NULL;
}

static void stop_all(const struct spawner *spawner)
{
    for (int rank = 0; rank < spawner->count; rank++) {
        if (spawner->pids[rank]) {
            kill(spawner->pids[rank], SIGTERM);
            kill(spawner->pids[rank], SIGCONT);
        }
    }
}

/* Returns whether the rank had written anything. */
static bool pass_on_log(int log)
{
    char text[4096];
    ssize_t got;
    off_t at = 0;

    for (; (got = pread(log, text, sizeof text, at)) > 0; at += got)
        fwrite(text, 1, (size_t)got, stderr);
    return at > 0;
}

/* Waits for all ranks, and ends the others once one has failed. */
static void reap(struct spawner *spawner, struct root_cause *root_cause)
{
    char how[80], cause[CAUSE_SIZE];
    int rank, status;

    while (spawner->running && spawner_wait(spawner, 0, &rank, &status) > 0) {
        /* After a failure, SIGTERM comes from stop_all. */
        bool killed = WIFSIGNALED(status) && (WTERMSIG(status) != SIGTERM || !root_cause->failed);
        if (!status)
            continue;
        snprintf(cause, sizeof cause, "rank %d %s", rank, process_describe_exit(status, how));
        root_cause_exit(root_cause, rank, killed ? RANK_KILLED : RANK_FAILED, cause);
        stop_all(spawner);
    }
}

/* Ranks fail together, so only the stderr of the one at fault is shown. With no failure that is
 * rank 0's, which has the warnings. */
static int report(const struct root_cause *root_cause, const int *logs)
{
    int rank = root_cause->rank;
    bool explained = rank >= 0 && (logs[rank] == STDERR_FILENO || pass_on_log(logs[rank])) &&
                     root_cause->evidence == EVIDENCE_EXIT;

    if (!root_cause->failed)
        return CLI_OK;
    return explained ? CLI_FAILED : cli_error(CLI_FAILED, "%s", root_cause->cause);
}

int bench_as_processes(const struct bench_config *config, const char *address)
{
    pid_t pids[GDA_MAX_TEAM] = {0};
    int logs[GDA_MAX_TEAM] = {0}, opened = 0;
    /* The program is started anew because a GPU runtime does not survive a fork. */
    struct spawner spawner = {
        .program = "/proc/self/exe",
        .argv = config->args->argv,
        .count = config->ranks,
        .session = SESSION_SHARED,
        .share_cpus = config->job.memory == GDA_MEMORY_HOST,
        .pids = pids,
    };
    struct root_cause root_cause = {0};
    char cause[CAUSE_SIZE];

    signal(SIGCHLD, SIG_DFL); /* if it was ignored, there would be no exit status to wait for */
    fflush(NULL);
    drop_unknown_variables();
    unsetenv("GDA_JOB");
    bool ready = setenv("GDA_ADDRESS", address, 1) == 0 && setenv_number("GDA_SIZE", config->ranks);
    for (; opened < config->ranks && !root_cause.failed; opened++) {
        /* With no rows to print as it goes, rank 0 shows its progress there. */
        int log = logs[opened] =
            opened || config->sweeps ? memfd_create("stderr", MFD_CLOEXEC) : STDERR_FILENO;
        if (ready && log >= 0 &&
            spawner_start(&spawner, opened, (int[]){STDIN_FILENO, STDOUT_FILENO, log}))
            continue;
        snprintf(cause, sizeof cause, "cannot start rank %d: %s", opened, strerror(errno));
        root_cause_fail(&root_cause, cause);
        stop_all(&spawner);
    }
    reap(&spawner, &root_cause);
    int status = report(&root_cause, logs);
    for (int rank = 0; rank < opened; rank++)
        if (logs[rank] != STDERR_FILENO)
            gda_close(&logs[rank]);
    return status;
}

struct thread {
    const struct bench_config *config;
    gda_job_options job;
    pthread_t id;
};

static pthread_mutex_t failure_lock = PTHREAD_MUTEX_INITIALIZER;
static int threads_status = CLI_OK;

static void *run_thread(void *argument)
{
    struct thread *thread = argument;
    bool joined = false;

    if (thread->config->run_rank(thread->config, &thread->job, &joined) == GDA_OK)
        return NULL;
    pthread_mutex_lock(&failure_lock);
    if (threads_status == CLI_OK)
        threads_status = cli_error(CLI_FAILED, "%s", gda_last_error());
    /* Nothing could tell the other ranks to stop waiting for this one. */
    if (!joined)
        _exit(CLI_FAILED);
    pthread_mutex_unlock(&failure_lock);
    return NULL;
}

int bench_as_threads(const struct bench_config *config, const char *address)
{
    struct thread threads[MAX_THREADS];

    if (config->ranks > MAX_THREADS)
        return cli_error(CLI_FAILED, "at most %d ranks can share GPUs without MPS", MAX_THREADS);
    for (int rank = 0; rank < config->ranks; rank++) {
        struct thread *thread = &threads[rank];
        *thread = (struct thread){.config = config, .job = config->job};
        thread->job.rank = thread->job.local_rank = rank;
        thread->job.size = config->ranks;
        thread->job.address = address;
        int error = pthread_create(&thread->id, NULL, run_thread, thread);
        if (error)
            _exit(cli_error(CLI_FAILED, "cannot start rank %d: %s", rank, strerror(error)));
    }
    for (int rank = 0; rank < config->ranks; rank++)
        pthread_join(threads[rank].id, NULL);
    return threads_status;
}
