/* Serves and makes requests to map registered buffers. */
#include "dataplane/memory/importer.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "dataplane/base/system.h"
#include "dataplane/base/thread.h"

/* So that a process that is stopped just after connecting does not keep the others waiting. */
#define REQUEST_TIMEOUT (10 * GDA_SECOND)

struct gda_import {
    uint64_t member, serial;
    struct gda_ipc_handle handle;
    char *mapping;
    LIST_ENTRY(gda_import) entry;
};

struct reply {
    uint64_t status, mapping;
    char why[GDA_ERROR_TEXT];
};

static const struct gda_peer_info *info_of(const struct gda_importer *importer, int member)
{
    return &importer->ipc->boot->peer_info[importer->ipc->boot->team[member]];
}

static void address_of(const struct gda_peer_info *info, char address[GDA_UNIX_ADDRESS + 8])
{
    snprintf(address, GDA_UNIX_ADDRESS + 8, "%s-import", info->ipc_address);
}

/* Waits until there is something to read. */
static gda_status await(const struct gda_importer *importer, int fd, uint64_t timeout)
{
    struct pollfd watched[] = {{.fd = importer->stop, .events = POLLIN},
                               {.fd = fd, .events = POLLIN}};
    struct timespec span = gda_timespec(timeout);
    int ready;

    do
        ready = ppoll(watched, 2, &span, NULL);
    while (ready < 0 && errno == EINTR);
    if (watched[0].revents)
        return gda_fail(GDA_ERR_ABORTED, "the communicator is being destroyed");
    return ready > 0 ? GDA_OK : gda_fail(GDA_ERR_TIMEOUT, "it does not answer");
}

static gda_status map(struct gda_importer *importer, const struct gda_import_request *request,
                      uint64_t *mapping)
{
    const struct gda_device *device = importer->ipc->device;
    struct gda_import *import = malloc(sizeof *import);

    if (!import)
        return gda_out_of_memory();
    *import = (struct gda_import){request->member, request->serial, .handle = request->handle};
    gda_status status = device->backend->bind_thread(device->gpu);
    if (status == GDA_OK)
        status = device->backend->map(&import->handle, &import->mapping);
    if (status != GDA_OK) {
        free(import);
        return status;
    }
    LIST_INSERT_HEAD(&importer->imports, import, entry);
    *mapping = (uintptr_t)import->mapping;
    return GDA_OK;
}

static void unmap(const struct gda_importer *importer, struct gda_import *import)
{
    importer->ipc->device->backend->unmap(&import->handle, import->mapping);
    LIST_REMOVE(import, entry);
    free(import);
}

static gda_status perform(struct gda_importer *importer, const struct gda_import_request *request,
                          int fd, uint64_t *mapping)
{
    struct gda_import *import = LIST_FIRST(&importer->imports);

    if (request->action == GDA_IMPORT_MAP)
        return map(importer, request, mapping);
    while (import && (import->member != request->member || import->serial != request->serial))
        import = LIST_NEXT(import, entry);
    if (request->action == GDA_IMPORT_UNMAP) {
        if (import)
            unmap(importer, import);
        return GDA_OK;
    }
    if (fd < 0)
        return gda_fail(GDA_ERR_SYSTEM, "a descriptor did not arrive; raise the limit on open "
                                        "files (ulimit -n)");
    if (!import || request->piece.offset + request->piece.bytes > import->handle.span)
        return gda_fail(GDA_ERR_INVALID, "the memory was remapped meanwhile");
    return importer->ipc->device->backend->map_piece(import->mapping, request->piece, fd);
}

static void answer(struct gda_importer *importer, int connection)
{
    struct gda_import_request request;
    struct reply reply = {0};
    int fd = -1;

    if (await(importer, connection, REQUEST_TIMEOUT) == GDA_OK &&
        gda_receive_with_fd(connection, &request, sizeof request, &fd) &&
        request.secret == info_of(importer, importer->ipc->boot->member)->secret) {
        reply.status = perform(importer, &request, fd, &reply.mapping);
        gda_close(&fd); /* before the reply, since it too keeps the memory */
        if (reply.status != GDA_OK)
            snprintf(reply.why, sizeof reply.why, "%s", gda_last_error());
        gda_send_with_fd(connection, &reply, sizeof reply, -1);
    }
    gda_close(&fd);
    close(connection);
}

