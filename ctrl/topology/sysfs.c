/* Reads files, numbers and folders of /sys and /proc. */
#include "ctrl/topology/sysfs.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ctrl/files/text.h"

/* Declares `whole`: the root and the formatted path, or "" if that is too long. */
#define JOIN(root, path)                                                                           \
    char whole[PATH_MAX];                                                                          \
    va_list values;                                                                                \
    va_start(values, path);                                                                        \
    join(whole, root, path, values);                                                               \
    va_end(values)

__attribute__((format(printf, 3, 0))) static void join(char *whole, const char *root,
                                                       const char *path, va_list values)
{
    int used = snprintf(whole, PATH_MAX, "%s", root);

    if (used >= PATH_MAX ||
        vsnprintf(whole + used, PATH_MAX - used, path, values) >= PATH_MAX - used)
        *whole = '\0';
}

static bool read_bytes(const char *path, struct sysfs_text *out)
{
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    ssize_t got = file < 0 ? -1 : 1;

    for (out->size = 0; got > 0; out->size += got > 0 ? (size_t)got : 0)
        got = read(file, out->text + out->size, sizeof(out->text) - 1 - out->size);
    out->text[out->size] = '\0';
    if (file >= 0)
        close(file);
    return got == 0;
}

static const char *read_text(const char *path, struct sysfs_text *out)
{
    size_t size = read_bytes(path, out) ? strlen(out->text) : 0;

    while (size > 0 && strchr(" \t\r\n", out->text[size - 1]))
        size--;
    out->text[size] = '\0';
    text_repair(out->text);
    return out->text;
}

bool sysfs_bytes(const char *root, struct sysfs_text *out, const char *path, ...)
{
    JOIN(root, path);
    return read_bytes(whole, out);
}

const char *sysfs_read(const char *root, struct sysfs_text *out, const char *path, ...)
{
    JOIN(root, path);
    return read_text(whole, out);
}

int sysfs_number(const char *root, const char *path, ...)
{
    struct sysfs_text file;
    uint64_t number = 0;

    JOIN(root, path);
    const char *text = read_text(whole, &file);
    bool hex = text_starts(text, "0x");
    text += hex ? 2 : 0;
    return text_number(&text, hex ? 16 : 10, INT_MAX, &number) ? (int)number : -1;
}

int sysfs_thousandths(const char *root, const char *path, ...)
{
    struct sysfs_text file;
    int number = 0;

    JOIN(root, path);
    const char *text = read_text(whole, &file);
    return text_thousandths(&text, &number) ? number : 0;
}

bool sysfs_exists(const char *root, const char *path, ...)
{
    JOIN(root, path);
    return access(whole, F_OK) == 0;
}

const char *sysfs_resolve(const char *root, char out[static PATH_MAX], const char *path, ...)
{
    JOIN(root, path);
    if (!realpath(whole, out))
        *out = '\0';
    return out;
}

/* Names go into JSON and YAML, which hold only UTF-8. */
static int is_listed(const struct dirent *entry)
{
    return entry->d_name[0] != '.' && text_is_utf8(entry->d_name, strlen(entry->d_name));
}

struct sysfs_list sysfs_list(const char *root, const char *path, ...)
{
    struct sysfs_list list = {0};

    JOIN(root, path);
    list.count = scandir(whole, &list.entries, is_listed, versionsort);
    return list.count < 0 ? (struct sysfs_list){0} : list;
}

const char *sysfs_next(struct sysfs_list *list)
{
    if (list->next > 0)
        free(list->entries[list->next - 1]);
    if (list->next < list->count)
        return list->entries[list->next++]->d_name;
    free(list->entries);
    *list = (struct sysfs_list){0};
    return NULL;
}

const char *sysfs_field(const char *text, const char *name)
{
    for (const char *line = text; *line; line += *line == '\n') {
        const char *after = text_starts(line, name) ? line + strlen(name) : "";
        if (*after && strchr(": \t", *after))
            return after + strspn(after, ": \t");
        line = strchrnul(line, '\n');
    }
    return NULL;
}
