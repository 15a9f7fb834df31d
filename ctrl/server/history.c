/* Writes, prunes and reads the records of ended jobs. A record is a head and the ranks' summaries,
 * as they are in memory. */
#include "ctrl/server/history.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define KEPT_RECORDS 50
#define FORMAT                                                                                     \
    ((uint64_t)PROTOCOL_VERSION << 48 | sizeof(struct job_summary) << 24 |                         \
     sizeof(struct rank_summary))

struct record_head {
    uint64_t format;
    int64_t ended_at;
    struct job_summary summary;
    uint64_t ranks;
};

static bool find_folder(char path[static PATH_MAX])
{
    const char *state = getenv("XDG_STATE_HOME"), *home = getenv("HOME");

    if (state && *state == '/')
        return snprintf(path, PATH_MAX, "%s/gdactl/jobs/", state) < PATH_MAX;
    return home && *home == '/' &&
           snprintf(path, PATH_MAX, "%s/.local/state/gdactl/jobs/", home) < PATH_MAX;
}

static int make_folder(void)
{
    char path[PATH_MAX];

    if (!find_folder(path))
        return -1;
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, S_IRWXU);
    }
    return open(path, O_DIRECTORY | O_CLOEXEC);
}

static int is_record(const struct dirent *entry)
{
    return *entry->d_name != '.';
}

static int by_name(const struct dirent **a, const struct dirent **b)
{
    return strcmp((*a)->d_name, (*b)->d_name);
}

/* A record's name begins with when it was written, and ends with what tells its job from others. */
static void prune(int folder, const char *newest)
{
    struct dirent **entries;
    int count = scandirat(folder, ".", &entries, is_record, by_name);

    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name, *job = strchr(name, '-');
        bool same_job = job && strcmp(job, strchr(newest, '-')) == 0;
        if (job && strcmp(name, newest) != 0 && (same_job || i < count - KEPT_RECORDS))
            unlinkat(folder, name, 0);
        free(entries[i]);
    }
    if (count >= 0)
        free((void *)entries);
}

void history_write(const struct job_summary *summary, uint64_t started_at,
                   const struct rank_summary *ranks)
{
    struct timespec now;
    char name[96];
    int folder = make_folder();

    if (folder < 0)
        return;
    clock_gettime(CLOCK_REALTIME, &now);
    snprintf(name, sizeof name, "%012" PRId64 ".%09ld-%s-%" PRIx64, (int64_t)now.tv_sec,
             now.tv_nsec, summary->number, started_at);
    struct record_head head = {FORMAT, now.tv_sec, *summary, ranks ? (uint64_t)summary->size : 0};
    size_t bytes = head.ranks * sizeof *ranks;
    int file = openat(folder, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
    bool written = file >= 0 && write(file, &head, sizeof head) == sizeof head &&
                   (!ranks || write(file, ranks, bytes) == (ssize_t)bytes);

    gda_close(&file);
    if (written)
        prune(folder, name);
    else
        unlinkat(folder, name, 0);
    close(folder);
}

#define TERMINATE(text) ((text)[sizeof(text) - 1] = '\0')

/* A damaged file must give no more than wrong words. */
static void terminate_texts(struct job_record *record)
{
    TERMINATE(record->summary.number);
    TERMINATE(record->summary.name);
    TERMINATE(record->summary.cause);
    TERMINATE(record->summary.trace_error);
    for (int rank = 0; record->ranks && rank < record->summary.size; rank++) {
        TERMINATE(record->ranks[rank].host);
        TERMINATE(record->ranks[rank].report.nics);
        TERMINATE(record->ranks[rank].report.fallback.why);
        for (int i = 0; i < REPORTED_GROUPS; i++)
            TERMINATE(record->ranks[rank].report.groups[i].collective);
    }
}

static bool read_record(int file, struct job_record *record)
{
    struct record_head head;

    if (read(file, &head, sizeof head) != sizeof head || head.format != FORMAT ||
        head.summary.size < 0 || head.summary.size > GDA_MAX_RANKS)
        return false;
    size_t bytes = (size_t)head.summary.size * sizeof *record->ranks;
    *record =
        (struct job_record){head.summary, head.ended_at, head.ranks ? malloc(bytes + 1) : NULL};
    if (record->ranks && read(file, record->ranks, bytes) != (ssize_t)bytes) {
        free(record->ranks);
        return false;
    }
    terminate_texts(record);
    return true;
}

void history_read(void (*found)(void *context, struct job_record *record), void *context)
{
    char path[PATH_MAX];
    struct dirent **entries;
    struct job_record record;
    int folder = find_folder(path) ? open(path, O_DIRECTORY | O_CLOEXEC) : -1;
    int count = folder < 0 ? -1 : scandirat(folder, ".", &entries, is_record, by_name);

    for (int i = 0; i < count; i++) {
        int file = openat(folder, entries[i]->d_name, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
        if (file >= 0 && read_record(file, &record))
            found(context, &record);
        gda_close(&file);
        free(entries[i]);
    }
    if (count >= 0)
        free((void *)entries);
    gda_close(&folder);
}
