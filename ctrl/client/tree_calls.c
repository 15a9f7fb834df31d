/* The exchange's collectives over a tree. Each is one round. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "ctrl/client/tree.h"

/* Whether the round goes on. It fails unless its data is of that size. */
static bool has_size(struct tree_round *round, size_t size)
{
    if (round->status == GDA_OK && round->size != size)
        tree_fail(round, gda_fail(GDA_ERR_MISMATCH, "rank %d got set-up records of the wrong size",
                                  round->group->header.member));
    return round->status == GDA_OK;
}

/* Returns whether this is member 0, and has every member's record. */
static bool gather(struct tree_round *round, const void *mine)
{
    const struct gather *own = &round->group->header;

    tree_begin(round, mine, round->bytes);
    return has_size(round, (size_t)(round->group->tree->end - own->member) * round->bytes) &&
           !own->member;
}

/* Gives every member the records, one of `bytes` for each, with which member 0's data begins. */
static gda_status share_records(struct tree_round *round, void *all, size_t bytes)
{
    const struct gather *own = &round->group->header;
    const struct tree *tree = round->group->tree;
    size_t size = (size_t)own->members * bytes;

    if (round->status == GDA_OK && !own->member) {
        uint32_t *code = malloc(sizeof *code + size);
        if (code)
            round->size = runs_encode(round->data, size, bytes, code);
        else
            tree_fail(round, gda_out_of_memory());
        free(round->data);
        round->data = (char *)code;
    }
    if (own->member)
        tree_ask(round, round->data, round->size, 0);
    for (int i = tree->child_count; i-- > 0;) /* the deepest first */
        tree_send(round, &tree->children[i], round->data, round->size);
    if (round->status == GDA_OK &&
        !runs_decode((const uint32_t *)round->data, round->size, all, size))
        has_size(round, SIZE_MAX);
    return tree_end(round);
}

gda_status tree_all_gather(struct bootstrap_group *group, const void *mine, void *all, size_t bytes,
                           uint64_t timeout)
{
    struct tree_round round = {group, MSG_ALL_GATHER, bytes, .timeout = timeout};

    gather(&round, mine);
    return share_records(&round, all, bytes);
}

static int by_key(const void *a, const void *b, void *context)
{
    const uint64_t *keys = context;
    int first = *(const int *)a, second = *(const int *)b;

    return keys[first] == keys[second] ? first - second : keys[first] < keys[second] ? -1 : 1;
}

static gda_status classify(void *context, uint64_t key, int *lowest, uint64_t timeout)
{
    struct tree_round round = {context, MSG_CLASSIFY, sizeof key, .timeout = timeout};
    size_t members = (size_t)round.group->header.members;
    bool decides = gather(&round, &key);
    int *order = decides ? malloc(members * sizeof *order) : NULL;

    if (order) {
        const uint64_t *keys = (const uint64_t *)round.data;
        for (size_t i = 0; i < members; i++)
            order[i] = (int)i;
        qsort_r(order, members, sizeof *order, by_key, round.data);
        for (size_t i = 0; i < members; i++)
            lowest[order[i]] =
                i && keys[order[i]] == keys[order[i - 1]] ? lowest[order[i - 1]] : order[i];
        memcpy(round.data, lowest, members * sizeof *lowest);
        free(order);
    } else if (decides) {
        tree_fail(&round, gda_out_of_memory());
    }
    return share_records(&round, lowest, sizeof *lowest);
}

/* A record on its way. It is followed by its bytes, padded to whole words. An all-reduce's words
 * travel as one that is addressed to nobody. */
struct addressed_record {
    int32_t from;
    uint32_t bytes, count;
    int32_t to[];
};

static size_t size_of(const struct addressed_record *record)
{
    return sizeof *record + record->count * sizeof *record->to + roundup((size_t)record->bytes, 4);
}

static char *write_record(char *at, const struct addressed_record *head, const int *to,
                          const void *bytes)
{
    struct addressed_record *record = memcpy(at, head, sizeof *head);

    if (head->count)
        memmove(record->to, to, head->count * sizeof *to);
    memcpy(record->to + head->count, bytes, head->bytes);
    return at + size_of(record);
}

/* The data's record at `*at`, which it advances, or NULL. */
static const struct addressed_record *next_record(const struct tree_round *round, size_t *at)
{
    if (round->status != GDA_OK || *at + sizeof(struct addressed_record) > round->size)
        return NULL;
    const struct addressed_record *record = (const void *)(round->data + *at);
    *at += size_of(record);
    return *at <= round->size ? record : NULL;
}

