/* Applies GDA_INTERFACE or NCCL_SOCKET_IFNAME to the interfaces of this host. */
#include "contrib/nccl/interfaces.h"

#include <errno.h>
#include <fnmatch.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Whether the name fits any entry of the list, once `suffix` is added to it. */
static bool listed(const char *list, const char *suffix, const char *name)
{
    for (int length; *list; list += length + (list[length] == ',')) {
        char pattern[INTERFACES_SIZE];
        length = (int)strcspn(list, ",");
        snprintf(pattern, sizeof pattern, "%.*s%s", length, list, suffix);
        if (length && fnmatch(pattern, name, 0) == 0)
            return true;
    }
    return false;
}

/* NCCL's lists hold prefixes. A leading '^' turns one around, and '=' asks for whole names. */
static bool nccl_allows(const char *list, const char *name)
{
    bool excludes = *list == '^', whole = list[excludes] == '=';
    return listed(list + excludes + whole, whole ? "" : "*", name) != excludes;
}

static bool has_address(const struct ifaddrs *interface)
{
    const struct sockaddr *ip = interface->ifa_addr;
    const struct sockaddr_in6 *ip6 = (const void *)ip;

    return ip && interface->ifa_flags & IFF_UP &&
           (ip->sa_family == AF_INET ||
            (ip->sa_family == AF_INET6 && !IN6_IS_ADDR_LINKLOCAL(&ip6->sin6_addr)));
}

ncclResult_t interfaces_choose(const char *call, char names[static INTERFACES_SIZE])
{
    const char *list = getenv("GDA_INTERFACE");
    bool ours = list && *list;
    const char *variable = ours ? "GDA_INTERFACE" : "NCCL_SOCKET_IFNAME";
    struct ifaddrs *all;
    size_t used = 0;

    *names = '\0';
    list = getenv(variable);
    if (!list || !*list)
        return ncclSuccess;
    if (getifaddrs(&all) != 0)
        return FAIL(ncclSystemError, call, "cannot list the interfaces: %s", strerror(errno));
    /* Loopback comes last, as the first name is where other hosts will look for the job. */
    for (unsigned loopback = 0; loopback <= IFF_LOOPBACK; loopback += IFF_LOOPBACK) {
        for (const struct ifaddrs *each = all; each; each = each->ifa_next) {
            const char *name = each->ifa_name;
            if ((each->ifa_flags & IFF_LOOPBACK) == loopback && has_address(each) &&
                (ours ? listed(list, "", name) : nccl_allows(list, name)) &&
                !listed(names, "", name) && used + strlen(name) + 1 < INTERFACES_SIZE)
                used += (size_t)sprintf(names + used, "%s%s", used ? "," : "", name);
        }
    }
    freeifaddrs(all);
    if (!used)
        return FAIL(ncclInvalidUsage, call, "%s is '%s', which fits no interface with an address",
                    variable, list);
    return ncclSuccess;
}
