/* The GPU's inner loops of a reduction. A warp takes a tile at a time, and has all of the tile's
 * loads in flight together: with 16 vectors a lane, that is 120 KiB for an SM. */
#pragma once

#include "devkernels/primitives/smem.h"

GDA_DEVICE struct gda_smem *gda_smem(void)
{
    __shared__ struct gda_smem smem;
    return &smem;
}

/* Shares a work's operands out among a warp's lanes. */
#define GDA_EACH_OPERAND(i, count)                                                                 \
    GDA_NO_UNROLL                                                                                  \
    for (int i = (int)(threadIdx.x % GDA_WARP); (i) < (count); (i) += (int)GDA_WARP)

/* A lane's vectors of a tile lie a warp's width apart. */
#define GDA_VECTOR_AT(vector) ((vector) * 16 * GDA_WARP)

/* The warp's part for the next work, once `tiles` have been dealt. */
GDA_DEVICE uint32_t gda_part_after(struct gda_partition partition, uint64_t tiles)
{
    uint32_t dealt = (uint32_t)tiles % partition.parts;
    return partition.part - dealt + (partition.part < dealt ? partition.parts : 0);
}

GDA_DEVICE void gda_vector_store(char *to, ulonglong2 vector)
{
    GDA_ASSUME_GLOBAL(to);
    if (GDA_LIKELY((uintptr_t)to % 16 == 0)) {
        *(ulonglong2 *)to = vector;
        return;
    }
    unsigned size = (uintptr_t)to % 4 == 0 ? 4 : (uintptr_t)to % 2 == 0 ? 2 : 1;
    GDA_NO_UNROLL
    for (unsigned at = 0; at < 16; at += size) {
        gda_element_store(size == 4   ? GDA_UINT32
                          : size == 2 ? GDA_FLOAT16
                                      : GDA_UINT8,
                          to + at, 0, vector.x);
        vector.x = vector.x >> 8 * size | vector.y << (64 - 8 * size);
        vector.y >>= 8 * size;
    }
}

/* One warp's view of one chunk of a reduction, whose whole vectors lie from `start` to `end`. */
struct gda_tiles {
    const struct gda_work *work;
    struct gda_chunk chunk;
    struct gda_partition partition;
    uint64_t start, end;
};

GDA_DEVICE const char *gda_tiles_source(const struct gda_tiles *tiles, int source)
{
    const struct gda_work *work = tiles->work;
    return gda_chunk_of(gda_source(&work->operands, work->reduction.stride, source), tiles->chunk);
}

GDA_DEVICE char *gda_tiles_target(const struct gda_tiles *tiles, int target)
{
    return gda_chunk_of(tiles->work->operands.to[target], tiles->chunk);
}

/* Where the lane's first vector is, in tiles of `unroll` vectors a lane. */
GDA_DEVICE uint64_t gda_tiles_first(const struct gda_tiles *tiles, unsigned unroll)
{
    return tiles->start + tiles->partition.part * GDA_VECTOR_AT(unroll) +
           16 * (threadIdx.x % GDA_WARP);
}

/* The bytes from a lane's first vector of a tile on, in few enough bits to compare quickly. */
GDA_DEVICE uint32_t gda_bytes_left(uint64_t at, uint64_t end)
{
    return (uint32_t)gda_clip(end, at, 1U << 20);
}

/* Starts the loads of the next `batch` sources, as far as they and the bytes go. */
template <int batch, int unroll>
GDA_DEVICE void gda_load_vectors(const struct gda_tiles *tiles, int first, int sources, uint64_t at,
                                 ulonglong2 (*vectors)[unroll])
{
    uint32_t left = gda_bytes_left(at, tiles->end);

    GDA_UNROLL
    for (int i = 0; i < batch; i++) {
        bool exists = first + i < sources;
        const char *from = gda_tiles_source(tiles, exists ? first + i : 0) + at;
        GDA_ASSUME_GLOBAL(from);
        GDA_UNROLL
        for (int vector = 0; vector < unroll; vector++)
            if (exists && GDA_VECTOR_AT(vector) < left)
                vectors[i][vector] = *(const ulonglong2 *)(from + GDA_VECTOR_AT(vector));
    }
}

