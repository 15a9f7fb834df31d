/* How every wait ends, and the pieces that barriers, packets and collectives share. Private. */
#ifndef GDACTL_DEVICE_RMA_WAIT_H
#define GDACTL_DEVICE_RMA_WAIT_H

#include <gdactl/device/handles.h>
#include <gdactl/device/arch/arch.h>

/* Synchronises the group, and gives every lane the highest of their statuses. */
GDA_DEVICE gda_status gda_agree(gda_group group, gda_status status)
{
    if (GDA_LIKELY(!gda_port_any(group, status != GDA_OK)))
        return GDA_OK;
    if (group.size == 1)
        return status;
    unsigned highest = 0;
    GDA_NO_UNROLL
    for (unsigned bit = 8; bit; bit >>= 1)
        if (gda_port_any(group, (unsigned)status >= (highest | bit)))
            highest |= bit;
    return (gda_status)highest;
}

/* Returns the communicator's fault, or 0, and leaves it where both kernels and the host look. */
GDA_DEVICE uint64_t gda_watch_fault(struct gda_watch watch)
{
    uint64_t fault = gda_port_load(watch.fault), alarm = gda_port_load(watch.alarm);

    if (fault && !alarm)
        gda_port_store(watch.alarm, fault);
    if (alarm && !fault)
        gda_port_store(watch.fault, alarm);
    return alarm ? alarm : fault;
}

/*
 * The same for a wait that will look again. A GPU's reads of one word of host memory go one at a
 * time, and hold its copies up, so a communicator's waiters make one in GDA_GLANCE nanoseconds.
 */
#define GDA_GLANCE 50000U

GDA_DEVICE uint64_t gda_watch_glance(struct gda_watch watch)
{
    if (GDA_SLOW_HOST_READS) {
        struct gda_pair known = gda_port_load_pair(watch.fault);
        uint64_t now = gda_clock_ns();
        if (!known.low && now - known.high < GDA_GLANCE)
            return 0;
        gda_port_store_near(watch.fault + 1, now);
    }
    return gda_watch_fault(watch);
}

/* What a test returns where a wait would go on. */
GDA_DEVICE gda_status gda_pending(struct gda_watch watch)
{
    uint64_t fault = gda_watch_glance(watch);
    return fault ? GDA_FAULT_STATUS(fault) : GDA_PENDING;
}

/* Polls before a wait is handed to the code that can also end it. */
#define GDA_QUICK_SPINS 64U

struct gda_spin {
    uint64_t spins, since;
};

/* Call after each failed poll. Returns GDA_OK while the wait may go on. */
GDA_DEVICE gda_status gda_spin_again(struct gda_spin *spin, struct gda_watch watch,
                                     uint64_t timeout)
{
    /* A waiter that is moving data must not take itself for idle, and nap. */
    if (!gda_port_drive(watch.hook, true))
        gda_port_relax(spin->spins);
    else if (spin->spins > GDA_SPINS_PER_CHECK)
        spin->spins = GDA_SPINS_PER_CHECK;
    spin->spins++;
    if (GDA_LIKELY(GDA_SKIPS_CHECK(spin->spins)))
        return GDA_OK;

    uint64_t fault = gda_watch_glance(watch), now = gda_clock_ns();
    if (fault)
        return GDA_FAULT_STATUS(fault);
    /* The clock is first read here, so that a short wait never pays for it. */
    if (spin->spins == GDA_SPINS_PER_CHECK || now < spin->since)
        spin->since = now;
    return now - spin->since >= (timeout ? timeout : watch.timeout) ? GDA_ERR_TIMEOUT : GDA_OK;
}

GDA_DEVICE struct gda_member gda_member_of(const gda_dev_comm *comm, int member)
{
    struct gda_pair entry = gda_port_load_const(comm->team, member, true);
    struct gda_member found = {(uint64_t *)entry.low, (int32_t)entry.high};
    return found;
}

