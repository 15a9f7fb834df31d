/* What any file may cost. Each leaves room for 10,000 hosts written out in full, and together they
 * keep a load under 1 GiB. docs/topology.md lists them. */
#ifndef CTRL_FILES_LIMITS_H
#define CTRL_FILES_LIMITS_H

enum {
    LIMIT_FILE_MIB = 128,
    LIMIT_DEPTH = 64,
    LIMIT_VALUES = 8000000, /* keys, scalars, lists and maps, with aliases expanded */
    LIMIT_ITEMS = 200000,   /* in one list, or pairs in one map */
    LIMIT_ANCHORS = 100000,
    LIMIT_SCALAR_BYTES = 1 << 20,
    LIMIT_HOSTS = 100000, /* with ranges expanded */
    LIMIT_NAME_BYTES = 255,
};

#endif
