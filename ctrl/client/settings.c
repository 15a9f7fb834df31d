/* The table of settings, and the code that parses and copies any of them. */
#include "ctrl/client/settings.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ctrl/client/identity.h"
#include "ctrl/files/text.h"
#include "dataplane/base/options.h"

/* clang-format off */
#define JOB_FIELD(field) \
    .size = sizeof((gda_job_options *)0)->field, .job_offset = offsetof(gda_job_options, field)
#define COMM_FIELD(field) JOB_FIELD(field), .comm_offset = offsetof(gda_comm_options, field)
#define CHOICES(...) .choices = (const char *const[]){__VA_ARGS__, NULL}
#define HELP_AND_DEFAULT(text, value) .help = text " (default " value ")", .default_text = (value)

const struct setting job_settings[] = {
    {"memory", "GDA_MEMORY", SETTING_CHOICE, CHOICES("host", "gpu"), COMM_FIELD(memory),
     .value = "KIND", .help = "default gpu, where there is one"},
    {"path", "GDA_PATH", SETTING_PATHS, COMM_FIELD(paths),
     .value = "LIST", HELP_AND_DEFAULT("the paths that may be used", "auto")},
    {"channels", "GDA_CHANNELS", SETTING_COUNT, 1, GDA_MAX_CHANNELS, COMM_FIELD(channels),
     .value = "N", .help = "channels to each peer (default: one for each NIC)"},
    {"blocks", "GDA_BLOCKS", SETTING_COUNT, 1, GDA_BARRIERS, COMM_FIELD(blocks), .letter = 'V',
     .value = "N", .help = "blocks for each rank, as far as they fit (default: up to 16)"},
    {"timeout", "GDA_TIMEOUT", SETTING_DURATION, COMM_FIELD(timeout), .letter = 'T',
     .value = "TIME", HELP_AND_DEFAULT("the longest wait, such as 30s", "10m")},
    {"nics", "GDA_NICS", SETTING_TEXT, JOB_FIELD(nics),
     .value = "LIST", .help = "the NICs that may be used"},
    {"topology", "GDA_TOPOLOGY", SETTING_FILE, JOB_FIELD(topology),
     .value = "FILE", .help = "a file that overrides the discovered topology"},
    {"liveness", "GDA_LIVENESS", SETTING_DURATION, SHORTEST_LIVENESS, JOB_FIELD(liveness),
     .value = "TIME", HELP_AND_DEFAULT("give up a stopped rank within this", "10s")},
    {"bootstrap", "GDA_BOOTSTRAP", SETTING_CHOICE, CHOICES("star", "tree"), JOB_FIELD(bootstrap),
     .value = "SHAPE", .help = "how ranks share set-up records (default: a tree above 256)"},
    {"team-size", "GDA_TEAM_SIZE", SETTING_COUNT, 1, GDA_MAX_TEAM, COMM_FIELD(team_size),
     .value = "N", .help = "the most ranks that map each other's memory"},
    {"reduce-order", "GDA_REDUCE_ORDER", SETTING_CHOICE, CHOICES("sequential", "tree"),
     COMM_FIELD(reduce_order), .value = "ORDER",
     HELP_AND_DEFAULT("how teams' results are reduced", "sequential")},
    {"reduce-radix", "GDA_REDUCE_RADIX", SETTING_COUNT, 2, GDA_TREE_RADIX, COMM_FIELD(reduce_radix),
     .value = "N", HELP_AND_DEFAULT("the most teams in a group of the tree", "64")},
    {"interface", "GDA_INTERFACE", SETTING_TEXT, COMM_FIELD(interface),
     .value = "LIST", .help = "the interfaces that tcp may use"},
    {"ports", "GDA_PORTS", SETTING_PORTS, COMM_FIELD(first_port),
     .value = "RANGE", .help = "the ports on which a rank may listen, such as 40000-40099"},
    {"gid", "GDA_GID", SETTING_TEXT, COMM_FIELD(gid),
     .value = "GID", .help = "an index in the RDMA port's table, or an address or prefix in it"},
    {"traffic-class", "GDA_TRAFFIC_CLASS", SETTING_COUNT, 0, GDA_MAX_TRAFFIC_CLASS,
     COMM_FIELD(traffic_class), .value = "N", HELP_AND_DEFAULT("of RoCE packets", "0")},
    {"service-level", "GDA_SERVICE_LEVEL", SETTING_COUNT, 0, GDA_MAX_SERVICE_LEVEL,
     COMM_FIELD(service_level), .value = "N", HELP_AND_DEFAULT("of InfiniBand packets", "0")},
    {"doorbell", "GDA_DOORBELL", SETTING_CHOICE, CHOICES("kernel", "engine"), COMM_FIELD(doorbell),
     .value = "WHO", .help = "rings the NIC on the direct path (default kernel)"},
    {"queues", "GDA_QUEUES", SETTING_CHOICE, CHOICES("host", "gpu"), COMM_FIELD(queues),
     .value = "KIND", HELP_AND_DEFAULT("the memory of the direct path's queues", "host")},
    {"mtu", "GDA_MTU", SETTING_COUNT, GDA_MIN_MTU, GDA_MAX_MTU, COMM_FIELD(mtu),
     .value = "BYTES", .help = "the largest RDMA packet (default: the ports' MTU)"},
    {"pkey", "GDA_PKEY", SETTING_HEX, 1, UINT16_MAX, COMM_FIELD(pkey),
     .value = "KEY", .help = "the InfiniBand partition, such as 0x8001"},
    {"retry-time", "GDA_RETRY_TIME", SETTING_DURATION, GDA_MILLISECOND, COMM_FIELD(retry_time),
     .value = "TIME", .help = "how long a NIC retries a silent peer"},
    {"nic-atomics", "GDA_NIC_ATOMICS", SETTING_CHOICE, CHOICES("on", "off"), COMM_FIELD(nic_atomics),
     .value = "STATE", HELP_AND_DEFAULT("use an RDMA NIC's atomics", "on")},
    {"gpudirect", "GDA_GPUDIRECT", SETTING_CHOICE, CHOICES("on", "off"), COMM_FIELD(gpudirect),
     .value = "STATE", HELP_AND_DEFAULT("let RDMA NICs reach GPU memory", "on")},
    {"failover", "GDA_FAILOVER", SETTING_CHOICE, CHOICES("on", "off"), COMM_FIELD(failover),
     .value = "STATE", HELP_AND_DEFAULT("move to another NIC when a link is lost", "off")},
    {"trace", "GDA_TRACE", SETTING_FILE, JOB_FIELD(trace),
     .value = "FILE", .help = "write every rank's collectives there, as JSON for Perfetto"},
    {"debug", "GDA_DEBUG", SETTING_CHOICE, CHOICES("warn", "info"), JOB_FIELD(debug),
     .value = "LEVEL", .help = "log fallbacks and failures, or each choice of path and NIC too"},
    {"graph-register", "GDA_GRAPH_REGISTER", SETTING_CHOICE, CHOICES("auto", "off", "on"),
     COMM_FIELD(graph_register),
     .value = "MODE", HELP_AND_DEFAULT("register captured calls' buffers", "auto")},
    {"graph-mixing", "GDA_GRAPH_MIXING", SETTING_CHOICE, CHOICES("on", "off"),
     COMM_FIELD(graph_mixing),
     .value = "STATE", HELP_AND_DEFAULT("order a graph's calls against those outside it", "on")},
    {"cross-nic", "GDA_CROSS_NIC", SETTING_CHOICE, CHOICES("on", "off"), COMM_FIELD(cross_nic),
     .value = "STATE", HELP_AND_DEFAULT("connect ranks of different rails", "on")},
    {"peer-access", "GDA_PEER_ACCESS", SETTING_CHOICE, CHOICES("auto", "off", "any"),
     COMM_FIELD(peer_access),
     .value = "MODE", HELP_AND_DEFAULT("which GPUs of a host map each other", "auto")},
    {0},
};
/* clang-format on */