/* Makes `fault` this rank's error, unless it has one, which ends its other waits. The group must
 * then call gda_spread_fault. */
GDA_DEVICE gda_status gda_raise(const gda_dev_comm *comm, uint64_t fault)
{
    uint64_t earlier = gda_port_cas(comm->watch.fault, 0, fault);
    return GDA_FAULT_STATUS(earlier ? earlier : fault);
}

/* Tells the team's kernels and hosts of the fault that a gda_agree has just reported. */
GDA_DEVICE void gda_spread_fault(gda_group group, const gda_dev_comm *comm)
{
    if (group.rank != 0)
        return;
    uint64_t fault = gda_watch_fault(comm->watch);
    GDA_NO_UNROLL
    for (int entry = 0; entry < 2 * comm->members; entry++) {
        uint64_t *theirs = gda_member_of(comm, entry).control;
        if (!gda_port_load(theirs))
            gda_port_store(theirs, fault);
    }
    /* Pairs with the acquire in gda_fault_since_reading: a peer that reads what this rank writes to
     * its buffers after giving up also reads the fault. */
    gda_port_fence();
}

/* A member that gave up waiting for this slow reader may have overwritten its input already, and
 * then what was read is no result. */
GDA_DEVICE gda_status gda_fault_since_reading(const gda_dev_comm *comm)
{
    /* Pairs with the fence in gda_spread_fault. */
    gda_port_fence_acquire();
    return GDA_FAULT_STATUS(gda_port_load(comm->watch.fault));
}

/* gda_spin_again for a wait on a member, whose expiry is the communicator's error. */
GDA_DEVICE gda_status gda_spin_on_member(struct gda_spin *spin, const gda_dev_comm *comm,
                                         enum gda_site site, int member)
{
    gda_status status = gda_spin_again(spin, comm->watch, GDA_DEFAULT_TIMEOUT);

    if (GDA_LIKELY(status == GDA_OK))
        return status;
    int culprit = gda_member_of(comm, member).rank;
    return gda_raise(comm, GDA_FAULT(status, site, GDA_ON_NOTHING, comm->rank, culprit));
}

/* Shares the team's members out among the group's lanes. */
#define GDA_EACH_MEMBER(m, group, comm)                                                            \
    GDA_NO_UNROLL                                                                                  \
    for (int m = (int)(group).rank; (m) < (comm)->members; (m) += (int)(group).size)

/* What a barrier says of all that the group did before its last sync. */
enum gda_barrier_order {
    GDA_READS_DONE, /* only that it has finished reading */
    GDA_RELEASE,    /* that its writes are visible too */
};

/* Tells the team that this rank has reached `step`. Pairs with the acquire in gda_await. */
GDA_DEVICE void gda_arrive(gda_group group, const gda_dev_comm *comm, unsigned slot, uint64_t step,
                           enum gda_barrier_order order)
{
    GDA_EACH_MEMBER (member, group, comm) {
        uint64_t *progress = gda_member_of(comm, member).control +
                             GDA_PROGRESS_AT(comm->members, slot, comm->member);
        if (order == GDA_RELEASE)
            gda_port_store_release(progress, step);
        else
            gda_publish_reads_done(progress, step);
    }
}

/* Each lane waits for its share of the team, so gda_agree must follow. */
GDA_DEVICE gda_status gda_await(gda_group group, const gda_dev_comm *comm, enum gda_site site,
                                unsigned slot, uint64_t step)
{
    GDA_EACH_MEMBER (member, group, comm) {
        const uint64_t *progress = comm->control + GDA_PROGRESS_AT(comm->members, slot, member);
        struct gda_spin spin = {0, 0};
        /* Pairs with the release in gda_arrive. */
        while (gda_port_load_acquire(progress) < step) {
            gda_status status = gda_spin_on_member(&spin, comm, site, member);
            if (status != GDA_OK)
                return status;
        }
    }
    return GDA_OK;
}

#endif
