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

static bool wanted(int argc, char **argv, const char *name)
{
    for (int i = 1; i < argc; i++)
        if (strcmp(argv[i], name) == 0)
            return true;
    return argc == 1;
}

int suite_run(int argc, char **argv, const struct test *tests, size_t count)
{
    int added = 0;

    setvbuf(stdout, NULL, _IONBF, 0);
    if (CU_initialize_registry() != CUE_SUCCESS)
        return 1;
    CU_pSuite suite = CU_add_suite(argv[0], NULL, NULL);
    for (size_t i = 0; i < count; i++)
        if (wanted(argc, argv, tests[i].name) && CU_add_test(suite, tests[i].name, tests[i].run))
            added++;
    if (added < argc - 1)
        fprintf(stderr, "%s: no such test\n", argv[0]);

    CU_basic_set_mode(CU_BRM_VERBOSE);
    bool passed = added >= argc - 1 && CU_basic_run_tests() == CUE_SUCCESS &&
                  CU_get_number_of_failures() == 0 && CU_get_number_of_asserts() > 0;
    CU_cleanup_registry();
    return passed ? 0 : 1;
}
