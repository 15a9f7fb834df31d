/* Connects a group's members into a tree. The service passes each parent's address to its children.
 */
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "ctrl/client/tree.h"

/* Members that have not connected by then are taken to be behind a firewall. */
#define LINK_TIME (30 * GDA_SECOND)
/* Accepted connections that have not said who they are. One more replaces the oldest. */
#define UNNAMED 64

/* Where a parent listens. Its leaves try the Unix socket first. */
struct parent_address {
    struct standby tcp;
    char on_host[GDA_UNIX_ADDRESS];
};

struct linking {
    struct bootstrap_group *group;
    struct tree *tree;
    int listener, unix_listener;
    int missing; /* counts the children, and the parent's welcome */
    struct connection *unnamed[UNNAMED];
    unsigned accepted;
};

static struct tree *lay_out(int member, int members)
{
    struct tree_link children[MOST_CHILDREN];
    int span = 1, count = 0;

    for (; span < members && member % (span * TREE_RADIX) == 0; span *= TREE_RADIX)
        for (int child = member + span; child < MIN(member + span * TREE_RADIX, members);
             child += span)
            children[count++] = (struct tree_link){NULL, child, MIN(child + span, members)};

    struct tree *tree = malloc(sizeof *tree + (size_t)count * sizeof *children);
    if (!tree)
        return NULL;
    *tree = (struct tree){.parent.member = member - member % (span * TREE_RADIX),
                          .end = MIN(member + span, members),
                          .child_count = count};
    memcpy(tree->children, children, (size_t)count * sizeof *children);
    return tree;
}

void tree_disconnect(struct tree *tree)
{
    for (int i = -1; tree && i < tree->child_count; i++) {
        struct tree_link *link = i < 0 ? &tree->parent : &tree->children[i];
        connection_close(link->connection);
        link->connection = NULL;
    }
}

static gda_status call_parent(struct linking *linking, unsigned key, uint64_t timeout)
{
    struct bootstrap_group *group = linking->group;
    const struct credentials *job = &group->client->identity.credentials;
    struct tree_link *parent = &linking->tree->parent;
    struct parent_address where;
    char text[ADDRESS_TEXT];

    GDA_TRY(directory_get(group, key, &parent->member, 1, &where, sizeof where, timeout));
    struct address address = standby_address(&where.tcp, &job->address);
    if (!where.tcp.port)
        return gda_fail(GDA_ERR_UNREACHABLE, "rank %d does not listen", parent->member);
    where.on_host[sizeof where.on_host - 1] = '\0';
    int fd = group->header.member % TREE_RADIX
                 ? net_own(gda_unix_connect(where.on_host, SOCK_STREAM))
                 : -1;
    bool on_host = fd >= 0;
    fd = on_host ? fd : net_connect(&address, gda_deadline(timeout));
    if (fd < 0)
        return gda_fail_errno("cannot connect to rank %d at %s", parent->member,
                              address_text(&address, text));
    parent->connection = connection_open(fd, on_host ? NULL : &job->key, SIDE_CLIENT);
    if (!parent->connection)
        return gda_out_of_memory();
    struct gather hello = {group->header.group, .generation = group->header.generation,
                           .member = group->header.member};
    connection_send(parent->connection, MSG_HELLO, &hello, sizeof hello, NULL, 0);
    return GDA_OK;
}

/* Makes it a child's link once its hello has come, and closes it if that is no child's. */
static void hear(struct linking *linking, struct connection **unnamed)
{
    const struct gather *own = &linking->group->header;
    struct message message = {0};

    connection_flush(*unnamed);
    if (!connection_receive(*unnamed, &message) && (*unnamed)->state == CONNECTION_OPEN)
        return;
    const struct gather *hello = (const struct gather *)message.body;
    bool belongs = message.type == MSG_HELLO && message.size == sizeof *hello &&
                   hello->group == own->group && hello->generation == own->generation;
    for (int i = 0; belongs && *unnamed && i < linking->tree->child_count; i++) {
        struct tree_link *child = &linking->tree->children[i];
        if (child->member != hello->member || child->connection)
            continue;
        connection_send(*unnamed, MSG_WELCOME, NULL, 0, NULL, 0);
        child->connection = *unnamed;
        *unnamed = NULL;
        linking->missing--;
    }
    connection_close(*unnamed);
    *unnamed = NULL;
}

static void take_call(struct linking *linking, int fd, const struct key *key)
{
    struct connection **slot = &linking->unnamed[linking->accepted++ % UNNAMED];

    connection_close(*slot);
    *slot = fd < 0 ? NULL : connection_open(fd, key, SIDE_SERVER);
    if (fd < 0)
        gda_sleep(GDA_MILLISECOND); /* without a descriptor, the listener stays readable */
}

static bool has_failed(struct bootstrap_group *group)
{
    pthread_mutex_lock(&group->client->lock);
    bool failed = group->failure || group->first_gone;
    pthread_mutex_unlock(&group->client->lock);
    return failed;
}

