/* YAML as a tree of values that know where they were written. Aliases and merge keys are already
 * resolved, duplicate keys refused and the limits applied. */
#pragma once

#include "ctrl/files/load.h"

enum value_kind {
    VALUE_NULL,
    VALUE_SCALAR,
    VALUE_LIST,
    VALUE_MAP,
};

struct value {
    struct position at;
    uint32_t count;     /* of items: twice its pairs for a map, whose keys and values alternate */
    unsigned char kind; /* enum value_kind */
    unsigned char height;
    union {
        const char *text; /* of a scalar or a null, as written */
        const struct value *items;
    };
};

/* Parses load->text, which must hold one document. NULL on failure. */
const struct value *value_parse(struct load *load);

/* Each function below takes NULL for a value that was left out, and then returns its default. It
 * returns the default as well when it fails the load. `what` names the value in errors. */

/* Checks that the value is a map and has no other keys than these. Each list ends with NULL, as
 * does the list of lists. */
bool value_check_keys(struct load *load, const struct value *map, const char *what,
                      const char *const *const *keys);

/* clang-format off */
#define VALUE_KEYS(...) ((const char *const *const[]){__VA_ARGS__, NULL})
/* clang-format on */

/* Refuses a file whose `version` is above `newest`. Call it before the keys are checked, as a
 * newer file may have newer keys. */
bool value_check_version(struct load *load, const struct value *root, int newest);

/* NULL if the key is absent or the value is no map. */
const struct value *value_get(const struct value *map, const char *key);

/* The items of a list. Nothing counts as none, and a lone scalar as one. */
const struct value *value_items(struct load *load, const struct value *list, const char *what,
                                size_t *count);

const char *value_text(struct load *load, const struct value *value, const char *what);

/* Text that is not empty and not above LIMIT_NAME_BYTES. */
const char *value_name(struct load *load, const struct value *value, const char *what);

int value_int(struct load *load, const struct value *value, const char *what, int min, int max,
              int fallback);

/* A number that may have a fraction and be followed by its unit, times 1000. The default is 0. */
int value_thousandths(struct load *load, const struct value *value, const char *what,
                      const char *unit);

bool value_bool(struct load *load, const struct value *value, const char *what, bool fallback);

/* The value's index among the choices, which end with NULL, whatever its case. The default is 0. */
int value_choice(struct load *load, const struct value *value, const char *what,
                 const char *const *choices);
