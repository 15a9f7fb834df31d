/* NCCL's last error, error strings and version, and the log that NCCL_DEBUG turns on. */
#include "contrib/nccl/report.h"

#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <search.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "contrib/nccl/settings.h"
#include "ctrl/files/text.h"

#define LINE_SIZE 768

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards the three below */
/* One for the process: a call may fail on another thread than its caller's. */
static char last_error[LINE_SIZE];
static FILE *log_file;
static void *warnings; /* a tree of those that were printed */

static bool level_is(const char *name)
{
    const char *level = conf_value("NCCL_DEBUG");
    return level && strcasecmp(level, name) == 0;
}

static bool verbose(void)
{
    return level_is("INFO") || level_is("TRACE");
}

/* In NCCL_DEBUG_FILE, %h stands for the host's name and %p for the process's number. */
static FILE *open_log(void)
{
    const char *pattern = conf_value("NCCL_DEBUG_FILE");
    char path[PATH_MAX] = "", host[HOST_NAME_MAX + 1] = "";

    if (!pattern)
        return stderr;
    gethostname(host, sizeof host - 1);
    for (const char *at = pattern; *at;
         at += text_starts(at, "%h") || text_starts(at, "%p") ? 2 : 1) {
        if (text_starts(at, "%h"))
            text_append(path, sizeof path, "%s", host);
        else if (text_starts(at, "%p"))
            text_append(path, sizeof path, "%d", (int)getpid());
        else
            text_append(path, sizeof path, "%c", *at);
    }
    FILE *file = fopen(path, "ae");
    if (!file)
        fprintf(stderr, "gdactl NCCL WARN cannot open NCCL_DEBUG_FILE: %s\n", strerror(errno));
    return file ? file : stderr;
}

/* A line may hold a user's text, which must not drive the terminal. */
static void print(const char *level, char *line)
{
    uint32_t code = 0;

    text_repair(line);
    for (size_t at = 0, size = strlen(line), length; at < size; at += length) {
        length = text_decode(line + at, size - at, &code);
        if (!text_is_printable(code))
            memset(line + at, '?', length);
    }
    pthread_mutex_lock(&lock);
    log_file = log_file ? log_file : open_log();
    fprintf(log_file, "gdactl NCCL %s %s\n", level, line);
    fflush(log_file);
    pthread_mutex_unlock(&lock);
}

void ncclResetDebugInit(void)
{
    pthread_mutex_lock(&lock);
    if (log_file && log_file != stderr)
        fclose(log_file);
    log_file = NULL;
    pthread_mutex_unlock(&lock);
}

GDA_API void ncclResetDebugInitInternal(void) __attribute__((alias("ncclResetDebugInit")));

void report_error(const char *call, const char *format, ...)
{
    char line[LINE_SIZE];
    int used = snprintf(line, sizeof line, "%.60s: ", call);
    va_list args;

    va_start(args, format);
    vsnprintf(line + used, sizeof line - (size_t)used, format, args);
    va_end(args);
    pthread_mutex_lock(&lock);
    memcpy(last_error, line, sizeof line);
    pthread_mutex_unlock(&lock);
    if (verbose() || level_is("WARN"))
        print("WARN", line);
}

void report_info(const char *format, ...)
{
    char line[LINE_SIZE];
    va_list args;

    if (!verbose())
        return;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    print("INFO", line);
}

void report_warning(const char *text)
{
    char line[LINE_SIZE];

    snprintf(line, sizeof line, "%s", text);
    if (!level_is("NONE"))
        print("WARN", line);
}

static int compare_texts(const void *left, const void *right)
{
    return strcmp(left, right);
}

void report_once(const char *format, ...)
{
    char *line = NULL;
    va_list args;

    va_start(args, format);
    int length = vasprintf(&line, format, args);
    va_end(args);
    if (length < 0)
        return;
    pthread_mutex_lock(&lock);
    char *const *kept = (char *const *)tsearch(line, &warnings, compare_texts);
    bool is_new = kept && *kept == line;
    pthread_mutex_unlock(&lock);
    if (is_new)
        report_warning(line);
    else
        free(line);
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
        [ncclUnhandledCudaError] = "a GPU call failed (NCCL_DEBUG=WARN says which)",
        [ncclSystemError] = "the system refused (NCCL_DEBUG=WARN says what)",
        [ncclInternalError] = "a fault in gdactl (NCCL_DEBUG=WARN says more)",
        [ncclInvalidArgument] = "a bad argument (NCCL_DEBUG=WARN says which)",
        [ncclInvalidUsage] = "a call that is wrong or not supported (NCCL_DEBUG=WARN says which)",
        [ncclRemoteError] = "a rank died, aborted or did not answer (NCCL_DEBUG=WARN says which)",
        [ncclInProgress] = "not finished yet",
        [ncclTimeout] = "timed out",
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
