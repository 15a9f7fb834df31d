/* Runs a table of CUnit tests as a program. */
#pragma once

#include <stddef.h>

#include <CUnit/CUnit.h>

struct test {
    const char *name;
    void (*run)(void);
};

/* clang-format off */
#define TEST(function) {#function, function}
/* clang-format on */

/* Runs all the tests, or those that argv names, or with --except first all but those. Returns the
 * program's exit status. */
int suite_run(int argc, char **argv, const struct test *tests, size_t count);

#define SUITE_RUN(argc, argv, tests) suite_run(argc, argv, tests, sizeof(tests) / sizeof(*(tests)))

/* Says why the program cannot run here and exits 77, or 1 when GDA_TEST_STRICT is 1. */
_Noreturn void suite_skip(const char *why);
