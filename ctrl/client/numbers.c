/* Parses counts, and sizes and durations with their units. */
#include "ctrl/client/settings.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <strings.h>

#include "ctrl/files/text.h"
#include "dataplane/base/clock.h"
#include "dataplane/base/error.h"

/* So that a fraction times the largest unit fits in 64 bits. */
#define FRACTION_DIGITS 6

struct unit {
    const char *name;
    uint64_t factor;
};

enum parse_result {
    PARSED,
    MALFORMED,
    TOO_LARGE,
};

/* A fraction is allowed where the unit is more than 1, and what it leaves over is dropped. */
static enum parse_result parse(const char *text, const struct unit *units, uint64_t *value)
{
    uint64_t fraction = 0, scale = 1;
    char *end;

    /* strtoull would also take a sign or a space. */
    if (!isdigit((unsigned char)*text))
        return MALFORMED;
    errno = 0;
    uint64_t whole = strtoull(text, &end, 10);
    bool wrapped = errno == ERANGE;
    if (*end == '.' && isdigit((unsigned char)end[1])) {
        const char *digit = end + 1;
        fraction = strtoull(digit, &end, 10);
        if (end - digit > FRACTION_DIGITS)
            return MALFORMED;
        for (; digit < end; digit++)
            scale *= 10;
    }
    while (units->name && strcasecmp(end, units->name) != 0)
        units++;
    if (!units->name || (scale > 1 && units->factor == 1))
        return MALFORMED;
    wrapped |= __builtin_mul_overflow(whole, units->factor, &whole) ||
               __builtin_add_overflow(whole, fraction * units->factor / scale, value);
    return wrapped ? TOO_LARGE : PARSED;
}

gda_status parse_count(const char *name, const char *text, uint64_t min, uint64_t max,
                       uint64_t *count)
{
    uint64_t value = 0;

    if (!text_whole_number(text, 10, max, &value) || value < min)
        return GDA_FAIL(GDA_ERR_INVALID,
                        "%s: '%s' is not a whole number from %" PRIu64 " to %" PRIu64, name, text,
                        min, max);
    *count = value;
    return GDA_OK;
}

gda_status parse_size(const char *name, const char *text, uint64_t *bytes)
{
    const uint64_t k = 1024, m = k * k, g = m * k, t = g * k;
    const struct unit units[] = {
        {"", 1},  {"B", 1},  {"K", k},   {"KB", k}, {"KiB", k}, {"M", m},   {"MB", m}, {"MiB", m},
        {"G", g}, {"GB", g}, {"GiB", g}, {"T", t},  {"TB", t},  {"TiB", t}, {NULL, 0},
    };
    uint64_t value = 0;
    enum parse_result result = parse(text, units, &value);

    if (result == MALFORMED)
        return GDA_FAIL(GDA_ERR_INVALID, "%s: '%s' is not a size, such as 8, 64K or 1G", name,
                        text);
    if (result == TOO_LARGE)
        return GDA_FAIL(GDA_ERR_INVALID, "%s: '%s' is too large for 64 bits", name, text);
    *bytes = value;
    return GDA_OK;
}

gda_status parse_duration(const char *name, const char *text, uint64_t *nanoseconds)
{
    static const struct unit units[] = {
        {"", GDA_SECOND},  {"us", 1000},           {"ms", 1000000},
        {"s", GDA_SECOND}, {"m", 60 * GDA_SECOND}, {"h", 3600 * GDA_SECOND},
        {NULL, 0},
    };
    uint64_t value = 0;
    enum parse_result result = parse(text, units, &value);

    if (result == TOO_LARGE)
        return GDA_FAIL(GDA_ERR_INVALID, "%s: '%s' is too long a time", name, text);
    if (result == MALFORMED || !value)
        return GDA_FAIL(GDA_ERR_INVALID,
                        "%s: '%s' is not a time above 0, such as 500ms, 60s or 10m", name, text);
    *nanoseconds = value;
    return GDA_OK;
}
