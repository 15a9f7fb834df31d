/* The bootstrap as a tree: its calls, its failures, and communicators whose ranks are not near. */
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "ctrl/client/tree.h"
#include "dataplane/net/connect/handshake.h"
#include "tests/support/ranks.h"

#define TIMEOUT (60 * GDA_SECOND)
#define MOST 67 /* three levels */

static uint32_t hash(uint32_t one, uint32_t other)
{
    uint64_t bits = ((uint64_t)one << 32 | other) * UINT64_C(0x9e3779b97f4a7c15);
    return (uint32_t)((bits ^ bits >> 31) * UINT64_C(0xbf58476d1ce4e5b9) >> 32);
}

static size_t round_trip(const uint32_t *words, size_t size, size_t record_bytes)
{
    static uint32_t code[1 + 4096];
    static char decoded[1 + 4 * 4096];
    size_t code_size = runs_encode(words, size, record_bytes, code);

    CU_ASSERT(code_size <= 4 + size);
    CU_ASSERT(runs_decode(code, code_size, decoded + 1, size));
    CU_ASSERT(memcmp(decoded + 1, words, size) == 0);
    CU_ASSERT(!runs_decode(code, code_size - 4, decoded, size));
    return code_size;
}

static void tables_that_follow_the_hosts_are_short(void)
{
    static uint32_t alike[4096], blocks[4096], cycles[4096], noisy[4096];

    for (uint32_t i = 0; i < 4096; i++) {
        alike[i] = hash(i % 4, 1);
        blocks[i] = i < 800 ? i / 8 * 8 : i < 807 ? 800 : 807 + (i - 807) / 8 * 8;
        cycles[i] = i % 512;
    }
    CU_ASSERT_EQUAL(round_trip(alike, sizeof alike, 16), 28);
    CU_ASSERT(round_trip(blocks, sizeof blocks, 4) < 100);
    CU_ASSERT(round_trip(cycles, sizeof cycles, 4) < 200);
    for (uint32_t seed = 0; seed < 200; seed++) {
        size_t bytes = seed % 2 ? 4 * (1 + seed % 5) : seed % 23, count = 1 + hash(seed, 0) % 100;
        for (uint32_t i = 0; i < 1024; i++)
            noisy[i] = hash(seed, i) % (1 + seed) ? i / (1 + seed % 9) * seed : hash(i, seed);
        round_trip(noisy, count * bytes, bytes);
    }
}

static struct bootstrap_group *join_group(const struct rank *self, bool independent)
{
    struct bootstrap_group *group = NULL;
    gda_job_options job = self->job;
    struct identity identity;

    job.independent = independent;
    MUST(identity_find(&job, &identity));
    identity.wants_tree = true;
    MUST(bootstrap_join(&identity, TIMEOUT, TIMEOUT, &group));
    return group;
}

static const struct gda_tree_exchange *calls_of(struct bootstrap_group *group)
{
    const struct gda_tree_exchange *tree = NULL;

    MUST(tree_offer(group, TIMEOUT, &tree));
    if (!tree)
        abort();
    return tree;
}

static void check_calls(struct bootstrap_group *group, uint32_t seed, int self, int size)
{
    const struct gda_tree_exchange *tree = calls_of(group);
    uint64_t words[] = {hash(seed, self), hash(seed, self)}, sum = 0, least = UINT64_MAX;
    int lowest[MOST], neighbours[MOST], count = 0;
    size_t bytes = 1 + seed * 3;
    unsigned char mine[16], all[MOST * 16] = {0}, wanted[MOST * 16] = {0};

    for (int rank = 0; rank < size; rank++) {
        sum += hash(seed, rank);
        least = hash(seed, rank) < least ? hash(seed, rank) : least;
        if (hash(seed + rank * self, rank + self) % 4 == 0) {
            neighbours[count++] = rank;
            memset(wanted + rank * bytes, rank == 1 || rank == 2 ? 0 : rank + 1, bytes);
        }
    }
    /* Rank 1's record is of another size, and rank 2 has none. */
    memset(mine, self + 1, sizeof mine);
    struct gda_neighbor_gather gather = {neighbours, count, mine, all, bytes + (self == 1)};
    MUST(tree->all_reduce(group, words, 2, self == 2 ? NULL : &gather, TIMEOUT));
    CHECK(words[0] == sum && words[1] == least);
    CHECK(self == 1 || self == 2 || memcmp(all, wanted, sizeof all) == 0);

    MUST(tree->classify(group, (uint64_t)(hash(seed, self) % 7) << 60, lowest, TIMEOUT));
    for (int rank = 0; rank < size; rank++) {
        int first = 0;
        while (hash(seed, first) % 7 != hash(seed, rank) % 7)
            first++;
        CHECK(lowest[rank] == first);
    }

    MUST(tree_all_gather(group, mine, all, bytes, TIMEOUT));
    for (size_t i = 0; i < (size_t)size * bytes; i++)
        CHECK(all[i] == i / bytes + 1);
}

