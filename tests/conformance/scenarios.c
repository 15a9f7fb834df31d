/* The kernels of the device API's tests, for every target. */
#include "tests/conformance/scenarios.h"

#include <gdactl/device.h>

#define ROUNDS 21
#define MILLISECOND 1000000
#define SOURCE 0
#define TARGET 4096
#define PACKETS 8192
#define ENTRIES 12288
#define MOST 3000

/* One group of the block, with the channels to its neighbours in a ring of ranks. */
struct actor {
    const struct scenario_args *args;
    gda_group group;
    unsigned index, count, data, credit;
    gda_channel next, previous;
    uint64_t area;
    char *memory;
};

GDA_DEVICE void expect(const struct actor *self, bool holds, unsigned line)
{
    if (self->index == 0 && self->group.rank == 0)
        gda_arch_add(&self->args->result->checks, 1);
    if (!holds)
        gda_arch_cas(&self->args->result->failed_line, 0, line);
}

#define EXPECT(condition) expect(self, condition, __LINE__)
#define DO(call) EXPECT((call) == GDA_OK)
#define REFUSED(call) EXPECT((call) == GDA_ERR_INVALID)
#define EACH_OF(i, count)                                                                          \
    for (uint64_t i = self->group.rank; (i) < (count); (i) += self->group.size)

#if GDA_GPU
#define SCENARIO static __device__ __attribute__((noinline)) void
#else
#define SCENARIO static void
#endif

GDA_DEVICE gda_place at(const struct actor *self, uint64_t offset)
{
    return gda_at(self->args->window, self->area + offset);
}

GDA_DEVICE gda_channel channel_to(const struct actor *self, int peer)
{
    return gda_channel_to(&self->args->comm, peer, self->index % self->args->comm.channels);
}

GDA_DEVICE char byte_of(const struct actor *self, int rank, unsigned round, uint64_t i)
{
    return (char)((i * 7 + (uint64_t)rank * 31 + round * 13 + self->index) % 255 + 1);
}

GDA_DEVICE uint64_t size_of(unsigned round)
{
    return round < 10 ? (0x40301810090807ULL << 8) >> 8 * (round % 8) & 0xff : round * 997 % MOST;
}

/* Each round takes the same bytes to the next rank in another way. */
SCENARIO send_to_next(const struct actor *self, unsigned way, uint64_t to, uint64_t from,
                      uint64_t bytes)
{
    gda_group group = self->group;
    gda_channel next = self->next;
    gda_increment one = gda_by(self->data, 1);
    gda_request request;
    gda_call deferred = {GDA_DEFER, &request}, rung = {GDA_RING, NULL};
    gda_entry *entries = (gda_entry *)(self->memory + ENTRIES);
    gda_list list = {self->args->window, self->args->window, entries, 3};
    char *theirs = (char *)gda_peer_pointer(next, at(self, to), bytes);

    if (way == 0) {
        DO(gda_put_signal(group, next, at(self, to), at(self, from), bytes, one, NULL));
    } else if (way == 1) {
        DO(gda_put(group, next, at(self, to), at(self, from), bytes, &deferred));
        DO(gda_signal(group, next, one, &rung));
        DO(gda_request_wait(group, next, &request, GDA_DEFAULT_TIMEOUT));
        DO(gda_request_test(group, next, &request));
    } else if (way == 2) {
        DO(gda_put(group, next, at(self, to), at(self, PACKETS), bytes, NULL));
        DO(gda_fence(group, next));
        DO(gda_put_signal(group, next, at(self, to), at(self, from), bytes, one, NULL));
    } else if (way == 3) {
        EACH_OF (i, 3) {
            uint64_t start = bytes * i / 3;
            gda_entry entry = {self->area + to + start, self->area + from + start,
                               bytes * (i + 1) / 3 - start};
            entries[2 - i] = entry;
        }
        DO(gda_put_list(group, next, list, one, NULL));
    } else {
        EXPECT((theirs != NULL) == (next.path == GDA_PATH_MAPPED && self->args->window.mapped));
        if (way == 4 && !theirs)
            DO(gda_put(group, next, at(self, to), at(self, from), bytes, NULL));
        EACH_OF (i, theirs && way == 4 ? bytes : 0)
            theirs[i] = self->memory[from + i];
        DO(gda_signal(group, next, one, NULL)); /* in the last way, it fetches them itself */
    }
    DO(gda_flush(group, next));
    EACH_OF (i, way == 5 ? 0 : bytes)
        self->memory[from + i] = 0;
}

