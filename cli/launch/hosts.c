/* Reads host lists and hostfiles, and checks each name and count. */
#include "cli/launch/hosts.h"

#include <arpa/inet.h>
#include <gdactl/ctrl.h>
#include <stdio.h>
#include <string.h>

#include "ctrl/files/hostlist.h"
#include "ctrl/files/text.h"
#include "dataplane/base/interfaces.h"

#define BLANKS " \t\n"
#define SEPARATORS "," BLANKS

struct reader {
    struct load *source; /* gets the errors */
    struct load *home;   /* holds the hosts */
    struct position at;
    enum host_repeats repeats;
    struct job_hosts *hosts;

    /* What a hostfile's line says of its hosts */
    int slots, max_slots;
    const char *user;
};

void hosts_add(struct load *load, const char *name, int slots, struct job_hosts *hosts)
{
    struct job_host *host = load_alloc(load, sizeof *host);
    struct job_host **each = load_grow(load, hosts->each, hosts->count, sizeof(struct job_host *));
    void **known = name ? load_slot(load, &hosts->by_name, name) : NULL;

    if (!host || !each || !known)
        return;
    *host = (struct job_host){name, slots};
    *known = each[hosts->count++] = host;
    hosts->each = each;
    hosts->have_slots |= slots != SLOTS_UNSTATED;
}

static bool is_ipv6(const char *host)
{
    struct in6_addr ip;

    return inet_pton(AF_INET6, strrchr(host, '@') ? strrchr(host, '@') + 1 : host, &ip) == 1;
}

