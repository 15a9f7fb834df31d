/*
 * Replays a collective's schedules on SimGrid, and prints the simulated time. Rails share no link,
 * so it simulates the first, which also carries the signatures. The GDA_* variables apply.
 * Where the groups below the top level are alike, it simulates only the first, whose ranks then get
 * from themselves what they would get from the others.
 *
 * usage: simulate rails|namespaces OP HOSTS RANKS_PER_HOST SIZE
 */
#include <simgrid/actor.h>
#include <simgrid/engine.h>
#include <simgrid/host.h>
#include <simgrid/semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/queue.h>

#include "ctrl/client/settings.h"
#include "dataplane/base/error.h"
#include "dataplane/collectives/describe.h"

/* More chunks than credits let a neighbour get ahead by. */
#define RING 32U
#define SIGNATURES ((struct gda_rail_chunk){.signs = true})

/* In seconds and bytes. The switch does not block, and queues messages at their outgoing port. */
static const struct network {
    const char *name;
    gda_memory memory;
    double rate, latency, launch, team_latency;
    uint64_t payload, header; /* of a packet */
    uint64_t trailer;         /* of a message, for its signal */
} networks[] =
    {
        /* RoCE at 400 Gb/s, with the latencies of NCCL's model for its tree. */
        {"rails", GDA_MEMORY_GPU, 50e9, 5e-6, 6.8e-6, 0.6e-6, 4096, 82, 106},
        /* TCP at 400 Mb/s, with an acknowledgement for every 16 packets. */
        {"namespaces", GDA_MEMORY_HOST, 50e6, 50e-6, 0, 0, 1448, 70, 64},
},
  *network;

/* The messages of one hop and chunk, or its credits, that have been sent to a block. */
struct arrivals {
    int count;
    double latest;
};

struct block {
    unsigned team, number;
    struct arrivals *arrivals, *awaited;
    int expected;
    sg_sem_t complete;
};

struct message {
    STAILQ_ENTRY(message) entry;
    struct block *to;
    struct arrivals *arrivals;
    uint64_t bytes;
};

/* One direction of a team's link to the switch. */
struct link {
    sg_host_t from, to;
    STAILQ_HEAD(, message) queue;
    sg_sem_t queued;
};

static struct team {
    struct gda_schedule schedule;
    struct gda_team_path path;
    struct block *blocks;
    struct link up, down;
    uint64_t sent;
} *teams;

static struct gda_limits limits;
static unsigned simulated; /* teams */
static double end;
static uint64_t messages, unfinished;

static void *allocate(size_t count, size_t size)
{
    void *memory = calloc(count, size);

    if (!memory)
        abort();
    return memory;
}

static struct arrivals *arrivals_of(const struct block *block, int hop, struct gda_rail_chunk chunk)
{
    uint32_t ring = MIN(teams->schedule.chunks, RING);
    return &block->arrivals[(uint32_t)hop * (ring + 1) + (chunk.signs ? ring : chunk.index % ring)];
}

static void enqueue(struct link *link, struct message *message)
{
    STAILQ_INSERT_TAIL(&link->queue, message, entry);
    sg_sem_release(link->queued);
}

static void run_link(int argc, char **argv)
{
    struct link *link = sg_actor_self_get_data();

    (void)argc, (void)argv;
    sg_actor_daemonize(sg_actor_self());
    for (;;) {
        sg_sem_acquire(link->queued);
        struct message *message = STAILQ_FIRST(&link->queue);
        struct block *to = message->to;
        STAILQ_REMOVE_HEAD(&link->queue, entry);
        sg_host_sendto(link->from, link->to, (double)message->bytes);
        if (link != &teams[to->team].down) {
            enqueue(&teams[to->team].down, message);
            continue;
        }
        message->arrivals->latest = simgrid_get_clock() + network->latency;
        if (++message->arrivals->count == to->expected && to->awaited == message->arrivals)
            sg_sem_release(to->complete);
        free(message);
    }
}

