/* Turns errno into a status and a message. */
#include "dataplane/base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

gda_status gda_fail_errno(const char *format, ...)
{
    int error = errno;
    char what[256], why[128];
    va_list args;

    va_start(args, format);
    vsnprintf(what, sizeof what, format, args);
    va_end(args);
    return gda_fail(error == ENOMEM || error == ENOSPC ? GDA_ERR_NO_MEMORY : GDA_ERR_SYSTEM,
                    "%s: %s", what, strerror_r(error, why, sizeof why));
}
