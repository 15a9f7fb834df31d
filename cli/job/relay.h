/* The agent's ranks: it spawns them, and relays their output and their exits to the launcher. */
#pragma once

#include "cli/launch/agent_protocol.h"
#include "cli/launch/spawn.h"

struct stream {
    struct output source;
    int fd;
    char *held; /* the line that has not ended yet */
    size_t size;
};

struct relayed_rank {
    struct stream streams[2];
    bool stopped;
    uint64_t stopped_for;
};

struct relay {
    struct connection *connection;
    struct spawner spawner;
    struct relayed_rank *each;
    uint64_t uncredited, last_check;
    struct spawn_request *request; /* a copy, with its strings */
    int undecided;                 /* ranks that have failed, and that the launcher may restart */
};

/* Takes the body of MSG_SPAWN. False if it makes no sense or memory has run out; a rank that
 * cannot start is reported as one that ended. */
bool relay_start(struct relay *relay, const struct message *request);

/* Takes the body of MSG_RESTART. */
void relay_restart(struct relay *relay, const struct restart *restart);

/* Sends on the whole lines that one read brings. Returns the bytes that it read. */
size_t relay_read(struct relay *relay, struct stream *stream);

/* Sends what the ranks have written, with the last lines that have no end, and reads no more. */
void relay_close(struct relay *relay);

/* Reports the ranks that have ended. Returns whether this process has any child left. */
bool relay_reap(struct relay *relay);

/* Reports the ranks that have been stopped for as long as a rank may be silent. */
void relay_time_stops(struct relay *relay, uint64_t liveness);
