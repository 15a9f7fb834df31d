/* A bounded queue of active messages, with many producers and one consumer. */
#include "dataplane/memory/control.h"

bool gda_message_push(struct gda_host_control *host_control, const struct gda_message *message)
{
    struct gda_message_queue *queue =
        message->channel >= GDA_TO_FORWARD ? &host_control->for_engine : &host_control->for_program;
    uint64_t position = __atomic_load_n(&queue->sent, __ATOMIC_RELAXED);

    do {
        /* Pairs with the release in gda_message_drop. */
        if ((int64_t)(position - __atomic_load_n(&queue->taken, __ATOMIC_ACQUIRE)) >=
            GDA_MESSAGE_SLOTS)
            return false;
    } while (!__atomic_compare_exchange_n(&queue->sent, &position, position + 1, true,
                                          __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    queue->slots[position % GDA_MESSAGE_SLOTS].message = *message;
    /* Pairs with the acquire in gda_message_peek, and so publishes the sender's puts as well. */
    __atomic_store_n(&queue->slots[position % GDA_MESSAGE_SLOTS].number, position + 1,
                     __ATOMIC_RELEASE);
    return true;
}

const struct gda_message *gda_message_peek(const struct gda_message_queue *queue)
{
    uint64_t position = __atomic_load_n(&queue->taken, __ATOMIC_RELAXED);

    /* Pairs with the release in gda_message_push. */
    return __atomic_load_n(&queue->slots[position % GDA_MESSAGE_SLOTS].number, __ATOMIC_ACQUIRE) ==
                   position + 1
               ? &queue->slots[position % GDA_MESSAGE_SLOTS].message
               : NULL;
}

void gda_message_drop(struct gda_message_queue *queue)
{
    /* Pairs with the acquire in gda_message_push. */
    __atomic_fetch_add(&queue->taken, 1, __ATOMIC_RELEASE);
}
