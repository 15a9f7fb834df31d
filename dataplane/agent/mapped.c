/*
 * Peers on one host. The end that made a request copies it, once: host memory with
 * process_vm_readv or process_vm_writev, and GPU memory with a kernel, through a mapping. Between
 * the two kinds, the kernel is that of the end with the host memory, which alone can pin it.
 *
 * A process may be stopped just before a copy, and continue after its peer has freed the memory. So
 * each end shares a gate with the other, through which it can revoke its memory alone:
 *
 *   - A copier marks itself in the gate, and then reads `revoked`. The owner sets that, and then
 *     waits for the marks to go.
 *   - Kernels run on while their process is stopped, so their marks do go.
 *   - A thread stops only outside a system call. Its list of the owner's addresses lies in the
 *     gate, so the owner clears that, and waits only while the thread runs.
 */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "dataplane/agent/agent.h"
#include "dataplane/base/system.h"

/* For the kernels of a process that has ended to be stopped too. */
#define KERNELS_END_TIME (100 * GDA_MILLISECOND)

struct agent_gate {
    uint64_t revoked;
    alignas(128) unsigned quiet; /* the copier's quiet requests that are running */
    alignas(128) uint64_t kernels[AGENT_DEPTH];
    struct agent_copier {
        uint64_t thread; /* or 0 */
        struct iovec spans[AGENT_BATCH_SPANS];
    } copiers[AGENT_DEPTH];
};

/* Who is at the other end. Its memory holds `instance` at `address`. */
struct agent_process {
    uint64_t pid, instance, address;
    char socket[GDA_UNIX_ADDRESS];
};

struct agent_mapped {
    struct agent_process process;
    struct gda_block own;
    struct agent_gate *theirs, *theirs_device_ptr;
    uint64_t ended_at;
};

static const struct gda_ipc_handle gate_handle = {.span = sizeof(struct agent_gate), .pieces = 1};

/* The letter for a thread's state in /proc: 'X' if it has gone, and 'R' if that is unknown. */
static char state_of(uint64_t pid, uint64_t thread)
{
    char text[256] = "";

    snprintf(text, sizeof text, "/proc/%d/task/%d/stat", (int)pid, (int)thread);
    int fd = open(text, O_RDONLY | O_CLOEXEC);
    ssize_t got = fd < 0 ? -1 : read(fd, text, sizeof text - 1);
    bool gone = got < 0 && (errno == ENOENT || errno == ESRCH);
    gda_close(&fd);
    text[MAX(got, 0)] = '\0';
    const char *name_end = strrchr(text, ')');
    return (char)(gone ? 'X' : name_end && name_end[1] ? name_end[2] : 'R');
}

/* Also keeps copies from a process that has taken over the pid. */
static gda_status probe(const struct agent_process *process)
{
    uint64_t found = 0;

    if (process_vm_readv((pid_t)process->pid, &(struct iovec){&found, sizeof found}, 1,
                         &(struct iovec){(void *)process->address, sizeof found}, 1, 0) < 0 &&
        errno != ESRCH && errno != EFAULT)
        return gda_fail_errno("cannot read its memory (see kernel.yama.ptrace_scope)");
    return found == process->instance ? GDA_OK : gda_fail(GDA_ERR_ABORTED, "it has ended");
}

static gda_status check_process(int fd, const struct agent_process *process)
{
    struct ucred found = {0};

    if (fd < 0)
        return gda_fail_errno("cannot take its Unix socket");
    getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &found, &(socklen_t){sizeof found});
    if ((uint64_t)found.pid != process->pid || state_of(process->pid, process->pid) == 'X')
        return gda_fail(GDA_ERR_UNSUPPORTED, "the two are in different PID namespaces");
    return GDA_OK;
}

