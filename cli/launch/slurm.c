/* Reads Slurm's allocation, and asks for its GPUs. Slurm counts them by task, and a job's one task
 * on each node, its agent, must get those of all the node's ranks. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "cli/launch/plan.h"
#include "ctrl/files/hostlist.h"
#include "ctrl/files/text.h"

#define PER_TASK "--gpus-per-task"

/* The next node's count in a list such as "8(x2),4", or 0 after its end. */
static int next_task_count(const char **list, uint64_t *count, uint64_t *repeats)
{
    if (!*repeats) {
        if (!text_number(list, 10, USHRT_MAX, count))
            return 0;
        *repeats = 1;
        *list += strspn(*list, "(x");
        text_number(list, 10, LIMIT_HOSTS, repeats);
        *list += strspn(*list, "),");
    }
    --*repeats;
    return (int)*count;
}

void slurm_read_allocation(struct plan *plan)
{
    struct load *load = &plan->job->load;
    const char *list = getenv("SLURM_JOB_NODELIST"), *tasks = getenv("SLURM_TASKS_PER_NODE");
    struct hostlist nodes = {0};
    uint64_t count = 0, repeats = 0;

    plan->allocated = list && *list;
    if (!plan->allocated || plan->job->launcher == LAUNCHER_LOCAL)
        return;
    hostlist_expand(load, NOWHERE, list, &nodes);
    for (size_t i = 0; i < nodes.count; i++)
        hosts_add(load, nodes.names[i], tasks ? next_task_count(&tasks, &count, &repeats) : 0,
                  &plan->allocation);
}

static int tasks_on(const struct plan *plan, const char *name)
{
    const struct job_host *node = lookup_get(&plan->allocation.by_name, name);

    return node ? node->slots : 0;
}

void slurm_take_hosts(struct plan *plan)
{
    struct job_file *job = plan->job;
    size_t tasks = 0;

    for (size_t i = 0; i < plan->allocation.count; i++)
        tasks += (size_t)plan->allocation.each[i]->slots;
    /* An even spread could put more ranks on a node than it has GPUs. */
    bool by_task = getenv("SLURM_GPUS_PER_TASK") && tasks && tasks == (size_t)job->ranks &&
                   !job->ranks_per_host;
    for (size_t i = 0; i < plan->allocation.count; i++) {
        const struct job_host *node = plan->allocation.each[i];
        hosts_add(&job->load, node->name, by_task ? node->slots : SLOTS_UNSTATED, &job->hosts);
    }
}

void slurm_add_unsetting(const struct plan *plan, struct words *words)
{
    static const char *const by_task[] = {"SLURM_GPUS_PER_TASK",  "SLURM_TRES_PER_TASK",
                                          "SLURM_NTASKS_PER_GPU", "SLURM_NTASKS_PER_TRES",
                                          "SLURM_GPU_BIND",       "SLURM_TRES_BIND"};
    struct load *load = &plan->job->load;

    for (size_t i = 0; i < sizeof by_task / sizeof *by_task; i++) {
        if (!getenv(by_task[i]))
            continue;
        if (!words->count)
            words_add(load, words, "env");
        words_add_all(load, words, (const char *[]){"-u", by_task[i], NULL});
    }
}

/* The number in "2" or "a100:2", or 0. `type` gets the length of what comes before it. */
static uint64_t gpu_count(const char *gpus, int *type)
{
    const char *colon = strrchr(gpus, ':');
    uint64_t count = 0;

    *type = colon ? (int)(colon + 1 - gpus) : 0;
    return text_whole_number(gpus + *type, 10, USHRT_MAX, &count) ? count : 0;
}

/* How many of the words ask for one GPU for each task: 1, 2 or none. */
static int one_gpu_per_task(const char *const *words, const char **gpus)
{
    bool attached = text_starts(words[0], PER_TASK "=");
    int type;

    if (!attached && strcmp(words[0], PER_TASK) != 0)
        return 0;
    const char *value = attached ? words[0] + strlen(PER_TASK "=") : words[1];
    if (!value || gpu_count(value, &type) != 1)
        return 0;
    *gpus = value;
    return attached ? 1 : 2;
}

void slurm_add_arguments(const struct plan *plan, const struct plan_host *hosts, int count,
                         struct words *words)
{
    struct load *load = &plan->job->load;
    const char *allocated = plan->allocated ? getenv("SLURM_GPUS_PER_TASK") : NULL, *asked = NULL;
    bool chosen = false;
    int most_ranks = 0, type;
    uint64_t tasks = 0;

    for (const char *const *word = plan->job->launcher_args.items; word && *word;) {
        int taken = one_gpu_per_task(word, &asked);
        word += taken;
        if (taken)
            continue;
        chosen |= text_starts(*word, "--gpus") || text_starts(*word, "--gres=") ||
                  strcmp(*word, "--gres") == 0 || text_starts(*word, "-G");
        words_add(load, words, *word++);
    }
    for (int i = 0; i < count; i++) {
        most_ranks = MAX(most_ranks, hosts[i].count);
        tasks += hosts[i].name ? (uint64_t)tasks_on(plan, hosts[i].name) : 0;
    }
    /* A step that names no GPUs would inherit the allocation's count for each task. */
    uint64_t total = allocated && !chosen ? tasks * gpu_count(allocated, &type) : 0;
    if (total)
        words_format(load, words, "--gpus=%.*s%llu", type, allocated, (unsigned long long)total);
    else if (asked && gpu_count(asked, &type))
        words_format(load, words, "--gpus-per-node=%.*s%d", type, asked, most_ranks);
}
