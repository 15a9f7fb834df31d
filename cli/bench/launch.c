/* Starts the benchmark's own ranks, and reports the first failure among them once. */
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/bench/bench.h"
#include "cli/common/print.h"
#include "cli/launch/ranks.h"
#include "ctrl/client/settings.h"

/* CUDA has 32 hardware queues, and the library's own copies take one. */
#define MAX_THREADS 30

struct child {
    pid_t pid;
    int log; /* its stderr */
    int ending;
};

/* This process has warned of them, and its ranks would do so again. */
static void drop_unknown_variables(void)
{
    char **kept = environ;

    for (char **entry = environ; *entry; entry++)
        if (strncmp(*entry, "GDA_", 4) != 0 || settings_know(*entry))
            *kept++ = *entry;
    *kept = NULL;
}

/* The program is started anew because a GPU runtime does not survive a fork. */
static bool start(const struct bench_config *config, int rank, struct child *child)
{
    pid_t parent = getpid();

    child->log = memfd_create("stderr", MFD_CLOEXEC);
    if (child->log < 0 || !set_number("GDA_RANK", rank) || !set_number("GDA_LOCAL_RANK", rank))
        return false;
    child->pid = fork();
    if (child->pid != 0)
        return child->pid > 0;

    if (config->job.memory == GDA_MEMORY_HOST)
        take_share_of_cpus(rank, config->ranks);
    signal(SIGTERM, SIG_DFL);
    drop_unknown_variables();
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent &&
        dup2(child->log, STDERR_FILENO) >= 0)
        execv("/proc/self/exe", config->args->argv);
    _exit(127);
}

static void stop_all(const struct child *children, int count)
{
    for (int rank = 0; rank < count; rank++) {
        if (children[rank].pid > 0) {
            kill(children[rank].pid, SIGTERM);
            kill(children[rank].pid, SIGCONT);
        }
    }
}

/* Returns the rank to blame, or -1. One that was killed is the cause, whoever noticed first. */
static int reap(struct child *children, int count)
{
    int culprit = -1, ending;

    for (int running = count; running;) {
        pid_t pid = wait(&ending);
        if (pid < 0 && errno != EINTR)
            break;
        for (int rank = 0; rank < count; rank++) {
            if (children[rank].pid != pid)
                continue;
            children[rank].pid = 0;
            children[rank].ending = ending;
            running--;
            bool killed = WIFSIGNALED(ending) && WTERMSIG(ending) != SIGTERM;
            if (culprit < 0 ? ending != 0 : killed && !WIFSIGNALED(children[culprit].ending))
                culprit = rank;
        }
        if (culprit >= 0)
            stop_all(children, count);
    }
    return culprit;
}

/* Returns whether the rank had written anything. */
static bool pass_on_log(const struct child *child)
{
    char text[4096];
    ssize_t got;
    off_t at = 0;

    for (; (got = pread(child->log, text, sizeof text, at)) > 0; at += got)
        fwrite(text, 1, (size_t)got, stderr);
    return at > 0;
}

static int report(const struct child *child, int rank)
{
    bool spoke = pass_on_log(child);

    if (WIFSIGNALED(child->ending))
        return cli_error(CLI_FAILED, "rank %d was killed by signal %d (%s)", rank,
                         WTERMSIG(child->ending), strsignal(WTERMSIG(child->ending)));
    if (!spoke)
        cli_error(CLI_FAILED, "rank %d exited with status %d", rank, WEXITSTATUS(child->ending));
    return CLI_FAILED;
}

int bench_as_processes(const struct bench_config *config)
{
    struct child children[GDA_MAX_TEAM] = {0};
    char address[GDA_UNIX_ADDRESS];
    int started = 0, status = CLI_OK;

    if (gda_unix_fresh_address(address) != GDA_OK)
        return cli_error(CLI_FAILED, "%s", gda_last_error());
    signal(SIGCHLD, SIG_DFL); /* if it was ignored, there would be no exit status to wait for */
    fflush(NULL);
    unsetenv("GDA_JOB");
    if (setenv("GDA_ADDRESS", address, 1) == 0 && set_number("GDA_SIZE", config->ranks))
        while (started < config->ranks && start(config, started, &children[started]))
            started++;
    if (started < config->ranks) {
        status = cli_error(CLI_FAILED, "cannot start rank %d: %s", started, strerror(errno));
        stop_all(children, started);
    }
    int culprit = reap(children, started);
    if (status == CLI_OK && culprit >= 0)
        status = report(&children[culprit], culprit);
    else if (status == CLI_OK)
        pass_on_log(&children[0]); /* rank 0 gives the warnings */
    for (int rank = 0; rank < started; rank++)
        close(children[rank].log);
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

    if (bench_rank(thread->config, &thread->job, &joined) == GDA_OK)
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

int bench_as_threads(const struct bench_config *config)
{
    struct thread threads[MAX_THREADS];
    char address[GDA_UNIX_ADDRESS];

    if (config->ranks > MAX_THREADS)
        return cli_error(CLI_FAILED, "at most %d ranks can share GPUs without MPS", MAX_THREADS);
    if (gda_unix_fresh_address(address) != GDA_OK)
        return cli_error(CLI_FAILED, "%s", gda_last_error());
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
