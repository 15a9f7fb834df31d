/* Small messages between hosts. Whatever path they take, they end in the receiver's lobby. */
#include <stdlib.h>
#include <string.h>

#include "dataplane/rma/rma.h"

/* Letters that the engine may hold. A sender that waits here, and not in the ring, can go on
 * handling its own, so two ranks that flood each other both get on. */
#define MOST_QUEUED 256

/* The acquire pairs with the release in let_go. */
static bool try_lock_handler(gda_comm *comm)
{
    return !__atomic_exchange_n(&comm->handling, true, __ATOMIC_ACQUIRE);
}

static void unlock_handler(gda_comm *comm)
{
    __atomic_store_n(&comm->handling, false, __ATOMIC_RELEASE);
}

gda_status gda_comm_on_message(gda_comm *comm, gda_handler *handler, void *context)
{
    if (!comm || !try_lock_handler(comm))
        return gda_fail(GDA_ERR_INVALID,
                        "gda_comm_on_message: comm is NULL, or its handler is running");
    comm->handler_context = context;
    __atomic_store_n(&comm->handler, handler, __ATOMIC_RELAXED);
    unlock_handler(comm);
    return GDA_OK;
}

void gda_handle_messages(gda_comm *comm)
{
    struct gda_host_control *host_control = gda_host_control_of(comm, comm->local_self);
    struct gda_message message;

    if (!__atomic_load_n(&comm->handler, __ATOMIC_RELAXED) ||
        gda_port_load(&host_control->sent) == gda_port_load(&host_control->taken) ||
        !try_lock_handler(comm))
        return;
    for (unsigned i = 0;
         i < GDA_MESSAGE_SLOTS && comm->handler && gda_message_pop(host_control, &message); i++)
        comm->handler(comm->handler_context,
                      (gda_host_channel){comm, message.source, message.channel}, message.data,
                      message.bytes);
    unlock_handler(comm);
}

gda_status gda_comm_progress(gda_comm *comm)
{
    if (comm) {
        gda_port_drive(comm->host_handle.watch.hook, true);
        gda_handle_messages(comm);
    }
    return gda_comm_status(comm);
}

static gda_status post_to_engine(gda_comm *comm, gda_channel channel,
                                 const struct gda_message *message)
{
    struct gda_trigger trigger = gda_trigger_of(GDA_DO_MESSAGE, NULL);

    if (gda_port_load(&comm->engine->messages) >= MOST_QUEUED)
        return GDA_PENDING;
    struct gda_message *copy = malloc(sizeof *copy);
    if (!copy)
        return gda_out_of_memory();
    *copy = *message;
    trigger.operand = (uintptr_t)copy;
    gda_port_add(&comm->engine->messages, 1);
    gda_status status = gda_far_post(channel, trigger, channel.path == GDA_PATH_DIRECT, NULL);
    if (status != GDA_OK)
        free(copy);
    return status; /* NOLINT(clang-analyzer-unix.Malloc): the engine has the copy */
}

gda_status gda_host_message(gda_host_channel channel, const void *data, size_t bytes)
{
    gda_comm *comm = channel.comm;
    struct gda_spin spin = {0, 0};
    gda_channel opened;
    gda_status status;

    GDA_TRY(gda_host_open(channel, &opened));
    if (bytes > GDA_MAX_MESSAGE || (bytes && !data))
        return gda_fail(GDA_ERR_INVALID, "a message of %zu bytes is NULL, or longer than %d", bytes,
                        GDA_MAX_MESSAGE);
    struct gda_message message = {comm->handle.rank, (uint16_t)channel.index, (uint16_t)bytes, {0}};
    if (bytes)
        memcpy(message.data, data, bytes);

    /* On these two paths the message goes another way than the puts. */
    bool mapped = opened.path == GDA_PATH_MAPPED;
    GDA_TRY(mapped || opened.path == GDA_PATH_DIRECT ? gda_host_flush(channel)
                                                     : gda_comm_status(comm));
    for (;;) {
        if (mapped)
            status = gda_message_push(
                         gda_host_control_of(comm, gda_peer_of(comm, channel.peer)->local_index),
                         &message)
                         ? GDA_OK
                         : GDA_PENDING;
        else
            status = post_to_engine(comm, opened, &message);
        if (status != GDA_PENDING)
            break;
        gda_handle_messages(comm);
        status = gda_spin_again(&spin, opened.watch, comm->handle.watch.timeout);
        if (status != GDA_OK)
            break;
    }
    return gda_host_explain(channel, status);
}