SCENARIO ring(const struct actor *self)
{
    gda_group group = self->group;

    for (unsigned round = 0; round < 2 * ROUNDS; round++) {
        uint64_t bytes = size_of(round % ROUNDS), from = SOURCE + (round % 3 ? round % 17 : 0);
        uint64_t to = TARGET + 32 + (round % 2 ? round % 17 : round % 5 * 4);
        unsigned way = (round + self->args->launch) % 6;

        EACH_OF (i, bytes)
            self->memory[from + i] = byte_of(self, self->args->comm.rank, round, i);
        EACH_OF (i, bytes + 32)
            self->memory[to - 16 + i] = 0;
        DO(gda_signal(group, self->previous, gda_by(self->credit, 1), NULL));
        DO(gda_wait(group, self->next, gda_next(self->credit, 1), GDA_DEFAULT_TIMEOUT));
        send_to_next(self, way, to, from, bytes);
        DO(gda_wait(group, self->previous, gda_next(self->data, 1), GDA_DEFAULT_TIMEOUT));
        if (way == 5) {
            DO(gda_get(group, self->previous, at(self, to), at(self, from), bytes, NULL));
            DO(gda_flush(group, self->previous));
        }

        bool right = true;
        EACH_OF (i, bytes + 32)
            right &= self->memory[to - 16 + i] ==
                     (i - 16 < bytes ? byte_of(self, self->previous.peer, round, i - 16) : 0);
        EXPECT(right);
        DO(gda_signal(group, self->previous, gda_by(self->credit, 1), NULL));
        DO(gda_wait(group, self->next, gda_next(self->credit, 1), GDA_DEFAULT_TIMEOUT));
    }
}

GDA_DEVICE void trade_credit(const struct actor *self, gda_channel to, gda_channel from,
                             unsigned signal)
{
    DO(gda_signal(self->group, to, gda_by(signal, 1), NULL));
    DO(gda_wait(self->group, from, gda_next(signal, 1), GDA_DEFAULT_TIMEOUT));
}

/* In `put A; fence; put B; put C`, C must not overtake A either. */
SCENARIO fences(const struct actor *self)
{
    gda_group group = self->group;
    gda_call deferred = {GDA_DEFER, NULL};

    EACH_OF (i, 3 * 256)
        self->memory[SOURCE + i] = (char)('A' + i / 256);
    for (unsigned round = 0; round < ROUNDS; round++) {
        const gda_call *call = round % 2 ? &deferred : NULL;
        uint64_t bytes = round % 3 ? 256 : 8;
        DO(gda_put(group, self->next, at(self, TARGET), at(self, SOURCE), bytes, call));
        DO(gda_fence(group, self->next));
        DO(gda_put(group, self->next, at(self, PACKETS), at(self, SOURCE + 256), bytes, call));
        DO(gda_put(group, self->next, at(self, TARGET), at(self, SOURCE + 512), bytes, call));
        trade_credit(self, self->next, self->previous, self->data);
        bool right = true;
        EACH_OF (i, bytes) {
            right &= self->memory[TARGET + i] == 'C' && self->memory[PACKETS + i] == 'B';
            self->memory[TARGET + i] = self->memory[PACKETS + i] = 0;
        }
        EXPECT(right);
        trade_credit(self, self->previous, self->next, self->credit);
    }
}

