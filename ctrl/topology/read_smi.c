/* The matrix of `nvidia-smi topo -m`, as it is redirected to a file or pasted from a terminal, an
 * issue or a chat. It names no bus ids and no switches, only the path between each pair. */
#include <string.h>

#include "ctrl/files/text.h"
#include "ctrl/topology/cpus.h"
#include "ctrl/topology/read.h"

enum {
    MAX_WORD = 1024,
    MAX_GAP = 3, /* lines from the header to the first row */
    MAX_COLUMNS = TOPO_MAX_GPUS + TOPO_MAX_NICS
};

struct scanner {
    const char *line;
    const char *next;  /* never passes the end of the line */
    const char *start; /* of the last word */
    char word[MAX_WORD];
};

struct smi_reader {
    struct topo *topo;
    struct topo_host *host;
    struct scanner scanner;
    struct column {
        struct topo_node *node;
        const char *row; /* what follows a GPU's label, once its row is found */
    } *columns;
    int column_count;
    struct column *gpus[MAX_COLUMNS + 1], *nics[MAX_COLUMNS + 1]; /* by the n of GPUn and NICn */
    bool has_cpus, has_numa;
};

/* The bytes of one piece of spacing or decoration: blanks, a table's or a quotation's marks, and
 * the underlining, whose ESC a paste may have dropped, replaced or spelt out. */
static size_t separator_length(const char *text)
{
    static const char *const pieces[] = {"\xc2\xa0", "\xef\xbf\xbd", "\xe2\x90\x9b", "^[", "\\x1b"};

    if (*text && strchr(" \t|>`\x1b", *text))
        return 1;
    if (*text == '[' && text[1 + strspn(text + 1, "0123456789;")] == 'm')
        return 2 + strspn(text + 1, "0123456789;");
    for (size_t i = 0; i < sizeof(pieces) / sizeof(*pieces); i++)
        if (*text == *pieces[i] && text_starts(text, pieces[i]))
            return strlen(pieces[i]);
    return 0;
}

/* False, with an empty word, at the end of the line. */
static bool scan(struct scanner *scanner)
{
    size_t length = 0;

    for (size_t skip; (skip = separator_length(scanner->next)) > 0;)
        scanner->next += skip;
    scanner->start = scanner->next;
    for (; *scanner->next && *scanner->next != '\n' && !separator_length(scanner->next);
         scanner->next++)
        if (length < MAX_WORD - 1)
            scanner->word[length++] = *scanner->next;
    scanner->word[length] = '\0';
    return length > 0;
}

/* The n of "GPUn" or "NICn", followed by the suffix; otherwise -1. */
static int numbered(const char *word, const char *prefix, const char *suffix)
{
    const char *text = text_starts(word, prefix) ? word + strlen(prefix) : "";
    uint64_t number = 0;

    return text_number(&text, 10, MAX_COLUMNS, &number) && strcmp(text, suffix) == 0 ? (int)number
                                                                                     : -1;
}

/* Scans up to the line's next label, "GPU0" or "NIC0:", past whatever pdsh or a log put first. */
static bool scan_label(struct scanner *scanner)
{
    while (scan(scanner))
        if (numbered(scanner->word, "GPU", "") >= 0 || numbered(scanner->word, "NIC", ":") >= 0)
            return true;
    return false;
}

/* Moves to the next line and scans its first label, if any. False at the end of the text. */
static bool scan_line(struct scanner *scanner)
{
    scanner->next = strchrnul(scanner->next, '\n');
    if (!*scanner->next)
        return false;
    scanner->line = ++scanner->next;
    scan_label(scanner);
    return true;
}

/* How sure it is that a line is the header. */
enum header_kind {
    NO_HEADER,
    BARE_HEADER,    /* it starts with two GPUs, though no row follows */
    MATRIX_HEADER,  /* of any matrix, which may be that of `topo -p2p` */
    AFFINITY_HEADER /* of a matrix with affinity columns */
};

/* The scanner is at a line's first label. One in a YAML comment or string counts for nothing. */
static enum header_kind classify_line(const struct scanner *scanner)
{
    const char *line = scanner->line, *end = strchrnul(scanner->next, '\n');
    struct scanner ahead;

