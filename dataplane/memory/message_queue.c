/* A bounded queue of active messages, with many producers and one consumer. */
#include "dataplane/memory/control.h"

bool gda_message_push(struct gda_host_control *host_control, const struct gda_message *message)
{
    uint64_t position = __atomic_load_n(&host_control->sent, __ATOMIC_RELAXED);

    do {
        /* Pairs with the release in gda_message_pop. */
        if ((int64_t)(position - __atomic_load_n(&host_control->taken, __ATOMIC_ACQUIRE)) >=
            GDA_MESSAGE_SLOTS)
            return false;
    } while (!__atomic_compare_exchange_n(&host_control->sent, &position, position + 1, true,
                                          __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    host_control->messages[position % GDA_MESSAGE_SLOTS].message = *message;
    /* Pairs with the acquire in gda_message_pop, and so publishes the sender's puts as well. */
    __atomic_store_n(&host_control->messages[position % GDA_MESSAGE_SLOTS].number, position + 1,
                     __ATOMIC_RELEASE);
    return true;
}

bool gda_message_pop(struct gda_host_control *host_control, struct gda_message *message)
{
    uint64_t position = __atomic_load_n(&host_control->taken, __ATOMIC_RELAXED);

    /* Pairs with the release in gda_message_push. */
    if (__atomic_load_n(&host_control->messages[position % GDA_MESSAGE_SLOTS].number,
                        __ATOMIC_ACQUIRE) != position + 1)
        return false;
    *message = host_control->messages[position % GDA_MESSAGE_SLOTS].message;
    /* Pairs with the acquire in gda_message_push. */
    __atomic_store_n(&host_control->taken, position + 1, __ATOMIC_RELEASE);
    return true;
}