static gda_status swap_gates(struct agent_handshake *handshake, struct agent_mapped *mapped, int fd)
{
    gda_status status = check_process(fd, &mapped->process);
    char *start = NULL;
    int gate = -1;

    if (status == GDA_OK)
        status = gda_host_backend.alloc(sizeof(struct agent_gate), &mapped->own);
    if (status == GDA_OK && !gda_send_with_fd(fd, "", 1, mapped->own.fd))
        status = gda_fail_errno("cannot pass a descriptor");
    gda_close(&mapped->own.fd);
    GDA_TRY(agent_agree(handshake, status));
    status = gda_receive_with_fd(fd, &(char){0}, 1, &gate) && gate >= 0
                 ? gda_host_backend.map(&gate_handle, &start)
                 : gda_fail(GDA_ERR_SYSTEM, "a descriptor did not arrive (see ulimit -n)");
    mapped->theirs = (struct agent_gate *)start;
    if (status == GDA_OK)
        status = gda_host_backend.map_piece(start, (struct gda_piece){0, gate_handle.span}, gate);
    gda_close(&gate);
    return agent_agree(handshake, status);
}

/* Returns GDA_ERR_UNREACHABLE for a peer on another host. */
static gda_status meet(struct agent_handshake *handshake, struct agent_mapped *mapped, int *fd)
{
    const gda_agent *agent = handshake->peer->agent;
    struct agent_process own = {(uint64_t)getpid(), agent->instance, (uintptr_t)&agent->instance,
                                ""};
    gda_status status = gda_unix_fresh_address(own.socket);
    int listener = handshake->dials ? -1 : gda_unix_listen(own.socket, SOCK_STREAM);

    if (!handshake->dials && listener < 0)
        status = gda_fail_errno("cannot open a Unix socket");
    status = agent_swap(handshake, status, &own, &mapped->process, sizeof own);
    if (status == GDA_OK) {
        mapped->process.socket[0] = '@'; /* never a file */
        mapped->process.socket[GDA_UNIX_ADDRESS - 1] = '\0';
        *fd = handshake->dials ? gda_unix_connect(mapped->process.socket, SOCK_STREAM) : -1;
        if (handshake->dials && *fd < 0)
            status = errno == ECONNREFUSED ? gda_fail(GDA_ERR_UNREACHABLE, "it is on another host")
                                           : gda_fail_errno("cannot connect to its Unix socket");
        status = agent_agree(handshake, status);
    }
    if (status == GDA_OK && !handshake->dials)
        *fd = gda_unix_accept(listener);
    gda_close(&listener);
    return status == GDA_OK ? swap_gates(handshake, mapped, *fd) : status;
}

gda_status agent_mapped_connect(struct agent_handshake *handshake)
{
    struct agent_peer *peer = handshake->peer;
    int fd = -1;

    peer->mapped = calloc(1, sizeof *peer->mapped);
    if (!peer->mapped) {
        handshake->broken = true;
        return gda_out_of_memory();
    }
    peer->mapped->own.fd = -1;
    gda_status status = meet(handshake, peer->mapped, &fd);
    if (status != GDA_OK) {
        gda_close(&fd);
        agent_mapped_close(peer);
        return status;
    }
    gda_close(&handshake->fd);
    handshake->fd = fd;
    peer->reaches_host = probe(&peer->mapped->process) == GDA_OK;
    if (!peer->reaches_host)
        agent_pass_over(peer, GDA_PATH_MAPPED);
    return GDA_OK;
}

void agent_mapped_close(struct agent_peer *peer)
{
    struct agent_mapped *mapped = peer->mapped;

    if (!mapped)
        return;
    if (mapped->theirs_device_ptr)
        peer->agent->device.backend->unpin(mapped->theirs);
    if (mapped->theirs)
        gda_host_backend.unmap(&gate_handle, (char *)mapped->theirs);
    if (mapped->own.base)
        gda_host_backend.free(&mapped->own);
    free(mapped);
    peer->mapped = NULL;
}

gda_status agent_mapped_status(const struct agent_peer *peer)
{
    /* Pairs with the store in agent_mapped_revoke. */
    return __atomic_load_n(&peer->mapped->theirs->revoked, __ATOMIC_SEQ_CST)
               ? gda_fail(GDA_ERR_ABORTED, "peer '%s' has given this agent up", peer->info.name)
               : GDA_OK;
}

