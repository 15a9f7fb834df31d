/* Peers behind RDMA NICs: a queue pair on each NIC, on which the end that made a request reads and
 * writes. The NICs, keys and routes are the verbs path's. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "dataplane/agent/agent.h"
#include "dataplane/net/rdma/qp.h"

#define QUEUE_DEPTH (AGENT_DEPTH * (AGENT_NIC_SPANS + 1))
#define LARGEST_PACKET 4096U
#define PROBE_POLL (20 * GDA_MICROSECOND)

/* What the ends swap. The peer may read the zeros through each NIC. */
struct agent_nics_info {
    struct rdma_info info;
    struct rdma_qp_address addresses[GDA_MAX_NICS];
    uint64_t zeros;
    uint32_t zeros_keys[GDA_MAX_NICS];
};

struct agent_queues {
    struct agent_nics_info theirs;
    enum ibv_mtu mtu;
    struct gda_block
        zeros; /* a packet for the peer to read, and one for each channel to read into */
    struct agent_queue {
        struct ibv_cq *completions;
        struct ibv_qp *handle;
        struct ibv_mr *zeros;
    } each[GDA_MAX_NICS];
};

static gda_status name_all_nics(gda_agent *agent)
{
    char names[GDA_MAX_NICS * RDMA_NAME] = "";

    GDA_TRY(rdma_load_verbs());
    struct ibv_device **all = (verbs.ibv_get_device_list)(NULL);
    for (size_t i = 0, used = 0; all && all[i] && used < sizeof names; i++)
        used += (size_t)snprintf(names + used, sizeof names - used, "%s%s", i ? "," : "",
                                 verbs.ibv_get_device_name(all[i]));
    if (all)
        verbs.ibv_free_device_list(all);
    agent->boot.options.nics = *names ? strdup(names) : NULL;
    return GDA_OK;
}

/* Only a bad setting is an error. Any other failure rules the path out. */
gda_status agent_nics_open(gda_agent *agent)
{
    struct rdma_gid_filter filter;

    if (!(agent->boot.options.paths & GDA_PATH_VERBS))
        return GDA_OK;
    GDA_TRY(rdma_gid_parse(agent->boot.options.gid, &filter));
    struct rdma *nics = agent->nics = calloc(1, sizeof *nics);
    if (!nics)
        return gda_out_of_memory();
    nics->boot = &agent->boot;
    nics->device = &agent->device;
    nics->timeout = agent->boot.timeout;
    nics->retry_budget = INT64_MAX;
    gda_status status = agent->boot.options.nics ? GDA_OK : name_all_nics(agent);
    if (status == GDA_OK)
        status = rdma_nics_open(nics, &filter);
    if (status != GDA_OK) {
        gda_skip_path(&agent->boot, GDA_PATH_VERBS, "'%s': %s", agent->name, gda_last_error());
        agent_nics_close(agent);
    }
    return status == GDA_ERR_INVALID ? status : GDA_OK;
}

void agent_nics_close(gda_agent *agent)
{
    if (agent->nics)
        rdma_nics_close(agent->nics);
    free(agent->nics);
    agent->nics = NULL;
}

/* Memory that the NICs refuse is left without keys, and takes a socket. */
gda_status agent_nics_register(gda_agent *agent, struct agent_region *region)
{
    struct agent_record *record = &region->record;

    if (!agent->nics)
        return GDA_OK;
    region->with_nics = calloc(1, sizeof *region->with_nics);
    if (!region->with_nics)
        return gda_out_of_memory();
    region->with_nics->denied = (record->access & GDA_PEERS_READ ? 0 : IBV_ACCESS_REMOTE_READ) |
                                (record->access & GDA_PEERS_WRITE ? 0 : IBV_ACCESS_REMOTE_WRITE);
    record->has_keys = rdma_register(agent->nics, (char *)record->address, (void *)record->address,
                                     record->bytes, record->gpu >= 0, region->with_nics) == GDA_OK;
    if (!record->has_keys)
        gda_note_path(&agent->boot, GDA_PATH_VERBS, "%s", gda_last_error());
    for (unsigned nic = 0; nic < GDA_MAX_NICS; nic++)
        record->keys[nic] = region->with_nics->remote[nic].relaxed;
    return GDA_OK;
}

