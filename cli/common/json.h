/* TRANSITIONAL */
#include "cli/common/print.h"
