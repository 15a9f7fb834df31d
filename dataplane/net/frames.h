/* The frame format, and the state that a framer's sending and receiving halves share. */
#pragma once

#include "dataplane/net/framing.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "frames and packets are little-endian");

enum gda_frame_kind {
    GDA_FRAME_PUT = 1,    /* window, offset; `value` bytes follow */
    GDA_FRAME_PACKET,     /* window, offset; 16 bytes follow */
    GDA_FRAME_GET,        /* window, offset, `value` bytes */
    GDA_FRAME_DATA,       /* answers a get; `value` bytes follow */
    GDA_FRAME_SIGNAL,     /* channel, signal, value */
    GDA_FRAME_ACCUMULATE, /* window, offset, value */
    GDA_FRAME_FLUSH,      /* to be acknowledged when all before it has been delivered */
    GDA_FRAME_ACK,
    GDA_FRAME_FENCE,
    GDA_FRAME_CREDIT,  /* `value` more messages may be sent */
    GDA_FRAME_MESSAGE, /* channel; `value` bytes follow */
    GDA_FRAME_FAULT,   /* `offset` is the fault; `value` bytes of its reason follow */
};

struct gda_frame {
    uint16_t kind, window, channel, signal;
    uint64_t offset, value;
};

/* Gets and flushes that may be outstanding. The other end needs no more room than this to reply. */
#define GDA_OUTSTANDING 256U
/* Credits for messages in flight or waiting for a slot, so that none ever blocks the stream. */
#define GDA_CREDITS 32U
#define GDA_BATCH_BYTES 32768U
#define GDA_BATCH_PARTS 64U
#define GDA_IN_BYTES 65536U

/* What goes out in one write, unless the stream takes less. */
struct gda_batch {
    size_t used, staged, total;
    unsigned count, next;
    char *chunk;
    uint64_t ready;    /* the sequence number of the last copy into the chunk */
    uint64_t in_place; /* as in gda_parts_out */
    struct iovec parts[GDA_BATCH_PARTS];
    char bytes[GDA_BATCH_BYTES];
};

struct gda_outstanding {
    struct gda_endpoint *endpoint; /* NULL for a mark */
    struct gda_task task;
};

/* Bytes of a window of this rank. */
struct gda_range {
    struct gda_buffer_ref start;
    uint64_t bytes;
    bool on_gpu, staging; /* as in the window */
};

static inline struct gda_range gda_range_in(const gda_window *window, uint64_t offset,
                                            uint64_t bytes)
{
    return (struct gda_range){{window->base, offset}, bytes, window->on_gpu, window->staging};
}

struct gda_framer {
    struct gda_net *net;
    struct gda_net_peer *peer;
    struct gda_stream_ops *ops;

    unsigned filling; /* the other batch is being written */
    bool fault_sent;
    uint64_t requests_sent, replies_received; /* this end's requests */
    uint64_t requests_received, replies_sent; /* the other end's */

    unsigned credits, owed; /* this end's credits, and those that it has yet to return */
    unsigned first_held, held;

    size_t start, end; /* of what has not been parsed */
    struct gda_range payload;
    uint64_t last_copy; /* the sequence number of the last payload's copy */
    bool stalled, refused;

    struct gda_outstanding outstanding[GDA_OUTSTANDING];
    struct gda_range replies[GDA_OUTSTANDING]; /* one without bytes acknowledges a flush */
    struct gda_message messages[GDA_CREDITS];
    struct gda_batch batches[2];
    char in[GDA_IN_BYTES];
};
