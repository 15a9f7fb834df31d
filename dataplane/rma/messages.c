/* Small messages between hosts. Whatever path they take, they end in the receiver's lobby. */
#include <stdlib.h>
#include <string.h>

#include "dataplane/rma/rma.h"

/* Letters that the engine may hold. A sender that waits here, and not in the ring, can go on
 * handling its own, so two ranks that flood each other both get on. */
#define IN_HAND 256

/* The acquire pairs with the release in let_go. */
static bool take_hold(gda_comm *comm)
{
    return !__atomic_exchange_n(&comm->handling, true, __ATOMIC_ACQUIRE);
}

static void let_go(gda_comm *comm)
{
    __atomic_store_n(&comm->handling, false, __ATOMIC_RELEASE);
}

gda_status gda_comm_on_message(gda_comm *comm, gda_handler *handler, void *context)
{
    if (!comm || !take_hold(comm))
        return gda_fail(GDA_ERR_INVALID,
                        "gda_comm_on_message: comm is NULL, or its handler is running");
    comm->handler_context = context;
    __atomic_store_n(&comm->handler, handler, __ATOMIC_RELAXED);
    let_go(comm);
    return GDA_OK;
}

void gda_host_attend(gda_comm *comm)
{
    struct gda_lobby *lobby = gda_lobby_of(comm, comm->near_self);
    struct gda_letter letter;

    if (!__atomic_load_n(&comm->handler, __ATOMIC_RELAXED) ||
        gda_port_load(&lobby->sent) == gda_port_load(&lobby->taken) || !take_hold(comm))
        return;
    for (unsigned i = 0; i < GDA_LETTERS && comm->handler && gda_letter_take(lobby, &letter); i++)
        comm->handler(comm->handler_context,
                      (gda_host_channel){comm, letter.source, letter.channel}, letter.data,
                      letter.bytes);
    let_go(comm);
}

gda_status gda_comm_progress(gda_comm *comm)
{
    if (comm) {
        gda_port_drive(comm->host_handle.watch.hook, true);
        gda_host_attend(comm);
    }
    return gda_comm_status(comm);
}

static gda_status hand_to_engine(gda_comm *comm, gda_channel channel,
                                 const struct gda_letter *letter)
{
    struct gda_trigger trigger = gda_trigger_of(GDA_DO_MESSAGE, NULL);

    if (gda_port_load(&comm->engine->letters) >= IN_HAND)
        return GDA_PENDING;
    struct gda_letter *copy = malloc(sizeof *copy);
    if (!copy)
        return gda_out_of_memory();
    *copy = *letter;
    trigger.operand = (uintptr_t)copy;
    gda_port_add(&comm->engine->letters, 1);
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
    struct gda_letter letter = {comm->handle.rank, (uint16_t)channel.index, (uint16_t)bytes, {0}};
    if (bytes)
        memcpy(letter.data, data, bytes);

    /* On these two paths the message goes another way than the puts. */
    bool mapped = opened.path == GDA_PATH_MAPPED;
    GDA_TRY(mapped || opened.path == GDA_PATH_DIRECT ? gda_host_flush(channel)
                                                     : gda_comm_status(comm));
    for (;;) {
        if (mapped)
            status = gda_letter_deliver(gda_lobby_of(comm, gda_link_to(comm, channel.peer)->near),
                                        &letter)
                         ? GDA_OK
                         : GDA_PENDING;
        else
            status = hand_to_engine(comm, opened, &letter);
        if (status != GDA_PENDING)
            break;
        gda_host_attend(comm);
        status = gda_spin_again(&spin, opened.watch, comm->handle.watch.timeout);
        if (status != GDA_OK)
            break;
    }
    return gda_host_explain(channel, status);
}
