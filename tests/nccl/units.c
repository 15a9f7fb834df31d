/* The numbers that programs built with NVIDIA's header rely on, and how settings are read. */
#include <dlfcn.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "contrib/nccl/task.h"
#include "tests/support/suite.h"

static void binary_interface(void)
{
    int version = 0;

    CU_ASSERT(ncclGetVersion(&version) == ncclSuccess && version == 23207);
    CU_ASSERT_EQUAL(NCCL_VERSION(2, 8, 4), 2804);
    CU_ASSERT_EQUAL(sizeof(ncclUniqueId), 128);
    CU_ASSERT_EQUAL(sizeof(ncclConfig_t), 120);
    CU_ASSERT_EQUAL(offsetof(ncclCollConfig_t, launchCompletionEvent), 64);
    CU_ASSERT_EQUAL(offsetof(ncclCommProperties_t, commHash), 56);
    CU_ASSERT_EQUAL(offsetof(ncclConfig_t, blocking), 16);
    CU_ASSERT_EQUAL(offsetof(ncclConfig_t, commName), 48);
    CU_ASSERT(ncclInvalidArgument == 4 && ncclRemoteError == 6 && ncclInProgress == 7);
    CU_ASSERT_STRING_EQUAL(ncclGetErrorString(ncclNumResults), "not an ncclResult_t");
}

/* The build puts these in place of getifaddrs and freeifaddrs. */
int fake_list(struct ifaddrs **ifap)
{
    static struct sockaddr four = {.sa_family = AF_INET};
    static struct sockaddr_in6 local = {AF_INET6, .sin6_addr.s6_addr = {0xfe, 0x80}};
    static struct ifaddrs list[] = {
        {list + 1, "lo", IFF_UP | IFF_LOOPBACK, .ifa_addr = &four},
        {list + 2, "eth1", IFF_UP, .ifa_addr = &four},
        {list + 3, "eth10", IFF_UP, .ifa_addr = &four},
        {list + 4, "eth1", IFF_UP, .ifa_addr = &four},
        {list + 5, "eth2", 0, .ifa_addr = &four},
        {list + 6, "eth3", IFF_UP, .ifa_addr = (struct sockaddr *)&local},
        {list + 7, "eth4", IFF_UP, .ifa_addr = NULL},
        {NULL, "docker0", IFF_UP, .ifa_addr = &four},
    };

    for (struct ifaddrs *each = list; each; each = each->ifa_next)
        each->ifa_netmask = each->ifa_addr;
    *ifap = list;
    return 0;
}

void fake_free(struct ifaddrs *ifa)
{
    (void)ifa;
}

static void interfaces(void)
{
    static const char *const cases[][3] = {
        {"", "", ""},
        {"", "eth", "eth1,eth10"},
        {"", "=eth1", "eth1"},
        {"", "lo,,dock", "docker0,lo"},
        {"", "^docker,lo", "eth1,eth10"},
        {"", "^=eth1", "eth10,docker0,lo"},
        {"eth1", "lo", "eth1"},
        {"e*0,lo", "", "eth10,lo"},
        {"", "eth2,eth3,eth4", NULL},
        {"eth", "eth", NULL},
    };
    char names[LIST_SIZE];

    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        setenv("GDA_INTERFACE", cases[i][0], 1);
        setenv("NCCL_SOCKET_IFNAME", cases[i][1], 1);
        ncclResult_t result = interfaces_choose("call", names);
        if (cases[i][2])
            CU_ASSERT(result == ncclSuccess && strcmp(names, cases[i][2]) == 0)
        else
            CU_ASSERT(result == ncclInvalidUsage && strstr(ncclGetLastError(NULL), "fits no"))
    }
}

static char logged[4096];
static int log_fd;

/* Reads the settings under some variables, given as "NAME=value NAME=value". */
static ncclResult_t read_under(const char *variables, const ncclConfig_t *config,
                               gda_job_options *options)
{
    static struct comm_settings settings;
    char *copy = strdup(variables), *rest = copy;

    unsetenv("GDA_INTERFACE");
    unsetenv("NCCL_SOCKET_IFNAME");
    for (char *word; (word = strsep(&rest, " ")) && *word;)
        putenv(word);
    ncclResult_t result = settings_read("call", config, &settings);
    *options = settings_to_options(&settings);
    for (const char *word = variables; *word; word += strcspn(word, " "), word += *word == ' ') {
        char name[64];
        snprintf(name, sizeof name, "%.*s", (int)strcspn(word, "="), word);
        unsetenv(name);
    }
    free(copy);
    CU_ASSERT(pread(log_fd, logged, sizeof logged - 1, 0) >= 0);
    return result;
}