template <int batch, int unroll>
GDA_DEVICE void gda_reduce_batch(gda_type type, unsigned op, const uint64_t *scales, int count,
                                 int vector, const ulonglong2 (*vectors)[unroll],
                                 struct gda_partial partials[2])
{
    GDA_UNROLL
    for (int i = 0; i < batch; i++) {
        if (i >= count)
            continue;
        uint64_t scale = op == GDA_PREMUL_SUM ? gda_widen(type, scales[i]) : 0;
        gda_partial_reduce(type, op, &partials[0], vectors[i][vector].x, scale);
        gda_partial_reduce(type, op, &partials[1], vectors[i][vector].y, scale);
    }
}

/* Any operation on any number of 16-byte aligned sources, `batch` of them at a time. */
template <int batch, int unroll>
GDA_DEVICE void gda_reduce_vectors(gda_type type, unsigned op, const struct gda_tiles *tiles)
{
    const struct gda_reduction job = tiles->work->reduction;

    GDA_NO_UNROLL
    for (uint64_t at = gda_tiles_first(tiles, unroll); at < tiles->end;
         at += tiles->partition.parts * GDA_VECTOR_AT(unroll)) {
        struct gda_partial partials[unroll][2];
        GDA_UNROLL
        for (int i = 0; i < 2 * unroll; i++)
            gda_partial_start(type, op, &partials[i / 2][i % 2]);
        GDA_NO_UNROLL
        for (int first = 0; first < job.sources; first += batch) {
            ulonglong2 vectors[batch][unroll] = {};
            gda_load_vectors<batch, unroll>(tiles, first, job.sources, at, vectors);
#define GDA_REDUCE(op)                                                                             \
    GDA_UNROLL                                                                                     \
    for (int vector = 0; vector < unroll; vector++)                                                \
    gda_reduce_batch<batch, unroll>(type, op, tiles->work->operands.scale + first,                 \
                                    job.sources - first, vector, vectors, partials[vector])
            GDA_WITH_CONSTANT_OP(op, GDA_REDUCE);
#undef GDA_REDUCE
        }
        GDA_UNROLL
        for (int vector = 0; vector < unroll; vector++) {
            ulonglong2 result = {gda_partial_finish(type, &partials[vector][0], job.divisor),
                                 gda_partial_finish(type, &partials[vector][1], job.divisor)};
            uint64_t place = at + GDA_VECTOR_AT(vector);
            GDA_NO_UNROLL
            for (int target = 0; place < tiles->end && target < job.targets; target++)
                gda_vector_store(gda_tiles_target(tiles, target) + place, result);
        }
    }
}

/* A sum of at most `batch` sources into aligned targets, times `factor`. It keeps no partials
 * between batches, so it has room to start the next tile's loads before this one's stores. */
template <int batch, int unroll>
GDA_DEVICE void gda_sum_vectors(gda_type type, const struct gda_tiles *tiles, float factor)
{
    const int sources = tiles->work->reduction.sources, targets = tiles->work->reduction.targets;
    uint64_t at = gda_tiles_first(tiles, unroll);
    ulonglong2 vectors[batch][unroll] = {}, results[unroll];

    gda_load_vectors<batch, unroll>(tiles, 0, sources, at, vectors);
    GDA_NO_UNROLL
    for (uint64_t next; at < tiles->end; at = next) {
        GDA_UNROLL
        for (int vector = 0; vector < unroll; vector++) {
            struct gda_partial partials[2];
            gda_partial_start(type, GDA_SUM, &partials[0]);
            gda_partial_start(type, GDA_SUM, &partials[1]);
            gda_reduce_batch<batch, unroll>(type, GDA_SUM, NULL, sources, vector, vectors,
                                            partials);
            results[vector].x = gda_partial_times(type, &partials[0], factor);
            results[vector].y = gda_partial_times(type, &partials[1], factor);
        }
        next = at + tiles->partition.parts * GDA_VECTOR_AT(unroll);
        gda_load_vectors<batch, unroll>(tiles, 0, sources, next, vectors);
        uint32_t left = gda_bytes_left(at, tiles->end);
        GDA_NO_UNROLL
        for (int target = 0; target < targets; target++) {
            char *to = gda_tiles_target(tiles, target) + at;
            GDA_ASSUME_GLOBAL(to);
            GDA_UNROLL
            for (int vector = 0; vector < unroll; vector++)
                if (GDA_VECTOR_AT(vector) < left)
                    *(ulonglong2 *)(to + GDA_VECTOR_AT(vector)) = results[vector];
        }
    }
}

