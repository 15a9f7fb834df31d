/* Linked into a copy of gdactl, to break or log the part that the variable FAULT names. */
#include <stdlib.h>
#include <string.h>

#include <gdactl/agent.h>

#include "cli/bench/bench.h"
#include "cli/bench/layer.h"
#include "cli/bench/pattern.h"

#define WRAP(name)                                                                                 \
    __typeof__(name) real_##name __asm__("__real_" #name), faulty_##name __asm__("__wrap_" #name)

WRAP(gda_reduce_scatter);
WRAP(gda_comm_sync);
WRAP(gda_agent_prepare);
WRAP(bench_run_kernel);
WRAP(pattern_check);
WRAP(layer_check);
WRAP(bench_report_row);
WRAP(bench_measure_copy);

static bool planted(const char *name)
{
    const char *fault = getenv("FAULT");
    return fault && strcmp(fault, name) == 0;
}

gda_status faulty_gda_reduce_scatter(const void *send, void *recv, size_t count, gda_type type,
                                     gda_op op, gda_comm *comm, void *stream)
{
    unsigned char *last = (unsigned char *)recv + (count - 1) * reference_size(type);
    bool victim = count && gda_comm_rank(comm) == 1;
    unsigned char before = victim && planted("unwritten") ? *last : 0;

    if (planted("log"))
        fprintf(stderr, "call %zu\n", (size_t)send);
    GDA_TRY(real_gda_reduce_scatter(send, recv, count, type, op, comm, stream));
    if (victim && planted("last-bit"))
        *last ^= 1;
    if (victim && planted("unwritten"))
        *last = before;
    return GDA_OK;
}

gda_status faulty_gda_comm_sync(gda_comm *comm, void *stream)
{
    if (planted("log"))
        fputs("wait\n", stderr);
    return real_gda_comm_sync(comm, stream);
}

gda_status faulty_bench_run_kernel(struct bench_run *run, enum bench_kernel kernel, unsigned blocks,
                                   unsigned lanes, const void *args)
{
    if (planted("idle") && kernel != BENCH_KERNEL_BARRIER)
        return GDA_OK;
    return real_bench_run_kernel(run, kernel, blocks, lanes, args);
}

gda_status faulty_pattern_check(gda_comm *comm, const struct pattern *pattern, const void *at,
                                uint64_t *wrong)
{
    if (planted("last-byte") && pattern->count)
        ((unsigned char *)at)[pattern->count * pattern->size - 1] ^= 0x40;
    return real_pattern_check(comm, pattern, at, wrong);
}

gda_status faulty_layer_check(gda_comm *comm, const struct layer_memory *memory, uint64_t *wrong)
{
    enum layer_array last = memory->bytes[LAYER_COMBINED] ? LAYER_COMBINED : LAYER_RECV;

    if (planted("last-byte"))
        memory->device[last][memory->bytes[last] - 1] ^= 0x40;
    return real_layer_check(comm, memory, wrong);
}

gda_status faulty_bench_report_row(struct bench_run *run, const struct bench_row *row)
{
    return planted("no-rows") ? GDA_OK : real_bench_report_row(run, row);
}

gda_status faulty_bench_measure_copy(struct bench_run *run)
{
    GDA_TRY(real_bench_measure_copy(run));
    if (planted("slow-copy"))
        run->copy_rate = 1;
    if (planted("fast-copy"))
        run->copy_rate = 1e15;
    return GDA_OK;
}

gda_status faulty_gda_agent_prepare(gda_agent *agent, gda_peer_id peer, unsigned flags,
                                    const gda_agent_list *local, const gda_agent_list *remote,
                                    gda_agent_request **request)
{
    gda_agent_list ours = *local, theirs = *remote;

    if (planted("unwritten") && ours.indices)
        theirs.chosen = --ours.chosen;
    return real_gda_agent_prepare(agent, peer, flags, &ours, &theirs, request);
}
