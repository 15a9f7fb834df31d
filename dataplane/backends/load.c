/* Finds the GPU back end, beside this library, when it is first needed. */
#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "dataplane/backends/backend.h"
#include "dataplane/base/error.h"

static const struct gda_backend *loaded;
static int devices;
static char folder[PATH_MAX], reasons[GDA_ERROR_TEXT];

/* The loader's name for this library may be relative, and the program may change directory. */
__attribute__((constructor)) static void find_folder(void)
{
    Dl_info self;

    if (dladdr(&loaded, &self) && realpath(self.dli_fname, folder))
        *strrchr(folder, '/') = '\0';
}

static gda_status try_backend(const char *name)
{
    char path[PATH_MAX + 32];

    snprintf(path, sizeof path, "%s/libgdactl-%s.so", folder, name);
    if (access(path, F_OK) != 0)
        return gda_fail(GDA_ERR_UNSUPPORTED, "not built");
    /* Never closed: GPU runtimes leave threads and exit handlers behind. */
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    const struct gda_backend *backend = library ? dlsym(library, "gda_backend_table") : NULL;
    if (!backend)
        return gda_fail(GDA_ERR_UNSUPPORTED, "%s", dlerror());
    if (strcmp(backend->version, GDA_VERSION) != 0)
        return gda_fail(GDA_ERR_UNSUPPORTED, "%s is from gdactl %s", path, backend->version);

    GDA_TRY(backend->count(&devices));
    if (devices == 0)
        return gda_fail(GDA_ERR_UNSUPPORTED, "no device");
    loaded = backend;
    return GDA_OK;
}

static void load(void)
{
    static const char *const names[] = {"cuda", "hip"};

    for (size_t i = 0; i < sizeof names / sizeof *names && try_backend(names[i]) != GDA_OK; i++) {
        size_t used = strlen(reasons);
        snprintf(reasons + used, sizeof reasons - used, "%s%s: %s", used ? "; " : "", names[i],
                 gda_last_error());
    }
}

const struct gda_backend *gda_gpu_backend(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, load);
    if (!loaded)
        gda_fail(GDA_ERR_UNSUPPORTED, "no usable GPU (%s)", reasons);
    return loaded;
}

int gda_gpu_count(void)
{
    return gda_gpu_backend() ? devices : 0;
}

gda_status gda_gpu_query(int gpu, gda_gpu_info *info)
{
    gda_gpu_info found = {0};

    if (!info || info->struct_size < sizeof info->struct_size)
        return gda_fail(GDA_ERR_INVALID, "pass a gda_gpu_info whose struct_size is set");
    if (!gda_gpu_backend())
        return GDA_ERR_UNSUPPORTED;
    if (gpu < 0 || gpu >= devices)
        return gda_fail(GDA_ERR_UNSUPPORTED, "there is no GPU %d: this process sees %d", gpu,
                        devices);
    GDA_TRY(loaded->query(gpu, &found));
    found.struct_size = info->struct_size < sizeof found ? info->struct_size : sizeof found;
    memcpy(info, &found, found.struct_size);
    return GDA_OK;
}
