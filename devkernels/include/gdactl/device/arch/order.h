/* Named ordering operations, for the places where a CPU and a GPU order memory in different ways. A
 * GPU pays microseconds for a release, so it makes one fence for several relaxed stores. A CPU pays
 * nothing, and puts the order in each access, where ThreadSanitizer can follow it. Private. */
#pragma once

/* With the lane's next gda_publish or gda_publish_pair, releases all that the lane has seen. */
GDA_DEVICE void gda_prepare_publish(void)
{
    if (GDA_GPU)
        gda_arch_fence();
}

GDA_DEVICE void gda_publish(uint64_t *word, uint64_t value)
{
    if (GDA_GPU)
        gda_arch_store(word, value);
    else
        gda_arch_store_release(word, value);
}

/* The reader must acquire the first word. */
GDA_DEVICE void gda_publish_pair(uint64_t *words, struct gda_pair pair)
{
    if (GDA_GPU) {
        gda_arch_store_pair(words, pair);
    } else {
        gda_arch_store(words + 1, pair.high);
        gda_arch_store_release(words, pair.low);
    }
}

/* Acquires what was published in a word that the lane has already read with a relaxed load. */
GDA_DEVICE void gda_observe(const uint64_t *word)
{
    if (GDA_GPU)
        gda_arch_fence_acquire();
    else
        gda_arch_load_acquire(word);
}

/* Tells a peer that it may overwrite what the group read before its last sync. A GPU needs no
 * fence for that, because the loaded values had arrived before the sync. */
GDA_DEVICE void gda_publish_reads_done(uint64_t *word, uint64_t value)
{
    gda_publish(word, value);
}

/* The same for a counter of credits. */
GDA_DEVICE void gda_count_reads_done(uint64_t *word)
{
    if (GDA_GPU)
        gda_arch_add(word, 1);
    else
        gda_arch_add_release(word, 1);
}

/* Comes before lanes write back the very bytes that others are reading. That harms nothing, but
 * it is a data race in C. */
GDA_DEVICE void gda_sync_before_rewrite(gda_group group)
{
    if (!GDA_GPU)
        gda_sync(group);
}
