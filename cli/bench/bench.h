/* What the parts of `gdactl bench` share. */
#pragma once

#include <gdactl/ctrl.h>

#include "cli/bench/reference.h"
#include "cli/common/command.h"
#include "ctrl/client/settings.h"
#include "dataplane/base/clock.h"
#include "dataplane/base/error.h"
#include "dataplane/private.h"
#include "devkernels/bench/kernels.h"

enum bench_kind {
    BENCH_COLLECTIVE,
    BENCH_STREAM,
    BENCH_PING_PONG,
};

struct bench_op {
    const char *name;
    enum bench_kind kind;
    enum bench_kernel kernel; /* of a one-sided operation */
    enum gda_func func;       /* of a collective */
};

enum bench_average {
    BENCH_RANK_ZERO,
    BENCH_MEAN,
    BENCH_FASTEST,
    BENCH_SLOWEST,
};

/* These two have the numbers of nccl-tests' -R and -z. */
enum bench_buffers {
    BENCH_ORDINARY,
    BENCH_REGISTERED,
    BENCH_WINDOW,
};

enum bench_blocking {
    BENCH_WAIT_AT_END,
    BENCH_WAIT_AND_BARRIER, /* after each call */
    BENCH_WAIT_EACH_CALL,
    BENCH_WAIT_EACH_ITERATION, /* and then a barrier, which is not timed */
};

struct bench_config {
    const struct cli_args *args;
    struct bench_op op;
    uint64_t first, last, step, factor; /* `last` is the largest size that is reached */
    uint64_t iters;                     /* 0 lets a one-sided operation choose by size */
    uint64_t warmup, checks, replays, average;
    unsigned types, ops; /* a bit for each */
    int ranks;           /* 0 where none were asked for */
    uint64_t root;
    bool device_timing, graphs_ignored, json;
    enum bench_buffers buffers; /* of a collective */
    uint64_t aggregated;        /* calls in an iteration */
    uint64_t cycles;            /* of the sweep; 0 is for ever */
    uint64_t blocking, unalign;
    uint64_t skipped; /* iterations, in their spread */
    bool all_roots, null_stream, cpu_time, timestamps, each_iteration;
    bool ranks_per_process; /* `ranks` were asked for in a way that can only mean that */
    bool has_sizes;         /* from --tokens */
    uint64_t hidden, experts, top_k, layout;
    const char *output, *plot;
    gda_job_options job;
    int fewest_ranks;
    bool sweeps; /* over sizes, which pairs does not */
    /* bench_rank, or what takes its place */
    gda_status (*run_rank)(const struct bench_config *config, const gda_job_options *job,
                           bool *joined);
};

#define BENCH_BETTER_PATHS 3 /* than tcp: mapped, direct and verbs */

/* A rank's entry in the report's header. */
struct bench_device {
    int pid, gpu, lowest_on_host;
    char host[64], nics[128];
    gda_gpu_info info;
    unsigned paths; /* to its peers */
    char passed_over[BENCH_BETTER_PATHS][GDA_ERROR_TEXT / 2];
};

struct bench_timing {
    double micros;
    uint64_t wrong;
};

/* Of the iterations' times in microseconds, each of which is the slowest rank's. */
struct bench_spread {
    double least, most, mean, p50, p95, p99, deviation;
};

struct bench_row {
    uint64_t size, count, iters;
    gda_type type;
    int op, root; /* -1 where there is none */
    unsigned blocks;
    double bus;                     /* the bytes that a link carries for each byte of the size */
    double moved;                   /* bytes that all ranks must read and write for one operation */
    struct bench_timing timings[2]; /* a collective's second is in place */
    double cpu_micros[2];           /* rank 0's, until the last call had been made */
    struct bench_spread spreads[2];
};

/* One rank's run. */
struct bench_run {
    const struct bench_config *config;
    gda_comm *comm;
    gda_dev_comm handle;
    struct gda_comm_shape shape;
    struct gda_runtime runtime;
    int rank, ranks;
    const struct bench_kernels *kernels;
    void *stream;
    gda_window *window;
    char *data; /* the window, past `results` */
    struct bench_results *results;
    struct bench_device *devices; /* by rank */
    struct bench_timing *timings; /* by rank, as last gathered */
    uint64_t (*spans)[2];         /* likewise: when each began and ended its copies */
    uint64_t copy_bytes;
    double copy_rate; /* bytes read and written in a second, by all */
    uint64_t seed, wrong;
    struct bench_report *report; /* rank 0's */
};

/* The results buffer at the start of the window, which kernels write and the host reads. */
struct bench_results {
    uint64_t stamps[2 * GDA_BARRIERS], done[GDA_BARRIERS], status;
};
#define BENCH_RESULTS_BYTES 4096

static inline uint64_t bench_pages(uint64_t bytes)
{
    return (bytes + 4095) / 4096 * 4096;
}

