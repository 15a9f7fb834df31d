#include "tests/nccl/rig.h"

#include <sys/mman.h>

ncclUniqueId *rig_id;
static void (*rig_body)(struct rig *rig);

void rig_choose(int *argc, char ***argv)
{
    ranks_choose(argc, argv);
    setenv("GDA_MEMORY", on_gpu ? "gpu" : "host", 1);
    setenv("GDA_TIMEOUT", "60s", 0);
    setenv("NCCL_SOCKET_IFNAME", "=lo", 1);
    unsetenv("GDA_INTERFACE");
    rig_id = mmap(NULL, sizeof *rig_id, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}

cudaStream_t rig_stream(const struct rig *rig)
{
    gda_comm *inner = gda_nccl_comm(rig->comm);
    void *stream = NULL;

    MUST(rig->backend->stream_open(&stream));
    /* A stream that is first used while another rank's kernel spins can hang behind it. */
    MUST(gda_private_stream_warm(inner, stream));
    MUST(gda_comm_sync(inner, stream));
    return stream;
}

void rig_open(struct rig *rig, ncclComm_t comm)
{
    const gda_comm *inner = gda_nccl_comm(comm);
    int device = 7, outer;

    CHECK(inner != NULL);
    if (!inner)
        abort();
    *rig = (struct rig){.comm = comm, .backend = inner->device.backend};
    OK(ncclCommUserRank(comm, &rig->rank));
    OK(ncclCommCount(comm, &rig->size));
    OK(ncclCommCuDevice(comm, &device));
    CHECK(device == (on_gpu ? 0 : -1));
    MUST(rig->backend->enter(device, &outer));
    rig->stream = rig_stream(rig);
    OK(ncclMemAlloc((void **)&rig->send, ROOM * sizeof *rig->send));
    OK(ncclMemAlloc((void **)&rig->recv, ROOM * sizeof *rig->recv));
    rig_reset(rig);
}

void rig_close(struct rig *rig)
{
    OK(ncclCommDestroy(rig->comm));
    OK(ncclMemFree(rig->send));
    OK(ncclMemFree(rig->recv));
    rig->backend->stream_close(rig->stream);
}

static void join_and_run(struct rank *self)
{
    ncclComm_t comm = NULL;
    struct rig rig;

    /* The id's maker need not be rank 0. */
    if (self->rank == self->size - 1)
        OK(ncclGetUniqueId(rig_id));
    ranks_barrier();
    OK(ncclCommInitRank(&comm, self->size, *rig_id, self->rank));
    rig_open(&rig, comm);
    CHECK(rig.rank == self->rank && rig.size == self->size);
    ranks_barrier();
    rig_body(&rig);
    ranks_barrier();
    rig_close(&rig);
}

void rig_run(int size, void (*body)(struct rig *rig))
{
    rig_body = body;
    ranks_run((struct world){size, join_and_run, .unjoined = true});
}

void rig_run_alone(void (*body)(struct rank *self))
{
    ranks_run((struct world){1, body, .unjoined = true});
}

/* Element i of a rank's `send`. */
static int32_t rig_value(int rank, size_t i)
{
    return (int32_t)i * (2 * rank + 1) + (1 << (rank + 20));
}

void rig_reset(const struct rig *rig)
{
    int32_t *values = malloc(ROOM * sizeof *values);

    if (!values)
        abort();
    for (size_t i = 0; i < ROOM; i++)
        values[i] = rig_value(rig->rank, i);
    MUST(rig->backend->copy(rig->send, values, ROOM * sizeof *values));
    for (size_t i = 0; i < ROOM; i++)
        values[i] = UNTOUCHED;
    MUST(rig->backend->copy(rig->recv, values, ROOM * sizeof *values));
    free(values);
}

bool rig_holds(const struct rig *rig, const int32_t *at, size_t count, unsigned ranks, size_t first)
{
    int32_t *values = calloc(count + 1, sizeof *values);
    bool holds = true;

    if (!values)
        abort();
    if (rig->comm)
        MUST(gda_comm_sync(gda_nccl_comm(rig->comm), rig->stream));
    MUST(rig->backend->copy(values, at, count * sizeof *values));
    for (size_t i = 0; i < count; i++) {
        int32_t sum = ranks ? 0 : UNTOUCHED;
        for (int rank = 0; ranks >> rank; rank++)
            sum += ranks >> rank & 1 ? rig_value(rank, first + i) : 0;
        holds &= values[i] == sum;
    }
    free(values);
    return holds;
}

ncclResult_t rig_outlast(ncclComm_t comm, ncclResult_t state)
{
    ncclResult_t now = state;

    for (int tries = 0; tries < 60000 && OK(ncclCommGetAsyncError(comm, &now)) && now == state;
         tries++)
        ranks_sleep(1000);
    return now;
}
