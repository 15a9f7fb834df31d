/* Reads a job file's keys, and checks each value. */
#include "cli/launch/job_file.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ctrl/client/identity.h"
#include "ctrl/client/settings.h"
#include "ctrl/files/text.h"
#include "ctrl/topology/model.h"
#include "dataplane/base/interfaces.h"

/* What Linux lets one argument or variable be, and well within what it lets all of them be. */
#define LONGEST_WORD (128 * 1024 - 1)
#define MOST_WORDS 100000

const char *const launcher_names[] = {"auto", "local", "ssh", "slurm", "mpi", NULL};

static const char *const keys[] = {
    "version",  "name",          "ranks",    "hosts",     "ranks_per_host",
    "launcher", "launcher_args", "topology", "dataplane", "env",
    "command",  "bench",         "address",  "shrink",    "templates",
    "hostfile", "log_dir",       "restarts", NULL,
};

void words_add(struct load *load, struct words *words, const char *word)
{
    /* The NULL is an item too, as load_grow counts. */
    const char **items = words->items ? words->items : load_grow(load, NULL, 0, sizeof *items);

    items = items && word ? load_grow(load, items, words->count + 1, sizeof *items) : NULL;
    if (!items)
        return;
    items[words->count++] = word;
    items[words->count] = NULL;
    words->items = items;
}

void words_add_all(struct load *load, struct words *words, const char *const *more)
{
    for (; more && *more; more++)
        words_add(load, words, *more);
}

void words_format(struct load *load, struct words *words, const char *format, ...)
{
    char *word;
    va_list values;

    va_start(values, format);
    if (vasprintf(&word, format, values) < 0) {
        word = NULL;
        load_fail(load, NOWHERE, "out of memory");
    }
    va_end(values);
    words_add(load, words, load_strdup(load, word));
    free(word);
}

struct position job_file_position(const struct job_file *job, const char *key)
{
    const struct value *value = value_get(job->root, key);

    return value ? value->at : FILE_START;
}

/* A key with nothing after it counts as left out. */
static const struct value *get(const struct value *map, const char *key)
{
    const struct value *value = value_get(map, key);

    return value && value->kind != VALUE_NULL ? value : NULL;
}

/* To a program, `null` and `~` are words like any other. */
static const char *word_of(struct load *load, const struct value *value, const char *what,
                           size_t more)
{
    const char *text = value->kind == VALUE_NULL ? value->text : value_text(load, value, what);

    if (text && strlen(text) + more > LONGEST_WORD)
        load_fail(load, value->at, "%s is longer than the %d bytes that Linux allows", what,
                  LONGEST_WORD);
    return load->failed ? NULL : text;
}

static void read_words(struct job_file *job, const char *key, struct words *words)
{
    const struct value *list = get(job->root, key);
    size_t count;
    const struct value *items = value_items(&job->load, list, key, &count);
    char what[64];

    snprintf(what, sizeof what, "a word of %s", key);
    if (count > MOST_WORDS)
        load_fail(&job->load, list->at, "%s has more than %d words", key, MOST_WORDS);
    if (list && list->kind == VALUE_SCALAR && strpbrk(list->text, " \t\n"))
        load_fail(&job->load, list->at,
                  "%s must be a list of words, as in [./train, --epochs, 3]; no shell splits it",
                  key);
    for (size_t i = 0; i < count && !job->load.failed; i++)
        words_add(&job->load, words, word_of(&job->load, &items[i], what, 0));
}

/* The path that a key gives from the file's folder. Absolute, because it may go to other hosts. */
static const char *read_path(struct job_file *job, const char *key)
{
    struct load *load = &job->load;
    const char *path = value_text(load, get(job->root, key), key);
    const char *slash = strrchr(load->path, '/');
    struct words made = {0};

    if (!path || *path == '/')
        return path;
    char *here = *load->path == '/' ? NULL : getcwd(NULL, 0);
    words_format(load, &made, "%s%s%.*s%s", here ? here : "", here ? "/" : "",
                 slash ? (int)(slash - load->path) + 1 : 0, load->path, path);
    free(here);
    return made.count ? made.items[0] : NULL;
}

static void read_hosts(struct job_file *job)
{
    struct load *load = &job->load;
    size_t count;
    const struct value *items = value_items(load, get(job->root, "hosts"), "hosts", &count);
    const char *hostfile = read_path(job, "hostfile");

    for (size_t i = 0; i < count && !load->failed; i++) {
        const char *list = value_text(load, &items[i], "a host");
        if (list)
            hosts_add_list(load, items[i].at, list, REPEATS_REFUSED, &job->hosts);
    }
    if (hostfile && count)
        load_fail(load, job_file_position(job, "hostfile"), "give hosts or hostfile, not both");
    if (hostfile && !load->failed)
        hosts_add_file(load, job_file_position(job, "hostfile"), hostfile, &job->hosts);
}

static void read_topology(struct job_file *job)
{
    job->topology = read_path(job, "topology");
    if (job->topology)
        words_format(&job->load, &job->env, "GDA_TOPOLOGY=%s", job->topology);
}

void job_set_address(struct job_file *job, struct position at, const char *address)
{
    struct address parsed;

    job->address = address;
    if (address && address_parse("address", address, PORT_OPTIONAL, &parsed) != GDA_OK)
        load_fail(&job->load, at, "%s", gda_last_error());
}

/* A list stands for its items with commas between. */
static const char *setting_text(struct load *load, const struct value *value, const char *name)
{
    char text[4096] = "";

    if (value->kind != VALUE_LIST)
        return word_of(load, value, name, 64);
    for (size_t i = 0; i < value->count && !load->failed; i++) {
        const char *item = value_name(load, &value->items[i], name);
        if (item && strlen(text) + strlen(item) + 2 > sizeof text)
            load_fail(load, value->at, "%s is too long a list", name);
        else if (item)
            text_append(text, sizeof text, "%s%s", i ? "," : "", item);
    }
    return load_copy(load, text, strlen(text));
}

