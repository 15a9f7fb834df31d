/*
 * Sends and receives inside a kernel, between any buffers in the communicator's kind of memory.
 * The handle comes from gda_comm_pipes, and docs/collectives.md has an example.
 *
 * options->blocks groups share a transfer. Each makes the same call with its own `block`, counted
 * from 0, and further groups return at once. Two ranks must use one `block` for one transfer at a
 * time, whether from a kernel or from the host. GDA_ERR_INVALID and GDA_ERR_UNREACHABLE fail only
 * the call. Other errors fail the communicator.
 */
#ifndef GDACTL_PIPES_H
#define GDACTL_PIPES_H

#include <gdactl/device.h>
#include <gdactl/device/transfer.h>

#define GDA_GROUP_TRANSFERS 64

/* Describes a send or a receive of `count` elements. Returns it, for gda_pipe_transfer. */
GDA_DEVICE gda_transfer gda_sending(const void *data, size_t count, gda_type type, int peer);
GDA_DEVICE gda_transfer gda_receiving(void *data, size_t count, gda_type type, int peer);

/* Runs one send or receive inside a kernel. It ends when this group's share has been received,
 * here or at the peer, or has been buffered. `transfer` is from gda_sending or gda_receiving.
 * `options` may be NULL. */
GDA_DEVICE gda_status gda_pipe_transfer(gda_group group, const gda_dev_pipes *pipes, unsigned block,
                                        gda_transfer transfer, const gda_transfer_options *options);

/* Runs several sends and receives together inside a kernel. Their order cannot deadlock. `count` is
 * at most GDA_GROUP_TRANSFERS. Only the buffers of sends may overlap, and that is not checked. */
GDA_DEVICE gda_status gda_pipe_group(gda_group group, const gda_dev_pipes *pipes, unsigned block,
                                     const gda_transfer *transfers, unsigned count,
                                     const gda_transfer_options *options);

#include <gdactl/device/rma/pipe_calls.h>

#endif
