/* The launch commands: the ssh, srun or mpirun lines that start an agent on each host. None holds
 * the key or the user's command. */
#include <string.h>

#include "cli/launch/plan.h"

const char *shell_line(struct load *load, const struct words *words)
{
    static const char plain[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,:/@%";
    size_t size = 1;

    for (size_t i = 0; i < words->count; i++)
        size += 4 * strlen(words->items[i]) + 3;
    char *line = load_alloc(load, size), *end = line;
    for (size_t i = 0; line && i < words->count; i++) {
        const char *word = words->items[i], *quote = *word && !word[strspn(word, plain)] ? "" : "'";
        end = stpcpy(stpcpy(end, i ? " " : ""), quote);
        for (; *word; word++)
            end = *word == '\'' ? stpcpy(end, "'\\''") : mempcpy(end, word, 1);
        end = stpcpy(end, quote);
    }
    return line ? line : "";
}

#define ADD(...) words_add_all(load, words, (const char *const[]){__VA_ARGS__, NULL})

static void add_agent(const struct plan *plan, struct words *words, const char *address, int host)
{
    struct load *load = &plan->job->load;

    ADD(plan->program, "agent", address);
    if (!plan_sends_key_in_environment(plan))
        ADD("--stdin");
    if (host >= 0)
        words_format(load, words, "--index=%d", host);
}

/* The user's options come first, because ssh keeps the first value of each. */
static void add_ssh(const struct plan *plan, struct words *words, const char *address, int host)
{
    struct load *load = &plan->job->load;
    struct words remote = {0};

    add_agent(plan, &remote, address, host);
    ADD("ssh");
    words_add_all(load, words, plan->job->launcher_args.items);
    ADD("-T", "-o", "BatchMode=yes", "-o");
    /* Before the launcher gives up, so that ssh can say why. */
    words_format(load, words, "ConnectTimeout=%d",
                 plan->patience ? (int)(plan->patience / 2 / GDA_SECOND) : 30);
    ADD("--", plan->hosts[host].name, shell_line(load, &remote));
}

static const char *node_list(const struct plan *plan)
{
    size_t size = 0;

    for (int i = 0; i < plan->host_count; i++)
        size += strlen(plan->hosts[i].name) + 1;
    char *list = load_alloc(&plan->job->load, size + 1), *end = list;
    for (int i = 0; list && i < plan->host_count; i++)
        end = stpcpy(stpcpy(end, i ? "," : ""), plan->hosts[i].name);
    return list ? list : "";
}

/* One task on each node, with all of the job's CPUs there. Slurm keeps nodes in its own order. */
static void add_srun(const struct plan *plan, struct words *words, const char *address, int host)
{
    struct load *load = &plan->job->load;
    const char *nodes = plan->hosts[host].name;
    int count = plan->start_apart ? 1 : plan->host_count;

    if (nodes && !plan->start_apart)
        nodes = node_list(plan);
    slurm_add_unsetting(plan, words);
    ADD("srun");
    words_format(load, words, "--nodes=%d", count);
    words_format(load, words, "--ntasks=%d", count);
    if (nodes)
        words_format(load, words, "--nodelist=%s", nodes);
    words_format(load, words, "--job-name=%s", plan->job->name);
    ADD("--ntasks-per-node=1", plan->allocated ? "--whole" : "--exclusive", "--cpu-bind=none",
        "--mpi=none", "--export=ALL", "--input=none", "--kill-on-bad-exit=0", "--wait=0");
    if (plan->job->shrink)
        ADD("--no-kill");
    slurm_add_arguments(plan, &plan->hosts[host], count, words);
    add_agent(plan, words, address, plan->start_apart ? host : -1);
    if (nodes && !plan->start_apart)
        words_format(load, words, "--nodes=%s", nodes);
}

/* One clause for each host, as a single list of hosts does not fix their order. */
static void add_mpirun(const struct plan *plan, struct words *words, const char *address, int first)
{
    struct load *load = &plan->job->load;

    ADD("mpirun", "--bind-to", "none", "--stdin", "none");
    words_add_all(load, words, plan->job->launcher_args.items);
    for (int host = first; host < plan->host_count; host += plan_launch_command_count(plan)) {
        if (host > first)
            ADD(":");
        ADD("-np", "1", "--host", plan->hosts[host].name, "-x", "GDA_KEY");
        add_agent(plan, words, address, host);
    }
}

bool plan_sends_key_in_environment(const struct plan *plan)
{
    return plan->launcher == LAUNCHER_SLURM || plan->launcher == LAUNCHER_MPI;
}

int plan_launch_command_count(const struct plan *plan)
{
    return plan_sends_key_in_environment(plan) && !plan->start_apart ? 1 : plan->host_count;
}

struct words plan_launch_command(const struct plan *plan, int index, const char *address)
{
    struct words words = {0};

    switch (plan->launcher) {
    case LAUNCHER_SSH: add_ssh(plan, &words, address, index); break;
    case LAUNCHER_SLURM: add_srun(plan, &words, address, index); break;
    case LAUNCHER_MPI: add_mpirun(plan, &words, address, index); break;
    default: add_agent(plan, &words, address, index);
    }
    return words;
}
