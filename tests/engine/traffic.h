/* Every kind of call between pairs of ranks, checked so that one which happens twice shows. */
#pragma once

#include "tests/support/ranks.h"

#define TRAFFIC_STEPS 8 /* in a round */

struct traffic {
    gda_comm *comm;
    gda_window *window;
    int peer;
    uint64_t rounds, messages;
};

void traffic_open(struct traffic *traffic, gda_comm *comm, int peer);
/* Collective. Calls `cut`, unless it is NULL, before step `when`, with earlier steps under way. */
void traffic_round(struct traffic *traffic, void (*cut)(void), unsigned when);
/* Waits until the peer needs no more repairs, so its traffic is back on its own NICs. */
void traffic_await_return(const struct traffic *traffic);
