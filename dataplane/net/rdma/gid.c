/* Chooses a port's addresses from its GID table, which has holes and differs between hosts. */
#include <arpa/inet.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "dataplane/base/interfaces.h"
#include "dataplane/net/rdma/nic.h"

/* A request names its GID in one byte. */
#define MOST_GIDS 256

static const uint8_t ipv4_prefix[12] = {[10] = 0xff, 0xff};

/* -1 for anything but a decimal number up to `most`. */
static int number_in(const char *text, int most)
{
    size_t digits = strspn(text, "0123456789");
    long value = digits && digits < 4 && !text[digits] ? strtol(text, NULL, 10) : -1;

    return value <= most ? (int)value : -1;
}

gda_status rdma_gid_parse(const char *text, struct rdma_gid_filter *filter)
{
    char address[INET6_ADDRSTRLEN] = "";

    *filter = (struct rdma_gid_filter){text ? number_in(text, MOST_GIDS - 1) : -1, -1, {{0}}};
    if (!text || filter->index >= 0)
        return GDA_OK;

    size_t length = strcspn(text, "/");
    memcpy(address, text, length < sizeof address ? length : 0);
    memcpy(filter->prefix.raw, ipv4_prefix, sizeof ipv4_prefix);
    int width =
        inet_pton(AF_INET, address, filter->prefix.raw + sizeof ipv4_prefix) == 1 ? 32 : 128;
    int bits = text[length] ? number_in(text + length + 1, width) : width;
    if (bits < 0 || (width == 128 && inet_pton(AF_INET6, address, filter->prefix.raw) != 1))
        return gda_fail(GDA_ERR_INVALID,
                        "the gid '%.64s' is not an index below %d, an address, or a prefix such as "
                        "10.1.0.0/16",
                        text, MOST_GIDS);
    filter->bits = 128 - width + bits;
    return GDA_OK;
}

static bool passes(const struct rdma_gid_filter *filter, int index, const union ibv_gid *gid)
{
    for (int bit = 0; bit < filter->bits; bit++)
        if ((gid->raw[bit / 8] ^ filter->prefix.raw[bit / 8]) & 0x80 >> bit % 8)
            return false;
    return filter->index < 0 || filter->index == index;
}

static enum rdma_family family_of(const struct ibv_gid_entry *entry)
{
    const uint8_t *raw = entry->gid.raw;

    if (entry->gid_type == IBV_GID_TYPE_IB)
        return RDMA_LINK_LOCAL;
    if (entry->gid_type != IBV_GID_TYPE_ROCE_V2)
        return RDMA_FIRST_ROCE;
    if (memcmp(raw, ipv4_prefix, sizeof ipv4_prefix) == 0)
        return RDMA_IPV4;
    return raw[0] == 0xfe && (raw[1] & 0xc0) == 0x80 ? RDMA_LINK_LOCAL : RDMA_IPV6;
}

/* 169.254.0.0/16, which an interface gives itself when it is given no IPv4 address. */
static bool is_link_local(const union ibv_gid *gid)
{
    return gid->raw[12] == 169 && gid->raw[13] == 254;
}

static bool is_own(const struct gda_interface *own, const struct ibv_gid_entry *entry)
{
    bool four = family_of(entry) == RDMA_IPV4;

    for (; *own->name; own++)
        if (own->ip.any.sa_family == (four ? AF_INET : AF_INET6) &&
            (four ? memcmp(&own->ip.v4.sin_addr, entry->gid.raw + 12, 4)
                  : memcmp(&own->ip.v6.sin6_addr, entry->gid.raw, 16)) == 0)
            return true;
    return false;
}

/* Lists the entries that the filter passes. */
static gda_status read_table(const struct rdma_nic *nic, int length,
                             const struct rdma_gid_filter *filter, struct ibv_gid_entry *entries,
                             int *count)
{
    static const union ibv_gid hole;

    for (int index = 0; index < length && index < MOST_GIDS; index++) {
        struct ibv_gid_entry entry = {0};
        int error = verbs._ibv_query_gid_ex(nic->context, nic->port, (uint32_t)index, &entry, 0,
                                            sizeof entry);
        /* Through sysfs, a hole or another namespace's entry may read as any of these. */
        if (error && error != ENODATA && error != EINVAL && error != ENODEV)
            return rdma_verb_failed(nic, error, "read its GID table");
        entry.gid_index = (uint32_t)index;
        if (!error && memcmp(entry.gid.raw, hole.raw, sizeof hole.raw) != 0 &&
            passes(filter, index, &entry.gid))
            entries[(*count)++] = entry;
    }
    return GDA_OK;
}

/* A pod that shares its NIC also sees the addresses of the host and of other pods. If any routable
 * address is this network namespace's, the others are dropped. */
static gda_status drop_foreign(struct ibv_gid_entry *entries, int *count)
{
    struct gda_interface *own = NULL;
    bool any_own = false;
    int kept = 0;

    GDA_TRY(gda_interfaces(NULL, &own));
    for (int i = 0; i < *count; i++)
        any_own |= family_of(&entries[i]) <= RDMA_IPV6 && is_own(own, &entries[i]);
    for (int i = 0; i < *count; i++)
        if (!any_own || family_of(&entries[i]) > RDMA_IPV6 || is_own(own, &entries[i]))
            entries[kept++] = entries[i];
    free(own);
    *count = kept;
    return GDA_OK;
}

gda_status rdma_gid_choose(const struct rdma_nic *nic, int length,
                           const struct rdma_gid_filter *filter, struct rdma_port *port)
{
    struct ibv_gid_entry entries[MOST_GIDS];
    int count = 0;

    memset(port->gid_indices, -1, sizeof port->gid_indices);
    GDA_TRY(read_table(nic, length, filter, entries, &count));
    GDA_TRY(drop_foreign(entries, &count));
    for (const struct ibv_gid_entry *entry = entries; entry < entries + count; entry++) {
        enum rdma_family family = family_of(entry);
        /* Where InfiniBand routers join subnets, the second GID holds the floating LID. */
        uint16_t floating = (uint16_t)(entry->gid.raw[4] << 8 | entry->gid.raw[5]);
        bool floats = entry->gid_type == IBV_GID_TYPE_IB && entry->gid_index == 1 && floating;
        if (floats)
            port->floating_lid = floating;
        if (port->gid_indices[family] < 0 || floats ||
            (family == RDMA_IPV4 && is_link_local(&port->gids[family]))) {
            port->gid_indices[family] = (int16_t)entry->gid_index;
            port->gids[family] = entry->gid;
        }
    }
    if (port->gid_indices[RDMA_IPV6] >= 0 && is_link_local(&port->gids[RDMA_IPV4]))
        port->gid_indices[RDMA_IPV4] = -1;
    if (count)
        return GDA_OK;
    return gda_fail(GDA_ERR_UNSUPPORTED, "%s has no GID%s", nic->name,
                    filter->index < 0 && filter->bits < 0 ? "; give its interface an IP address"
                                                          : " that the gid setting takes");
}

enum rdma_family rdma_common_family(const struct rdma_port *ours, const struct rdma_port *theirs)
{
    int family = ours->ethernet == theirs->ethernet ? 0 : RDMA_FAMILIES;

    while (family < RDMA_FAMILIES &&
           (ours->gid_indices[family] < 0 || theirs->gid_indices[family] < 0))
        family++;
    return (enum rdma_family)family;
}
