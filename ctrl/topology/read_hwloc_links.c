/* The NVLinkBandwidth and XGMIBandwidth matrices of hwloc's XML, which it writes from 2.5 on. */
#include <string.h>
#include <sys/param.h>

#include "ctrl/files/text.h"
#include "ctrl/topology/xml.h"

enum {
    MAX_OBJECTS = 2 * TOPO_MAX_GPUS,
    NVLINK_1_MBS = 20000,
    NVLINK_MBS = 25000,
};

/* A matrix, parsed. */
struct bandwidths {
    size_t count;
    struct topo_node *nodes[MAX_OBJECTS]; /* NULL for what is no PCI device, such as a CPU */
    int *values;                          /* MB/s, row by row */
};

static bool writes_matrices(const char *version)
{
    uint64_t major = 0, minor = 0;

    return version && text_number(&version, 10, 99, &major) && *version++ == '.' &&
           text_number(&version, 10, 99, &minor) && major * 100 + minor >= 205;
}

static void note_object(struct xml_element *element, const char *name)
{
    struct load *load = &element->topo->load;
    struct topo_node *node = element->node;
    const char *index = load_strdup(load, xml_attribute(element, "gp_index"));
    void **slot = index ? load_slot(load, &element->links->objects, index) : NULL;
    bool nvml = text_starts(name, "nvml");

    if (slot)
        *slot = node;
    if (node->kind == TOPO_GPU && (nvml || text_starts(name, "rsmi")) &&
        (element->version >= 3 || element->links->always_listed))
        topo_know_links(element->topo, node, nvml ? TOPO_NVLINK : TOPO_XGMI);
}

void hwloc_xml_note_links(struct xml_element *element)
{
    static const char *const names[] = {"NVLinkBandwidth", "XGMIBandwidth"};
    const char *name = xml_attribute(element, "name") ? xml_attribute(element, "name") : "";
    struct hwloc_matrix *matrix = element->matrix;

    if (strcmp(element->name, "object") == 0 && element->node)
        note_object(element, name);
    else if (strcmp(name, "hwlocVersion") == 0)
        element->links->always_listed = writes_matrices(xml_attribute(element, "value"));
    else if (matrix && strcmp(element->name, "indexes") == 0)
        element->text = &matrix->indexes;
    else if (matrix && strcmp(element->name, "u64values") == 0)
        element->text = &matrix->values;
    for (enum topo_link_type type = TOPO_NVLINK; type <= TOPO_XGMI; type++) {
        if (text_starts(element->name, "distances2") && strcmp(name, names[type]) == 0) {
            element->matrix = &element->links->matrices[type];
            *element->matrix = (struct hwloc_matrix){.at = element->at};
        }
    }
}

/* Makes a string of the text, which ends in a space if there is any. */
static char *as_string(struct xml_text *text)
{
    if (text->size)
        text->chars[text->size - 1] = '\0';
    return text->chars;
}

static char *next_word(char **rest)
{
    return *rest ? strtok_r(NULL, " \t\n", rest) : NULL;
}

/* An index is "802", or "OSDev:802" where the objects are of several types. */
static bool parse(struct load *load, const struct lookup *objects, struct hwloc_matrix *matrix,
                  struct bandwidths *out)
{
    char *indexes = as_string(&matrix->indexes), *values = as_string(&matrix->values);

    for (const char *word; (word = next_word(&indexes));) {
        if (out->count == MAX_OBJECTS)
            return load_fail(load, matrix->at, "this passes the limit of %d objects in a matrix",
                             MAX_OBJECTS);
        const char *colon = strchr(word, ':');
        out->nodes[out->count++] = lookup_get(objects, colon ? colon + 1 : word);
    }
    out->values = load_alloc(load, (out->count * out->count + 1) * sizeof(int));
    for (size_t i = 0; out->values && i < out->count * out->count; i++) {
        const char *word = next_word(&values);
        uint64_t value = 0;
        if (!word || !text_whole_number(word, 10, UINT64_MAX, &value))
            return load_fail(load, matrix->at,
                             "this matrix needs %zu numbers; check that the file is whole",
                             out->count * out->count);
        out->values[i] = (int)MIN(value, 100000000);
    }
    return out->values;
}

static bool is_gpu(const struct topo_node *node)
{
    return node && node->kind == TOPO_GPU;
}

/* By the PCI ids of Pascal, Volta, Ampere, and what came later. */
static int most_nvlinks(const struct topo_node *gpu)
{
    return gpu->device < 0x1d00 ? 4 : gpu->device < 0x2000 ? 6 : gpu->device < 0x2300 ? 12 : 18;
}

/* What one NVLink adds to the matrix. Some versions of hwloc count both of its directions, and some
 * count it from both ends, which shows as more links than a GPU can have. */
static int nvlink_bandwidth(const struct bandwidths *matrix)
{
    int64_t unit = 1;

    for (size_t i = 0; i < matrix->count; i++) {
        const struct topo_node *gpu = matrix->nodes[i];
        int64_t total = 0;
        if (!is_gpu(gpu))
            continue;
        for (size_t j = 0; j < matrix->count; j++)
            total += i == j ? 0 : matrix->values[i * matrix->count + j];
        unit = MAX(unit, most_nvlinks(gpu) == 4 ? NVLINK_1_MBS : NVLINK_MBS);
        while (total > unit * most_nvlinks(gpu) && unit < 4 * (int64_t)NVLINK_1_MBS)
            unit *= 2;
    }
    return (int)unit;
}

/* hwloc may give every xGMI pair the same bandwidth, so that tells nothing of their number. */
static void add_matrix(struct topo *topo, const struct bandwidths *matrix, enum topo_link_type type)
{
    int unit = nvlink_bandwidth(matrix);

    for (size_t i = 0; i < matrix->count; i++) {
        struct topo_node *gpu = matrix->nodes[i];
        if (!is_gpu(gpu) || !topo_know_links(topo, gpu, type))
            continue;
        for (size_t j = 0; j < matrix->count; j++) {
            const struct topo_node *end = matrix->nodes[j];
            int bandwidth = matrix->values[i * matrix->count + j];
            int count = type == TOPO_XGMI ? TOPO_UNCOUNTED : (bandwidth + unit - 1) / unit;
            if (end == gpu || !bandwidth)
                continue;
            if (end && !is_gpu(end) && type == TOPO_NVLINK)
                topo_count_links(&gpu->links->switches, count);
            else
                topo_add_links(topo, topo->hosts[0], gpu, end, count);
        }
    }
}

void hwloc_xml_add_links(struct topo *topo, struct xml_links *links)
{
    for (enum topo_link_type type = TOPO_NVLINK; type <= TOPO_XGMI; type++) {
        struct bandwidths matrix = {0};
        if (parse(&topo->load, &links->objects, &links->matrices[type], &matrix))
            add_matrix(topo, &matrix, type);
    }
}
