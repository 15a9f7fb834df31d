/* TRANSITIONAL */
#include "cli/launch/ranks.h"
