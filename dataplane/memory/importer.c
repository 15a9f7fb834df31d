/* Serves and makes requests to map registered buffers. */
#include "dataplane/memory/importer.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "dataplane/base/system.h"
#include "dataplane/base/thread.h"

/* So that a process that is stopped just after connecting does not keep the others waiting. */
#define REQUEST_MS 10000
/* A wait for an answer looks this often for a reason to end. */
#define SLICE (20 * GDA_MILLISECOND)

struct gda_import_thread {
    pid_t process; /* a forked child has its parent's list, but not the threads */
    uint64_t network;
    char address[GDA_UNIX_ADDRESS];
    int listener;
    pthread_t handle;
    LIST_HEAD(, gda_importer) importers;
    LIST_ENTRY(gda_import_thread) entry;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards the lists */
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static LIST_HEAD(, gda_import_thread) threads;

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

static gda_status map(struct gda_importer *importer, const struct gda_import_request *request,
                      uint64_t *mapping)
{
    struct gda_import *import = malloc(sizeof *import);

    if (!import)
        return gda_out_of_memory();
    *import = (struct gda_import){request->member, request->serial, .handle = request->handle};
    gda_status status = importer->ipc->device->backend->map(&import->handle, &import->mapping);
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

    GDA_TRY(importer->ipc->device->backend->bind_thread(importer->ipc->device->gpu));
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

/* NULL once it has closed, and so maps nothing. */
static struct gda_importer *claim(struct gda_import_thread *thread, uint64_t secret)
{
    struct gda_importer *importer;

    pthread_mutex_lock(&lock);
    for (;; pthread_cond_wait(&changed, &lock)) {
        importer = LIST_FIRST(&thread->importers);
        while (importer && importer->secret != secret)
            importer = LIST_NEXT(importer, entry);
        if (!importer || !importer->busy)
            break;
    }
    if (importer)
        importer->busy = true;
    pthread_mutex_unlock(&lock);
    return importer;
}

static void answer(struct gda_import_thread *thread, int connection)
{
    struct pollfd watched[] = {{connection, POLLIN, 0}, {thread->listener, 0, 0}};
    struct reply reply = {GDA_ERR_UNREACHABLE, 0, "it has ended"};
    struct gda_import_request request;
    int fd = -1;

    if (poll(watched, 2, REQUEST_MS) > 0 &&
        gda_receive_with_fd(connection, &request, sizeof request, &fd)) {
        struct gda_importer *importer = claim(thread, request.secret);
        if (importer) {
            reply.status = perform(importer, &request, fd, &reply.mapping);
            snprintf(reply.why, sizeof reply.why, "%s", gda_last_error());
            pthread_mutex_lock(&lock);
            importer->busy = false;
            pthread_cond_broadcast(&changed);
            pthread_mutex_unlock(&lock);
        }
        gda_close(&fd); /* before the reply, since it too keeps the memory */
        gda_send_with_fd(connection, &reply, sizeof reply, -1);
    }
    gda_close(&fd);
    close(connection);
}

/* It ends once the listener has been shut down, and the connections that waited there are closed: a
 * forked child may hold the socket open, and peers must still be turned away. */
static void *serve(void *argument)
{
    struct gda_import_thread *thread = argument;

    for (struct pollfd watched = {thread->listener, POLLIN, 0};; poll(&watched, 1, -1)) {
        int connection = gda_unix_accept(thread->listener);
        if (connection >= 0)
            answer(thread, connection);
        else if (watched.revents & POLLHUP)
            return NULL;
        else if (errno != EAGAIN) /* out of descriptors, and still ready */
            gda_sleep(10 * GDA_MILLISECOND);
    }
}

static gda_status start(struct gda_import_thread *thread)
{
    GDA_TRY(gda_unix_fresh_address(thread->address));
    thread->listener = gda_unix_listen(thread->address, SOCK_SEQPACKET);
    if (thread->listener < 0)
        return gda_fail_errno("cannot open a Unix socket");
    return gda_thread_start(serve, thread, &thread->handle);
}

static gda_status find_or_start(struct gda_import_thread **found)
{
    uint64_t network = gda_network_namespace();

    for (*found = LIST_FIRST(&threads); *found; *found = LIST_NEXT(*found, entry))
        if ((*found)->process == getpid() && (*found)->network == network)
            return GDA_OK;

    struct gda_import_thread *made = malloc(sizeof *made);
    if (!made)
        return gda_out_of_memory();
    *made = (struct gda_import_thread){getpid(), network, .listener = -1};
    gda_status status = start(made);
    if (status != GDA_OK) {
        gda_close(&made->listener);
        free(made);
        return status;
    }
    LIST_INSERT_HEAD(&threads, made, entry);
    *found = made;
    return GDA_OK;
}

gda_status gda_importer_open(struct gda_importer *importer, struct gda_peer_info *info)
{
    GDA_TRY(gda_random(&info->secret, sizeof info->secret));
    importer->secret = info->secret;
    gda_reserve_descriptors(0);
    if (importer->ipc->boot->size == 1)
        return GDA_OK;
    pthread_mutex_lock(&lock);
    gda_status status = find_or_start(&importer->thread);
    if (importer->thread) {
        LIST_INSERT_HEAD(&importer->thread->importers, importer, entry);
        memcpy(info->ipc_address, importer->thread->address, sizeof info->ipc_address);
    }
    pthread_mutex_unlock(&lock);
    return status;
}

void gda_importer_stop(struct gda_importer *importer)
{
    __atomic_store_n(&importer->stopped, true, __ATOMIC_RELAXED);
}

static void *unmap_all(void *argument)
{
    struct gda_importer *importer = argument;

    importer->ipc->device->backend->bind_thread(importer->ipc->device->gpu);
    for (struct gda_import *next, *import = LIST_FIRST(&importer->imports); import; import = next) {
        next = LIST_NEXT(import, entry);
        unmap(importer, import);
    }
    return NULL;
}

void gda_importer_close(struct gda_importer *importer)
{
    struct gda_import_thread *thread = importer->thread;

    if (!thread)
        return;
    pthread_mutex_lock(&lock);
    while (importer->busy)
        pthread_cond_wait(&changed, &lock);
    importer->busy = true;
    pthread_mutex_unlock(&lock);
    /* On the caller's own thread that would break another thread's graph capture. */
    if (!LIST_EMPTY(&importer->imports))
        gda_thread_run(unmap_all, importer);

    pthread_mutex_lock(&lock);
    importer->thread = NULL;
    LIST_REMOVE(importer, entry);
    bool last = LIST_EMPTY(&thread->importers);
    if (last)
        LIST_REMOVE(thread, entry);
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
    if (!last)
        return;
    shutdown(thread->listener, SHUT_RDWR);
    pthread_join(thread->handle, NULL);
    close(thread->listener);
    free(thread);
}

/* GDA_PENDING if the connection was dropped. */
static gda_status exchange(const struct gda_importer *own, int connection,
                           const struct gda_import_request *request, int fd, struct reply *reply)
{
    uint64_t deadline = gda_deadline(GDA_DEFAULT_DEADLINE);
    int none = -1;

    if (!gda_send_with_fd(connection, request, sizeof *request, fd))
        return errno == EPIPE || errno == ECONNRESET ? GDA_PENDING
                                                     : gda_fail_errno("cannot send to it");
    do {
        if (__atomic_load_n(&own->stopped, __ATOMIC_RELAXED))
            return gda_fail(GDA_ERR_ABORTED, "the communicator is being destroyed");
        if (gda_now() > deadline)
            return gda_fail(GDA_ERR_TIMEOUT, "it does not answer");
    } while (!gda_fd_wait(connection, POLLIN, gda_deadline(SLICE)));
    bool answered = gda_receive_with_fd(connection, reply, sizeof *reply, &none);
    gda_close(&none);
    if (!answered)
        return GDA_PENDING;
    return reply->status ? gda_fail((gda_status)reply->status, "%s", reply->why) : GDA_OK;
}

gda_status gda_importer_ask(const struct gda_importer *own, int member,
                            struct gda_import_request *request, int fd, uint64_t *mapping)
{
    const struct gda_bootstrap *boot = own->ipc->boot;
    const struct gda_peer_info *info = &boot->peer_info[boot->team[member]];
    struct reply reply = {0};
    gda_status status;
    int connection;

    request->secret = info->secret;
    request->member = (uint64_t)boot->member;
    /* A member that drops a connection may still have its mappings. */
    do {
        GDA_TRY(gda_ipc_connect(info->ipc_address, &connection));
        status = exchange(own, connection, request, fd, &reply);
        close(connection);
    } while (status == GDA_PENDING && request->action == GDA_IMPORT_UNMAP);
    if (mapping)
        *mapping = reply.mapping;
    return status == GDA_PENDING ? gda_fail(GDA_ERR_UNREACHABLE, "it has ended") : status;
}
