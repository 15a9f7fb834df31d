/*
 * Transfer agents: processes that start alone, connect in pairs at any time, and read and write
 * lists of each other's memory. Nothing is collective. Any threads may call at once, but one at a
 * time with each request. docs/transfer.md is the guide.
 */
#ifndef GDACTL_AGENT_H
#define GDACTL_AGENT_H

#include <gdactl/dataplane.h>

typedef struct gda_agent gda_agent;
typedef struct gda_agent_request gda_agent_request;
/* One connection of an agent. It is never 0, and never used again. */
typedef uint64_t gda_peer_id;

#define GDA_AGENT_NAME 128 /* with the final 0 */
#define GDA_AGENT_KEY 32
#define GDA_AGENT_BLOB 512
#define GDA_MAX_NOTIFICATION 65536

/* Zero is the default of every field but the name. The last five are as in gda_comm_options. */
typedef struct gda_agent_options {
    size_t struct_size;
    const char *name;
    const void *key;  /* GDA_AGENT_KEY secret bytes; default: random, so only its blob gets in */
    unsigned port;    /* on which it listens; default: any */
    unsigned paths;   /* any but GDA_PATH_COPY; direct implies verbs; default: all */
    uint64_t timeout; /* for which a peer that owes an answer may be silent, in ns; default: 10 s */
    const char *nics; /* default: all */
    const char *interface, *gid;
    unsigned traffic_class, service_level;
} gda_agent_options;

/* Starts a transfer agent, which listens for peers. It reads no file or environment variable. */
GDA_API gda_status gda_agent_create(const gda_agent_options *options, gda_agent **agent);
/* Disconnects an agent's peers, and frees it with its requests and registrations. No other call on
 * it may be running. Afterwards no peer can touch its memory. NULL is fine. */
GDA_API void gda_agent_destroy(gda_agent *agent);
/* Tells where an agent listens. Returns its TCP port. */
GDA_API unsigned gda_agent_port(const gda_agent *agent);

/* Peers */

/* Describes an agent for gda_agent_import. The blob holds the key, so keep it as secret. It stays
 * valid for the agent's life, whatever is registered. */
GDA_API void gda_agent_export(const gda_agent *agent, unsigned char blob[GDA_AGENT_BLOB]);
/* Connects to the agent that exported a blob. Either end may then read, write and notify. */
GDA_API gda_status gda_agent_import(gda_agent *agent, const void *blob, size_t bytes,
                                    gda_peer_id *peer);
/* Connects to the agent at a host's name or address, which must have been given the same key. */
GDA_API gda_status gda_agent_connect(gda_agent *agent, const char *host, unsigned port,
                                     gda_peer_id *peer);
/* Ends a connection, and fails its unfinished requests at both ends. It returns once that peer can
 * touch no memory here. A peer that has already gone is fine. */
GDA_API void gda_agent_disconnect(gda_agent *agent, gda_peer_id peer);

typedef struct gda_agent_peer {
    size_t struct_size; /* set by the caller */
    char name[GDA_AGENT_NAME];
    gda_path path;                                 /* the best for the host's posts */
    unsigned channels;                             /* the NICs or sockets that it spreads over */
    uint64_t mapped_bytes, verbs_bytes, tcp_bytes; /* that this end's requests have moved */
    char passed_over[256];                         /* why a better path is not taken, or empty */
    uint64_t direct_bytes; /* that kernels have posted to the NICs themselves */
} gda_agent_peer;

/* Describes a peer. Returns GDA_ERR_UNREACHABLE once it has gone. */
GDA_API gda_status gda_agent_query(gda_agent *agent, gda_peer_id peer, gda_agent_peer *info);

/* Memory */

enum {
    GDA_PEERS_READ = 1,
    GDA_PEERS_WRITE = 2,
};

/* Registers memory for an agent's own requests, and for what `access` lets peers do: 0, or a sum of
 * GDA_PEERS_READ and GDA_PEERS_WRITE. It waits for no peer. `gpu` is -1 for host memory, and an
 * agent serves one GPU. Ranges must not overlap. */
GDA_API gda_status gda_agent_register(gda_agent *agent, void *base, size_t bytes, int gpu,
                                      unsigned access);
/* Withdraws the registration that starts at `base`, and fails the requests that still need it. It
 * returns once no peer can touch the memory, even a stopped one that later continues. A peer that
 * does not let go within the timeout is disconnected for that. */
