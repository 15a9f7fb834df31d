/* Makes the RDMA handshakes through the exchange, for ranks with no TCP route between them. In each
 * round a rank has one partner. Its handshake runs on a socket pair, whose bytes this carries. */
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "dataplane/base/system.h"
#include "dataplane/net/connect/handshake.h"

struct chunk {
    int32_t bytes; /* -1 once the handshake has ended */
    char data[4092];
};

static bool is_remote(const struct gda_net *net, const struct gda_net_peer *peer)
{
    return peer && gda_has_handshake(net, peer) && peer->path != GDA_PATH_MAPPED;
}

static enum gda_peer_state state_of(const struct gda_net *net, const struct gda_net_peer *peer)
{
    pthread_mutex_lock(&net->connector->lock);
    enum gda_peer_state state = peer->state;
    pthread_mutex_unlock(&net->connector->lock);
    return state;
}

static void read_chunk(int *fd, struct chunk *chunk)
{
    chunk->bytes = 0;
    if (*fd >= 0 && gda_fd_wait(*fd, POLLIN, gda_deadline(GDA_MILLISECOND))) {
        chunk->bytes = (int32_t)recv(*fd, chunk->data, sizeof chunk->data, 0);
        if (chunk->bytes <= 0)
            gda_close(fd);
    }
    if (*fd < 0)
        chunk->bytes = -1;
}

/* Collective. Returns once every rank's handshake has ended. */
static gda_status carry(struct gda_bootstrap *boot, int partner, int *fd)
{
    struct chunk own = {0}, *all = NULL;

    for (bool ended = false; !ended; free(all)) {
        read_chunk(fd, &own);
        GDA_TRY(gda_bootstrap_gather(boot, GDA_STEP_CONNECT, GDA_OK, &own, sizeof own, &all));
        /* A record is smaller than a socket's buffer. If this fails, so does the handshake. */
        size_t bytes = (size_t)all[partner].bytes;
        if (*fd >= 0 &&
            (bytes > sizeof own.data || send(*fd, all[partner].data, bytes, MSG_NOSIGNAL) < 0))
            shutdown(*fd, SHUT_WR);
        ended = true;
        for (int rank = 0; rank < boot->size; rank++)
            ended &= all[rank].bytes < 0;
    }
    return GDA_OK;
}

static gda_status shake_with(struct gda_net *net, int partner)
{
    struct gda_net_peer *peer = gda_peer_of(net, partner);
    bool wanted = is_remote(net, peer) && state_of(net, peer) == GDA_PEER_IDLE;
    int own = wanted ? (int)(peer - net->peers) : -1, *indices = NULL, fds[2] = {-1, -1};
    gda_status status = GDA_OK;

    if (wanted && socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, fds) != 0)
        status = gda_fail_errno("cannot make a socket pair");
    status = gda_bootstrap_gather(net->boot, GDA_STEP_CONNECT, status, &own, sizeof own, &indices);
    if (status == GDA_OK && wanted && indices[partner] >= 0)
        gda_connector_relay(net, peer, indices[partner], &fds[1]);
    gda_close(&fds[1]);
    if (status == GDA_OK)
        status = carry(net->boot, partner, &fds[0]);
    gda_close(&fds[0]);
    free(indices);
    gda_connector_wait(net);
    return status;
}

gda_status gda_net_connect_by_exchange(struct gda_net *net, gda_status failure)
{
    struct gda_bootstrap *boot = net->boot;
    char why[GDA_ERROR_TEXT];
    bool may_help = true;

    snprintf(why, sizeof why, "%s", gda_last_error());
    gda_connector_wait(net);
    for (int i = 0; may_help && i < boot->connected; i++) {
        const struct gda_net_peer *peer = gda_peer_of(net, boot->peers[i]);
        may_help = !is_remote(net, peer) ||
                   (peer->path != GDA_PATH_TCP && state_of(net, peer) != GDA_PEER_FAILED);
    }
    GDA_TRY(gda_agree_if(boot, GDA_STEP_CONNECT, GDA_OK, &may_help));
    if (!may_help)
        return gda_fail(failure, "%s", why);
    for (int round = 0; round < boot->size; round++)
        GDA_TRY(shake_with(net, (round + boot->size - boot->rank) % boot->size));
    GDA_EACH_PEER (peer, net)
        if (is_remote(net, peer))
            gda_note_path(boot, peer->path,
                          "its handshakes went through the exchange, which is slow: %s", why);
    /* A failure would otherwise show only at the first call to that peer. */
    return gda_agree_on(boot, GDA_STEP_CONNECT, gda_net_connect_all(net));
}
