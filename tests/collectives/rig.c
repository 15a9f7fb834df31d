/* Runs collectives on a chosen path, and makes one host look like several. */
#include "tests/collectives/rig.h"

#include <stdio.h>

#define PAINT 0x5a

unsigned rig_path;

void rig_choose(int *argc, char ***argv)
{
    ranks_choose(argc, argv);
    for (rig_path = 1; *argc > 1 && gda_path_name(rig_path); rig_path *= 2) {
        if (strcmp((*argv)[1], gda_path_name(rig_path)) == 0) {
            (*argv)[1] = **argv;
            ++*argv;
            --*argc;
            return;
        }
    }
    fprintf(stderr, "usage: %s host|gpu threads|processes PATH [TEST...]\n", **argv);
    exit(2);
}

static struct rig current;
static _Thread_local const struct rank *outer;

/* Makes the peer info of other hosts' ranks name a process and a socket that are not there. */
static gda_status gather_across_hosts(void *context, const void *mine, void *all, size_t bytes,
                                      uint64_t timeout)
{
    const struct gda_peer_info *own = &outer->comm->boot.peer_info[outer->rank];
    const char *named = memmem(mine, bytes, own->process, sizeof own->process);

    GDA_TRY(outer->comm->boot.exchange.all_gather(context, mine, all, bytes, timeout));
    if (!named || bytes < sizeof *own || bytes > 2 * sizeof *own)
        return GDA_OK;
    for (int rank = 0; rank < outer->size; rank++) {
        char *process = (char *)all + (size_t)rank * bytes + (named - (const char *)mine);
        char *ipc_address = process + offsetof(struct gda_peer_info, ipc_address) -
                            offsetof(struct gda_peer_info, process);
        if (current.hosts[rank] != current.hosts[outer->rank]) {
            process[0] ^= 1;
            ipc_address[1] = '!';
        }
    }
    return GDA_OK;
}

static int place_of(const int *team_of, int rank)
{
    int place = 0;

    for (int lower = 0; lower < rank; lower++)
        place += team_of[lower] == team_of[rank];
    return place;
}

int rig_crossings(const struct rank *self)
{
    const int *team_of = self->comm->boot.team_of;
    int crossings = 0;

    for (int rank = 0; rank < self->size; rank++) {
        const struct gda_net_peer *peer = &self->comm->net.peers[rank];
        crossings += team_of[rank] != team_of[self->rank] &&
                     place_of(team_of, rank) != place_of(team_of, self->rank) &&
                     (peer->state != GDA_PEER_IDLE || peer->channels);
    }
    return crossings;
}

static void run_body(struct rank *self)
{
    current.body(self);
    if (!current.separate_rails)
        return;
    ranks_barrier();
    CHECK(rig_crossings(self) == 0);
}

static void run_across_hosts(struct rank *self)
{
    struct rank inner = *self;
    gda_exchange exchange;
    gda_comm_options options = stage_options(self, &exchange);

    outer = self;
    options.paths = rig_path | GDA_PATH_MAPPED;
    options.team_size = current.team_size;
    options.channels = current.channels;
    options.reduce_order = current.radix ? GDA_REDUCE_ORDER_TREE : GDA_REDUCE_ORDER_DEFAULT;
    options.reduce_radix = current.radix;
    options.cross_nic = current.separate_rails ? GDA_SWITCH_OFF : GDA_SWITCH_ON;
    exchange.all_gather = gather_across_hosts;
    MUST(gda_comm_create(&options, &inner.comm));
    for (int rank = 0; rank < self->size; rank++) {
        bool same_host = current.hosts[rank] == current.hosts[self->rank];
        CHECK(inner.comm->boot.team_of[rank] == inner.comm->boot.team_of[self->rank]
                  ? same_host
                  : !same_host || current.team_size);
    }
    ranks_barrier();
    run_body(&inner);
    ranks_barrier();
    MUST(gda_comm_destroy(inner.comm));
}

void rig_run(struct rig rig)
{
    struct world world = {
        rig.size,           run_body,           .channels = rig.channels, .blocks = rig.blocks,
        .lanes = rig.lanes, .fails = rig.fails, .paths = rig_path,        .radix = rig.radix};

    current = rig;
    world.separate_rails = rig.separate_rails;
    if (rig.hosts) {
        world = (struct world){rig.size, run_across_hosts, .paths = GDA_PATH_MAPPED};
    } else if (rig.team_size && rig_path != GDA_PATH_MAPPED) {
        world.paths |= GDA_PATH_MAPPED;
        world.team_size = rig.team_size;
    }
    ranks_run(world);
}

struct rig_memory rig_memory(struct rank *self, size_t bytes)
{
    struct rig_memory memory = {0};

