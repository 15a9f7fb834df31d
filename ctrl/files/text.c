#include "ctrl/files/text.h"

#include <ctype.h>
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

bool text_is_printable(uint32_t code)
{
    bool control = code < 0x20 || (code >= 0x7f && code < 0xa0);
    bool layout = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);

    return !control && !layout;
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
