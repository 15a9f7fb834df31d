/* Tables on stdout whose columns fit their text. */
#pragma once

enum table_columns {
    TABLE_ALL_COLUMNS,
    TABLE_FILLED_COLUMNS, /* leaves out those that hold only "-" below the heading */
};

struct table;

/* Calls `fill` twice, to measure the columns and then to print them. It must give the same rows
 * both times, the heading first. */
void table_print(enum table_columns columns, void (*fill)(struct table *table, void *context),
                 void *context);

/* Adds the heading as a whole row, whose cells `names` separates by tabs. */
void table_heading(struct table *table, const char *names);

/* Adds a cell, escaped as cli_print_text does. Empty text is shown as "-". */
__attribute__((format(printf, 2, 3))) void table_cell(struct table *table, const char *format, ...);

void table_end_row(struct table *table);
