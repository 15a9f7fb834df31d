/* Messages, and users' text made safe for a terminal. */
#ifndef CLI_COMMON_PRINT_H
#define CLI_COMMON_PRINT_H

#include <stdio.h>

/* Writes "gdactl: MESSAGE" to stderr, escaped as cli_print_text does, and returns the status. */
__attribute__((format(printf, 2, 3))) int cli_error(int status, const char *format, ...);

/* Writes the text with control characters and invalid UTF-8 spelt out, as in \x1b. Returns the
 * columns that it takes. With a NULL stream it only measures. */
int cli_print_text(FILE *out, const char *text);

/* Formats a line and writes it in the same way, followed by a newline. */
__attribute__((format(printf, 2, 3))) void cli_print_line(FILE *out, const char *format, ...);

/* Writes "gdactl: warning: MESSAGE" to stderr. The format is a literal. */
#define cli_warn(...) cli_print_line(stderr, "gdactl: warning: " __VA_ARGS__)

#endif
