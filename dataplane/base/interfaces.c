/* Filters getifaddrs by name and by kind of address. */
#include "dataplane/base/interfaces.h"

#include <fnmatch.h>
#include <ifaddrs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool gda_name_matches(const char *patterns, const char *name, enum gda_match match)
{
    char pattern[256];

    for (int length; *patterns; patterns += length + (patterns[length] == ',')) {
        length = (int)strcspn(patterns, ",");
        snprintf(pattern, sizeof pattern, "%.*s%s", length, patterns,
                 match == GDA_MATCH_PREFIX ? "*" : "");
        if (length && fnmatch(pattern, name, 0) == 0)
            return true;
    }
    return false;
}

static bool is_usable(const struct ifaddrs *entry)
{
    const struct sockaddr *ip = entry->ifa_addr;
    const struct sockaddr_in6 *v6 = (const void *)ip;

    return ip && entry->ifa_netmask && entry->ifa_flags & IFF_UP &&
           (ip->sa_family == AF_INET ||
            (ip->sa_family == AF_INET6 && !IN6_IS_ADDR_LINKLOCAL(&v6->sin6_addr)));
}

gda_status gda_interfaces(const char *patterns, struct gda_interface **list)
{
    struct ifaddrs *all;
    size_t count = 0;

    if (getifaddrs(&all) != 0)
        return gda_fail_errno("cannot list the network interfaces");
    for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next)
        count++;
    struct gda_interface *next = *list = calloc(count + 1, sizeof *next);
    for (const struct ifaddrs *entry = all; next && entry; entry = entry->ifa_next) {
        if (!is_usable(entry) ||
            (patterns && !gda_name_matches(patterns, entry->ifa_name, GDA_MATCH_WHOLE)))
            continue;
        snprintf(next->name, sizeof next->name, "%s", entry->ifa_name);
        next->flags = entry->ifa_flags;
        next->ip = gda_ip_of(entry->ifa_addr);
        next->netmask = gda_ip_of(entry->ifa_netmask);
        next++;
    }
    freeifaddrs(all);
    return next ? GDA_OK : gda_out_of_memory();
}
