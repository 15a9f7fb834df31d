/* Set-up that the collectives' suites share. */
#pragma once

#include "cli/bench/reference.h"
#include "cli/bench/workload.h"
#include "tests/dataplane/stage.h"

#define COUNT_OF(array) (sizeof(array) / sizeof(*(array)))

/* ranks_choose, and then the name of a path. */
void rig_choose(int *argc, char ***argv);
extern unsigned rig_path;

/* As struct world, for a communicator on that path. */
struct rig {
    int size;
    void (*body)(struct rank *self);
    unsigned channels, blocks, lanes;
    bool fails;
    /* On any path but `mapped`, a rank is a team of its own unless one of these is set. */
    unsigned team_size;
    const char *hosts; /* a letter for each rank's host. Hosts seem unable to share memory */
    unsigned radix;
    bool separate_rails; /* cross-nic is off, and no rank may end with rig_crossings */
};

void rig_run(struct rig rig);
/* The ranks of other teams and places that this one has dialed, or been dialed by. */
int rig_crossings(const struct rank *self);

/* The same amount of memory in a window and outside any. */
struct rig_memory {
    char *window, *ordinary;
    struct gda_block block;
    gda_buffer *buffer;
};

struct rig_memory rig_memory(struct rank *self, size_t bytes);
/* Makes `ordinary` a registered buffer, which the team has mapped when it returns. */
struct rig_memory rig_registered(struct rank *self, size_t bytes);
void rig_free(struct rank *self, const struct rig_memory *memory);

/* Lets the process keep so many blocks, as if other communicators were open. */
void rig_limit_blocks(struct rank *self, unsigned blocks);

/* Makes the staging hold so little that small buffers take many steps. */
void rig_shrink(struct rank *self);

/* Gives a copy of a rank another stream, which has been used once. */
void rig_own_stream(struct rank *copy);

gda_status rig_launch(struct rank *self, const struct workload *work);
void rig_check(struct rank *self, const struct workload *work);
/* Fills, launches and checks. */
void rig_try(struct rank *self, const struct workload *work);

gda_activity rig_activity(const gda_comm *comm);
/* Launches and syncs. The other ranks start only when `watch`, in a thread of rank 0, returns. */
void rig_watch(struct rank *self, const struct workload *work, void (*watch)(const gda_comm *comm));

/* Sets bytes of the communicator's memory, and tells whether they are still so. */
void rig_paint(struct rank *self, char *start, size_t bytes);
bool rig_is_painted(struct rank *self, const char *start, size_t bytes);
