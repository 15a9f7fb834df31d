/* What the tests of transfer agents share: agents on one path, pools of pages, and processes. */
#pragma once

#include <sys/types.h>

#include <gdactl/agent.h>

#include "dataplane/base/clock.h"
#include "tests/support/suite.h"

#define PAGE 16384U
#define PATIENCE (60 * GDA_SECOND)
#define BOTH (GDA_PEERS_READ | GDA_PEERS_WRITE)

/* Ends the program unless the call succeeds. */
#define MUST(call) rig_must(call, #call, __FILE__, __LINE__)
void rig_must(gda_status status, const char *call, const char *file, int line);
/* The call fails in this way, with these words in its message. */
#define FAILS(call, status, words) CU_ASSERT(rig_failed_as(call, status, words))
bool rig_failed_as(gda_status status, gda_status wanted, const char *words);

extern int rig_gpu; /* or -1 */
extern gda_path rig_path;

/* Takes MEMORY and PATH from the arguments. Exits if there is no such memory. */
void rig_open(char **argv);
void rig_close(void);
/* On loopback, and on rig_path alone. All have one key. */
gda_agent_options rig_options(const char *name, uint64_t timeout);
gda_agent *rig_agent(const char *name, uint64_t timeout);
gda_peer_id rig_connect(gda_agent *agent, const gda_agent *other);
/* Passes over events of other kinds. The caller frees it. */
gda_agent_event *rig_await(gda_agent *agent, gda_event_kind kind);
/* Its entries, such as those of /proc/self/fd. */
int rig_count(const char *folder);

/* Memory of the kind under test: from malloc, or on a GPU from either of its two allocators. */
struct pool {
    char *base;
    size_t bytes;
    int gpu;
    bool plain;
};

struct pool pool_make(size_t bytes, bool plain);
void pool_free(struct pool pool);
/* Each word depends on the seed and on its position from `at`. */
void pool_fill(struct pool pool, size_t at, size_t bytes, uint64_t seed);
bool pool_holds(struct pool pool, size_t at, size_t bytes, uint64_t seed);
gda_agent_span pool_span(struct pool pool, size_t at, size_t bytes);

/* A request of one pair. */
gda_agent_request *rig_prepare(gda_agent *agent, gda_peer_id peer, unsigned flags,
                               gda_agent_span local, gda_agent_span remote);
/* Posts it, waits and releases it. */
gda_status rig_run(gda_agent_request *request, const char *notification);

/* Runs this program again as `PROGRAM MEMORY PATH --peer NUMBER...`. It dies with this thread. */
pid_t rig_spawn(uint64_t port, uint64_t first, uint64_t second, uint64_t third);
/* In such a process, gives the numbers. */
bool rig_is_peer(int argc, char **argv, uint64_t numbers[4]);
/* The exit status, or 128 and the signal. */
int rig_reap(pid_t pid);
void rig_await_stop(pid_t pid);
uint64_t rig_random(uint64_t *state);
