/* Reads a rank's identity from the options, or from gdactl's, torchrun's or PMIx's variables. */
#include "ctrl/client/identity.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ctrl/client/settings.h"
#include "dataplane/base/interfaces.h"

struct names {
    const char *rank, *size, *local_rank;
};

static const struct names ours = {"GDA_RANK", "GDA_SIZE", "GDA_LOCAL_RANK"};
static const struct names torchrun = {"RANK", "WORLD_SIZE", "LOCAL_RANK"};
static const struct address loopback = {.host = "127.0.0.1"};

/* An empty variable counts as unset. */
static const char *variable(const char *name)
{
    const char *text = getenv(name);
    return text && *text ? text : NULL;
}

static bool holds(const char *name, const char *text)
{
    const char *value = variable(name);
    return value && text && strcmp(value, text) == 0;
}

/* Fails, naming all that are unset. The list ends with NULL. */
static gda_status require(const char *given, const char *const *names)
{
    char missing[128] = "";

    for (size_t used = 0; *names; names++)
        if (!variable(*names))
            used += (size_t)snprintf(missing + used, sizeof missing - used, " %s", *names);
    if (*missing)
        return gda_fail(GDA_ERR_INVALID, "%s is set, but a rank also needs%s", given, missing);
    return GDA_OK;
}

static gda_status read_numbers(const struct names *names, struct identity *identity)
{
    const char *local = variable(names->local_rank);
    uint64_t size = 0, rank = 0, local_rank = 0;

    GDA_TRY(parse_count(names->size, variable(names->size), 1, GDA_MAX_RANKS, &size));
    GDA_TRY(parse_count(names->rank, variable(names->rank), 0, size - 1, &rank));
    if (local)
        GDA_TRY(parse_count(names->local_rank, local, 0, size - 1, &local_rank));
    identity->size = (int)size;
    identity->rank = (int)rank;
    identity->local_rank = (int)(local ? local_rank : rank);
    return GDA_OK;
}

static gda_status look_for_key(struct identity *identity)
{
    gda_status status = key_from_environment(&identity->credentials.key);

    identity->has_key = status == GDA_OK;
    return status == GDA_PENDING ? GDA_OK : status;
}

static gda_status by_discovery(const char *name, struct identity *identity)
{
    identity->rendezvous = RENDEZVOUS_DISCOVERY;
    identity->credentials.address = loopback;
    return job_number(name, identity->number);
}

static gda_status by_address(const char *source, const char *text, struct identity *identity)
{
    if (*text == '@')
        return by_discovery(text, identity);
    GDA_TRY(address_parse(source, text, PORT_REQUIRED, &identity->credentials.address));
    GDA_TRY(look_for_key(identity));
    if (!identity->has_key && !address_is_loopback(&identity->credentials.address))
        return gda_fail(GDA_ERR_INVALID,
                        "the job's address, %s, is beyond loopback, and that needs a key: give "
                        "every rank the same GDA_KEY_FILE or GDA_KEY",
                        text);
    identity->rendezvous = identity->has_key ? RENDEZVOUS_ADDRESS : RENDEZVOUS_DISCOVERY;
    return job_number(text, identity->number);
}

static gda_status from_options(const gda_job_options *options, struct identity *identity)
{
    if (options->size < 0 || options->size > GDA_MAX_RANKS || options->rank < 0 ||
        options->rank >= options->size || options->local_rank < 0)
        return gda_fail(GDA_ERR_INVALID, "there is no rank %d (local rank %d) in a job of %d",
                        options->rank, options->local_rank, options->size);
    identity->rank = options->rank;
    identity->size = options->size;
    identity->local_rank = options->local_rank;
    if (options->id) {
        identity->rendezvous = RENDEZVOUS_RUNNING;
        return credentials_from_id(options->id, &identity->credentials);
    }
    if (options->size > 1 && !options->address)
        return gda_fail(GDA_ERR_INVALID, "%d ranks need an address or an id", options->size);
    return options->size > 1 ? by_address("address", options->address, identity) : GDA_OK;
}

static gda_status from_our_variables(const char *given, struct identity *identity)
{
    bool alone = holds(ours.size, "1") && !variable("GDA_JOB");

    GDA_TRY(
        require(given, (const char *[]){ours.rank, ours.size, alone ? NULL : "GDA_ADDRESS", NULL}));
    GDA_TRY(read_numbers(&ours, identity));
    if (alone)
        return GDA_OK;
    GDA_TRY(by_address("GDA_ADDRESS", variable("GDA_ADDRESS"), identity));
    if (!variable("GDA_JOB"))
        return GDA_OK;
    identity->rendezvous = RENDEZVOUS_RUNNING;
    return identity->has_key ? GDA_OK : require("GDA_JOB", (const char *[]){"GDA_KEY_FILE", NULL});
}