static gda_status copy_through_gate(const struct agent_batch *batch, struct agent_copier *copier)
{
    const struct agent_peer *peer = batch->peer;

    if (probe(&peer->mapped->process) != GDA_OK)
        return gda_fail(GDA_ERR_ABORTED, "peer '%s': %s", peer->info.name, gda_last_error());
    GDA_TRY(agent_mapped_status(peer));
    ssize_t moved = (batch->request->writes ? process_vm_writev : process_vm_readv)(
        (pid_t)peer->mapped->process.pid, batch->local, batch->count, copier->spans, batch->count,
        0);
    if (moved == (ssize_t)batch->extent.bytes)
        return GDA_OK;
    errno = moved < 0 ? errno : EFAULT;
    bool ended = errno == ESRCH;
    gda_status status = gda_fail_errno("cannot copy to or from peer '%s'", peer->info.name);
    GDA_TRY(agent_mapped_status(peer));
    return ended ? GDA_ERR_ABORTED : status;
}

gda_status agent_mapped_copy(struct agent_batch *batch, unsigned count)
{
    gda_agent *agent = batch->peer->agent;
    struct agent_copier *copier = &batch->peer->mapped->theirs->copiers[batch->channel];

    for (unsigned i = 0; i < count; i++)
        copier->spans[i] = (struct iovec){(void *)agent->copies[i].remote, agent->copies[i].bytes};
    pthread_mutex_unlock(&agent->lock);
    /* Both pair with the load in threads_have_ended. */
    __atomic_store_n(&copier->thread, (uint64_t)gettid(), __ATOMIC_SEQ_CST);
    gda_status status = copy_through_gate(batch, copier);
    __atomic_store_n(&copier->thread, 0, __ATOMIC_RELEASE);
    pthread_mutex_lock(&agent->lock);
    return status;
}

void agent_mapped_guard(const struct agent_batch *batch, struct gda_copy_list_call *call)
{
    struct agent_gate *gate = batch->peer->mapped->theirs_device_ptr;

    call->revoked = &gate->revoked;
    call->copying = &gate->kernels[batch->channel];
}

void agent_mapped_unmark(const struct agent_batch *batch)
{
    __atomic_store_n(&batch->peer->mapped->theirs->kernels[batch->channel], 0, __ATOMIC_RELAXED);
}

void agent_mapped_count(gda_agent_request *request, bool quiet)
{
    /* Pairs with the load below. The owner has revoked by then, so a later request moves nothing.
     */
    if (request->quiet != quiet)
        __atomic_add_fetch(&request->peer->mapped->theirs->quiet, quiet ? 1 : -1, __ATOMIC_SEQ_CST);
    request->quiet = quiet;
}

unsigned agent_mapped_quiet(const struct agent_mapped *mapped)
{
    unsigned count =
        __atomic_load_n(&((struct agent_gate *)mapped->own.base)->quiet, __ATOMIC_SEQ_CST);
    return MIN(count, AGENT_OPEN_REQUESTS);
}

static bool in_this_process(const struct agent_peer *peer)
{
    return peer->mapped->process.pid == (uint64_t)getpid();
}

static gda_status send_handle(struct agent_peer *peer, const struct agent_record *record)
{
    const struct gda_backend *backend = peer->agent->device.backend;
    struct gda_block block = {(char *)record->address, record->bytes, -1};
    struct gda_ipc_handle handle = {0};
    struct gda_piece piece = {0};

    GDA_TRY(agent_gpu_bind(peer->agent));
    if (!in_this_process(peer))
        GDA_TRY(backend->export_block(&block, &handle));
    gda_reserve_descriptors(handle.pieces);
    agent_send(peer->streams,
               (struct agent_header){AGENT_HANDLE, 0, sizeof handle, .id = record->address},
               &handle);
    for (uint32_t i = 0; i < handle.pieces; i++, piece.offset += piece.bytes) {
        int fd = -1;
        GDA_TRY(backend->export_piece(&block, &handle, &piece, &fd));
        struct agent_message *message = agent_send(
            peer->streams,
            (struct agent_header){AGENT_PIECE, 0, sizeof piece, .id = record->address}, &piece);
        if (message)
            message->fd = fd;
        else
            close(fd);
    }
    return GDA_OK;
}

