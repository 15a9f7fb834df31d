/* Reads NCCL's variables: from the environment, then the user's nccl.conf, then the site's. */
#include <ctype.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "contrib/nccl/settings.h"
#include "ctrl/files/load.h"
#include "ctrl/files/text.h"

#define NAME_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_"
#define BLANKS " \t"

struct conf_entry {
    const char *name, *value;
    struct conf_entry *next;
};

/* Read once, and kept. The log cannot take a problem yet, as its own settings may be in here. */
static struct load files[2];
static struct conf_entry *entries, **last_entry = &entries;

/* Takes off quotes, or else a comment and the blanks before it. */
static char *clean_value(char *value)
{
    char *end = *value == '"' || *value == '\'' ? strchr(value + 1, *value) : NULL;

    if (end) {
        *end = '\0';
        return value + 1;
    }
    for (end = value; *end && !(*end == '#' && isblank((unsigned char)end[-1]));)
        end++;
    while (end > value && isblank((unsigned char)end[-1]))
        end--;
    *end = '\0';
    return value;
}

/* Also takes a line as a shell would, since such files are often sourced too. */
static void read_line(struct load *file, char *line, uint32_t number)
{
    char *name = line + strspn(line, BLANKS);

    if (!*name || *name == '#')
        return;
    if (text_starts(name, "export "))
        name += strlen("export") + strspn(name + strlen("export"), BLANKS);
    char *end = name + strspn(name, NAME_CHARACTERS), *equals = end + strspn(end, BLANKS);
    if (end == name || *equals != '=') {
        load_fail(file, (struct position){number, 1},
                  "this line is not NAME=value, and is ignored");
        return;
    }
    struct conf_entry *entry = load_alloc(file, sizeof *entry);
    if (!entry)
        return;
    *end = '\0';
    *entry = (struct conf_entry){name, clean_value(equals + 1 + strspn(equals + 1, BLANKS)), NULL};
    *last_entry = entry;
    last_entry = &entry->next;
}

static void read_file(struct load *file, const char *path)
{
    uint32_t number = 0;

    for (char *rest = load_file(file, path) ? file->text : NULL; rest;)
        read_line(file, strsep(&rest, "\n"), ++number);
}

static void read_files(void)
{
    const char *named = getenv("NCCL_CONF_FILE"), *home = getenv("HOME");
    char path[PATH_MAX];

    snprintf(path, sizeof path, "%s/.nccl.conf", home ? home : "");
    if (named && *named)
        read_file(&files[0], named);
    else if (home && access(path, F_OK) == 0)
        read_file(&files[0], path);
    if (access("/etc/nccl.conf", F_OK) == 0)
        read_file(&files[1], "/etc/nccl.conf");
}

static const struct conf_entry *first_entry(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, read_files);
    return entries;
}

/* As in NCCL, the first line for a name wins, and an empty variable hides the files' value. */
const char *conf_value(const char *name)
{
    const char *value = getenv(name);

    for (const struct conf_entry *entry = first_entry(); entry && !value; entry = entry->next)
        if (strcmp(entry->name, name) == 0)
            value = entry->value;
    return value && *value ? value : NULL;
}

void conf_visit(void (*visit)(const char *name))
{
    char name[128];

    for (char **entry = environ; *entry; entry++) {
        snprintf(name, sizeof name, "%.*s", (int)strcspn(*entry, "="), *entry);
        if ((text_starts(name, "NCCL_") || text_starts(name, "RCCL_")) && conf_value(name))
            visit(name);
    }
    for (const struct conf_entry *entry = first_entry(); entry; entry = entry->next)
        if (conf_value(entry->name) == entry->value)
            visit(entry->name);
    for (size_t i = 0; i < sizeof files / sizeof *files; i++)
        if (files[i].failed)
            report_once("%s", files[i].error);
}