static bool is_mirrored(int level)
{
    return simulated < limits.shape.teams && level == limits.levels.top;
}

static void post(const struct block *block, int level, int position, int hop,
                 struct gda_rail_chunk chunk, uint64_t bytes)
{
    struct team *team = &teams[block->team];
    struct message *message = allocate(1, sizeof *message);
    unsigned peer = is_mirrored(level)
                        ? block->team
                        : gda_neighbour_team(&limits.levels, team->path, level, (unsigned)position);

    message->to = &teams[peer].blocks[block->number];
    message->arrivals = arrivals_of(message->to, hop, chunk);
    message->bytes = bytes + howmany(bytes, network->payload) * network->header + network->trailer;
    team->sent += bytes;
    messages++;
    enqueue(&team->up, message);
}

enum side {
    SEND,
    RECEIVE,
};

/* Each hop's leaves have the number after the credits', which is the one after the last hop's. */
static void exchange(struct block *block, enum side side, int number, struct gda_rail_chunk chunk)
{
    const struct gda_schedule *schedule = &teams[block->team].schedule;
    int hops = gda_hops(schedule);
    bool credits = number == hops;
    struct gda_hop hop = gda_hop_at(schedule, credits ? 0 : number % (hops + 1));
    int expected = 0;

    hop.to_leaves = number > hops;
    for (int level = hop.level; level <= (credits ? schedule->top : hop.level); level++) {
        const struct gda_level *group = &schedule->levels[level];
        for (int entry = 0; entry < group->size - 1; entry++) {
            int other = gda_position_in_turn(group, entry);
            int from = side == SEND && !is_mirrored(level) ? group->position : other,
                to = group->position + other - from;
            uint64_t bytes = credits ? 0 : gda_message_of(schedule, hop, chunk, from, to).bytes;
            if (!credits && gda_sends_signature(schedule, hop, chunk, from, to, bytes))
                bytes += 16;
            expected += credits || bytes;
            if (side == SEND && (credits || bytes))
                post(block, level, other, number, chunk, bytes);
        }
    }
    if (side == SEND || !expected)
        return;
    struct arrivals *arrivals = arrivals_of(block, number, chunk);
    block->expected = expected;
    block->awaited = arrivals;
    if (arrivals->count < expected)
        sg_sem_acquire(block->complete);
    block->awaited = NULL;
    arrivals->count = 0;
    if (arrivals->latest > simgrid_get_clock())
        sg_actor_sleep_until(arrivals->latest);
}

/* As gda_hop_exchange. */
static void take_hop(struct block *block, enum side side, int number, struct gda_rail_chunk chunk)
{
    const struct gda_schedule *schedule = &teams[block->team].schedule;
    struct gda_hop hop = gda_hop_at(schedule, number);

    if (side == RECEIVE)
        exchange(block, RECEIVE, number, chunk);
    if (gda_has_leaves(schedule, hop, chunk) && (hop.direction == GDA_UP) == (side == SEND)) {
        exchange(block, SEND, gda_hops(schedule) + 1 + number, chunk);
        exchange(block, RECEIVE, gda_hops(schedule) + 1 + number, chunk);
    }
    if (side == SEND)
        exchange(block, SEND, number, chunk);
}

/* A block reads `bytes` from each member, and has an equal share of the team's links. */
static void work_in_team(const struct gda_schedule *schedule, uint64_t bytes)
{
    const struct gda_costs *costs = gda_costs_of(limits.shape);
    double members = limits.shape.members;
    double own = (double)bytes * members / (double)costs->block_rate;
    double links = (double)bytes * (members - 1) * schedule->blocks / (double)costs->team_rate;

    sg_actor_sleep_for((members > 1) * network->team_latency + MAX(own, links) / 1e9);
}