void agent_mapped_export(struct agent_peer *peer, const struct agent_region *region)
{
    gda_status status = send_handle(peer, &region->record);

    if (status != GDA_OK)
        agent_send_failure(peer, (struct agent_header){AGENT_HANDLE, (uint16_t)status,
                                                       .id = region->record.address});
}

static gda_status import_handle(const struct agent_stream *stream, struct agent_region *region)
{
    struct agent_mapped *mapped = stream->peer->mapped;
    const struct gda_backend *backend = stream->peer->agent->device.backend;
    const struct agent_record *record = &region->record;

    if (stream->header.status != GDA_OK)
        return gda_fail(stream->header.status, "%s", stream->body);
    if (stream->header.length != sizeof region->handle || region->mapping)
        return gda_fail(GDA_ERR_INVALID, "it sent a handle that is not valid");
    memcpy(&region->handle, stream->body, sizeof region->handle);
    GDA_TRY(agent_gpu_bind(stream->peer->agent));
    if (!mapped->theirs_device_ptr)
        GDA_TRY(backend->pin(mapped->theirs, sizeof *mapped->theirs,
                             (void **)&mapped->theirs_device_ptr));
    if (!in_this_process(stream->peer))
        return region->handle.skip > region->handle.span ||
                       record->bytes > region->handle.span - region->handle.skip
                   ? gda_fail(GDA_ERR_INVALID, "it sent a handle that is too short")
                   : backend->map(&region->handle, &region->mapping);
    GDA_TRY(backend->enable_peer_access(
        record->gpu, &(struct gda_block){(char *)record->address, record->bytes, -1}));
    region->view = (char *)record->address;
    return GDA_OK;
}

gda_status agent_mapped_import(struct agent_stream *stream, struct agent_region *region)
{
    const struct gda_backend *backend = stream->peer->agent->device.backend;

    if (stream->header.kind == AGENT_HANDLE) {
        GDA_TRY(import_handle(stream, region));
    } else {
        if (stream->header.length != sizeof(struct gda_piece) || stream->passed < 0 ||
            !region->mapping || !backend->map_piece)
            return gda_fail(GDA_ERR_SYSTEM, "a descriptor did not arrive (see ulimit -n)");
        GDA_TRY(
            backend->map_piece(region->mapping, *(struct gda_piece *)stream->body, stream->passed));
        region->pieces++;
    }
    if (region->mapping && region->pieces == region->handle.pieces)
        region->view = region->mapping + region->handle.skip;
    return GDA_OK;
}

static bool threads_have_ended(const struct agent_mapped *mapped, struct agent_gate *gate)
{
    bool ended = true;

    for (struct agent_copier *copier = gate->copiers; copier < gate->copiers + AGENT_DEPTH;
         copier++) {
        uint64_t thread = __atomic_load_n(&copier->thread, __ATOMIC_SEQ_CST);
        if (!thread)
            continue;
        for (unsigned i = 0; i < AGENT_BATCH_SPANS; i++)
            __atomic_store_n(&copier->spans[i].iov_base, NULL, __ATOMIC_SEQ_CST);
        char state = state_of(mapped->process.pid, thread);
        ended &= state != 'R' && state != 'D';
    }
    return ended;
}

static bool kernels_have_ended(struct agent_mapped *mapped, const struct agent_gate *gate)
{
    uint64_t running = 0;

    for (unsigned slot = 0; slot < AGENT_DEPTH; slot++)
        running |= __atomic_load_n(&gate->kernels[slot], __ATOMIC_SEQ_CST);
    if (running && !mapped->ended_at &&
        strchr("XZ", state_of(mapped->process.pid, mapped->process.pid)))
        mapped->ended_at = gda_now();
    return !running || (mapped->ended_at && gda_now() - mapped->ended_at > KERNELS_END_TIME);
}

bool agent_mapped_revoke(struct agent_mapped *mapped)
{
    struct agent_gate *gate = (struct agent_gate *)mapped->own.base;

    /* Pairs with the load in agent_mapped_status, and the fence in gda_list_is_revoked. */
    __atomic_store_n(&gate->revoked, 1, __ATOMIC_SEQ_CST);
    return threads_have_ended(mapped, gate) && kernels_have_ended(mapped, gate);
}
