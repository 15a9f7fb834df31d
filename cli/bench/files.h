/* The JSON and SVG files that a run writes beside its output. */
#pragma once

#include <jansson.h>
#include <stdio.h>

#include "dataplane/base/error.h"

/* Starts as zero. */
struct bench_file {
    FILE *file; /* NULL unless it is open */
    bool created;
    char path[4096];
};

/* Overwrites nothing: x.json is followed by x.1.json, and so on. A NULL path opens nothing. */
gda_status bench_file_open(struct bench_file *made, const char *path);
/* These return `status` unless the writing has failed. */
gda_status bench_file_close(struct bench_file *made, gda_status status);
gda_status bench_file_close_json(struct bench_file *made, const json_t *document,
                                 gda_status status);
/* Removes a file that is still open. */
void bench_file_discard(struct bench_file *made);

bool bench_write_json(FILE *file, const json_t *document);
void bench_svg_begin(FILE *file, int width, int height);
void bench_svg_text(FILE *file, const char *text);
