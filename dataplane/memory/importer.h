/* Maps team members' registered buffers when they ask, whatever this rank is doing. A process has
 * one socket and one thread for that. Each request has a connection of its own, and one reply. */
#pragma once

#include "dataplane/memory/ipc.h"

struct gda_importer {
    const struct gda_ipc *ipc;
    struct gda_import_thread *thread; /* NULL unless it is open */
    uint64_t secret;
    bool stopped; /* atomic */
    bool busy;    /* whoever has set it, under the process's lock, owns the imports */
    LIST_ENTRY(gda_importer) entry;
    LIST_HEAD(, gda_import) imports;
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

/* Puts the socket's address and this rank's secret in the peer info. */
gda_status gda_importer_open(struct gda_importer *importer, struct gda_peer_info *info);
/* Ends this rank's requests, now and later. */
void gda_importer_stop(struct gda_importer *importer);
/* Unmaps all that it has mapped. Closing twice is fine. */
void gda_importer_close(struct gda_importer *importer);

/* Asks the importer of a member, and gives where that has the mapping. `fd` may be -1. Returns
 * GDA_ERR_UNREACHABLE if it has closed, and so maps nothing. */
gda_status gda_importer_ask(const struct gda_importer *own, int member,
                            struct gda_import_request *request, int fd, uint64_t *mapping);
