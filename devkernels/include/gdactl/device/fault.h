/* The parts of a fault: the function in which it arose, and what ranks disagreed on. Private. */
#pragma once

enum gda_func {
    GDA_FUNC_NONE,
    GDA_FUNC_QUEUE_WAIT, /* a wait for room in a queue to the peer */
    GDA_FUNC_FALLBACK,
    GDA_FUNC_TRANSPORT, /* its reporter has stored an error text with the rest */
    GDA_FUNC_BARRIER,
    GDA_FUNC_REDUCE_SCATTER,
    GDA_FUNC_ALL_REDUCE,
    GDA_FUNC_ALL_GATHER,
    GDA_FUNC_BROADCAST,
    GDA_FUNC_REDUCE,
    GDA_FUNC_ALL_TO_ALL,
    GDA_FUNC_ALL_TO_ALL_V,
    GDA_FUNC_SEND,
    GDA_FUNC_RECV,
    GDA_FUNC_STREAM,
    GDA_FUNC_DISPATCH,
    GDA_FUNC_COMBINE,
    GDA_FUNC_ALL_REDUCE_NORM,
    GDA_FUNCS,
};

enum gda_mismatch {
    GDA_MISMATCH_NONE,
    GDA_MISMATCH_COLLECTIVE,
    GDA_MISMATCH_COUNT,
    GDA_MISMATCH_TYPE,
    GDA_MISMATCH_OP,
    GDA_MISMATCH_ROOT,
    GDA_MISMATCH_OPTIONS,
    GDA_MISMATCH_SEND_CAPACITY, /* these two are about the reporter's own buffer */
    GDA_MISMATCH_RECV_CAPACITY,
    GDA_MISMATCHES,
};
