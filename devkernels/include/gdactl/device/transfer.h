/* What sends and receives take, on the host and in a kernel. */
#pragma once

#include <gdactl/device/handles.h>

typedef struct gda_transfer {
    void *data; /* only read by a send */
    size_t count;
    gda_type type;
    int peer;
    bool receive;
} gda_transfer;

#define GDA_MAX_TRANSFERS 4096 /* in one call from the host */

/* Zero is the default of every field. Both ends must give the same. */
typedef struct gda_transfer_options {
    size_t struct_size;
    unsigned blocks;     /* that share each transfer; default: by size, or 1 in a kernel */
    size_t signal_bytes; /* the most between two signals; default: up to 2 MiB */
    uint64_t timeout; /* in ns without progress, which fails the communicator; default: its own */
    bool buffered;    /* a send of up to GDA_BUFFERED_BYTES can end before its receive is posted */
} gda_transfer_options;

#define GDA_BUFFERED_BYTES 65536

/* The rest is private, but for the fields that say otherwise. */

#define GDA_TYPES (GDA_FLOAT8_E5M2_FNUZ + 1)
/* Each type has two bits for the log2 of its size, which spares a call eight comparisons. */
#define GDA_SIZE_BITS                                                                              \
    (1U << 2 * GDA_FLOAT16 | 1U << 2 * GDA_BFLOAT16 | 2U << 2 * GDA_INT32 | 2U << 2 * GDA_UINT32 | \
     2U << 2 * GDA_FLOAT32 | 3U << 2 * GDA_INT64 | 3U << 2 * GDA_UINT64 | 3U << 2 * GDA_FLOAT64)
#define GDA_SIZE_OF(type) (1U << (GDA_SIZE_BITS >> (2 * (unsigned)(type) & 31) & 3))

/* Each pipe has two signals, after those of the collectives' blocks. */
#define GDA_MAX_PIPES 16U
#define GDA_MIN_PIPE_BYTES 1024U
#define GDA_PIPE_HEAD 64U
#define GDA_PIPE_COUNTS 32U /* the bytes of a forwarded pipe's two packets */
#define GDA_PIPE_CELLS 8U
#define GDA_PIPE_STATE_WORDS 4U
/* The longest send by packets, the cell that holds one, and a sender's cells. */
#define GDA_PIPE_PACKET_BYTES 4096U
#define GDA_PIPE_PACKET_CELL (GDA_PIPE_HEAD + 2 * GDA_PIPE_PACKET_BYTES)
#define GDA_PIPE_PACKET_AREA (GDA_PIPE_CELLS * GDA_PIPE_PACKET_CELL)
#define GDA_ZERO_COPY_PIECE (1U << 20)

/* Goes with the first piece, in front of it. Both sides agree on all but the last two. */
struct gda_pipe_header {
    uint64_t count;
    uint32_t type, blocks;
    uint64_t signal_bytes, timeout, buffered;
    uint64_t number;    /* of the transfer in its pipe, from 1 */
    uint64_t zero_copy; /* where the receiver can read the share itself, or 0 */
    uint64_t offer;     /* between teams: the bytes that a host's call could have under way, or 0 */
};

/* How far a transfer has come, in pieces. */
struct gda_cursor {
    uint32_t moved, taken;
};

/* One block's share of one transfer. */
struct gda_pipe {
    struct gda_pipe_header header;
    char *data, *ring;
    uint64_t bytes;
    uint64_t *signals_in, *consumed;
    uint64_t *signals_out; /* NULL outside the team */
    uint64_t *state;       /* this end's transfers so far, `packet_sends` and a sender's `owed` */
    struct gda_cursor cursor;
    uint32_t piece, slots;
    uint32_t at;   /* of the header in the ring */
    uint32_t owed; /* the credits of buffered sends that have ended, and perhaps GDA_RING_TAKEN */
    uint32_t packet_sends; /* before this transfer */
    int32_t peer;
    uint8_t block;
    bool receive;
    bool ends_early, in_cell, by_packets;
};

/* Passed to a kernel by value. A pipe is one block's ring of staging from one rank to another. */
typedef struct gda_dev_pipes {
    gda_dev_comm comm; /* public */
    uint32_t blocks;   /* public: the most that may share a transfer */
    uint32_t usual_blocks;
    uint32_t intra_bytes, inter_bytes; /* of a ring within the team, and between teams */
    uint64_t intra_at, inter_at;       /* in the control words, and in `net_window` */
    uint64_t states_at;                /* in the control words, by rank and block */
    uint32_t share_bits;               /* log2 of the least that is worth a block of its own */
    int32_t lacked_places;             /* added to a place that this team lacks, gives its number */
    gda_dev_window net_window;
} gda_dev_pipes;

/* The blocks that share a transfer: those `asked` for, or else by its size. */
GDA_ANYWHERE unsigned gda_pipe_blocks(const gda_dev_pipes *pipes, unsigned asked, uint64_t bytes)
{
    if (asked)
        return asked;
    uint64_t blocks = bytes >> pipes->share_bits;
    return blocks < 1 ? 1 : blocks < pipes->usual_blocks ? (unsigned)blocks : pipes->usual_blocks;
}

/* Whether a transfer within the team travels as packets. */
GDA_ANYWHERE bool gda_pipe_takes_packets(const gda_dev_pipes *pipes, gda_transfer_options options,
                                         uint64_t bytes)
{
    return options.buffered && bytes <= GDA_PIPE_PACKET_BYTES &&
           gda_pipe_blocks(pipes, options.blocks, bytes) == 1 && !options.signal_bytes &&
           !options.timeout;
}

/* Pieces are counted in 32 bits, and none is under half of signal_bytes or of 1 KiB. */
GDA_ANYWHERE bool gda_transfer_valid(gda_transfer transfer, uint64_t signal_bytes)
{
    uint64_t most = (signal_bytes && signal_bytes < 1024 ? signal_bytes : 1024) << 30;
    unsigned size = GDA_SIZE_OF(transfer.type);

    return (unsigned)transfer.type < GDA_TYPES && transfer.count <= most / size &&
           (!transfer.count || (transfer.data && (uintptr_t)transfer.data % size == 0));
}
