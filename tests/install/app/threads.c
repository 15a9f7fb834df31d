/* The dataplane alone, behind an exchange of the program's own. Ranks are threads. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <gdactl/dataplane.h>

enum {
    RANKS = 3,
    COUNT = 100003,
};

struct rank {
    int number, right;
    const void *offer;
    pthread_t thread;
};

static struct rank ranks[RANKS];
static pthread_barrier_t meeting;

static gda_status all_gather(void *context, const void *mine, void *all, size_t bytes,
                             uint64_t timeout)
{
    (void)timeout;
    ((struct rank *)context)->offer = mine;
    pthread_barrier_wait(&meeting);
    for (size_t i = 0; bytes && i < RANKS; i++)
        memcpy((char *)all + i * bytes, ranks[i].offer, bytes);
    pthread_barrier_wait(&meeting);
    return GDA_OK;
}

static void must(gda_status status)
{
    if (status != GDA_OK) {
        puts(gda_last_error());
        exit(1);
    }
}

static void *run(void *argument)
{
    struct rank *self = argument;
    gda_exchange exchange = {sizeof exchange, .context = self, .all_gather = all_gather};
    gda_comm_options options = {sizeof options, .rank = self->number, .size = RANKS,
                                .exchange = &exchange, .memory = GDA_MEMORY_HOST};
    gda_comm *comm;
    gda_window *window;
    int first = self->number * COUNT;

    must(gda_comm_create(&options, &comm));
    must(gda_window_alloc(comm, sizeof(float) * RANKS * COUNT, &window));
    float *data = gda_window_base(window);
    for (int i = 0; i < RANKS * COUNT; i++)
        data[i] = (float)(i << self->number);
    must(gda_reduce_scatter(data, data + first, COUNT, GDA_FLOAT32, GDA_SUM, comm, NULL));
    must(gda_comm_sync(comm, NULL));
    for (int i = first; i < first + COUNT; i++)
        self->right += data[i] == (float)(7 * i);
    must(gda_comm_destroy(comm));
    return NULL;
}

int main(void)
{
    int right = 0;

    pthread_barrier_init(&meeting, NULL, RANKS);
    for (int i = 0; i < RANKS; i++) {
        ranks[i].number = i;
        if (pthread_create(&ranks[i].thread, NULL, run, &ranks[i]) != 0)
            return 1;
    }
    for (int i = 0; i < RANKS; i++) {
        pthread_join(ranks[i].thread, NULL);
        right += ranks[i].right;
    }
    printf("%d of %d are right\n", right, RANKS * COUNT);
    return right != RANKS * COUNT;
}
