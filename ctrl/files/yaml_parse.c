/* Builds the tree of values from libyaml's events. libyaml's own loader has no limits and no merge
 * keys, and takes quadratic time over anchors. */
#include "ctrl/files/yaml.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include <yaml.h>

#include "ctrl/files/text.h"

enum {
    FEW_KEYS = 16,
    MAX_DIRECTIVES = 64,
    BYTES_A_VALUE = 64
};

struct anchor {
    struct value value;
    size_t value_count; /* what an alias to it adds; 0 while it is being read */
};

struct parser {
    struct load *load;
    yaml_parser_t yaml;
    yaml_event_t event;
    struct lookup anchors;
    size_t anchor_count;
    size_t value_count;  /* values so far, with aliases expanded */
    struct value *stack; /* the items of every open list and map */
    size_t used, room;
};

static struct position position_of(yaml_mark_t mark)
{
    return (struct position){(uint32_t)mark.line + 1, (uint32_t)mark.column + 1};
}

#define NO_BREAK_SPACE "\xc2\xa0"

/* Web pages put a no-break space where YAML needs a plain one. */
static bool bad_space(struct load *load, struct position at)
{
    return load_fail(load, at, "this holds a no-break space; replace it with a plain one");
}

static bool syntax_error(struct parser *parser)
{
    const yaml_parser_t *yaml = &parser->yaml;
    struct load *load = parser->load;
    struct position at = position_of(yaml->problem_mark);

    if (yaml->error == YAML_MEMORY_ERROR)
        return load_fail(load, NOWHERE, "out of memory");
    if (yaml->error == YAML_READER_ERROR)
        return load_fail(load, load_position(load, yaml->problem_offset), "%s; remove it",
                         yaml->problem);
    const char *line = load->text;
    for (size_t above = yaml->problem_mark.line; above > 0 && strchr(line, '\n'); above--)
        line = strchr(line, '\n') + 1;
    if (memmem(line, strcspn(line, "\n"), NO_BREAK_SPACE, strlen(NO_BREAK_SPACE)))
        return bad_space(load, at);
    const char *glued = strstr(load->text, ":" NO_BREAK_SPACE);
    if (glued && glued < line)
        return bad_space(load, load_position(load, (size_t)(glued - load->text)));
    size_t indent = strspn(line, " -");
    if (line[indent] == '\t' && yaml->error == YAML_SCANNER_ERROR)
        return load_fail(load, (struct position){at.line, (uint32_t)indent + 1},
                         "a tab indents this line; YAML allows only spaces there");
    if (!yaml->context)
        return load_fail(load, at, "%s; check the indentation, and quote text that holds ': '",
                         yaml->problem);
    return load_fail(load, at, "%s, %s that starts on line %zu; %s", yaml->problem, yaml->context,
                     yaml->context_mark.line + 1,
                     strstr(yaml->context, "flow")
                         ? "close its bracket, and quote text that holds any of [ ] { } ,"
                         : "check the indentation and the quotes");
}

static bool advance(struct parser *parser)
{
    yaml_event_delete(&parser->event);
    return yaml_parser_parse(&parser->yaml, &parser->event) || syntax_error(parser);
}

static bool count_values(struct parser *parser, struct position at, size_t value_count)
{
    parser->value_count += value_count;
    return parser->value_count <= LIMIT_VALUES ||
           load_fail(parser->load, at,
                     "with its aliases expanded the file passes the limit of %d values; describe "
                     "identical hosts once, with a range such as node[01-64]",
                     LIMIT_VALUES);
}

static bool check_depth(struct parser *parser, struct position at, int depth)
{
    return depth <= LIMIT_DEPTH ||
           load_fail(parser->load, at, "this is nested deeper than the limit of %d levels",
                     LIMIT_DEPTH);
}

static bool push(struct parser *parser, struct value value)
{
    if (parser->used == parser->room) {
        size_t room = parser->room ? 2 * parser->room : 256;
        struct value *larger = realloc(parser->stack, room * sizeof(value));
        if (!larger)
            return load_fail(parser->load, NOWHERE, "out of memory");
        parser->stack = larger;
        parser->room = room;
    }
    parser->stack[parser->used++] = value;
    return true;
}

/* A map being put together at its final address. Its keys are indexed once there are many. */
struct builder {
    struct value *items;
    uint32_t count;
    bool indexed;
    struct arena scratch;
    struct lookup keys;
};

/* Adds the pair unless the map has its key. Returns the key that was there, or NULL. */
static const struct value *add_pair(struct load *load, struct builder *map,
                                    const struct value *pair)
{
    if (map->indexed) {
        void **slot = lookup_slot(&map->keys, &map->scratch, pair->text);
        if (!slot)
            load_fail(load, NOWHERE, "out of memory");
        if (!slot || *slot)
            return slot ? *slot : pair;
        *slot = &map->items[map->count];
    }
    for (uint32_t i = 0; !map->indexed && i < map->count; i += 2)
        if (strcmp(map->items[i].text, pair->text) == 0)
            return &map->items[i];
    map->items[map->count++] = pair[0];
    map->items[map->count++] = pair[1];
    return NULL;
}