/* As gda_hierarchical_step. */
static void take_step(struct block *block, int stage, uint32_t index)
{
    const struct gda_schedule *schedule = &teams[block->team].schedule;
    struct gda_rail_chunk chunk = gda_rail_chunk_at(schedule, block->number, index);
    int last = gda_hops(schedule);

    if (stage)
        take_hop(block, RECEIVE, stage - 1, chunk);
    if (!stage) {
        work_in_team(schedule, gda_reduces(schedule) ? chunk.bytes : 0);
    } else if (stage == last) {
        work_in_team(schedule, schedule->func == GDA_FUNC_REDUCE_SCATTER ? 0 : chunk.bytes);
    } else if (stage <= schedule->top + 1 && gda_reduces(schedule)) {
        double bytes =
            (double)gda_held_at(schedule, stage, chunk).bytes * schedule->levels[stage - 1].size;
        sg_actor_sleep_for(bytes / (double)gda_costs_of(limits.shape)->block_rate / 1e9);
    }
    if (stage < last) {
        take_hop(block, SEND, stage, chunk);
    } else if (schedule->has_credits) {
        if (index)
            exchange(block, RECEIVE, last, (struct gda_rail_chunk){.index = index - 1});
        exchange(block, SEND, last, (struct gda_rail_chunk){.index = index});
    }
}

static void run_block(int argc, char **argv)
{
    struct block *block = sg_actor_self_get_data();
    uint32_t chunks = teams->schedule.chunks, stages = (uint32_t)gda_hops(&teams->schedule) + 1;

    (void)argc, (void)argv;
    sg_actor_sleep_for(network->launch);
    for (uint32_t hop = 0; teams->schedule.agrees_first && hop + 1 < stages; hop++) {
        take_hop(block, SEND, (int)hop, SIGNATURES);
        take_hop(block, RECEIVE, (int)hop, SIGNATURES);
    }
    for (uint32_t step = 0; step + 1 < chunks + stages; step++)
        for (uint32_t stage = 0; stage < stages; stage++)
            if (step - stage < chunks)
                take_step(block, (int)stage, step - stage);
    end = simgrid_get_clock();
    unfinished--;
}

static void start(sg_host_t host, xbt_main_func_t code, void *data)
{
    sg_actor_t actor = sg_actor_init("actor", host);

    sg_actor_set_data(actor, data);
    sg_actor_start(actor, code, 0, NULL);
}

static sg_host_t host_numbered(unsigned number)
{
    char name[16];

    snprintf(name, sizeof name, "%u", number);
    return sg_host_by_name(name);
}

static void start_link(struct link *link, sg_host_t from, sg_host_t to)
{
    *link = (struct link){from, to, .queued = sg_sem_init(0)};
    STAILQ_INIT(&link->queue);
    start(from, run_link, link);
}

/* A second host stands for the team's port of the switch. */
static void start_team(const struct gda_described_call *call, unsigned number)
{
    struct team *team = &teams[number];
    sg_host_t host = host_numbered(2 * number), port = host_numbered(2 * number + 1);

    team->schedule = gda_described_schedule(&limits, call, number);
    team->path = gda_team_path_of(&limits.levels, number);
    team->blocks = allocate(team->schedule.blocks, sizeof *team->blocks);
    start_link(&team->up, host, port);
    start_link(&team->down, port, host);
    for (unsigned i = 0; i < team->schedule.blocks; i++, unfinished++) {
        size_t kinds = 2 * (size_t)gda_hops(&team->schedule) + 1;
        team->blocks[i] = (struct block){
            number, i,
            allocate(kinds * (MIN(team->schedule.chunks, RING) + 1), sizeof(struct arrivals)),
            .complete = sg_sem_init(0)};
        start(host, run_block, &team->blocks[i]);
    }
}

