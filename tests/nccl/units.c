/* The numbers that programs built with NVIDIA's header rely on, and the choice of interfaces. */
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>

#include "contrib/nccl/task.h"
#include "tests/support/suite.h"

static void binary_interface(void)
{
    int version = 0;

    CU_ASSERT(ncclGetVersion(&version) == ncclSuccess && version == 22809);
    CU_ASSERT_EQUAL(NCCL_VERSION(2, 8, 4), 2804);
    CU_ASSERT_EQUAL(sizeof(ncclUniqueId), 128);
    CU_ASSERT_EQUAL(sizeof(ncclConfig_t), 80);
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
    char names[INTERFACES_SIZE];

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

int main(int argc, char **argv)
{
    static const struct test tests[] = {TEST(binary_interface), TEST(interfaces)};
    return SUITE_RUN(argc, argv, tests);
}
