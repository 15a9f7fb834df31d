/* Spin waits that end on a timeout or a fault. Private. */
#pragma once

#include <gdactl/device/arch/arch.h>

/* Synchronises the group, and gives every lane the highest of their statuses. */
GDA_DEVICE gda_status gda_group_status(gda_group group, gda_status status)
{
    if (GDA_LIKELY(!gda_arch_any(group, status != GDA_OK)))
        return GDA_OK;
    if (group.size == 1)
        return status;
    unsigned highest = 0;
    GDA_NO_UNROLL
    for (unsigned bit = 8; bit; bit >>= 1)
        if (gda_arch_any(group, (unsigned)status >= (highest | bit)))
            highest |= bit;
    return (gda_status)highest;
}

/* Returns the communicator's fault, or 0, and leaves it where both kernels and the host look. */
GDA_DEVICE uint64_t gda_read_fault(struct gda_wait_control wait)
{
    uint64_t fault = gda_arch_load(wait.abort_flag),
             host_fault = gda_arch_load(wait.host_abort_flag);

    if (fault && !host_fault)
        gda_arch_store(wait.host_abort_flag, fault);
    if (host_fault && !fault)
        gda_arch_store(wait.abort_flag, host_fault);
    return host_fault ? host_fault : fault;
}

#define GDA_ABORT_POLL_NS 50000U

/* The same for a wait that will poll again. A GPU's reads of one word of host memory go one at a
 * time and delay its copies, so a communicator's waiters share one read per interval. */
GDA_DEVICE uint64_t gda_poll_fault(struct gda_wait_control wait)
{
    if (GDA_SLOW_HOST_READS) {
        struct gda_pair known = gda_arch_load_pair(wait.abort_flag);
        uint64_t now = gda_clock_ns();
        if (!known.low && now - known.high < GDA_ABORT_POLL_NS)
            return 0;
        gda_arch_store_device(wait.abort_flag + 1, now);
    }
    return gda_read_fault(wait);
}

enum gda_wait_mode {
    GDA_BLOCKING,
    GDA_POLL_ONCE, /* returns GDA_PENDING where it would wait */
};

/* What a test returns where a wait would go on. */
GDA_DEVICE gda_status gda_pending(struct gda_wait_control wait)
{
    uint64_t fault = gda_poll_fault(wait);
    return fault ? GDA_FAULT_STATUS(fault) : GDA_PENDING;
}

/* Polls before a wait is handed to the code that can also end it. */
#define GDA_QUICK_SPINS 64U

struct gda_spin {
    uint64_t spins;
    uint64_t since; /* its lowest bits are GDA_TICK_BITS and the next */
};
#define GDA_SAW_GONE 1U
#define GDA_TIME_BITS (~(uint64_t)(GDA_TICK_BITS | GDA_SAW_GONE))

/* The same, for a wait on that rank. */
GDA_DEVICE struct gda_wait_control gda_wait_for(struct gda_wait_control wait, int peer)
{
    wait.awaited = (uint32_t)peer + 1;
    return wait;
}

#define GDA_WAITED_STEP_NS 50000U
/* Thousands of a GPU's lanes may be late at once, so each seldom stores to the host. */
#define GDA_CHECKS_PER_RECORD (GDA_SLOW_HOST_READS ? 32U : 1U)

/* Tells the host whom a late wait is for, and adds to the time waited what no other lane has. A
 * wait's end runs no common code, so the host takes a record that stops changing for ended. */
GDA_DEVICE void gda_record_wait(const struct gda_spin *spin, const struct gda_wait_control *wait,
                                uint64_t now)
{
    if (!wait->awaited || now < spin->since + GDA_WAITED_STEP_NS)
        return;
    if (spin->spins / GDA_SPINS_PER_CHECK % GDA_CHECKS_PER_RECORD == 0)
        gda_arch_store(wait->host_abort_flag + GDA_LATE_WAITS_AT + wait->awaited % GDA_LATE_WAITS,
                       GDA_LATE_WAIT(wait->awaited, (now - spin->since) / 1000));

    /* The host's own waits on a GPU's communicator would overwrite the kernels' sum. */
    if (wait->abort_flag == wait->host_abort_flag)
        return;
    uint64_t *waited = wait->abort_flag + GDA_WAITED_AT,
             *until = wait->abort_flag + GDA_WAITED_UNTIL_AT;
    uint64_t counted = gda_arch_load(until), from = counted > spin->since ? counted : spin->since;
    if (now < from + GDA_WAITED_STEP_NS || gda_arch_cas(until, counted, now) != counted)
        return;
    gda_arch_add(waited, now - from);
    gda_arch_store(wait->host_abort_flag + GDA_WAITED_AT, gda_arch_load(waited));
}

