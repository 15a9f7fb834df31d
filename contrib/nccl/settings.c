/* Turns NCCL's variables and config fields into gdactl's options, and warns of those that have no
 * equivalent. A GDA_* variable beats NCCL's, which beats the config. */
#include "contrib/nccl/settings.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/param.h>

#include "dataplane/base/clock.h"
#include "dataplane/base/interfaces.h"
#include "dataplane/base/options.h"

/* NCCL's calls have no deadline, and its programs bring their own. */
#define DEFAULT_TIMEOUT (GDA_SECOND * 24 * 60 * 60)
/* The most that a collective takes unless it is told otherwise. */
#define USUAL_BLOCKS 16
#define RDMA_PATHS ((unsigned)(GDA_PATH_DIRECT | GDA_PATH_VERBS))

/* Those that are read, that ask for what gdactl does anyway, or that NCCL does not read either. */
static const char heeded[] =
    "NCCL_COMM_BLOCKING,NCCL_COMM_ID,NCCL_CONF_FILE,NCCL_DEBUG,NCCL_DEBUG_FILE,NCCL_GRAPH_REGISTER,"
    "NCCL_IB_ADDR_RANGE,NCCL_IB_DISABLE,NCCL_IB_GID_INDEX,NCCL_IB_HCA,NCCL_IB_QPS_PER_CONNECTION,"
    "NCCL_IB_PKEY,NCCL_IB_RETRY_CNT,NCCL_IB_TIMEOUT,NCCL_GRAPH_MIXING_SUPPORT,"
    "NCCL_IB_SL,NCCL_IB_TC,NCCL_LOCAL_REGISTER,NCCL_M??_CTAS,NCCL_M??_NCHANNELS,NCCL_NET,"
    "NCCL_P2P_DISABLE,NCCL_P2P_LEVEL,NCCL_SOCKET_IFNAME,NCCL_MULTI_RANK_GPU_ENABLE,"
    "NCCL_ASYNC_ERROR_HANDLING,NCCL_BLOCKING_WAIT,NCCL_HOME,NCCL_*_DIR,NCCL_ROOT,"
    "NCCL_TESTS_*,NCCL_VERSION";

static void warn_if_ignored(const char *name)
{
    if (!gda_name_matches(heeded, name, GDA_MATCH_WHOLE))
        report_once("%s is set, but has no effect in gdactl", name);
}

static bool is_set(const char *variable)
{
    const char *value = getenv(variable);
    return value && *value;
}

/* Leaves `*number` as it is if the variable is unset, or negative, which NCCL takes for unset. */
static ncclResult_t read_number(const char *call, const char *name, long most, int *number)
{
    const char *text = conf_value(name);
    char *end = NULL;

    if (!text)
        return ncclSuccess;
    long value = strtol(text, &end, 0);
    if (end == text || end[strspn(end, " \t\r")] || value > most)
        return FAIL(ncclInvalidUsage, call, "%s is '%s', and not a number up to %ld", name, text,
                    most);
    if (value >= 0)
        *number = (int)value;
    return ncclSuccess;
}

/* A struct from an older header is shorter, and one from a newer is longer. */
static ncclResult_t copy_config(const char *call, const ncclConfig_t *given, ncclConfig_t *config)
{
    *config = (ncclConfig_t)NCCL_CONFIG_INITIALIZER;
    if (!given)
        return ncclSuccess;
    if (given->magic != NCCL_API_MAGIC)
        return FAIL(ncclInvalidArgument, call, "config did not come from NCCL_CONFIG_INITIALIZER");
    memcpy(config, given, MIN(given->size, sizeof *config));
    if (config->blocking != NCCL_CONFIG_UNDEF_INT && (unsigned)config->blocking > 1)
        return FAIL(ncclInvalidArgument, call, "config.blocking is %d, and not 0 or 1",
                    config->blocking);
    if (config->trafficClass > GDA_MAX_TRAFFIC_CLASS)
        return FAIL(ncclInvalidArgument, call, "config.trafficClass is %d, and the most is %d",
                    config->trafficClass, GDA_MAX_TRAFFIC_CLASS);
    if (config->maxCTAs != NCCL_CONFIG_UNDEF_INT && config->maxCTAs < MAX(config->minCTAs, 1))
        return FAIL(ncclInvalidArgument, call, "config.maxCTAs is %d, which is below 1 or minCTAs",
                    config->maxCTAs);
    return ncclSuccess;
}

static void warn_of_field(const char *name, int value)
{
    if (value > 0)
        report_once("the config's %s is set, but has no effect in gdactl", name);
}

#define WARN_OF_FIELD(field) warn_of_field(#field, config->field)

