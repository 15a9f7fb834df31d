/* Properties of the mapping, on seeded random hosts. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ctrl/topology/cpus.h"
#include "ctrl/topology/map.h"
#include "ctrl/topology/read.h"
#include "tests/support/suite.h"

enum {
    ROUNDS = 400,
    MAX_DEVICES = 40,
    LOCATIONS = 6
};

struct device {
    bool gpu, down;
    int location, rate;
};

enum file_order {
    FORWARDS,
    BACKWARDS,
};

static struct topo_map map, reversed_map;
static uint64_t state;

static int pick(int below)
{
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (int)(state >> 33) % below;
}

static void write_location(FILE *out, const struct device *devices, int count, int location,
                           enum file_order order)
{
    for (int gpus = 0; gpus < 2; gpus++) {
        fputs(gpus ? "], gpus: [" : "nics: [", out);
        for (int n = 0; n < count; n++) {
            int i = order == BACKWARDS ? count - 1 - n : n;
            if (devices[i].location != location || devices[i].gpu != gpus)
                continue;
            fprintf(out, "{bus_id: '%x:00.0'", i);
            if (!gpus)
                fprintf(out, ", rate: %d, state: %s", devices[i].rate,
                        devices[i].down ? "down" : "active");
            fputs("},", out);
        }
    }
    fputs("]", out);
}

/* Each NUMA node has a host bridge, a switch below that and another below the first. */
static const struct topo_host *load_host(struct topo *topo, const struct device *devices, int count,
                                         enum file_order order)
{
    char *text = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);

    if (!out)
        abort();
    fputs("numa:\n", out);
    for (int n = 0; n < 2; n++) {
        int numa = order == BACKWARDS ? 1 - n : n;
        fprintf(out, "- {id: %d, bridges: [{", numa);
        for (int level = 0; level < 3; level++) {
            write_location(out, devices, count, 3 * numa + level, order);
            fputs(level < 2 ? ", switches: [{" : "}]}]}]}\n", out);
        }
    }
    fclose(out);
    if (!load_bytes(&topo->load, "random", text, size) || !topo_read(topo)) {
        puts(topo->load.error);
        abort();
    }
    free(text);
    return topo->hosts[0];
}

/* The path, worked out from the locations alone. */
static enum topo_path path_between(const struct device *a, const struct device *b)
{
    if (a->location / 3 != b->location / 3)
        return TOPO_SYS;
    if (a->location % 3 == 0 || b->location % 3 == 0)
        return TOPO_PHB;
    return a->location == b->location ? TOPO_PIX : TOPO_PXB;
}

static const struct device *device_of(const struct device *devices, const struct topo_node *node)
{
    return &devices[node->bus >> 16 & 0xff];
}

static int users_of(const struct device *devices, const struct device *nic)
{
    for (int i = 0; i < map.host->nic_count; i++)
        if (device_of(devices, map.host->nics[i]) == nic)
            return map.users[i];
    abort();
}

static void check_choice(const struct device *devices, int count, const struct topo_node *gpu)
{
    const struct topo_choice *choice = &map.choices[gpu->order];
    const struct device *own = device_of(devices, gpu);
    bool any_up = false;

    for (const struct device *rival = devices; rival < devices + count; rival++) {
        if (rival->gpu || rival->down)
            continue;
        any_up = true;
        for (int i = 0; i < choice->count; i++) {
            const struct device *chosen = device_of(devices, choice->nics[i]);
            int farther = (int)path_between(own, rival) - (int)path_between(own, chosen);
            int users = users_of(devices, chosen), rivals = users_of(devices, rival);
            CU_ASSERT(!chosen->down && farther >= 0);
            /* A slower NIC is taken only in place of a share of a faster one. */
            CU_ASSERT(farther > 0 || rival->rate <= chosen->rate || choice->moved);
            /* None is idle that would give the GPU as much as its share of this one. */
            CU_ASSERT(farther > 0 || rivals > 0 || users == 1 ||
                      rival->rate * users < chosen->rate);
        }
    }
    CU_ASSERT_EQUAL(choice->count > 0, any_up);
}

