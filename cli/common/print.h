/* Messages and JSON documents, with users' text made safe for a terminal. */
#pragma once

#include <jansson.h>
#include <stdio.h>

#include "cli/common/command.h"

/* Writes "gdactl: MESSAGE" to stderr, escaped as cli_print_text does, and returns the status. */
__attribute__((format(printf, 2, 3))) int cli_error(int status, const char *format, ...);

/* Writes the text with control characters and invalid UTF-8 spelt out, as in \x1b. Returns the
 * columns that it takes. With a NULL stream it only measures. */
int cli_print_text(FILE *out, const char *text);

/* Formats a line and writes it in the same way, followed by a newline. */
__attribute__((format(printf, 2, 3))) void cli_print_line(FILE *out, const char *format, ...);

/* Writes "gdactl: warning: MESSAGE" to stderr. The format is a literal. */
#define cli_warn(...) cli_print_line(stderr, "gdactl: warning: " __VA_ARGS__)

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
