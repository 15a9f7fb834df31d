/* Fills and checks a communicator's memory with a tile that repeats, so that gigabytes are as quick
 * to check as to copy. A tile's length is prime: no wrong offset is likely to be a multiple. */
#pragma once

#include <gdactl/dataplane.h>

#define PATTERN_PERIOD 1021

struct pattern {
    size_t size;    /* of an element */
    uint64_t count; /* elements in the whole buffer */
    unsigned char tile[PATTERN_PERIOD * 8];
};

/* How many elements of the tile are in use. */
size_t pattern_length(const struct pattern *pattern);
void pattern_set(struct pattern *pattern, size_t index, uint64_t element);

/* The inputs of `rank`, from reference_input. */
void pattern_of_inputs(struct pattern *pattern, gda_type type, int op, uint64_t seed, int rank,
                       uint64_t count);

/* Some of the elements that ranks have as such inputs. */
struct pattern_source {
    gda_type type;
    int op;
    uint64_t seed, first, count;
};

void pattern_of_rank(struct pattern *pattern, int rank, struct pattern_source source);
/* Of all ranks: within each of comm's teams, and then of the teams. */
gda_status pattern_of_reduction(struct pattern *pattern, const gda_comm *comm,
                                struct pattern_source source);
uint64_t pattern_scalar(gda_type type, int rank);

gda_status pattern_fill(gda_comm *comm, const struct pattern *pattern, void *to);
/* Fills with the opposite of every bit, so that an element that is left unwritten counts. */
gda_status pattern_poison(gda_comm *comm, const struct pattern *pattern, void *to);
/* Adds the elements that differ to `*wrong`. */
gda_status pattern_check(gda_comm *comm, const struct pattern *pattern, const void *at,
                         uint64_t *wrong);
