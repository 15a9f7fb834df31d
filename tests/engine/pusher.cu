#include "tests/engine/pusher.c" // NOLINT(bugprone-suspicious-include)