/* Together the groups put more than any ring or queue holds, and none of it may start early. */
SCENARIO flood(const struct actor *self)
{
    unsigned words = TARGET / 8, puts = 12000 / self->count / words * words + words;
    uint64_t *source = (uint64_t *)(self->memory + SOURCE), stamp = self->args->launch + 1;
    gda_call deferred = {GDA_DEFER, NULL};
    bool right = true;

    EACH_OF (i, words)
        source[i] = stamp << 32 | i;
    for (unsigned i = 0; i < puts; i++) {
        /* Puts to one place need a fence between them. */
        if (i % words == 0)
            right &= gda_fence(self->group, self->next) == GDA_OK;
        unsigned from = i + words < puts ? 0 : i % words;
        right &= gda_put(self->group, self->next, at(self, TARGET + 8 * (i % words)),
                         at(self, SOURCE + 8 * from), 8, &deferred) == GDA_OK;
    }
    trade_credit(self, self->next, self->previous, self->data);
    EACH_OF (i, words)
        right &= source[words + i] == source[i];
    EXPECT(right);
    DO(gda_flush(self->group, self->next));
}

/* Every group of every rank adds into one word of rank 0. */
SCENARIO accumulate(const struct actor *self)
{
    const gda_dev_comm *comm = &self->args->comm;
    gda_channel root = channel_to(self, 0);
    gda_place word = gda_at(self->args->window, 8);
    /* An engine takes two copies for each one into a GPU. */
    int rounds = self->count > 8 ? 2 : ROUNDS;

    for (int round = 0; round < rounds; round++) {
        DO(gda_accumulate(self->group, root, word, 0, NULL));
        DO(gda_accumulate(self->group, root, word, -5, NULL));
        DO(gda_accumulate(self->group, root, word, INT64_MAX, NULL));
        DO(gda_accumulate(self->group, root, word, INT64_MAX, NULL));
    }
    DO(gda_signal(self->group, root, gda_by(self->data, 1), NULL));
    for (int rank = 0; comm->rank == 0 && rank < comm->size; rank++)
        DO(gda_wait(self->group, channel_to(self, rank), gda_next(self->data, 1), 0));
    gda_sync(gda_block());
    int64_t adders = (int64_t)self->count * comm->size * (self->args->launch + 1);
    EXPECT(((int64_t *)self->args->window.base)[1] == (comm->rank ? 0 : -7 * rounds * adders));
}

SCENARIO packets(const struct actor *self)
{
    for (unsigned round = 0; round < ROUNDS; round++) {
        uint64_t bytes = size_of(round) % (self->count > 8 ? 50 : 2000);
        uint32_t flag = self->args->launch * ROUNDS + round + 1;
        char *from = self->memory + SOURCE + round % 9, *to = self->memory + TARGET + round % 2;

        EACH_OF (i, bytes + 1) {
            from[i] = byte_of(self, self->args->comm.rank, round, i);
            to[i] = 0;
        }
        DO(gda_packet_put(self->group, self->next, at(self, PACKETS), from, bytes, flag));
        DO(gda_packet_wait(self->group, self->previous, to, at(self, PACKETS), bytes, flag, 0));
        bool right = true;
        EACH_OF (i, bytes + 1)
            right &= to[i] == (i < bytes ? byte_of(self, self->previous.peer, round, i) : 0);
        EXPECT(right);
        trade_credit(self, self->previous, self->next, self->credit);
    }
}

SCENARIO barrier(const struct actor *self)
{
    const gda_dev_comm *comm = &self->args->comm;
    /* Outside a team, a barrier costs a signal on every channel. */
    unsigned rounds = comm->connected == comm->members ? ROUNDS : 2 + ROUNDS / comm->channels;

    for (unsigned round = 0; round < rounds; round++) {
        self->memory[self->group.rank] = byte_of(self, comm->rank, round, self->group.rank);
        DO(gda_put(self->group, self->next, at(self, TARGET), at(self, 0), 1, NULL));
        DO(gda_barrier(self->group, comm, self->index));
        EXPECT(self->memory[TARGET] == byte_of(self, self->previous.peer, round, 0));
        /* What one peer has put to another is there for a third to get. */
        DO(gda_get(self->group, self->previous, at(self, PACKETS), at(self, TARGET), 1, NULL));
        DO(gda_flush(self->group, self->previous));
        EXPECT(self->memory[PACKETS] ==
               byte_of(self, (comm->rank + 2 * comm->size - 2) % comm->size, round, 0));
        for (int rank = 0; rank < comm->size; rank++) {
            unsigned lane = (self->group.rank + 1) % self->group.size;
            char *theirs = (char *)gda_peer_pointer(channel_to(self, rank), at(self, lane), 1);
            EXPECT(!theirs || *theirs == byte_of(self, rank, round, lane));
        }
        DO(gda_barrier(self->group, comm, self->index));
    }
}

