/* Sends and receives, from the host and from inside a kernel. */
#include <sys/param.h>

#include "cli/bench/pattern.h"
#include "devkernels/launch/collectives.h"
#include "tests/collectives/in_kernel.h"
#include "tests/collectives/rig.h"

static gda_transfer sending(struct rank *self, char *data, size_t bytes, int peer, uint64_t seed)
{
    struct pattern pattern;

    pattern_of_inputs(&pattern, GDA_UINT8, GDA_SUM, seed, self->rank * self->size + peer, bytes);
    MUST(pattern_fill(self->comm, &pattern, data));
    return (gda_transfer){data, bytes, GDA_UINT8, peer, false};
}

static gda_transfer receiving(struct rank *self, char *data, size_t bytes, int peer)
{
    rig_paint(self, data, bytes + 1);
    return (gda_transfer){data, bytes, GDA_UINT8, peer, true};
}

static void check_received(struct rank *self, gda_transfer transfer, uint64_t seed)
{
    struct pattern pattern;
    uint64_t wrong = 0;

    MUST(gda_comm_sync(self->comm, self->stream));
    pattern_of_inputs(&pattern, GDA_UINT8, GDA_SUM, seed, transfer.peer * self->size + self->rank,
                      transfer.count);
    MUST(pattern_check(self->comm, &pattern, transfer.data, &wrong));
    CHECK(wrong == 0 && rig_is_painted(self, (char *)transfer.data + transfer.count, 1));
}

static size_t messages, longest; /* each way between any two ranks, and a bound on their bytes */

static size_t bytes_of(int from, int to, size_t nth)
{
    uint64_t random = reference_random(nth, (uint64_t)from, (uint64_t)to);
    return random % 4 ? (random >> 8) % longest : 0;
}

/* Each rank lists its transfers in an order of its own, in which single calls would deadlock. */
static void shuffled_group(struct rank *self)
{
    size_t lanes = 2 * (size_t)self->size, count = lanes * messages;
    struct rig_memory memory = rig_memory(self, count * (longest + 1));
    gda_transfer *transfers = calloc(count, sizeof *transfers);
    size_t *nths = calloc(count, sizeof *nths), next[2 * GDA_MAX_TEAM] = {0};

    MUST(transfers && nths ? GDA_OK : GDA_ERR_NO_MEMORY);
    /* Pipes that shared a ring or a count would then meet in it many times. */
    if (self->comm->boot.forwards)
        self->comm->collectives.pipes.inter_bytes = 4096;
    for (size_t i = 0; i < count; i++) {
        size_t lane = reference_random(i / 8, (uint64_t)self->rank, 0) % lanes;
        while (next[lane] == messages)
            lane = (lane + 1) % lanes;
        int peer = (int)lane / 2;
        bool in_window = reference_random(i, (uint64_t)self->rank, 1) % 2;
        char *data = (in_window ? memory.window : memory.ordinary) + i * (longest + 1);
        nths[i] = next[lane]++;
        transfers[i] =
            lane % 2 ? receiving(self, data, bytes_of(peer, self->rank, nths[i]), peer)
                     : sending(self, data, bytes_of(self->rank, peer, nths[i]), peer, nths[i]);
    }
    ranks_barrier();
    MUST(gda_send_recv(transfers, count, NULL, self->comm, self->stream));
    for (size_t i = 0; i < count; i++)
        if (transfers[i].receive)
            check_received(self, transfers[i], nths[i]);
    free(nths);
    free(transfers);
    rig_free(self, &memory);
}

/* Rank 1 sends all before it receives any, so rank 0 must serve its whole list at once. */
static void long_list_against_single_calls(struct rank *self)
{
    enum {
        EACH_WAY = 70
    };
    char *data = stage_window(self, 2 * EACH_WAY * 16);
    gda_transfer transfers[2 * EACH_WAY], *receives = transfers + EACH_WAY;

    for (size_t i = 0; i < EACH_WAY; i++) {
        transfers[i] = sending(self, data + 16 * i, 8, !self->rank, i);
        receives[i] = receiving(self, data + 16 * (EACH_WAY + i), 8, !self->rank);
    }
    ranks_barrier();
    if (self->rank == 0)
        MUST(gda_send_recv(transfers, COUNT_OF(transfers), NULL, self->comm, self->stream));
    for (size_t i = 0; self->rank == 1 && i < COUNT_OF(transfers); i++)
        MUST(gda_send_recv(&transfers[i], 1, NULL, self->comm, self->stream));
    for (size_t i = 0; i < EACH_WAY; i++)
        check_received(self, receives[i], i);
}

