/* Wraps an exchange, so that a test sees each all-gather. */
#include "tests/engine/spy.h"

static gda_status all_gather(void *context, const void *mine, void *all, size_t bytes,
                             uint64_t timeout)
{
    struct spy *spy = context;

    if (spy->look)
        spy->look(spy, NULL, bytes);
    gda_status status = spy->real.all_gather(spy->real.context, mine, all, bytes, timeout);
    if (spy->look)
        spy->look(spy, all, status == GDA_OK ? bytes : 0);
    return status;
}

gda_comm_options spy_options(struct spy *spy, struct rank *self, unsigned paths)
{
    gda_comm_options options = self->comm->boot.options;

    spy->real = self->comm->boot.exchange;
    spy->table = (gda_exchange){sizeof spy->table, spy, .all_gather = all_gather};
    spy->self = self;
    options.exchange = &spy->table;
    options.paths = paths;
    return options;
}

gda_status spy_use(gda_comm *comm)
{
    int rank = gda_comm_rank(comm), size = gda_comm_size(comm);
    gda_host_channel next = {comm, (rank + 1) % size, 0},
                     previous = {comm, (rank + size - 1) % size, 0};
    gda_window *window = NULL;

    GDA_TRY(gda_window_alloc(comm, 16, &window));
    int *numbers = gda_window_base(window);
    numbers[0] = rank + 1;
    GDA_TRY(gda_host_put_signal(next, (gda_host_place){window, 8}, (gda_host_place){window, 0}, 4,
                                (gda_increment){0, 1}, NULL));
    GDA_TRY(gda_host_wait(previous, (gda_condition){0, true, 1}, GDA_DEFAULT_TIMEOUT));
    CHECK(numbers[2] == previous.peer + 1);
    return gda_window_free(window);
}
