/* TRANSITIONAL */
#include "cli/launch/plan.h"