/* Rank 0 takes in all at once, while each of the others must wait for the next one's turn. */
static void group_against_a_chain(struct rank *self)
{
    char *data = stage_window(self, 1024);
    gda_transfer receives[3], send = sending(self, data, 50, 0, 0);
    int last = self->size - 1;

    for (int peer = 1; peer <= last; peer++)
        receives[peer - 1] = receiving(self, data + 64 * peer, 50, peer);
    ranks_barrier();
    if (self->rank == 0) {
        MUST(gda_send_recv(receives, (size_t)last, NULL, self->comm, self->stream));
        for (int i = 0; i < last; i++)
            check_received(self, receives[i], 0);
        return;
    }
    if (self->rank < last)
        MUST(gda_recv(NULL, 0, GDA_INT8, self->rank + 1, self->comm, self->stream));
    MUST(gda_send_recv(&send, 1, NULL, self->comm, self->stream));
    if (self->rank > 1)
        MUST(gda_send(NULL, 0, GDA_INT8, self->rank - 1, self->comm, self->stream));
    MUST(gda_comm_sync(self->comm, self->stream));
}

static void shuffle(size_t each_way, size_t bound, struct rig rig)
{
    messages = each_way;
    longest = bound;
    rig.body = shuffled_group;
    rig_run(rig);
}

static void a_group_cannot_deadlock_on_its_order(void)
{
    shuffle(2, 375000, (struct rig){3, .channels = 3, .team_size = 2});
    rig_run((struct rig){2, long_list_against_single_calls, .lanes = 2});
    /* More than a kernel's arguments hold, and more pipes than its shared memory does. */
    shuffle(21, 3400, (struct rig){5, .team_size = 3});
    shuffle(1, 9000, (struct rig){GDA_SMEM_WORK_QUEUES / 2 + 1, .lanes = 2, .team_size = 9});
}

static uint64_t operations_to(const struct rank *self, int peer)
{
    uint64_t sum = 0;

    for (unsigned channel = 0; channel < self->comm->boot.channels; channel++) {
        gda_counters counters = {.struct_size = sizeof counters};
        MUST(gda_comm_counters(self->comm, peer, channel, &counters));
        sum += counters.operations;
    }
    return sum;
}

/* The rings are as short as those of a job of a thousand ranks. Each end is in a window or not. */
static void pass_long_transfers_on(struct rank *self)
{
    const size_t bytes = 5000003;
    struct rig_memory memory = rig_memory(self, 2 * bytes + 2);
    int next = (self->rank + 1) % self->size, before = (self->rank + self->size - 1) % self->size;
    char *rooms = self->comm->collectives.pipes.net_window.base + self->comm->collectives.rooms_at;

    self->comm->collectives.pipes.inter_bytes = 4096;
    for (uint64_t round = 0; round < 4; round++) {
        gda_transfer both[] = {
            sending(self, round & 1 ? memory.ordinary : memory.window, bytes, next, round),
            receiving(self, (round & 2 ? memory.ordinary : memory.window) + bytes, bytes, before)};
        uint64_t earlier = operations_to(self, next);
        rig_paint(self, rooms, 4096);
        ranks_barrier();
        MUST(gda_send_recv(both, 2, NULL, self->comm, self->stream));
        check_received(self, both[1], round);
        CHECK(operations_to(self, next) - earlier < bytes / 32768);
        CHECK(rig_is_painted(self, rooms, 4096) == (!round && !self->comm->rma.stage_on_host));
        ranks_barrier();
    }
    rig_free(self, &memory);
}

