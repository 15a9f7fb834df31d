/* Runs expat over a file and hands its elements to the reader that the root calls for. */
#include "ctrl/topology/xml.h"

#include <string.h>

#include <expat.h>

#include "ctrl/files/text.h"
#include "ctrl/topology/cpus.h"
#include "ctrl/topology/read.h"

static const struct dialect {
    const char *root, *child, *format;
    void (*open)(struct xml_element *element);
    void (*close)(struct topo *topo, struct topo_host *host);
    void (*add_links)(struct topo *topo, struct xml_links *links);
} dialects[] = {
    {"system", "cpu", "NCCL XML", nccl_open, nccl_close, nccl_add_links},
    {"topology", "object", "hwloc XML", hwloc_xml_open, hwloc_xml_close, hwloc_xml_add_links},
};

struct xml_reader {
    struct topo *topo;
    XML_Parser expat;
    struct position start; /* of the text that expat is given */
    const struct dialect *dialect;
    struct xml_element open[LIMIT_DEPTH];
    int depth;
    size_t end; /* of the root, in the text that expat is given; 0 until then */
    struct xml_links links;
};

const char *xml_attribute(const struct xml_element *element, const char *name)
{
    for (const char **pair = element->attributes; *pair; pair += 2)
        if (strcmp(pair[0], name) == 0)
            return *pair[1] ? pair[1] : NULL;
    return NULL;
}

int xml_number(const struct xml_element *element, const char *name, int base, int fallback)
{
    const char *value = xml_attribute(element, name), *text = value;
    uint64_t number = 0;

    if (!value)
        return fallback;
    bool negative = *text == '-';
    text += negative;
    text += base == 16 && text[0] == '0' && (text[1] == 'x' || text[1] == 'X') ? 2 : 0;
    if (text_whole_number(text, base, UINT32_MAX, &number))
        return negative || number > 1000000000 ? fallback : (int)number; /* -1, in either sign */
    XML_FAIL(element, "%s must be a number, not '%.80s'", name, value);
    return fallback;
}

topo_bus xml_bus(const struct xml_element *element, const char *name)
{
    const char *value = xml_attribute(element, name);
    topo_bus bus = value ? topo_bus_parse(value) : 0;

    if (!bus)
        XML_FAIL(element, "%s must be a bus id such as 0000:1b:00.0, not '%.80s'", name,
                 value ? value : "");
    return bus;
}

const char *xml_cpus(const struct xml_element *element, const char *mask)
{
    hwloc_bitmap_t cpus = mask ? topo_cpus_from_mask(mask) : NULL;
    const char *list = topo_cpus_to_list(&element->topo->load, cpus);

    if (mask && !cpus)
        XML_FAIL(element, "'%.80s' is not a mask of up to %d CPUs, such as 000000ff,ffff0000", mask,
                 TOPO_MAX_CPUS);
    hwloc_bitmap_free(cpus);
    return list;
}

static struct position position_of(const struct xml_reader *reader)
{
    uint32_t line = (uint32_t)XML_GetCurrentLineNumber(reader->expat);
    uint32_t column = (uint32_t)XML_GetCurrentColumnNumber(reader->expat);

    return (struct position){reader->start.line + line - 1,
                             column + (line == 1 ? reader->start.column : 1)};
}

static void open_element(struct xml_reader *reader, const char *name, const char **attributes)
{
    struct xml_element *element = &reader->open[reader->depth++];

    if (element > reader->open)
        *element = element[-1];
    element->is_root = element == reader->open;
    element->topo = reader->topo;
    element->links = &reader->links;
    element->name = name;
    element->attributes = attributes;
    element->at = position_of(reader);
    for (size_t i = 0; !reader->dialect && i < sizeof(dialects) / sizeof(*dialects); i++)
        if (strcmp(name, dialects[i].root) == 0)
            reader->dialect = &dialects[i];
    if (reader->dialect)
        reader->dialect->open(element);
    else
        XML_FAIL(element,
                 "<%.80s> starts no topology: NCCL's files start with <system>, and hwloc's with "
                 "<topology>",
                 name);
}

static void on_start(void *context, const char *name, const char **attributes)
{
    struct xml_reader *reader = context;

    if (reader->depth < LIMIT_DEPTH)
        open_element(reader, name, attributes);
    else
        load_fail(&reader->topo->load, position_of(reader),
                  "this is nested deeper than the limit of %d levels", LIMIT_DEPTH);
    if (reader->topo->load.failed)
        XML_StopParser(reader->expat, XML_FALSE);
}

static void keep_text(struct load *load, struct xml_text *text, const char *more, int length)
{
    for (int i = 0; text && i < length && !load->failed; i++) {
        text->chars = load_grow(load, text->chars, text->size, 1);
        if (text->chars)
            text->chars[text->size++] = more[i];
    }
}

