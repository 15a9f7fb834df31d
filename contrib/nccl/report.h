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
