/* This host's network interfaces, and the lists of patterns by which users choose them. */
#pragma once

#include <net/if.h>

#include "dataplane/base/socket.h"

/* One address of an interface. */
struct gda_interface {
    char name[IF_NAMESIZE];
    unsigned flags; /* IFF_RUNNING, IFF_LOOPBACK and so on */
    union gda_ip ip, netmask;
};

enum gda_match {
    GDA_MATCH_WHOLE,
    GDA_MATCH_PREFIX,
};

/* Whether the name fits any of the comma-separated shell patterns. */
bool gda_name_matches(const char *patterns, const char *name, enum gda_match match);

/* Lists, in the kernel's order, the addresses of the interfaces that are up and fit `patterns`, or
 * of all if that is NULL. Leaves out IPv6 link-local ones, which mean nothing to another host. An
 * entry with an empty name ends the list. The caller frees it. */
gda_status gda_interfaces(const char *patterns, struct gda_interface **list);
