/* Errors and the log. */
#pragma once

#include <nccl.h>

#include "dataplane/base/error.h"

/* Sets the text of ncclGetLastError, and prints it if NCCL_DEBUG asks for warnings. */
void report_error(const char *call, const char *format, ...) __attribute__((format(printf, 2, 3)));
#define FAIL(result, call, ...) (report_error(call, __VA_ARGS__), (result))

/* Translates a status, and reports this thread's gda_last_error() unless it is GDA_OK. */
ncclResult_t result_of(const char *call, gda_status status);

/* Prints a line if NCCL_DEBUG is INFO or TRACE. */
void report_info(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Prints a warning, unless NCCL_DEBUG is NONE. */
void report_warning(const char *text);
/* The same, unless this process has printed it before. */
void report_once(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Defines a call that gdactl does not support. */
#define REFUSE_WITH(name, type, value)                                                             \
    GDA_API type name(void);                                                                       \
    type name(void)                                                                                \
    {                                                                                              \
        report_error(#name, "gdactl does not support this call");                                  \
        return value;                                                                              \
    }
#define REFUSE(name) REFUSE_WITH(name, ncclResult_t, ncclInvalidUsage)
