#include "tests/dataplane/scenarios.c" // NOLINT(bugprone-suspicious-include)
