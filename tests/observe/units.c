/* Clocks, the trace's ring, and the judgement of stragglers and of waits, on made-up figures. */
#include "cli/job/diagnose.h"
#include "ctrl/protocol/describe.h"
#include "ctrl/server/state.h"
#include "dataplane/comm.h"
#include "tests/support/suite.h"

#include <stdlib.h>
#include <string.h>

static void a_drifting_clock_is_followed(void)
{
    struct gda_clock_bounds other = {0}, same = {0};
    unsigned short seed[3] = {1, 2, 3};

    for (uint64_t now = GDA_SECOND; now < 600 * GDA_SECOND; now += GDA_SECOND / 4) {
        /* 50 ppm fast, and set back by an hour halfway. One answer in ten is 20 ms late. */
        int64_t offset = (int64_t)(now / 20000) - (now < 300 * GDA_SECOND ? 0 : 3600000000000);
        uint64_t out = 20000 + (uint64_t)nrand48(seed) % 20000;
        uint64_t back = now % (10 * GDA_SECOND / 4) == GDA_SECOND / 4 ? 20000000 : 30000;
        gda_clock_bounds_add(&other, now - out, now + (uint64_t)offset, now + back);
        gda_clock_bounds_add(&same, now - out, now, now + back);
        CU_ASSERT_FATAL(llabs(gda_clock_offset(&other) - offset) < 40000);
        CU_ASSERT_FATAL(gda_clock_offset(&same) == 0);
    }
}

static void ranks_are_listed_as_ranges(void)
{
    struct rank_ranges few = {0}, many = {0};

    for (int rank = 0; rank < 200000; rank++) {
        if (rank < 3 || rank == 5)
            rank_ranges_add(&few, rank);
        if (rank >= 100000 && rank % 4)
            rank_ranges_add(&many, rank);
    }
    CU_ASSERT_STRING_EQUAL(rank_ranges_text(&few), "ranks 0-2, 5");
    CU_ASSERT_STRING_EQUAL(rank_ranges_text(&many),
                           "ranks 100001-100003, 100005-100007, "
                           "100009-100011, 100013-100015, 100017-100019 and 74985 more");
}

static gda_comm *traced_comm(void)
{
    gda_comm *comm = NULL;

    gda_comm_create(&(gda_comm_options){sizeof(gda_comm_options), .memory = GDA_MEMORY_HOST},
                    &comm);
    CU_ASSERT_FATAL(comm && gda_private_trace_start(comm) == GDA_OK);
    return comm;
}

static void an_overrun_ring_keeps_its_newest_calls(void)
{
    const uint64_t made = GDA_TRACE_CALLS + 1000;
    gda_comm *comm = traced_comm();
    struct gda_traced_call call;
    uint64_t due = 1001, last_end = gda_now();
    char data[8] = "";

    for (uint64_t number = 1; number <= made; number++)
        gda_all_reduce(data, data, number % 7, GDA_INT8, GDA_MAX, comm, NULL);
    for (; gda_private_trace_read(comm, &call, 1); due++, last_end = call.end) {
        CU_ASSERT_FATAL(call.call.number == due);
        CU_ASSERT_FATAL(gda_private_call_names(call.call.label).bytes == due % 7);
        CU_ASSERT_FATAL(last_end <= call.arrival && call.arrival <= call.end);
    }
    CU_ASSERT(due == made + 1 && last_end <= gda_now());
    gda_comm_destroy(comm);
}

enum {
    RANKS = 8
};

/* Returns the stragglers, as a mask, after rounds of 2 s and 20 calls. In each, `late` gives the
 * mask of ranks that come 30 ms late to every call. */
