/* The thread's last error, and the names of statuses and paths. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "dataplane/base/error.h"

static _Thread_local char last_error[GDA_ERROR_TEXT];

const char *gda_version(void)
{
    return GDA_VERSION;
}

const char *gda_last_error(void)
{
    return last_error;
}

gda_status gda_fail(gda_status status, const char *format, ...)
{
    char text[sizeof last_error]; /* an argument may be the last error itself */
    va_list args;

    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    memcpy(last_error, text, strlen(text) + 1);
    return status;
}

const char *gda_status_name(gda_status status)
{
    switch (status) {
    case GDA_OK: return "ok";
    case GDA_PENDING: return "pending";
    case GDA_ERR_INVALID: return "invalid argument";
    case GDA_ERR_UNREACHABLE: return "peer not reachable";
    case GDA_ERR_UNSUPPORTED: return "not supported";
    case GDA_ERR_NO_MEMORY: return "out of memory";
    case GDA_ERR_SYSTEM: return "system error";
    case GDA_ERR_TIMEOUT: return "timed out";
    case GDA_ERR_ABORTED: return "aborted";
    case GDA_ERR_MISMATCH: return "ranks disagree";
    case GDA_ERR_LAYOUT: return "built against another device layout";
    }
    return "unknown status";
}

const char *gda_path_name(unsigned path)
{
    switch (path) {
    case GDA_PATH_MAPPED: return "mapped";
    case GDA_PATH_DIRECT: return "direct";
    case GDA_PATH_VERBS: return "verbs";
    case GDA_PATH_TCP: return "tcp";
    case GDA_PATH_COPY: return "copy";
    default: return NULL;
    }
}
