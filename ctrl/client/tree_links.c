/* Connects a group's members into a tree. The service passes each parent's address to its children.
 */
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "ctrl/client/tree.h"

/* Members that have not connected by then are taken to be behind a firewall. */
#define LINK_TIME (30 * GDA_SECOND)
#define ASK_AGAIN (20 * GDA_MILLISECOND)
/* Accepted connections that have not said who they are. One more replaces the oldest. */
#define UNNAMED 64

/* Where a parent listens. Its leaves try the Unix socket first. */
struct parent_address {
    struct standby tcp;
    char on_host[GDA_UNIX_ADDRESS], host[64];
};

struct child_hello {
    struct gather header;
    char host[64];
};

enum vote {
    FOR_STAR,
    LINKED,
    NOT_LINKED,
};

struct linking {
    struct bootstrap_group *group;
    struct tree *tree;
    int listener, unix_listener;
    int missing; /* counts the children, and the parent's welcome */
    struct connection *unnamed[UNNAMED];
    unsigned accepted;
    struct patience patience; /* for the links, without the service's answers */
    char host[64];
};

static struct tree *lay_out(int member, int members)
{
    struct tree_link children[MOST_CHILDREN];
    int span = 1, count = 0;

    for (; span < members && member % (span * TREE_RADIX) == 0; span *= TREE_RADIX)
        for (int child = member + span; child < MIN(member + span * TREE_RADIX, members);
             child += span)
            children[count++] = (struct tree_link){NULL, child, .end = MIN(child + span, members)};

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

static bool may_wait(struct bootstrap_group *group, struct patience *patience)
{
    pthread_mutex_lock(&group->client->lock);
    bool failed = group->failure || group->first_gone;
    pthread_mutex_unlock(&group->client->lock);
    return !failed && patience_check(patience) == GDA_OK;
}

static gda_status call_parent(struct linking *linking, unsigned key, uint64_t timeout)
{
    struct bootstrap_group *group = linking->group;
    const struct credentials *job = &group->client->identity.credentials;
    struct tree_link *parent = &linking->tree->parent;
    struct child_hello hello = {group->header, ""};
    struct parent_address where;
    char text[ADDRESS_TEXT];

    /* A service that has just taken over may not have heard from the parent yet. */
    for (;; gda_sleep(ASK_AGAIN)) {
        GDA_TRY(directory_get(group, key, &parent->member, 1, &where, sizeof where, timeout));
        if (where.tcp.port)
            break;
        if (!may_wait(group, &linking->patience))
            return gda_fail(GDA_ERR_UNREACHABLE, "rank %d does not listen", parent->member);
    }
    struct address address = standby_address(&where.tcp, &job->address);
    memcpy(parent->host, where.host, sizeof where.host - 1);
    memcpy(hello.host, linking->host, sizeof hello.host);
    where.on_host[sizeof where.on_host - 1] = '\0';
    int fd = group->header.member % TREE_RADIX
                 ? net_own(gda_unix_connect(where.on_host, SOCK_STREAM))
                 : -1;
    bool on_host = fd >= 0;
    fd = on_host ? fd : net_connect(&address, gda_deadline(linking->patience.left));
    if (fd < 0)
        return gda_fail_errno("rank %d (on %s) cannot connect to rank %d (on %s) at %s",
                              group->header.member, linking->host, parent->member, parent->host,
                              address_text(&address, text));
    parent->connection = connection_open(fd, on_host ? NULL : &job->key, SIDE_CLIENT);
    if (!parent->connection)
        return gda_out_of_memory();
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
    const struct child_hello *hello = (const struct child_hello *)message.body;
    bool belongs = message.type == MSG_HELLO && message.size == sizeof *hello &&
                   hello->header.group == own->group && hello->header.generation == own->generation;
    for (int i = 0; belongs && *unnamed && i < linking->tree->child_count; i++) {
        struct tree_link *child = &linking->tree->children[i];
        if (child->member != hello->header.member || child->connection)
            continue;
        memcpy(child->host, hello->host, sizeof hello->host - 1);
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

/* Serves the children's handshakes even if `mine` says that the parent's has failed. */
static gda_status shake_hands(struct linking *linking, gda_status mine)
{
    struct connection *parent = linking->tree->parent.connection;
    struct message message;

    linking->missing = linking->tree->child_count + (parent != NULL);
    while (linking->missing && may_wait(linking->group, &linking->patience)) {
        struct pollfd watched[3 + UNNAMED] = {{linking->listener, POLLIN, 0},
                                              connection_watch(parent),
                                              {linking->unix_listener, POLLIN, 0}};
        unsigned count = MIN(linking->accepted, UNNAMED);
        for (unsigned i = 0; i < count; i++)
            watched[3 + i] = connection_watch(linking->unnamed[i]);
        poll(watched, 3 + count, (int)(linking->patience.period / GDA_MILLISECOND));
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
            mine = gda_fail(GDA_ERR_UNREACHABLE, "rank %d (on %s) has hung up on rank %d (on %s)",
                            linking->tree->parent.member, linking->tree->parent.host,
                            linking->group->header.member, linking->host);
        parent = NULL;
        linking->missing--;
    }
    if (mine == GDA_OK && linking->missing)
        return gda_fail(GDA_ERR_UNREACHABLE, "%d of its neighbours did not connect in time",
                        linking->missing);
    return mine;
}

gda_status tree_vote(struct bootstrap_group *group, bool *linked, uint64_t timeout)
{
    size_t members = (size_t)group->header.members;
    char own = (char)(!group->wants_tree ? FOR_STAR : !linked || *linked ? LINKED : NOT_LINKED);
    char *all = malloc(members);

    if (!all)
        return gda_out_of_memory();
    if (own == NOT_LINKED)
        debug_print(GDA_DEBUG_WARN, group->header.member, group->header.members,
                    "the bootstrap is a star and not a tree, which is slow in a large job: %s",
                    gda_last_error());
    gda_status status = bootstrap_exchange(group).all_gather(group, &own, all, 1, timeout);
    const char *star = status == GDA_OK ? memchr(all, FOR_STAR, members) : NULL, *tree = all;
    while (star && tree < all + members && *tree == FOR_STAR)
        tree++;
    if (star && tree < all + members)
        status = gda_fail(GDA_ERR_MISMATCH,
                          "ranks disagree on the bootstrap: rank %td has star, and rank %td tree",
                          star - all, tree - all);
    if (linked)
        *linked = status == GDA_OK && !memchr(all, NOT_LINKED, members);
    free(all);
    return status;
}

static gda_status link_members(struct linking *linking, uint64_t timeout, bool *linked)
{
    struct bootstrap_group *group = linking->group;
    struct parent_address own = {0};
    unsigned key = 0;

    gethostname(linking->host, sizeof linking->host - 1);
    memcpy(own.host, linking->host, sizeof own.host);
    if (linking->tree->child_count) {
        *linked = client_listen(group->client, &own.tcp, &linking->listener) == GDA_OK &&
                  gda_unix_fresh_address(own.on_host) == GDA_OK;
        gda_reserve_descriptors(UNNAMED);
        linking->unix_listener = *linked ? net_own(gda_unix_listen(own.on_host, SOCK_STREAM)) : -1;
    }
    /* A leaf's is empty, but keeps the members' later keys the same. */
    GDA_TRY(directory_put(group, &own, linking->listener < 0 ? 0 : sizeof own, &key));
    GDA_TRY(tree_vote(group, linked, timeout));
    if (!*linked)
        return GDA_OK;
    linking->patience = bootstrap_patience(group, timeout);
    linking->patience.left = MIN(timeout / 4, LINK_TIME);
    gda_status status = group->header.member ? call_parent(linking, key, timeout) : GDA_OK;
    *linked = shake_hands(linking, status) == GDA_OK;
    return tree_vote(group, linked, timeout);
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
