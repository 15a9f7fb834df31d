/*
 * Sends and receives inside a kernel, between any buffers in the communicator's kind of memory.
 * The handle comes from gda_comm_pipes, and docs/collectives.md has the rest.
 *
 * A transfer is shared by options->blocks groups, which each make the same call with their own
 * `block`, counted from 0. Groups past those return at once. Transfers through one block of one
 * pair of ranks must not overlap in time, whether they come from a kernel or from the host.
 * GDA_ERR_INVALID and GDA_ERR_UNREACHABLE harm nothing, and other errors are the communicator's.
 */
#ifndef GDACTL_PIPES_H
#define GDACTL_PIPES_H

#include <gdactl/device.h>
#include <gdactl/device/transfer.h>

#define GDA_GROUP_TRANSFERS 64

GDA_DEVICE gda_transfer gda_sending(const void *data, size_t count, gda_type type, int peer);
GDA_DEVICE gda_transfer gda_receiving(void *data, size_t count, gda_type type, int peer);

/* Returns when the group's share has been received, here or at the peer. `options` may be NULL. */
GDA_DEVICE gda_status gda_pipe_transfer(gda_group group, const gda_dev_pipes *pipes, unsigned block,
                                        gda_transfer transfer, const gda_transfer_options *options);

/* Up to GDA_GROUP_TRANSFERS at once, so that they cannot deadlock on their order. Only sends may
 * overlap, which is not checked. */
GDA_DEVICE gda_status gda_pipe_group(gda_group group, const gda_dev_pipes *pipes, unsigned block,
                                     const gda_transfer *transfers, unsigned count,
                                     const gda_transfer_options *options);

#include <gdactl/device/pipe_calls.h>

#endif
