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

/* A wait for room ends only once the agent has failed the peer, or is about to. */
GDA_OUTLINED void gda_trigger_submit(gda_group group, uint64_t *trigger)
{
    const struct gda_trigger_list *list =
        (const struct gda_trigger_list *)(trigger + GDA_TRIGGER_WORDS);
    const struct gda_wqe *wqes = (const struct gda_wqe *)(list + 1);
    struct gda_sq *queues = list->queues;
    unsigned channels = list->channels, count = list->count;
    gda_status status = GDA_OK;
    struct gda_post post;

    post.wait = list->wait;
    for (unsigned i = group.rank; i < count && status == GDA_OK; i += group.size) {
        post.queue = queues + i % channels;
        status = gda_sq_submit_one(&post, wqes[i], GDA_DEFER);
    }
    if (gda_arch_any(group, status != GDA_OK))
        return;
    for (unsigned i = group.rank; i < channels; i += group.size) {
        post.queue = queues + i;
        /* Pairs with the acquire in has_finished. */
        if (gda_sq_submit_one(&post, wqes[count + i], GDA_RING) == GDA_OK)
            gda_arch_store_release(trigger + GDA_TRIGGER_ENDS + i, post.ticket - GDA_SQ_START);
    }
}

GDA_DEVICE void gda_trigger_post(gda_group group, uint64_t *trigger)
{
    bool has_direct = !gda_left_out(GDA_PATH_DIRECT), submits = false;

    gda_sync(group);
    if (group.rank == 0) {
        uint64_t post = gda_arch_load(trigger + GDA_TRIGGER_POSTED) + 1;
        /* Pairs with the release in agent_direct_ready. */
        submits = has_direct && gda_arch_load_acquire(trigger + GDA_TRIGGER_READY) == post;
        if (submits)
            gda_arch_store(trigger + GDA_TRIGGER_SENT, post);
        /* Pairs with the acquire in agent_poll_triggers. */
        gda_arch_store_release(trigger + GDA_TRIGGER_POSTED, post);
    }
    if (gda_arch_any(group, submits) && has_direct)
        gda_trigger_submit(group, trigger);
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
