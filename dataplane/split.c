/* Sub-communicators. */
#include <stdlib.h>

#include "dataplane/comm.h"

struct choice {
    int32_t color, key;
};

gda_status gda_comm_split(gda_comm *comm, int color, int key, gda_comm **part)
{
    gda_exchange exchange = {.struct_size = sizeof exchange};
    struct choice *choices = NULL;
    gda_status status = GDA_OK;

    GDA_TRY(gda_comm_status(comm));
    if (!part || color < GDA_NO_COLOR)
        status =
            GDA_FAIL(GDA_ERR_INVALID, "gda_comm_split: part is NULL, or the color is below -1");
    else if (comm->handle.size > 1 && !comm->exchange.split)
        status = GDA_FAIL(GDA_ERR_UNSUPPORTED, "gda_comm_split: the exchange has no split");
    uint64_t tag = ++comm->splits << 32 | (uint32_t)color;
    GDA_TRY(gda_bootstrap_gather(comm, GDA_STEP_SPLIT, status, &(struct choice){color, key},
                                 sizeof *choices, &choices));

    gda_comm_options options = comm->options;
    gda_comm *made = NULL;
    options.rank = options.size = 0;
    for (int rank = 0; rank < comm->handle.size; rank++) {
        if (choices[rank].color != color)
            continue;
        options.size++;
        options.rank +=
            choices[rank].key < key || (choices[rank].key == key && rank < comm->handle.rank);
    }
    free(choices);
    options.exchange = comm->exchange.split ? &exchange : NULL;
    if (color != GDA_NO_COLOR && options.exchange)
        status = comm->exchange.split(comm->exchange.context, options.rank, options.size, tag,
                                      &exchange);
    /* The others would wait in an exchange that this rank cannot enter. */
    status = gda_agree_on(comm, GDA_STEP_SPLIT, status);
    if (status == GDA_OK && color != GDA_NO_COLOR)
        status = gda_comm_create(&options, &made);
    if (status != GDA_OK && exchange.release)
        exchange.release(exchange.context);
    if (status == GDA_OK && part)
        *part = made;
    return status;
}
