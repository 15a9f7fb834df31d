/* Set-up that the dataplane's suites share. */
#pragma once

#include "tests/support/ranks.h"

/* Options for a second communicator that borrows the rank's exchange. */
gda_comm_options stage_options(const struct rank *self, gda_exchange *borrowed);

/* A communicator in which a rank is connected to those of its own parity. */
gda_comm *stage_parity_comm(const struct rank *self);

char *stage_window(struct rank *self, size_t bytes);

/* One reduce-scatter of seeded inputs. */
struct scatter {
    gda_type type;
    int op;
    uint64_t count, seed;
    char *send, *recv; /* recv is NULL for in place */
};

/* Makes it, and checks its output. */
void stage_scatter(struct rank *self, const struct scatter *call);

/* Bytes of a slice that go as packets, with every packet in use, and that are read. */
uint64_t stage_packet_bytes(const struct rank *self);
/* Keeps two-shots by packets to twice the bytes of a one-shot, which the next size is above. */
void stage_limit_packets(const struct rank *self);
uint64_t stage_read_bytes(const struct rank *self);