    MUST(self->comm->device.backend->alloc(bytes, &memory.block));
    memory.ordinary = memory.block.base;
    memory.window = stage_window(self, bytes);
    return memory;
}

struct rig_memory rig_registered(struct rank *self, size_t bytes)
{
    struct rig_memory memory = {.window = stage_window(self, bytes)};

    MUST(gda_mem_alloc(gda_comm_gpu(self->comm), bytes, (void **)&memory.ordinary));
    MUST(gda_buffer_register(self->comm, memory.ordinary, bytes, &memory.buffer));
    while (gda_buffer_status(memory.buffer) == GDA_PENDING)
        ranks_sleep(100);
    MUST(gda_buffer_status(memory.buffer));
    ranks_barrier();
    return memory;
}

void rig_free(struct rank *self, const struct rig_memory *memory)
{
    ranks_barrier();
    if (memory->buffer) {
        MUST(gda_buffer_deregister(memory->buffer));
        MUST(gda_mem_free(memory->ordinary));
    } else {
        self->comm->device.backend->free(&memory->block);
    }
    ranks_barrier();
}

void rig_limit_blocks(struct rank *self, unsigned blocks)
{
    self->comm->collectives.budget.blocks = (uint16_t)blocks;
    self->comm->collectives.budget.unshared = 0;
    self->comm->collectives.demand = UINT32_MAX;
}

void rig_shrink(struct rank *self)
{
    struct gda_limits *limits = &self->comm->collectives.limits;

    stage_limit_packets(self);
    limits->chunk = limits->all_to_all_chunk = on_gpu ? 2048 : 512;
    limits->net_slot = 4 * limits->chunk;
}

void rig_own_stream(struct rank *copy)
{
    MUST(copy->comm->device.backend->stream_open(&copy->stream));
    MUST(gda_private_stream_warm(copy->comm, copy->stream));
}

gda_status rig_launch(struct rank *self, const struct workload *work)
{
    gda_op op = GDA_SUM;

    MUST(workload_op(self->comm, work, &op));
    gda_status status = workload_launch(self->comm, work, op, self->stream);
    if (work->op == REFERENCE_MULSUM)
        MUST(gda_op_destroy(self->comm, op));
    return status;
}

void rig_check(struct rank *self, const struct workload *work)
{
    uint64_t wrong = 0;

    MUST(gda_comm_sync(self->comm, self->stream));
    MUST(workload_check(self->comm, work, &wrong));
    if (wrong)
        gda_fail(GDA_OK, "%llu wrong: func %d, count %llu, type %d, op %d, seed %llu, %d ranks",
                 (unsigned long long)wrong, work->func, (unsigned long long)work->count, work->type,
                 work->op, (unsigned long long)work->seed, self->size);
    CHECK(wrong == 0);
}

void rig_try(struct rank *self, const struct workload *work)
{
    MUST(workload_fill(self->comm, work));
    MUST(rig_launch(self, work));
    rig_check(self, work);
}

gda_activity rig_activity(const gda_comm *comm)
{
    gda_activity activity = {.struct_size = sizeof activity};

    MUST(gda_comm_activity(comm, &activity));
    return activity;
}

struct watcher {
    void (*watch)(const gda_comm *comm);
    const gda_comm *comm;
};

static void *watch_then_barrier(void *argument)
{
    const struct watcher *watcher = argument;

    watcher->watch(watcher->comm);
    ranks_barrier();
    return NULL;
}

void rig_watch(struct rank *self, const struct workload *work, void (*watch)(const gda_comm *comm))
{
    struct watcher watcher = {watch, self->comm};
    pthread_t thread;
    bool watched =
        self->rank == 0 && CHECK(pthread_create(&thread, NULL, watch_then_barrier, &watcher) == 0);

    if (!watched)
        ranks_barrier();
    MUST(rig_launch(self, work));
    MUST(gda_comm_sync(self->comm, self->stream));
    if (watched)
        pthread_join(thread, NULL);
}

void rig_paint(struct rank *self, char *start, size_t bytes)
{
    char *paint = malloc(bytes);

    MUST(paint ? GDA_OK : GDA_ERR_NO_MEMORY);
    ranks_copy(self, start, memset(paint, PAINT, bytes), bytes);
    free(paint);
}

bool rig_is_painted(struct rank *self, const char *start, size_t bytes)
{
    char *seen = malloc(bytes);

    MUST(seen ? GDA_OK : GDA_ERR_NO_MEMORY);
    ranks_copy(self, seen, start, bytes);
    bool painted = *seen == PAINT && memcmp(seen, seen + 1, bytes - 1) == 0;
    free(seen);
    return painted;
}
