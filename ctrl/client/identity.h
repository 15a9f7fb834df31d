/* Which rank a process is, and where its job's service is, as a launcher or the options say. */
#ifndef CTRL_CLIENT_IDENTITY_H
#define CTRL_CLIENT_IDENTITY_H

#include "ctrl/protocol/credentials.h"

enum way {
    WAY_ALONE,
    WAY_TICKET,  /* the service runs already */
    WAY_ADDRESS, /* rank 0 starts it at an address, with a key that every rank has */
    WAY_DOOR,    /* rank 0 starts it on loopback, and the others fetch the ticket at its door */
    WAY_PMIX,    /* rank 0 starts it, and publishes the ticket */
};

struct identity {
    int rank, size, local_rank;
    bool launched; /* these came from somewhere, and are not the defaults of a lone program */
    enum way way;
    struct ticket ticket; /* as far as it is known */
    bool has_key;
    char number[JOB_NUMBER_SIZE]; /* the same for each join of this job; empty for an id */
};

gda_status identity_find(const gda_job_options *options, struct identity *identity);

/* Whether a NAME=value entry sets one of the GDA_* variables that are read here. */
bool identity_knows(const char *entry);

#endif
