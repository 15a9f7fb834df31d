/* Calls on the trace, the debug log and the discovery socket at each point in a client's life. */
#include <stdlib.h>
#include <string.h>

#include "ctrl/client/client.h"

gda_status observe_set_trace(struct client *client, const char *path)
{
    char *copy = path && *path ? strdup(path) : NULL;

    if (path && *path && !copy)
        return gda_out_of_memory();
    pthread_mutex_lock(&client->lock);
    free(client->view.trace_path);
    client->view.trace_path = copy;
    pthread_mutex_unlock(&client->lock);
    return GDA_OK;
}

void observe_comm(struct bootstrap_group *group, gda_comm *comm)
{
    if (comm) {
        debug_explain_comm(comm, group->view.passed_over);
        trace_begin(group, comm);
    } else if (group->comm) {
        pthread_mutex_lock(&group->client->lock);
        debug_explain_changes(group->comm, group->view.passed_over);
        pthread_mutex_unlock(&group->client->lock);
        debug_explain_failure(group->comm);
        trace_end(group);
    }
}

static void close_discovery(struct client_view *view)
{
    if (view->tried_discovery)
        net_close(view->discovery);
    view->discovery = -1;
}

void observe_next_service(struct client *client, const struct welcome *welcome)
{
    memcpy(client->welcome.number, welcome->number, sizeof welcome->number - 1);
    close_discovery(&client->view);
    client->view.tried_discovery = false;
    trace_begin_again(client);
}

/* On a host with neither the service nor an agent, the first rank to ask gets the socket. */
static void serve_discovery(struct client *client)
{
    const struct failover *failover = client->failover;
    struct credentials credentials = client->identity.credentials;
    struct client_view *view = &client->view;

    if (failover)
        credentials.address =
            standby_address(&failover->standbys[failover->host], &credentials.address);
    if (!view->tried_discovery && *client->welcome.number) {
        bool remote = *credentials.address.host && !address_is_loopback(&credentials.address);
        view->discovery = remote ? discovery_listen(client->welcome.number) : -1;
        view->tried_discovery = true;
    }
    if (client->disconnected)
        close_discovery(view);
    if (view->tried_discovery && view->discovery >= 0)
        discovery_serve(view->discovery, &credentials);
}

void observe_progress(struct client *client)
{
    for (struct bootstrap_group *group = client->groups; group; group = group->next)
        if (group->comm)
            debug_explain_changes(group->comm, group->view.passed_over);
    serve_discovery(client);
    trace_progress(client);
}

void observe_exit(struct client *client)
{
    for (struct bootstrap_group *group = client->groups; group; group = group->next)
        if (group->comm)
            debug_explain_failure(group->comm);
    client_send_heartbeat(client);
    trace_exit(client);
}

void observe_close(struct client *client)
{
    close_discovery(&client->view);
    free(client->view.trace_path);
}
