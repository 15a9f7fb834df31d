/* A second communicator whose exchange is the rank's own, with a test looking on. */
#pragma once

#include "tests/support/ranks.h"

struct spy {
    gda_exchange real, table;
    /* Called before each all-gather with `all` NULL, and after it. May be NULL. */
    void (*look)(struct spy *spy, const void *all, size_t bytes);
    struct rank *self;
};

gda_comm_options spy_options(struct spy *spy, struct rank *self, unsigned paths);

/* Each rank puts to the next and signals it, in a window that is freed again. */
gda_status spy_use(gda_comm *comm);