static void check_setting(struct load *load, struct position at, const struct setting *setting,
                          const char *source, const char *text)
{
    gda_job_options options = {0};
    struct topo_filter filter;

    if (setting_parse(setting, source, text, &options) != GDA_OK)
        load_fail(load, at, "%s", gda_last_error());
    const char *wrong = topo_filter_parse(&filter, options.nics);
    if (wrong)
        load_fail(load, at, "the filter '%.80s' %s", text, wrong);
}

static void read_dataplane(struct job_file *job)
{
    struct load *load = &job->load;
    const struct value *map = get(job->root, "dataplane");
    struct words names = {0};

    for (const struct setting *setting = job_settings; setting->name; setting++)
        if (strcmp(setting->name, "topology") != 0)
            words_add(load, &names, setting->name);
    if (load->failed || !value_check_keys(load, map, "dataplane", VALUE_KEYS(names.items)))
        return;
    for (const struct setting *setting = job_settings; setting->name; setting++) {
        const struct value *value = get(map, setting->name);
        const char *text = value ? setting_text(load, value, setting->name) : NULL;
        if (!text)
            continue;
        check_setting(load, value->at, setting, setting->name, text);
        words_format(load, &job->env, "%s=%s", setting->variable, text);
    }
}

static void read_variable(struct job_file *job, const struct value *key, const struct value *value)
{
    struct load *load = &job->load;
    const char *text = word_of(load, value, "a variable's value", strlen(key->text) + 1);

    if (!*key->text || strchr(key->text, '='))
        load_fail(load, key->at, "'%.80s' cannot be a variable's name", key->text);
    if (text)
        words_format(load, &job->env, "%s=%s", key->text, text);
    if (load->failed)
        return;
    if (identity_knows(job->env.items[job->env.count - 1]) ||
        gda_name_matches("RANK,WORLD_SIZE,LOCAL_RANK,LOCAL_WORLD_SIZE", key->text, GDA_MATCH_WHOLE))
        load_fail(load, key->at, "gdactl run sets %s itself; take it out", key->text);
    for (const struct setting *setting = job_settings; setting->name; setting++)
        if (text && *text && strcmp(key->text, setting->variable) == 0)
            check_setting(load, value->at, setting, key->text, text);
}

static void read_env(struct job_file *job)
{
    const struct value *map = get(job->root, "env");

    if (map && (map->kind != VALUE_MAP || map->count / 2 > MOST_WORDS))
        load_fail(&job->load, map->at, "env must be a map of up to %d 'NAME: value' lines",
                  MOST_WORDS);
    for (size_t i = 0; map && !job->load.failed && i < map->count; i += 2)
        read_variable(job, &map->items[i], &map->items[i + 1]);
}

static void read_name(struct job_file *job)
{
    const char *base = basename(job->load.path), *dot = strrchr(base, '.');

    job->name = value_name(&job->load, get(job->root, "name"), "name");
    if (!job->name)
        job->name =
            load_copy(&job->load, base, dot && dot > base ? (size_t)(dot - base) : strlen(base));
}

static void read_work(struct job_file *job)
{
    const struct value *bench = get(job->root, "bench");

    read_words(job, "command", &job->command);
    if (bench && job->command.count)
        load_fail(&job->load, bench->at, "a job has a command or a bench section, not both");
    if (!bench && !(job->command.count && *job->command.items[0]))
        load_fail(&job->load, job_file_position(job, "command"),
                  "a job needs a command, as in 'command: [./train]', or a bench section");
}

bool job_file_recognize(const struct load *file, struct job_file *job)
{
    static const char *const telling[] = {"ranks", "command", "bench", "launcher", "dataplane"};

    /* A large topology is not parsed twice unless it has one of the words. */
    for (size_t i = 0; i < sizeof telling / sizeof *telling; i++) {
        if (!job->load.path && strstr(file->text, telling[i]) &&
            load_bytes(&job->load, file->path, file->text, file->size))
            job->root = value_parse(&job->load);
        if (value_get(job->root, telling[i]))
            return true;
    }
    return false;
}

bool job_file_read(struct job_file *job)
{
    struct load *load = &job->load;

    if (!job->root && !load->failed)
        job->root = value_parse(load);
    const struct value *root = job->root;
    if (!root || !value_check_version(load, root, JOB_FILE_VERSION) ||
        !value_check_keys(load, root, "a job", VALUE_KEYS(keys)))
        return false;
    if (!value_get(root, "ranks"))
        return load_fail(load, root->at, "a job needs a number of ranks, as in 'ranks: 8'");
    job->ranks = value_int(load, value_get(root, "ranks"), "ranks", 1, GDA_MAX_RANKS, 1);
    job->ranks_per_host =
        value_int(load, get(root, "ranks_per_host"), "ranks_per_host", 1, GDA_MAX_RANKS, 0);
    job->launcher = value_choice(load, get(root, "launcher"), "launcher", launcher_names);
    job->restarts = value_int(load, get(root, "restarts"), "restarts", 0, LIMIT_RESTARTS, 0);
    job->shrink = value_bool(load, get(root, "shrink"), "shrink", false) || job->restarts;
    job_set_address(job, job_file_position(job, "address"),
                    value_name(load, get(root, "address"), "address"));
    job->log_dir = read_path(job, "log_dir");
    read_name(job);
    read_hosts(job);
    read_words(job, "launcher_args", &job->launcher_args);
    read_topology(job);
    read_dataplane(job);
    read_env(job);
    read_work(job);
    return !load->failed;
}