static void *serve(void *argument)
{
    struct gda_importer *importer = argument;

    while (await(importer, importer->listener, GDA_DEFAULT_DEADLINE) != GDA_ERR_ABORTED) {
        int connection = gda_unix_accept(importer->listener);
        if (connection >= 0)
            answer(importer, connection);
        else if (errno != EAGAIN) /* out of descriptors, and still ready */
            gda_sleep(10 * GDA_MILLISECOND);
    }
    for (struct gda_import *next, *import = LIST_FIRST(&importer->imports); import; import = next) {
        next = LIST_NEXT(import, entry);
        unmap(importer, import);
    }
    return NULL;
}

gda_status gda_importer_open(struct gda_importer *importer)
{
    char address[GDA_UNIX_ADDRESS + 8];

    address_of(info_of(importer, importer->ipc->boot->member), address);
    importer->stop = eventfd(0, EFD_CLOEXEC);
    if (importer->stop >= 0)
        importer->listener = gda_unix_listen(address, SOCK_SEQPACKET);
    if (importer->listener < 0)
        return gda_fail_errno("cannot open a Unix socket");
    GDA_TRY(gda_thread_start(serve, importer, &importer->thread));
    importer->running = true;
    return GDA_OK;
}

void gda_importer_stop(struct gda_importer *importer)
{
    if (importer->running)
        eventfd_write(importer->stop, 1);
}

void gda_importer_close(struct gda_importer *importer)
{
    gda_importer_stop(importer);
    if (importer->running) {
        pthread_join(importer->thread, NULL);
        /* A forked child may hold the socket open, and peers must still be turned away. */
        shutdown(importer->listener, SHUT_RDWR);
        for (int waiting; (waiting = gda_unix_accept(importer->listener)) >= 0;)
            close(waiting);
    }
    importer->running = false;
    gda_close(&importer->listener);
    gda_close(&importer->stop);
}

static gda_status exchange(const struct gda_importer *own, int connection,
                           const struct gda_import_request *request, int fd, struct reply *reply)
{
    int none = -1;

    if (!gda_send_with_fd(connection, request, sizeof *request, fd))
        return errno == EPIPE || errno == ECONNRESET ? GDA_FAIL(GDA_ERR_UNREACHABLE, "it has ended")
                                                     : gda_fail_errno("cannot send to it");
    GDA_TRY(await(own, connection, GDA_DEFAULT_DEADLINE));
    bool answered = gda_receive_with_fd(connection, reply, sizeof *reply, &none);
    gda_close(&none);
    if (!answered)
        return GDA_FAIL(GDA_ERR_UNREACHABLE, "it has ended");
    return reply->status ? gda_fail((gda_status)reply->status, "%s", reply->why) : GDA_OK;
}

gda_status gda_importer_ask(const struct gda_importer *own, int member,
                            struct gda_import_request *request, int fd, uint64_t *mapping)
{
    char address[GDA_UNIX_ADDRESS + 8];
    struct reply reply = {0};
    int connection;

    request->secret = info_of(own, member)->secret;
    request->member = (uint64_t)own->ipc->boot->member;
    address_of(info_of(own, member), address);
    /* A member that drops a connection may still have its mappings. Once it refuses one, it has
     * none. */
    gda_status status;
    do {
        GDA_TRY(gda_ipc_connect(address, &connection));
        status = exchange(own, connection, request, fd, &reply);
        close(connection);
    } while (status == GDA_ERR_UNREACHABLE && request->action == GDA_IMPORT_UNMAP);
    if (mapping)
        *mapping = reply.mapping;
    return status;
}