static void make_calls(struct rank *self)
{
    struct bootstrap_group *group = join_group(self, false);
    size_t words = self->size < 10 ? 100000 : 0; /* more than a socket takes at once */
    uint32_t *all = calloc((size_t)(self->size + 1) * words + 1, sizeof *all), wrong = 0;

    if (!all)
        abort();
    for (uint32_t seed = 0; seed < 4; seed++)
        check_calls(group, seed, self->rank, self->size);
    for (uint32_t i = 0; i < words; i++)
        all[i] = hash(self->rank, i);
    MUST(tree_all_gather(group, all, all + words, words * sizeof *all, TIMEOUT));
    for (uint32_t i = 0; i < self->size * words; i++)
        wrong += all[words + i] != hash(i / words, i % words);
    CHECK(!wrong);
    free(all);
    bootstrap_release(group);
}

static void each_call_gives_what_it_promises(void)
{
    ranks_run((struct world){2, make_calls, .unjoined = true});
    ranks_run((struct world){9, make_calls, .unjoined = true});
    ranks_run((struct world){MOST, make_calls, .unjoined = true});
}

static enum {
    STAYS_AWAY,
    LEAVES,
    MISCOUNTS,
    IS_CUT_OFF
} odd_one;

/* Rank 9 is the odd one, so ranks 8 and 0 wait for it without being at fault. */
static void go_wrong(struct rank *self)
{
    static const struct {
        gda_status status;
        const char *text;
    } expected[] = {
        {GDA_ERR_TIMEOUT, "rank 9 did not arrive in time"},
        {GDA_ERR_ABORTED, "rank 9 has left the communicator"},
        {GDA_ERR_MISMATCH, "ranks 8 and 9 are in different calls"},
        {GDA_ERR_ABORTED, ") has lost its connection to rank"},
    };
    struct bootstrap_group *group = join_group(self, false);
    bool odd = self->rank == 9;
    uint64_t words[2] = {0};

    if (odd && odd_one == IS_CUT_OFF)
        shutdown(group->tree->parent.connection->fd, SHUT_RDWR);
    ranks_barrier();
    if (odd && odd_one == LEAVES)
        bootstrap_release(group);
    if (!odd || odd_one >= MISCOUNTS)
        CHECK_FAILS(calls_of(group)->all_reduce(group, words, 1 + (odd && odd_one == MISCOUNTS),
                                                NULL,
                                                odd_one == STAYS_AWAY ? 3 * GDA_SECOND : TIMEOUT),
                    expected[odd_one].status, expected[odd_one].text);
    ranks_barrier();
    if (!odd || odd_one != LEAVES)
        bootstrap_release(group);
}

static void every_rank_hears_who_is_at_fault(void)
{
    for (odd_one = STAYS_AWAY; odd_one <= IS_CUT_OFF; odd_one++)
        ranks_run((struct world){11, go_wrong, .unjoined = true});
}

static void wait_in_two_rounds(struct rank *self)
{
    struct bootstrap_group *group = join_group(self, false);
    uint64_t word = 0;

    /* Rank 1 is in a later round, which has much longer to go. */
    if (self->rank == 1) {
        ranks_sleep(500000);
        pthread_mutex_lock(&group->client->lock);
        struct gather later = group->header;
        later.timeout = TIMEOUT;
        later.flags = GATHER_IN_TREE;
        later.sequence = 1;
        bootstrap_send_request(group, MSG_GATHER, later, NULL);
        pthread_mutex_unlock(&group->client->lock);
    } else if (self->rank == 0) {
        CHECK_FAILS(calls_of(group)->all_reduce(group, &word, 1, NULL, GDA_SECOND), GDA_ERR_TIMEOUT,
                    "2 did not arrive in time");
    }
    ranks_barrier();
    bootstrap_release(group);
}

