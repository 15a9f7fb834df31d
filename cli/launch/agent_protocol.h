/* The messages between `gdactl run` and the agent on each host, which use the service's
 * connections. The command, the environment and the output all travel here, so no shell ever sees
 * them. */
#pragma once

#include "ctrl/protocol/messages.h"

/* An agent's hello has, in place of a size, a port that is free on its host. */
enum {
    MSG_SPAWN = MSG_LAUNCHER, /* struct spawn_request and its strings */
    MSG_CREDIT,               /* uint64_t: so many bytes of output have been taken */
    MSG_KILL,                 /* int32_t: a rank that was given up */
    MSG_END,                  /* end all ranks */

    MSG_STARTED, /* struct started */
    MSG_STOPPED, /* struct started: a signal has stopped it for too long */
    MSG_OUTPUT,  /* struct output and whole lines */
    MSG_ENDED,   /* struct ending and, for a rank that could not start, why */
    MSG_DONE,    /* nothing is left on the host; the launcher answers with the same */

    MSG_RESTART, /* struct restart: in a job with restarts, the answer to each failed MSG_ENDED */
};

/* Followed by the directory, the launcher's LD_LIBRARY_PATH, the arguments and the variables, each
 * with its zero byte. */
struct spawn_request {
    int32_t first, count; /* of this host's ranks */
    uint32_t arguments;
    uint32_t terminal; /* the launcher's stdout is one, so the ranks' should be */
    uint32_t may_restart;
};

struct started {
    int32_t rank, pid;
};

struct restart {
    int32_t rank, count; /* the job's restarts with this one, or 0 to leave the rank ended */
};

struct output {
    int32_t rank, fd;
};

struct ending {
    int32_t rank, status; /* as from wait() */
};

/* An agent leaves its ranks' pipes alone while this much output has not been credited. */
#define OUTPUT_WINDOW (256 << 10)
/* Between SIGTERM and SIGKILL. */
#define TERM_GRACE (2 * GDA_SECOND)
