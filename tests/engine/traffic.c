/* Traffic for the tests of failover. */
#include "tests/engine/traffic.h"

#include <gdactl/device.h>

#define CHANNELS 2
#define WORDS 1500

/* One channel's part of the window. */
struct part {
    uint64_t sum, source[WORDS], got[WORDS], put[TRAFFIC_STEPS / CHANNELS][WORDS];
};

static gda_host_place place(const struct traffic *traffic, const void *address)
{
    return (gda_host_place){traffic->window,
                            (uint64_t)((const char *)address - traffic->window->base)};
}

static bool all_are(const uint64_t *words, size_t count, uint64_t value)
{
    while (count && words[count - 1] == value)
        count--;
    return !count;
}

static void count_message(void *context, gda_host_channel from, const void *data, size_t bytes)
{
    struct traffic *traffic = context;

    CHECK(from.peer == traffic->peer && bytes == 8 && memcmp(data, &traffic->rounds, 8) == 0);
    traffic->messages++;
}

void traffic_open(struct traffic *traffic, gda_comm *comm, int peer)
{
    gda_window_options options = {sizeof options, NULL, CHANNELS * sizeof(struct part),
                                  GDA_WINDOW_ACCUMULATE};

    *traffic = (struct traffic){comm, .peer = peer};
    MUST(gda_window_create(comm, &options, &traffic->window));
    MUST(gda_comm_on_message(comm, count_message, traffic));
}

static void post_step(const struct traffic *traffic, unsigned step)
{
    gda_host_channel peer = {traffic->comm, traffic->peer, step % CHANNELS};
    struct part *part = (struct part *)traffic->window->base + peer.index;
    gda_host_place source = place(traffic, part->source);

    MUST(gda_host_put_signal(peer, place(traffic, part->put[step / CHANNELS]), source,
                             sizeof part->source, gda_by(0, 1), NULL));
    if (step / CHANNELS == 1)
        MUST(gda_host_get(peer, place(traffic, part->got), source, sizeof part->got, NULL));
    if (step == 2)
        MUST(gda_host_fence(peer));
    if (step == 5) {
        MUST(gda_host_accumulate(peer, place(traffic, &part->sum), 3, NULL));
        MUST(gda_host_message(peer, &traffic->rounds, 8));
    }
}

/* What has arrived is wiped at once, so that a put which came again would show. */
static void take_step(const struct traffic *traffic, unsigned step)
{
    gda_host_channel peer = {traffic->comm, traffic->peer, step % CHANNELS};
    uint64_t *put = ((struct part *)traffic->window->base)[peer.index].put[step / CHANNELS];
    uint64_t before = (traffic->rounds - 1) * (TRAFFIC_STEPS / CHANNELS);

    MUST(gda_host_wait(peer, gda_until(0, before + step / CHANNELS + 1), GDA_DEFAULT_TIMEOUT));
    CHECK(all_are(put, WORDS, traffic->rounds << 8 | (unsigned)traffic->peer));
    memset(put, 0, WORDS * sizeof *put);
}

/* TSan cannot follow an order that goes through another process to this one's engine. */
static void barrier_with_engine(const struct traffic *traffic)
{
    pthread_mutex_lock(&traffic->comm->net.lock);
    pthread_mutex_unlock(&traffic->comm->net.lock);
    ranks_barrier();
    pthread_mutex_lock(&traffic->comm->net.lock);
    pthread_mutex_unlock(&traffic->comm->net.lock);
}

void traffic_round(struct traffic *traffic, void (*cut)(void), unsigned when)
{
    struct part *parts = (struct part *)traffic->window->base;
    uint64_t round = ++traffic->rounds, numbers[WORDS];
    unsigned rank = (unsigned)gda_comm_rank(traffic->comm),
             size = (unsigned)gda_comm_size(traffic->comm);

    for (size_t i = 0; i < WORDS; i++)
        numbers[i] = parts[0].source[i] = parts[1].source[i] = round << 8 | rank;
    barrier_with_engine(traffic);
    for (unsigned step = 0; step < TRAFFIC_STEPS; step++) {
        if (cut && step == when)
            cut();
        post_step(traffic, step);
    }
    for (unsigned step = 0; step < TRAFFIC_STEPS; step++)
        take_step(traffic, step);
    if (cut && when == TRAFFIC_STEPS)
        cut();
    MUST(gda_all_reduce(numbers, numbers, WORDS, GDA_UINT64, GDA_SUM, traffic->comm, NULL));
    CHECK(all_are(numbers, WORDS, (round << 8) * size + size * (size - 1) / 2));
    for (unsigned channel = 0; channel < CHANNELS; channel++)
        MUST(gda_host_flush((gda_host_channel){traffic->comm, traffic->peer, channel}));
    barrier_with_engine(traffic);
    while (traffic->messages < round)
        MUST(gda_comm_progress(traffic->comm));
    CHECK(traffic->messages == round && parts[1].sum == 3 * round);
    for (unsigned channel = 0; channel < CHANNELS; channel++) {
        gda_condition more = gda_until(0, round * (TRAFFIC_STEPS / CHANNELS) + 1);
        CHECK(gda_host_test((gda_host_channel){traffic->comm, traffic->peer, channel}, more) ==
              GDA_PENDING);
        CHECK(all_are(parts[channel].got, WORDS, round << 8 | (unsigned)traffic->peer));
        for (unsigned i = 0; i < TRAFFIC_STEPS / CHANNELS; i++)
            CHECK(all_are(parts[channel].put[i], WORDS, 0));
    }
    barrier_with_engine(traffic);
}

void traffic_await_return(const struct traffic *traffic)
{
    struct gda_net *net = &traffic->comm->net;
    bool due = true;

    for (uint64_t end = gda_deadline(60 * GDA_SECOND); due && gda_now() < end; ranks_sleep(5000)) {
        pthread_mutex_lock(&net->lock);
        due = net->peers[traffic->peer].repair_due;
        pthread_mutex_unlock(&net->lock);
    }
    CHECK(!due);
    ranks_barrier();
}
