/* Applies GDA_INTERFACE or NCCL_SOCKET_IFNAME to the interfaces of this host. */
#include "contrib/nccl/settings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "dataplane/base/interfaces.h"

/* NCCL's lists hold prefixes. A leading '^' turns one around, and '=' asks for whole names. */
static bool nccl_allows(const char *list, const char *name)
{
    bool excludes = *list == '^', whole = list[excludes] == '=';
    return gda_name_matches(list + excludes + whole, name,
                            whole ? GDA_MATCH_WHOLE : GDA_MATCH_PREFIX) != excludes;
}

ncclResult_t interfaces_choose(const char *call, char names[static LIST_SIZE])
{
    const char *list = getenv("GDA_INTERFACE");
    bool ours = list && *list;
    const char *variable = ours ? "GDA_INTERFACE" : "NCCL_SOCKET_IFNAME";
    struct gda_interface *all;
    size_t used = 0;

    *names = '\0';
    list = ours ? list : conf_value(variable);
    if (!list)
        return ncclSuccess;
    GDA_TRY(result_of(call, gda_interfaces(ours ? list : NULL, &all)));
    /* Loopback comes last, as the first name is where other hosts will look for the job. */
    for (unsigned loopback = 0; loopback <= IFF_LOOPBACK; loopback += IFF_LOOPBACK) {
        for (const struct gda_interface *each = all; *each->name; each++) {
            const char *name = each->name;
            if ((each->flags & IFF_LOOPBACK) == loopback && (ours || nccl_allows(list, name)) &&
                !gda_name_matches(names, name, GDA_MATCH_WHOLE) &&
                used + strlen(name) + 1 < LIST_SIZE)
                used += (size_t)sprintf(names + used, "%s%s", used ? "," : "", name);
        }
    }
    free(all);
    if (!used)
        return FAIL(ncclInvalidUsage, call, "%s is '%s', which fits no interface with an address",
                    variable, list);
    return ncclSuccess;
}
