/* The queue of events that the program reads, and its descriptor. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "dataplane/agent/agent.h"

/* So that peers cannot use up the memory of a program that reads no events. */
#define MOST_BYTES ((size_t)64 << 20)

struct agent_event *agent_event_make(const struct agent_peer *peer, const void *data, size_t bytes)
{
    struct agent_event *event = calloc(1, sizeof *event + bytes);

    if (!event)
        return NULL;
    event->public = (gda_agent_event){.peer = peer->id, .name = event->name, .cause = event->cause};
    memcpy(event->name, peer->info.name, sizeof event->name);
    if (data) {
        event->public.data = memcpy(event->data, data, bytes);
        event->public.bytes = bytes;
    }
    return event;
}

bool agent_event_post(gda_agent *agent, struct agent_event *event, gda_event_kind kind,
                      gda_status status, const char *cause)
{
    if (!event || (agent->event_bytes > MOST_BYTES && kind != GDA_EVENT_FINISHED)) {
        free(event);
        return false;
    }
    event->public.kind = kind;
    event->public.status = status;
    snprintf(event->cause, sizeof event->cause, "%s", status == GDA_OK ? "" : cause);
    if (TAILQ_EMPTY(&agent->events))
        eventfd_write(agent->has_events, 1);
    TAILQ_INSERT_TAIL(&agent->events, event, link);
    agent->event_bytes += sizeof *event + event->public.bytes;
    pthread_cond_broadcast(&agent->changed);
    return true;
}

void agent_event_remove(gda_agent *agent, struct agent_event *event)
{
    TAILQ_REMOVE(&agent->events, event, link);
    agent->event_bytes -= sizeof *event + event->public.bytes;
    if (TAILQ_EMPTY(&agent->events))
        eventfd_read(agent->has_events, &(eventfd_t){0});
}

gda_status gda_agent_next_event(gda_agent *agent, uint64_t timeout, gda_agent_event **event)
{
    uint64_t deadline = gda_deadline(timeout);

    if (!agent || !event)
        return gda_fail(GDA_ERR_INVALID, "gda_agent_next_event: agent or event is NULL");
    pthread_mutex_lock(&agent->lock);
    while (TAILQ_EMPTY(&agent->events) && timeout &&
           gda_cond_wait(&agent->changed, &agent->lock, deadline))
        continue;
    struct agent_event *first = TAILQ_FIRST(&agent->events);
    if (first) {
        agent_event_remove(agent, first);
        *event = &first->public;
    }
    pthread_mutex_unlock(&agent->lock);
    return first ? GDA_OK : GDA_PENDING;
}

void gda_agent_event_free(gda_agent_event *event)
{
    free(event);
}

int gda_agent_descriptor(const gda_agent *agent)
{
    return agent->has_events;
}
