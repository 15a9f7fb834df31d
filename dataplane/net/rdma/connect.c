/* The RDMA paths' handshake: two ranks tell each other of their NICs, connect their queue pairs,
 * and keep them if real bytes pass. A rank connects to itself by the same steps. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "dataplane/base/backoff.h"
#include "dataplane/net/connect/handshake.h"
#include "dataplane/net/rdma/qp.h"

/* For the first bytes, and then for full packets on a route that is known to work. */
#define PROBE_TIME (20 * GDA_SECOND)
#define FULL_PACKET_TIME (4 * GDA_SECOND)
#define SIGNAL_BYTES 64U
#define LARGEST_PACKET 4096U
/* It fits in the frames of any Ethernet. */
#define SAFE_MTU IBV_MTU_1024

/* What one end needs to connect to the other's queue pairs, and to probe them. */
struct numbers {
    uint64_t probe_target;
    uint32_t probe_keys[GDA_MAX_NICS];
    bool has_gpu_queues;
    struct rdma_qp_address qps[GDA_MAX_CHANNELS + 1], raw[GDA_MAX_CHANNELS];
};

/* The handshake is NULL for this rank itself. */
static gda_status swap(struct gda_handshake *handshake, gda_status mine, const void *ours,
                       void *theirs, size_t bytes)
{
    if (handshake)
        return gda_handshake_swap(handshake, mine, ours, theirs, bytes);
    memcpy(theirs, ours, bytes);
    return mine;
}

static bool is_mapped(const struct rdma_peer *peer)
{
    return peer->base->path == GDA_PATH_MAPPED;
}

static gda_status check_ports(const struct rdma_peer *peer)
{
    const struct rdma *rdma = peer->rdma;

    for (unsigned channel = 0; channel < (is_mapped(peer) ? 1 : rdma->boot->channels); channel++) {
        unsigned nic = rdma_nic_of(&rdma->info, channel);
        if (rdma_common_family(&rdma->info.ports[nic],
                               &peer->info->ports[rdma_nic_of(peer->info, channel)]) ==
            RDMA_FAMILIES)
            return gda_fail(GDA_ERR_UNREACHABLE,
                            "%s and the NIC of rank %d have no kind of link and address in common",
                            rdma->nics[nic].name, peer->base->rank);
    }
    return GDA_OK;
}

/* Not counting the stream. On the direct path, the spare ones let the probe test every NIC. */
static unsigned qps_for(const struct rdma_peer *peer)
{
    const struct rdma *rdma = peer->rdma;

    if (is_mapped(peer))
        return peer == rdma->self ? rdma->info.nics : 1;
    return peer->queue_count ? MAX(rdma->info.nics, peer->info->nics) : rdma->boot->channels;
}

/* This rank's own raw queues are connected by direct.c. */
static bool has_queues(const struct rdma_peer *peer)
{
    return peer->queue_count && peer != peer->rdma->self;
}

static bool has_gpu_queues(const struct rdma_peer *peer)
{
    return has_queues(peer) && !peer->queues->qp;
}

/* Full packets go to the stream's slots for sending, which are not in use yet. */
static void write_numbers(const struct rdma_peer *peer, struct numbers *numbers)
{
    numbers->probe_target = (uintptr_t)peer->stream->slots + RDMA_SLOTS * peer->stream->slot_bytes;
    numbers->has_gpu_queues = has_gpu_queues(peer);
    for (const struct rdma_qp *qp = peer->qps; qp <= peer->stream; qp++) {
        numbers->probe_keys[qp->nic] = peer->slot_keys[qp->nic]->rkey;
        numbers->qps[qp - peer->qps] = rdma_qp_address(qp->handle);
    }
    for (unsigned i = 0; has_queues(peer) && i < peer->queue_count; i++)
        numbers->raw[i] = rdma_queue_address(&peer->queues[i]);
}

static gda_status connect_qps(struct rdma_peer *peer, const struct numbers *theirs)
{
    for (struct rdma_qp *qp = peer->qps; qp <= peer->stream; qp++) {
        GDA_TRY(rdma_qp_connect(peer, qp->channel, qp->handle, theirs->qps[qp - peer->qps]));
        gda_net_lock(peer->rdma->net);
        for (unsigned slot = 0; slot < RDMA_SLOTS; slot++)
            rdma_post_recv(qp, slot);
        gda_net_unlock(peer->rdma->net);
    }
    /* Queues on a GPU come last, so that their failure is told from the route's. */
    return has_queues(peer) && !has_gpu_queues(peer) ? rdma_queues_connect(peer, theirs->raw)
                                                     : GDA_OK;
}

/* Zeros, from one line of the channel's signals to another at the peer. So they leave and enter the
 * memory that windows will be in. */