/* options.c */
extern struct cli_option bench_options[];
extern const char *const bench_op_names[], *const bench_type_names[], *const bench_redop_names[];
extern const char *const bench_buffer_names[];
/* How messages name a flag. The text lasts until the next call. */
const char *bench_flag_name(const struct cli_args *args, const char *name);
/* Leaves the count alone when the flag is absent. */
gda_status bench_take_count(const struct cli_args *args, const char *name, uint64_t min,
                            uint64_t max, uint64_t *count);
/* From the command's flags, and then from the variables. */
gda_status bench_take_settings(const struct cli_args *args, gda_job_options *job);
gda_status bench_configure(const struct cli_args *args, struct bench_config *config);
/* Fills in the sizes that were not given, once the kind of memory is known. */
void bench_choose_sizes(struct bench_config *config);
/* Starts with the first size. */
struct bench_sweep {
    uint64_t size, cycles_done;
};
/* Moves to the next size, unless this was the last of the last cycle. */
bool bench_sweep_on(const struct bench_config *config, struct bench_sweep *sweep);

/* nccl_flags.c */
gda_status bench_take_nccl_flags(const struct cli_args *args, struct bench_config *config);
/* Puts what nccl-tests' flags say into the settings' own. */
struct cli_args bench_translate_settings(const struct cli_args *given);
void bench_warn_of_nccl_variables(void);

/* command.c: chooses the memory, and is a rank or starts them. Returns the exit status. */
int bench_start(struct bench_config *config);
bool bench_starts_ranks_here(const struct bench_config *config);

/* launch.c: the ranks meet at `address`. Both return the command's exit status. */
int bench_as_processes(const struct bench_config *config, const char *address);
int bench_as_threads(const struct bench_config *config, const char *address);

/* rank.c */
/* Joins, runs and leaves. gda_last_error() says why it failed. */
gda_status bench_rank(const struct bench_config *config, const gda_job_options *job, bool *joined);
/* Creates the rank's window, with this many bytes of `data`. */
gda_status bench_open_window(struct bench_run *run, uint64_t bytes);

/* device.c: keeps the stream that the run has from an earlier communicator. */
gda_status bench_open_device(struct bench_run *run);
/* Launches a kernel on the rank's stream, and waits for it. */
gda_status bench_run_kernel(struct bench_run *run, enum bench_kernel kernel, unsigned blocks,
                            unsigned lanes, const void *args);

/* timing.c */
/* Returns when every rank is idle, within microseconds of the others. */
gda_status bench_barrier(struct bench_run *run);
/* From the first block's start to the last block's end. */
gda_status bench_kernel_time(struct bench_run *run, unsigned blocks, uint64_t *nanoseconds);
/* Sums the wrong elements, and averages the times of the ranks that have one (not negative). */
gda_status bench_combine(struct bench_run *run, struct bench_timing *timing);
/* Takes this rank's time for each iteration. */
gda_status bench_find_spread(struct bench_run *run, const double *micros,
                             struct bench_spread *spread);
gda_status bench_measure_copy(struct bench_run *run);

/* collective.c and one_sided.c: the bytes that a rank needs, and the sweep. */
uint64_t bench_collective_bytes(const struct bench_run *run);
gda_status bench_collective(struct bench_run *run);
uint64_t bench_one_sided_bytes(const struct bench_run *run);
gda_status bench_one_sided(struct bench_run *run);
bool bench_leads(const struct bench_run *run);
/* Where one-sided data arrives. Its source is at the start of `data`. */
char *bench_target(const struct bench_run *run);
/* Fills in the window's places, and times the kernel. `*failure` gets the kernel's own status. */
gda_status bench_run_one_sided(struct bench_run *run, struct bench_one_sided_args args,
                               unsigned blocks, unsigned lanes, uint64_t *nanoseconds,
                               uint64_t *failure);

/* Calls that bring their own buffers and checks. `second` is for a row's second column. */
struct bench_calls {
    gda_status (*launch)(struct bench_calls *calls, void *stream);
    gda_status (*fill)(struct bench_calls *calls, uint64_t seed);
    struct layer_memory *memory;
    bool second;
};
/* collective.c: times and checks both columns of a row. */
gda_status bench_measure_calls(struct bench_run *run, struct bench_calls *calls,
                               struct bench_row *row);

/* layers.c */
extern const char *const bench_layout_names[];
bool bench_has_tokens(const struct bench_config *config);
gda_status bench_take_layer(const struct cli_args *args, struct bench_config *config);
uint64_t bench_layer_bytes(const struct bench_run *run);
gda_status bench_layers(struct bench_run *run);

/* report.c: these do nothing except on rank 0. */
gda_status bench_report_open(struct bench_run *run);
void bench_report_header(struct bench_run *run);
gda_status bench_report_row(struct bench_run *run, const struct bench_row *row);
/* `error` is why the run ended early, or NULL. */
gda_status bench_report_close(struct bench_run *run, const char *error);
