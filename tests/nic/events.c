/* Asynchronous events and completion channels: lists, each with a descriptor that counts them. */
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "tests/nic/nic.h"

struct event {
    struct event *next;
    enum ibv_event_type type;
    void *object;
};

bool events_open(struct events *events)
{
    events->fd = eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC);
    return events->fd >= 0;
}

void events_close(struct events *events)
{
    for (struct event *event; (event = events->first); free(event))
        events->first = event->next;
    close(events->fd);
}

void events_push(struct events *events, enum ibv_event_type type, void *object)
{
    struct event *event = nic_zeroed(sizeof *event), **link = &events->first;

    *event = (struct event){NULL, type, object};
    pthread_mutex_lock(&events->lock);
    while (*link)
        link = &(*link)->next;
    *link = event;
    pthread_mutex_unlock(&events->lock);
    eventfd_write(events->fd, 1);
}

void events_forget(struct events *events, const void *object)
{
    pthread_mutex_lock(&events->lock);
    for (struct event **link = &events->first, *event; (event = *link);) {
        if (event->object == object) {
            *link = event->next;
            free(event);
        } else {
            link = &event->next;
        }
    }
    pthread_mutex_unlock(&events->lock);
}

/* A completion event has the type of a completion queue's error. */
static unsigned *unacknowledged(enum ibv_event_type type, void *object)
{
    return type == IBV_EVENT_CQ_ERR ? &((struct cq *)object)->unacknowledged
                                    : &((struct qp *)object)->unacknowledged;
}

/* The descriptor still counts forgotten events. */
static struct event *events_pop(struct events *events)
{
    struct event *event = NULL;
    eventfd_t one;

    while (!event && eventfd_read(events->fd, &one) == 0) {
        pthread_mutex_lock(&events->lock);
        event = events->first;
        if (event)
            events->first = event->next;
        if (event && event->object)
            ADD(*unacknowledged(event->type, event->object), 1);
        pthread_mutex_unlock(&events->lock);
    }
    return event;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    struct event *found = events_pop(&context_of(context)->events);

    if (!found)
        return -1;
    event->event_type = found->type;
    if (found->object)
        event->element.qp = found->object;
    else
        event->element.port_num = 1;
    free(found);
    return 0;
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
    if (event->event_type != IBV_EVENT_PORT_ERR && event->event_type != IBV_EVENT_DEVICE_FATAL)
        ADD(*unacknowledged(event->event_type, event->element.qp), -1);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    if (nic_call_fails())
        return NULL;
    struct channel *channel = nic_zeroed(sizeof *channel);
    if (!events_open(&channel->events)) {
        free(channel);
        return nic_refuse(EMFILE);
    }
    channel->verbs = (struct ibv_comp_channel){.context = context, .fd = channel->events.fd};
    object_made(&context_of(context)->users);
    return &channel->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    if (object_release("a completion channel", (unsigned *)&channel->refcnt,
                       &context_of(channel->context)->users))
        return errno;
    events_close(&((struct channel *)channel)->events);
    free(channel);
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
    struct event *found = events_pop(&((struct channel *)channel)->events);

    if (!found)
        return -1;
    *cq = found->object;
    *cq_context = (*cq)->cq_context;
    free(found);
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned int nevents)
{
    ADD(((struct cq *)cq)->unacknowledged, -nevents);
}

#define NAME_OF(names, value)                                                                      \
    ((unsigned)(value) < sizeof(names) / sizeof *(names) && (names)[value] ? (names)[value]        \
                                                                           : "unknown")

const char *ibv_event_type_str(enum ibv_event_type event)
{
    static const char *const names[] = {
        [IBV_EVENT_CQ_ERR] = "CQ error",
        [IBV_EVENT_QP_FATAL] = "local work queue catastrophic error",
        [IBV_EVENT_QP_REQ_ERR] = "invalid request local work queue error",
        [IBV_EVENT_QP_ACCESS_ERR] = "local access violation work queue error",
        [IBV_EVENT_DEVICE_FATAL] = "local catastrophic error",
        [IBV_EVENT_PORT_ERR] = "port error",
    };
    return NAME_OF(names, event);
}

const char *ibv_port_state_str(enum ibv_port_state port_state)
{
    static const char *const names[] = {[IBV_PORT_DOWN] = "down", [IBV_PORT_ACTIVE] = "active"};
    return NAME_OF(names, port_state);
}

const char *ibv_wc_status_str(enum ibv_wc_status status)
{
    static const char *const names[] = {
        [IBV_WC_SUCCESS] = "success",
        [IBV_WC_LOC_LEN_ERR] = "local length error",
        [IBV_WC_LOC_QP_OP_ERR] = "local QP operation error",
        [IBV_WC_LOC_PROT_ERR] = "local protection error",
        [IBV_WC_WR_FLUSH_ERR] = "Work Request Flushed Error",
        [IBV_WC_REM_INV_REQ_ERR] = "remote invalid request error",
        [IBV_WC_REM_ACCESS_ERR] = "remote access error",
        [IBV_WC_REM_OP_ERR] = "remote operation error",
        [IBV_WC_RETRY_EXC_ERR] = "transport retry counter exceeded",
        [IBV_WC_RNR_RETRY_EXC_ERR] = "RNR retry counter exceeded",
    };
    return NAME_OF(names, status);
}
