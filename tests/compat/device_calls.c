/*
 * Makes each kind of device call in a ring of ranks, on host memory. Those calls are compiled into
 * the program, so an old build of it fails on a library that has moved anything which they read.
 * It must compile against every release's headers.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <gdactl/ctrl.h>
#include <gdactl/pipes.h>

#define WORDS 50000 /* enough for a transfer to take several pieces */
#define CHANNELS 2

#define CHECK(condition) check(condition, #condition, __LINE__)
#define OK(call) CHECK((call) == GDA_OK)
#define AT(field) gda_at(args->window, offsetof(struct data, field))

struct data {
    uint64_t packet[2], sum, flag, listed[2];
    uint64_t own[WORDS], put[WORDS], got[WORDS], received[WORDS];
};

struct ring {
    gda_dev_comm comm;
    gda_dev_window window;
    gda_dev_pipes pipes;
    struct data *data;
    int next, previous;
};

static void check(bool holds, const char *what, int line)
{
    if (!holds) {
        fprintf(stderr, "line %d: %s: %s\n", line, what, gda_last_error());
        exit(1);
    }
}

static uint64_t word_of(int rank, size_t index)
{
    return (uint64_t)rank * WORDS + index + 1;
}

static bool came_from(int rank, const uint64_t *words)
{
    for (size_t i = 0; i < WORDS; i++)
        if (words[i] != word_of(rank, i))
            return false;
    return true;
}

GDA_KERNEL(put_and_get, struct ring)
{
    gda_group group = gda_block();
    gda_channel next = gda_channel_to(&args->comm, args->next, CHANNELS - 1);
    gda_channel previous = gda_channel_to(&args->comm, args->previous, CHANNELS - 1);
    gda_entry entry = {offsetof(struct data, listed), offsetof(struct data, own), 16};
    gda_request request;
    gda_call tracked = {.request = &request};

    OK(gda_barrier(group, &args->comm, 0));
    OK(gda_put(group, next, AT(put), AT(own), sizeof args->data->put, NULL));
    OK(gda_fence(group, next));
    OK(gda_put_signal(group, next, AT(flag), AT(own), 8, gda_by(0, 1), NULL));
    OK(gda_put_list(group, next, (gda_list){args->window, args->window, &entry, 1}, gda_by(0, 2),
                    NULL));
    OK(gda_wait(group, previous, gda_next(0, 3), GDA_DEFAULT_TIMEOUT));
    CHECK(came_from(args->previous, args->data->put));
    CHECK(args->data->flag == word_of(args->previous, 0));
    CHECK(args->data->listed[1] == word_of(args->previous, 1));

    OK(gda_get(group, next, AT(got), AT(own), sizeof args->data->got, &tracked));
    OK(gda_request_wait(group, next, &request, GDA_DEFAULT_TIMEOUT));
    CHECK(came_from(args->next, args->data->got));
    OK(gda_flush(group, next));
}

GDA_KERNEL(accumulate_and_packet, struct ring)
{
    gda_group group = gda_thread();
    gda_channel next = gda_channel_to(&args->comm, args->next, 0);
    gda_channel previous = gda_channel_to(&args->comm, args->previous, 0);
    uint64_t word = 0;

    for (int peer = 0; peer < args->comm.size; peer++)
        OK(gda_accumulate(group, gda_channel_to(&args->comm, peer, 0), AT(sum), 5, NULL));
    OK(gda_barrier(group, &args->comm, GDA_BARRIERS - 1));
    CHECK(args->data->sum == 5 * (uint64_t)args->comm.size);

    OK(gda_packet_put(group, next, AT(packet), args->data->own, 8, 1));
    OK(gda_packet_wait(group, previous, &word, AT(packet), 8, 1, GDA_DEFAULT_TIMEOUT));
    CHECK(word == word_of(args->previous, 0));
    OK(gda_flush(group, next));
}