void agent_nics_deregister(struct rdma_region *keys)
{
    if (keys)
        rdma_deregister(keys);
    free(keys);
}

static gda_status make_queue(const struct agent_peer *peer, unsigned channel,
                             struct agent_nics_info *own)
{
    const struct rdma_nic *nic =
        &peer->agent->nics->nics[rdma_nic_of(&peer->agent->nics->info, channel)];
    struct agent_queue *queue = &peer->queues->each[channel];

    GDA_TRY(rdma_register_block(nic, &peer->queues->zeros, IBV_ACCESS_REMOTE_READ, &queue->zeros));
    queue->completions = verbs.ibv_create_cq(nic->context, QUEUE_DEPTH, NULL, NULL, 0);
    if (queue->completions)
        queue->handle = verbs.ibv_create_qp(nic->domain, &(struct ibv_qp_init_attr){
                                                             .send_cq = queue->completions,
                                                             .recv_cq = queue->completions,
                                                             .cap = {QUEUE_DEPTH, 1, 1, 1, 0},
                                                             .qp_type = IBV_QPT_RC,
                                                         });
    if (!queue->handle)
        return rdma_verb_failed(nic, 0, "make a queue pair");
    own->addresses[channel] = rdma_qp_address(queue->handle);
    own->zeros_keys[channel] = queue->zeros->rkey;
    return GDA_OK;
}

/* A write completes when the peer's NIC has it, and a read of the peer's zeros only once that NIC
 * has passed the writes before it on to memory. */
struct gda_wqe agent_queues_last_read(const struct agent_peer *peer, unsigned channel)
{
    const struct agent_queues *queues = peer->queues;

    return (struct gda_wqe){
        .remote = queues->theirs.zeros,
        .local = (uintptr_t)queues->zeros.base + (1 + channel) * LARGEST_PACKET,
        .remote_key = queues->theirs.zeros_keys[channel],
        .local_key = queues->each[channel].zeros->lkey,
        .bytes = 8,
        .opcode = GDA_MLX5_READ,
        .flags = GDA_MLX5_SIGNALLED,
    };
}

static gda_status post(const struct agent_peer *peer, unsigned channel, struct ibv_send_wr *list,
                       unsigned count, uint64_t id)
{
    const struct rdma *nics = peer->agent->nics;
    const struct agent_queue *queue = &peer->queues->each[channel];
    struct gda_wqe read = agent_queues_last_read(peer, channel);
    /* Alone, it tries the route, and so fills a packet. */
    struct ibv_sge zeros = {read.local, count ? read.bytes : LARGEST_PACKET, read.local_key};
    struct ibv_send_wr last = {id, .sg_list = &zeros, .num_sge = 1, .opcode = IBV_WR_RDMA_READ,
                               .send_flags = IBV_SEND_SIGNALED},
                       *refused = NULL;

    rdma_set_remote(&last, read.remote, read.remote_key);
    for (unsigned i = 0; i < count; i++)
        list[i].next = i + 1 < count ? &list[i + 1] : &last;
    int error = ibv_post_send(queue->handle, count ? list : &last, &refused);
    return error ? rdma_verb_failed(&nics->nics[rdma_nic_of(&nics->info, channel)], error, "post")
                 : GDA_OK;
}

