#include "tests/conformance/scenarios.c" // NOLINT(bugprone-suspicious-include)