static void open_simulator(char *program)
{
    char *words[] = {program,
                     "--log=root.thres:warning",
                     "--cfg=network/model:CM02",
                     "--cfg=network/crosstraffic:0",
                     "--cfg=network/TCP-gamma:0",
                     "--cfg=surf/precision:1e-12",
                     "--cfg=contexts/stack-size:64",
                     "--cfg=contexts/guard-size:0",
                     NULL};
    int count = sizeof words / sizeof *words - 1, platform = memfd_create("platform", 0);
    char path[32];

    simgrid_init(&count, words);
    dprintf(platform,
            "<?xml version='1.0'?>"
            "<!DOCTYPE platform SYSTEM 'https://simgrid.org/simgrid.dtd'>"
            "<platform version='4.1'>"
            "<cluster id='rail' prefix='' suffix='' radical='0-%u' speed='1f' bw='%.0fBps' lat='0s'"
            " sharing_policy='SPLITDUPLEX'/></platform>",
            2 * simulated - 1, network->rate);
    snprintf(path, sizeof path, "/proc/self/fd/%d", platform);
    simgrid_load_platform(path);
}

static gda_status take_call(char **words, struct gda_described_call *call, gda_comm_options *comm)
{
    static const enum gda_func funcs[] = {GDA_FUNC_REDUCE_SCATTER, GDA_FUNC_ALL_GATHER,
                                          GDA_FUNC_ALL_REDUCE, GDA_FUNC_BROADCAST, GDA_FUNC_REDUCE};
    static const char *const names[] = {"reduce_scatter", "all_gather", "all_reduce", "broadcast",
                                        "reduce"};
    gda_job_options job = {.struct_size = sizeof job};
    uint64_t hosts = 0, per_host = 0;

    for (size_t i = 0; i < sizeof networks / sizeof *networks; i++)
        network = strcmp(words[0], networks[i].name) == 0 ? &networks[i] : network;
    GDA_TRY(parse_count("HOSTS", words[2], 2, 1 << 16, &hosts));
    GDA_TRY(parse_count("RANKS_PER_HOST", words[3], 1, 16, &per_host));
    GDA_TRY(parse_size("SIZE", words[4], &call->bytes));
    GDA_TRY(settings_from_environment(&job));
    settings_to_comm_options(&job, comm);
    call->hosts = (unsigned)hosts;
    call->per_host = (unsigned)per_host;
    for (size_t i = 0; network && i < sizeof funcs / sizeof *funcs; i++) {
        if (strcmp(words[1], names[i]) == 0) {
            comm->memory = network->memory;
            call->func = funcs[i];
            call->bytes /= i < 2 ? hosts * per_host : 1;
            return GDA_OK;
        }
    }
    return gda_fail(GDA_ERR_INVALID, "there is no such network or collective");
}

int main(int argc, char **argv)
{
    gda_comm_options options = {.struct_size = sizeof options};
    struct gda_described_call call = {.options = &options};
    uint64_t most = 0;

    if (argc != 6 || take_call(argv + 1, &call, &options) != GDA_OK) {
        fprintf(stderr, "%s\nusage: simulate rails|namespaces OP HOSTS RANKS_PER_HOST SIZE\n",
                argc == 6 ? gda_last_error() : "it takes five arguments");
        return 2;
    }
    limits = gda_described_limits(&call);
    const struct gda_levels *levels = &limits.levels;
    bool alike = levels->top && !levels->pass_bits && call.func != GDA_FUNC_BROADCAST &&
                 call.func != GDA_FUNC_REDUCE &&
                 gda_described_schedule(&limits, &call, 0).has_credits;
    simulated = limits.shape.teams / (alike ? levels->most[levels->top] : 1);
    open_simulator(*argv);
    teams = allocate(simulated, sizeof *teams);
    for (unsigned team = 0; team < simulated; team++)
        start_team(&call, team);
    simgrid_run();
    for (unsigned team = 0; team < simulated; team++)
        most = MAX(most, teams[team].sent);
    if (unfinished)
        fprintf(stderr, "simulate: %llu blocks never ended\n", (unsigned long long)unfinished);
    else
        printf("simulated: %s, %u ranks, %s: %.1f us, %llu messages, %.1f%% of the busiest link\n",
               argv[2], limits.shape.ranks, argv[5], 1e6 * end, (unsigned long long)messages,
               100 * (double)most / network->rate / end);
    return unfinished != 0;
}