/* Gives the id of the channel's next completion, or returns GDA_PENDING. */
static gda_status complete(const struct agent_peer *peer, unsigned channel, uint64_t *id)
{
    const struct rdma *nics = peer->agent->nics;
    struct ibv_wc completion = {.status = IBV_WC_GENERAL_ERR};

    if (!ibv_poll_cq(peer->queues->each[channel].completions, 1, &completion))
        return GDA_PENDING;
    *id = completion.wr_id;
    return completion.status == IBV_WC_SUCCESS
               ? GDA_OK
               : gda_fail(GDA_ERR_ABORTED, "%s: %s",
                          nics->nics[rdma_nic_of(&nics->info, channel)].name,
                          verbs.ibv_wc_status_str(completion.status));
}

static gda_status try_queue(const struct agent_handshake *handshake, unsigned channel)
{
    gda_status status = GDA_PENDING;

    GDA_TRY(post(handshake->peer, channel, NULL, 0, 0));
    while ((status = complete(handshake->peer, channel, &(uint64_t){0})) == GDA_PENDING) {
        if (gda_now() > handshake->deadline)
            return gda_fail(GDA_ERR_TIMEOUT, "its NIC does not answer");
        gda_sleep(PROBE_POLL);
    }
    return status;
}

gda_status agent_queues_route(const struct agent_peer *peer, unsigned channel,
                              struct ibv_qp *handle, struct rdma_qp_address address)
{
    struct rdma *nics = peer->agent->nics;
    struct agent_nics_info *theirs = &peer->queues->theirs;
    struct rdma_peer route = {nics, .info = &theirs->info, .mtu = (uint8_t)peer->queues->mtu};

    if (rdma_common_family(&nics->info.ports[rdma_nic_of(&nics->info, channel)],
                           &theirs->info.ports[rdma_nic_of(&theirs->info, channel)]) ==
            RDMA_FAMILIES ||
        rdma_largest(&route, channel) < AGENT_BATCH_BYTES)
        return gda_fail(GDA_ERR_UNREACHABLE, "the two NICs have no kind of address in common, or "
                                             "do not take requests of 1 MiB");
    return rdma_qp_connect(&route, channel, handle, address);
}

static gda_status connect_queues(struct agent_handshake *handshake, unsigned channels,
                                 enum ibv_mtu mtu)
{
    struct agent_peer *peer = handshake->peer;
    struct rdma *nics = peer->agent->nics;
    struct agent_nics_info own = {.info = nics->info};
    gda_status status = gda_pinned_alloc(&gda_host_backend, (1 + channels) * LARGEST_PACKET,
                                         &peer->queues->zeros, &(void *){0});

    peer->queues->mtu = mtu;
    own.zeros = (uintptr_t)peer->queues->zeros.base;
    for (unsigned i = 0; status == GDA_OK && i < channels; i++)
        status = make_queue(peer, i, &own);
    GDA_TRY(agent_swap(handshake, status, &own, &peer->queues->theirs, sizeof own));
    if (peer->queues->theirs.info.nics - 1 >= GDA_MAX_NICS)
        status = gda_fail(GDA_ERR_INVALID, "it describes its NICs wrongly");
    for (unsigned i = 0; status == GDA_OK && i < channels; i++)
        status = agent_queues_route(peer, i, peer->queues->each[i].handle,
                                    peer->queues->theirs.addresses[i]);
    GDA_TRY(agent_agree(handshake, status));
    for (unsigned i = 0; status == GDA_OK && i < channels; i++)
        status = try_queue(handshake, i);
    return agent_agree(handshake, status);
}

static void destroy_queues(struct agent_queues *queues)
{
    for (struct agent_queue *queue = queues->each; queue < queues->each + GDA_MAX_NICS; queue++) {
        if (queue->handle)
            verbs.ibv_destroy_qp(queue->handle);
        if (queue->completions)
            verbs.ibv_destroy_cq(queue->completions);
        if (queue->zeros)
            verbs.ibv_dereg_mr(queue->zeros);
        *queue = (struct agent_queue){0};
    }
    gda_pinned_free(&gda_host_backend, &queues->zeros);
}

