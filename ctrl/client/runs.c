/* Run-length coding of differences, for tables by rank that are constant or follow the hosts. A
 * code is a distance in words, that many words, and then runs. A distance of 0 is followed by the
 * bytes.
 */
#include <string.h>
#include <sys/param.h>

#include "ctrl/client/tree.h"

struct word_run {
    uint32_t count, step;
};

/* Returns how many runs there are, or `most` once there are that many. `runs` may be NULL. */
static size_t find_runs(const uint32_t *words, size_t count, size_t distance, size_t most,
                        struct word_run *runs)
{
    size_t found = 0;

    for (size_t at = distance, start; at < count && found < most; found++) {
        uint32_t step = words[at] - words[at - distance];
        for (start = at; at < count && words[at] - words[at - distance] == step;)
            at++;
        if (runs)
            runs[found] = (struct word_run){(uint32_t)(at - start), step};
    }
    return found;
}

size_t runs_encode(const void *records, size_t size, size_t record_bytes, uint32_t *code)
{
    size_t count = size / 4, width = record_bytes % 4 ? 0 : record_bytes / 4;
    size_t best = 0, shortest = count;

    for (size_t distance = width;
         width && distance <= MAX(width, GDA_MAX_TEAM) && distance < shortest; distance += width) {
        size_t length =
            distance + 2 * find_runs(records, count, distance, (shortest - distance + 1) / 2, NULL);
        if (length < shortest) {
            best = distance;
            shortest = length;
        }
    }
    code[0] = (uint32_t)best;
    memcpy(code + 1, records, best ? 4 * best : size);
    if (best)
        find_runs(records, count, best, count, (struct word_run *)(code + 1 + best));
    return 4 + (best ? 4 * shortest : size);
}

/* Each copy doubles the distance, so that none overlaps its source. `at` need not be aligned. */
static void repeat(char *at, struct word_run run, size_t distance)
{
    for (size_t left = run.count; left; distance *= 2, run.step *= 2) {
        size_t count = MIN(left, distance);
        memcpy(at, at - 4 * distance, 4 * count);
        for (size_t i = 0; run.step && i < count; i++) {
            uint32_t word;
            memcpy(&word, at + 4 * i, 4);
            word += run.step;
            memcpy(at + 4 * i, &word, 4);
        }
        at += 4 * count;
        left -= count;
    }
}

bool runs_decode(const uint32_t *code, size_t code_size, void *records, size_t size)
{
    if (code_size < 4)
        return false;
    size_t distance = code[0], done = distance ? 4 * distance : size;
    if (done > size || done > code_size - 4)
        return false;
    if (done)
        memcpy(records, code + 1, done);
    for (size_t at = 1 + distance; distance && at + 2 <= code_size / 4; at += 2) {
        if (code[at] > (size - done) / 4)
            return false;
        repeat((char *)records + done, (struct word_run){code[at], code[at + 1]}, distance);
        done += 4 * (size_t)code[at];
    }
    return done == size;
}