/* The first receives tell the sender of the buffer, and are staged until it has answered. */
static void pass_registered_on(struct rank *self)
{
    const size_t bytes = 300003;
    char *rooms = self->comm->collectives.pipes.net_window.base + self->comm->collectives.rooms_at;

    self->comm->collectives.pipes.inter_bytes = 4096;
    for (uint64_t round = 0; round < 2; round++) {
        struct rig_memory memory = rig_registered(self, 2 * bytes + 2);
        bool staged[2] = {true, true};
        for (uint64_t seed = 0; seed < 1000 && (staged[0] || staged[1]); seed++) {
            gda_transfer both[] = {sending(self, memory.ordinary, bytes, !self->rank, seed),
                                   receiving(self, memory.ordinary + bytes, bytes, !self->rank)};
            rig_paint(self, rooms, 4096);
            ranks_barrier();
            MUST(gda_send_recv(both, 2, NULL, self->comm, self->stream));
            check_received(self, both[1], seed);
            bool own = !rig_is_painted(self, rooms, 4096) && !self->comm->rma.stage_on_host;
            MUST(gda_comm_share(self->comm, &own, sizeof own, staged));
        }
        CHECK(!staged[0] && !staged[1]);
        rig_free(self, &memory);
    }
}

/* A send's buffer is offered at once, and its deregistration must outlast the failure. */
static void free_after_a_timeout(struct rank *self)
{
    const size_t bytes = 300003;
    struct rig_memory memory = rig_registered(self, bytes);
    gda_transfer_options options = {sizeof options, .timeout = GDA_SECOND / 50};

    self->comm->collectives.pipes.inter_bytes = 4096;
    if (self->rank == 0) {
        gda_send_recv(&(gda_transfer){memory.ordinary, bytes, GDA_UINT8, 1, false}, 1, &options,
                      self->comm, self->stream);
        CHECK_FAILS(gda_comm_sync(self->comm, self->stream), GDA_ERR_TIMEOUT, "rank 1");
    }
    rig_free(self, &memory);
}

static void long_transfers_stay_in_registered_buffers(void)
{
    if (rig_path == GDA_PATH_MAPPED)
        return;
    rig_run((struct rig){2, pass_registered_on, .channels = 2});
    rig_run((struct rig){2, free_after_a_timeout, .fails = true});
}

static void long_transfers_between_teams_have_long_pieces_and_stay_in_windows(void)
{
    if (rig_path != GDA_PATH_MAPPED)
        rig_run((struct rig){3, pass_long_transfers_on, .channels = 2});
}

/* Nine lanes of a CPU are three warps: enough for these ranks' transfers to have one each. */
static void small_transfers_end_in_any_order(void)
{
    for (size_t bound = 30; bound < 100000; bound *= 14)
        shuffle(1, bound, (struct rig){3, .blocks = 2, .lanes = 9});
    shuffle(1, 5000, (struct rig){8, .lanes = 1});
    rig_run((struct rig){4, group_against_a_chain, .lanes = 9});
    rig_run((struct rig){4, group_against_a_chain, .lanes = 5});
}

/* Returns whether rank 0's transfer left anything in its ring at rank 1. */
static bool passes_through_staging(struct rank *self, char *data, size_t bytes, uint64_t seed)
{
    gda_dev_pipes pipes;
    gda_transfer transfer =
        self->rank ? receiving(self, data, bytes, 0) : sending(self, data, bytes, 1, seed);

    MUST(gda_comm_pipes(self->comm, &pipes));
    char *ring = (char *)pipes.comm.control + pipes.intra_at + GDA_PIPE_PACKET_AREA + GDA_PIPE_HEAD;
    rig_paint(self, ring, pipes.intra_bytes);
    ranks_barrier();
    MUST(gda_send_recv(&transfer, 1, NULL, self->comm, self->stream));
    if (self->rank)
        check_received(self, transfer, seed);
    MUST(gda_comm_sync(self->comm, self->stream));
    return !rig_is_painted(self, ring, pipes.intra_bytes);
}

static void read_or_stage(struct rank *self)
{
    const size_t most = 2 * GDA_ZERO_COPY_PIECE + 77;
    struct rig_memory memory = rig_memory(self, most + 16);

    for (size_t i = 0; i < 4; i++) {
        bool from_window = i % 2;
        char *data = (from_window != self->rank ? memory.window : memory.ordinary) + 5 * self->rank;
        bool staged = passes_through_staging(self, data + i, i < 2 ? 100 : most, i);
        CHECK(self->rank == 0 || staged != from_window);
    }
    rig_free(self, &memory);
}

static void a_send_from_a_window_is_read_where_it_lies(void)
{
    rig_run((struct rig){2, read_or_stage, .blocks = 1, .team_size = 2});
}

