/* Writes what a rank publishes at start-up, and checks that the ranks' records agree. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "dataplane/base/interfaces.h"
#include "dataplane/base/system.h"
#include "dataplane/bootstrap/bootstrap.h"

static uint64_t process_nonce;

static void draw_nonce(void)
{
    if (gda_random(&process_nonce, sizeof process_nonce) != GDA_OK)
        process_nonce = gda_now();
}

/* If they cannot be listed, connecting will say so. */
static unsigned count_interfaces(const char *patterns)
{
    struct gda_interface *all = NULL;
    unsigned count = 0;

    if (gda_interfaces(patterns, &all) != GDA_OK)
        return 0;
    for (const struct gda_interface *entry = all; *entry->name; entry++) {
        const struct gda_interface *first = all;
        while (strcmp(first->name, entry->name) != 0)
            first++;
        count += first == entry && !(entry->flags & IFF_LOOPBACK);
    }
    free(all);
    return count;
}

/* The RDMA NICs that the options name, or else the interfaces. At least 1. */
static unsigned count_nics(const gda_comm_options *options)
{
    unsigned count = 1;

    if (options->nics && options->paths & (GDA_PATH_DIRECT | GDA_PATH_VERBS))
        for (const char *at = options->nics; *at; at++)
            count += *at == ',';
    else if (options->interface && options->paths & GDA_PATH_TCP)
        count = count_interfaces(options->interface);
    return MIN(MAX(count, 1), GDA_MAX_NICS);
}

void gda_peer_info_write(const struct gda_bootstrap *boot, const gda_comm_options *given,
                         const struct gda_device *device, struct gda_peer_info *info)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    info->layout = GDA_LAYOUT;
    info->gpu = device->gpu >= 0;
    info->channels = boot->channels;
    info->nics = given->channels ? 0 : count_nics(&boot->options);
    info->fixed_blocks = given->blocks;
    info->capacity = device->capacity;
    info->paths = boot->options.paths;
    info->team_size = given->team_size;
    info->failover = gda_fails_over(boot);
    info->cross_nic = boot->options.cross_nic == GDA_SWITCH_ON;
    info->radix = gda_radix_of(&boot->options);
    info->rank = boot->rank;
    info->device = device->gpu;
    info->timeout = boot->timeout;
    /* Containers repeat process ids, and a fork repeats the nonce. */
    pthread_once(&once, draw_nonce);
    info->process[0] = process_nonce;
    info->process[1] = (uint64_t)getpid();
    memcpy(info->uuid, device->info.uuid, sizeof info->uuid);
    memcpy(info->bus_id, device->info.bus_id, sizeof info->bus_id);
    gethostname(info->host, sizeof info->host - 1);
}

static gda_status same(const char *what, uint32_t first, int rank, uint32_t theirs)
{
    if (first == theirs)
        return GDA_OK;
    return gda_fail(GDA_ERR_MISMATCH, "ranks disagree on %s: rank 0 has %u, and rank %d has %u",
                    what, first, rank, theirs);
}

static gda_status compare_all(const struct gda_bootstrap *boot)
{
    const struct gda_peer_info *all = boot->peer_info;

    for (int rank = 0; rank < boot->size; rank++) {
        if (all[rank].rank != rank)
            return gda_fail(GDA_ERR_MISMATCH, "the exchange's rank %d calls itself rank %d", rank,
                            all[rank].rank);
        GDA_TRY(same("the device layout", all[0].layout, rank, all[rank].layout));
        GDA_TRY(same("channels", all[0].channels, rank, all[rank].channels));
        GDA_TRY(same("blocks", all[0].fixed_blocks, rank, all[rank].fixed_blocks));
        if (all[rank].paths != all[0].paths)
            return gda_fail(GDA_ERR_MISMATCH, "ranks 0 and %d allow different paths", rank);
        GDA_TRY(same("the team size", all[0].team_size, rank, all[rank].team_size));
        GDA_TRY(same("failover", all[0].failover, rank, all[rank].failover));
        GDA_TRY(same("cross-nic", all[0].cross_nic, rank, all[rank].cross_nic));
        if (all[rank].radix != all[0].radix)
            return gda_fail(GDA_ERR_MISMATCH, "ranks 0 and %d disagree on the reduce %s", rank,
                            all[rank].radix && all[0].radix ? "radix" : "order");
        if (all[rank].gpu != all[0].gpu)
            return gda_fail(GDA_ERR_MISMATCH, "rank %d is on a GPU, but rank %d on host memory",
                            all[0].gpu ? 0 : rank, all[0].gpu ? rank : 0);
    }
    return GDA_OK;
}

