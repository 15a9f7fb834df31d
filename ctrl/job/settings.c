#include "ctrl/job/settings.h"

#include <stdlib.h>
#include <string.h>

#include "ctrl/job/numbers.h"
#include "dataplane/os/os.h"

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

static gda_status parse_up_to(const char *source, const char *text, unsigned max, unsigned *field)
{
    uint64_t value;

    GDA_TRY(parse_count(source, text, 1, max, &value));
    *field = (unsigned)value;
    return GDA_OK;
}

static gda_status parse_channels(const char *source, const char *text, gda_job_options *options)
{
    return parse_up_to(source, text, GDA_MAX_CHANNELS, &options->channels);
}

static gda_status parse_blocks(const char *source, const char *text, gda_job_options *options)
{
    return parse_up_to(source, text, GDA_BARRIERS, &options->blocks);
}

static gda_status parse_timeout(const char *source, const char *text, gda_job_options *options)
{
    return parse_duration(source, text, &options->timeout);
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

const struct setting job_settings[] = {
    {"memory", "GDA_MEMORY", parse_memory},       {"path", "GDA_PATH", parse_paths},
    {"channels", "GDA_CHANNELS", parse_channels}, {"blocks", "GDA_BLOCKS", parse_blocks},
    {"timeout", "GDA_TIMEOUT", parse_timeout},    {"nics", "GDA_NICS", parse_nics},
    {"topology", "GDA_TOPOLOGY", parse_topology}, {NULL, NULL, NULL},
};

enum {
    RANK,
    SIZE,
    ADDRESS,
    LOCAL_RANK,
    IDENTITY,
};

static const char *const identity[IDENTITY] = {"GDA_RANK", "GDA_SIZE", "GDA_ADDRESS",
                                               "GDA_LOCAL_RANK"};

/* An empty variable counts as unset. */
static const char *variable(const char *name)
{
    const char *text = getenv(name);
    return text && *text ? text : NULL;
}

static gda_status read_identity(gda_job_options *options)
{
    const char *texts[IDENTITY], *given = NULL;
    uint64_t size, rank, local_rank;

    for (int i = IDENTITY - 1; i >= 0; i--) {
        texts[i] = variable(identity[i]);
        given = texts[i] ? identity[i] : given;
    }
    if (!given)
        return GDA_OK;
    bool lacks_address = !texts[ADDRESS] && !(texts[SIZE] && strcmp(texts[SIZE], "1") == 0);
    if (!texts[RANK] || !texts[SIZE] || lacks_address)
        return gda_fail(GDA_ERR_INVALID, "%s is set, but a rank also needs%s%s%s", given,
                        texts[RANK] ? "" : " GDA_RANK", texts[SIZE] ? "" : " GDA_SIZE",
                        lacks_address ? " GDA_ADDRESS" : "");
    GDA_TRY(parse_count(identity[SIZE], texts[SIZE], 1, GDA_MAX_RANKS, &size));
    GDA_TRY(parse_count(identity[RANK], texts[RANK], 0, size - 1, &rank));
    local_rank = rank;
    if (texts[LOCAL_RANK])
        GDA_TRY(parse_count(identity[LOCAL_RANK], texts[LOCAL_RANK], 0, size - 1, &local_rank));
    options->size = (int)size;
    options->rank = (int)rank;
    options->local_rank = (int)local_rank;
    options->address = texts[ADDRESS];
    return GDA_OK;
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
    FALL_BACK(nics);
    FALL_BACK(topology);
    return options->size ? GDA_OK : read_identity(options);
}

bool settings_know(const char *entry)
{
    size_t length = strcspn(entry, "=");

    for (const struct setting *setting = job_settings; setting->name; setting++)
        if (is_word(entry, length, setting->variable))
            return true;
    for (int i = 0; i < IDENTITY; i++)
        if (is_word(entry, length, identity[i]))
            return true;
    return is_word(entry, length, "GDA_TEST_STRICT");
}