static void run_as_given(struct rank *self, const struct in_kernel *args, unsigned blocks,
                         gda_status due)
{
    uint64_t statuses[GDA_MAX_PIPES];

#ifdef GDA_TEST_GPU
    if (on_gpu)
        CHECK(in_kernel_on_gpu(args, blocks, self->stream));
#endif
    if (!on_gpu)
        CHECK(in_kernel_on_cpu(args, blocks));
    gda_comm_sync(self->comm, self->stream);
    ranks_copy(self, statuses, args->statuses, blocks * sizeof *statuses);
    for (unsigned block = 0; block < blocks; block++)
        CHECK(statuses[block] == due);
}

static void run_in_kernel(struct rank *self, struct in_kernel *args, unsigned blocks,
                          gda_status due)
{
    MUST(gda_comm_pipes(self->comm, &args->pipes));
    run_as_given(self, args, blocks, due);
}

/* On a GPU, the first launch grows the stacks, and for that waits for every running kernel. */
static void load_kernel(struct rank *self, struct in_kernel args)
{
    run_as_given(self, &args, 1, GDA_ERR_LAYOUT);
    ranks_barrier();
}

/* Rank 0 uses the host's call, at times from a window, and the others a kernel of their own. */
static void around_a_ring(struct rank *self)
{
    static const struct {
        size_t bytes, signal_bytes;
        unsigned blocks;
    } cases[] = {{0, 0, 2},      {1, 0, 2},      {37, 1, 1},
                 {5000, 100, 2}, {700001, 0, 1}, {700001, 40000, 2}};
    struct rig_memory memory = rig_memory(self, 1500000);
    int next = (self->rank + 1) % self->size, before = (self->rank + self->size - 1) % self->size;

    load_kernel(self, (struct in_kernel){.statuses = (uint64_t *)memory.window});
    for (size_t i = 0; i < 2 * COUNT_OF(cases); i++) {
        size_t bytes = cases[i / 2].bytes, first = self->rank == 1 && i % 2;
        struct in_kernel args = {
            .options = {sizeof args.options, .blocks = cases[i / 2].blocks,
                        .signal_bytes = cases[i / 2].signal_bytes},
            .together = i % 2 == 0,
            .by_warps = self->rank == 2,
            .statuses = (uint64_t *)memory.window,
        };
        char *source = i % 2 ? memory.window + 1024 : memory.ordinary;
        args.transfers[first] = sending(self, source + i, bytes, next, i);
        args.transfers[!first] = receiving(self, memory.ordinary + 750000, bytes, before);
        ranks_barrier();
        if (self->rank == 0)
            MUST(gda_send_recv(args.transfers, 2, &args.options, self->comm, self->stream));
        else
            run_in_kernel(self, &args, 3, GDA_OK);
        check_received(self, args.transfers[!first], i);
    }
    rig_free(self, &memory);
}

static void kernels_and_hosts_meet_with_any_options(void)
{
    rig_run((struct rig){3, around_a_ring, .channels = 2, .team_size = 2});
}

static const struct mismatch {
    gda_transfer_options options;
    size_t more;
    gda_type type;
    const char *text;
} disputes[] =
    {
        {.more = 1, .text = "recv: ranks 0 and 1 disagree on the count"},
        {.type = GDA_UINT8, .text = "recv: ranks 0 and 1 disagree on the type"},
        {.options.blocks = 2, .text = "recv: ranks 0 and 1 disagree on the options"},
        {.options.signal_bytes = 64, .text = "disagree on the options"},
        {.options.timeout = 50 * GDA_SECOND, .text = "disagree on the options"},
},
  *mismatch;
static int odd_one;

static void disagree(struct rank *self)
{
    char *data = stage_window(self, 4096);
    struct mismatch own = self->rank == odd_one ? *mismatch : (struct mismatch){0};
    gda_transfer transfer = {data, 1000 + own.more, own.type, !self->rank, self->rank};

    own.options.struct_size = sizeof own.options;
    rig_paint(self, data, 4096);
    gda_send_recv(&transfer, 1, &own.options, self->comm, self->stream);
    CHECK_FAILS(gda_comm_sync(self->comm, self->stream), GDA_ERR_MISMATCH, mismatch->text);
}

static void ends_that_disagree_both_get_an_error(void)
{
    for (mismatch = disputes; mismatch < disputes + COUNT_OF(disputes); mismatch++)
        for (odd_one = 0; odd_one < 2; odd_one++)
            rig_run((struct rig){2, disagree, .fails = true});
}

