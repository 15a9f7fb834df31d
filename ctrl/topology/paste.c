/* Splits pasted lines into words, past the marks that terminals, Markdown and HTML leave. */
#include "ctrl/topology/paste.h"

#include <string.h>

#include "ctrl/files/text.h"

#define DIGITS "0123456789"

/* The length of the piece that the text starts with, or 0. The list ends with NULL. */
static size_t piece_length(const char *text, const char *const *pieces)
{
    for (; *pieces; pieces++)
        if (*text == **pieces && text_starts(text, *pieces))
            return strlen(*pieces);
    return 0;
}

/* The bytes of one piece of spacing or decoration: blanks, the marks of a table, a quotation or
 * bold type, and the underlining, whose ESC a paste may have dropped, replaced or spelt out. */
static size_t separator_length(const char *text)
{
    static const char *const pieces[] = {
        "\xc2\xa0", "\xe2\x80\x82", "\xe2\x80\x83", "\xe2\x80\x8b", "\xe3\x80\x80", "&nbsp;",
        "<br>",     "<br/>",        "**",           "\xef\xbf\xbd", "\xe2\x90\x9b", "\xe2\x86\x90",
        "^[",       "\\x1b",        "\\033",        "\\u001b",      "#033",         "#011",
        NULL};

    if (*text && strchr(" \t|>`\x1b", *text))
        return 1;
    if (*text == '[' && text[1 + strspn(text + 1, DIGITS ";")] == 'm')
        return 2 + strspn(text + 1, DIGITS ";");
    return piece_length(text, pieces);
}

/* `ends` is asked before each byte but the first, with the word so far. */
static bool scan_until(struct scanner *scanner, bool (*ends)(const char *word, const char *next))
{
    size_t length = 0;

    for (size_t skip; (skip = separator_length(scanner->next)) > 0;)
        scanner->next += skip;
    scanner->start = scanner->next;
    *scanner->word = '\0';
    for (; *scanner->next && *scanner->next != '\n' && !separator_length(scanner->next);
         scanner->next++) {
        if (length > 0 && ends && ends(scanner->word, scanner->next))
            break;
        /* Markdown's editors write mlx5\_0. */
        if (length < MAX_WORD - 1 && !text_starts(scanner->next, "\\_")) {
            scanner->word[length++] = *scanner->next;
            scanner->word[length] = '\0';
        }
    }
    return length > 0;
}

bool scan(struct scanner *scanner)
{
    return scan_until(scanner, NULL);
}

static bool heading_ends(const char *word, const char *next)
{
    static const char *const starts[] = {"GPU", "NIC", "CPU", "mlx4_", "mlx5_", NULL};

    (void)word;
    return strchr(DIGITS, next[-1]) && piece_length(next, starts);
}

bool scan_heading(struct scanner *scanner)
{
    return scan_until(scanner, heading_ends);
}

static bool cell_ends(const char *word, const char *next)
{
    static const char *const cells[] = {"XGMI", "PCIE", "PIX", "PXB", "PHB", "NODE",
                                        "SYS",  "SOC",  "C2C", "N/A", "X",   NULL};
    size_t length = piece_length(word, cells);

    if (length)
        return !word[length] && !text_starts(next - 1, "XGMI");
    if (text_starts(word, "NV"))
        return !strchr(DIGITS "#", *next);
    return text_starts(next, "N/A");
}

bool scan_cell(struct scanner *scanner)
{
    return scan_until(scanner, cell_ends);
}

void scan_cut(struct scanner *scanner, size_t length)
{
    scanner->word[length] = '\0';
    scanner->next = scanner->start + length;
}

int numbered(const char *word, const char *prefix, const char *suffix)
{
    const char *text = text_starts(word, prefix) ? word + strlen(prefix) : "";
    uint64_t number = 0;

    return text_number(&text, 10, MAX_COLUMNS, &number) && strcmp(text, suffix) == 0 ? (int)number
                                                                                     : -1;
}

bool paste_is_yaml(const char *line, const char *at)
{
    const char *first = line + strspn(line, " \t");

    return (*first == '#' && !separator_length(first)) || memchr(line, '"', (size_t)(at - line));
}
