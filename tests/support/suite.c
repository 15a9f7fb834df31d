/* Chooses and runs CUnit tests. */
#include "tests/support/suite.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <CUnit/Basic.h>

void suite_skip(const char *why)
{
    const char *strict = getenv("GDA_TEST_STRICT");
    bool fail = strict && strcmp(strict, "1") == 0;

    printf("%s: %s\n", fail ? "failed, as GDA_TEST_STRICT allows no skips" : "skipped", why);
    exit(fail ? 1 : 77);
}

static bool named(int argc, char **argv, const char *name)
{
    for (int i = 1; i < argc; i++)
        if (strcmp(argv[i], name) == 0)
            return true;
    return false;
}

int suite_run(int argc, char **argv, const struct test *tests, size_t count)
{
    bool except = argc > 1 && strcmp(argv[1], "--except") == 0;
    int unknown = argc - 1 - except;

    setvbuf(stdout, NULL, _IONBF, 0);
    if (CU_initialize_registry() != CUE_SUCCESS)
        return 1;
    CU_pSuite suite = CU_add_suite(argv[0], NULL, NULL);
    for (size_t i = 0; i < count; i++) {
        bool listed = named(argc, argv, tests[i].name);
        unknown -= listed;
        if ((argc == 1 || listed != except) && !CU_add_test(suite, tests[i].name, tests[i].run))
            return 1;
    }
    if (unknown)
        fprintf(stderr, "%s: no such test\n", argv[0]);

    CU_basic_set_mode(CU_BRM_VERBOSE);
    bool passed = !unknown && CU_basic_run_tests() == CUE_SUCCESS &&
                  CU_get_number_of_failures() == 0 && CU_get_number_of_asserts() > 0;
    CU_cleanup_registry();
    return passed ? 0 : 1;
}
