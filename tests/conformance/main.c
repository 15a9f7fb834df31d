/* The conformance suite's program, and the helpers that its tests share. */
#include "tests/conformance/conformance.h"

#include <stdio.h>

void conformance_run(struct world world)
{
    if (!world.channels && !getenv("GDA_CHANNELS"))
        world.channels = on_gpu ? 10 : 5;
    ranks_run(world);
}

gda_window *conformance_window(gda_comm *comm, size_t bytes, unsigned flags)
{
    gda_window *window = NULL;

    MUST(gda_window_create(
        comm, &(gda_window_options){sizeof(gda_window_options), NULL, bytes, flags}, &window));
    return window;
}

gda_comm *conformance_parity_comm(const struct rank *self)
{
    gda_comm_options options = self->comm->boot.options;
    gda_exchange borrowed = self->comm->boot.exchange;
    int peers[GDA_MAX_TEAM];
    gda_comm *comm = NULL;

    borrowed.release = NULL;
    borrowed.watch = NULL;
    options.exchange = &borrowed;
    options.peers = peers;
    options.peer_count = 0;
    for (int rank = self->size - 1; rank >= 0; rank--)
        if (rank % 2 == self->rank % 2)
            peers[options.peer_count++] = rank;
    MUST(gda_comm_create(&options, &comm));
    return comm;
}

static unsigned char *pattern(size_t bytes, unsigned seed)
{
    unsigned char *all = malloc(2 * bytes + 1);

    if (!all)
        abort();
    for (size_t i = 0; i < bytes; i++)
        all[i] = (unsigned char)(seed ? (i + i / 251 + 37 * seed) % 255 + 1 : 0);
    return all;
}

void conformance_fill(gda_window *window, uint64_t offset, size_t bytes, unsigned seed)
{
    unsigned char *all = pattern(bytes, seed);

    if (bytes)
        MUST(window->comm->device.backend->copy(window->base + offset, all, bytes));
    free(all);
}

bool conformance_holds(gda_window *window, uint64_t offset, size_t bytes, unsigned seed)
{
    unsigned char *all = pattern(bytes, seed);

    if (bytes)
        MUST(window->comm->device.backend->copy(all + bytes, window->base + offset, bytes));
    bool same = memcmp(all, all + bytes, bytes) == 0;
    free(all);
    return same;
}

uint64_t conformance_word(gda_window *window, uint64_t offset)
{
    uint64_t word = 0;

    MUST(window->comm->device.backend->copy(&word, window->base + offset, sizeof word));
    return word;
}

static void check_paths(struct rank *self)
{
    for (int peer = 0; peer < self->size; peer++) {
        gda_path path = gda_comm_path(self->comm, peer);
        CHECK(peer == self->rank ? path == GDA_PATH_MAPPED
                                 : (path & self->comm->boot.options.paths) != 0);
        if (self->rank == 0 && peer)
            printf(" %s to rank %d, ", gda_path_name(path), peer);
    }
    fflush(stdout);
}

static void only_allowed_paths_are_taken(void)
{
    conformance_run((struct world){3, .body = check_paths});
}

int main(int argc, char **argv)
{
    const struct test *lists[] = {kernel_tests, host_tests, message_tests, reduction_tests};
    struct test tests[64] = {TEST(only_allowed_paths_are_taken)};
    size_t count = 1;

    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++)
        for (const struct test *test = lists[i]; test->name; test++)
            tests[count++] = *test;
    ranks_choose(&argc, &argv);
    return suite_run(argc, argv, tests, count);
}