const struct setting *setting_find(const char *name)
{
    for (const struct setting *setting = job_settings; setting->name; setting++)
        if (strcmp(setting->name, name) == 0)
            return setting;
    return NULL;
}

static bool is_word(const char *text, size_t length, const char *word)
{
    return strlen(word) == length && strncmp(text, word, length) == 0;
}

static gda_status parse_paths(const char *source, const char *text, unsigned *field)
{
    unsigned paths = 0;

    if (strcmp(text, "auto") == 0) {
        *field = GDA_DEFAULT_PATHS;
        return GDA_OK;
    }
    do {
        size_t length = strcspn(text, ",");
        unsigned path = 1;
        while (gda_path_name(path) && !is_word(text, length, gda_path_name(path)))
            path *= 2;
        if (!gda_path_name(path))
            return gda_fail(GDA_ERR_INVALID,
                            "%s: '%.*s' is not a path; give auto, or a list of mapped, direct, "
                            "verbs, tcp and copy",
                            source, (int)length, text);
        paths |= path;
        text += length;
    } while (*text++);
    *field = paths;
    return GDA_OK;
}

static gda_status parse_within(const char *source, const char *text, uint64_t min, uint64_t max,
                               unsigned *field)
{
    uint64_t value;

    GDA_TRY(parse_count(source, text, min, max, &value));
    *field = (unsigned)value;
    return GDA_OK;
}

static gda_status parse_hex(const struct setting *setting, const char *source, const char *text,
                            unsigned *field)
{
    uint64_t value = 0;

    if (strncasecmp(text, "0x", 2) != 0 || !text_whole_number(text + 2, 16, setting->max, &value) ||
        value < setting->min)
        return gda_fail(GDA_ERR_INVALID, "%s: '%s' is not a number from %#" PRIx64 " to %#" PRIx64,
                        source, text, setting->min, setting->max);
    *field = (unsigned)value;
    return GDA_OK;
}