/* Leaves out splitShare and shrinkShare, which only allow sharing. */
static void warn_of_fields(const ncclConfig_t *config)
{
    WARN_OF_FIELD(cgaClusterSize);
    WARN_OF_FIELD(collnetEnable);
    WARN_OF_FIELD(CTAPolicy);
    WARN_OF_FIELD(nvlsCTAs);
    WARN_OF_FIELD(nChannelsPerNetPeer);
    WARN_OF_FIELD(nvlinkCentricSched);
    WARN_OF_FIELD(graphUsageMode);
    WARN_OF_FIELD(numRmaCtx);
    WARN_OF_FIELD(maxP2pPeers);
    WARN_OF_FIELD(graphStreamOrdering);
    WARN_OF_FIELD(launchOrderImplicit);
    WARN_OF_FIELD(numRmaSig);
    WARN_OF_FIELD(rmaEagerInit);
    WARN_OF_FIELD(hostCftMode);
    WARN_OF_FIELD(nvlsHostMode);
}

/* gdactl's setting is a count. Any range that holds its usual count leaves it unset. */
static ncclResult_t choose_blocks(const char *call, const ncclConfig_t *config, unsigned *blocks)
{
    int least = config->minCTAs, most = config->maxCTAs, least_channels = 0, most_channels = 0;

    GDA_TRY(read_number(call, "NCCL_MIN_CTAS", INT_MAX, &least));
    GDA_TRY(read_number(call, "NCCL_MAX_CTAS", INT_MAX, &most));
    GDA_TRY(read_number(call, "NCCL_MIN_NCHANNELS", INT_MAX, &least_channels));
    GDA_TRY(read_number(call, "NCCL_MAX_NCHANNELS", INT_MAX, &most_channels));
    most = MIN(most > 0 ? most : GDA_BARRIERS, most_channels > 0 ? most_channels : GDA_BARRIERS);
    least = MAX(least, least_channels);
    if (most < USUAL_BLOCKS || least > USUAL_BLOCKS)
        *blocks = (unsigned)MIN(MAX(least, USUAL_BLOCKS), MIN(most, GDA_BARRIERS));
    return ncclSuccess;
}

static ncclResult_t choose_paths(const char *call, const ncclConfig_t *config, unsigned *paths)
{
    const char *net = conf_value("NCCL_NET"), *level = conf_value("NCCL_P2P_LEVEL");
    int no_rdma = 0, no_mapping = 0;

    GDA_TRY(read_number(call, "NCCL_IB_DISABLE", INT_MAX, &no_rdma));
    GDA_TRY(read_number(call, "NCCL_P2P_DISABLE", INT_MAX, &no_mapping));
    net = net ? net : config->netName;
    if (net && strcasecmp(net, "Socket") == 0)
        no_rdma = 1;
    else if (net && strcasecmp(net, "IB") == 0)
        *paths &= ~(unsigned)GDA_PATH_TCP;
    else if (net)
        report_once("NCCL_NET or netName is '%s', which gdactl lacks: it has IB and Socket", net);
    if (level && (strcasecmp(level, "LOC") == 0 || strcmp(level, "0") == 0))
        no_mapping = 1;
    else if (level)
        report_once("NCCL_P2P_LEVEL is '%s', but only LOC has an effect in gdactl", level);
    *paths &= ~((no_rdma ? RDMA_PATHS : 0) | (no_mapping ? (unsigned)GDA_PATH_MAPPED : 0));
    if (!*paths && !is_set("GDA_PATH"))
        return FAIL(ncclInvalidUsage, call, "NCCL_NET asks for IB, and NCCL_IB_DISABLE forbids it");
    return ncclSuccess;
}

/* The caller frees the list. */
static bool find_rdma_files(const char *pattern, glob_t *found)
{
    const char *root = getenv("HWLOC_FSROOT");
    char path[PATH_MAX];

    snprintf(path, sizeof path, "%s/sys/class/infiniband/%s", root ? root : "", pattern);
    return glob(path, 0, NULL, found) == 0;
}

static bool has_rdma_device(const char *pattern)
{
    glob_t found;
    bool has = find_rdma_files(pattern, &found);

    globfree(&found);
    return has;
}

/* NCCL takes a place in a port's table, and gdactl the key that is there. RoCE has only place 0. */
static ncclResult_t choose_partition(const char *call, unsigned *key)
{
    char pattern[64], text[16];
    int index = 0;
    glob_t found;

    GDA_TRY(read_number(call, "NCCL_IB_PKEY", UINT16_MAX, &index));
    if (!index)
        return ncclSuccess;
    snprintf(pattern, sizeof pattern, "*/ports/*/pkeys/%d", index);
    size_t count = find_rdma_files(pattern, &found) ? found.gl_pathc : 0;
    for (size_t i = 0; i < count && !*key; i++) {
        FILE *file = fopen(found.gl_pathv[i], "re");
        if (file && fgets(text, sizeof text, file))
            *key = strtoul(text, NULL, 16) & 0x7fff;
        if (file)
            fclose(file);
    }
    globfree(&found);
    if (!*key)
        report_once("NCCL_IB_PKEY is %d, and no NIC of this host has a partition there", index);
    return ncclSuccess;
}