static void on_text(void *context, const char *text, int length)
{
    struct xml_reader *reader = context;

    keep_text(&reader->topo->load, reader->open[reader->depth - 1].text, text, length);
}

/* What follows the root is the rest of a paste. */
static void on_end(void *context, const char *name)
{
    struct xml_reader *reader = context;

    (void)name;
    if (reader->topo->load.failed)
        return;
    on_text(reader, " ", 1);
    if (--reader->depth > 0)
        return;
    reader->end = (size_t)XML_GetCurrentByteIndex(reader->expat) +
                  (size_t)XML_GetCurrentByteCount(reader->expat);
    XML_StopParser(reader->expat, XML_FALSE);
}

/* Entities and default attributes can only be declared in an internal subset. External ones are
 * never fetched, as no handler is set for them. */
static void on_doctype(void *context, const char *name, const char *system, const char *public,
                       int has_subset)
{
    struct xml_reader *reader = context;

    (void)name, (void)system, (void)public;
    if (!has_subset)
        return;
    load_fail(&reader->topo->load, position_of(reader),
              "entities and other declarations are not expanded; remove the DOCTYPE's [...]");
    XML_StopParser(reader->expat, XML_FALSE);
}

/* The first tag from here on that is outside of comments, or NULL. */
static const char *next_tag(const char *text)
{
    const char *tag = strchr(text, '<');

    while (tag && text_starts(tag, "<!--")) {
        const char *end = strstr(tag, "-->");
        tag = end ? strchr(end, '<') : NULL;
    }
    return tag;
}

/* Whether the tag opens a root that holds something, and is not just spoken of. */
static bool is_root(const char *tag)
{
    for (size_t i = 0; i < sizeof(dialects) / sizeof(*dialects); i++) {
        const char *after =
            text_starts(tag + 1, dialects[i].root) ? tag + 1 + strlen(dialects[i].root) : "";
        const char *child = *after && strchr(" \t\n>", *after) ? next_tag(after) : NULL;
        if (child && text_starts(child + 1, dialects[i].child))
            return true;
    }
    return false;
}

const char *topo_find_xml(const char *text)
{
    const char *tag = next_tag(text);

    while (tag && !is_root(tag))
        tag = next_tag(tag + 1);
    return tag;
}

/* At the root, past any prose, prompt or fence. Declarations are left for on_doctype to refuse. */
static const char *find_start(const char *text)
{
    const char *root = topo_find_xml(text), *doctype = strstr(text, "<!DOCTYPE");

    if (doctype && (!root || doctype < root) && doctype[strcspn(doctype, "[>")] == '[')
        return doctype;
    return root ? root : text + strspn(text, " \t\n");
}

static void parse(struct xml_reader *reader, const char *start)
{
    struct load *load = &reader->topo->load;

    reader->start = load_position(load, (size_t)(start - load->text));
    reader->expat = XML_ParserCreate("UTF-8"); /* whatever it declares: it has been converted */
    if (!reader->expat) {
        load_fail(load, NOWHERE, "out of memory");
        return;
    }
    XML_SetUserData(reader->expat, reader);
    XML_SetElementHandler(reader->expat, on_start, on_end);
    XML_SetCharacterDataHandler(reader->expat, on_text);
    XML_SetStartDoctypeDeclHandler(reader->expat, on_doctype);
    XML_Parse(reader->expat, start, (int)strlen(start), XML_TRUE);
    if (!reader->end)
        load_fail(load, position_of(reader), "bad XML: %s; check that the file is whole",
                  XML_ErrorString(XML_GetErrorCode(reader->expat)));
    XML_ParserFree(reader->expat);

    const char *second = topo_find_xml(start + reader->end);
    if (second)
        load_fail(load, load_position(load, (size_t)(second - load->text)),
                  "a second topology starts here; put each in a file of its own");
}

bool topo_read_xml(struct topo *topo)
{
    struct load *load = &topo->load;
    struct xml_reader reader = {.topo = topo};

    /* expat keeps every distinct name that it meets, at many times its size. */
    if (load->size > (size_t)TOPO_MAX_DUMP_MIB << 20)
        return load_fail(load, FILE_START, "the file is larger than the limit of %d MiB for XML",
                         TOPO_MAX_DUMP_MIB);
    parse(&reader, find_start(load->text));
    if (load->failed || !reader.dialect)
        return false;
    topo->format = reader.dialect->format;
    if (topo->host_count == 0)
        return load_fail(load, reader.open[0].at, "<%s> is empty", reader.dialect->root);
    for (size_t i = 0; i < topo->host_count; i++) {
        reader.dialect->close(topo, topo->hosts[i]);
        topo_finish(topo, topo->hosts[i]);
    }
    if (!load->failed)
        reader.dialect->add_links(topo, &reader.links);
    return !load->failed;
}
