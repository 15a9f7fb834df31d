/* Prints errors, lines and JSON documents, with users' text escaped or repaired. */
#include "cli/common/print.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "ctrl/files/text.h"

int cli_print_text(FILE *out, const char *text)
{
    int columns = 0;

    for (size_t left = strlen(text); left > 0;) {
        uint32_t code = 0;
        size_t length = text_decode(text, left, &code);
        char escape[16];

        if (length > 0 && text_is_printable(code)) {
            if (out)
                fwrite(text, 1, length, out);
            columns++;
        } else {
            columns += length > 1 ? snprintf(escape, sizeof(escape), "\\u%04x", code)
                                  : snprintf(escape, sizeof(escape), "\\x%02x", *text & 0xff);
            if (out)
                fputs(escape, out);
        }
        length = length ? length : 1;
        text += length;
        left -= length;
    }
    return columns;
}

int cli_print_prefixed(FILE *out, int status, const char *prefix, const char *format, ...)
{
    char *text = NULL, *line = NULL;
    size_t size = 0;
    va_list values;

    va_start(values, format);
    if (vasprintf(&text, format, values) < 0)
        text = NULL;
    va_end(values);
    /* One write a line, so that the messages of several ranks do not mix on stderr. */
    FILE *whole = open_memstream(&line, &size);
    FILE *to = whole ? whole : out;
    fputs(prefix, to);
    cli_print_text(to, text ? text : "out of memory");
    fputc('\n', to);
    if (whole && fclose(whole) == 0)
        fwrite(line, 1, size, out);
    free(line);
    free(text);
    return status;
}

struct cli_text cli_paths_text(unsigned paths)
{
    struct cli_text text = {""};

    for (unsigned path = 1; gda_path_name(path); path *= 2)
        if (paths & path)
            text_append(text.chars, sizeof text.chars, "%s%s", *text.chars ? "," : "",
                        gda_path_name(path));
    return text;
}

const char *const cli_table_or_json[] = {"table", "json", NULL};

json_t *cli_json_text(const char *text)
{
    char *copy = text ? strdup(text) : NULL;

    if (!copy)
        return text ? NULL : json_null();
    text_repair(copy);
    json_t *string = json_string(copy);
    free(copy);
    return string;
}

json_t *cli_json_list(const char *text)
{
    json_t *list = json_array();

    for (char *rest = strdupa(text), *item; (item = strsep(&rest, ","));)
        if (*item)
            json_array_append_new(list, cli_json_text(item));
    return list;
}

int cli_print_json(json_t *document, int status)
{
    if (!document)
        return cli_error(CLI_FAILED, "out of memory");
    json_dumpf(document, stdout, CLI_JSON_FLAGS);
    putchar('\n');
    json_decref(document);
    return status;
}
