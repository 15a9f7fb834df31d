/* TRANSITIONAL */
#include "dataplane/net/rdma/pinned.c"
