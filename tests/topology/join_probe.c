/* Runs gda_job_join as if this machine had one GPU, and prints the rank's NICs or the error, then
 * its CPUs. Usage: join-probe BUS_ID|host [LOCAL_RANK|fail] */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <gdactl/ctrl.h>

#include "ctrl/topology/cpus.h"

static const char *bus_id;
static bool refuse;

/* The linker's --wrap dictates these names. */
/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
int __wrap_gda_gpu_count(void);
gda_status __wrap_gda_gpu_query(int gpu, gda_gpu_info *info);
gda_status __wrap_gda_comm_create(const gda_comm_options *options, gda_comm **comm);
gda_status __real_gda_comm_create(const gda_comm_options *options, gda_comm **comm);

int __wrap_gda_gpu_count(void)
{
    return strcmp(bus_id, "host") != 0;
}

gda_status __wrap_gda_gpu_query(int gpu, gda_gpu_info *info)
{
    snprintf(info->bus_id, sizeof(info->bus_id), "%s", bus_id);
    return gpu == 0 ? GDA_OK : GDA_ERR_INVALID;
}

gda_status __wrap_gda_comm_create(const gda_comm_options *options, gda_comm **comm)
{
    gda_comm_options on_host = *options;

    on_host.memory = GDA_MEMORY_HOST;
    return refuse ? gda_fail(GDA_ERR_INVALID, "refused") : __real_gda_comm_create(&on_host, comm);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

int main(int argc, char **argv)
{
    gda_job_options options = {.struct_size = sizeof(options), .size = 1};
    gda_comm *comm = NULL;
    struct topo_cpus cpus;

    if (argc < 2)
        return 2;
    bus_id = argv[1];
    refuse = argc > 2 && strcmp(argv[2], "fail") == 0;
    options.local_rank = argc > 2 ? (int)strtol(argv[2], NULL, 10) : 0;
    bool joined = gda_job_join(&options, &comm) == GDA_OK;
    puts(joined ? gda_comm_nics(comm) : gda_last_error());
    if (sched_getaffinity(0, sizeof(cpus), cpus.set) != 0)
        return 2;
    for (size_t cpu = 0; cpu < TOPO_MAX_CPUS; cpu++)
        if (CPU_ISSET_S(cpu, sizeof(cpus), cpus.set))
            printf("%zu ", cpu);
    putchar('\n');
    return !joined || gda_job_leave(comm) != GDA_OK;
}