    if (numbered(scanner->word, "GPU", "") < 0 || line[strspn(line, " \t")] == '#' ||
        memchr(line, '"', (size_t)(scanner->start - line)))
        return NO_HEADER;
    ahead.next = scanner->next;
    for (int left = MAX_GAP; left > 0 && scan_line(&ahead) && !*ahead.word; left--)
        continue;
    if (ahead.next > end && strcmp(ahead.word, scanner->word) == 0 && scan(&ahead) &&
        strcmp(ahead.word, "X") == 0)
        return memmem(line, (size_t)(end - line), "Affinity", strlen("Affinity")) ? AFFINITY_HEADER
                                                                                  : MATRIX_HEADER;
    ahead.next = line;
    bool first = scan(&ahead) && ahead.start == scanner->start;
    return first && scan(&ahead) && numbered(ahead.word, "GPU", "") >= 0 ? BARE_HEADER : NO_HEADER;
}

/* Leaves the scanner at the first of the likeliest lines. */
static bool find_header(struct scanner *found, const char *text)
{
    struct scanner scanner;
    enum header_kind best = NO_HEADER;

    for (const char *at = strstr(text, "GPU"); at; at = strstr(strchrnul(at, '\n'), "GPU")) {
        const char *before = memrchr(text, '\n', (size_t)(at - text));
        scanner.line = scanner.next = before ? before + 1 : text;
        enum header_kind header = scan_label(&scanner) ? classify_line(&scanner) : NO_HEADER;
        if (header > best) {
            best = header;
            *found = scanner;
        }
    }
    return best != NO_HEADER;
}

bool topo_is_smi(const char *text)
{
    return find_header(&(struct scanner){0}, text);
}

static struct position here(const struct smi_reader *reader)
{
    const struct load *load = &reader->topo->load;

    return load_position(load, (size_t)(reader->scanner.start - load->text));
}

static bool read_header(struct smi_reader *reader)
{
    struct scanner *scanner = &reader->scanner;
    struct position at = here(reader);

    for (; *scanner->word; scan(scanner)) {
        const char *word = scanner->word;
        if (strcmp(word, "CPU") == 0 || strcmp(word, "NUMA") == 0 || strcmp(word, "GPU") == 0)
            break;
        int index = numbered(word, "GPU", "");
        if (reader->column_count == MAX_COLUMNS)
            return load_fail(&reader->topo->load, at, "this passes the limit of %d columns",
                             MAX_COLUMNS);
        struct topo_node *node =
            topo_add_node(reader->topo, reader->host, NULL, index < 0 ? TOPO_NIC : TOPO_GPU, at);
        if (!node || (index < 0 && !topo_port(reader->topo, node, word, 1)))
            return false;
        node->index = index;
        node->rdma = index < 0;
        struct column *column = &reader->columns[reader->column_count++];
        column->node = node;
        if (index >= 0)
            reader->gpus[index] = column;
        else if (numbered(word, "NIC", "") >= 0)
            reader->nics[numbered(word, "NIC", "")] = column;
    }
    /* "CPU Affinity", "NUMA Affinity" and "GPU NUMA ID", of which the last is not needed. */
    for (; *scanner->word && strcmp(scanner->word, "GPU") != 0; scan(scanner)) {
        reader->has_cpus = reader->has_cpus || strcmp(scanner->word, "CPU") == 0;
        reader->has_numa = reader->has_numa || strcmp(scanner->word, "NUMA") == 0;
    }
    return true;
}

/* A line such as "NIC0: mlx5_2" renames a column. */
static void read_legend(struct smi_reader *reader)
{
    struct scanner *scanner = &reader->scanner;
    int number = numbered(scanner->word, "NIC", ":");
    const struct column *column = number < 0 ? NULL : reader->nics[number];

    if (!column || !scan(scanner))
        return;
    reader->nics[number] = NULL;
    column->node->port_count = 0;
    topo_port(reader->topo, column->node, scanner->word, 1);
}

/* Finds each GPU's row, and the legend. Other matrices, as of `topo -p2p`, may follow. */
static void find_rows(struct smi_reader *reader)
{
    struct scanner *scanner = &reader->scanner;
    bool ours = true;

    while (!reader->topo->load.failed && scan_line(scanner)) {
        int index = numbered(scanner->word, "GPU", "");
        enum header_kind header = classify_line(scanner);
        if (header == AFFINITY_HEADER)
            load_fail(&reader->topo->load, here(reader),
                      "a second matrix starts here; put each host in a file of its own");
        ours = ours && header == NO_HEADER;
        for (; numbered(scanner->word, "NIC", ":") >= 0; scan_label(scanner))
            read_legend(reader);
        if (ours && index >= 0 && reader->gpus[index] && !reader->gpus[index]->row)
            reader->gpus[index]->row = scanner->next;
    }
}

