/* Forks children that end with their parent, and signals and reaps a process tree. */
#include "cli/launch/spawn.h"

#include <dirent.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "dataplane/base/clock.h"
#include "dataplane/base/socket.h"

/* A process can be held in a driver, where not even SIGKILL reaches it. */
#define KILL_TIMEOUT (10 * GDA_SECOND)

static const int watched[] = {SIGCHLD, SIGINT, SIGTERM, SIGQUIT, SIGHUP};

int process_watch_signals(void)
{
    struct sigaction hangup;
    sigset_t set;

    sigemptyset(&set);
    for (size_t i = 0; i < sizeof watched / sizeof *watched; i++)
        sigaddset(&set, watched[i]);
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler == SIG_IGN)
        sigdelset(&set, SIGHUP);
    signal(SIGCHLD, SIG_DFL); /* if it was ignored, there would be no status to wait for */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    pthread_sigmask(SIG_BLOCK, &set, NULL);
    return signalfd(-1, &set, SFD_NONBLOCK | SFD_CLOEXEC);
}

int process_next_signal(int fd)
{
    struct signalfd_siginfo info;

    return read(fd, &info, sizeof info) == sizeof info ? (int)info.ssi_signo : 0;
}

static void start_session(void)
{
    sigset_t none;

    setsid();
    for (size_t i = 0; i < sizeof watched / sizeof *watched; i++)
        signal(watched[i], SIG_DFL);
    signal(SIGPIPE, SIG_DFL);
    signal(SIGXFSZ, SIG_DFL);
    signal(SIGTSTP, SIG_DFL);
    sigemptyset(&none);
    pthread_sigmask(SIG_SETMASK, &none, NULL);
}

pid_t process_fork(enum process_session session, int death_signal)
{
    pid_t parent = getpid(), child = fork();

    if (child != 0)
        return child;
    if (session == SESSION_NEW)
        start_session();
    signal(SIGTERM, SIG_DFL); /* with which its parent ends it */
    if (prctl(PR_SET_PDEATHSIG, death_signal) != 0 || getppid() != parent)
        _exit(127);
    return 0;
}

/* The supervisor never calls exec, so it would keep its parent's sockets open after the parent's
 * death. */
static void close_inherited(void)
{
    DIR *fds = opendir("/proc/self/fd");

    if (!fds)
        return;
    for (const struct dirent *entry; (entry = readdir(fds));) {
        int fd = (int)strtol(entry->d_name, NULL, 10);
        if (fd > STDERR_FILENO && fd != dirfd(fds))
            close(fd);
    }
    closedir(fds);
}

/* Linux sends the parent-death signal once for each of the parent's threads. */
static _Noreturn void supervise(pid_t child, uint64_t grace)
{
    uint64_t end = UINT64_MAX;
    bool interrupted = false;
    int status = 0;

    close_inherited();
    int signals = process_watch_signals();
    while (waitpid(child, &status, signals < 0 ? 0 : WNOHANG) == 0) {
        int signal = gda_fd_wait(signals, POLLIN, end) ? process_next_signal(signals) : SIGTERM;
        if (signal == SIGTERM || (signal == SIGINT && !interrupted)) {
            kill(child, signal);
            interrupted = true;
            end = signal == SIGINT ? gda_deadline(grace) : UINT64_MAX;
        }
    }
    _exit(WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
}

pid_t process_fork_supervised(uint64_t grace)
{
    pid_t supervisor = process_fork(SESSION_NEW, SIGINT);

    if (supervisor != 0)
        return supervisor;
    pid_t child = process_fork(SESSION_NEW, SIGKILL);
    if (child < 0)
        _exit(127);
    if (child > 0)
        supervise(child, grace);
    return 0;
}

/* A rank leads a group, and so is never taken for one. */
static bool is_filter(pid_t pid)
{
    char path[64];
    struct stat input;

    snprintf(path, sizeof path, "/proc/%d/fd/0", pid);
    return getpgid(pid) != pid && stat(path, &input) == 0 && S_ISFIFO(input.st_mode);
}

int process_tree_signal(int signal, enum process_children which)
{
    DIR *processes = opendir("/proc");
    int filters = 0;

    if (!processes)
        return 0;
    for (const struct dirent *entry; (entry = readdir(processes));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        siginfo_t info;
        /* This succeeds for children alone, whose ids cannot be reused until they are reaped. */
        if (pid <= 0 || waitid(P_PID, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) != 0)
            continue;
        if (which == CHILDREN_BUT_FILTERS && is_filter(pid))
            filters++;
        else
            kill(getpgid(pid) == pid ? -pid : pid, signal);
    }
    closedir(processes);
    return filters;
}

void process_tree_kill(void)
{
    for (uint64_t deadline = gda_deadline(KILL_TIMEOUT); gda_now() < deadline;) {
        pid_t reaped = waitpid(-1, NULL, WNOHANG);
        if (reaped < 0)
            return;
        if (reaped > 0)
            continue;
        process_tree_signal(SIGKILL, CHILDREN_ALL);
        gda_sleep(5 * GDA_MILLISECOND);
    }
}

const char *process_describe_exit(int status, char text[static 80])
{
    if (WIFSIGNALED(status))
        snprintf(text, 80, "was killed by signal %d (%s)", WTERMSIG(status),
                 strsignal(WTERMSIG(status)));
    else
        snprintf(text, 80, "exited with status %d", WEXITSTATUS(status));
    return text;
}
