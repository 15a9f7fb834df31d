/* A communicator's options: each one's default and limit, and why an allowed path was not taken. */
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "dataplane/bootstrap/bootstrap.h"

#define FIELD(name) offsetof(gda_comm_options, name)
#define FAILOVER_RETRY_TIME (2 * GDA_SECOND)

/* The options that are unsigned numbers or enums. */
static const struct {
    size_t offset;
    unsigned if_zero, most;
    const char *refusal; /* follows the value in the message */
} numbers[] = {
    {FIELD(memory), GDA_MEMORY_AUTO, GDA_MEMORY_GPU, "is not a gda_memory"},
    {FIELD(paths), GDA_DEFAULT_PATHS, GDA_DEFAULT_PATHS | GDA_PATH_COPY,
     "is not a set of gda_path"},
    {FIELD(channels), 0, GDA_MAX_CHANNELS, "channels were asked for"},
    {FIELD(blocks), 0, GDA_BARRIERS, "blocks were asked for"},
    {FIELD(team_size), GDA_MAX_TEAM, GDA_MAX_TEAM, "ranks to a team were asked for"},
    {FIELD(reduce_order), GDA_REDUCE_ORDER_SEQUENTIAL, GDA_REDUCE_ORDER_TREE,
     "is not a gda_reduce_order"},
    {FIELD(reduce_radix), GDA_TREE_RADIX, GDA_TREE_RADIX, "teams to a group were asked for"},
    {FIELD(traffic_class), 0, GDA_MAX_TRAFFIC_CLASS, "is not a traffic class"},
    {FIELD(service_level), 0, GDA_MAX_SERVICE_LEVEL, "is not a service level"},
    {FIELD(doorbell), GDA_DOORBELL_KERNEL, GDA_DOORBELL_ENGINE, "is not a gda_doorbell"},
    {FIELD(graph_register), GDA_GRAPH_REGISTER_AUTO, GDA_GRAPH_REGISTER_ON,
     "is not a gda_graph_register"},
    {FIELD(graph_mixing), GDA_SWITCH_ON, GDA_SWITCH_OFF, "is not a gda_switch"},
    {FIELD(cross_nic), GDA_SWITCH_ON, GDA_SWITCH_OFF, "is not a gda_switch"},
    {FIELD(queues), GDA_MEMORY_HOST, GDA_MEMORY_GPU, "is not a gda_memory"},
    {FIELD(mtu), GDA_MAX_MTU, GDA_MAX_MTU, "is not an MTU"},
    {FIELD(pkey), 0, UINT16_MAX, "is not a partition key"},
    {FIELD(nic_atomics), GDA_SWITCH_ON, GDA_SWITCH_OFF, "is not a gda_switch"},
    {FIELD(failover), GDA_SWITCH_OFF, GDA_SWITCH_OFF, "is not a gda_switch"},
    {FIELD(gpudirect), GDA_SWITCH_ON, GDA_SWITCH_OFF, "is not a gda_switch"},
    {FIELD(peer_access), GDA_PEER_ACCESS_AUTO, GDA_PEER_ACCESS_ANY, "is not a gda_peer_access"},
};

gda_status gda_bootstrap_init(struct gda_bootstrap *boot, const gda_comm_options *given)
{
    *boot = (struct gda_bootstrap){
        .rank = given->rank,
        .size = given->size || given->exchange ? given->size : 1,
        .timeout = given->timeout ? given->timeout : GDA_DEFAULT_DEADLINE,
    };
    if (boot->size > GDA_MAX_RANKS || boot->rank < 0 || boot->rank >= boot->size)
        return gda_fail(GDA_ERR_INVALID, "there is no rank %d in a communicator of %d (at most %d)",
                        boot->rank, boot->size, GDA_MAX_RANKS);
    if (given->exchange)
        GDA_TRY(gda_options_copy(&boot->exchange, sizeof boot->exchange, given->exchange,
                                 "gda_exchange"));
    if (boot->size > 1 && !boot->exchange.all_gather)
        return gda_fail(GDA_ERR_INVALID, "%d ranks need an exchange with an all_gather",
                        boot->size);
    if (boot->size > 1 && boot->exchange.open_tree)
        return boot->exchange.open_tree(boot->exchange.context, boot->timeout, &boot->tree);
    return GDA_OK;
}

/* An empty text counts as none. Returns false if there is no memory. */
static bool duplicate(const char **text)
{
    bool given = *text && **text;

    *text = given ? strdup(*text) : NULL;
    return *text || !given;
}

