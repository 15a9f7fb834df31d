/* Loads libgdactl-ctrl when it is first needed. A preloaded library enters every process of a job,
 * where the libraries that it needs would take the place of those that the program brings. */
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

#include "contrib/nccl/task.h"

struct ctrl_calls ctrl;
static char failure[GDA_ERROR_TEXT];

/* It lies beside the dataplane. */
static void load(void)
{
    char path[PATH_MAX + sizeof CTRL_LIBRARY + 1] = "";
    void *dataplane = NULL;
    Dl_info unused;

    if (dladdr1(gda_version(), &unused, &dataplane, RTLD_DL_LINKMAP))
        dlinfo(dataplane, RTLD_DI_ORIGIN, path);
    snprintf(path + strlen(path), sizeof path - strlen(path), "/%s", CTRL_LIBRARY);
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        snprintf(failure, sizeof failure, "%s", dlerror());
        return;
    }
    *(void **)&ctrl.id_create = dlsym(library, "gda_job_id_create");
    *(void **)&ctrl.join = dlsym(library, "gda_job_join");
    *(void **)&ctrl.exclude = dlsym(library, "gda_job_exclude");
    if (!ctrl.id_create || !ctrl.join || !ctrl.exclude)
        snprintf(failure, sizeof failure, "%.400s is from an older gdactl", path);
}

ncclResult_t ctrl_load(const char *call)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, load);
    return *failure ? FAIL(ncclSystemError, call, "%s", failure) : ncclSuccess;
}
