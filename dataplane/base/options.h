/* Option structs that start with their own size, so that they can grow. */
#ifndef DATAPLANE_BASE_OPTIONS_H
#define DATAPLANE_BASE_OPTIONS_H

#include "dataplane/base/error.h"

/* Copies `theirs`, from a caller of any release. Fields that it lacks become zero. */
gda_status gda_options_copy(void *ours, size_t size, const void *theirs, const char *name);

#endif
