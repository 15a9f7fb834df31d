/* Barriers: counters that a team's members store to each other, and signals between teams. Private.
 */
#pragma once

#include <gdactl/device/rma/net.h>

/* Shares the team's members out among the group's lanes. */
#define GDA_EACH_MEMBER(m, group, comm)                                                            \
    GDA_NO_UNROLL                                                                                  \
    for (int m = (int)(group).rank; (m) < (comm)->members; (m) += (int)(group).size)

/* What a barrier says of all that the group did before its last sync. */
enum gda_barrier_order {
    GDA_READS_DONE, /* only that it has finished reading */
    GDA_RELEASE,    /* that its writes are visible too */
};

/* Tells the member with these control words that this rank has reached `step`. Pairs with the
 * acquire in gda_barrier_wait. */
GDA_DEVICE void gda_barrier_tell(uint64_t *control, const gda_dev_comm *comm, unsigned slot,
                                 uint64_t step, enum gda_barrier_order order)
{
    uint64_t *progress = control + GDA_PROGRESS_AT(comm->members, slot, comm->member);

    if (order == GDA_RELEASE)
        gda_arch_store_release(progress, step);
    else
        gda_publish_reads_done(progress, step);
}

GDA_DEVICE void gda_barrier_arrive(gda_group group, const gda_dev_comm *comm, unsigned slot,
                                   uint64_t step, enum gda_barrier_order order)
{
    GDA_EACH_MEMBER (member, group, comm)
        gda_barrier_tell(gda_member_of(comm, member).control, comm, slot, step, order);
}

/* Each lane waits for its share of the team, so gda_group_status must follow. */
GDA_DEVICE gda_status gda_barrier_wait(gda_group group, const gda_dev_comm *comm,
                                       enum gda_func func, unsigned slot, uint64_t step)
{
    GDA_EACH_MEMBER (member, group, comm) {
        const uint64_t *progress = comm->control + GDA_PROGRESS_AT(comm->members, slot, member);
        struct gda_spin spin = {0, 0};
        while (gda_arch_load(progress) < step) {
            gda_status status = gda_spin_on_member(&spin, comm, func, member);
            if (status != GDA_OK)
                return status;
        }
        /* Pairs with the release in gda_barrier_tell. An acquire empties a GPU's L1 cache, so
         * the polls make none. */
        gda_observe(progress);
    }
    return GDA_OK;
}

/* Whether a connected rank is on a path that was left out. gda_net_barrier would pass over it. */
GDA_DEVICE bool gda_barrier_lacks_path(gda_group group, const gda_dev_comm *comm)
{
    bool lacks = false;

    if (!gda_left_out(~0U) || comm->connected == comm->members)
        return false;
    if (gda_mapped_only())
        return true;
    GDA_NO_UNROLL
    for (int peer = (int)group.rank; peer < comm->size; peer += (int)group.size)
        lacks |= gda_left_out(gda_channel_to(comm, peer, 0).path);
    return gda_arch_any(group, lacks);
}

enum gda_barrier_phase {
    GDA_FLUSH_CHANNELS, /* every channel carries a signal behind its puts */
    GDA_CONFIRM,        /* each rank is told that all of those have arrived */
};

/* One lane's share of one phase of a barrier with the ranks outside the team. */
GDA_OUTLINED gda_status gda_net_barrier(gda_dev_comm comm, unsigned lane, unsigned lanes,
                                        unsigned index, uint64_t step, enum gda_barrier_phase phase)
{
    bool first = phase == GDA_FLUSH_CHANNELS;
    uint64_t channels = first ? comm.channels : 1;
    struct gda_trigger trigger = gda_trigger_of(GDA_DO_SIGNAL, NULL);
    gda_status status = GDA_OK;

    trigger.flags = first ? GDA_AFTER_SIGNALS : 0;
    trigger.signal = GDA_ALL_SIGNALS + index;
    trigger.operand = 1;
    GDA_NO_UNROLL
    for (int waits = 0; waits < 2; waits++) {
        GDA_NO_UNROLL
        for (uint64_t i = lane; i < channels * (uint64_t)comm.size; i += lanes) {
            gda_channel channel =
                gda_channel_to(&comm, (int)(i / channels), (unsigned)(i % channels));
            uint64_t due = channel.index ? step : 2 * step - first;
            struct gda_spin spin = {0, 0};
            if (channel.status != GDA_OK || channel.path == GDA_PATH_MAPPED)
                continue;
            if (!waits)
                status = gda_net_post(channel, trigger, GDA_OWN_PATH, NULL);
            /* Pairs with the release in gda_deliver_signal. */
            while (waits && status == GDA_OK &&
                   gda_arch_load_acquire(channel.signals_in + trigger.signal) < due)
                status = gda_spin_again(&spin, channel.wait, GDA_DEFAULT_TIMEOUT);
            if (waits && first && status == GDA_OK && !gda_left_out(GDA_PATH_DIRECT) &&
                channel.path == GDA_PATH_DIRECT)
                status = gda_net_flush_gpu(channel);
            if (status != GDA_OK)
                return gda_raise(&comm, GDA_FAULT(status, GDA_FUNC_BARRIER, GDA_MISMATCH_NONE,
                                                  comm.rank, channel.peer));
        }
    }
    return GDA_OK;
}
