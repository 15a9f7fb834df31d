/*
 * Posts a transfer agent's request from inside a kernel. The trigger comes from gda_agent_arm, and
 * one group at a time may use it.
 */
#ifndef GDACTL_AGENT_TRIGGER_H
#define GDACTL_AGENT_TRIGGER_H

#include <gdactl/device.h>
#include <gdactl/device/agent_words.h>

/* Posts the request inside a kernel. It sends what the group has written before. If the request is
 * still running, it runs again afterwards. */
GDA_DEVICE void gda_trigger_post(gda_group group, uint64_t *trigger);
/* Checks the request inside a kernel, for the calling lane. Returns GDA_PENDING until each post has
 * ended, and then GDA_OK or the first failure that there ever was. */
GDA_DEVICE gda_status gda_trigger_test(const uint64_t *trigger);

GDA_DEVICE void gda_trigger_post(gda_group group, uint64_t *trigger)
{
    gda_sync(group);
    /* Pairs with the acquire in agent_poll_triggers. */
    if (group.rank == 0)
        gda_arch_store_release(trigger + GDA_TRIGGER_POSTED,
                               gda_arch_load(trigger + GDA_TRIGGER_POSTED) + 1);
    gda_sync(group);
}

GDA_DEVICE gda_status gda_trigger_test(const uint64_t *trigger)
{
    uint64_t posted = gda_arch_load(trigger + GDA_TRIGGER_POSTED);

    /* Pairs with the release in tell_kernels. */
    if (gda_arch_load_acquire(trigger + GDA_TRIGGER_ENDED) != posted)
        return GDA_PENDING;
    return (gda_status)gda_arch_load(trigger + GDA_TRIGGER_STATUS);
}

#endif