/* The first rank and the last send to each other. Their forwarders make no call. */
static void send_across_rails(struct rank *self)
{
    struct rig_memory memory = rig_memory(self, 100000);
    gda_transfer_options buffered = {sizeof buffered, .buffered = true};
    int last = self->size - 1, peer = last - self->rank;

    self->comm->collectives.pipes.inter_bytes = 4096;
    for (uint64_t i = 0; i < 24; i++) {
        size_t bytes = i % 12 < 10 ? 100 : 99999;
        gda_transfer one = (i < 12) == !self->rank ? sending(self, memory.window, bytes, peer, i)
                                                   : receiving(self, memory.window, bytes, peer);
        /* A GPU's copies can wait for kernels, which would be waiting for this rank. */
        if (on_gpu)
            ranks_barrier();
        if (self->rank % last)
            continue;
        MUST(gda_send_recv(&one, 1, &buffered, self->comm, self->stream));
        MUST(gda_comm_sync(self->comm, self->stream));
        if (one.receive)
            check_received(self, one, i);
    }
    ranks_barrier();
    MUST(gda_comm_barrier(self->comm, self->stream));
    MUST(gda_comm_sync(self->comm, self->stream));
    if (self->rank % last == 0)
        CHECK_FAILS(gda_host_flush((gda_host_channel){self->comm, peer, 0}), GDA_ERR_UNREACHABLE,
                    "not connected");
    rig_free(self, &memory);
}

static void the_team_forwards_sends_to_other_rails(void)
{
    if (rig_path == GDA_PATH_MAPPED)
        return;
    rig_run((struct rig){4, send_across_rails, .team_size = 2, .separate_rails = true});
    rig_run((struct rig){4, around_a_ring, .channels = 2, .team_size = 2, .separate_rails = true});
    shuffle(2, 30000, (struct rig){9, .team_size = 3, .separate_rails = true});
}

static void sends_keep_to_rails_between_unequal_teams(void)
{
    if (rig_path == GDA_PATH_MAPPED)
        return;
    rig_run((struct rig){4, send_across_rails, .hosts = "abbb", .separate_rails = true});
    /* Rank 2 has a team of its own. Its piece and its credit both go through rank 0. */
    rig_run((struct rig){4, around_a_ring, .hosts = "aaba", .separate_rails = true});
    shuffle(2, 30000, (struct rig){5, .channels = 2, .team_size = 3, .separate_rails = true});
    shuffle(2, 20000, (struct rig){9, .team_size = 4, .separate_rails = true});
    shuffle(2, 20000, (struct rig){9, .hosts = "abcbcacbc", .separate_rails = true});
}

static void wait_in_vain(struct rank *self)
{
    gda_transfer transfer = {stage_window(self, 8), 8, GDA_INT8, 1, true};
    gda_transfer_options options = {sizeof options, .timeout = GDA_SECOND / 50};

    if (self->rank == 0)
        gda_send_recv(&transfer, 1, &options, self->comm, self->stream);
    gda_comm_sync(self->comm, self->stream);
    ranks_barrier();
    if (self->rank == 1)
        gda_send(transfer.data, 8, GDA_INT8, 0, self->comm, self->stream);
    CHECK_FAILS(gda_comm_sync(self->comm, self->stream), GDA_ERR_TIMEOUT,
                "recv: rank 0 gave up waiting for rank 1");
}

/* The last sender comes after the timeout, but well within it of the one before. */
static void come_one_by_one(struct rank *self)
{
    char *data = stage_window(self, 32);
    gda_transfer_options options = {sizeof options, .timeout = 2 * GDA_SECOND};
    gda_transfer transfers[3];

    for (int i = 0; i < 3; i++)
        transfers[i] =
            (gda_transfer){data + 8 * i, 8, GDA_INT8, self->rank ? 0 : i + 1, !self->rank};
    ranks_barrier();
    ranks_sleep(700000U * (unsigned)self->rank);
    MUST(gda_send_recv(transfers, self->rank ? 1 : 3, &options, self->comm, self->stream));
    CHECK(gda_comm_sync(self->comm, self->stream) == GDA_OK);
}

