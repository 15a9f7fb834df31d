/* Builds a pattern's tile, and fills or checks a buffer with it. */
#include "cli/bench/pattern.h"

#include <stdlib.h>
#include <string.h>

#include "cli/bench/reference.h"
#include "dataplane/base/error.h"
#include "dataplane/private.h"

#define TILES_A_READ 2048

size_t pattern_length(const struct pattern *pattern)
{
    return pattern->count < PATTERN_PERIOD ? pattern->count : PATTERN_PERIOD;
}

void pattern_set(struct pattern *pattern, size_t index, uint64_t element)
{
    memcpy(pattern->tile + index * pattern->size, &element, pattern->size);
}

void pattern_of_rank(struct pattern *pattern, int rank, struct pattern_source source)
{
    pattern->size = reference_size(source.type);
    pattern->count = source.count;
    for (size_t i = 0; i < pattern_length(pattern); i++)
        pattern_set(pattern, i,
                    reference_input(source.type, source.op, source.seed, rank,
                                    (source.first + i) % PATTERN_PERIOD));
}

void pattern_of_inputs(struct pattern *pattern, gda_type type, int op, uint64_t seed, int rank,
                       uint64_t count)
{
    pattern_of_rank(pattern, rank, (struct pattern_source){type, op, seed, 0, count});
}

uint64_t pattern_scalar(gda_type type, int rank)
{
    return reference_input(type, GDA_PROD, UINT64_MAX, rank, 0);
}

gda_status pattern_of_reduction(struct pattern *pattern, const gda_comm *comm,
                                struct pattern_source source)
{
    int ranks = gda_comm_size(comm);
    struct gda_comm_shape shape = gda_private_shape(comm);
    struct reference_teams teams = {shape.team_of, ranks, (int)shape.radix};
    uint64_t *inputs = calloc(3 * (size_t)ranks, sizeof *inputs);

    if (!inputs)
        return gda_out_of_memory();
    uint64_t *scalars = inputs + ranks, *partials = scalars + ranks;
    for (int rank = 0; rank < ranks; rank++)
        scalars[rank] = pattern_scalar(source.type, rank);
    pattern->size = reference_size(source.type);
    pattern->count = source.count;
    for (size_t i = 0; i < pattern_length(pattern); i++) {
        for (int rank = 0; rank < ranks; rank++)
            inputs[rank] = reference_input(source.type, source.op, source.seed, rank,
                                           (source.first + i) % PATTERN_PERIOD);
        pattern_set(
            pattern, i,
            reference_reduce_teams(source.type, source.op, inputs, scalars, teams, partials));
    }
    free(inputs);
    return GDA_OK;
}

gda_status pattern_fill(gda_comm *comm, const struct pattern *pattern, void *to)
{
    size_t bytes = pattern->count * pattern->size, done = pattern_length(pattern) * pattern->size;

    if (done)
        GDA_TRY(gda_private_copy(comm, to, pattern->tile, done));
    for (; done < bytes; done *= 2)
        GDA_TRY(gda_private_copy(comm, (char *)to + done, to,
                                 done < bytes - done ? done : bytes - done));
    return GDA_OK;
}

gda_status pattern_poison(gda_comm *comm, const struct pattern *pattern, void *to)
{
    struct pattern poison = {.size = pattern->size, .count = pattern->count};

    for (size_t i = 0; i < pattern_length(pattern) * pattern->size; i++)
        poison.tile[i] = (unsigned char)~pattern->tile[i];
    return pattern_fill(comm, &poison, to);
}

static uint64_t count_wrong(const struct pattern *pattern, const unsigned char *data, size_t bytes)
{
    size_t tile = PATTERN_PERIOD * pattern->size;
    uint64_t wrong = 0;

    for (size_t at = 0; at < bytes; at += tile) {
        size_t length = tile < bytes - at ? tile : bytes - at;
        if (memcmp(data + at, pattern->tile, length) == 0)
            continue;
        for (size_t i = 0; i < length; i += pattern->size)
            wrong += memcmp(data + at + i, pattern->tile + i, pattern->size) != 0;
    }
    return wrong;
}

gda_status pattern_check(gda_comm *comm, const struct pattern *pattern, const void *at,
                         uint64_t *wrong)
{
    size_t bytes = pattern->count * pattern->size;
    size_t most = TILES_A_READ * PATTERN_PERIOD * pattern->size;
    unsigned char *data = malloc(bytes < most ? bytes + 1 : most);
    gda_status status = data ? GDA_OK : gda_out_of_memory();

    for (size_t done = 0; status == GDA_OK && done < bytes; done += most) {
        size_t length = most < bytes - done ? most : bytes - done;
        status = gda_private_copy(comm, data, (const char *)at + done, length);
        if (status == GDA_OK)
            *wrong += count_wrong(pattern, data, length);
    }
    free(data);
    return status;
}
