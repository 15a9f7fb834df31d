#include "tests/collectives/in_kernel.c" // NOLINT(bugprone-suspicious-include)