static enum topo_path path_named(const char *word)
{
    for (enum topo_path path = TOPO_PIX; path <= TOPO_SYS; path++)
        if (strcmp(word, topo_path_names[path]) == 0)
            return path;
    return strcmp(word, "SOC") == 0 ? TOPO_SYS : TOPO_PATH_UNKNOWN; /* as old drivers call it */
}

static void read_affinity(struct smi_reader *reader, struct topo_node *gpu)
{
    struct scanner *scanner = &reader->scanner;
    uint64_t numa = 0;

    /* After an empty cell, a lone number is a NUMA node and not a CPU. */
    bool empty = text_starts(scanner->next + strspn(scanner->next, " "), "\t\t");
    if (reader->has_cpus && scan(scanner) && empty && !strpbrk(scanner->word, "-,"))
        return;
    hwloc_bitmap_t cpus = reader->has_cpus ? topo_cpus_from_list(scanner->word) : NULL;
    gpu->cpus = topo_cpus_to_list(&reader->topo->load, cpus);
    hwloc_bitmap_free(cpus);
    if (!gpu->cpus && reader->has_cpus && *scanner->word && strcmp(scanner->word, "N/A") != 0)
        load_fail(&reader->topo->load, here(reader),
                  "expected a list of CPUs such as 0-31, not '%.80s'; the row may have more cells "
                  "than the header",
                  scanner->word);
    const char *text = reader->has_numa && scan(scanner) ? scanner->word : "";
    if (text_whole_number(text, 10, TOPO_MAX_CPUS, &numa))
        gpu->numa = (int)numa;
}

static bool read_row(struct smi_reader *reader, const struct column *own)
{
    struct scanner *scanner = &reader->scanner;
    struct load *load = &reader->topo->load;
    char label[TOPO_ID_SIZE];

    if (!own->row)
        return load_fail(load, own->node->at, "the row of GPU%d is missing; paste the whole matrix",
                         own->node->index);
    scanner->next = own->row;
    for (int i = 0; i < reader->column_count; i++) {
        const struct topo_node *node = reader->columns[i].node;
        if (!scan(scanner))
            return load_fail(load, here(reader),
                             "this row ends before the column of %s; paste it without wrapping",
                             topo_label(node, label));
        enum topo_path path = path_named(scanner->word);
        bool nvlink = text_starts(scanner->word, "NV") || strcmp(scanner->word, "C2C") == 0;
        if (node == own->node ? strcmp(scanner->word, "X") != 0
                              : !path && !(nvlink && node->kind == TOPO_GPU))
            return load_fail(load, here(reader), "expected %s in the column of %s, not '%.80s'",
                             node == own->node ? "X" : "PIX, PXB, PHB, NODE or SYS",
                             topo_label(node, label), scanner->word);
        if (node->kind == TOPO_NIC)
            topo_set_path(reader->topo, reader->host, own->node, node, path);
    }
    read_affinity(reader, own->node);
    return !load->failed;
}

bool topo_read_smi(struct topo *topo)
{
    struct smi_reader reader = {.topo = topo, .host = topo_add_host(topo)};

    topo->format = "nvidia-smi topo -m";
    reader.columns = load_alloc(&topo->load, MAX_COLUMNS * sizeof(*reader.columns));
    if (!reader.host || !reader.columns ||
        !topo_name_host(topo, FILE_START, TOPO_ANY_HOST, TOPO_ONE_NAME))
        return false;
    if (!find_header(&reader.scanner, topo->load.text))
        return load_fail(&topo->load, FILE_START, "there is no header, as in GPU0 GPU1 NIC0");
    if (read_header(&reader))
        find_rows(&reader);
    if (!topo_finish(topo, reader.host))
        return false;
    for (int i = 0; i < reader.host->nic_count; i++)
        if (numbered(topo_nic_name(reader.host->nics[i]), "NIC", "") >= 0)
            reader.host->no_legend = true;
    for (int i = 0; i < reader.column_count; i++)
        if (reader.columns[i].node->kind == TOPO_GPU && !read_row(&reader, &reader.columns[i]))
            return false;
    return true;
}
