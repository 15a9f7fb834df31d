/* The graph of peers: checks that it is symmetric, and numbers this rank's peers. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "dataplane/bootstrap/bootstrap.h"

/* The two ends of an edge get numbers that add up to zero. */
static uint64_t edge_digest(int from, int to)
{
    uint64_t bits = (uint64_t)MIN(from, to) << 32 | (uint32_t)MAX(from, to);

    for (int round = 0; round < 2; round++) {
        bits *= UINT64_C(0x9e3779b97f4a7c15);
        bits ^= bits >> 29;
    }
    return from == to ? 0 : from < to ? bits : -bits;
}

gda_status gda_list_peers(struct gda_bootstrap *boot, const gda_comm_options *given,
                          struct gda_peer_info *info)
{
    int count = given->peers ? given->peer_count : boot->size;

    if (count < 1 || count > boot->size)
        return gda_fail(GDA_ERR_INVALID, "%d peers cannot be this rank and some of %d others",
                        count, boot->size - 1);
    boot->listed = calloc((size_t)boot->size, sizeof *boot->listed);
    if (!boot->listed)
        return gda_out_of_memory();
    if (!given->peers)
        memset(boot->listed, true, (size_t)boot->size);
    for (int i = 0; given->peers && i < count; i++) {
        int peer = given->peers[i];
        if (peer < 0 || peer >= boot->size || boot->listed[peer])
            return gda_fail(GDA_ERR_INVALID, "peer %d is listed twice, or is not one of %d ranks",
                            peer, boot->size);
        boot->listed[peer] = true;
    }
    /* All pairs together add up to zero too, so the missing edges tell as much. */
    for (int peer = 0; given->peers && peer < boot->size; peer++)
        info->edges += boot->listed[peer] ? 0 : edge_digest(boot->rank, peer);
    info->peer_count = count;
    if (!boot->listed[boot->rank])
        return gda_fail(GDA_ERR_INVALID, "a rank must be in its own set of peers");
    return GDA_OK;
}

/* The digests show only that some edge lacks an end. This finds it, and always fails. With a tree,
 * a rank that lists all says only that, or the tree would carry the square of the ranks. */
static gda_status find_asymmetry(struct gda_bootstrap *boot)
{
    size_t size = (size_t)boot->size;
    size_t stride = boot->tree ? 1 : size, own = boot->tree ? 0 : (size_t)boot->rank;
    int count = 0, *counts = NULL;
    bool *lists_us = NULL;

    for (int rank = 0; rank < boot->size; rank++)
        if (boot->listed[rank])
            boot->peers[count++] = rank;
    GDA_TRY(gda_bootstrap_gather(boot, GDA_STEP_CREATE, GDA_OK, &count, sizeof count, &counts));
    gda_status status =
        boot->tree
            ? gda_bootstrap_gather_among(boot, GDA_STEP_CREATE, GDA_OK, boot->peers,
                                         count % boot->size, &(bool){true}, 1, &lists_us)
            : gda_bootstrap_gather(boot, GDA_STEP_CREATE, GDA_OK, boot->listed, size, &lists_us);
    for (int rank = 0; status == GDA_OK && rank < boot->size; rank++)
        if (boot->listed[rank] && counts[rank] < boot->size &&
            !lists_us[(size_t)rank * stride + own])
            status = gda_fail(GDA_ERR_MISMATCH,
                              "its peer, rank %d, gives another set of peers, without rank %d",
                              rank, boot->rank);
    free(counts);
    (boot->tree ? gda_sparse_free : free)(lists_us);
    return gda_agree_on(boot, GDA_STEP_CREATE, status);
}

/* A team's ranks share barriers, so ranks that no chain of peers on their host joins must not be in
 * one. Each rank takes the lowest label that a peer on its host has, until none changes. */
static gda_status split_hosts(struct gda_bootstrap *boot)
{
    const int *host_of = boot->host_of;
    int *labels = NULL, label = boot->rank;

    for (bool settled = false; !settled;) {
        free(labels);
        GDA_TRY(gda_bootstrap_gather(boot, GDA_STEP_CREATE, GDA_OK, &label, sizeof label, &labels));
        for (int rank = 0; rank < boot->size; rank++)
            if (boot->listed[rank] && host_of[rank] == host_of[boot->rank])
                label = MIN(label, labels[rank]);
        settled = label == labels[boot->rank];
        gda_status status = gda_agree_if(boot, GDA_STEP_CREATE, GDA_OK, &settled);
        if (status != GDA_OK) {
            free(labels);
            return status;
        }
    }
    free(boot->host_of);
    boot->host_of = labels;
    return GDA_OK;
}

static void add_peer(struct gda_bootstrap *boot, int rank)
{
    boot->index_of[rank] = boot->connected;
    boot->peers[boot->connected++] = rank;
}

static gda_status number_some(struct gda_bootstrap *boot)
{
    int *counts = NULL;

    GDA_TRY(split_hosts(boot));
    boot->index_of = boot->peers + boot->size;
    memset(boot->index_of, -1, (size_t)boot->size * sizeof *boot->index_of);
    for (int rank = 0; rank < boot->size; rank++)
        if (boot->host_of[rank] == boot->host_of[boot->rank])
            add_peer(boot, rank);
    for (int rank = 0; rank < boot->size; rank++)
        if (boot->listed[rank] && boot->index_of[rank] < 0)
            add_peer(boot, rank);
    GDA_TRY(gda_bootstrap_gather(boot, GDA_STEP_CREATE, GDA_OK, &boot->connected, sizeof *counts,
                                 &counts));
    for (int rank = 0; rank < boot->size; rank++)
        boot->most_connected = MAX(boot->most_connected, counts[rank]);
    free(counts);
    return GDA_OK;
}

/* 0, 1, 2 and so on, which is both tables of any communicator whose ranks are all peers. */
static int *count_to(int size)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static int numbers[GDA_MAX_RANKS], filled;

    pthread_mutex_lock(&lock);
    for (; filled < size; filled++)
        numbers[filled] = filled;
    pthread_mutex_unlock(&lock);
    return numbers;
}

gda_status gda_number_peers(struct gda_bootstrap *boot)
{
    boot->complete = boot->totals.fewest_peers == (unsigned)boot->size;
    if (boot->complete) {
        boot->peers = boot->index_of = count_to(boot->size);
        boot->connected = boot->most_connected = boot->size;
        return GDA_OK;
    }
    boot->peers = calloc(2 * (size_t)boot->size, sizeof *boot->peers);
    GDA_TRY(gda_agree_on(boot, GDA_STEP_CREATE, boot->peers ? GDA_OK : gda_out_of_memory()));
    return boot->totals.edges ? find_asymmetry(boot) : number_some(boot);
}
