/* Option structs, which start with their own size so that they can grow, and their limits. */
#pragma once

#include "dataplane/base/error.h"

#define GDA_NETWORK_PATHS (GDA_PATH_DIRECT | GDA_PATH_VERBS | GDA_PATH_TCP)
#define GDA_DEFAULT_PATHS (GDA_PATH_MAPPED | GDA_NETWORK_PATHS)
#define GDA_TREE_RADIX 64U /* the default, and the most */
#define GDA_MAX_TRAFFIC_CLASS 255
#define GDA_MAX_SERVICE_LEVEL 15
#define GDA_MIN_MTU 256
#define GDA_MAX_MTU 4096

/* Copies `theirs`, from a caller of any release. Fields that it lacks become zero. */
gda_status gda_options_copy(void *ours, size_t size, const void *theirs, const char *name);

/* The most teams that are reduced in one step, or 0 for all. */
static inline unsigned gda_radix_of(const gda_comm_options *options)
{
    if (options->reduce_order != GDA_REDUCE_ORDER_TREE)
        return 0;
    return options->reduce_radix ? options->reduce_radix : GDA_TREE_RADIX;
}