static gda_status from_torchrun(const char *given, struct identity *identity)
{
    bool alone = holds(torchrun.size, "1"), addressed = alone || variable("GDA_ADDRESS");
    struct address master = {0};
    char text[ADDRESS_TEXT], name[ADDRESS_TEXT + 32];
    uint64_t port = 0;

    GDA_TRY(
        require(given, (const char *[]){torchrun.rank, torchrun.size,
                                        addressed ? NULL : "MASTER_ADDR", "MASTER_PORT", NULL}));
    GDA_TRY(read_numbers(&torchrun, identity));
    if (addressed)
        return alone ? GDA_OK : by_address("GDA_ADDRESS", variable("GDA_ADDRESS"), identity);
    GDA_TRY(parse_count("MASTER_PORT", variable("MASTER_PORT"), 1, UINT16_MAX, &port));
    snprintf(master.host, sizeof master.host, "%s", variable("MASTER_ADDR"));
    /* PyTorch's own store has MASTER_PORT. */
    master.port = (uint16_t)(port == UINT16_MAX ? port - 1 : port + 1);
    address_text(&master, text);
    if (!holds("LOCAL_WORLD_SIZE", variable(torchrun.size)) && !address_is_loopback(&master))
        return by_address("MASTER_ADDR", text, identity);
    snprintf(name, sizeof name, "torchrun %s", text);
    return by_discovery(name, identity);
}

static gda_status from_pmix(struct identity *identity)
{
    struct pmix_job job;

    GDA_TRY(pmix_get_job(&job));
    identity->rank = job.rank;
    identity->size = job.size;
    identity->local_rank = job.local_rank;
    if (job.size == 1)
        return GDA_OK;
    identity->rendezvous = RENDEZVOUS_PMIX;
    GDA_TRY(look_for_key(identity));
    if (variable("GDA_ADDRESS"))
        GDA_TRY(address_of_this_host(variable("GDA_ADDRESS"), &identity->credentials.address));
    else if (job.local_size == job.size)
        identity->credentials.address = loopback;
    else if (job.rank == 0)
        GDA_TRY(address_of_this_host(NULL, &identity->credentials.address));
    return job_number(job.name, identity->number);
}

static const char *first_set(const char *const *names)
{
    while (*names && !variable(*names))
        names++;
    return *names;
}

gda_status identity_find(const gda_job_options *options, struct identity *identity)
{
    const char *our = first_set((const char *[]){ours.rank, ours.size, ours.local_rank, NULL});
    const char *torch = first_set((const char *[]){torchrun.rank, torchrun.size, NULL});

    *identity = (struct identity){.size = 1,
                                  .launched = true,
                                  .independent = options->independent,
                                  .warn = options->warn,
                                  .cancel = options->cancel};
    if (options->size || options->id)
        return from_options(options, identity);
    if (our)
        return from_our_variables(our, identity);
    if (torch)
        return from_torchrun(torch, identity);
    if (variable("PMIX_NAMESPACE"))
        return from_pmix(identity);
    if (variable("GDA_ADDRESS"))
        return from_our_variables("GDA_ADDRESS", identity);

    /* Each task would otherwise take itself for the whole job. */
    const char *tasks = first_set((const char *[]){"SLURM_STEP_NUM_TASKS", "PMI_SIZE", NULL});
    if (tasks && !holds(tasks, "1"))
        return gda_fail(GDA_ERR_INVALID,
                        "this is one of %s tasks (%s), but their launcher offers no PMIx; use "
                        "'srun --mpi=pmix', Open MPI's mpirun or 'gdactl run'",
                        variable(tasks), tasks);
    identity->launched = false;
    return GDA_OK;
}

gda_status identity_serve_alone(struct identity *identity)
{
    return by_discovery(NULL, identity);
}

bool identity_knows(const char *entry)
{
    return gda_name_matches(
        "GDA_RANK=,GDA_SIZE=,GDA_LOCAL_RANK=,GDA_ADDRESS=,GDA_KEY=,GDA_KEY_FILE=,GDA_JOB=", entry,
        GDA_MATCH_PREFIX);
}
