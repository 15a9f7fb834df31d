/* The matrix of `nvidia-smi topo -m`, as it is redirected to a file or pasted from a terminal, an
 * issue or a chat. It names no bus ids and no switches, only the path between each pair. */
#include <string.h>

#include "ctrl/files/text.h"
#include "ctrl/topology/cpus.h"
#include "ctrl/topology/gpu_links.h"
#include "ctrl/topology/paste.h"
#include "ctrl/topology/read.h"

enum {
    MAX_GAP = 3, /* lines from the header to the first row */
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
    bool has_cpus, has_numa, has_gpu_numa;
};

/* Scans up to the line's next label, "GPU0" or "NIC0:", past whatever pdsh or a log put first. */
static bool scan_label(struct scanner *scanner)
{
    while (scan_heading(scanner))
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

    if (numbered(scanner->word, "GPU", "") < 0 || paste_is_yaml(line, scanner->start))
        return NO_HEADER;
    ahead.next = scanner->next;
    for (int left = MAX_GAP; left > 0 && scan_line(&ahead) && !*ahead.word; left--)
        continue;
    if (ahead.next > end && strcmp(ahead.word, scanner->word) == 0 && scan_cell(&ahead) &&
        strcmp(ahead.word, "X") == 0)
        return memmem(line, (size_t)(end - line), "Affinity", strlen("Affinity")) ? AFFINITY_HEADER
                                                                                  : MATRIX_HEADER;
    ahead.next = line;
    bool first = scan_heading(&ahead) && ahead.start == scanner->start;
    return first && scan_heading(&ahead) && numbered(ahead.word, "GPU", "") >= 0 ? BARE_HEADER
                                                                                 : NO_HEADER;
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

    for (; *scanner->word; scan_heading(scanner)) {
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
    for (; *scanner->word && !reader->has_gpu_numa; scan(scanner)) {
        reader->has_cpus = reader->has_cpus || strstr(scanner->word, "CPU");
        reader->has_numa = reader->has_numa || strstr(scanner->word, "NUMA");
        reader->has_gpu_numa = strstr(scanner->word, "GPU");
    }
    return true;
}

/* A line such as "NIC0: mlx5_2" renames a column. */
static void read_legend(struct smi_reader *reader)
{
    struct scanner *scanner = &reader->scanner;
    int number = numbered(scanner->word, "NIC", ":");
    const struct column *column = number < 0 ? NULL : reader->nics[number];

    if (!column || !scan_heading(scanner))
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

/* Whether the list could be a NUMA node's: equal runs at equal steps, or one even, aligned run. */
static bool is_regular(const char *list)
{
    uint64_t first = 0, last = 0, previous = 0, length = 0, step = 0;
    int runs = 0;

    for (; text_range(&list, TOPO_MAX_CPUS, &first, &last) && first <= last; list += *list == ',') {
        if ((runs > 0 && last - first + 1 != length) || (runs > 1 && first - previous != step))
            return false;
        length = last - first + 1;
        step = first - previous;
        previous = first;
        if (++runs == 1 && !*list)
            return length % 2 == 0 && first % length == 0;
        if (!*list)
            return true;
    }
    return false;
}

/* The row is a cell short: its NUMA node is either empty, or the last digit of the scanner's word.
 * False where both readings make sense, or neither does. */
static bool part_cpus_from_numa(struct smi_reader *reader)
{
    const char *whole = reader->scanner.word;
    size_t length = strlen(whole) - 1;
    bool on_node_0 = whole[length] == '0';
    bool glued = is_regular(strndupa(whole, length)) && (*whole == '0') == on_node_0;

    if (glued == is_regular(whole)) {
        reader->host->warning = "a row lacks a cell, and its CPUs may have run into its NUMA node, "
                                "so both are left unknown; redirect nvidia-smi's output to a file";
        return false;
    }
    if (glued)
        scan_cut(&reader->scanner, length);
    return true;
}

/* Whether the row, after the scanner's word, has fewer cells than the header. */
static bool lacks_a_cell(const struct smi_reader *reader)
{
    struct scanner ahead = {.next = reader->scanner.next};

    if (!scan_cell(&ahead))
        return reader->has_numa;
    return reader->has_gpu_numa && strcmp(ahead.word, "N/A") == 0 && !scan_cell(&ahead);
}

static void read_affinity(struct smi_reader *reader, struct topo_node *gpu)
{
    struct scanner *scanner = &reader->scanner;
    uint64_t numa = 0;

    /* After an empty cell, a lone number is a NUMA node and not a CPU. */
    bool empty = text_starts(scanner->next + strspn(scanner->next, " "), "\t\t");
    if (!scan_cell(scanner) || (empty && !strpbrk(scanner->word, "-,")))
        return;
    if (!scanner->word[strspn(scanner->word, "0123456789,-")] && lacks_a_cell(reader) &&
        !part_cpus_from_numa(reader))
        return;
    hwloc_bitmap_t cpus = topo_cpus_from_list(scanner->word);
    gpu->cpus = topo_cpus_to_list(&reader->topo->load, cpus);
    hwloc_bitmap_free(cpus);
    if (!gpu->cpus && strcmp(scanner->word, "N/A") != 0)
        load_fail(&reader->topo->load, here(reader),
                  "expected a list of CPUs such as 0-31, not '%.80s'; the row may have more cells "
                  "than the header",
                  scanner->word);
    const char *text = reader->has_numa && scan_cell(scanner) ? scanner->word : "";
    if (text_whole_number(text, 10, TOPO_MAX_CPUS, &numa))
        gpu->numa = (int)numa;
}

/* The scanner is at NV and a number. In the last column that may have run into the CPUs' list, as
 * in NV180-47, and then the peer's row, which has been read, tells where it ends. */
static void read_nvlinks(struct smi_reader *reader, const struct topo_node *gpu,
                         const struct topo_node *peer)
{
    struct scanner *scanner = &reader->scanner;
    char mirrored[16];

    snprintf(mirrored, sizeof(mirrored), "NV%d", topo_direct_links(peer, gpu));
    if (*scanner->next && strchr("-,", *scanner->next) && text_starts(scanner->word, mirrored))
        scan_cut(scanner, strlen(mirrored));
    int count = numbered(scanner->word, "NV", "");
    topo_add_links(reader->topo, reader->host, gpu, peer, count < 0 ? TOPO_UNCOUNTED : count);
}

static bool read_cell(struct smi_reader *reader, struct topo_node *gpu,
                      const struct topo_node *node)
{
    struct scanner *scanner = &reader->scanner;
    struct load *load = &reader->topo->load;
    char label[TOPO_ID_SIZE];

    if (!scan_cell(scanner))
        return load_fail(load, here(reader),
                         "this row ends before the column of %s; paste it without wrapping",
                         topo_label(node, label));
    enum topo_path path = path_named(scanner->word);
    bool nvlink = text_starts(scanner->word, "NV");
    bool linked = node->kind == TOPO_GPU && (nvlink || strcmp(scanner->word, "C2C") == 0);
    if (node == gpu ? strcmp(scanner->word, "X") != 0 : !path && !linked)
        return load_fail(load, here(reader), "expected %s in the column of %s, not '%.80s'",
                         node == gpu ? "X" : "PIX, PXB, PHB, NODE or SYS", topo_label(node, label),
                         scanner->word);
    if (node->kind == TOPO_NIC)
        topo_set_path(reader->topo, reader->host, gpu, node, path);
    else if (nvlink)
        read_nvlinks(reader, gpu, node);
    return true;
}

static bool read_row(struct smi_reader *reader, const struct column *own)
{
    struct scanner *scanner = &reader->scanner;
    struct load *load = &reader->topo->load;
    struct topo_node *gpu = own->node;

    if (topo_know_links(reader->topo, gpu, TOPO_NVLINK))
        gpu->links->switches = gpu->links->others = TOPO_UNCOUNTED;
    scanner->next = own->row;
    for (int i = 0; i < reader->column_count; i++)
        if (!read_cell(reader, gpu, reader->columns[i].node))
            return false;
    if (reader->has_cpus)
        read_affinity(reader, gpu);
    else if (scan_cell(scanner) && path_named(scanner->word))
        load_fail(load, here(reader),
                  "this row has more cells than the header; paste it without wrapping");
    return !load->failed;
}

/* `topo -mp` leaves NVLinks out, and out of its legend. One GPU has no pair to show any in. */
static bool hides_links(const struct topo_host *host, const char *text)
{
    return !topo_has_links(host) &&
           (host->gpu_count < 2 || strstr(text, "topo -mp") ||
            (strstr(text, "at most a single PCIe") && !strstr(text, "NV#")));
}

/* The last GPU's row comes first, for read_nvlinks. */
static bool read_rows(struct smi_reader *reader)
{
    const struct topo_host *host = reader->host;

    for (int i = 0; i < reader->column_count; i++) {
        const struct topo_node *node = reader->columns[i].node;
        if (node->kind == TOPO_GPU && !reader->columns[i].row)
            return load_fail(&reader->topo->load, node->at,
                             "the row of GPU%d is missing; paste the whole matrix", node->index);
    }
    for (int i = 0; i < host->gpu_count; i++) {
        const struct topo_node *gpu = host->gpus[(i ? i : host->gpu_count) - 1];
        if (!read_row(reader, reader->gpus[gpu->index]))
            return false;
    }
    if (hides_links(host, reader->topo->load.text))
        for (int i = 0; i < host->gpu_count; i++)
            host->gpus[i]->links = NULL;
    return true;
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
    return read_rows(&reader);
}
