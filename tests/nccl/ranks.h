/* What ranks.c and failures.c share. */
#pragma once

#include "tests/nccl/rig.h"

#define INTS(count) count, ncclInt32
#define ON(rig) (rig)->comm, (rig)->stream

void reduce_each_way(struct rig *rig, size_t count);

void a_failed_call_holds_until_revoked(void);
void peer_aborts(void);
void watchdog(void);
void disagreement(void);
