/* Forks each rank, gives it its variables, CPUs and streams, and runs its program. */
#include "cli/launch/spawn.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/common/print.h"
#include "ctrl/topology/cpus.h"

bool setenv_number(const char *name, int value)
{
    char text[16];

    snprintf(text, sizeof text, "%d", value);
    return setenv(name, text, 1) == 0;
}

/* Two spinning ranks that the scheduler leaves on one core would take turns. Changes nothing where
 * there are fewer CPUs than ranks. */
static void take_share_of_cpus(int rank, int ranks)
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

static _Noreturn void exec_rank(const struct spawner *spawner, int local_rank, const int *stdio)
{
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (stdio[fd] != fd && dup2(stdio[fd], fd) < 0)
            _exit(127);
    setenv_number("GDA_RANK", spawner->first + local_rank);
    setenv_number("RANK", spawner->first + local_rank);
    setenv_number("ROLE_RANK", spawner->first + local_rank);
    setenv_number("GDA_LOCAL_RANK", local_rank);
    setenv_number("LOCAL_RANK", local_rank);
    if (spawner->share_cpus)
        take_share_of_cpus(local_rank, spawner->count);
    execvp(spawner->program, spawner->argv);
    _exit(cli_error(errno == ENOENT ? 127 : 126, "cannot run %s: %s", spawner->program,
                    strerror(errno)));
}

bool spawner_start(struct spawner *spawner, int local_rank, const int stdio[static 3])
{
    pid_t pid = process_fork(spawner->session, SIGKILL);

    if (pid == 0)
        exec_rank(spawner, local_rank, stdio);
    if (pid < 0)
        return false;
    spawner->pids[local_rank] = pid;
    spawner->running++;
    return true;
}

pid_t spawner_wait(struct spawner *spawner, int flags, int *local_rank, int *status)
{
    for (;;) {
        pid_t pid = waitpid(-1, status, flags);
        if (pid == 0 || (pid < 0 && errno != EINTR))
            return pid;
        for (int i = 0; i < spawner->count; i++) {
            if (spawner->pids[i] != pid)
                continue;
            if (WIFEXITED(*status) || WIFSIGNALED(*status)) {
                spawner->pids[i] = 0;
                spawner->running--;
            }
            *local_rank = i;
            return pid;
        }
    }
}
