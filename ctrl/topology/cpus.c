#include "ctrl/topology/cpus.h"

#include <stdio.h>
#include <string.h>

#include "ctrl/files/text.h"

bool topo_cpus_from_list(const char *text, struct topo_cpus *cpus)
{
    uint64_t total = 0;

    memset(cpus, 0, sizeof(*cpus));
    do {
        uint64_t first = 0, last = 0;
        text += strspn(text, " ");
        if (!text_number(&text, 10, TOPO_MAX_CPUS - 1, &first))
            return false;
        last = first;
        if (*text == '-' && (text++, !text_number(&text, 10, TOPO_MAX_CPUS - 1, &last)))
            return false;
        total += last - first + 1;
        if (last < first || total > TOPO_MAX_CPUS)
            return false;
        for (uint64_t cpu = first; cpu <= last; cpu++)
            CPU_SET_S(cpu, sizeof(*cpus), cpus->set);
    } while (*text++ == ',');
    return text[-1] == '\0';
}

bool topo_cpus_from_mask(const char *text, struct topo_cpus *cpus)
{
    static const char endless[] = "0xf...f"; /* hwloc's "and all above" */
    size_t word = 0;

    memset(cpus, 0, sizeof(*cpus));
    if (text_starts(text, endless))
        text += strlen(endless);
    for (const char *at = text; *at; at++)
        word += *at == ',';
    do {
        uint64_t bits = 0;
        text += text_starts(text, "0x") ? 2 : 0;
        text_number(&text, 16, UINT32_MAX, &bits); /* hwloc leaves a word of zeros empty */
        if (bits && word >= TOPO_MAX_CPUS / 32)
            return false;
        for (; bits; bits &= bits - 1)
            CPU_SET_S(word * 32 + (size_t)__builtin_ctzll(bits), sizeof(*cpus), cpus->set);
        word--;
    } while (*text++ == ',');
    return text[-1] == '\0';
}

const char *topo_cpus_to_list(struct load *load, const struct topo_cpus *cpus)
{
    char list[TOPO_MAX_CPUS * 4]; /* at worst, ten bytes for every three CPUs */
    int left = CPU_COUNT_S(sizeof(*cpus), cpus->set);
    size_t used = 0;

    for (size_t cpu = 0; left > 0; cpu++) {
        size_t first = cpu;
        for (; CPU_ISSET_S(cpu, sizeof(*cpus), cpus->set); cpu++)
            left--;
        if (cpu > first)
            used += (size_t)snprintf(list + used, sizeof(list) - used, ",%zu", first);
        if (cpu > first + 1)
            used += (size_t)snprintf(list + used, sizeof(list) - used, "-%zu", cpu - 1);
    }
    return used ? load_copy(load, list + 1, used - 1) : NULL;
}
