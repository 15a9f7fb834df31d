/* UTF-8, and guessing which word was meant. */
#ifndef CTRL_FILES_TEXT_H
#define CTRL_FILES_TEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Decodes one character and returns its length in bytes, or 0 where it is not valid UTF-8. */
size_t text_decode(const char *text, size_t size, uint32_t *code);

/* False for characters that move a terminal's cursor or reorder what it shows. */
bool text_is_printable(uint32_t code);

/* Start with {.word = WORD}, offer each candidate, and read .best, which is NULL if none is near.
 */
struct text_guess {
    const char *word;
    const char *best;
    size_t distance;
};

void text_guess_offer(struct text_guess *guess, const char *candidate);

#endif
