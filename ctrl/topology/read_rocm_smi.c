/* The output of `rocm-smi --showtopo`, or of the options that print one of its parts, as it is
 * saved or pasted. It gives xGMI links and NUMA nodes, and bus ids with --showbus. It has no NIC.
 */
#include <string.h>

#include "ctrl/files/text.h"
#include "ctrl/topology/cpus.h"
#include "ctrl/topology/gpu_links.h"
#include "ctrl/topology/paste.h"
#include "ctrl/topology/read.h"

/* A table with a row and a column for each GPU. */
struct gpu_table {
    const char *header;              /* from its first label on */
    const char *rows[TOPO_MAX_GPUS]; /* by the n of GPUn: what follows the label */
};

struct rocm_reader {
    struct topo *topo;
    struct topo_host *host;
    struct scanner scanner;
    struct topo_node *gpus[TOPO_MAX_GPUS]; /* by the n of GPUn */
    struct gpu_table types, weights;
    const char *header; /* of the table being passed */
    bool under_weights; /* the last title was theirs */
};

static const char *find_in_line(const char *line, const char *text)
{
    return memmem(line, strcspn(line, "\n"), text, strlen(text));
}

/* Scans past the line's first "GPUn" or "GPU[n]", and returns the n, or -1. */
static int scan_gpu(struct scanner *scanner)
{
    while (scan_heading(scanner)) {
        int index = numbered(scanner->word, "GPU", "");
        index = index < 0 ? numbered(scanner->word, "GPU[", "]") : index;
        index = index < 0 ? numbered(scanner->word, "GPU[", "]:") : index;
        if (index >= 0)
            return index;
    }
    return -1;
}

/* Whether the rest of the line is a row of link types. */
static bool has_types(const char *cells)
{
    struct scanner scanner = {.next = cells};
    bool typed = false;

    while (scan_cell(&scanner)) {
        bool type = strcmp(scanner.word, "XGMI") == 0 || strcmp(scanner.word, "PCIE") == 0;
        if (!type && strcmp(scanner.word, "0") != 0 && strcmp(scanner.word, "N/A") != 0)
            return false;
        typed = typed || type;
    }
    return typed;
}

static const char *next_line(const char *line)
{
    line = strchrnul(line, '\n');
    return *line ? line + 1 : NULL;
}

bool topo_is_rocm_smi(const char *text)
{
    static const char *const marks[] = {"between two GPUs =", "(Topology) Numa"};
    struct scanner scanner;

    for (const char *line = text; line; line = next_line(line)) {
        for (size_t i = 0; i < sizeof(marks) / sizeof(*marks); i++) {
            const char *mark = find_in_line(line, marks[i]);
            if (mark && !paste_is_yaml(line, mark))
                return true;
        }
        scanner.next = line;
        if ((find_in_line(line, "XGMI") || find_in_line(line, "PCIE")) && scan_gpu(&scanner) >= 0 &&
            !paste_is_yaml(line, scanner.start) && has_types(scanner.next))
            return true;
    }
    return false;
}

static struct position position_of(const struct rocm_reader *reader, const char *at)
{
    return load_position(&reader->topo->load, (size_t)(at - reader->topo->load.text));
}

/* The GPU with this number, made if need be. */
static struct topo_node *gpu_numbered(struct rocm_reader *reader, int index, const char *at)
{
    if (index >= TOPO_MAX_GPUS) {
        load_fail(&reader->topo->load, position_of(reader, at),
                  "this passes the limit of %d GPUs in a host", TOPO_MAX_GPUS);
        return NULL;
    }
    if (!reader->gpus[index])
        reader->gpus[index] =
            topo_add_node(reader->topo, reader->host, NULL, TOPO_GPU, position_of(reader, at));
    if (reader->gpus[index])
        reader->gpus[index]->index = index;
    return reader->gpus[index];
}

/* "GPU[0] : (Topology) Numa Node: 1" or "GPU[0] : PCI Bus: 0000:C1:00.0" */
static void read_fact(struct rocm_reader *reader, int index)
{
    struct scanner *scanner = &reader->scanner;
    const char *numa = find_in_line(scanner->next, "Node:");
    const char *bus = find_in_line(scanner->next, "Bus:");
    struct topo_node *gpu = numa || bus ? gpu_numbered(reader, index, scanner->start) : NULL;
    uint64_t number = 0;

    if (!gpu)
        return;
    scanner->next = strchr(numa ? numa : bus, ':') + 1;
    scan(scanner);
    if (!numa)
        gpu->bus = topo_bus_parse(scanner->word);
    else if (text_whole_number(scanner->word, 10, TOPO_MAX_CPUS, &number))
        gpu->numa = (int)number;
}

