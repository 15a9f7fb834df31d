/* Prints a table in two passes: the first measures its columns, and the second pads to them. */
#include "cli/common/table.h"

#include <assert.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "cli/common/print.h"

#define MAX_COLUMNS 32
#define GAP 2

struct table {
    FILE *out; /* NULL while measuring */
    enum table_columns columns;
    int widths[MAX_COLUMNS];
    bool filled[MAX_COLUMNS];
    int row, column;
    int padding; /* is printed with the next cell, so that no line ends in spaces */
};

static void add(struct table *table, const char *text)
{
    int column = table->column++;

    assert(column < MAX_COLUMNS);
    table->filled[column] |= !table->out && table->row > 0 && strcmp(text, "-") != 0;
    if (table->out && table->columns == TABLE_FILLED_COLUMNS && !table->filled[column])
        return;
    if (table->out)
        fprintf(table->out, "%*s", table->padding, "");
    int width = cli_print_text(table->out, text);
    if (width > table->widths[column])
        table->widths[column] = width;
    table->padding = table->widths[column] - width + GAP;
}

void table_heading(struct table *table, const char *names)
{
    for (char *rest = strdupa(names); rest;)
        add(table, strsep(&rest, "\t"));
    table_end_row(table);
}

void table_cell(struct table *table, const char *format, ...)
{
    char *text = NULL;
    va_list values;

    va_start(values, format);
    if (vasprintf(&text, format, values) < 0)
        text = NULL;
    va_end(values);
    add(table, !text ? "(out of memory)" : *text ? text : "-");
    free(text);
}

void table_end_row(struct table *table)
{
    if (table->out)
        fputc('\n', table->out);
    table->column = table->padding = 0;
    table->row++;
}

void table_print(enum table_columns columns, void (*fill)(struct table *table, void *context),
                 void *context)
{
    struct table table = {.columns = columns};

    fill(&table, context);
    table.out = stdout;
    fill(&table, context);
}
