#include "tests/rdma/kernels.c" // NOLINT(bugprone-suspicious-include)