static void note_row(struct rocm_reader *reader, struct gpu_table *table, int index,
                     const char *label, const char *cells)
{
    struct load *load = &reader->topo->load;

    if (!reader->header)
        load_fail(load, position_of(reader, label), "there is no header, as in GPU0 GPU1, above");
    if (!gpu_numbered(reader, index, label))
        return;
    if (table->rows[index])
        load_fail(load, position_of(reader, label),
                  "a second table of this kind starts here; put each host in a file of its own");
    table->header = reader->header;
    table->rows[index] = cells;
}

static void read_line(struct rocm_reader *reader, const char *line)
{
    struct scanner *scanner = &reader->scanner;
    uint64_t number = 0;

    if (find_in_line(line, "two GPUs") || find_in_line(line, "=="))
        reader->under_weights = find_in_line(line, "Weight");
    scanner->next = line;
    int index = scan_gpu(scanner);
    const char *label = scanner->start, *cells = scanner->next;
    if (index < 0)
        return;
    if (strchr(scanner->word, '['))
        read_fact(reader, index);
    else if (has_types(cells))
        note_row(reader, &reader->types, index, label, cells);
    else if (!scan_heading(scanner) || numbered(scanner->word, "GPU", "") >= 0)
        reader->header = label;
    else if (!text_whole_number(scanner->word, 10, UINT32_MAX, &number) || !reader->header)
        return;
    else if (reader->under_weights)
        note_row(reader, &reader->weights, index, label, cells);
    else
        gpu_numbered(reader, index, label);
}

/* Adds the GPUs of the table's header, each of which needs a row. */
static void check_rows(struct rocm_reader *reader, const struct gpu_table *table)
{
    struct scanner header = {.next = table->header ? table->header : ""};

    for (int index; (index = scan_gpu(&header)) >= 0 && gpu_numbered(reader, index, header.start);)
        if (!table->rows[index]) {
            load_fail(&reader->topo->load, position_of(reader, header.start),
                      "the row of GPU%d is missing; paste the whole table", index);
            return;
        }
}

/* The type is XGMI also where the way leads through other GPUs, which only the weight shows. */
static void read_links(struct rocm_reader *reader, struct topo_node *gpu)
{
    const char *weights_row = reader->weights.rows[gpu->index];
    struct scanner header = {.next = reader->types.header};
    struct scanner types = {.next = reader->types.rows[gpu->index]};
    struct scanner weights = {.next = weights_row ? weights_row : ""};
    struct load *load = &reader->topo->load;

    if (!types.next || !topo_know_links(reader->topo, gpu, TOPO_XGMI))
        return;
    gpu->links->switches = gpu->links->others = TOPO_UNCOUNTED;
    for (int index; !load->failed && (index = scan_gpu(&header)) >= 0;) {
        uint64_t weight = 0;
        if (scan(&weights))
            text_whole_number(weights.word, 10, UINT32_MAX, &weight);
        if (!scan_cell(&types))
            load_fail(load, position_of(reader, types.start),
                      "this row ends before the column of GPU%d; paste it without wrapping", index);
        else if (strcmp(types.word, "XGMI") == 0 && topo_xgmi_is_direct(weight))
            topo_add_links(reader->topo, reader->host, gpu, reader->gpus[index], TOPO_UNCOUNTED);
    }
    if (scan_cell(&types))
        load_fail(load, position_of(reader, types.start),
                  "this row has more cells than the header; paste it without wrapping");
}

bool topo_read_rocm_smi(struct topo *topo)
{
    struct rocm_reader reader = {.topo = topo, .host = topo_add_host(topo)};

    topo->format = "rocm-smi --showtopo";
    if (!reader.host || !topo_name_host(topo, FILE_START, TOPO_ANY_HOST, TOPO_ONE_NAME))
        return false;
    for (const char *line = topo->load.text; line && !topo->load.failed; line = next_line(line))
        read_line(&reader, line);
    check_rows(&reader, &reader.types);
    check_rows(&reader, &reader.weights);
    if (reader.host->node_count == 0)
        load_fail(&topo->load, FILE_START,
                  "this output of rocm-smi lists no GPU; paste all of rocm-smi --showtopo");
    if (!topo_finish(topo, reader.host))
        return false;
    if (!reader.types.header && reader.host->gpu_count > 1)
        reader.host->warning = "the table of link types is missing, so xGMI links are unknown";
    for (int i = 0; i < reader.host->gpu_count; i++)
        read_links(&reader, reader.host->gpus[i]);
    return !topo->load.failed;
}
