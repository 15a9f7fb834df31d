/* The table of settings, and how each type of value is parsed. */
#include "ctrl/client/settings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ctrl/client/identity.h"
#include "ctrl/client/numbers.h"
#include "dataplane/base/error.h"

static gda_status parse_memory(const char *source, const char *text, gda_job_options *options)
{
    if (strcmp(text, "host") == 0)
        options->memory = GDA_MEMORY_HOST;
    else if (strcmp(text, "gpu") == 0)
        options->memory = GDA_MEMORY_GPU;
    else
        return gda_fail(GDA_ERR_INVALID, "%s: '%s' is neither host nor gpu", source, text);
    return GDA_OK;
}

static bool is_word(const char *text, size_t length, const char *word)
{
    return strlen(word) == length && strncmp(text, word, length) == 0;
}

static gda_status parse_paths(const char *source, const char *text, gda_job_options *options)
{
    unsigned paths = 0;

    if (strcmp(text, "auto") == 0) {
        options->paths = GDA_PATH_MAPPED | GDA_PATH_DIRECT | GDA_PATH_VERBS | GDA_PATH_TCP;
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
    options->paths = paths;
    return GDA_OK;
}

static gda_status parse_within(const char *source, const char *text, unsigned min, unsigned max,
                               unsigned *field)
{
    uint64_t value;

    GDA_TRY(parse_count(source, text, min, max, &value));
    *field = (unsigned)value;
    return GDA_OK;
}

static gda_status parse_channels(const char *source, const char *text, gda_job_options *options)
{
    return parse_within(source, text, 1, GDA_MAX_CHANNELS, &options->channels);
}

static gda_status parse_blocks(const char *source, const char *text, gda_job_options *options)
{
    return parse_within(source, text, 1, GDA_BARRIERS, &options->blocks);
}

static gda_status parse_timeout(const char *source, const char *text, gda_job_options *options)
{
    return parse_duration(source, text, &options->timeout);
}

static gda_status parse_liveness(const char *source, const char *text, gda_job_options *options)
{
    GDA_TRY(parse_duration(source, text, &options->liveness));
    if (options->liveness < SHORTEST_LIVENESS)
        return gda_fail(GDA_ERR_INVALID, "%s: '%s' is too short; the least is 500ms", source, text);
    return GDA_OK;
}

static gda_status parse_nics(const char *source, const char *text, gda_job_options *options)
{
    (void)source;
    options->nics = text;
    return GDA_OK;
}

static gda_status parse_topology(const char *source, const char *text, gda_job_options *options)
{
    (void)source;
    options->topology = text;
    return GDA_OK;
}

static gda_status parse_team_size(const char *source, const char *text, gda_job_options *options)
{
    return parse_within(source, text, 1, GDA_MAX_TEAM, &options->team_size);
}

static gda_status parse_interface(const char *source, const char *text, gda_job_options *options)
{
    (void)source;
    options->interface = text;
    return GDA_OK;
}

static gda_status parse_ports(const char *source, const char *text, gda_job_options *options)
{
    size_t length = strcspn(text, "-");
    char first[16];

    if (!length || length >= sizeof first)
        return gda_fail(GDA_ERR_INVALID, "%s: '%s' is not a port, or a range like 40000-40099",
                        source, text);
    snprintf(first, sizeof first, "%.*s", (int)length, text);
    GDA_TRY(parse_within(source, first, 1, UINT16_MAX, &options->first_port));
    return parse_within(source, text[length] ? text + length + 1 : text, options->first_port,
                        UINT16_MAX, &options->last_port);
}

static gda_status parse_gid(const char *source, const char *text, gda_job_options *options)
{
    (void)source;
    options->gid = text;
    return GDA_OK;
}

static gda_status parse_class(const char *source, const char *text, gda_job_options *options)
{
    return parse_within(source, text, 0, 255, &options->traffic_class);
}

static gda_status parse_level(const char *source, const char *text, gda_job_options *options)
{
    return parse_within(source, text, 0, 15, &options->service_level);
}

static gda_status parse_doorbell(const char *source, const char *text, gda_job_options *options)
{
    if (strcmp(text, "kernel") == 0)
        options->doorbell = GDA_DOORBELL_KERNEL;
    else if (strcmp(text, "engine") == 0)
        options->doorbell = GDA_DOORBELL_ENGINE;
    else
        return gda_fail(GDA_ERR_INVALID, "%s: '%s' is neither kernel nor engine", source, text);
    return GDA_OK;
}

const struct setting job_settings[] = {
    {"memory", "GDA_MEMORY", parse_memory},
    {"path", "GDA_PATH", parse_paths},
    {"channels", "GDA_CHANNELS", parse_channels},
    {"blocks", "GDA_BLOCKS", parse_blocks},
    {"timeout", "GDA_TIMEOUT", parse_timeout},
    {"nics", "GDA_NICS", parse_nics},
    {"topology", "GDA_TOPOLOGY", parse_topology},
    {"liveness", "GDA_LIVENESS", parse_liveness},
    {"team-size", "GDA_TEAM_SIZE", parse_team_size},
    {"interface", "GDA_INTERFACE", parse_interface},
    {"ports", "GDA_PORTS", parse_ports},
    {"gid", "GDA_GID", parse_gid},
    {"traffic-class", "GDA_TRAFFIC_CLASS", parse_class},
    {"service-level", "GDA_SERVICE_LEVEL", parse_level},
    {"doorbell", "GDA_DOORBELL", parse_doorbell},
    {NULL, NULL, NULL},
};

/* An empty variable counts as unset. */
static const char *variable(const char *name)
{
    const char *text = getenv(name);
    return text && *text ? text : NULL;
}

gda_status settings_from_environment(gda_job_options *options)
{
    gda_job_options found = {0};

    for (const struct setting *setting = job_settings; setting->name; setting++) {
        const char *text = variable(setting->variable);
        if (text)
            GDA_TRY(setting->parse(setting->variable, text, &found));
    }
#define FALL_BACK(field) options->field = options->field ? options->field : found.field
    FALL_BACK(memory);
    FALL_BACK(paths);
    FALL_BACK(channels);
    FALL_BACK(blocks);
    FALL_BACK(timeout);
    FALL_BACK(liveness);
    FALL_BACK(nics);
    FALL_BACK(topology);
    FALL_BACK(team_size);
    FALL_BACK(interface);
    FALL_BACK(first_port);
    FALL_BACK(last_port);
    FALL_BACK(gid);
    FALL_BACK(traffic_class);
    FALL_BACK(service_level);
    FALL_BACK(doorbell);
    return GDA_OK;
}

bool settings_know(const char *entry)
{
    size_t length = strcspn(entry, "=");

    for (const struct setting *setting = job_settings; setting->name; setting++)
        if (is_word(entry, length, setting->variable))
            return true;
    return identity_knows(entry) || is_word(entry, length, "GDA_TEST_STRICT");
}
