/* What the tests of the verbs and direct paths share. */
#pragma once

#include "tests/rdma/kernels.h"
#include "tests/support/ranks.h"

#define RIG_PATHS (GDA_PATH_DIRECT | GDA_PATH_VERBS)
#define RIG_AUTO (RIG_PATHS | GDA_PATH_TCP)

/* The path of the run in hand. */
extern unsigned rig_path;

/* Runs two ranks, on a model with settings such as "NICS=1 MTU=1024". */
void rig_run(unsigned path, const char *settings, void (*body)(struct rank *self));
void rig_run_both(const char *settings, void (*body)(struct rank *self));

/*
 * Makes a second communicator, by default on rig_path and the model's first NIC. No control service
 * watches it, so its ranks learn of a failure only through the path.
 */
gda_status rig_try(const struct rank *self, gda_comm_options options, gda_comm **comm);

/* Such a communicator, with one window that accumulates. */
struct rig {
    struct rank *self;
    gda_comm *comm;
    gda_window *window;
    gda_host_channel peer; /* channel 0 */
};

gda_status rig_try_open(struct rank *self, gda_comm_options options, size_t bytes, struct rig *rig);
struct rig rig_open(struct rank *self, gda_comm_options options, size_t bytes);
void rig_close(const struct rig *rig);

#define RIG_BYTES (1U << 16)
#define RIG_AT(rig, offset) ((gda_host_place){(rig).window, (offset)})

/* Each rank puts, gets and accumulates on every channel, and checks what came. Once for a rig. */
void rig_exercise(const struct rig *rig);
gda_counters rig_counters(const struct rig *rig, unsigned channel);

/* Runs a kernel on both ranks and returns its time in ns. `args` needs only its kernel and
 * counts. */
uint64_t rig_launch(const struct rig *rig, struct kernel_args args);