/* Names go into the command lines of ssh, srun and mpirun. */
static bool is_host_name(const char *name)
{
    static const char allowed[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-:@";

    return *name != '-' && !name[strspn(name, allowed)] && (!strchr(name, ':') || is_ipv6(name));
}

static int at_least_one(int slots)
{
    return slots == SLOTS_UNSTATED ? 1 : slots;
}

static void add_host(struct reader *reader, const char *name, int slots)
{
    struct job_hosts *hosts = reader->hosts;
    char whole[2 * LIMIT_NAME_BYTES + 2] = "";

    if (reader->user && !strchr(name, '@'))
        text_append(whole, sizeof whole, "%s@", reader->user);
    text_append(whole, sizeof whole, "%s", name);
    struct job_host *host = lookup_get(&hosts->by_name, whole);
    if (!is_host_name(whole)) {
        load_fail(reader->source, reader->at, "'%.80s' cannot be a host's name", whole);
    } else if (host && reader->repeats == REPEATS_REFUSED) {
        load_fail(reader->source, reader->at,
                  "the host '%.80s' is listed twice; ranks_per_host gives it more ranks", whole);
    } else if (host) {
        slots = at_least_one(host->slots) + at_least_one(slots);
        host->slots = slots < GDA_MAX_RANKS ? slots : GDA_MAX_RANKS;
        hosts->have_slots = true;
    } else if (hosts->count == LIMIT_HOSTS) {
        load_fail(reader->source, reader->at, "this passes the limit of %d hosts; check the ranges",
                  LIMIT_HOSTS);
    } else {
        hosts_add(reader->home, load_strdup(reader->home, whole), slots, hosts);
    }
}

static int read_slots(struct reader *reader, const char *text, const char *whole)
{
    uint64_t slots = 0;

    if (!text_whole_number(text, 10, GDA_MAX_RANKS, &slots))
        load_fail(reader->source, reader->at,
                  "'%.80s' needs a number of slots from 0 to %d, as in node01:8", whole,
                  GDA_MAX_RANKS);
    return (int)slots;
}

/* A name or a range, and then MPI's ":SLOTS" or Slurm's "*SLOTS". */
static void add_entry(struct reader *reader, char *entry)
{
    /* An IPv6 address has more than one colon. */
    char *mark =
        strchr(entry, strchr(entry, '*') || strchr(entry, ':') != strrchr(entry, ':') ? '*' : ':');
    int slots = mark ? read_slots(reader, mark + 1, entry) : reader->slots;
    struct hostlist names = {0};

    if (mark && reader->slots != SLOTS_UNSTATED && reader->slots != slots)
        load_fail(reader->source, reader->at, "'%.80s' is also given %d slots; keep one count",
                  entry, reader->slots);
    if (mark)
        *mark = '\0';
    if (!reader->source->failed)
        hostlist_expand(reader->source, reader->at, entry, &names);
    for (size_t i = 0; i < names.count && !reader->source->failed; i++)
        add_host(reader, names.names[i], slots == SLOTS_UNSTATED ? reader->max_slots : slots);
}

/* Up to the first of the separators that is outside brackets. */
static size_t entry_length(const char *text)
{
    size_t length = 0;

    for (bool inside = false; text[length] && (inside || !strchr(SEPARATORS, text[length]));
         length++)
        inside = text[length] == '[' || (inside && text[length] != ']');
    return length;
}

static void add_entries(struct reader *reader, const char *list)
{
    for (size_t length; *(list += strspn(list, SEPARATORS)) && !reader->source->failed;
         list += length) {
        length = entry_length(list);
        char *entry = load_copy(reader->source, list, length);
        if (entry)
            add_entry(reader, entry);
    }
}

bool hosts_add_list(struct load *load, struct position at, const char *list,
                    enum host_repeats repeats, struct job_hosts *hosts)
{
    struct reader reader = {load, load, at, repeats, hosts, SLOTS_UNSTATED, SLOTS_UNSTATED, NULL};

    if (!list[strspn(list, SEPARATORS)])
        return load_fail(load, at, "the list of hosts is empty");
    add_entries(&reader, list);
    return !load->failed;
}

static void read_attribute(struct reader *reader, const char *key, const char *value)
{
    char whole[160];

    snprintf(whole, sizeof whole, "%.60s=%.60s", key, value);
    if (gda_name_matches("slots,slot,count,cpu", key, GDA_MATCH_WHOLE))
        reader->slots = read_slots(reader, value, whole);
    else if (gda_name_matches("max_slots,max-slots,slots_max,slots-max", key, GDA_MATCH_WHOLE))
        reader->max_slots = read_slots(reader, value, whole);
    else if (gda_name_matches("user,username,user_name,user-name", key, GDA_MATCH_WHOLE))
        reader->user = value;
    else
        load_fail(reader->source, reader->at,
                  "gdactl has no use for '%s'; a line may have slots=, max_slots= and user=%s",
                  whole, strcmp(key, "port") == 0 ? ", and ssh's own configuration a port" : "");
}

/* What follows a line's hosts: KEY=VALUE, perhaps with blanks around the =, or a bare count. */
static void read_attributes(struct reader *reader, const char *text)
{
    struct load *file = reader->source;

    while (*(text += strspn(text, BLANKS)) && !file->failed) {
        const char *key = load_copy(file, text, strcspn(text, "=" BLANKS));
        if (!key)
            return;
        text += strlen(key) + strspn(text + strlen(key), BLANKS);
        if (*text == '=') {
            text += 1 + strspn(text + 1, BLANKS);
            const char *value = load_copy(file, text, strcspn(text, BLANKS));
            if (value)
                read_attribute(reader, key, value);
            text += strcspn(text, BLANKS);
        } else if (!key[strspn(key, "0123456789")] && reader->slots == SLOTS_UNSTATED) {
            reader->slots = read_slots(reader, key, key);
        } else {
            load_fail(file, reader->at,
                      "unexpected '%.80s'; give each host a line, as in 'node01 slots=8'", key);
        }
    }
}

static void read_line(struct reader *reader, char *line)
{
    char *slashes = strstr(line, "//"), *rest;

    if (slashes)
        *slashes = '\0';
    line[strcspn(line, "#")] = '\0';
    reader->at.column = 1 + (uint32_t)strspn(line, BLANKS);
    /* The hosts end at the first blank that has no comma beside it. */
    for (rest = line; *(rest += strspn(rest, SEPARATORS));) {
        rest += entry_length(rest);
        if (rest[strspn(rest, BLANKS)] != ',')
            break;
    }
    reader->slots = reader->max_slots = SLOTS_UNSTATED;
    reader->user = NULL;
    read_attributes(reader, rest);
    *rest = '\0';
    add_entries(reader, line);
}

/* Text from a web page or a word processor has these in place of spaces. */
static void replace_no_break_spaces(char *text)
{
    while ((text = strstr(text, "\u00a0")))
        memset(text, ' ', strlen("\u00a0"));
}

bool hosts_add_file(struct load *load, struct position at, const char *path,
                    struct job_hosts *hosts)
{
    struct load file = {0};
    struct reader reader = {&file, load, .repeats = REPEATS_ADD_SLOTS, .hosts = hosts};

    if (load_file(&file, path))
        replace_no_break_spaces(file.text);
    for (char *rest = file.text; rest && !file.failed;) {
        reader.at.line++;
        read_line(&reader, strsep(&rest, "\n"));
    }
    if (!hosts->count)
        load_fail(&file, FILE_START, "the file names no host");
    if (file.failed)
        load_fail(load, at, "%s", file.error);
    load_free(&file);
    return !load->failed;
}
