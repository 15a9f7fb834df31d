/* The words of host memory through which kernels post a transfer agent's request. Private. */
#pragma once

enum {
    GDA_TRIGGER_POSTED = 0, /* kernels count here; the agent writes the rest, in another line */
    GDA_TRIGGER_ENDED = 16,
    GDA_TRIGGER_STATUS, /* the first failure */
    GDA_TRIGGER_WORDS,
};
