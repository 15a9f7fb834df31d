/* Opens and closes the results' files, and writes what all of one format have in common. */
#include "cli/bench/files.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#include "ctrl/files/text.h"

/* A pipe, a device or an open descriptor, which is there to be written to. */
static bool is_stream(const char *path)
{
    struct stat file;

    if (stat(path, &file) != 0 || S_ISDIR(file.st_mode))
        return false;
    return !S_ISREG(file.st_mode) || text_starts(path, "/dev/std") ||
           text_starts(path, "/dev/fd/") || text_starts(path, "/proc/self/fd/");
}

gda_status bench_file_open(struct bench_file *made, const char *path)
{
    if (!path)
        return GDA_OK;
    const char *name = basename(path), *dot = strrchr(name, '.');
    size_t stem = dot && dot != name ? (size_t)(dot - path) : strlen(path);

    errno = *name ? ENAMETOOLONG : EISDIR;
    if (!*name || strlen(path) + 16 > sizeof made->path)
        return gda_fail_errno("cannot write '%s'", path);
    snprintf(made->path, sizeof made->path, "%s", path);
    made->created = !is_stream(path);
    for (unsigned number = 1;; number++) {
        made->file = fopen(made->path, made->created ? "wxe" : "ae");
        if (made->file)
            return GDA_OK;
        if (errno != EEXIST)
            return gda_fail_errno("cannot write '%s'", made->path);
        snprintf(made->path, sizeof made->path, "%.*s.%u%s", (int)stem, path, number, path + stem);
    }
}

gda_status bench_file_close(struct bench_file *made, gda_status status)
{
    bool whole = !ferror(made->file);

    whole &= fclose(made->file) == 0;
    made->file = NULL;
    return whole ? status : gda_fail_errno("cannot write '%s'", made->path);
}

gda_status bench_file_close_json(struct bench_file *made, const json_t *document, gda_status status)
{
    if (!bench_write_json(made->file, document))
        status = gda_fail_errno("cannot write '%s'", made->path);
    return bench_file_close(made, status);
}

void bench_file_discard(struct bench_file *made)
{
    if (!made->file)
        return;
    fclose(made->file);
    made->file = NULL;
    if (made->created)
        remove(made->path);
}

bool bench_write_json(FILE *file, const json_t *document)
{
    return document && json_dumpf(document, file, JSON_INDENT(2) | JSON_REAL_PRECISION(7)) == 0 &&
           fputc('\n', file) != EOF;
}

void bench_svg_begin(FILE *file, int width, int height)
{
    fprintf(file,
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%d\" "
            "viewBox=\"0 0 %d %d\" font-family=\"sans-serif\" font-size=\"13\" fill=\"#222\">\n"
            "<rect width=\"100%%\" height=\"100%%\" fill=\"#fff\"/>\n",
            width, height, width, height);
}

void bench_svg_text(FILE *file, const char *text)
{
    for (; *text; text++) {
        if (*text == '<' || *text == '>' || *text == '&')
            fprintf(file, "&#%d;", *text);
        else
            fputc(*text < ' ' || *text > '~' ? '?' : *text, file);
    }
}