static void best_path_then_bandwidth_in_any_order(void)
{
    for (int round = 0; round < ROUNDS; round++) {
        struct device devices[MAX_DEVICES];
        struct topo topo = {0}, reversed = {0};

        state = (uint64_t)round;
        int count = 1 + pick(MAX_DEVICES);
        for (int i = 0; i < count; i++) {
            devices[i].gpu = pick(2);
            devices[i].down = pick(5) == 0;
            devices[i].location = pick(LOCATIONS);
            devices[i].rate = pick(4) ? 400 : 100;
        }
        topo_map(&map, load_host(&topo, devices, count, FORWARDS), NULL);
        topo_map(&reversed_map, load_host(&reversed, devices, count, BACKWARDS), NULL);
        for (int i = 0; i < map.host->gpu_count; i++) {
            check_choice(devices, count, map.host->gpus[i]);
            CU_ASSERT_EQUAL(map.choices[i].count, reversed_map.choices[i].count);
            for (int j = 0; j < map.choices[i].count && j < reversed_map.choices[i].count; j++)
                CU_ASSERT_EQUAL(map.choices[i].nics[j]->bus, reversed_map.choices[i].nics[j]->bus);
        }
        topo_free(&topo);
        topo_free(&reversed);
    }
}

static void ties_are_spread_evenly(void)
{
    for (int gpus = 1; gpus <= 16; gpus++) {
        for (int nics = 1; nics <= 24; nics++) {
            struct device devices[MAX_DEVICES];
            struct topo topo = {0};
            int share = (nics + gpus - 1) / gpus;

            share = share > 4 ? 4 : share;
            for (int i = 0; i < gpus + nics; i++)
                devices[i] = (struct device){.gpu = i < gpus, .rate = 400};
            topo_map(&map, load_host(&topo, devices, gpus + nics, FORWARDS), NULL);
            for (int i = 0; i < gpus; i++)
                CU_ASSERT_EQUAL(map.choices[i].count, share);
            for (int i = 0, least = gpus * share / nics; i < nics; i++)
                CU_ASSERT(map.users[i] == least || map.users[i] == least + 1);
            topo_free(&topo);
        }
    }
}

static void a_nic_is_as_fast_as_its_link_and_an_idle_gpu_hides_nothing(void)
{
    static const char text[] = "numa:\n"
                               "- gpus: [{index: 0, link_speed: 2.5, link_width: 16}]\n"
                               "  nics:\n"
                               "  - {name: a, rate: 400, link_speed: 16, link_width: 8}\n"
                               "  - {name: b, rate: 200, link_speed: 32, link_width: 16}\n";
    struct topo topo = {0};

    CU_ASSERT_FATAL(load_bytes(&topo.load, "text", text, strlen(text)) && topo_read(&topo));
    topo_map(&map, topo.hosts[0], NULL);
    CU_ASSERT_FATAL(map.choices[0].count == 1);
    CU_ASSERT_STRING_EQUAL(topo_nic_name(map.choices[0].nics[0]), "b");
    topo_free(&topo);
}

static void cpu_lists_and_masks(void)
{
    static const struct {
        hwloc_bitmap_t (*read)(const char *text);
        const char *text, *list; /* NULL where the text is refused */
    } cases[] = {
        {topo_cpus_from_list, "8191, 4-5,3", "3-5,8191"},
        {topo_cpus_from_list, "08-010", "8-10"},
        {topo_cpus_from_list, "7-3", NULL},
        {topo_cpus_from_list, "0-", NULL},
        {topo_cpus_from_list, "1x2", NULL},
        {topo_cpus_from_list, "8192", NULL},
        {topo_cpus_from_mask, "0x00000003,,0x1", "0,64-65"},
        {topo_cpus_from_mask, "0xf...f,0x0000000f", "0-3"},
        {topo_cpus_from_mask, "1ffffffff,0", NULL},
        {topo_cpus_from_mask, "-1", NULL},
    };
    struct load load = {0};

    for (size_t i = 0; i < sizeof(cases) / sizeof(*cases); i++) {
        hwloc_bitmap_t cpus = cases[i].read(cases[i].text);
        const char *list = topo_cpus_to_list(&load, cpus);
        CU_ASSERT(cases[i].list ? list && strcmp(list, cases[i].list) == 0 : !cpus);
        hwloc_bitmap_free(cpus);
    }
    load_free(&load);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(best_path_then_bandwidth_in_any_order),
        TEST(ties_are_spread_evenly),
        TEST(cpu_lists_and_masks),
        TEST(a_nic_is_as_fast_as_its_link_and_an_idle_gpu_hides_nothing),
    };

    return SUITE_RUN(argc, argv, tests);
}