static void a_timeout_needs_a_standstill_and_names_the_absent_end(void)
{
    rig_run((struct rig){2, wait_in_vain, .fails = true});
    if (rig_path == GDA_PATH_MAPPED)
        rig_run((struct rig){4, come_one_by_one, .lanes = 9});
}

static void await_the_stuck_transfer(const gda_comm *comm)
{
    gda_activity seen;

    while (!(seen = rig_activity(comm)).call)
        ranks_sleep(100);
    CHECK(strcmp(seen.call, "send") == 0 || strcmp(seen.call, "recv") == 0);
}

static void be_watched(struct rank *self)
{
    char *data = stage_window(self, 2 << 20);

    for (size_t count = 4; count <= 1 << 20; count <<= 18) {
        struct workload work = {GDA_FUNC_SEND, GDA_INT8, .count = count, .send = data,
                                .recv = data + count};
        rig_watch(self, &work, await_the_stuck_transfer);
        CHECK(!rig_activity(self->comm).call);
    }
}

static void another_thread_sees_a_waiting_transfer(void)
{
    rig_run((struct rig){2, .body = be_watched});
}

/* One buffer goes to both ranks, and arrives right behind itself. */
static const gda_transfer_options buffered = {sizeof buffered, .buffered = true};

static void make_buffered(struct rank *self, gda_transfer transfer)
{
    MUST(gda_send_recv(&transfer, 1, &buffered, self->comm, self->stream));
}

/* Both ranks send first, and overwrite what they sent before either receives. */
static void send_first(struct rank *self, char *data, size_t bytes, uint64_t sends)
{
    for (uint64_t nth = 0; nth < sends; nth++) {
        make_buffered(self, sending(self, data, bytes, 1 - self->rank, bytes + nth));
        MUST(gda_comm_sync(self->comm, self->stream));
    }
    for (uint64_t nth = 0; nth < sends; nth++) {
        gda_transfer transfer = receiving(self, data, bytes, 1 - self->rank);
        make_buffered(self, transfer);
        check_received(self, transfer, bytes + nth);
    }
}

static void buffer_sends(struct rank *self)
{
    const size_t most = GDA_BUFFERED_BYTES;
    struct rig_memory memory = rig_memory(self, 6 * most);
    int peer = 1 - self->rank;

    for (size_t round = 0; round < 4; round++) {
        char *data = round % 2 ? memory.window : memory.ordinary;
        send_first(self, data, 1000 * round, GDA_PIPE_CELLS - round);
        send_first(self, data + round, most - round, 1);

        /* A send that must wait for the ring leaves the receives of its call free to empty it. */
        gda_transfer first = sending(self, data, round < 2 ? most : 8, peer, 1);
        gda_transfer rest[] = {sending(self, data + most, round < 2 ? 8 : 2 * most, peer, 2),
                               receiving(self, memory.ordinary + 3 * most, first.count, peer)};
        gda_transfer last = receiving(self, memory.window + 3 * most, rest[0].count, peer);
        if (on_gpu)
            ranks_barrier();
        make_buffered(self, first);
        gda_transfer all[] = {rest[0], rest[1], last};
        MUST(gda_send_recv(all, round < 2 ? 2 : 3, &buffered, self->comm, self->stream));
        if (round < 2)
            make_buffered(self, last);
        check_received(self, rest[1], 1);
        check_received(self, last, 2);
    }
    rig_free(self, &memory);
}

static void a_buffered_send_ends_before_its_receive_is_posted(void)
{
    rig_run((struct rig){2, .body = buffer_sends});
    rig_run((struct rig){2, buffer_sends, .channels = 2, .blocks = 2, .lanes = 5});
}

