/* Memory accesses for the CPU and HIP, whose compilers give these builtins system scope. */
#pragma once

#define GDA_ATOMIC_LOAD(name, order)                                                               \
    GDA_DEVICE uint64_t name(const uint64_t *word)                                                 \
    {                                                                                              \
        return __atomic_load_n(word, order);                                                       \
    }
#define GDA_ATOMIC_STORE(name, builtin, order)                                                     \
    GDA_DEVICE void name(uint64_t *word, uint64_t value)                                           \
    {                                                                                              \
        builtin(word, value, order);                                                               \
    }

GDA_ATOMIC_LOAD(gda_arch_load, __ATOMIC_RELAXED)
GDA_ATOMIC_LOAD(gda_arch_load_acquire, __ATOMIC_ACQUIRE)
GDA_ATOMIC_STORE(gda_arch_store, __atomic_store_n, __ATOMIC_RELAXED)
GDA_ATOMIC_STORE(gda_arch_store_release, __atomic_store_n, __ATOMIC_RELEASE)
GDA_ATOMIC_STORE(gda_arch_add, __atomic_fetch_add, __ATOMIC_RELAXED)
GDA_ATOMIC_STORE(gda_arch_add_release, __atomic_fetch_add, __ATOMIC_RELEASE)
/* These two pass a value between lanes. A store that depends on the value comes after the load. */
GDA_ATOMIC_LOAD(gda_arch_load_device, __ATOMIC_ACQUIRE)
GDA_ATOMIC_STORE(gda_arch_store_device, __atomic_store_n, __ATOMIC_RELEASE)

/* Returns what the word held. */
GDA_DEVICE uint64_t gda_arch_cas(uint64_t *word, uint64_t expected, uint64_t value)
{
    __atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    return expected;
}

/* Adds `count`, and returns what the word held. */
GDA_DEVICE uint64_t gda_arch_reserve(uint64_t *word, unsigned count)
{
    return __atomic_fetch_add(word, count, __ATOMIC_RELAXED);
}

GDA_DEVICE struct gda_pair gda_arch_load_pair(const uint64_t *words)
{
    struct gda_pair pair = {gda_arch_load(words), gda_arch_load(words + 1)};
    return pair;
}

GDA_DEVICE void gda_arch_store_pair(uint64_t *words, struct gda_pair pair)
{
    gda_arch_store(words, pair.low);
    gda_arch_store(words + 1, pair.high);
}

/* Reads from a table of 16-byte entries that does not change while kernels run, or gives zeros. */
GDA_DEVICE struct gda_pair gda_arch_load_const(const void *table, int index, bool exists)
{
    struct gda_pair pair = {0, 0};
    if (exists)
        __builtin_memcpy(&pair, (const char *)table + sizeof pair * index, sizeof pair);
    return pair;
}

GDA_DEVICE uint64_t gda_arch_load_if(const void *word, bool wanted)
{
    return wanted ? gda_arch_load((const uint64_t *)word) : 0;
}

GDA_DEVICE void gda_arch_fence(void)
{
    __atomic_thread_fence(__ATOMIC_ACQ_REL);
}

GDA_DEVICE void gda_arch_fence_acquire(void)
{
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
}
