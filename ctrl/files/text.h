/* UTF-8, numbers, and guessing which word was meant. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Decodes one character and returns its length in bytes, or 0 where it is not valid UTF-8. */
size_t text_decode(const char *text, size_t size, uint32_t *code);

bool text_is_utf8(const char *text, size_t size);

/* Replaces each byte that is not UTF-8 by ?. */
void text_repair(char *text);

/* False for characters that move a terminal's cursor or reorder what it shows. */
bool text_is_printable(uint32_t code);

/* Reads an unsigned number in base 10 or 16 and moves *text past it. False, with nothing moved,
 * where there is no digit or the number is above max. */
bool text_number(const char **text, int base, uint64_t max, uint64_t *number);

/* The same for a text that must hold nothing else. */
bool text_whole_number(const char *text, int base, uint64_t max, uint64_t *number);

/* Reads "3-7" or "3" in base 10, and moves *text past it. The range may run backwards. */
bool text_range(const char **text, uint64_t max, uint64_t *first, uint64_t *last);

/* Reads 2.5 as 2500 in any locale, up to 1,000,000, and moves *text past it. */
bool text_thousandths(const char **text, int *number);

/* Writes 2500 as "2.5", and returns the buffer. */
const char *text_from_thousandths(int number, char buffer[static 16]);

bool text_starts(const char *text, const char *prefix);

/* Adds to a buffer's string. What does not fit is cut between characters, and shown as "...". */
__attribute__((format(printf, 3, 4))) void text_append(char *buffer, size_t size,
                                                       const char *format, ...);

/* Start with {.word = WORD}, offer each candidate, and read .best: NULL if none is near. */
struct text_guess {
    const char *word;
    const char *best;
    size_t distance;
};

void text_guess_offer(struct text_guess *guess, const char *candidate);
