/* Checks the host's sends and receives, and launches them. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "dataplane/collectives/collectives.h"

/* Above this size, the eager path's one-warp copy loses the time that it saves. */
#define EAGER_BYTES 16384U

/* Says where the receiver can read a send's data in place, if it can. */
static void offer_zero_copy(const struct gda_collectives *state, const struct gda_mapping *mapping,
                            struct gda_listed *listed)
{
    const struct gda_net_peer *peer = gda_peer_of(state->net, listed->peer);

    if (listed->receive)
        return;
    listed->member = (uint8_t)(state->boot->local_ranks + peer->local_index - state->boot->team);
    if (peer == state->net->own_peer)
        listed->zero_copy.offset = (uintptr_t)listed->data;
    else if (mapping->host_views)
        listed->zero_copy.offset = mapping->host_views[listed->member] + mapping->pointers.offset;
    else
        listed->zero_copy = mapping->pointers; /* a graph's, which its kernel checks */
}

static bool is_long(const gda_dev_pipes *pipes, const struct gda_listed *listed)
{
    return listed->count * GDA_SIZE_OF(listed->type) > 2 * (uint64_t)pipes->inter_bytes;
}

/* Gives a transfer between teams its own data as its room, if the network reaches that. */
static void offer_room(const struct gda_collectives *state, struct gda_listed *listed)
{
    uint64_t bytes = listed->count * GDA_SIZE_OF(listed->type);
    uint64_t address =
        is_long(&state->pipes, listed)
            ? gda_net_address(state, listed->data, bytes, &listed->peer, listed->receive)
            : 0;

    listed->room = (struct gda_room){address, address ? GDA_ROOM_SLOTS * GDA_ZERO_COPY_PIECE : 0,
                                     address != 0};
}

static gda_status check(struct gda_collectives *state, gda_transfer transfer,
                        const gda_transfer_options *options, struct gda_listed *listed)
{
    struct gda_mapping mapping = {0};

    if (transfer.peer < 0 || transfer.peer >= state->boot->size)
        return gda_fail(GDA_ERR_INVALID, "the peer is %d, and there are %d ranks", transfer.peer,
                        state->boot->size);
    bool forwarded = state->boot->forwards && !gda_is_peer(state->boot, transfer.peer);
    if (!forwarded)
        GDA_TRY(gda_net_connect(state->rma->net, &transfer.peer, 1));
    GDA_TRY(gda_check_type(transfer.type));
    if (transfer.count && transfer.count <= SIZE_MAX / 8)
        GDA_TRY(gda_check_buffer(state, "data", transfer.data,
                                 transfer.count * GDA_SIZE_OF(transfer.type), transfer.type,
                                 &mapping));
    if (!gda_transfer_valid(transfer, options->signal_bytes))
        return gda_fail(GDA_ERR_INVALID, "%zu elements are too many for one transfer",
                        transfer.count);
    *listed = (struct gda_listed){transfer.data, transfer.count, .peer = transfer.peer,
                                  .type = transfer.type & 0x7f, .receive = transfer.receive};
    if (gda_peer_path(gda_peer_of(state->net, transfer.peer)) == GDA_PATH_MAPPED) {
        offer_zero_copy(state, &mapping, listed);
        return GDA_OK;
    }
    listed->member = GDA_REMOTE;
    if (!forwarded && !options->signal_bytes)
        offer_room(state, listed);
    return GDA_OK;
}

static int by_address(const void *left, const void *right)
{
    const struct gda_listed *a = left, *b = right;
    return ((uintptr_t)a->data > (uintptr_t)b->data) - ((uintptr_t)a->data < (uintptr_t)b->data);
}

/* Transfers run at once, so only sends may share bytes. */
static gda_status check_overlap(struct gda_listed *given, size_t count)
{
    uintptr_t used = 0, written = 0; /* up to here, by the transfers so far */

    qsort(given, count, sizeof *given, by_address);
    for (const struct gda_listed *one = given; one < given + count; one++) {
        uintptr_t start = (uintptr_t)one->data, end = start + one->count * GDA_SIZE_OF(one->type);
        if (!one->count)
            continue;
        if (start < (one->receive ? used : written))
            return gda_fail(GDA_ERR_INVALID,
                            "recv: its buffer overlaps another of the same call, at %p", one->data);
        used = MAX(end, used);
        written = one->receive ? end : written;
    }
    return GDA_OK;
}

