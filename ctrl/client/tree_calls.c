/* The exchange's collectives over a tree. Each is one round. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "ctrl/client/tree.h"

/* Has member 0's data become every member's. */
static void broadcast(struct tree_round *round)
{
    struct tree *tree = round->group->tree;

    if (round->group->header.member)
        tree_ask(round, round->data, round->size, 0);
    for (int i = tree->child_count; i-- > 0;) /* the deepest first */
        tree_send(round, &tree->children[i], round->data, round->size);
}

/* Whether the round goes on. It fails unless its data is of that size. */
static bool has_size(struct tree_round *round, size_t size)
{
    if (round->status == GDA_OK && round->size != size)
        tree_fail(round, gda_fail(GDA_ERR_MISMATCH, "rank %d got set-up records of the wrong size",
                                  round->group->header.member));
    return round->status == GDA_OK;
}

static gda_status all_reduce(void *context, uint64_t *words, size_t count, uint64_t timeout)
{
    struct tree_round round = {context, MSG_ALL_REDUCE, count * sizeof *words, .timeout = timeout};
    size_t parts = 1 + (size_t)round.group->tree->child_count;

    tree_begin(&round, words, round.bytes);
    if (has_size(&round, parts * round.bytes)) {
        uint64_t *all = (uint64_t *)round.data;
        for (size_t i = count; i < parts * count; i++)
            all[i % count] = i % count ? MIN(all[i % count], all[i]) : all[0] + all[i];
        round.size = round.bytes;
    }
    broadcast(&round);
    if (has_size(&round, round.bytes))
        memcpy(words, round.data, round.bytes);
    return tree_end(&round);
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
    broadcast(round);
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

/* A record on its way. It is followed by its bytes, padded to whole words. */
struct addressed_record {
    int32_t from, count, to[];
};

static size_t size_of(const struct tree_round *round, size_t count)
{
    return sizeof(struct addressed_record) + count * sizeof(int32_t) + roundup(round->bytes, 4);
}

/* Copies the data's records that go to members inside a range, or else outside it, with only those
 * members. Returns their size. */
static size_t select_records(const struct tree_round *round, int first, int end, bool inside,
                             char *selected)
{
    size_t size = 0;

    for (size_t at = 0; round->status == GDA_OK && at + size_of(round, 0) <= round->size;) {
        const struct addressed_record *record = (const void *)(round->data + at);
        struct addressed_record *copy = (void *)(selected + size);
        at += size_of(round, (uint32_t)record->count);
        if (at > round->size)
            break;
        *copy = (struct addressed_record){record->from, 0};
        for (int i = 0; i < record->count; i++)
            if ((record->to[i] >= first && record->to[i] < end) == inside)
                copy->to[copy->count++] = record->to[i];
        if (!copy->count)
            continue;
        memcpy(copy->to + copy->count, record->to + record->count, roundup(round->bytes, 4));
        size += size_of(round, (size_t)copy->count);
    }
    return size;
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
static gda_status neighbor_all_gather(void *context, const int *members, int count,
                                      const void *mine, void *all, size_t bytes, uint64_t timeout)
{
    struct tree_round round = {context, MSG_NEIGHBOR_ALL_GATHER, bytes, .timeout = timeout};
    struct tree *tree = round.group->tree;
    int self = round.group->header.member;
    char *room = make_room(&round, NULL, size_of(&round, (size_t)count));
    struct addressed_record *record = (struct addressed_record *)room;

    if (!record)
        return tree_end(&round);
    *record = (struct addressed_record){self, count};
    memcpy(mempcpy(record->to, members, (size_t)count * sizeof *members), mine, bytes);
    tree_begin(&round, record, size_of(&round, (size_t)count));
    room = make_room(&round, room, round.size);
    if (self)
        tree_ask(&round, room, select_records(&round, self, tree->end, false, room), round.size);
    room = make_room(&round, room, round.size);
    for (const struct tree_link *child = tree->children + tree->child_count;
         child-- > tree->children;)
        tree_send(&round, child, room,
                  select_records(&round, child->member, child->end, true, room));
    size_t size = select_records(&round, self, self + 1, true, room);
    for (size_t at = 0; at < size; at += size_of(&round, (size_t)record->count)) {
        record = (struct addressed_record *)(room + at);
        if (record->from >= 0 && record->from < round.group->header.members)
            memcpy((char *)all + (size_t)record->from * bytes, record->to + record->count, bytes);
    }
    free(room);
    return tree_end(&round);
}

gda_status tree_offer(void *context, uint64_t timeout, const struct gda_tree_exchange **offered)
{
    static const struct gda_tree_exchange calls = {all_reduce, classify, neighbor_all_gather,
                                                   directory_put, directory_get};
    struct bootstrap_group *group = context;

    GDA_TRY(tree_open(group, timeout));
    *offered = group->tree ? &calls : NULL;
    return GDA_OK;
}
