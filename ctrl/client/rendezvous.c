/* Rendezvous: finds or starts the job's service, and connects to it. */
#include <errno.h>
#include <stdio.h>

#include "ctrl/client/client.h"

static gda_status start_service(struct client *client, uint64_t liveness)
{
    struct identity *identity = &client->identity;
    struct service_hello self = hello_from(ROLE_RANK, 0);
    struct service_options options = {
        .credentials = identity->credentials,
        .number = identity->rendezvous == RENDEZVOUS_PMIX ? NULL : identity->number,
        .name = program_invocation_short_name,
        .size = identity->size,
        .liveness = liveness,
        .may_shrink = true,
    };

    snprintf(options.owner, sizeof options.owner, "rank 0 (process %d on %s)", self.pid, self.host);
    if (!identity->has_key)
        GDA_TRY(gda_random(&options.credentials.key, sizeof options.credentials.key));
    GDA_TRY(server_thread_start(&options, &client->server));
    identity->credentials = options.credentials;
    return GDA_OK;
}

/* Passes rank 0's credentials through PMIx. A key that the user gave every rank is left out. */
static gda_status pass_credentials(struct identity *identity, uint64_t deadline)
{
    struct credentials credentials = identity->credentials;
    gda_job_id id;

    if (identity->has_key)
        credentials.key = (struct key){0};
    GDA_TRY(credentials_to_id(&credentials, &id));
    GDA_TRY(pmix_pass_id(deadline, &id));
    GDA_TRY(credentials_from_id(&id, &credentials));
    if (identity->has_key)
        credentials.key = identity->credentials.key;
    identity->credentials = credentials;
    return GDA_OK;
}

static gda_status attempt(struct client *client, uint64_t liveness, uint64_t deadline)
{
    struct identity *identity = &client->identity;
    struct service_hello hello = hello_from(ROLE_RANK, identity->rank);
    bool runs_service = identity->rank == 0 && identity->rendezvous != RENDEZVOUS_RUNNING;

    /* If the address is taken, its service refuses this rank and says why. */
    if (runs_service && !client->server) {
        gda_status status = start_service(client, liveness);
        if (status != GDA_OK && status != GDA_PENDING)
            return status;
    }
    struct credentials credentials = identity->credentials;
    bool discovers = identity->rendezvous == RENDEZVOUS_DISCOVERY && !client->server;
    if (discovers && !discovery_fetch(identity->number, deadline, &credentials))
        return GDA_FAIL(GDA_PENDING, "it has not opened the job on this host");

    hello.size = identity->size;
    hello.liveness = liveness;
    gda_status status =
        service_connect(&credentials, &hello, deadline, &client->connection, &client->welcome);
    /* Discovered credentials are refused only if another service has just replaced theirs. */
    return discovers && status == GDA_ERR_UNREACHABLE ? GDA_PENDING : status;
}

gda_status client_connect(struct client *client, uint64_t liveness, uint64_t deadline)
{
    struct identity *identity = &client->identity;
    gda_status status;
    uint64_t delay = 0;

    if (identity->rendezvous == RENDEZVOUS_PMIX && identity->rank == 0)
        GDA_TRY(start_service(client, liveness));
    if (identity->rendezvous == RENDEZVOUS_PMIX)
        GDA_TRY(pass_credentials(identity, deadline));
    do
        status = attempt(client, liveness, deadline);
    while (status == GDA_PENDING && backoff_sleep(&delay, deadline));
    if (status != GDA_PENDING)
        return status;
    return gda_fail(GDA_ERR_TIMEOUT, "%s did not let rank %d join in time: %s",
                    identity->rendezvous == RENDEZVOUS_RUNNING ? "the job's service" : "rank 0",
                    identity->rank, gda_last_error());
}
