/* Splits a communicator. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "dataplane/comm.h"

struct choice {
    int32_t color, key;
};

static int by_key(const void *a, const void *b, void *context)
{
    const struct choice *choices = context;
    int first = *(const int *)a, second = *(const int *)b;

    if (choices[first].key == choices[second].key)
        return first - second;
    return choices[first].key < choices[second].key ? -1 : 1;
}

/* Fills in this rank's place in its part, and the part's exchange if there is one. */
static gda_status open_part(gda_comm *comm, struct choice *choices, gda_comm_options *options,
                            gda_exchange *exchange)
{
    const struct gda_bootstrap *boot = &comm->boot;
    const gda_exchange *whole = &boot->exchange;
    int color = choices[boot->rank].color, *ranks = calloc((size_t)boot->size, sizeof *ranks);
    uint64_t tag = comm->splits << 32 | (uint32_t)color;
    gda_status status = GDA_OK;

    if (!ranks)
        return gda_out_of_memory();
    options->rank = options->size = 0;
    for (int rank = 0; rank < boot->size; rank++)
        if (choices[rank].color == color)
            ranks[options->size++] = rank;
    qsort_r(ranks, (size_t)options->size, sizeof *ranks, by_key, choices);
    while (ranks[options->rank] != boot->rank)
        options->rank++;
    options->exchange = whole->include || whole->split ? exchange : NULL;
    if (whole->include)
        status = whole->include(whole->context, ranks, options->size, tag, exchange);
    else if (whole->split)
        status = whole->split(whole->context, options->rank, options->size, tag, exchange);
    free(ranks);
    return status;
}

/* Collective. Parts are made apart from each other, and either all are kept or none. An error that
 * a part has agreed on is told again by the rank that had it, so under its number in `comm`. */
static gda_status create_parts(gda_comm *comm, int color, const gda_comm_options *options,
                               gda_comm **made)
{
    gda_status status = color == GDA_NO_COLOR ? GDA_OK : gda_comm_create(options, made);
    int origin = status == GDA_OK ? -1 : gda_agreed_rank();

    if (origin == options->rank)
        gda_fail(status, "%s", strchr(gda_last_error(), ':') + 2);
    else if (status != GDA_OK && origin < 0)
        gda_fail(status, "in the part of color %d: %s", color, gda_last_error());
    GDA_TRY(gda_agree_on(&comm->boot, GDA_STEP_SPLIT,
                         origin < 0 || origin == options->rank ? status : GDA_OK));
    return status;
}

gda_status gda_comm_split(gda_comm *comm, int color, int key, gda_comm **part)
{
    gda_exchange exchange = {.struct_size = sizeof exchange};
    struct choice *choices = NULL;
    gda_comm *made = NULL;
    gda_status status = GDA_OK;
    char why[GDA_ERROR_TEXT];

    GDA_TRY(gda_comm_status(comm));
    if (!part || color < GDA_NO_COLOR)
        status =
            GDA_FAIL(GDA_ERR_INVALID, "gda_comm_split: part is NULL, or the color is below -1");
    else if (comm->boot.size > 1 && !comm->boot.exchange.split && !comm->boot.exchange.include)
        status = GDA_FAIL(GDA_ERR_UNSUPPORTED, "gda_comm_split: the exchange has no split");
    comm->splits++;
    GDA_TRY(gda_bootstrap_gather(&comm->boot, GDA_STEP_SPLIT, status, &(struct choice){color, key},
                                 sizeof *choices, &choices));

    gda_comm_options options = comm->boot.options;
    if (color != GDA_NO_COLOR)
        status = open_part(comm, choices, &options, &exchange);
    free(choices);
    /* The others would wait in an exchange that this rank cannot enter. */
    status = gda_agree_on(&comm->boot, GDA_STEP_SPLIT, status);
    if (status == GDA_OK)
        status = create_parts(comm, color, &options, &made);
    if (status == GDA_OK && part) {
        *part = made;
        return GDA_OK;
    }
    snprintf(why, sizeof why, "%s", gda_last_error());
    if (made)
        gda_comm_destroy(made);
    else if (exchange.release)
        exchange.release(exchange.context);
    return gda_fail(status, "%s", why);
}
