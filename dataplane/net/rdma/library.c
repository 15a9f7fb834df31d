/* Loads rdma-core when it is first needed, so that a machine without it can use the other paths. */
#include <dlfcn.h>
#include <pthread.h>

#include "dataplane/net/rdma/nic.h"

#define VERBS "libibverbs.so.1"
#define MLX5 "libmlx5.so.1"

struct rdma_verbs verbs;

struct symbol {
    const char *name;
    void **address;
};

#define SYMBOL(name) {#name, (void **)&verbs.name},

/* Never closed: providers keep state for the life of the process. */
static gda_status load(const char *file, int release, const struct symbol *symbols, bool *loaded)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    gda_status status = GDA_OK;

    pthread_mutex_lock(&lock);
    void *library = *loaded ? NULL : dlopen(file, RTLD_NOW | RTLD_LOCAL);
    if (!*loaded && !library)
        status = gda_fail(GDA_ERR_UNSUPPORTED, "%s; install rdma-core", dlerror());
    for (; library && status == GDA_OK && symbols->name; symbols++) {
        *symbols->address = dlsym(library, symbols->name);
        if (!*symbols->address)
            status = gda_fail(GDA_ERR_UNSUPPORTED, "%s lacks %s; it takes rdma-core %d or later",
                              file, symbols->name, release);
    }
    *loaded = status == GDA_OK;
    pthread_mutex_unlock(&lock);
    return status;
}

gda_status rdma_load_verbs(void)
{
    static const struct symbol symbols[] = {RDMA_EACH_VERB(SYMBOL){NULL, NULL}};
    static bool loaded;

    return load(VERBS, 34, symbols, &loaded);
}

/* Before Linux 5.12 a fork could leave a NIC with the child's copy of a page. The guard hides
 * registered pages from children, and rdma-core 44 would do so even where there is no need. */
void rdma_guard_against_fork(void)
{
    enum ibv_fork_status (*status)(void) = NULL;

    *(void **)&status = dlsym(dlopen(VERBS, RTLD_NOW), "ibv_is_fork_initialized");
    if (!status || status() == IBV_FORK_DISABLED)
        verbs.ibv_fork_init();
}

gda_status rdma_load_mlx5(void)
{
    static const struct symbol symbols[] = {RDMA_EACH_MLX5_VERB(SYMBOL){NULL, NULL}};
    static bool loaded;

    return load(MLX5, 34, symbols, &loaded);
}

gda_status rdma_load_devx(void)
{
    static const struct symbol symbols[] = {RDMA_EACH_DEVX_VERB(SYMBOL){NULL, NULL}};
    static bool loaded;

    return load(MLX5, 35, symbols, &loaded);
}

gda_status rdma_load_data_direct(void)
{
    static const struct symbol symbols[] = {RDMA_EACH_DATA_DIRECT_VERB(SYMBOL){NULL, NULL}};
    static bool loaded;

    return load(MLX5, 54, symbols, &loaded);
}