/* A try lasts 4,096 ns times two to the power of the timeout, where 0 is for ever. */
static ncclResult_t choose_retry_time(const char *call, uint64_t *time)
{
    int power = 20, retries = 7;

    GDA_TRY(read_number(call, "NCCL_IB_TIMEOUT", INT_MAX, &power));
    GDA_TRY(read_number(call, "NCCL_IB_RETRY_CNT", INT_MAX, &retries));
    if (conf_value("NCCL_IB_TIMEOUT") || conf_value("NCCL_IB_RETRY_CNT"))
        *time = (UINT64_C(4096) << (power && power < 31 ? power : 31)) *
                (unsigned)MIN(MAX(retries, 1), 7);
    return ncclSuccess;
}

/* NCCL's items are NAME[:PORT[:MORE]], where a name is a prefix unless the list starts with '='. */
static ncclResult_t choose_nics(const char *call, char nics[static LIST_SIZE])
{
    const char *list = conf_value("NCCL_IB_HCA");
    char name[LIST_SIZE];

    if (!list)
        return ncclSuccess;
    bool excludes = *list == '^', whole = list[excludes] == '=', fits = excludes, empty = true;
    for (const char *item = list + excludes + whole; *(item += strspn(item, ", "));
         item += strcspn(item, ", ")) {
        int length = (int)strcspn(item, ":, ");
        int port = item[length] == ':' ? (int)strspn(item + length + 1, "0123456789") : 0;
        snprintf(name, sizeof name, "%.*s%s", length, item, whole ? "" : "*");
        size_t used = strlen(nics);
        if (snprintf(nics + used, LIST_SIZE - used, "%s%s%.*s",
                     !empty     ? ","
                     : excludes ? "^"
                                : "",
                     name, port ? port + 1 : 0, item + length) >= (int)(LIST_SIZE - used))
            return FAIL(ncclInvalidUsage, call, "NCCL_IB_HCA is too long");
        fits |= has_rdma_device(name);
        empty = false;
    }
    /* NCCL then takes sockets, so one file can serve hosts with and without such NICs. */
    if (!fits) {
        report_once("NCCL_IB_HCA is '%s', which fits no NIC of this host", list);
        snprintf(nics, LIST_SIZE, "^*");
    }
    return ncclSuccess;
}

static ncclResult_t choose_rdma(const char *call, const ncclConfig_t *config,
                                struct comm_settings *settings)
{
    const char *range = conf_value("NCCL_IB_ADDR_RANGE");
    int traffic_class = MAX(config->trafficClass, 0), gid = -1, queues = 1;
    /* NCCL takes the config's one number for both. */
    int service_level = traffic_class <= GDA_MAX_SERVICE_LEVEL ? traffic_class : 0;

    GDA_TRY(read_number(call, "NCCL_IB_TC", GDA_MAX_TRAFFIC_CLASS, &traffic_class));
    GDA_TRY(read_number(call, "NCCL_IB_SL", GDA_MAX_SERVICE_LEVEL, &service_level));
    GDA_TRY(read_number(call, "NCCL_IB_GID_INDEX", INT_MAX, &gid));
    GDA_TRY(read_number(call, "NCCL_IB_QPS_PER_CONNECTION", GDA_MAX_CHANNELS, &queues));
    GDA_TRY(choose_partition(call, &settings->pkey));
    GDA_TRY(choose_retry_time(call, &settings->retry_time));
    settings->traffic_class = (unsigned)traffic_class;
    settings->service_level = (unsigned)service_level;
    settings->channels = queues > 1 ? (unsigned)queues : 0;
    if (gid >= 0)
        snprintf(settings->gid, sizeof settings->gid, "%d", gid);
    else if (range)
        snprintf(settings->gid, sizeof settings->gid, "%s", range);
    return is_set("GDA_NICS") ? ncclSuccess : choose_nics(call, settings->nics);
}

static ncclResult_t choose_on_failure(const char *call, bool *holds_stream)
{
    const char *mode = getenv("GDA_NCCL_ON_FAILURE");

    *holds_stream = !mode || !*mode || strcmp(mode, "hold") == 0;
    if (!*holds_stream && strcmp(mode, "continue") != 0)
        return FAIL(ncclInvalidUsage, call,
                    "GDA_NCCL_ON_FAILURE: '%s' is neither hold nor continue", mode);
    return ncclSuccess;
}

