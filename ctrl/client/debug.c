/* The debug log, which says why a rank has its paths, and what it was doing when it failed. */
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "ctrl/client/observe.h"
#include "ctrl/files/text.h"
#include "ctrl/protocol/describe.h"

static _Atomic gda_debug chosen_level;

/* In the order in which they are tried. */
static const struct {
    gda_path path;
    const char *why;
} paths[DEBUG_PATHS] = {
    {GDA_PATH_MAPPED, "they are in this rank's team, and map its memory"},
    {GDA_PATH_DIRECT, "kernels can post to the NICs that reach them"},
    {GDA_PATH_VERBS, "RDMA reaches them, and the engine must post"},
    {GDA_PATH_TCP, "no better path that is allowed reaches them"},
    {GDA_PATH_COPY, "they are on this host, and outside the team"},
};

void debug_print(gda_debug level, int rank, int size, const char *format, ...)
{
    char line[2048];
    va_list values;

    if (level > chosen_level)
        return;
    va_start(values, format);
    vsnprintf(line, sizeof line, format, values);
    va_end(values);
    for (char *at = line; *at; at++)
        *at = (char)((unsigned char)*at < ' ' ? '?' : *at);
    fprintf(stderr, "gdactl %s rank %d of %d: %s\n", level == GDA_DEBUG_WARN ? "WARN" : "INFO",
            rank, size, line);
}

static void print_choice(int rank, int size, const char *line)
{
    debug_print(GDA_DEBUG_INFO, rank, size, "%s", line);
}

void debug_enable(gda_debug level)
{
    if (level > chosen_level)
        chosen_level = level;
    if (level == GDA_DEBUG_INFO)
        gda_private_set_logger(print_choice);
}

#define SAY(comm, level, ...)                                                                      \
    debug_print(level, gda_comm_rank(comm), gda_comm_size(comm), __VA_ARGS__)

static void explain_path(const gda_comm *comm, size_t index, size_t *passed_over)
{
    gda_path path = paths[index].path;
    const char *why = gda_comm_passed_over(comm, path);
    struct rank_ranges peers = {0};

    for (int peer = 0; peer < gda_comm_size(comm); peer++)
        if (peer != gda_comm_rank(comm) && gda_comm_path(comm, peer) == path)
            rank_ranges_add(&peers, peer);
    if (peers.count)
        SAY(comm, GDA_DEBUG_INFO, "%s leads to %s: %s", gda_path_name(path),
            rank_ranges_text(&peers), paths[index].why);
    if (strlen(why) != passed_over[index])
        SAY(comm, report_is_fallback(comm, path) ? GDA_DEBUG_WARN : GDA_DEBUG_INFO, "%s %s: %s",
            gda_path_name(path), peers.count ? "is limited" : "was passed over", why);
    passed_over[index] = strlen(why);
}

static void explain_paths(const gda_comm *comm, size_t *passed_over)
{
    for (size_t index = 0; index < DEBUG_PATHS; index++)
        explain_path(comm, index, passed_over);
}

void debug_explain_comm(const gda_comm *comm, size_t *passed_over)
{
    if (!chosen_level)
        return;
    int teams = gda_private_shape(comm).teams;
    SAY(comm, GDA_DEBUG_INFO, "made a communicator of %d team%s, on %s memory", teams,
        teams == 1 ? "" : "s", gda_comm_gpu(comm) < 0 ? "host" : "GPU");
    explain_paths(comm, passed_over);
}

void debug_explain_changes(const gda_comm *comm, size_t *passed_over)
{
    for (size_t index = 0; chosen_level && index < DEBUG_PATHS; index++)
        if (strlen(gda_comm_passed_over(comm, paths[index].path)) != passed_over[index])
            explain_paths(comm, passed_over);
}

void debug_explain_failure(gda_comm *comm)
{
    struct gda_progress progress;
    char text[CALL_TEXT];

    if (!chosen_level || gda_comm_status(comm) == GDA_OK)
        return;
    SAY(comm, GDA_DEBUG_WARN, "the communicator has failed: %s", gda_last_error());
    gda_private_progress(comm, &progress);
    for (int at = 0; (at = describe_calls(progress.calls, at, progress.finished, text));)
        SAY(comm, GDA_DEBUG_WARN, "  it called %s", text);
}