/* Each end makes its transfers by the packets' own kernel, beside a long one, or in its kernel. */
static void send_packets(struct rank *self)
{
    const size_t most = GDA_PIPE_PACKET_BYTES + 1, longer = 3 * GDA_BUFFERED_BYTES;
    struct rig_memory memory = rig_memory(self, 2 * longer + 4 * most);
    struct in_kernel args = {
        .options = buffered, .together = true, .statuses = (uint64_t *)memory.window};
    char *own = memory.ordinary + 4 * most;

    load_kernel(self, args);
    for (uint64_t seed = 0; seed < 45; seed++) {
        uint64_t random = reference_random(seed, (uint64_t)self->rank, 0);
        size_t bytes = seed < 9 ? most - seed : reference_random(seed, 0, 1) % most >> seed % 4 * 3;
        char *data = memory.ordinary + random % 2 * (random >> 8) % 8;
        gda_transfer all[] = {
            sending(self, data, bytes, 1 - self->rank, seed),
            receiving(self, data + roundup(most, 8), bytes, 1 - self->rank),
            {own, longer, GDA_UINT8, self->rank, false},
            {own + longer, longer, GDA_UINT8, self->rank, true},
        };
        uint64_t way = self->rank ? seed % 3 : seed / 3 % 3;
        memcpy(args.transfers, all, sizeof args.transfers);
        args.by_warps = random >> 16 & 1;
        if (on_gpu)
            ranks_barrier();
        if (way == 2)
            run_in_kernel(self, &args, 1, GDA_OK);
        else
            MUST(gda_send_recv(all, way ? 4 : 2, &buffered, self->comm, self->stream));
        check_received(self, all[1], seed);
    }
    rig_free(self, &memory);
}

/* A flag that stayed would be taken for a new one 2^32 sends later. */
static void renew_packets(struct rank *self)
{
    const size_t sends = GDA_PIPE_CELLS * GDA_PIPE_PACKET_BYTES / 8;
    uint64_t words[GDA_PIPE_PACKET_AREA / 8];
    gda_dev_pipes pipes;

    for (size_t i = 0; i < 2 * sends; i++)
        make_buffered(self, (gda_transfer){NULL, 0, GDA_UINT8, 0, i % 2});
    MUST(gda_comm_sync(self->comm, self->stream));
    MUST(gda_comm_pipes(self->comm, &pipes));
    ranks_copy(self, words, (char *)pipes.comm.control + pipes.intra_at, sizeof words);
    for (size_t i = 0; i < COUNT_OF(words); i++)
        CHECK(8 * i % GDA_PIPE_PACKET_CELL < GDA_PIPE_HEAD || words[i] >> 32);
}

static void small_buffered_sends_go_by_packets(void)
{
    rig_run((struct rig){2, send_packets, .lanes = 9});
    rig_run((struct rig){2, send_packets, .lanes = 1});
    rig_run((struct rig){1, renew_packets, .lanes = 1});
}

static size_t sent_bytes, awaited_bytes;

static void disagree_after_one(struct rank *self)
{
    char *data = stage_window(self, 4 * GDA_BUFFERED_BYTES);
    gda_transfer_options options = {sizeof options, .blocks = 1, .buffered = true};
    gda_transfer transfer = {data, 8, GDA_UINT8, 1 - self->rank, self->rank};

    MUST(gda_send_recv(&transfer, 1, &options, self->comm, self->stream));
    transfer.count = self->rank ? awaited_bytes : sent_bytes;
    gda_send_recv(&transfer, 1, &options, self->comm, self->stream);
    if (self->rank)
        CHECK_FAILS(gda_comm_sync(self->comm, self->stream), GDA_ERR_MISMATCH, "on the count");
    ranks_barrier();
}

static void a_buffered_send_of_another_size_is_an_error(void)
{
    static const size_t sizes[] = {8, 9, GDA_PIPE_PACKET_BYTES + 1, 2 * GDA_BUFFERED_BYTES};

    for (size_t i = 0; i < COUNT_OF(sizes) * COUNT_OF(sizes); i++) {
        sent_bytes = sizes[i / COUNT_OF(sizes)];
        awaited_bytes = sizes[i % COUNT_OF(sizes)];
        if (sent_bytes != awaited_bytes)
            rig_run((struct rig){2, disagree_after_one, .fails = true});
    }
}

static void share_a_source(struct rank *self)
{
    char *data = stage_window(self, 256);
    gda_transfer all[] = {
        {data, 64, GDA_INT8, 0, false},     {data, 64, GDA_INT8, 1, false},
        {data + 64, 64, GDA_INT8, 0, true}, {data + 128, 64, GDA_INT8, 1, true},
        {data + 1, 0, GDA_INT8, 0, true},   {data + 65, 0, GDA_INT8, 0, false},
    };

    rig_paint(self, data, 64);
    ranks_barrier();
    MUST(gda_send_recv(all, self->rank ? 4 : 6, NULL, self->comm, self->stream));
    MUST(gda_comm_sync(self->comm, self->stream));
    CHECK(rig_is_painted(self, data, 192));
}