gda_status gda_bootstrap_configure(struct gda_bootstrap *boot, const gda_comm_options *given)
{
    gda_comm_options options = *given;

    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        unsigned *value = (unsigned *)((char *)&options + numbers[i].offset);
        if (*value > numbers[i].most)
            return gda_fail(GDA_ERR_INVALID, "%u %s, and the most is %u", *value,
                            numbers[i].refusal, numbers[i].most);
        *value = *value ? *value : numbers[i].if_zero;
    }
    if (options.mtu < GDA_MIN_MTU)
        return gda_fail(GDA_ERR_INVALID, "%u is not an MTU, and the least is %d", options.mtu,
                        GDA_MIN_MTU);
    if (options.reduce_radix == 1)
        return gda_fail(GDA_ERR_INVALID, "reduce_radix is 1, and the least is 2");
    if (options.first_port > options.last_port || options.last_port > UINT16_MAX ||
        (options.last_port && !options.first_port))
        return gda_fail(GDA_ERR_INVALID, "%u to %u is not a range of ports", options.first_port,
                        options.last_port);
    if (options.failover == GDA_SWITCH_ON && !options.retry_time)
        options.retry_time = FAILOVER_RETRY_TIME;
    options.struct_size = sizeof options;
    options.size = boot->size;
    options.exchange = NULL;
    options.peers = NULL;
    bool kept = duplicate(&options.nics);
    kept &= duplicate(&options.interface);
    kept &= duplicate(&options.gid);
    boot->options = options;
    boot->channels = options.channels ? options.channels : 1;
    return kept ? GDA_OK : gda_out_of_memory();
}

/* Its text has those of the older ones in it. They are kept, since callers may still read them. */
struct gda_reason {
    struct gda_reason *older;
    const char *kind; /* a note's format, or NULL for why the path was skipped */
    char text[];
};

void gda_forget_reasons(struct gda_bootstrap *boot)
{
    for (struct gda_reason **list = boot->reasons; list < boot->reasons + GDA_PATHS; list++)
        for (struct gda_reason *newest; (newest = *list); free(newest))
            *list = newest->older;
}

void gda_bootstrap_close(struct gda_bootstrap *boot)
{
    gda_forget_reasons(boot);
    free(boot->near);
    free(boot->listed);
    if (!boot->complete)
        free(boot->peers);
    free(boot->team_of);
    free(boot->member_of);
    free(boot->host_of);
    gda_sparse_free(boot->peer_info);
    free((void *)boot->options.nics);
    free((void *)boot->options.interface);
    free((void *)boot->options.gid);
}

static pthread_mutex_t reasons_lock = PTHREAD_MUTEX_INITIALIZER;

__attribute__((format(printf, 3, 0))) static void add_reason(struct gda_reason **list, bool skips,
                                                             const char *format, va_list args)
{
    const char *kind = skips ? NULL : format;
    char text[GDA_ERROR_TEXT / 2];

    vsnprintf(text, sizeof text, format, args);
    pthread_mutex_lock(&reasons_lock);
    const struct gda_reason *same = *list;
    while (same && same->kind != kind)
        same = same->older;
    const char *before = *list ? (*list)->text : "";
    size_t bytes = strlen(before) + sizeof "; " + strlen(text);
    struct gda_reason *made = same ? NULL : malloc(sizeof *made + bytes);
    if (made) {
        *made = (struct gda_reason){*list, kind};
        snprintf(made->text, bytes, "%s%s%s", skips ? text : before, *before ? "; " : "",
                 skips ? before : text);
        *list = made;
    }
    pthread_mutex_unlock(&reasons_lock);
}

void gda_skip_path(struct gda_bootstrap *boot, gda_path path, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    add_reason(&boot->reasons[__builtin_ctz(path)], true, format, args);
    va_end(args);
}

void gda_note_path(struct gda_bootstrap *boot, gda_path path, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    add_reason(&boot->reasons[__builtin_ctz(path)], false, format, args);
    va_end(args);
}

const char *gda_skip_reason(const struct gda_bootstrap *boot, gda_path path)
{
    pthread_mutex_lock(&reasons_lock);
    const struct gda_reason *newest = boot->reasons[__builtin_ctz(path)];
    pthread_mutex_unlock(&reasons_lock);
    if (!(boot->options.paths & path))
        return "it is not among the allowed paths";
    return newest ? newest->text : "";
}
