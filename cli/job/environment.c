/* Adds a job's variables to the agent's environment. */
#include "cli/job/environment.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ctrl/files/load.h"

/* The environment points into this until the process exits. */
static struct load memory;

struct variables {
    char **entries;
    size_t count;
    struct lookup places; /* in entries, by name */
};

static void put(struct variables *variables, char *entry)
{
    const char *name = entry ? load_copy(&memory, entry, strcspn(entry, "=")) : NULL;
    void **place = name ? load_slot(&memory, &variables->places, name) : NULL;

    if (!place)
        return;
    if (!*place)
        *place = &variables->entries[variables->count++];
    *(char **)*place = entry;
}

/* setenv would search all variables for each, which takes longer than an agent may be silent. */
bool environment_add(const char *entries, const char *end)
{
    size_t most = 1;

    for (char **entry = environ; *entry; entry++)
        most++;
    for (const char *entry = entries; entry < end; entry += strlen(entry) + 1)
        most++;
    struct variables variables = {.entries = load_alloc(&memory, most * sizeof(char *))};
    if (!variables.entries)
        return false;
    for (char **entry = environ; *entry; entry++)
        put(&variables, *entry);
    for (const char *entry = entries; entry < end; entry += strlen(entry) + 1)
        put(&variables, load_strdup(&memory, entry));
    if (!memory.failed)
        environ = variables.entries;
    return !memory.failed;
}

static bool has_folder(const char *list, const char *folder, size_t length)
{
    for (size_t each; *list; list += each + (list[each] == ':')) {
        each = strcspn(list, ":");
        if (each == length && strncmp(list, folder, length) == 0)
            return true;
    }
    return false;
}

bool environment_add_libraries(const char *folders)
{
    const char *own = getenv("LD_LIBRARY_PATH");
    char *list = load_alloc(&memory, (own ? strlen(own) : 0) + strlen(folders) + 2);

    if (!list)
        return false;
    char *end = stpcpy(list, own ? own : "");
    for (size_t length; *folders; folders += length + (folders[length] == ':')) {
        length = strcspn(folders, ":");
        if (length && !has_folder(list, folders, length))
            end = mempcpy(stpcpy(end, *list ? ":" : ""), folders, length);
    }
    return !*list || setenv("LD_LIBRARY_PATH", list, 1) == 0;
}