static struct gda_wqe signal_write(const struct rdma_qp *qp)
{
    const struct rdma *rdma = qp->peer->rdma;
    struct gda_key to = rdma_signals_at(qp->peer, qp->channel, qp->route);
    struct gda_key from = rdma->signal_region.local[qp->nic];
    uint32_t endpoint = gda_endpoint_number(rdma->net, qp->peer->base, qp->channel);

    from.address += sizeof(uint64_t) * GDA_NET_SIGNALS * endpoint + SIGNAL_BYTES;
    return (struct gda_wqe){to.address,   from.address,   0, to.strict, from.strict,
                            SIGNAL_BYTES, GDA_MLX5_WRITE, 0};
}

static struct gda_wqe packet_write(const struct rdma_qp *qp, const struct numbers *theirs)
{
    const struct rdma_peer *peer = qp->peer;
    size_t slot_bytes = peer->stream->slot_bytes;

    return (struct gda_wqe){.remote = theirs->probe_target + qp->channel * slot_bytes,
                            .local = (uintptr_t)peer->stream->slots,
                            .remote_key = theirs->probe_keys[qp->their_nic],
                            .local_key = peer->slot_keys[qp->nic]->lkey,
                            .bytes = (uint32_t)MIN(MIN(slot_bytes, LARGEST_PACKET), qp->largest),
                            .opcode = GDA_MLX5_WRITE};
}

static void add_write(struct rdma_qp *qp, struct gda_wqe write)
{
    rdma_set_remote(rdma_add(qp, IBV_WR_RDMA_WRITE, write.local, write.bytes, write.local_key),
                    write.remote, write.remote_key);
}

/* The read shows that the write has arrived. */
static void post_signal_probe(struct rdma_qp *qp, const struct numbers *theirs)
{
    struct gda_wqe write = signal_write(qp);

    (void)theirs;
    write.bytes = qp == qp->peer->stream ? 0 : write.bytes;
    add_write(qp, write);
    if (write.bytes)
        rdma_set_remote(rdma_add_to_scratch(qp, IBV_WR_RDMA_READ, 1), write.remote,
                        write.remote_key);
}

static void post_atomic_probe(struct rdma_qp *qp, const struct numbers *theirs)
{
    struct gda_key to = rdma_signals_at(qp->peer, qp->channel, qp->route);

    (void)theirs;
    if (qp != qp->peer->stream && qp->adds)
        rdma_add_atomic(qp, to.address, to.strict, 0);
}

/* Later queue pairs use no NIC that the first few do not. */
static void post_packet_probe(struct rdma_qp *qp, const struct numbers *theirs)
{
    const struct rdma_peer *peer = qp->peer;

    if (qp != peer->stream && qp->channel < MAX(peer->rdma->info.nics, peer->info->nics))
        add_write(qp, packet_write(qp, theirs));
}
_Static_assert(GDA_MAX_NICS <= RDMA_SLOTS, "each NIC's probe has a slot of its own");

/* Under the engine's lock. GDA_PENDING while a request is in flight. */
static gda_status probe_status(struct rdma_peer *peer, bool late)
{
    gda_status status = GDA_OK;

    rdma_poll(peer->rdma);
    for (struct rdma_qp *qp = peer->qps; qp <= peer->stream; qp++) {
        if (qp->error || (late && qp->done != qp->posted)) {
            rdma_explain(peer, qp->channel, qp->error ? qp->error : IBV_WC_RESP_TIMEOUT_ERR);
            return GDA_ERR_UNREACHABLE;
        }
        status = qp->done == qp->posted ? status : GDA_PENDING;
    }
    return status;
}

/* Queue pairs connect whether or not a packet can pass. */
static gda_status probe(struct rdma_peer *peer, const struct gda_handshake *handshake,
                        void (*post)(struct rdma_qp *, const struct numbers *),
                        const struct numbers *theirs, uint64_t time)
{
    struct rdma *rdma = peer->rdma;
    struct gda_backoff backoff = {gda_deadline(MIN(rdma->timeout / 4, time)), 0};
    gda_status status;

    gda_net_lock(rdma->net);
    for (struct rdma_qp *qp = peer->qps; qp <= peer->stream; qp++)
        post(qp, theirs);
    rdma_post_batch(rdma);
    gda_net_unlock(rdma->net);
    do {
        bool late = !gda_backoff(&backoff);
        if (handshake)
            GDA_TRY(gda_handshake_may_wait(handshake));
        gda_net_lock(rdma->net);
        status = probe_status(peer, late);
        gda_net_unlock(rdma->net);
    } while (status == GDA_PENDING);
    return status;
}

