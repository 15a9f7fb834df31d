#include "dataplane/connect.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "dataplane/transports/mapped.h"

#define ALARM_BYTES 4096

static gda_status check_options(const gda_comm_options *options)
{
    if (options->channels > GDA_MAX_CHANNELS)
        return gda_fail(GDA_ERR_INVALID, "%u channels were asked for, and the most is %d",
                        options->channels, GDA_MAX_CHANNELS);
    if (options->blocks > GDA_BARRIERS)
        return gda_fail(GDA_ERR_INVALID, "%u blocks were asked for, and the most is %d",
                        options->blocks, GDA_BARRIERS);
    if ((unsigned)options->memory > GDA_MEMORY_GPU)
        return gda_fail(GDA_ERR_INVALID, "%u is not a gda_memory", (unsigned)options->memory);
    if (options->paths >= 2 * GDA_PATH_COPY)
        return gda_fail(GDA_ERR_INVALID, "%#x is not a set of gda_path", options->paths);
    if (options->paths && !(options->paths & GDA_PATH_MAPPED))
        return gda_fail(GDA_ERR_UNSUPPORTED, "mapped is the only path in this build, and %s is not",
                        gda_path_name(options->paths & -options->paths));
    return GDA_OK;
}

static int by_value(const void *a, const void *b)
{
    return (*(const int *)a > *(const int *)b) - (*(const int *)a < *(const int *)b);
}

static gda_status form_team(gda_comm *comm, const gda_comm_options *options, struct gda_card *card)
{
    int members = options->peers ? options->peer_count : options->size, self = -1;

    if (members > GDA_MAX_TEAM)
        return gda_fail(GDA_ERR_UNSUPPORTED, "%d ranks cannot all map each other: the most is %d",
                        members, GDA_MAX_TEAM);
    for (int member = 0; member < members; member++)
        comm->team[member] = options->peers ? options->peers[member] : member;
    qsort(comm->team, members > 0 ? (size_t)members : 0, sizeof *comm->team, by_value);
    for (int member = 0; member < members; member++) {
        int rank = comm->team[member];
        if (rank < 0 || rank >= options->size || (member && rank == comm->team[member - 1]))
            return gda_fail(GDA_ERR_INVALID, "peer %d is listed twice, or is not one of %d ranks",
                            rank, options->size);
        if (rank == options->rank)
            self = member;
        card->peer_set = (card->peer_set + (uint64_t)rank + 1) * UINT64_C(0x9e3779b97f4a7c15);
        card->peer_set ^= card->peer_set >> 29;
    }
    if (self < 0)
        return gda_fail(GDA_ERR_INVALID, "a rank must be in its own set of peers");
    comm->handle.member = self;
    comm->handle.members = members;
    return GDA_OK;
}

static gda_status open_device(gda_comm *comm, const gda_comm_options *options,
                              struct gda_card *card, int *outer)
{
    if (options->memory == GDA_MEMORY_GPU ||
        (options->memory == GDA_MEMORY_AUTO && gda_gpu_count() > 0)) {
        gda_gpu_info info = {.struct_size = sizeof info};
        GDA_TRY(gda_gpu_query(options->gpu, &info));
        comm->backend = gda_gpu_backend();
        comm->device = options->gpu;
        card->gpu = true;
        memcpy(card->uuid, info.uuid, sizeof card->uuid);
        memcpy(card->bus_id, info.bus_id, sizeof card->bus_id);
    }
    card->device = comm->device;
    GDA_TRY(comm->backend->enter(comm->device, outer));
    return comm->backend->prepare(&card->capacity);
}

static gda_status write_card(gda_comm *comm, const gda_comm_options *options, struct gda_card *card,
                             int *outer)
{
    GDA_TRY(check_options(options));
    card->layout = GDA_LAYOUT;
    card->rank = options->rank;
    card->channels = comm->handle.channels = options->channels ? options->channels : 1;
    card->pin = options->blocks;
    card->timeout = comm->handle.watch.timeout;
    gethostname(card->host, sizeof card->host - 1);
    comm->nics = strdup(options->nics ? options->nics : "");
    if (!comm->nics)
        return gda_out_of_memory();
    GDA_TRY(form_team(comm, options, card));
    GDA_TRY(open_device(comm, options, card, outer));
    return gda_mapped_open(comm, card);
}