GDA_API gda_status gda_agent_deregister(gda_agent *agent, void *base);

/* Requests */

/* Bytes within one registration, by their address in the process that made it. */
typedef struct gda_agent_span {
    uint64_t address, bytes;
} gda_agent_span;

/* All of `spans` in order, or if there are `indices`, the `chosen` ones that those name. */
typedef struct gda_agent_list {
    const gda_agent_span *spans;
    size_t count;
    const uint32_t *indices;
    size_t chosen;
} gda_agent_list;

enum {
    GDA_AGENT_READ = 0,  /* from the remote list into the local one */
    GDA_AGENT_WRITE = 1, /* the other way */
    GDA_AGENT_WATCH = 2, /* add this for a GDA_EVENT_FINISHED each time that it ends */
};

/* Prepares a request, which can then be posted any number of times. The lists are copied, and pair
 * spans of equal sizes. Both may be NULL, for a request that only notifies. `flags` is
 * GDA_AGENT_READ or GDA_AGENT_WRITE, with or without GDA_AGENT_WATCH. */
GDA_API gda_status gda_agent_prepare(gda_agent *agent, gda_peer_id peer, unsigned flags,
                                     const gda_agent_list *local, const gda_agent_list *remote,
                                     gda_agent_request **request);
/* Starts a request that is not running. Kernels must have finished with its memory. Unless
 * `notification` is NULL, the peer gets its `bytes`, at most GDA_MAX_NOTIFICATION, once all data
 * has arrived. Requests are not ordered against each other. */
GDA_API gda_status gda_agent_post(gda_agent_request *request, const void *notification,
                                  size_t bytes);
/* Checks a request without waiting. Returns GDA_PENDING, GDA_OK once its data and notification
 * have arrived, or why it failed. Once it has ended, well or badly, it touches no memory of this
 * process. */
GDA_API gda_status gda_agent_test(gda_agent_request *request);
/* Waits for a request, and on one host helps to copy it. `timeout` is in ns, or GDA_FOREVER.
 * Returns what gda_agent_test then does. */
GDA_API gda_status gda_agent_wait(gda_agent_request *request, uint64_t timeout);
/* Frees a request. One that is running is first cancelled and waited for. NULL is fine. */
GDA_API void gda_agent_release(gda_agent_request *request);
/* Sends a notification with no data, and waits until the peer's agent has it. */
GDA_API gda_status gda_agent_notify(gda_agent *agent, gda_peer_id peer, const void *notification,
                                    size_t bytes);
/* Lets kernels post a request, each time with this notification. Pass `*trigger` to the calls of
 * <gdactl/agent_trigger.h>, on the agent's GPU, or on the CPU if it has registered none. The agent
 * polls it until the request is released, and the host must not post the request meanwhile. On the
 * direct path this call waits for the peer's agent. */
GDA_API gda_status gda_agent_arm(gda_agent_request *request, const void *notification, size_t bytes,
                                 uint64_t **trigger);

/* Events */

typedef enum gda_event_kind {
    GDA_EVENT_JOINED,   /* a peer has connected to this agent */
    GDA_EVENT_LEFT,     /* a peer has gone; the status is GDA_OK if either end chose that */
    GDA_EVENT_NOTIFIED, /* a peer's request has ended well, and `data` is its notification */
    GDA_EVENT_FAILED,   /* it has failed and touches no more memory; `data` is likewise, or NULL */
    GDA_EVENT_FINISHED, /* a request of this agent's, with GDA_AGENT_WATCH, has ended */
} gda_event_kind;

typedef struct gda_agent_event {
    gda_event_kind kind;
    gda_status status;
    gda_peer_id peer;
    gda_agent_request *request;
    const char *name;  /* the peer's */
    const char *cause; /* empty unless the status is an error */
    const void *data;
    size_t bytes;
} gda_agent_event;

/* Takes an agent's oldest event. `timeout` is in ns, 0 not to wait, or GDA_FOREVER. Returns GDA_OK,
 * or GDA_PENDING if none came. */
GDA_API gda_status gda_agent_next_event(gda_agent *agent, uint64_t timeout,
                                        gda_agent_event **event);
/* Frees an event, with its text and data. NULL is fine. */
GDA_API void gda_agent_event_free(gda_agent_event *event);
/* Lets poll and its like wait for events. Returns a descriptor that is readable while there is one.
 * Do not read or close it. */
GDA_API int gda_agent_descriptor(const gda_agent *agent);

#endif