/* All ranks have the same records, so all or none take the further step. */
static gda_status compare(struct gda_bootstrap *boot)
{
    gda_status status = compare_all(boot);

    return status == GDA_OK ? status : gda_agree_on(boot, GDA_STEP_CREATE, status);
}

/* FNV-1a of what compare_all compares. */
static uint64_t digest_of(const struct gda_peer_info *info)
{
    const uint32_t fields[] = {info->layout,   info->channels, info->fixed_blocks,
                               info->paths,    info->gpu,      info->team_size,
                               info->failover, info->radix,    info->cross_nic};
    uint64_t digest = UINT64_C(0xcbf29ce484222325);

    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        digest = (digest ^ fields[i]) * UINT64_C(0x100000001b3);
    return digest;
}

gda_status gda_peer_info_gather(struct gda_bootstrap *boot, gda_status mine,
                                const struct gda_peer_info *own)
{
    uint64_t digest = digest_of(own), nics = own->nics;
    uint64_t totals[GDA_TOTALS] = {own->edges, (uint64_t)own->peer_count, nics, ~nics, digest,
                                   ~digest};

    mine = gda_find_near(boot, mine);
    if (boot->exchange_broken)
        return mine;
    GDA_TRY(gda_bootstrap_gather_near(boot, GDA_STEP_CREATE, mine, own, sizeof *own,
                                      &boot->peer_info, totals));
    for (int rank = 0; !boot->tree && rank < boot->size; rank++) {
        const struct gda_peer_info *info = &boot->peer_info[rank];
        totals[0] += rank == boot->rank ? 0 : info->edges;
        totals[1] = MIN(totals[1], (uint64_t)info->peer_count);
        totals[2] = MIN(totals[2], info->nics);
        totals[3] = MIN(totals[3], ~(uint64_t)info->nics);
    }
    boot->totals = (struct gda_peer_totals){totals[0], (unsigned)totals[1], (unsigned)totals[2],
                                            (unsigned)~totals[3]};
    if (boot->near_count == boot->size)
        return compare(boot);
    if (totals[4] == ~totals[5])
        return GDA_OK;
    /* Some ranks disagree, and it takes all records to say which. */
    struct gda_peer_info *all = NULL;
    GDA_TRY(gda_bootstrap_gather(boot, GDA_STEP_CREATE, GDA_OK, own, sizeof *own, &all));
    memcpy(boot->peer_info, all, (size_t)boot->size * sizeof *all);
    free(all);
    return compare(boot);
}

void gda_learn_host(struct gda_bootstrap *boot, int rank, const char *host, uint64_t timeout)
{
    struct gda_peer_info *info = &boot->peer_info[rank];

    if (info->timeout)
        return;
    memcpy(info->host, host, sizeof info->host - 1);
    /* Pairs with the acquire in gda_timeout_of. */
    __atomic_store_n(&info->timeout, timeout, __ATOMIC_RELEASE);
}

gda_status gda_learn_all_hosts(struct gda_bootstrap *boot)
{
    struct {
        uint64_t timeout;
        char host[sizeof boot->peer_info->host];
    } own = {.timeout = gda_timeout_of(boot, boot->rank)}, *all = NULL;

    memcpy(own.host, boot->peer_info[boot->rank].host, sizeof own.host);
    GDA_TRY(gda_bootstrap_gather(boot, GDA_STEP_CONNECT, GDA_OK, &own, sizeof own, &all));
    for (int rank = 0; rank < boot->size; rank++)
        gda_learn_host(boot, rank, all[rank].host, all[rank].timeout);
    free(all);
    return GDA_OK;
}

bool gda_same_process(const struct gda_peer_info *a, const struct gda_peer_info *b)
{
    return memcmp(a->process, b->process, sizeof a->process) == 0;
}

bool gda_shares_runtime(const struct gda_bootstrap *boot)
{
    const struct gda_peer_info *all = boot->peer_info, *own = &all[boot->rank];

    for (const int *near = boot->near; own->gpu && near < boot->near + boot->near_count; near++)
        if (*near != boot->rank && gda_same_process(own, &all[*near]) &&
            memcmp(own->uuid, all[*near].uuid, sizeof own->uuid) == 0)
            return true;
    return false;
}

void gda_choose_channels(struct gda_bootstrap *boot)
{
    if (boot->totals.fewest_nics)
        boot->channels = boot->teams > 1 ? boot->totals.most_nics : 1;
}
