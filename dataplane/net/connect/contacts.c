/* How a rank learns where its peers listen: all at once, or with a tree each when it is needed. */
#include <stdlib.h>
#include <string.h>

#include "dataplane/net/connect/handshake.h"

/* Between two requests for a record that has not reached the exchange. */
#define ASK_AGAIN (20 * GDA_MILLISECOND)

/* All that a rank knows of a peer that is not near. */
struct published_contact {
    struct gda_contact contact;
    char host[sizeof((struct gda_peer_info *)0)->host];
    uint64_t timeout;
};

static void write_own(const struct gda_net *net, struct published_contact *own)
{
    memset(own, 0, sizeof *own);
    memcpy(&own->contact, &net->connector->own, sizeof own->contact);
    memcpy(own->host, net->boot->peer_info[net->boot->rank].host, sizeof own->host);
    own->timeout = gda_timeout_of(net->boot, net->boot->rank);
}

/* A contact is written once, so a thread that has seen it under the lock may read it without. */
static void keep(struct gda_net *net, int rank, const struct published_contact *theirs)
{
    struct gda_connector *connector = net->connector;

    pthread_mutex_lock(&connector->lock);
    if (theirs->contact.port && !connector->contacts[rank].port) {
        connector->contacts[rank] = theirs->contact;
        gda_learn_host(net->boot, rank, theirs->host, theirs->timeout);
    }
    pthread_mutex_unlock(&connector->lock);
}

static bool is_missing(const struct gda_net *net, int rank)
{
    if (!net->boot->tree || !gda_has_handshake(net, gda_peer_of(net, rank)))
        return false;
    pthread_mutex_lock(&net->connector->lock);
    bool missing = !net->connector->contacts[rank].port;
    pthread_mutex_unlock(&net->connector->lock);
    return missing;
}

static gda_status publish(struct gda_net *net, gda_status mine, struct gda_contact **contacts)
{
    struct gda_bootstrap *boot = net->boot;
    struct published_contact own;

    *contacts = gda_sparse_alloc((size_t)boot->size, sizeof **contacts);
    /* First, so that all ranks publish or none does, and their keys stay the same. */
    GDA_TRY(gda_agree_on(boot, GDA_STEP_CONNECT,
                         mine != GDA_OK || *contacts ? mine : gda_out_of_memory()));
    write_own(net, &own);
    return boot->tree->put(boot->exchange.context, &own, sizeof own, &net->connector->key);
}

gda_status gda_contacts_share(struct gda_net *net, gda_status mine)
{
    struct gda_connector *connector = net->connector;
    struct gda_contact *contacts = NULL;
    gda_status status =
        net->boot->tree ? publish(net, mine, &contacts)
                        : gda_bootstrap_gather_peers(net->boot, GDA_STEP_CONNECT, mine,
                                                     &connector->own, sizeof *contacts, &contacts);

    pthread_mutex_lock(&connector->lock);
    connector->contacts = contacts;
    pthread_mutex_unlock(&connector->lock);
    return status;
}

gda_status gda_contacts_fetch(struct gda_net *net, const int *ranks, size_t count)
{
    const struct gda_bootstrap *boot = net->boot;

    if (!boot->tree)
        return GDA_OK;
    struct published_contact *records = calloc(count, sizeof *records + sizeof *ranks);
    if (!records)
        return gda_out_of_memory();
    int *missing = (int *)(records + count), wanted = 0;
    for (size_t i = 0; i < count; i++)
        if (is_missing(net, ranks[i]))
            missing[wanted++] = ranks[i];
    gda_status status = wanted
                            ? boot->tree->get(boot->exchange.context, net->connector->key, missing,
                                              wanted, records, sizeof *records, boot->timeout)
                            : GDA_OK;
    for (int i = 0; status == GDA_OK && i < wanted; i++)
        keep(net, missing[i], &records[i]);
    free(records);
    return status;
}

gda_status gda_contact_await(struct gda_handshake *handshake)
{
    while (is_missing(handshake->net, handshake->peer->rank)) {
        GDA_TRY(gda_handshake_may_wait(handshake));
        gda_sleep(ASK_AGAIN);
        GDA_TRY(gda_contacts_fetch(handshake->net, &handshake->peer->rank, 1));
    }
    return GDA_OK;
}

gda_status gda_contacts_swap(struct gda_handshake *handshake)
{
    struct published_contact own, theirs;

    if (!handshake->net->boot->tree)
        return GDA_OK;
    write_own(handshake->net, &own);
    GDA_TRY(gda_handshake_swap(handshake, GDA_OK, &own, &theirs, sizeof own));
    keep(handshake->net, handshake->peer->rank, &theirs);
    return GDA_OK;
}