/* A rank signals itself, so that what has arrived is known at every step. */
SCENARIO waits(const struct actor *self)
{
    gda_group group = self->group;
    gda_channel own = channel_to(self, self->args->comm.rank);
    uint64_t before = self->args->launch * (UINT64_C(5) << 32);

    DO(gda_test(group, own, gda_until(self->data, before)));
    EXPECT(gda_test(group, own, gda_until(self->data, before + 1)) == GDA_PENDING);
    EXPECT(gda_test(group, own, gda_until(self->data, UINT64_MAX)) == GDA_PENDING);
    EXPECT(gda_wait(group, own, gda_next(self->data, 1), MILLISECOND) == GDA_ERR_TIMEOUT);
    EXPECT(gda_packet_wait(group, own, NULL, at(self, PACKETS), 0, 9, 1) == GDA_ERR_TIMEOUT);
    DO(gda_signal(group, own, gda_by(self->data, 0), NULL));
    DO(gda_wait(group, own, gda_next(self->data, 0), GDA_FOREVER));
    DO(gda_put_signal(group, own, at(self, 0), at(self, 0), 0,
                      gda_by(self->data, UINT64_C(5) << 32), NULL));
    EXPECT(gda_test(group, own, gda_until(self->credit, 1)) == GDA_PENDING);
    DO(gda_wait(group, own, gda_next(self->data, UINT64_C(2) << 32), GDA_FOREVER));
    EXPECT(gda_test(group, own, gda_next(self->data, UINT64_C(4) << 32)) == GDA_PENDING);
    DO(gda_test(group, own, gda_next(self->data, UINT64_C(3) << 32)));
    DO(gda_wait(group, own, gda_until(self->data, before + (UINT64_C(5) << 32)), GDA_FOREVER));
}

#define AWAITED 70

/* Only the last entries, one for each rank, can come to hold. */
SCENARIO any(const struct actor *self)
{
    const gda_dev_comm *comm = &self->args->comm;
    unsigned size = (unsigned)comm->size, live = AWAITED - size, which = 0;
    gda_wait_entry entries[AWAITED];

    for (unsigned i = 0; i < AWAITED; i++) {
        gda_wait_entry entry = {(int)(i % size), self->index % comm->channels,
                                gda_next(self->data, i < live ? UINT64_MAX : 1)};
        entries[i] = entry;
    }
    for (unsigned round = 0; round < 3; round++) {
        unsigned seen = 0;
        EACH_OF (i, 1)
            self->memory[SOURCE] = byte_of(self, comm->rank, round, 0);
        for (int rank = 0; rank < comm->size; rank++)
            DO(gda_put_signal(self->group, channel_to(self, rank), at(self, TARGET + comm->rank),
                              at(self, SOURCE), 1, gda_by(self->data, 1), NULL));
        for (unsigned i = 0; i < size; i++) {
            DO(gda_wait_any(self->group, comm, entries, AWAITED, &which, GDA_DEFAULT_TIMEOUT));
            EXPECT(which >= live && which < AWAITED);
            EXPECT(self->memory[TARGET + which % size] == byte_of(self, which % size, round, 0));
            seen |= 1U << which % size;
        }
        EXPECT(seen == (1U << size) - 1);
        DO(gda_barrier(self->group, comm, self->index));
    }
    EXPECT(gda_wait_any(self->group, comm, entries, AWAITED, &which, 1) == GDA_ERR_TIMEOUT);
    DO(gda_barrier(self->group, comm, self->index));
    entries[37].condition = entries[38].condition = entries[64].condition =
        gda_until(self->data, 1);
    DO(gda_wait_any(self->group, comm, entries, AWAITED, &which, GDA_FOREVER));
    EXPECT(which == 37);
    entries[69].peer = comm->size;
    REFUSED(gda_wait_any(self->group, comm, entries, AWAITED, &which, GDA_FOREVER));
    entries[1].condition.signal = GDA_SIGNALS;
    REFUSED(gda_wait_any(self->group, comm, entries, 40, &which, GDA_FOREVER));
    REFUSED(gda_wait_any(self->group, comm, entries, 0, &which, GDA_FOREVER));
}

