/* NCCL's variables, files and config structs, as gdactl's options. */
#pragma once

#include <gdactl/ctrl.h>

#include "contrib/nccl/report.h"

#define LIST_SIZE 256

/* conf.c: a variable's value from the environment or else nccl.conf, or NULL if unset or empty. */
const char *conf_value(const char *name);
/* Calls `visit` with the name of each variable of NCCL's that is set, and warns of bad lines. */
void conf_visit(void (*visit)(const char *name));

/* interfaces.c: lists by name, with commas, the network interfaces that GDA_INTERFACE or else
 * NCCL_SOCKET_IFNAME allows. The list is empty if neither is set. */
ncclResult_t interfaces_choose(const char *call, char names[static LIST_SIZE]);

/* What a config and the variables come to. Zero and "" leave a setting to gdactl. */
struct comm_settings {
    bool blocking, holds_stream, registers, graphs_register, graphs_mix;
    unsigned paths, channels, blocks, traffic_class, service_level, pkey;
    uint64_t retry_time;
    char interfaces[LIST_SIZE], nics[LIST_SIZE], gid[64], name[64];
};

/* settings.c. The given config may be NULL in both. */
ncclResult_t settings_read(const char *call, const ncclConfig_t *given,
                           struct comm_settings *settings);
ncclResult_t settings_of_collective(const char *call, const ncclCollConfig_t *given,
                                    cudaEvent_t *launch_event);
/* Whether communicators with these settings would connect and launch alike. */
bool settings_alike(const struct comm_settings *one, const struct comm_settings *other);
/* The options point into the settings. */
gda_job_options settings_to_options(const struct comm_settings *settings);
