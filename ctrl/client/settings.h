/* The table of settings. A row gives a setting its flag, its GDA_* variable and its key in a job
 * file, and says where its value goes in the public option structs. */
#pragma once

#include <gdactl/ctrl.h>

#define SHORTEST_LIVENESS UINT64_C(500000000)

enum setting_type {
    SETTING_COUNT,    /* unsigned */
    SETTING_CHOICE,   /* an enum: 1 for the first choice, 2 for the second, and so on */
    SETTING_HEX,      /* unsigned, written with 0x */
    SETTING_PATHS,    /* unsigned: a set of gda_path */
    SETTING_PORTS,    /* two unsigned: the first and the last of a range */
    SETTING_DURATION, /* uint64_t, in ns */
    SETTING_TEXT,     /* const char * */
    SETTING_FILE,     /* likewise */
};

struct setting {
    const char *name, *variable;
    enum setting_type type;
    uint64_t min, max;
    const char *const *choices; /* ends with NULL */
    const char *default_text;   /* NULL where the dataplane chooses */

    /* Of its field in gda_job_options, and in gda_comm_options or else 0. */
    size_t size, job_offset, comm_offset;

    /* For its flag, as in struct cli_option. */
    char letter;
    const char *value, *help;
};

/* Ends with a NULL name. */
extern const struct setting job_settings[];

/* NULL if there is none of that name. */
const struct setting *setting_find(const char *name);

/* `source` names the flag or variable in messages. The text must outlive the options. */
gda_status setting_parse(const struct setting *setting, const char *source, const char *text,
                         gda_job_options *options);

/* These fill the options' zero fields. */
gda_status settings_from_environment(gda_job_options *options);
void settings_from_defaults(gda_job_options *options);

void settings_to_comm_options(const gda_job_options *job, gda_comm_options *comm);

/* A copy that also holds its own texts. The caller frees it. NULL if memory has run out. */
gda_job_options *settings_duplicate(const gda_job_options *options);

/* Whether gdactl reads the variable that a NAME=value entry sets. */
bool settings_know(const char *entry);

/* numbers.c: numbers as users type them. The whole text must be the number, and nothing wraps. */

/* `name` is the flag or variable, for the message. */
gda_status parse_count(const char *name, const char *text, uint64_t min, uint64_t max,
                       uint64_t *count);

/* Bytes, or binary K, M, G or T, which B or iB may follow. */
gda_status parse_size(const char *name, const char *text, uint64_t *bytes);

/* Seconds, or a number of us, ms, s, m or h. Zero is refused. */
gda_status parse_duration(const char *name, const char *text, uint64_t *nanoseconds);