/* Puts rows to the next rank, and gets them back as a list. Neither may touch the gaps. */
SCENARIO rows(const struct actor *self)
{
    const uint64_t shapes[][4] = {/* to_stride, from_stride, bytes, count */
                                  {64, 32, 32, 9}, {11, 0, 7, 5},  {1040, 1025, 1024, 3},
                                  {0, 0, 8, 1},    {16, 16, 8, 0}, {0, 0, 0, UINT64_MAX}};
    gda_entry *entries = (gda_entry *)(self->memory + ENTRIES);

    for (unsigned round = 0; round < sizeof shapes / sizeof *shapes; round++) {
        const uint64_t *shape = shapes[round];
        gda_rows put = {at(self, TARGET), at(self, SOURCE), shape[0], shape[1], shape[2], shape[3]};
        gda_list list = {self->args->window, self->args->window, entries,
                         put.bytes ? put.count : 0};
        gda_request request;
        gda_call call = {0, &request};

        EACH_OF (i, TARGET) {
            self->memory[SOURCE + i] = byte_of(self, self->args->comm.rank, round, i);
            self->memory[TARGET + i] = self->memory[PACKETS + i] = 0;
        }
        EACH_OF (i, list.count) {
            uint64_t start = self->area + i * put.to_stride;
            gda_entry entry = {start + PACKETS, start + TARGET, put.bytes};
            entries[i] = entry;
        }
        trade_credit(self, self->previous, self->next, self->credit);
        DO(gda_put_strided(self->group, self->next, put, round % 2 ? &call : NULL));
        trade_credit(self, self->next, self->previous, self->data);
        trade_credit(self, self->previous, self->next, self->credit);
        DO(gda_get_list(self->group, self->next, list, &call));
        DO(gda_request_wait(self->group, self->next, &request, GDA_DEFAULT_TIMEOUT));

        bool right = true;
        EACH_OF (i, TARGET) {
            uint64_t row = put.to_stride ? i / put.to_stride : 0, column = i - row * put.to_stride;
            uint64_t from = row * put.from_stride + column;
            bool moved = row < put.count && column < put.bytes;
            right &= self->memory[TARGET + i] ==
                     (moved ? byte_of(self, self->previous.peer, round, from) : 0);
            right &= self->memory[PACKETS + i] == (moved ? self->memory[SOURCE + from] : 0);
        }
        EXPECT(right);
        trade_credit(self, self->next, self->previous, self->data);
    }
}

/* All groups send and consume on one signal, and each arrival goes to exactly one of them. */
SCENARIO consumers(const struct actor *self)
{
    gda_channel next = gda_channel_to(&self->args->comm, self->next.peer, 0);
    gda_channel previous = gda_channel_to(&self->args->comm, self->previous.peer, 0);

    for (int round = 0; round < ROUNDS; round++) {
        DO(gda_signal(self->group, next, gda_by(3, 1), NULL));
        DO(gda_wait(self->group, previous, gda_next(3, 1), GDA_DEFAULT_TIMEOUT));
    }
    DO(gda_barrier(gda_block(), &self->args->comm, 0));
    EXPECT(gda_test(self->group, previous, gda_next(3, 1)) == GDA_PENDING);
    DO(gda_barrier(gda_block(), &self->args->comm, 0));
}

