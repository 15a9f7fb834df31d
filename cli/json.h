/* TRANSITIONAL */
#include "cli/common/json.h"
