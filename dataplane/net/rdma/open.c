/* The transport's table, and the choice between direct, verbs and neither. */
#include <stdio.h>
#include <stdlib.h>

#include "dataplane/net/rdma/rdma.h"

static void rdma_close(void *state)
{
    struct rdma *rdma = state;

    rdma_disconnect(rdma);
    rdma_direct_close(rdma);
    rdma_nics_close(rdma);
    free(rdma->peers);
    free(rdma->cards);
    free(rdma);
}

/* Only a bad setting is an error. Anything else goes on the card, and rules the path out. */
static gda_status write_card(struct rdma *rdma, bool direct)
{
    gda_comm *comm = rdma->comm;
    struct rdma_card *card = &rdma->card;
    struct rdma_gid_wish wish;

    rdma->peers = calloc((size_t)comm->handle.connected, sizeof *rdma->peers);
    if (!rdma->peers)
        return gda_out_of_memory();
    for (int i = 0; i < comm->handle.connected; i++)
        rdma->peers[i] = (struct rdma_peer){rdma, &comm->links[i], card, NULL, NULL};
    GDA_TRY(rdma_gid_parse(comm->options.gid, &wish));

    gda_status status = rdma_nics_open(rdma, &wish);
    if (status == GDA_OK && !*card->why && direct)
        status = rdma_direct_open(rdma);
    else if (status != GDA_OK)
        card->nics = 0;
    if (status != GDA_OK)
        snprintf(card->why, sizeof card->why, "%s", gda_last_error());
    card->direct = direct && !*card->why;
    return status == GDA_ERR_INVALID ? status : GDA_OK;
}

static bool all_have_direct(struct rdma *rdma, bool direct)
{
    gda_comm *comm = rdma->comm;

    for (int rank = 0; rank < comm->handle.size; rank++) {
        rdma->cards[rank].why[sizeof rdma->cards->why - 1] = '\0';
        if (!rdma->cards[rank].direct && direct)
            gda_pass_over(comm, GDA_PATH_DIRECT, "rank %d: %s", rank, rdma->cards[rank].why);
        direct &= rdma->cards[rank].direct;
    }
    return direct;
}

static gda_status claim(struct rdma_peer *peer, gda_path path)
{
    struct rdma *rdma = peer->rdma;
    struct gda_link *link = peer->link;

    GDA_TRY(gda_link_claim(rdma->engine, link, path));
    for (unsigned channel = 0; channel < link->channels; channel++) {
        struct rdma_lane *lane = &peer->lanes[channel];
        lane->track = &link->tracks[channel];
        lane->track->state = lane;
        if (rdma->card.ports[lane->nic].atomics && peer->card->ports[lane->their_nic].atomics)
            continue;
        lane->totals = calloc(GDA_FAR_SIGNALS, sizeof *lane->totals);
        if (!lane->totals)
            return gda_out_of_memory();
    }
    if (link->path != GDA_PATH_MAPPED) {
        size_t first = (size_t)gda_track_number(rdma->comm, link, 0) * GDA_FAR_SIGNALS;
        link->inbox = (uint64_t *)rdma->inboxes_seen + first;
        link->host_inbox = (uint64_t *)rdma->inboxes.base + first;
        link->inbox_on_gpu = rdma->card.on_gpu;
        link->reaches_gpu = rdma->card.on_gpu && peer->card->on_gpu;
    }
    return rdma_stream_open(peer->stream);
}

/* A NIC can add for a window only if all writers come through it, the owner included. */
static gda_status choose_agent(struct rdma *rdma)
{
    gda_comm *comm = rdma->comm;
    bool adds = rdma->card.nics && rdma->card.ports[0].atomics, single = true;

    for (int i = 0; i < comm->handle.connected; i++)
        adds &= rdma->peers[i].lanes != NULL;
    for (int rank = 0; rank < comm->handle.size; rank++)
        single &= rdma->cards[rank].nics == 1;
    GDA_TRY(gda_agree_if(comm, GDA_STEP_CONNECT, GDA_OK, &adds));
    rdma->agent = !adds ? GDA_AGENT_ENGINE : single ? GDA_AGENT_NIC : GDA_AGENT_FIRST_CHANNEL;
    return GDA_OK;
}

static gda_status claim_links(struct rdma *rdma, bool direct, bool *unused)
{
    const struct rdma_peer *self = rdma_self(rdma);

    for (int i = 0; i < rdma->comm->handle.connected; i++) {
        struct rdma_peer *peer = &rdma->peers[i];
        if (!peer->lanes || (peer == self && rdma->agent == GDA_AGENT_ENGINE))
            continue;
        if (rdma->card.unordered && !self->lanes)
            return gda_fail(GDA_ERR_UNSUPPORTED, "%s cannot reach itself, which this GPU needs",
                            rdma->nics[0].name);
        *unused = false;
        GDA_TRY(claim(peer, direct ? GDA_PATH_DIRECT : GDA_PATH_VERBS));
    }
    return GDA_OK;
}

static gda_status open_links(struct rdma *rdma, bool direct, bool *unused)
{
    gda_comm *comm = rdma->comm;
    bool equipped = false;

    direct = all_have_direct(rdma, direct);
    for (int rank = 0; rank < comm->handle.size; rank++)
        equipped |= rdma->cards[rank].nics != 0;
    if (!equipped) {
        gda_pass_over(comm, GDA_PATH_VERBS, "rank %d: %s", comm->handle.rank, rdma->card.why);
        return GDA_OK;
    }
    for (int i = 0; i < comm->handle.connected; i++)
        rdma->peers[i].card = &rdma->cards[comm->links[i].rank];
    if (!direct)
        rdma_direct_close(rdma);
    GDA_TRY(rdma_connect(rdma, &direct));
    GDA_TRY(choose_agent(rdma));
    return gda_agree_if(comm, GDA_STEP_CONNECT, claim_links(rdma, direct, unused), unused);
}

static gda_status rdma_open(struct gda_engine *engine, void **state)
{
    gda_comm *comm = engine->comm;
    struct rdma *rdma = calloc(1, sizeof *rdma);
    bool all_served = true, unused = true;

    for (int i = 0; i < comm->handle.connected; i++)
        all_served &= comm->links[i].path != GDA_PATH_NONE;
    gda_status status =
        gda_agree_if(comm, GDA_STEP_CONNECT, rdma ? GDA_OK : gda_out_of_memory(), &all_served);
    if (!rdma)
        return status;
    *state = rdma;
    rdma->engine = engine;
    rdma->comm = comm;
    GDA_TRY(status);

    /* A team's detours go through the engine, and need no raw queues. */
    bool direct = !all_served && comm->options.paths & GDA_PATH_DIRECT;
    GDA_TRY(gda_gather(comm, GDA_STEP_CONNECT, write_card(rdma, direct), &rdma->card,
                       sizeof rdma->card, (void *)&rdma->cards));
    GDA_TRY(open_links(rdma, direct, &unused));
    /* A rank without NICs stays while others use theirs, to take its part in making windows. */
    if (unused) {
        rdma_close(rdma);
        *state = NULL;
    }
    return GDA_OK;
}

const struct gda_transport gda_rdma_transport = {
    .open = rdma_open,
    .post = rdma_post,
    .progress = rdma_progress,
    .close = rdma_close,
    .tell = rdma_tell,
    .add_window = rdma_add_window,
    .remove_window = rdma_remove_window,
    .settle = rdma_direct_settle,
    .count = rdma_direct_count,
};