/* Serves the children's handshakes even if `mine` says that the parent's has failed. */
static gda_status shake_hands(struct linking *linking, gda_status mine, uint64_t timeout)
{
    struct connection *parent = linking->tree->parent.connection;
    struct patience patience = bootstrap_patience(linking->group, timeout);
    struct message message;

    patience.left = timeout;
    linking->missing = linking->tree->child_count + (parent != NULL);
    while (linking->missing && patience_check(&patience) == GDA_OK && !has_failed(linking->group)) {
        struct pollfd watched[3 + UNNAMED] = {{linking->listener, POLLIN, 0},
                                              connection_watch(parent),
                                              {linking->unix_listener, POLLIN, 0}};
        unsigned count = MIN(linking->accepted, UNNAMED);
        for (unsigned i = 0; i < count; i++)
            watched[3 + i] = connection_watch(linking->unnamed[i]);
        poll(watched, 3 + count, (int)(patience.period / GDA_MILLISECOND));
        for (unsigned i = 0; i < count; i++)
            if (linking->unnamed[i] && watched[3 + i].revents)
                hear(linking, &linking->unnamed[i]);
        if (watched[0].revents)
            take_call(linking, net_accept(linking->listener),
                      &linking->group->client->identity.credentials.key);
        if (watched[2].revents)
            take_call(linking, net_own(gda_unix_accept(linking->unix_listener)), NULL);
        if (!parent || !watched[1].revents)
            continue;
        connection_flush(parent);
        if (!connection_receive(parent, &message) && parent->state == CONNECTION_OPEN)
            continue;
        if (parent->state != CONNECTION_OPEN)
            mine =
                gda_fail(GDA_ERR_UNREACHABLE, "rank %d has hung up", linking->tree->parent.member);
        parent = NULL;
        linking->missing--;
    }
    if (mine == GDA_OK && linking->missing)
        return gda_fail(GDA_ERR_UNREACHABLE, "%d of its neighbours did not connect in time",
                        linking->missing);
    return mine;
}

/* Collective. Leaves `*holds` true only if it was on every member, and logs why it was not. */
static gda_status agree_if(struct bootstrap_group *group, bool *holds, uint64_t timeout)
{
    size_t members = (size_t)group->header.members;
    bool *all = malloc(members);

    if (!*holds)
        debug_print(GDA_DEBUG_WARN, group->header.member, group->header.members,
                    "the bootstrap is a star and not a tree, which is slow in a large job: %s",
                    gda_last_error());
    gda_status status = all ? bootstrap_exchange(group).all_gather(group, holds, all, 1, timeout)
                            : gda_out_of_memory();
    *holds = status == GDA_OK && !memchr(all, 0, members);
    free(all);
    return status;
}

static gda_status link_members(struct linking *linking, uint64_t timeout, bool *linked)
{
    struct bootstrap_group *group = linking->group;
    struct parent_address own = {0};
    unsigned key = 0;

    if (linking->tree->child_count) {
        gda_reserve_descriptors((size_t)MAX(group->client->wake_fd, 0) + UNNAMED);
        *linked = client_listen(group->client, &own.tcp, &linking->listener) == GDA_OK &&
                  gda_unix_fresh_address(own.on_host) == GDA_OK;
        linking->unix_listener = *linked ? net_own(gda_unix_listen(own.on_host, SOCK_STREAM)) : -1;
    }
    /* A leaf's is empty, but keeps the members' later keys the same. */
    GDA_TRY(directory_put(group, &own, linking->listener < 0 ? 0 : sizeof own, &key));
    GDA_TRY(agree_if(group, linked, timeout));
    if (!*linked)
        return GDA_OK;
    gda_status status = group->header.member ? call_parent(linking, key, timeout) : GDA_OK;
    *linked = shake_hands(linking, status, MIN(timeout / 4, LINK_TIME)) == GDA_OK;
    return agree_if(group, linked, timeout);
}

gda_status tree_open(struct bootstrap_group *group, uint64_t timeout)
{
    if (!group->wants_tree || group->tree)
        return GDA_OK;
    struct linking linking = {group, lay_out(group->header.member, group->header.members),
                              .listener = -1, .unix_listener = -1};
    bool linked = true;
    gda_status status =
        linking.tree ? link_members(&linking, timeout, &linked) : gda_out_of_memory();

    net_close(linking.listener);
    net_close(linking.unix_listener);
    for (int i = 0; i < UNNAMED; i++)
        connection_close(linking.unnamed[i]);
    if (status == GDA_OK && linked) {
        group->tree = linking.tree;
        return GDA_OK;
    }
    tree_disconnect(linking.tree);
    free(linking.tree);
    group->wants_tree = false;
    if (status != GDA_OK) {
        pthread_mutex_lock(&group->client->lock);
        bootstrap_fail_all(group, status);
        pthread_mutex_unlock(&group->client->lock);
    }
    return status;
}
