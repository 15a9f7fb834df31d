/* Active messages between hosts. On every path they end in the receiver's host control block. */
#include <stdlib.h>
#include <string.h>

#include "dataplane/rma/rma.h"

/* The messages that the engine may hold. A sender that waits here, and not in the ring, goes on
 * handling its own, so two ranks that flood each other cannot deadlock. */
#define MOST_QUEUED 256

/* The acquire pairs with the release in unlock_handler. */
static bool try_lock_handler(struct gda_rma *rma)
{
    return !__atomic_exchange_n(&rma->handling, true, __ATOMIC_ACQUIRE);
}

static void unlock_handler(struct gda_rma *rma)
{
    __atomic_store_n(&rma->handling, false, __ATOMIC_RELEASE);
}

gda_status gda_comm_on_message(gda_comm *comm, gda_handler *handler, void *context)
{
    struct gda_rma *rma = gda_rma_of(comm);

    if (!rma || !try_lock_handler(rma))
        return gda_fail(GDA_ERR_INVALID,
                        "gda_comm_on_message: comm is NULL, or its handler is running");
    rma->handler_context = context;
    __atomic_store_n(&rma->handler, handler, __ATOMIC_RELAXED);
    unlock_handler(rma);
    return GDA_OK;
}

void gda_handle_messages(struct gda_rma *rma)
{
    struct gda_message_queue *queue = &rma->control->own->for_program;

    if (!__atomic_load_n(&rma->handler, __ATOMIC_RELAXED) || !gda_message_peek(queue) ||
        !try_lock_handler(rma))
        return;
    for (unsigned i = 0; i < GDA_MESSAGE_SLOTS && rma->handler && gda_message_peek(queue); i++) {
        struct gda_message message = *gda_message_peek(queue);
        gda_message_drop(queue);
        rma->handler(rma->handler_context,
                     (gda_host_channel){rma->comm, message.source, message.channel}, message.data,
                     message.bytes);
    }
    unlock_handler(rma);
}

gda_status gda_comm_progress(gda_comm *comm)
{
    if (comm) {
        gda_arch_progress(gda_rma_of(comm)->host_handle.wait.hook, GDA_SEND_AND_RECEIVE);
        gda_handle_messages(gda_rma_of(comm));
    }
    return gda_comm_status(comm);
}

/* Returns GDA_PENDING while there is no room. */
static gda_status try_send(struct gda_rma *rma, gda_channel channel,
                           const struct gda_message *message)
{
    if (channel.path == GDA_PATH_MAPPED) {
        int local = gda_peer_of(rma->net, channel.peer)->local_index;
        return gda_message_push(gda_host_control_of(rma->control, local), message) ? GDA_OK
                                                                                   : GDA_PENDING;
    }
    if (gda_arch_load(&rma->net->messages) >= MOST_QUEUED)
        return GDA_PENDING;
    struct gda_message *copy = malloc(sizeof *copy);
    if (!copy)
        return gda_out_of_memory();
    *copy = *message;
    struct gda_trigger trigger = gda_trigger_of(GDA_DO_MESSAGE, NULL);
    trigger.operand = (uintptr_t)copy;
    gda_arch_add(&rma->net->messages, 1);
    gda_status status = gda_net_post(channel, trigger, channel.path == GDA_PATH_DIRECT, NULL);
    if (status != GDA_OK)
        free(copy);
    return status; /* NOLINT(clang-analyzer-unix.Malloc): the engine has the copy */
}

gda_status gda_host_message(gda_host_channel channel, const void *data, size_t bytes)
{
    struct gda_rma *rma = gda_rma_of(channel.comm);
    struct gda_spin spin = {0, 0};
    gda_channel opened;
    gda_status status;

    GDA_TRY(gda_host_open(channel, &opened));
    if (bytes > GDA_MAX_MESSAGE || (bytes && !data))
        return gda_fail(GDA_ERR_INVALID, "a message of %zu bytes is NULL, or longer than %d", bytes,
                        GDA_MAX_MESSAGE);
    struct gda_message message = {rma->boot->rank, (uint16_t)channel.index, (uint16_t)bytes, {0}};
    if (bytes)
        memcpy(message.data, data, bytes);

    /* On these two paths the message goes another way than the puts. */
    GDA_TRY(opened.path & (GDA_PATH_MAPPED | GDA_PATH_DIRECT) ? gda_host_flush(channel)
                                                              : gda_fault_status(rma->control));
    while ((status = try_send(rma, opened, &message)) == GDA_PENDING) {
        gda_handle_messages(rma);
        status = gda_spin_again(&spin, opened.wait, rma->handle.wait.timeout);
        if (status != GDA_OK)
            break;
    }
    return gda_host_explain(channel, status);
}
