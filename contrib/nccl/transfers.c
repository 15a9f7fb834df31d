/* Runs sends and receives, and gather and scatter, which are made of them. */
#include <stdlib.h>
#include <sys/param.h>

#include "contrib/nccl/task.h"

/* A send and its receive have the same place, which their ranks work out alone. */
struct placed_transfer {
    uint64_t place;
    gda_transfer transfer;
};

static int by_place(const void *left, const void *right)
{
    const struct placed_transfer *a = left, *b = right;
    return (a->place > b->place) - (a->place < b->place);
}

/* Sorts by the count of earlier transfers on the same pipe, then by how many ranks the receiver
 * comes after the sender. The first unfinished place is then being run by all its ranks, wherever
 * each has cut its list. */
static gda_status sort_by_place(const struct ncclComm *comm, gda_transfer *list, size_t count)
{
    uint64_t size = (uint64_t)comm->size, *earlier = calloc(2 * size, sizeof *earlier);
    struct placed_transfer *placed = calloc(count, sizeof *placed);
    gda_status status = earlier && placed ? GDA_OK : gda_out_of_memory();

    for (size_t i = 0; status == GDA_OK && i < count; i++) {
        int ahead = list[i].receive ? comm->rank - list[i].peer : list[i].peer - comm->rank;
        uint64_t pipe = (uint64_t)((ahead + comm->size) % comm->size) * 2 + list[i].receive;
        placed[i] = (struct placed_transfer){earlier[pipe]++ * 2 * size + pipe, list[i]};
    }
    if (status == GDA_OK)
        qsort(placed, count, sizeof *placed, by_place);
    for (size_t i = 0; status == GDA_OK && i < count; i++)
        list[i] = placed[i].transfer;
    free(earlier);
    free(placed);
    return status;
}

/* Runs a list of any length, in as many calls as it takes. */
static gda_status run_list(const struct task *task, gda_transfer *list, size_t count)
{
    if (count > GDA_MAX_TRANSFERS)
        GDA_TRY(sort_by_place(task->comm, list, count));
    for (size_t taken; count; list += taken, count -= taken) {
        taken = MIN(count, GDA_MAX_TRANSFERS);
        /* A place's receive follows its send, and must run with it. */
        taken -= taken < count && !list[taken - 1].receive;
        /* NCCL leaves an overlap undefined but takes it, and nccl-tests times one. */
        GDA_TRY(gda_private_send_recv_overlapping(list, taken, task->comm->inner, task->stream));
    }
    return GDA_OK;
}

static ncclResult_t run_transfers(struct task *first)
{
    size_t count = 1;

    for (const struct task *task = first->next_joined; task; task = task->next_joined)
        count++;
    gda_transfer *list = malloc(count * sizeof *list), *next = list;
    if (!list)
        return FAIL(ncclSystemError, first->call, "out of host memory");
    for (const struct task *task = first; task; task = task->next_joined) {
        const struct gda_collective *data = &task->data;
        bool receives = data->func == GDA_FUNC_RECV;
        *next++ = (gda_transfer){receives ? data->recv : (void *)data->send, data->count,
                                 data->type, data->root, receives};
    }
    gda_status status = run_list(first, list, count);
    free(list);
    return result_of(count > 1 ? "ncclGroupEnd" : first->call, status);
}

/* Moves slice r of the root's buffer from or to rank r. */
static ncclResult_t run_with_root(struct task *task)
{
    const struct gda_collective *data = &task->data;
    bool gathers = data->func == GDA_FUNC_SEND;
    size_t bytes = data->count, used = 0;
    int root = data->root, slices = task->comm->rank == root ? task->comm->size : 0;
    char *own = gathers ? (char *)data->send : data->recv;
    char *whole = gathers ? data->recv : (char *)data->send;
    bool in_place = slices && (uintptr_t)own - (uintptr_t)whole == (size_t)root * bytes;

    if (slices && !whole)
        return FAIL(ncclInvalidArgument, task->call, "the root's %s is NULL",
                    gathers ? "recv" : "send");
    gda_transfer *list = calloc((size_t)slices + 1, sizeof *list);
    if (!list)
        return FAIL(ncclSystemError, task->call, "out of host memory");
    if (!in_place)
        list[used++] = (gda_transfer){own, bytes, GDA_UINT8, root, !gathers};
    for (int rank = 0; rank < slices; rank++)
        if (rank != root || !in_place)
            list[used++] =
                (gda_transfer){whole + (size_t)rank * bytes, bytes, GDA_UINT8, rank, gathers};
    gda_status status = run_list(task, list, used);
    free(list);
    return result_of(task->call, status);
}

const struct task_kind transfers = {.run = run_transfers, .launches = true};
const struct task_kind with_root = {.run = run_with_root, .launches = true};
