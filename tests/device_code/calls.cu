#include "calls.c" // NOLINT(bugprone-suspicious-include)
