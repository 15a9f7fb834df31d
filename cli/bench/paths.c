/* Which paths the ranks took, and why they passed over better ones. */
#include <string.h>

#include "cli/bench/bench.h"
#include "cli/common/print.h"

void bench_paths_find(const gda_comm *comm, struct bench_device *own)
{
    for (int peer = 0; peer < gda_comm_size(comm); peer++)
        if (peer != gda_comm_rank(comm) || gda_comm_size(comm) == 1)
            own->paths |= gda_comm_path(comm, peer);
    for (unsigned i = 0; i < BENCH_BETTER_PATHS; i++)
        snprintf(own->passed_over[i], sizeof own->passed_over[i], "%s",
                 gda_comm_passed_over(comm, (gda_path)(1U << i)));
}

/* For each allowed path, the reason of the first rank that fell back to a later one. */
static void print_passed_over(const struct bench_run *run)
{
    for (unsigned i = 0, path = 1; i < BENCH_BETTER_PATHS; i++, path *= 2) {
        for (int rank = 0; rank < run->ranks && run->shape.paths & path; rank++) {
            const struct bench_device *device = &run->devices[rank];
            if (device->paths >= 2 * path && *device->passed_over[i]) {
                cli_print_line(stdout, "#  Rank %2d passed over %s: %s", rank, gda_path_name(path),
                               device->passed_over[i]);
                break;
            }
        }
    }
}

void bench_paths_print(const struct bench_run *run)
{
    unsigned taken = 0, channels = run->handle.channels;

    for (int rank = 0; rank < run->ranks; rank++)
        taken |= run->devices[rank].paths;
    fputs("# Path:", stdout);
    for (unsigned path = 1; gda_path_name(path); path *= 2)
        if (taken & path)
            printf(" %s,", gda_path_name(path));
    printf(" %u channel%s to each peer\n", channels, channels > 1 ? "s" : "");
    print_passed_over(run);
}

void bench_paths_warn(const struct bench_run *run)
{
    for (int rank = 0; rank < run->ranks; rank++) {
        const struct bench_device *device = &run->devices[rank];
        const char *why = device->passed_over[__builtin_ctz(GDA_PATH_VERBS)];
        /* Only an RDMA NIC is named with its port. */
        if (device->paths & GDA_PATH_TCP && strchr(device->nics, ':')) {
            cli_warn("rank %d has RDMA NICs (%s), but took tcp%s%s", rank, device->nics,
                     *why ? "; verbs: " : "", why);
            return;
        }
    }
}