static gda_job_options under(const char *variables, const ncclConfig_t *config)
{
    gda_job_options options;

    CU_ASSERT_EQUAL(read_under(variables, config, &options), ncclSuccess);
    return options;
}

static bool logged_once(const char *text)
{
    const char *first = strstr(logged, text);
    return first && !strstr(first + 1, text);
}

/* As an editor on Windows saves what a shell could also source. */
static const char conf_file[] = "\xef\xbb\xbfNCCL_IB_SL=3\r\n# NCCL_IB_TC=9\r\n\r\n"
                                "  export NCCL_IB_GID_INDEX = \"5\" # RoCE v2\r\n"
                                "NCCL_IB_SL=4\r\nnonsense\r\nNCCL_ALGO=Tree # ours";

static void the_file(void)
{
    gda_job_options options = under("", NULL);

    CU_ASSERT(options.service_level == 3 && options.traffic_class == 0);
    CU_ASSERT_STRING_EQUAL(options.gid, "5");
    CU_ASSERT_STRING_EQUAL(conf_value("NCCL_ALGO"), "Tree");
    CU_ASSERT_EQUAL(under("NCCL_IB_SL=7", NULL).service_level, 7);
    CU_ASSERT_EQUAL(under("NCCL_IB_SL=7 GDA_SERVICE_LEVEL=2", NULL).service_level, 0);
    CU_ASSERT(logged_once(":6:1: this line is not NAME=value"));
    CU_ASSERT(logged_once("NCCL_ALGO is set, but has no effect") && !strstr(logged, "NCCL_IB_SL"));
}

static void nics_and_paths(void)
{
    const unsigned rdma = GDA_PATH_DIRECT | GDA_PATH_VERBS;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;

    CU_ASSERT_STRING_EQUAL(under("NCCL_IB_HCA=^mlx5_1,mlx4:2", NULL).nics, "^mlx5_1*,mlx4*:2");
    CU_ASSERT_STRING_EQUAL(under("NCCL_IB_HCA=^=mlx5_1:1:0:1", NULL).nics, "^mlx5_1:1");
    CU_ASSERT_STRING_EQUAL(under("NCCL_IB_HCA=absent", NULL).nics, "^*");
    CU_ASSERT(logged_once("'absent', which fits no NIC"));
    CU_ASSERT_PTR_NULL(under("NCCL_IB_HCA=^mlx5 GDA_NICS=mlx5_0", NULL).nics);
    CU_ASSERT_STRING_EQUAL(under("NCCL_IB_GID_INDEX=-1 NCCL_IB_ADDR_RANGE=10.1.0.0/16", NULL).gid,
                           "10.1.0.0/16");

    CU_ASSERT_EQUAL(under("NCCL_IB_DISABLE=1", NULL).paths, GDA_PATH_MAPPED | GDA_PATH_TCP);
    CU_ASSERT_EQUAL(under("NCCL_P2P_DISABLE=1 NCCL_IB_DISABLE=0", NULL).paths, rdma | GDA_PATH_TCP);
    CU_ASSERT_EQUAL(under("NCCL_P2P_LEVEL=LOC NCCL_NET=IB", NULL).paths, rdma);
    CU_ASSERT_EQUAL(under("NCCL_IB_DISABLE=1 GDA_PATH=verbs", NULL).paths, 0);
    config.netName = "Socket";
    config.trafficClass = 106;
    CU_ASSERT_EQUAL(under("", &config).paths, GDA_PATH_MAPPED | GDA_PATH_TCP);
    CU_ASSERT_EQUAL(under("", &config).traffic_class, 106);
    CU_ASSERT_EQUAL(under("NCCL_IB_TC=0x29", &config).traffic_class, 41);
}

static void partition_and_retries(void)
{
    const uint64_t try = UINT64_C(4096) << 22;

    setenv("HWLOC_FSROOT", NIC_MODEL, 1);
    CU_ASSERT_EQUAL(under("NCCL_IB_PKEY=1", NULL).pkey, 0x12);
    CU_ASSERT_EQUAL(under("NCCL_IB_PKEY=1 GDA_PKEY=3", NULL).pkey, 0);
    CU_ASSERT(!under("NCCL_IB_PKEY=9", NULL).pkey && logged_once("has a partition there"));
    unsetenv("HWLOC_FSROOT");
    CU_ASSERT_EQUAL(under("", NULL).retry_time, 0);
    CU_ASSERT_EQUAL(under("NCCL_IB_TIMEOUT=22", NULL).retry_time, 7 * try);
    CU_ASSERT_EQUAL(under("NCCL_IB_TIMEOUT=22 NCCL_IB_RETRY_CNT=2", NULL).retry_time, 2 * try);
    CU_ASSERT_EQUAL(under("NCCL_IB_TIMEOUT=0 NCCL_IB_RETRY_CNT=13", NULL).retry_time, 7 * try << 9);
}