static bool duplicate_key(struct load *load, const struct value *key, const struct value *first)
{
    return load_fail(load, key->at, "duplicate key '%.80s', first on line %u; keep one of them",
                     key->text, first->at.line);
}

/* Finds the map's merge key, if any, and checks that its keys are text. */
static const struct value *find_merge(struct load *load, const struct value *items, size_t count)
{
    const struct value *merge = NULL;

    for (const struct value *key = items; key < items + count; key += 2) {
        if (key->kind > VALUE_SCALAR)
            load_fail(load, key->at, "a key must be text, not a list or a map");
        else if (strcmp(key->text, "<<") == 0 && merge)
            duplicate_key(load, key, merge);
        else if (strcmp(key->text, "<<") == 0)
            merge = key;
    }
    return merge;
}

/* The map's own keys win over merged ones, and earlier merged maps over later ones. */
static bool build_map(struct parser *parser, const struct value *items, size_t count,
                      struct value *out)
{
    struct load *load = parser->load;
    const struct value *merge = find_merge(load, items, count);
    bool several = merge && merge[1].kind == VALUE_LIST;
    const struct value *sources = several ? merge[1].items : merge ? merge + 1 : NULL;
    size_t source_count = several ? merge[1].count : merge != NULL, total = count;

    for (size_t i = 0; i < source_count; i++) {
        if (sources[i].kind != VALUE_MAP)
            return load_fail(load, merge->at, "<< takes a map or a list of maps, as in <<: *name");
        total += sources[i].count;
    }
    count_values(parser, out->at, total - count); /* Merging copies, at every level. */
    struct builder map = {.indexed = total / 2 > FEW_KEYS};
    map.items = load->failed ? NULL : load_alloc(load, total * sizeof(*items));
    if (!map.items)
        return false;
    for (const struct value *key = items; key < items + count && !load->failed; key += 2) {
        const struct value *first = key == merge ? NULL : add_pair(load, &map, key);
        if (first)
            duplicate_key(load, key, first);
    }
    for (size_t i = 0; i < source_count; i++)
        for (uint32_t pair = 0; pair < sources[i].count; pair += 2)
            add_pair(load, &map, &sources[i].items[pair]);
    arena_free(&map.scratch);
    out->items = map.items;
    out->count = map.count;
    return !load->failed;
}

static bool parse_value(struct parser *parser, int depth, struct value *out);

static bool parse_items(struct parser *parser, int depth, struct value *out)
{
    size_t base = parser->used;

    if (!check_depth(parser, out->at, depth + 1) || !count_values(parser, out->at, 1))
        return false;
    out->height = 1;
    while (advance(parser) && parser->event.type != YAML_SEQUENCE_END_EVENT &&
           parser->event.type != YAML_MAPPING_END_EVENT) {
        struct value item;
        if (parser->used - base == (out->kind == VALUE_MAP ? 2 * LIMIT_ITEMS : LIMIT_ITEMS))
            return load_fail(parser->load, out->at,
                             "this passes the limit of %d items in one list or map", LIMIT_ITEMS);
        if (!parse_value(parser, depth + 1, &item) || !push(parser, item))
            return false;
        if (item.height >= out->height)
            out->height = item.height + 1;
    }
    size_t count = parser->used - base;
    parser->used = base;
    if (parser->load->failed || count == 0)
        return !parser->load->failed;
    if (out->kind == VALUE_MAP)
        return build_map(parser, parser->stack + base, count, out);
    struct value *items = load_alloc(parser->load, count * sizeof(*items));
    out->items = items ? memcpy(items, parser->stack + base, count * sizeof(*items)) : NULL;
    out->count = (uint32_t)count;
    return items;
}

static bool parse_scalar(struct parser *parser, struct value *out)
{
    const char *text = (const char *)parser->event.data.scalar.value;
    size_t length = parser->event.data.scalar.length;
    bool plain = parser->event.data.scalar.plain_implicit;

    if (length > LIMIT_SCALAR_BYTES)
        return load_fail(parser->load, out->at, "this text is longer than the limit of %d bytes",
                         LIMIT_SCALAR_BYTES);
    if (strlen(text) != length)
        return load_fail(parser->load, out->at, "text cannot hold a zero byte; remove it");
    if (plain && (text_starts(text, NO_BREAK_SPACE) || strstr(text, ":" NO_BREAK_SPACE) ||
                  text_starts(text, "-" NO_BREAK_SPACE)))
        return bad_space(parser->load, out->at);
    bool null = plain && (!length || strcmp(text, "~") == 0 || strcasecmp(text, "null") == 0);
    out->kind = null ? VALUE_NULL : VALUE_SCALAR;
    out->text = load_copy(parser->load, text, length);
    return out->text && count_values(parser, out->at, 1 + length / BYTES_A_VALUE);
}