/* A switch may carry less than the ports. Any Ethernet carries the second size. */
static gda_status connect_at_any_mtu(struct agent_handshake *handshake, unsigned channels)
{
    gda_status status = connect_queues(handshake, channels, IBV_MTU_4096);

    if (status == GDA_OK || handshake->broken)
        return status;
    gda_fail(status, "packets of more than 1024 bytes: %s", gda_last_error());
    agent_pass_over(handshake->peer, GDA_PATH_VERBS);
    destroy_queues(handshake->peer->queues);
    status = connect_queues(handshake, channels, IBV_MTU_1024);
    if (status != GDA_OK)
        *handshake->peer->info.passed_over = '\0'; /* for the caller's reason */
    return status;
}

gda_status agent_queues_connect(struct agent_handshake *handshake)
{
    struct agent_peer *peer = handshake->peer;
    const gda_agent *agent = peer->agent;
    uint32_t ours = agent->nics ? agent->nics->info.nics : 0, theirs = 0;

    peer->queues = calloc(1, sizeof *peer->queues);
    gda_status status = agent_swap(
        handshake,
        !peer->queues ? gda_out_of_memory()
        : ours        ? GDA_OK
               : gda_fail(GDA_ERR_UNSUPPORTED, "%s", gda_skip_reason(&agent->boot, GDA_PATH_VERBS)),
        &ours, &theirs, sizeof ours);
    unsigned channels = MIN(MAX(ours, theirs), GDA_MAX_NICS);
    if (status == GDA_OK && peer->queues && ours)
        status = connect_at_any_mtu(handshake, channels);
    if (status == GDA_OK)
        peer->info.channels = channels;
    else
        agent_queues_close(peer);
    return status;
}

struct agent_keys agent_queues_keys(const struct agent_peer *peer, unsigned channel,
                                    const struct agent_copy *copy)
{
    return (struct agent_keys){
        copy->here->with_nics->local[rdma_nic_of(&peer->agent->nics->info, channel)].relaxed,
        copy->there->record.keys[rdma_nic_of(&peer->queues->theirs.info, channel)]};
}

gda_status agent_queues_post(struct agent_batch *batch, unsigned count)
{
    struct agent_peer *peer = batch->peer;
    struct ibv_send_wr list[AGENT_NIC_SPANS];
    struct ibv_sge spans[AGENT_NIC_SPANS];

    for (unsigned i = 0; i < count; i++) {
        const struct agent_copy *copy = &peer->agent->copies[i];
        struct agent_keys keys = agent_queues_keys(peer, batch->channel, copy);
        spans[i] = (struct ibv_sge){copy->local, (uint32_t)copy->bytes, keys.local};
        list[i] = (struct ibv_send_wr){
            .sg_list = &spans[i],
            .num_sge = 1,
            .opcode = batch->request->writes ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ,
        };
        rdma_set_remote(&list[i], copy->remote, keys.remote);
    }
    /* A part of the list may be running, so the batch lasts until the queue pair has gone. */
    gda_status status = post(peer, batch->channel, list, count, (uintptr_t)batch);
    if (status != GDA_OK)
        agent_peer_fail(peer, status);
    return GDA_OK;
}

bool agent_queues_poll(struct agent_peer *peer)
{
    bool left = false;

    for (unsigned channel = 0; channel < peer->info.channels; channel++) {
        gda_status status = GDA_OK;
        for (uint64_t id = 0; peer->failure == GDA_OK && peer->load[AGENT_BY_NIC][channel] &&
                              (status = complete(peer, channel, &id)) == GDA_OK;)
            agent_batch_end((struct agent_batch *)id, GDA_OK);
        if (status > GDA_PENDING)
            agent_peer_fail(peer, status);
        left |= status == GDA_PENDING;
    }
    return agent_direct_poll(peer) || left;
}

void agent_queues_close(struct agent_peer *peer)
{
    agent_direct_close(peer);
    if (peer->queues)
        destroy_queues(peer->queues);
    free(peer->queues);
    peer->queues = NULL;
}