static void sends_and_empty_transfers_may_overlap(void)
{
    rig_run((struct rig){2, share_a_source, .lanes = 9});
}

static void refusals(struct rank *self)
{
    gda_comm *comm = self->comm;
    char *data = stage_window(self, 4096);
    gda_transfer good = {data + 1024, 8, GDA_INT32, !self->rank, self->rank};
    struct in_kernel args = {
        .transfers = {good, good}, .together = true, .statuses = (uint64_t *)data};

    load_kernel(self, args);
    CHECK_FAILS(gda_send(data, 1, GDA_INT8, 2, comm, NULL), GDA_ERR_INVALID, "send: the peer is 2");
    CHECK_FAILS(gda_recv(NULL, 1, GDA_INT8, 0, comm, NULL), GDA_ERR_INVALID, "recv: data is");
    CHECK_FAILS(gda_send(data, 1, (gda_type)14, 0, comm, NULL), GDA_ERR_INVALID, "not a gda_type");
    CHECK_FAILS(gda_send(data, SIZE_MAX / 4 + 2, GDA_INT32, 0, comm, NULL), GDA_ERR_INVALID,
                "too many");
    CHECK_FAILS(gda_send_recv(&good, 1, &(gda_transfer_options){sizeof args.options, .blocks = 17},
                              comm, NULL),
                GDA_ERR_INVALID, "17 blocks");
    CHECK_FAILS(gda_send_recv(&good, GDA_MAX_TRANSFERS + 1, NULL, comm, NULL), GDA_ERR_INVALID,
                "not 4097");
    for (size_t i = 0; i < 4; i++) {
        /* The short send must not hide the long transfer before it. */
        gda_transfer three[] = {{data + 31, 1, GDA_INT8, 0, i != 0},
                                {data + i / 3, i == 3, GDA_INT8, 0, false},
                                {data, 8, GDA_INT32, 1, i % 2 == 0}};
        CHECK_FAILS(gda_send_recv(three, 3, NULL, comm, NULL), GDA_ERR_INVALID, "overlaps another");
    }
    args.transfers[1].peer = -1;
    run_in_kernel(self, &args, 1, GDA_ERR_INVALID);
    args.transfers[1] = (gda_transfer){data + 2, 1, GDA_INT32, 0, false};
    run_in_kernel(self, &args, 1, GDA_ERR_INVALID);
    args.transfers[1] = good;
    args.options.blocks = 17;
    run_in_kernel(self, &args, 1, GDA_ERR_INVALID);

    good = self->rank ? receiving(self, data, 100, 0) : sending(self, data, 100, 1, 0);
    MUST(self->rank ? gda_recv(data, 100, GDA_UINT8, 0, comm, self->stream)
                    : gda_send(data, 100, GDA_UINT8, 1, comm, self->stream));
    if (self->rank)
        check_received(self, good, 0);
}

static void bad_arguments_are_refused_and_harm_nothing(void)
{
    rig_run((struct rig){2, .body = refusals});
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(a_group_cannot_deadlock_on_its_order),
        TEST(small_transfers_end_in_any_order),
        TEST(long_transfers_between_teams_have_long_pieces_and_stay_in_windows),
        TEST(long_transfers_stay_in_registered_buffers),
        TEST(the_team_forwards_sends_to_other_rails),
        TEST(sends_keep_to_rails_between_unequal_teams),
        TEST(a_send_from_a_window_is_read_where_it_lies),
        TEST(kernels_and_hosts_meet_with_any_options),
        TEST(ends_that_disagree_both_get_an_error),
        TEST(a_timeout_needs_a_standstill_and_names_the_absent_end),
        TEST(another_thread_sees_a_waiting_transfer),
        TEST(a_buffered_send_ends_before_its_receive_is_posted),
        TEST(small_buffered_sends_go_by_packets),
        TEST(a_buffered_send_of_another_size_is_an_error),
        TEST(sends_and_empty_transfers_may_overlap),
        TEST(bad_arguments_are_refused_and_harm_nothing),
    };
    rig_choose(&argc, &argv);
#ifndef GDA_TEST_GPU
    if (on_gpu)
        suite_skip("its kernel is built only with CUDA");
#endif
    return SUITE_RUN(argc, argv, tests);
}