static void the_earliest_deadline_of_several_rounds_counts(void)
{
    ranks_run((struct world){3, wait_in_two_rounds, .unjoined = true});
}

/* Rank 8's key opens no link, as if a firewall stood there. */
static void fall_back(struct rank *self)
{
    struct bootstrap_group *whole = join_group(self, false);
    const struct gda_tree_exchange *tree = NULL;
    gda_exchange part;
    int all[9];

    MUST(bootstrap_split(whole, self->rank, self->size, 0, &part));
    pthread_mutex_lock(&whole->client->lock);
    whole->client->identity.credentials.key.bytes[0] ^= self->rank == 8;
    pthread_mutex_unlock(&whole->client->lock);
    MUST(part.open_tree(part.context, 8 * GDA_SECOND, &tree));
    CHECK(!tree);
    MUST(part.all_gather(part.context, &self->rank, all, sizeof *all, TIMEOUT));
    CHECK(all[1] == 1 && all[8] == 8);
    bootstrap_release(part.context);
    bootstrap_release(whole);
}

static void ranks_that_cannot_reach_each_other_use_the_service(void)
{
    ranks_run((struct world){9, fall_back, .unjoined = true});
}

/* Each pair of ranks seems to be a machine of its own. */
static _Thread_local const struct gda_tree_exchange *real;

static gda_status classify_pairs(void *group, uint64_t key, int *lowest, uint64_t timeout)
{
    int rank = ((struct bootstrap_group *)group)->header.member;
    return real->classify(group, key + (uint64_t)rank / 2, lowest, timeout);
}

static gda_status open_for_pairs(void *group, uint64_t timeout,
                                 const struct gda_tree_exchange **tree)
{
    static _Thread_local struct gda_tree_exchange calls;

    GDA_TRY(tree_offer(group, timeout, &real));
    calls = *real;
    calls.classify = classify_pairs;
    *tree = &calls;
    return GDA_OK;
}

static gda_status create(const struct rank *self, gda_comm_options options, gda_comm **comm)
{
    struct bootstrap_group *group = join_group(self, options.independent);
    gda_exchange exchange = bootstrap_exchange(group);

    exchange.open_tree = open_for_pairs;
    options.struct_size = sizeof options;
    options.rank = self->rank;
    options.size = self->size;
    options.exchange = &exchange;
    options.memory = self->job.memory;
    options.timeout = TIMEOUT;
    gda_status status = gda_comm_create(&options, comm);
    ranks_barrier();
    if (status != GDA_OK)
        bootstrap_release(group);
    return status;
}

static void greet(gda_comm *comm, int from, int to)
{
    if (gda_comm_rank(comm) == from)
        MUST(gda_host_signal((gda_host_channel){comm, to, 0}, gda_by(0, 1), NULL));
    ranks_barrier();
    if (gda_comm_rank(comm) == to)
        MUST(gda_host_wait((gda_host_channel){comm, from, 0}, gda_until(0, 1), TIMEOUT));
}

static unsigned network;

/* Ranks 0 and 4 first meet after set-up, and so do the all-reduce's. */
static void work_apart(struct rank *self)
{
    int opposite = (self->rank + 4) % 8, sum = self->rank;
    gda_window *window = NULL;
    gda_comm *comm = NULL, *part = NULL;

    MUST(create(self, (gda_comm_options){.paths = GDA_PATH_MAPPED | network, .nics = "mlx5_0"},
                &comm));
    const char *host = gda_host_name(&comm->boot, self->rank);
    CHECK(comm->boot.near_count == 2 && comm->boot.teams == 4);
    CHECK(strcmp(gda_host_name(&comm->boot, opposite), "another host") == 0);
    ranks_barrier();
    greet(comm, 0, 4);
    if (self->rank % 4 == 0)
        CHECK(strcmp(gda_host_name(&comm->boot, opposite), host) == 0);

    uint64_t windows = comm->window_table.made;
    char *scratch = NULL;
    MUST(gda_private_scratch(comm, 4096, &scratch));
    CHECK(scratch && comm->window_table.made == windows);

    MUST(gda_window_alloc(comm, sizeof sum * (size_t)(1 + self->rank), &window));
    CHECK(window->extents[opposite].bytes == sizeof sum * (size_t)(1 + opposite));
    MUST(gda_comm_split(comm, self->rank % 2, 0, &part));
    CHECK(part->boot.tree != NULL);
    MUST(gda_all_reduce(&sum, &sum, 1, GDA_INT32, GDA_SUM, comm, NULL));
    MUST(gda_all_reduce(&sum, &sum, 1, GDA_INT32, GDA_SUM, part, NULL));
    CHECK(sum == 4 * 28 && gda_comm_path(comm, opposite) == network);
    MUST(gda_comm_destroy(part));
    MUST(gda_comm_destroy(comm));
}

