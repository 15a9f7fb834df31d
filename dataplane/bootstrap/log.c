/* Passes explanations of the library's choices to whoever has asked for them. */
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>

#include "dataplane/bootstrap/bootstrap.h"

static gda_logger *_Atomic logger;

void gda_private_set_logger(gda_logger *chosen)
{
    logger = chosen;
}

void gda_log(const struct gda_bootstrap *boot, const char *format, ...)
{
    gda_logger *write = logger;
    char line[GDA_ERROR_TEXT];
    va_list args;

    if (!write)
        return;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    write(boot->rank, boot->size, line);
}
