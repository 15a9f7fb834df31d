/* Takes typed values out of the tree. Quotes never change a value's meaning. */
#include "ctrl/files/yaml.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "ctrl/files/text.h"

static bool wrong(struct load *load, const struct value *value, const char *what, const char *want)
{
    static const char *const kinds[] = {
        [VALUE_NULL] = "empty", [VALUE_LIST] = "a list", [VALUE_MAP] = "a map"};

    if (value->kind == VALUE_SCALAR)
        return load_fail(load, value->at, "%s must be %s, not '%.80s'", what, want, value->text);
    return load_fail(load, value->at, "%s must be %s, not %s", what, want, kinds[value->kind]);
}

static bool is_known(const char *key, const char *const *const *keys)
{
    for (; *keys; keys++)
        for (const char *const *each = *keys; *each; each++)
            if (**each == *key && strcmp(*each, key) == 0)
                return true;
    return false;
}

static bool unknown_key(struct load *load, const struct value *key, const char *what,
                        const char *const *const *keys)
{
    struct text_guess guess = {.word = key->text};
    char list[512] = "";

    for (; *keys; keys++) {
        for (const char *const *each = *keys; *each; each++) {
            text_guess_offer(&guess, *each);
            text_append(list, sizeof(list), "%s%s", *list ? ", " : "", *each);
        }
    }
    if (guess.best)
        return load_fail(load, key->at, "unknown key '%.80s' in %s; did you mean '%s'?", key->text,
                         what, guess.best);
    return load_fail(load, key->at, "unknown key '%.80s' in %s; its keys are %s", key->text, what,
                     list);
}

bool value_check_keys(struct load *load, const struct value *map, const char *what,
                      const char *const *const *keys)
{
    if (!map)
        return true;
    if (map->kind != VALUE_MAP)
        return wrong(load, map, what, "a map of 'key: value' lines");
    for (uint32_t i = 0; i < map->count; i += 2)
        if (!is_known(map->items[i].text, keys))
            return unknown_key(load, &map->items[i], what, keys);
    return true;
}

bool value_check_version(struct load *load, const struct value *root, int newest)
{
    const struct value *value = value_get(root, "version");
    int version = value_int(load, value, "version", 1, INT_MAX, newest);

    if (version > newest)
        load_fail(load, value->at,
                  "version %d is newer than this gdactl reads, which is %d; upgrade gdactl",
                  version, newest);
    return !load->failed;
}

const struct value *value_get(const struct value *map, const char *key)
{
    for (uint32_t i = 0; map && map->kind == VALUE_MAP && i < map->count; i += 2)
        if (*map->items[i].text == *key && strcmp(map->items[i].text, key) == 0)
            return &map->items[i + 1];
    return NULL;
}

const struct value *value_items(struct load *load, const struct value *list, const char *what,
                                size_t *count)
{
    *count = 0;
    if (list && list->kind == VALUE_MAP)
        wrong(load, list, what, "a list, with '- ' before each item");
    if (!list || list->kind == VALUE_NULL || list->kind == VALUE_MAP)
        return NULL;
    *count = list->kind == VALUE_LIST ? list->count : 1;
    return list->kind == VALUE_LIST ? list->items : list;
}

const char *value_text(struct load *load, const struct value *value, const char *what)
{
    return value && (value->kind == VALUE_SCALAR || wrong(load, value, what, "text")) ? value->text
                                                                                      : NULL;
}

const char *value_name(struct load *load, const struct value *value, const char *what)
{
    const char *text = value_text(load, value, what);

    if (!text || (*text && strlen(text) <= LIMIT_NAME_BYTES))
        return text;
    load_fail(load, value->at, "%s must be from 1 to %d bytes long", what, LIMIT_NAME_BYTES);
    return NULL;
}

static const char *scalar(const struct value *value)
{
    return value->kind == VALUE_SCALAR ? value->text : "";
}

int value_int(struct load *load, const struct value *value, const char *what, int min, int max,
              int fallback)
{
    uint64_t size = 0;
    char want[64];

    if (!value)
        return fallback;
    const char *text = scalar(value);
    int sign = *text == '-' ? -1 : 1;
    text += *text == '-' || *text == '+';
    if (text_number(&text, 10, INT_MAX, &size)) {
        int number = sign * (int)size;
        if (*text == '.') /* 1.0, as programs write it */
            text += 1 + strspn(text + 1, "0");
        if (!*text && number >= min && number <= max)
            return number;
    }
    snprintf(want, sizeof(want), "a whole number from %d", min);
    if (max < INT_MAX)
        text_append(want, sizeof(want), " to %d", max);
    wrong(load, value, what, want);
    return fallback;
}

int value_thousandths(struct load *load, const struct value *value, const char *what,
                      const char *unit)
{
    int number = 0;
    char want[64];

    if (!value)
        return 0;
    const char *text = scalar(value);
    if (text_thousandths(&text, &number) && (!*text || strcmp(text + (*text == ' '), unit) == 0))
        return number;
    snprintf(want, sizeof(want), "a number of %s from 0 to 1000000", unit);
    wrong(load, value, what, want);
    return 0;
}

static int find_choice(const struct value *value, const char *const *choices)
{
    for (int i = 0; choices[i]; i++)
        if (strcasecmp(choices[i], scalar(value)) == 0)
            return i;
    return -1;
}

bool value_bool(struct load *load, const struct value *value, const char *what, bool fallback)
{
    static const char *const words[] = {"false", "true", "no", "yes", "off", "on", NULL};
    int found = value ? find_choice(value, words) : -1;

    if (value && found < 0)
        wrong(load, value, what, "true or false");
    return found < 0 ? fallback : found % 2;
}

int value_choice(struct load *load, const struct value *value, const char *what,
                 const char *const *choices)
{
    int found = value ? find_choice(value, choices) : 0;
    char want[256] = "one of ";

    if (found >= 0)
        return found;
    for (int i = 0; choices[i]; i++)
        text_append(want, sizeof(want), "%s%s", i ? ", " : "", choices[i]);
    wrong(load, value, what, want);
    return 0;
}
