/* Runs two ranks on the NIC model. */
#include "tests/rdma/rig.h"

#include <stdio.h>

#include <gdactl/device.h>

unsigned rig_path;

static void apply(const char *settings, bool on)
{
    char name[64] = "NIC_MODEL_", value[32];

    for (int used; sscanf(settings, " %31[^=]=%31s%n", name + 10, value, &used) == 2;
         settings += used)
        if (on ? setenv(name, value, 1) : unsetenv(name))
            abort();
}

void rig_run(unsigned path, const char *settings, void (*body)(struct rank *self))
{
    rig_path = path;
    apply(settings, true);
    ranks_run((struct world){2, body, .paths = GDA_PATH_MAPPED});
    apply(settings, false);
}

void rig_run_both(const char *settings, void (*body)(struct rank *self))
{
    rig_run(GDA_PATH_VERBS, settings, body);
    rig_run(GDA_PATH_DIRECT, settings, body);
}

gda_status rig_try(const struct rank *self, gda_comm_options options, gda_comm **comm)
{
    gda_exchange borrowed = self->comm->boot.exchange;

    borrowed.release = NULL;
    borrowed.watch = NULL;
    options.struct_size = sizeof options;
    options.rank = self->rank;
    options.size = self->size;
    options.exchange = &borrowed;
    options.memory = self->comm->boot.options.memory;
    options.paths = options.paths ? options.paths : rig_path;
    options.nics = options.nics ? options.nics : "mlx5_0";
    options.timeout = options.timeout ? options.timeout : self->job.timeout;
    options.interface = "lo";
    return gda_comm_create(&options, comm);
}

gda_status rig_try_open(struct rank *self, gda_comm_options options, size_t bytes, struct rig *rig)
{
    gda_window_options window = {sizeof window, NULL, bytes, GDA_WINDOW_ACCUMULATE};

    *rig = (struct rig){.self = self};
    GDA_TRY(rig_try(self, options, &rig->comm));
    rig->peer = (gda_host_channel){rig->comm, !self->rank, 0};
    return gda_window_create(rig->comm, &window, &rig->window);
}

struct rig rig_open(struct rank *self, gda_comm_options options, size_t bytes)
{
    struct rig rig;

    MUST(rig_try_open(self, options, bytes, &rig));
    return rig;
}

void rig_close(const struct rig *rig)
{
    MUST(gda_comm_destroy(rig->comm));
}

void rig_exercise(const struct rig *rig)
{
    enum {
        BYTES = 5000,
        SOURCE = 8,
        TARGETS = 8192,
    };
    unsigned char ours[BYTES], theirs[BYTES], came[2][BYTES];
    unsigned channels = rig->comm->boot.channels;
    int rank = rig->self->rank;
    uint64_t sum = 0;

    for (size_t i = 0; i < BYTES; i++) {
        ours[i] = (unsigned char)(i % 251 + 1 + (size_t)rank);
        theirs[i] = (unsigned char)(i % 251 + 1 + (size_t)!rank);
    }
    ranks_copy(rig->self, rig->window->base + SOURCE, ours, BYTES);
    MUST(gda_comm_share(rig->self->comm, NULL, 0, NULL));
    for (gda_host_channel peer = rig->peer; peer.index < channels; peer.index++) {
        uint64_t at = TARGETS + sizeof came * peer.index;
        MUST(gda_host_get(peer, RIG_AT(*rig, at + BYTES), RIG_AT(*rig, SOURCE), BYTES, NULL));
        MUST(gda_host_accumulate(peer, RIG_AT(*rig, 0), -3, NULL));
        MUST(gda_host_put_signal(peer, RIG_AT(*rig, at), RIG_AT(*rig, SOURCE), BYTES, gda_by(15, 2),
                                 NULL));
        MUST(gda_host_flush(peer));
        MUST(gda_host_wait(peer, gda_until(15, 2), GDA_DEFAULT_TIMEOUT));
        ranks_copy(rig->self, came, rig->window->base + at, sizeof came);
        CHECK(memcmp(came[0], theirs, BYTES) == 0 && memcmp(came[1], theirs, BYTES) == 0);
    }
    ranks_copy(rig->self, &sum, rig->window->base, sizeof sum);
    CHECK(sum == (uint64_t)-3 * channels);
}

gda_counters rig_counters(const struct rig *rig, unsigned channel)
{
    gda_counters counters = {.struct_size = sizeof counters};

    MUST(gda_comm_counters(rig->comm, rig->peer.peer, channel, &counters));
    return counters;
}

static void launch(const struct rig *rig, const struct kernel_args *args)
{
#ifdef GDA_TEST_GPU
    MUST((on_gpu ? kernel_launch_gpu : kernel_launch_cpu)(args, rig->self->stream));
#else
    MUST(kernel_launch_cpu(args, rig->self->stream));
#endif
    MUST(gda_comm_sync(rig->comm, rig->self->stream));
}

uint64_t rig_launch(const struct rig *rig, struct kernel_args args)
{
    struct kernel_args idle = {KERNEL_NOTHING, 1, 1, .rounds = 0};
    uint64_t failed_line = 0;

    MUST(gda_comm_handle(rig->comm, &args.comm));
    MUST(gda_window_handle(rig->window, &args.window));
    /* The kernel is loaded before any rank's spins. */
    launch(rig, &idle);
    ranks_barrier();
    uint64_t start = gda_now();
    launch(rig, &args);
    uint64_t time = gda_now() - start;
    ranks_barrier();
    ranks_copy(rig->self, &failed_line, rig->window->base + KERNEL_RESULT, sizeof failed_line);
    gda_fail(GDA_OK, "kernels.c:%d", (int)failed_line);
    CHECK(failed_line == 0);
    return time;
}
