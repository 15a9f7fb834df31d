#include "cli/job/grid.h"

#include <stdarg.h>
#include <string.h>

#include "cli/common/print.h"

__attribute__((format(printf, 3, 0))) static void put(struct grid *grid, bool last,
                                                      const char *format, va_list values)
{
    char text[1200];
    int *width = &grid->widths[grid->column];

    vsnprintf(text, sizeof text, format, values);
    int used = cli_print_text(grid->printing ? stdout : NULL, *text ? text : "-");
    *width = used > *width ? used : *width;
    if (grid->printing)
        printf("%*s", last ? 0 : *width - used + 2, last ? "\n" : "");
    grid->column = last ? 0 : grid->column + 1;
}

void grid_cell(struct grid *grid, const char *format, ...)
{
    va_list values;

    va_start(values, format);
    put(grid, false, format, values);
    va_end(values);
}

void grid_last(struct grid *grid, const char *format, ...)
{
    va_list values;

    va_start(values, format);
    put(grid, true, format, values);
    va_end(values);
}

void grid_heading(struct grid *grid, const char *cells)
{
    for (const char *tab; (tab = strchr(cells, '\t')); cells = tab + 1)
        grid_cell(grid, "%.*s", (int)(tab - cells), cells);
    grid_last(grid, "%s", cells);
}