/* Reduces what lies outside the whole vectors, one element a lane. */
GDA_DEVICE void gda_reduce_rest(gda_type type, const struct gda_tiles *tiles)
{
    const struct gda_reduction job = tiles->work->reduction;
    const unsigned size = GDA_SIZE_OF(type), batch = 4;
    uint64_t whole = tiles->end - tiles->start;

    GDA_NO_UNROLL
    for (uint64_t i = size * (tiles->partition.part * GDA_WARP + threadIdx.x % GDA_WARP);
         i < tiles->chunk.span - whole; i += size * tiles->partition.parts * GDA_WARP) {
        uint64_t at = i < tiles->start ? i : i + whole, value = gda_identity(type, job.op);
        GDA_NO_UNROLL
        for (int first = 0; first < job.sources; first += batch) {
            uint64_t elements[batch];
            int count = job.sources - first;
            GDA_UNROLL
            for (int m = 0; m < (int)batch; m++)
                elements[m] = gda_element_load(
                    type, gda_tiles_source(tiles, first + (m < count ? m : 0)) + at, 0);
            GDA_NO_UNROLL
            for (int m = 0; m < (int)batch && m < count; m++) {
                uint64_t scale =
                    job.op == GDA_PREMUL_SUM ? tiles->work->operands.scale[first + m] : 0;
                value = gda_reduce_element(type, job.op, value, gda_widen(type, elements[0]),
                                           gda_widen(type, scale));
                GDA_UNROLL
                for (unsigned next = 1; next < batch; next++)
                    elements[next - 1] = elements[next];
            }
        }
        if (job.divisor)
            value = gda_average(type, value, job.divisor);
        GDA_NO_UNROLL
        for (int target = 0; target < job.targets; target++)
            gda_element_store(type, gda_tiles_target(tiles, target) + at, 0,
                              gda_narrow(type, value));
    }
}

/* Adds a source's elements, a warp's width apart. Those past the end repeat the last. */
template <int unroll>
GDA_DEVICE void gda_add_elements(gda_type type, const char *from, uint32_t first, uint32_t count,
                                 float *sums)
{
    GDA_ASSUME_GLOBAL(from);
    GDA_UNROLL
    for (int i = 0; i < unroll; i++)
        sums[i] += gda_float_of((uint32_t)gda_widen(
            type, gda_element_load(type, from, min(first + i * GDA_WARP, count - 1))));
}

/* A sum whose sources or target are wide. The chunk is the whole work. */
GDA_DEVICE void gda_sum_wide(gda_type type, const struct gda_tiles *tiles)
{
    const struct gda_reduction job = tiles->work->reduction;
    const uint32_t count = (uint32_t)tiles->chunk.span / GDA_SIZE_OF(type), unroll = 16;
    char *to = gda_tiles_target(tiles, 0);

    GDA_NO_UNROLL
    for (uint32_t first = tiles->partition.part * unroll * GDA_WARP + threadIdx.x % GDA_WARP;
         first < count; first += tiles->partition.parts * unroll * GDA_WARP) {
        float sums[unroll];
        GDA_UNROLL
        for (uint32_t i = 0; i < unroll; i++)
            sums[i] = -0.0F;
        GDA_NO_UNROLL
        for (int source = 0; source < job.sources; source++) {
            const char *from = gda_tiles_source(tiles, source);
            if (job.op & GDA_WIDE_SOURCES)
                gda_add_elements<unroll>(gda_wide_type(type), from, first, count, sums);
            else
                gda_add_elements<unroll>(type, from, first, count, sums);
        }
        GDA_NO_UNROLL
        for (uint32_t at = first; at < min(count, first + unroll * GDA_WARP); at += GDA_WARP) {
            uint32_t sum = gda_bits_of(sums[0]);
            if (job.op & GDA_WIDE_TARGETS)
                gda_element_store(gda_wide_type(type), to, at, gda_wide_encode(type, sum));
            else
                gda_element_store(type, to, at,
                                  gda_narrow(type, gda_wide_average(type, sum, job.divisor)));
            GDA_UNROLL
            for (uint32_t next = 1; next < unroll; next++)
                sums[next - 1] = sums[next];
        }
    }
}

/* An outlined function takes a gda_tiles field by field, since a struct would go through memory. */
#define GDA_TILES_PARAMETERS                                                                       \
    unsigned number, uint64_t at, uint64_t span, uint32_t slot_at, uint32_t part, uint32_t parts,  \
        uint64_t start, uint64_t end
#define GDA_TILES {&gda_smem()->works[number], {at, span, slot_at}, {part, parts}, start, end}

