/*
 * The direct path: a kernel submits an armed request's WQEs itself, to raw queues that two agents
 * make when either first arms one. The agent's thread still announces and ends the request, and
 * sends by verbs any post for which the list was not ready.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include <gdactl/device/agent_words.h>

#include "dataplane/agent/agent.h"
#include "dataplane/net/rdma/qp.h"

#define DEPTH 1024U
#define ABORT_BYTES 128U
_Static_assert(GDA_TRIGGER_ENDS + GDA_MAX_NICS <= GDA_TRIGGER_WORDS, "a word for each channel");

/* It lasts while a kernel could touch it: its peer and each armed request are users. */
struct agent_direct {
    unsigned users;
    bool connected;
    struct rdma_pinned pinned;
    struct rdma_queue queues[GDA_MAX_NICS];
    uint64_t finished[GDA_MAX_NICS]; /* the latest of lists' ends that is known to be complete */
    uint64_t *abort_flag;
    struct gda_device device; /* whose kernels it was shown to, if the table is there */
    struct gda_block table;
};

static void pass_over(struct agent_peer *peer)
{
    peer->paths &= ~(unsigned)GDA_PATH_DIRECT;
    agent_pass_over(peer, GDA_PATH_DIRECT);
}

static gda_status make_queues(struct agent_peer *peer)
{
    struct rdma *nics = peer->agent->nics;
    struct rdma_qp_address addresses[GDA_MAX_NICS] = {0};

    GDA_TRY(rdma_load_mlx5());
    struct agent_direct *direct = peer->direct = calloc(1, sizeof *direct);
    if (!direct)
        return gda_out_of_memory();
    direct->users = 1;
    direct->abort_flag = rdma_pinned_alloc(&direct->pinned, ABORT_BYTES, ABORT_BYTES);
    if (!direct->abort_flag)
        return gda_out_of_memory();
    for (unsigned channel = 0; channel < peer->info.channels; channel++) {
        const struct rdma_nic *nic = &nics->nics[rdma_nic_of(&nics->info, channel)];
        if (!verbs.mlx5dv_is_supported(nic->context->device))
            return gda_fail(GDA_ERR_UNSUPPORTED, "%s is not an mlx5 (ConnectX) NIC", nic->name);
        GDA_TRY(rdma_queue_make(&direct->pinned, nic, DEPTH, &direct->queues[channel]));
        direct->finished[channel] = GDA_SQ_START;
        addresses[channel] = rdma_queue_address(&direct->queues[channel]);
    }
    agent_send(peer->streams, (struct agent_header){AGENT_QUEUES, .length = sizeof addresses},
               addresses);
    return GDA_OK;
}

static gda_status connect_queues(struct agent_peer *peer, const struct agent_stream *stream)
{
    const struct rdma_qp_address *addresses = (const struct rdma_qp_address *)stream->body;

    if (!peer->direct)
        GDA_TRY(make_queues(peer));
    if (stream->header.length != GDA_MAX_NICS * sizeof *addresses || peer->direct->connected)
        return gda_fail(GDA_ERR_INVALID, "the queues were described wrongly");
    for (unsigned channel = 0; channel < peer->info.channels; channel++)
        GDA_TRY(agent_queues_route(peer, channel, peer->direct->queues[channel].qp,
                                   addresses[channel]));
    peer->direct->connected = true;
    return GDA_OK;
}

static void tell_failure(struct agent_peer *peer, gda_status status)
{
    if (status == GDA_OK)
        return;
    pass_over(peer);
    agent_send_failure(peer, (struct agent_header){AGENT_QUEUES, .status = (uint16_t)status});
}

void agent_direct_take(const struct agent_stream *stream)
{
    struct agent_peer *peer = stream->peer;

    if (stream->header.status != GDA_OK) {
        gda_fail(stream->header.status, "%s", stream->body);
        pass_over(peer);
    } else if (peer->queues && peer->paths & GDA_PATH_DIRECT) {
        tell_failure(peer, connect_queues(peer, stream));
    }
}

void agent_direct_drop(struct agent_direct *direct)
{
    int outer = -1;

    if (!direct || __atomic_sub_fetch(&direct->users, 1, __ATOMIC_ACQ_REL))
        return;
    if (direct->device.backend)
        direct->device.backend->enter(direct->device.gpu, &outer);
    for (unsigned channel = 0; channel < GDA_MAX_NICS; channel++)
        rdma_queue_destroy(&direct->pinned, &direct->queues[channel]);
    rdma_pinned_free(&direct->pinned);
    gda_device_free(&direct->device, &direct->table);
    if (direct->device.backend)
        direct->device.backend->leave(outer);
    free(direct);
}

