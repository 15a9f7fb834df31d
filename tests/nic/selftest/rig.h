/* Ends of connections on the model, for its own tests. */
#pragma once

#include <stdlib.h>

#include <infiniband/mlx5dv.h>

#include "tests/nic/model.h"
#include "tests/support/suite.h"

#define ALL_ACCESS                                                                                 \
    (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |                   \
     IBV_ACCESS_REMOTE_ATOMIC)

/* For what the rest of a test cannot do without. */
#define NEED(condition) ((condition) ? (void)0 : rig_die(#condition, __FILE__, __LINE__))
_Noreturn void rig_die(const char *what, const char *file, int line);

enum {
    WORDS = 1 << 19,
    DEPTH = 64
};

struct end {
    /* What to open. */
    int nic;
    bool raw, scatters, ignores_overrun, notifies;
    int cq_entries; /* 0 is plenty */

    struct ibv_context *context;
    struct ibv_pd *pd, *parent;
    struct ibv_td *td;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *strict, *relaxed;
    uint64_t *words;
    int buffers; /* that the allocator has out */

    struct mlx5dv_qp sq;
    struct mlx5dv_cq entries;
    uint64_t filled, last;
    uint32_t consumed;
};

/* Replaces the settings, which are "NAME=VALUE" with spaces between. Violations are tolerated. */
void rig_settings(const char *settings);

/* On failure, what was made is left for end_close. */
bool end_open(struct end *end);
void end_close(struct end *end);

/* Attributes that lead from `end` to `peer`, and the changes of state that take them. */
struct ibv_qp_attr end_route(const struct end *end, const struct end *peer);
int end_step(struct end *end, struct ibv_qp_attr attr, enum ibv_qp_state state);
int end_connect(struct end *end, struct ibv_qp_attr attr);

/* The usual two ends, on NICs 0 and 1. `a` is opened as given. */
extern struct end a, b;
void pair_open(const char *settings, struct end first);
void pair_connect(const char *settings, struct end first);
/* Also asserts that nothing is left, and that no violation went unclaimed. */
void pair_close(void);

/* The other of two processes, whose ends `a` are connected. */
struct twin {
    pid_t child; /* 0 in the child */
    int fd;      /* a socket to it */
    uint32_t number, strict, relaxed;
    uint64_t address;
};

struct twin twin_fork(const char *settings);

/* Sleeps, and fails if the caller has been at it for too long. */
void rig_wait(unsigned *sleeps);
uint64_t rig_await(const uint64_t *word, uint64_t at_least);
/* Claims the one violation since the last claim, which must mention `text`. */
bool violated(const char *text);

struct work {
    enum ibv_wr_opcode opcode; /* a write, by default */
    unsigned flags;
    size_t local, remote; /* in words */
    uint32_t bytes;
    bool relaxed;
    uint64_t operand;
    /* Overrides. */
    uint32_t lkey, rkey;
    uint64_t local_address, remote_address;
};

int post(struct end *from, const struct end *to, struct work work);
int post_receive(struct end *end, size_t word, uint32_t bytes);
struct ibv_wc completion(struct end *end);
/* Posts it signalled from `a` to `b`, and waits. */
enum ibv_wc_status outcome(struct work work);