/* Sends come first. */
static int pipe_of(const struct gda_listed *listed)
{
    return listed->receive * GDA_MAX_RANKS + listed->peer;
}

/* Until they are linked, `next` holds the caller's order, which a pipe's transfers keep. */
static int by_pipe(const void *left, const void *right)
{
    const struct gda_listed *a = left, *b = right;
    return pipe_of(a) != pipe_of(b) ? pipe_of(a) - pipe_of(b) : a->next - b->next;
}

/* Links a work queue for each peer and direction. Lists the heads first, and returns how many. */
static uint32_t link_work_queues(struct gda_listed *given, size_t count, struct gda_listed *list)
{
    uint16_t queues = 0, first = 0, place = 0;

    qsort(given, count, sizeof *given, by_pipe);
    for (size_t i = 0; i < count; i++)
        queues += !i || pipe_of(given + i) != pipe_of(given + i - 1);
    uint16_t later = queues;
    for (size_t i = 0; i < count; i++) {
        if (!i || pipe_of(given + i) != pipe_of(given + i - 1))
            place = first++;
        else
            place = list[place].next = later++;
        list[place] = given[i];
        list[place].next = 0;
    }
    return queues;
}

/* A forwarder's NIC reaches only the rings. */
static bool wants_staging(const struct gda_collectives *state,
                          const struct gda_send_recv_call *call, const struct gda_listed *listed)
{
    return listed->member == GDA_REMOTE && !listed->room.in_place && !call->options.signal_bytes &&
           is_long(&call->pipes, listed) && gda_is_peer(state->boot, listed->peer);
}

/* Divides the staging of long transfers among the work queues that have any. */
static void share_staging(const struct gda_collectives *state, struct gda_send_recv_call *call,
                          struct gda_listed *list)
{
    uint32_t sharers = 0, bytes = 0;

    call->room_bytes = state->limits.room_bytes;
    for (int round = 0; round < 2 && (!round || sharers); round++) {
        bytes = round ? call->room_bytes / sharers / 1024 * 1024 : 0;
        sharers = 0;
        for (struct gda_listed *first = list; first < list + call->queues; first++) {
            uint64_t address = GDA_ADDRESS(call->pipes.net_window.number,
                                           state->rooms_at + (uint64_t)sharers * bytes);
            bool shares = false;
            for (struct gda_listed *one = first; one; one = one->next ? list + one->next : NULL) {
                if (wants_staging(state, call, one)) {
                    one->room = (struct gda_room){address, bytes, false};
                    shares = true;
                }
            }
            sharers += shares;
        }
    }
}

/* The list goes through kernels' arguments, so that a graph holds its own copy. */
static gda_status write_list(struct gda_collectives *state, struct gda_launch *launch,
                             const struct gda_listed *list, void *stream)
{
    struct gda_send_recv_call *call = &launch->args.transfers;
    uint32_t count = call->count;

    for (call->listed = 0; call->listed < count; call->listed += call->count) {
        call->count = MIN(count - call->listed, GDA_LAUNCH_TRANSFERS);
        memcpy(call->transfers, list + call->listed, call->count * sizeof *list);
        GDA_TRY(gda_launch_in_order(state, launch->kernel, 1, launch->lanes, call, stream));
    }
    call->count = 0;
    return GDA_OK;
}

/* Chooses the kernel, its path and its grid for a linked list. */
static void size_call(struct gda_collectives *state, struct gda_launch *launch,
                      const struct gda_listed *list)
{
    struct gda_send_recv_call *call = &launch->args.transfers;
    uint64_t eager = MIN(call->pipes.intra_bytes / 2 / 256 * 256, EAGER_BYTES);
    bool packets = true;

    launch->blocks = 0;
    call->sends = 0;
    /* A warp sees the progress of its own transfer only, and a timeout is to count them all. */
    call->eager = call->queues == call->count && call->count <= GDA_LAUNCH_TRANSFERS &&
                  !call->options.signal_bytes && !call->options.timeout;
    for (const struct gda_listed *one = list; one < list + call->count; one++) {
        uint64_t bytes = one->count * GDA_SIZE_OF(one->type);
        unsigned blocks = gda_pipe_blocks(&call->pipes, call->options.blocks, bytes);
        launch->blocks = MAX(blocks, launch->blocks);
        packets &= gda_pipe_takes_packets(&call->pipes, call->options, bytes);
        call->sends += !one->receive;
        call->eager &=
            bytes <= blocks * eager && gda_peer_of(state->net, one->peer)->path == GDA_PATH_MAPPED;
        gda_note_transfer(state, one);
    }
    packets &= call->eager;
    launch->kernel = packets ? GDA_KERNEL_SEND_RECV_PACKETS : GDA_KERNEL_SEND_RECV;
    /* Each transfer gets a warp, which has at most 64 lanes. */
    launch->lanes = packets ? MIN(64 * call->count, state->limits.lanes) : state->limits.lanes;
}