/* Reduces the words of the data from `at` on. */
static void reduce_words(const struct tree_round *round, size_t at, uint64_t *words)
{
    bool first = true;

    for (const struct addressed_record *record; (record = next_record(round, &at));) {
        if (record->count || record->bytes != round->bytes)
            continue;
        for (size_t i = 0; i < round->bytes / sizeof *words; i++) {
            uint64_t word;
            memcpy(&word, record->to + 2 * i, sizeof word);
            words[i] = first ? word : i ? MIN(words[i], word) : words[i] + word;
        }
        first = false;
    }
}

/* Writes the words, and then the data's records for the members of a link's far side, with only
 * those members. Returns their size. */
static size_t write_message(const struct tree_round *round, const struct tree_link *link,
                            const uint64_t *words, char *message)
{
    const struct tree *tree = round->group->tree;
    bool down = link != &tree->parent;
    int first = down ? link->member : round->group->header.member;
    int end = down ? link->end : tree->end;
    size_t at = 0;

    if (round->status != GDA_OK)
        return 0;
    char *next = write_record(message, &(struct addressed_record){.bytes = (uint32_t)round->bytes},
                              NULL, words);
    for (const struct addressed_record *record; (record = next_record(round, &at));) {
        struct addressed_record head = {record->from, record->bytes, 0};
        int32_t *to = (int32_t *)(next + sizeof head);
        for (uint32_t i = 0; i < record->count; i++)
            if ((record->to[i] >= first && record->to[i] < end) == down)
                to[head.count++] = record->to[i];
        if (head.count)
            next = write_record(next, &head, to, record->to + record->count);
    }
    return (size_t)(next - message);
}

static void deliver(const struct tree_round *round, const struct gda_neighbor_gather *gather)
{
    const struct gather *own = &round->group->header;
    size_t at = 0;

    for (const struct addressed_record *record; (record = next_record(round, &at));)
        for (uint32_t i = 0; i < record->count; i++)
            if (record->to[i] == own->member && record->bytes == gather->bytes &&
                record->from >= 0 && record->from < own->members)
                memcpy((char *)gather->all + (size_t)record->from * gather->bytes,
                       record->to + record->count, gather->bytes);
}

/* Frees `old`. NULL fails the round. */
static char *make_room(struct tree_round *round, char *old, size_t size)
{
    char *room = calloc(1, size + 1);

    free(old);
    if (!room)
        tree_fail(round, gda_out_of_memory());
    return room;
}

/* A record goes up only as far as the subtree that holds all of its members. */
static gda_status all_reduce(void *context, uint64_t *words, size_t count,
                             const struct gda_neighbor_gather *gather, uint64_t timeout)
{
    struct tree_round round = {context, MSG_ALL_REDUCE, count * sizeof *words, .timeout = timeout};
    struct tree *tree = round.group->tree;
    int self = round.group->header.member;
    struct addressed_record reduced = {self, (uint32_t)round.bytes, 0};
    struct addressed_record own = {self, gather ? (uint32_t)gather->bytes : 0,
                                   gather ? (uint32_t)gather->count : 0};
    char *room = make_room(&round, NULL, size_of(&reduced) + size_of(&own));

    if (!room)
        return tree_end(&round);
    char *end = write_record(room, &reduced, NULL, words);
    if (gather && own.count)
        end = write_record(end, &own, gather->ranks, gather->mine);
    tree_begin(&round, room, (size_t)(end - room));
    reduce_words(&round, 0, words);
    if (self) {
        size_t kept = round.size;
        room = make_room(&round, room, round.size);
        tree_ask(&round, room, write_message(&round, &tree->parent, words, room), kept);
        reduce_words(&round, kept, words);
    }
    if (tree->child_count)
        room = make_room(&round, room, round.size);
    for (int i = tree->child_count; i-- > 0;)
        tree_send(&round, &tree->children[i], room,
                  write_message(&round, &tree->children[i], words, room));
    if (gather)
        deliver(&round, gather);
    free(room);
    return tree_end(&round);
}

gda_status tree_offer(void *context, uint64_t timeout, const struct gda_tree_exchange **offered)
{
    static const struct gda_tree_exchange calls = {all_reduce, classify, directory_put,
                                                   directory_get};
    struct bootstrap_group *group = context;

    GDA_TRY(tree_open(group, timeout));
    *offered = group->tree ? &calls : NULL;
    return GDA_OK;
}