static gda_status parse_ports(const char *source, const char *text, unsigned *first_port,
                              unsigned *last_port)
{
    size_t length = strcspn(text, "-");
    char first[16];

    if (!length || length >= sizeof first)
        return gda_fail(GDA_ERR_INVALID, "%s: '%s' is not a port, or a range like 40000-40099",
                        source, text);
    snprintf(first, sizeof first, "%.*s", (int)length, text);
    GDA_TRY(parse_within(source, first, 1, UINT16_MAX, first_port));
    return parse_within(source, text[length] ? text + length + 1 : text, *first_port, UINT16_MAX,
                        last_port);
}

static gda_status parse_choice(const char *source, const char *text, const char *const *choices,
                               unsigned *field)
{
    char known[128] = "neither";

    for (unsigned i = 0; choices[i]; i++) {
        if (strcmp(text, choices[i]) == 0) {
            *field = i + 1;
            return GDA_OK;
        }
        text_append(known, sizeof known, "%s %s", i ? " nor" : "", choices[i]);
    }
    return gda_fail(GDA_ERR_INVALID, "%s: '%s' is %s", source, text, known);
}

static gda_status parse_time(const char *source, const char *text, uint64_t min, uint64_t *field)
{
    GDA_TRY(parse_duration(source, text, field));
    if (*field < min)
        return gda_fail(GDA_ERR_INVALID, "%s: '%s' is too short; the least is %" PRIu64 "ms",
                        source, text, min / GDA_MILLISECOND);
    return GDA_OK;
}

static void *field_of(const gda_job_options *options, const struct setting *setting)
{
    return (char *)options + setting->job_offset;
}

gda_status setting_parse(const struct setting *setting, const char *source, const char *text,
                         gda_job_options *options)
{
    void *field = field_of(options, setting);

    switch (setting->type) {
    case SETTING_COUNT: return parse_within(source, text, setting->min, setting->max, field);
    case SETTING_CHOICE: return parse_choice(source, text, setting->choices, field);
    case SETTING_HEX: return parse_hex(setting, source, text, field);
    case SETTING_PATHS: return parse_paths(source, text, field);
    case SETTING_PORTS: return parse_ports(source, text, field, &options->last_port);
    case SETTING_DURATION: return parse_time(source, text, setting->min, field);
    default: *(const char **)field = text; return GDA_OK;
    }
}

/* A range of ports is two adjacent fields. */
static size_t bytes_of(const struct setting *setting)
{
    return setting->type == SETTING_PORTS ? 2 * setting->size : setting->size;
}

/* Parses the text, which is an error even where it is not needed, and keeps it in zero fields. */
static gda_status fall_back(const struct setting *setting, const char *text,
                            gda_job_options *options)
{
    static const uint64_t zero;
    gda_job_options parsed = {0};
    char *field = field_of(options, setting), *value = field_of(&parsed, setting);

    /* An empty variable counts as unset. */
    if (!text || !*text)
        return GDA_OK;
    GDA_TRY(setting_parse(setting, setting->variable, text, &parsed));
    for (size_t at = 0; at < bytes_of(setting); at += setting->size)
        if (memcmp(field + at, &zero, setting->size) == 0)
            memcpy(field + at, value + at, setting->size);
    return GDA_OK;
}

gda_status settings_from_environment(gda_job_options *options)
{
    for (const struct setting *setting = job_settings; setting->name; setting++)
        GDA_TRY(fall_back(setting, getenv(setting->variable), options));
    return GDA_OK;
}

void settings_from_defaults(gda_job_options *options)
{
    for (const struct setting *setting = job_settings; setting->name; setting++)
        fall_back(setting, setting->default_text, options);
}

void settings_to_comm_options(const gda_job_options *job, gda_comm_options *comm)
{
    for (const struct setting *setting = job_settings; setting->name; setting++)
        if (setting->comm_offset)
            memcpy((char *)comm + setting->comm_offset, field_of(job, setting), bytes_of(setting));
}

/* NULL unless the setting is a text, and is set. */
static const char *text_of(const gda_job_options *options, const struct setting *setting)
{
    bool is_text = setting->type == SETTING_TEXT || setting->type == SETTING_FILE;

    return is_text ? *(const char **)field_of(options, setting) : NULL;
}

gda_job_options *settings_duplicate(const gda_job_options *options)
{
    size_t size = sizeof *options;

    for (const struct setting *setting = job_settings; setting->name; setting++)
        size += text_of(options, setting) ? strlen(text_of(options, setting)) + 1 : 0;
    gda_job_options *copy = malloc(size);
    if (!copy)
        return NULL;
    *copy = *options;
    char *next = (char *)(copy + 1);
    for (const struct setting *setting = job_settings; setting->name; setting++) {
        const char *text = text_of(options, setting);
        if (text) {
            *(const char **)field_of(copy, setting) = next;
            next = stpcpy(next, text) + 1;
        }
    }
    return copy;
}

bool settings_know(const char *entry)
{
    size_t length = strcspn(entry, "=");

    for (const struct setting *setting = job_settings; setting->name; setting++)
        if (is_word(entry, length, setting->variable))
            return true;
    return identity_knows(entry) || is_word(entry, length, "GDA_TEST_STRICT") ||
           is_word(entry, length, "GDA_NCCL_ON_FAILURE");
}
