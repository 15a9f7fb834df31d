/* Reads a file into memory as UTF-8 with plain line ends, and records the first error. */
#include "ctrl/files/load.h"

#include <errno.h>
#include <iconv.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ctrl/files/text.h"

static const size_t max_bytes = (size_t)LIMIT_FILE_MIB << 20;

bool load_fail(struct load *load, struct position at, const char *format, ...)
{
    char cause[sizeof(load->error) + 1];
    va_list values;

    if (load->failed)
        return false;
    load->failed = true;
    va_start(values, format);
    vsnprintf(cause, sizeof(cause), format, values);
    va_end(values);
    if (load->path && at.line)
        text_append(load->error, sizeof(load->error), "%s:%u:%u: ", load->path, at.line, at.column);
    else if (load->path)
        text_append(load->error, sizeof(load->error), "%s: ", load->path);
    text_append(load->error, sizeof(load->error), "%s", cause);
    return false;
}

struct position load_position(const struct load *load, size_t offset)
{
    struct position at = FILE_START;

    for (size_t i = 0; i < offset && i < load->size; i++) {
        if (load->text[i] == '\n')
            at = (struct position){at.line + 1, 1};
        else if ((load->text[i] & 0xc0) != 0x80)
            at.column++;
    }
    return at;
}

static void *checked(struct load *load, void *memory)
{
    if (!memory)
        load_fail(load, NOWHERE, "out of memory");
    return memory;
}

void *load_alloc(struct load *load, size_t size)
{
    return checked(load, arena_alloc(&load->arena, size));
}

char *load_copy(struct load *load, const char *text, size_t length)
{
    char *copy = load_alloc(load, length + 1);

    return copy ? memcpy(copy, text, length) : NULL;
}

char *load_strdup(struct load *load, const char *text)
{
    return text ? load_copy(load, text, strlen(text)) : NULL;
}

void **load_slot(struct load *load, struct lookup *lookup, const char *name)
{
    return checked(load, lookup_slot(lookup, &load->arena, name));
}

void *load_grow(struct load *load, void *items, size_t count, size_t item_size)
{
    if (count & (count - 1)) /* It is full only at a power of two. */
        return items;
    void *larger = load_alloc(load, (count ? 2 * count : 1) * item_size);
    return larger && count ? memcpy(larger, items, count * item_size) : larger;
}

/* Every format begins with a BOM or with ASCII, so zero bytes identify UTF-16 and UTF-32.
 * Returns NULL for UTF-8. */
static const char *guess_encoding(const char *text, size_t size)
{
    if (size >= 4 && !text[2] && !text[3])
        return "UTF-32LE";
    if (size >= 4 && !text[0] && !text[1])
        return "UTF-32BE";
    if (size >= 2 && (!text[1] || memcmp(text, "\xff\xfe", 2) == 0))
        return "UTF-16LE";
    if (size >= 2 && (!text[0] || memcmp(text, "\xfe\xff", 2) == 0))
        return "UTF-16BE";
    return text_is_utf8(text, size) ? NULL : "WINDOWS-1252";
}

static bool too_large(struct load *load)
{
    return load_fail(load, FILE_START,
                     "the file is larger than the limit of %d MiB; describe identical hosts once, "
                     "with a range such as node[01-64]",
                     LIMIT_FILE_MIB);
}

static bool convert(struct load *load, const char *encoding)
{
    size_t left = load->size, room = 3 * left < max_bytes ? 3 * left : max_bytes;
    iconv_t converter = iconv_open("UTF-8", encoding);

    if ((intptr_t)converter == -1)
        return load_fail(load, FILE_START, "cannot read %s here; save the file as UTF-8", encoding);
    char *utf8 = checked(load, malloc(room + 1)), *from = load->text, *to = utf8;
    int error = utf8 && iconv(converter, &from, &left, &to, &room) == (size_t)-1 ? errno : 0;
    iconv_close(converter);
    if (!utf8)
        return false;
    free(load->text);
    load->text = utf8;
    load->size = (size_t)(to - utf8);
    if (error == E2BIG)
        return too_large(load);
    return !error || load_fail(load, load_position(load, load->size),
                               "this is not text, or it is cut short; save the file as UTF-8");
}

/* Blanks the ``` lines around text that was copied from Markdown. Lines keep their numbers. */
static void blank_code_fences(char *text, size_t size)
{
    char *first = text + strspn(text, " \n"), *last = text + size;

    while (last > first && (last[-1] == ' ' || last[-1] == '\n'))
        last--;
    size_t length = strcspn(first, " \t\n");
    if (text_starts(first, "```") && first[length] == '\n' && last - 4 >= first + length &&
        text_starts(last - 4, "\n```")) {
        memset(first, ' ', length);
        memset(last - 3, ' ', 3);
    }
}

/* Brings load->text, which has a byte to spare at its end, to the form that load.h promises. */
static bool decode(struct load *load)
{
    static const char bom[] = "\xef\xbb\xbf";

    if (load->size > max_bytes)
        return too_large(load);
    const char *encoding = guess_encoding(load->text, load->size);
    if (encoding && !convert(load, encoding))
        return false;

    char *text = load->text;
    size_t from = 0, to = 0, size = load->size;
    text[size] = '\0';
    while (text_starts(text + from, bom))
        from += strlen(bom);
    while (from < size && text[from]) {
        size_t run = strcspn(text + from, "\r");
        memmove(text + to, text + from, run);
        from += run;
        to += run;
        if (text[from] == '\r' && text[++from] != '\n')
            text[to++] = '\n';
    }
    text[to] = '\0';
    load->size = to;
    blank_code_fences(text, to);
    return from == size || load_fail(load, load_position(load, to),
                                     "this is not a text file: it holds a zero byte");
}

bool load_bytes(struct load *load, const char *path, const void *bytes, size_t size)
{
    load->path = load_strdup(load, path);
    load->text = checked(load, malloc(size + 1));
    if (!load->text)
        return false;
    memcpy(load->text, bytes, size);
    load->size = size;
    return decode(load);
}

/* Pipes have no size to ask for, so this reads until the end or until the limit is passed. */
static bool read_all(struct load *load, FILE *file)
{
    for (size_t room = 1 << 16;; room = 2 * room < max_bytes ? 2 * room : max_bytes + 1) {
        char *larger = checked(load, realloc(load->text, room + 1));
        if (!larger)
            return false;
        load->text = larger;
        load->size += fread(larger + load->size, 1, room - load->size, file);
        if (ferror(file))
            return load_fail(load, NOWHERE, "cannot read it: %s", strerror(errno));
        if (feof(file) || load->size > max_bytes)
            return true;
    }
}

bool load_file(struct load *load, const char *path)
{
    if (strcmp(path, "-") == 0) {
        load->path = "<stdin>";
        return read_all(load, stdin) && decode(load);
    }
    load->path = load_strdup(load, path);
    FILE *file = fopen(path, "rbe");
    if (!file)
        return load_fail(load, NOWHERE, "cannot open it: %s", strerror(errno));
    bool whole = read_all(load, file);
    fclose(file);
    return whole && decode(load);
}

void load_free(struct load *load)
{
    free(load->text);
    arena_free(&load->arena);
    load->text = NULL;
}