/* Whether a wait is late enough to look for ranks that have gone, which reads host memory. */
GDA_DEVICE bool gda_looks_for_gone(uint64_t spins)
{
    return !GDA_SKIPS_CHECK(spins) && spins / GDA_SPINS_PER_CHECK % GDA_CHECKS_PER_RECORD == 0;
}

GDA_DEVICE bool gda_rank_has_gone(const uint64_t *host_abort_flag, uint32_t rank)
{
    uint64_t bits_at = gda_arch_load(host_abort_flag + GDA_GONE_WORD);

    /* Pairs with the release in tell_waits. */
    return bits_at && gda_arch_load_acquire(host_abort_flag + bits_at + rank / 64) >> rank % 64 & 1;
}

/* A rank may have sent what is awaited just before it went, so the wait polls once more. */
GDA_DEVICE bool gda_waits_in_vain(struct gda_spin *spin, const struct gda_wait_control *wait)
{
    if (!wait->awaited || !gda_looks_for_gone(spin->spins) ||
        !gda_rank_has_gone(wait->host_abort_flag, wait->awaited - 1))
        return false;
    bool again = spin->since & GDA_SAW_GONE;
    spin->since |= GDA_SAW_GONE;
    return again;
}

/* For a wait that has lasted the communicator's timeout, which does not count a job's suspension.
 * Whoever watches the rank keeps in the awake word how long its process has run without a pause.
 * That says nothing of a pause that has not ended, so the wait goes on until the next update. */
GDA_DEVICE bool gda_timed_out(struct gda_spin *spin, const struct gda_wait_control *wait,
                              uint64_t now)
{
    uint64_t awake = wait->awaited ? gda_arch_load(wait->host_abort_flag + GDA_AWAKE_WORD) : 0;
    uint64_t seen = spin->since & GDA_TICK_BITS, tick = awake & GDA_TICK_BITS;

    if (!seen)
        spin->since |= tick;
    if (!seen || seen == tick)
        return !tick;
    if (awake < wait->timeout)
        spin->since = (now - awake) & GDA_TIME_BITS;
    return awake >= wait->timeout;
}

/* Counts a failed poll, and says whether gda_spin_check is due. */
GDA_DEVICE bool gda_spin_count(struct gda_spin *spin, struct gda_progress_hook *hook)
{
    /* A waiter that is moving data is not idle, and must not go to sleep. */
    if (!gda_arch_progress(hook, GDA_SEND_AND_RECEIVE))
        gda_arch_relax(spin->spins);
    else if (spin->spins > GDA_SPINS_PER_CHECK)
        spin->spins = GDA_SPINS_PER_CHECK;
    spin->spins++;
    return !GDA_SKIPS_CHECK(spin->spins);
}

GDA_DEVICE gda_status gda_spin_check(struct gda_spin *spin, const struct gda_wait_control *wait,
                                     uint64_t timeout)
{
    uint64_t fault = gda_poll_fault(*wait), now = gda_clock_ns();

    if (fault)
        return GDA_FAULT_STATUS(fault);
    /* The clock is first read here, so that a short wait never pays for it. */
    if (spin->spins == GDA_SPINS_PER_CHECK || now < (spin->since & GDA_TIME_BITS))
        spin->since = now & GDA_TIME_BITS;
    gda_record_wait(spin, wait, now);
    if (gda_waits_in_vain(spin, wait))
        return GDA_ERR_ABORTED;
    if (now - (spin->since & GDA_TIME_BITS) < (timeout ? timeout : wait->timeout))
        return GDA_OK;
    return timeout || gda_timed_out(spin, wait, now) ? GDA_ERR_TIMEOUT : GDA_OK;
}

/* Call after each failed poll. Returns GDA_OK while the wait may go on. */
GDA_DEVICE gda_status gda_spin_again(struct gda_spin *spin, struct gda_wait_control wait,
                                     uint64_t timeout)
{
    return GDA_UNLIKELY(gda_spin_count(spin, wait.hook)) ? gda_spin_check(spin, &wait, timeout)
                                                         : GDA_OK;
}

