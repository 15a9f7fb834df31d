/* A job's credentials, which are its service's address and key, and how a process obtains them. */
#pragma once

#include <gdactl/ctrl.h>

#include "ctrl/protocol/net.h"
#include "dataplane/base/system.h"

struct key {
    unsigned char bytes[32];
};

struct credentials {
    struct key key;
    struct address address;
};

/* A key is the SHA-256 of a secret, which is text. */
enum {
    SECRET_SIZE = 65
};
gda_status secret_create(char secret[static SECRET_SIZE]);
gda_status key_from_secret(const char *source, const char *secret, size_t length, struct key *key);

/* From GDA_KEY or GDA_KEY_FILE. GDA_PENDING where neither is set. */
gda_status key_from_environment(struct key *key);

gda_status credentials_to_id(const struct credentials *credentials, gda_job_id *id);
gda_status credentials_from_id(const gda_job_id *id, struct credentials *credentials);

/* The discovery socket is an abstract Unix socket on which a service gives its credentials to
 * processes of the same user. That is how `gdactl status` finds jobs, and how ranks on one host
 * share a generated key. It is named by the job's number, and goes away with its process. */
enum {
    JOB_NUMBER_SIZE = 13
};

/* The number for a job that its ranks know by this text, or a random one for NULL. */
gda_status job_number(const char *text, char number[static JOB_NUMBER_SIZE]);

/* Returns the listener, or -1 with errno. */
int discovery_listen(const char *number);
void discovery_serve(int discovery, const struct credentials *credentials);

/* False with errno, which is ETIMEDOUT if the socket exists and nothing answers. */
bool discovery_fetch(const char *number, uint64_t deadline, struct credentials *credentials);

/* Calls back with the number of each job that this user has on this host. */
gda_status discovery_list(void (*found)(void *context, const char *number), void *context);
