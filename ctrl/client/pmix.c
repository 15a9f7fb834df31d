/* Loads libpmix, reads the rank and size from it, and passes the job's id through its store. */
#include "ctrl/client/identity.h"

#ifndef GDA_PMIX

gda_status pmix_get_job(struct pmix_job *job)
{
    (void)job;
    return gda_fail(GDA_ERR_UNSUPPORTED, "the launcher offers PMIx, but gdactl was built without "
                                         "it; use 'gdactl run', or rebuild with PMIx's headers");
}

gda_status pmix_pass_id(struct patience *patience, gda_job_id *id)
{
    (void)patience, (void)id;
    return pmix_get_job(NULL);
}

#else

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <pmix.h>

#include "ctrl/protocol/messages.h"

#define CALLS(each) each(Init) each(Finalize) each(Put) each(Commit) each(Get) each(Error_string)
#define DECLARE(name) __typeof__(&PMIx_##name) name; /* NOLINT(bugprone-macro-parentheses) */
#define LOAD(name) found &= (*(void **)&pmix.name = dlsym(library, "PMIx_" #name)) != NULL;

static struct {
    CALLS(DECLARE)
    pmix_proc_t self;
    pid_t owner;
    struct pmix_job job;
    unsigned passes;
    char error[512];
} pmix;

/* The launcher takes a process that ends without this for one that failed. It is left until exit
 * because MPI may share the library, which cannot be started twice. */
static void finalize(void)
{
    if (getpid() == pmix.owner)
        pmix.Finalize(NULL, 0);
}

static int get_number(pmix_rank_t rank, const char *key)
{
    pmix_proc_t whose = pmix.self;
    pmix_value_t *value = NULL;
    int number = -1;

    whose.rank = rank;
    if (pmix.Get(&whose, key, NULL, 0, &value) != PMIX_SUCCESS)
        return number;
    if (value->type == PMIX_UINT32)
        number = (int)value->data.uint32;
    else if (value->type == PMIX_UINT16)
        number = value->data.uint16;
    free(value);
    return number;
}

static void start(void)
{
    void *library = dlopen("libpmix.so.2", RTLD_NOW | RTLD_GLOBAL);
    struct pmix_job *job = &pmix.job;
    bool found = true;

    if (!library)
        library = dlopen(GDA_PMIX "/libpmix.so.2", RTLD_NOW | RTLD_GLOBAL);
    if (library) {
        CALLS(LOAD)
    }
    if (!library || !found) {
        snprintf(pmix.error, sizeof pmix.error, "%s", dlerror());
        return;
    }
    pmix_status_t status = pmix.Init(&pmix.self, NULL, 0);
    if (status != PMIX_SUCCESS) {
        snprintf(pmix.error, sizeof pmix.error, "PMIx_Init: %s", pmix.Error_string(status));
        return;
    }
    pmix.owner = getpid();
    atexit(finalize);
    job->rank = (int)pmix.self.rank;
    job->size = get_number(PMIX_RANK_WILDCARD, PMIX_JOB_SIZE);
    job->local_size = get_number(PMIX_RANK_WILDCARD, PMIX_LOCAL_SIZE);
    job->local_rank = get_number(pmix.self.rank, PMIX_LOCAL_RANK);
    snprintf(job->name, sizeof job->name, "pmix %s", pmix.self.nspace);
    if (job->rank < 0 || job->rank >= job->size || job->local_rank < 0)
        snprintf(pmix.error, sizeof pmix.error, "it gives no job size or no local rank");
}

gda_status pmix_get_job(struct pmix_job *job)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, start);
    if (*pmix.error)
        return GDA_FAIL(GDA_ERR_UNSUPPORTED, "cannot use the launcher's PMIx: %s", pmix.error);
    *job = pmix.job;
    return GDA_OK;
}

/* Uses no fence, so that the service is what waits for the ranks, and can name a late one. PMIx's
 * cached copy of rank 0's data, fetched by MPI or an earlier join, lacks the key: hence the
 * refresh. */
static pmix_status_t get_id(const char *key, bool refresh, gda_job_id *id)
{
    pmix_info_t how[] = {
        {.key = PMIX_TIMEOUT, .value = {.type = PMIX_INT, .data.integer = 1}},
        {.key = "pmix.get.refresh", .value = {.type = PMIX_BOOL, .data.flag = true}},
    };
    pmix_proc_t first = pmix.self;
    pmix_value_t *value = NULL;

    first.rank = 0;
    pmix_status_t status = pmix.Get(&first, key, how, refresh ? 2 : 1, &value);
    if (status != PMIX_SUCCESS)
        return status;
    bool is_id = value->type == PMIX_BYTE_OBJECT && value->data.bo.size == sizeof *id;
    if (is_id) {
        memcpy(id, value->data.bo.bytes, sizeof *id);
        free(value->data.bo.bytes);
    }
    free(value);
    return is_id ? PMIX_SUCCESS : PMIX_ERR_TYPE_MISMATCH;
}

gda_status pmix_pass_id(struct patience *patience, gda_job_id *id)
{
    pmix_key_t key;
    pmix_status_t status;
    uint64_t delay = 0;

    snprintf(key, sizeof key, "gdactl.id.%u", pmix.passes++);
    if (pmix.job.rank == 0) {
        pmix_value_t value = {.type = PMIX_BYTE_OBJECT, .data.bo = {(char *)id, sizeof *id}};
        status = pmix.Put(PMIX_GLOBAL, key, &value);
        if (status == PMIX_SUCCESS)
            status = pmix.Commit();
        return status == PMIX_SUCCESS
                   ? GDA_OK
                   : gda_fail(GDA_ERR_SYSTEM, "PMIx_Put: %s", pmix.Error_string(status));
    }
    for (; (status = get_id(key, delay > 0, id)) != PMIX_SUCCESS;
         backoff_sleep(&delay, UINT64_MAX)) {
        gda_fail(GDA_ERR_TIMEOUT, "rank 0 did not join in time (PMIx: %s)",
                 pmix.Error_string(status));
        GDA_TRY(patience_check(patience));
    }
    return GDA_OK;
}

#endif
