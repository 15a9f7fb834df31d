/* What a command of gdactl is made of. Parsing, --help and completion all read these tables. */
#pragma once

#include <stdio.h>

#include "dataplane/base/error.h"

enum cli_status {
    CLI_OK = 0,
    CLI_FAILED = 1, /* the work ran and failed, or this machine cannot do it */
    CLI_USAGE = 2,  /* bad usage or a bad file */
};

#define CLI_MAX_OPTIONS 96

struct plan;

/* Writes a line for each word that completion may offer. */
typedef void cli_lister(FILE *out);

struct cli_option {
    const char *name;  /* without dashes; NULL ends a table */
    char letter;       /* 0 for none */
    const char *value; /* what --help calls the value; NULL for a flag */
    const char *help;
    const char *const *choices; /* ends with NULL; any other value is refused */
    bool file;                  /* the value completes as a file name */
};

struct cli_operands {
    const char *usage; /* such as "A [B]"; NULL where there are none */
    int min, max;
    const char *const *choices; /* ends with NULL; any other operand is refused */
    bool file;
    cli_lister *list; /* may be NULL */
    bool command;     /* the words after "--" are a command, and do not count as operands */
};

struct cli_args {
    const struct cli_command *command;
    const char *values[CLI_MAX_OPTIONS]; /* as cli_value gives them, by index in the table */
    char **operands;
    int operand_count;
    char **command_words; /* see cli_operands.command; ends with NULL, and is NULL with no "--" */
    int argc;             /* as main got them */
    char **argv;
};

struct cli_command {
    const char *name; /* one word, or two with a space between */
    const char *summary;
    const char *details;              /* ends --help; may be NULL */
    const struct cli_option *options; /* may be NULL */
    struct cli_operands operands;
    int (*run)(const struct cli_args *args); /* returns an enum cli_status */
    /* Says what is wrong with the options' values, or NULL, and runs nothing. May be NULL. */
    const char *(*check)(const struct cli_args *args);
    /* Runs a job whose bench section names this command, in place of launcher_run. May be NULL. */
    int (*launch)(struct plan *plan);
};

/* All commands, then NULL. cli/commands.c defines it, so that no command need name another. */
extern const struct cli_command *const cli_commands[];

/* The option's last value, "" for a flag that was given, or NULL. The name must be in the table. */
const char *cli_value(const struct cli_args *args, const char *name);

/* Likewise, but NULL too if the command has no such option. */
const char *cli_value_if_any(const struct cli_args *args, const char *name);

/* Whether the option was given with this value. */
bool cli_value_is(const struct cli_args *args, const char *name, const char *value);

/* The command that the words begin with, or NULL. *used gets the number of words in its name. */
const struct cli_command *cli_find_command(int count, char *const *words, int *used);

/* Whether the word is the first of a two-word command, as "topology" is. */
bool cli_in_group(const struct cli_command *command, const char *word);

/* The option that "--name", "--name=value", "-l" or "-lvalue" names, or NULL. *attached gets the
 * value where the word holds one, and NULL otherwise. */
const struct cli_option *cli_find_option(const struct cli_command *command, const char *word,
                                         const char **attached);