/* `given` has room for the list, and twice if that is a long one. */
static gda_status plan_list(struct gda_collectives *state, struct gda_launch *launch,
                            const gda_transfer *transfers, struct gda_listed *given,
                            enum gda_overlap overlap, void *stream)
{
    struct gda_send_recv_call *call = &launch->args.transfers;
    struct gda_listed *kept = (void *)(state->rma->handle.control + state->list_at);
    bool long_list = call->count > GDA_LAUNCH_TRANSFERS;
    struct gda_listed *list = long_list ? given + call->count : call->transfers;

    for (uint32_t i = 0; i < call->count; i++) {
        gda_status status = check(state, transfers[i], &call->options, given + i);
        if (status != GDA_OK)
            return gda_fail(status, "%s: %s", transfers[i].receive ? "recv" : "send",
                            gda_last_error());
        given[i].next = (uint16_t)i;
    }
    if (overlap == GDA_OVERLAP_REFUSED)
        GDA_TRY(check_overlap(given, call->count));
    call->activity = state->large.common.activity;
    call->list = long_list ? kept : NULL;
    call->overflow = (struct gda_work_queue *)(kept + GDA_MAX_TRANSFERS);
    call->queues = link_work_queues(given, call->count, list);
    if (state->boot->teams > 1)
        share_staging(state, call, list);
    size_call(state, launch, list);
    call->budget = (struct gda_budget){0};
    if (long_list)
        GDA_TRY(write_list(state, launch, list, stream));
    call->budget = gda_budget_of(state, launch->blocks);
    return GDA_OK;
}

gda_status gda_collectives_pipes(const struct gda_collectives *state, gda_dev_pipes *pipes)
{
    if (!state->pipes.blocks)
        return GDA_FAIL(GDA_ERR_UNSUPPORTED, "%d ranks are too many to stage sends for",
                        state->boot->size);
    *pipes = state->pipes;
    pipes->comm = state->rma->handle;
    return GDA_OK;
}

gda_status gda_transfers_plan(struct gda_collectives *state, const gda_transfer *transfers,
                              size_t count, const gda_transfer_options *options,
                              enum gda_overlap overlap, void *stream, struct gda_launch *launch)
{
    struct gda_send_recv_call *call = &launch->args.transfers;

    if (!state || (count && !transfers))
        return GDA_FAIL(GDA_ERR_INVALID, "cannot send or receive: comm or transfers is NULL");
    if (count > GDA_MAX_TRANSFERS)
        return GDA_FAIL(GDA_ERR_INVALID, "a call takes %d sends and receives, not %zu",
                        GDA_MAX_TRANSFERS, count);
    GDA_TRY(gda_control_check_resumed(state->control));
    call->options = (gda_transfer_options){0};
    if (options)
        GDA_TRY(gda_options_copy(&call->options, sizeof call->options, options,
                                 "gda_transfer_options"));
    GDA_TRY(gda_collectives_pipes(state, &call->pipes));
    if (call->options.blocks > call->pipes.blocks)
        return GDA_FAIL(GDA_ERR_INVALID, "%u blocks were asked for, and %u can share a transfer",
                        call->options.blocks, call->pipes.blocks);
    launch->blocks = 0;
    if (!count)
        return GDA_OK;

    struct gda_listed few[GDA_LAUNCH_TRANSFERS];
    struct gda_listed *given =
        count > GDA_LAUNCH_TRANSFERS ? calloc(2 * count, sizeof *given) : few;
    if (!given)
        return gda_out_of_memory();
    call->count = (uint32_t)count;
    gda_status status = plan_list(state, launch, transfers, given, overlap, stream);
    if (given != few)
        free(given);
    return status;
}