void agent_direct_close(struct agent_peer *peer)
{
    struct agent_direct *direct = peer->direct;

    for (unsigned channel = 0; direct && channel < GDA_MAX_NICS; channel++)
        if (direct->queues[channel].qp)
            verbs.ibv_modify_qp(direct->queues[channel].qp,
                                &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
    if (direct && direct->abort_flag)
        __atomic_store_n(direct->abort_flag,
                         GDA_FAULT(GDA_ERR_ABORTED, GDA_FUNC_QUEUE_WAIT, GDA_MISMATCH_NONE, 0, 0),
                         __ATOMIC_RELAXED);
    if (direct)
        agent_forget_checks(peer->agent);
    agent_direct_drop(direct);
    peer->direct = NULL;
}

/* Returns the peer once it has answered all that it was asked, or NULL if it cannot take the path.
 */
static struct agent_peer *await_answers(gda_agent *agent, gda_peer_id id)
{
    struct agent_peer *peer;

    while ((peer = agent_peer_find(agent, id)) && peer->lists_answered != peer->lists_asked)
        pthread_cond_wait(&agent->changed, &agent->lock);
    return peer && peer->direct && peer->direct->connected && peer->paths & GDA_PATH_DIRECT ? peer
                                                                                            : NULL;
}

size_t agent_direct_connect(gda_agent_request *request)
{
    struct agent_peer *peer = agent_peer_find(request->agent, request->peer_id);
    size_t count = GDA_MAX_NICS;

    if (!peer || !peer->queues || !(peer->paths & GDA_PATH_DIRECT) || !request->count)
        return 0;
    if (!peer->direct)
        tell_failure(peer, make_queues(peer));
    agent_ask(peer, 0);
    peer = await_answers(request->agent, request->peer_id);
    if (!peer)
        return 0;
    request->direct = peer->direct;
    __atomic_add_fetch(&peer->direct->users, 1, __ATOMIC_RELAXED);
    request->peer = peer; /* for the check alone */
    request->stage = AGENT_CHECKING;
    request->listed = true;
    gda_status status = agent_check(request);
    request->peer = NULL;
    for (size_t i = 0; status == GDA_OK && i < request->count; i++)
        count += howmany(request->pairs[i].bytes, AGENT_BATCH_BYTES);
    return status == GDA_OK ? sizeof(struct gda_trigger_list) + count * sizeof(struct gda_wqe) : 0;
}

static gda_status show_to_kernels(struct agent_direct *direct, const struct gda_device *device)
{
    struct gda_sq table[GDA_MAX_NICS] = {0};

    if (direct->device.backend)
        return direct->table.base && direct->device.backend == device->backend
                   ? GDA_OK
                   : gda_fail(GDA_ERR_UNSUPPORTED, "these kernels cannot use the queues");
    direct->device = *device;
    direct->pinned.backend = device->backend;
    GDA_TRY(rdma_pinned_pin(&direct->pinned));
    for (unsigned channel = 0; channel < GDA_MAX_NICS && direct->queues[channel].qp; channel++) {
        struct rdma_queue *queue = &direct->queues[channel];
        table[channel] = rdma_queue_for_kernels(&direct->pinned, queue);
        table[channel].doorbell = rdma_doorbell_map(&direct->pinned, queue->doorbell, &queue->page);
        if (!table[channel].doorbell)
            return gda_fail(GDA_ERR_UNSUPPORTED, "kernels cannot ring the doorbells: %s",
                            gda_last_error());
    }
    return gda_upload(device, table, sizeof table, &direct->table);
}

void agent_direct_arm(gda_agent_request *request)
{
    gda_agent *agent = request->agent;
    gda_status status = show_to_kernels(request->direct, &agent->device);

    pthread_mutex_lock(&agent->lock);
    struct agent_peer *peer = agent_peer_find(agent, request->peer_id);
    if (status != GDA_OK && peer)
        pass_over(peer);
    request->has_list = status == GDA_OK;
    request->peer = peer;
    if (peer)
        agent_direct_ready(request);
    request->peer = NULL;
    pthread_mutex_unlock(&agent->lock);
}

/* A short write goes inline, so kernels must be able to read its memory. */
static bool list_wqes(gda_agent_request *request, struct gda_trigger_list *list)
{
    const struct agent_peer *peer = request->peer;
    struct gda_wqe *wqes = (struct gda_wqe *)(list + 1);
    uint64_t *abort_flag = rdma_pinned_device_ptr(&peer->direct->pinned, peer->direct->abort_flag);
    struct agent_copy copy = {0};

    *list = (struct gda_trigger_list){{abort_flag, abort_flag, peer->agent->boot.timeout, NULL, 0},
                                      (struct gda_sq *)peer->direct->table.base,
                                      peer->info.channels,
                                      0};
    for (const struct agent_pair *pair = request->pairs; pair < request->pairs + request->count;
         pair++) {
        if (agent_resolve(request, pair, &copy) != GDA_OK ||
            agent_route_of(peer, &copy) != AGENT_BY_NIC ||
            copy.here->record.gpu != peer->direct->device.gpu)
            return false;
        for (uint64_t at = 0; at < pair->bytes; at += AGENT_BATCH_BYTES, list->count++) {
            struct agent_keys keys = agent_queues_keys(peer, list->count % list->channels, &copy);
            wqes[list->count] = (struct gda_wqe){
                pair->remote + at,
                pair->local + at,
                .remote_key = keys.remote,
                .local_key = keys.local,
                .bytes = (uint32_t)MIN(pair->bytes - at, AGENT_BATCH_BYTES),
                .opcode = request->writes ? GDA_MLX5_WRITE : GDA_MLX5_READ,
            };
        }
    }
    for (unsigned channel = 0; channel < list->channels; channel++)
        wqes[list->count + channel] = agent_queues_last_read(peer, channel);
    return true;
}

void agent_direct_ready(gda_agent_request *request)
{
    uint64_t *words = (uint64_t *)request->trigger.base;

    if (!request->has_list || !request->peer->direct ||
        request->checked <= request->agent->last_withdrawal)
        return;
    if (request->wqes_as_of != request->checked &&
        !list_wqes(request, (struct gda_trigger_list *)(words + GDA_TRIGGER_WORDS))) {
        gda_fail(GDA_ERR_UNSUPPORTED, "a list has memory that its kernel or a NIC cannot reach");
        agent_pass_over(request->peer, GDA_PATH_DIRECT);
        return;
    }
    request->wqes_as_of = request->checked;
    for (unsigned channel = 0; channel < request->peer->info.channels; channel++)
        __atomic_store_n(words + GDA_TRIGGER_ENDS + channel, 0, __ATOMIC_RELAXED);
    /* Pairs with the acquire in gda_trigger_post. */
    __atomic_store_n(words + GDA_TRIGGER_READY, request->triggered + 1, __ATOMIC_RELEASE);
}

void agent_direct_begin(gda_agent_request *request)
{
    struct agent_peer *peer = request->peer;
    struct agent_batch *batch = peer->direct ? agent_batch_make(request, AGENT_BY_DIRECT, 0) : NULL;

    request->submitted = batch != NULL;
    if (!batch)
        return;
    batch->deadline = gda_deadline(peer->agent->boot.timeout);
    batch->extent = (struct agent_extent){.high = UINTPTR_MAX};
    for (size_t i = 0; i < request->count; i++)
        batch->extent.bytes += request->pairs[i].bytes;
}

/* A completion has 16 bits of its index. If those seem to lie behind an end that is 65,536 WQEs
 * old, a later list's end shows the truth. */
static bool has_finished(struct agent_peer *peer, unsigned channel, const uint64_t *word)
{
    struct rdma_queue *queue = &peer->direct->queues[channel];
    uint64_t *finished = &peer->direct->finished[channel];
    /* Pairs with the release in gda_trigger_submit. */
    uint64_t told = __atomic_load_n(word, __ATOMIC_ACQUIRE), end = GDA_SQ_START + told;
    enum ibv_wc_status error = rdma_queue_error(queue);
    struct gda_completion last =
        gda_mlx5_completion(queue->entries, queue->depth, MAX(queue->checked, 1) - 1);

    if (error)
        agent_peer_fail(peer, gda_fail(GDA_ERR_ABORTED, "a kernel's post has failed: %s",
                                       verbs.ibv_wc_status_str(error)));
    if (told && last.kind == GDA_MLX5_DONE && gda_sq_before(*finished, end) &&
        (uint16_t)(end - last.index - 2) >= queue->depth)
        *finished = end;
    return told && !gda_sq_before(*finished, end);
}

bool agent_direct_poll(struct agent_peer *peer)
{
    if (!peer->load[AGENT_BY_DIRECT][0])
        return false;
    for (struct agent_batch *next, *batch = TAILQ_FIRST(&peer->batches); batch; batch = next) {
        next = TAILQ_NEXT(batch, link);
        if (batch->route != AGENT_BY_DIRECT)
            continue;
        const uint64_t *ends = (uint64_t *)batch->request->trigger.base + GDA_TRIGGER_ENDS;
        bool finished = true;
        for (unsigned channel = 0; channel < peer->info.channels; channel++)
            finished &= has_finished(peer, channel, ends + channel);
        if (finished)
            agent_batch_end(batch, GDA_OK);
        else if (gda_now() > batch->deadline)
            agent_peer_fail(peer, gda_fail(GDA_ERR_TIMEOUT, "a kernel's post has not arrived"));
    }
    return true;
}