enum gda_reduce_extent {
    GDA_ALL_BYTES,
    GDA_ENDS_ONLY,
};

GDA_OUTLINED void gda_reduce_any(GDA_TILES_PARAMETERS, enum gda_reduce_extent extent)
{
    const struct gda_tiles tiles = GDA_TILES;

    switch (tiles.work->reduction.type) {
#define GDA_CASE(type)                                                                             \
    case type:                                                                                     \
        if (GDA_HAS_SHORT_RANGE(type) && tiles.work->reduction.op & GDA_WIDE_OPERANDS) {           \
            gda_sum_wide(type, &tiles);                                                            \
            break;                                                                                 \
        }                                                                                          \
        if (extent == GDA_ALL_BYTES)                                                               \
            gda_reduce_vectors<2, GDA_SIZE_OF(type) == 1 ? 1 : 4>(type, tiles.work->reduction.op,  \
                                                                  &tiles);                         \
        gda_reduce_rest(type, &tiles);                                                             \
        break;
        GDA_EACH_TYPE(GDA_CASE)
#undef GDA_CASE
    default: /* a type that this GPU lacks, which the host refuses */ break;
    }
}

/* A lane has 16 vectors in flight whatever the number of sources. Dividing by a power of two is
 * multiplying by its inverse, which is exact; a true division needs the partials' registers. */
GDA_DEVICE void gda_sum_as(gda_type type, const struct gda_tiles *tiles)
{
    int sources = tiles->work->reduction.sources, divisor = tiles->work->reduction.divisor;
    float factor = gda_float_of((uint32_t)(127 - (divisor ? __ffs(divisor) - 1 : 0)) << 23);

    if (sources > 8 || divisor & (divisor - 1))
        gda_reduce_vectors<8, 2>(type, GDA_SUM, tiles);
    else if (sources > 4)
        gda_sum_vectors<8, 2>(type, tiles, factor);
    else if (sources > 2)
        gda_sum_vectors<4, 4>(type, tiles, factor);
    else
        gda_sum_vectors<2, 8>(type, tiles, factor);
}

/* Sums and averages of the common floats get twice the loads in flight of other reductions. */
GDA_OUTLINED void gda_quick_sum(GDA_TILES_PARAMETERS)
{
    const struct gda_tiles tiles = GDA_TILES;

    if (tiles.work->reduction.type == GDA_FLOAT32)
        gda_sum_as(GDA_FLOAT32, &tiles);
    else if (tiles.work->reduction.type == GDA_BFLOAT16)
        gda_sum_as(GDA_BFLOAT16, &tiles);
    else
        gda_sum_as(GDA_FLOAT16, &tiles);
}

GDA_DEVICE uint32_t gda_reduction_run(unsigned number, struct gda_chunk chunk,
                                      struct gda_partition partition)
{
    const struct gda_work *work = &gda_smem()->works[number];
    const struct gda_reduction *job = &work->reduction;
    uint64_t bytes = gda_clip(job->bytes, chunk.at, chunk.span);
    /* Chunks and slots start on vectors, so only the operands' own low bits count. */
    uintptr_t first = (uintptr_t)work->operands.from[0], sources = 0, targets = 0;

    GDA_EACH_OPERAND (i, job->stride ? 0 : job->sources)
        sources |= (uintptr_t)work->operands.from[i] ^ first;
    GDA_EACH_OPERAND (i, job->targets)
        targets |= (uintptr_t)work->operands.to[i] ^ first;
    uint64_t start = -first % 16, end = bytes - (bytes - start) % 16;
    if (gda_arch_any(gda_warp(), sources % 16 != 0) || start > bytes)
        start = end = 0;
    bool quick = !gda_arch_any(gda_warp(), targets % 16 != 0) && start < end &&
                 gda_is_common_sum(job->type, job->op);

    unsigned unroll = job->sources > 4 ? 2 : job->sources > 2 ? 4 : 8;
    uint32_t next = gda_part_after(partition, (uint32_t)bytes / GDA_VECTOR_AT(unroll));

    /* The sum comes last, so that nothing has to be kept from its registers. */
    if (quick ? end - start != bytes : bytes != 0)
        gda_reduce_any(number, chunk.at, bytes, chunk.slot_at, partition.part, partition.parts,
                       start, end, quick ? GDA_ENDS_ONLY : GDA_ALL_BYTES);
    if (quick)
        gda_quick_sum(number, chunk.at, bytes, chunk.slot_at, partition.part, partition.parts,
                      start, end);
    return next;
}
