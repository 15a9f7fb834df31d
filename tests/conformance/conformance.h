/* The promises of docs/api.md, on whichever path, channels and NICs the GDA_* variables choose. */
#pragma once

#include "tests/support/ranks.h"

/* Each list ends in an empty entry. */
extern const struct test kernel_tests[], host_tests[], message_tests[], reduction_tests[];

/* ranks_run with several channels, unless GDA_CHANNELS says how many. */
void conformance_run(struct world world);

gda_window *conformance_window(gda_comm *comm, size_t bytes, unsigned flags);

/* A second communicator like the rank's, in which it is connected to those of its own parity. */
gda_comm *conformance_parity_comm(const struct rank *self);

/* Bytes that depend on the seed and on their place, in a window of either kind of memory. */
void conformance_fill(gda_window *window, uint64_t offset, size_t bytes, unsigned seed);
bool conformance_holds(gda_window *window, uint64_t offset, size_t bytes, unsigned seed);
uint64_t conformance_word(gda_window *window, uint64_t offset);
