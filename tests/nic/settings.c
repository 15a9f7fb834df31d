/* Reads the NIC_MODEL_* variables. */
#include <stdlib.h>
#include <unistd.h>

#include "tests/nic/nic.h"

#define PREFIX "NIC_MODEL_"
#define AT(field) offsetof(struct settings, field)

static const struct setting {
    const char *name;
    size_t offset;
    unsigned fallback, most;
    const char *words[5]; /* stand for 0, 1 and so on; with none, the value is a number */
} table[] = {
    {"NICS", AT(nics), 2, MAX_NICS, {0}},
    {"SEED", AT(seed), 1, UINT32_MAX, {0}},
    {"DELAY_US", AT(delay_us), 20, 1000000, {0}},
    {"FAIL_CALL", AT(fail_call), 0, UINT32_MAX, {0}},
    {"SINK", AT(sink), 0, MAX_WORKERS, {0}},
    {"TIMEOUT_MS", AT(timeout_ms), 5000, UINT32_MAX, {0}},
    {"TOLERATE", AT(tolerate), 0, 1, {0}},
    {"OLD_KERNEL", AT(old_kernel), 0, 1, {0}},
    {"LINK", AT(link), 0, 0, {"roce", "ib"}},
    {"GIDS", AT(gids), 0, 0, {"ipv4", "ipv6", "link-local", "holes", "pod"}},
    {"MTU", AT(mtu), 4, 0, {"256", "512", "1024", "2048", "4096"}},
    {"PORT", AT(down), 0, 0, {"up", "down"}},
    {"MAX_MESSAGE", AT(max_message), 1U << 30, 1U << 31, {0}},
    {"ATOMICS", AT(atomics), 1, 0, {"0", "1", "fail"}},
    {"RELAXED", AT(relaxed), 0, 0, {"yes", "ignored", "refused"}},
    {"GPU", AT(gpu), 0, 0, {"both", "dmabuf", "peermem", "none", "unreachable"}},
    {"MLX5", AT(mlx5), 0, 0, {"yes", "no", "deaf"}},
    {"FAIL_LINK", AT(fail_link), 0, UINT32_MAX, {0}},
    {"ADAPTIVE", AT(adaptive), 1, 1, {0}},
    {"ROUTE_MTU", AT(route_mtu), 4096, 4096, {0}},
    {"SLOW_LOOKUPS", AT(slow_lookups), 0, UINT32_MAX, {0}},
    {"DOORBELL_PAGES", AT(doorbell_pages), 0, 1U << 30, {0}},
    {"PARTITIONS", AT(partitions), 0, 0, {"default", "limited"}},
    {"SUBNET", AT(subnet), 0, UINT8_MAX, {0}},
    {"ECE", AT(ece), 0, UINT32_MAX, {0}},
    {"NO_ROUTE", AT(no_route), 0, 1, {0}},
    {"DATA_DIRECT", AT(data_direct), 0, 0, {"no", "yes", "elsewhere", "unreachable"}},
    {"DEVX", AT(devx), 0, 0, {"yes", "no", "refuses", "deaf", "astray"}},
};

static _Noreturn void reject(const char *variable)
{
    fprintf(stderr, "nic-model: cannot understand %s; see tests/nic/README.md\n", variable);
    abort();
}

static bool spells(const char *text, size_t length, const char *word)
{
    return word && strlen(word) == length && memcmp(text, word, length) == 0;
}

static bool parse(const struct setting *setting, const char *text, unsigned *value)
{
    size_t length = strcspn(text, ",");

    if (setting->words[0]) {
        for (*value = 0; *value < sizeof setting->words / sizeof *setting->words; ++*value)
            if (spells(text, length, setting->words[*value]))
                return true;
        return false;
    }
    unsigned long long number = strtoull(text, NULL, 10);
    *value = (unsigned)number;
    return length && strspn(text, "0123456789") == length && number <= setting->most;
}

static void apply(struct settings *set, const char *variable, unsigned nic_index)
{
    const char *name = variable + strlen(PREFIX);
    const struct setting *setting = table, *end = table + sizeof table / sizeof *table;
    size_t length = strcspn(name, "=");

    while (setting < end && !spells(name, length, setting->name))
        setting++;
    if (setting == end || !name[length] || (setting->offset < AT(link) && strchr(name, ',')))
        reject(variable);

    const char *text = name + length + 1;
    for (unsigned i = 0; i < nic_index && strchr(text, ','); i++)
        text = strchr(text, ',') + 1;
    if (!parse(setting, text, (unsigned *)((char *)set + setting->offset)))
        reject(variable);
}

void settings_read(struct settings *set, unsigned nic_index)
{
    for (size_t i = 0; i < sizeof table / sizeof *table; i++)
        *(unsigned *)((char *)set + table[i].offset) = table[i].fallback;
    for (char **variable = environ; *variable; variable++)
        if (strncmp(*variable, PREFIX, strlen(PREFIX)) == 0)
            apply(set, *variable, nic_index);
    set->mtu += IBV_MTU_256;
    if (set->sink)
        set->delay_us = 0;
}
