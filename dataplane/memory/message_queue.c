#include "dataplane/memory/control.h"

bool gda_letter_deliver(struct gda_lobby *lobby, const struct gda_letter *letter)
{
    uint64_t place = __atomic_load_n(&lobby->sent, __ATOMIC_RELAXED);

    do {
        /* Pairs with the release in gda_letter_take. */
        if ((int64_t)(place - __atomic_load_n(&lobby->taken, __ATOMIC_ACQUIRE)) >= GDA_LETTERS)
            return false;
    } while (!__atomic_compare_exchange_n(&lobby->sent, &place, place + 1, true, __ATOMIC_RELAXED,
                                          __ATOMIC_RELAXED));
    lobby->letters[place % GDA_LETTERS].letter = *letter;
    /* Pairs with the acquire in gda_letter_take, and so covers the sender's puts as well. */
    __atomic_store_n(&lobby->letters[place % GDA_LETTERS].number, place + 1, __ATOMIC_RELEASE);
    return true;
}

bool gda_letter_take(struct gda_lobby *lobby, struct gda_letter *letter)
{
    uint64_t place = __atomic_load_n(&lobby->taken, __ATOMIC_RELAXED);

    /* Pairs with the release in gda_letter_deliver. */
    if (__atomic_load_n(&lobby->letters[place % GDA_LETTERS].number, __ATOMIC_ACQUIRE) != place + 1)
        return false;
    *letter = lobby->letters[place % GDA_LETTERS].letter;
    /* Pairs with the acquire in gda_letter_deliver. */
    __atomic_store_n(&lobby->taken, place + 1, __ATOMIC_RELEASE);
    return true;
}