static bool parse_alias(struct parser *parser, int depth, struct value *out)
{
    const char *name = (const char *)parser->event.data.alias.anchor;
    const struct anchor *anchor = lookup_get(&parser->anchors, name);
    struct position at = out->at;

    if (!anchor)
        return load_fail(parser->load, at,
                         "no anchor &%.80s stands above this alias; define it "
                         "first, or quote text that starts with *",
                         name);
    if (anchor->value_count == 0)
        return load_fail(parser->load, at, "the alias *%.80s is inside its own anchor", name);
    *out = anchor->value;
    out->at = at;
    return check_depth(parser, at, depth + out->height) &&
           count_values(parser, at, anchor->value_count);
}

/* Opens the anchor that the event defines. NULL if there is none, or no memory. */
static struct anchor *open_anchor(struct parser *parser, struct position at)
{
    /* The events that start a scalar, a list and a map all have the anchor as first member. */
    const char *name = (const char *)parser->event.data.scalar.anchor;

    if (name && ++parser->anchor_count > LIMIT_ANCHORS)
        load_fail(parser->load, at, "the file passes the limit of %d anchors", LIMIT_ANCHORS);
    const char *copy = load_strdup(parser->load, name);
    void **slot = copy ? load_slot(parser->load, &parser->anchors, copy) : NULL;
    if (slot)
        *slot = load_alloc(parser->load, sizeof(struct anchor));
    return slot ? *slot : NULL;
}

/* Reads the value that begins at the current event, and stops on its last event. */
static bool parse_value(struct parser *parser, int depth, struct value *out)
{
    yaml_event_type_t type = parser->event.type;
    size_t value_count = parser->value_count;

    *out = (struct value){.at = position_of(parser->event.start_mark),
                          .kind = type == YAML_MAPPING_START_EVENT ? VALUE_MAP : VALUE_LIST};
    if (type == YAML_ALIAS_EVENT)
        return parse_alias(parser, depth, out);
    struct anchor *anchor = open_anchor(parser, out->at);
    if (parser->load->failed ||
        !(type == YAML_SCALAR_EVENT ? parse_scalar(parser, out) : parse_items(parser, depth, out)))
        return false;
    if (anchor)
        *anchor = (struct anchor){*out, parser->value_count - value_count};
    return true;
}

/* Empty documents, as a stray --- makes, are passed over. */
static void parse_documents(struct parser *parser, struct value *root)
{
    while (advance(parser) && parser->event.type != YAML_STREAM_END_EVENT) {
        struct value document;
        if (parser->event.type != YAML_DOCUMENT_START_EVENT)
            continue;
        if (!advance(parser) || !parse_value(parser, 0, &document))
            return;
        if (root->kind == VALUE_NULL)
            *root = document;
        else if (document.kind != VALUE_NULL)
            load_fail(parser->load, document.at, "a second document starts here; a file holds one");
    }
    if (root->kind == VALUE_NULL)
        load_fail(parser->load, FILE_START, "the file is empty");
}

/* Works around two faults of libyaml: it refuses a blank or comment line that starts with a tab,
 * which YAML allows, and it takes quadratic time over directives. */
static bool prepare(struct load *load)
{
    int directives = 0;

    for (char *line = load->text; *line;) {
        size_t blank = *line == '\t' ? strspn(line, " \t") : 0;
        if (blank && (!line[blank] || line[blank] == '\n' || line[blank] == '#'))
            memset(line, ' ', blank);
        if (*line == '%' && ++directives > MAX_DIRECTIVES)
            return load_fail(load, load_position(load, (size_t)(line - load->text)),
                             "the file passes the limit of %d directives", MAX_DIRECTIVES);
        line = strchrnul(line, '\n');
        line += *line != '\0';
    }
    return true;
}

const struct value *value_parse(struct load *load)
{
    struct parser parser = {.load = load};
    struct value *root = load_alloc(load, sizeof(*root));

    if (!root || !prepare(load))
        return NULL;
    if (!yaml_parser_initialize(&parser.yaml)) {
        load_fail(load, NOWHERE, "out of memory");
        return NULL;
    }
    yaml_parser_set_input_string(&parser.yaml, (const unsigned char *)load->text, load->size);
    parse_documents(&parser, root);
    yaml_event_delete(&parser.event);
    yaml_parser_delete(&parser.yaml);
    free(parser.stack);
    return load->failed ? NULL : root;
}
