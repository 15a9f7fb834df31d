/* The NICs that the process has open. All of its communicators share one context on each. */
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <unistd.h>

#include "dataplane/net/rdma/nic.h"

/* Each has a doorbell, two of which take a page of the NIC's registers. All processes draw on those
 * pages, and so do the engine's queue pairs, so raw queues share doorbells beyond this many. */
#define THREAD_DOMAINS 64U
/* A context's other queue pairs share this many doorbells, which libmlx5 takes as it needs them. */
#define PLAIN_DOORBELLS 16U
/* So few thread domains are not worth guarding against. */
#define FEW_THREAD_DOMAINS 4U

struct rdma_device {
    char name[RDMA_NAME];
    pid_t process; /* a forked child cannot use its parent's */
    unsigned users;
    bool failed; /* atomic */
    struct ibv_context *context;
    struct ibv_pd *domain;
    struct ibv_td *thread_domains[THREAD_DOMAINS];
    unsigned thread_domain_count, next_shared;
    LIST_ENTRY(rdma_device) entry;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, rdma_device) devices;

static void release(struct rdma_device *device)
{
    for (unsigned i = 0; i < device->thread_domain_count; i++)
        ibv_dealloc_td(device->thread_domains[i]);
    if (device->domain)
        verbs.ibv_dealloc_pd(device->domain);
    if (device->context)
        verbs.ibv_close_device(device->context);
    free(device);
}

static gda_status open_context(const struct rdma_nic *nic, struct rdma_device *device)
{
    rdma_guard_against_fork();
    struct ibv_device **all = (verbs.ibv_get_device_list)(NULL), **found = all;
    gda_status status = GDA_OK;

    if (!all)
        return gda_fail_errno("libibverbs cannot list the NICs");
    while (*found && strcmp(verbs.ibv_get_device_name(*found), device->name) != 0)
        found++;
    device->context = *found ? verbs.ibv_open_device(*found) : NULL;
    if (!*found)
        status = GDA_FAIL(GDA_ERR_UNSUPPORTED, "libibverbs finds no %s; is its provider installed?",
                          device->name);
    else if (!device->context)
        status = rdma_verb_failed(nic, 0, "be opened");
    verbs.ibv_free_device_list(all);
    if (!device->context)
        return status;
    if (fcntl(device->context->async_fd, F_SETFL, O_NONBLOCK) != 0)
        return rdma_verb_failed(nic, 0, "be watched for events");
    device->domain = verbs.ibv_alloc_pd(device->context);
    return device->domain ? GDA_OK : rdma_verb_failed(nic, 0, "make a protection domain");
}

static gda_status find_or_open(struct rdma_nic *nic)
{
    char name[RDMA_NAME] = "";

    memcpy(name, nic->name, strcspn(nic->name, ":"));
    for (nic->device = LIST_FIRST(&devices); nic->device;
         nic->device = LIST_NEXT(nic->device, entry))
        if (nic->device->process == getpid() && !rdma_device_failed(nic) &&
            strcmp(nic->device->name, name) == 0)
            return GDA_OK;

    struct rdma_device *made = calloc(1, sizeof *made);
    if (!made)
        return gda_out_of_memory();
    memcpy(made->name, name, sizeof name);
    made->process = getpid();
    gda_status status = open_context(nic, made);
    if (status != GDA_OK) {
        release(made);
        return status;
    }
    LIST_INSERT_HEAD(&devices, made, entry);
    nic->device = made;
    return GDA_OK;
}

gda_status rdma_device_open(struct rdma_nic *nic)
{
    pthread_mutex_lock(&lock);
    gda_status status = find_or_open(nic);
    if (nic->device) {
        nic->device->users++;
        nic->context = nic->device->context;
        nic->domain = nic->device->domain;
    }
    pthread_mutex_unlock(&lock);
    return status;
}

void rdma_device_close(struct rdma_nic *nic)
{
    pthread_mutex_lock(&lock);
    if (nic->device && --nic->device->users == 0) {
        LIST_REMOVE(nic->device, entry);
        release(nic->device);
    }
    pthread_mutex_unlock(&lock);
    nic->device = NULL;
}

bool rdma_device_event(const struct rdma_nic *nic, enum ibv_event_type *type)
{
    struct ibv_async_event event;

    if (verbs.ibv_get_async_event(nic->context, &event) != 0)
        return false;
    *type = event.event_type;
    verbs.ibv_ack_async_event(&event);
    /* A port may come back, and a queue pair's error reaches whoever posted to it. */
    if (*type == IBV_EVENT_DEVICE_FATAL || *type == IBV_EVENT_CQ_ERR)
        __atomic_store_n(&nic->device->failed, true, __ATOMIC_RELAXED);
    return true;
}

bool rdma_device_failed(const struct rdma_nic *nic)
{
    return __atomic_load_n(&nic->device->failed, __ATOMIC_RELAXED);
}

/* A queue pair that finds no doorbell cannot be made, whereas raw queues can share. So libmlx5 is
 * made to take all of its own first. It keeps them until the context is closed. */
static void reserve_plain_doorbells(const struct rdma_device *device)
{
    struct ibv_cq *cq = verbs.ibv_create_cq(device->context, 1, NULL, NULL, 0);
    struct ibv_qp *qps[PLAIN_DOORBELLS] = {0};

    if (!cq)
        return;
    for (unsigned i = 0; i < PLAIN_DOORBELLS; i++)
        qps[i] = verbs.ibv_create_qp(
            device->domain,
            &(struct ibv_qp_init_attr){
                .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC});
    for (unsigned i = 0; i < PLAIN_DOORBELLS; i++)
        if (qps[i])
            verbs.ibv_destroy_qp(qps[i]);
    verbs.ibv_destroy_cq(cq);
}

struct ibv_td *rdma_thread_domain(const struct rdma_nic *nic, bool *refused)
{
    struct rdma_device *device = nic->device;
    struct ibv_td *chosen = NULL;

    pthread_mutex_lock(&lock);
    if (device->thread_domain_count == FEW_THREAD_DOMAINS && !device->next_shared)
        reserve_plain_doorbells(device);
    if (device->thread_domain_count < THREAD_DOMAINS)
        chosen = ibv_alloc_td(device->context, &(struct ibv_td_init_attr){0});
    *refused = !chosen && device->thread_domain_count < THREAD_DOMAINS;
    if (chosen)
        device->thread_domains[device->thread_domain_count++] = chosen;
    else if (device->thread_domain_count)
        chosen = device->thread_domains[device->next_shared++ % device->thread_domain_count];
    pthread_mutex_unlock(&lock);
    return chosen;
}
