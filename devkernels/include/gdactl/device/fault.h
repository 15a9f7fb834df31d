/* Where a fault arose, and what ranks disagreed on. Private. */
#ifndef GDACTL_DEVICE_FAULT_H
#define GDACTL_DEVICE_FAULT_H

enum gda_site {
    GDA_IN_NO_CALL,
    GDA_IN_RING, /* a wait for room in a queue to the culprit */
    GDA_IN_DETOUR,
    GDA_IN_TRANSPORT, /* its reporter has left a note that says the rest */
    GDA_IN_BARRIER,
    GDA_IN_REDUCE_SCATTER,
    GDA_IN_ALL_REDUCE,
    GDA_IN_ALL_GATHER,
    GDA_IN_BROADCAST,
    GDA_IN_REDUCE,
    GDA_IN_ALL_TO_ALL,
    GDA_IN_ALL_TO_ALL_V,
    GDA_IN_SEND,
    GDA_IN_RECV,
    GDA_SITES,
};

enum gda_dispute {
    GDA_ON_NOTHING,
    GDA_ON_COLLECTIVE,
    GDA_ON_COUNT,
    GDA_ON_TYPE,
    GDA_ON_OP,
    GDA_ON_ROOT,
    GDA_ON_OPTIONS,
    GDA_ON_SEND_ROOM, /* these two are the reporter's own error, with its part for the culprit */
    GDA_ON_RECV_ROOM,
    GDA_DISPUTES,
};

#endif
