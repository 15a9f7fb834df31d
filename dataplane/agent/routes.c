/* Checks a request's pairs against both ends' registrations, and chooses their routes. */
#include <inttypes.h>

#include <gdactl/device/agent_words.h>

#include "dataplane/agent/agent.h"

static inline bool holds(gda_agent_span span, uint64_t address, uint64_t bytes)
{
    return bytes <= span.bytes && address - span.address <= span.bytes - bytes;
}

size_t agent_run_length(const gda_agent_request *request, const struct agent_pair *first,
                        size_t most, const struct agent_copy *copy)
{
    gda_agent_span here = {copy->here->record.address, copy->here->record.bytes};
    gda_agent_span there = {copy->there->record.address, copy->there->record.bytes};
    size_t count = 1;

    if (request->local.bytes && holds(here, request->local.address, request->local.bytes) &&
        holds(there, request->remote.address, request->remote.bytes))
        return most;
    while (count < most && holds(here, first[count].local, first[count].bytes) &&
           holds(there, first[count].remote, first[count].bytes))
        count++;
    return count;
}

/* A request that is moving must not go on into a later registration of the same addresses. */
static gda_status find(const gda_agent_request *request, bool own, gda_agent_span span,
                       struct agent_region **region)
{
    const struct agent_peer *peer = request->peer;
    const char *name = own ? peer->agent->name : peer->info.name;

    *region = agent_region_at(own ? &peer->agent->by_address : &peer->by_address, span.address,
                              span.bytes);
    if (!*region || (request->stage == AGENT_MOVING && (*region)->serial > request->checked))
        return GDA_FAIL(GDA_ERR_INVALID,
                        "'%s' has no registration that holds %" PRIu64 " bytes at %#" PRIx64, name,
                        span.bytes, span.address);
    bool reached_by_peer = own == (request->serves != 0), written = request->writes != own;
    if (reached_by_peer &&
        !((*region)->record.access & (written ? GDA_PEERS_WRITE : GDA_PEERS_READ)))
        return GDA_FAIL(GDA_ERR_INVALID, "'%s' does not let peers %s its memory at %#" PRIx64, name,
                        written ? "write" : "read", span.address);
    return GDA_OK;
}

gda_status agent_resolve(const gda_agent_request *request, const struct agent_pair *pair,
                         struct agent_copy *copy)
{
    static struct agent_region anywhere = {.record = {.bytes = UINT64_MAX}};

    GDA_TRY(find(request, true, (gda_agent_span){pair->local, pair->bytes}, &copy->here));
    /* Over sockets the owner checks each batch, and news of a withdrawal may be out of date. */
    copy->there = &anywhere;
    if (request->stage == AGENT_MOVING && request->peer->info.path == GDA_PATH_TCP)
        return GDA_OK;
    return find(request, false, (gda_agent_span){pair->remote, pair->bytes}, &copy->there);
}

enum agent_route agent_route_of(const struct agent_peer *peer, const struct agent_copy *copy)
{
    const struct agent_record *here = &copy->here->record, *there = &copy->there->record;

    if (copy->here->view && copy->there->view)
        return AGENT_BY_GPU;
    if (here->gpu >= 0 && there->gpu < 0 && peer->mapped && !peer->will_not_copy)
        return AGENT_BY_PEER;
    if (here->gpu < 0 && there->gpu < 0 && peer->reaches_host)
        return AGENT_BY_CPU;
    return peer->queues && here->has_keys && there->has_keys ? AGENT_BY_NIC : AGENT_BY_SOCKET;
}

gda_status agent_ask(struct agent_peer *peer, uint64_t with_handle)
{
    agent_send(peer->streams, (struct agent_header){AGENT_LIST, .id = with_handle}, NULL);
    peer->lists_asked++;
    agent_wake(peer->agent);
    return GDA_PENDING;
}

uint64_t agent_forget_checks(gda_agent *agent)
{
    AGENT_EACH (const gda_agent_request, request, &agent->armed, in_armed)
        __atomic_store_n((uint64_t *)request->trigger.base + GDA_TRIGGER_READY, 0,
                         __ATOMIC_RELAXED);
    return agent->last_withdrawal = ++agent->serial;
}

/* For a peer's GPU on this host. Whatever cannot be had is passed over, and is no failure. */
static gda_status show_to_kernels(struct agent_peer *peer, const struct agent_copy *copy)
{
    struct agent_region *here = copy->here, *there = copy->there;

    if (!here->view && here->for_kernels == AGENT_UNWANTED)
        GDA_TRY(agent_gpu_pin(peer, here, there));
    if (here->for_kernels == AGENT_WANTED)
        return GDA_PENDING;
    if (!here->view) {
        gda_fail(GDA_ERR_UNSUPPORTED, "%s", gda_skip_reason(&peer->agent->boot, GDA_PATH_MAPPED));
        agent_pass_over(peer, GDA_PATH_MAPPED);
    } else if (there->for_kernels == AGENT_UNWANTED) {
        there->for_kernels = AGENT_TRIED;
        return agent_ask(peer, there->record.address);
    }
    return GDA_OK;
}

static gda_status check_socket(struct agent_peer *peer, const struct agent_copy *copy)
{
    if (peer->queues) {
        const char *why = gda_skip_reason(&peer->agent->boot, GDA_PATH_VERBS);
        gda_fail(GDA_ERR_UNSUPPORTED, "%s",
                 copy->here->record.has_keys ? "its NICs have not taken some of its memory" : why);
        agent_pass_over(peer, GDA_PATH_VERBS);
    }
    return peer->paths & GDA_PATH_TCP
               ? GDA_OK
               : gda_fail(GDA_ERR_UNREACHABLE, "no allowed path takes this memory to '%s'; %s",
                          peer->info.name, peer->info.passed_over);
}

/* All of it comes first, so that a bad list moves nothing. What the peer has registered since it
 * last answered is asked for only when a list needs it. */
gda_status agent_check(gda_agent_request *request)
{
    struct agent_peer *peer = request->peer;
    struct agent_copy copy = {0};

    if (request->checked > peer->agent->last_withdrawal)
        return GDA_OK;
    if (request->count && peer->lists_answered != peer->lists_asked)
        return GDA_PENDING;
    request->by_kernel = request->count;
    for (size_t i = 0; i < request->count;
         i += agent_run_length(request, request->pairs + i, request->count - i, &copy)) {
        gda_status status = agent_resolve(request, request->pairs + i, &copy);
        if (status != GDA_OK && request->listed)
            return status;
        request->listed |= status != GDA_OK;
        if (status != GDA_OK)
            return agent_ask(peer, 0);
        if (peer->mapped && copy.there->record.gpu >= 0)
            GDA_TRY(show_to_kernels(peer, &copy));
        enum agent_route route = agent_route_of(peer, &copy);
        request->by_kernel &= route == AGENT_BY_GPU;
        if (request->serves && route != AGENT_BY_GPU)
            return gda_fail(GDA_ERR_UNSUPPORTED, "%s", peer->info.passed_over);
        if (route == AGENT_BY_SOCKET)
            GDA_TRY(check_socket(peer, &copy));
    }
    request->checked = ++peer->agent->serial;
    return GDA_OK;
}
