/* Option structs, which start with their own size so that they can grow, and their limits. */
#pragma once

#include "dataplane/base/error.h"

#define GDA_NETWORK_PATHS (GDA_PATH_DIRECT | GDA_PATH_VERBS | GDA_PATH_TCP)
#define GDA_DEFAULT_PATHS (GDA_PATH_MAPPED | GDA_NETWORK_PATHS)
#define GDA_MAX_TRAFFIC_CLASS 255
#define GDA_MAX_SERVICE_LEVEL 15
#define GDA_MIN_MTU 256
#define GDA_MAX_MTU 4096

/* Copies `theirs`, from a caller of any release. Fields that it lacks become zero. */
gda_status gda_options_copy(void *ours, size_t size, const void *theirs, const char *name);
