/* Job files. docs/jobs.md and schemas/job.schema.json describe them. */
#pragma once

#include "cli/launch/hosts.h"
#include "ctrl/files/yaml.h"

#define JOB_FILE_VERSION 1

enum launcher_kind {
    LAUNCHER_AUTO,
    LAUNCHER_LOCAL,
    LAUNCHER_SSH,
    LAUNCHER_SLURM,
    LAUNCHER_MPI,
};

/* By the enum, and ending with NULL. */
extern const char *const launcher_names[];

/* Starts as zero, and lives in a load's arena. Once it has items, NULL follows them. */
struct words {
    const char **items;
    size_t count;
};

void words_add(struct load *load, struct words *words, const char *word);
void words_add_all(struct load *load, struct words *words,
                   const char *const *more); /* takes NULL */
__attribute__((format(printf, 3, 4))) void words_format(struct load *load, struct words *words,
                                                        const char *format, ...);

/* Starts as zero, and is freed with its load. */
#define LIMIT_RESTARTS 1000000

struct job_file {
    struct load load;
    const char *name, *address;
    const char *topology, *log_dir; /* absolute paths, unless a flag gave them */
    int ranks, ranks_per_host;
    struct job_hosts hosts;
    enum launcher_kind launcher;
    bool shrink;
    int restarts; /* any imply `shrink` */
    struct words launcher_args, command;
    struct words env; /* as NAME=value: the GDA_* of the file's keys, and then its env section */
    const struct value *root; /* for the places of later errors, and for `bench` */
};

/* Whether a loaded file is a job and no topology. If so, the job's own load now holds it. */
bool job_file_recognize(const struct load *file, struct job_file *job);

/* Reads the text that job->load holds. */
bool job_file_read(struct job_file *job);

/* Checks the address, and makes it the job's. */
void job_set_address(struct job_file *job, struct position at, const char *address);

/* Where a key's value stands, or the file's start. */
struct position job_file_position(const struct job_file *job, const char *key);
