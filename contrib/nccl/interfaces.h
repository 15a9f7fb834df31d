/* Which network interfaces a job may listen on. */
#ifndef NCCL_INTERFACES_H
#define NCCL_INTERFACES_H

#include "contrib/nccl/report.h"

#define INTERFACES_SIZE 256

/* Lists by name, with commas, those that GDA_INTERFACE or else NCCL_SOCKET_IFNAME allows. The list
 * is empty if neither is set. */
ncclResult_t interfaces_choose(const char *call, char names[static INTERFACES_SIZE]);

#endif
