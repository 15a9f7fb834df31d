/* Applies signals, accumulates, fences and packets at their target. */
#include "dataplane/net/net.h"

void gda_deliver_signal(struct gda_host_control *host_control, uint32_t endpoint, unsigned signal,
                        uint64_t by)
{
    /* Pairs with the acquire in gda_poll and gda_net_barrier. */
    gda_arch_add_release(host_control->signals + (size_t)endpoint * GDA_NET_SIGNALS + signal, by);
}

bool gda_deliver_accumulate(struct gda_net *net, struct gda_host_control *host_control, char *word,
                            bool on_gpu, uint64_t value)
{
    if (!on_gpu) {
        gda_arch_add((uint64_t *)word, value);
        return true;
    }
    /* A kernel could not start on a full GPU, but the copy engines can. Every engine that adds for
     * this rank takes its lock; the acquire pairs with the release below. */
    if (__atomic_exchange_n(&host_control->adding, 1, __ATOMIC_ACQUIRE))
        return false;
    gda_status status = gda_copy_stream_add(&net->copy_stream, word, value);
    gda_arch_store_release(&host_control->adding, 0);
    if (status != GDA_OK)
        gda_net_fail(net, NULL, status);
    return status == GDA_OK;
}

void gda_deliver_fence(struct gda_net *net)
{
    /* The GPU's copies keep their order, unless they are joined into one. */
    gda_copy_stream_submit(&net->copy_stream);
    /* Pairs with the acquire of a reader at the target that has seen a later put. */
    gda_arch_fence();
}

void gda_deliver_packet(char *to, const uint64_t words[2])
{
    /* After a fence, pairs with the acquire of a reader that has seen the packet. */
    gda_arch_store_release((uint64_t *)to, words[0]);
    gda_arch_store_release((uint64_t *)to + 1, words[1]);
}

void gda_net_fail(struct gda_net *net, struct gda_net_peer *peer, gda_status status)
{
    int rank = net->boot->rank;

    gda_fail(status, "%s (as rank %d found)", gda_last_error(), rank);
    if (peer && status == GDA_ERR_ABORTED && net->control->gone.causes)
        gda_fault_lose(net->control, peer->rank, gda_last_error(), GDA_BY_TRANSPORT);
    else
        gda_fault_raise(net->control,
                        GDA_FAULT(status, GDA_FUNC_TRANSPORT, 0, rank, peer ? peer->rank : rank),
                        gda_last_error());
}