static gda_status same(const char *what, uint32_t first, int rank, uint32_t theirs)
{
    if (first == theirs)
        return GDA_OK;
    return gda_fail(GDA_ERR_MISMATCH, "ranks disagree on %s: rank 0 has %u, and rank %d has %u",
                    what, first, rank, theirs);
}

static gda_status compare_cards(const gda_comm *comm)
{
    const struct gda_card *cards = comm->cards, *own = &cards[comm->handle.rank];

    for (int rank = 0; rank < comm->handle.size; rank++) {
        if (cards[rank].rank != rank)
            return gda_fail(GDA_ERR_MISMATCH, "the exchange's rank %d calls itself rank %d", rank,
                            cards[rank].rank);
        GDA_TRY(same("the device layout", cards[0].layout, rank, cards[rank].layout));
        GDA_TRY(same("channels", cards[0].channels, rank, cards[rank].channels));
        GDA_TRY(same("blocks", cards[0].pin, rank, cards[rank].pin));
        if (cards[rank].gpu != cards[0].gpu)
            return gda_fail(GDA_ERR_MISMATCH, "rank %d is on a GPU, but rank %d on host memory",
                            cards[0].gpu ? 0 : rank, cards[0].gpu ? rank : 0);
    }
    for (int member = 0; member < comm->handle.members; member++)
        if (cards[comm->team[member]].peer_set != own->peer_set)
            return gda_fail(GDA_ERR_MISMATCH, "its peer, rank %d, gives another set of peers",
                            comm->team[member]);
    return GDA_OK;
}

static gda_status open_queue(gda_comm *comm)
{
    const struct gda_card *cards = comm->cards, *own = &cards[comm->handle.rank];
    bool shares_process = false;

    for (const struct gda_card *other = cards; other < cards + comm->handle.size; other++)
        shares_process |= other != own && own->gpu && gda_same_process(own, other) &&
                          memcmp(own->uuid, other->uuid, sizeof own->uuid) == 0;
    return comm->backend->queue_open(shares_process, &comm->queue);
}

static gda_status write_tables(gda_comm *comm)
{
    gda_dev_comm *handle = &comm->handle;
    size_t team_bytes = (size_t)handle->members * sizeof(struct gda_member);
    size_t bytes = team_bytes + (size_t)handle->size * sizeof(struct gda_peer);
    struct gda_member *team = calloc(1, bytes);

    if (!team)
        return gda_out_of_memory();
    struct gda_peer *peers = (struct gda_peer *)(team + handle->members);
    for (int member = 0; member < handle->members; member++) {
        int rank = team[member].rank = comm->team[member];
        team[member].control = peers[rank].control = (uint64_t *)comm->control.parts[member].base;
        peers[rank].member = member;
    }
    handle->control = handle->watch.fault = team[handle->member].control;
    gda_status status = gda_upload(comm, team, bytes, &comm->tables);
    free(team);
    GDA_TRY(status);
    handle->team = (const struct gda_member *)comm->tables.base;
    handle->peers = (const struct gda_peer *)(comm->tables.base + team_bytes);
    return comm->backend->pin(comm->alarms.parts[handle->member].base, ALARM_BYTES,
                              (void **)&handle->watch.alarm);
}

gda_status gda_connect(gda_comm *comm, const gda_comm_options *options, int *outer)
{
    struct gda_card card;

    memset(&card, 0, sizeof card);
    gda_status status = write_card(comm, options, &card, outer);
    GDA_TRY(gda_gather(comm, GDA_STEP_CREATE, status, &card, sizeof card, &comm->cards));
    status = compare_cards(comm);
    if (status == GDA_OK)
        status = open_queue(comm);
    unsigned members = (unsigned)comm->handle.members;
    size_t words = GDA_SIGNALS_AT(members, comm->handle.channels, members, 0), more = 0;
    if (status == GDA_OK)
        status = gda_collectives_plan(comm, words, &more);

    /* This is also the trial of whether the ranks share a host. */
    comm->alarms.backend = &gda_host_backend;
    GDA_TRY(gda_share(comm, GDA_STEP_CREATE, status, NULL, ALARM_BYTES, &comm->alarms));

    comm->control.backend = comm->backend;
    GDA_TRY(gda_share(comm, GDA_STEP_CREATE, GDA_OK, NULL, 8 * (words + more), &comm->control));
    GDA_TRY(gda_agree_on(comm, GDA_STEP_CREATE, write_tables(comm)));
    return gda_collectives_open(comm);
}
