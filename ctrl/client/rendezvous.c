/* From a rank's identity to an open link. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "ctrl/client/client.h"
#include "ctrl/client/pmix.h"

static gda_status start_service(struct client *client, uint64_t liveness)
{
    struct identity *identity = &client->identity;
    struct hello self = hello_from(ROLE_RANK, 0);
    char keeper[sizeof client->welcome.keeper], fresh[JOB_NUMBER_SIZE];
    struct service_options options = {
        .ticket = identity->ticket,
        .number = identity->way == WAY_PMIX ? fresh : identity->number,
        .name = program_invocation_short_name,
        .keeper = keeper,
        .size = identity->size,
        .liveness = liveness,
        .may_shrink = true,
    };

    snprintf(keeper, sizeof keeper, "rank 0 (process %d on %s)", self.pid, self.host);
    GDA_TRY(job_number(NULL, fresh));
    if (!identity->has_key)
        GDA_TRY(gda_random(&options.ticket.key, sizeof options.ticket.key));
    GDA_TRY(keeper_start(&options, &client->keeper));
    identity->ticket = options.ticket;
    return GDA_OK;
}

/* A key that the user gave every rank does not travel. */
static gda_status pass_ticket(struct identity *identity, uint64_t deadline)
{
    struct ticket ticket = identity->ticket;
    gda_job_id id;

    if (identity->has_key)
        ticket.key = (struct key){0};
    GDA_TRY(ticket_to_id(&ticket, &id));
    GDA_TRY(pmix_pass_id(deadline, &id));
    GDA_TRY(ticket_from_id(&id, &ticket));
    if (identity->has_key)
        ticket.key = identity->ticket.key;
    identity->ticket = ticket;
    return GDA_OK;
}

static gda_status attempt(struct client *client, uint64_t liveness, uint64_t deadline)
{
    struct identity *identity = &client->identity;
    struct hello hello = hello_from(ROLE_RANK, identity->rank);
    bool keeps = identity->rank == 0 && identity->way != WAY_TICKET;

    /* If the address is taken, whoever has it says why: an earlier join, or another rank 0. */
    if (keeps && !client->keeper) {
        gda_status status = start_service(client, liveness);
        if (status != GDA_OK && status != GDA_PENDING)
            return status;
    }
    struct ticket ticket = identity->ticket;
    bool knocks = identity->way == WAY_DOOR && !client->keeper;
    if (knocks && !door_knock(identity->number, deadline, &ticket))
        return GDA_FAIL(GDA_PENDING, "it has not opened the job on this host");

    hello.size = identity->size;
    hello.liveness = liveness;
    gda_status status = dial(&ticket, &hello, deadline, &client->link, &client->welcome);
    /* A door's ticket is refused only when its service has just made way for another. */
    return knocks && status == GDA_ERR_UNREACHABLE ? GDA_PENDING : status;
}

gda_status client_reach(struct client *client, uint64_t liveness, uint64_t deadline)
{
    struct identity *identity = &client->identity;
    gda_status status;
    uint64_t nap = 0;

    if (identity->way == WAY_PMIX && identity->rank == 0)
        GDA_TRY(start_service(client, liveness));
    if (identity->way == WAY_PMIX)
        GDA_TRY(pass_ticket(identity, deadline));
    do
        status = attempt(client, liveness, deadline);
    while (status == GDA_PENDING && dial_pause(&nap, deadline));
    if (status != GDA_PENDING)
        return status;
    return gda_fail(GDA_ERR_TIMEOUT, "%s did not let rank %d join in time: %s",
                    identity->way == WAY_TICKET ? "the job's service" : "rank 0", identity->rank,
                    gda_last_error());
}
