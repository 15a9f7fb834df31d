/* Creates and destroys an agent. */
#include "dataplane/agent/agent.h"

#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "dataplane/base/options.h"
#include "dataplane/base/system.h"

#define PATHS (GDA_PATH_MAPPED | GDA_PATH_DIRECT | GDA_PATH_VERBS | GDA_PATH_TCP)
#define DEFAULT_TIMEOUT (10 * GDA_SECOND)

static gda_status configure(gda_agent *agent, const gda_agent_options *options)
{
    gda_comm_options as_rank = {
        .paths = options->paths ? options->paths & PATHS : PATHS,
        .timeout = options->timeout ? options->timeout : DEFAULT_TIMEOUT,
        .nics = options->nics,
        .channels = GDA_MAX_NICS,
        .interface = options->interface,
        .first_port = options->port,
        .last_port = options->port,
        .gid = options->gid,
        .traffic_class = options->traffic_class,
        .service_level = options->service_level,
        .nic_atomics = GDA_SWITCH_OFF,
    };

    if (!options->name || !*options->name || strlen(options->name) >= GDA_AGENT_NAME)
        return gda_fail(GDA_ERR_INVALID, "an agent needs a name of 1 to %d bytes",
                        GDA_AGENT_NAME - 1);
    if (!as_rank.paths)
        return gda_fail(GDA_ERR_INVALID, "an agent's paths are mapped, direct, verbs and tcp");
    as_rank.paths |= as_rank.paths & GDA_PATH_DIRECT ? GDA_PATH_VERBS : 0;
    memcpy(agent->name, options->name, strlen(options->name) + 1);
    if (options->key)
        memcpy(agent->key, options->key, sizeof agent->key);
    else
        GDA_TRY(gda_random(agent->key, sizeof agent->key));
    GDA_TRY(gda_random(&agent->instance, sizeof agent->instance));
    agent->instance |= 1; /* 0 stands for any */
    GDA_TRY(gda_bootstrap_init(&agent->boot, &as_rank));
    return gda_bootstrap_configure(&agent->boot, &as_rank);
}

static gda_status open_agent(gda_agent *agent, const gda_agent_options *options)
{
    GDA_TRY(configure(agent, options));
    agent->has_events = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (agent->has_events < 0)
        return gda_fail_errno("cannot make an agent's descriptor");
    GDA_TRY(agent_nics_open(agent));
    GDA_TRY(agent_start(agent));
    return agent_listen(agent);
}

gda_status gda_agent_create(const gda_agent_options *options, gda_agent **agent)
{
    gda_agent_options known;

    GDA_TRY(gda_options_copy(&known, sizeof known, options, "gda_agent_options"));
    if (!agent)
        return gda_fail(GDA_ERR_INVALID, "gda_agent_create: agent is NULL");
    gda_agent *made = calloc(1, sizeof *made);
    if (!made)
        return gda_out_of_memory();
    made->has_events = made->poller = made->alarm = -1;
    made->device = (struct gda_device){&gda_host_backend, .gpu = -1};
    pthread_mutex_init(&made->registering, NULL);
    pthread_mutex_init(&made->withdrawing, NULL);
    made->lock = (pthread_mutex_t)PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP; /* held briefly */
    gda_cond_init(&made->changed);
    TAILQ_INIT(&made->peers);
    TAILQ_INIT(&made->requests);
    TAILQ_INIT(&made->armed);
    TAILQ_INIT(&made->events);

    gda_status status = open_agent(made, &known);
    if (status == GDA_OK)
        *agent = made;
    else
        gda_agent_destroy(made);
    return status;
}

/* The thread ends once it has no peers. */
static void stop(gda_agent *agent)
{
    gda_acceptor_close(&agent->acceptor);
    pthread_mutex_lock(&agent->lock);
    __atomic_store_n(&agent->closing, true, __ATOMIC_RELAXED);
    while (agent->helpers)
        pthread_cond_wait(&agent->changed, &agent->lock);
    AGENT_EACH (struct agent_peer, peer, &agent->peers, link) {
        peer->chosen |= peer->failure == GDA_OK;
        agent_peer_fail(peer, gda_fail(GDA_ERR_ABORTED, "this agent is being destroyed"));
    }
    agent_wake(agent);
    pthread_mutex_unlock(&agent->lock);
    if (agent->running)
        pthread_join(agent->thread, NULL);
}

void gda_agent_destroy(gda_agent *agent)
{
    int outer = -1;

    if (!agent)
        return;
    stop(agent);
    while (!TAILQ_EMPTY(&agent->requests))
        gda_agent_release(TAILQ_FIRST(&agent->requests));
    while (agent->by_address.count)
        gda_agent_deregister(agent, (void *)agent->by_address.sorted->start);
    for (gda_agent_event *event; gda_agent_next_event(agent, 0, &event) == GDA_OK;)
        gda_agent_event_free(event);
    agent_nics_close(agent);
    if (agent->gpu && agent->device.backend->enter(agent->device.gpu, &outer) == GDA_OK)
        agent_gpu_close(agent->device.backend, agent->gpu);
    agent->device.backend->leave(outer);
    gda_bootstrap_close(&agent->boot);
    gda_close(&agent->has_events);
    gda_close(&agent->poller);
    gda_close(&agent->alarm);
    pthread_cond_destroy(&agent->changed);
    pthread_mutex_destroy(&agent->lock);
    pthread_mutex_destroy(&agent->withdrawing);
    pthread_mutex_destroy(&agent->registering);
    free(agent);
}

unsigned gda_agent_port(const gda_agent *agent)
{
    return agent->contact.port;
}
