/* TRANSITIONAL */
#include "cli/common/source.h"
