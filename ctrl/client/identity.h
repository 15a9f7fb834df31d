/* Which rank a process is, and where its job's service is, as a launcher or the options say. */
#pragma once

#include "ctrl/protocol/messages.h"

enum rendezvous {
    RENDEZVOUS_NONE,
    RENDEZVOUS_RUNNING,   /* the service runs already */
    RENDEZVOUS_ADDRESS,   /* rank 0 starts it at an address; every rank has the key */
    RENDEZVOUS_DISCOVERY, /* rank 0 starts it on loopback, with a discovery socket */
    RENDEZVOUS_PMIX,      /* rank 0 starts it, and publishes the credentials */
};

struct identity {
    int rank, size, local_rank;
    bool launched; /* these came from somewhere, and are not the defaults of a lone program */
    enum rendezvous rendezvous;
    struct credentials credentials; /* as far as they are known */
    bool has_key;
    char number[JOB_NUMBER_SIZE]; /* the same for each join of this job; empty for an id */

    /* As in gda_job_options. `cancel` lasts only as long as the call that joins. */
    bool independent, wants_tree, traced;
    void (*warn)(const char *text);
    const int *cancel;
};

gda_status identity_find(const gda_job_options *options, struct identity *identity);

/* Has a rank that is alone start a service of its own. */
gda_status identity_serve_alone(struct identity *identity);

/* Whether a NAME=value entry sets one of the GDA_* variables that are read here. */
bool identity_knows(const char *entry);

/* pmix.c: PMIx, which mpirun and srun offer. Its library is loaded at the first call. */
struct pmix_job {
    int rank, size, local_rank, local_size;
    char name[320];
};
gda_status pmix_get_job(struct pmix_job *job);

/* Rank 0 gives the id and the others take it. Every rank makes as many calls as the others. */
gda_status pmix_pass_id(struct patience *patience, gda_job_id *id);
