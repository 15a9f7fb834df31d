/* What the libraries and the CLI all need from Linux. Each links its own copy. */
#ifndef DATAPLANE_OS_H
#define DATAPLANE_OS_H

#include <gdactl/dataplane.h>

/* Returns from the calling function when the call fails. */
#define GDA_TRY(call)                                                                              \
    do {                                                                                           \
        gda_status tried_ = (call);                                                                \
        if (tried_ != GDA_OK)                                                                      \
            return tried_;                                                                         \
    } while (0)

#define GDA_SECOND UINT64_C(1000000000)
#define GDA_DEFAULT_DEADLINE (600 * GDA_SECOND)

uint64_t gda_now(void);

/* gda_now() + timeout, without wrapping. */
uint64_t gda_deadline(uint64_t timeout);

/* The bytes of host memory that can be had without swapping, or UINT64_MAX if that is unknown. */
uint64_t gda_available_memory(void);

gda_status gda_random(void *bytes, size_t count);

/* gda_fail with errno's text after the message. */
gda_status gda_fail_errno(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* gda_fail for callers whose static analysis should see that the status is the one returned. */
#define GDA_FAIL(status, ...) (gda_fail(status, __VA_ARGS__), (status))
#define gda_out_of_memory() GDA_FAIL(GDA_ERR_NO_MEMORY, "out of host memory")

/* Copies an option struct that starts with its own size, from a caller of any release. */
gda_status gda_options_copy(void *ours, size_t size, const void *theirs, const char *name);

/*
 * Non-blocking Unix sockets that talk only to their own user. An address is a path, or "@name" in
 * the abstract namespace, which leaves nothing behind. These return a descriptor, or -1 and errno.
 */
#define GDA_UNIX_ADDRESS 48
gda_status gda_unix_fresh_address(char address[GDA_UNIX_ADDRESS]);
int gda_unix_listen(const char *address, int type);
int gda_unix_connect(const char *address, int type);
int gda_unix_accept(int listener);

#endif
