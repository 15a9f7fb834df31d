#include "ctrl/files/text.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

size_t text_decode(const char *text, size_t size, uint32_t *code)
{
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;

    *code = bytes[0];
    if (*code < 0x80)
        return 1;
    size_t length = *code >= 0xf0 ? 4 : *code >= 0xe0 ? 3 : 2;
    if (*code < 0xc0 || *code >= 0xf8 || length > size)
        return 0;
    *code &= 0x7fU >> length;
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        *code = *code << 6 | (bytes[i] & 0x3f);
    }
    bool surrogate = *code >= 0xd800 && *code <= 0xdfff;
    return *code < smallest[length] || *code > 0x10ffff || surrogate ? 0 : length;
}

bool text_is_utf8(const char *text, size_t size)
{
    uint32_t code = 0;

    for (size_t at = 0, length = 0; at < size; at += length) {
        length = text[at] & 0x80 ? text_decode(text + at, size - at, &code) : 1;
        if (length == 0)
            return false;
    }
    return true;
}

void text_repair(char *text)
{
    uint32_t code = 0;

    for (size_t at = 0, length = 0, size = strlen(text); at < size; at += length) {
        length = text_decode(text + at, size - at, &code);
        if (length == 0)
            text[at] = '?';
    }
}

bool text_is_printable(uint32_t code)
{
    bool control = code < 0x20 || (code >= 0x7f && code < 0xa0);
    bool layout = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);

    return !control && !layout;
}

static int digit_value(char digit)
{
    int letter = digit | 0x20;

    if (digit >= '0' && digit <= '9')
        return digit - '0';
    return letter >= 'a' && letter <= 'f' ? letter - 'a' + 10 : 16;
}

bool text_number(const char **text, int base, uint64_t max, uint64_t *number)
{
    const char *at = *text;
    uint64_t sum = 0;

    for (; digit_value(*at) < base; at++)
        if (__builtin_mul_overflow(sum, base, &sum) ||
            __builtin_add_overflow(sum, digit_value(*at), &sum) || sum > max)
            return false;
    if (at == *text)
        return false;
    *text = at;
    *number = sum;
    return true;
}

bool text_thousandths(const char **text, int *number)
{
    uint64_t whole = 0;

    if (!text_number(text, 10, 1000000, &whole))
        return false;
    *number = (int)whole * 1000;
    if (**text == '.')
        for (int weight = 100; digit_value(*++*text) < 10; weight /= 10)
            *number += digit_value(**text) * weight;
    return true;
}

const char *text_from_thousandths(int number, char buffer[static 16])
{
    int end = snprintf(buffer, 16, "%d.%03d", number / 1000, number % 1000);

    while (buffer[end - 1] == '0')
        end--;
    buffer[buffer[end - 1] == '.' ? end - 1 : end] = '\0';
    return buffer;
}

bool text_starts(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

void text_append(char *buffer, size_t size, const char *format, ...)
{
    size_t used = strlen(buffer);
    va_list values;

    va_start(values, format);
    int added = vsnprintf(buffer + used, size - used, format, values);
    va_end(values);
    if (added < 0 || used + (size_t)added < size)
        return;
    size_t cut = size - sizeof("...");
    while (cut > 0 && (buffer[cut] & 0xc0) == 0x80)
        cut--;
    memset(buffer + cut, '.', size - 1 - cut);
}

enum {
    LONGEST_GUESS = 64
};

static size_t least(size_t a, size_t b)
{
    return a < b ? a : b;
}

/* Edits that turn a into b, whatever their case. Swapping two neighbours is one edit. */
static size_t distance(const char *a, size_t rows, const char *b, size_t columns)
{
    unsigned char cost[LONGEST_GUESS + 1][LONGEST_GUESS + 1] = {{0}};

    for (size_t i = 0; i <= rows; i++) {
        for (size_t j = 0; j <= columns; j++) {
            size_t best = i + j;
            if (i > 0 && j > 0) {
                bool same = tolower(a[i - 1] & 0xff) == tolower(b[j - 1] & 0xff);
                best = least(least(cost[i - 1][j], cost[i][j - 1]) + 1, cost[i - 1][j - 1] + !same);
            }
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = least(best, cost[i - 2][j - 2] + 1);
            cost[i][j] = (unsigned char)best;
        }
    }
    return cost[rows][columns];
}

void text_guess_offer(struct text_guess *guess, const char *candidate)
{
    size_t length = strlen(guess->word), other = strlen(candidate);

    if (length > LONGEST_GUESS || other > LONGEST_GUESS)
        return;
    size_t edits = distance(guess->word, length, candidate, other);
    if (edits <= (other + 2) / 3 && (!guess->best || edits < guess->distance)) {
        guess->best = candidate;
        guess->distance = edits;
    }
}