static void a_rank_learns_of_a_far_one_only_when_they_connect(void)
{
    for (network = GDA_PATH_DIRECT; network <= GDA_PATH_TCP; network *= 2)
        ranks_run((struct world){8, work_apart, .unjoined = true});
}

/* Only the neighbours' keys come, and they must be the right ones. */
static void put_around(struct rank *self)
{
    int next = (self->rank + 1) % 8, before = (self->rank + 7) % 8;
    int peers[] = {before, self->rank, next};
    gda_window *window = NULL;
    gda_comm *comm = NULL;

    MUST(create(self,
                (gda_comm_options){
                    .paths = GDA_PATH_VERBS, .nics = "mlx5_0", .peers = peers, .peer_count = 3},
                &comm));
    MUST(gda_window_alloc(comm, 8192, &window));
    int *words = gda_window_base(window);
    words[0] = self->rank;
    MUST(gda_host_put_signal((gda_host_channel){comm, next, 0}, (gda_host_place){window, 4096},
                             (gda_host_place){window, 0}, 4, gda_by(0, 1), NULL));
    MUST(gda_host_wait((gda_host_channel){comm, before, 0}, gda_until(0, 1), TIMEOUT));
    CHECK(words[1024] == before);
    MUST(gda_comm_destroy(comm));
}

static void a_windows_keys_reach_the_listed_peers(void)
{
    ranks_run((struct world){8, put_around, .unjoined = true});
}

static void disagree(struct rank *self)
{
    int peers[] = {self->rank, 0};
    gda_comm *comm = NULL;

    CHECK_FAILS(create(self, (gda_comm_options){.blocks = 1 + self->rank / 2}, &comm),
                GDA_ERR_MISMATCH, "disagree on blocks: rank 0 has 1, and rank 2 has 2");
    ranks_barrier();
    CHECK_FAILS(create(self, (gda_comm_options){.mtu = self->rank == 3}, &comm), GDA_ERR_INVALID,
                "1 is not an MTU");
    CHECK(strncmp(gda_last_error(), "rank 3: 1 is", 12) == 0);
    ranks_barrier();
    CHECK_FAILS(create(self,
                       (gda_comm_options){.peers = peers, .peer_count = 1 + (self->rank == 2)},
                       &comm),
                GDA_ERR_MISMATCH, "rank 2: its peer, rank 0, gives another set of peers");
    ranks_barrier();
    CHECK_FAILS(create(self,
                       (gda_comm_options){.peers = self->rank == 3 ? peers : NULL, .peer_count = 2},
                       &comm),
                GDA_ERR_MISMATCH, "rank 1: its peer, rank 3, gives another set of peers");
    ranks_barrier();
    char host[64] = "", expected[200];
    gethostname(host, sizeof host - 1);
    snprintf(expected, sizeof expected, "rank 0: no allowed path leads to rank 2 (on %s) from %s;",
             host, host);
    CHECK_FAILS(create(self, (gda_comm_options){.paths = GDA_PATH_MAPPED}, &comm),
                GDA_ERR_UNREACHABLE, expected);
}

static void far_ranks_that_disagree_are_named(void)
{
    ranks_run((struct world){4, disagree, .unjoined = true});
}

/* Rank 0 is the root of the tree and runs the service. Ranks 1 and 5 have not met when it leaves.
 */
static void outlive(struct rank *self)
{
    gda_comm *comm = NULL;

    MUST(create(self, (gda_comm_options){.independent = true}, &comm));
    if (self->rank == 0) {
        MUST(gda_comm_destroy(comm));
        comm = NULL;
    }
    ranks_barrier();
    greet(comm, 5, 1);
    if (self->rank == 4)
        CHECK_FAILS(gda_host_signal((gda_host_channel){comm, 0, 0}, gda_by(0, 1), NULL),
                    GDA_ERR_ABORTED, "rank 0 ");
    ranks_barrier();
    MUST(gda_comm_destroy(comm));
}

static void independent_ranks_find_each_other_through_the_next_service(void)
{
    ranks_run((struct world){8, outlive, .unjoined = true});
}