static gda_status agree(struct gda_handshake *handshake, gda_status mine)
{
    return handshake ? gda_handshake_agree(handshake, mine) : mine;
}

/* DevX takes a route in its own words, which the other queue pairs have not tested. There is one of
 * those for each pair of NICs. */
static gda_status probe_gpu_queues(struct rdma_peer *peer, const struct numbers *theirs)
{
    struct rdma *rdma = peer->rdma;
    uint64_t deadline = gda_deadline(MIN(rdma->timeout / 4, FULL_PACKET_TIME));

    for (const struct rdma_qp *qp = peer->qps; qp < peer->stream && qp->channel < peer->queue_count;
         qp++) {
        struct gda_wqe write = signal_write(qp);
        struct gda_wqe wqes[RDMA_PROBE_WQES] = {
            write,
            packet_write(qp, theirs),
            {write.remote, (uintptr_t)rdma->scratch.base, 0, write.remote_key,
             rdma->nics[qp->nic].scratch->lkey, 1, GDA_MLX5_READ, 0},
        };
        GDA_TRY(rdma_gpu_queue_probe(peer, qp->channel, wqes, deadline));
    }
    return GDA_OK;
}

/* Once this rank's have failed, later peers are spared the wait. */
static gda_status try_gpu_queues(struct rdma_peer *peer, struct gda_handshake *handshake,
                                 const struct numbers *theirs)
{
    bool own = has_gpu_queues(peer);

    GDA_TRY(agree(handshake, own ? rdma_queues_connect(peer, theirs->raw) : GDA_OK));
    gda_status status = own ? probe_gpu_queues(peer, theirs) : GDA_OK;
    if (status != GDA_OK)
        __atomic_store_n(&peer->rdma->gpu_queues.failed, true, __ATOMIC_RELAXED);
    return agree(handshake, status);
}

/* If either end cannot make its raw queues, the two use verbs. */
static gda_status make_queues(struct rdma_peer *peer, struct gda_handshake *handshake)
{
    struct rdma *rdma = peer->rdma;

    if (!rdma->queues || is_mapped(peer))
        return GDA_OK;
    gda_status status = agree(handshake, rdma_queues_make(peer));
    if (status == GDA_OK || (handshake && handshake->broken))
        return status;
    rdma_queues_destroy(peer);
    gda_skip_path(rdma->boot, GDA_PATH_DIRECT, "%s", gda_last_error());
    return rdma->boot->options.paths & GDA_PATH_VERBS ? GDA_OK : status;
}

/* How far an attempt has got. */
enum step {
    SMALL_PACKETS,
    FULL_PACKETS,
    GPU_QUEUES,
};

static gda_status attempt(struct rdma_peer *peer, struct gda_handshake *handshake, enum step *step)
{
    struct numbers ours = {0}, theirs;

    *step = SMALL_PACKETS;
    GDA_TRY(make_queues(peer, handshake));
    gda_status status = rdma_qps_make(peer, qps_for(peer));
    if (status == GDA_OK)
        write_numbers(peer, &ours);
    GDA_TRY(swap(handshake, status, &ours, &theirs, sizeof ours));
    /* Connecting narrows a NIC's options to those that both have, so the caller goes second. */
    bool second = handshake && handshake->dials;
    if (!second)
        status = connect_qps(peer, &theirs);
    write_numbers(peer, &ours);
    GDA_TRY(swap(handshake, status, &ours, &theirs, sizeof ours));
    GDA_TRY(agree(handshake, second ? connect_qps(peer, &theirs) : GDA_OK));
    GDA_TRY(agree(handshake, probe(peer, handshake, post_signal_probe, &theirs, PROBE_TIME)));
    *step = FULL_PACKETS;
    GDA_TRY(agree(handshake, probe(peer, handshake, post_packet_probe, &theirs, FULL_PACKET_TIME)));
    *step = GPU_QUEUES;
    return ours.has_gpu_queues || theirs.has_gpu_queues ? try_gpu_queues(peer, handshake, &theirs)
                                                        : GDA_OK;
}

void rdma_disconnect(struct rdma_peer *peer)
{
    rdma_qps_destroy(peer);
    if (peer != peer->rdma->self)
        rdma_queues_destroy(peer);
}

static gda_status connect_with_any_queues(struct rdma_peer *peer, struct gda_handshake *handshake,
                                          enum step *step)
{
    gda_status status = attempt(peer, handshake, step);

    if (status == GDA_OK || *step != GPU_QUEUES || handshake->broken)
        return status;
    gda_note_path(peer->rdma->boot, GDA_PATH_DIRECT,
                  "queues are in host memory, since those on a GPU failed on connecting: %s",
                  gda_last_error());
    rdma_disconnect(peer);
    peer->needs_host_queues = true;
    return attempt(peer, handshake, step);
}