SCENARIO bad_transfers(const struct actor *self, gda_channel channel, gda_place good, gda_place bad,
                       uint64_t bytes)
{
    gda_group group = self->group;

    REFUSED(gda_put(group, channel, bad, good, bytes, NULL));
    REFUSED(gda_put(group, channel, good, bad, bytes, NULL));
    REFUSED(gda_get(group, channel, bad, good, bytes, NULL));
    REFUSED(gda_put_signal(group, channel, good, bad, bytes, gda_by(0, 1), NULL));
    REFUSED(gda_accumulate(group, channel, bad, 1, NULL));
    gda_rows row = {bad, good, 0, 0, bytes, 1};
    REFUSED(gda_put_strided(group, channel, row, NULL));
    REFUSED(gda_packet_put(group, channel, bad, self->memory, bytes, 1));
    REFUSED(gda_packet_wait(group, channel, self->memory, bad, bytes, 1, GDA_FOREVER));
    EXPECT(!gda_peer_pointer(channel, bad, bytes));
}

/* The host checks afterwards that no byte has changed. */
SCENARIO bad_arguments(const struct actor *self)
{
    const struct scenario_args *args = self->args;
    gda_group group = self->group;
    gda_channel next = self->next;
    gda_place start = gda_at(args->window, 0), other = gda_at(args->window, 64);
    gda_call both = {GDA_DEFER | GDA_RING, NULL};
    gda_entry entries[2] = {{0, 64, 8}, {SCENARIO_BYTES - 4, 0, 8}};
    gda_list list = {args->window, args->window, entries, 2};
    gda_dev_comm stale = args->comm;

    bad_transfers(self, next, start, gda_at(args->window, SCENARIO_BYTES - 7), 8);
    bad_transfers(self, next, start, gda_at(args->window, SCENARIO_BYTES + 16), 0);
    bad_transfers(self, next, start, gda_at(args->window, UINT64_C(1) << 32), 8);
    bad_transfers(self, next, start, gda_at(args->window, UINT64_MAX - 15), 32);
    bad_transfers(self, next, start, gda_at(args->foreign, 0), 8);
    bad_transfers(self, gda_channel_to(&args->comm, -1, 0), start, other, 8);
    bad_transfers(self, gda_channel_to(&args->comm, args->comm.size, 0), start, other, 8);
    bad_transfers(self, gda_channel_to(&args->comm, 0, args->comm.channels), start, other, 8);
    REFUSED(gda_put(group, next, other, start, UINT64_MAX - 31, NULL));
    REFUSED(gda_packet_put(group, next, start, self->memory, UINT64_C(1) << 63, 1));
    /* In this window, rank r has 64 r bytes. */
    REFUSED(gda_put(group, next, gda_at(args->plain, 0), start, 64 * next.peer + 1, NULL));
    REFUSED(gda_get(group, next, gda_at(args->plain, 0), start, 64 * args->comm.rank + 1, NULL));
    REFUSED(gda_accumulate(group, next, gda_at(args->plain, 0), 1, NULL));
    REFUSED(gda_accumulate(group, next, gda_at(args->window, 4), 1, NULL));
    REFUSED(gda_put(group, next, other, start, 8, &both));
    REFUSED(gda_put_list(group, next, list, gda_by(0, 1), NULL));
    REFUSED(gda_get_list(group, next, list, NULL));
    /* The last row is past the end, the rows overlap, or an offset wraps round to the start. */
    const gda_rows bad_rows[] = {{other, start, SCENARIO_BYTES / 2, 8, 8, 3},
                                 {other, start, 8, SCENARIO_BYTES / 2, 8, 3},
                                 {other, start, 7, 8, 8, 2},
                                 {other, start, 8, UINT64_C(1) << 63, 8, 3},
                                 {other, start, 8, 8, 8, (UINT64_C(1) << 61) + 1}};
    GDA_NO_UNROLL
    for (unsigned i = 0; i < sizeof bad_rows / sizeof *bad_rows; i++)
        REFUSED(gda_put_strided(group, next, bad_rows[i], NULL));
    REFUSED(gda_put_signal(group, next, other, start, 8, gda_by(GDA_SIGNALS, 1), NULL));
    REFUSED(gda_signal(group, next, gda_by(GDA_SIGNALS, 1), NULL));
    REFUSED(gda_wait(group, next, gda_until(GDA_SIGNALS, 1), GDA_FOREVER));
    REFUSED(gda_packet_put(group, next, start, self->memory, 8, 0));
    REFUSED(gda_packet_put(group, next, gda_at(args->window, 8), self->memory, 8, 1));
    REFUSED(gda_barrier(group, &args->comm, GDA_BARRIERS));
    stale.layout++;
    EXPECT(gda_flush(group, gda_channel_to(&stale, 0, 0)) == GDA_ERR_LAYOUT);

    DO(gda_barrier(group, &args->comm, self->index));
    EXPECT(gda_test(group, self->previous, gda_until(0, 1)) == GDA_PENDING);
}