GDA_OUTLINED gda_status gda_spin_check_outlined(struct gda_spin *spin,
                                                const struct gda_wait_control *wait,
                                                uint64_t timeout)
{
    return gda_spin_check(spin, wait, timeout);
}

/* gda_spin_again for code that is out of line. Its state stays on the stack. */
GDA_DEVICE gda_status gda_spin_outlined(struct gda_spin *spin, const struct gda_wait_control *wait,
                                        uint64_t timeout)
{
    return GDA_UNLIKELY(gda_spin_count(spin, wait->hook))
               ? gda_spin_check_outlined(spin, wait, timeout)
               : GDA_OK;
}

GDA_DEVICE struct gda_member gda_member_of(const gda_dev_comm *comm, int member)
{
    struct gda_pair entry = gda_load_entry(comm->team, member);
    struct gda_member found = {(uint64_t *)entry.low, (int32_t)entry.high};
    return found;
}

/* Makes `fault` this rank's error, unless it has one, which ends its other waits. The group must
 * then call gda_broadcast_fault. */
GDA_DEVICE gda_status gda_raise(const gda_dev_comm *comm, uint64_t fault)
{
    uint64_t earlier = gda_arch_cas(comm->wait.abort_flag, 0, fault);
    return GDA_FAULT_STATUS(earlier ? earlier : fault);
}

/* Keeps a failed kernel running while the host asks for that, so that no later work of its stream
 * takes its output for a result. */
GDA_DEVICE void gda_hold_stream(const uint64_t *host_abort_flag)
{
    GDA_NO_UNROLL
    while (gda_arch_load(host_abort_flag + GDA_HOLD_WORD)) {
        uint64_t start = gda_clock_ns();
        GDA_NO_UNROLL
        while (gda_clock_ns() - start < UINT64_C(10) * GDA_ABORT_POLL_NS)
            gda_arch_relax(GDA_SPINS_PER_CHECK);
    }
}

/* Writes the fault that a gda_group_status has just reported to the team's abort flags. The members
 * of an independent communicator take an abort only if they were reading from this rank. */
GDA_DEVICE void gda_broadcast_fault(gda_group group, const gda_dev_comm *comm)
{
    if (group.rank != 0)
        return;
    uint64_t fault = gda_read_fault(comm->wait);
    bool spreads = !comm->independent || GDA_FAULT_STATUS(fault) != GDA_ERR_ABORTED;
    GDA_NO_UNROLL
    for (int entry = 0; entry < 2 * comm->members; entry++) {
        uint64_t *theirs = gda_member_of(comm, entry).control;
        if (entry < comm->members || entry == comm->members + comm->member)
            gda_arch_store(theirs + GDA_GAVE_UP_WORD, fault);
        if (spreads && !gda_arch_load(theirs))
            gda_arch_store(theirs, fault);
    }
    /* Pairs with the acquire in gda_fault_since_reading: a peer that reads what this rank writes to
     * its buffers after giving up also reads the fault. */
    gda_arch_fence();
    gda_hold_stream(comm->wait.host_abort_flag);
}

/* A member that gave up waiting for this slow reader may have overwritten its input already, and
 * then what was read is no result. */
GDA_DEVICE gda_status gda_fault_since_reading(const gda_dev_comm *comm)
{
    /* Pairs with the fence in gda_broadcast_fault. */
    gda_arch_fence_acquire();
    uint64_t fault =
        gda_arch_load(comm->wait.abort_flag + (comm->independent ? GDA_GAVE_UP_WORD : 0));
    return GDA_LIKELY(!fault) ? GDA_OK : gda_raise(comm, fault);
}

/* gda_spin_again for a wait on a member, whose timeout is the communicator's error. */
GDA_DEVICE gda_status gda_spin_on_member(struct gda_spin *spin, const gda_dev_comm *comm,
                                         enum gda_func func, int member)
{
    /* Only a check needs the member's rank, so the other polls do not look it up. */
    int peer = GDA_LIKELY(GDA_SKIPS_CHECK(spin->spins + 1)) ? -1 : gda_member_of(comm, member).rank;
    gda_status status = gda_spin_again(spin, gda_wait_for(comm->wait, peer), GDA_DEFAULT_TIMEOUT);

    if (GDA_LIKELY(status == GDA_OK))
        return status;
    return gda_raise(comm, GDA_FAULT(status, func, GDA_MISMATCH_NONE, comm->rank, peer));
}
