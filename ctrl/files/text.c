/* Text helpers over iconv and strtoull, and suggestions by Damerau-Levenshtein distance. */
#include "ctrl/files/text.h"

#include <ctype.h>
#include <errno.h>
#include <iconv.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* Decodes up to `count` characters, and returns the bytes that they took; 0 for invalid UTF-8.
 * Unlike mbrtowc, iconv needs no locale. It lets numbers beyond Unicode's last through. */
static size_t decode(const char *text, size_t size, uint32_t *codes, size_t count)
{
    iconv_t converter = iconv_open("WCHAR_T", "UTF-8");
    char *from = (char *)text, *to = (char *)codes;
    size_t room = count * sizeof(*codes);

    if ((intptr_t)converter == -1)
        return 0;
    iconv(converter, &from, &size, &to, &room);
    iconv_close(converter);
    for (; (char *)codes < to; codes++)
        if (*codes > 0x10ffff)
            return 0;
    return (size_t)(from - text);
}

size_t text_decode(const char *text, size_t size, uint32_t *code)
{
    *code = (unsigned char)*text;
    return *code < 0x80 ? 1 : decode(text, size, code, 1);
}

bool text_is_utf8(const char *text, size_t size)
{
    uint32_t codes[1024];
    size_t length = 1;

    for (size_t at = 0; at < size && length > 0; at += length)
        length = decode(text + at, size - at, codes, sizeof(codes) / sizeof(*codes));
    return length > 0;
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

bool text_number(const char **text, int base, uint64_t max, uint64_t *number)
{
    /* strtoull would also take spaces, a sign and 0x. */
    size_t digits = strspn(*text, base == 16 ? "0123456789abcdefABCDEF" : "0123456789");

    errno = 0;
    uint64_t value = digits == 1 && **text == '0' ? 0 : strtoull(*text, NULL, base);
    if (digits == 0 || errno == ERANGE || value > max)
        return false;
    *text += digits;
    *number = value;
    return true;
}

bool text_whole_number(const char *text, int base, uint64_t max, uint64_t *number)
{
    return text_number(&text, base, max, number) && !*text;
}

bool text_range(const char **text, uint64_t max, uint64_t *first, uint64_t *last)
{
    if (!text_number(text, 10, max, first))
        return false;
    *last = *first;
    if (**text != '-')
        return true;
    ++*text;
    return text_number(text, 10, max, last);
}

bool text_thousandths(const char **text, int *number)
{
    uint64_t whole = 0;

    if (!text_number(text, 10, 1000000, &whole))
        return false;
    *number = (int)whole * 1000;
    if (**text == '.')
        for (int weight = 100; isdigit(*++*text & 0xff); weight /= 10)
            *number += (**text - '0') * weight;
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

/* Edits that turn a into b, whatever their case. Swapping two neighbours is one edit. */
static size_t distance(const char *a, size_t rows, const char *b, size_t columns)
{
    unsigned char cost[LONGEST_GUESS + 1][LONGEST_GUESS + 1] = {{0}};

    for (size_t i = 0; i <= rows; i++) {
        for (size_t j = 0; j <= columns; j++) {
            int best = (int)(i + j);
            if (i > 0 && j > 0) {
                bool same = tolower(a[i - 1] & 0xff) == tolower(b[j - 1] & 0xff);
                best = MIN(MIN(cost[i - 1][j], cost[i][j - 1]) + 1, cost[i - 1][j - 1] + !same);
            }
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = MIN(best, cost[i - 2][j - 2] + 1);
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