/* Two signals keep their order across a flush, and one comes before a barrier's end. */
SCENARIO signals(const struct actor *self)
{
    for (uint64_t round = 1; round <= ROUNDS; round++) {
        DO(gda_signal(self->group, self->next, gda_by(self->data, 1), NULL));
        DO(gda_flush(self->group, self->next));
        DO(gda_signal(self->group, self->next, gda_by(self->credit, 1), NULL));
        DO(gda_wait(self->group, self->previous, gda_next(self->credit, 1), GDA_DEFAULT_TIMEOUT));
        DO(gda_test(self->group, self->previous, gda_next(self->data, 1)));

        DO(gda_signal(self->group, self->next, gda_by(self->data, 1), NULL));
        DO(gda_barrier(self->group, &self->args->comm, self->index));
        DO(gda_test(self->group, self->previous, gda_next(self->data, 1)));
    }
}

/* Ranks are connected to those of their own parity only, so no member's number is its rank. */
SCENARIO unconnected(const struct actor *self)
{
    const gda_dev_comm *comm = &self->args->comm;

    EACH_OF (i, 1)
        self->memory[TARGET] = (char)(comm->rank + 1);
    for (int rank = 0; rank < comm->size; rank++)
        EXPECT(gda_put_signal(self->group, channel_to(self, rank), at(self, comm->rank),
                              at(self, TARGET), 1, gda_by(self->data, comm->rank + 1),
                              NULL) == ((rank ^ comm->rank) & 1 ? GDA_ERR_UNREACHABLE : GDA_OK));
    DO(gda_barrier(self->group, comm, self->index));
    for (int rank = comm->rank % 2; rank < comm->size; rank += 2) {
        DO(gda_test(self->group, channel_to(self, rank), gda_next(self->data, rank + 1)));
        EXPECT(self->memory[rank] == rank + 1);
    }
}

SCENARIO endless_waits(const struct actor *self)
{
    gda_status status = GDA_PENDING;

    if (self->args->comm.rank == 0)
        status = gda_wait(self->group, self->next, gda_until(0, 1), GDA_FOREVER);
    else if (self->args->comm.rank == 1)
        status = gda_packet_wait(self->group, self->next, NULL, at(self, 0), 0, 1, GDA_FOREVER);
    while (status == GDA_PENDING)
        status = gda_test(self->group, self->next, gda_until(0, 1));
    EXPECT(status == GDA_ERR_ABORTED);
}

/* Spins until every other rank has signalled, and then finds what their hosts have added. */
SCENARIO hog(const struct actor *self)
{
    const gda_dev_comm *comm = &self->args->comm;

    for (int rank = 1; rank < comm->size; rank++)
        DO(gda_wait(self->group, gda_channel_to(comm, rank, 0), gda_until(0, 1), 0));
    EXPECT(((int64_t *)self->args->window.base)[1] == -3 * (comm->size - 1));
}