static unsigned stragglers_after(const unsigned *late, int rounds, uint64_t *per_call)
{
    struct rank_entry entries[RANKS] = {0};
    struct service service = {.job = {.size = RANKS, .joined = RANKS}, .entries = entries};
    unsigned short seed[3] = {4, 5, 6};
    unsigned found = 0;

    for (int round = -1; round < rounds; round++) {
        for (int rank = 0; rank < RANKS; rank++) {
            struct rank_summary *summary = &entries[rank].summary;
            bool waits = round >= 0 && late[round] && !(late[round] >> rank & 1);
            summary->state = RANK_JOINED;
            summary->report.clock += 2 * GDA_SECOND;
            summary->report.traffic.collectives += 20;
            summary->report.traffic.waited +=
                (uint64_t)(200 + nrand48(seed) % 20 + (waits ? 600 : 0)) * GDA_MILLISECOND;
        }
        service.observer.round_due = 0;
        stragglers_step(&service);
    }
    for (int rank = 0; rank < RANKS; rank++)
        found |= (unsigned)(entries[rank].summary.straggle.permille > 0) << rank;
    *per_call = entries[found ? __builtin_ctz(found) : 0].summary.straggle.per_call;
    free(service.observer.rounds);
    return found;
}

static void only_a_persistent_straggler_is_named(void)
{
    uint64_t late;

    CU_ASSERT(stragglers_after((unsigned[]){8, 8, 0, 8, 8}, 5, &late) == 8);
    CU_ASSERT(late > 29 * GDA_MILLISECOND && late < 31 * GDA_MILLISECOND);
    CU_ASSERT(stragglers_after((unsigned[]){15, 15, 15, 15}, 4, &late) == 15);
    CU_ASSERT(stragglers_after((unsigned[20]){0}, 20, &late) == 0);
    CU_ASSERT(stragglers_after((unsigned[]){1, 2, 4, 1, 2, 1, 4}, 7, &late) == 0);
    CU_ASSERT(stragglers_after((unsigned[]){8, 8, 8, 8, 8, 0, 0}, 7, &late) == 0);
}

/* Four ranks on hosts a to d, all in one collective. Each waits for the rank that is its digit. */
static struct rank_summary summaries[4];

static void make_waits(const char *peers)
{
    memset(summaries, 0, sizeof summaries);
    for (int rank = 0; rank < 4; rank++) {
        struct activity_report *activity = &summaries[rank].report.activity;
        summaries[rank].state = RANK_JOINED;
        summaries[rank].host[0] = (char)('a' + rank);
        activity->calls->number = 1;
        if (peers[rank] != '-')
            *activity->waits =
                (struct wait_report){.age = 9 * GDA_SECOND, .peer = peers[rank] - '0'};
    }
}

static bool finds_only(const char *text)
{
    struct found_job job = {.summary = {.size = 4, .liveness = DEFAULT_LIVENESS},
                            .ranks = summaries};
    struct diagnosis diagnosis;

    diagnose(&job, &diagnosis);
    return text ? diagnosis.count == 1 && strstr(diagnosis.each->text, text) : !diagnosis.count;
}

static void waits_lead_to_their_cause(void)
{
    make_waits("123-");
    CU_ASSERT(finds_only("Rank 3 on d holds up rank 2: it is not waiting"));
    summaries[3].report.activity.waits->age = GDA_SECOND / 10;
    CU_ASSERT(finds_only(NULL));
    summaries[3].silence = 5 * GDA_SECOND;
    CU_ASSERT(finds_only("it is stopped"));

    make_waits("1311");
    CU_ASSERT(finds_only("The link between b and d seems cut"));
    summaries[3].report.activity.group = 7;
    CU_ASSERT(finds_only("(1 -> 3 -> 1): they use their communicators in different orders"));

    make_waits("3012");
    CU_ASSERT(finds_only("(0 -> 3 -> 2 -> 1 -> 0): one of the links between them seems cut"));
    summaries[1].report.activity.unacknowledged =
        (struct wait_report){.age = 9 * GDA_SECOND, .peer = 2};
    CU_ASSERT(finds_only("The link between b and c is cut"));
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(a_drifting_clock_is_followed),
        TEST(ranks_are_listed_as_ranges),
        TEST(an_overrun_ring_keeps_its_newest_calls),
        TEST(only_a_persistent_straggler_is_named),
        TEST(waits_lead_to_their_cause),
    };
    return SUITE_RUN(argc, argv, tests);
}
