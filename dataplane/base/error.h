/* Reporting and passing on errors. The text goes to gda_last_error. */
#pragma once

#include <gdactl/dataplane.h>

#define GDA_ERROR_TEXT 512 /* the size of gda_last_error's buffer */

/* Returns from the calling function when the call fails. It takes any kind of status whose success
 * is 0: gda_status, cli_status or ncclResult_t. */
#define GDA_TRY(call)                                                                              \
    do {                                                                                           \
        int tried_ = (call);                                                                       \
        if (tried_ != 0)                                                                           \
            return tried_;                                                                         \
    } while (0)

/* gda_fail with errno's text after the message. */
gda_status gda_fail_errno(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* gda_fail for callers whose static analysis should see that the status is the one returned. */
#define GDA_FAIL(status, ...) (gda_fail(status, __VA_ARGS__), (status))
#define gda_out_of_memory() GDA_FAIL(GDA_ERR_NO_MEMORY, "out of host memory")
