/* Messages and JSON documents, with users' text made safe for a terminal. */
#pragma once

#include <jansson.h>
#include <stdio.h>

#include "cli/common/command.h"

/* Writes the text with control characters and invalid UTF-8 spelt out, as in \x1b. Returns the
 * columns that it takes. With a NULL stream it only measures. */
int cli_print_text(FILE *out, const char *text);

/* Formats a line, writes it in the same way between the prefix and a newline, and returns the
 * status. */
__attribute__((format(printf, 4, 5))) int
cli_print_prefixed(FILE *out, int status, const char *prefix, const char *format, ...);
#define cli_print_line(out, ...) cli_print_prefixed(out, CLI_OK, "", __VA_ARGS__)
#define cli_warn(...) cli_print_prefixed(stderr, CLI_OK, "gdactl: warning: ", __VA_ARGS__)
#define cli_error(status, ...) cli_print_prefixed(stderr, status, "gdactl: ", __VA_ARGS__)

/* Short text that a function can return. */
struct cli_text {
    char chars[64];
};

/* The names of a set of paths, with commas between them. */
struct cli_text cli_paths_text(unsigned paths);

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
