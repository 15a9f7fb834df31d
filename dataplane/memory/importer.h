/* A thread that maps team members' registered buffers when they ask, whatever this rank is doing.
 * Each request has a connection of its own, and one reply. */
#pragma once

#include <pthread.h>

#include "dataplane/memory/ipc.h"

struct gda_importer {
    const struct gda_ipc *ipc;
    int listener, stop; /* -1 unless it is open; the second is an eventfd */
    pthread_t thread;
    bool running;
    LIST_HEAD(, gda_import) imports; /* the thread's own */
};

enum gda_import_action {
    GDA_IMPORT_MAP,
    GDA_IMPORT_PIECE, /* with a descriptor, after GDA_IMPORT_MAP */
    GDA_IMPORT_UNMAP,
};

struct gda_import_request {
    uint64_t secret;
    uint64_t member, serial; /* of the owner, and of its buffer */
    uint64_t action;
    struct gda_ipc_handle handle;
    struct gda_piece piece;
};

gda_status gda_importer_open(struct gda_importer *importer);
/* Ends this rank's requests, now and later, and has the thread unmap all that it has mapped. */
void gda_importer_stop(struct gda_importer *importer);
void gda_importer_close(struct gda_importer *importer);

/* Asks the importer of a member, and gives where that has the mapping. `fd` may be -1. Returns
 * GDA_ERR_UNREACHABLE if it has closed, and so maps nothing. */
gda_status gda_importer_ask(const struct gda_importer *own, int member,
                            struct gda_import_request *request, int fd, uint64_t *mapping);