static void blocks(void)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;

    CU_ASSERT_EQUAL(under("NCCL_MAX_CTAS=64 NCCL_MIN_CTAS=2", NULL).blocks, 0);
    CU_ASSERT_EQUAL(under("NCCL_MAX_CTAS=8 NCCL_MAX_NCHANNELS=4", NULL).blocks, 4);
    CU_ASSERT_EQUAL(under("NCCL_MIN_NCHANNELS=32 NCCL_MAX_CTAS=24", NULL).blocks, 24);
    CU_ASSERT_EQUAL(under("NCCL_MIN_CTAS=999", NULL).blocks, GDA_BARRIERS);
    config.maxCTAs = 2;
    config.nvlsCTAs = 4;
    CU_ASSERT_EQUAL(under("", &config).blocks, 2);
    CU_ASSERT_EQUAL(under("NCCL_MAX_CTAS=6", &config).blocks, 6);
    CU_ASSERT(logged_once("nvlsCTAs is set"));
    /* NCCL 2.14's struct ends before that field. */
    config.size = offsetof(ncclConfig_t, cgaClusterSize);
    CU_ASSERT_EQUAL(under("", &config).blocks, 0);
}

static void graphs(void)
{
    CU_ASSERT_EQUAL(under("", NULL).graph_mixing, 0);
    CU_ASSERT_EQUAL(under("NCCL_GRAPH_MIXING_SUPPORT=0", NULL).graph_mixing, GDA_SWITCH_OFF);
    CU_ASSERT_EQUAL(under("NCCL_GRAPH_REGISTER=1", NULL).graph_register, 0);
    CU_ASSERT_EQUAL(under("NCCL_GRAPH_REGISTER=0", NULL).graph_register, GDA_GRAPH_REGISTER_OFF);
    CU_ASSERT_EQUAL(under("NCCL_GRAPH_REGISTER=0 GDA_GRAPH_REGISTER=on", NULL).graph_register, 0);
}

static void bad_values(void)
{
    static const char *const cases[] = {"NCCL_IB_TC=256", "NCCL_MAX_CTAS=4x",
                                        "NCCL_COMM_BLOCKING=2", "NCCL_IB_DISABLE=yes",
                                        "GDA_NCCL_ON_FAILURE=0"};
    gda_job_options options;

    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        CU_ASSERT_EQUAL(read_under(cases[i], NULL, &options), ncclInvalidUsage);
        CU_ASSERT(strncmp(ncclGetLastError(NULL) + strlen("call: "), cases[i],
                          strcspn(cases[i], "=")) == 0);
    }
}

/* Returns a file in memory, whose path the variable gets. */
static void fp8_on_amd(void)
{
    CU_ASSERT_PTR_NOT_NULL(dlopen(FAKE_HIP, RTLD_NOW));
    CU_ASSERT_EQUAL(gpu_type_of(4, GDA_FLOAT8_E4M3), GDA_FLOAT8_E4M3_FNUZ);
    CU_ASSERT_EQUAL(gpu_type_of(4, GDA_FLOAT8_E5M2), GDA_FLOAT8_E5M2_FNUZ);
    CU_ASSERT_EQUAL(gpu_type_of(4, GDA_FLOAT16), GDA_FLOAT16);
    CU_ASSERT_EQUAL(gpu_type_of(5, GDA_FLOAT8_E4M3), GDA_FLOAT8_E4M3);
}

static int file_for(const char *variable, const char *text)
{
    int fd = memfd_create(variable, 0);
    char path[32];

    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    setenv(variable, path, 1);
    dprintf(fd, "%s", text);
    return fd;
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {TEST(binary_interface),
                                        TEST(interfaces),
                                        TEST(the_file),
                                        TEST(nics_and_paths),
                                        TEST(partition_and_retries),
                                        TEST(blocks),
                                        TEST(graphs),
                                        TEST(bad_values),
                                        TEST(fp8_on_amd)};

    clearenv();
    file_for("NCCL_CONF_FILE", conf_file);
    log_fd = file_for("NCCL_DEBUG_FILE", "");
    return SUITE_RUN(argc, argv, tests);
}
