/* TCP and Unix sockets. All are non-blocking and close on exec. A function that makes one returns
 * its descriptor, or -1 and errno. */
#pragma once

#include <netinet/in.h>

#include "dataplane/base/error.h"

union gda_ip {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

/* Copies an IPv4 or IPv6 socket address. */
union gda_ip gda_ip_of(const struct sockaddr *address);

/* Listens at `ip`, or at every address if that is NULL. Fills in a port of 0. */
int gda_tcp_listen(const struct sockaddr *ip, uint16_t *port);
/* Only starts to connect. The socket polls writable once that has ended, well or badly. */
int gda_tcp_connect(const struct sockaddr *ip, uint16_t port);
int gda_tcp_accept(int listener);

/* Unix sockets talk only to their own user. An address is a path, or "@name" in the abstract
 * namespace, which leaves nothing behind. */
#define GDA_UNIX_ADDRESS 48
gda_status gda_unix_fresh_address(char address[GDA_UNIX_ADDRESS]);
int gda_unix_listen(const char *address, int type);
int gda_unix_connect(const char *address, int type);
int gda_unix_accept(int listener);

/* Sets an integer option. For those that only tune a socket, so a failure is not reported. */
void gda_socket_set(int fd, int level, int option, int value);

/* Whether any of the poll events came before the deadline. */
bool gda_fd_wait(int fd, short events, uint64_t deadline);
