/* JSON documents on stdout. */
#ifndef CLI_COMMON_JSON_H
#define CLI_COMMON_JSON_H

#include <jansson.h>

/* ASCII alone, so that no name can act on a terminal. */
#define CLI_JSON_FLAGS (JSON_INDENT(2) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(10))

/* --format, for a command that has only a table and JSON. */
extern const char *const cli_table_or_json[];
/* clang-format off */
#define CLI_FORMAT_OPTION {.name = "format", .value = "FORMAT", .choices = cli_table_or_json, \
    .help = "What to print (default: table)"}
/* clang-format on */

/* A string, with what is not UTF-8 replaced by ?; null for NULL. */
json_t *cli_json_text(const char *text);

/* An array of the items that have commas between them. */
json_t *cli_json_list(const char *text);

/* Prints and releases the document, and returns the status. NULL is taken for a lack of memory. */
int cli_print_json(json_t *document, int status);

#endif