GDA_DEVICE struct actor actor_of(const struct scenario_args *args)
{
    const gda_dev_comm *comm = &args->comm;
    gda_group block = gda_block();
    unsigned warp = GDA_WARP;
    unsigned each = args->grouping == BY_THREAD  ? 1
                    : args->grouping == BY_WARP  ? warp
                    : args->grouping == BY_BLOCK ? block.size
                                                 : 2 * warp;
    struct actor actor;

    actor.args = args;
    actor.group = args->grouping == BY_THREAD ? gda_thread()
                  : args->grouping == BY_WARP ? gda_warp()
                                              : block;
    actor.index = block.rank / each;
    if (args->grouping == BY_WARP_PAIR)
        actor.group = gda_warps(2 * actor.index, 2, 1 + actor.index);
    actor.count = (block.size + each - 1) / each;
    actor.data = actor.index / comm->channels * 2;
    actor.credit = actor.data + 1;
    actor.next = channel_to(&actor, (comm->rank + 1) % comm->size);
    actor.previous = channel_to(&actor, (comm->rank + comm->size - 1) % comm->size);
    actor.area = (uint64_t)actor.index * SCENARIO_AREA;
    actor.memory = args->window.base + actor.area;
    return actor;
}

GDA_KERNEL(play, struct scenario_args)
{
    const struct actor actor = actor_of(args), *self = &actor;

    switch (args->scenario) {
    case SCENARIO_NOTHING: break;
    case SCENARIO_RING: ring(self); break;
    case SCENARIO_FENCES: fences(self); break;
    case SCENARIO_FLOOD: flood(self); break;
    case SCENARIO_ACCUMULATE: accumulate(self); break;
    case SCENARIO_PACKETS: packets(self); break;
    case SCENARIO_BARRIER: barrier(self); break;
    case SCENARIO_SIGNALS: signals(self); break;
    case SCENARIO_WAITS: waits(self); break;
    case SCENARIO_ANY: any(self); break;
    case SCENARIO_ROWS: rows(self); break;
    case SCENARIO_CONSUMERS: consumers(self); break;
    case SCENARIO_BAD_ARGUMENTS: bad_arguments(self); break;
    case SCENARIO_UNCONNECTED: unconnected(self); break;
    case SCENARIO_ENDLESS_WAITS: endless_waits(self); break;
    case SCENARIO_HOG: hog(self); break;
    case SCENARIO_BRIEF_WAIT: {
        gda_status status = gda_wait(self->group, self->next, gda_until(0, 1), 300 * MILLISECOND);
        EXPECT(status == GDA_OK || status == GDA_ERR_TIMEOUT);
        break;
    }
    case SCENARIO_LONELY_BARRIER:
        EXPECT(gda_barrier(self->group, &args->comm, self->index) == GDA_ERR_TIMEOUT);
    }
}

/* Every size of block leaves the last warp short. */
#if GDA_GPU
gda_status scenario_launch_gpu(const struct scenario_args *args, void *stream)
{
    /* A channel has signals for eight groups. */
    unsigned rows =
        args->grouping == BY_THREAD && args->comm.channels < 10 ? args->comm.channels : 10;
    if (args->grouping == BY_WARP_PAIR)
        rows = 26;
    dim3 grid(args->blocks ? args->blocks : 1), block(8, args->blocks ? 64 : rows);

#ifdef __HIP__
    play<<<grid, block, 0, (hipStream_t)stream>>>(*args);
    return hipGetLastError() == hipSuccess ? GDA_OK : GDA_ERR_SYSTEM;
#else
    play<<<grid, block, 0, (cudaStream_t)stream>>>(*args);
    return cudaGetLastError() == cudaSuccess ? GDA_OK : GDA_ERR_SYSTEM;
#endif
}
#else
gda_status scenario_launch_cpu(const struct scenario_args *args, void *stream)
{
    (void)stream;
    return gda_cpu_launch(play, 1, args->grouping == BY_WARP_PAIR ? 14 : 6, args);
}
#endif
