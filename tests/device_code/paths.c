/* Kernels that were compiled with GDA_DEVICE_PATHS work on those paths, and refuse the others. */
#include "calls.h"
#include "tests/support/ranks.h"

#ifndef GDA_TEST_GPU
#define calls_launch_gpu calls_launch_cpu
#endif

static gda_status of_data, of_signals;
static bool unmapped;

static void fill_source(unsigned char *memory, int rank)
{
    memset(memory, 0, WINDOW_BYTES);
    for (unsigned i = 0; i < SLOT(1); i++)
        memory[i] = (unsigned char)((i + 37 * (unsigned)rank) % 251 + 1);
}

/* Compares every byte, so a refused call must have written none. */
static void check_window(struct rank *self, gda_window *window)
{
    unsigned char *found = malloc(3 * WINDOW_BYTES), *due = found + WINDOW_BYTES,
                  *theirs = due + WINDOW_BYTES;

    ranks_copy(self, found, gda_window_base(window), WINDOW_BYTES);
    fill_source(due, self->rank);
    fill_source(theirs, 1 - self->rank);
    if (of_data == GDA_OK) {
        for (int slot = SLOT_PUT; slot <= SLOT_LIST; slot++)
            memcpy(due + SLOT(slot), theirs, FEW);
        due[SLOT(SLOT_SUM)] = 7;
        memset(found + SLOT(SLOT_PACKET), 0, 2 * FEW);
        memcpy(due + SLOT(SLOT_PACKET) + 4096, theirs, FEW);
        for (unsigned i = 0; i < SWEEPS; i++)
            memcpy(due + sweep(i).to, theirs + sweep(i).from, sweep(i).bytes);
    }
    CHECK(memcmp(found, due, WINDOW_BYTES) == 0);
    free(found);
}

static void call_by(struct rank *self, enum caller caller, gda_window *window, gda_window *notes)
{
    struct notes {
        gda_entry entry;
        uint64_t checks, failed_line;
    } own = {{SLOT(SLOT_LIST), 0, FEW}, 0, 0}, *kernels = gda_window_base(notes);
    struct calls args = {.caller = caller,
                         .of_data = of_data,
                         .of_signals = of_signals,
                         .entry = &kernels->entry,
                         .checks = &kernels->checks,
                         .failed_line = &kernels->failed_line};
    unsigned char *source = malloc(WINDOW_BYTES);

    fill_source(source, self->rank);
    ranks_copy(self, gda_window_base(window), source, WINDOW_BYTES);
    ranks_copy(self, kernels, &own, sizeof own);
    free(source);
    MUST(gda_comm_handle(self->comm, &args.comm));
    MUST(gda_window_handle(window, &args.window));
    ranks_barrier();
    MUST((on_gpu ? calls_launch_gpu : calls_launch_cpu)(&args, self->stream));
    MUST(gda_comm_sync(self->comm, self->stream));
    ranks_barrier();
    ranks_copy(self, &own, kernels, sizeof own);
    if (own.failed_line)
        gda_fail(GDA_OK, "calls.c:%d, caller %d", (int)own.failed_line, caller);
    CHECK(own.checks > SWEEPS && !own.failed_line);
    check_window(self, window);
}

static void call_by_each(struct rank *self)
{
    gda_window_options options = {sizeof options, NULL, WINDOW_BYTES, GDA_WINDOW_ACCUMULATE};
    gda_window *window = NULL, *notes = NULL;

    if (unmapped)
        options.base = malloc(WINDOW_BYTES);
    MUST(gda_window_create(self->comm, &options, &window));
    MUST(gda_window_alloc(self->comm, 64, &notes));
    for (int caller = 0; caller < CALLERS; caller++)
        call_by(self, (enum caller)caller, window, notes);
    MUST(gda_window_free(window));
    free(options.base);
}

static gda_status on(unsigned path)
{
    return path == GDA_PATH_MAPPED || path & (GDA_DEVICE_PATHS) ? GDA_OK : GDA_ERR_UNREACHABLE;
}

static void run_on(unsigned path)
{
    unmapped = false;
    of_data = of_signals = on(path);
    ranks_run((struct world){2, .body = call_by_each, .paths = path});
}

static void mapped_always_works(void)
{
    run_on(GDA_PATH_MAPPED);
}

static void another_path_works_only_if_named(void)
{
    run_on(GDA_PATH_TCP);
    run_on(GDA_PATH_COPY);
}

static void a_fallback_needs_more_than_mapped(void)
{
    unmapped = true;
    of_data = on(GDA_PATH_TCP);
    of_signals = GDA_OK;
    ranks_run((struct world){2, .body = call_by_each, .paths = GDA_PATH_MAPPED | GDA_PATH_TCP});
}

/* This file includes <gdactl/ctrl.h>, and not <gdactl/device.h>. */
static void signal_self(struct rank *self)
{
    gda_host_channel channel = {self->comm, self->rank, 0};

    MUST(gda_host_signal(channel, gda_by(2, 5), NULL));
    MUST(gda_host_wait(channel, gda_next(2, 5), 0));
    CHECK(gda_host_test(channel, gda_until(2, 5)) == GDA_OK);
    CHECK(gda_host_test(channel, gda_next(2, 1)) == GDA_PENDING);
}

static void the_host_names_signals_without_the_device_header(void)
{
    ranks_run((struct world){1, .body = signal_self});
}

int main(int argc, char **argv)
{
    const struct test tests[] = {
        TEST(mapped_always_works),
        TEST(another_path_works_only_if_named),
        TEST(the_host_names_signals_without_the_device_header),
        TEST(a_fallback_needs_more_than_mapped),
    };

    ranks_choose(&argc, &argv);
    /* The last needs memory that peers cannot map, which is malloc's in another process. */
    return suite_run(argc, argv, tests, sizeof tests / sizeof *tests - (on_gpu || !as_processes));
}
