/* Rendezvous: finds or starts the job's service, and connects to it. */
#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "ctrl/client/client.h"

/* An id's service runs before the id exists, so nothing is gained by waiting long for it. */
#define ID_TIMEOUT (60 * GDA_SECOND)

struct service_hello client_hello(const struct client *client)
{
    const struct identity *identity = &client->identity;
    struct service_hello hello = hello_from(ROLE_RANK, identity->rank);

    hello.size = identity->size;
    hello.liveness = client->welcome.liveness;
    if (identity->independent)
        hello.independent = *identity->number ? INDEPENDENT_BY_ADDRESS : INDEPENDENT_BY_ID;
    return hello;
}

struct service_options client_service_options(const struct client *client)
{
    struct service_hello self = client_hello(client);
    struct service_options options = {
        .credentials = client->identity.credentials,
        .name = program_invocation_short_name,
        .size = self.size,
        .liveness = self.liveness,
        .may_shrink = true,
    };

    snprintf(options.owner, sizeof options.owner, "rank %d (process %d on %.55s)", self.index,
             self.pid, self.host);
    return options;
}

gda_status client_listen(const struct client *client, struct standby *own, int *listener)
{
    const struct address *service = &client->identity.credentials.address;
    struct address address = {0};

    *own = (struct standby){.pid = getpid(), .rank = client->identity.rank};
    if (!address_towards(service->host, &address))
        return gda_fail_errno("cannot find this host's address towards %s", service->host);
    /* A host's own name may lead to loopback, though the other hosts reach it by that name. */
    if (address_is_loopback(&address) && !address_is_loopback(service))
        snprintf(address.host, sizeof address.host, "%s", service->host);
    else
        snprintf(own->host, sizeof own->host, "%.45s", address.host);
    GDA_TRY(net_listen(&address, listener));
    own->port = address.port;
    return GDA_OK;
}

static gda_status start_service(struct client *client)
{
    struct identity *identity = &client->identity;
    struct service_options options = client_service_options(client);

    options.number = identity->rendezvous == RENDEZVOUS_PMIX ? NULL : identity->number;
    if (!identity->has_key)
        GDA_TRY(gda_random(&options.credentials.key, sizeof options.credentials.key));
    GDA_TRY(server_thread_start(&options, &client->server));
    identity->credentials = options.credentials;
    return GDA_OK;
}

/* Passes rank 0's credentials through PMIx. A key that the user gave every rank is left out. */
static gda_status pass_credentials(struct identity *identity, struct patience *patience)
{
    struct credentials credentials = identity->credentials;
    gda_job_id id;

    if (identity->has_key)
        credentials.key = (struct key){0};
    GDA_TRY(credentials_to_id(&credentials, &id));
    GDA_TRY(pmix_pass_id(patience, &id));
    GDA_TRY(credentials_from_id(&id, &credentials));
    if (identity->has_key)
        credentials.key = identity->credentials.key;
    identity->credentials = credentials;
    return GDA_OK;
}

static gda_status attempt(struct client *client, struct patience *patience)
{
    struct identity *identity = &client->identity;
    struct service_hello hello = client_hello(client);
    bool runs_service = identity->rank == 0 && identity->rendezvous != RENDEZVOUS_RUNNING;

    /* If the address is taken, its service refuses this rank and says why. */
    if (runs_service && !client->server) {
        gda_status status = start_service(client);
        if (status != GDA_OK && status != GDA_PENDING)
            return status;
    }
    struct credentials credentials = identity->credentials;
    bool discovers = identity->rendezvous == RENDEZVOUS_DISCOVERY && !client->server;
    if (discovers && !discovery_fetch(identity->number, patience_next(patience), &credentials))
        return GDA_FAIL(GDA_PENDING, "it has not opened the job on this host");

    gda_status status =
        service_connect_with(&credentials, &hello, patience, &client->connection, &client->welcome);
    if (status == GDA_OK)
        identity->credentials = credentials;
    /* Discovered credentials are refused only if another service has just replaced theirs. */
    return discovers && status == GDA_ERR_UNREACHABLE ? GDA_PENDING : status;
}

static gda_status keep_trying(struct client *client, struct patience *patience)
{
    const struct identity *identity = &client->identity;
    char reason[CAUSE_SIZE] = "";
    gda_status status = GDA_OK;

    for (uint64_t delay = 0; status == GDA_OK; backoff_sleep(&delay, UINT64_MAX)) {
        status = attempt(client, patience);
        if (status != GDA_PENDING)
            return status;
        status = patience_check(patience);
        /* An attempt that the timeout cut short says less than the one before. */
        if (status != GDA_ERR_TIMEOUT || !*reason)
            snprintf(reason, sizeof reason, "%s", gda_last_error());
    }
    if (status != GDA_ERR_TIMEOUT)
        return status;
    return gda_fail(status, "%s did not let rank %d join in time: %s",
                    identity->rendezvous == RENDEZVOUS_RUNNING ? "the job's service" : "rank 0",
                    identity->rank, reason);
}

gda_status client_connect(struct client *client, struct patience *patience)
{
    struct identity *identity = &client->identity;
    uint64_t kept = 0;

    if (identity->rendezvous == RENDEZVOUS_PMIX && identity->rank == 0)
        GDA_TRY(start_service(client));
    if (identity->rendezvous == RENDEZVOUS_PMIX)
        GDA_TRY(pass_credentials(identity, patience));
    if (client_hello(client).independent == INDEPENDENT_BY_ID && patience->left > ID_TIMEOUT)
        kept = patience->left - ID_TIMEOUT;
    patience->left -= kept;
    GDA_TRY(keep_trying(client, patience));
    patience->left += kept;
    if (identity->independent)
        net_keep_alive(client->connection->fd, longest_silence(client->welcome.liveness));
    return GDA_OK;
}
