/* TRANSITIONAL */
#include "dataplane/memory/ipc.h"