/* Until this rank has heard of that many departures. */
static void await_departures(struct bootstrap_group *group, int count)
{
    int gone = 0;

    for (uint64_t end = gda_deadline(TIMEOUT); gone < count && gda_now() < end;) {
        ranks_sleep(10000);
        pthread_mutex_lock(&group->client->lock);
        for (int rank = gone = 0; rank < group->header.members; rank++)
            gone += group->client->failover->causes[rank] != NULL;
        pthread_mutex_unlock(&group->client->lock);
    }
    CHECK(gone >= count);
}

/* Two ranks come after the successors, and outlive them. Rank 0 is the last of those to go. */
static void outlive_successors(struct rank *self)
{
    struct bootstrap_group *group = join_group(self, true), *rest = NULL;
    struct failover *failover = group->client->failover;
    bool excluded[TREE_SUCCESSORS + 2] = {false};
    int known = 0, all[2];

    for (int place = 0; place < TREE_SUCCESSORS; place++)
        excluded[succession_rank(&failover->succession, place)] = true;
    calls_of(group);
    pthread_mutex_lock(&group->client->lock);
    for (int rank = 0; rank < self->size; rank++)
        known += failover->standbys[rank].port != 0;
    pthread_mutex_unlock(&group->client->lock);
    CHECK(known == (excluded[self->rank] ? self->size : TREE_SUCCESSORS));
    ranks_barrier();
    if (!self->rank || !excluded[self->rank])
        await_departures(group, TREE_SUCCESSORS - (self->rank == 0));
    if (!excluded[self->rank]) {
        MUST(bootstrap_exclude(group, excluded, &rest));
        MUST(bootstrap_exchange(rest).all_gather(rest, &self->rank, all, sizeof *all, TIMEOUT));
        CHECK(all[rest->header.member] == self->rank && all[0] < all[1]);
        bootstrap_release(rest);
        CHECK_FAILS(directory_get(group, 0, &(int){0}, 1, all, 1, TIMEOUT), GDA_ERR_ABORTED,
                    " has ");
    }
    bootstrap_release(group);
}

static void only_the_successors_know_every_independent_rank(void)
{
    ranks_run((struct world){TREE_SUCCESSORS + 2, outlive_successors, .unjoined = true});
}

/* Rank 4 answers with the wrong secret. */
static void call_in_vain(struct rank *self)
{
    gda_comm *comm = NULL;
    char expected[200];

    MUST(create(self, (gda_comm_options){0}, &comm));
    const char *host = gda_host_name(&comm->boot, self->rank);
    snprintf(expected, sizeof expected, "rank 0 (on %s) cannot connect to rank 4 (on %s): ", host,
             host);
    pthread_mutex_lock(&comm->net.connector->lock);
    comm->net.connector->own.reply[0] ^= self->rank == 4;
    pthread_mutex_unlock(&comm->net.connector->lock);
    ranks_barrier();
    if (self->rank == 0)
        CHECK(gda_host_signal((gda_host_channel){comm, 4, 0}, gda_by(0, 1), NULL) != GDA_OK);
    for (uint64_t end = gda_deadline(TIMEOUT); gda_comm_status(comm) == GDA_OK && gda_now() < end;)
        ranks_sleep(1000);
    CHECK(gda_comm_status(comm) != GDA_OK && strstr(gda_last_error(), expected));
    ranks_barrier();
    CHECK(gda_comm_destroy(comm) != GDA_OK);
}

static void a_failed_connection_names_both_far_hosts(void)
{
    ranks_run((struct world){8, call_in_vain, .unjoined = true});
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(tables_that_follow_the_hosts_are_short),
        TEST(each_call_gives_what_it_promises),
        TEST(every_rank_hears_who_is_at_fault),
        TEST(the_earliest_deadline_of_several_rounds_counts),
        TEST(ranks_that_cannot_reach_each_other_use_the_service),
        TEST(a_rank_learns_of_a_far_one_only_when_they_connect),
        TEST(a_windows_keys_reach_the_listed_peers),
        TEST(far_ranks_that_disagree_are_named),
        TEST(independent_ranks_find_each_other_through_the_next_service),
        TEST(only_the_successors_know_every_independent_rank),
        TEST(a_failed_connection_names_both_far_hosts),
    };
    ranks_choose(&argc, &argv);
    return SUITE_RUN(argc, argv, tests);
}
