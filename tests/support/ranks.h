/* Runs a test's body on several ranks, as threads or as processes, on host or GPU memory. */
#pragma once

#include <stdlib.h>
#include <string.h>

#include <gdactl/ctrl.h>

#include "dataplane/comm.h"
#include "tests/support/suite.h"

struct rank {
    int rank, size;
    gda_comm *comm; /* a body that leaves by itself sets this to NULL */
    void *stream;
    const struct world *world;
    gda_job_options job; /* what it joined with, or would have */
};

struct world {
    int size;
    void (*body)(struct rank *self);
    unsigned channels, blocks, paths, team_size;
    unsigned lanes; /* of a CPU block in a collective */
    bool unjoined;  /* the body joins by itself */
    unsigned radix; /* of the tree order, or 0 for the sequential one */
    bool separate_rails;
    bool fails; /* the communicator is to end in an error */
};

extern bool on_gpu, as_processes, by_launcher;

/* Takes "host|gpu threads|processes|launched" off the front of the arguments, and skips without a
 * GPU. With the last, the ranks are threads, spread over the processes of this job. */
void ranks_choose(int *argc, char ***argv);

/* Asserts to CUnit that the ranks made checks, and that all of them held. */
void ranks_run(struct world world);

/* CUnit's own assertions are not for threads or child processes. */
bool ranks_check(bool holds, const char *what, const char *file, int line);
#define CHECK(condition) ranks_check(condition, #condition, __FILE__, __LINE__)
#define CHECK_FAILS(call, status, text)                                                            \
    CHECK((call) == (status) && strstr(gda_last_error(), text) != NULL)
/* For what the rest of the body cannot do without. */
#define MUST(call)                                                                                 \
    do {                                                                                           \
        if (!CHECK((call) == GDA_OK))                                                              \
            abort();                                                                               \
    } while (0)

/* Waits for the other ranks on the host, whatever state the communicator is in. */
void ranks_barrier(void);
/* Shortens this rank's deadline once it is set up, however slow that was. */
void ranks_set_timeout(struct rank *self, uint64_t timeout);
void ranks_sleep(unsigned microseconds);

/* Between the communicator's memory and the host's. */
void ranks_copy(struct rank *self, void *to, const void *from, size_t bytes);