/* Once one route has dropped full packets, later peers are spared the wait. */
static gda_status connect_with_any_mtu(struct rdma_peer *peer, struct gda_handshake *handshake)
{
    struct rdma *rdma = peer->rdma;
    uint8_t ours = __atomic_load_n(&rdma->mtu, __ATOMIC_RELAXED), theirs = 0;
    enum step step;

    GDA_TRY(gda_handshake_swap(handshake, check_ports(peer), &ours, &theirs, sizeof ours));
    peer->mtu = MIN(ours, theirs);
    gda_status status = connect_with_any_queues(peer, handshake, &step);
    if (status == GDA_OK || step != FULL_PACKETS || handshake->broken || peer->mtu <= SAFE_MTU)
        return status;
    rdma_disconnect(peer);
    peer->mtu = SAFE_MTU;
    GDA_TRY(connect_with_any_queues(peer, handshake, &step));
    __atomic_store_n(&rdma->mtu, SAFE_MTU, __ATOMIC_RELAXED);
    gda_note_path(rdma->boot, peer->queue_count ? GDA_PATH_DIRECT : GDA_PATH_VERBS,
                  "it is used with an MTU of 1024, since larger packets do not pass between this "
                  "rank and rank %d (on %s)",
                  peer->base->rank, rdma->boot->peer_info[peer->base->rank].host);
    return GDA_OK;
}

gda_status rdma_connect_self(struct rdma *rdma)
{
    rdma->self->mtu = SAFE_MTU;
    gda_status status = attempt(rdma->self, NULL, &(enum step){0});

    /* Some NICs' atomics are PCIe's, which a switch or a GPU may not complete. */
    if (status == GDA_OK &&
        probe(rdma->self, NULL, post_atomic_probe, NULL, FULL_PACKET_TIME) != GDA_OK) {
        gda_note_path(rdma->boot, GDA_PATH_VERBS, "it does without atomics, since one failed: %s",
                      gda_last_error());
        for (unsigned nic = 0; nic < rdma->info.nics; nic++)
            rdma->info.ports[nic].atomics = false;
        rdma_disconnect(rdma->self);
        status = attempt(rdma->self, NULL, &(enum step){0});
    }
    if (status != GDA_OK)
        rdma_disconnect(rdma->self);
    return status;
}

void rdma_adopt(struct rdma_peer *peer)
{
    struct gda_net *net = peer->rdma->net;

    gda_net_lock(net);
    gda_net_adopt(net, peer->base, peer->rdma,
                  peer->queue_count ? GDA_PATH_DIRECT : GDA_PATH_VERBS);
    for (unsigned channel = 0; channel < peer->base->channels; channel++) {
        peer->qps[channel].endpoint = &peer->base->endpoints[channel];
        peer->base->endpoints[channel].state = &peer->qps[channel];
    }
    peer->connected = true;
    gda_net_unlock(net);
}

/* The next transport has its signals arrive in the host control block. */
static gda_status pass_over(struct rdma_peer *peer, gda_status status)
{
    struct gda_net_peer *base = peer->base;

    rdma_disconnect(peer);
    gda_fail(status, "on connecting: %s", gda_last_error());
    gda_log(peer->rdma->boot, "RDMA does not lead to rank %d: %s", base->rank, gda_last_error());
    gda_skip_path(peer->rdma->boot, GDA_PATH_VERBS, "%s", gda_last_error());
    gda_skip_path(peer->rdma->boot, GDA_PATH_DIRECT, "%s", gda_last_error());
    if (!is_mapped(peer)) {
        base->signals = base->host_signals = NULL;
        base->signals_on_gpu = base->reaches_gpu = false;
    }
    return status;
}

gda_status rdma_connect(void *state, struct gda_handshake *handshake)
{
    struct rdma *rdma = state;
    struct rdma_peer *peer = rdma_peer_open(rdma, handshake->peer);
    struct rdma_info *info = peer->info = malloc(sizeof *info), unused;
    gda_status status = gda_handshake_swap(handshake, info ? GDA_OK : gda_out_of_memory(),
                                           &rdma->info, info ? info : &unused, sizeof *info);

    if (status == GDA_OK && info)
        status = connect_with_any_mtu(peer, handshake);
    if (status != GDA_OK)
        return pass_over(peer, status);
    rdma_adopt(peer);
    for (unsigned channel = 0; channel < (is_mapped(peer) ? 1 : rdma->info.nics); channel++)
        rdma_log_route(peer, channel);
    /* Neither end sends before the other can receive. */
    return gda_handshake_agree(handshake, GDA_OK);
}
