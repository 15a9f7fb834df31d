/* A layer's arrays, on the device and on the host, and the groups of values that fill them. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cli/bench/layer.h"
#include "cli/bench/reference.h"
#include "dataplane/base/clock.h"
#include "dataplane/base/error.h"

#define PAINT 0x5a
#define CHUNK ((size_t)4 << 20)

static size_t offset_of(const struct layer_memory *memory, int array)
{
    size_t offset = 0;

    for (int before = 0; before < array; before++)
        offset += (memory->bytes[before] + 511) / 256 * 256;
    return offset;
}

/* Other processes cannot map ordinary host memory. */
static bool is_shareable(const gda_comm *comm, const struct layer_memory *memory)
{
    return memory->registered && gda_comm_gpu(comm) < 0;
}

gda_status layer_allocate(gda_comm *comm, struct layer_memory *memory)
{
    size_t bytes = offset_of(memory, LAYER_ARRAYS);

    GDA_TRY(is_shareable(comm, memory) ? gda_mem_alloc(-1, bytes, (void **)&memory->block.base)
                                       : gda_private_runtime(comm).alloc(bytes, &memory->block));
    memory->image = malloc(bytes);
    if (!memory->image)
        return gda_out_of_memory();
    for (int array = 0; array < LAYER_ARRAYS; array++) {
        size_t offset = offset_of(memory, array);
        memory->device[array] = memory->bytes[array] ? memory->block.base + offset : NULL;
        memory->host[array] = memory->bytes[array] ? memory->image + offset : NULL;
    }
    if (!memory->registered)
        return GDA_OK;
    GDA_TRY(gda_buffer_register(comm, memory->block.base, bytes, &memory->buffer));
    while (gda_buffer_status(memory->buffer) == GDA_PENDING)
        gda_sleep(GDA_MILLISECOND);
    return gda_buffer_status(memory->buffer);
}

void layer_free(gda_comm *comm, struct layer_memory *memory)
{
    gda_buffer_deregister(memory->buffer);
    if (is_shareable(comm, memory))
        gda_mem_free(memory->block.base);
    else if (memory->block.base)
        gda_private_runtime(comm).free(&memory->block);
    free(memory->image);
    *memory = (struct layer_memory){0};
}

gda_status layer_paint(gda_comm *comm, struct layer_memory *memory)
{
    size_t first = offset_of(memory, LAYER_RECV), end = offset_of(memory, LAYER_HANDLE);

    memset(memory->image, PAINT, end);
    return gda_private_copy(comm, memory->block.base + first, memory->image + first, end - first);
}

gda_status layer_upload_inputs(gda_comm *comm, const struct layer_memory *memory)
{
    return gda_private_copy(comm, memory->block.base, memory->image, offset_of(memory, LAYER_RECV));
}

gda_status layer_check(gda_comm *comm, const struct layer_memory *memory, uint64_t *wrong)
{
    size_t end = offset_of(memory, LAYER_HANDLE);
    char *found = malloc(CHUNK);
    gda_status status = found ? GDA_OK : gda_out_of_memory();

    for (size_t at = offset_of(memory, LAYER_RECV); status == GDA_OK && at < end; at += CHUNK) {
        size_t bytes = end - at < CHUNK ? end - at : CHUNK;
        status = gda_private_copy(comm, found, memory->block.base + at, bytes);
        if (status == GDA_OK && memcmp(found, memory->image + at, bytes) != 0)
            for (size_t i = 0; i < bytes; i += 2)
                *wrong += memcmp(found + i, memory->image + at + i, 2) != 0;
    }
    free(found);
    return status;
}

/* Groups differ in size, from some that are below the least scale. */
void layer_random_group(gda_type type, uint64_t seed, uint64_t number, struct layer_group *group)
{
    int exponent = (int)(reference_random(seed, number, 128) % 24) - 18;

    for (unsigned i = 0; i < 128; i++) {
        double value = (double)(reference_random(seed, number, i) % 65536) / 32768 - 1;
        group->codes[i] = (uint16_t)reference_from_double(type, ldexp(value, exponent));
        group->values[i] = (float)reference_to_double(type, group->codes[i]);
    }
}

void layer_quantise(struct layer_group *group, bool rounds)
{
    float most = 1e-4F;

    for (unsigned i = 0; i < 128; i++)
        most = fmaxf(most, fabsf(group->values[i]));
    float factor = 448 / most;
    group->scale = most / 448;
    if (rounds) {
        group->scale = (float)exp2(ceil(log2((double)group->scale)));
        factor = 1 / group->scale;
    }
    for (unsigned i = 0; i < 128; i++)
        group->fp8[i] = (uint8_t)reference_from_double(GDA_FLOAT8_E4M3, group->values[i] * factor);
}
