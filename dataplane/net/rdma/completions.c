/* Takes completions, and makes a failed one of either path the communicator's error. */
#include "dataplane/net/rdma/rdma.h"

#define AT_ONCE 32

/* An error stops its queue pair, and all else on it then fails as "flushed". */
void rdma_lane_fail(struct rdma_lane *lane, enum ibv_wc_status error)
{
    struct rdma *rdma = lane->peer->rdma;

    if (!lane->error || lane->error == IBV_WC_WR_FLUSH_ERR)
        lane->error = error;
    if (!rdma->failed || rdma->failed->error == IBV_WC_WR_FLUSH_ERR)
        rdma->failed = lane;
}

void rdma_report_flushes(struct rdma_lane *lane)
{
    for (; lane->flush_count && lane->flushes[lane->first_flush].after <= lane->done;
         lane->flush_count--) {
        gda_track_finish(lane->track, &lane->flushes[lane->first_flush].task);
        lane->first_flush = (lane->first_flush + 1) % RDMA_FLUSHES;
    }
}

static void take(struct rdma *rdma, const struct ibv_wc *completion)
{
    struct rdma_lane *lane = &rdma->lanes[(completion->wr_id & ~RDMA_RECEIVED) >> 32];

    if (!lane->pair) /* it did not answer at start-up */
        return;
    if (completion->status != IBV_WC_SUCCESS) {
        rdma_lane_fail(lane, completion->status);
    } else if (completion->wr_id & RDMA_RECEIVED) {
        lane->lengths[lane->arrived++ % RDMA_SLOTS] = completion->byte_len;
        rdma_list(lane);
    } else {
        lane->done += (uint32_t)(completion->wr_id - lane->done);
        rdma_report_flushes(lane);
    }
}

bool rdma_poll(struct rdma *rdma)
{
    struct ibv_wc completions[AT_ONCE];
    bool busy = false;

    for (unsigned nic = 0; rdma->lanes && nic < rdma->card.nics; nic++) {
        int count = ibv_poll_cq(rdma->nics[nic].completions, AT_ONCE, completions);
        if (count < 0)
            gda_engine_fail(
                rdma->engine, NULL,
                GDA_FAIL(GDA_ERR_SYSTEM, "%s has failed; see dmesg", rdma->nics[nic].name));
        for (int i = 0; i < count; i++)
            take(rdma, &completions[i]);
        busy |= count > 0;
    }
    return busy;
}

static void fail(struct rdma *rdma, struct rdma_peer *peer, unsigned channel,
                 enum ibv_wc_status error)
{
    struct gda_link *link = peer->link;

    if (link->path == GDA_PATH_DIRECT)
        gda_count(&rdma_queues_of(peer)[channel].errors, 1);
    else if (channel < link->channels)
        gda_count(&link->tracks[channel].counters.errors, 1);
    gda_engine_fail(rdma->engine, link, rdma_explain(peer, channel, error));
}

bool rdma_progress(void *state, bool receive)
{
    struct rdma *rdma = state;
    unsigned channels = rdma->comm->handle.channels;
    size_t track = 0;
    bool busy = rdma_direct_ring(rdma);

    if (receive)
        busy |= rdma_poll(rdma);
    busy |= rdma_serve(rdma, receive);
    enum ibv_wc_status error = receive ? rdma_direct_watch(rdma, &track) : IBV_WC_SUCCESS;
    if (!error && !rdma->failed)
        return busy;

    /* A peer that failed first has said why before it left, and that says more. */
    while (rdma_poll(rdma) && !gda_comm_fault(rdma->comm))
        rdma_serve(rdma, true);
    rdma_serve(rdma, true);
    if (gda_comm_fault(rdma->comm))
        return true;

    const struct rdma_lane *lane = rdma->failed;
    if (error)
        fail(rdma, &rdma->peers[track / channels], track % channels, error);
    else
        fail(rdma, lane->peer,
             lane == lane->peer->stream ? 0 : (unsigned)(lane - lane->peer->lanes), lane->error);
    return true;
}

bool rdma_tell(void *state, uint64_t fault, const char *note)
{
    struct rdma *rdma = state;
    bool told = true;

    rdma_poll(rdma);
    for (int i = 0; i < rdma->comm->handle.connected; i++) {
        const struct rdma_lane *stream = rdma->peers[i].stream;
        if (stream && stream->wire && !stream->error && stream->peer != rdma_self(rdma))
            told &= gda_wire_tell(stream->wire, fault, note) && stream->done == stream->posted;
    }
    return told;
}
