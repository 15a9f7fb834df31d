/*
 * Two ranks pass a counter back and forth from inside one kernel each. Compiled as C it runs on
 * host memory, and compiled as CUDA on the GPU.
 */
#include <stdio.h>
#include <stdlib.h>

#include <gdactl/ctrl.h>
#include <gdactl/device.h>

#define ROUNDS 1000

struct table {
    uint64_t incoming, outgoing;
};

struct game {
    gda_dev_comm comm;
    gda_dev_window table;
    uint64_t *result; /* the last number that was received, and the nanoseconds that it took */
};

GDA_KERNEL(play, struct game)
{
    gda_channel peer = gda_channel_to(&args->comm, 1 - args->comm.rank, 0);
    struct table *table = (struct table *)args->table.base;
    gda_place incoming = gda_at(args->table, offsetof(struct table, incoming));
    gda_place outgoing = gda_at(args->table, offsetof(struct table, outgoing));
    uint64_t start = gda_clock_ns();
    gda_status status = GDA_OK;

    for (int stroke = 0; stroke < 2 * ROUNDS && status == GDA_OK; stroke++) {
        if (stroke % 2 == args->comm.rank) {
            /* The peer has answered the last put, so its source is free again. */
            table->outgoing = table->incoming + 1;
            status = gda_put_signal(gda_thread(), peer, incoming, outgoing, 8, gda_by(0, 1), NULL);
        } else {
            status = gda_wait(gda_thread(), peer, gda_next(0, 1), GDA_DEFAULT_TIMEOUT);
        }
    }
    args->result[0] = table->incoming;
    args->result[1] = gda_clock_ns() - start;
}

static void check(gda_status status)
{
    if (status != GDA_OK) {
        fprintf(stderr, "ping_pong: %s\n", gda_last_error());
        exit(1);
    }
}

int main(void)
{
    static gda_job_options job;
    static gda_window_options readable;
    gda_window *table, *result;
    struct game game;
    gda_comm *comm;

    job.struct_size = sizeof job;
    job.memory = GDA_GPU ? GDA_MEMORY_GPU : GDA_MEMORY_HOST;
    check(gda_job_join(&job, &comm));
    if (gda_comm_size(comm) != 2)
        check(gda_fail(GDA_ERR_INVALID, "start it as a job of 2 ranks"));

    readable.struct_size = sizeof readable;
    readable.bytes = 2 * sizeof *game.result;
    readable.flags = GDA_WINDOW_HOST;
    check(gda_window_create(comm, &readable, &result));
    check(gda_window_alloc(comm, sizeof(struct table), &table));
    check(gda_comm_handle(comm, &game.comm));
    check(gda_window_handle(table, &game.table));
    game.result = (uint64_t *)gda_window_base(result);

#if GDA_GPU
    cudaSetDevice(gda_comm_gpu(comm));
    play<<<1, 1>>>(game);
#else
    check(gda_cpu_launch(play, 1, 1, &game));
#endif
    check(gda_comm_sync(comm, NULL));

    printf("rank %d received %llu, with %.2f us for a round trip\n", game.comm.rank,
           (unsigned long long)game.result[0], (double)game.result[1] / 1e3 / ROUNDS);
    bool right = game.result[0] == (uint64_t)(2 * ROUNDS - game.comm.rank);
    check(gda_job_leave(comm));
    return !right;
}
