#include "ctrl/server/thread.h"

#include <errno.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>

struct keeper {
    struct service *service;
    uint64_t patience;
    pthread_mutex_t lock;
    pthread_cond_t ended;
    bool released;
    int holders;
};

static atomic_int keepers_needed;

void condition_init(pthread_cond_t *condition)
{
    pthread_condattr_t attributes;

    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

bool wait_until(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t deadline)
{
    struct timespec time = {(time_t)(deadline / GDA_SECOND), (long)(deadline % GDA_SECOND)};

    /* NOLINTNEXTLINE(bugprone-spuriously-wake-up-functions,cert-con36-c,cert-con54-cpp) */
    return pthread_cond_timedwait(condition, lock, &time) != ETIMEDOUT;
}

static void destroy(struct keeper *keeper)
{
    pthread_cond_destroy(&keeper->ended);
    pthread_mutex_destroy(&keeper->lock);
    free(keeper);
}

static void unlock_and_drop(struct keeper *keeper)
{
    bool last = --keeper->holders == 0;

    pthread_cond_signal(&keeper->ended);
    pthread_mutex_unlock(&keeper->lock);
    if (last)
        destroy(keeper);
}

static void *keep(void *argument)
{
    struct keeper *keeper = argument;
    struct service *service = keeper->service;
    int needed = 0;

    for (bool released = false; !(released ? service_is_empty : service_is_done)(service);) {
        net_wait(service_fd(service), POLLIN, UINT64_MAX);
        service_step(service);
        keepers_needed += service_is_needed(service) - needed;
        needed = service_is_needed(service);
        pthread_mutex_lock(&keeper->lock);
        released = keeper->released;
        pthread_mutex_unlock(&keeper->lock);
    }
    service_close(service);
    link_thread_ends();
    pthread_mutex_lock(&keeper->lock);
    unlock_and_drop(keeper);
    return NULL;
}

gda_status keeper_start(struct service_options *options, struct keeper **started)
{
    struct service *service = NULL;
    pthread_t thread;

    GDA_TRY(service_open(options, &service));
    options->ticket = *service_ticket(service);

    struct keeper *keeper = malloc(sizeof *keeper);
    if (!keeper) {
        service_close(service);
        return gda_out_of_memory();
    }
    *keeper = (struct keeper){
        .service = service,
        .patience = 2 * GDA_SECOND + (uint64_t)options->size * (GDA_SECOND / 1000),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .holders = started ? 2 : 1,
    };
    condition_init(&keeper->ended);
    gda_status status = quiet_thread(&thread, keep, keeper);
    if (status != GDA_OK) {
        service_close(service);
        destroy(keeper);
        return status;
    }
    pthread_detach(thread);
    if (started)
        *started = keeper;
    return GDA_OK;
}

void keepers_outlast_ranks(void)
{
    while (keepers_needed)
        poll(NULL, 0, 5);
}

void keepers_forget(void)
{
    keepers_needed = 0;
}

void keeper_release(struct keeper *keeper)
{
    if (!keeper)
        return;
    uint64_t deadline = gda_deadline(keeper->patience);

    pthread_mutex_lock(&keeper->lock);
    keeper->released = true;
    while (keeper->holders > 1 && wait_until(&keeper->ended, &keeper->lock, deadline))
        continue;
    unlock_and_drop(keeper);
}
