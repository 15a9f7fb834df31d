/* The file-reading layer, apart from any format. */
#include <stdio.h>
#include <string.h>

#include "ctrl/files/hostlist.h"
#include "ctrl/files/text.h"
#include "ctrl/files/yaml.h"
#include "tests/support/suite.h"

static const struct value *parse(struct load *load, const char *text)
{
    return load_bytes(load, "f", text, strlen(text)) ? value_parse(load) : NULL;
}

static void host_ranges(void)
{
    static const char *const cases[][2] = {
        {"n[08-11]", "n08 n09 n10 n11 "},
        {"n[9-10,7]x", "n9x n10x n7x "},
        {"a, r[1-2]n[0-1],b", "a r1n0 r1n1 r2n0 r2n1 b "},
        {"a\\[1\\,", "a[1, "},
        {"n[1", NULL},
        {"n1]", NULL},
        {"n[]", NULL},
        {"n[a-c]", NULL},
        {"n[1-]", NULL},
        {"a,,b", NULL},
    };

    for (size_t i = 0; i < sizeof(cases) / sizeof(*cases); i++) {
        struct load load = {0};
        struct hostlist list = {0};
        char names[128] = "";

        CU_ASSERT_EQUAL(hostlist_expand(&load, FILE_START, cases[i][0], &list),
                        cases[i][1] != NULL);
        for (size_t j = 0; j < list.count; j++)
            text_append(names, sizeof(names), "%s ", list.names[j]);
        CU_ASSERT(!cases[i][1] || strcmp(names, cases[i][1]) == 0);
        load_free(&load);
    }
}

static void own_keys_win_then_earlier_merges(void)
{
    struct load load = {0};
    const struct value *root = parse(&load, "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2, x: 2}\n"
                                            "c: {<<: [*a, *b], x: 3}\n");
    const struct value *merged = value_get(root, "c");

    CU_ASSERT(merged && merged->count == 6);
    CU_ASSERT_EQUAL(value_int(&load, value_get(merged, "x"), "x", 0, 9, 0), 3);
    CU_ASSERT_EQUAL(value_int(&load, value_get(merged, "y"), "y", 0, 9, 0), 1);
    CU_ASSERT_EQUAL(value_int(&load, value_get(merged, "z"), "z", 0, 9, 0), 2);
    load_free(&load);
}

static void a_duplicate_among_many_keys(void)
{
    struct load load = {0};
    char text[4096] = "";

    for (int i = 0; i <= 200; i++)
        text_append(text, sizeof(text), "k%d: 0\n", i < 200 ? i : 77);
    CU_ASSERT_PTR_NULL(parse(&load, text));
    CU_ASSERT(text_starts(load.error, "f:201:1: duplicate key 'k77', first on line 78"));
    load_free(&load);
}

static void text_is_cut_between_characters(void)
{
    char buffer[9] = "ab";

    text_append(buffer, sizeof(buffer), "%s", "\xc3\xa9\xc3\xa9\xc3\xa9\xc3\xa9");
    text_append(buffer, sizeof(buffer), "more");
    CU_ASSERT_STRING_EQUAL(buffer, "ab\xc3\xa9....");
}

static void utf8_is_strict(void)
{
    static const char *const bad[] = {
        "\x80",
        "\xc3",
        "\xc3(",
        "\xc0\xaf",
        "\xe0\x80\xaf",
        "\xed\xa0\x80",
        "\xf4\x90\x80\x80",
        "\xf8\x88\x80\x80\x80",
    };
    char text[4096] = "";
    uint32_t code = 0;

    CU_ASSERT(text_decode("\xf4\x8f\xbf\xbf!", 5, &code) == 4 && code == 0x10ffff);
    for (size_t i = 0; i < sizeof(bad) / sizeof(*bad); i++) {
        CU_ASSERT_EQUAL(text_decode(bad[i], strlen(bad[i]), &code), 0);
        snprintf(text, sizeof(text), "%3000s\xc3\xa9%s", "", bad[i]);
        CU_ASSERT(text_is_utf8(text, 3002) && !text_is_utf8(text, strlen(text)));
    }
}

static void numbers_are_digits_alone(void)
{
    static const char *const bad[] = {"", " 1", "+1", "-1", "1 ", "0x1", "10000000000000000"};
    uint64_t number = 0;

    for (size_t i = 0; i < sizeof(bad) / sizeof(*bad); i++)
        CU_ASSERT_FALSE(text_whole_number(bad[i], 16, UINT64_MAX, &number));
    CU_ASSERT(text_whole_number("010", 10, 10, &number) && number == 10);
    CU_ASSERT_FALSE(text_whole_number("11", 10, 10, &number));
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(host_ranges),
        TEST(own_keys_win_then_earlier_merges),
        TEST(a_duplicate_among_many_keys),
        TEST(text_is_cut_between_characters),
        TEST(utf8_is_strict),
        TEST(numbers_are_digits_alone),
    };

    return SUITE_RUN(argc, argv, tests);
}
