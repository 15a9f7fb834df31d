/* NCCL's last error, error strings and version, and the log that NCCL_DEBUG turns on. */
#include "contrib/nccl/report.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* One for the process: a call may fail on another thread than its caller's. */
static char last_error[640];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static bool level_is(const char *name)
{
    const char *level = getenv("NCCL_DEBUG");
    return level && strcasecmp(level, name) == 0;
}

static bool verbose(void)
{
    return level_is("INFO") || level_is("TRACE");
}

void report_error(const char *call, const char *format, ...)
{
    char why[sizeof last_error - 64];
    va_list args;

    va_start(args, format);
    vsnprintf(why, sizeof why, format, args);
    va_end(args);
    pthread_mutex_lock(&lock);
    snprintf(last_error, sizeof last_error, "%.60s: %s", call, why);
    pthread_mutex_unlock(&lock);
    if (verbose() || level_is("WARN"))
        fprintf(stderr, "gdactl NCCL WARN %s: %s\n", call, why);
}

void report_info(const char *format, ...)
{
    char line[256];
    va_list args;

    if (!verbose())
        return;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    fprintf(stderr, "gdactl NCCL INFO %s\n", line);
}

ncclResult_t result_of(const char *call, gda_status status)
{
    if (status == GDA_OK)
        return ncclSuccess;
    report_error(call, "%s", gda_last_error());
    switch (status) {
    case GDA_ERR_INVALID: return ncclInvalidArgument;
    case GDA_ERR_UNSUPPORTED:
    case GDA_ERR_MISMATCH: return ncclInvalidUsage;
    case GDA_ERR_UNREACHABLE:
    case GDA_ERR_NO_MEMORY:
    case GDA_ERR_SYSTEM: return ncclSystemError;
    case GDA_ERR_TIMEOUT:
    case GDA_ERR_ABORTED: return ncclRemoteError;
    default: return ncclInternalError;
    }
}

const char *ncclGetLastError(ncclComm_t comm)
{
    static _Thread_local char copy[sizeof last_error];

    (void)comm;
    pthread_mutex_lock(&lock);
    memcpy(copy, last_error, sizeof copy);
    pthread_mutex_unlock(&lock);
    return copy;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    static const char *const names[ncclNumResults] = {
        [ncclSuccess] = "success",
        [ncclUnhandledCudaError] = "a CUDA call failed (NCCL_DEBUG=WARN says which)",
        [ncclSystemError] = "the system refused (NCCL_DEBUG=WARN says what)",
        [ncclInternalError] = "a fault in gdactl (NCCL_DEBUG=WARN says more)",
        [ncclInvalidArgument] = "a bad argument (NCCL_DEBUG=WARN says which)",
        [ncclInvalidUsage] = "a call that is wrong or not supported (NCCL_DEBUG=WARN says which)",
        [ncclRemoteError] = "a rank died, aborted or did not answer (NCCL_DEBUG=WARN says which)",
        [ncclInProgress] = "not finished yet",
    };
    return (unsigned)result < ncclNumResults ? names[result] : "not an ncclResult_t";
}

ncclResult_t ncclGetVersion(int *version)
{
    if (!version)
        return FAIL(ncclInvalidArgument, __func__, "version is NULL");
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}