GDA_KERNEL(send_recv, struct ring)
{
    gda_transfer both[] = {gda_sending(args->data->own, WORDS, GDA_UINT64, args->next),
                           gda_receiving(args->data->received, WORDS, GDA_UINT64, args->previous)};

    OK(gda_pipe_group(gda_block(), &args->pipes, 0, both, 2, NULL));
}

/* Rank 0 goes through the library's kernel, so that it meets this program's. */
static void send_and_receive(gda_comm *comm, const struct ring *ring)
{
    gda_transfer both[] = {{ring->data->own, WORDS, GDA_UINT64, ring->next, false},
                           {ring->data->received, WORDS, GDA_UINT64, ring->previous, true}};
    gda_transfer_options options = {sizeof options, .blocks = 1};

    if (ring->comm.rank == 0)
        OK(gda_send_recv(both, 2, &options, comm, NULL));
    else
        OK(gda_cpu_launch(send_recv, 1, 2, ring));
    CHECK(came_from(ring->previous, ring->data->received));
}

/* Rank 0's receive expires, and that must end the other ranks' waits. */
GDA_KERNEL(expire, struct ring)
{
    gda_group group = gda_thread();
    gda_transfer_options options = {sizeof options, .timeout = 1000000};

    if (args->comm.rank != 0) {
        gda_channel first = gda_channel_to(&args->comm, 0, 0);
        gda_signal(group, first, gda_by(1, 1), NULL);
        CHECK(gda_wait(group, first, gda_next(1, 1), GDA_FOREVER) != GDA_OK);
        return;
    }
    for (int peer = 1; peer < args->comm.size; peer++)
        OK(gda_wait(group, gda_channel_to(&args->comm, peer, 0), gda_next(1, 1), GDA_FOREVER));
    gda_transfer never_sent = gda_receiving(args->data->received, 1, GDA_UINT64, 1);
    CHECK(gda_pipe_transfer(group, &args->pipes, 0, never_sent, &options) == GDA_ERR_TIMEOUT);
}

/* Returns false where the library has another layout, which all three calls must then say. */
static bool get_handles(gda_comm *comm, gda_window *window, struct ring *ring)
{
    gda_status status = gda_comm_handle(comm, &ring->comm);

    CHECK(status == GDA_OK || status == GDA_ERR_LAYOUT);
    CHECK(gda_window_handle(window, &ring->window) == status);
    CHECK(gda_comm_pipes(comm, &ring->pipes) == status);
    return status == GDA_OK;
}

int main(void)
{
    gda_job_options job = {sizeof job, .channels = CHANNELS};
    gda_window_options memory = {sizeof memory, NULL, sizeof(struct data), GDA_WINDOW_ACCUMULATE};
    gda_window *window = NULL;
    gda_comm *comm = NULL;

    OK(gda_job_join(&job, &comm));
    OK(gda_window_create(comm, &memory, &window));
    int rank = gda_comm_rank(comm), size = gda_comm_size(comm);
    struct ring ring = {.data = gda_window_base(window),
                        .next = (rank + 1) % size,
                        .previous = (rank + size - 1) % size};
    if (!get_handles(comm, window, &ring)) {
        printf("GDA_ERR_LAYOUT: %s\n", gda_last_error());
        return gda_job_leave(comm) != GDA_OK;
    }
    for (size_t i = 0; i < WORDS; i++)
        ring.data->own[i] = word_of(rank, i);

    OK(gda_cpu_launch(put_and_get, 1, 2, &ring));
    OK(gda_cpu_launch(accumulate_and_packet, 1, 1, &ring));
    send_and_receive(comm, &ring);
    OK(gda_cpu_launch(expire, 1, 1, &ring));
    gda_status status = gda_comm_status(comm);
    CHECK(rank ? status != GDA_OK
               : status == GDA_ERR_TIMEOUT && strstr(gda_last_error(), "rank 1"));
    printf("passed on %s\n", gda_path_name(gda_comm_path(comm, ring.next)));
    gda_job_leave(comm);
    return 0;
}
