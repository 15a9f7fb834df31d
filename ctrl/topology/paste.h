/* Scans the words of a tool's output that was pasted from a terminal, an issue or a chat. */
#pragma once

#include "ctrl/topology/model.h"

enum {
    MAX_WORD = 1024,
    MAX_COLUMNS = TOPO_MAX_GPUS + TOPO_MAX_NICS
};

struct scanner {
    const char *line;
    const char *next;  /* never passes the end of the line */
    const char *start; /* of the last word */
    char word[MAX_WORD];
};

/* False, with an empty word, at the end of the line. */
bool scan(struct scanner *scanner);

/* A terminal drops the tab at its right edge. So these two end the word where another must begin,
 * as in the headings NIC2NIC3 and the cells NODEPIX and 0N/A. */
bool scan_heading(struct scanner *scanner);
bool scan_cell(struct scanner *scanner);

/* Keeps the start of the last word, and leaves its rest to be scanned. */
void scan_cut(struct scanner *scanner, size_t length);

/* The n of a word such as "GPUn" or "NICn:", up to MAX_COLUMNS; otherwise -1. */
int numbered(const char *word, const char *prefix, const char *suffix);

/* Whether this place in the line is in what YAML takes for a comment or a string. */
bool paste_is_yaml(const char *line, const char *at);
