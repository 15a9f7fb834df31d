/* What sends and receives take, on the host and in a kernel. */
#ifndef GDACTL_DEVICE_TRANSFER_H
#define GDACTL_DEVICE_TRANSFER_H

#include <gdactl/device/handles.h>

typedef struct gda_transfer {
    void *data; /* only read by a send */
    size_t count;
    gda_type type;
    int peer;
    bool receive;
} gda_transfer;

/* Zero is the default of every field. Both ends must give the same. */
typedef struct gda_transfer_options {
    size_t struct_size;
    unsigned blocks;     /* that share each transfer; default: by size, or 1 in a kernel */
    size_t signal_bytes; /* the most between two signals; default: half a block's staging */
    uint64_t timeout; /* in ns without progress, which fails the communicator; default: its own */
} gda_transfer_options;

/* A rank as this one sees it. Private. */
struct gda_route {
    int32_t team;
    int32_t member; /* in this rank's team, or -1 */
    int32_t holder; /* the member of this rank's team that reduces and receives its slice */
    int32_t slot;   /* where, if it is of another team */
};

/* Passed to a kernel by value. A pipe is one block's ring of staging from one rank to another. */
typedef struct gda_dev_pipes {
    gda_dev_comm comm;              /* public */
    uint32_t blocks;                /* public: the most that may share a transfer */
    uint32_t near_bytes, far_bytes; /* of a ring within the team, and between teams */
    uint64_t near_at, far_at;       /* in the control words, and in `far` */
    const struct gda_route *routes; /* by rank */
    gda_dev_window far;
} gda_dev_pipes;

#endif