ncclResult_t settings_read(const char *call, const ncclConfig_t *given,
                           struct comm_settings *settings)
{
    ncclConfig_t config;
    int registers = 1, graphs_register = 1, graphs_mix = 1;

    *settings = (struct comm_settings){.paths = GDA_DEFAULT_PATHS};
    GDA_TRY(copy_config(call, given, &config));
    conf_visit(warn_if_ignored);
    warn_of_fields(&config);
    GDA_TRY(read_number(call, "NCCL_COMM_BLOCKING", 1, &config.blocking));
    GDA_TRY(read_number(call, "NCCL_LOCAL_REGISTER", INT_MAX, &registers));
    GDA_TRY(read_number(call, "NCCL_GRAPH_REGISTER", INT_MAX, &graphs_register));
    GDA_TRY(read_number(call, "NCCL_GRAPH_MIXING_SUPPORT", INT_MAX, &graphs_mix));
    settings->graphs_mix = graphs_mix;
    settings->blocking = config.blocking != 0;
    settings->registers = registers;
    settings->graphs_register = graphs_register;
    snprintf(settings->name, sizeof settings->name, "%s", config.commName ? config.commName : "");
    GDA_TRY(choose_on_failure(call, &settings->holds_stream));
    GDA_TRY(choose_blocks(call, &config, &settings->blocks));
    GDA_TRY(choose_paths(call, &config, &settings->paths));
    GDA_TRY(choose_rdma(call, &config, settings));
    return interfaces_choose(call, settings->interfaces);
}

bool settings_alike(const struct comm_settings *one, const struct comm_settings *other)
{
    return one->paths == other->paths && one->blocks == other->blocks &&
           one->traffic_class == other->traffic_class && one->service_level == other->service_level;
}

gda_job_options settings_to_options(const struct comm_settings *settings)
{
    return (gda_job_options){
        .struct_size = sizeof(gda_job_options),
        .paths = is_set("GDA_PATH") ? 0 : settings->paths,
        .channels = is_set("GDA_CHANNELS") ? 0 : settings->channels,
        .blocks = is_set("GDA_BLOCKS") ? 0 : settings->blocks,
        .timeout = is_set("GDA_TIMEOUT") ? 0 : DEFAULT_TIMEOUT,
        .reduce_order =
            is_set("GDA_REDUCE_ORDER") ? GDA_REDUCE_ORDER_DEFAULT : GDA_REDUCE_ORDER_TREE,
        .nics = *settings->nics ? settings->nics : NULL,
        .traffic_class = is_set("GDA_TRAFFIC_CLASS") ? 0 : settings->traffic_class,
        .service_level = is_set("GDA_SERVICE_LEVEL") ? 0 : settings->service_level,
        .pkey = is_set("GDA_PKEY") ? 0 : settings->pkey,
        .retry_time = is_set("GDA_RETRY_TIME") ? 0 : settings->retry_time,
        .interface = *settings->interfaces ? settings->interfaces : NULL,
        .gid = *settings->gid && !is_set("GDA_GID") ? settings->gid : NULL,
        .graph_register = settings->graphs_register || is_set("GDA_GRAPH_REGISTER")
                              ? GDA_GRAPH_REGISTER_DEFAULT
                              : GDA_GRAPH_REGISTER_OFF,
        .graph_mixing = settings->graphs_mix || is_set("GDA_GRAPH_MIXING") ? 0 : GDA_SWITCH_OFF,
        .independent = true,
        .warn = report_warning,
    };
}

ncclResult_t settings_of_collective(const char *call, const ncclCollConfig_t *given,
                                    cudaEvent_t *launch_event)
{
    if (!given)
        return ncclSuccess;
    if (given->magic != NCCL_API_MAGIC)
        return FAIL(ncclInvalidArgument, call,
                    "config did not come from NCCL_COLLCONFIG_INITIALIZER");
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    memcpy(&config, given, MIN(given->size, sizeof config));
    if (config.minCTAs > 0 || config.maxCTAs > 0 || config.nvlsCTAs > 0 ||
        config.cgaClusterSize > 0 || config.CTAPolicy > 0 ||
        (config.algSelection && *config.algSelection))
        report_once("the CTAs and algorithm of a single collective have no effect in gdactl");
    *launch_event = config.launchCompletionEvent;
    return ncclSuccess;
}

ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t *config)
{
    if (config && config->magic != NCCL_API_MAGIC)
        return FAIL(ncclInvalidArgument, __func__,
                    "config did not come from NCCL_ENCRYPTION_CONFIG_INITIALIZER");
    if (config && config->mode != NCCL_ENCRYPTION_MODE_NONE)
        return FAIL(ncclInvalidUsage, __func__,
                    "gdactl encrypts its bootstrap, but cannot encrypt the tcp path's data");
    return ncclSuccess;
}
